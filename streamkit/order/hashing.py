"""Integer hashes and permutations of our own, since numpy does not promise stable random streams."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Hashes = NDArray[np.uint64]

_MASK = (1 << 64) - 1
GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_ROUNDS = 8
_FEWEST_BITS = 4  # on fewer, a Feistel network visibly favours some permutations


def _mix(x: Hashes) -> Hashes:
    """splitmix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(_FIRST)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(_SECOND)
    return x ^ (x >> np.uint64(31))


def hash_of(*numbers: int) -> int:
    """A 64-bit hash of some integers."""
    x = 0
    for number in numbers:
        x = (x + (number + 1) * GOLDEN) & _MASK
        x = (x ^ (x >> 30)) * _FIRST & _MASK
        x = (x ^ (x >> 27)) * _SECOND & _MASK
        x ^= x >> 31
    return x


def hash_each(key: int, values: Ints) -> Hashes:
    """A 64-bit hash of each value, under `key`."""
    return _mix(np.uint64(key) + (values + 1).astype(np.uint64) * np.uint64(GOLDEN))


def permute(keys: Hashes, sizes: Ints, items: Ints) -> Ints:
    """Where each item goes in its key's permutation of `range(size)`, without building that permutation."""
    bits = np.maximum(np.frexp(sizes - 1)[1], _FEWEST_BITS).astype(np.uint64)
    result = items.astype(np.uint64)
    todo = np.arange(len(items))
    # The network permutes a power of two; applying it until a value is in range permutes the range.
    while len(todo):
        result[todo] = values = _feistel(keys[todo], bits[todo], result[todo])
        todo = todo[values.view(np.int64) >= sizes[todo]]
    return result.view(np.int64)


def _feistel(keys: Hashes, bits: Hashes, values: Hashes) -> Hashes:
    one = np.uint64(1)
    low_bits = bits >> one
    low_mask, high_mask = (one << low_bits) - one, (one << (bits - low_bits)) - one
    low, high = values & low_mask, values >> low_bits
    for step in range(0, _ROUNDS, 2):
        # Sums rather than xors, which could give only even permutations.
        high = (high + _mix(keys + low + np.uint64(step << 40))) & high_mask
        low = (low + _mix(keys + high + np.uint64(step + 1 << 40))) & low_mask
    joined: Hashes = high << low_bits | low
    return joined
