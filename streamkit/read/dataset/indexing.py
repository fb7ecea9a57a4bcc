"""`dataset[...]` by number, slice or list."""

import operator
from abc import ABC, abstractmethod
from typing import Any

import numpy as np


class PackedRow(int):
    """The number of a packed row, which also knows the documents that the row had in one pass."""

    variant = 0

    @staticmethod
    def of(number: int, variant: int) -> "PackedRow":
        row = PackedRow(number)
        row.variant = variant
        return row


class Indexable(ABC):
    """Gives a dataset every kind of index, from its `size` and `get_item`."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def get_item(self, sample_id: int) -> Any: ...

    def __getitem__(self, index: Any) -> Any:
        """A sample by its number in stored order; a list of them for a slice, a list or a mask."""
        if isinstance(index, slice):
            index = range(*index.indices(self.size))
        if isinstance(index, list | tuple | range) or getattr(index, "ndim", 0) > 0:
            if np.asarray(index).dtype == bool:  # its items would pass for the numbers 0 and 1
                index = np.arange(self.size)[np.asarray(index)]
            return [self[each] for each in index]
        return self.get_item(index if isinstance(index, PackedRow) else operator.index(index))
