"""What each running loader will read and when, published so that any process can evict the right shard.

A lease is advice: a wrong or missing one costs a download, never a wrong sample.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamkit.order.hashing import Ints

Tags = NDArray[np.uint32]

_HEADER = struct.Struct("<5d")
_ROW = np.dtype([("tag", "<u4"), ("first", "<f4"), ("last", "<f4")])


class Progress(NamedTuple):
    """The start of a lease. Positions count from the start of the epoch."""

    #: It is a whole number, so its first byte is the zero that `system.read_locked` gives for it.
    now: float
    #: How far ahead of that shards are prefetched.
    horizon: float
    end: float
    epoch: float
    #: How far it may be ahead of another rank, with the shards that lie between them still in the cache.
    lead: float

    def to_bytes(self) -> bytes:
        return _HEADER.pack(*self)

    @staticmethod
    def of(lease: bytes) -> "Progress | None":
        """The header of a lease, or None if the lease is cut short."""
        is_whole = len(lease) >= _HEADER.size and not (len(lease) - _HEADER.size) % _ROW.itemsize
        return Progress(*_HEADER.unpack_from(lease)) if is_whole else None

    def outruns(self, other: "Progress") -> bool:
        """Whether it is past its `lead` over a rank of the same run, which has epochs of the same length."""
        ahead = (self.epoch - other.epoch) * self.end + self.now - other.now
        return self.end == other.end and ahead > self.lead


def tag_of(name: str) -> int:
    """The number by which leases name a shard and its extract."""
    return int(name[:8], 16)


def size_for(visits: int) -> int:
    """The bytes of a lease that lists so many visits."""
    return _HEADER.size + visits * _ROW.itemsize


def encode(tags: Tags, first: Ints, last: Ints) -> bytes:
    """The rows that follow a lease's header: a shard's tag, and the first and last position of a visit."""
    rows = np.empty(len(tags), _ROW)
    rows["tag"], rows["first"] = tags, first
    rows["last"] = np.nextafter(last.astype(np.float32), np.float32(np.inf))  # rounding must not end it early
    return rows.tobytes()


@np.errstate(all="ignore")  # a damaged lease may hold any number
def rate(names: list[str], leases: Iterable[bytes]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each shard: in how many positions it is next read, and whether a prefetch must leave it alone."""
    known, places = np.unique(np.array([tag_of(name) for name in names], np.uint32), return_inverse=True)
    distance = np.full(len(known), np.inf)
    near, begun, pending = (np.zeros(len(known), bool) for _ in range(3))
    for lease in leases:
        progress = Progress.of(lease)
        if progress is None:
            continue
        now, horizon, end, *_ = progress
        rows = np.frombuffer(lease, _ROW, offset=_HEADER.size)
        rows = rows[np.isin(rows["tag"], known)]
        shards = np.searchsorted(known, rows["tag"])
        wait, coming = np.maximum(rows["first"] - np.float64(now), 0), rows["last"] >= np.float64(now)
        np.fmin.at(distance, shards[coming], wait[coming])
        near[shards[coming & (wait <= horizon)]] = True
        begun[shards[wait == 0]] = True
        pending[shards[coming & (rows["first"] < end)]] = True
    # A shard that one lane has read and another has yet to read would be fetched twice in one epoch.
    return distance[places], (near | (begun & pending))[places]
