"""The catalog's Parquet file: putting it together from shards' rows, and opening it."""

import io
import mmap
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamkit.catalog.rows import source_of, table_of
from streamkit.errors import CacheError
from streamkit.mds.hashes import OWN_HASH, digest
from streamkit.mds.index import Index, catalog_file
from streamkit.mds.schema import Shapes
from streamkit.mds.shard import FileInfo
from streamkit.mds.stored import read_catalog_file, unusable_catalog
from streamkit.stores import Store
from streamkit.stores.store import Buffer
from streamkit.units import MB

_GROUP_ROWS, _GROUP_BYTES = 1 << 17, 8 * MB
_SPOOLED = 4 * MB  # in RAM, before the rows move to a temporary file


class BuiltCatalog(NamedTuple):
    """A finished catalog that is not stored yet."""

    info: FileInfo
    data: Buffer

    @staticmethod
    def of(data: Buffer, kind: str = "catalog") -> "BuiltCatalog":
        """The file of a catalog or a ledger, named after its hash."""
        return BuiltCatalog(catalog_file(digest(OWN_HASH, [data]), len(data), kind), data)


def _write(rows: pa.Table, file: IO[bytes], compression: str | None) -> None:
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(file, rows.schema, options=options) as writer:
        writer.write_table(rows)


def pack(rows: pa.Table) -> bytes:
    """`rows` as compressed bytes, for a receipt. `unpack` gives them back."""
    file = io.BytesIO()
    _write(rows, file, "zstd")
    return file.getvalue()


def unpack(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def _common_type(ours: pa.DataType, theirs: pa.DataType | None) -> pa.DataType | None:
    """A type that holds the values of both, or None."""
    if theirs is None or theirs == ours or pa.types.is_null(ours):
        return theirs
    if pa.types.is_null(theirs):
        return ours
    numbers = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in (ours, theirs))
    return pa.float64() if numbers else None


def as_type(array: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    return array if array.type == kind else array.cast(kind, safe=False)


def stacked(tables: Sequence[pa.Table], names: Sequence[str]) -> pa.Table:
    """The rows of several catalogs. A column whose types differ, other than as numbers, becomes text."""
    columns = {}
    for name in names:
        parts = [t[name] if name in t.column_names else pa.chunked_array([pa.nulls(len(t))]) for t in tables]
        kind = parts[0].type
        for part in parts[1:]:
            kind = _common_type(kind, part.type) or pa.string()
        columns[name] = pa.chunked_array(
            [chunk for part in parts for chunk in as_type(part, kind).chunks], kind
        )
    return table_of(columns, sum(map(len, tables)))


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(
            f"Cannot keep the catalog in a temporary file: {error}. Free some disk space, or set TMPDIR to a "
            "folder that can be written."
        ) from None


class CatalogBuilder:
    """Builds a catalog from the rows of each shard, in stored order.

    Only the last shard can tell which columns all of them have, so the rows wait on disk until then.
    """

    def __init__(self) -> None:
        self._spool = tempfile.SpooledTemporaryFile(_SPOOLED, prefix="streamkit-")  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._spans: list[tuple[int, int]] = []  # where in the spool each table lies
        self._types: dict[str, pa.DataType] = {}

    def add(self, rows: pa.Table) -> None:
        if not len(rows):
            self._spans.append((0, 0))
            return
        types = dict(zip(rows.column_names, rows.schema.types, strict=True))
        if self._spool.tell():
            types = {name: _common_type(kind, types.get(name)) for name, kind in self._types.items()}
        self._types = {name: kind for name, kind in types.items() if kind is not None}
        with _spooling():
            start = self._spool.tell()
            if start + rows.nbytes > _SPOOLED:
                self._spool.rollover()  # first, which saves a copy
            _write(rows.select(list(self._types)), self._spool, None)
            self._spans.append((start, self._spool.tell() - start))

    def reorder(self, order: Sequence[int]) -> None:
        """Put the tables that were added in that order."""
        self._spans = [self._spans[place] for place in order]

    def finish(self, index: Index) -> BuiltCatalog:
        """Make the Parquet file. `index` lists the samples that were added."""
        constant = _constant_lengths(index.joined.shapes, index.joined.schema.names)
        places = {field.name: n for n, field in enumerate(index.joined.schema.root.walk()) if field.type}
        names = sorted(self._types, key=lambda name: places.get(source_of(name, places), 0))
        types = {name: self._types[name] for name in names if name not in constant}
        # Parquet counts no rows without a column.
        schema = pa.schema(types or {"key": pa.null()})
        repeating = [
            field.name for field in schema if field.name != "key" and not pa.types.is_floating(field.type)
        ]
        ranged = [field.name for field in schema if field.type != pa.string()]
        options = {"compression": "zstd", "use_dictionary": repeating, "write_statistics": ranged}
        with _spooling(), tempfile.SpooledTemporaryFile(_SPOOLED, prefix="streamkit-") as file:
            with pq.ParquetWriter(file, schema, **options) as writer:
                for group in self._groups(schema):
                    writer.write_table(pa.concat_tables(group), _GROUP_ROWS * 8)
                    pa.default_memory_pool().release_unused()  # or it piles up from group to group
            is_large = file.tell() > _SPOOLED
            file.seek(0)
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()
        return BuiltCatalog.of(memoryview(content))

    def _groups(self, schema: pa.Schema) -> Iterator[list[pa.Table]]:
        """The tables that were added, in `schema`, gathered into Parquet's row groups."""
        group, count, size = [], 0, 0
        for start, length in filter(itemgetter(1), self._spans):
            self._spool.seek(start)
            rows = unpack(self._spool.read(length))
            found = dict(zip(rows.column_names, rows.columns, strict=True))
            arrays = [as_type(found.get(f.name, pa.nulls(len(rows))), f.type) for f in schema]
            group.append(pa.Table.from_arrays(arrays, schema=schema))
            count, size = count + len(rows), size + length
            if count >= _GROUP_ROWS or size >= _GROUP_BYTES:
                yield group
                group, count, size = [], 0, 0
        if group:
            yield group


def _constant_lengths(shapes: Shapes | None, names: Sequence[str]) -> dict[str, int | None]:
    """The `_length` columns of arrays that have one shape, which the file leaves out."""
    lengths = {
        f"{name}_length": shape[0] if shape else None
        for name, shape in (shapes or {}).items()
        if shape is not None
    }
    stored = set(names)
    return {name: length for name, length in lengths.items() if name not in stored}


class CatalogFile:
    """A catalog's file, whose hash has been checked. `index` is the one that lists it."""

    def __init__(self, file: IO[bytes] | pa.NativeFile, index: Index, url: str) -> None:
        self.index, self._url = index, url
        with self._translate_errors():
            self._parquet = pq.ParquetFile(file)
            count = self._parquet.metadata.num_rows
            if count != index.samples:
                raise ValueError(f"it has {count:,} rows for {index.samples:,} samples")
            self.schema: pa.Schema = self._parquet.schema_arrow
        #: All of its columns, and those that are read unless some are named.
        self.names = self.usual_names = self.schema.names

    @staticmethod
    def fetch(store: Store, index: Index) -> "CatalogFile":
        """The catalog that `index` lists, in memory."""
        assert index.catalog is not None
        data = read_catalog_file(store, index.catalog)
        return CatalogFile(pa.BufferReader(data), index, store.url_of(index.catalog.name))

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        """The rows of all samples, with these `columns` or with all."""
        if columns is not None and not columns:
            return table_of({}, self.index.samples)
        with self._translate_errors():
            # Read all at once, each column would be copied again and again as it grows.
            tables = [
                _compact(self._parquet.read_row_group(group, columns, use_threads=False))
                for group in range(self._parquet.num_row_groups)
            ]
            return pa.concat_tables(tables) if tables else self._parquet.read(columns)

    def by_shard(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Each shard's rows as `rows_of` gave them, with the lengths that the file leaves out."""
        joined = self.index.joined
        constant = _constant_lengths(joined.shapes, joined.schema.names)
        groups, rest = iter(range(self._parquet.num_row_groups)), pa.Table.from_batches([], self.schema)
        chosen = self.schema.names if columns is None else columns or self.schema.names[:1]
        rest = rest.select(chosen)
        for shard in self.index.shards:
            with self._translate_errors():
                while len(rest) < shard.samples:
                    rest = pa.concat_tables(
                        [rest, self._parquet.read_row_group(next(groups), chosen, use_threads=False)]
                    )
            rows, rest = rest.slice(0, shard.samples), rest.slice(shard.samples)
            found = dict(zip(rows.column_names, rows.columns, strict=True))
            yield table_of({name: _repeated(n, len(rows)) for name, n in constant.items()} | found, len(rows))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, ValueError, OSError) as error:
            raise unusable_catalog(self._url, error) from None


def _compact(rows: pa.Table) -> pa.Table:
    """A copy outside Arrow's own allocator, which takes a fifth more RAM and keeps it afterwards."""
    arrays = [pa.concat_arrays(column.chunks, pa.system_memory_pool()) for column in rows.columns]
    return pa.Table.from_arrays(arrays, schema=rows.schema)


def _repeated(length: int | None, count: int) -> pa.Array:
    if length is None:
        return pa.nulls(count, pa.int64())
    return pa.Array.from_buffers(pa.int64(), count, [None, pa.py_buffer(np.full(count, length, np.int64))])
