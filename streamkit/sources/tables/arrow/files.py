"""Parquet and Arrow files, as runs of row groups or record batches. Each raises whatever pyarrow does."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from streamkit.sources.documents.document import PARQUET, Document
from streamkit.sources.files.fetch import FetchedSpan, open_file
from streamkit.sources.files.listing import File
from streamkit.sources.limits import check_growth, check_sample
from streamkit.sources.tables.arrow.columns import Column, array_columns, columns_of, index_ranges
from streamkit.sources.tables.arrow.values import ItemShapes, survey
from streamkit.stores import Store
from streamkit.units import MB

#: Small groups are read several at a time, so that a request and a footer are spent on enough rows.
RUN_BYTES = 4 * MB
_MOST_FETCHED = 32 * MB
_PADDING = 100  # pyarrow reads this much more of a column that an old parquet-mr wrote
_BATCH_BYTES, _MOST_BATCH_ROWS = 2 * MB, 4096
#: About what a value and a row take on their way to a shard, however little they do in a file.
_VALUE_BYTES, _ROW_BYTES = 32, 256
_FILE_MAGIC, _CONTINUATION = b"ARROW1", b"\xff" * 4


class Run(NamedTuple):
    """Groups of a file that are read together. `start` is a group's number, or its byte in a stream."""

    start: int
    groups: int
    rows: int
    size: int


class FileOutline(NamedTuple):
    """What planning needs of a file."""

    columns: list[Column]
    runs: list[Run]
    shapes: ItemShapes
    #: The columns that pandas notes as ranges.
    ranges: dict[str, range]


def _outline(schema: pa.Schema, runs: list[Run], shapes: ItemShapes) -> FileOutline:
    index = index_ranges(schema, sum(run.rows for run in runs))
    return FileOutline(columns_of(schema, index), runs, shapes, index)


def add_group(runs: list[Run], start: int, rows: int, size: int, most: float) -> None:
    """Add a group to the last of `runs`, or start a new run if that would pass `most` bytes."""
    if runs and runs[-1].size + size <= most:
        last = runs.pop()
        runs.append(Run(last.start, last.groups + 1, last.rows + rows, last.size + size))
    else:
        runs.append(Run(start, 1, rows, size))


def in_pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """A batch in small slices. As Python's values, rows take many times the room, so few are made at once."""
    step = _rows_at_once(batch) if len(batch) else 1  # pyarrow crashes on the size of an empty union
    return (batch.slice(start, step) for start in range(0, len(batch), step))


def _bytes_in(batch: pa.RecordBatch) -> int:
    """The memory that a batch takes."""
    try:
        return int(batch.nbytes)
    except pa.ArrowTypeError:  # pyarrow 23 and earlier cannot measure views, which Polars writes
        return int(batch.get_total_buffer_size())


def _rows_at_once(batch: pa.RecordBatch) -> int:
    return int(max(1, min(_MOST_BATCH_ROWS, _BATCH_BYTES * len(batch) // max(_bytes_in(batch), 1))))


class ParquetRows:
    """Reads a Parquet file a few pages at a time, however large its row groups are."""

    def __init__(self, store: Store, file: File) -> None:
        self._store, self._file = store, file
        self._footer = _footer(store, file)

    def outline(self) -> FileOutline:
        """The file's columns and runs, from its footer. Only lists whose shapes are in doubt are read."""
        footer, runs, shapes, unpacked = self._footer, list[Run](), ItemShapes(), 0
        with open_file(self._store, self._file) as stream:
            parquet = pq.ParquetFile(stream, metadata=footer, buffer_size=RUN_BYTES, pre_buffer=False)
            columns = columns_of(parquet.schema_arrow)
            lists, leaves = list(array_columns(columns)), map(footer.schema.column, range(footer.num_columns))
            repeated = {n: leaf.path for n, leaf in enumerate(leaves) if lists and leaf.max_repetition_level}
            for number in range(footer.num_row_groups):
                group = footer.row_group(number)
                parts = list(map(group.column, range(group.num_columns)))
                unpacked += group.total_byte_size + _VALUE_BYTES * sum(part.num_values for part in parts)
                unpacked += _ROW_BYTES * group.num_rows
                check_sample(group.total_byte_size / max(group.num_rows, 1))
                check_growth(unpacked, self._file.size)
                add_group(runs, number, group.num_rows, group.total_byte_size, _most(self._file))
                # The statistics usually show that no list has a null in it, and then none need be read.
                unsure = [path for n, path in repeated.items() if not _has_no_nulls(parts[n])]
                names = {
                    path[0]
                    for path, nested in lists
                    if None not in shapes.get(path, ())
                    and (nested or any(leaf.startswith(f"{path[0]}.") for leaf in unsure))
                }
                if not names:
                    continue
                for batch in self._batches(parquet, [number], sorted(names)):
                    survey(batch, [column for column in columns if column.name in names], shapes)
        return _outline(parquet.schema_arrow, runs, shapes)

    def batches(self, run: Run, only: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        groups = range(run.start, run.start + run.groups)
        with self._open(groups) as stream:
            options = {"buffer_size": RUN_BYTES, "pre_buffer": False, "page_checksum_verification": True}
            yield from self._batches(pq.ParquetFile(stream, metadata=self._footer, **options), groups, only)

    def _batches(
        self, parquet: pq.ParquetFile, groups: Sequence[int], names: list[str] | None
    ) -> Iterator[Any]:
        for group in groups:
            # The footer counts a value that is repeated only once, so the first rows show how many to take
            # next. Where the file is tiny beside its values, any row may be as large as all of them.
            size, unpacked = self._footer.row_group(group).total_byte_size, 0
            most = _MOST_FETCHED // size + 1 if size > 100 * self._file.size else _MOST_BATCH_ROWS
            for batch in parquet.iter_batches(min(32, most), [group], names, use_threads=False):
                unpacked += _bytes_in(batch)
                check_growth(unpacked, self._file.size)
                parquet.reader.set_batch_size(min(_rows_at_once(batch), most))
                yield batch

    def _open(self, groups: range) -> IO[bytes]:
        """Open the file for these groups. Small remote ones come in one request for all their columns."""
        if self._store.folder or self._file.member:
            return open_file(self._store, self._file)
        parts = [self._footer.row_group(g).column(n) for g in groups for n in range(self._footer.num_columns)]
        starts = [part.dictionary_page_offset or part.data_page_offset for part in parts]
        end = max(start + part.total_compressed_size for start, part in zip(starts, parts, strict=True))
        if end - min(starts) > _MOST_FETCHED:
            return open_file(self._store, self._file)
        return FetchedSpan(self._store, self._file, min(starts), min(end + _PADDING, self._file.size))


@lru_cache(maxsize=1)  # a worker reads a file's runs one after another
def _footer(store: Store, file: File) -> pq.FileMetaData:
    with open_file(store, file) as stream:
        return pq.read_metadata(stream)


def _most(file: File) -> float:
    """The most bytes in a run. An archive's member is unpacked whole, and so is one run."""
    return float("inf") if file.member else RUN_BYTES


def _has_no_nulls(column: pq.ColumnChunkMetaData) -> bool:
    return column.statistics is not None and column.statistics.null_count == 0


class IpcRows:
    """Reads an Arrow file in either of its forms: Feather's, or the stream that `datasets` saves."""

    def __init__(self, store: Store, file: File) -> None:
        self._store, self._file = store, file

    def _open(self) -> Any:
        if self._store.folder and not self._file.member:  # a record batch can be as large as its file
            return pa.memory_map(str(self._store.folder / self._file.name))
        return open_file(self._store, self._file, RUN_BYTES)

    def outline(self) -> FileOutline:
        """The file's columns and runs, from one pass over its batches."""
        runs, shapes, unpacked = list[Run](), ItemShapes(), 0
        with self._open() as stream:
            reader = _reader(stream)
            columns, most = columns_of(reader.schema), _most(self._file)
            if isinstance(reader, pa.ipc.RecordBatchStreamReader) and "dictionary<" in str(reader.schema):
                most = float("inf")  # its batches depend on the dictionaries before them
            for start, batch in _record_batches(stream, reader, None):
                add_group(runs, start, len(batch), batch.get_total_buffer_size(), most)
                unpacked += batch.get_total_buffer_size() + _ROW_BYTES * len(batch)
                check_growth(unpacked, self._file.size)
                if any(array_columns(columns)):
                    batch.validate(full=True)
                    survey(batch, columns, shapes)
            stream.seek(0)
            is_stream = stream.read(4) == _CONTINUATION
            stream.seek(self._file.size - 8)
            if is_stream and stream.read(8) != _CONTINUATION + bytes(4):
                raise ValueError("it ends without the mark that closes a stream")
        return _outline(reader.schema, runs, shapes)

    def batches(self, run: Run, only: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        with self._open() as stream:
            found = _record_batches(stream, _reader(stream), run.start)
            for _, (_, batch) in zip(range(run.groups), found, strict=False):
                batch.validate(full=True)  # nothing else keeps a damaged offset from being followed
                yield from in_pieces(batch)


def _reader(stream: Any) -> Any:
    is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    stream.seek(0)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(
        stream, options=pa.ipc.IpcReadOptions(use_threads=False)
    )


def _record_batches(stream: Any, reader: Any, start: int | None) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The batches from `start` on, each with its own start."""
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        yield from ((n, reader.get_batch(n)) for n in range(start or 0, reader.num_record_batches))
        return
    start = start or stream.tell()
    stream.seek(start)
    for batch in reader:
        yield start, batch
        start = stream.tell()


def rows_in(store: Store, file: File) -> ParquetRows | IpcRows:
    return (ParquetRows if Document(store, file, file.name).format == PARQUET else IpcRows)(store, file)
