"""What the sources of rows with named columns have in common."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from streamkit.errors import ConfigError, SampleError, StreamkitWarning
from streamkit.progress import Bar
from streamkit.sources.base import Skip, cause_of, is_skippable, with_key
from streamkit.sources.chunks import Chunk, ChunkedSource, ChunkReader, row_key
from streamkit.sources.files.listing import File, where
from streamkit.sources.files.names import printable, text_hash
from streamkit.sources.identity import spell_listing
from streamkit.sources.request import SourceRequest
from streamkit.stores import Store
from streamkit.threads import threaded

T = TypeVar("T")


@contextmanager
def reading(url: str) -> Iterator[None]:
    """Makes a parser's complaint a `SampleError` that names the file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SampleError | MemoryError) or not is_skippable(error):
            raise
        raise SampleError(f"{url} is damaged or cut short: {cause_of(error)}.") from None


def different_columns(url: str, first_url: str, difference: object) -> ConfigError:
    return ConfigError(
        f"{url} does not have the columns of {first_url}: {difference}. Write them alike, or upload them "
        "apart."
    )


def survey_files(
    request: SourceRequest, store: Store, files: Sequence[File], survey: Callable[[File], T]
) -> Iterator[T | Skip]:
    """What `survey` finds in each file, or why it cannot be read."""

    def attempt(file: File) -> T | Skip:
        try:
            with reading(where(store, file)):
                return survey(file)
        except SampleError as error:
            return Skip(file.name, str(error))

    found = threaded(attempt, files, 1 if store.folder else 8)
    yield from Bar(
        found, "Looking at", len(files), unit=" files", delay=2, leave=False, disable=not request.progress
    )


def file_chunks(file: File, runs: Sequence[Any], fields: Mapping[str, Any]) -> Iterator[Chunk]:
    """Each run has `rows` and a `size`. `fields` are what the file's folders add to its rows."""
    first, version = 0, text_hash(spell_listing([file]))
    for run in runs:
        yield Chunk(printable(file.name), first, run.rows, run.size, version, (file, run, fields))
        first += run.rows


class KeyedReader(ChunkReader):
    """Gives a row a key, unless it has a column of text with that name."""

    #: A value of each column's type.
    example: dict[str, Any]

    def sample(self, name: str, row: int, value: Any) -> Any:
        return self.keyed(value, row_key(name, row))

    def keyed(self, fields: Mapping[str, Any], key: Any) -> Mapping[str, Any]:
        """For one row, or for the values of many."""
        if "key" not in self.example:
            return {"key": key, **fields}
        return fields if isinstance(self.example["key"], str) else with_key("", fields) | {"key": key}


class ColumnSource(ChunkedSource):
    """Rows whose columns are known before they are read."""

    def __init__(
        self, request: SourceRequest, splits: Mapping[str, Sequence[Chunk]], reader: KeyedReader
    ) -> None:
        super().__init__(dict(sorted(splits.items())), reader)
        self.example = reader.sample("", 0, reader.example)
        self.notes = []
        if "split" in reader.example and list(splits) == [""]:
            self.notes = ["The column split is stored like any other, and divides nothing. Filter on it."]
        if len(request.shares) > 1 and isinstance(reader.example.get("key"), str):
            warnings.warn(
                "Splits are chosen by each row's place, not by its `key`: adding or reordering rows moves "
                "samples between splits. To keep them put, leave out --split and use `random_split`.",
                StreamkitWarning,
                stacklevel=2,
            )
