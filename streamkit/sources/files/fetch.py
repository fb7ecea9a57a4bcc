"""The bytes of a source's files, wherever they lie."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from streamkit.errors import DataError, SampleError, StoreError
from streamkit.progress import passing_bar
from streamkit.sources.base import is_skippable, single
from streamkit.sources.files.archives import read_members
from streamkit.sources.files.listing import File, Listing
from streamkit.sources.limits import LARGEST_SAMPLE
from streamkit.stores import Store
from streamkit.threads import threaded

_FILES_AT_ONCE = 4096


def _read_loose(store: Store, file: File) -> bytes | SampleError:
    """The content of a file that is in no archive, or why it cannot be read."""
    if file.size >= LARGEST_SAMPLE:
        return SampleError(f"{store.url_of(file.name)} is over a sample's limit of 4GB. Cut it into pieces.")
    try:
        data = store.read(file.name, file.size)
    except (StoreError, DataError) as error:
        if is_skippable(error, store.folder and store.folder / file.name):
            return SampleError(str(error))
        raise
    # S3 lists a gzipped object by its stored size. Only `stat` knows better, and then gives no size.
    if file.size and len(data) != file.size and (not data or store.stat(file.name).size):
        return SampleError(f"{store.url_of(file.name)} changed size while the upload ran.")
    return data


def read_files(store: Store, files: Sequence[File]) -> Iterator[bytes | SampleError]:
    """Each file's content, in order. An error stands for a file that cannot be read."""
    archives: dict[str, list[File]] = defaultdict(list)
    for file in files:
        if file.member:
            archives[file.member.archive].append(file)
    unpacked = {file: data for members in archives.values() for file, data in read_members(store, members)}

    def read(file: File) -> bytes | SampleError:
        return unpacked[file] if file.member else _read_loose(store, file)

    return map(read, files) if store.folder or unpacked else threaded(read, files)


def read_file(store: Store, file: File) -> bytes:
    return single(read_files(store, [file]))


def read_all(
    listing: Listing, numbers: Iterable[int], progress: bool = False
) -> Iterator[tuple[int, bytes | SampleError]]:
    """Many small files by their numbers, in the order in which they lie."""
    ordered = sorted(numbers)
    batches = (ordered[at : at + _FILES_AT_ONCE] for at in range(0, len(ordered), _FILES_AT_ONCE))
    found = (data for batch in batches for data in read_files(listing.store, list(map(listing.file, batch))))
    bar = passing_bar(found, "Reading", "files", progress, len(ordered))
    return zip(ordered, bar, strict=True)


def open_file(store: Store, file: File, at_once: int = 1, may_hold: bool = True) -> IO[bytes]:
    """A seekable file. A remote store is asked for what is read, but for at least `at_once` bytes.

    A file of unknown size is read whole if the caller `may_hold` it, and is otherwise refused.
    """
    if file.member or (may_hold and not file.size):
        return io.BytesIO(read_file(store, file))
    return open(store.folder / file.name, "rb") if store.folder else store.open(file.name, file.size, at_once)


class FetchedSpan(io.BytesIO):
    """Some bytes of a file, fetched in one request, at the places that they have in it."""

    def __init__(self, store: Store, file: File, start: int, end: int) -> None:
        super().__init__(store.read_range(file.name, start, end))
        self._start = start

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_SET:
            offset -= self._start
        return self._start + super().seek(offset, whence)

    def tell(self) -> int:
        return self._start + super().tell()
