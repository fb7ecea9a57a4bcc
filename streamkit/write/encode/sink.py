"""Where every writer's shards go. Each added column's part of the samples has a file of its own."""

from __future__ import annotations

import base64
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from operator import methodcaller
from typing import Any

from streamkit.errors import ConfigError
from streamkit.mds.columns import codec_for
from streamkit.mds.decoder import Decoder
from streamkit.mds.hashes import OWN_HASH
from streamkit.mds.index import Index, Layer, parse_shard
from streamkit.mds.schema import EncodedSample, Schema, Shapes, merge_shapes
from streamkit.mds.shard import BuiltShard, ShardBuilder, ShardInfo
from streamkit.sources.base import Skip
from streamkit.stores import Store, with_retries
from streamkit.stores.store import Buffer


@dataclass
class Receipt:
    """What one finished job stored, and what it left out or rounded."""

    #: Each is followed by the files of its added columns, if the dataset has any.
    shards: list[ShardInfo] = field(default_factory=list)
    shapes: Shapes = field(default_factory=dict)
    skipped: list[Skip] = field(default_factory=list)
    rounding: dict[str, float] = field(default_factory=dict)
    #: Where a source has no versions: what could be seen of its state, and the sum of the samples' digests.
    witness: str | None = None
    digest: int | None = None
    #: Each shard's packed rows for the catalog. Once saved they stay in the journal, to spare the memory.
    rows: list[bytes] = field(default_factory=list)

    def add_rows(self, builder: ShardBuilder, layers: Sequence[Layer] = ()) -> None:
        """Note a shard's catalog rows. With `layers`, added columns that its samples lack are null."""
        from streamkit.catalog.file import pack
        from streamkit.catalog.rows import rows_of, side_by_side

        parts = [_layer_builder(builder, layer) for layer in layers] or [builder]
        tables = [rows_of(part.schema, part.samples, part.nulls) for part in parts]
        rows = tables[0]
        if layers:
            rows = side_by_side([(table, layer.fields) for table, layer in zip(tables, layers, strict=True)])
        self.rows.append(pack(rows))

    def to_json(self, schema: Schema) -> dict[str, Any]:
        rows = [base64.b64encode(packed).decode() for packed in self.rows]
        return {**asdict(self), "shards": [shard.to_json(schema) for shard in self.shards], "rows": rows}

    @staticmethod
    def from_json(body: dict[str, Any]) -> Receipt:
        shapes = {name: None if shape is None else tuple(shape) for name, shape in body["shapes"].items()}
        shards, skipped = list(map(parse_shard, body["shards"])), [Skip(*skip) for skip in body["skipped"]]
        return Receipt(shards, shapes, skipped, body["rounding"], body.get("witness"), body.get("digest"))


@dataclass(frozen=True)
class ShardSink:
    """Builds a shard's files, and stores them in a dataset's folder and in its mirrors."""

    stores: Sequence[Store]
    #: The files that a sample is divided among. With none, it has one.
    layers: Sequence[Layer] = ()
    #: These apply to the first file alone.
    compression: str | None = None
    hashes: Sequence[str] = (OWN_HASH,)
    size_limit: Any = None

    def build(self, builder: ShardBuilder, number: int) -> Iterator[BuiltShard]:
        """Yield the files of shard `number`: its own, and then one for each added column."""
        first, *others = [_layer_builder(builder, layer) for layer in self.layers] or [builder]
        try:
            yield first.build(number, self.compression, self.hashes, self.size_limit)
            yield from (part.build(number, None, [OWN_HASH], None) for part in others)
        except ValueError:
            raise ConfigError(
                "The samples of one shard take 4 GB or more, which MDS cannot hold. Write the dataset again "
                "with a smaller `shard_size`."
            ) from None

    def store(
        self,
        shards: Iterable[BuiltShard],
        receipt: Receipt,
        kept: Collection[str] = (),
        cancel: threading.Event | None = None,
    ) -> Receipt:
        """Store the `shards` whose names are not among the `kept`, and note them all in `receipt`."""
        for info, parts, shapes in shards:
            for store in self.stores:
                if info.stored.name not in kept and not (cancel and cancel.is_set()):
                    with_retries([store], methodcaller("write", info.stored.name, *parts), cancel)
            receipt.shards.append(info)
            merge_shapes(receipt.shapes, shapes)
        return receipt


def layers_of(base: Index | None) -> list[Layer]:
    """The layers of `base` without their shards, which is small enough to send to workers."""
    return [Layer(Index(index.schema, ()), fields) for index, fields in base.layers] if base else []


def schema_for_append(base: Index, samples: Sequence[Any]) -> Schema:
    """The schema of `base`, less the added columns that these samples do not bring."""
    root, brought = base.joined.schema.root, {n for one in samples if isinstance(one, Mapping) for n in one}
    if brought.issuperset(base.added):
        return base.joined.schema
    kept = tuple(child for child in root.children if child[0] in brought or child[0] not in base.added)
    return base.schema if kept == base.schema.root.children else Schema.of(replace(root, children=kept))


def assemble_sample(schema: Schema, cells: Mapping[str, Buffer], nulls: Iterable[str]) -> EncodedSample:
    """A sample from its columns' bytes. One that is not among them holds a placeholder."""
    parts = [
        cells[name] if name in cells else codec_for(column).placeholder()
        for name, column in zip(schema.names, schema.types, strict=True)
    ]
    sizes = [
        len(part).to_bytes(4, "little")
        for part, size in zip(parts, schema.sizes, strict=True)
        if size is None
    ]
    return EncodedSample(b"".join([*sizes, *parts]), tuple(nulls), {})


def _layer_builder(builder: ShardBuilder, layer: Layer) -> ShardBuilder:
    """A builder with the columns of one `layer` of the samples in `builder`.

    An added column that the samples lack is None. A stored column that an added one replaces gets a
    placeholder, which only mosaicml-streaming sees.
    """
    schema, fields = layer.index.schema, layer.fields
    if builder.schema == schema and fields >= set(schema.names):
        return builder
    part, decoder = ShardBuilder(schema), Decoder(builder.schema)
    lacking = [] if fields.intersection(builder.schema.names) else [schema.root.children[0][1].name]
    part.shapes = {name: shape for name, shape in builder.shapes.items() if name in fields}
    part.shapes |= dict.fromkeys(sorted(fields) if lacking else ())
    for row, data in enumerate(builder.samples):
        cells = {name: cell for name, cell in decoder.split(data).items() if name in fields}
        part.add(
            assemble_sample(
                schema, cells, [*lacking, *filter(fields.__contains__, builder.nulls.get(row, ()))]
            )
        )
    return part


def with_shards(base: Index, shards: Sequence[ShardInfo], shapes: Shapes | None) -> Index:
    """`base` with these shards in place of its own, each followed by the files of its added columns."""
    changed = []
    for place, (index, fields) in enumerate(base.layers):
        known = None
        if index.shapes is not None and shapes is not None:
            known = dict(index.shapes)
            merge_shapes(known, {name: shape for name, shape in shapes.items() if name in fields})
        changed.append(replace(index, shards=tuple(shards[place :: len(base.layers)]), shapes=known))
    return replace(changed[0], added=dict(zip(base.added, changed[1:], strict=True)))


def files_by_shard(index: Index) -> list[list[ShardInfo]]:
    """For each shard: itself, and the files of its added columns."""
    return list(map(list, zip(*(layer.index.shards for layer in index.layers), strict=True)))
