"""The cache folder, shared by processes through file locks alone.

Its files are `KEY-SIZE.shard`, the `.part` that becomes one, the `.claim` that a process locks while it
downloads or pins that shard, and `.lease`s. Each `KEY-SIZE` counts once against the limit. An *extract*,
such as a few samples of a shard or a catalog, is `KEY-0.part`, and counts for what it holds on the disk. The
folder's own `lock` is held only to list it and to claim room: downloads and deletions happen outside it.
"""

import errno
import logging
import math
import os
import re
import shutil
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import platformdirs
from xxhash import xxh3_64_hexdigest

from streamkit import system
from streamkit.cache import descriptors, eviction
from streamkit.cache.eviction import is_extract
from streamkit.cache.waiting import attempts
from streamkit.errors import CacheError, ConfigError, StreamkitError
from streamkit.stores import Location
from streamkit.stores.transfer.request import FileTarget
from streamkit.stores.urls import is_url, refuse_mistyped_url
from streamkit.threads import Cancelled, cancellation
from streamkit.units import GB, format_size

T = TypeVar("T")
log = logging.getLogger("streamkit")

_OURS = re.compile(r"([0-9a-f]{16}-\d+)\.(shard|part|claim|lease)")
_LARGEST_MARGIN = 5 * GB
# In a folder of more files than this, a running total saves listing it for every download.
_QUICK_TO_LIST = 256
_TOTAL_BYTES, _DISK_BLOCK = 8, 4096
_BRIEFLY, _CEILING_LASTS = 0.5, 5.0  # seconds
_SHARE_OF_QUOTA = 0.8


#: The names in the folder, by kind.
_Files = defaultdict[str, set[str]]


def _entries(files: _Files) -> set[str]:
    """The names that count against the limit."""
    return files["shard"] | files["part"] | files["claim"] | files["lease"]


def size_of(name: str) -> int:
    """The size that a cache name states, which is 0 for an extract."""
    return int(name[17:])


def extract_of(name: str) -> str:
    """The name of a shard's extract. It begins like the shard's own, so that leases cover both."""
    return f"{name[:16]}-0"


def estimated(key: str, size: int) -> str:
    """The name of a shard whose size is not known until it is made. It is then charged as it is."""
    return f"{key}-0{size}"


def _default_base() -> str:
    """The folder that holds the cache, where the user names none.

    A cluster's home folder is shared and small, so there the cache goes to the machine's own disk.
    """
    usual = platformdirs.user_cache_dir("streamkit")
    return tempfile.gettempdir() if system.is_network_disk(Path(usual)) else usual


@cache
def _note_network_disk(path: Path) -> None:
    if system.is_network_disk(path):
        log.warning(
            "The cache %s is on a network disk, which is slow, and whose locks may not reach other "
            "machines. Give `local` (or STREAMKIT_CACHE) a disk of this machine.",
            path,
        )


def _nothing() -> None:
    pass


class CachedShard(NamedTuple):
    """A shard in the cache: the URL of the dataset that it came from, and its bytes."""

    source: str
    size: int


class CacheFolder:
    """Gives shards room on disk within a limit, and evicts those that will be needed last."""

    #: The label on a file that names its dataset, only for `streamkit cache list`.
    SOURCE = "streamkit.source"
    #: The subfolder for what is known of Parquet files. It does not count against the limit.
    NOTES = "parquet"

    def __init__(self, local: Location | None = None, limit: int | None = None) -> None:
        base = local or os.environ.get("STREAMKIT_CACHE") or _default_base()
        if is_url(os.fspath(base)):
            raise ConfigError(
                "The cache (`local` or STREAMKIT_CACHE) is a URL. Give a folder on this machine."
            )
        refuse_mistyped_url(os.fspath(base))
        # One per user, so that nobody reads, or is locked out by, another's files.
        self.path = Path(system.absolute(base), f"streamkit-{system.user()}")
        self.limit = limit
        self._own: frozenset[str] = frozenset()
        self._dataset = ""
        self._announcement: eviction.Announcement | None = None
        #: The limit on the whole folder, as the last listing found it. Other jobs' limits may raise it.
        self._ceiling: float = limit or math.inf
        self._listed_at = 0.0
        self._quota = math.inf

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_announcement": None}

    def adopt(self, names: Iterable[str]) -> None:
        """Say which shards this job reads, and show its limit to other jobs for as long as it lives."""
        shards = sorted(set(names))
        self._own = frozenset([*shards, *map(extract_of, shards)])
        self._dataset = xxh3_64_hexdigest(" ".join(shards).encode())
        if self._own:
            _note_network_disk(self.path)
            with suppress(OSError), self._locked():
                self._announce()

    def _announce(self) -> None:
        if not (self._announcement and self._announcement.stands):
            self._announcement = eviction.Announcement(self.path, self.limit, self._dataset)

    def file(self, name: str, kind: str = "shard") -> Path:
        return self.path / f"{name}.{kind}"

    @contextmanager
    def translate_os_errors(self) -> Iterator[None]:
        """Turn an OSError into a CacheError that names the folder and says what to do."""
        try:
            yield
        except StreamkitError:
            raise
        except OSError as error:
            advice = "Give `local` (or STREAMKIT_CACHE) a folder that can be written."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                advice = "Free some disk space, lower `cache_limit`, or give `local` a larger disk."
            elif error.errno in (errno.EMFILE, errno.ENFILE):
                advice = "Raise the limit on open files (`ulimit -n`)."
            raise CacheError(
                f"Cannot use the cache {self.path}: {error.strerror or error}. {advice}"
            ) from None

    def used(self) -> int:
        """The bytes that count against the limit now."""
        return self._charge(_entries(self._list()))

    def current_capacity(self) -> int:
        """`capacity`, given what the folder holds now."""
        with self.translate_os_errors():
            return self.capacity(self.used())

    def _charge(self, names: Iterable[str]) -> int:
        """The bytes that these names count against the limit."""
        return sum(self._size(name) if name[17] == "0" else size_of(name) for name in names)

    def _size(self, name: str) -> int:
        """The bytes of an extract, or of a shard whose name only estimates its size."""
        if is_extract(name):
            return self._extract_size(name)
        with suppress(OSError):
            return self.file(name).stat().st_size
        return max(size_of(name), self._extract_size(name))

    def _extract_size(self, name: str) -> int:
        """The bytes that an extract holds, or that its claim says it will hold."""
        held = claimed = 0
        with suppress(OSError):
            held = system.disk_use(self.file(name, "part"))
        with suppress(OSError):
            claimed = int.from_bytes(system.read_locked(self.file(name, "claim"))[:_TOTAL_BYTES])
        return max(held, claimed)

    def capacity(self, used: int, limit: float | None = None) -> int:
        """What the folder may grow to: the limit, or less if that would leave the disk no margin."""
        reach = used + system.free_space(self.path)
        reach -= min(reach // 10, _LARGEST_MARGIN)
        return int(min(reach, limit or self.limit or math.inf, self._quota))

    def within_quota(self, fill: Callable[[], T]) -> T:
        """`fill` the cache. A disk quota shows only once it is passed, and then becomes the cache's limit."""
        while True:
            began_under = self._quota
            try:
                return fill()
            except OSError as error:
                if error.errno != errno.EDQUOT:
                    raise
                if self._quota < began_under:  # all the downloads that were under way meet it at once
                    continue
                held = self._disk_use()
                if not held:
                    raise
            is_first = self._quota == math.inf
            # The rest is left for the user's checkpoints.
            self._quota = min(self._quota, _SHARE_OF_QUOTA * min(held, began_under))
            if is_first:
                log.warning(
                    "The cache %s has met a disk quota, and keeps to %s.", self.path, format_size(self._quota)
                )

    def _disk_use(self) -> int:
        files, total = self._list(), 0
        for kind in ("shard", "part"):
            for name in files[kind]:
                with suppress(OSError):
                    total += system.disk_use(self.file(name, kind))
        return total

    @contextmanager
    def claim(
        self, name: str, needed: bool = True, on_room: Callable[[], None] = _nothing, growth: int = 0
    ) -> Iterator[bool]:
        """Hold room for a shard or for an extract's `growth`, and the sole right to write or evict it.

        One that is not `needed` yet displaces nothing that will be read soon, and may get False instead.
        `on_room` is called once it has its room, through this claim or another's.
        """
        fd = self._take_claim(name, needed, may_evict=True, on_room=on_room, growth=growth)
        if fd is None:
            yield False
            return
        try:
            on_room()
            yield True
        finally:
            self._release(name, fd, keep_part=is_extract(name))

    @contextmanager
    def part(self, name: str, may_evict: bool) -> Iterator[FileTarget | None]:
        """Claim a shard, and open the part in which some of its bytes can wait for its download.

        It gives None if the shard is whole by now, or the cache has no room or cannot be written.
        """
        fd, kept = None, False
        with suppress(OSError):
            fd = self._take_claim(name, needed=False, may_evict=may_evict)
        try:
            if fd is None or self.file(name).exists():
                yield None
            else:
                with FileTarget(self.file(name, "part")) as file:
                    yield file
                kept = True
        finally:
            if fd is not None:
                self._release(name, fd, kept)

    def _take_claim(
        self,
        name: str,
        needed: bool,
        may_evict: bool,
        on_room: Callable[[], None] = _nothing,
        growth: int = 0,
    ) -> int | None:
        """Make room for `name` and lock its claim. Gives the descriptor, or None if there is no room."""
        path = self.file(name, "claim")
        # Holders wait for nothing but the store, so this cannot deadlock.
        for _ in attempts(path):
            if descriptors.is_held(path):
                on_room()
                continue
            with self._room_for(name, needed, may_evict, growth) as found:
                if found:
                    with suppress(BlockingIOError):  # a rival was first
                        return self._hold_claim(name, growth)
                    continue
                if not needed:
                    break
                blocker = self._busy_claim(size_of(name) + growth)
            for _ in attempts(blocker):
                if not descriptors.is_held(blocker):
                    break
        return None

    def _hold_claim(self, name: str, growth: int) -> int:
        """Lock a claim, and write into it the size that a growing extract will reach."""
        size = growth and self._extract_size(name) + growth
        fd = descriptors.hold(self.file(name, "claim"))
        if size:
            with suppress(OSError):
                os.write(fd, size.to_bytes(_TOTAL_BYTES))
        return fd

    @contextmanager
    def _room_for(self, name: str, needed: bool, may_evict: bool = True, growth: int = 0) -> Iterator[bool]:
        """Evict until `name` fits, if it can, and say under the folder's lock whether it does."""
        while True:
            with self._locked() as lock:
                counted = any(self.file(name, kind).exists() for kind in ("shard", "part", "claim"))
                size = growth or (0 if counted else size_of(name))
                victims = self._victims(lock, name, size, needed) if size else []
                if not (victims and may_evict):
                    yield victims == []
                    return
            self._evict(victims)

    def _release(self, name: str, fd: int, keep_part: bool = False) -> None:
        """End a claim, and remove the unfinished download unless told to keep it."""
        path = self.file(name, "claim")
        try:
            with suppress(OSError):
                if descriptors.is_at(fd, path):
                    if not keep_part:
                        self.remove(name, "part")
                    # Under the lock, or a listing might miss both the claim and the shard that it became.
                    # Cancelled work does not wait for it, and leaves an empty file for the next sweep.
                    with suppress(Cancelled), self._locked(grace=_BRIEFLY):
                        system.remove(path)
        finally:
            descriptors.close(fd)

    def admit(self, name: str, fd: int, source: str) -> None:
        """Make the verified `.part` of a claimed shard, which is open as `fd`, the shard."""
        part = self.file(name, "part")
        if not descriptors.is_at(fd, part):  # it was deleted, and may be another job's by now
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        system.set_label(fd, self.SOURCE, source)
        system.replace(part, self.file(name))

    def drop_part(self, name: str) -> None:
        """Remove a part that nobody is downloading."""
        with suppress(OSError):
            if not descriptors.is_held(self.file(name, "claim")):
                self.remove(name, "part")

    def remove(self, name: str, kind: str = "shard") -> None:
        with suppress(FileNotFoundError):
            # Emptied first: readers keep shards open, and an open file would keep its disk space.
            with suppress(PermissionError):
                os.truncate(self.file(name, kind), 0)
            system.remove(self.file(name, kind))

    def _evict(self, names: Iterable[str]) -> None:
        for name in names:
            cancellation().check()
            if not self.file(name, "claim").exists():
                self.remove(name)
                self.remove(name, "part")

    def lease(self, data: bytes) -> tuple[Path, int] | None:
        """Publish a lease if there is room. It lasts until its descriptor is closed."""
        name = f"{uuid.uuid4().hex[-16:]}-{len(data)}"
        with suppress(OSError), self._room_for(name, needed=False) as found:
            self._announce()
            if found:
                path = self.file(name, "lease")
                fd = descriptors.hold(path)
                with suppress(OSError):
                    os.write(fd, data)
                return path, fd
        return None

    def contents(self) -> list[CachedShard]:
        """Every shard and extract in the cache."""
        files = self._list()
        paths = {name: self.file(name) for name in files["shard"]}
        paths |= {name: self.file(name, "part") for name in filter(is_extract, files["part"])}
        return [
            CachedShard(system.label(path, self.SOURCE) or "(source not recorded)", self._charge([name]))
            for name, path in paths.items()
        ]

    def clear(self) -> int:
        """Remove every shard that is not being written, and say how many bytes that freed."""
        if not self.path.exists():
            return 0
        with self._locked():
            before, files = self.used(), self._sweep()
        self._evict(files["shard"] | files["part"])
        shutil.rmtree(self.path / self.NOTES, ignore_errors=True)
        with self._locked() as lock:
            os.ftruncate(lock, 0)
            return max(before - self.used(), 0)

    @contextmanager
    def _locked(self, grace: float = 0) -> Iterator[int]:
        """Hold the folder's lock. Gives the descriptor of its file, which stores the running total."""
        path = self.path / "lock"
        for _ in attempts(path, grace):
            with ExitStack() as stack:
                try:
                    stack.enter_context(descriptors.turn_at(path))
                    fd = self._hold_lock(path)
                    stack.callback(descriptors.close, fd)
                except BlockingIOError:
                    continue
                yield fd
                return

    def _hold_lock(self, path: Path) -> int:
        try:
            self.prepare()
            return descriptors.hold(path)
        except FileNotFoundError:  # it was deleted just then
            self.prepare()
            return descriptors.hold(path)

    def prepare(self) -> None:
        """Make sure that the folder exists, and that no other user can read it."""
        if not system.make_private(self.path):
            raise ConfigError(
                f"The cache folder {self.path} belongs to another user, who could read the data. Have them "
                "remove it, or give `local` (or STREAMKIT_CACHE) another folder."
            )

    def _list(self) -> _Files:
        files: _Files = defaultdict(set)
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self.path):
                if match := _OURS.fullmatch(name):
                    files[match[2]].add(match[1])
                else:
                    files["other"].add(name)
        return files

    def _sweep(self) -> _Files:
        """The files, once the claims and leases that dead processes left are gone."""
        files = self._list()
        for kind in ("claim", "lease"):
            for name in list(files[kind]):
                if not descriptors.is_held(self.file(name, kind)):
                    system.remove(self.file(name, kind), missing_ok=True)
                    files[kind].remove(name)
        return files

    def _victims(self, lock: int, name: str, size: int, needed: bool) -> list[str] | None:
        """What to evict before `size` bytes fit, or None if they cannot. With no victim they are counted."""
        # The total only ever counts too much, so a crash or a deleted file costs a listing and no more.
        used = int.from_bytes(system.read_at(lock, _TOTAL_BYTES, 0))
        many = used > 0
        recent = time.monotonic() < self._listed_at + _CEILING_LASTS
        if not many or used + size > self.capacity(used, self._ceiling if recent else None):
            files, self._listed_at = self._sweep(), time.monotonic()
            many = len(_entries(files)) > _QUICK_TO_LIST
            used = self._charge(_entries(files)) + (_TOTAL_BYTES if many else 0)
            capacity, evictable = self._share(files, used)
            if used + size > capacity:
                spare = self.capacity(used) // 100 if many else 0
                names = [other for other in evictable if other != name]
                choice = eviction.Choice(files, self.file, self._charge)
                return choice.victims(names, capacity, used + size - capacity, spare, needed)
        if many:
            system.write_at(lock, (used + size).to_bytes(_TOTAL_BYTES), 0)
        else:
            os.ftruncate(lock, 0)
        return []

    def _share(self, files: _Files, used: int) -> tuple[int, list[str]]:
        """What this job may let the folder grow to, and what it may evict to keep to that.

        Beside a job with a larger limit, its own covers its own shards alone, and the larger covers all.
        """
        limit = self.limit or math.inf
        larger = [job for job in eviction.running(self.path, files["other"]) if job.size > limit]
        beside_others = limit + self._charge(_entries(files) - self._own) if larger else limit
        if any(job.dataset == self._dataset for job in larger):
            beside_others = math.inf
        self._ceiling = min(beside_others, max((job.size for job in larger), default=limit))
        # The room that downloads have claimed may still show as free, and each will fill its last block.
        arriving = (files["claim"] | set(filterfalse(is_extract, files["part"]))) - files["shard"]
        claimed = self._charge(arriving) + _DISK_BLOCK * len(arriving)
        capacity = self.capacity(used - claimed, self._ceiling)
        evictable = (files["shard"] | files["part"]) - files["claim"]
        return capacity, list(evictable & self._own if larger and capacity == beside_others else evictable)

    def _busy_claim(self, size: int) -> Path:
        """A claim whose end may make room. With none, only leases can be in the way, and they yield."""
        files = self._sweep()
        if files["claim"]:
            return self.file(min(files["claim"] & self._own or files["claim"]), "claim")
        capacity = self.capacity(self.used())
        if size > capacity:
            raise CacheError(
                f"The cache {self.path} has room for {format_size(capacity)}, but one shard takes "
                f"{format_size(size)}. Free some disk space, or give `local` a larger disk."
            )
        if not files["shard"] | files["part"]:  # or the claim that was in the way has just ended
            for name in files["lease"]:
                system.remove(self.file(name, "lease"), missing_ok=True)
        return self.path / "nothing"
