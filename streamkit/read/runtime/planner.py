"""A rank's batches through one epoch after another, each part let through once its shards are on disk."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from streamkit.cache import sizing
from streamkit.cache.joined import ranges_of
from streamkit.cache.prefetch import Prefetcher
from streamkit.cache.reader import RawSample, ShardReader
from streamkit.order.hashing import Ints
from streamkit.order.plan import BatchPlan, Step
from streamkit.order.sequence import Visits
from streamkit.read.loader.stats import StatsRecorder
from streamkit.threads import Cancellation

# Where a first batch is more than this share of the data, its shards come about as soon as its ranges would.
_FIRST_SHARE = 0.04


class BatchRequest(NamedTuple):
    """The samples that a batch is to be made of."""

    epoch: int
    parts: list[Step]  # consecutive steps, bundled so that small batches share the cost of each call
    step: Step  # all of them as one
    times: Ints  # the step's positions, counted on from the first epoch
    range_samples: dict[int, RawSample]  # samples that came by range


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
        self._demand = sizing.CacheDemand.of(shards, plan.order)
        self._prefetcher = None
        if self._demand.streams:
            self._prefetcher = Prefetcher(shards, plan.order, in_flight, self.cancellation)
        self._ranges = ranges_of(shards)

    def __iter__(self) -> Iterator[BatchRequest]:
        plan, base = self._plan, 0
        while len(plan):
            remaining, number = iter(plan), 0
            # Bundles start small, so that an epoch's first batch waits for no other.
            while parts := list(islice(remaining, min(number + 1, self._bundle))):
                step, range_samples = Step.join(parts), {}
                if self._prefetcher and not number:
                    self._look_ahead(self._prefetcher, plan, base)
                    if not base:
                        range_samples = self._start(self._prefetcher, step)
                number += len(parts)
                times = np.maximum.accumulate(step.positions) + base
                yield BatchRequest(plan.epoch, parts, step, times, range_samples)
            if not self._prefetch_next_epoch:
                return
            plan, base = plan.following, base + plan.order.total

    def _look_ahead(self, prefetcher: Prefetcher, plan: BatchPlan, base: int) -> None:
        end = base + plan.order.total
        if not base:
            prefetcher.foresee(self._shards.file_visits(plan.visits()))
            prefetcher.move_to(plan.start)
        shards, first, last = self._shards.file_visits(plan.following.visits())
        prefetcher.foresee(Visits(shards, first + end, last + end), self._prefetch_next_epoch)
        prefetcher.publish(base, end)

    def _start(self, prefetcher: Prefetcher, first: Step) -> dict[int, RawSample]:
        """The first batch comes by range before any download, which would share the link with it."""
        began = time.perf_counter()
        # A plain DataLoader's workers each have a first batch, and together would fetch too much.
        budget = self._demand.whole / self._plan.ranks * _FIRST_SHARE if self._plan.workers == 1 else 0
        samples = self._ranges.read_batch(first.samples, budget)
        self._stats.download_seconds += time.perf_counter() - began
        prefetcher.start()
        return samples

    def take(self, times: Ints, at_hand: bool) -> int:
        """Wait until the first of `times` can be read, and say how many can. `done` must follow."""
        if self._prefetcher is None:
            return len(times)
        count, waited = self._prefetcher.take(times, at_hand)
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
        self._ranges.drop_parts()
