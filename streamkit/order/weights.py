"""Weights as whole counts: how often each sample comes in each epoch."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamkit.order.hashing import GOLDEN, Ints, hash_of
from streamkit.order.strata import Codes, chunks_of, shuffled_within

Floats = NDArray[np.float64]


class SampleWeights(NamedTuple):
    """A weight from 0 to 1 for each sample."""

    values: Floats
    #: Where classes were balanced: each sample's, so that every epoch gives each class its exact share.
    classes: Codes | None = None

    def take(self, rows: Ints | slice) -> "SampleWeights":
        return SampleWeights(self.values[rows], None if self.classes is None else self.classes[rows])

    @property
    def total(self) -> float:
        return _total(self.values[chunk] for chunk in chunks_of(len(self.values)))


def _running_sums(chunks: Iterable[Floats]) -> Iterator[Floats]:
    """The cumulative sums, chunk by chunk.

    Each begins with the sum before its chunk. Unlike `sum`, it adds in one order on every machine.
    """
    sums = np.zeros(1)
    for values in chunks:
        sums = np.cumsum(np.concatenate([sums[-1:], values]))
        yield sums


def _total(chunks: Iterable[Floats]) -> float:
    return max((float(sums[-1]) for sums in _running_sums(chunks)), default=0.0)


class WeightedDraw:
    """Draws `total` samples in each epoch. Each comes its expected number of times, rounded down or up.

    This is systematic sampling. The samples lie end to end on a line of length `total`, each as long as its
    share, and each is drawn once for every whole number that it covers. A class lies in one piece, so its
    count is within one of its share. Each epoch slides the line by the golden ratio, which soon gives every
    sample its turn.
    """

    def __init__(self, weights: SampleWeights, total: int, key: int) -> None:
        self._key, self._dtype = key, np.min_scalar_type(total)
        # The binary places of a length: few enough that rounding leaves a whole share whole.
        self._places = min(max(50 - total.bit_length(), 0), 32)
        values, classes = weights
        line = shuffled_within(values.astype(np.float32).view(np.uint32) if classes is None else classes, key)
        pieces = [line[chunk] for chunk in chunks_of(len(line))]
        whole = _total(values[samples] for samples in pieces)
        self._lengths, self._phases = np.empty(len(line), np.int64), np.empty(len(line), np.uint32)
        for samples, sums in zip(pieces, _running_sums(values[each] for each in pieces), strict=True):
            edges = np.rint(sums / whole * (total << self._places)).astype(np.int64)
            self._lengths[samples], self._phases[samples] = np.diff(edges), edges[:-1].astype(np.uint32)

    def running_counts(self, epoch: int) -> Codes:
        """For each sample, the draws that fall on it or on one stored before it."""
        slide = (hash_of(self._key, 0) + epoch * GOLDEN) % (1 << 64) >> 64 - self._places
        counts = np.empty(len(self._lengths), self._dtype)
        for chunk in chunks_of(len(counts)):
            phases = (self._phases[chunk] + np.uint32(slide)) & np.uint32((1 << self._places) - 1)
            counts[chunk] = (self._lengths[chunk] + phases) >> self._places
        return np.cumsum(counts, out=counts)
