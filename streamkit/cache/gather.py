"""Many small samples in one system call, where a read of each would cost more than its bytes."""

import mmap
import os
import threading
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from xxhash import xxh3_64_intdigest

from streamkit import system
from streamkit.cache.files import OpenShard
from streamkit.order.hashing import Hashes, Ints

_IDLE_SAMPLES = 1024  # read from other shards, after which a shard is unmapped


class PackedSamples(NamedTuple):
    """Samples that lie together in `data`, which the thread's next gather may overwrite."""

    data: mmap.mmap | bytes
    starts: Ints
    ends: Ints


class _MappedShard:
    """A shard in memory, and its header as arrays."""

    def __init__(self, file: OpenShard) -> None:
        self._bytes = np.frombuffer(file.map(), np.uint8)
        self.address = self._bytes.ctypes.data
        offsets = np.asarray(file.offsets)
        self.starts, self.ends = offsets[:-1], offsets[1:]
        self.checksums: Hashes | None = None if file.checksums is None else np.asarray(file.checksums)
        self.used = 0


class _ThreadMaps(threading.local):
    """What one thread has mapped: its scratch file, and the shards that it is reading."""

    def __init__(self) -> None:
        self.scratch: system.MemoryFile | None = None
        # Weak, so that closing a shard unmaps it even for a thread that is idle.
        self._maps: WeakKeyDictionary[OpenShard, _MappedShard] = WeakKeyDictionary()
        self._samples = 0

    def mapped(self, files: list[OpenShard], samples: int) -> list[_MappedShard]:
        """Map `files`, from which so many `samples` are about to be read, and unmap idle shards.

        Only the shards being read stay mapped, since their pages count as this process's.
        """
        self._samples += samples
        maps = self._maps
        found = [maps.get(file) or maps.setdefault(file, _MappedShard(file)) for file in files]
        for shard in found:
            shard.used = self._samples
        if len(maps) > len(found):
            for file, shard in list(maps.items()):
                if shard.used < self._samples - _IDLE_SAMPLES:
                    del maps[file]
        return found


_thread = _ThreadMaps()


def gather(files: Mapping[int, OpenShard], shards: Ints, rows: Ints) -> PackedSamples:
    """Copy these rows of these shards into one buffer, and verify them.

    Raises ValueError or OSError if any sample is damaged.

    The shards are mapped, but only the kernel touches them: it gives an error for a file that has been cut
    short, where this process would get a bus error.
    """
    numbers, order = sorted(files), np.argsort(shards)
    cuts = [*np.searchsorted(shards[order], numbers).tolist(), len(rows)]
    mapped, rows = _thread.mapped([files[number] for number in numbers], len(rows)), rows[order]
    parts = [(shard, rows[low:high]) for shard, (low, high) in zip(mapped, pairwise(cuts), strict=True)]
    spans = np.empty((len(rows), 2), np.uintp)
    starts = np.concatenate([shard.starts[own] for shard, own in parts])
    spans[:, 0] = np.repeat(np.array([shard.address for shard in mapped], np.uintp), np.diff(cuts)) + starts
    spans[:, 1] = sizes = np.concatenate([shard.ends[own] for shard, own in parts]) - starts
    ends = np.cumsum(sizes, dtype=np.int64)
    scratch, size = _thread.scratch, int(ends[-1])
    if scratch is None or scratch.pid != os.getpid() or len(scratch.data) < size:
        _thread.scratch = scratch = system.MemoryFile(2 * size + 1)
    if scratch.fill(spans) != size:
        raise ValueError("a shard is cut short")
    copied = memoryview(scratch.data)
    sums = np.array([xxh3_64_intdigest(copied[a:b]) for a, b in pairwise([0, *ends.tolist()])], np.uint64)
    for number, (shard, own), low in zip(numbers, parts, cuts, strict=False):
        if shard.checksums is None:
            files[number].check_unchanged()
        elif shard.checksums[own].tobytes() != sums[low : low + len(own)].tobytes():
            raise ValueError("a sample does not match its checksum")
    bounds = np.empty((2, len(rows)), np.int64)
    bounds[:, order] = ends - sizes, ends
    return PackedSamples(scratch.data, *bounds)
