"""Batches made ahead of the training loop, within the budget, through one epoch after another."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from streamkit import system
from streamkit.errors import ConfigError, WorkerError
from streamkit.order.plan import BatchPlan
from streamkit.read.loader.stats import StatsRecorder, Stopwatch
from streamkit.read.runtime.batch import PendingBatch
from streamkit.read.runtime.budget import MemoryBudget
from streamkit.read.runtime.memory import BufferPool
from streamkit.read.runtime.planner import Planner
from streamkit.read.runtime.sender import CLOSED, BatchSender
from streamkit.read.runtime.workers import WITHOUT_FORKING, Worker
from streamkit.read.stages.batching import BatchProcessor, BatchResult
from streamkit.read.stages.deliver import Delivery
from streamkit.threads import Cancelled, threads_live

log = logging.getLogger("streamkit")

_LETTING_GO = 0.05  # seconds
_PERHAPS_HUNG = f"If the transform calls JAX or TensorFlow, it hangs in a forked worker. {WITHOUT_FORKING}"


class PlanEnded(Exception):
    """The executor has served the last batch of its plan."""


class BatchExecutor:
    """Cuts each batch into chunks as its shards arrive, and serves the batches in order.

    Chunks are made by `workers`, else by `threads`, else by the caller when it asks for a batch.
    """

    def __init__(
        self,
        plan: BatchPlan,
        processor: BatchProcessor,
        delivery: Delivery,
        budget: MemoryBudget,
        stats: StatsRecorder,
        workers: Sequence[Worker],
        threads: int,
        prefetch_next_epoch: bool,
    ) -> None:
        self._processor, self._budget, self._stats = processor, budget, stats
        self._order, self._workers = plan.order, len(workers)
        self._may_hang = any(worker.may_hang for worker in workers)
        step_size = plan.usual_batch_size * plan.ranks * plan.workers
        in_flight = min(budget.most_ahead + 1, 4) * budget.bundle * step_size
        shards = processor.samples.shards
        self._planner = Planner(shards, plan, prefetch_next_epoch, in_flight, budget.bundle, stats)
        self._changed = threading.Condition()
        self._pool = BufferPool()
        self._pending: deque[PendingBatch] = deque()
        self._bundle: Iterator[BatchResult] = iter(())
        self._left_in_bundle = 0
        self._asked = self._checked = self._closed = False
        self._error: BaseException | None = None
        self._helpers = max(len(workers) or threads, 1)
        self._chunks, self._cutting = self._cut_chunks(bool(workers) or threads <= 1), threading.Lock()
        self._is_live = partial(threads_live, os.getpid())
        # Two threads drive each worker, so that it has its next chunk when it finishes one.
        driven: list[Worker | None] = [*workers, *workers] if workers else [None] * threads
        self.threads = [
            threading.Thread(target=self._work, args=(worker,), name="streamkit-batch", daemon=True)
            for worker in driven
        ]
        for thread in self.threads:
            thread.start()
        self._inline, self._delivery = not driven, delivery
        self._sender = BatchSender(delivery) if delivery.copies else None
        self._sent_ahead: BatchResult | Exception | None = None
        self.threads += [self._sender.thread] if self._sender else []

    @property
    def usable(self) -> bool:
        """Whether it can serve another epoch."""
        failed = self._error or any(batch.error for batch in list(self._pending))
        return self._is_live() and not self._closed and not failed

    @property
    def memory_bytes(self) -> int:
        return (len(self._pending) + 1) * self._budget.batch_bytes

    def _has_room(self) -> bool:
        return self._closed or len(self._pending) < max(self._budget.ahead, self._asked)

    def _can_start_without_a_buffer(self) -> bool:
        """The last batch ahead can wait a moment for the memory of the one that the loop is done with."""
        last = 0 < len(self._pending) == self._budget.ahead - 1
        return self._closed or not (last and self._pool.all_lent)

    def _cut_chunks(self, whole: bool) -> Iterator[tuple[PendingBatch, slice]]:
        """Each batch's chunks, as the budget has room for the batch and its shards arrive."""
        for request in self._planner:
            with self._changed:
                self._changed.wait_for(self._has_room)
                self._changed.wait_for(self._can_start_without_a_buffer, _LETTING_GO)
                if self._closed:
                    return
                batch = PendingBatch(request, self._processor, self._pool)
                self._pending.append(batch)
            stop, size = 0, batch.size
            while stop < size:
                times = request.times[stop : stop + self._budget.chunk_length(self._helpers, whole)]
                start = stop
                stop += self._planner.take(times, request.is_on_disk)
                chunk = [(batch, slice(start, stop))]
                if stop == size:  # this frame must not keep a batch alive after it is served
                    del batch, request
                yield chunk.pop()
        raise PlanEnded

    def _work(self, worker: Worker | None) -> None:
        while self._make_chunk(worker):
            pass

    def _make_chunk(self, worker: Worker | None) -> bool:
        """Take the next chunk and make it. False once there is nothing more to do."""
        with suppress(Cancelled), self._planner.cancellation.applied():
            with self._cutting:
                try:
                    batch, rows = next(self._chunks)
                except StopIteration:
                    return False
                except Exception as error:
                    with self._changed:
                        if self._pending and self._pending[-1].left and not isinstance(error, PlanEnded):
                            self._pending[-1].error = error
                        self._error = error
                        self._changed.notify_all()
                    return False
            return self._fill(batch, rows, worker)
        return False

    def _fill(self, batch: PendingBatch, rows: slice, worker: Worker | None) -> bool:
        """Make one chunk. False if that failed; the error is then raised at its batch's turn."""
        try:
            result = batch.fill(rows, worker)
        except Exception as error:
            with self._changed:
                batch.error = batch.error or error
                self._changed.notify_all()
            return False
        self._planner.done(batch.request.times[rows])
        with self._changed:
            self._stats.add(result.stopwatch)
            if result.sample_bytes is not None:
                self._budget.measure(result.sample_bytes)
            batch.left -= rows.stop - rows.start
            if not batch.left:
                self._changed.notify_all()
        return True

    def _is_ready(self) -> bool:
        if not self._pending:
            return self._error is not None
        return not self._pending[0].left or self._pending[0].error is not None

    def _next_filled(self, timeout: float) -> PendingBatch:
        """Wait until the next batch has all of its chunks."""
        self._asked = True
        while self._inline and not self._is_ready():
            self._make_chunk(None)
        with self._changed:
            if not self._pending:
                self._changed.notify_all()
            if not system.keyboard_wait(lambda t: self._changed.wait_for(self._is_ready, t), timeout or None):
                raise WorkerError(
                    f"No batch came within the loader's timeout of {timeout} s. Raise `timeout`, or see in "
                    "`loader.stats()` whether downloads or the transform are slow."
                    + (f" {_PERHAPS_HUNG}" if self._may_hang else "")
                )
            error = self._pending[0].error if self._pending else self._error
            if error:
                raise error
            batch, self._asked = self._pending.popleft(), False
            # Buffers are made only when none is free, so these add nothing to the peak.
            self._pool.spare = (self._budget.ahead + 2) * self._budget.batch_bytes
            self._changed.notify_all()
        if not self._checked:
            self._budget.check()
            self._checked = True
        return batch

    def _collate_next(self, timeout: float) -> BatchResult:
        """The next collated batch. With a sender, its value is the future of its copy."""
        if not self._left_in_bundle or self._closed:
            filled = self._next_filled(timeout)
            self._bundle, self._left_in_bundle = filled.batches(self._order), len(filled.request.steps)
        stopwatch = Stopwatch()
        result = next(self._bundle)
        stopwatch.lap("collate")
        self._stats.add(stopwatch)
        self._left_in_bundle -= 1
        if not self._left_in_bundle:
            self._bundle = iter(())  # lets go of the samples
        if self._sender:
            result.value = self._sender.submit(result.value)
        return result

    def _send_ahead(self) -> None:
        """Start the next batch's copy, if it is made. An error in it waits for its turn."""
        with self._changed:
            ready = self._left_in_bundle or self._is_ready()
        try:
            self._sent_ahead = self._collate_next(0) if ready else None
        except Exception as error:
            self._sent_ahead = error

    def next(self, timeout: float) -> BatchResult:
        """The next batch. Raises `PlanEnded` after the last, unless it prefetches the next epoch."""
        began, ahead, self._sent_ahead = time.perf_counter(), self._sent_ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        batch = ahead or self._collate_next(timeout)
        stopwatch = Stopwatch()
        value, copied = batch.value.result() if self._sender else (batch.value, None)
        batch.value = self._delivery.receive(value, copied, int(batch.step.seeds[0]))
        stopwatch.lap("deliver")
        if self._sender:
            self._send_ahead()
        for reason in batch.skipped:
            log.warning("Skipped: %s", reason)
        self._stats.add(stopwatch)
        waited, skipped = time.perf_counter() - began, len(batch.skipped)
        self._stats.served(len(batch.step.samples) - skipped, skipped, waited, self._workers)
        return batch

    def close(self) -> None:
        """Stop making batches. The `threads` end once they have made the chunks in hand."""
        if self._is_live():
            with self._changed:
                self._closed, self._error = True, ConfigError(CLOSED)
                self._pending.clear()
                self._changed.notify_all()
            self._planner.close()
            self._pool.release()
            # The generator refers to this object, which would keep the dataset until the next collection.
            self._sent_ahead, self._chunks = None, iter(())
            if self._sender:
                self._sender.close()
