"""Encoding many samples a column at a time, which gives the bytes of `Schema.encode` for far fewer calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np

from streamkit.mds.codecs.base import Cells, as_cells
from streamkit.mds.columns import ColumnType, codec_for
from streamkit.mds.schema import LARGEST_SAMPLE, EncodedSample, Field, Schema, Shapes, encode_column

#: A sample's bytes, with the fields that are None if there are any. These types are the fastest to pickle.
EncodedRow = bytes | tuple[bytes, tuple[str, ...]]


def as_sample(row: EncodedRow) -> EncodedSample:
    """A row in the form that `ShardBuilder.add` takes, without shapes."""
    return EncodedSample(row, (), {}) if isinstance(row, bytes) else EncodedSample(*row, {})


def encode_rows(schema: Schema, samples: Sequence[Any]) -> tuple[list[EncodedRow], Shapes]:
    """Encode `samples`, and return their rows and their columns' shapes.

    It may raise any error for an unusual sample. The caller then turns to `Schema.encode`, which says why.
    """
    found = _ColumnEncoder()
    return found.rows(schema, found.children(schema.root, samples, range(len(samples))))


def encode_columns(schema: Schema, columns: Mapping[str, Sequence[Any]]) -> tuple[list[EncodedRow], Shapes]:
    """As `encode_rows`, for dict samples that are given as a list of values for each field."""
    found, fields, cells = _ColumnEncoder(), dict(schema.root.children), {}
    if fields.keys() != columns.keys():
        raise ValueError("the fields differ")
    for key, field in fields.items():
        values = columns[str(key)]
        cells.update(found.cells(field, values, range(len(values))))
    return found.rows(schema, cells)


class _ColumnEncoder:
    """Encodes samples field by field, and collects their shapes and the fields that are None."""

    def __init__(self) -> None:
        self.shapes: Shapes = {}
        self.nulls = defaultdict[int, list[str]](list)

    def rows(self, schema: Schema, cells: Mapping[str, list[bytes]]) -> tuple[list[EncodedRow], Shapes]:
        """Join each sample's cells into its bytes."""
        columns = [cells[name] for name in schema.names]
        varying = [own for own, size in zip(columns, schema.sizes, strict=True) if size is None]
        sizes = [np.fromiter(map(len, column), "<u4", len(column)) for column in varying]
        if sizes:
            columns.insert(0, as_cells(np.stack(sizes, 1)))
        rows: list[Any] = list(map(b"".join, zip(*columns, strict=True)))
        if max(map(len, rows)) >= LARGEST_SAMPLE:
            raise ValueError("a sample is too large")
        for row, names in self.nulls.items():
            rows[row] = rows[row], tuple(names)
        return rows, self.shapes

    def cells(self, field: Field, values: Sequence[Any], rows: Sequence[int]) -> dict[str, list[bytes]]:
        """By column, the bytes of the `values` that `field` has in these rows."""
        kinds = set(map(type, values))
        if NoneType in kinds and not field.holds_none:
            return self._with_gaps(field, values, rows)
        if field.type:
            cells, shapes = codec_for(field.type).encode_all(values, kinds) or _encode_one_by_one(
                field.type, values
            )
            if shapes:
                self.shapes[field.name] = shapes.pop() if len(shapes) == 1 else None
            return {field.name: cells}
        return self.children(field, values, rows)

    def children(self, field: Field, values: Sequence[Any], rows: Sequence[int]) -> dict[str, list[bytes]]:
        """As `cells`, for a field that is a dict, a tuple or a list."""
        plain = {"dict": dict, "tuple": tuple, "list": list}[field.container]
        if set(map(type, values)) - {plain} or set(map(len, values)) - {len(field.children)}:
            raise ValueError("the fields differ")
        numbered = plain is dict and any(type(key) is int for key, _ in field.children)
        if numbered and set(map(type, chain.from_iterable(values))) - {str, int}:
            raise ValueError("True or 1.0 would find the column of 1")
        found = {}
        for key, child in field.children:
            found.update(self.cells(child, list(map(itemgetter(key), values)), rows))
        return found

    def _with_gaps(self, field: Field, values: Sequence[Any], rows: Sequence[int]) -> dict[str, list[bytes]]:
        """As `cells`, where some values are None and are stored as placeholders."""
        present = []
        for place, value in enumerate(values):
            if value is None:
                self.nulls[rows[place]].append(field.name)
            else:
                present.append(place)
        found = self.cells(field, [values[n] for n in present], [rows[n] for n in present])
        self.shapes[field.name] = None
        for leaf in field.walk():
            if leaf.type:
                codec, cells = codec_for(leaf.type), iter(found[leaf.name])
                blank = codec.placeholder()
                found[leaf.name] = [blank if value is None else next(cells) for value in values]
                if codec.numeric:
                    self.shapes[leaf.name] = None
        return found


def _encode_one_by_one(column: ColumnType, values: Sequence[Any]) -> Cells:
    encoded = [encode_column(column, value) for value in values]
    shapes = {shape for _, shape in encoded if shape is not None}
    return Cells([b"".join(parts) for parts, _ in encoded], shapes)
