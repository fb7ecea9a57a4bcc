"""One batch in the making, and both sides of asking a worker for a chunk of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamkit.augment.unscaled import Unscaled
from streamkit.order.sequence import Order
from streamkit.read.runtime.memory import BatchBlocks, BufferPool
from streamkit.read.runtime.planner import BatchRequest
from streamkit.read.runtime.workers import Worker
from streamkit.read.stages.batching import BatchProcessor, BatchResult
from streamkit.read.stages.fetch import Bytes
from streamkit.read.stages.pipeline import BatchChunk, ChunkResult
from streamkit.read.stages.spec import Path, value_or_none, with_value


class ChunkReply(NamedTuple):
    """A worker's note on the values that follow it: the direct `columns` and then the samples, or a batch."""

    result: ChunkResult
    columns: list[str]
    collated: bool
    counts: Counter[str]  # what the worker's cache did
    has_unscaled: bool


def _unscaled_in(sample: Any, processor: BatchProcessor) -> Iterator[tuple[Path, Unscaled]]:
    """The images in a sample that are still 8-bit pixels, with their paths."""
    for path in {transform.unscaled_at for transform in processor.samples.transforms}:
        value = path and value_or_none(sample, path)  # the path may be another stream's
        if path and isinstance(value, Unscaled):
            yield path, value


class ChunkService:
    """A worker's side: processes a chunk, and collates it too if it is a whole batch."""

    def __init__(self, processor: BatchProcessor) -> None:
        self._processor = processor
        self._pool: BufferPool | None = None

    def __call__(self, request: tuple[BatchChunk, bool]) -> tuple[ChunkReply, list[Any]]:
        (chunk, whole), processor = request, self._processor
        counts, rows = processor.samples.shards.counts, slice(0, len(chunk.samples))
        counts.clear()
        self._pool = self._pool or BufferPool()
        memory = BatchBlocks(rows.stop, self._pool, chunk.start, is_sent=not whole)
        result = processor.process(chunk, memory)
        self._pool.spare = sum(block.nbytes for block in memory.blocks.values())
        values = [*result.columns.values(), *result.samples]
        # Direct columns alone cost nothing to collate, and may be a bundle of batches.
        costly = bool(result.samples) or (processor.collate_fn is not None and bool(result.columns))
        collated = whole and costly and len(result.skipped) < rows.stop
        if collated:
            values = [processor.collate(result, rows, int(chunk.seeds[0]), memory)]
            result.stopwatch.lap("collate")
        has_unscaled = any(path for sample in result.samples for path, _ in _unscaled_in(sample, processor))
        note = replace(result, samples=[], columns={})
        return ChunkReply(note, [*result.columns], collated, counts, has_unscaled), values


class PendingBatch:
    """A batch, or a bundle of small ones, whose chunks are filled in any order by threads or workers."""

    def __init__(self, request: BatchRequest, processor: BatchProcessor, pool: BufferPool) -> None:
        self.request, self._processor = request, processor
        self.size = self.left = len(request.times)
        self.error: BaseException | None = None
        self._memory = BatchBlocks(self.size, pool)
        self._results: dict[int, ChunkResult] = {}
        self._collated: BatchResult | None = None

    def fill(self, rows: slice, worker: Worker | None) -> ChunkResult:
        """Make the chunk of these rows, in a worker or on the calling thread."""
        step = self.request.step
        chunk = BatchChunk.of(step, rows)
        if worker is None:
            result = self._processor.process(chunk, self._memory)
        else:
            result = self._ask(worker, chunk, rows)
        self._results[rows.start] = result
        return result

    def _ask(self, worker: Worker, chunk: BatchChunk, rows: slice) -> ChunkResult:
        """Have a worker make a chunk, and put its values in the batch's memory."""
        whole = len(chunk.samples) == self.size and len(self.request.steps) == 1
        reply, values = worker.ask((chunk, whole), partial(self._place, rows))
        self._processor.samples.shards.counts.update(reply.counts)
        result: ChunkResult = reply.result
        if reply.collated:
            self._collated = BatchResult(values[0], self.request.step, [*result.skipped.values()])
            return result
        result.columns = dict(zip(reply.columns, values, strict=False))
        result.samples = values[len(reply.columns) :]
        if reply.has_unscaled:
            for place, sample in enumerate(result.samples):
                for path, image in _unscaled_in(sample, self._processor):
                    row = self._memory.rows(rows.start + place, 1, path, image.nbytes)
                    result.samples[place] = with_value(sample, path, image.scaled_into(row))
        for name, column in result.columns.items():
            if isinstance(column, np.ndarray):
                target = self._memory.rows(rows.start, len(column), name, column.shape[1])
                if column.ctypes.data != target.ctypes.data:  # too small to have been sent apart
                    target[:] = column
        return result

    def _place(self, rows: slice, reply: ChunkReply, value: int, nth: int, size: int) -> Bytes:
        """Where an array from a worker lands: in its rows of a block, which is then the stacked column."""
        if reply.collated:
            return self._memory.take(size)
        if value < len(reply.columns):
            count = rows.stop - rows.start
            return self._memory.rows(rows.start, count, reply.columns[value], size // count).reshape(-1)
        if reply.has_unscaled:
            return np.empty(size, np.uint8)
        return self._memory.rows(rows.start + value - len(reply.columns), 1, nth, size).reshape(-1)

    def batches(self, order: Order) -> Iterator[BatchResult]:
        """The collated batches. Call it once every chunk is filled."""
        if self._collated:
            return iter([self._collated])
        results = [self._results[start] for start in sorted(self._results)]
        return self._processor.batches(self.request.steps, results, self._memory, order, self.request.epoch)
