"""Shards that are each several files: the dataset's own, and one for each added column that is read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamkit.cache.folder import CacheFolder
from streamkit.cache.provider import Origin
from streamkit.cache.ranges import RangeReader
from streamkit.cache.reader import RawSample, ShardReader
from streamkit.mds.decoder import Decoder
from streamkit.mds.index import Layer
from streamkit.mds.shard import ShardInfo
from streamkit.order.hashing import Ints
from streamkit.order.sequence import Visits


class _StreamLayers(NamedTuple):
    """The layers that are read of one stream, and the number of each one's first shard among all files."""

    layers: Sequence[Layer]
    decoders: list[Decoder]
    firsts: Ints


class JoinedShards(ShardReader):
    """Numbers shards and samples as the datasets do, and reads each from the `layers` of its stream.

    A sample comes as its columns' bytes by name. The cache deals in `files`, each like a shard of its own.
    """

    def __init__(
        self, origins: Sequence[Origin], cache: CacheFolder, layers: Sequence[Sequence[Layer]]
    ) -> None:
        self._by_layer = [
            [o.of(layer.index) for layer in own] for o, own in zip(origins, layers, strict=True)
        ]
        self._files = ShardReader([origin for own in self._by_layer for origin in own], cache)
        super().__init__(origins, cache, self._files)
        self._streams, first, infos, sizes = [], 0, list[ShardInfo](), []
        for origin, own in zip(origins, layers, strict=True):
            count = len(origin.index.shards)
            decoders = [Decoder(layer.index.schema) for layer in own]
            self._streams.append(_StreamLayers(own, decoders, first + count * np.arange(len(own))))
            infos += map(_as_one, *(layer.index.shards for layer in own))
            sizes.append(self._files.cached_sizes[first : first + count * len(own)].reshape(-1, count).sum(0))
            first += count * len(own)
        self.infos, self.cached_sizes = infos, np.concatenate(sizes)
        self.sample_bytes = max(sum(info.raw.size for info in infos) // max(int(self.starts[-1]), 1), 1)

    @property
    def files(self) -> ShardReader:
        return self._files

    def file_visits(self, visits: Visits) -> Visits:
        spread = []
        for stream, own in enumerate(self._streams):
            shards, first, last = (column[self.streams[visits.shards] == stream] for column in visits)
            spread += [Visits(shards - self._first[stream] + start, first, last) for start in own.firsts]
        return Visits.join(spread)

    def file_samples(self, shard: int, row: int) -> list[int]:
        """A sample's number in `files`, for each of its layers."""
        numbers: list[int] = (self._files.starts[self._files_of(shard)] + row).tolist()
        return numbers

    def _files_of(self, shard: int) -> list[int]:
        stream = self.streams[shard]
        files: list[int] = (self._streams[stream].firsts + shard - self._first[stream]).tolist()
        return files

    def by_layer(self) -> list[tuple[Layer, ShardReader]] | None:
        """A reader for each layer, across the streams. None if these do not have the same layers."""
        kinds = [
            [(index.schema, index.shapes, fields) for index, fields in own.layers] for own in self._streams
        ]
        if any(kind != kinds[0] for kind in kinds):
            return None
        readers = [
            ShardReader(origins, self.cache, self._files) for origins in zip(*self._by_layer, strict=True)
        ]
        return list(zip(self._streams[0].layers, readers, strict=True))

    def is_local(self, shard: int) -> bool:
        return all(map(self._files.is_local, self._files_of(shard)))

    def read_one(self, shard: int, row: int) -> RawSample:
        return self.join(shard, [self._files.read_one(file, row) for file in self._files_of(shard)])

    def join(self, shard: int, parts: Sequence[RawSample]) -> RawSample:
        own, columns, nulls = self._streams[self.streams[shard]], dict[str, bytes](), []
        for place, (layer, decoder, (data, absent)) in enumerate(
            zip(own.layers, own.decoders, parts, strict=True)
        ):
            assert isinstance(data, bytes)
            try:
                columns |= {
                    name: bytes(cell) for name, cell in decoder.split(data).items() if name in layer.fields
                }
            except ValueError as error:
                raise self._files.failure(self._files_of(shard)[place], error) from None
            nulls += [name for name in absent if name in layer.fields]
        return RawSample(columns, nulls)


def _as_one(*files: ShardInfo) -> ShardInfo:
    """The first file, with the size of all."""
    first, more = files[0], sum(file.raw.size for file in files[1:])
    zipped = first.zipped and first.zipped._replace(size=first.zipped.size + more)
    return first._replace(raw=first.raw._replace(size=first.raw.size + more), zipped=zipped)


class JoinedRanges(RangeReader):
    """Fetches each layer's part of a sample by range."""

    def __init__(self, shards: JoinedShards) -> None:
        super().__init__(shards.files)
        self._joined = shards

    def __reduce__(self) -> tuple[type[RangeReader], tuple[ShardReader]]:
        return JoinedRanges, (self._joined,)

    def read_one(self, sample: int) -> RawSample:
        shard, row = (int(found[0]) for found in self._joined.locate(np.array([sample])))
        return self._joined.join(shard, list(map(super().read_one, self._joined.file_samples(shard, row))))

    def read_batch(self, samples: Ints, budget: float) -> dict[int, RawSample]:
        shards, rows = (found.tolist() for found in self._joined.locate(samples))
        numbers = list(map(self._joined.file_samples, shards, rows))
        found, joined = super().read_batch(np.concatenate(numbers), budget), {}
        for sample, shard, own in zip(samples.tolist(), shards, numbers, strict=True):
            if any(number in found for number in own):
                files, places = (each.tolist() for each in self._shards.locate(np.array(own)))
                parts = [
                    found.get(n) or self._shards.read_one(f, p)
                    for n, f, p in zip(own, files, places, strict=True)
                ]
                joined[sample] = self._joined.join(shard, parts)
        return joined


def ranges_of(shards: ShardReader) -> RangeReader:
    return JoinedRanges(shards) if isinstance(shards, JoinedShards) else RangeReader(shards)
