"""What the sources that start from a file of annotations have in common."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from streamkit.errors import ConfigError
from streamkit.sources.base import Skip
from streamkit.sources.documents.lookalikes import PathColumn, resolve
from streamkit.sources.documents.paths import ABSENT
from streamkit.sources.documents.splits import name_splits
from streamkit.sources.files.listed import ListedSource
from streamkit.sources.files.names import extension
from streamkit.sources.files.source import FileReader
from streamkit.sources.folders.columns import optional_flags
from streamkit.sources.request import Document, SourceRequest

T = TypeVar("T")


class NotAnnotations(ConfigError):
    """A file is not the kind of annotation that it was taken for."""


def parse_documents(
    request: SourceRequest, extensions: Collection[str], parse: Callable[[Document], T]
) -> dict[Document, T]:
    """The documents that the user named; or else those with these extensions that `parse` accepts."""
    parsed = {}
    for document in request.documents:
        try:
            if request.option or extension(document.name) in extensions:
                parsed[document] = parse(document)
        except NotAnnotations:
            if request.option:
                raise
    return parsed


class Record(NamedTuple):
    """What a document says of one sample."""

    #: How a message about it starts, and its key in the list of skipped samples.
    where: str
    skip_key: str
    #: Its files by column, as the document writes their paths.
    paths: Mapping[str, str]
    fields: Mapping[str, Any]
    fault: str | None = None
    #: By default the key is its first file's name, and the split the document's.
    key: str | None = None
    split: str | None = None


class AnnotatedSource(ListedSource):
    """The samples that one document lists, or one for each split. `bare` ones leave out extensions."""

    #: The argument of `convert` that names such documents.
    option: str
    #: By column: how a message speaks of a path, where `Record.where` has given it already.
    path_in_words: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        request: SourceRequest,
        reader: FileReader,
        records: Mapping[Document, Sequence[Record]],
        bare: Collection[Document] = (),
    ) -> None:
        with_files = (column for own in records.values() for record in own for column in record.paths)
        super().__init__(request, reader, dict.fromkeys(with_files))
        columns = {
            document: self._path_columns(document, own, document in bare) for document, own in records.items()
        }
        names = [document.name for document in records]
        self.description = f"{self.description} in {', '.join(names)}"
        alike = len({frozenset({*own[0].paths, *own[0].fields}) for own in records.values() if own}) == 1
        defaults = name_splits(names, self.option, bool(request.option), alike)
        self.notes = resolve(request.finder, [one for own in columns.values() for one in own.values()])
        for default, (document, own) in zip(defaults, records.items(), strict=True):
            for record in own:
                numbers, fault = self._find(record, columns[document])
                split = record.split or default
                if fault:
                    self.refuse(split, Skip(record.skip_key, f"{record.where}: {fault}."), numbers.values())
                else:
                    key = record.key or next(map(self.listing.__getitem__, numbers.values()), record.skip_key)
                    gaps = {column: None for column in record.paths if column not in numbers}
                    self.add(split, key, numbers, {**record.fields, **gaps})
        self.finish(names)

    def _path_columns(
        self, document: Document, records: Sequence[Record], bare: bool
    ) -> dict[str, PathColumn]:
        written: dict[str, list[str]] = {}
        for record in records:
            for column, path in record.paths.items():
                written.setdefault(column, []).append(path)
        return {column: PathColumn(document.name, paths, bare) for column, paths in written.items()}

    def _find(self, record: Record, columns: Mapping[str, PathColumn]) -> tuple[dict[str, int], str | None]:
        """The numbers of a record's files, and what is wrong with it."""
        found = {column: columns[column].files[path] for column, path in record.paths.items()}
        numbers = {column: number for column, number in found.items() if isinstance(number, int)}
        if record.fault:
            return numbers, record.fault
        for column, cause in found.items():
            absent = str(cause).startswith(ABSENT)
            if column not in numbers and not (absent and column in self.optional):
                path = self.path_in_words.get(column, record.paths[column])
                offer = f". To keep such samples add {optional_flags([column])}" if absent and numbers else ""
                return numbers, f"{path} {cause}{offer}"
        return numbers, None if numbers or not columns or self.optional else "it names no file"
