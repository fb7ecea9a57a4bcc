"""The process's one budget of file descriptors, which all of its datasets and loaders share.

Each use gets a share of the descriptors that are free, so it shrinks as the rest of the program takes more.
"""

import time
from functools import lru_cache

from streamkit import system


def most_shards() -> int:
    """How many shards may stay open.

    As many again may be in the middle of a read, and one that is mapped takes two descriptors.
    """
    return max(4, min(256, _free() // 10))


def most_downloads() -> int:
    """How many downloads may run at once. Each takes a claim and a file."""
    return max(2, _free() // 16)


def most_connections() -> int:
    """How many connections one server may get. The drivers' pools hold 64 at least."""
    return max(4, min(64, _free() // 8))


def _free() -> int:
    return _count_free(system.most_descriptors(), int(10 * time.monotonic()))


@lru_cache(1)
def _count_free(allowed: int, moment: int) -> int:
    """The free descriptors. Counting is slow, so calls with the same `moment` share the answer."""
    return system.free_descriptors(allowed)
