"""What the user has asked to upload, with what every kind of source wants to know of it."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from streamkit.errors import ConfigError, NotFoundError, StoreError
from streamkit.sources.documents.paths import FileFinder
from streamkit.sources.files.archive_folders import ARCHIVE
from streamkit.sources.files.fetch import read_file
from streamkit.sources.files.listing import File, Listing, address_of, locate, open_above, scan
from streamkit.sources.files.names import common_folder, extension
from streamkit.sources.files.scratch import ScratchFile
from streamkit.sources.files.unpack import main_archives, unpacked
from streamkit.sources.folders.columns import Question, part_hints
from streamkit.sources.folders.guess import guess_layout
from streamkit.sources.folders.likeness import look_like_parts
from streamkit.sources.folders.patterns import Layout, group_files
from streamkit.stores import Location, Options, Store, open_store
from streamkit.units import MB

TABLES = ("csv", "tsv", "jsonl", "ndjson")
_DOCUMENTS = ("json", *TABLES)
YAML = ("yaml", "yml")
MOST_DOCUMENTS = 32
_MOST_LOOKED_AT = 256 * MB
_SURELY_COCO = re.compile(r"\.coco\.json$|panoptic[^/]*\.json$")


class Document(NamedTuple):
    """A file of annotations. `name` is its place in the source, or just its name if it lies elsewhere."""

    name: str
    url: str
    data: bytes

    def lists(self, archives: Collection[str]) -> bool:
        """Whether this is a table of the archives themselves, and not of what is in them."""
        cells = set(re.split(r"[\r\n\t,;|\"']+", self.data.decode(errors="replace").replace("\\", "/")))
        names = {cell.strip().rpartition("/")[2] for cell in cells}
        return len(archives) > 1 and 2 * sum(a.rpartition("/")[2] in names for a in archives) > len(archives)


@dataclass
class SourceRequest:
    """The arguments of `convert` that concern the source. Making one lists the files, if it is a path."""

    source: Any
    transform: Callable[[Any], Any] | None = None
    columns: Mapping[str, str] | None = None
    rows: bool | None = None
    coco: Location | None = None
    table: Location | None = None
    #: Columns whose file a sample may lack.
    optional: Collection[str] = ()
    #: Columns whose files are stored as bytes, whatever they are.
    raw: Collection[str] = ()
    #: The splits that the samples will be divided among, by their keys.
    shares: Collection[str] = ()
    storage_options: Options | None = None
    outputs: Sequence[Store] = ()
    progress: bool = False
    dry_run: bool = False
    #: Whether samples that cannot be read are to be left out.
    skip: bool = False
    #: What is closed when the upload ends.
    resources: ExitStack = field(default_factory=ExitStack)
    listing: Listing = field(init=False)
    #: Whether the source is itself a table or COCO file, and the listing what lies around it.
    is_document: bool = field(init=False, default=False)
    #: That table alone, whose rows may turn out to name nothing around it.
    named_file: Listing | None = field(init=False, default=None)
    #: The name of the YAML file that is the source, if one is. The listing is then its folder's.
    config: str = field(init=False, default="")

    def __post_init__(self) -> None:
        optional = [self.optional] if isinstance(self.optional, str) else self.optional or ()
        if not isinstance(optional, Collection) or not all(isinstance(column, str) for column in optional):
            raise ConfigError(f"optional={optional!r:.100} is not understood. Give a list of columns' names.")
        if optional and (self.rows or self.option == "items"):
            raise ConfigError(
                "`optional` is for samples of whole files, not for rows or items. Leave it out."
            )
        self.optional = list(optional)
        if self.option != "items":
            self._check()
            self.listing = self._list()
        elif given := [n for n in ("columns", "rows", "coco", "table") if getattr(self, n) is not None]:
            raise ConfigError(f"`{given[0]}` describes files, but the source is not a path. Leave it out.")

    @property
    def option(self) -> str:
        """The argument that says which kind of source this is, if any does."""
        if not isinstance(self.source, str | os.PathLike):
            return "items"
        return next((name for name in ("coco", "table", "rows", "columns") if getattr(self, name)), "")

    def _check(self) -> None:
        if self.transform is not None:
            raise ConfigError("`transform` needs items, not a path. Pass a list of the files as the source.")
        columns = {} if self.columns is None else self.columns
        if not isinstance(columns, Mapping) or not all(
            text and isinstance(text, str) for pair in columns.items() for text in pair
        ):
            raise ConfigError(
                f"columns={columns!r:.100} is not understood. Give a dict of patterns by column, as in "
                "{'image': 'images/{key}.png'}."
            )
        for name, place in {"coco": self.coco, "table": self.table}.items():
            if place is not None and not isinstance(place, str | os.PathLike):
                raise ConfigError(f"{name}={place!r:.100} is not understood. Give the file's path or URL.")
        if sum(map(bool, (columns or self.rows, self.coco, self.table))) > 1:
            raise ConfigError(
                "--coco, --table and --column (or --rows) each describe the whole source. Keep one."
            )
        if "key" in columns:
            raise ConfigError("The column `key` is made for every sample. Give yours another name.")

    def _list(self) -> Listing:
        store, only = locate(self.source, self.storage_options)
        if only and not (self.coco or self.table) and extension(only.name) in _DOCUMENTS:
            # The source is the file of annotations, and what it lists lies around it.
            if extension(only.name) in TABLES:
                self.named_file = scan(store, only, (), False)
            name, only, self.is_document = only.name, None, True
            above, _, folder = address_of(store, os.fspath(self.source).rpartition("/")[0]).rpartition("/")
            if folder.lower() == "annotations":
                store, name = open_above(above, "", self.storage_options), f"{folder}/{name}"
            self.coco, self.table = (None, name) if extension(name) in TABLES else (name, None)
        elif only and not self.option and extension(only.name) in YAML:
            self.config, only = only.name, None
        try:
            listing = scan(store, only, self.outputs, self.progress)
        except StoreError:
            if self.named_file is None:
                raise
            return self.named_file  # a web server, say, which lists nothing
        archives = main_archives(listing)
        if archives and not self._names_archives(listing, [archive.name for archive in archives]):
            return unpacked(listing, archives, self.progress)
        return listing

    def _names_archives(self, listing: Listing, archives: Collection[str]) -> bool:
        """Whether the user's patterns or table make samples of the archives themselves."""
        if self.table and not self.columns:
            with suppress(NotFoundError):  # it may be inside one
                return any(document.lists(archives) for document in self._named(listing, self.table))
        return any(map(ARCHIVE.search, (self.columns or {}).values()))

    def files(self, *extensions: str) -> list[File]:
        """The files with these extensions, in the order of their names."""
        return list(map(self.listing.file, self.listing.with_extension(*extensions)))

    def scratch(self) -> ScratchFile:
        return self.resources.enter_context(ScratchFile())

    def read(self, file: File) -> bytes:
        return read_file(self.listing.store, file)

    def given_layout(self) -> Layout | None:
        """The samples that the user's patterns make, if there are any patterns."""
        if not self.columns:
            return None
        names = self.listing.data()
        wrapper = common_folder(list(names)) if self.listing.members else ""
        return group_files(names, self.columns, wrapper, keyless=bool(self.rows))

    @cached_property
    def layout(self) -> Layout | Question:
        """What the user's patterns, or else the files' names alone, say that the samples are."""
        listing = self.listing
        try:
            return self.given_layout() or guess_layout(
                listing.data(),
                listing.url,
                listing.in_shards,
                optional=self.optional,
                look_like_parts=self._look_like_parts,
            )
        except Question as question:
            return question

    def _look_like_parts(self, numbers: dict[str, list[int]]) -> bool:
        files = {column: list(map(self.listing.file, own)) for column, own in numbers.items()}
        if sum(file.size for own in files.values() for file in own) > _MOST_LOOKED_AT:
            return False
        contents = {c: [(extension(file.name), self.read(file)) for file in own] for c, own in files.items()}
        return look_like_parts(contents, list(filter(part_hints, files)))

    @cached_property
    def finder(self) -> FileFinder:
        return FileFinder(self.listing, self.listing.url)

    @cached_property
    def documents(self) -> list[Document]:
        """The files of annotations that the user named, or else those that may turn out to list samples."""
        listing = self.listing
        if named := self.coco or self.table:
            return self._named(listing, named)
        numbers: Iterable[int] = range(len(listing))
        if isinstance(self.layout, Layout) and self.layout.tentative:
            numbers = (*self.layout.unmatched, *listing.sidecars)
        elif isinstance(self.layout, Layout):
            numbers = (n for n in listing.search(rb"\.json") if _SURELY_COCO.search(listing[n]))
        likely = list(islice((n for n in numbers if extension(listing[n]) in _DOCUMENTS), MOST_DOCUMENTS + 1))
        return read_documents(listing, likely) if len(likely) <= MOST_DOCUMENTS else []

    def _named(self, listing: Listing, location: Location) -> list[Document]:
        """The files that `location` means: a name in the source, or else a path or URL of its own."""
        name = os.fspath(location)
        inside = open_store(location, self.storage_options).url.removeprefix(
            f"{listing.store.url.rstrip('/')}/"
        )
        for wanted in (inside, name, name.replace("\\", "/")):
            if numbers := [n for n, other in enumerate(listing) if other == wanted]:
                return read_documents(listing, numbers)
        store, entry = locate(location, self.storage_options)
        if entry:
            return [Document(entry.name, store.url_of(entry.name), store.read(entry.name))]
        for wanted in (inside, name, name.replace("\\", "/")):
            if numbers := [n for n, other in enumerate(listing) if fnmatchcase(f"/{other}", f"*/{wanted}")]:
                return read_documents(listing, numbers)
        raise NotFoundError(f"There is no file {name}, here or in {listing.url}. Check the name.")


def read_documents(listing: Listing, numbers: Iterable[int]) -> list[Document]:
    documents = []
    for file in sorted(map(listing.file, numbers)):
        url = f"{file.name} in {listing.url}" if file.member else listing.store.url_of(file.name)
        documents.append(Document(file.name, url, read_file(listing.store, file)))
    return documents
