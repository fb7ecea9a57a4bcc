"""The files of a source, listed once and packed so that millions of them take little memory."""

import os
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, pairwise
from typing import NamedTuple
from urllib.parse import unquote

from streamkit.errors import ConfigError, NotFoundError
from streamkit.mds.index import CATALOG_NAME, INDEX_NAME
from streamkit.progress import passing_bar
from streamkit.sources.files.names import (
    SPLIT_NAMES,
    base_name,
    extension,
    folder_of,
    is_documentation,
    is_junk,
    text_hash,
)
from streamkit.stores import Entry, Location, Options, Store, open_store
from streamkit.stores.backends.local import LocalStore

REPORT_NAME = "skipped.jsonl"
_SHARD = re.compile(r"shard\.[\w.]+\.mds(?:\.\w+)?")


class Member(NamedTuple):
    """Where a file lies in an archive."""

    archive: str
    archive_size: int
    start: int
    end: int
    method: int | None = None  # a zip member's compression
    crc: int = 0


class File(NamedTuple):
    """A file in a store, or in an archive there."""

    name: str
    size: int
    version: int
    member: Member | None = None


class Listing(Sequence[str]):
    """The names of a source's files. `file` gives all that is known of one."""

    def __init__(self, store: Store, url: str | None = None) -> None:
        self.store = store
        self.url = url or store.url
        self.sizes = array("q")
        self.members: dict[int, Member] = {}
        #: Whether the top folders stand for numbered archives, and so mean nothing.
        self.in_shards = False
        #: The last files, if they only describe the others and are in no sample.
        self.sidecars = range(0)
        #: For the user, even without `progress`: which files are in no sample, or may be misread.
        self.left_out: list[str] = []
        #: The numbers of the files that are in no sample, and the names of hidden and system files.
        self.unused = array("q")
        self.junk: list[str] = []
        #: The names that a glob has passed over, which are no gaps in a series.
        self.unchosen: list[str] = []
        self._names = bytearray()
        self._ends = array("q", [0])
        self._versions = array("Q")

    def add(self, name: str, size: int, version: str, member: Member | None = None) -> None:
        if is_junk(name):
            self.junk.append(name)
        else:
            self._append(name, size, text_hash(version), member)

    def add_file(self, file: File) -> None:
        """Take over a file of another listing."""
        self._append(*file)

    def _append(self, name: str, size: int, version: int, member: Member | None) -> None:
        if member:
            self.members[len(self.sizes)] = member
        self._names += name.encode(errors="surrogatepass")
        self._ends.append(len(self._names))
        self.sizes.append(size)
        self._versions.append(version)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: int) -> str:  # type: ignore[override]
        return self._names[self._ends[number] : self._ends[number + 1]].decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        names = self._names
        return (names[start:end].decode(errors="surrogatepass") for start, end in pairwise(self._ends))

    @property
    def is_one_file(self) -> bool:
        """Whether the user gave one file as the source."""
        return self.url != self.store.url and "*" not in self.url

    def data(self) -> Sequence[str]:
        """The names, without the sidecars."""
        return list(islice(self, self.sidecars.start)) if self.sidecars else self

    def examples(self, numbers: Iterable[int]) -> str:
        """A few of these files, for a message."""
        return ", ".join(sorted(self[number] for number in islice(numbers, 1000))[:3])

    def note_junk(self) -> None:
        if self.junk:
            self.left_out.append(
                f"Left out {len(self.junk):,} hidden or system file(s), such as {min(self.junk)}."
            )

    def leave_out(self, numbers: Sequence[int], which: str) -> None:
        """Note that these files are in no sample. `which` describes them to the user."""
        self.unused.extend(numbers)
        if numbers:
            self.left_out.append(
                f"Left out {len(numbers):,} file(s) {which}, such as {self.examples(numbers)}."
            )

    def search(self, part: bytes) -> Iterator[int]:
        """The files whose names may have this regular expression. Far quicker than looking at each."""
        numbers = (bisect_right(self._ends, match.start()) - 1 for match in re.finditer(part, self._names))
        return (number for number, _ in groupby(numbers))

    def has(self, part: bytes) -> bool:
        """Whether `search` finds any file."""
        return re.search(part, self._names) is not None

    def with_extension(self, *kinds: str) -> list[int]:
        """The files with these extensions, in the order of their names."""
        numbers = self.search(rf"\.(?i:{'|'.join(kinds)})".encode())
        return sorted((n for n in numbers if extension(self[n]) in kinds), key=self.__getitem__)

    def file(self, number: int) -> File:
        return File(self[number], self.sizes[number], self._versions[number], self.members.get(number))


def where(store: Store, file: File) -> str:
    """A file's place, for messages."""
    return f"{file.name} in {store.url_of(file.member.archive)}" if file.member else store.url_of(file.name)


def address_of(store: Store, location: Location) -> str:
    """`location`, which `store` was opened at, with "/" between its parts and with its secrets."""
    return store.url if isinstance(store, LocalStore) else os.fspath(location)


def open_above(parent: str, query: str, options: Options | None) -> Store:
    """The folder whose address is left when a name is cut off, which may be a root such as `C:/`."""
    return open_store((parent if "/" in parent else f"{parent}/") + query, options)


def split_glob(location: Location) -> tuple[Location, str]:
    """For a location with a `*`, the folder above that and the pattern. Otherwise itself, and nothing."""
    glob = re.fullmatch(r"(?:([^*?]*)/)?([^/*?]*\*.*)", os.fspath(location).replace(os.sep, "/"), re.S)
    return (glob[1] or ".", glob[2]) if glob and not os.path.exists(location) else (location, "")


def locate(location: Location, options: Options | None) -> tuple[Store, Entry | None]:
    """The folder at `location`; or, if that is a file, the folder that holds it and the file."""
    store = open_store(location, options)
    address = address_of(store, location)
    # A signed URL's query string goes with the folder, which passes it on to its files.
    address, mark, query = address.partition("?") if address.startswith("http") else (address, "", "")
    parent, _, name = address.rstrip("/").rpartition("/")
    name = unquote(name) if address.startswith("http") else name
    if "." not in name or parent.endswith("/"):  # asking a bucket whether it is a file only gives errors
        return store, None
    try:
        folder = open_above(parent, mark + query, options)
    except ConfigError:  # there is no folder above a repository on the Hub
        return store, None
    try:
        return folder, folder.stat(name)
    except NotFoundError:
        return store, None


def scan(
    store: Store, only: Entry | None, outputs: Iterable[Store], progress: bool, glob: str = ""
) -> Listing:
    """The files below `store`, or `only` that one. A `glob` chooses among them, or among their folders."""
    root = store.url.rstrip("/") + "/"
    urls = [output.url.rstrip("/") + "/" for output in outputs]
    if root in urls and only is None:
        raise ConfigError(f"{store.url} is both the source and the destination. Write to another folder.")
    ours = tuple(url.removeprefix(root) for url in urls if url.startswith(root) and url != root)
    listing = Listing(store, store.url_of(only.name if only else glob))
    entries: Iterable[Entry] = [only] if only else store.entries()
    pattern = re.escape(glob.rstrip("/")).replace(r"\*\*/", "(?:.*/)?").replace(r"\*", "[^/]*")
    matches = re.compile(pattern.replace(r"\?", "[^/]") + "(?:/|$)", re.S).match
    sharded = set()
    for entry in passing_bar(entries, "Listing", "files", progress):
        if glob and not matches(entry.name):
            listing.unchosen.append(entry.name)
        elif not entry.name.startswith(ours):
            if entry.is_ambiguous and not is_junk(entry.name):
                raise ConfigError(
                    f"{store.url_of(entry.name)} stands for one of several different files or folders that "
                    "have one name on Drive, so files could be paired wrongly. Delete or rename all but "
                    "one there."
                )
            listing.add(entry.name, entry.size, entry.version)
            if ".mds" in entry.name and _SHARD.fullmatch(base_name(entry.name)):
                sharded.add(folder_of(entry.name))
    if not len(listing):
        raise NotFoundError(f"There are no files in {listing.url}. Check the path.")
    listing.note_junk()
    return _without_datasets(listing, sharded) if sharded else listing


def _without_datasets(listing: Listing, folders: set[str]) -> Listing:
    """The listing without earlier uploads into its own subfolders, unless they are all that there is."""
    if any(folder.rstrip("/") in ("", *SPLIT_NAMES) for folder in folders):  # the source is itself one
        return listing
    rest = Listing(listing.store, listing.url)
    rest.junk, rest.unchosen = listing.junk, listing.unchosen
    for number, name in enumerate(listing):
        base = base_name(name)
        is_ours = base in (INDEX_NAME, REPORT_NAME) or _SHARD.fullmatch(base) or CATALOG_NAME.fullmatch(base)
        if not (is_ours and folder_of(name) in folders):
            rest.add_file(listing.file(number))
    count, places = len(listing) - len(rest), ", ".join(sorted(folders)[:3])
    rest.left_out = [*listing.left_out, f"Left out the dataset(s) in {places}: {count:,} file(s) in all."]
    return listing if all(map(is_documentation, rest)) else rest
