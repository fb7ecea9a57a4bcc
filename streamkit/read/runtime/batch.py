"""One batch in the making, and both sides of asking a worker for a chunk of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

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


def _last_images(sample: Any, processor: BatchProcessor) -> Iterator[tuple[Path, Any]]:
    """A sample's values in the places where an image may still be 8-bit pixels, with their paths."""
    for path in {transform.unscaled_at for transform in processor.samples.transforms}:
        if path:
            yield path, value_or_none(sample, path)  # the path may be another stream's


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
        images = (image for sample in result.samples for _, image in _last_images(sample, processor))
        has_unscaled = any(isinstance(image, Unscaled) for image in images)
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
            result.samples = [self._scaled(s, row) for row, s in enumerate(result.samples, rows.start)]
        for name, column in result.columns.items():
            if isinstance(column, np.ndarray):
                target = self._memory.rows(rows.start, len(column), name, column.shape[1])
                if column.ctypes.data != target.ctypes.data:  # too small to have been sent apart
                    target[:] = column
        return result

    def _scaled(self, sample: Any, row: int) -> Any:
        """The sample with its last image in the batch's memory, also if a step such as erasing scaled it."""
        for path, image in _last_images(sample, self._processor):
            if isinstance(image, Unscaled):
                image = image.scaled_into(self._memory.rows(row, 1, path, image.nbytes))
            elif type(image) is torch.Tensor and image.dtype == torch.float32 and not image.requires_grad:
                planes = self._memory.rows(row, 1, path, image.nbytes).view(np.float32).reshape(image.shape)
                planes[...] = image.numpy()
                image = torch.from_numpy(planes)
            else:
                continue
            sample = with_value(sample, path, image)
        return sample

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
