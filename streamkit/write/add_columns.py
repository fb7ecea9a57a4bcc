"""`add_columns`: a job for each shard writes the new columns' files, and one new index lists them all."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from streamkit.errors import ConfigError, NotFoundError
from streamkit.mds.decoder import ImageForms
from streamkit.mds.index import Index
from streamkit.mds.meaning import Meaning
from streamkit.mds.stored import Datasets, datasets_at
from streamkit.progress import say
from streamkit.reachable import code_of
from streamkit.sources.objects.sequences import generators_kept
from streamkit.stores import Location, Options, Store, open_store
from streamkit.units import whole_number
from streamkit.write.columns.jobs import ColumnRunner, SplitColumns
from streamkit.write.columns.values import ComputedValues, TableValues, Values
from streamkit.write.commit.journal import fingerprint
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.transaction import Transaction
from streamkit.write.plan.workforce import Workforce, default_workers


class EarlierIndexes:
    """Keeps the indexes that a replacing function read, until all of its results are published.

    A run that was killed after publishing can then be repeated without the function seeing its own results.
    The replaced files stay in the store, so the earlier index is all that it takes to read them.
    """

    def __init__(self, store: Store, call: str) -> None:
        self._store, self._name = store, f".replacing.{call}.json"

    def restore(self, datasets: Datasets) -> Datasets:
        """Each split as it was before the killed run, unless anything else has changed it since."""
        restored = dict(datasets)
        with suppress(NotFoundError, ValueError), self._store.looking_for(self._name):
            saved = json.loads(self._store.read(self._name))
            for split, (store, index) in datasets.items():
                if earlier := saved.get(_state_key(split, index)):
                    restored[split] = store, Index.parse(earlier.encode(), store.url)
        return restored

    def save(self, changes: Mapping[str, tuple[Index, Index]]) -> None:
        """`changes` has each split's index before the run, and the one that is about to be published."""
        saved = {_state_key(split, new): old.to_bytes().decode() for split, (old, new) in changes.items()}
        self._store.write(self._name, json.dumps(saved).encode())

    def delete(self) -> None:
        self._store.delete(self._name)


def _state_key(split: str, index: Index) -> str:
    return fingerprint(split, [shard.raw.name for shard in index.all_shards])


def add_columns(
    url: Location,
    values: Callable[[Any], Mapping[str, Any]] | Any,
    *,
    columns: Sequence[str] | None = None,
    batch_size: int | None = None,
    split: str | None = None,
    on: str = "key",
    replace: bool = False,
    kinds: Mapping[str, str] | None = None,
    classes: Sequence[str] | Mapping[int, str] | None = None,
    decode_images: ImageForms = "pil",
    allow_unsafe_types: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    storage_options: Options | None = None,
    progress: bool = True,
) -> None:
    """Add columns to a dataset without rewriting its shards. Calling it again goes on from where it stopped.

    Where the columns were added before, it fills in those that are None, as after an append.

    Args:
        url: A dataset's folder or URL, or the folder that holds its splits.
        values: A table with a row for each key: a dict of columns, a pyarrow Table, a DataFrame, or a
            CSV, TSV, JSON Lines, Parquet or Arrow file. Or a function that takes a sample, and returns a
            dict of its new columns.
        columns: The columns that the function is given. Only their files are read.
        batch_size: With this, the function gets a dict of lists of so many samples, and returns one as long.
        split: A subfolder, such as "train". By default every split gets the columns.
        on: The column that a table is joined on. It must be in the dataset's catalog.
        replace: Whether the new columns may take the place of existing ones.
        kinds: What the new columns hold, as for `MDSWriter`.
        classes: The names of the new labels' numbers. A replaced label's old names are dropped.
        decode_images, allow_unsafe_types: How the function's samples are read, as for `StreamingDataset`.
        workers: Processes. By default one per core, up to 16; and just this one once it has used CUDA.
        scheduler: The address of a Dask scheduler, whose workers then do the work.
        storage_options: Passed to the store.
        progress: Whether to print a progress bar, and what was done.

    Example:
        >>> sk.add_columns("gs://bucket/photos", {"key": ["0001", "0002"], "score": [0.9, 0.4]})
        >>> sk.add_columns("gs://bucket/photos", lambda s: {"vector": embed(s["image"])}, columns=["image"])
    """
    workers = None if workers is None else whole_number(workers, "workers")
    batch_size = None if batch_size is None else whole_number(batch_size, "batch_size", 1)
    asked = Meaning.parse(kinds, classes)
    root = open_store(url, storage_options).child(split)
    earlier = None
    datasets = datasets_at(root)
    if replace and callable(values):
        earlier = EarlierIndexes(root, fingerprint(columns, code_of(values)))
        datasets = earlier.restore(datasets)
    for store, index in datasets.values():
        if index.schema.root.container != "dict":
            raise ConfigError(
                f"The samples of {store.url} are not dicts, so a column cannot be added by name. Write the "
                "dataset again with a dict for each sample."
            )
    with generators_kept():
        if callable(values):
            source: Values = ComputedValues(
                values, datasets, columns, decode_images, allow_unsafe_types, batch_size
            )
        elif columns is not None or batch_size:
            raise ConfigError(
                "`columns` and `batch_size` say what a function is given. Leave them out: all of a table is "
                "added."
            )
        else:
            source = TableValues(values, datasets, on, storage_options, replace)
        runner = ColumnRunner(source, datasets, replace)
        splits = [SplitColumns(name, runner, asked) for name in datasets]
        for each in splits:
            if progress and each.receipts:
                say(f"Resuming {each.store.url}: {len(each.receipts):,} finished shard(s) are kept.")
        _run(
            runner, splits, Workforce(_default_workers() if workers is None else workers, scheduler, progress)
        )
    _publish(splits, earlier)
    names = ", ".join(runner.names)
    if not progress:
        return
    for each in splits:
        if each.finished:
            say(f"Nothing to do: {each.store.url} has {names} already.")
        elif each.fills:
            say(f"Filled in {names} where samples of {each.store.url} had None. The others' values are kept.")
        else:
            say(f"Added {names} to the {each.index.samples:,} samples of {each.store.url}.")


def _default_workers() -> int:
    torch = sys.modules.get("torch")
    return 1 if torch and torch.cuda.is_initialized() else default_workers()  # CUDA does not survive a fork


def _run(runner: ColumnRunner, splits: Sequence[SplitColumns], workforce: Workforce) -> None:
    by_name = {each.name: each for each in splits}
    tasks = [task for each in splits for task in each.pending()]
    total = sum(by_name[task.split].index.shards[task.number].samples for task in tasks)
    for job in workforce.run("Adding columns", runner, tasks, len(tasks), total):
        by_name[job.split].receipts[job.name] = job.receipt


def _publish(splits: Sequence[SplitColumns], earlier: EarlierIndexes | None) -> None:
    """Publish all splits under one lock, or none if another writer has changed the samples of any."""
    with PublishLock([each.store for each in splits]) as lock:
        transactions = {each: Transaction([each.store], "append") for each in splits}
        indexes = {each: each.new_index(own.current) for each, own in transactions.items()}
        if earlier:
            earlier.save({each.name: (each.index, new) for each, new in indexes.items()})
        for each, index in indexes.items():
            current = transactions[each].current
            if current and index != current:
                index, catalog, ledger = each.revision(current, index)
                index = transactions[each].commit(index, catalog, lock, each.change, ledger)
            each.clear(index, lock)
    if earlier:  # last of all, since a run that is killed before this may be run again
        earlier.delete()
