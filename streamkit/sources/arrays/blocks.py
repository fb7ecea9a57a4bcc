"""What the sources whose files each hold many samples have in common."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from streamkit.errors import SampleError
from streamkit.sources.base import Source, single, with_key


class RowBlock(Protocol):
    """Samples that are stored together, in `size` bytes."""

    @property
    def rows(self) -> int: ...

    @property
    def size(self) -> int: ...


B = TypeVar("B", bound=RowBlock)


class BlockSource(Source, Generic[B]):
    """Numbers the rows of each split's blocks, and reads all that a job wants of a block at once."""

    def __init__(self, splits: Mapping[str, Sequence[B]]) -> None:
        self.blocks = [block for blocks in splits.values() for block in blocks]
        self._starts = list(accumulate((block.rows for block in self.blocks), initial=0))
        bounds = [self._starts[n] for n in accumulate(map(len, splits.values()), initial=0)]
        self.splits = {name: np.arange(bounds[n], bounds[n + 1]) for n, name in enumerate(splits)}
        self.weights = np.repeat([b.size / max(b.rows, 1) + 32 for b in self.blocks], np.diff(self._starts))
        self.places = np.arange(len(self))

    @abstractmethod
    def read_rows(self, block: B, rows: list[int]) -> Sequence[Mapping[Any, Any]]:
        """The fields of these rows, which are in rising order. A `SampleError` counts for them all."""

    def locate(self, index: int) -> tuple[B, int]:
        """A sample's block, and its row there."""
        number = bisect_right(self._starts, index) - 1
        return self.blocks[number], index - self._starts[number]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        return single(self.read_many([index]))

    def read_many(self, indices: Sequence[int]) -> Iterator[Any]:
        found: dict[int, Any] = {}
        for _, run in groupby(sorted(indices), lambda index: bisect_right(self._starts, index)):
            own = list(run)
            block, first = self.locate(own[0])
            try:
                rows = self.read_rows(block, [first + index - own[0] for index in own])
                found |= {index: with_key(self.key(index), row) for index, row in zip(own, rows, strict=True)}
            except SampleError as error:
                found |= dict.fromkeys(own, error)
        return map(found.pop, indices)
