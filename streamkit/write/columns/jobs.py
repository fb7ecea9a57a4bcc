"""The jobs that write added columns, one for each shard, and the index that lists their files."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from streamkit.catalog.rows import side_by_side
from streamkit.catalog.scan import scan_shard
from streamkit.errors import ConfigError, SampleError
from streamkit.mds.decoder import Decoder
from streamkit.mds.index import Index, Layer
from streamkit.mds.meaning import Meaning, meaning_of
from streamkit.mds.schema import Schema, merge_shapes
from streamkit.mds.shard import BuiltShard, ShardBuilder, ShardInfo
from streamkit.mds.stored import Datasets, stored_samples
from streamkit.sources.kinds import with_added_columns
from streamkit.threads import threaded
from streamkit.write.columns.values import ShardTask, TableValues, Values, missing_rows
from streamkit.write.commit.journal import Journal, fingerprint
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.revision import Revision, revised
from streamkit.write.commit.transaction import overtaken
from streamkit.write.encode.sink import Receipt, ShardSink
from streamkit.write.plan.jobs import FinishedJob

#: In an added column's metadata: the identity of the values that it was made from.
_MADE_FROM = "made_from"
#: And the code that last filled it in, with the version that this made.
_FILLED_BY = "filled_by"


@dataclass
class ColumnRunner:
    """Makes and stores the new columns' files for one shard at a time. Each process gets it once."""

    values: Values
    datasets: Datasets
    replacing: bool

    @property
    def reader(self) -> Values:
        return self.values

    @property
    def names(self) -> list[str]:
        return [str(name) for name, _ in self.values.schema.root.children]

    def fills(self, split: str) -> bool:
        """Whether the columns are there already, and may get values only where they have none."""
        return not self.replacing and self.datasets[split][1].added.keys() >= set(self.names)

    def schema(self, split: str) -> Schema:
        """The new columns' schema. Where they are only filled in, it is the stored one."""
        if not self.fills(split):
            return self.values.schema
        added = self.datasets[split][1].added
        return Schema.of_dict(added[name].schema.root.children[0] for name in self.names)

    def layers(self, split: str) -> list[Layer]:
        """A layer without shards for each new column."""
        children = self.schema(split).root.children
        return [
            Layer(Index(Schema.of_dict([(key, field)]), ()), field.all_names()) for key, field in children
        ]

    def journal(self, split: str) -> Journal:
        return Journal([self.datasets[split][0]], f".columns.{fingerprint(sorted(self.names))}")

    def build(self, task: ShardTask, filling: bool) -> tuple[ShardBuilder, Iterator[BuiltShard]]:
        builder = ShardBuilder(self.schema(task.split))
        samples = self._filled(task) if filling else self.values.of_shard(task)
        for label, sample in samples:
            builder.add(builder.schema.encode(sample, label))
        return builder, ShardSink((), self.layers(task.split)).build(builder, task.number)

    def _filled(self, task: ShardTask) -> Iterator[tuple[str, dict[str, Any]]]:
        """The stored values, with new ones in the place of None."""
        (store, index), schema = self.datasets[task.split], self.schema(task.split)
        decoder, wanted, results = Decoder(schema, as_files=True), set(task.rows), self.values.of_shard(task)
        for row, stored in enumerate(stored_samples(store, index.layers_for(schema.root), task.number)):
            old = decoder.build(*stored)
            label, new = next(results) if row in wanted else ("A stored value", {})
            filled = {name: new.get(name) if value is None else value for name, value in old.items()}
            if isinstance(self.values, TableValues):
                given = filled | {name: value for name, value in new.items() if value is not None}
                if schema.encode(given, label) != schema.encode(filled, label):
                    raise _column_exists(store.url, self.names[0])
            yield label, filled

    def finish(self, task: ShardTask) -> Iterator[FinishedJob]:
        builder, shards = self.build(task, self.fills(task.split))
        receipt = ShardSink([self.datasets[task.split][0]]).store(shards, Receipt())
        receipt.add_rows(builder)
        receipt = self.journal(task.split).save_receipt(task.name, receipt, builder.schema)
        yield FinishedJob(task.split, task.name, len(builder.samples), receipt)


def _column_exists(url: str, name: str) -> ConfigError:
    return ConfigError(
        f"{url} already has the column {name!r}. Choose another name, or ask to replace it (replace=True, "
        "--replace). To correct some of its values, use `sk.update` or `streamkit update`."
    )


class SplitColumns:
    """The new columns of one split: the jobs that remain, and the index that lists their files."""

    def __init__(self, name: str, runner: ColumnRunner, asked: Meaning) -> None:
        self.name, (self.store, self.index) = name, runner.datasets[name]
        self._runner, self._asked, index = runner, asked, runner.datasets[name][1]
        self.journal, self.tasks = runner.journal(name), runner.values.tasks(name)
        gaps = self._filling_tasks() if runner.fills(name) else []
        self.fills = bool(gaps)
        self.finished = runner.fills(name) and not gaps and self._is_added_already()
        self.tasks = gaps or self.tasks
        if not self.finished and not self.fills:
            self._check_names(index)
            self._metadata(index)
        self._found = self.journal.load_receipts()
        self.receipts = {} if self.finished else self._reusable_receipts()

    def _filling_tasks(self) -> list[ShardTask]:
        """The jobs that fill in what is missing. A table's also check its other rows against the dataset."""
        values, columns = self._runner.values, [self.index.added[name] for name in self._runner.names]
        if isinstance(values, TableValues):
            places = values.places[self.name]
            return [task for task in self.tasks if (places[task.first :][: len(task.rows)] >= 0).any()]
        numbers = range(len(self.tasks))
        by_columns = (
            list(threaded(partial(missing_rows, self.store, column), numbers)) for column in columns
        )
        tasks = []
        for task, *by_column in zip(self.tasks, *by_columns, strict=True):
            rows = sorted(set().union(*by_column))
            if rows:
                name = fingerprint(task.name, [column.shards[task.number] for column in columns])
                tasks.append(task._replace(name=name, rows=rows))
        return tasks

    def _reusable_receipts(self) -> dict[str, Receipt]:
        """The finished jobs, if the largest gives the same files again. The function may have changed."""
        kept = self.journal.still_stored(self._found, [task.name for task in self.tasks])
        done = [task for task in self.tasks if task.name in kept]
        task = max(done, key=lambda task: (self.index.shards[task.number].samples, task.number), default=None)
        return kept if task and self._reproduces(task, kept[task.name].shards) else {}

    def _reproduces(self, task: ShardTask, files: Sequence[ShardInfo]) -> bool:
        """Whether running `task` again gives exactly these `files`."""
        _, shards = self._runner.build(task, self.fills)
        return [shard.info.raw.hashes for shard in shards] == [file.raw.hashes for file in files]

    def pending(self) -> list[ShardTask]:
        return [] if self.finished else [task for task in self.tasks if task.name not in self.receipts]

    def _is_added_already(self) -> bool:
        """Whether the stored columns have the values that this call would write."""
        added, names, identity = self.index.added, self._runner.names, self._runner.values.identity
        if not identity or all(added[name].metadata.get(_MADE_FROM) == identity for name in names):
            return True
        last_fill = [self._runner.values.code, self.index.version]
        if all(added[name].metadata.get(_FILLED_BY) == last_fill for name in names):
            return True
        with suppress(SampleError):  # its values are of another type
            return all(
                self._reproduces(task, [added[name].shards[task.number] for name in names])
                for task in self.tasks
            )
        return False

    def _check_names(self, index: Index) -> None:
        names, fields = self._runner.names, dict(index.joined.schema.root.children)
        taken = [name for name in names if name in fields]
        if taken and not self._runner.replacing:
            raise _column_exists(self.store.url, taken[0])
        if "key" in taken:
            raise ConfigError(
                "The column 'key' names the samples, and cannot be replaced. Choose another name."
            )
        others = {field.name for key, child in fields.items() if key not in names for field in child.walk()}
        clashes = [name for layer in self._runner.layers(self.name) for name in layer.fields & others]
        if clashes:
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
        names, layers = self._runner.names, self._runner.layers(self.name)
        if current is None or current.shards != self.index.shards:
            raise overtaken(self.store)
        if self.fills and any(current.added.get(name) != self.index.added[name] for name in names):
            raise overtaken(self.store)
        receipts, added = {task.number: self.receipts[task.name] for task in self.tasks}, dict(current.added)
        identity = self._runner.values.identity
        notes = {_MADE_FROM: identity} if identity else {}
        for place, (name, (empty, fields)) in enumerate(zip(names, layers, strict=True)):
            old = added[name] if self.fills else Index(empty.schema, (), {}, notes)
            files = dict(enumerate(old.shards)) | {
                n: receipt.shards[place] for n, receipt in receipts.items()
            }
            shapes = dict(old.shapes or {})
            for receipt in receipts.values():
                merge_shapes(shapes, {n: shape for n, shape in receipt.shapes.items() if n in fields})
            filled = {_FILLED_BY: [self._runner.values.code, current.version + 1]} if self.fills else {}
            added[name] = Index(old.schema, tuple(files.values()), shapes, {**old.metadata, **filled})
        if self.fills:
            self.finished = all(added[name].shards == current.added[name].shards for name in names)
            return current if self.finished else replace(current, added=added)
        if added != current.added:
            self._check_names(current)
        return replace(current, added=added, metadata=self._metadata(current))

    @property
    def change(self) -> str:
        """What is done, in words for the dataset's history."""
        names = self._runner.names
        replaces = not set(names).isdisjoint(dict(self.index.joined.schema.root.children))
        return f"{'filled in' if self.fills else 'replaced' if replaces else 'added'} {', '.join(names)}"

    def revision(self, current: Index, index: Index) -> Revision:
        """`index` with the catalog and the ledger that follow from the new columns."""
        schema, new = index.joined.schema, set(self._runner.schema(self.name).names)
        numbers = {task.number for task in self.tasks}
        saved = self.journal.rows([task.name for task in self.tasks])

        def new_rows(number: int, old: pa.Table) -> pa.Table:
            if number not in numbers:
                return old
            rows = next(saved)
            if not rows:
                return scan_shard(self.store, index, number)
            return side_by_side([(old, set(schema.names) - new), (rows[0], new)])

        return revised(self.store, current, index, new_rows)

    def clear(self, index: Index, lock: PublishLock) -> None:
        receipts = [*self._found.values(), *self.receipts.values()]
        if receipts:
            self.journal.remove(receipts, index, lock)
