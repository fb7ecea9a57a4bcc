"""One dataset where it is stored: its mirrors, its index, and verified downloads of its shards."""

import copy
import logging
import os
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from streamkit import system
from streamkit.cache.files import Fingerprint, OpenShard, chunks, read_exactly, trailer_size
from streamkit.cache.partial import Head, sound_spans
from streamkit.errors import ConfigError, DataError, NotFoundError, StoreError, StreamkitError, TransientError
from streamkit.mds.hashes import best_hash, digest
from streamkit.mds.index import Index, damaged, find_splits, read_index, read_version
from streamkit.mds.shard import FileInfo, ShardInfo, read_header
from streamkit.stores import Store, with_retries
from streamkit.stores.faults import RangeError
from streamkit.stores.transfer.download import Download, side_by_side, split
from streamkit.stores.transfer.request import FileTarget, MemoryTarget, Span, Transfer
from streamkit.threads import cancellation, interruptibly, threaded
from streamkit.units import KB

T = TypeVar("T")
log = logging.getLogger("streamkit")

_RANGE_TRIES = 4
_SHARDS_COMPARED, _BYTES_COMPARED = 4, 64 * KB
_UNPACKED_AT_ONCE = 4  # each is in RAM

_unpacking = threading.Semaphore(_UNPACKED_AT_ONCE)


def _after_fork() -> None:
    global _unpacking
    _unpacking = threading.Semaphore(_UNPACKED_AT_ONCE)


system.at_fork(after_in_child=_after_fork)


def unpacking() -> threading.Semaphore:
    """The semaphore to hold while a whole shard is in RAM."""
    return _unpacking


def _is_hashed(info: ShardInfo) -> bool:
    return best_hash(info.raw.hashes) is not None


class RangesFailed(Exception):
    """Some samples cannot be had by range.

    The whole shard's download finds a mirror, or says what is wrong.
    """


class Origin:
    """The provider of one dataset's shards, whole or by range, from any of its mirrors.

    They are verified against the index that it opened. With `in_place`, files are read where they lie if
    they can be.
    """

    #: A catalog that is not a file beside the shards.
    own_catalog: Any = None

    def __init__(self, stores: Sequence[Store], in_place: bool, version: int | None = None) -> None:
        self.stores, newest = _agreeing(stores)
        self.index = with_retries(self.stores, lambda store: read_version(store, newest, version))
        self._folder = self.stores[0].folder if in_place and len(stores) == 1 else None
        self._open_shards()

    def _open_shards(self) -> None:
        #: Whether each shard is read where it lies. mosaic leaves compressed ones unpacked in its `local`.
        self.in_place = [
            self._folder is not None and (not info.zipped or (self._folder / info.raw.name).exists())
            for info in self.index.shards
        ]
        self._versions = self._find_versions()
        self._verified: dict[int, Fingerprint] = {}

    @property
    def url(self) -> str:
        return self.stores[0].url

    @property
    def recognisable(self) -> bool:
        """Whether a later run can tell that the shards are still the same."""
        return all(self._versions.values())

    @property
    def stored_names(self) -> Sequence[str]:
        """The names of all the dataset's columns, whether they are read or not."""
        return self.index.joined.schema.names

    @property
    def smaller_shards(self) -> str:
        """The advice for a cache that is too small."""
        return "write the dataset with smaller shards"

    def with_columns(self, wanted: Sequence[Any] | None) -> "Origin":
        """An origin whose shards have at least these columns, or all. MDS shards always have all."""
        return self

    def describe(self, shard: int, row: int) -> str:
        """Where a sample is stored, for a message."""
        return f"row {row} of {self.stores[0].url_of(self.index.shards[shard].stored.name)}"

    def open_cached(self, shard: int, path: Path) -> OpenShard:
        """Open a shard's copy in the cache. Raises ValueError if the file is damaged."""
        return OpenShard(path, self.index.shards[shard], trailer_size(self.index.shards[shard]))

    def of(self, layer: Index) -> "Origin":
        """The origin of one of the dataset's layers: itself, or an added column's files."""
        if layer is self.index:
            return self
        other = copy.copy(self)
        other.index = layer
        other._open_shards()
        return other

    def damaged(self, shard: int, cause: object) -> DataError:
        return damaged(self.stores[0], self.index.shards[shard], cause)

    def _find_versions(self) -> dict[str, str]:
        """The store's version of each shard that has no hash, by name.

        Without hashes, a rewritten dataset can have the same index, so the store must tell them apart.
        """
        store = self.stores[0]
        names = [
            (info.raw if here else info.stored).name
            for info, here in zip(self.index.shards, self.in_place, strict=True)
            if not _is_hashed(info)
        ]
        if not names:
            return {}

        def version(name: str) -> str:
            try:
                return store.stat(name).version
            except NotFoundError:
                return ""

        listed: dict[str, str] = {}
        with suppress(StoreError):
            listed = {
                entry.name: entry.version for entry in store.entries(any("/" in name for name in names))
            }
        if not listed.get(names[0]) or listed[names[0]] != version(names[0]):
            listed = dict(zip(names, threaded(version, names), strict=True))
        self._nonce = uuid.uuid4().hex  # where there is no version either, nothing cached earlier is trusted
        return {name: listed.get(name, "") for name in names}

    def cache_name(self, shard: int) -> str:
        """A shard's name in the cache: a hash of its contents or of its version, and its size."""
        info = self.index.shards[shard]
        kind = best_hash(info.raw.hashes)
        if kind is None:
            identity = f"{self.url} {info.stored.name} {self._versions.get(info.stored.name) or self._nonce}"
        else:
            place = f"{self.url} {info.raw.name}" if kind == "xxh32" else ""  # too short to be unique
            identity = f"{kind} {info.raw.hashes[kind]} {info.header_hash} {place}"
        size = max(info.raw.size + trailer_size(info), info.stored.size)
        return f"{xxh3_64_hexdigest(identity.encode(errors='replace'))}-{size}"

    def open_in_place(self, shard: int) -> OpenShard:
        """Open a shard where it is stored. Raises ValueError if the file is damaged."""
        assert self._folder is not None
        info = self.index.shards[shard]
        try:
            file = OpenShard(self._folder / info.raw.name, info)
        except OSError as error:
            kind = NotFoundError if isinstance(error, FileNotFoundError) else StoreError
            raise kind(self._unreadable(self.stores[0], info.raw.name, error.strerror)) from None
        if file.checksums is None and self._verified.get(shard) != file.fingerprint:
            if not _is_hashed(info) and str(file.fingerprint.modified) != self._versions[info.raw.name]:
                raise ValueError("it changed after the dataset was opened")
            info.raw.check(chunks(file.fd), file.fingerprint.size)
            self._verified[shard] = file.fingerprint
        return file

    @staticmethod
    def _unreadable(store: Store, name: str, cause: object) -> str:
        return (
            f"The shard {store.url_of(name)} cannot be read: {cause}. If the dataset was rewritten, open it "
            "again; otherwise restore the shard, or give a mirror in `remote`."
        )

    def download_head(self, shard: int, due: float) -> Head:
        """Fetch a shard's header by range, or raise `RangesFailed`."""
        info = self.index.shards[shard]

        def read(store: Store, start: int, end: int) -> bytes:
            target = MemoryTarget(start, end)
            _request_range(store, info.raw.name, target.write, due, (start, end))
            return target.value()

        return self._by_range(lambda store: Head.read(info, partial(read, store)))

    def download_rows(self, shard: int, head: Head, rows: list[int], file: FileTarget, due: float) -> int:
        """Put those of `rows` in `file` that it lacks. Gives the bytes fetched, or raises `RangesFailed`."""
        name, fetched = self.index.shards[shard].raw.name, []

        def write(offset: int, chunk: bytes) -> None:
            file.write(offset, chunk)
            fetched.append(len(chunk))

        def attempt(store: Store) -> None:
            spans = head.missing(rows, file.fd)
            pieces = [piece for start, end in spans for piece in split(max(start, len(head.data)), end)]
            try:
                side_by_side(partial(_request_range, store, name, write, due), pieces)
            except TransientError as error:
                error.brought_data = head.missing(rows, file.fd) != spans
                raise
            if spans and head.missing(rows, file.fd):
                raise ValueError("a sample does not match its checksum")

        self._by_range(attempt)
        return sum(fetched)

    def _by_range(self, action: Callable[[Store], T]) -> T:
        """`action` with mirrors and a few retries. A store that keeps failing may still give whole files."""
        failures = count(1)

        def attempt(store: Store) -> T:
            try:
                if store.cheap_ranges:
                    return interruptibly(partial(action, store))
            except (StoreError, DataError, ValueError) as error:
                if isinstance(error, TransientError) and (
                    error.brought_data or next(failures) < _RANGE_TRIES * len(self.stores)
                ):
                    raise
            raise RangesFailed

        return with_retries(self.stores, attempt)

    def download(
        self, shard: int, file: FileTarget, due: float, thorough: bool, make_room: Callable[[int], None]
    ) -> int:
        """Put the shard in `file`, verified and unpacked, from the first mirror that has it whole.

        Sound samples that `file` already holds are not fetched again. Gives the bytes that were fetched.
        Samples that have checksums are checked as they are read, so only a `thorough` one hashes them now.
        `make_room` is told the size of a shard that the index could only estimate.
        """
        info, size = self.index.shards[shard], self.index.shards[shard].stored.size
        present = sound_spans(info, file.fd)
        if not present:
            file.empty()
        download = Download(
            info.stored.name, file, size, size, present=present, checked=_is_hashed(info), due=due
        )

        def attempt(store: Store) -> None:
            try:
                interruptibly(lambda: download.attempt(store))
                if not _is_hashed(info):
                    self._check_unhashed(store, info, file.fd)
                _verify_and_unpack(info, file.fd, thorough)
            except NotFoundError:
                raise NotFoundError(self._unreadable(store, info.stored.name, "it does not exist")) from None
            except ValueError as error:
                download.restart()
                raise (error if isinstance(error, StreamkitError) else damaged(store, info, error)) from None

        with_retries(self.stores, attempt)
        return download.received

    def _check_unhashed(self, store: Store, info: ShardInfo, fd: int) -> None:
        """Verify a download that has no hash in the index, by what the store says of the file."""
        entry, opened = interruptibly(lambda: store.stat(info.stored.name)), self._versions[info.stored.name]
        if store is self.stores[0] and opened and entry.version != opened:
            raise ValueError("it changed after the dataset was opened")
        if entry.md5 and entry.md5 != digest("md5", chunks(fd)):
            raise ValueError("it does not match the store's checksum")


def _request_range(
    store: Store,
    name: str,
    write: Callable[[int, bytes], None],
    due: float,
    span: Span,
    wanted: Callable[[], bool] | None = None,
) -> None:
    """Fetch one span of a file into `write`. A server that sends the whole file is refused."""

    def refuse_whole_file(reply: Transfer) -> None:
        if not reply.is_partial:
            raise RangeError("The server ignores ranges.")

    transfer = Transfer(span, write, refuse_whole_file)
    store.request(name, transfer, due, wanted=wanted)
    if transfer.is_partial and transfer.position < min(span[1], transfer.file_size or span[1]):
        raise TransientError(f"Could not reach {store.url_of(name)} (a range was cut short).")


def _verify_and_unpack(info: ShardInfo, fd: int, thorough: bool) -> None:
    """Check a downloaded shard, decompress it in place, and append its trailer if it needs one."""
    size = os.fstat(fd).st_size
    if info.zipped:
        with unpacking():
            cancellation().check()
            data = info.unpack(read_exactly(fd, 0, size))
            os.ftruncate(fd, 0)
            with open(fd, "wb", closefd=False) as file:
                file.seek(0)
                file.write(data)
            del data
    elif thorough or not info.header_hash or size != info.raw.size:
        info.raw.check(chunks(fd), size)
    offsets = read_header(info, partial(read_exactly, fd)).offsets
    if trailer_size(info):
        sums = (xxh3_64_intdigest(read_exactly(fd, offsets[r], offsets[r + 1])) for r in range(info.samples))
        trailer = np.fromiter(sums, np.uint64, info.samples)
        with open(fd, "wb", closefd=False) as file:
            file.seek(info.raw.size)
            file.write(trailer.data)


def _same_ends(first: Store, other: Store, unhashed: Sequence[FileInfo]) -> bool:
    """Whether two stores agree on the last bytes of some shards.

    Without hashes, different data of one size has the same index, so a few shards' ends are compared.
    """
    compared = False
    for file in unhashed[:: max(len(unhashed) // _SHARDS_COMPARED, 1)]:
        span = file.name, max(file.size - _BYTES_COMPARED, 0), file.size
        with suppress(NotFoundError, DataError):  # a lost shard is what the mirror is there for
            if first.read_range(*span) != other.read_range(*span):
                return False
            compared = True
    if unhashed and not compared:
        raise StoreError(f"{first.url} and {other.url} have no shard in common that can be compared.")
    return True


def _agreeing(stores: Sequence[Store]) -> tuple[list[Store], Index]:
    """The stores that hold the dataset, the one that gave its index first."""
    try:
        first, index = with_retries(stores, lambda store: (store, read_index(store)))
    except NotFoundError:
        if splits := find_splits(stores[0]):
            raise NotFoundError(
                f"{stores[0].url} is not a dataset itself, but holds {', '.join(splits)}. "
                f"Choose one, as in split={'train' if 'train' in splits else splits[0]!r}."
            ) from None
        raise
    others = [store for store in stores if store is not first]
    for store in others:
        retries, store.retries = store.retries, 0  # a mirror that is down must not hold up the start
        try:
            theirs = read_index(store)
            same = [info.stored for info in theirs.all_shards] == [info.stored for info in index.all_shards]
            same = same and _same_ends(first, store, [i.stored for i in index.shards if not _is_hashed(i)])
        except (StoreError, DataError) as error:
            log.warning("A mirror cannot be checked now: %s", error)
            if not all(map(_is_hashed, index.shards)):  # nothing else would show that it differs
                others = [other for other in others if other is not store]
            continue
        finally:
            store.retries = retries
        if not same:
            raise ConfigError(
                f"{first.url} and {store.url} do not hold the same dataset, so they are not mirrors. Run "
                "`streamkit mirror` to bring one up to date, or use `streams` to mix different datasets."
            )
    return [first, *others], index
