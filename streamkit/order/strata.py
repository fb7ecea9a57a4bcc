"""Samples lined up class by class, in a random order that no version of numpy changes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.order.hashing import Hashes, Ints, hash_each

#: A number from 0 up for each sample: its class, or its group.
Codes = NDArray[np.integer[Any]]

CHUNK = 1 << 16  # samples worked on at once, so that the temporary arrays stay small


def shuffled_within(strata: Codes, key: int) -> Ints:
    """The samples' numbers, by ascending stratum. A stratum and a number must fit in 64 bits."""
    bits = np.uint64(len(strata).bit_length())
    shuffled = _ranking(len(strata), lambda numbers: hash_each(key, numbers) >> bits)
    if strata.min() == strata.max():
        return shuffled
    line = _ranking(len(strata), lambda places: strata[shuffled[places]].astype(np.uint64))
    for start in range(0, len(line), CHUNK):
        line[start : start + CHUNK] = shuffled[line[start : start + CHUNK]]
    return line


def _ranking(count: int, values_at: Callable[[Ints], Hashes]) -> Ints:
    """A stable argsort. Sorting each value with its place in the low bits is much faster, and smaller."""
    bits, values = np.uint64(count.bit_length()), np.empty(count, np.uint64)
    for start in range(0, count, CHUNK):
        places = np.arange(start, min(start + CHUNK, count))
        values[start : start + CHUNK] = values_at(places) << bits | places.astype(np.uint64)
    values.sort()
    values &= (np.uint64(1) << bits) - np.uint64(1)
    return values.view(np.int64)
