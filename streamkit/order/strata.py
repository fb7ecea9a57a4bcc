"""Samples lined up class by class, in a random order that no version of numpy changes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamkit.order.hashing import Hashes, Ints, hash_each

#: A number from 0 up for each sample: its class, or its group.
Codes = NDArray[np.integer[Any]]

CHUNK = 1 << 16  # samples worked on at once, so that the temporary arrays stay small


def chunks_of(count: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, count)) for start in range(0, count, CHUNK))


def split_by(keys: Ints, places: Ints) -> list[Ints]:
    """`places` in groups that have one value of `keys[place]`, by ascending value. Each keeps its order."""
    places = places[np.argsort(keys[places], kind="stable")]
    return np.split(places, np.flatnonzero(np.diff(keys[places])) + 1)


def narrowest(codes: Codes) -> Codes:
    """The codes, in the smallest type that holds them."""
    return codes.astype(np.min_scalar_type(codes.max(initial=0)), copy=False)


def counts_of(codes: Codes) -> Ints:
    """As `np.bincount`, which would copy them to eight bytes each."""
    counts = np.zeros(int(codes.max(initial=0)) + 1, np.int64)
    for chunk in chunks_of(len(codes)):
        np.add.at(counts, codes[chunk], 1)
    return counts


def shuffled_within(strata: Codes, key: int) -> Codes:
    """The samples' numbers, by ascending stratum. A stratum and a number must fit in 64 bits."""
    bits = np.uint64(len(strata).bit_length())
    shuffled = _ranking(len(strata), lambda numbers: hash_each(key, numbers) >> bits)
    if strata.min() == strata.max():
        return shuffled
    line = _ranking(len(strata), lambda places: strata[shuffled[places]].astype(np.uint64))
    for chunk in chunks_of(len(line)):
        line[chunk] = shuffled[line[chunk]]
    return line


def _ranking(count: int, values_at: Callable[[Ints], Hashes]) -> Codes:
    """A stable argsort. Sorting each value with its place in the low bits is much faster, and smaller."""
    bits, values = np.uint64(count.bit_length()), np.empty(count, np.uint64)
    for chunk in chunks_of(count):
        places = np.arange(chunk.start, chunk.stop)
        values[chunk] = values_at(places) << bits | places.astype(np.uint64)
    values.sort()
    values &= (np.uint64(1) << bits) - np.uint64(1)
    return narrowest(values.view(np.int64))
