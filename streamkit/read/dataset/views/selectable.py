"""The methods by which a dataset gives views of itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from streamkit.read.dataset.catalog import catalog_of
from streamkit.read.dataset.description import Description
from streamkit.read.dataset.views import choices
from streamkit.read.dataset.views.columns import ColumnLike
from streamkit.read.dataset.views.packing import packed
from streamkit.read.dataset.views.splitting import split_parts

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.compute import Expression


class Selectable(ABC):
    """Gives a dataset its views: datasets with the same settings, made without reading a shard."""

    data_description: Description

    @abstractmethod
    def _with_view(self, view: Description) -> Self: ...

    def catalog(self, columns: Sequence[str] | None = None) -> pa.Table:
        """The samples' keys, numbers, short texts and sizes. Row i describes `dataset[i]`.

        Args:
            columns: The catalog's columns to read. By default, all of them.

        Example:
            >>> dataset.catalog().to_pandas()["label"].value_counts()
        """
        return catalog_of(self.data_description, columns)

    def subset(self, indices: Iterable[int]) -> Self:
        """A dataset of these samples alone.

        Args:
            indices: The samples' numbers, or a mask with a boolean for each sample.

        Example:
            >>> first_thousand = dataset.subset(range(1000))
        """
        return self._with_view(choices.subset(self.data_description, indices))

    def filter(self, condition: Callable[[dict[str, Any]], Any] | Expression) -> Self:
        """A dataset of the samples whose row in the catalog meets a condition.

        Args:
            condition: A function of a row, which is a dict; or a pyarrow expression, which is far faster.

        Example:
            >>> dataset.filter(lambda row: row["label"] < 3)
            >>> dataset.filter(pyarrow.compute.field("image_width") >= 256)
        """
        return self._with_view(choices.filtered(self.data_description, condition))

    def random_split(
        self,
        lengths: Sequence[float],
        seed: int = 0,
        stratify: ColumnLike | None = None,
        group: ColumnLike | None = None,
        by_key: bool = True,
    ) -> list[Self]:
        """Datasets that have each sample in exactly one of them, and are the same on any machine.

        A sample stays in its part through appends, corrections, deletions and pruning.

        Args:
            lengths: Fractions that add up to 1, or counts that add up to `size`.
            seed: Another number gives another split.
            stratify: Each part gets its share of each value of this column. In place of a column's name, a
                view takes a pyarrow expression, a function of a row, or a value for each sample.
            group: Samples with one value of this column stay in one part.
            by_key: Whether samples with one key do.

        Example:
            >>> train, val, test = dataset.random_split([0.7, 0.15, 0.15], stratify="label", group="patient")
        """
        parts = split_parts(self.data_description, lengths, seed, stratify, group, by_key)
        return [self._with_view(part) for part in parts]

    def balanced(self, column: ColumnLike, epoch_size: int | str | None = None) -> Self:
        """A dataset whose epochs have equally many samples of each class.

        Args:
            column: The classes: a column's name, an expression, a function of a row, or a value for each.
            epoch_size: The samples in an epoch. By default, as many as before.

        Example:
            >>> loader = StreamingDataLoader(train.balanced("label"), batch_size=256)
        """
        return self._with_view(choices.balanced(self.data_description, column, epoch_size))

    def weighted(self, column_or_values: ColumnLike, epoch_size: int | str | None = None) -> Self:
        """A dataset in whose epochs each sample comes in proportion to its weight.

        Args:
            column_or_values: The weights, each 0 or more, given in any of the ways that `balanced` takes.
            epoch_size: The samples in an epoch. By default, as many as before.

        Example:
            >>> dataset.weighted("quality", epoch_size="100k")
        """
        return self._with_view(choices.weighted(self.data_description, column_or_values, epoch_size))

    def pack(self, column: str, length: int, cut: bool = False) -> Self:
        """A dataset of rows of `length` tokens, each filled with several documents.

        A row has `input_ids`, `labels`, `position_ids`, and any other column as long as the tokens.

        Args:
            column: The tokens, as lists or arrays of whole numbers.
            length: The tokens in a row.
            cut: Whether a document may be split anywhere, so that rows are full. Otherwise only one that is
                longer than a row is split.

        Example:
            >>> loader = StreamingDataLoader(dataset.pack("input_ids", 2048), batch_size=8)
        """
        return self._with_view(packed(self.data_description, column, length, cut))
