"""Arrow's columns as the values of samples, with what Hugging Face's features say of them."""

import json
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from streamkit.mds.columns import JsonValue
from streamkit.media.files import ImageFile
from streamkit.sources.chunks import as_rows
from streamkit.sources.tables.arrow.columns import (
    Column,
    Path,
    array_columns,
    child_feature,
    fixed_axes,
    holds_file,
    is_list,
    item_feature,
    plain_type,
)
from streamkit.sources.tables.json_types import empty_array

#: For each list of numbers that was looked at: the shapes of its items, and None if a row is no array.
ItemShapes = dict[Path, set[tuple[int, ...] | None]]

# Python's own numbers would widen these floats, and its int column has no room for the largest integers.
_NUMPY_SCALARS = {pa.float16(): np.float16, pa.float32(): np.float32, pa.uint64(): np.uint64}
_EXAMPLES: dict[Callable[[Any], bool], Any] = {
    types.is_boolean: False,
    types.is_integer: 0,
    types.is_floating: 0.0,
    types.is_large_string: "",
    types.is_large_binary: b"",
    types.is_decimal: Decimal(0),
    types.is_timestamp: datetime.min,
    types.is_date: date.min,
    types.is_time: time.min,
    types.is_duration: timedelta(0),
}


def _as_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return array.cast(kind)
    except pa.ArrowNotImplementedError:  # as for polars' categories, and for a column of nulls
        return pa.array(array.to_pylist(), kind)


def _shapes_and_values(array: pa.Array) -> tuple[np.ndarray, pa.Array] | None:
    """Each row's shape and all their values, unless a row has a null inside it or lists of unequal length."""
    count, owners, axes = len(array), np.arange(len(array)), []
    while is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        axis = np.zeros(count, np.int64)
        axis[owners] = lengths
        axes.append(axis)
        array = array.flatten()
        if array.null_count or (axis[owners] != lengths).any():
            return None
        owners = np.repeat(owners, lengths) if is_list(array.type) else owners
    return np.stack(axes, 1), array


def survey(batch: pa.RecordBatch, columns: Sequence[Column], found: ItemShapes) -> None:
    """Add to `found` what a batch shows of the lists in these columns."""
    for path, _ in array_columns(columns):
        if None in found.setdefault(path, set()):
            continue
        array = batch.column(path[0])
        array = _as_type(array, plain_type(array.type))
        for name in path[1:]:
            array = pc.struct_field(array, [array.type.get_field_index(name)])
        parts = _shapes_and_values(array)
        if parts is None:
            found[path].add(None)
        elif parts[0].shape[1] > 1:
            found[path].update(map(tuple, parts[0][parts[0][:, 0] > 0, 1:].tolist()))


def _with_nulls(values: list[Any], array: pa.Array) -> list[Any]:
    if array.null_count:
        for row in np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False)).tolist():
            values[row] = None
    return values


@dataclass
class ArrowValues:
    """Turns batches that have these columns into rows."""

    columns: Sequence[Column]
    shapes: ItemShapes = field(default_factory=dict)
    #: Columns of images that are to stay bytes.
    raw: Collection[str] = ()

    def by_column(
        self, batch: pa.RecordBatch, read_path: Callable[[str], bytes], wanted: Collection[str]
    ) -> dict[str, list[Any]]:
        """The values of the `wanted` columns. `read_path` gets the file of a cell that has only its path."""
        return {
            name: self._values(_as_type(batch.column(name), kind), feature, (name,), read_path)
            for name, kind, feature in self.columns
            if name in wanted
        }

    def example(self) -> dict[str, Any]:
        """A value of each column's type."""
        return {name: self._example(kind, feature, (name,)) for name, kind, feature in self.columns}

    def _example(self, kind: pa.DataType, feature: Any, path: Path) -> Any:
        if holds_file(kind, feature):
            return self._file(b"", feature, path)
        if types.is_struct(kind):
            return {
                f.name: self._example(f.type, child_feature(feature, f.name), (*path, f.name)) for f in kind
            }
        if self._is_array(kind, path):
            while is_list(kind):
                kind = kind.value_type
            return np.zeros(0, pa.array([], kind).to_numpy(zero_copy_only=False).dtype)
        if kind in _NUMPY_SCALARS:
            return _NUMPY_SCALARS[kind](0)
        if getattr(kind, "unit", "") == "ns":
            return np.timedelta64(0, "ns")
        example = next((value for fits, value in _EXAMPLES.items() if fits(kind)), None)
        return {"Json": JsonValue(0), "Uuid": ""}.get(_type_of(feature), example)

    def _is_array(self, kind: pa.DataType, path: Path) -> bool:
        """Whether a list is stored as an array. Inside a list that is no array, nothing is one."""
        return "" not in path[1:] and fixed_axes(kind) is not None and None not in self.shapes.get(path, ())

    def _file(self, data: bytes, feature: Any, path: Path) -> Any:
        return ImageFile(data) if feature["_type"] == "Image" and path[0] not in self.raw else data

    def _values(
        self, array: pa.Array, feature: Any, path: Path, read_path: Callable[[str], bytes]
    ) -> list[Any]:
        """One column's cells as the values of samples."""
        kind = array.type
        if holds_file(kind, feature):
            files = pc.struct_field(array, "bytes").to_pylist()
            if None in files:
                places = pc.struct_field(array, "path").to_pylist()
                files = [read_path(p) if f is None and p else f for f, p in zip(files, places, strict=True)]
            return [None if data is None else self._file(data, feature, path) for data in files]
        if types.is_struct(kind) and kind.num_fields:
            children = {
                f.name: self._values(child, child_feature(feature, f.name), (*path, f.name), read_path)
                for f, child in zip(kind, array.flatten(), strict=True)
            }
            return _with_nulls(list(as_rows(children)), array)
        if self._is_array(kind, path):
            return _with_nulls(self._arrays(array, feature, path), array)
        if is_list(kind):
            items = self._values(array.flatten(), item_feature(feature), (*path, ""), read_path)
            ends = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy()).tolist()
            return _with_nulls([items[start:end] for start, end in pairwise([0, *ends])], array)
        return _scalars(array, _type_of(feature), in_list="" in path[1:])

    def _arrays(self, array: pa.Array, feature: Any, path: Path) -> list[Any]:
        """A column of nested lists of numbers, as an array for each row."""
        parts = _shapes_and_values(array)
        if parts is None:
            raise ValueError(f"{'.'.join(path)} has a null inside it, or lists of unequal length")
        shapes, values = parts[0], parts[1].to_numpy(zero_copy_only=False)
        stated = feature.get("shape") if _type_of(feature) else None
        if not stated and len(shapes) and shapes.all() and (shapes == shapes[0]).all():
            return list(values.reshape(-1, *shapes[0]))
        ends = pairwise([0, *np.cumsum(shapes.prod(1)).tolist()])
        if _type_of(feature) == "Tensor":
            order = feature["permutation"] or range(len(stated or ()))
            return [values[a:b].reshape(stated).transpose(order) if b > a else values[:0] for a, b in ends]
        if shapes.shape[1] == 1:
            return [values[start:end] for start, end in ends]
        known = {tuple(size or 0 for size in (stated or fixed_axes(array.type) or ())[1:])}
        empty = empty_array(self.shapes.get(path) or known, values.dtype)  # type: ignore[arg-type]
        return [
            values[a:b].reshape(s) if s[0] else empty for (a, b), s in zip(ends, shapes.tolist(), strict=True)
        ]


def _type_of(feature: Any) -> str:
    name = feature.get("_type") if isinstance(feature, Mapping) else None
    return name if isinstance(name, str) else ""


def _scalars(array: pa.Array, feature_type: str, in_list: bool) -> list[Any]:
    """A column of single values, in the types that keep their precision."""
    kind = array.type
    if getattr(kind, "unit", "") == "ns":  # finer than Python's own times
        numbers = array.view(pa.int64()).fill_null(0).to_numpy()
        return _with_nulls(list(numbers.view("M8[ns]" if types.is_timestamp(kind) else "m8[ns]")), array)
    if kind in _NUMPY_SCALARS and not in_list:
        numbers = array.view(pa.from_numpy_dtype(f"u{kind.byte_width}")).fill_null(0).to_numpy()
        return _with_nulls(list(numbers.view(_NUMPY_SCALARS[kind])), array)
    if not array.null_count and (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        return list(array.to_numpy(zero_copy_only=False).tolist())  # many times faster than `to_pylist`
    is_text = types.is_large_string(kind) or types.is_large_binary(kind)
    values: list[Any] = array.to_numpy(zero_copy_only=False).tolist() if is_text else array.to_pylist()
    if feature_type == "Json":
        return [None if text is None else JsonValue(json.loads(text)) for text in values]
    return [data and str(uuid.UUID(bytes=data)) for data in values] if feature_type == "Uuid" else values
