"""What the user has asked to upload, and the files that this means."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

from streamkit.errors import ConfigError, DataError, NotFoundError, StoreError
from streamkit.sources.documents.document import TABLE_NAME, Document
from streamkit.sources.documents.paths import FileFinder
from streamkit.sources.files.listing import File, Listing, address_of, locate, open_above, scan, split_glob
from streamkit.sources.files.names import ARCHIVE, base_name, common_folder, extension, split_in
from streamkit.sources.files.scratch import ScratchFile
from streamkit.sources.files.unpack import main_archives, unpacked
from streamkit.sources.folders.guess import guess_layout
from streamkit.sources.folders.likeness import look_like_parts
from streamkit.sources.folders.patterns import Layout, group_files
from streamkit.sources.question import Question
from streamkit.stores import Location, Options, Store, open_store

YAML = ("yaml", "yml")
#: With more files of one kind than this, they are samples and not descriptions of samples.
MOST_DOCUMENTS = 32


@dataclass(frozen=True)
class SourceRequest:
    """The arguments of `convert` that concern the source. Its files are listed once, when first needed."""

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
    encoding: str | None = None
    #: Whether the samples are added to a dataset, which shows what such files are.
    appends: bool = False
    #: Whether a function will be given the samples in batches.
    batched: bool = False
    #: What is closed when the upload ends.
    resources: ExitStack = field(default_factory=ExitStack)

    def __post_init__(self) -> None:
        if not self.is_path:
            for name in ("columns", "rows", "coco", "table", "encoding"):
                if getattr(self, name) is not None:
                    raise ConfigError(
                        f"`{name}` describes files, but the source is not a path. Leave it out."
                    )
        if sum(map(bool, (self.columns, self.coco, self.table))) > 1 or (self.rows and self.coco):
            raise ConfigError("--coco, --table and --column each describe the whole source. Keep one.")
        if self.optional and self.rows:
            raise ConfigError("`optional` is for samples of whole files, not for rows. Leave it out.")
        if "key" in (self.columns or ()):
            raise ConfigError("The column `key` is made for every sample. Give yours another name.")

    @property
    def is_path(self) -> bool:
        return isinstance(self.source, str | os.PathLike)

    @property
    def option(self) -> str:
        """What says which kind of source this is: an argument's name, "items", "named", or nothing."""
        if not self.is_path:
            return "items"
        return next(
            (name for name in ("coco", "table", "rows", "columns", "named") if getattr(self, name)), ""
        )

    @cached_property
    def own_files(self) -> Listing:
        """The folder, the file or the matches of the glob that is the source."""
        folder, pattern = split_glob(self.source)
        store, only = locate(folder, self.storage_options)
        return scan(store, only, self.outputs, self.progress, pattern)

    @cached_property
    def _around(self) -> tuple[Store, str]:
        """The folder in which a document that is the source finds its files, and its own folder in that."""
        store = self.own_files.store
        above, _, folder = address_of(store, os.fspath(self.source).rpartition("/")[0]).rpartition("/")
        if folder.lower() == "annotations":
            return open_above(above, "", self.storage_options), f"{folder}/"
        return store, ""

    @cached_property
    def named(self) -> list[Document]:
        """The source's own files, if it is not a folder and they are tables, COCO files or a YAML file."""
        own = self.own_files
        if own.url == own.store.url or self.coco or self.table or self.columns or self.rows is False:
            return []
        if not all(TABLE_NAME.search(name) or extension(name) in YAML for name in own):
            return []
        files = sorted(map(own.file, range(len(own))))
        found = [Document(own.store, file, self._around[1] + file.name, self.encoding) for file in files]
        lists_samples = not self.rows and (len(found) == 1 or split_in(found[0].name))
        return found if lists_samples or found[0].format else []

    @cached_property
    def listing(self) -> Listing:
        """The files that samples are made of, with those inside archives."""
        if not self.named:
            return self._with_members(self.own_files)
        # A web server lists nothing, and a stray archive may be damaged.
        with suppress(StoreError, DataError):
            return self._with_members(scan(self._around[0], None, self.outputs, self.progress))
        return self.own_files

    def _with_members(self, listing: Listing) -> Listing:
        """The listing with its archives opened, unless the user's patterns or table make samples of them."""
        archives = main_archives(listing)
        if not archives or any(map(ARCHIVE.search, (self.columns or {}).values())):
            return listing
        with suppress(NotFoundError):  # the table may be inside one
            tables = self._find(listing, self.table) if self.table else self.named
            if tables and lists_archives(tables[0], [archive.name for archive in archives]):
                return listing
        return unpacked(listing, archives, self.progress)

    @cached_property
    def chosen(self) -> list[Document]:
        """The documents that the user gave, with --coco or --table or as the source."""
        location = self.coco or self.table
        return self._find(self.listing, location) if location else self.named

    def _find(self, listing: Listing, location: Location) -> list[Document]:
        """The files that `location` means: a name in the source, a path or URL of its own, or a pattern."""
        name = os.fspath(location).replace("\\", "/")
        inside = open_store(location, self.storage_options).url.removeprefix(
            f"{listing.store.url.rstrip('/')}/"
        )
        numbers = [n for n, other in enumerate(listing) if other in (inside, name)]
        if not numbers:
            store, entry = locate(location, self.storage_options)
            if entry:
                return self.documents([0], scan(store, entry, (), False))
            patterns = (f"*/{inside}", f"*/{name}")
            numbers = [n for n, one in enumerate(listing) if any(fnmatchcase(f"/{one}", p) for p in patterns)]
        if not numbers:
            raise NotFoundError(f"There is no file {location}, here or in {listing.url}. Check the name.")
        return self.documents(numbers, listing)

    def documents(self, numbers: Iterable[int], listing: Listing | None = None) -> list[Document]:
        """These files, in the order of their names."""
        listing = listing or self.listing
        files = sorted(map(listing.file, numbers))
        return [Document(listing.store, file, file.name, self.encoding) for file in files]

    def files(self, *extensions: str) -> list[File]:
        """The files with these extensions, in the order of their names."""
        return list(map(self.listing.file, self.listing.with_extension(*extensions)))

    def scratch(self) -> ScratchFile:
        return self.resources.enter_context(ScratchFile())

    @cached_property
    def finder(self) -> FileFinder:
        return FileFinder(self.listing, self.listing.url)

    @cached_property
    def layout(self) -> Layout | Question:
        """What the user's patterns, or else the files' names alone, say that the samples are."""
        listing = self.listing
        names = listing.data()
        if self.columns:
            wrapper = common_folder(list(names)) if listing.members else ""
            return group_files(names, self.columns, wrapper, keyless=bool(self.rows))
        try:
            return guess_layout(
                names,
                listing.url,
                listing.in_shards,
                look_like_parts=partial(look_like_parts, listing),
            )
        except Question as question:
            return question

    @cached_property
    def spare_documents(self) -> list[Document]:
        """The few tables and JSON files that may list the samples, since their names make them no sample."""
        listing, layout = self.listing, self.layout
        numbers: Iterable[int] = range(len(listing))
        if isinstance(layout, Layout):
            numbers = (*layout.unmatched, *listing.sidecars) if layout.tentative else ()
        likely = [number for number in numbers if TABLE_NAME.search(listing[number])]
        return self.documents(likely) if len(likely) <= MOST_DOCUMENTS else []


def lists_archives(table: Document, archives: Collection[str]) -> bool:
    """Whether this is a table of the archives themselves, and not of what is in them."""
    return len(archives) > 1 and 2 * len(table.words().intersection(map(base_name, archives))) > len(archives)
