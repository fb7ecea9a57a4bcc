"""Mixing the rows of a chunked source across shards, without decoding a chunk again for each of them.

The chunks are dealt into pools, so that every pool draws on the whole source. A worker decodes a pool's
chunks once, deals their rows among the pool's jobs in a scratch file, and then runs those jobs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from streamkit.mds.bulk import as_sample
from streamkit.mds.shard import ShardBuilder
from streamkit.order.hashing import hash_each
from streamkit.sources.base import Skip
from streamkit.sources.chunks import Chunk, ChunkedSource, RowBatch
from streamkit.sources.files.names import text_hash
from streamkit.sources.files.scratch import ScratchFile
from streamkit.units import GB, MB
from streamkit.write.encode.samples import SampleEncoder
from streamkit.write.encode.sink import Receipt
from streamkit.write.plan.cuts import MOST_PROBED_BYTES, SplitSamples, places_in
from streamkit.write.plan.jobs import Job, Task, fill_shards

#: A pool is as small as it can be with this many chunks and bytes, since more pools suit more workers.
_POOL_CHUNKS, _POOL_BYTES = 64, 256 * MB
#: To spare the scratch disk, one of large chunks has fewer of them.
_FEWEST_POOL_CHUNKS, _MOST_POOL_BYTES = 16, 2 * GB
#: Workers that would be idle share a pool, though each must decode all of it.
_MOST_SHARERS = 4
#: Rows are dealt by number and not by size, so jobs need more room to spare than others do.
_FILL = 0.9
#: Rows are encoded in batches, and go to the scratch file after several of those.
_BATCH_BYTES, _BATCH_ROWS, _HELD_BATCHES = MB, 2048, 8
_PROBED_CHUNKS, _PROBED_ROWS = 4, 32
_DEALT_ROWS, _ROW_OVERHEAD = 65_536, 32
_SPLIT_SEED, _DEAL_SEED, _ORDER_SEED = 1, 2, 3

Prepare = Callable[[RowBatch], Iterable[Any]]


def _assign_round_robin(places: np.ndarray, buckets: int) -> np.ndarray:
    """The bucket of each place. Each round starts at another bucket, which breaks any period in the data."""
    rounds, turns = np.divmod(places, buckets)
    starts = (hash_each(_DEAL_SEED, rounds) % np.uint64(buckets)).astype(np.int64)
    assigned: np.ndarray = (turns + starts) % buckets
    return assigned


@dataclass(frozen=True)
class Share:
    """The rows that fall in one of the splits that the user asked for. The default has them all."""

    shares: tuple[float, ...] = (1.0,)
    place: int = 0
    #: Where keys are made up: the number that they count on from.
    first_key: int = 0

    def rows(self, chunk: Chunk) -> np.ndarray:
        rows = np.arange(chunk.rows, dtype=np.int64)
        if len(self.shares) == 1:
            return rows
        hashes = hash_each(
            text_hash(chunk.name, _SPLIT_SEED), chunk.places(rows) + chunk.first + self.first_key
        )
        return np.flatnonzero(places_in(self.shares, hashes) == self.place)

    def count(self, chunk: Chunk) -> int:
        return chunk.rows if len(self.shares) == 1 else len(self.rows(chunk))


@dataclass(frozen=True)
class Pool:
    """Chunks whose `rows` rows are dealt among `jobs` jobs."""

    chunks: Sequence[Chunk]
    share: Share
    rows: int
    size: float
    jobs: int
    shuffle: bool

    def job_of(self, places: np.ndarray) -> np.ndarray:
        return _assign_round_robin(places, self.jobs) if self.shuffle else places * self.jobs // self.rows

    def job_sizes(self) -> list[int]:
        rounds, rest = divmod(self.rows, self.jobs)
        if not self.shuffle:
            return [b - a for a, b in pairwise(-(-n * self.rows // self.jobs) for n in range(self.jobs + 1))]
        last_round = np.bincount(self.job_of(np.arange(self.rows - rest, self.rows)), None, self.jobs)
        return [rounds + extra for extra in last_round.tolist()]


@dataclass
class RowJob(Job):
    """A job whose addresses are its rows themselves."""

    #: If they are encoded already: the shapes and the rounding that were noted then.
    noted: Receipt | None = None
    at_once: int = 1

    def shards(self, encoder: SampleEncoder, limit: int, receipt: Receipt) -> Iterator[ShardBuilder]:
        rows, noted = self.addresses, self.noted or Receipt()
        if self.noted is None:
            at_once = encoder.batch_size or self.at_once
            parts = (self.addresses[n : n + at_once] for n in range(0, len(rows), at_once))
            rows = [row for part in parts for row in encoder.encode_batch(RowBatch(len(part), part), noted)]
        receipt.shapes, receipt.rounding = dict(noted.shapes), noted.rounding
        builder = ShardBuilder(encoder.schema)
        if set(map(type, rows)) == {bytes} and builder.add_all(rows, limit):
            return iter([builder])
        samples = (row if isinstance(row, Skip) else as_sample(row) for row in rows)
        return fill_shards(encoder.schema, samples, limit, receipt)


@dataclass
class PoolTask:
    """The `wanted` jobs of a pool, by their place in it. They get their rows when the pool is decoded."""

    split: str
    pool: Pool
    wanted: Mapping[int, Job]

    def jobs(self, encoder: SampleEncoder) -> Iterator[Job]:
        """Decode the pool, and yield each job with its rows. Those wait on disk encoded, which is cheaper."""
        noted, reader = Receipt(), encoder.maker.reader
        if encoder.batch_size:  # a batch must not depend on which jobs are done together
            return self.dealt(reader, attrgetter("rows"), None)
        return self.dealt(reader, partial(encoder.encode_batch, receipt=noted), noted)

    def dealt(self, reader: Any, prepare: Prepare, noted: Receipt | None) -> Iterator[Job]:
        """Yield each wanted job with its rows, which `prepare` has made of the `reader`'s batches."""
        at_once = min(map(_at_once, self.pool.chunks))
        with ScratchFile() as scratch:
            for place, offsets in self._spill(reader, prepare, scratch).items():
                rows = list(chain.from_iterable(map(scratch.load, offsets)))
                if self.pool.shuffle:
                    order = np.argsort(hash_each(_ORDER_SEED + place, np.arange(len(rows))), kind="stable")
                    rows = list(map(rows.__getitem__, order.tolist()))
                job = self.wanted[place]
                yield RowJob(job.split, job.name, job.number, (), rows, job.witness, job.kept, noted, at_once)
                del rows

    def _spill(self, reader: Any, prepare: Prepare, scratch: ScratchFile) -> dict[int, list[int]]:
        """Write each job's rows to `scratch`, and return their offsets there."""
        offsets: dict[int, list[int]] = {place: [] for place in self.wanted}
        batches = self._batches(reader)
        while True:
            held = defaultdict[int, list[Any]](list)
            for places, batch in islice(batches, _HELD_BATCHES):
                for place, row in zip(places, prepare(batch), strict=True):
                    held[place].append(row)
            if not held:
                return offsets
            for place, rows in held.items():
                offsets[place].append(scratch.save(rows))

    def _batches(self, reader: Any) -> Iterator[tuple[list[int], RowBatch]]:
        """A few rows at a time, with the job of each."""
        wanted, start = np.isin(np.arange(self.pool.jobs), list(self.wanted)), 0
        for chunk in self.pool.chunks:
            rows = self.pool.share.rows(chunk)
            places = np.empty(len(rows), np.uint32)
            for first in range(0, len(rows), _DEALT_ROWS):  # dealing takes many times the room of its result
                own = places[first : first + _DEALT_ROWS]
                own[:] = self.pool.job_of(np.arange(start, start + len(own), dtype=np.int64))
                start += len(own)
            ours = wanted[places]
            if ours.any():
                rows, places, done = rows[ours], places[ours], 0
                for batch in reader.batches_of(chunk, rows, _at_once(chunk)):
                    yield places[done : done + batch.size].tolist(), batch
                    done += batch.size


class PooledSamples(SplitSamples):
    """A split's share of some chunks' rows; or those of them whose indices are `chosen`."""

    def __init__(
        self, source: ChunkedSource, numbers: Iterable[int], share: Share, chosen: np.ndarray | None = None
    ) -> None:
        self._source, self._share, self._chosen = source, share, chosen
        self._chunks = {n: source.chunks[n] for n in numbers}
        if chosen is not None:
            rows = ((n, self._indices_in(n) - source.starts[n]) for n in self._chunks)
            self._chunks = {n: source.chunks[n].only(own) for n, own in rows if len(own)}
        counts = {number: share.count(chunk) for number, chunk in self._chunks.items()}
        self._counts = {number: count for number, count in counts.items() if count}
        self._jobs: list[tuple[Pool, int, int]] = []  # with its place in the pool, and its size
        self.weight = self._weight_of(self._counts)

    def __len__(self) -> int:
        return sum(self._counts.values())

    def _weight_of(self, numbers: Collection[int]) -> float:
        return sum(self._counts[n] * _row_weight(self._chunks[n]) for n in numbers)

    def _indices_in(self, number: int) -> np.ndarray:
        start, stop = self._source.starts[number : number + 2]
        if self._chosen is None:
            return np.asarray(start + self._share.rows(self._chunks[number]))
        return self._chosen[slice(*np.searchsorted(self._chosen, [start, stop]))]

    def indices(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *map(self._indices_in, self._counts)])

    def probes(self, times: int = 1) -> dict[int, float]:
        numbers, chosen = list(self._counts), dict[int, float]()
        for number in sorted(
            {numbers[n * (len(numbers) - 1) // (_PROBED_CHUNKS - 1)] for n in range(_PROBED_CHUNKS)}
        ):
            weight = _row_weight(self._chunks[number])
            count = max(1, min(_PROBED_ROWS * times, int(MOST_PROBED_BYTES / _PROBED_CHUNKS / weight)))
            chosen |= dict.fromkeys(self._indices_in(number)[:count].tolist(), weight)
        return chosen

    def version(self) -> bytes:
        return self._version_of([self._chunks[number] for number in self._counts])

    def _version_of(self, chunks: Sequence[Chunk]) -> bytes:
        hashes = [text_hash(f"{c.name}/{c.first}+{c.rows}/{self._share.place}", c.version) for c in chunks]
        masks = [text_hash(chunk.mask.hex()) for chunk in chunks if chunk.mask]
        return np.array(hashes + masks, "<u8").tobytes()

    def cut(self, ratio: float, room: int, shuffle: bool, starts: Collection[int]) -> list[bytes]:
        numbers, size = np.array(list(self._counts)), self.weight * ratio
        small = min(len(numbers) // _POOL_CHUNKS, int(size // _POOL_BYTES))
        count = max(1, small, min(len(numbers) // _FEWEST_POOL_CHUNKS, math.ceil(size / _MOST_POOL_BYTES)))
        places = np.arange(len(numbers))
        pool_of = _assign_round_robin(places, count) if shuffle else places * count // len(numbers)
        versions, self._jobs = [], []
        for own in np.split(
            numbers[np.argsort(pool_of, kind="stable")], np.cumsum(np.bincount(pool_of))[:-1]
        ):
            rows, size = sum(self._counts[n] for n in own), self._weight_of(own.tolist()) * ratio
            jobs = math.ceil(size / (room * _FILL))
            jobs = min(rows, jobs + (-jobs % _MOST_SHARERS if self.is_slow and jobs > 2 else 0))
            pool = Pool([self._chunks[n] for n in own], self._share, rows, size, jobs, shuffle)
            self._jobs += [(pool, place, rows) for place, rows in enumerate(pool.job_sizes())]
            version = text_hash(self._version_of(pool.chunks).hex())
            versions += [f"{version}:{place}/{jobs}".encode() for place in range(jobs)]
        return versions

    def part_of(self, number: int, parts: int) -> int:
        return number * parts // len(self._jobs)  # neighbours, or every part would decode every pool

    def samples_in(self, number: int) -> int:
        return self._jobs[number][2]

    def tasks(self, jobs: Mapping[int, Job], workers: int) -> Iterator[Task]:
        pools = [list(own) for _, own in groupby(jobs, lambda number: id(self._jobs[number][0]))]
        for own in pools:
            sharers = (
                1 if self._source.is_private else min(_MOST_SHARERS, len(own), -(-workers // len(pools)))
            )
            for start, end in pairwise(n * len(own) // sharers for n in range(sharers + 1)):
                wanted = {self._jobs[n][1]: jobs[n] for n in own[start:end]}
                task = PoolTask(jobs[own[0]].split, self._jobs[own[0]][0], wanted)
                if self._source.is_private:
                    yield from task.dealt(self._source.reader, attrgetter("rows"), None)
                else:
                    yield task


def _at_once(chunk: Chunk) -> int:
    return max(1, min(_BATCH_ROWS, int(_BATCH_BYTES / _row_weight(chunk))))


def _row_weight(chunk: Chunk) -> float:
    return chunk.size / chunk.rows + _ROW_OVERHEAD
