"""Rewriting one stored shard with other values in some samples, or without some samples."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from streamkit.mds.decoder import Decoder
from streamkit.mds.hashes import OWN_HASH
from streamkit.mds.index import Index, Layer
from streamkit.mds.schema import EncodedSample, Schema, Shapes
from streamkit.mds.shard import ShardBuilder
from streamkit.mds.stored import stored_samples
from streamkit.stores import Store
from streamkit.stores.store import Buffer
from streamkit.write.encode.sink import Receipt, ShardSink, assemble_sample


class Correction(NamedTuple):
    """New values for some fields of one sample."""

    fields: frozenset[str]
    cells: Mapping[str, Buffer]
    nulls: tuple[str, ...]
    shapes: Shapes

    @staticmethod
    def of(schema: Schema, sample: EncodedSample) -> "Correction":
        fields = schema.root.all_names() - {schema.root.name}
        cells = {name: bytes(cell) for name, cell in Decoder(schema).split(sample.data).items()}
        return Correction(fields, cells, sample.nulls, sample.shapes)


class ShardEdit(NamedTuple):
    """What changes in one shard, by its rows."""

    deleted: Collection[int] = ()
    corrected: Mapping[int, Correction] = {}


def rewrite(stores: list[Store], index: Index, number: int, edit: ShardEdit) -> Receipt:
    """Store those of a shard's files that change. The receipt lists all, or none if no sample is left."""
    receipt = Receipt()
    if len(edit.deleted) == index.shards[number].samples:
        return receipt
    for layer, fields in index.layers:
        old = layer.shards[number]
        if not edit.deleted and all(fields.isdisjoint(own.fields) for own in edit.corrected.values()):
            receipt.shards.append(old)
            continue
        # A column that was replaced stays as it is, for mosaicml-streaming.
        whole = Layer(layer, layer.schema.root.all_names())
        builder = ShardBuilder(layer.schema)
        for sample in _edited(layer.schema, stored_samples(stores[0], [whole], number), edit, fields):
            builder.add(sample)
        sink = ShardSink(stores, (), old.compression, sorted({*old.raw.hashes, OWN_HASH}), old.size_limit)
        sink.store(sink.build(builder, number), receipt, kept=[old.stored.name])
        receipt.add_rows(builder)
    return receipt


def _edited(
    schema: Schema,
    samples: Iterable[tuple[Mapping[str, Buffer], list[str]]],
    edit: ShardEdit,
    fields: frozenset[str],
) -> Iterator[EncodedSample]:
    """A layer's stored `samples` with `edit` applied to the layer's `fields`."""
    for row, (cells, nulls) in enumerate(samples):
        if row in edit.corrected:
            new = edit.corrected[row]
            changed = fields & new.fields
            cells = {**cells, **{name: cell for name, cell in new.cells.items() if name in changed}}
            nulls = [*(n for n in nulls if n not in changed), *(n for n in new.nulls if n in changed)]
            shapes = {name: shape for name, shape in new.shapes.items() if name in changed}
            yield assemble_sample(schema, cells, nulls)._replace(shapes=shapes)
        elif row not in edit.deleted:
            yield assemble_sample(schema, cells, nulls)
