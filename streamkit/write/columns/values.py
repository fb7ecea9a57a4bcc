"""Where the new columns' values come from, shard by shard: a table's rows, or a function's results."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from streamkit.errors import ConfigError, DataError, SampleError
from streamkit.mds.annotated import may_be_tagged, settled_files
from streamkit.mds.codecs.arrays import NumberCodec
from streamkit.mds.codecs.text import TextCodec
from streamkit.mds.decoder import Decoder, ImageForms
from streamkit.mds.index import Index
from streamkit.mds.meaning import meaning_of
from streamkit.mds.schema import Schema
from streamkit.mds.stored import Datasets, stored_header, stored_samples
from streamkit.reachable import code_of
from streamkit.sources.base import is_skippable
from streamkit.sources.objects.sequences import seed_generators
from streamkit.stores import Options, Store
from streamkit.write.columns.matching import KeyMatch
from streamkit.write.columns.tables import columns_of_table
from streamkit.write.commit.journal import fingerprint
from streamkit.write.encode.transform import as_columns, rows_in

_PROBES, _TABLE_PROBES = 32, 1000
_GIVE_EVERY_ROW = (
    "Give exactly one row for each key in `dataset.catalog()`, with None or an empty cell where a value is "
    "missing."
)
_USE_UPDATE = (
    "To correct some samples and leave the others as they are, use `sk.update` or `streamkit update`."
)

#: A sample's new columns, and how a message about them starts.
Labelled = tuple[str, dict[str, Any]]


class ShardTask(NamedTuple):
    """The job for one shard of one split. A later run keeps the files of a job that has the same `name`."""

    split: str
    name: str
    number: int
    first: int  # the number of the shard's first sample
    rows: Sequence[int]  # those that need values


class Values(ABC):
    """The new columns' values, for any shard of some datasets."""

    schema: Schema
    #: A few samples' new columns, which show what those hold.
    examples: Sequence[Mapping[str, Any]] = ()
    #: Equal for runs that would give the same values. Empty if only the values themselves can tell.
    identity = ""
    #: The same for the function's code alone.
    code = ""

    def __init__(self, datasets: Datasets) -> None:
        self._datasets = datasets

    def tasks(self, split: str) -> list[ShardTask]:
        shards = self._datasets[split][1].shards
        firsts = accumulate((shard.samples for shard in shards), initial=0)
        return [
            ShardTask(split, self._job_name(split, n), n, next(firsts), range(shard.samples))
            for n, shard in enumerate(shards)
        ]

    @abstractmethod
    def _job_name(self, split: str, number: int) -> str: ...

    @abstractmethod
    def of_shard(self, task: ShardTask) -> Iterator[Labelled]:
        """The new values for each of the task's rows. A dict is empty where a table has no row."""


def missing_rows(store: Store, column: Index, number: int) -> list[int]:
    """The rows that hold None in a shard of an added column."""
    ((_, field),) = column.schema.root.children
    if not field.holds_none:
        nulls = stored_header(store, column.shards[number]).nulls or {}
        return sorted(row for row, names in nulls.items() if field.name in names)
    none, samples = column.schema.codecs[0].placeholder(), stored_samples(store, column.layers, number)
    return [row for row, (cells, _) in enumerate(samples) if cells[field.name] == none]


def _schema(examples: Mapping[str, Sequence[Any]]) -> Schema:
    """The new columns' schema. Each is inferred alone, since its files are a dataset of their own."""
    roots = [Schema.infer([{name: v} for v in values], "A value").root for name, values in examples.items()]
    schema = Schema.of_dict(root.children[0] for root in roots)
    names = [field.name for field in schema.root.walk()]
    doubled = [name for name in examples if names.count(name) > 1]
    if doubled:
        raise ConfigError(f"{doubled[0]!r} is also the name of a nested column. Choose another.")
    return schema


class TableValues(Values):
    """The rows of a table, joined on a column of the catalog."""

    def __init__(
        self, table: Any, datasets: Datasets, on: str, options: Options | None, replacing: bool
    ) -> None:
        super().__init__(datasets)
        keys, self._columns = columns_of_table(table, on, options)
        match = KeyMatch(keys, datasets, on)
        fills = not replacing and all(
            index.added.keys() >= self._columns.keys() for _, index in datasets.values()
        )
        faults = match.faults if fills else match.not_given() + match.faults
        if faults:
            existing = {
                name for _, index in datasets.values() for name, _ in index.joined.schema.root.children
            }
            remedy = _GIVE_EVERY_ROW if existing.isdisjoint(self._columns) else _USE_UPDATE
            raise ConfigError(
                f"The table does not fit {match.url}, so nothing was added: {'; '.join(faults)}. {remedy}"
            )
        self.places = match.places
        examples = {name: _examples(values) for name, values in self._columns.items()}
        self.schema = _schema(examples)
        self.examples = [{name: value} for name, own in examples.items() for value in own[:8] or [None]]

    def _job_name(self, split: str, number: int) -> str:
        return uuid.uuid4().hex[:16]  # hashing the values would cost about as much as writing them again

    def of_shard(self, task: ShardTask) -> Iterator[Labelled]:
        rows = self.places[task.split][task.first + np.array(task.rows, np.int64)].tolist()
        columns = zip(*(values_at(values, rows) for values in self._columns.values()), strict=True)
        for row, values in zip(rows, columns, strict=True):
            yield f"Row {row} of the table", dict(zip(self._columns, values, strict=True)) if row >= 0 else {}


def values_at(values: Any, rows: list[int]) -> Iterable[Any]:
    """A column's values at `rows`.

    numpy's int64, float64 and bool become Python's own, as a file's values do, so that an append can match
    them.
    """
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype in (np.int64, np.float64, bool):
        return list(values[rows].tolist())
    return (values[row] for row in rows)


def _examples(values: Any) -> list[Any]:
    """A spread of a column's values, and one of each type that it holds."""
    spread = np.linspace(0, len(values) - 1, min(len(values), _TABLE_PROBES)).astype(int).tolist()
    mixed = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    return [*values_at(values, spread), *({type(v): v for v in values}.values() if mixed else ())]


class ComputedValues(Values):
    """What a function returns for each sample."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        datasets: Datasets,
        columns: Sequence[str] | None,
        images: ImageForms,
        unsafe: bool,
        batch_size: int | None,
    ) -> None:
        super().__init__(datasets)
        if columns is not None and (isinstance(columns, str) or not columns):
            raise ConfigError(f"columns={columns!r} is not a list of names, such as ['image'].")
        self._function, self._batch_size = function, batch_size
        self._decoders = {
            s: Decoder(index.joined.schema, columns, images, kinds=meaning_of(index).kinds)
            for s, (_, index) in datasets.items()
        }
        for split, decoder in self._decoders.items():
            for name, column in decoder.root.column_types().items():
                if column.encoding == "pkl" and not unsafe:
                    raise DataError(
                        f"The column {name!r} of {datasets[split][0].url} holds pickles, which can run "
                        "any code when read. If you trust the dataset, pass allow_unsafe_types=True."
                    )
        probes = self._probes()
        self.examples = [values for _, values in probes]
        self.schema = _schema({name: [values.get(name) for _, values in probes] for name in probes[0][1]})
        results = [self.schema.encode(values, label).data for label, values in probes]
        # Jobs go by the results alone, so that mending the function for one sample keeps the others.
        self._results = fingerprint(columns, repr(images), self.schema.root.to_json(), *results)
        code = code_of(function)
        self.identity, self.code = fingerprint(self._results, code), fingerprint(code)

    def _probes(self) -> list[Labelled]:
        """The results for the first few samples, which show the columns and any change to the function.

        Where the last shard lacks values of an added column, they are those samples, which may be all
        that is asked for.
        """
        for split, (store, index) in self._datasets.items():
            last = len(index.shards) - 1
            tasks = [
                ShardTask(split, "", number, 0, range(min(shard.samples, _PROBES)))
                for number, shard in enumerate(index.shards)
            ]
            for column in index.added.values():
                rows = missing_rows(store, column, last)[:_PROBES]
                if rows:
                    first = index.samples - index.shards[last].samples
                    tasks.insert(0, ShardTask(split, "", last, first, rows))
            for task in tasks:
                if task.rows:
                    return list(self.of_shard(task))
        raise ConfigError("The dataset has no samples, so there is nothing to add columns to.")

    def _job_name(self, split: str, number: int) -> str:
        layers = self._datasets[split][1].layers_for(self._decoders[split].root)
        return fingerprint(self._results, number, [layer.index.shards[number].raw for layer in layers])

    def of_shard(self, task: ShardTask) -> Iterator[Labelled]:
        samples = self._samples(task)
        while batch := list(islice(samples, self._batch_size or 1)):
            numbers, labels, makers = zip(*batch, strict=True)
            label = labels[0] + (", or another in its batch," if len(batch) > 1 else "")
            seed_generators(numbers[0])  # so that random numbers do not depend on the workers
            try:
                given = [make() for make in makers]
                result = self._function(as_columns(given) if self._batch_size else given[0])
            except Exception as error:
                if not is_skippable(error):
                    raise
                raise SampleError(
                    f"{label} could not be made: {error!r}. Nothing was published. Mend the function and run "
                    "again, which keeps any finished shards."
                ) from error
            if not isinstance(result, Mapping) or not result or not all(type(n) is str and n for n in result):
                raise ConfigError(
                    f"{label} is {result!r:.60}. Return a dict of the new columns, as in {{'score': 0.5}}."
                )
            rows = list(rows_in(result)) if self._batch_size else [dict(result)]
            if len(rows) != len(batch):
                raise ConfigError(
                    f"The function returned {len(rows):,} row(s) for {len(batch):,} sample(s). Return one "
                    "for each, with None where there is no value."
                )
            yield from zip(labels, rows, strict=True)

    def _samples(self, task: ShardTask) -> Iterator[tuple[int, str, Callable[[], Any]]]:
        """For each wanted row: its sample's number, a label for messages, and its decoder."""
        (store, index), decoder = self._datasets[task.split], self._decoders[task.split]
        stored = stored_samples(store, index.layers_for(decoder.root), task.number)
        kinds, wanted = meaning_of(index).kinds, set(task.rows)
        for row, (parts, nulls) in enumerate(islice(stored, max(wanted, default=-1) + 1)):
            if row not in wanted:
                continue
            if may_be_tagged(parts, kinds):
                settled = settled_files(decoder, kinds, parts, nulls)
                parts |= {column: memoryview(file) for column, file in settled.items()}
            key, number = "", task.first + row
            if "key" in parts and isinstance(decoder.codecs["key"], TextCodec | NumberCodec):
                key = f" (key {decoder.codecs['key'].decode(parts['key'])!r:.80})"
            yield (
                number,
                f"The result for sample {number}{key} of {store.url}",
                partial(decoder.build, parts, nulls),
            )
