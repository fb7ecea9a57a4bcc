"""Sources that are stored in chunks of rows, such as row groups, which can only be decoded whole.

Nothing here or in the plan is kept for each row. `write/plan/pools.py` mixes the rows across shards.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from streamkit.errors import SampleError
from streamkit.sources.base import KeyOrigin, Source, single, with_key

#: A row on its way to a shard: its chunk's name, its number under that name, and what `read` gave for it.
ChunkRow = tuple[str, int, Any]


class Chunk(NamedTuple):
    """`rows` rows of the thing called `name`, from its row `first` on, which take about `size` bytes."""

    name: str
    first: int
    rows: int
    size: int
    #: A 64-bit hash that changes when the rows do.
    version: int
    #: Whatever else its reader needs to find it.
    address: Any = None
    #: If it has only some of the rows that are stored there: a bit for each of those.
    mask: bytes | None = None

    def places(self, rows: np.ndarray) -> np.ndarray:
        """Where these of its own rows lie among those that are stored."""
        if self.mask is None:
            return rows
        return np.asarray(np.flatnonzero(np.unpackbits(np.frombuffer(self.mask, np.uint8)))[rows])

    def only(self, rows: np.ndarray) -> "Chunk":
        """A chunk of only these of its rows, which are in rising order."""
        places = self.places(rows)
        bits = np.zeros(places[-1] + 1, bool)
        bits[places] = True
        size = self.size * len(rows) // self.rows
        return self._replace(rows=len(rows), size=size, mask=np.packbits(bits).tobytes())


class RowBatch(NamedTuple):
    """Some rows of a chunk that follow one another."""

    size: int
    rows: Iterable[ChunkRow]
    #: The values of each field in their samples, from a reader that has them so. That spares making `rows`.
    columns: Mapping[str, Sequence[Any]] | None = None


def row_key(name: str, row: int) -> str:
    return f"{name}/{row}" if name else str(row)


def row_keys(name: str, rows: Iterable[int]) -> list[str]:
    """`row_key` for many rows at once."""
    prefix = f"{name}/" if name else ""
    return [f"{prefix}{row}" for row in rows]


def as_rows(columns: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


class ChunkReader(ABC):
    """Decodes chunks. Every worker gets one, so it holds nothing that grows with the source."""

    #: What is added to a row's number in the key that is made up for it.
    first_key = 0
    #: Whether the rows bring keys of their own.
    has_keys = False

    @abstractmethod
    def read(self, chunk: Chunk, rows: np.ndarray) -> Iterable[Any]:
        """The fields of these rows, which rise and count from the chunk's start, or a `SampleError` for each.

        One that is raised counts for all the rows that remain.
        """

    def sample(self, name: str, row: int, value: Any) -> Any:
        """The sample, from what `read` gave. That waits on disk in between, so it may be a cheaper form."""
        return with_key(row_key(name, self.first_key + row), value)

    def keys(self, chunk: Chunk) -> Iterable[str]:
        return row_keys(
            chunk.name, (self.first_key + chunk.first + chunk.places(np.arange(chunk.rows))).tolist()
        )

    def describe_row(self, name: str, row: int) -> str:
        return f"Row {row} of {name}" if name else f"Row {row}"

    def rows_of(self, chunk: Chunk, rows: np.ndarray) -> Iterator[ChunkRow]:
        """These rows of a chunk with their numbers, and a `SampleError` for each that cannot be read."""
        rows = chunk.places(rows)
        numbers = iter(memoryview(rows + chunk.first))
        try:
            for value, number in zip(self.read(chunk, rows), numbers, strict=True):
                yield chunk.name, number, value
        except SampleError as error:
            for number in numbers:
                yield chunk.name, number, error

    def batches_of(self, chunk: Chunk, rows: np.ndarray, most: int) -> Iterator[RowBatch]:
        """`rows_of`, in batches of at most `most`."""
        found = self.rows_of(chunk, rows)
        while batch := list(islice(found, most)):
            yield RowBatch(len(batch), batch)

    def read_many(self, rows: Sequence[ChunkRow]) -> Iterator[Any]:
        for name, row, value in rows:
            try:
                yield value if isinstance(value, SampleError) else self.sample(name, row, value)
            except SampleError as error:
                yield error

    def describe(self, row: ChunkRow) -> str:
        return self.describe_row(row[0], row[1])


class ChunkedSource(Source):
    """The rows of each split's chunks."""

    #: Whether only this process can read the chunks. It then sends the workers their rows.
    is_private = False
    #: Whether the chunks come from no file, whose name would tell their rows from those of other sources.
    is_nameless = False

    def __init__(self, splits: Mapping[str, Sequence[Chunk]], reader: ChunkReader) -> None:
        self.reader = reader
        self.chunks: list[Chunk] = []
        #: The numbers of each split's chunks.
        self.split_chunks: dict[str, range] = {}
        for name, chunks in splits.items():
            start = len(self.chunks)
            self.chunks += [chunk for chunk in chunks if chunk.rows]
            self.split_chunks[name] = range(start, len(self.chunks))
        #: The index of each chunk's first sample.
        self.starts = list(accumulate((chunk.rows for chunk in self.chunks), initial=0))

    @property
    def split_names(self) -> Iterable[str]:
        return self.split_chunks

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Any:
        return single(self.read_many([index]))

    def read_many(self, indices: Sequence[int]) -> Iterator[Any]:
        found: dict[int, ChunkRow] = {}
        for number, run in groupby(sorted(set(indices)), self._number):
            own = list(run)
            rows = self.reader.rows_of(self.chunks[number], np.array(own, np.int64) - self.starts[number])
            found.update(zip(own, rows, strict=True))
        return self.reader.read_many([found[index] for index in indices])

    def key(self, index: int) -> str:
        return row_key(*self._place(index))

    def keys(self) -> Iterator[str]:
        return chain.from_iterable(map(self.reader.keys, self.chunks))

    def split_keys(self) -> Iterator[str]:
        return self.keys()

    def key_origin(self) -> KeyOrigin:
        return KeyOrigin.COUNTED if self.is_nameless and not self.reader.has_keys else KeyOrigin.SOURCE

    def count_from(self, first: int) -> None:
        self.reader.first_key = first

    def version(self, index: int) -> int:
        return self.chunks[self._number(index)].version

    def describe(self, index: int) -> str:
        return self.reader.describe_row(*self._place(index))

    def worker_reader(self) -> ChunkReader:
        return self.reader

    def _number(self, index: int) -> int:
        return bisect_right(self.starts, index) - 1

    def _place(self, index: int) -> tuple[str, int]:
        number = self._number(index)
        chunk = self.chunks[number]
        return chunk.name, chunk.first + int(chunk.places(np.array(index - self.starts[number])))
