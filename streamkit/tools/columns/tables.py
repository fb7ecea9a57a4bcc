"""A user's table, in any of its forms, as plain columns; and which of its rows each sample gets."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamkit.errors import ConfigError, NotFoundError
from streamkit.sources.files.listing import locate
from streamkit.sources.request import Document
from streamkit.sources.tables.arrow.columns import columns_of
from streamkit.sources.tables.arrow.source import values_by_column
from streamkit.sources.tables.parsing import parse_table
from streamkit.stores import Options

_EXAMPLES = 3
#: What pandas' own row numbers are called when its table is read back from a CSV or a Parquet file.
_ROW_NUMBERS = ("column_1", "__index_level_0__")


def columns_of_table(table: Any, on: str, options: Options | None) -> tuple[Any, dict[str, Any]]:
    """The keys, and the other columns. Each has `len()` and `[row]`."""
    columns = _columns(table, on, options)
    for name in _ROW_NUMBERS:
        if name in columns and name != on and all(type(value) is int for value in columns[name]):
            del columns[name]
    if wrong := [name for name in columns if not isinstance(name, str) or not name]:
        raise ConfigError(f"The table has a column named {wrong[0]!r}. Name each with text.")
    alike = [on] if on in columns else [name for name in columns if name.lower() == on.lower()]
    if len(alike) != 1:
        raise ConfigError(
            f"The table has no column {on!r} to join on; it has {', '.join(map(repr, columns)) or 'none'}. "
            "Rename the one that holds the samples' keys, or name another to join on (on=, --on)."
        )
    for name, values in columns.items():
        sized = (
            hasattr(values, "__len__") and hasattr(values, "__getitem__") and getattr(values, "ndim", True)
        )
        if not sized or isinstance(values, str | bytes | Mapping):
            raise ConfigError(
                f"The table's column {name!r} is not a list or an array. Give a value for each key."
            )
    keys = columns.pop(alike[0])
    if not columns:
        raise ConfigError(f"The table has no column but {on!r}, so there is nothing to add.")
    for name, values in columns.items():
        if len(values) != len(keys):
            raise ConfigError(
                f"The table's column {name!r} has {len(values):,} values for {len(keys):,} keys. Give one "
                "for each."
            )
    return keys, {name: _alike(values) for name, values in columns.items()}


def _columns(table: Any, on: str, options: Options | None) -> dict[Any, Any]:
    pandas = sys.modules.get("pandas")
    if isinstance(table, str | os.PathLike):
        return _file_columns(table, on, options)
    if pandas and isinstance(table, pandas.DataFrame):
        table = table.reset_index() if any(table.index.names) else table
        if not table.columns.is_unique:
            raise ConfigError("The DataFrame has two columns of one name. Rename one.")
        table = dict(table.items())
    if isinstance(table, Mapping):
        return {name: _column(values) for name, values in table.items()}
    if hasattr(table, "__arrow_c_stream__"):
        return _arrow_columns(pa.table(table))
    raise ConfigError(
        f"Cannot add columns from a {type(table).__name__}. Give a dict of columns, a pyarrow Table, a "
        "DataFrame, a table's file, or a function of a sample."
    )


def _column(values: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _arrow_columns(pa.table({"values": values}))["values"]
    if pandas and isinstance(values, pandas.Series | pandas.Index):  # whose [row] would go by its labels
        plain = isinstance(values.dtype, np.dtype) and values.dtype.kind in "biufM"
        return values.to_numpy() if plain else values.to_numpy(object, na_value=None).tolist()
    return values


def _arrow_columns(table: pa.Table) -> dict[str, Any]:
    try:
        return values_by_column(columns_of(table.schema), table.to_batches())
    except ValueError as error:
        raise ConfigError(f"The table cannot be added: {error}.") from None


def _file_columns(path: str | os.PathLike[str], on: str, options: Options | None) -> dict[str, Any]:
    store, entry = locate(path, options)
    if not entry:
        raise NotFoundError(f"There is no file {store.url}. Check the table's name.")
    url, data = store.url_of(entry.name), store.read(entry.name)
    if re.match(rb"\s*\[\s*\{", data):
        raise ConfigError(f"{url} is one JSON list. Save it as JSON Lines, with an object on each line.")
    table = parse_table(Document(entry.name, url, data), None, on)
    for line, fault in table.faults.items():
        raise ConfigError(f"Line {line} of {url} cannot be read: {fault}.")
    return table.columns


def _alike(values: Any) -> Any:
    """A list of ints and floats as floats, which a batch can stack."""
    if not isinstance(values, list | tuple) or {int, float} != set(map(type, values)) - {type(None)}:
        return values
    exact = all(type(value) is not int or abs(value) <= 2**53 for value in values)
    return [value if value is None else float(value) for value in values] if exact else values


def _as_text(keys: Any) -> pa.Array:
    """A key may be text on one side and a number on the other."""
    if not isinstance(keys, pa.ChunkedArray):
        items = keys.tolist() if hasattr(keys, "tolist") else list(keys)
        try:
            keys = pa.chunked_array([pa.array(items)])
        except (pa.ArrowException, OverflowError):
            keys = pa.chunked_array([pa.array([None if key is None else str(key) for key in items])])
    try:
        return keys.cast(pa.large_string()).combine_chunks()
    except pa.ArrowException:
        raise ConfigError(f"Keys must be text or numbers, not {keys.type}. Convert the table's.") from None


def _counted(keys: pa.Array, what: str) -> list[str]:
    examples = ", ".join(f"{key!r:.80}" for key in keys[:_EXAMPLES].to_pylist())
    return [f"{len(keys):,} {what}, such as {examples}"] if len(keys) else []


def _repeated(keys: pa.Array) -> pa.Array:
    counts = pc.value_counts(keys)
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1))


def match_rows(keys: Any, stored: Mapping[str, pa.ChunkedArray], url: str) -> dict[str, np.ndarray]:
    """By split, the table's row for each sample. `stored` has the samples' own keys."""
    given, wanted = _as_text(keys), {split: _as_text(own) for split, own in stored.items()}
    distinct = pa.concat_arrays([pc.unique(own) for own in wanted.values()])
    if len(wanted) > 1 and (shared := _counted(_repeated(distinct), "key(s) are in more than one split")):
        raise ConfigError(
            f"In {url}, {shared[0]}, so a table cannot say which sample it means. Add the columns to each "
            "split on its own."
        )
    rows = {split: pc.index_in(own, given, skip_nulls=True) for split, own in wanted.items()}
    missing = pa.concat_arrays([wanted[split].filter(found.is_null()) for split, found in rows.items()])
    unknown = given.filter(pc.invert(pc.is_in(given, distinct, skip_nulls=True)))
    faults = [
        *_counted(missing, "sample(s) have no row"),
        *_counted(_repeated(given), "key(s) have more than one row"),
        *_counted(unknown, "row(s) have a key that no sample has"),
    ]
    if faults:
        raise ConfigError(
            f"The table does not fit {url}, so nothing was added: {'; '.join(faults)}. Give exactly one row "
            "for each key in `dataset.catalog()`, with None or an empty cell where a value is missing."
        )
    return {split: found.to_numpy() for split, found in rows.items()}
