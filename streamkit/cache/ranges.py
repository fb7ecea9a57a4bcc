"""Single samples fetched by range, for when waiting for their whole shards would cost more.

What is fetched goes into the shard's part in the cache, under the shard's claim. So another process that
wants the same bytes finds them there, and the shard's download leaves them out.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streamkit.cache.files import read_exactly
from streamkit.cache.reader import RawSample, ShardReader
from streamkit.errors import DataError, StoreError
from streamkit.mds.shard import Header, read_header
from streamkit.open_files import most_downloads
from streamkit.order.hashing import Ints
from streamkit.stores.transfer.request import FileTarget, MemoryTarget, Transfer
from streamkit.threads import cancellation, interruptibly, threaded
from streamkit.units import KB, MB

_AT_ONCE = 64
_HEADERS_KEPT = 64
# A request's delay, as the bytes that could have come in that time: alone, and among many at once.
_REQUEST_ALONE, _REQUEST_AMONG_MANY = MB // 2, 32 * KB

_Read = Callable[[int, int], bytes]


class _Head(NamedTuple):
    """A shard's header, and the bytes that were fetched for it, which may reach into the samples."""

    header: Header
    data: bytes


def _refuse_whole_file(transfer: Transfer) -> None:
    if not transfer.is_partial:
        raise StoreError("The server ignores ranges.")


def _sample(head: _Head, row: int, read: _Read) -> RawSample:
    header, known = head
    start, end = header.offsets[row], header.offsets[row + 1]
    data = known[start:end] + read(min(max(start, len(known)), end), end)
    if header.checksums is None or xxh3_64_intdigest(data) != header.checksums[row]:
        raise ValueError(f"sample {row} does not match its checksum")
    return RawSample(data, (header.nulls or {}).get(row, ()))


class RangeReader:
    """Fetches single samples, each checked against its checksum, from shards that are not on disk."""

    def __init__(self, shards: ShardReader) -> None:
        self._shards = shards
        self._heads: dict[int, _Head] = {}
        self._spent: Counter[int] = Counter()
        self._begun: list[int] = []

    def __reduce__(self) -> tuple[type["RangeReader"], tuple[ShardReader]]:
        return RangeReader, (self._shards,)

    def _possible(self, shard: int) -> bool:
        info, store = self._shards.infos[shard], self._shards.origin(shard)[0].stores[0]
        return bool(info.header_hash) and not info.zipped and store.cheap_ranges

    def _sample_size(self, shard: int) -> int:
        return self._shards.infos[shard].raw.size // self._shards.infos[shard].samples

    def _read(self, shard: int, start: int, end: int) -> bytes:
        """One attempt: retries and mirrors are left to the shard's download."""
        if start >= end:
            return b""
        store, target = self._shards.origin(shard)[0].stores[0], MemoryTarget(start, end)
        try:
            store.request(
                self._shards.infos[shard].raw.name, Transfer((start, end), target.write, _refuse_whole_file)
            )
        except (StoreError, DataError) as error:
            raise ValueError(error) from None
        self._shards.counts["bytes_fetched"] += end - start
        return target.value()

    def _head(self, shard: int, read: _Read) -> _Head:
        pieces = []

        def read_and_keep(start: int, end: int) -> bytes:
            pieces.append(read(start, end))
            return pieces[-1]

        header = read_header(self._shards.infos[shard], read_and_keep)
        self._shards.origin(shard)[0].index.check_schema(header.root)
        return _Head(header, b"".join(pieces))

    def _find_head(self, shard: int, part: FileTarget | None) -> _Head:
        if not (head := self._heads.get(shard)) and part:
            with suppress(ValueError):
                return self._head(shard, partial(read_exactly, part.fd))
        head = head or interruptibly(lambda: self._head(shard, partial(self._read, shard)))
        if part:
            part.write(0, head.data)
        return head

    def _samples(self, shard: int, rows: list[int], threads: int, may_evict: bool) -> dict[int, RawSample]:
        """By row. It gives none if the shard has meanwhile been downloaded. Raises ValueError or OSError."""
        with cancellation().awaited(), self._shards.cache.part(self._shards.names[shard], may_evict) as part:
            if not part and self._shards.is_local(shard):
                return {}
            head = self._heads[shard] = self._find_head(shard, part)
            found = {}
            if part:
                for row in rows:
                    with suppress(ValueError):
                        found[row] = _sample(head, row, partial(read_exactly, part.fd))

            def fetch(row: int) -> RawSample:
                sample = _sample(head, row, partial(self._read, shard))
                if part:
                    assert isinstance(sample.data, bytes)
                    part.write(head.header.offsets[row], sample.data)
                return sample

            missing = [row for row in rows if row not in found]
            return found | dict(zip(missing, threaded(fetch, missing, threads), strict=True))

    def read_one(self, sample: int) -> RawSample:
        """By range, until a shard's ranges have cost half of what the shard does; then from the cache."""
        shard, row = (int(found[0]) for found in self._shards.locate(np.array([sample])))
        if self._shards.names[shard] and self._possible(shard) and not self._shards.is_local(shard):
            self._spent[shard] += self._sample_size(shard) + _REQUEST_ALONE
            if self._spent[shard] < self._shards.infos[shard].raw.size // 2:
                if len(self._heads) > _HEADERS_KEPT:
                    self._heads.clear()
                try:
                    # One sample is not worth the shard that would be evicted to keep it.
                    if found := self._samples(shard, [row], 1, may_evict=False):
                        return found[row]
                except (ValueError, OSError):
                    self._spent[shard] = self._shards.infos[shard].raw.size
        return self._shards.read_one(shard, row)

    def read_batch(self, samples: Ints, budget: float) -> dict[int, RawSample]:
        """Those of `samples` that are not on disk, if that takes under `budget` bytes and saves time."""
        wanted: dict[int, list[int]] = {}
        for shard, row in zip(
            *(found.tolist() for found in self._shards.locate(np.unique(samples))), strict=True
        ):
            wanted.setdefault(shard, []).append(row)
        wanted = {shard: rows for shard, rows in wanted.items() if not self._shards.is_local(shard)}
        if not wanted or not all(map(self._possible, wanted)):
            return {}
        infos, count = [self._shards.infos[shard] for shard in wanted], sum(map(len, wanted.values()))
        size = sum(self._sample_size(shard) * len(rows) for shard, rows in wanted.items())
        size += sum(16 * info.samples for info in infos)
        delay = (count + len(wanted)) * _REQUEST_AMONG_MANY
        if size > budget or size + delay > sum(info.raw.size for info in infos) // 2:
            return {}
        self._begun += wanted

        def read(shard: int) -> dict[int, RawSample]:
            threads = math.ceil(_AT_ONCE * len(wanted[shard]) / count)
            found = self._samples(shard, wanted[shard], threads, may_evict=True)
            return {int(self._shards.starts[shard]) + row: sample for row, sample in found.items()}

        try:
            # One header alone, since a server that ignores ranges begins to send the whole shard.
            self._samples(next(iter(wanted)), [], 1, may_evict=True)
            by_shard = threaded(read, wanted, min(_AT_ONCE, most_downloads()))
            return {number: sample for found in by_shard for number, sample in found.items()}
        except (ValueError, OSError):
            return {}
        finally:
            self._heads.clear()

    def drop_parts(self) -> None:
        """Remove what `read_batch` left of shards whose downloads never began."""
        while self._begun:
            self._shards.cache.drop_part(self._shards.names[self._begun.pop()])
