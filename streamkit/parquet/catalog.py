"""A Parquet table's catalog. Each column of it is made when it is first asked for, and kept."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import pyarrow as pa

from streamkit.catalog.file import CatalogBuilder, CatalogFile
from streamkit.catalog.rows import LONGEST_TEXT, rows_of, table_of
from streamkit.errors import ConfigError
from streamkit.mds.index import Index
from streamkit.mds.shard import FileInfo, ShardInfo
from streamkit.parquet.encoding import UNREADABLE, RowEncoder
from streamkit.parquet.kept import kept
from streamkit.parquet.table import ParquetTable
from streamkit.sources.tables.arrow.columns import child_feature, holds_file, is_list
from streamkit.threads import threaded

_AT_ONCE = 8  # chunks, each in RAM


class ParquetCatalog:
    """The catalog of a `ParquetTable`, with the interface of a `CatalogFile`."""

    def __init__(self, table: ParquetTable, fingerprint: str) -> None:
        self._table, self._fingerprint = table, fingerprint
        self._rows = sum(chunk.rows for chunk in table.chunks)

    @cached_property
    def _sources(self) -> dict[str, str]:
        """By each name that the catalog may have, the column that it comes from."""
        sources = {"key": "key"}
        for name in self._table.names:
            with suppress(ConfigError):  # the files disagree about it
                (column,) = self._table.columns([name])
                shown = "key_" if name == "key" and column.type != pa.large_string() else name
                sources |= dict.fromkeys(self._measures(shown, name, column.type, column.feature), shown)
        return sources

    def _measures(self, name: str, stored: str, kind: pa.DataType, feature: object) -> Iterator[str]:
        """The catalog's columns for one column of the table, which the files call `stored`."""
        types = pa.types
        if holds_file(kind, feature):
            measures = {"Image": ("width", "height"), "Audio": ("duration",)}
            yield from (f"{name}_{measure}" for measure in measures.get(feature["_type"], ()))  # type: ignore[index]
        elif types.is_struct(kind):
            for field in kind:
                inner = f"{name}.{field.name}", f"{stored}.{field.name}"
                yield from self._measures(*inner, field.type, child_feature(feature, field.name))
        elif is_list(kind) or types.is_map(kind):
            yield f"{name}_length"
        elif (
            types.is_primitive(kind)
            or types.is_decimal(kind)
            or (types.is_large_string(kind) and self._is_small(stored))
        ):
            yield name

    def _is_small(self, column: str) -> bool:
        return sum(leaf.plain for _, leaf in self._table.leaves(column)) <= LONGEST_TEXT * self._rows

    @property
    def names(self) -> list[str]:
        return list(self._sources)

    @property
    def usual_names(self) -> list[str]:
        """The columns that are read by default. The others would download most of the data."""
        return [name for name, source in self._sources.items() if self._is_small(source)]

    def read(self, columns: Sequence[str]) -> pa.Table:
        tables = [file.read(names) for file, names in self._files(columns)]
        return self._joined(tables, columns, self._rows)

    def by_shard(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        parts = [file.by_shard(names) for file, names in self._files(columns) if names]
        for chunk, *tables in zip(self._table.chunks, *parts, strict=True):
            yield self._joined(tables, columns, chunk.rows)

    @staticmethod
    def _joined(tables: Sequence[pa.Table], columns: Sequence[str], rows: int) -> pa.Table:
        found = {name: table[name] for table in tables for name in table.column_names}
        return table_of({name: found[name] for name in columns if name in found}, rows)

    def _files(self, columns: Sequence[str]) -> Iterator[tuple[CatalogFile, list[str]]]:
        """A cached catalog for each source of `columns`, with the columns that it provides."""
        shards = tuple(ShardInfo(chunk.rows, FileInfo("", 0, {})) for chunk in self._table.chunks)
        for source in dict.fromkeys(self._sources[name] for name in columns):
            encoder = RowEncoder(self._table, [source])
            index = Index(encoder.schema, shards)
            about = ("catalog", self._table.store.url, self._fingerprint, source)
            data = kept(self._table.cache, about, partial(_build_catalog, encoder, index))
            file = CatalogFile(pa.BufferReader(data), index, self._table.store.url)
            yield file, [name for name in columns if self._sources[name] == source and name in file.names]


def _build_catalog(encoder: RowEncoder, index: Index) -> bytes:
    schema, catalog = encoder.schema, CatalogBuilder()
    blank = schema.encode(dict.fromkeys(key for key, _ in schema.root.children), "")

    def rows_in(number: int) -> pa.Table:
        builder = encoder.build(number, encoder.fetch(number))
        unread = {row: blank.nulls for row, body in enumerate(builder.samples) if body == UNREADABLE.data}
        return rows_of(schema, [body or blank.data for body in builder.samples], builder.nulls | unread)

    for rows in threaded(rows_in, range(len(index.shards)), _AT_ONCE):
        catalog.add(rows)
    return bytes(catalog.finish(index).data)
