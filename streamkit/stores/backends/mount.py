"""A path under a mounted Google Drive, which looks like a disk but is not one."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from streamkit import system
from streamkit.errors import StoreError, StreamkitWarning, TransientError
from streamkit.stores.backends.local import LocalStore
from streamkit.stores.drive.address import SCHEME, root_named
from streamkit.stores.store import Buffer

_SHORTCUT_TARGETS = ".shortcut-targets-by-id"
_COLAB_NAMES = {"MyDrive", "Shareddrives"}


def drive_url(path: str) -> str | None:
    """The `gdrive://` address of a path under a Drive mount, or None for any other path.

    It goes by the names that Colab and Drive for desktop use, since a broken mount answers nothing.
    """
    parts = Path(system.real_path(path)).parts
    for depth, part in enumerate(parts, 1):
        if part == _SHORTCUT_TARGETS:  # followed by ID/NAME, which both stand for the target
            return SCHEME + "/".join(parts[depth : depth + 1] + parts[depth + 2 :])
        if part in ("MyDrive", "My Drive", "Shareddrives", "Shared drives"):
            return SCHEME + "/".join((str(root_named(part)), *parts[depth:]))
    return None


class MountStore(LocalStore):
    """A folder on a mounted Drive: it is never read in place, and its errors name the direct URL."""

    cheap_ranges = False  # the mount fetches and keeps the whole file anyway

    def __init__(self, address: str, options: Mapping[str, Any], direct: str) -> None:
        super().__init__(address, options)
        self._hint = f"{direct} reaches the same files without the mount."
        warnings.warn(
            f"{address} is on a mounted Google Drive, which fails on large folders. {self._hint}",
            StreamkitWarning,
            stacklevel=2,
        )

    @property
    def folder(self) -> None:
        return None  # so it is copied to the cache: a file read in place can fail at any moment

    def _write(self, name: str, parts: Sequence[Buffer]) -> None:
        # Drive for desktop goes on syncing after a restart. It spells its folders with a space.
        if "COLAB_RELEASE_TAG" in os.environ or _COLAB_NAMES & set(Path(system.real_path(self.url)).parts):
            raise StoreError(
                f"Nothing is written to {self.url}, since Colab's Drive mount loses what it has not synced "
                f"when the runtime ends. {self._hint}"
            )
        super()._write(name, parts)

    def _explain(self, error: OSError, name: str) -> StoreError:
        ours = super()._explain(error, name)
        if isinstance(ours, TransientError):
            return TransientError(f"{ours} The Drive mount is failing; {self._hint}")
        return ours
