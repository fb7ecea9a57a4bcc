"""A small cache of computed values."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """Keeps the `size` values that were last used.

    It has no lock, so that a fork can happen at any moment; two threads may compute the same value. A
    pickled copy starts empty.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Memo, (self._size,)

    def get(self, key: Hashable, compute: Callable[[], T], keep: bool = True) -> T:
        """The value under `key`, computed if it is missing. Without `keep`, a new value displaces none."""
        with suppress(KeyError):
            self._values.move_to_end(key)
            return self._values[key]
        value = compute()
        if keep:
            self._values[key] = value
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return value
