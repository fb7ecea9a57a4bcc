"""One version of a Parquet file: its footer, and some columns of some row groups, fetched by range."""

import base64
import io
import json
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from streamkit.cache.folder import CacheFolder
from streamkit.errors import DataError, NotFoundError, StreamkitError
from streamkit.parquet.kept import kept
from streamkit.sources.files.listing import File
from streamkit.sources.files.names import text_hash
from streamkit.sources.limits import check_growth
from streamkit.sources.tables.arrow.files import in_pieces
from streamkit.stores import Store
from streamkit.stores.transfer.request import Span
from streamkit.threads import threaded
from streamkit.units import KB

_MAGIC, _TAIL = b"PAR1", 8  # a file ends with its footer's length and that mark
_MOST_GUESSED = 64 * KB
_GAP_SHARE = 1 / 25  # of a range, which is fetched in vain to save a request
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}


class Leaf(NamedTuple):
    """What a footer says of one of Parquet's columns, over all row groups."""

    stored: int
    #: About what its values take one by one.
    plain: int
    #: Empty lists count too. None if the footer does not say.
    has_nulls: bool | None
    #: If every row group has the same number of values for a row.
    per_row: float | None


class Outline(NamedTuple):
    """A footer in short: parsing thousands of them again would take minutes."""

    schema: pa.Schema
    #: Each row group's rows and bytes.
    groups: list[list[int]]
    leaves: dict[str, Leaf]


def lies_in(path: str, column: str) -> bool:
    """Whether the dotted `path` is `column`, or a field within it."""
    return f"{path}.".startswith(f"{column}.")


@dataclass(frozen=True)
class ParquetFile:
    """One version of a Parquet file. Reading it raises `DataError` once the file has changed."""

    store: Store
    file: File
    cache: CacheFolder
    #: False if the store names no versions. The file's is then made up, and only its size is compared.
    has_version: bool = True

    @property
    def url(self) -> str:
        return self.store.url_of(self.file.name)

    def outline(self) -> Outline:
        data = kept(self.cache, ("outline", self.url, self.file), self._summary)
        schema, groups, leaves = json.loads(data)
        return Outline(_schema_from(schema), groups, {path: Leaf(*leaf) for path, leaf in leaves.items()})

    def _summary(self) -> bytes:
        footer = _footer(self)
        with self._translate_errors():
            groups = list(map(footer.row_group, range(footer.num_row_groups)))
            filled = [group for group in groups if group.num_rows]
            leaves = {
                footer.schema.column(n).path: _leaf(filled, n, footer.schema.column(n))
                for n in range(footer.num_columns)
            }
            schema = pq.ParquetFile(io.BytesIO(_MAGIC), metadata=footer).schema_arrow
            sizes = [[group.num_rows, group.total_byte_size] for group in groups]
            check_growth(sum(leaf.plain for leaf in leaves.values()), self.file.size)
        return json.dumps([base64.b64encode(schema.serialize()).decode(), sizes, leaves]).encode()

    def fetch_footer(self) -> bytes:
        size, read = self.file.size, partial(self.store.read_range, self.file.name)
        tail = read(max(size - min(size // 100, _MOST_GUESSED) - _TAIL, 0), size)
        length = int.from_bytes(tail[-_TAIL:-4], "little") + _TAIL
        if not tail.endswith(_MAGIC) or length > size:
            raise self._damaged("it does not end as a Parquet file does")
        return _MAGIC + (read(size - length, size - len(tail)) + tail)[-length:]

    def fetch(self, groups: range, columns: Collection[str]) -> dict[int, bytes]:
        """The bytes of these columns, by where they begin."""
        footer, spans = _footer(self), list[Span]()
        chosen = [
            n
            for n in range(footer.num_columns)
            if any(lies_in(footer.schema.column(n).path, column) for column in columns)
        ]
        parts = (footer.row_group(group).column(n) for group in groups for n in chosen)
        for start, end in sorted(_span(part) for part in parts if part.num_values):
            if spans and start - spans[-1][1] <= _GAP_SHARE * (end - spans[-1][0]):
                start = spans.pop()[0]
            spans.append((start, end))
        try:
            found = list(threaded(lambda span: self.store.read_range(self.file.name, *span), spans))
        except (DataError, NotFoundError):
            self._check_unchanged()
            raise
        self._check_unchanged()
        return {start: data for (start, _), data in zip(spans, found, strict=True)}

    def batches(self, groups: range, columns: Sequence[str], fetched: dict[int, bytes]) -> list[Any]:
        """Decode these row groups from the bytes that `fetch` gave."""
        footer = _footer(self)
        with self._translate_errors():
            parquet = pq.ParquetFile(
                _SparseFile(fetched, self.file.size),
                metadata=footer,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            tables = [parquet.read_row_group(group, columns, use_threads=False) for group in groups]
            if [len(table) for table in tables] != [footer.row_group(group).num_rows for group in groups]:
                raise ValueError("a row group has lost rows")
            if not columns:
                return [pa.record_batch({"": pa.nulls(len(table))}) for table in tables]
            return [piece for table in tables for batch in table.to_batches() for piece in in_pieces(batch)]

    def _check_unchanged(self) -> None:
        """Raise if the file has changed. Called after a read, it covers all earlier reads."""
        try:
            now = self.store.stat(self.file.name)
        except NotFoundError:
            now = None
        is_same = now and (not self.has_version or text_hash(now.version) == self.file.version)
        if not (now and is_same and now.size == self.file.size):
            raise DataError(
                f"{self.url} was changed or deleted after the dataset was opened. Open it again. On the "
                "Hub, name a commit in the address, as in hf://datasets/OWNER/NAME@COMMIT."
            )

    def _damaged(self, cause: object) -> DataError:
        self._check_unchanged()
        return DataError(f"{self.url} is damaged or cut short: {str(cause).rstrip('.')}. Copy it again.")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError) as error:
            raise (error if isinstance(error, StreamkitError) else self._damaged(error)) from None


@lru_cache(maxsize=64)  # about one for each lane
def _footer(file: ParquetFile) -> pq.FileMetaData:
    def fetch() -> bytes:
        data = file.fetch_footer()
        with file._translate_errors():
            pq.read_metadata(pa.BufferReader(data))  # a damaged one is not to be kept
        return data

    return pq.read_metadata(pa.BufferReader(kept(file.cache, ("footer", file.url, file.file), fetch)))


@lru_cache(maxsize=16)
def _schema_from(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def _leaf(groups: Sequence[Any], number: int, column: Any) -> Leaf:
    """Sum up column `number` over the row `groups`."""
    parts = [group.column(number) for group in groups]
    per_row = {part.num_values / group.num_rows for part, group in zip(parts, groups, strict=True)}
    counts = [None if part.statistics is None else part.statistics.null_count for part in parts]
    is_unknown = None in counts and column.max_definition_level
    return Leaf(
        sum(part.total_compressed_size for part in parts),
        sum(
            part.num_values * _WIDTHS[part.physical_type]
            if part.physical_type in _WIDTHS
            else part.total_uncompressed_size + 4 * part.num_values
            for part in parts
        ),
        any(counts) or str(column.logical_type) == "Null" or (None if is_unknown else False),
        per_row.pop() if len(per_row) == 1 else None,
    )


def _span(part: Any) -> Span:
    start = part.dictionary_page_offset or part.data_page_offset
    return start, start + part.total_compressed_size


class _SparseFile(io.RawIOBase):
    """A file of which only some pieces are at hand. Of an old writer's, pyarrow asks for a little more."""

    def __init__(self, pieces: dict[int, bytes], size: int) -> None:
        self._pieces, self._starts, self._size, self._position = pieces, sorted(pieces), size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._starts[bisect_right(self._starts, self._position) - 1] if self._starts else 0
        offset, self._position = self._position - start, self._position + size
        return self._pieces.get(start, b"")[offset : offset + size].ljust(size, b"\0")
