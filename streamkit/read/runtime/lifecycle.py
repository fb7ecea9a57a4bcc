"""A loader's running parts: its workers, and the executor that waits at the start of the next epoch."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from streamkit import forking, system
from streamkit.augment.compiled import CompiledTransform, warm_up_quietly
from streamkit.order.hashing import hash_of
from streamkit.order.plan import BatchPlan
from streamkit.reachable import settings_of
from streamkit.read.loader.node import node_of
from streamkit.read.loader.stats import StatsRecorder
from streamkit.read.runtime import budget
from streamkit.read.runtime.batch import ChunkService
from streamkit.read.runtime.executor import BatchExecutor, PlanEnded
from streamkit.read.runtime.workers import WITHOUT_FORKING, Worker
from streamkit.read.stages.batching import BatchProcessor, BatchResult
from streamkit.read.stages.deliver import Delivery
from streamkit.threads import threads_live

log = logging.getLogger("streamkit")

_MOST_THREADS = 8
_FUSING_THREADS = 2  # more would queue for the GIL; these beat as many workers, since they send nothing
_WINDING_DOWN = 1  # seconds


@dataclass(frozen=True)
class RuntimeOptions:
    """The loader's arguments that say where batches are made, and change nothing in them."""

    workers: int = 0
    context: Any = None
    worker_init_fn: Callable[[int], None] | None = None
    persistent: bool = True
    memory_limit: int | None = None
    prefetch_factor: int | None = None
    generator: torch.Generator | None = None
    delivery: Delivery = field(default_factory=Delivery)
    inline: bool = False  # start no thread: whoever asks for a batch makes it


class LoaderRuntime:
    """Chooses threads, workers or the training loop for a workload, and keeps them between epochs."""

    def __init__(
        self, dataset: Any, processor: BatchProcessor, options: RuntimeOptions, stats: StatsRecorder
    ) -> None:
        self._dataset, self._processor, self._options, self._stats = dataset, processor, options, stats
        self._workers: list[Worker] = []
        self._workers_settings: list[Any] = []  # of the user's code, as the workers' copy has them
        self._waiting: tuple[BatchExecutor, BatchPlan] | None = None
        self._executors: weakref.WeakSet[BatchExecutor] = weakref.WeakSet()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # dropped executors' too
        self._is_live = partial(threads_live, os.getpid())
        # Numba imports modules and swaps the filters of `warnings`, neither of which is safe beside the
        # user's code. So kernels are compiled now, while the caller waits for its first sample.
        fused = [each for each in processor.samples.functions if isinstance(each, CompiledTransform)]
        if fused:
            threading.Thread(
                target=warm_up_quietly, args=[fused], name="streamkit-compile", daemon=True
            ).start()

    def serves(self, processor: BatchProcessor, options: RuntimeOptions) -> bool:
        """Whether it was built for these arguments, and in this process."""
        return self._is_live() and (self._processor, self._options) == (processor, options)

    @property
    def memory_bytes(self) -> int:
        return sum(executor.memory_bytes for executor in list(self._executors))

    def batches(
        self, plan: BatchPlan, prefetch_next_epoch: bool = False, timeout: float = 0
    ) -> Generator[BatchResult, None, None]:
        """The batches of a plan, in order."""
        if not len(plan):
            return
        executor, ended, failed = self._open(plan, prefetch_next_epoch), False, False
        self._stats.begin_epoch()
        try:
            while not ended:
                try:
                    batch = executor.next(timeout)
                except PlanEnded:  # the epoch's last batch was another worker's
                    return
                ended = batch.step.end == plan.order.total
                if ended:  # here, because a loop that counts batches never asks for one more
                    self._end_epoch(executor, plan, prefetch_next_epoch)
                yield batch
        except Exception:
            failed = True
            raise
        finally:
            if not ended and self._is_live():
                self._drop(executor, failed)

    def _open(self, plan: BatchPlan, prefetch_next_epoch: bool) -> BatchExecutor:
        """An executor that starts where `plan` does."""
        self._processor.begin_epoch()
        self._options.delivery.begin_epoch()
        is_stale = bool(self._workers) and self._workers_settings != self._settings()
        if self._waiting:
            (waiting, planned), self._waiting = self._waiting, None
            if waiting.usable and planned == plan and not is_stale:
                return waiting
            self._drop(waiting, failed=not waiting.usable)
        if is_stale:  # each ends by itself, once no iteration is using it
            self._workers = []
        allowed, count, threads = self._choose_resources(plan)
        if count and not self._workers:
            options, service = self._options, ChunkService(self._processor)
            seed = self._base_seed(plan)
            self._workers = [
                Worker(options.context, number, count, service, self._dataset, seed, options.worker_init_fn)
                for number in range(count)
            ]
            self._workers_settings = self._settings()
        executor = BatchExecutor(
            plan,
            self._processor,
            self._options.delivery,
            allowed,
            self._stats,
            self._workers[:count],
            threads,
            prefetch_next_epoch,
        )
        self._executors.add(executor)
        self._threads.update(executor.threads)
        return executor

    def _settings(self) -> list[Any]:
        """What the user's code holds now. A wholly fused transform is watched by its `snapshot` instead."""
        processor = self._processor
        return settings_of([processor.collate_fn] if processor.samples.pickled else processor.user_code)

    def _base_seed(self, plan: BatchPlan) -> int:
        """The seed of worker 0.

        It is not drawn from torch's global generator, which would make training depend on `num_workers`.
        """
        generator = self._options.generator
        if generator is not None:
            return int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        return hash_of(plan.order.seed, plan.epoch, plan.rank, plan.ranks) >> 1

    @cached_property
    def _can_start_workers(self) -> bool:
        context, sent = self._options.context, (self._dataset, self._processor, self._options.worker_init_fn)
        user_code = self._processor.user_code
        return system.can_start(context, sent) and not forking.would_hang(context, user_code, WITHOUT_FORKING)

    def _choose_resources(self, plan: BatchPlan) -> tuple[budget.MemoryBudget, int, int]:
        """The budget of RAM, the number of workers, and the number of threads where there are no workers."""
        options, work = self._options, self._processor.workload
        workers, node = options.workers, node_of(plan.rank, plan.ranks)
        if workers and not self._can_start_workers:
            workers = 0
        inline = options.inline or (work.uses_global_generators and not workers)
        allowed = budget.MemoryBudget(
            plan.usual_batch_size,
            options.memory_limit,
            share=system.ram() // (2 * node.processes),
            most_ahead=0 if inline else budget.most_ahead(options.prefetch_factor, workers),
            pinned=options.delivery.gpu is not None,
            sample_bytes=work.sample_bytes,
        )
        allowed.check()
        if work.sample_bytes is not None and not work.releases_gil and (work.only_copies or not workers):
            allowed.bundle_small_batches(len(plan), work.stored_bytes)
        if work.only_copies:  # a worker helps only if the cost is in the calls, and it can take whole bundles
            workers = 0 if work.releases_gil else max(min(workers, allowed.ahead - 1), 0)
        cores = node.cores
        if work.gil_bound and not inline and min(workers, cores) <= _FUSING_THREADS:
            if workers > min(cores, _FUSING_THREADS):
                log.warning(
                    "num_workers=%d, but this rank has %d core(s), so threads take the workers' place.",
                    workers,
                    cores,
                )
            return allowed, 0, min(cores, _FUSING_THREADS)
        if workers or inline:
            return allowed, workers, 0
        return allowed, 0, min(max(cores, 2), _MOST_THREADS) if work.releases_gil else 1

    def _end_epoch(self, executor: BatchExecutor, plan: BatchPlan, prefetch_next_epoch: bool) -> None:
        """Take back an executor that has served its epoch's last batch."""
        if not prefetch_next_epoch or self._waiting or (self._workers and not self._options.persistent):
            self._drop(executor)
        else:
            self._waiting = executor, plan.following

    def _drop(self, executor: BatchExecutor, failed: bool = False) -> None:
        self._executors.discard(executor)
        executor.close()
        if failed or not (self._options.persistent or self._executors):
            self._stop_workers()

    def _stop_workers(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.close()

    def close(self) -> None:
        self._stop_workers()
        if self._is_live():
            for executor in list(self._executors):
                executor.close()
            # A thread that is inside torch when the interpreter exits would abort the process.
            deadline = time.monotonic() + _WINDING_DOWN
            for thread in set(self._threads) - {threading.current_thread()}:
                thread.join(max(deadline - time.monotonic(), 0))
        self._waiting = None
