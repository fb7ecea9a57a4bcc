"""What an upload needs of any source."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from streamkit.errors import ConfigError, NotFoundError, SampleError, StoreError
from streamkit.mds.index import Index
from streamkit.mds.kinds import Kinds
from streamkit.sources.files.listing import Listing
from streamkit.sources.files.names import printable
from streamkit.sources.limits import TooLarge
from streamkit.stores import Store

T = TypeVar("T")


class Skip(NamedTuple):
    """A sample that is left out, and why."""

    key: str
    reason: str


class KeyOrigin(Enum):
    """Where the keys of a source's samples come from."""

    SOURCE = auto()  # it knows them before any sample is made
    COUNTED = auto()  # it makes them up, by counting
    SAMPLE = auto()  # only a sample that has been made shows its key


class SampleReader(Protocol):
    """What a worker process needs of a source. A source is its own reader, and its addresses are indices."""

    def read_many(self, addresses: Sequence[Any], /) -> Iterator[Any]: ...

    def describe(self, address: Any, /) -> str: ...


class Source(ABC):
    """Numbered samples. A subclass needs only `__len__` and `__getitem__`; the manual has an example."""

    #: Completes "Found ...", which is printed with the notes.
    description = "samples"
    notes: Sequence[str] = ()
    #: Stored in the dataset's index.
    metadata: Mapping[str, Any] = MappingProxyType({})
    #: What its columns hold, as far as it knows. Its classes' numbers are its own: an upload may change them.
    kinds: Kinds = MappingProxyType({})
    #: The names that its labels had before a function of the user's saw them.
    doubted_classes: Any = ()
    #: Columns whose shape varies by nature, even if a small split has only one.
    ragged: tuple[str, ...] = ()
    #: Samples that are known to be broken without reading them, by split. They have no index.
    broken: Mapping[str, list[Skip]] = MappingProxyType({})
    #: Where reading out of order is costly: each sample's place in the order that is cheap.
    places: np.ndarray | None = None
    #: How many samples of each split are read to infer the columns, and what `probe` made of them, as JSON.
    probes = 32
    learned: object = None
    #: A sample with a value of the right type for each column, which those few may have only None in.
    example: Any = None
    #: For a dry run's estimate: where the samples lie, and how many requests reading them all makes.
    store: Store | None = None
    reads = 0
    #: The files that it was found among, which knows those that are left out.
    listing: Listing | None = None
    #: Whether it calls the request's `transform` itself.
    applies_transform = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any:
        """The sample. A `SampleError` says that this one alone cannot be read."""

    def key(self, index: int) -> str:
        """The sample's name, which decides its place in the shuffle."""
        return str(index)

    def keys(self) -> Iterable[str]:
        """Of all the samples, as they are stored."""
        return map(printable, map(self.key, range(len(self))))

    def split_keys(self) -> Iterable[str]:
        """What decides each sample's split."""
        return map(self.key, range(len(self)))

    def key_origin(self) -> KeyOrigin:
        return KeyOrigin.SOURCE

    def count_from(self, first: int) -> None:  # noqa: B027
        """Have made-up keys start at that number."""

    def version(self, index: int) -> int | None:
        """A 64-bit hash that changes when the sample does.

        Without one, the samples themselves are compared.
        """
        return None

    def witness(self, indices: Sequence[int]) -> str:
        """For a source without versions: a text that changes with these samples, but needs none made."""
        return ""

    def read_many(self, indices: Sequence[int]) -> Iterator[Any]:
        """The samples in this order, with a `SampleError` in the place of each that cannot be read."""
        for index in indices:
            try:
                yield self[index]
            except SampleError as error:
                yield error

    def describe(self, index: int) -> str:
        """How a message about the sample starts."""
        return f"Sample {self.key(index)}"

    @cached_property
    def splits(self) -> dict[str, np.ndarray]:
        """The indices in each split. A source without splits has the one name ""."""
        return {"": np.arange(len(self))}

    @property
    def split_names(self) -> Iterable[str]:
        return self.splits

    @cached_property
    def weights(self) -> np.ndarray:
        """About proportional to each sample's stored size."""
        return np.ones(len(self))

    def continue_from(self, base: Index) -> None:  # noqa: B027
        """Adapt to the dataset `base`, which the samples are being appended to."""

    def unusual(self, indices: np.ndarray) -> Iterable[int]:
        """Those of these samples that show a column's type, where an even spread of them may not."""
        return ()

    def probe(self, indices: Sequence[int]) -> Iterable[Any]:
        """`read_many` for the first samples to be read, which a source may learn from."""
        return self.read_many(indices)

    def worker_reader(self) -> SampleReader:
        """What each worker gets once. A source too large to send gives a small reader, and `addresses`."""
        return self

    def addresses(self, indices: Sequence[int]) -> Sequence[Any]:
        """What `worker_reader` needs to read these samples."""
        return indices

    def __getstate__(self) -> dict[str, Any]:
        only_for_planning = ("splits", "weights", "places", "broken", "listing")
        return {name: value for name, value in vars(self).items() if name not in only_for_planning}


def single(results: Iterable[T | SampleError]) -> T:
    """The one result of a call such as `read_many([index])`, or its error raised."""
    (result,) = results
    if isinstance(result, SampleError):
        raise result
    return result


def own_key(sample: Any) -> str | None:
    """A sample's key as text, if it has one."""
    key = sample.get("key") if isinstance(sample, Mapping) else None
    return str(key) if isinstance(key, str | int | np.integer) else None


def with_key(key: str, fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """A sample of `fields` and our key. A field that has that name already becomes `key_`."""
    spare = "key_"
    while spare in fields:
        spare += "_"
    renamed = {spare if name == "key" else name: value for name, value in fields.items()}
    return {"key": printable(key)} | renamed


def is_skippable(error: Exception, path: Path | None = None) -> bool:
    """Whether an error is one file's own fault. Skipping on an outage or a spent quota would skip them all.

    `path` is the file that was being read, if it is on a disk.
    """
    if not isinstance(error, StoreError) or isinstance(error, NotFoundError):
        return True
    return path is not None and os.path.exists(path) and not os.access(path, os.R_OK)


@contextmanager
def reading(url: str, fault: str = "cannot be read") -> Iterator[None]:
    """Makes a parser's complaint a `SampleError` that names the file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SampleError | ConfigError | MemoryError) or not is_skippable(error):
            raise
        fault = "cannot be read" if isinstance(error, TooLarge) else fault
        raise SampleError(f"{url} {fault}: {cause_of(error)}.") from None


def cause_of(error: Exception) -> str:
    """A parser's complaint, short enough to end a sentence of ours."""
    return (str(error).strip() or repr(error)).splitlines()[0][:300].rstrip(".")
