"""Open shard files, and reads from them that are checked sample by sample."""

import mmap
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from streamkit import system
from streamkit.mds.shard import ShardInfo, read_header
from streamkit.open_files import most_shards
from streamkit.units import MB


def trailer_size(info: ShardInfo) -> int:
    """The bytes that the cache appends to a shard: a checksum per sample, if its header has none."""
    return 0 if info.header_hash else 8 * info.samples


def chunks(fd: int) -> Iterator[bytes]:
    position = 0
    while chunk := system.read_at(fd, MB, position):
        position += len(chunk)
        yield chunk


def read_exactly(fd: int, start: int, end: int) -> bytes:
    """The bytes from `start` to `end`. Raises ValueError if the file is shorter."""
    data = system.read_at(fd, end - start, start)
    while len(data) < end - start:  # one call gives at most 2 GB
        more = system.read_at(fd, end - start - len(data), start + len(data))
        if not more:
            raise ValueError("it is cut short")
        data += more
    return data


class Fingerprint(NamedTuple):
    """What shows that a file has changed."""

    size: int
    modified: int  # in nanoseconds


class OpenShard:
    """Reads checked samples from a shard's file, which is closed when the last reader drops it.

    Its methods raise ValueError on finding damage.
    """

    __slots__ = ("__weakref__", "_map", "checksums", "fd", "fingerprint", "nulls", "offsets", "root")

    def __init__(self, path: os.PathLike[str], info: ShardInfo, trailer: int = 0) -> None:
        self.fd = system.open_file(path)
        self.fingerprint = self._fingerprint()
        size = info.raw.size + trailer
        if self.fingerprint.size != size:
            raise ValueError(f"it has {self.fingerprint.size} bytes, not {size}")
        header = read_header(info, partial(read_exactly, self.fd))
        self.offsets, self.checksums, self.nulls = header.offsets, header.checksums, header.nulls
        self.root = header.root
        self._map: weakref.ref[mmap.mmap] | None = None
        if trailer and not info.header_hash:
            self.checksums = np.frombuffer(read_exactly(self.fd, info.raw.size, size), np.uint64).data

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone when the interpreter exits
        if hasattr(self, "fd"):
            close(self.fd)

    def _fingerprint(self) -> Fingerprint:
        status = os.fstat(self.fd)
        return Fingerprint(status.st_size, status.st_mtime_ns)

    def map(self) -> mmap.mmap:
        """The file in memory, while a caller keeps it. Threads share it, as it takes a descriptor."""
        mapped = self._map() if self._map else None
        if mapped is None:
            mapped = mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ)
            self._map = weakref.ref(mapped)
        return mapped

    def check_unchanged(self) -> None:
        if self._fingerprint() != self.fingerprint:
            raise ValueError("it changed while it was being read")

    def check(self, row: int, checksum: int) -> None:
        """Verify a sample that was just read: by its checksum, or else by the file being unchanged."""
        if self.checksums is None:
            self.check_unchanged()
        elif self.checksums[row] != checksum:
            raise ValueError(f"its sample {row} does not match its checksum")

    def read(self, row: int) -> bytes:
        data = read_exactly(self.fd, self.offsets[row], self.offsets[row + 1])
        self.check(row, xxh3_64_intdigest(data))
        return data

    def read_into(self, row: int, buffers: Sequence[Any]) -> None:
        """Fill `buffers` with a sample's bytes, in order."""
        if system.read_into(self.fd, buffers, self.offsets[row]) != self.offsets[row + 1] - self.offsets[row]:
            raise ValueError(f"its sample {row} is cut short")
        state = xxh3_64()
        for buffer in buffers:
            state.update(buffer)
        self.check(row, state.intdigest())


_held_open: dict[int, int] = {}  # by thread
system.at_fork(after_in_child=_held_open.clear)


@contextmanager
def held_open(count: int) -> Iterator[bool]:
    """Whether this thread may hold `count` shards open at once, beside those that other threads hold."""
    _held_open[threading.get_ident()] = count
    try:
        yield sum(_held_open.copy().values()) <= most_shards()
    finally:
        del _held_open[threading.get_ident()]


class OpenFiles:
    """Keeps the shards that were last used open. It has no lock, so that a fork can happen at any moment."""

    # One bound for the process, however many datasets it has.
    _all: OrderedDict[tuple[object, Hashable], OpenShard] = OrderedDict()  # noqa: RUF012

    def __init__(self) -> None:
        self._owner = object()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, ()

    def get(self, key: Hashable) -> OpenShard | None:
        try:
            self._all.move_to_end((self._owner, key))
            return self._all[self._owner, key]
        except KeyError:
            return None

    def put(self, key: Hashable, file: OpenShard) -> OpenShard:
        self._all[self._owner, key] = file
        with suppress(KeyError):
            while len(self._all) > most_shards():
                self._all.popitem(last=False)
        return file

    def drop(self, key: Hashable) -> None:
        self._all.pop((self._owner, key), None)

    def __del__(self) -> None:
        for key in list(self._all):
            if key[0] is self._owner:
                self._all.pop(key, None)
