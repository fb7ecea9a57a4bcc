"""Sources of rows with named columns, which are decoded a chunk at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.progress import passing_bar
from streamkit.sources.base import Skip, reading, with_key
from streamkit.sources.chunks import Chunk, ChunkedSource, ChunkReader, row_key
from streamkit.sources.documents.document import Document
from streamkit.sources.documents.splits import check_split_column, check_split_names
from streamkit.sources.files.names import printable, text_hash
from streamkit.sources.identity import spell_listing
from streamkit.sources.request import SourceRequest
from streamkit.sources.tables.names import NO_SPLIT, are_splits, partitions_of, split_column, split_words
from streamkit.threads import threaded

T = TypeVar("T")


class KeyedReader(ChunkReader):
    """Gives a row a key, unless it has a column of text with that name."""

    #: A value of each column's type. Only these columns are read.
    example: dict[str, Any]

    def sample(self, name: str, row: int, value: Any) -> Any:
        return self.keyed(value, row_key(name, self.first_key + row))

    @property
    def has_keys(self) -> bool:  # type: ignore[override]
        return isinstance(self.example.get("key"), str)

    def keys(self, chunk: Chunk) -> Iterable[str]:
        if not self.has_keys:
            return super().keys(chunk)
        try:
            return list(map(str, self.cells(chunk, "key")))
        except SampleError:  # its rows are refused, or skipped, when their turn comes
            return super().keys(chunk)

    def keyed(self, fields: Mapping[str, Any], key: Any) -> Mapping[str, Any]:
        """`fields` with `key` added, unless they have their own. For one row, or for the values of many."""
        if "key" not in self.example:
            return {"key": key, **fields}
        return fields if self.has_keys else with_key("", fields) | {"key": key}

    def cells(self, chunk: Chunk, column: str) -> Iterable[Any]:
        """All the values of one column."""
        return (row[column] for row in self.read(chunk, chunk.places(np.arange(chunk.rows))))


class RowFiles:
    """Each split's chunks, and what cannot be read, as a look into one file after another finds them."""

    def __init__(self, splits: Iterable[str]) -> None:
        self.chunks: dict[str, list[Chunk]] = {split: [] for split in splits}
        self.broken: dict[str, list[Skip]] = defaultdict(list)

    def survey(
        self,
        request: SourceRequest,
        tables: Sequence[Document],
        splits: Sequence[str],
        look: Callable[..., T],
    ) -> Iterator[tuple[Document, str, dict[str, Any], T]]:
        """Each sound file, with its split, the columns that its folders add, and what `look` finds in it."""

        def attempt(table: Document) -> T | SampleError:
            try:
                with reading(table.url, "is damaged or cut short"):
                    return look(table)
            except SampleError as error:
                return error

        results = threaded(attempt, tables, 1 if tables[0].store.folder else 8)
        bar = passing_bar(results, "Looking at", "files", request.progress, len(tables))
        partitions = partitions_of([table.file.name for table in tables])
        for table, split, fields, found in zip(tables, splits, partitions, bar, strict=True):
            if isinstance(found, SampleError):
                self.broken[split].append(Skip(table.file.name, str(found)))
            else:
                yield table, split, fields, found

    def add(self, table: Document, split: str, runs: Iterable[Any], fields: Mapping[str, Any]) -> None:
        """Add a chunk for each of a file's `runs`, which have `rows` and a `size`. Its rows gain `fields`."""
        file, first = table.file, 0
        name, version = printable(file.name), text_hash(spell_listing([file]))
        for run in runs:
            self.chunks[split].append(Chunk(name, first, run.rows, run.size, version, (file, run, fields)))
            first += run.rows

    def divide(self, reader: KeyedReader, place: str) -> None:
        """If a column `split` names splits, assign the rows to those, and drop the column."""
        column = split_column(reader.example)
        chunks = [chunk for own in self.chunks.values() for chunk in own if column and chunk.rows]
        parts = []
        for chunk in chunks:
            names = np.array(split_words(reader.cells(chunk, column)))
            parts += [(name, chunk.only(np.flatnonzero(names == name))) for name in np.unique(names).tolist()]
        found = {name for name, _ in parts}
        if not are_splits(found):
            return
        check_split_names(found, f"the column {column!r}")
        owners = {chunk.name: split for split, own in self.chunks.items() for chunk in own}
        check_split_column({(owners[chunk.name], name) for name, chunk in parts}, place)
        del reader.example[column]
        self.chunks = {name: [] for name in found if name}
        for name, chunk in parts:
            if name:
                self.chunks[name].append(chunk)
                continue
            for row in (chunk.places(np.arange(chunk.rows)) + chunk.first).tolist():
                reason = f"{reader.describe_row(chunk.name, row)}: {NO_SPLIT}."
                self.broken[""].append(Skip(row_key(chunk.name, row), reason))

    def source(self, request: SourceRequest, reader: KeyedReader) -> ChunkedSource:
        source = ChunkedSource(dict(sorted(self.chunks.items())), reader)
        source.example, source.broken = reader.sample("", 0, reader.example), self.broken
        source.reads = len(source.chunks)
        source.is_nameless = not request.is_path
        return source


def different_columns(url: str, first_url: str, difference: object) -> ConfigError:
    return ConfigError(
        f"{url} does not have the columns of {first_url}: {difference}. Write them alike, or upload them "
        "apart."
    )
