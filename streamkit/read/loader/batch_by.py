"""What a loader's `batch_by` takes: `ByLength`, `ByAspect` and `ByValue`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Real

import numpy as np

from streamkit.errors import ConfigError
from streamkit.order.grouping.rules import Buckets, Budget, OneValue, Rule, Runs, Sorted, Values
from streamkit.order.hashing import Ints
from streamkit.order.strata import narrowest
from streamkit.read.dataset.catalog import catalog_columns, catalog_of, constant_lengths
from streamkit.read.dataset.description import Description
from streamkit.read.dataset.views.columns import ColumnLike, codes_of, column_label, values_of
from streamkit.read.stages.aligned.buckets import BucketFit
from streamkit.read.stages.pipeline import SampleProcessor
from streamkit.units import whole_number

#: What the catalog adds to a column's name, for the measures that can stand for a length.
_LENGTHS = ("_length", "_duration", "_width")


class BatchBy(ABC):
    """A way to choose which samples share a batch."""

    @abstractmethod
    def rule(self, view: Description, batch_size: int) -> Rule:
        """The rule for the order, with each sample's value read from the catalog."""

    def processor(self, samples: SampleProcessor) -> SampleProcessor:
        """What makes the samples of such batches."""
        return samples


@dataclass(frozen=True, eq=False)
class ByLength(BatchBy):
    """Batches of samples with similar lengths, so that little is padded.

    Args:
        column: The lengths: a column of the catalog, an expression, a function of a row, or a value for each
            sample. The name of a list, an array, a sound or an image stands for its length, duration or
            width.
        max_total: A batch has as many samples as fit in this, once each is padded to the longest, and at
            most `batch_size`.

    Example:
        >>> by_length = ByLength("input_ids", max_total=16384)
        >>> loader = StreamingDataLoader(dataset, 256, pad=True, batch_by=by_length)
    """

    column: ColumnLike
    max_total: float | None = None

    def __post_init__(self) -> None:
        if self.max_total is not None and not (
            isinstance(self.max_total, Real) and 0 < self.max_total < math.inf
        ):
            raise ConfigError(f"max_total={self.max_total!r} is not allowed. Give a number above 0.")

    def rule(self, view: Description, batch_size: int) -> Rule:
        lengths, name = _sizes(view, self._measure(view), "ByLength"), f"ByLength({column_label(self.column)}"
        if self.max_total is None:
            return Sorted(f"{name})", view.by_number(lengths))
        too_long = np.flatnonzero(lengths > self.max_total)
        if len(too_long):
            raise ConfigError(
                f"{len(too_long):,} sample(s) are longer than max_total={self.max_total:,}: "
                f"{_named(view, too_long[0])} has {lengths[too_long[0]]:,}. Raise it to {lengths.max():,}, "
                "or leave them out with `filter`."
            )
        return Budget(f"{name}, max_total)", view.by_number(lengths), float(self.max_total))

    def _measure(self, view: Description) -> ColumnLike:
        """The column of the catalog that `column` stands for, such as "text_length" for "text"."""
        if not isinstance(self.column, str):
            return self.column
        constant = (constant_lengths(view, stream) for stream in range(len(view.streams)))
        known = set(chain(*catalog_columns(view), *constant))
        names = [self.column + ending for ending in ("", *_LENGTHS)]
        measured = [name for name in known if name.endswith(f"_{self.column}")]
        if len(measured) == 1:
            names += measured  # as "duration" stands for that of the one column of sounds
        return next((name for name in names if name in known), self.column)


@dataclass(frozen=True)
class ByAspect(BatchBy):
    """Batches of photos with similar shapes, resized and cropped to one bucket before the transform.

    Args:
        column: The photos. Their masks and boxes go with them.
        size: A bucket has about `size` x `size` pixels, and no more.
        step: Its width and height are multiples of this.

    Example:
        >>> loader = StreamingDataLoader(dataset, 8, batch_by=ByAspect("image", size=1024, step=64))
    """

    column: str
    size: int = 1024
    step: int = 64

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise ConfigError("`ByAspect` takes the name of a column of images.")
        whole_number(self.size, "size", whole_number(self.step, "step", 1))

    @property
    def _shapes(self) -> Ints:
        """Each bucket's width and height: those that no other has more of both."""
        most = self.size**2 // self.step**2
        shapes = {(most // (most // side), most // side) for side in range(1, math.isqrt(most) + 1)}
        shapes.add((math.isqrt(most), math.isqrt(most)))
        return np.array(sorted(shapes | {shape[::-1] for shape in shapes}), np.int64) * int(self.step)

    def rule(self, view: Description, batch_size: int) -> Rule:
        width, height = (_sizes(view, f"{self.column}_{side}", "ByAspect") for side in ("width", "height"))
        ratios = np.divide(width, height, dtype=np.float32)
        return Buckets(f"ByAspect({self.column!r})", view.by_number(ratios), self._shapes)

    def processor(self, samples: SampleProcessor) -> SampleProcessor:
        if samples.custom:
            raise ConfigError(
                "`ByAspect` cannot resize what a subclass's `__getitem__` makes. Move that code to "
                "`transform`."
            )
        return replace(samples, fit=BucketFit(samples.specs, self.column, self._shapes))


@dataclass(frozen=True, eq=False)
class ByValue(BatchBy):
    """Batches that have one value of a column, or runs of samples that share a value.

    Args:
        column: The values, in any form that `ByLength` takes. In a mix of named streams, also "stream".
        each: So many samples in a row share a value, and a batch has `batch_size / each` such runs.

    Example:
        >>> loader = StreamingDataLoader(dataset, 64, batch_by=ByValue("label", each=4))
    """

    column: ColumnLike
    each: int | None = None

    def __post_init__(self) -> None:
        if self.each is not None:
            whole_number(self.each, "each", 1)

    def rule(self, view: Description, batch_size: int) -> Rule:
        codes = codes_of(values_of(view, self.column, "ByValue"))
        values, name = (
            view.by_number(narrowest(codes)),
            f"ByValue({column_label(self.column)}, each={self.each})",
        )
        if self.each is None:
            return OneValue(name, values)
        if batch_size % self.each:
            raise ConfigError(
                f"A batch of {batch_size} cannot be made of runs of {self.each}. Give a multiple."
            )
        return Runs(name, values, int(self.each))


def _sizes(view: Description, column: ColumnLike, argument: str) -> Values:
    """Each row's value in a column of numbers above 0."""
    import pyarrow as pa

    values = values_of(view, column, argument, may_be_missing=True)
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        raise ConfigError(
            f"`{argument}` needs numbers, but {column_label(column)} holds {values.type}. `add_columns` can "
            "compute a length."
        )
    sizes = values.fill_null(0).to_numpy()
    lacking = np.flatnonzero(~(sizes > 0))
    if len(lacking):
        raise ConfigError(
            f"`{argument}` needs a size above 0 for every sample, but {len(lacking):,} have none in "
            f"{column_label(column)}, such as {_named(view, lacking[0])}. Leave them out with `filter`."
        )
    return narrowest(sizes) if sizes.dtype.kind in "iu" else sizes


def _named(view: Description, row: int) -> str:
    """A sample's row, and its key if it has one, for a message."""
    has_keys = all(
        "key" in stream.origin.stored_names and stream.origin.index.catalog for stream in view.streams
    )
    if not has_keys:
        return f"sample {row}"
    key = catalog_of(view, ["key"])["key"][int(row)].as_py()
    return f"sample {row} (key {key!r:.100})"
