"""Planning an upload: which samples go to which split and which job.

A plan depends on the source and the options alone, so every run and every machine makes the same one.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamkit.errors import ConfigError
from streamkit.sources.base import Source
from streamkit.sources.files.names import text_hash
from streamkit.units import MB
from streamkit.write.jobs import Job, Task

MOST_PROBED_BYTES = 64 * MB
_SPLIT_SEED, _ORDER_SEED = 1, 2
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

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def probes(self) -> dict[int, float]:
        """The indices of a few samples to learn from, each with its weight."""

    @abstractmethod
    def version(self) -> bytes:
        """What changes when any of the samples does."""

    @abstractmethod
    def cut(self, ratio: float, room: int, shuffle: bool, starts: Collection[int]) -> Iterable[bytes]:
        """Make jobs of about `room` bytes, at `ratio` bytes for a unit of weight, and give their versions."""

    def part_of(self, number: int, parts: int) -> int:
        return number % parts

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

    def probes(self) -> dict[int, float]:
        source, indices = self._source, self._indices
        unusual = source.unusual(indices)
        if source.places is not None:  # reaching the far end would cost a pass over everything
            indices = indices[np.argsort(source.places[indices], kind="stable")[:256]]
        affordable = max(3, int(MOST_PROBED_BYTES / source.weights[indices].mean()))
        count = min(len(indices), source.probes, affordable)
        spread = indices[np.linspace(0, len(indices) - 1, count).round().astype(int)].tolist()
        return {index: float(source.weights[index]) for index in (*spread, *unusual)}

    def version(self) -> bytes:
        self._versions = sample_versions(self._source, self._indices)
        return self._versions.take(self._indices).tobytes()

    def cut(self, ratio: float, room: int, shuffle: bool, starts: Collection[int]) -> Iterable[bytes]:
        self._jobs, self.starts = cut_jobs(self._source, self._indices, ratio, room, shuffle, starts)
        versions = vars(self).pop("_versions")  # as long as the whole source, and not needed again
        return (versions[job].tobytes() for job in self._jobs)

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


def key_hashes(source: Source, indices: np.ndarray, seed: int = _ORDER_SEED) -> np.ndarray:
    return np.fromiter((text_hash(source.key(int(i)), seed) for i in indices), np.uint64, len(indices))


def parse_shares(split: str | Mapping[str, float] | None) -> dict[str, float] | None:
    """Shares that sum to 1, from "train=0.8,val=0.2", a mapping, or one name for everything."""
    if split is None:
        return None
    try:
        if isinstance(split, str):
            pairs = [part.split("=") for part in split.split(",")] if "=" in split else [[split, "1"]]
            shares = {name.strip(): float(share.strip().removesuffix("%")) for name, share in pairs}
            if len(shares) < len(pairs):
                raise ValueError
        else:
            shares = {name: float(share) for name, share in split.items()}
        total = sum(shares.values())
        if not all(re.fullmatch(r"\w[\w.-]*", name) and share > 0 for name, share in shares.items()):
            raise ValueError
        if not any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100)):
            raise ValueError
    except (ValueError, TypeError, AttributeError):
        raise ConfigError(
            f"split={split!r} is not understood. Give names with shares that sum to 1, as in "
            "'train=0.7,val=0.15,test=0.15'."
        ) from None
    return {name: share / total for name, share in sorted(shares.items())}


def check_undivided(splits: Collection[str]) -> None:
    if len(splits) > 1:
        raise ConfigError(
            f"The source already has the splits {', '.join(splits)}. Leave out --split, or upload only the "
            "one that should be divided."
        )


def places_in(shares: Iterable[float], hashes: np.ndarray) -> np.ndarray:
    """The share that each hash falls in."""
    return np.asarray(np.searchsorted(np.cumsum(list(shares))[:-1], hashes / 2.0**64, "right"))


def indexed_splits(source: Source, shares: Mapping[str, float] | None) -> dict[str, SplitSamples]:
    """A sample's split follows from its key alone, so it stays put when others come and go."""
    if shares is None:
        return {name: IndexedSamples(source, indices) for name, indices in source.splits.items()}
    check_undivided(source.splits)
    (indices,) = source.splits.values()
    chosen = places_in(shares.values(), key_hashes(source, indices, _SPLIT_SEED))
    return {name: IndexedSamples(source, indices[chosen == place]) for place, name in enumerate(shares)}


def shard_size_for(total: float) -> int:
    """About 256 shards, so that a small cache holds enough; over 64MB only to keep the index small."""
    size = min(max(total / 256, 4 * MB), 64 * MB)
    size = min(max(size, total / 16384), 256 * MB)
    return int(2 ** int(math.log2(size)))


def _distinct(hashes: np.ndarray) -> np.ndarray:
    """Rows of a table may share a key, and must still be told apart and spread out."""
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
        while (start := cuts[-1]) < stop:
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
