"""The catalog's rows for one shard, taken from its samples' bytes a column at a time.

Writers, `streamkit catalog` and `verify` all come here, so they cannot disagree. A column that does not
qualify in one shard, such as a text that is too long, is left out of its rows and so of the whole catalog.
"""

import json
import math
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from streamkit.mds.codecs.arrays import DTYPE_TAGS, DTYPES_BY_TAG
from streamkit.mds.columns import ColumnType, codec_for
from streamkit.mds.schema import Schema
from streamkit.mds.shard import SMALL_SAMPLE, ShardBuilder, inverted
from streamkit.media.size import image_size
from streamkit.media.sound import SOUND_START, duration

LONGEST_TEXT, _LONGEST_KEY = 256, 4096  # bytes
_RUN = 4096  # samples
_MEASURES = ("width", "height", "length", "duration")
_ARRAY_HEAD = 16  # bytes: enough for a dtype, a first axis of any length, or a whole array of one number

#: By what they measure, or "" for the values themselves.
Arrays = dict[str, pa.Array]


class _Samples:
    """Encoded samples. Small ones are also laid end to end, where numpy cuts from all of them at once."""

    def __init__(self, bodies: Sequence[bytes]) -> None:
        self.bodies, self.sizes = bodies, np.fromiter(map(len, bodies), np.int64, len(bodies))
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.whole = b"".join(bodies) if self.sizes.sum() < SMALL_SAMPLE * len(bodies) else None


class _Spans:
    """Where one column lies in each sample. Samples that hold None there are left out."""

    def __init__(self, samples: _Samples, starts: np.ndarray, ends: np.ndarray, valid: np.ndarray) -> None:
        self._valid = None if valid.all() else valid
        self.bodies = samples.bodies if self._valid is None else list(compress(samples.bodies, valid))
        kept = slice(None) if self._valid is None else valid
        self.starts, self.sizes = starts[kept], (ends - starts)[kept]
        self._whole, self._places = samples.whole, (samples.starts + starts)[kept]

    def spans(self, most: int | None = None) -> Iterable[tuple[bytes, int, int]]:
        ends = self.starts + (self.sizes if most is None else np.minimum(self.sizes, most))
        return zip(self.bodies, self.starts.tolist(), ends.tolist(), strict=True)

    def parts(self, most: int | None = None) -> list[bytes]:
        return [body[start:end] for body, start, end in self.spans(most)]

    def heads(self, width: int) -> np.ndarray:
        """A row for each cell, with its first bytes. What follows a shorter cell there has no meaning."""
        if self._whole is None:
            return np.array(self.parts(width), f"S{width}").view(np.uint8).reshape(-1, width)
        beyond = self._places.max(initial=0) + width > len(self._whole)
        whole = np.frombuffer(self._whole + bytes(width) if beyond else self._whole, np.uint8)
        heads: np.ndarray = sliding_window_view(whole, width)[self._places]
        return heads

    def joined(self) -> bytes:
        if self._whole is None:
            return b"".join(self.parts())
        edges = np.stack([self._places, self._places + self.sizes], 1).reshape(-1)
        runs = np.diff(edges, prepend=0, append=len(self._whole))  # outside a cell and inside one, by turns
        inside = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        return bytes(np.frombuffer(self._whole, np.uint8)[inside].data)

    def numbers(self, values: np.ndarray, known: np.ndarray | None = None) -> pa.Array:
        """An Arrow array of `values`, with a null where the cell is None or not `known`."""
        # From buffers, since `pa.array` imports pandas.
        values = self._spread(values.astype(np.float32) if values.dtype == np.float16 else values)
        data = _bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
        return pa.Array.from_buffers(
            pa.from_numpy_dtype(values.dtype), len(values), [self._mask(known), data]
        )

    def texts(self, joined: bytes, sizes: np.ndarray, known: np.ndarray | None = None) -> pa.Array:
        offsets = np.concatenate([[0], np.cumsum(self._spread(sizes))])
        if offsets[-1] >> 31:
            raise ValueError("too much text for one array")
        buffers = [self._mask(known), pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(joined)]
        texts = pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)
        texts.validate(full=True)
        return texts

    def _spread(self, values: np.ndarray) -> np.ndarray:
        """`values`, with a zero for each sample that was left out."""
        if self._valid is None:
            return values
        spread = np.zeros(len(self._valid), values.dtype)
        spread[self._valid] = values
        return spread

    def _mask(self, known: np.ndarray | None) -> pa.Buffer | None:
        valid = self._valid if known is None else self._spread(known)
        return None if valid is None else _bits(valid)


def _bits(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _numbers(cells: _Spans, column: ColumnType) -> Arrays:
    stored = np.dtype("int64" if column.encoding == "int" else column.encoding)
    return {"": cells.numbers(_restored(cells.heads(stored.itemsize).view(stored)[:, 0], column))}


def _restored(values: np.ndarray, column: ColumnType) -> np.ndarray:
    if column.kind.endswith("bfloat16"):
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(bool) if column.kind.endswith("bool") else values


def _arrays(cells: _Spans, column: ColumnType) -> Arrays:
    """Measure a column of arrays: the first axis's length, and the value if each holds one number."""
    _, dtype, fixed = [*column.encoding.split(":"), "", ""][:3]
    if fixed and math.prod(map(int, fixed.split(","))) > 1:
        return {}
    if not len(cells.sizes):
        nothing = cells.numbers(np.zeros(0, np.int64))
        return {"": pa.nulls(len(nothing))} | ({} if fixed else {"length": nothing})
    heads = cells.heads(_ARRAY_HEAD)
    sizes, found = cells.sizes, {}
    if not dtype:
        dtype = DTYPES_BY_TAG[heads[0, 0]].name if (heads[:, 0] == heads[0, 0]).all() else ""
        heads, sizes = heads[:, 1:], sizes - 1
    single = np.zeros(len(heads), np.int64)  # where the number would begin
    if not fixed:
        axes, width = heads[:, 0] >> 2, 1 << (heads[:, 0] & 3).astype(np.int64)
        first = np.where(np.arange(8) < width[:, None], heads[:, 1:9], 0).astype(np.uint8).view("<i8")[:, 0]
        found["length"] = cells.numbers(first, axes > ("complex" in column.kind))
        single += 1 + axes * width
    if dtype and "float8" not in column.kind:
        size = np.dtype(dtype).itemsize
        if (sizes == single + size).all() and single.max() + size <= heads.shape[1]:
            values = np.take_along_axis(heads, single[:, None] + np.arange(size), 1).view(dtype)[:, 0]
            found = {"": cells.numbers(_restored(values, column))} | found
    return found


def _images(cells: _Spans, column: ColumnType) -> Arrays:
    if column.encoding == "pil":
        found = [struct.unpack_from("<II", body, start) for body, start, _ in cells.spans()]
    else:
        found = [image_size(*span) for span in cells.spans()]
    width, height = np.array(found, np.int64).reshape(-1, 2).T
    return {"width": cells.numbers(width, width >= 0), "height": cells.numbers(height, height >= 0)}


def _sounds(cells: _Spans) -> Arrays:
    is_sound = [SOUND_START.match(*span) for span in cells.spans()]
    if is_sound and not any(is_sound):
        return {}
    seconds = np.array([duration(*span) for span in cells.spans()], np.float64)
    return {"duration": cells.numbers(seconds, ~np.isnan(seconds))}


def _documents(cells: _Spans, longest: int) -> Arrays:
    """Measure a JSON column: the lengths of lists, or else numbers, bools or short texts."""
    if any(body.startswith(b"{", start) for body, start, _ in cells.spans()):
        return {}
    parts = cells.parts() if cells.sizes.max(initial=0) <= 6 * longest else None
    if all(body.startswith((b"[", b"null"), start) for body, start, _ in cells.spans()):
        lengths = np.array([_length(body[start:end]) for body, start, end in cells.spans()], np.int64)
        found = {"length": cells.numbers(lengths, lengths >= 0)}
        return found if (lengths >= 0).any() else {"": pa.nulls(len(found["length"]))} | found
    return _scalars(cells, json.loads(b"[%s]" % b",".join(parts)), longest) if parts else {}


def _length(document: bytes) -> int:
    """The length of a JSON list, or -1 for null. A flat list of numbers is not parsed."""
    if document == b"null":
        return -1
    flat = b'"' not in document and document.count(b"[") == 1 and len(document) > 3
    return document.count(b",") + 1 if flat else len(json.loads(document))


def _scalars(cells: _Spans, values: list[Any], longest: int) -> Arrays:
    kinds, known = set(map(type, values)) - {type(None)}, np.array([v is not None for v in values], bool)
    if kinds == {str}:
        parts = [(value or "").encode() for value in values]
        sizes = np.array(list(map(len, parts)))
        return {"": cells.texts(b"".join(parts), sizes, known)} if sizes.max() <= longest else {}
    if kinds != {bool} and not kinds <= {int, float}:
        return {}
    dtype = bool if bool in kinds else np.float64 if float in kinds else np.int64
    return {"": cells.numbers(np.array([value or 0 for value in values], dtype), known)}


def _measure(cells: _Spans, name: str, column: ColumnType) -> Arrays:
    """The catalog's columns for one stored column. There are none if it does not qualify."""
    encoding, longest = column.encoding, _LONGEST_KEY if name == "key" else LONGEST_TEXT
    if encoding == "int" or encoding in DTYPE_TAGS:
        return _numbers(cells, column)
    if encoding == "str":
        return {"": cells.texts(cells.joined(), cells.sizes)} if cells.sizes.max(initial=0) <= longest else {}
    if encoding.startswith("ndarray"):
        return _arrays(cells, column)
    if encoding in ("jpeg", "png", "pil"):
        return _images(cells, column)
    if encoding == "bytes":
        return _sounds(cells)
    if encoding == "json":
        return _documents(cells, longest)
    if encoding in ("str_int", "str_float", "str_decimal"):
        values = map(codec_for(column).decode, cells.parts())
        return _scalars(cells, list(values if encoding == "str_int" else map(float, values)), longest)
    return {}


def rows_of(schema: Schema, bodies: Sequence[bytes], nulls: Mapping[int, Sequence[str]]) -> pa.Table:
    """A row for each encoded sample. `nulls` names, by row, the fields that are None.

    Raises ValueError if a sample's column sizes do not add up.
    """
    head = 4 * schema.sizes.count(None)
    samples = _Samples(bodies)
    wholes = _Spans(samples, np.zeros_like(samples.sizes), samples.sizes, np.ones(len(bodies), bool))
    stated = iter(wholes.heads(head).view("<u4").T if head else ())
    bounds = [np.full(len(bodies), head)]
    for size in schema.sizes:
        bounds.append(bounds[-1] + (next(stated) if size is None else size))
    if (bounds[-1] != samples.sizes).any():
        raise ValueError("a sample's columns do not add up to its size")
    absent: dict[str, list[int]] = inverted(nulls)
    valid = np.ones((len(schema.names), len(bodies)), bool)
    places = {name: place for place, name in enumerate(schema.names)}
    for field in schema.root.walk():
        if field.name in absent:
            valid[np.ix_([places[name] for name in field.column_types()], absent[field.name])] = False
    columns = {}
    for name, column in schema.root.column_types().items():
        if not name.isprintable():
            continue
        place = places[name]
        try:
            cells = _Spans(samples, bounds[place], bounds[place + 1], valid[place])
            found = _measure(cells, name, column)
        except (ValueError, ArithmeticError, LookupError, RecursionError, struct.error):
            continue  # values that Arrow cannot hold, or that do not decode
        for measure, array in found.items():
            if not measure:
                columns[name] = array
            elif f"{name}_{measure}" not in places:
                columns[f"{name}_{measure}"] = array
    return table_of(columns, len(bodies))


def table_of(columns: Mapping[str, Any], rows: int) -> pa.Table:
    """A table that knows its length even with no column."""
    if not columns:
        return pa.Table.from_arrays([pa.nulls(rows)], [""]).select([])
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def rows_in_runs(builder: ShardBuilder) -> Iterator[pa.Table]:
    """A shard's rows in a few tables. That halves the time for small samples, as memory is used again."""
    for start in range(0, len(builder.samples), _RUN):
        rows = range(start, start + _RUN) if builder.nulls else ()
        nulls = {row - start: builder.nulls[row] for row in rows if row in builder.nulls}
        yield rows_of(builder.schema, builder.samples[start : start + _RUN], nulls)


def source_of(name: str, stored: Collection[str]) -> str:
    """The one of the `stored` columns that a catalog's column repeats or measures."""
    stem, _, measure = name.rpartition("_")
    return stem if name not in stored and measure in _MEASURES else name


def side_by_side(parts: Sequence[tuple[pa.Table, Collection[str]]]) -> pa.Table:
    """Join tables of the same samples, taking from each what belongs to the stored columns it names."""
    stored, columns = {name for _, own in parts for name in own}, dict[str, pa.ChunkedArray]()
    for table, own in parts:
        named = zip(table.column_names, table.columns, strict=True)
        columns |= {name: array for name, array in named if source_of(name, stored) in own}
    return table_of(columns, len(parts[0][0]))
