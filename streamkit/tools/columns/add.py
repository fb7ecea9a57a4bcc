"""`add_columns`: a job for each shard writes the new columns' files, and one new index lists them all."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from streamkit.catalog.file import CatalogBuilder, CatalogFile
from streamkit.catalog.rows import side_by_side
from streamkit.catalog.scan import scan_shard
from streamkit.errors import ConfigError
from streamkit.mds.classes import parse_classes
from streamkit.mds.decoder import ImageForms
from streamkit.mds.index import Index, Layer
from streamkit.mds.kinds import parse_kinds
from streamkit.mds.meaning import Meaning, meaning_of
from streamkit.mds.schema import Field, Schema, Shapes, merge_shapes
from streamkit.mds.shard import BuiltShard, ShardBuilder, ShardInfo
from streamkit.progress import Bar, say
from streamkit.sources.objects.sequences import generators_kept
from streamkit.stores import Location, Options, Store, open_store
from streamkit.tools.columns.earlier import EarlierIndexes
from streamkit.tools.columns.values import ComputedValues, ShardTask, TableValues, Values, code_of
from streamkit.tools.datasets import datasets_at
from streamkit.units import whole_number
from streamkit.write.jobs import FinishedJob, default_workers, run_jobs, store_shards
from streamkit.write.journal import Journal, Receipt, fingerprint
from streamkit.write.kinds import with_added_columns
from streamkit.write.layers import build_columns
from streamkit.write.lock import PublishLock
from streamkit.write.publish import Destination, names_in, overtaken

#: In an added column's metadata: the identity of the values that it was made from.
_MADE_FROM = "made_from"


def add_columns(
    url: Location,
    values: Callable[[Any], Mapping[str, Any]] | Any,
    *,
    columns: Sequence[str] | None = None,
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

    Args:
        url: A dataset's folder or URL, or the folder that holds its splits.
        values: A table with a row for each key: a dict of columns, a pyarrow Table, a DataFrame, or a
            CSV, TSV, JSON Lines, Parquet or Arrow file. Or a function that takes a sample, and returns a
            dict of its new columns.
        columns: The columns that the function is given. Only their files are read.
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
            source: Values = ComputedValues(values, datasets, columns, decode_images, allow_unsafe_types)
        elif columns is not None:
            raise ConfigError("`columns` says what a function reads. Leave it out: all of a table is added.")
        else:
            source = TableValues(values, datasets, on, storage_options)
        runner = ColumnRunner(source, {name: store for name, (store, _) in datasets.items()})
        splits = [_SplitColumns(name, *dataset, runner, replace, asked) for name, dataset in datasets.items()]
        for each in splits:
            if progress and each.receipts:
                say(f"Resuming {each.store.url}: {len(each.receipts):,} finished shard(s) are kept.")
        _run(runner, splits, _default_workers() if workers is None else workers, scheduler, progress)
    _publish(splits, earlier)
    names = ", ".join(runner.names)
    for each in splits if progress else ():
        if each.finished:
            say(f"Nothing to do: {each.store.url} has {names} already.")
        else:
            say(f"Added {names} to the {each.index.samples:,} samples of {each.store.url}.")


def _default_workers() -> int:
    torch = sys.modules.get("torch")
    return 1 if torch and torch.cuda.is_initialized() else default_workers()  # CUDA does not survive a fork


@dataclass
class ColumnRunner:
    """Makes and stores the new columns' files for one shard at a time. Each process gets it once."""

    values: Values
    stores: Mapping[str, Store]  # by split

    @property
    def reader(self) -> Values:
        """Where `run_jobs` looks for the user's code."""
        return self.values

    @property
    def names(self) -> list[str]:
        return [str(name) for name, _ in self.values.schema.root.children]

    @property
    def layers(self) -> list[Layer]:
        roots = (Field("", None, "dict", (child,)) for child in self.values.schema.root.children)
        return [
            Layer(Index(Schema.of(root), ()), frozenset(f.name for f in root.children[0][1].walk()))
            for root in roots
        ]

    def journal(self, split: str) -> Journal:
        return Journal([self.stores[split]], f".columns.{fingerprint(sorted(self.names))}")

    def build(self, task: ShardTask) -> tuple[ShardBuilder, Iterator[BuiltShard]]:
        builder = ShardBuilder(self.values.schema)
        for label, sample in self.values.of_shard(task):
            builder.add(builder.schema.encode(sample, label))
        return builder, build_columns(builder, self.layers, task.number)

    def finish(self, task: ShardTask) -> Iterator[FinishedJob]:
        (builder, shards), receipt = self.build(task), Receipt()
        store_shards(builder, shards, [self.stores[task.split]], receipt)
        receipt = self.journal(task.split).save_receipt(task.name, receipt, builder.schema)
        yield FinishedJob(task.split, task.name, len(builder.samples), receipt)


class _SplitColumns:
    """The new columns of one split: the jobs that remain, and the index that lists their files."""

    def __init__(
        self, name: str, store: Store, index: Index, runner: ColumnRunner, replacing: bool, asked: Meaning
    ) -> None:
        self.name, self.store, self.index = name, store, index
        self._runner, self._replacing, self._asked = runner, replacing, asked
        self.journal, self.tasks = runner.journal(name), runner.values.tasks(name)
        self.finished = not replacing and self._is_added_already()
        if not self.finished:
            self._check_names(index)
            self._metadata(index)
        self._found = self.journal.load_receipts()
        self.receipts = {} if self.finished else self._still_true()

    def _still_true(self) -> dict[str, Receipt]:
        """The finished jobs, if the largest gives the same files again. The function may have changed."""
        kept = self.journal.still_stored(
            {t.name: self._found[t.name] for t in self.tasks if t.name in self._found}
        )
        done = [task for task in self.tasks if task.name in kept]
        task = max(done, key=lambda task: (self.index.shards[task.number].samples, task.number), default=None)
        return kept if task and self._gives(task, kept[task.name].shards) else {}

    def _gives(self, task: ShardTask, files: Sequence[ShardInfo]) -> bool:
        return [shard.info.raw.hashes for shard in self._runner.build(task)[1]] == [
            f.raw.hashes for f in files
        ]

    def pending(self) -> list[ShardTask]:
        return [] if self.finished else [task for task in self.tasks if task.name not in self.receipts]

    def _is_added_already(self) -> bool:
        added, names, identity = self.index.added, self._runner.names, self._runner.values.identity
        if not added.keys() >= set(names):
            return False
        if identity:
            return all(added[name].metadata.get(_MADE_FROM) == identity for name in names)
        return all(
            self._gives(task, [added[name].shards[task.number] for name in names]) for task in self.tasks
        )

    def _check_names(self, index: Index) -> None:
        names, fields = self._runner.names, dict(index.joined.schema.root.children)
        taken = [name for name in names if name in fields]
        if taken and not self._replacing:
            raise ConfigError(
                f"{self.store.url} already has the column {taken[0]!r}. Choose another name, or ask to "
                "replace it (replace=True, --replace)."
            )
        if "key" in taken:
            raise ConfigError(
                "The column 'key' names the samples, and cannot be replaced. Choose another name."
            )
        others = {field.name for key, child in fields.items() if key not in names for field in child.walk()}
        if clashes := [name for layer in self._runner.layers for name in layer.fields & others]:
            raise ConfigError(
                f"{clashes[0]!r} is the name of a nested column of {self.store.url}. Choose another."
            )

    def _metadata(self, index: Index) -> dict[str, Any]:
        """The notes of `index`, with the kinds and classes that hold once the new columns are in it."""
        values = self._runner.values
        new = set(values.schema.names)
        meaning = with_added_columns(meaning_of(index), new, values.examples, self._asked)
        others = {name: note for name, note in index.metadata.items() if name not in Meaning._fields}
        return others | meaning.notes

    def new_index(self, current: Index | None) -> Index:
        """`current` with the new columns. Other columns may have been added since this began."""
        if current and self.finished:
            return current
        if current is None or current.shards != self.index.shards:
            raise overtaken(self.store)
        receipts, added = [self.receipts[task.name] for task in self.tasks], dict(current.added)
        shapes: Shapes = {}
        for receipt in receipts:
            merge_shapes(shapes, receipt.shapes)
        notes = {_MADE_FROM: identity} if (identity := self._runner.values.identity) else {}
        for place, (name, (empty, fields)) in enumerate(
            zip(self._runner.names, self._runner.layers, strict=True)
        ):
            shards: tuple[ShardInfo, ...] = tuple(receipt.shards[place] for receipt in receipts)
            added[name] = Index(empty.schema, shards, {n: s for n, s in shapes.items() if n in fields}, notes)
        if added != current.added:
            self._check_names(current)
        index = replace(current, added=added, retired=(), metadata=self._metadata(current))
        kept = {file.name for file in index.files}
        return replace(index, retired=tuple(sorted(names_in(current) - kept)))

    def new_catalog(self, current: Index, index: Index) -> CatalogBuilder | None:
        if not current.catalog:
            return None
        catalog, schema = CatalogBuilder(), index.joined.schema
        new = set(self._runner.values.schema.names)
        kept = set(schema.names) - new
        earlier = CatalogFile.fetch(self.store, current).by_shard()
        saved = self.journal.rows([task.name for task in self.tasks])
        for task, old, rows in zip(self.tasks, earlier, saved, strict=True):
            both = side_by_side(schema, [(old, kept), (rows[0], new)]) if rows else None
            catalog.add(scan_shard(self.store, index, task.number) if both is None else both)
        return catalog

    def clear(self, index: Index, lock: PublishLock) -> None:
        if receipts := [*self._found.values(), *self.receipts.values()]:
            self.journal.remove(receipts, index, lock)


def _run(
    runner: ColumnRunner, splits: Sequence[_SplitColumns], workers: int, scheduler: str | None, progress: bool
) -> None:
    by_name = {each.name: each for each in splits}
    tasks = [task for each in splits for task in each.pending()]
    if not tasks:
        return
    total = sum(by_name[task.split].index.shards[task.number].samples for task in tasks)
    with (
        Bar(desc="Adding columns", total=total, unit=" samples", delay=1, disable=not progress) as bar,
        closing(run_jobs(runner, tasks, min(workers, len(tasks)), scheduler)) as results,
    ):
        for job in results:
            by_name[job.split].receipts[job.name] = job.receipt
            bar.update(job.samples)


def _publish(splits: Sequence[_SplitColumns], earlier: EarlierIndexes | None) -> None:
    """All splits in one turn, and none if a rival has changed the samples of any."""
    with PublishLock([each.store for each in splits]) as lock:
        places = [Destination([each.store], "overwrite") for each in splits]
        indexes = [each.new_index(place.current) for each, place in zip(splits, places, strict=True)]
        if earlier:
            earlier.save({each.name: (each.index, new) for each, new in zip(splits, indexes, strict=True)})
        for each, place, index in zip(splits, places, indexes, strict=True):
            if place.current and index != place.current:
                index = place.publish_with_catalog(index, each.new_catalog(place.current, index), lock)
            each.clear(index, lock)
        if earlier:
            earlier.delete()
