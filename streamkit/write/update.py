"""`update` and `delete`: a new version in which some samples, named by their keys, differ or are gone."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from streamkit.catalog.keys import hash_values
from streamkit.catalog.ledger import Ledger
from streamkit.errors import ConfigError
from streamkit.mds.stored import Datasets, datasets_at
from streamkit.progress import say
from streamkit.stores import Location, Options, open_store
from streamkit.write.columns.corrections import Corrector
from streamkit.write.columns.matching import KeyMatch, describe_keys
from streamkit.write.columns.tables import columns_of_table
from streamkit.write.columns.values import values_at
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.permission import check_not_merged
from streamkit.write.commit.revision import Edits, by_shard
from streamkit.write.commit.transaction import Transaction, overtaken
from streamkit.write.encode.edits import ShardEdit


def update(
    url: Location,
    values: Any,
    *,
    split: str | None = None,
    on: str = "key",
    storage_options: Options | None = None,
    progress: bool = True,
) -> None:
    """Correct some values of some samples, and no others. Only the files that hold them are written again.

    Args:
        url: A dataset's folder or URL, or the folder that holds its splits.
        values: A table, as for `add_columns`, with a row for each key that is corrected. A label may be
            its class's name. In a file, an empty cell leaves its value as it is.
        split: A subfolder, such as "train". By default the keys are looked for in every split.
        on: The column that names the samples. It must be in the dataset's catalog.
        storage_options: Passed to the store.
        progress: Whether to print a progress bar, and what was done.

    Example:
        >>> sk.update("gs://bucket/photos", {"key": ["0001", "0002"], "score": [0.5, 0.7]})
    """
    if callable(values):
        raise ConfigError(
            "`update` takes a table. To compute a column again, use `add_columns` with replace=True."
        )
    datasets = datasets_at(open_store(url, storage_options).child(split))
    types = [index.joined.schema.root.column_types() for _, index in datasets.values()]
    texts = [name for columns in types for name, column in columns.items() if column.encoding == "str"]
    keys, columns = columns_of_table(values, on, storage_options, texts)
    match = KeyMatch(keys, datasets, on)
    if match.faults:
        raise ConfigError(
            f"The table does not fit {match.url}, so nothing was changed: {'; '.join(match.faults)}. Give "
            "one row for each sample that is corrected, with its key as `dataset.catalog()` has it."
        )
    is_file, edits = isinstance(values, str | os.PathLike), {}
    for name, transaction in _transactions(datasets, match).items():
        corrector = Corrector(*datasets[name], columns, is_file)
        rows = np.flatnonzero(match.places[name] >= 0)
        places = match.places[name][rows].tolist()
        given = [
            {
                column: value
                for column, value in zip(columns, row, strict=True)
                if not (is_file and _is_empty(value))
            }
            for row in zip(*(values_at(own, places) for own in columns.values()), strict=True)
        ]
        labels = [f"The correction of {key!r:.100}" for key in match.keys.take(places).to_pylist()]
        shards = {
            number: corrector.corrections(
                number, {row: (labels[n], given[n]) for row, n in own.items() if given[n]}
            )
            for number, own in by_shard(datasets[name][1], rows).items()
        }
        own = Edits(
            transaction, {number: ShardEdit(corrected=each) for number, each in shards.items() if each}
        )
        edits[own] = f"updated {', '.join(columns)} of {len(rows):,} sample(s)"
    _publish(edits, progress)


def delete(
    url: Location,
    keys: Iterable[str | int] | str | int,
    *,
    split: str | None = None,
    on: str = "key",
    storage_options: Options | None = None,
    progress: bool = True,
) -> None:
    """Remove the samples that have these keys. Earlier versions keep their bytes, until you `prune`.

    Args:
        url: A dataset's folder or URL, or the folder that holds its splits.
        keys: One key, or several. One that an earlier call has deleted is passed over.
        split: A subfolder, such as "train". By default the keys are looked for in every split.
        on: The column that names the samples, such as a person's id. It must be in the dataset's catalog.
        storage_options: Passed to the store.
        progress: Whether to print a progress bar, and what was done.

    Example:
        >>> sk.delete("gs://bucket/photos", ["0002"])
    """
    datasets = datasets_at(open_store(url, storage_options).child(split))
    match = KeyMatch(
        keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys], datasets, on
    )
    gone = [Ledger.fetch(*dataset).deleted_values(on) for dataset in datasets.values() if len(match.unknown)]
    was_deleted = np.isin(hash_values(match.unknown), np.concatenate(gone) if gone else [])
    unknown = describe_keys(match.unknown.filter(~was_deleted), f"key(s) are not in {match.url}")
    if unknown:
        raise ConfigError(f"Nothing was deleted: {unknown[0]}. Give keys as `dataset.catalog()` has them.")
    edits = {}
    for name, transaction in _transactions(datasets, match).items():
        is_deleted = match.places[name] >= 0
        if is_deleted.all():
            raise ConfigError(
                f"Nothing was deleted: no sample would be left in {datasets[name][0].url}. To be rid of them "
                "all, delete that folder."
            )
        edits[Edits.deleting(transaction, np.flatnonzero(is_deleted))] = (
            f"deleted {is_deleted.sum():,} sample(s)"
        )
    _publish(edits, progress)
    if progress and was_deleted.any():
        say(f"{was_deleted.sum():,} key(s) had been deleted already.")


def _transactions(datasets: Datasets, match: KeyMatch) -> dict[str, Transaction]:
    """Begin a transaction on each split that has some of the keys."""
    found = {}
    for name, (store, index) in datasets.items():
        if (match.places[name] >= 0).any():
            check_not_merged(store)
            found[name] = Transaction([store], "append")
            if found[name].current != index:
                raise overtaken(store)
    return found


def _publish(changes: Mapping[Edits, str], progress: bool) -> None:
    """Publish all splits under one lock, or none if another writer has changed any."""
    revisions = {edits: edits.write(progress).revision() for edits in changes}
    with PublishLock([edits.transaction.stores[0] for edits in changes]) as lock:
        for edits, revision in revisions.items():
            edits.transaction.check_ready(revision.index.all_shards)
        for edits, (index, catalog, ledger) in revisions.items():
            transaction, url = edits.transaction, edits.transaction.stores[0].url
            if transaction.current and index.all_shards == transaction.current.all_shards:
                index, done = transaction.current, f"Nothing to do: {url} has those values already."
            else:
                index = transaction.commit(index, catalog, lock, changes[edits], ledger)
                done = f"Version {index.version} of {url}: {changes[edits]}."
            edits.clear(index, lock)
            if progress:
                say(done)


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell)
