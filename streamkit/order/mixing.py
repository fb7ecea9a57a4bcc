"""How many samples each stream gives to an epoch, and at which positions."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from streamkit.order.hashing import Ints


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole shares of `total`; the largest remainders get what rounding down leaves."""
    exact = [Fraction(weight) for weight in weights]
    whole = sum(exact)
    shares = [weight * total / whole for weight in exact]
    counts = [int(share) for share in shares]
    for stream in sorted(range(len(shares)), key=lambda i: counts[i] - shares[i])[: total - sum(counts)]:
        counts[stream] += 1
    return counts


def _scaled(values: Ints, times: int, plus: int, over: int) -> Ints:
    """`(values * times + plus) // over`, also where the product passes 64 bits."""
    if (int(values.max(initial=0)) + 1) * times + abs(plus) < 1 << 62:
        return (values * times + plus) // over
    return np.asarray((values.astype(object) * times + plus) // over, np.int64)


def interleave(counts: Sequence[int], positions: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """Each stream's number, which of `positions` are its, and how far into the stream they are.

    The streams are halved again and again, and each half's positions are spaced as evenly as can be.
    """

    def halve(low: int, high: int, where: Ints, inner: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        if not len(where):
            return
        if high - low == 1:
            yield low, where, inner
            return
        middle = (low + high) // 2
        left, both = sum(counts[low:middle]), sum(counts[low:high])
        before = _scaled(inner, left, both // 2, both)
        is_left = _scaled(inner + 1, left, both // 2, both) > before
        yield from halve(low, middle, where[is_left], before[is_left])
        yield from halve(middle, high, where[~is_left], (inner - before)[~is_left])

    return halve(0, len(counts), np.arange(len(positions)), positions)


def counts_before(counts: Sequence[int], position: int) -> list[int]:
    """How many of the positions before `position` `interleave` gives to each stream."""
    if len(counts) == 1:
        return [position]
    middle = len(counts) // 2
    both = sum(counts)
    left = (position * sum(counts[:middle]) + both // 2) // max(both, 1)
    return counts_before(counts[:middle], left) + counts_before(counts[middle:], position - left)


def interleaved_positions(counts: Sequence[int], stream: int, inner: Ints) -> Ints:
    """The positions in the epoch of a stream's own positions."""
    if len(counts) == 1:
        return inner
    middle = len(counts) // 2
    left, both = sum(counts[:middle]), sum(counts)
    if stream < middle:
        return _scaled(
            interleaved_positions(counts[:middle], stream, inner), both, both - both // 2 - 1, left
        )
    return _scaled(
        interleaved_positions(counts[middle:], stream - middle, inner), both, both // 2, both - left
    )
