"""The ways to make batches of the samples that one rank has in a stretch of the order."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.order.hashing import Ints, hash_each, hash_of

Values = NDArray[Any]
#: The cost of a sample that fills a batch by itself. Costs are whole numbers, so every machine adds them
#: alike.
FULL = 1 << 24
#: A stretch has at least so many steps.
USUAL_STEPS = 64


@dataclass(frozen=True, eq=False)
class Rule(ABC):
    """A way to choose which samples share a batch.

    `values` has one for each stored sample. `name` tells a state which rule it was saved under.
    """

    name: str
    values: Values

    @abstractmethod
    def line(self, values: Values, batch_size: int, key: int, is_alone: bool) -> Ints:
        """An order of these samples in which neighbours make a batch.

        A stretch that `is_alone` has the same samples in every epoch, so companions change only by `key`.
        """

    @abstractmethod
    def steps_wanted(self, values: Values, batch_size: int) -> int:
        """How many steps a stretch should have, in an epoch with these samples."""

    def variants(self, values: Values) -> Ints | None:
        """For the samples of one batch: how each is to be made, if that depends on the batch."""
        return None


class Sorted(Rule):
    """Full batches of similar values."""

    def steps_wanted(self, values: Values, batch_size: int) -> int:
        return 4 * USUAL_STEPS  # most padding is in a stretch's few longest batches

    def line(self, values: Values, batch_size: int, key: int, is_alone: bool) -> Ints:
        line = np.argsort(values, kind="stable")
        if not is_alone:
            return line
        places = np.arange(len(line))
        nudges = (hash_each(key, places) % np.uint64(2 * batch_size)).astype(np.int64)
        return line[np.argsort(places + nudges // 2, kind="stable")]


@dataclass(frozen=True, eq=False)
class Buckets(Sorted):
    """Full batches of similar aspect ratios. Each gets the one of `shapes` that is nearest to its middle."""

    shapes: Ints  # rows of a width and a height

    def steps_wanted(self, values: Values, batch_size: int) -> int:
        return USUAL_STEPS

    def variants(self, values: Values) -> Ints:
        ratios, middle = self.shapes[:, 0] / self.shapes[:, 1], np.sort(values)[len(values) // 2]
        return np.full(len(values), np.argmin(np.maximum(ratios / middle, middle / ratios)))


@dataclass(frozen=True, eq=False)
class Runs(Rule):
    """Full batches, made of runs of `each` samples that have one value."""

    each: int

    def steps_wanted(self, values: Values, batch_size: int) -> int:
        # Each value leaves half a run over, which should be one sample in 32.
        return 16 * (self.each - 1) * _distinct(values) // batch_size

    def line(self, values: Values, batch_size: int, key: int, is_alone: bool) -> Ints:
        line = np.lexsort((hash_each(key, np.arange(len(values))), values))
        distinct, starts, counts = np.unique(values[line], return_index=True, return_counts=True)
        places = np.arange(len(line)) - np.repeat(starts, counts)
        runs, run = np.repeat(counts // self.each, counts), places // self.each
        # A value's runs are spread evenly from 0 to 1, so that a batch has many values.
        phases = hash_each(hash_of(key, 1), distinct.astype(np.int64)) / 2.0**64
        times = (run + np.repeat(phases, counts)) / np.maximum(runs, 1)
        # What is left over makes runs of mixed values. The last may be short, and must stay last.
        rest = np.flatnonzero(run == runs)
        mixed = np.arange(len(rest)) // self.each
        times[rest] = (mixed + 0.5) / max(len(rest) // self.each, 0.25)
        return line[np.argsort(times, kind="stable")]


class UnevenRule(Rule):
    """Batches that differ in size. Their number is bounded by the samples' costs, and so known beforehand."""

    #: What a state must know, besides the batch size, to make the same batches again.
    limit: float | None = None

    @abstractmethod
    def costs(self, values: Values, batch_size: int) -> Ints:
        """Each sample's share of a batch."""

    @abstractmethod
    def waste(self, values: Values, batch_size: int) -> int:
        """For any part of these samples: the most by which its batches can exceed its costs, in costs."""

    @abstractmethod
    def sizes(self, lined_up: Values, batch_size: int) -> Iterator[int]:
        """The sizes of the fewest batches that samples in the order of `line` can be cut into."""


@dataclass(frozen=True, eq=False)
class Budget(UnevenRule, Sorted):
    """As many samples as fit in `limit`, once each is padded to the longest."""

    limit: float

    def _most(self, lengths: Values, batch_size: int) -> Ints:
        """How many samples of each length fit in a batch."""
        return (self.limit // lengths.astype(np.float64)).clip(1, batch_size).astype(np.int64)

    def line(self, values: Values, batch_size: int, key: int, is_alone: bool) -> Ints:
        line = super().line(values, batch_size // 8 + 1, key, is_alone)[::-1]
        return line[np.argsort(self._most(values[line], batch_size), kind="stable")]

    def costs(self, values: Values, batch_size: int) -> Ints:
        return -(-FULL // self._most(values, batch_size))

    def waste(self, values: Values, batch_size: int) -> int:
        # A batch wastes at most the share by which the next one's samples are cheaper. Those shares add up to
        # a logarithm, and the last batch may be nearly empty.
        fewest, most = self._most(np.array([values.max(), values.min()]), batch_size)
        return math.ceil(16 * math.log(most / fewest) + 16) * FULL // 16

    def sizes(self, lined_up: Values, batch_size: int) -> Iterator[int]:
        most, start = self._most(lined_up, batch_size), 0
        while start < len(most):
            size = min(int(most[start]), len(most) - start)
            yield size
            start += size


class OneValue(UnevenRule):
    """Batches in which all samples have the same value."""

    def steps_wanted(self, values: Values, batch_size: int) -> int:
        return 32 * _distinct(values)

    def line(self, values: Values, batch_size: int, key: int, is_alone: bool) -> Ints:
        return np.lexsort((hash_each(key, np.arange(len(values))), values))

    def costs(self, values: Values, batch_size: int) -> Ints:
        return np.full(len(values), -(-FULL // batch_size))

    def waste(self, values: Values, batch_size: int) -> int:
        return _distinct(values) * (FULL - FULL // batch_size)

    def sizes(self, lined_up: Values, batch_size: int) -> Iterator[int]:
        for count in np.unique(lined_up, return_counts=True)[1].tolist():
            batches = -(-count // batch_size)
            yield from (count // batches + (number < count % batches) for number in range(batches))


def _distinct(codes: Values) -> int:
    """How many different codes there are."""
    is_seen = np.zeros(int(codes.max()) + 1, bool)
    is_seen[codes] = True
    return int(is_seen.sum())
