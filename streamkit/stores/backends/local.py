"""A folder on this machine."""

import errno
import os
import stat
import sys
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from streamkit import system
from streamkit.errors import NotFoundError, StoreError, StreamkitError, StreamkitWarning, TransientError
from streamkit.stores.retry import with_retries
from streamkit.stores.store import Buffer, Entry, Store
from streamkit.stores.transfer.request import Transfer

_TRANSIENT = {errno.EIO, errno.ECONNABORTED, errno.ENOTCONN, errno.ESTALE, errno.ETIMEDOUT}
_ADVICE = {
    errno.ENOSPC: "Free some disk space, then run again.",
    errno.EDQUOT: "Free some disk space, then run again.",
    errno.ELOOP: "Links there point at each other. Remove them, or point them at files.",
    errno.EMFILE: "Raise the limit on open files (`ulimit -n`).",
}


class LocalStore(Store):
    """A folder on a local or network disk. Errors that a network disk recovers from are retried."""

    @property
    def url(self) -> str:
        return self._address

    def url_of(self, name: str) -> str:
        return self._join(name)

    @property
    def folder(self) -> Path | None:
        return Path(system.native(self._address))

    def _native(self, name: str) -> str:
        return system.native(self._join(name))

    def entries(self, recursive: bool = True) -> Iterator[Entry]:
        # Each folder carries the identities of those above it, so a link that loops ends there.
        pending: list[tuple[str, dict[tuple[int, int], str]]] = [("", {})]
        while pending:
            prefix, above = pending.pop()
            try:
                identity, names = self._names(prefix)
            except NotFoundError:
                continue
            if identity in above and identity[1]:  # some network disks number no file
                self._report_loop(above[identity], prefix)
                continue
            for name in names:
                try:
                    info = self._info(prefix + name)
                except NotFoundError:
                    # A dangling link is listed, so that reading it fails by name.
                    if os.path.islink(self._native(prefix + name)):
                        yield Entry(prefix + name, 0)
                    continue
                if stat.S_ISREG(info.st_mode):
                    yield Entry(prefix + name, info.st_size, str(info.st_mtime_ns))
                elif stat.S_ISDIR(info.st_mode) and recursive:
                    pending.append((f"{prefix}{name}/", above | {identity: prefix}))
                elif stat.S_ISDIR(info.st_mode):
                    yield Entry(f"{name}/", 0)

    def _report_loop(self, first: str, again: str) -> None:
        """Warn of a link straight back up, which only repeats files. A longer loop would rename them."""
        start, end = Path(self._join(first)), Path(self._join(again))
        if end.parent.resolve() != start.resolve() / end.parent.relative_to(start):
            raise StoreError(f"Links make a loop: {end} is {start} again. Remove a link on that path.")
        warnings.warn(
            f"The link {end} leads back to {start}, and is left out.", StreamkitWarning, stacklevel=2
        )

    def _names(self, prefix: str) -> tuple[tuple[int, int], list[str]]:
        def attempt(_: Store) -> tuple[tuple[int, int], list[str]]:
            with self._errors(prefix):
                info = os.stat(self._native(prefix))
                return (info.st_dev, info.st_ino), os.listdir(self._native(prefix))

        return with_retries([self], attempt)

    def _info(self, name: str) -> os.stat_result:
        def attempt(_: Store) -> os.stat_result:
            with self._errors(name):
                return os.stat(self._native(name))

        try:
            return os.stat(self._native(name))  # the retry loop would triple the cost of a large scan
        except OSError:
            return with_retries([self], attempt)

    @contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except StreamkitError:
            raise
        except OSError as error:
            raise self._explain(error, name) from None

    def _explain(self, error: OSError, name: str) -> StoreError:
        where = self.url_of(name)
        absent = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
        if absent or system.is_forbidden(self._join(name)):
            return NotFoundError(f"There is no file {where}.")
        if error.errno in _TRANSIENT:
            return TransientError(f"{where}: {error.strerror} (errno {error.errno}).")
        advice = _ADVICE.get(error.errno or 0, "Check the path and its permissions.")
        return StoreError(f"{where}: {error.strerror}. {advice}")

    def _stat(self, name: str) -> Entry:
        with self._errors(name):
            info = os.stat(self._native(name))
            if not stat.S_ISREG(info.st_mode):
                raise IsADirectoryError
        return Entry(name, info.st_size, str(info.st_mtime_ns))

    def read(self, name: str, size: int | None = None, limit: int = sys.maxsize) -> bytes:
        def attempt(_: Store) -> bytes:
            with self._errors(name), open(self._native(name), "rb") as file:
                return file.read()

        # In one call where that will do, since an upload may read millions of small files.
        return with_retries([self], attempt) if limit == sys.maxsize else super().read(name, size, limit)

    def _stream(self, name: str, transfer: Transfer) -> None:
        self._stat(name)  # opening a pipe would hang
        with self._errors(name), open(self._native(name), "rb", buffering=0) as file:
            transfer.copy_from(file)

    def _write(self, name: str, parts: Sequence[Buffer]) -> None:
        path, shown = Path(self._native(name)), self._join(name)
        if system.is_forbidden(shown):
            raise StoreError(f"Cannot write {shown}. {system.FORBIDDEN_NAMES}")
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines(parts)
            system.replace(partial, path)
        except BaseException as error:
            with suppress(OSError):
                partial.unlink()
            if isinstance(error, FileNotFoundError) and error.filename == str(partial):
                raise TransientError(
                    f"{shown} was cleared away by another writer as it was written."
                ) from None
            if isinstance(error, NotADirectoryError | IsADirectoryError | FileExistsError):
                raise StoreError(f"Cannot write {shown}: {error.strerror}. Choose another folder.") from None
            if isinstance(error, OSError):
                raise self._explain(error, name) from None
            raise

    def _delete(self, name: str) -> None:
        with self._errors(name):
            system.remove(self._native(name))
