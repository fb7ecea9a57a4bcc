"""The one way in which a dataset is published: shards first, to every mirror, and the index last.

A writer reads the index once, before it decides anything, and replaces it only if it is still the same.
"""

import logging
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain, product
from operator import attrgetter
from typing import TYPE_CHECKING, Literal

from streamkit.errors import (
    ConfigError,
    DataError,
    DatasetExistsError,
    NotFoundError,
    OvertakenError,
    StoreError,
    TransientError,
)
from streamkit.mds.hashes import OWN_HASH, digest
from streamkit.mds.index import CATALOG_NAME, INDEX_NAME, Index, read_index
from streamkit.mds.shard import FileInfo, ShardInfo, is_own_name
from streamkit.mds.versions import EARLIER_INDEX_NAME
from streamkit.stores import Store, with_retries
from streamkit.stores.store import Buffer
from streamkit.threads import threaded
from streamkit.write.commit.lock import PublishLock
from streamkit.write.encode.sink import files_by_shard, with_shards

if TYPE_CHECKING:
    from streamkit.catalog.file import CatalogBuilder
    from streamkit.catalog.ledger import Ledger

Mode = Literal["create", "append", "overwrite"]
#: What an append does with a sample whose key is stored with other content.
OnConflict = Literal["raise", "replace", "keep", "add"]
#: What a folder's `index.json` is. None if there is no such file.
IndexState = Index | Literal["empty", "damaged"] | None
log = logging.getLogger("streamkit")

#: What mosaicml-streaming writes for no samples.
EMPTY_INDEX = b'{"shards": [], "version": 2}'
_SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 5.0


def read_unless_empty(store: Store) -> Index | None:
    """As `read_index`, but None for the index of a writer that was given no samples."""

    def attempt(_: Store) -> Index | None:
        try:
            return read_index(store)
        except DataError:
            small = store.stat(INDEX_NAME).size < 4 * len(EMPTY_INDEX)
            if small and b"".join(store.read(INDEX_NAME).split()) == b"".join(EMPTY_INDEX.split()):
                return None
            raise

    return with_retries([store], attempt)


def _state(store: Store) -> IndexState:
    try:
        return read_unless_empty(store) or "empty"
    except NotFoundError:
        return None
    except DataError:
        return "damaged"


def current_index(store: Store) -> Index | None:
    """The dataset in `store`, if there is one and it is sound."""
    found = _state(store)
    return found if isinstance(found, Index) else None


def has_upload(index: Index | None, identity: str) -> bool:
    """Whether the upload of this identity is already part of the dataset."""
    return index is not None and identity in index.metadata.get("uploads", ())


def appended(base: Index | None, new: Index, identity: str | None = None) -> Index:
    """The samples of `base` and then those of `new`, which the upload `identity` wrote."""
    metadata = {**(base.metadata if base else {}), **new.metadata}
    if identity:
        metadata["uploads"] = [*metadata.get("uploads", ()), identity]
    if base:
        new = with_shards(base, [*chain(*files_by_shard(base)), *new.shards], new.shapes)
    return replace(new, metadata=metadata)


def occupied(store: Store) -> DatasetExistsError:
    """The error for a destination that already holds a dataset."""
    return DatasetExistsError(
        f"{store.url} already holds a dataset. Choose another place, or ask to add to it "
        "(mode='append', --append) or to replace it (mode='overwrite', --overwrite)."
    )


def check_mode(mode: Mode) -> None:
    if mode not in ("create", "append", "overwrite"):
        raise ConfigError(f"mode={mode!r} is not known. Use 'create', 'append' or 'overwrite'.")


def overtaken(store: Store) -> OvertakenError:
    """The error for a writer whose dataset another has changed in the meantime."""
    return OvertakenError(
        f"Another writer published to {store.url} in the meantime, and its dataset stands. "
        "Run this one again, or give each writer its own folder and merge them."
    )


class Transaction:
    """A change to one dataset's folder and its mirrors, as they were when this object was made."""

    def __init__(self, stores: Sequence[Store], mode: Mode) -> None:
        check_mode(mode)
        self.stores, self.mode = list(stores), mode
        self._before = {store: _state(store) for store in stores}
        self._replaced = {store: old for store, old in self._before.items() if isinstance(old, Index)}
        #: The dataset that was there.
        self.current = self._replaced.get(stores[0])
        #: The dataset that is being appended to or edited, if any.
        self.base = self.current if mode == "append" else None

    def check_writable(self) -> None:
        """Refuse what the mode does not allow."""
        main, *mirrors = self.stores
        # Mirrors are published first, so a mirror's index beside none in the main store is a cut-short run.
        if self.mode == "create" and self._before[main] is not None:
            raise occupied(main)
        if self.mode == "append" and self._before[main] == "damaged":
            read_index(main)  # says what is wrong with it
        shards = _shards_of(self.base)
        for mirror in mirrors:
            is_ahead = (
                self.base and mirror in self._replaced and self._replaced[mirror].descends_from(self.base)
            )
            if _shards_of(self._before[mirror])[: len(shards)] != shards and not is_ahead:
                raise ConfigError(
                    f"The mirror {mirror.url} does not hold the dataset in {main.url}, so it cannot "
                    "be appended to. Copy the dataset there with `streamkit mirror` first."
                )

    def check_ready(self, shards: Sequence[ShardInfo] = ()) -> None:
        """Raise if the index has changed, or `shards` are missing.

        `publish` checks this too. A writer of several datasets calls it for all before it publishes the
        first.
        """
        for store, before in self._before.items():
            if _state(store) != before:
                raise overtaken(store)
            _check_stored(store, [shard.stored for shard in shards])

    def check_shard(self, shard: ShardInfo) -> None:
        """Refuse early if a mirror holds another dataset.

        Only an interrupted run of this very job may have left an index there, and that index lists `shard`.
        """
        if self.mode == "overwrite":
            return
        for store, left in self._replaced.items():
            if left != self.base and shard not in left.all_shards:
                raise occupied(store)

    def lock(self) -> PublishLock:
        """The lock for publishing this dataset alone."""
        return PublishLock(self.stores)

    def withdraw(self) -> None:
        """Delete the index, before shards that it lists are replaced under their own names."""
        self.check_ready()
        for store in self.stores:
            store.delete(INDEX_NAME)
            self._before[store] = None

    def commit(
        self,
        index: Index,
        rows: "CatalogBuilder | None",
        lock: PublishLock,
        change: str = "",
        ledger: "Ledger | None" = None,
    ) -> Index:
        """Publish `index`, with a new catalog of `rows` and a new `ledger` if they are given.

        With a `change`, which says what was done, the dataset that is there stays as an earlier version.
        """
        files: dict[str, Buffer] = {}
        if change and self.current:
            deleted = (
                len(ledger.deleted) if ledger else self.current.history[-1].arrived - self.current.samples
            )
            index = _next_version(self.current, index, change, deleted, files)
        if rows:
            catalog = rows.finish(index)
            index, files[catalog.info.name] = replace(index, catalog=catalog.info), catalog.data
        if ledger:
            built = ledger.build()
            index, files[built.info.name] = replace(index, ledger=built.info), built.data
        for store, name in product(self.stores, files):
            store.write(name, files[name])
        # If this fails they stay for the next writer to delete: the read that says so may be stale.
        published = self.publish(index.to_bytes(), lock)
        assert isinstance(published, Index)
        return published

    def publish(self, data: bytes, lock: PublishLock) -> IndexState:
        """Make `data` the index, once its files are seen in every store, and delete those it replaces."""
        main = self.stores[0]
        new: IndexState = "empty" if data == EMPTY_INDEX else Index.parse(data, main.url_of(INDEX_NAME))
        shards = _shards_of(new)
        guarded, catalogs, began = {}, {}, time.monotonic()
        for store, before in self._before.items():
            ours = before in (None, "empty", self.base) or _shards_of(before) == shards
            if self.mode != "overwrite" and not ours:
                raise occupied(store)
            guarded[store] = store.guarded(INDEX_NAME)  # before the check, so that no moment lies between
            found = _state(store)
            if found != before and not _same(found, new):  # a rival that made the same dataset did our work
                raise overtaken(store)
            # Any that is there by now belongs to the old index, or to a writer that is about to lose.
            catalogs[store] = set(filter(CATALOG_NAME.fullmatch, _check_stored(store, _files_of(new))))
        for store in reversed(self.stores):
            if not lock.held(store):
                raise overtaken(store)
            self._write_index(store, guarded[store], data)
            if store is main and not lock.certain:
                # Not every store honours the condition. A rival that also found the place free writes about
                # as soon as we did, so after this wait only the last writer still finds its own index.
                time.sleep(min(max(2 * (time.monotonic() - began), _SHORTEST_WAIT), _LONGEST_WAIT))
            found = _state(store)
            if not _same(found, new) and (found == self._before[store] or not _continues(found, new)):
                raise overtaken(store)
            if not guarded[store] and _same(found, new) and not lock.held(store):
                raise StoreError(
                    f"Another writer took the turn at {store.url} while this index was on its way, and the "
                    "store cannot write on a condition. This upload stands, but may have replaced that "
                    f"writer's. Run that one again if `streamkit verify {store.url}` finds shards that no "
                    "index lists."
                )
        for store, before in self._before.items():
            unused = (listed_files(before) | catalogs[store]) - listed_files(new)
            is_pruned = isinstance(before, Index) and _continues(new, before)
            kept = delete_files(store, unused, lock, is_pruned)
            if kept:
                log.warning("%d replaced shards in %s were not ours to delete.", kept, store.url)
        return new

    def _write_index(self, store: Store, guarded: Store | None, data: bytes) -> None:
        """Write the index by compare-and-swap where the store can. The caller checks who won."""
        replaceable, tried = (self._before[store], "damaged"), False  # our own try may be damaged on its way

        def attempt(_: Store) -> None:
            nonlocal tried
            if tried and _state(store) not in replaceable:
                return
            tried = True
            if guarded:
                try:
                    guarded.write(INDEX_NAME, data)
                    return
                except TransientError:
                    raise
                except StoreError:  # a rival came first, or the server does not know the condition
                    time.sleep(_SHORTEST_WAIT)  # S3 also refuses while the rival's write is under way
                if _state(store) not in replaceable:
                    return
            store.write(INDEX_NAME, data)

        with_retries([store], attempt)


def _next_version(current: Index, index: Index, change: str, deleted: int, files: dict[str, Buffer]) -> Index:
    """`index` as the version after `current`, whose own index is put in `files`.

    `deleted` counts the samples that all versions together have deleted.
    """
    kept = replace(current, retired=(), versions=(), ledger=None).to_bytes()
    name = f"index.{current.version:05}.{digest(OWN_HASH, [kept])}.json"
    files[name] = kept
    *earlier, last = current.history
    # A catalog stays retired while it is in use, since `streamkit catalog` may replace it.
    passed_on = {shard.stored.name for shard in index.all_shards} | {current.ledger and current.ledger.name}
    version = index.as_version(change, index.samples + deleted)
    return replace(
        index,
        retired=tuple(sorted({name, *listed_files(current)} - passed_on)),
        versions=(*earlier, last._replace(file=name), version),
        ledger=current.ledger,
    )


def _shards_of(state: IndexState) -> tuple[ShardInfo, ...]:
    return state.shards if isinstance(state, Index) else ()


def _files_of(state: IndexState) -> list[FileInfo]:
    return state.files if isinstance(state, Index) else []


def listed_files(state: IndexState) -> set[str]:
    """The files that an index keeps from being deleted."""
    return {file.name for file in _files_of(state)}.union(state.retired if isinstance(state, Index) else ())


def _continues(found: IndexState, start: IndexState) -> bool:
    """Whether `found` is a later version of `start`."""
    if not isinstance(found, Index) or not isinstance(start, Index):
        return False
    has_uploads = all(has_upload(found, identity) for identity in start.metadata.get("uploads", ()))
    return found.version > start.version and found.descends_from(start) and has_uploads


def _same(found: IndexState, new: IndexState) -> bool:
    """Whether two indexes are the same file. `==` will not do, as `read_index` may add types from shards."""
    if isinstance(found, Index) and isinstance(new, Index):
        compared = attrgetter("all_shards", "metadata", "catalog", "versions")
        return bool(compared(found) == compared(new))
    return found == new


def _check_stored(store: Store, files: Sequence[FileInfo]) -> Iterable[str]:
    """Raises unless `files` are in the store. Gives the names that it listed there."""
    nested = any("/" in file.name for file in files)
    try:
        sizes = {entry.name: entry.size for entry in store.entries(recursive=nested)} if files else {}
    except StoreError:  # the right to write does not always come with the right to list
        sizes = {}
    for file in files:
        try:
            if sizes.get(file.name) != file.size and store.stat(file.name).size != file.size:
                raise NotFoundError
        except NotFoundError:
            raise StoreError(
                f"The file {store.url_of(file.name)} is missing or cut short, so the index was not "
                "written. Run again; a new mirror first needs `streamkit mirror`."
            ) from None
    return sizes


def delete_files(store: Store, names: Collection[str], lock: PublishLock, is_pruned: bool = False) -> int:
    """Delete files while the lock is held, and return how many were left.

    Shards that another library wrote, or that belong to a merged part, are left unless `is_pruned`.
    """

    def delete(name: str) -> None:
        if lock.held(store):  # the next writer may store the same shard, under the same name
            store.delete(name)

    def is_ours(name: str) -> bool:
        folder = name.rpartition("/")[0]
        if folder:  # its shards belong to the dataset that was merged from there
            return is_pruned and not store.exists(f"{folder}/{INDEX_NAME}")
        return (
            is_pruned
            or is_own_name(name)
            or any(own.fullmatch(name) for own in (CATALOG_NAME, EARLIER_INDEX_NAME))
        )

    ours = list(filter(is_ours, names))
    list(threaded(delete, ours))
    return len(names) - len(ours)
