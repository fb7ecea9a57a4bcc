"""Where the new columns' values come from, shard by shard: a table's rows, or a function's results."""

import inspect
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamkit.catalog.file import CatalogFile
from streamkit.errors import ConfigError, DataError, SampleError
from streamkit.mds.annotated import may_be_tagged, settled_files
from streamkit.mds.arrays import NumberCodec
from streamkit.mds.decoder import Decoder, ImageForms
from streamkit.mds.index import Index, no_catalog
from streamkit.mds.meaning import meaning_of
from streamkit.mds.schema import Field, Schema
from streamkit.mds.stored import stored_samples
from streamkit.mds.text import TextCodec
from streamkit.sources.base import is_skippable
from streamkit.sources.objects.sequences import seed_generators
from streamkit.stores import Options, Store
from streamkit.tools.columns.tables import columns_of_table, match_rows
from streamkit.tools.datasets import Datasets
from streamkit.write.journal import fingerprint

_PROBES, _TABLE_PROBES = 32, 1000

#: A sample's new columns, and how a message about them starts.
Labelled = tuple[str, dict[str, Any]]


class ShardTask(NamedTuple):
    """The job for one shard of one split. A later run keeps the files of a job that has the same `name`."""

    split: str
    name: str
    number: int
    first: int  # the number of the shard's first sample


class Values(ABC):
    """The new columns' values, for any shard of some datasets."""

    schema: Schema
    #: A few samples' new columns, which show what those hold.
    examples: Sequence[Mapping[str, Any]] = ()
    #: Equal for runs that would give the same values. Empty if only the values themselves can tell.
    identity = ""

    def __init__(self, datasets: Datasets) -> None:
        self._datasets = datasets

    def tasks(self, split: str) -> list[ShardTask]:
        shards = self._datasets[split][1].shards
        firsts = accumulate((shard.samples for shard in shards), initial=0)
        return [ShardTask(split, self._job_name(split, n), n, next(firsts)) for n in range(len(shards))]

    @abstractmethod
    def _job_name(self, split: str, number: int) -> str: ...

    @abstractmethod
    def of_shard(self, task: ShardTask) -> Iterator[Labelled]: ...


def _schema(examples: Mapping[str, Sequence[Any]]) -> Schema:
    """Each column is inferred alone, so that its files hold a dataset of their own."""
    roots = [Schema.infer([{name: v} for v in values], "A value").root for name, values in examples.items()]
    schema = Schema.of(Field("", None, "dict", tuple(root.children[0] for root in roots)))
    names = [field.name for field in schema.root.walk()]
    if doubled := [name for name in examples if names.count(name) > 1]:
        raise ConfigError(f"{doubled[0]!r} is also the name of a nested column. Choose another.")
    return schema


class TableValues(Values):
    """The rows of a table, joined on a column of the catalog."""

    def __init__(self, table: Any, datasets: Datasets, on: str, options: Options | None) -> None:
        super().__init__(datasets)
        keys, self._columns = columns_of_table(table, on, options)
        stored = {split: _stored_keys(*dataset, on) for split, dataset in datasets.items()}
        urls = " and ".join(store.url for store, _ in datasets.values())
        self._rows = match_rows(keys, stored, urls)
        examples = {name: _examples(values) for name, values in self._columns.items()}
        self.schema = _schema(examples)
        self.examples = [{name: value} for name, own in examples.items() for value in own[:8] or [None]]

    def _job_name(self, split: str, number: int) -> str:
        return uuid.uuid4().hex[:16]  # hashing the values would cost about as much as writing them again

    def of_shard(self, task: ShardTask) -> Iterator[Labelled]:
        count = self._datasets[task.split][1].shards[task.number].samples
        rows = self._rows[task.split][task.first : task.first + count].tolist()
        taken = zip(*(_taken(values, rows) for values in self._columns.values()), strict=True)
        for row, values in zip(rows, taken, strict=True):
            yield f"Row {row} of the table", dict(zip(self._columns, values, strict=True))


def _taken(values: Any, rows: list[int]) -> Iterable[Any]:
    """Numbers that Python's own hold become those, as a file's do, so that an append can give the same."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype in (np.int64, np.float64, bool):
        return list(values[rows].tolist())
    return (values[row] for row in rows)


def _stored_keys(store: Store, index: Index, on: str) -> pa.ChunkedArray:
    if not index.catalog:
        raise ConfigError(f"A table is joined through the catalog. {no_catalog(store.url)}")
    catalog = CatalogFile.fetch(store, index)
    names = [name for name in catalog.schema.names if name in index.joined.schema.names]
    if on not in names:
        raise ConfigError(
            f"The catalog of {store.url} has no column {on!r} to join on. Name another that tells the "
            f"samples apart (on=, --on; it has {', '.join(map(repr, names)) or 'none'}), or give a function."
        )
    return catalog.read([on])[on]


def _examples(values: Any) -> list[Any]:
    """A spread of a column's values, and one of each type that it holds."""
    spread = np.linspace(0, len(values) - 1, min(len(values), _TABLE_PROBES)).astype(int).tolist()
    mixed = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    return [*_taken(values, spread), *({type(v): v for v in values}.values() if mixed else ())]


class ComputedValues(Values):
    """What a function returns for each sample."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        datasets: Datasets,
        columns: Sequence[str] | None,
        images: ImageForms,
        unsafe: bool,
    ) -> None:
        super().__init__(datasets)
        if columns is not None and (isinstance(columns, str) or not columns):
            raise ConfigError(f"columns={columns!r} is not a list of names, such as ['image'].")
        self._function = function
        self._decoders = {
            s: Decoder(index.joined.schema, columns, images, kinds=meaning_of(index).kinds)
            for s, (_, index) in datasets.items()
        }
        for split, decoder in self._decoders.items():
            for field in decoder.root.walk():
                if field.type and field.type.encoding == "pkl" and not unsafe:
                    raise DataError(
                        f"The column {field.name!r} of {datasets[split][0].url} holds pickles, which can run "
                        "any code when read. If you trust the dataset, pass allow_unsafe_types=True."
                    )
        probes = self._probes()
        self.examples = [values for _, values in probes]
        self.schema = _schema({name: [values.get(name) for _, values in probes] for name in probes[0][1]})
        results = [self.schema.encode(values, label).data for label, values in probes]
        # Jobs go by the results alone, so that mending the function for one sample keeps the others.
        self._results = fingerprint(columns, repr(images), self.schema.root.to_json(), *results)
        self.identity = fingerprint(self._results, code_of(function))

    def _probes(self) -> list[Labelled]:
        """The results for the first few samples, which show the columns and any change to the function."""
        for split, (_, index) in self._datasets.items():
            for number, shard in enumerate(index.shards):
                if shard.samples:
                    return list(islice(self.of_shard(ShardTask(split, "", number, 0)), _PROBES))
        raise ConfigError("The dataset has no samples, so there is nothing to add columns to.")

    def _job_name(self, split: str, number: int) -> str:
        layers = self._datasets[split][1].layers_for(self._decoders[split].root)
        return fingerprint(self._results, number, [layer.index.shards[number].raw for layer in layers])

    def of_shard(self, task: ShardTask) -> Iterator[Labelled]:
        (store, index), decoder = self._datasets[task.split], self._decoders[task.split]
        stored = stored_samples(store, index.layers_for(decoder.root), task.number)
        kinds = meaning_of(index).kinds
        for number, (parts, nulls) in enumerate(stored, task.first):
            if may_be_tagged(parts, kinds):
                parts |= {
                    column: memoryview(file)
                    for column, file in settled_files(decoder, kinds, parts, nulls).items()
                }
            key = ""
            if "key" in parts and isinstance(decoder.codecs["key"], TextCodec | NumberCodec):
                key = f" (key {decoder.codecs['key'].decode(parts['key'])!r:.80})"
            label = f"The result for sample {number}{key} of {store.url}"
            seed_generators(number)  # so that random numbers do not depend on the workers
            try:
                values = self._function(decoder.build(parts, nulls))
            except Exception as error:
                if not is_skippable(error):
                    raise
                raise SampleError(
                    f"{label} could not be made: {error!r}. Nothing was published. Mend the function and run "
                    "again, which keeps any finished shards."
                ) from error
            if not isinstance(values, Mapping) or not values or not all(type(n) is str and n for n in values):
                raise ConfigError(
                    f"{label} is {values!r:.60}. Return a dict of the new columns, as in {{'score': 0.5}}."
                )
            yield label, dict(values)


def code_of(function: Any) -> list[Any]:
    """What shows that a function was edited. Its results show most changes to what it calls."""

    def describe(item: Any) -> Any:
        if isinstance(item, CodeType):
            return [item.co_code.hex(), item.co_names, list(map(describe, item.co_consts))]
        return sorted(map(repr, item)) if isinstance(item, frozenset) else repr(item)

    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    # Numbers and text that it takes from around it, such as a threshold.
    around = [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
    with suppress(TypeError, ValueError):
        found = inspect.getclosurevars(inner)
        around += [*(inner.__defaults__ or ()), *found.nonlocals.values()]
        around += [found.globals[name] for name in sorted(found.globals)]
    return [describe(code), [repr(value) for value in around if isinstance(value, str | int | float)]]
