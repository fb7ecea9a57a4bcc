"""Shards of which only some samples are on disk, each at its own offset in a sparse file."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streamkit import system
from streamkit.cache.files import read_exactly
from streamkit.mds.shard import Header, ShardInfo, header_size, read_header
from streamkit.order.hashing import Ints
from streamkit.stores import Store
from streamkit.stores.transfer.request import Span
from streamkit.units import KB

#: A request's delay, as the bytes that could have come in that time, among many requests at once.
REQUEST_COST = 32 * KB
#: A node that reads this share of a shard downloads all of it, which costs at most 1.25 times as much.
WHOLE_FROM = 0.8


class Head(NamedTuple):
    """A shard's header, and the bytes that were read for it, which may reach into the samples."""

    header: Header
    data: bytes

    @staticmethod
    def read(info: ShardInfo, read: Callable[[int, int], bytes]) -> "Head":
        """Parse a header by way of `read(start, end)`. Raises ValueError if it is damaged."""
        pieces = []

        def read_and_keep(start: int, end: int) -> bytes:
            pieces.append(read(start, end))
            return pieces[-1]

        return Head(read_header(info, read_and_keep), b"".join(pieces))

    @staticmethod
    def in_file(info: ShardInfo, fd: int | None) -> "Head | None":
        """The header that an open file holds, or None if it has no sound one."""
        with suppress(ValueError):
            return None if fd is None else Head.read(info, partial(read_exactly, fd))
        return None

    def missing(self, rows: Iterable[int], fd: int | None) -> list[Span]:
        """The byte spans of those `rows`, in ascending order, that the file lacks. Neighbours are joined."""
        spans: list[Span] = []
        for row in rows:
            if fd is None or not _is_sound(self.header, fd, row):
                start, end = self.header.offsets[row], self.header.offsets[row + 1]
                start = spans.pop()[0] if spans and spans[-1][1] == start else start
                spans.append((start, end))
        return spans


def _is_sound(header: Header, fd: int, row: int) -> bool:
    """Whether the file holds a sample that matches its checksum."""
    assert header.checksums is not None
    with suppress(ValueError):
        data = read_exactly(fd, header.offsets[row], header.offsets[row + 1])
        return xxh3_64_intdigest(data) == header.checksums[row]
    return False


def sound_spans(info: ShardInfo, fd: int) -> list[Span]:
    """What a part of a shard already holds: the header, and the samples that match its checksums."""
    may_have_some = info.header_hash and not info.zipped and 0 < os.fstat(fd).st_size <= info.raw.size
    head = Head.in_file(info, fd) if may_have_some else None
    if head is None:
        return []
    spans, offsets = [(0, len(head.data))], head.header.offsets
    with suppress(OSError):
        for start, end in system.data_spans(fd):
            rows = range(bisect_left(offsets, start), bisect_right(offsets, end) - 1)
            spans += [(offsets[row], offsets[row + 1]) for row in rows if _is_sound(head.header, fd, row)]
    return spans


@contextmanager
def opened(path: Path) -> Iterator[int | None]:
    """A descriptor to read from, or None if there is no such file."""
    try:
        fd = system.open_file(path)
    except FileNotFoundError:
        yield None
        return
    try:
        yield fd
    finally:
        os.close(fd)


def has_ranges(info: ShardInfo, store: Store) -> bool:
    """Whether single samples can be fetched and checked."""
    return bool(info.header_hash) and not info.zipped and store.cheap_ranges


def range_requests(rows: Ints) -> int:
    """The requests that these rows take: one for the header, and one for each run of neighbours."""
    return 1 + int((np.diff(rows, prepend=-2) > 1).sum())


def is_worth_ranges(info: ShardInfo, rows: Ints) -> bool:
    """Whether these rows of a shard, which rise, cost less by range than the whole shard does."""
    share = len(rows) / info.samples
    return share < WHOLE_FROM and share * info.raw.size + range_requests(rows) * REQUEST_COST < info.raw.size


def extract_size(info: ShardInfo, rows: int) -> int:
    """About what so many rows take on a disk, with room for samples of twice the mean size."""
    return min(header_size(info) + 2 * rows * (info.raw.size // info.samples + 4 * KB), info.raw.size)
