"""What a view is given as a column, worked out for each of its samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streamkit.errors import ConfigError
from streamkit.order.strata import CHUNK, Codes
from streamkit.read.dataset.catalog import catalog_columns, catalog_contents, catalog_of, stream_catalogs
from streamkit.read.dataset.description import Description

if TYPE_CHECKING:
    import pyarrow as pa

#: The name of a column in the catalog, a pyarrow expression, a function of a row, or each sample's value.
ColumnLike = str | Callable[[dict[str, Any]], Any] | Sequence[Any] | Any


def is_expression(given: Any) -> bool:
    import pyarrow.compute as pc

    return isinstance(given, pc.Expression)


def evaluate_expression(
    view: Description, expression: pa.compute.Expression, argument: str
) -> pa.ChunkedArray:
    """A pyarrow expression's value for each row. `argument` names it in errors."""
    import pyarrow as pa
    import pyarrow.dataset

    from streamkit.catalog.file import stacked

    # An expression does not list its columns, but its text has their names, unless it gives their numbers.
    text, known = str(expression), chain.from_iterable(catalog_columns(view))
    tables = stream_catalogs(view, [name for name in known if name in text or "FieldPath(" in text])
    if "is_null(" in text or "is_valid(" in text:  # it says itself what becomes of samples with no value
        each = list(tables)
        tables = iter([stacked(each, list(dict.fromkeys(name for t in each for name in t.column_names)))])
    try:
        # Stream by stream, so that a column which one lacks is an error, and not null for all its samples.
        values = [pyarrow.dataset.dataset(t).to_table({"value": expression}) for t in tables if len(t)]
    except pa.ArrowException as error:
        cause = str(error).partition("\n")[0].partition(" in ")[0]
        raise ConfigError(
            f"`{argument}` cannot work out {text:.200}: {cause}. {catalog_contents(view)}"
        ) from None
    return view.listed(stacked(values, ["value"]))["value"]


def results_of(view: Description, function: Callable[[dict[str, Any]], Any], argument: str) -> Iterator[Any]:
    """What a function gives for each row of the catalog, in stored order."""
    for number, row in enumerate(chain.from_iterable(map(_rows, stream_catalogs(view)))):
        try:
            yield function(row)
        except _UnknownColumnError as error:
            if all(error.args[0] in known for known in catalog_columns(view)):
                raise ConfigError(
                    f"`{argument}` asks for {error}, which takes a download of a large Parquet column. A "
                    "function gets only the small ones, so name it in a pyarrow expression."
                ) from None
            raise ConfigError(f"`{argument}` asks for the column {error}. {catalog_contents(view)}") from None
        except Exception as error:
            error.add_note(f"`{argument}` was given row {number}: {row!r:.500}")
            raise


def _rows(table: pa.Table) -> Iterator[_Row]:
    names = table.column_names
    for chunk in table.to_batches(CHUNK):
        for values in zip(*(column.to_pylist() for column in chunk.columns), strict=True):
            yield _Row(zip(names, values, strict=True))


class _UnknownColumnError(KeyError):
    """Tells a column that the catalog lacks from a key that some dict of the user's lacks."""


class _Row(dict[str, Any]):
    """A row of the catalog."""

    def __missing__(self, name: str) -> Any:
        raise _UnknownColumnError(name)


def values_of(
    view: Description, given: ColumnLike, argument: str, may_be_missing: bool = False
) -> pa.ChunkedArray:
    """One value for each of the view's rows, from any form of `ColumnLike`. `argument` names it in errors."""
    import pyarrow as pa

    wanted = f"`{argument}` needs a column, or one number or text for each of the {view.size:,} samples"
    if isinstance(given, str):
        given = catalog_of(view, [given])[given]
    elif is_expression(given):
        given = evaluate_expression(view, given, argument)
    elif callable(given):
        results = list(results_of(view, given, argument))
        given = results if view.listing is None else [results[place] for place in view.listing]
    elif isinstance(given, Mapping | Set | bytes) or not hasattr(given, "__len__"):
        raise ConfigError(f"{wanted}, not a {type(given).__name__}.")
    try:
        if isinstance(given, torch.Tensor):  # numpy has no bfloat16
            given = (given.cpu().double() if given.is_floating_point() else given).numpy(force=True)
        values = given if isinstance(given, pa.ChunkedArray) else pa.chunked_array([pa.array(given)])
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ConfigError(f"{wanted}: {error}.") from None
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if len(values) != view.size or pa.types.is_nested(values.type):
        raise ConfigError(f"{wanted}, but was given {len(values):,} of type {values.type}.")
    if may_be_missing:
        return values
    missing = np.flatnonzero(values.is_null(nan_is_null=True).to_numpy())
    if len(missing):
        raise ConfigError(
            f"`{argument}` needs a value for every sample, but {len(missing):,} are None or NaN, such as "
            f"sample {missing[0]}'s. Give them one, or leave them out with `filter`."
        )
    return values


def codes_of(values: pa.ChunkedArray) -> Codes:
    """Equal values get one number, counted in the order in which they first appear."""
    return coded(values)[0]


def coded(values: pa.ChunkedArray) -> tuple[Codes, pa.Array]:
    """`codes_of`, and the value of each number."""
    chunks = values.dictionary_encode("encode").chunks
    return np.concatenate([chunk.indices.to_numpy() for chunk in chunks]), chunks[-1].dictionary


def column_label(column: ColumnLike) -> str:
    """How messages and states name a column."""
    if is_expression(column):
        return f"{' '.join(str(column).split()):.200}"
    if callable(column):
        return getattr(column, "__name__", type(column).__name__)
    return repr(column) if isinstance(column, str) else "values"


def within_streams(view: Description, classes: Codes) -> Codes:
    """A class of its own for each class in each stream."""
    if len(view.streams) == 1:
        return classes
    streams = view.listed(np.repeat(np.arange(len(view.streams)), np.diff(view.first_rows)))
    by_stream: Codes = classes.astype(np.int64) * len(view.streams) + streams
    return by_stream
