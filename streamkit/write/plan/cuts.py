"""Planning an upload: which of a split's samples go to which job.

A plan depends on the source and the options alone, so every run and every machine makes the same one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from streamkit.sources.base import Source
from streamkit.sources.files.names import text_hash
from streamkit.units import MB
from streamkit.write.plan.jobs import Job, Task

MOST_PROBED_BYTES = 64 * MB
_ORDER_SEED = 2
#: Shards that are shuffled together where the source must be read in sequence.
_WINDOW = 4
#: Sizes are estimates, and a job that overflows leaves a tiny second shard.
_FILL = 0.97


class SplitSamples(ABC):
    """The samples of one split, and the numbered jobs that `cut` makes of them."""

    #: About proportional to their stored size.
    weight: float
    #: A mark of where each job starts, if a later run should cut there again.
    starts: Sequence[int] = ()
    #: Whether its jobs take so long that workers should have equal numbers of them.
    is_slow = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def indices(self) -> np.ndarray:
        """The samples' indices in the source, ascending."""

    @abstractmethod
    def probes(self, times: int = 1) -> dict[int, float]:
        """The indices of a few samples to learn from, each with its weight; or of so many `times` as many."""

    @abstractmethod
    def version(self) -> bytes:
        """Bytes that change when any of the samples does."""

    @abstractmethod
    def cut(self, ratio: float, room: int, shuffle: bool, starts: Collection[int]) -> Iterable[bytes]:
        """Make jobs of about `room` bytes, at `ratio` bytes for a unit of weight, and give their versions."""

    def part_of(self, number: int, parts: int) -> int:
        return number % parts

    def witness(self, number: int) -> str:
        """What can be seen of the source's state for the samples of job `number`."""
        return ""

    @abstractmethod
    def samples_in(self, number: int) -> int: ...

    @abstractmethod
    def tasks(self, jobs: Mapping[int, Job], workers: int) -> Iterator[Task]:
        """What workers need to do these jobs, which have no samples yet."""


class IndexedSamples(SplitSamples):
    """Samples that are planned one by one."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self._source, self._indices = source, indices
        self.weight = float(source.weights[indices].sum()) if len(indices) else 0

    def __len__(self) -> int:
        return len(self._indices)

    def indices(self) -> np.ndarray:
        return self._indices

    def probes(self, times: int = 1) -> dict[int, float]:
        source, indices = self._source, self._indices
        unusual = source.unusual(indices)
        if source.places is not None:  # reaching the far end would cost a pass over everything
            indices = indices[np.argsort(source.places[indices], kind="stable")[: 256 * times]]
        affordable = max(3, int(MOST_PROBED_BYTES / source.weights[indices].mean()))
        count = min(len(indices), source.probes * times, affordable)
        spread = indices[np.linspace(0, len(indices) - 1, count).round().astype(int)].tolist()
        return {index: float(source.weights[index]) for index in (*spread, *unusual)}

    @cached_property
    def _versions(self) -> np.ndarray:
        return sample_versions(self._source, self._indices)

    def version(self) -> bytes:
        return self._versions.take(self._indices).tobytes()

    def cut(self, ratio: float, room: int, shuffle: bool, starts: Collection[int]) -> Iterable[bytes]:
        self._jobs, self.starts = cut_jobs(self._source, self._indices, ratio, room, shuffle, starts)
        versions = self._versions
        del self._versions  # as long as the whole source, and seldom needed again
        return (versions[job].tobytes() for job in self._jobs)

    def witness(self, number: int) -> str:
        return self._source.witness(self._jobs[number].tolist())

    def samples_in(self, number: int) -> int:
        return len(self._jobs[number])

    def tasks(self, jobs: Mapping[int, Job], workers: int) -> Iterator[Task]:
        for number, job in jobs.items():
            indices = self._jobs[number].tolist()
            keys = list(map(self._source.key, indices))
            yield replace(job, keys=keys, addresses=self._source.addresses(indices))


def has_versions(source: Source) -> bool:
    return source.version(0) is not None


def sample_versions(source: Source, indices: np.ndarray) -> np.ndarray:
    """By index, a hash for each of these samples. Without a version of its own, a sample has its key's."""
    version = source.version if has_versions(source) else lambda index: text_hash(source.key(index), index)
    versions = np.zeros(len(source), "<u8")
    versions[indices] = np.fromiter(map(version, map(int, indices)), "<u8", len(indices))
    return versions


def key_hashes(source: Source, indices: np.ndarray) -> np.ndarray:
    return np.fromiter((text_hash(source.key(int(i)), _ORDER_SEED) for i in indices), np.uint64, len(indices))


def places_in(shares: Iterable[float], hashes: np.ndarray) -> np.ndarray:
    """The share that each hash falls in."""
    return np.asarray(np.searchsorted(np.cumsum(list(shares))[:-1], hashes / 2.0**64, "right"))


def shard_size_for(total: float) -> int:
    """The default shard size for a dataset of `total` bytes.

    It aims at 256 shards, so that a small cache holds enough. It passes 64MB only to keep the index small.
    """
    size = min(max(total / 256, 4 * MB), 64 * MB)
    size = min(max(size, total / 16384), 256 * MB)
    return int(2 ** int(math.log2(size)))


def _distinct(hashes: np.ndarray) -> np.ndarray:
    """Make equal hashes differ, since rows that share a key must still be told apart and spread out."""
    order = np.argsort(hashes, kind="stable")
    ordered = hashes[order]
    repeats = np.arange(len(hashes)) - np.searchsorted(ordered, ordered)
    hashes[order] += repeats.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return hashes


def cut_jobs(
    source: Source, indices: np.ndarray, ratio: float, room: int, shuffle: bool, starts: Collection[int]
) -> tuple[list[np.ndarray], list[int]]:
    """Each job's samples in stored order, and a mark of where each job starts.

    Given the `starts` of an earlier run it cuts there again, so that mending one sample changes one job.
    """
    hashes = _distinct(key_hashes(source, indices))
    if source.places is not None and shuffle:
        order = np.argsort(source.places[indices], kind="stable")
    else:
        order = np.argsort(hashes, kind="stable") if shuffle else np.arange(len(indices))
    indices, hashes = indices[order], hashes[order]
    costs = source.weights[indices] * ratio
    ends = np.cumsum(costs)
    capacity = room * _FILL * (1 if source.places is None else _WINDOW)
    earlier = np.flatnonzero(np.isin(hashes, np.array(list(starts), np.uint64))).tolist()
    cuts = [0]
    for stop in [*earlier, len(indices)]:
        # A stretch that has grown a little stays whole: its job writes a second shard if it must.
        slack = 1.5 if earlier else 1
        while cuts[-1] < stop:
            start = cuts[-1]
            before = ends[start] - costs[start]
            if ends[stop - 1] - before <= capacity * slack:
                cuts.append(stop)
            else:
                cuts.append(max(start + 1, int(np.searchsorted(ends, before + capacity, "right"))))
                slack = 1
    jobs = np.split(indices, cuts[1:-1])
    if shuffle and source.places is not None:
        jobs = [job[np.argsort(own)] for job, own in zip(jobs, np.split(hashes, cuts[1:-1]), strict=True)]
    return jobs, hashes[cuts[:-1]].tolist()
