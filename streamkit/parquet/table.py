"""The Parquet files of one split, as chunks of rows that do not depend on which columns are read."""

import json
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamkit.cache.folder import CacheFolder
from streamkit.errors import DataError, NotFoundError
from streamkit.mds.meaning import Meaning
from streamkit.parquet.file import Leaf, Outline, ParquetFile, lies_in
from streamkit.parquet.kept import kept
from streamkit.sources.chunks import Chunk
from streamkit.sources.documents.document import Document
from streamkit.sources.files.names import text_hash
from streamkit.sources.tables.arrow.columns import (
    Column,
    columns_of,
    common_columns,
    index_ranges,
    plain_type,
    with_fields,
)
from streamkit.sources.tables.arrow.files import Run, add_group
from streamkit.sources.tables.arrow.source import ArrowFileReader, labels_of
from streamkit.sources.tables.arrow.values import ArrowValues
from streamkit.sources.tables.names import partitions_of, split_column, split_words
from streamkit.sources.tables.rows import RowFiles, different_columns
from streamkit.threads import threaded
from streamkit.units import MB

#: A shard is a row group, unless there would be more than this. Some then share one, up to the usual size.
_MOST_SHARDS, _USUAL_SHARD = 8192, 64 * MB


class ParquetTable:
    """The Parquet files of one `split`, cut into `chunks`. Raises `NotFoundError` if there is none."""

    def __init__(
        self, splits: Mapping[str, Sequence[Document]], split: str | None, cache: CacheFolder
    ) -> None:
        # A split may also be named by a column, if the files name none.
        name = "" if "" in splits else self._split_named(splits, split, next(iter(splits.values()))[0])
        tables, self.cache = splits[name], cache
        self.store = tables[0].store
        self.files = {file.file.name: file for file in self._versioned(tables)}
        self._outlines = dict(
            zip(self.files, threaded(ParquetFile.outline, self.files.values()), strict=True)
        )
        #: By file: its columns, and the values of those that it does not store.
        self._columns: dict[str, dict[str, Column]] = {}
        self._fields: dict[str, dict[str, Any]] = {}
        self._divided_by = ""
        rows = self._chunks_of(tables, name)
        column = split_column(next(iter(self._columns.values()), ()))
        if column:
            list(threaded(lambda chunk: self.split_words(chunk, column), rows.chunks[name]))
            reader = _SplitReader(self, ArrowValues(self.columns([column])))
            rows.divide(reader, self.store.url)
            self._divided_by = "" if column in reader.example else column
            if rows.broken[""]:
                raise DataError(rows.broken[""][0].reason)
        self.chunks = [
            chunk for chunk in rows.chunks[self._split_named(rows.chunks, split, tables[0])] if chunk.rows
        ]
        self.splits = sorted(splits if name else rows.chunks)
        if not self.chunks:
            raise DataError(f"The Parquet files in {self.store.url} have no rows. Check the address.")

    @staticmethod
    def _split_named(splits: Collection[str], split: str | None, example: Document) -> str:
        """Which of `splits` was asked for. As on the Hub, files without one are for training."""
        if (split or "") in splits or ("" in splits and split == "train"):
            return "" if "" in splits else split or ""
        if "" in splits:
            raise NotFoundError(
                f"The Parquet files in {example.store.url} have no splits. Leave `split` out."
            )
        raise SplitNeeded(example.store.url, sorted(splits))

    def _versioned(self, tables: Sequence[Document]) -> list[ParquetFile]:
        """The files, with the versions that `stat` gives. Some stores list them in another form."""
        store, files = self.store, [table.file for table in tables]
        version = store.stat(files[0].name).version
        if not version:
            return [
                ParquetFile(store, f._replace(version=uuid.uuid4().int), self.cache, False) for f in files
            ]
        if text_hash(version) != files[0].version:
            entries = threaded(store.stat, [file.name for file in files])
            files = [f._replace(version=text_hash(e.version)) for f, e in zip(files, entries, strict=True)]
        return [ParquetFile(store, file, self.cache) for file in files]

    def _chunks_of(self, tables: Sequence[Document], split: str) -> RowFiles:
        total = sum(size for outline in self._outlines.values() for _, size in outline.groups)
        rows, most = RowFiles([split]), min(total // _MOST_SHARDS, _USUAL_SHARD)
        for table, partition in zip(tables, partitions_of(list(self.files)), strict=True):
            name, runs = table.file.name, list[Run]()
            outline = self._outlines[name]
            for number, (count, size) in enumerate(outline.groups):
                add_group(runs, number, count, size, most)
            count = sum(run.rows for run in runs)
            if count:
                ranges = index_ranges(outline.schema, count)
                self._fields[name] = partition | ranges
                self._columns[name] = self._own_columns(name, outline, ranges, partition)
                rows.add(table, split, runs, self._fields[name])
        return rows

    def _own_columns(
        self, name: str, outline: Outline, ranges: Collection[str], partition: Mapping[str, Any]
    ) -> dict[str, Column]:
        try:
            own = {column.name: column for column in columns_of(outline.schema, ranges)}
        except ValueError as error:
            raise DataError(f"{self.files[name].url} cannot be read: {error}.") from None
        for column, value in partition.items():
            own.setdefault(column, Column(column, plain_type(pa.scalar(value).type), None))
        return own

    @property
    def names(self) -> list[str]:
        """The columns that any file has."""
        names = dict.fromkeys(name for own in self._columns.values() for name in own)
        return [name for name in names if name != self._divided_by]

    def columns(self, names: Collection[str]) -> list[Column]:
        """The columns `names`, in types that fit every file. Raises `ConfigError` if none do."""
        common, last, first = list[Column](), None, next(iter(self._columns))
        for file, own in self._columns.items():
            chosen = [column for name, column in own.items() if name in names]
            try:
                lacking = sorted(set(names) - own.keys())
                if lacking:
                    raise ValueError(f"it lacks the column {lacking[0]!r}, which `columns` can leave out")
                if chosen != last:
                    common, last = common_columns(common, chosen), chosen
            except ValueError as error:
                other = (
                    first if file != first else next(f for f, o in self._columns.items() if lacking[0] in o)
                )
                raise different_columns(self.files[file].url, self.files[other].url, error) from None
        return common

    def leaves(self, column: str) -> list[tuple[str, Leaf]]:
        """Parquet's leaf columns within a column or a field, in all files, each with its path."""
        others = [name for name in self.names if name != column and lies_in(name, column)]  # named with a dot
        found = (pair for name in self._columns for pair in self._outlines[name].leaves.items())
        return [
            (p, leaf) for p, leaf in found if lies_in(p, column) and not any(lies_in(p, o) for o in others)
        ]

    def has_nulls(self, column: str, if_unknown: bool) -> bool:
        """Whether every part of a column is null somewhere, as each is where the whole is."""
        leaves = self.leaves(column)
        null = {path for path, leaf in leaves if (if_unknown if leaf.has_nulls is None else leaf.has_nulls)}
        is_null = any(fields.get(column, "") is None for fields in self._fields.values())
        return is_null or bool(null and null == dict(leaves).keys())

    @property
    def labels(self) -> Meaning:
        """The label columns and their classes, whichever columns are read."""
        return labels_of(list(next(iter(self._columns.values())).values()))

    def sizes(self, columns: Collection[str]) -> np.ndarray:
        """For each chunk: about the bytes that these columns take in its file, and as plain values."""
        per_byte = {}
        for name, outline in self._outlines.items():
            own = [
                leaf[:2] for path, leaf in outline.leaves.items() if any(lies_in(path, c) for c in columns)
            ]
            per_byte[name] = np.sum([(0, 0), *own], axis=0) / max(sum(size for _, size in outline.groups), 1)
        return np.array([per_byte[chunk.address[0].name] * chunk.size for chunk in self.chunks], np.int64)

    def file_of(self, chunk: Chunk) -> ParquetFile:
        return self.files[chunk.address[0].name]

    def fetch(self, chunk: Chunk, columns: Collection[str]) -> dict[int, bytes]:
        return self.file_of(chunk).fetch(_groups(chunk), columns)

    def batches(self, chunk: Chunk, columns: Collection[str], fetched: dict[int, bytes]) -> Iterator[Any]:
        """All the rows that are stored in a chunk."""
        file, fields = self.file_of(chunk), chunk.address[2]
        stored = [name for name in self._outlines[file.file.name].schema.names if name in columns]
        try:
            batches = file.batches(_groups(chunk), stored, fetched)
        except DataError:  # the bytes may have been harmed on their way
            fetched.update(self.fetch(chunk, columns))
            batches = file.batches(_groups(chunk), stored, fetched)
        return with_fields(batches, fields, chunk.first)

    def split_words(self, chunk: Chunk, column: str) -> list[str]:
        """The split that each row of a chunk names in `column`."""

        def read() -> bytes:
            batches = self.batches(chunk, [column], self.fetch(chunk, [column]))
            return json.dumps([split_words(batch[column].to_pylist()) for batch in batches]).encode()

        file = self.file_of(chunk)
        lists = json.loads(kept(self.cache, ("splits", file.url, file.file, chunk.address[1]), read))
        return [word for words in lists for word in words]


class SplitNeeded(NotFoundError):
    """The files hold several `splits`, and none of them was chosen."""

    def __init__(self, url: str, splits: Sequence[str] = ()) -> None:
        example = "train" if "train" in splits else next(iter(splits), "")
        advice = f" holds the splits {', '.join(splits)}. Choose one, as in split={example!r}."
        super().__init__(url + advice if splits else url)  # unpickling passes the whole message as `url`
        self.splits = splits


class _SplitReader(ArrowFileReader):
    """Gives an upload's `divide` the column that names the splits."""

    def __init__(self, table: ParquetTable, values: ArrowValues) -> None:
        super().__init__(table.store, values)
        self._table = table

    def cells(self, chunk: Chunk, column: str) -> Iterator[Any]:
        return iter(self._table.split_words(chunk, column))


def _groups(chunk: Chunk) -> range:
    run = chunk.address[1]
    return range(run.start, run.start + run.groups)
