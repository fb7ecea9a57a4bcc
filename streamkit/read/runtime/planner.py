"""A rank's batches through one epoch after another, each part let through once its shards are on disk."""

import time
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from streamkit.cache import sizing
from streamkit.cache.partial import REQUEST_COST
from streamkit.cache.prefetch import Prefetcher, RowsOf
from streamkit.cache.reader import ShardReader
from streamkit.cache.shard_files import Fetch
from streamkit.open_files import most_downloads
from streamkit.order.hashing import Ints
from streamkit.order.plan import BatchPlan, Step
from streamkit.order.sequence import Visits
from streamkit.read.loader.node import node_of
from streamkit.read.loader.stats import StatsRecorder
from streamkit.read.runtime.needs import Needs
from streamkit.threads import Cancellation, threaded

_MOST_AT_ONCE = 64  # shards of a first batch
# Where a first batch is more than this share of the data, its shards come about as soon as its ranges would.
_FIRST_SHARE = 0.04


class BatchRequest(NamedTuple):
    """The samples that a batch is to be made of."""

    epoch: int
    steps: list[Step]  # consecutive steps, bundled so that small batches share the cost of each call
    step: Step  # all of them as one
    times: Ints  # the step's positions, counted on from the first epoch
    is_on_disk: bool  # its samples came by range, so it waits for no shard


class Planner:
    """Turns a plan into requests, has their shards fetched ahead, and says when samples can be read.

    With `prefetch_next_epoch` it has no end. Otherwise it fetches nothing for the epoch after `plan`.
    """

    def __init__(
        self,
        shards: ShardReader,
        plan: BatchPlan,
        prefetch_next_epoch: bool,
        in_flight: int,
        bundle: int,
        stats: StatsRecorder,
    ) -> None:
        self._shards, self._plan, self._bundle, self._stats = shards, plan, bundle, stats
        self._prefetch_next_epoch = prefetch_next_epoch
        #: Read samples under it, so that `close` also stops the downloads that they cause.
        self.cancellation = Cancellation()
        self._node = node_of(plan.rank, plan.ranks)
        self._demand = sizing.CacheDemand.of(sizing.room_by_shard(shards, plan.order), plan.order)
        self._prefetcher = None
        self._begun: list[int] = []  # the files that the first batch has parts of
        if self._demand.streams:
            self._demand = self._demand.among(min(self._node.processes, plan.ranks), plan)
            if self._demand.shared or self._demand.held:
                sizing.check_room(shards, plan.order, self._demand)
            self._prefetcher = Prefetcher(shards.files, self._demand, plan, in_flight, self.cancellation)

    def __iter__(self) -> Iterator[BatchRequest]:
        plan, base = self._plan, 0
        while len(plan):
            remaining, number = iter(plan), 0
            # Bundles start small, so that an epoch's first batch waits for no other.
            while steps := list(islice(remaining, min(number + 1, self._bundle))):
                step, is_on_disk = Step.join(steps), False
                if self._prefetcher and not number and not base:
                    is_on_disk = self._start(self._prefetcher, step)
                elif self._prefetcher and not number:
                    self._look_ahead(self._prefetcher, plan, base)
                number += len(steps)
                times = plan.times(step) + base
                yield BatchRequest(plan.epoch, steps, step, times, is_on_disk)
            if not self._prefetch_next_epoch:
                return
            plan, base = plan.following, base + plan.order.total

    def _forecast(self, plan: BatchPlan, base: int) -> tuple[Visits, RowsOf]:
        """An epoch's visits to files, with its positions counted from `base`."""
        needs = Needs(plan, self._node.ranks)
        files, first, last = self._shards.file_visits(needs.visits())
        rows_of = partial(_rows_of, weakref.proxy(self._shards), needs, base)
        return Visits(files, first + base, last + base), rows_of

    def _look_ahead(self, prefetcher: Prefetcher, plan: BatchPlan, base: int) -> None:
        """Forecast the epoch after `plan`, and publish the lease for both."""
        end = base + plan.order.total
        visits, rows_of = self._forecast(plan.following, end)
        prefetcher.add_visits(visits, rows_of if self._prefetch_next_epoch else None)
        prefetcher.publish(plan.epoch, base, end)

    def _start(self, prefetcher: Prefetcher, first: Step) -> bool:
        """Begin to prefetch. Says whether the first batch's samples are on disk already.

        The first batch comes by range before any download, which would share the link with it.
        """
        visits, rows_of = self._forecast(self._plan, 0)
        prefetcher.add_visits(visits, rows_of)
        prefetcher.move_to(self._plan.start)
        self._look_ahead(prefetcher, self._plan, 0)
        began, wanted = time.perf_counter(), self._worth_fetching_first(first)
        early = visits.where(visits.first <= self._plan.times(first)[-1])
        begun = zip(*(column.tolist() for column in early), strict=True)
        in_extracts = {visit[0] for visit in begun if visit[0] in wanted and _has_any(rows_of(*visit))}
        files = self._shards.files
        self._begun = [file for file in wanted if file not in in_extracts]

        def fetch(file: int) -> bool:
            if file in in_extracts:
                return files.fetch(Fetch(file, wanted[file]))
            return files.fetch_ahead(file, wanted[file].tolist(), may_evict=True)

        # A server that ignores ranges begins to send the whole shard, so one header is asked for alone.
        is_on_disk = bool(wanted) and all(files.fetch_ahead(file, [], True) for file in self._begun[:1])
        is_on_disk = is_on_disk and all(list(threaded(fetch, wanted, min(_MOST_AT_ONCE, most_downloads()))))
        self._stats.download_seconds += time.perf_counter() - began
        prefetcher.start()
        return is_on_disk

    def _worth_fetching_first(self, first: Step) -> dict[int, Ints]:
        """By file, the rows of a first batch that are not on disk; or none, unless their ranges save time."""
        files, (shards, rows) = self._shards.files, self._shards.locate(np.unique(first.samples))
        wanted = {
            file: rows[shards == shard]
            for shard in np.unique(shards).tolist()
            for file in self._shards.files_of(shard)
            if not files.is_local(file)
        }
        infos = {file: files.infos[file] for file in wanted}
        size = sum(
            info.raw.size // info.samples * len(wanted[file]) + 16 * info.samples
            for file, info in infos.items()
        )
        delay = sum(len(own) + 1 for own in wanted.values()) * REQUEST_COST
        is_small = size <= self._demand.whole / self._plan.ranks * _FIRST_SHARE
        is_quicker = 2 * (size + delay) <= sum(info.raw.size for info in infos.values())
        # A plain DataLoader's workers each have a first batch, and together would fetch too much.
        is_alone = self._plan.workers == 1
        return wanted if is_small and is_quicker and is_alone and all(map(files.has_ranges, wanted)) else {}

    def take(self, times: Ints, is_on_disk: bool) -> int:
        """Wait until the first of `times` can be read, and say how many can. `done` must follow."""
        if self._prefetcher is None:
            return len(times)
        count, waited = self._prefetcher.take(times, is_on_disk)
        self._stats.download_seconds += waited
        return count

    def done(self, times: Ints) -> None:
        if self._prefetcher:
            self._prefetcher.done(times)

    def close(self) -> None:
        """Once this returns, nothing under `cancellation` touches the disk. It waits for no server."""
        self.cancellation.cancel()
        if self._prefetcher:
            self._prefetcher.close()
        while self._begun:  # what the first batch left of shards whose downloads never began
            self._shards.cache.drop_part(self._shards.files.names[self._begun.pop()])


def _rows_of(shards: ShardReader, needs: Needs, base: int, file: int, first: int, last: int) -> Ints | None:
    info = shards.files.infos[file] if shards.files.has_ranges(file) else None
    return needs.rows(int(shards.shard_of[file]), first - base, last - base, info)


def _has_any(rows: Ints | None) -> bool:
    return rows is not None and len(rows) > 0
