"""All the shards of a dataset's streams, numbered in order, and the bytes of any sample in them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from streamkit import system
from streamkit.cache.files import OpenFiles, OpenShard, held_open
from streamkit.cache.folder import CacheFolder, size_of
from streamkit.cache.gather import PackedSamples, gather
from streamkit.cache.provider import Origin
from streamkit.errors import StreamkitError
from streamkit.order.hashing import Ints
from streamkit.order.sequence import Visits
from streamkit.stores.transfer.connections import LinkReport
from streamkit.stores.transfer.request import FileTarget
from streamkit.threads import cancellation

T = TypeVar("T")

#: A verified download may still be deleted or damaged in the cache before it is read.
_TRIES = 5


class RawSample(NamedTuple):
    """One sample, verified but not decoded."""

    data: bytes | Mapping[str, bytes]  # whole, or by column if they lie in several files
    nulls: Sequence[str] = ()


class ShardReader:
    """Reads samples from the shards of all streams, and fetches a shard that is missing or damaged.

    One that reads only some of a job's files is given the reader of them all, as `whole`.
    """

    def __init__(
        self, origins: Sequence[Origin], cache: CacheFolder, whole: "ShardReader | None" = None
    ) -> None:
        self.origins, self.cache = list(origins), cache
        self.infos = [info for origin in origins for info in origin.index.shards]
        counts = [len(origin.index.shards) for origin in origins]
        self.streams = np.repeat(np.arange(len(origins)), counts)
        self._first = np.cumsum([0, *counts]).tolist()
        self.starts = np.cumsum([0, *(info.samples for info in self.infos)])
        #: The mean size of a sample as it is stored.
        self.sample_bytes = max(sum(info.raw.size for info in self.infos) // max(int(self.starts[-1]), 1), 1)
        #: Each shard's name in the cache; empty for one that is read in place.
        self.names = [
            "" if here else origin.cache_name(shard)
            for origin in origins
            for shard, here in enumerate(origin.in_place)
        ]
        self.cached_sizes = np.array([size_of(name) if name else 0 for name in self.names], np.int64)
        #: What this process has done: `bytes_fetched`, `cache_hits` and `cache_misses`.
        self.counts: Counter[str] = Counter(bytes_fetched=0, cache_hits=0, cache_misses=0)
        self._open = OpenFiles()
        if whole:
            self.counts = whole.counts
        else:
            cache.adopt(filter(None, self.names))

    @property
    def files(self) -> "ShardReader":
        """The reader whose shards are what the cache holds. Added columns make several of one shard."""
        return self

    def file_visits(self, visits: Visits) -> Visits:
        return visits

    def locate(self, samples: Ints) -> tuple[Ints, Ints]:
        shards = np.searchsorted(self.starts, samples, "right") - 1
        return shards, samples - self.starts[shards]

    def origin(self, shard: int) -> tuple[Origin, int]:
        stream = self.streams[shard]
        return self.origins[stream], shard - self._first[stream]

    def describe(self, sample: int) -> str:
        shards, rows = self.locate(np.array([sample]))
        store = self.origin(int(shards[0]))[0].stores[0]
        return f"row {rows[0]} of {store.url_of(self.infos[shards[0]].stored.name)}"

    def is_local(self, shard: int) -> bool:
        with self.cache.explained():
            return not self.names[shard] or self.cache.file(self.names[shard]).exists()

    def fetch(self, shard: int, needed: bool, due: float) -> bool:
        """Bring a shard into the cache. False if it is not `needed` yet and there is no room for it.

        Of the shards that are being fetched, the one that is `due` first gets the connections first.
        """
        with cancellation().awaited(), self.cache.explained():
            try:
                return self._fetch(shard, needed, due)
            except FileNotFoundError as error:
                if type(error) is not FileNotFoundError:
                    raise
                return True  # the cache was deleted; `use` copes

    def _fetch(self, shard: int, needed: bool, due: float) -> bool:
        if not self.is_local(shard):
            with self.cache.claim(self.names[shard], needed) as claimed:
                if not claimed:
                    return False
                if not self.is_local(shard):
                    self._download(shard, due)
                    return True
        self.counts["cache_hits"] += 1
        return True

    def _download(self, shard: int, due: float = 0) -> None:
        origin, number = self.origin(shard)
        with FileTarget(self.cache.file(self.names[shard], "part")) as file:
            fetched = origin.download(number, file, due)
            self.counts["bytes_fetched"] += fetched
            self.counts["cache_misses"] += 1
            self.cache.admit(self.names[shard], file.fd, origin.url)

    def link(self) -> LinkReport:
        """How the connections have lately done, to the busiest of the servers that shards come from."""
        reports = (store.link() for origin in self.origins for store in origin.stores)
        return max(reports, key=lambda report: (bool(report.limited_by), report.bytes_per_second))

    def _file(self, shard: int, fresh: bool = False) -> OpenShard:
        if not fresh and (file := self._open.get(shard)) is not None:
            return file
        self._open.drop(shard)
        origin, number = self.origin(shard)
        with cancellation().awaited():
            if self.names[shard]:
                file = OpenShard(self.cache.file(self.names[shard]), self.infos[shard], trailer=True)
            else:
                file = origin.open_in_place(number)
        origin.index.check_schema(file.root)
        file.root = None  # a wide schema would be kept once for every open file
        return self._open.put(shard, file)

    def use(self, shard: int, read: Callable[[OpenShard], T]) -> T:
        """`read` a shard, fetching it again if it has been evicted, deleted or damaged."""
        for fresh in (False, True):
            try:
                return read(self._file(shard, fresh))
            except (ValueError, OSError) as error:
                if fresh and not self.names[shard]:
                    raise self.failure(shard, error) from None
        with cancellation().awaited(), self.cache.explained():
            for left in reversed(range(_TRIES)):
                try:
                    return self._use_pinned(shard, read)
                except FileNotFoundError as error:
                    if type(error) is not FileNotFoundError or not left:
                        raise
                except ValueError as error:
                    if isinstance(error, StreamkitError) or not left:
                        raise self.failure(shard, error) from None
        raise AssertionError

    def _use_pinned(self, shard: int, read: Callable[[OpenShard], T]) -> T:
        # The claim lasts until the read is done, so jobs that compete for room still make progress.
        with self.cache.claim(self.names[shard]):
            try:
                return read(self._file(shard, fresh=True))
            except (ValueError, OSError):
                self.cache.remove(self.names[shard])
            self._download(shard)
            return read(self._file(shard, fresh=True))

    def failure(self, shard: int, error: Exception) -> Exception:
        origin, number = self.origin(shard)
        return error if isinstance(error, StreamkitError) else origin.damaged(number, error)

    def read_one(self, shard: int, row: int) -> RawSample:
        return self.use(
            shard, lambda file: RawSample(file.read(row), file.nulls.get(row, ()) if file.nulls else ())
        )

    def read_many(self, shards: Ints, rows: Ints) -> PackedSamples:
        """The bytes of these samples, without their nulls."""
        distinct = set(shards.tolist())
        with suppress(ValueError, OSError), held_open(len(distinct)) as allowed:
            if allowed and system.KERNEL_GATHERS:
                return gather({shard: self._file(shard) for shard in distinct}, shards, rows)
        places = zip(shards.tolist(), rows.tolist(), strict=True)
        datas = [self.use(shard, partial(OpenShard.read, row=row)) for shard, row in places]
        bounds = np.cumsum([0, *map(len, datas)])
        return PackedSamples(b"".join(datas), bounds[:-1], bounds[1:])
