"""What the sources whose samples are whole files have in common."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.quoting import flag
from streamkit.sources.arrays.hdf5.file import decode_hdf5
from streamkit.sources.base import Source, cause_of, single, with_key
from streamkit.sources.files import values
from streamkit.sources.files.archives import is_compressed
from streamkit.sources.files.fetch import read_files
from streamkit.sources.files.listing import File, Listing, where
from streamkit.sources.files.names import extension, text_hash
from streamkit.sources.files.text import is_text
from streamkit.sources.identity import spell_sample
from streamkit.sources.request import SourceRequest
from streamkit.stores import Store

Contents = list[bytes] | SampleError


class FileSample(NamedTuple):
    """A sample before it is read: its files, and the values that are known without them."""

    key: str
    files: Mapping[str, File]
    fields: Mapping[str, Any] = {}
    #: A class's name, which is stored as its number.
    label: str | None = None
    #: The files' bytes, if they were fetched already.
    contents: Contents | None = None


@dataclass
class FileReader:
    """Fetches and decodes the files of samples. It holds nothing that grows with the source."""

    store: Store
    #: Columns whose files are stored as bytes, whatever they are.
    raw: Collection[str] = ()
    #: Whether the entries of a sample's only file, if it holds a dict, become the columns.
    spread: bool = False
    classes: dict[str, int] = field(default_factory=dict)
    #: Columns of an unknown extension that have turned out to hold text.
    texts: list[str] = field(default_factory=list)
    #: Whether HDF5 files are read. Beside files of another kind they are stored as bytes.
    hdf5: bool = False
    #: Of text files, if it is not one of Unicode's.
    encoding: str | None = None

    def fetch(self, samples: Sequence[FileSample]) -> Iterator[Contents]:
        """The bytes of each sample's files, or the error of the first that cannot be read."""
        wanted = [file for sample in samples if sample.contents is None for file in sample.files.values()]
        fetched = read_files(self.store, wanted)
        for sample in samples:
            parts: list[Any] = list(islice(fetched, len(sample.files))) if sample.contents is None else []
            yield sample.contents or next((part for part in parts if isinstance(part, SampleError)), parts)

    def read_many(self, samples: Sequence[FileSample]) -> Iterator[Any]:
        for sample, contents in zip(samples, self.fetch(samples), strict=True):
            try:
                yield contents if isinstance(contents, SampleError) else self.build(sample, contents)
            except SampleError as error:
                yield error

    def build(self, sample: FileSample, contents: list[bytes]) -> Any:
        """The finished sample, from its files' bytes."""
        lists: dict[str, list[Any]] = {}
        pairs = zip(sample.files.items(), contents, strict=True)
        fields = {column: self._decode(column, file, data) for (column, file), data in pairs}
        for column in [column for column in fields if column.endswith("]")]:  # the files that one cell lists
            name = column.rpartition("[")[0]
            if isinstance(sample.fields.get(name), list):
                lists.setdefault(name, []).append(fields.pop(column))
        only = next(iter(fields.values())) if self.spread else None
        if isinstance(only, Mapping) and only:
            fields = dict(only)
        if sample.label is not None:
            fields["label_" if "label" in fields else "label"] = self.classes[sample.label]
        return with_key(sample.key, fields | dict(sample.fields) | lists)

    def _decode(self, column: str, file: File, data: bytes) -> Any:
        if column in self.raw:
            return data
        kind = extension(file.name)
        try:
            if self.hdf5:
                return decode_hdf5(data)
            as_text = column in self.texts and kind not in values.KNOWN
            return values.decode("txt" if as_text else kind, data, self.encoding)
        except ConfigError:
            raise
        except Exception as error:
            cause = cause_of(error) if data else "it is empty"
        if "--encoding" in cause:
            cause += f". `{flag('--cast', f'{column}=bytes')}` stores such files as they are"
        raise SampleError(f"{where(self.store, file)} cannot be read: {cause}.")

    def describe(self, sample: FileSample) -> str:
        files = ", ".join(where(self.store, file) for file in sample.files.values())
        return f"The sample {sample.key!r}" + (f" ({files})" if files else "")


class FileSource(Source):
    """A source that says which files each sample has, and leaves reading them to a `FileReader`."""

    listing: Listing

    def __init__(self, request: SourceRequest, reader: FileReader, columns: Collection[str]) -> None:
        """`columns` are those that hold files."""
        self.listing, self.store, self.reader = request.listing, request.listing.store, reader
        self.optional, reader.encoding = request.optional, request.encoding
        unknown = [column for column in request.optional if column not in columns]
        if unknown:
            raise ConfigError(
                f"--optional {unknown[0]} is not a column of files in {self.listing.url}. Those are: "
                f"{', '.join(columns) or 'none'}."
            )
        self._probed: dict[int, FileSample] = {}

    @abstractmethod
    def sample(self, index: int) -> FileSample: ...

    def worker_reader(self) -> FileReader:
        return self.reader

    def addresses(self, indices: Sequence[int]) -> list[FileSample]:
        return [self._probed.pop(index) if index in self._probed else self.sample(index) for index in indices]

    def __getitem__(self, index: int) -> Any:
        return single(self.read_many([index]))

    def read_many(self, indices: Sequence[int]) -> Iterator[Any]:
        return self.reader.read_many(self.addresses(indices))

    def version(self, index: int) -> int:
        key, files, fields, label, _ = self.sample(index)
        return text_hash(spell_sample(key, files, fields, label))

    def describe(self, index: int) -> str:
        return self.reader.describe(self.sample(index))

    def unusual(self, indices: np.ndarray) -> Iterator[int]:
        for column in self.optional:
            yield from islice((index for index in map(int, indices) if column in self.sample(index).files), 1)

    def probe(self, indices: Sequence[int]) -> Iterable[Any]:
        samples = self.addresses(indices)
        fetched = zip(samples, self.reader.fetch(samples), strict=True)
        samples = [sample._replace(contents=contents) for sample, contents in fetched]
        self.learned = self.reader.texts = _text_columns(samples, self.reader.encoding)
        if not self.listing.store.folder:  # so that no file is downloaded twice
            self._probed |= dict(zip(indices, samples, strict=True))
        return self.reader.read_many(samples)

    def follow_archives(self, firsts: Sequence[int] | np.ndarray) -> None:
        """Where archives are slow to seek, read in their order. `firsts` has a file of each sample."""
        archives = {member.archive for member in self.listing.members.values()}
        if archives and (not self.listing.store.folder or any(map(is_compressed, archives))):
            self.places = np.array(firsts)  # members are listed in the order in which they lie


def _text_columns(samples: Iterable[FileSample], encoding: str | None) -> list[str]:
    """The columns of an unknown extension whose files are text in all of these samples."""
    textual: dict[str, bool] = {}
    for sample in samples:
        if isinstance(sample.contents, list):
            for (column, file), data in zip(sample.files.items(), sample.contents, strict=True):
                if data and extension(file.name) not in values.KNOWN:
                    textual[column] = textual.get(column, True) and is_text(data, encoding)
    return sorted(column for column, all_text in textual.items() if all_text)
