"""All the shards of a dataset's streams, numbered in order, and the bytes of any sample in them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from streamkit.cache.files import OpenShard
from streamkit.cache.folder import CacheFolder
from streamkit.cache.partial import REQUEST_COST
from streamkit.cache.provider import Origin, RangesFailed
from streamkit.cache.shard_files import ShardFiles
from streamkit.mds.decoder import Decoder
from streamkit.mds.index import Layer
from streamkit.order.hashing import Ints
from streamkit.order.sequence import Visits
from streamkit.stores.store import Buffer
from streamkit.stores.transfer.connections import LinkReport
from streamkit.units import MB

#: The delay of a request that runs alone, as the bytes that could have come in that time.
_LONE_REQUEST_COST = MB // 2
_SHORTEST_RUN = 4  # of consecutive samples, that shows a loop going through a shard


class RawSample(NamedTuple):
    """One sample, verified but not decoded."""

    data: bytes | Mapping[str, bytes]  # whole, or by column if they lie in several files
    nulls: Sequence[str] = ()


def cells_of(decoder: Decoder, data: bytes | Mapping[str, Buffer]) -> Mapping[str, Buffer]:
    """A sample's bytes by column, whether they were read whole or by column."""
    return decoder.split(data) if isinstance(data, bytes) else data


class ShardReader:
    """Reads samples from the shards of all streams, each from the `layers` of its stream.

    A plain dataset has one layer, and each added column one more. A shard has a file for each layer.
    """

    def __init__(
        self, origins: Sequence[Origin], layers: Sequence[Sequence[Layer]], cache: CacheFolder
    ) -> None:
        self.origins, self.layers, self.cache = list(origins), layers, cache
        by_layer = [
            origin.of(layer.index) for origin, own in zip(origins, layers, strict=True) for layer in own
        ]
        self.files = ShardFiles(by_layer, cache)
        self.counts = self.files.counts
        self.infos = [info for origin in origins for info in origin.index.shards]
        counts = [len(origin.index.shards) for origin in origins]
        self.streams = np.repeat(np.arange(len(origins)), counts)
        self.starts = np.cumsum([0, *(info.samples for info in self.infos)])
        by_stream = np.split(np.arange(len(self.infos)), np.cumsum(counts)[:-1])
        #: By file.
        self.shard_of = np.concatenate(
            [np.tile(s, len(own)) for s, own in zip(by_stream, layers, strict=True)]
        )
        #: By shard and by layer. A stream with fewer layers than others has -1 for the rest.
        self.file_of = np.full((len(self.infos), max(map(len, layers))), -1)
        first = 0
        for shards, own in zip(by_stream, layers, strict=True):
            files = np.arange(first, first + len(shards) * len(own))
            first += len(files)
            self.file_of[shards, : len(own)] = files.reshape(len(own), -1).T
        self.cached_sizes = self.by_shard(self.files.cached_sizes)
        #: The mean size of a sample as it is stored.
        self.sample_bytes = max(
            sum(info.raw.size for info in self.files.infos) // max(int(self.starts[-1]), 1), 1
        )
        self._decoders = [
            [Decoder(layer.index.schema) for layer in own if origin.index.added]
            for origin, own in zip(origins, layers, strict=True)
        ]
        self._spent: Counter[int] = Counter()  # on samples that were read by number, by file
        self._last, self._run = -2, 0

    def by_shard(self, sizes: Sequence[int] | Ints) -> Ints:
        """From a size for each file, the total for each shard."""
        return np.bincount(self.shard_of, sizes, len(self.infos)).astype(np.int64)

    def files_of(self, shard: int) -> list[int]:
        """A shard's files, one for each layer."""
        return [file for file in self.file_of[shard].tolist() if file >= 0]

    def file_visits(self, visits: Visits) -> Visits:
        """From visits to shards, the visits to each of their files."""
        files = self.file_of[visits.shards]
        places, layers = np.nonzero(files >= 0)
        return Visits(files[places, layers], visits.first[places], visits.last[places])

    def locate(self, samples: Ints) -> tuple[Ints, Ints]:
        """Each sample's shard, and its row there."""
        shards = np.searchsorted(self.starts, samples, "right") - 1
        return shards, samples - self.starts[shards]

    def locate_one(self, sample: int) -> tuple[int, int]:
        """A sample's shard, and its row there."""
        (shard,), (row,) = self.locate(np.array([sample]))
        return int(shard), int(row)

    def stream_of(self, sample: int) -> int:
        return int(self.streams[self.locate_one(sample)[0]])

    def describe(self, sample: int) -> str:
        """Where a sample is stored, for a message."""
        shard, row = self.locate_one(sample)
        stream = self.streams[shard]
        origin: Origin = self.origins[stream]
        return origin.describe(shard - int(np.searchsorted(self.streams, stream)), row)

    def link(self) -> LinkReport:
        """How the connections have lately done, to the busiest of the servers that shards come from."""
        reports = (store.link() for origin in self.origins for store in origin.stores)
        return max(reports, key=lambda report: (bool(report.limited_by), report.bytes_per_second))

    def read_one(self, shard: int, row: int, variant: int = 0) -> RawSample:
        """A sample whose files were fetched for it. Any that is missing is downloaded whole.

        A stored sample has only one `variant`.
        """
        read = partial(_sample, row)
        return self._joined(shard, [self.files.use(file, read) for file in self.files_of(shard)])

    def read_by_number(self, sample: int, variant: int = 0) -> RawSample:
        """A sample that no plan has foreseen."""
        shard, row = self.locate_one(sample)
        self._run = self._run + 1 if sample == self._last + 1 else 1
        self._last = sample
        return self._joined(shard, [self._unforeseen(file, row) for file in self.files_of(shard)])

    def _unforeseen(self, file: int, row: int) -> RawSample:
        """Read one row outside any plan: from the disk, by range, or by downloading the file."""
        files, read = self.files, partial(_sample, row)
        if not files.has_ranges(file) or files.is_local(file):
            return files.use(file, read)
        with suppress(ValueError, OSError):
            return files.find(file, read)
        # One sample is not worth the shard that would be evicted to keep it.
        if not self._is_worth_downloading(file) and not files.fetch_ahead(file, [row], may_evict=False):
            with suppress(RangesFailed):
                return files.use_once(file, row, read)
        return files.use(file, read)

    def _is_worth_downloading(self, file: int) -> bool:
        """Whether a file's ranges have cost half of what it does, and more of it is likely to be read."""
        info = self.files.infos[file]
        cost = info.raw.size // info.samples + _LONE_REQUEST_COST
        self._spent[file] += cost
        if info.raw.size <= 2 * REQUEST_COST:
            return True
        if 2 * self._spent[file] < info.raw.size:
            return False
        # A file that may be evicted before its next turn pays only in a loop through it.
        is_in_a_loop = self._run >= _SHORTEST_RUN and 2 * self._run * cost >= info.raw.size
        return is_in_a_loop or self.files.fit

    def _joined(self, shard: int, parts: Sequence[RawSample]) -> RawSample:
        """One sample, from what each of its shard's layers holds of it."""
        stream, columns, nulls = self.streams[shard], dict[str, bytes](), list[str]()
        if not self._decoders[stream]:
            return parts[0]
        for file, layer, decoder, (data, absent) in zip(
            self.files_of(shard), self.layers[stream], self._decoders[stream], parts, strict=True
        ):
            assert isinstance(data, bytes)
            try:
                cells = decoder.split(data)
            except ValueError as error:
                raise self.files.failure(file, error) from None
            columns |= {name: bytes(cell) for name, cell in cells.items() if name in layer.fields}
            nulls += [name for name in absent if name in layer.fields]
        return RawSample(columns, nulls)


def _sample(row: int, file: OpenShard) -> RawSample:
    return RawSample(file.read(row), file.nulls.get(row, ()) if file.nulls else ())
