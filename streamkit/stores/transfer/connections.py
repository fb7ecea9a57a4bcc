"""The machine's one budget of connections to each server, whatever its ranks, workers and datasets."""

import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from streamkit import system
from streamkit.open_files import most_connections
from streamkit.stores.faults import BusyError
from streamkit.stores.transfer.ledger import LedgerRow, Usage
from streamkit.stores.transfer.tuning import Round, Tuning
from streamkit.threads import wait

_TICK = 0.02  # seconds between looks at the other processes
_CLOCK_TICK = time.get_clock_info("monotonic").resolution  # 16 ms on Windows
_FORGOTTEN_AFTER = 60.0  # seconds without a request, after which the limit starts afresh
_RECENT_PAST = 30.0  # seconds
_LONGEST_ROUND = 16  # requests


class LinkReport(NamedTuple):
    """How the machine's connections to a server have lately done."""

    connections: int = 0  # that are allowed
    bytes_per_second: float = 0.0
    #: Why there are not more: the "server" objects, the "cap" is reached, or the "link" is full.
    #: Empty if no more were wanted.
    limited_by: str = ""


class _Request(NamedTuple):
    """A place in the queue. The one that is due first is served first, and equals in turn."""

    due: float
    number: int
    cap: int
    admitted: Future[None]


class ConnectionBudget:
    """Lets requests to one server through, as many at once as raise the machine's throughput."""

    def __init__(self, server: str) -> None:
        self._server = xxh3_64_intdigest(server.encode(errors="replace"))
        self._numbers = itertools.count()
        self._waiting: list[_Request] = []  # a heap
        self._active: set[_Request] = set()
        self._served_at, self._wanted_more_at = 0.0, -math.inf
        self._tuning = Tuning()
        self._round: list[Round] = []
        self._row: LedgerRow | None = None
        self._cap = 0
        #: On the whole machine, at the last look.
        self.in_use = 0
        #: Bytes a second that one connection has lately carried.
        self.usual_speed = 0.0

    @contextmanager
    def connection(self, cap: int, carried: Callable[[], int], due: float = 0) -> Iterator[None]:
        """Wait for a connection, and hold it. `carried` gives the bytes that went over it, afterwards."""
        request = _Request(due, next(self._numbers), cap, Future())
        try:
            with _lock:
                heapq.heappush(self._waiting, request)
                self._admit()
            wait(request.admitted)
            began, in_use = time.monotonic(), self.in_use
            try:
                yield
            except BusyError:
                self._refused(began)
                raise
            seconds = max(time.monotonic() - began, _CLOCK_TICK)
            self._measure(began, Round(carried(), seconds, (in_use + self.in_use) / 2))
        finally:
            with _lock:
                if request in self._waiting:
                    self._waiting.remove(request)
                    heapq.heapify(self._waiting)
                self._active.discard(request)
                self._admit()

    def report(self) -> LinkReport:
        tuning, cap = self._tuning, self._cap
        limited_by = "cap" if tuning.limit >= cap else "link"
        if tuning.refused:
            limited_by = "server"
        saturated = self._wanted_more_at > self._served_at - _RECENT_PAST
        return LinkReport(min(tuning.limit, cap), tuning.throughput, limited_by if saturated else "")

    def _admit(self) -> None:
        """Start what may start, and tell the other processes. Call with the lock held."""
        row = self._row = self._row or self._open_row()
        while self._waiting:
            # Shown before the others are read, so that two processes never both take the last connection.
            others = self._exchange(row, taking=1)
            mine = (len(self._active), self._served_at)
            ahead = sum(other.waiting > 0 and (other.active, other.served_at) < mine for other in others)
            if self.in_use + ahead >= min(self._tuning.limit, self._cap) or mine[0] >= most_connections():
                self._wanted_more_at = time.monotonic()
                break
            request = heapq.heappop(self._waiting)
            self._active.add(request)
            self._served_at = time.monotonic()
            request.admitted.set_result(None)
        self._exchange(row)

    def _exchange(self, row: LedgerRow, taking: int = 0) -> list[Usage]:
        """Write our row and read the others'. The smallest cap and the newest tuning hold for all."""
        cap = min((request.cap for request in (*self._active, *self._waiting)), default=self._cap)
        row.write(Usage(self._served_at, len(self._active) + taking, len(self._waiting), cap, self._tuning))
        others = row.others()
        self._cap = min([cap, *(other.cap for other in others if other.active or other.waiting)])
        self.in_use = len(self._active) + sum(other.active for other in others)
        for other in others:
            if other.tuning.decided_at > self._tuning.decided_at:
                self._retune(other.tuning)
        return others

    def _open_row(self) -> LedgerRow:
        if time.monotonic() > self._served_at + _FORGOTTEN_AFTER:
            self._retune(Tuning())
        threading.Thread(target=self._heartbeat, name="streamkit-connections", daemon=True).start()
        return LedgerRow(self._server)

    def _heartbeat(self) -> None:
        """While there are requests, renew our row, and take the connections that other processes free."""
        while True:
            time.sleep(_TICK)
            with _lock:
                self._admit()
                if self._row and not (self._active or self._waiting):
                    self._row.close()
                    self._row = None
                    return

    def _retune(self, tuning: Tuning) -> None:
        if tuning.limit != self._tuning.limit:
            self._round.clear()
        self._tuning = tuning

    def _measure(self, began: float, request: Round) -> None:
        """Count a finished request towards the round, and tune the limit once the round is complete."""
        with _lock:
            others = self._exchange(self._row) if self._row else []
            if began < self._tuning.decided_at or not (request.size and request.seconds):
                return
            self._round.append(request)
            if len(self._round) >= min(max(len(self._active), 2), _LONGEST_ROUND):
                last = Round(*(sum(column) / len(column) for column in zip(*self._round, strict=True)))
                waiting = len(self._waiting) + sum(other.waiting for other in others)
                self.usual_speed = last.size / last.seconds
                self._tuning = self._tuning.after(last, self.in_use + waiting, self._cap, time.monotonic())
                self._round.clear()

    def _refused(self, began: float) -> None:
        with _lock:
            # Requests that were already under way at the last cut say nothing about the new limit.
            if not self._tuning.refused or began >= self._tuning.decided_at:
                self._retune(self._tuning.after_refusal(self._cap, time.monotonic()))
                self._wanted_more_at = time.monotonic()


_lock = threading.Lock()
_budgets: dict[str, ConnectionBudget] = {}


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _budgets.clear()


system.at_fork(after_in_child=_after_fork)


def budget_for(server: str) -> ConnectionBudget:
    return _budgets.get(server) or _budgets.setdefault(server, ConnectionBudget(server))
