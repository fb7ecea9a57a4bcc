"""The objects of Hugging Face's `datasets`, read as Arrow so that no image is decoded."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_intdigest

from streamkit.errors import ConfigError
from streamkit.sources.chunks import Chunk, ChunkedSource
from streamkit.sources.files.names import text_hash
from streamkit.sources.files.scratch import ScratchFile
from streamkit.sources.objects.iterables import drain, note_on_dry_run
from streamkit.sources.request import SourceRequest
from streamkit.sources.tables.arrow.columns import Column, array_columns, columns_of, common_columns
from streamkit.sources.tables.arrow.files import RUN_BYTES, in_pieces
from streamkit.sources.tables.arrow.source import ArrowReader, with_classes
from streamkit.sources.tables.arrow.values import ArrowValues, ItemShapes, survey
from streamkit.sources.tables.rows import RowFiles, different_columns

_STREAMED_ROWS = 128


class DatasetReader(ArrowReader):
    """Reads stretches of rows from the `Dataset` of each split."""

    def __init__(self, datasets: Mapping[str, Any], values: ArrowValues) -> None:
        super().__init__(values)
        self._datasets = datasets

    def batches(self, chunk: Chunk, only: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        table = self._datasets[chunk.name][chunk.first : chunk.first + chunk.rows]
        return (piece for batch in table.combine_chunks().to_batches() for piece in in_pieces(batch))

    def read_path(self, path: str) -> bytes:
        from datasets.utils.file_utils import xopen  # it knows the paths that it makes for archives

        with xopen(path, "rb") as file:
            return bytes(file.read())


class SpooledBatchReader(DatasetReader):
    """Reads back the batches that a streaming dataset gave."""

    def __init__(self, scratch: ScratchFile, values: ArrowValues) -> None:
        super().__init__({}, values)
        self._scratch = scratch

    def batches(self, chunk: Chunk, only: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        yield from (pa.ipc.open_stream(self._scratch.load(chunk.address)))


def _columns(datasets: Mapping[str, Any]) -> list[Column]:
    """The columns that the splits have in common. Raises if they differ."""
    columns: list[Column] = []
    for name, dataset in datasets.items():
        own = columns_of(dataset.features.arrow_schema)
        form = getattr(dataset, "format", None)
        if form and not form["output_all_columns"]:
            own = [column for column in own if column.name in form["columns"]]
        try:
            columns = common_columns(columns, own)
        except ValueError as error:
            raise different_columns(f"The split {name}", next(iter(datasets)), error) from None
    return columns


def dataset_source(request: SourceRequest, datasets: Mapping[str, Any]) -> ChunkedSource:
    """The source for a `Dataset` for each split."""
    values = ArrowValues(_columns(datasets), ItemShapes(), request.raw)
    lists = sorted({path[0] for path, _ in array_columns(values.columns)})
    files = RowFiles(datasets)
    for name, dataset in datasets.items():
        size = dataset.data.nbytes / max(len(dataset.data), 1)
        step, count = max(1, min(int(RUN_BYTES / (size + 1)), len(dataset) // 64)), len(dataset)
        version = text_hash(f"{dataset._fingerprint}{[column.name for column in values.columns]}")
        stretches = [(first, min(step, count - first)) for first in range(0, count, step)]
        files.chunks[name] = [
            Chunk(name, first, rows, int(rows * size), version) for first, rows in stretches
        ]
        if not lists:
            continue
        for table in dataset.with_format(None).select_columns(lists).with_format("arrow").iter(step):
            for batch in table.combine_chunks().to_batches():
                survey(batch, values.columns, values.shapes)
    reader = DatasetReader({name: dataset.with_format("arrow") for name, dataset in datasets.items()}, values)
    return with_classes(files.source(request, reader), values.columns)


def streamed_source(request: SourceRequest, datasets: Mapping[str, Any]) -> ChunkedSource:
    """The source for an `IterableDataset` for each split, whose features are known."""
    return spooled_source(request, _columns(datasets), {name: _tables(d) for name, d in datasets.items()})


def _tables(dataset: Any) -> Iterator[pa.Table]:
    """A streaming dataset's rows, in small Arrow tables."""
    from datasets.features.features import require_decoding

    if dataset._ex_iterable.iter_arrow:
        yield from dataset.with_format("arrow").iter(_STREAMED_ROWS)
        return
    if any(map(require_decoding, dataset.features.values())):
        raise ConfigError(
            "After `filter` or `map`, a streaming dataset decodes its images and sounds and encodes them "
            "again, which costs a JPEG some quality. To keep their bytes, call `decode(False)` first."
        )
    # After `filter` or `map`, it guesses each row's types, and cannot join one with a None to the next.
    rows = dataset.with_format("arrow").iter(1)
    while some := list(islice(rows, _STREAMED_ROWS)):
        yield pa.concat_tables(some)


def spooled_source(
    request: SourceRequest,
    columns: list[Column],
    tables: Mapping[str, Iterable[pa.Table]],
    divide: bool = False,
) -> ChunkedSource:
    """The source for rows that come once, in small tables for each split, and wait in a scratch file.

    With `divide`, a column may name other splits.
    """
    values, scratch = ArrowValues(columns, ItemShapes(), request.raw), request.scratch()
    files, reader = RowFiles(tables), SpooledBatchReader(scratch, values)
    for name, own in tables.items():
        first = 0
        for table in drain(request, own, len):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                for batch in table.combine_chunks().to_batches():
                    survey(batch, values.columns, values.shapes)
                    writer.write_batch(batch)
            data = sink.getvalue().to_pybytes()
            files.chunks[name].append(
                Chunk(name, first, len(table), len(data), xxh3_64_intdigest(data), scratch.save(data))
            )
            first += len(table)
    if divide:
        files.divide(reader, "the table")
    source = with_classes(files.source(request, reader), values.columns)
    source.is_private, source.notes = True, [*source.notes, *note_on_dry_run(request, source)]
    return source
