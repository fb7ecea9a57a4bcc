"""Fetching from a dataset with added columns: choosing the files, and reading each one column by column."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from streamkit.cache.folder import CacheFolder
from streamkit.cache.joined import JoinedShards
from streamkit.cache.provider import Origin
from streamkit.cache.reader import ShardReader
from streamkit.mds.index import Layer
from streamkit.order.hashing import Ints
from streamkit.read.stages.fetch import Bytes, ColumnReader, Columns, StoredSample
from streamkit.read.stages.spec import Path, SampleSpec


def open_shards(origins: Sequence[Origin], specs: Sequence[SampleSpec], cache: CacheFolder) -> ShardReader:
    """A reader of only those files that hold the columns of `specs`."""
    if not any(origin.index.added for origin in origins):
        return ShardReader(origins, cache)
    layers = [origin.index.layers_for(spec.decoder.root) for origin, spec in zip(origins, specs, strict=True)]
    return JoinedShards(origins, cache, layers)


class JoinedColumnReader:
    """A `ColumnReader` for each layer, so that an added column is as direct as any other."""

    def __init__(
        self, layers: Sequence[tuple[Layer, ShardReader]], spec: SampleSpec, touched: Collection[Path]
    ) -> None:
        self._readers = [
            (ColumnReader(shards, spec.of(layer), touched), layer.fields) for layer, shards in layers
        ]
        self.direct = [column for reader, _ in self._readers for column in reader.direct]
        self.direct_bytes = sum(reader.direct_bytes for reader, _ in self._readers)
        self.decoded = {name for reader, _ in self._readers for name in reader.decoded}

    def allocate(self, count: int, rows: Callable[[str, int], Bytes]) -> Columns:
        return {
            name: room for reader, _ in self._readers for name, room in reader.allocate(count, rows).items()
        }

    def fetch(self, samples: Ints, out: Columns) -> Iterator[StoredSample]:
        decoded, fields = [], []
        for reader, own in self._readers:
            if reader.decoded:
                decoded.append(reader.fetch(samples, out))
                fields.append(own)
            else:
                list(reader.fetch(samples, out))  # which only fills `out`
        for parts in zip(*decoded, strict=True):
            data: dict[str, Any] = {}
            for part in parts:
                data.update(part.data)
            nulls = [
                name for part, own in zip(parts, fields, strict=True) for name in part.nulls if name in own
            ]
            yield StoredSample(parts[0].number, parts[0].stream, data, nulls)


def column_reader(
    shards: ShardReader, spec: SampleSpec, touched: Collection[Path]
) -> ColumnReader | JoinedColumnReader | None:
    if not isinstance(shards, JoinedShards):
        return ColumnReader(shards, spec, touched)
    layers = shards.by_layer()
    return JoinedColumnReader(layers, spec, touched) if layers else None
