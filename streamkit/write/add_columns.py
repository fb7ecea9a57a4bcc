"""`add_columns`: a job for each shard writes the new columns' files, and one new index lists them all."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from streamkit.errors import ConfigError
from streamkit.mds.classes import parse_classes
from streamkit.mds.decoder import ImageForms
from streamkit.mds.kinds import parse_kinds
from streamkit.mds.meaning import Meaning
from streamkit.mds.stored import datasets_at
from streamkit.progress import say
from streamkit.reachable import code_of
from streamkit.sources.objects.sequences import generators_kept
from streamkit.stores import Location, Options, open_store
from streamkit.units import whole_number
from streamkit.write.columns.earlier import EarlierIndexes
from streamkit.write.columns.jobs import ColumnRunner, SplitColumns
from streamkit.write.columns.values import ComputedValues, TableValues, Values
from streamkit.write.commit.journal import fingerprint
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.transaction import Transaction
from streamkit.write.plan.workforce import Workforce, default_workers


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
    asked = Meaning(parse_kinds(kinds), parse_classes(classes))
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
    for each in splits if progress else ():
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
    with (
        workforce.bar("Adding columns", total) as bar,
        closing(workforce.run(runner, tasks, len(tasks))) as results,
    ):
        for job in results:
            by_name[job.split].receipts[job.name] = job.receipt
            bar.update(job.samples)


def _publish(splits: Sequence[SplitColumns], earlier: EarlierIndexes | None) -> None:
    """All splits in one turn, and none if a rival has changed the samples of any."""
    with PublishLock([each.store for each in splits]) as lock:
        transactions = {each: Transaction([each.store], "append") for each in splits}
        indexes = {each: each.new_index(own.current) for each, own in transactions.items()}
        if earlier:
            earlier.save({each.name: (each.index, new) for each, new in indexes.items()})
        for each, index in indexes.items():
            if (current := transactions[each].current) and index != current:
                index, catalog, ledger = each.revision(current, index)
                index = transactions[each].commit(index, catalog, lock, each.change, ledger)
            each.clear(index, lock)
    if earlier:  # last of all, since a run that is killed before this may be run again
        earlier.delete()
