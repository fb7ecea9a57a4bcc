"""Some columns of a Parquet table as MDS samples, with the values, kinds and classes that an upload gives."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from streamkit.errors import ConfigError, DataError, SampleError
from streamkit.mds.annotated import states_sizes
from streamkit.mds.bulk import as_sample, encode_columns
from streamkit.mds.index import Index
from streamkit.mds.meaning import Meaning, meaning_of
from streamkit.mds.schema import EncodedSample, Field, Schema, Shapes, merge_shapes
from streamkit.mds.shard import ShardBuilder
from streamkit.parquet.file import lies_in
from streamkit.parquet.finding import upload_command
from streamkit.parquet.kept import kept
from streamkit.parquet.table import ParquetTable
from streamkit.sources.base import reading
from streamkit.sources.chunks import Chunk, as_rows, row_keys
from streamkit.sources.kinds import NOTHING_SAID, Conformer
from streamkit.sources.tables.arrow.columns import array_columns
from streamkit.sources.tables.arrow.source import ArrowFileReader, taken
from streamkit.sources.tables.arrow.values import ArrowValues, survey
from streamkit.units import MB

log = logging.getLogger("streamkit")

#: It stands for a row that cannot be encoded, so that the error comes when that sample is read.
UNREADABLE = EncodedSample(b"", (), {})
_ROWS_PROBED, _MOST_HELD = 128, 128 * MB


class RowEncoder:
    """Encodes a table's rows as MDS samples, with the `wanted` columns or with all.

    What the columns' types leave open, the table's first chunk decides.
    """

    def __init__(self, table: ParquetTable, wanted: Sequence[Any] | None) -> None:
        self.table, names = table, table.names
        # An upload puts its own key first, and calls a `key` that is not text `key_`.
        self._adds_key = wanted is None or "key" in wanted
        asked = [str(name).rstrip("_") if str(name).startswith("key_") else name for name in wanted or ()]
        self.names = [
            n for n in names if wanted is None or any(lies_in(str(w), n) for w in (*wanted, *asked))
        ]
        for name in wanted or ():
            if name != "key" and not any(lies_in(str(name), own) or name == f"{own}_" for own in self.names):
                raise ConfigError(
                    f"There is no column {name!r}. The files have {', '.join(map(repr, names))}."
                )
        self._values = ArrowValues(table.columns(self.names))
        #: The first chunk's bytes, from the look at it until its shard is made.
        self._first_chunk: dict[int, bytes] | None = None
        versions = [file.file for file in table.files.values()]
        about = ("columns", table.store.url, versions, table.chunks[0][:4], wanted)
        found = json.loads(kept(table.cache, about, self._probe))
        self._values.shapes = {tuple(path): set(map(_as_shape, own)) for path, own in found["items"]}
        self._reader = ArrowFileReader(table.store, self._values)
        self.schema, self.notes = Schema.of(Field.from_json(found["schema"])), found["notes"]
        self.shapes = self._confirmed({name: _as_shape(shape) for name, shape in found["shapes"].items()})
        #: What a shard takes, for each byte that the footers let one expect.
        self.growth: float = found["growth"]
        self._conformer = self._conformer_for(self.schema, self.notes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_first_chunk": None}

    def _probe(self) -> bytes:
        """Learn the schema, shapes and kinds from the first chunk, and return them as JSON."""
        table, values, chunk = self.table, self._values, self.table.chunks[0]
        fetched = table.fetch(chunk, self.names)
        batches = list(table.batches(chunk, self.names, fetched))
        if any(array_columns(values.columns)):
            for batch in batches:
                survey(batch, values.columns, values.shapes)
        self._reader, samples = ArrowFileReader(table.store, values), list[Any]()
        for numbers, batch in self._rows_in_chunk(chunk, batches):
            for place in range(min(len(batch), _ROWS_PROBED - len(samples))):
                with suppress(SampleError):
                    samples.append(self._sample(chunk, numbers[place], batch.slice(place, 1)))
        example = dict(self._keyed(self._reader.example, ""))
        samples = samples or [example]
        # A struct that is None in all of them still has its fields.
        unseen = {n: value for n, value in example.items() if all(sample[n] is None for sample in samples)}
        self.schema = Schema.infer([samples[0] | unseen, *samples], f"The first row of {chunk.name}").refined(
            example
        )
        has_labels = any(lies_in(label, name) for label in table.labels.kinds for name in self.names)
        notes = Conformer.fitted(
            samples, NOTHING_SAID, table.labels if has_labels else NOTHING_SAID
        ).meaning.notes
        self._conformer = self._conformer_for(self.schema, notes)
        builder = self._built(chunk, batches)
        self._first_chunk = fetched if sum(map(len, fetched.values())) <= _MOST_HELD else None
        found = {
            "schema": self.schema.root.to_json(),
            "shapes": builder.shapes,
            "notes": notes,
            "items": [[path, list(own)] for path, own in values.shapes.items()],
            "growth": builder.size / self.expected_sizes()[0],
        }
        return json.dumps(found).encode()

    def expected_sizes(self) -> np.ndarray:
        """Each chunk's size as a shard, as estimated from the footers."""
        rows = np.array([chunk.rows for chunk in self.table.chunks])
        sizes: np.ndarray = self.table.sizes(self.names)[:, 1] + rows * (16 + 48 * self._adds_key) + 1024
        return sizes

    @staticmethod
    def _conformer_for(schema: Schema, notes: Mapping[str, Any]) -> Conformer:
        kinds = meaning_of(Index(schema, (), {}, notes)).kinds if notes.get("kinds") else {}
        return Conformer(Meaning(kinds, []), {}, states_sizes(schema.names))

    def _confirmed(self, shapes: Shapes) -> Shapes:
        """The first chunk's shapes, as far as every footer agrees with them."""
        confirmed = dict(shapes)
        # A footer cannot tell a struct that is None from one whose lists are empty, so only fields are
        # marked.
        for name in self.schema.root.column_types():
            column = "key" if name.rstrip("_") == "key" else name
            counts = {leaf.per_row for _, leaf in self.table.leaves(column)}
            shape = shapes.get(name)
            varies = shape and counts - {math.prod(shape)}
            # Text comes as a list in any case, but numbers would no longer be stacked.
            if varies or self.table.has_nulls(column, if_unknown=name not in shapes):
                confirmed[name] = None
        return confirmed

    def fetch(self, number: int) -> dict[int, bytes]:
        """Download the columns of chunk `number`."""
        held = self._first_chunk
        if number == 0 and held is not None:
            self._first_chunk = None
            return held
        return self.table.fetch(self.table.chunks[number], self.names)

    def build(self, number: int, fetched: dict[int, bytes]) -> ShardBuilder:
        """A chunk's samples, from what `fetch` gave."""
        chunk = self.table.chunks[number]
        builder = self._built(chunk, list(self.table.batches(chunk, self.names, fetched)))
        for name, shape in builder.shapes.items():
            if name in self.schema.names and self.shapes.get(name, ()) not in (None, shape):
                raise DataError(
                    f"The column {name!r} of {self.table.file_of(chunk).url} has gaps or other shapes than "
                    "in the first rows, which its footer does not show. Convert the files with "
                    f"{upload_command(self.table.store.url)}."
                )
        return builder

    def _built(self, chunk: Chunk, batches: Sequence[Any]) -> ShardBuilder:
        builder = ShardBuilder(self.schema)
        for numbers, batch in self._rows_in_chunk(chunk, batches):
            if not self._add_batch(builder, chunk, numbers, batch):
                for place, row in enumerate(numbers):
                    builder.add(self._encoded(chunk, row, batch.slice(place, 1)))
        return builder

    def _add_batch(self, builder: ShardBuilder, chunk: Chunk, numbers: list[int], batch: Any) -> bool:
        """Encode a batch a column at a time. Returns False if its rows must go one by one."""
        if self._conformer.has_work:
            return False
        try:
            keys = row_keys(chunk.name, numbers) if self._adds_key else []
            rows, shapes = encode_columns(self.schema, self._keyed(self._reader.values_in(batch), keys))
        except Exception:
            return False
        merge_shapes(builder.shapes, shapes)
        bodies = [row for row in rows if isinstance(row, bytes)]
        if len(bodies) < len(rows) or not builder.add_all(bodies, 1 << 62):
            for row in rows:
                builder.add(as_sample(row))
        return True

    def _encoded(self, chunk: Chunk, row: int, batch: Any) -> EncodedSample:
        label = self._reader.describe_row(chunk.name, row)
        try:
            return self.schema.encode(self._conformer.apply(self._sample(chunk, row, batch), label), label)
        except SampleError as error:
            log.warning(
                "%s Reading it will fail. %s may know better.", error, upload_command(self.table.store.url)
            )
            return UNREADABLE

    def _sample(self, chunk: Chunk, row: int, batch: Any) -> Any:
        with reading(self._reader.describe_row(chunk.name, row)):
            return next(as_rows(self._keyed(self._reader.values_in(batch), row_keys(chunk.name, [row]))))

    def _keyed(self, fields: Mapping[str, Any], key: Any) -> Mapping[str, Any]:
        keyed = self._reader.keyed(fields, key)
        return keyed if self._adds_key else {name: value for name, value in keyed.items() if name != "key"}

    @staticmethod
    def _rows_in_chunk(chunk: Chunk, batches: Sequence[Any]) -> Iterator[tuple[list[int], Any]]:
        """For each batch: the file's numbers of the rows that are in the chunk, and those rows."""
        places, start = chunk.places(np.arange(chunk.rows)), 0
        for batch in batches:
            own = places[slice(*np.searchsorted(places, [start, start + len(batch)]))]
            if len(own):
                yield (
                    (own + chunk.first).tolist(),
                    batch if len(own) == len(batch) else taken(batch, own - start),
                )
            start += len(batch)


def _as_shape(sizes: list[int] | None) -> tuple[int, ...] | None:
    return None if sizes is None else tuple(sizes)
