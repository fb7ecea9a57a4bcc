"""Stage 1: samples' bytes, read from their shards and verified.

A column of one shape, or of text, that no transform touches is *direct*: it goes straight from the file into
its batch, and never exists as a sample's value. Each column is direct or not, whatever the others are.
"""

import math
import struct
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamkit import system
from streamkit.cache.files import OpenShard
from streamkit.cache.gather import PackedSamples
from streamkit.cache.reader import ShardReader
from streamkit.cache.shard_files import ShardFiles
from streamkit.mds.codecs.base import ArrayLayout
from streamkit.mds.shard import ShardInfo
from streamkit.order.hashing import Ints
from streamkit.read.stages.spec import Path, SampleSpec, is_within
from streamkit.stores.store import Buffer
from streamkit.units import KB, MB

Bytes = NDArray[np.uint8]
#: By direct column: a row of bytes for each sample, or a list of text.
Columns = dict[str, Any]

SMALL_SAMPLE = 32 * KB  # below this, calls cost more than bytes do
_MOST_BUFFERS = 1000  # that one `preadv` takes
_GATHERED = 3 * MB  # at a time: few calls, as each may wait for the GIL, but within the CPU's cache


class StoredSample(NamedTuple):
    """One sample before it is decoded."""

    number: int
    stream: int
    data: bytes | Mapping[str, Buffer]  # whole, or by column without the direct ones
    nulls: Sequence[str]


class LayoutMismatch(Exception):
    """A sample lacks the layout that its index promised. Decoding it whole says what is wrong."""


def fetch_whole(shards: ShardReader, samples: Ints, variants: Ints | None = None) -> Iterator[StoredSample]:
    """Read each sample with all of its columns."""
    located = (
        found.tolist() for found in (*shards.locate(samples), 0 * samples if variants is None else variants)
    )
    for number, shard, row, variant in zip(samples.tolist(), *located, strict=True):
        raw = shards.read_one(shard, row, variant)
        yield StoredSample(number, shards.streams[shard], raw.data, raw.nulls)


class StoredColumn(NamedTuple):
    """A column as a shard holds it. A direct one has `paths`; one of a single shape has a `layout`."""

    name: str
    size: int | None  # None if each sample states it
    paths: Sequence[Path] = ()  # in the finished batch
    layout: ArrayLayout | None = None
    text: type[str | bytes] | None = None
    width: int = 0  # the bytes of the layout's values

    def laid_out(self, layout: ArrayLayout | None) -> "StoredColumn":
        width = math.prod(layout.shape) * layout.dtype.itemsize if layout else 0
        return self._replace(layout=layout, width=width)


def _stored_columns(
    infos: Sequence[ShardInfo], is_large: bool, spec: SampleSpec, touched: Collection[Path]
) -> list[StoredColumn]:
    """A layer's columns, each marked as direct if it can be. A transform sees the `touched` paths."""
    schema, shapes = spec.index.schema, spec.index.shapes
    plain = [StoredColumn(name, size) for name, size in zip(schema.names, schema.sizes, strict=True)]
    if shapes is None and any(info.header_hash for info in infos):
        return plain  # nothing says whether they hold None
    varying = {inner.name for field in schema.root.walk() if spec.varies(field) for inner in field.walk()}
    columns = []
    for column, kind in zip(plain, schema.types, strict=True):
        paths = [path for path, field in spec.fields if field.type and field.name == column.name]
        layout = spec.decoder.codecs[column.name].block((shapes or {}).get(column.name))
        text: Any = kind.kind in ("", kind.encoding) and {"str": str, "bytes": bytes}.get(kind.encoding)
        free = not any(is_within(path, touched) for path in paths)
        if paths and column.name not in varying:
            if free and (layout or text):
                column = column.laid_out(layout)._replace(paths=[*map(spec.final, paths)], text=text or None)
            elif layout and layout.shape and is_large:
                column = column.laid_out(layout)  # spares `_scatter` a copy
        columns.append(column)
    # A false shape must not become a huge allocation.
    smallest = min(info.raw.size // info.samples for info in infos if info.samples)
    return columns if sum(column.width for column in columns) <= smallest else plain


class ColumnReader:
    """Reads samples column by column, from streams that have the same layers.

    `touched` are the paths that a transform sees.
    """

    def __init__(self, shards: ShardReader, spec: SampleSpec, touched: Collection[Path]) -> None:
        self._shards = shards
        self._layers = [
            _LayerReader(shards.files, shards.file_of[:, place], spec.of(layer), layer.fields, touched)
            for place, layer in enumerate(shards.layers[0])
        ]
        self.direct = [column for layer in self._layers for column in layer.direct]
        #: The bytes that a sample's direct columns take in a batch.
        self.direct_bytes = sum(column.width + 64 * bool(column.text) for column in self.direct)
        #: The columns that are decoded sample by sample.
        self.decoded = {name for layer in self._layers for name in layer.decoded}

    def allocate(self, count: int, rows: Callable[[str, int], Bytes]) -> Columns:
        """Room for the direct columns of `count` samples. `rows(name, width)` lends the batch's memory."""
        return {c.name: rows(c.name, c.width) if c.layout else [None] * count for c in self.direct}

    def fetch(self, samples: Ints, out: Columns) -> Iterator[StoredSample]:
        """Fill `out`, and give each sample's other columns, if any are wanted."""
        shards, rows = self._shards.locate(samples)
        found = []
        for layer in self._layers:
            if layer.decoded:
                found.append(layer.fetch(shards, rows, out))
            else:
                list(layer.fetch(shards, rows, out))  # which only fills `out`
        for place, ((data, nulls), *others) in enumerate(zip(*found, strict=True)):
            for more_data, more_nulls in others:
                data, nulls = data | more_data, nulls + more_nulls
            yield StoredSample(int(samples[place]), self._shards.streams[shards[place]], data, nulls)


class _LayerReader:
    """Reads the `fields` that one layer holds. `file_of` gives its file for each shard."""

    def __init__(
        self,
        files: ShardFiles,
        file_of: Ints,
        spec: SampleSpec,
        fields: Collection[str],
        touched: Collection[Path],
    ) -> None:
        self._files, self._file_of, self._fields = files, file_of, fields
        infos = [files.infos[file] for file in file_of.tolist()]
        count = max(sum(info.samples for info in infos), 1)
        self._sample_bytes = max(sum(info.raw.size for info in infos) // count, 1)
        is_large = self._sample_bytes >= SMALL_SAMPLE
        self._columns = _stored_columns(infos, is_large, spec, touched)
        self._scatters = is_large and 2 * len(self._columns) < _MOST_BUFFERS
        #: Each column's size in every sample, or 0 for those at `_unsized`, whose size varies.
        self._sizes = [len(c.layout.prefix) + c.width if c.layout else c.size or 0 for c in self._columns]
        self._stated = [n for n, column in enumerate(self._columns) if column.size is None]
        self._unsized = [n for n in self._stated if not self._columns[n].layout]
        self._head = struct.Struct(f"<{len(self._stated)}I")
        self.direct = [column for column in self._columns if column.paths]
        self.decoded = {field.name for _, field in spec.fields if field.type}
        self.decoded -= {column.name for column in self.direct}
        #: The direct columns, and the fields that hold them.
        self._never_none = {
            field.name
            for _, field in spec.fields
            if any(inner.type and inner.name not in self.decoded for inner in field.walk())
        }

    def fetch(self, shards: Ints, rows: Ints, out: Columns) -> Iterator[tuple[dict[str, Any], list[str]]]:
        """Fill `out`, and give each sample's other columns and nulls, if any are wanted."""
        files = self._file_of[shards]
        found = (self._scatter_all if self._scatters else self._gather_all)(files, rows, out)
        nulls: dict[int, Mapping[int, Sequence[str]]] = {}
        for place, data in enumerate(found):
            file = int(files[place])
            if file not in nulls:
                nulls[file] = self._files.use(file, _nulls)
            absent = [name for name in nulls[file].get(int(rows[place]), ()) if name in self._fields]
            if absent and not self._never_none.isdisjoint(absent):
                raise LayoutMismatch
            yield data, absent

    def _scatter_all(self, files: Ints, rows: Ints, out: Columns) -> Iterator[dict[str, Any]]:
        for place, (file, row) in enumerate(zip(files.tolist(), rows.tolist(), strict=True)):
            cells = self._files.use(file, partial(self._scatter, out, place, row))
            if cells:
                yield cells

    def _gather_all(self, files: Ints, rows: Ints, out: Columns) -> Iterator[dict[str, Any]]:
        most = max(_GATHERED // self._sample_bytes, 1)
        length = math.ceil(len(rows) / math.ceil(len(rows) / most))
        for start in range(0, len(rows), length):
            here = slice(start, start + length)
            yield from self._divide(out, here, self._files.read_many(files[here], rows[here]))

    def _sizes_in(self, row: int, file: OpenShard) -> list[int]:
        """The bytes that each column has in one sample."""
        sizes, size = self._sizes.copy(), file.offsets[row + 1] - file.offsets[row] - self._head.size
        if len(self._unsized) == 1:  # it has the rest, which saves a read, and a wait for the GIL after it
            sizes[self._unsized[0]] = max(size - sum(sizes), 0)
        elif self._unsized:
            head = system.read_at(file.fd, self._head.size, file.offsets[row]).ljust(self._head.size, b"\0")
            stated = dict(zip(self._stated, self._head.unpack(head), strict=True))
            for column in self._unsized:
                sizes[column] = stated[column]
        if sum(sizes) != size:
            file.read(row)  # raises if the cause is damage, which a new download cures
            raise LayoutMismatch
        return sizes

    def _scatter(self, out: Columns, place: int, row: int, file: OpenShard) -> dict[str, Any]:
        """A large sample, in one read that puts each column where it will stay."""
        sizes, head = self._sizes_in(row, file), bytearray(self._head.size)
        cells: dict[str, Any] = {}
        buffers: list[Any] = [head]
        found, expected = [head], [self._head.pack(*[sizes[column] for column in self._stated])]
        for (name, _, direct, layout, _, width), size in zip(self._columns, sizes, strict=True):
            cells[name] = cell = bytearray(size - width)
            buffers.append(cell)
            if layout:
                found.append(cell)
                expected.append(layout.prefix)
                if direct:
                    buffers.append(out[name][place])
                else:
                    cells[name] = np.empty(layout.shape, layout.dtype)
                    buffers.append(cells[name].reshape(-1).view(np.uint8))
        file.read_into(row, buffers)
        if found != expected:
            raise LayoutMismatch
        for column in self.direct:
            if column.text:
                (out[column.name][place],) = _as_text(column, [bytes(cells[column.name])])
        return {name: cells[name] for name in self.decoded}

    def _divide(self, out: Columns, here: slice, packed: PackedSamples) -> list[dict[str, Buffer]]:
        """Small samples, which are taken apart a column at a time."""
        data = packed.data
        stated = iter(_rows_at(data, packed.starts, self._head.size).view("<u4").T)
        starts, decoded = packed.starts + self._head.size, {}
        for column in self._columns:
            ends = starts + (next(stated) if column.size is None else column.size)
            layout = column.layout
            if layout and column.paths:
                prefix = np.frombuffer(layout.prefix, np.uint8)
                if column.size is None and (ends - starts != len(prefix) + column.width).any():
                    raise LayoutMismatch
                if len(prefix) and (_rows_at(data, starts, len(prefix)) != prefix).any():
                    raise LayoutMismatch
                out[column.name][here] = _rows_at(data, starts + len(prefix), column.width)
            elif column.text or column.name in self.decoded:
                cells = [data[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
                if column.text:
                    out[column.name][here] = _as_text(column, cells)
                else:
                    decoded[column.name] = cells
            starts = ends
        if (starts != packed.ends).any():
            raise LayoutMismatch
        return [dict(zip(decoded, cells, strict=True)) for cells in zip(*decoded.values(), strict=True)]


def _nulls(file: OpenShard) -> Mapping[int, Sequence[str]]:
    return file.nulls or {}


def _as_text(column: StoredColumn, cells: list[bytes]) -> list[Any]:
    try:
        return list(map(bytes.decode, cells)) if column.text is str else cells
    except UnicodeDecodeError:
        raise LayoutMismatch from None


def _rows_at(data: Any, starts: Ints, width: int) -> Bytes:
    """`width` bytes from each of `starts`."""
    if not width:
        return np.empty((len(starts), 0), np.uint8)
    try:
        windows: Bytes = np.ndarray((len(data) - width + 1, width), np.uint8, data, strides=(1, 1))
        return windows[starts]
    except (IndexError, ValueError):  # they are not all there
        raise LayoutMismatch from None
