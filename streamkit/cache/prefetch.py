"""Downloads in the order in which a loader will need them. Times are positions, counted on through epochs."""

from __future__ import annotations

import heapq
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamkit import system
from streamkit.cache import descriptors, leases, sizing
from streamkit.cache.shard_files import Fetch, ShardFiles
from streamkit.open_files import most_downloads
from streamkit.order.hashing import Ints
from streamkit.order.plan import BatchPlan
from streamkit.order.sequence import Visits
from streamkit.stores.transfer.download import RANGE_SIZE
from streamkit.threads import Cancellation, Cancelled
from streamkit.units import MB

_RANGES_QUEUED, _MOST_RUNNING = 80, 64  # ranges, and shards

_fetching: set[int] = set()  # the threads that are fetching a shard, for any loader
system.at_fork(after_in_child=_fetching.clear)


#: Gives the rows of a file that are read between two positions, or None to have all of it.
RowsOf = Callable[[int, int, int], Ints | None]


class _Visit(NamedTuple):
    """A file that is to be fetched."""

    first: int
    number: int  # tells equal ones apart
    file: int
    last: int
    rows_of: RowsOf


class Prefetcher:
    """Fetches shards on threads ahead of a loader, and tells the cache which ones it will need."""

    def __init__(
        self,
        shards: ShardFiles,
        demand: sizing.CacheDemand,
        plan: BatchPlan,
        in_flight: int,
        cancellation: Cancellation,
    ) -> None:
        # Weakly, or threads that are slow to end would keep a dropped dataset's limit in force.
        self._shards: ShardFiles = weakref.proxy(shards)
        self._cancellation, lock = cancellation, threading.RLock()
        self._changed = threading.Condition(lock)  # notified when a download has ended
        capacity = shards.cache.current_capacity()
        self._horizon = sizing.horizon(demand, plan.order, capacity, in_flight)
        self._lead = sizing.lead(demand, plan, capacity, self._horizon)
        # Where the dataset only just fits, a lease would push out a shard, and nothing else will.
        self._publishes = not 0 <= capacity - demand.whole < 1024 * len(shards.names)
        self._tags = np.array([leases.tag_of(name or "0") for name in shards.names], np.uint32)
        self._visits = Visits.join([])
        self._waiting: list[_Visit] = []  # a heap
        self._running: list[_Visit] = []
        #: Files get their room in order, or a later one could take that of the next.
        self._placing: _Visit | None = None
        self._numbers = itertools.count()
        self._reading: list[int] = []  # the first position of each chunk that is being read
        self._next = self._now = self._base = self._end = self._epoch = 0
        self._paused_until = 0
        self._lease: tuple[Path, int] | None = None
        self._largest = int(shards.cached_sizes.max())
        self._started = self._warm = False
        self._idle = 0  # threads that are waiting for work, or are about to
        self._wanted = threading.Condition(lock)
        self._error: Exception | None = None  # set when a shard that is needed now cannot be fetched

    def start(self) -> None:
        with self._changed:
            self._started = True
            self._wake()

    def add_visits(self, visits: Visits, rows_of: RowsOf | None) -> None:
        """Add later visits to files. Without `rows_of` they only steer eviction."""
        visits = visits.where(self._shards.cached_sizes[visits.shards] > 0)
        with self._changed:
            self._visits = Visits.join([self._visits, visits])
            if rows_of:
                files, first, last = (column.tolist() for column in visits)
                self._waiting += map(_Visit, first, self._numbers, files, last, itertools.repeat(rows_of))
                heapq.heapify(self._waiting)
                self._wake()

    def publish(self, epoch: int, start: int, end: int) -> None:
        """Tell the cache what is foreseen, and that the `epoch` being read runs from `start` to `end`."""
        with self._changed:
            self._visits = self._visits.where(self._visits.last >= min(start, self._now))
            shards, first, last = self._visits
        if not self._publishes:
            return
        header = leases.Progress(self._now - start, self._horizon, end - start, epoch, self._lead).to_bytes()
        rows = leases.encode(self._tags[shards], first - start, last - start)
        with self._cancellation.awaited():
            lease = self._shards.cache.lease(header + rows)
            with self._changed:
                if not self._cancellation.cancelled:
                    self._lease, lease = lease, self._lease  # it is the old one that ends
                    self._epoch, self._base, self._end = epoch, start, end
            _end_lease(lease)

    def move_to(self, position: int) -> None:
        """Nothing before `position` is still to be taken."""
        with self._changed:
            self._next = position
            self._advance()

    def take(self, times: Ints, is_on_disk: bool) -> tuple[int, float]:
        """Wait until the first of `times` can be read. Says how many can, and the seconds that it waited.

        With `is_on_disk`, the samples need no shard. `done` must follow.
        """
        first, waited = int(times[0]), 0.0
        with self._changed:
            self.move_to(first)
            while not is_on_disk and self._frontier <= first:
                self._cancellation.check()
                if self._error:
                    raise self._error
                began = time.perf_counter()
                system.keyboard_wait(self._changed.wait)
                waited += time.perf_counter() - began
            frontier = self._frontier
            count = (
                len(times) if is_on_disk or times[-1] < frontier else int(np.searchsorted(times, frontier))
            )
            self._reading.append(first)
            self._next = int(times[count - 1]) + 1
        return count, waited

    def done(self, times: Ints) -> None:
        """Note that the samples which `take` let through have been read."""
        with self._changed:
            self._reading.remove(times[0])
            self._advance()

    def _advance(self) -> None:
        """Move past what has been read, and say so in the lease. Call with the lock held."""
        now = min([self._next, *self._reading])  # every position before it has been read
        if now > self._now:
            self._now = now
            if self._lease:
                length = self._end - self._base
                progress = leases.Progress(now - self._base, self._horizon, length, self._epoch, self._lead)
                with suppress(OSError):
                    system.write_at(self._lease[1], progress.to_bytes(), 0)
            self._wake()

    @property
    def _frontier(self) -> float:
        """Every position before this has its shard on disk. Call with the lock held."""
        return min((visit.first for visit in (*self._running, *self._waiting[:1])), default=math.inf)

    def close(self) -> None:
        """Wake the threads, and withdraw the lease. Call it after the cancellation has come."""
        with self._changed:
            lease, self._lease = self._lease, None
            self._wanted.notify_all()
            self._changed.notify_all()
        _end_lease(lease)

    def _most_running(self) -> int:
        """How many files to fetch at once.

        Enough to keep a process's connections busy. Few at first, as those are the ones waited for.
        """
        few = 8 if self._largest < 16 * MB else 4
        if not self._warm or all(origin.stores[0].serves_ranges is False for origin in self._shards.origins):
            return few
        return min(max(_RANGES_QUEUED * RANGE_SIZE // self._largest, few), _MOST_RUNNING)

    def _wake(self) -> None:
        """Set one thread to work, which wakes the next. Call with the lock held."""
        if self._is_due() and self._idle:
            self._wanted.notify()
        elif self._is_due():
            self._idle += 1
            threading.Thread(target=self._work, name="streamkit-fetch", daemon=True).start()

    def _is_due(self) -> bool:
        """Whether the next waiting file should be fetched now. Call with the lock held."""
        if not self._waiting or not self._started or self._error or self._cancellation.cancelled:
            return False
        distance = self._waiting[0].first - self._now
        if self._placing or distance > self._horizon or len(self._running) >= self._most_running():
            return False
        if len(_fetching) >= most_downloads():  # no loader waits for another's downloads, which may hang
            return distance <= 0 and not self._running
        return distance <= 0 or self._now >= self._paused_until

    def _work(self) -> None:
        """A thread's loop: fetch each file as it falls due, and put back one that failed or had no room."""
        while True:
            with self._changed:
                self._wanted.wait_for(lambda: self._cancellation.cancelled or self._is_due())
                if self._cancellation.cancelled:
                    return
                self._placing = visit = heapq.heappop(self._waiting)
                first = visit.first
                self._running.append(visit)
                _fetching.add(threading.get_ident())
                needed = first <= self._now
                due = 0 if needed else time.monotonic()
                self._idle -= 1
            failure = None
            try:
                with self._cancellation.applied():
                    fetched = self._fetch(visit, needed, due)
            except Cancelled:
                return
            except Exception as error:
                fetched, failure = False, error
            finally:
                _fetching.discard(threading.get_ident())
            with self._changed:
                self._running.remove(visit)
                self._idle += 1
                self._warm = True
                if not fetched:
                    heapq.heappush(self._waiting, visit)
                    if failure and first <= self._now:
                        self._error = self._error or failure
                    # A failed shard is tried again when it is needed: the store may be back by then.
                    self._paused_until = first if failure else self._now + self._horizon // 8 + 1
                self._placed(visit)
                self._changed.notify_all()

    def _fetch(self, visit: _Visit, needed: bool, due: float) -> bool:
        """Fetch a visit's file, or only its rows. False if the cache has no room yet."""
        files = self._shards
        # Where it may be evicted, a whole file does not stand in for the extract that would stay.
        is_settled = files.fit and files.is_local(visit.file)
        rows = None if is_settled else visit.rows_of(visit.file, visit.first, visit.last)
        if rows is not None and not len(rows):
            return True
        return files.fetch(Fetch(visit.file, rows, needed, due, partial(self._placed, visit)))

    def _placed(self, visit: _Visit) -> None:
        """Let the next file ask for room, since this one has its own or has given up."""
        with self._changed:
            if self._placing is visit:
                self._placing = None
                self._wake()


def _end_lease(lease: tuple[Path, int] | None) -> None:
    if lease:
        with suppress(OSError):
            system.remove(lease[0])
        descriptors.close(lease[1])
