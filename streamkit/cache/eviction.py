"""What a cache folder evicts: the limits of the jobs that share it, and which shards go first.

Each dataset that is open keeps a lock on an empty file, `limit-BYTES-DATASET-NUMBER`. Without that, a job
with a small limit would evict all that a job with a large one downloads.
"""

import itertools
import math
import re
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamkit import system
from streamkit.cache import descriptors, leases

NAME = re.compile(r"limit-(\d+|none)-([0-9a-f]{16})-\d+")
_MOVED_LATELY = 5.0  # seconds, after which a download or a rank is no longer waited for
#: Extracts cost a request for each few samples, so they outlast shards while they take under this share.
_EXTRACTS_SHARE = 0.25


def is_extract(name: str) -> bool:
    return name.endswith("-0")


class JobLimit(NamedTuple):
    """A job's `cache_limit`, and a hash of the shards that it reads."""

    size: float
    dataset: str


class Announcement:
    """Shows a limit to other jobs until it is dropped. Make it under the folder's lock."""

    def __init__(self, folder: Path, limit: int | None, dataset: str) -> None:
        for number in itertools.count():
            self._path = folder / f"limit-{limit or 'none'}-{dataset}-{number}"
            with suppress(BlockingIOError):
                self._fd = descriptors.hold(self._path)
                break
        weakref.finalize(self, descriptors.close, self._fd).atexit = False

    @property
    def stands(self) -> bool:
        """False in a forked child, and once the folder has been deleted."""
        return descriptors.is_at(self._fd, self._path)


def running(folder: Path, names: Iterable[str]) -> Iterator[JobLimit]:
    """The limits among these files that a job still holds. The others are deleted."""
    for match in filter(None, map(NAME.fullmatch, names)):
        if descriptors.is_held(folder / match[0]):
            yield JobLimit(math.inf if match[1] == "none" else int(match[1]), match[2])
        else:
            system.remove(folder / match[0], missing_ok=True)


@dataclass
class Choice:
    """Chooses among a folder's `files`, by kind. `file` gives a path, and `charge` counts bytes."""

    files: Mapping[str, set[str]]
    file: Callable[[str, str], Path]
    charge: Callable[[Iterable[str]], int]

    def victims(
        self, names: list[str], capacity: int, excess: int, spare: int, needed: bool
    ) -> list[str] | None:
        """Those of `names` to evict: enough to free `excess` bytes, and `spare` more if harmless.

        As in Belady's algorithm, what will be read last goes first. Gives None if too little can be freed.
        """
        if self._must_let_others_catch_up():
            return None
        distance, kept = leases.rate(names, map(self._read, self.files["lease"]))
        sizes = np.array([self.charge([name]) for name in names], np.int64)
        extracts = np.array(list(map(is_extract, names)), bool)
        spared = extracts & (sizes[extracts].sum() <= _EXTRACTS_SHARE * capacity)
        age = np.zeros(len(names))
        for place in np.flatnonzero(np.isinf(distance))[:64]:  # a sample of the unwanted is enough
            with suppress(OSError):
                age[place] = -self.file(names[place], "shard").stat().st_mtime
        # Any other part is mostly empty room.
        filled = extracts | np.array([name in self.files["shard"] for name in names], bool)
        victims, freed = [], 0
        for place in np.lexsort((-age, age == 0, -distance, spared, filled, kept)):
            is_precious = kept[place] or spared[place]
            if freed >= excess + (0 if is_precious else spare):
                break
            if (is_precious and not needed) or (kept[place] and self._is_downloading()):
                break
            victims.append(names[place])
            freed += sizes[place]
        return victims if freed >= excess else None

    def _is_downloading(self) -> bool:
        """Whether a download is moving, whose shard may be a better one to evict."""
        return any(
            _moved_lately(self.file(name, kind)) for name in self.files["claim"] for kind in ("claim", "part")
        )

    def _must_let_others_catch_up(self) -> bool:
        """Whether this process is so far ahead of another rank that it would evict what that one needs."""
        ours, theirs = list[leases.Progress](), list[leases.Progress]()
        for name in self.files["lease"]:
            path = self.file(name, "lease")
            progress = leases.Progress.of(self._read(name))
            if progress and descriptors.is_ours(path):
                ours.append(progress)
            elif progress and _moved_lately(path):
                theirs.append(progress)
        return any(own.outruns(other) for own in ours for other in theirs)

    def _read(self, lease: str) -> bytes:
        """The contents of a lease, or nothing if it has gone."""
        try:
            return system.read_locked(self.file(lease, "lease"))
        except OSError:
            return b""


def _moved_lately(path: Path) -> bool:
    with suppress(OSError):
        return abs(time.time() - path.stat().st_mtime) < _MOVED_LATELY
    return False
