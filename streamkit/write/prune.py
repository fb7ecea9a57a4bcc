"""`prune`: dropping a dataset's earlier versions, and erasing all that the others do not use."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from itertools import compress

import numpy as np

from streamkit.catalog.file import CatalogFile
from streamkit.catalog.keys import hash_texts
from streamkit.catalog.ledger import Ledger
from streamkit.errors import ConfigError, StoreError
from streamkit.mds.index import CATALOG_NAME, INDEX_NAME, Index, no_catalog, read_version
from streamkit.mds.shard import SHARD_NAME
from streamkit.mds.stored import datasets_at
from streamkit.mds.versions import EARLIER_INDEX_NAME
from streamkit.progress import say
from streamkit.sources.files.listing import REPORT_NAME
from streamkit.stores import Location, Options, Store, open_store
from streamkit.threads import threaded
from streamkit.units import format_size, whole_number
from streamkit.write.commit.journal import FOLDER, LEFTOVER, Journal, dataset_fingerprint
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.permission import check_not_merged
from streamkit.write.commit.transaction import Transaction, listed_files, overtaken

_JOURNAL = re.compile(r"\.(upload|edit|columns\.[0-9a-f]{16})/.*|\.replacing\..*\.json")


def prune(
    url: Location,
    keep: int = 1,
    *,
    split: str | None = None,
    storage_options: Options | None = None,
    progress: bool = True,
) -> None:
    """Drop all but the newest versions, and erase what only the others held. It cannot be undone.

    Args:
        url: A dataset's folder or URL, or the folder that holds its splits.
        keep: How many versions stay. A job that is reading another will fail.
        split: A subfolder, such as "train". By default every split is pruned.
        storage_options: Passed to the store.
        progress: Whether to print what was done.

    Example:
        >>> sk.prune("gs://bucket/photos", keep=1)
    """
    keep = whole_number(keep, "keep", 1)
    for store, _ in datasets_at(open_store(url, storage_options).child(split)).values():
        check_not_merged(store)
        with PublishLock([store]) as lock:
            transaction = Transaction([store], "append")
            if transaction.current is None:
                raise overtaken(store)
            index, ledger = _pruned(store, transaction.current, keep)
            # Listed first: what a writer stores from now on is its own affair.
            unused = _unused(store, transaction.current, index)
            if index != transaction.current or ledger:
                index = transaction.commit(index, None, lock, ledger=ledger)
            erased = erase(
                store, {name: size for name, size in unused.items() if name not in listed_files(index)}, lock
            )
            _forget_skipped(store, index)
        if progress:
            kept = sum(bool(version.file) for version in index.versions) + 1
            say(f"{store.url} keeps {kept:,} version(s); {format_size(erased)} were erased.")


def _pruned(store: Store, index: Index, keep: int) -> tuple[Index, Ledger | None]:
    """The index with only its newest versions, and its ledger if that changes."""
    oldest, retired, versions = index.version - keep + 1, set[str](), []
    for number, version in enumerate(index.versions, 1):
        if version.file and number >= oldest:
            earlier = replace(read_version(store, index, number), ledger=None)
            retired |= {version.file, *listed_files(earlier)}
        versions.append(version if number >= oldest else version._replace(file=""))
    retired -= {shard.stored.name for shard in index.all_shards}
    pruned = replace(index, versions=tuple(versions), retired=tuple(sorted(retired)))
    if not index.ledger:
        return pruned, None
    if not index.catalog:
        raise ConfigError(no_catalog(store.url))
    ledger = Ledger.fetch(store, index)
    erased = ledger.erased(oldest, CatalogFile.fetch(store, index))
    return pruned, None if erased.entries.equals(ledger.entries) else erased


def _forget_skipped(store: Store, index: Index) -> None:
    """Remove deleted samples from the list of skipped ones, where their keys would survive."""
    if index.ledger and store.exists(REPORT_NAME):
        lines = store.read(REPORT_NAME).splitlines(keepends=True)
        keys = hash_texts(json.loads(line)["key"] for line in lines)
        is_deleted = np.isin(keys, Ledger.fetch(store, index).deleted_values("key"))
        if is_deleted.any():
            store.write(REPORT_NAME, b"".join(compress(lines, ~is_deleted)))


def _unused(store: Store, current: Index, pruned: Index) -> dict[str, int]:
    """The sizes of our files that `pruned` does not list, with those that killed writers left."""
    sizes = {entry.name: entry.size for entry in store.entries()}
    used = listed_files(replace(pruned, ledger=None))
    # An upload that began after the last change may be running, and brings nothing that was deleted since.
    journal = Journal([store])
    plan = journal.load_plan()
    if plan and not plan.superseded and plan.planned_on == dataset_fingerprint(current):
        used |= {
            shard.stored.name for receipt in journal.load_receipts().values() for shard in receipt.shards
        }
        used |= {name for name in sizes if name.startswith(f"{FOLDER}/")}
    folders = {name.rpartition("/")[0] for name in listed_files(current)}
    for folder in sorted({name.rpartition("/")[0] for name in listed_files(current) - used} - {""}):
        if f"{folder}/{INDEX_NAME}" in sizes:
            raise ConfigError(
                f"{store.url} was merged from {folder}, which is a dataset too, and still needs the files "
                "that would be erased. If you do not read it by itself, delete "
                f"{store.url_of(f'{folder}/{INDEX_NAME}')} and prune again."
            )
    return {
        name: size
        for name, size in sizes.items()
        if name not in used and (_JOURNAL.fullmatch(name) or _is_ours(name, folders, sizes))
    }


def _is_ours(name: str, folders: set[str], there: dict[str, int]) -> bool:
    folder, _, base = name.rpartition("/")
    is_in_dataset = folder in folders and not (folder and f"{folder}/{INDEX_NAME}" in there)
    return is_in_dataset and any(
        kind.fullmatch(base) for kind in (SHARD_NAME, CATALOG_NAME, EARLIER_INDEX_NAME, LEFTOVER)
    )


def erase(store: Store, sizes: dict[str, int], lock: PublishLock) -> int:
    """Delete these files and the folders that this empties, and return the files' size."""

    def delete(name: str) -> None:
        if not lock.held(store):
            raise StoreError(
                f"Another writer took the turn at {store.url}, so not all was erased. Prune again."
            )
        store.delete(name)

    list(threaded(delete, sizes))
    if store.folder:
        for folder in {name.rpartition("/")[0] for name in sizes} - {""}:
            with suppress(OSError):
                (store.folder / folder).rmdir()
    return sum(sizes.values())
