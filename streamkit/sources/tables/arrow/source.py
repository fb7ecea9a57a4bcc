"""Rows that come as Arrow batches, from Parquet and Arrow files or from anywhere else."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from streamkit.errors import SampleError
from streamkit.mds.kinds import LABEL
from streamkit.mds.meaning import Meaning
from streamkit.sources.base import is_skippable, reading
from streamkit.sources.chunks import Chunk, ChunkedSource, RowBatch, as_rows, row_keys
from streamkit.sources.documents.document import Document
from streamkit.sources.files.listing import where
from streamkit.sources.request import SourceRequest
from streamkit.sources.tables.arrow.columns import (
    Column,
    class_labels,
    columns_of,
    common_columns,
    plain_type,
    with_fields,
)
from streamkit.sources.tables.arrow.files import Run, rows_in
from streamkit.sources.tables.arrow.values import ArrowValues, ItemShapes, survey
from streamkit.sources.tables.rows import KeyedReader, RowFiles, different_columns
from streamkit.stores import Store


class ArrowReader(KeyedReader):
    """Makes values of only those rows of a chunk that are asked for."""

    def __init__(self, values: ArrowValues) -> None:
        self.values, self.example = values, values.example()

    @abstractmethod
    def batches(self, chunk: Chunk, only: list[str] | None = None) -> Iterable[pa.RecordBatch]:
        """A chunk's record batches. They may lack the columns that are not in `only`."""

    @abstractmethod
    def read_path(self, path: str) -> bytes:
        """The file of an `Image` or `Audio` cell that has no bytes of its own."""

    def cells(self, chunk: Chunk, column: str) -> Iterator[Any]:
        cells = [cell for batch in self.batches(chunk, [column]) for cell in batch.column(column).to_pylist()]
        return map(cells.__getitem__, chunk.places(np.arange(chunk.rows)).tolist())

    def values_in(self, batch: pa.RecordBatch) -> dict[str, list[Any]]:
        return self.values.by_column(batch, self.read_path, self.example)

    def read(self, chunk: Chunk, rows: np.ndarray) -> Iterator[Any]:
        """Convert these rows one at a time, which finds those that are at fault."""
        for numbers, batch in self._chosen(chunk, rows):
            for place, row in enumerate(numbers):
                try:
                    with reading(self.describe_row(chunk.name, row)):
                        found: Any = next(as_rows(self.values_in(batch.slice(place, 1))))
                except SampleError as error:
                    found = error
                yield found

    def batches_of(self, chunk: Chunk, rows: np.ndarray, most: int) -> Iterator[RowBatch]:
        """Convert whole batches at once, and fall back on a row at a time after an error."""
        done = 0
        try:
            for numbers, batch in self._chosen(chunk, chunk.places(rows)):
                for start in range(0, len(batch), most):
                    own, columns = numbers[start : start + most], self.values_in(batch.slice(start, most))
                    found = zip(repeat(chunk.name), own, as_rows(columns))
                    keys = row_keys(chunk.name, map(self.first_key.__add__, own))
                    yield RowBatch(len(own), found, self.keyed(columns, keys))
                    done += len(own)
        except Exception as error:
            if not is_skippable(error):
                raise
            yield from super().batches_of(chunk, rows[done:], most)

    def _chosen(self, chunk: Chunk, rows: np.ndarray) -> Iterator[tuple[list[int], pa.RecordBatch]]:
        """These rows of each batch, with their numbers."""
        start = 0
        for batch in self.batches(chunk):
            low, high = np.searchsorted(rows, [start, start + len(batch)])
            own = batch if high - low == len(batch) else taken(batch, rows[low:high] - start)
            yield (rows[low:high] + chunk.first).tolist(), own
            if high == len(rows):
                return
            start += len(batch)
        raise SampleError(
            f"{self.describe_row(chunk.name, chunk.first + start)} is missing: the file is damaged."
        )


def taken(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch:
    """These rows of a batch."""
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:  # views of text cannot be taken
        return pa.concat_batches([batch.slice(0, 0), *(batch.slice(row, 1) for row in rows.tolist())])


def labels_of(columns: Sequence[Column]) -> Meaning:
    """The classes that a `ClassLabel` among the columns names."""
    labels = class_labels(columns)
    if not labels:
        return Meaning({}, [])
    column = min(labels, key=lambda name: (name not in ("label", "labels"), "." in name))
    return Meaning({column: LABEL}, labels[column])


def with_classes(source: ChunkedSource, columns: Sequence[Column]) -> ChunkedSource:
    """The source, with the classes of a `ClassLabel` among its columns."""
    kinds, classes = labels_of(columns)
    for column in kinds:
        source.metadata, source.kinds = {"classes": classes}, kinds
        source.notes = [f"The {len(classes):,} classes are those of the column {column}."]
    return source


class ArrowFileReader(ArrowReader):
    """Reads runs of row groups or record batches from a store."""

    def __init__(self, store: Store, values: ArrowValues) -> None:
        super().__init__(values)
        self.store = store

    def batches(self, chunk: Chunk, only: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        file, run, fields = chunk.address
        with reading(where(self.store, file), "is damaged or cut short"):
            yield from with_fields(rows_in(self.store, file).batches(run, only), fields, chunk.first)

    def read_path(self, path: str) -> bytes:
        """Read the file that a cell names, if it is inside the source: another's table may name any file."""
        folder = self.store.folder and Path(self.store.url)  # as users write it, also on Windows
        is_inside = folder and Path(path).is_relative_to(folder)
        name = Path(path).relative_to(self.store.url).as_posix() if is_inside else path
        if Path(name).anchor or ":" in name or ".." in PurePosixPath(name.replace("\\", "/")).parts:
            raise ValueError(
                f"a cell has only the path {path:.100}, which is outside the source; load the files with "
                "`datasets`, and give `convert` the Dataset"
            )
        return self.store.read(name)


def arrow_source(request: SourceRequest, tables: Sequence[Document], splits: Sequence[str]) -> ChunkedSource:
    """The rows of Parquet or Arrow files that all have the same columns."""
    files, store = RowFiles(splits), tables[0].store
    columns, shapes, first_url = list[Column](), ItemShapes(), ""
    outlines = files.survey(request, tables, splits, lambda table: rows_in(store, table.file).outline())
    for table, split, fields, outline in outlines:
        if not (outline.columns and any(run.rows for run in outline.runs)):
            continue
        own = {column.name: column for column in outline.columns}
        for name, value in fields.items():
            own.setdefault(name, Column(name, plain_type(pa.scalar(value).type), None))
        try:
            columns = common_columns(columns, list(own.values()))
        except ValueError as error:
            raise different_columns(table.url, first_url, error) from None
        first_url = first_url or table.url
        for path, found in outline.shapes.items():
            shapes.setdefault(path, set()).update(found)
        files.add(table, split, outline.runs, fields | outline.ranges)
    reader = ArrowFileReader(store, ArrowValues(columns, shapes, request.raw))
    files.divide(reader, request.own_files.url)
    return with_classes(files.source(request, reader), columns)


def values_by_column(columns: Sequence[Column], batches: Sequence[pa.RecordBatch]) -> dict[str, list[Any]]:
    """All the values of a table. Raises whatever pyarrow does."""

    def refuse(path: str) -> bytes:
        raise ValueError(f"a cell has only the path {path:.100}; give paths a column of text")

    values, found = ArrowValues(columns), {column.name: list[Any]() for column in columns}
    for batch in batches:
        survey(batch, columns, values.shapes)
    for batch in batches:
        for name, own in values.by_column(batch, refuse, found).items():
            found[name] += own
    return found


def table_columns(document: Document, only_start: bool) -> dict[str, list[Any]]:
    """The values in a file; or at its start, those in the columns that could name files."""
    with reading(document.url, "is damaged or cut short"):
        rows = rows_in(document.store, document.file)
        if only_start:
            batches = list(islice(rows.batches(Run(0, 1, 0, 0)), 1))
            kinds = (pa.large_string(), pa.large_list(pa.large_string()))
            columns = [one for batch in batches for one in columns_of(batch.schema)]
            columns = [one for one in columns if one.type in kinds or pa.types.is_integer(one.type)]
        else:
            columns, runs, _, ranges = rows.outline()
            batches = list(with_fields((batch for run in runs for batch in rows.batches(run)), ranges))
        return values_by_column(columns, batches)
