"""The source and reader of any rows that come as Arrow batches, and those of Parquet and Arrow files."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa

from streamkit.errors import SampleError
from streamkit.mds.kinds import LABEL
from streamkit.sources.base import Skip, cause_of, is_skippable
from streamkit.sources.chunks import Chunk, RowBatch, row_keys
from streamkit.sources.files.listing import File, Listing, where
from streamkit.sources.request import SourceRequest
from streamkit.sources.tables.arrow.columns import Column, class_labels, common_columns
from streamkit.sources.tables.arrow.files import IpcRows, ParquetRows, read_table
from streamkit.sources.tables.arrow.values import ArrowValues, ItemShapes, as_rows, survey
from streamkit.sources.tables.names import PARQUET, format_of, partitions_of
from streamkit.sources.tables.rows import (
    ColumnSource,
    KeyedReader,
    different_columns,
    file_chunks,
    reading,
    survey_files,
)
from streamkit.stores import Store


class ArrowReader(KeyedReader):
    """Makes values of only those rows of a chunk that are asked for."""

    def __init__(self, values: ArrowValues) -> None:
        self.values, self.example = values, values.example()

    @abstractmethod
    def batches(self, chunk: Chunk) -> Iterable[pa.RecordBatch]: ...

    @abstractmethod
    def read_path(self, path: str) -> bytes:
        """The file of an `Image` or `Audio` cell that has no bytes of its own."""

    def read(self, chunk: Chunk, rows: np.ndarray) -> Iterator[Any]:
        for numbers, batch in self._chosen(chunk, rows):
            try:
                yield from as_rows(self.values.by_column(batch, self.read_path))
            except Exception:  # to find the rows that are at fault
                yield from (self._row(batch.slice(n, 1), chunk.name, row) for n, row in enumerate(numbers))

    def batches_of(self, chunk: Chunk, rows: np.ndarray, most: int) -> Iterator[RowBatch]:
        done = 0
        try:
            for numbers, batch in self._chosen(chunk, rows):
                for start in range(0, len(batch), most):
                    own = numbers[start : start + most]
                    columns = self.values.by_column(batch.slice(start, most), self.read_path)
                    found = zip(repeat(chunk.name), own, as_rows(columns))
                    yield RowBatch(len(own), found, self.keyed(columns, row_keys(chunk.name, own)))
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
            own = batch if high - low == len(batch) else _taken(batch, rows[low:high] - start)
            yield (rows[low:high] + chunk.first).tolist(), own
            if high == len(rows):
                return
            start += len(batch)
        raise SampleError(
            f"{self.describe_row(chunk.name, chunk.first + start)} is missing: the file is damaged."
        )

    def _row(self, batch: pa.RecordBatch, name: str, row: int) -> Any:
        try:
            return next(as_rows(self.values.by_column(batch, self.read_path)))
        except Exception as error:
            if not is_skippable(error):
                raise
            return SampleError(f"{self.describe_row(name, row)} cannot be read: {cause_of(error)}.")


def _taken(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch:
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:  # views of text cannot be taken
        return pa.concat_batches([batch.slice(0, 0), *(batch.slice(row, 1) for row in rows.tolist())])


class ArrowSource(ColumnSource):
    """Rows with Arrow's types, and the classes that a `ClassLabel` among them names."""

    def __init__(
        self, request: SourceRequest, splits: Mapping[str, Sequence[Chunk]], reader: ArrowReader
    ) -> None:
        super().__init__(request, splits, reader)
        if labels := class_labels(reader.values.columns):
            column = min(labels, key=lambda name: (name not in ("label", "labels"), "." in name))
            self.metadata, self.kinds = {"classes": labels[column]}, {column: LABEL}
            self.notes = [
                *self.notes,
                f"The {len(labels[column]):,} classes are those of the column {column}.",
            ]


def _rows_in(store: Store, file: File) -> ParquetRows | IpcRows:
    return (ParquetRows if format_of(file.name) == PARQUET else IpcRows)(store, file)


class ArrowFileReader(ArrowReader):
    """Reads runs of row groups or record batches from a store."""

    def __init__(self, store: Store, values: ArrowValues) -> None:
        super().__init__(values)
        self.store = store

    def batches(self, chunk: Chunk) -> Iterator[pa.RecordBatch]:
        file, run, fields = chunk.address
        with reading(where(self.store, file)):
            for batch in _rows_in(self.store, file).batches(run):
                for name, value in fields.items():
                    if name not in batch.schema.names:
                        batch = batch.append_column(name, pa.repeat(value, len(batch)))
                yield batch

    def read_path(self, path: str) -> bytes:
        """Someone else's file must not make us upload whatever it names."""
        folder = self.store.folder and Path(self.store.url)  # as users write it, also on Windows
        name = (
            Path(path).relative_to(folder).as_posix()
            if folder and Path(path).is_relative_to(folder)
            else path
        )
        if Path(name).anchor or ":" in name or ".." in PurePosixPath(name.replace("\\", "/")).parts:
            raise ValueError(
                f"a cell has only the path {path:.100}, which is outside the source; load the files with "
                "`datasets`, and give `convert` the Dataset"
            )
        return self.store.read(name)


class ArrowFileSource(ArrowSource):
    """The rows of Parquet or Arrow files that all have the same columns."""

    def __init__(
        self, request: SourceRequest, listing: Listing, files: Sequence[File], splits: Sequence[str]
    ) -> None:
        store, columns, shapes, first_url = listing.store, list[Column](), ItemShapes(), ""
        chunks: dict[str, list[Chunk]] = {split: [] for split in splits}
        broken: dict[str, list[Skip]] = {split: [] for split in splits}
        outlines = survey_files(request, store, files, lambda file: _rows_in(store, file).outline())
        partitions = partitions_of([file.name for file in files])
        for file, split, fields, outline in zip(files, splits, partitions, outlines, strict=True):
            if isinstance(outline, Skip):
                broken[split].append(outline)
            elif outline.columns and any(run.rows for run in outline.runs):
                url, own = where(store, file), _with_partitions(outline.columns, fields)
                try:
                    columns, first_url = common_columns(columns or own, own), first_url or url
                except ValueError as error:
                    raise different_columns(url, first_url, error) from None
                for path, found in outline.shapes.items():
                    shapes.setdefault(path, set()).update(found)
                chunks[split] += file_chunks(file, outline.runs, fields)
        super().__init__(request, chunks, ArrowFileReader(store, ArrowValues(columns, shapes, request.raw)))
        self.store, self.reads, self.broken = store, len(files) + len(self.chunks), broken


def _with_partitions(columns: list[Column], fields: Mapping[str, Any]) -> list[Column]:
    kinds, names = {int: pa.int64(), str: pa.large_string()}, {column.name for column in columns}
    added = (Column(name, kinds.get(type(value), pa.null()), None) for name, value in fields.items())
    return columns + [column for column in added if column.name not in names]


def first_rows(store: Store, file: File) -> dict[str, list[Any]]:
    """The start of a file's columns of text and whole numbers."""
    rows = _rows_in(store, file)
    columns, runs, _ = rows.outline()
    names = [name for name, kind, _ in columns if kind == pa.large_string() or pa.types.is_integer(kind)]
    batch = next((batch for run in runs for batch in rows.batches(run)), None)
    return {name: batch.column(name).to_pylist() for name in names} if batch else {}


class _SpelledArray(np.ndarray):
    """A table's row is known again by its values' `repr`, and numpy's own is slow and leaves values out."""

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}{self.tobytes().hex()}"


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _spelled(inner) for name, inner in value.items()}
    return value.view(_SpelledArray) if isinstance(value, np.ndarray) else value


def values_by_column(columns: Sequence[Column], batches: Sequence[pa.RecordBatch]) -> dict[str, list[Any]]:
    """All the values of a table. Raises whatever pyarrow does."""

    def refuse(path: str) -> bytes:
        raise ValueError(f"a cell has only the path {path:.100}; give paths a column of text")

    values, found = ArrowValues(columns), {column.name: list[Any]() for column in columns}
    for batch in batches:
        survey(batch, columns, values.shapes)
    for batch in batches:
        for name, own in values.by_column(batch, refuse).items():
            found[name] += own
    return found


def table_columns(data: bytes) -> dict[str, list[Any]]:
    """Those of a file."""
    return {name: list(map(_spelled, own)) for name, own in values_by_column(*read_table(data)).items()}
