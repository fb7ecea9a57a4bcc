"""A user's table, in any of its forms, as plain columns."""

import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from streamkit.errors import ConfigError, NotFoundError
from streamkit.sources.documents.document import Document
from streamkit.sources.files.listing import File, locate
from streamkit.sources.tables.arrow.columns import columns_of
from streamkit.sources.tables.arrow.source import values_by_column
from streamkit.sources.tables.parsing import give_types, read_table
from streamkit.stores import Options
from streamkit.write.encode.transform import is_column

#: What pandas' own row numbers are called when its table is read back from a CSV or a Parquet file.
_ROW_NUMBERS = ("column_1", "__index_level_0__")


def columns_of_table(
    table: Any, on: str, options: Options | None, texts: Collection[str] = ()
) -> tuple[Any, dict[str, Any]]:
    """The keys, and the other columns. Each has `len()` and `[row]`. In a CSV file, `texts` stay text."""
    columns = _columns(table, [on, *texts], options)
    for name in _ROW_NUMBERS:
        if name in columns and name != on and all(type(value) is int for value in columns[name]):
            del columns[name]
    wrong = [name for name in columns if not isinstance(name, str) or not name]
    if wrong:
        raise ConfigError(f"The table has a column named {wrong[0]!r}. Name each with text.")
    alike = [on] if on in columns else [name for name in columns if name.lower() == on.lower()]
    if len(alike) != 1:
        raise ConfigError(
            f"The table has no column {on!r} to join on; it has {', '.join(map(repr, columns)) or 'none'}. "
            "Rename the one that holds the samples' keys, or name another to join on (on=, --on)."
        )
    for name, values in columns.items():
        if not is_column(values) or not hasattr(values, "__getitem__"):
            raise ConfigError(
                f"The table's column {name!r} is not a list or an array. Give a value for each key."
            )
    keys = columns.pop(alike[0])
    if not columns:
        raise ConfigError(f"The table has no column but {on!r}, so there is nothing to write.")
    for name, values in columns.items():
        if len(values) != len(keys):
            raise ConfigError(
                f"The table's column {name!r} has {len(values):,} values for {len(keys):,} keys. Give one "
                "for each."
            )
    return keys, {name: _ints_as_floats(values) for name, values in columns.items()}


def _columns(table: Any, texts: Collection[str], options: Options | None) -> dict[Any, Any]:
    pandas = sys.modules.get("pandas")
    if isinstance(table, str | os.PathLike):
        return _file_columns(table, texts, options)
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
        f"Cannot take columns from a {type(table).__name__}. Give a dict of columns, a pyarrow Table, a "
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


def _file_columns(
    path: str | os.PathLike[str], texts: Collection[str], options: Options | None
) -> dict[str, Any]:
    store, entry = locate(path, options)
    if not entry:
        raise NotFoundError(f"There is no file {store.url}. Check the table's name.")
    table = read_table(Document(store, File(entry.name, entry.size, 0), entry.name))
    if table.separator:
        as_written = {"key", *map(str.lower, texts)}
        table.as_written = {name for name in table.columns if name.lower() in as_written}
    give_types([table])
    for line, fault in table.faults.items():
        raise ConfigError(f"Line {line} of {table.document.url} cannot be read: {fault}.")
    return table.columns


def _ints_as_floats(values: Any) -> Any:
    """Turn a list that mixes ints and floats into floats, which a batch can stack, if exact."""
    if not isinstance(values, list | tuple) or {int, float} != set(map(type, values)) - {type(None)}:
        return values
    exact = all(type(value) is not int or abs(value) <= 2**53 for value in values)
    return [value if value is None else float(value) for value in values] if exact else values
