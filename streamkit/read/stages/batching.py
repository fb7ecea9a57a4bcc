"""A loader's batches: direct columns read into place, `pipeline` for the others, and then collation."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any, NamedTuple

from streamkit.order.hashing import hash_of
from streamkit.order.plan import Step
from streamkit.order.sequence import Order
from streamkit.read.stages.collate import BatchMemory, Collator
from streamkit.read.stages.decode import decode_column
from streamkit.read.stages.fetch import (
    SMALL_SAMPLE,
    ColumnReader,
    LayoutMismatch,
    StoredColumn,
)
from streamkit.read.stages.packs import PackReader, with_boundaries
from streamkit.read.stages.padding import Padding, with_lengths
from streamkit.read.stages.pipeline import BatchChunk, ChunkResult, SampleProcessor
from streamkit.read.stages.seeding import Seeder
from streamkit.read.stages.spec import STREAM, Path, value_at, with_value


def as_list(samples: list[Any]) -> list[Any]:
    """The `collate_fn` of a reader that takes samples one by one. Each then has memory of its own."""
    return samples


@dataclass
class BatchResult:
    """A collated batch."""

    value: Any
    step: Step
    skipped: list[str]
    exact: bool = True  # False once a subclass's own `__iter__` has joined, split or dropped samples

    @property
    def counted(self) -> int:
        """How many of its first rows are samples in their own right, and not repeats or stand-ins."""
        return max(len(self.step.samples) - self.step.repeats - len(self.skipped), 0)

    def pop(self) -> Any:
        """The value, which this then no longer keeps alive."""
        value, self.value = self.value, None
        return value


class Workload(NamedTuple):
    """What the runtime needs to know about a dataset's work, to choose where it runs."""

    stored_bytes: int  # of a sample
    sample_bytes: int | None  # in a batch; known beforehand only if every column is direct
    uses_global_generators: bool  # so it cannot run on a thread beside the training loop
    releases_gil: bool  # for most of its time, so several threads help
    only_copies: bool  # so a worker would add a copy and save nothing
    gil_bound: bool  # it needs the GIL between short calls, so only a few threads gain anything


@dataclass(frozen=True)
class BatchProcessor:
    """Makes one loader's batches: `process` each chunk, and then collate them as `batches`."""

    samples: SampleProcessor
    collate_fn: Callable[[list[Any]], Any] | None = None
    padding: Padding = field(default_factory=Padding)
    #: Whether other samples of a batch take the places of those that were skipped.
    whole: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchProcessor, (self.samples, self.collate_fn, self.padding, self.whole)

    @property
    def user_code(self) -> list[Any]:
        return [*self.samples.functions, self.samples.custom, self.collate_fn]

    @cached_property
    def _collate_seeder(self) -> Seeder:
        return Seeder(self.collate_fn)

    def begin_epoch(self) -> None:
        self.samples.seeder.search_again()
        self._collate_seeder.search_again()

    @property
    def _is_packed(self) -> bool:
        return isinstance(self.samples.shards, PackReader)

    @cached_property
    def _reader(self) -> ColumnReader | None:
        """What reads the samples column by column, or None if they must be read whole."""
        samples, (first, *others) = self.samples, self.samples.specs
        by_sample = (
            samples.custom or self.collate_fn is as_list or (STREAM,) in samples.touched or self._is_packed
        )
        layers = [
            [(index.schema, index.shapes, fields) for index, fields in own] for own in samples.shards.layers
        ]
        if (
            by_sample
            or any(other.layout != first.layout for other in others)
            or any(own != layers[0] for own in layers)
        ):
            return None
        return ColumnReader(samples.shards, first, samples.touched)

    @cached_property
    def _direct(self) -> list[StoredColumn]:
        """The columns that go straight into a batch. The names of the samples' streams can be one."""
        if self._reader is None:
            return []
        spec = self.samples.specs[0]
        if not spec.constants or self._reader.decoded:
            return self._reader.direct
        return [*self._reader.direct, StoredColumn(STREAM, None, [spec.final((STREAM,))], text=str)]

    @cached_property
    def _padding(self) -> Padding:
        """The loader's padding, less the direct columns.

        A direct column has one shape, so it is left as it is however a batch was read.
        """
        unpadded = {path: None for column in self._direct for path in column.paths}
        return replace(self.padding, fills={**self.padding.fills, **unpadded})

    @cached_property
    def workload(self) -> Workload:
        reader, stored = self._reader, self.samples.shards.sample_bytes
        large = stored >= SMALL_SAMPLE and not self._is_packed
        images = any(spec.images for spec in self.samples.specs)
        all_direct = reader is not None and not reader.decoded
        mostly_direct = reader is not None and large and not images and 2 * reader.direct_bytes >= stored
        user_code, fused = self.samples.runs_user_code, self.samples.pickled is not None
        # No kernel takes several columns at once, so threads would queue for the GIL in torchvision's code.
        several = () in self.samples.touched and len(self.samples.specs[0].fields) > 1
        return Workload(
            stored_bytes=stored,
            sample_bytes=reader.direct_bytes if reader and all_direct else None,
            uses_global_generators=user_code and not fused,
            releases_gil=large or images,
            only_copies=(all_direct or mostly_direct) and not user_code and self.collate_fn is None,
            gil_bound=fused and not several and large and not images and self.collate_fn is None,
        )

    def process(self, chunk: BatchChunk, memory: BatchMemory) -> ChunkResult:
        """Fetch, decode and transform, as far as can be straight into the batch's `memory`."""
        if self._reader is None:
            return self.samples.process(chunk, None if self.collate_fn is as_list else memory)
        columns = self._reader.allocate(
            len(chunk.samples), partial(memory.rows, chunk.start, len(chunk.samples))
        )
        try:
            result = self.samples.process(chunk, memory, partial(self._reader.fetch, chunk.samples, columns))
        except LayoutMismatch:
            return ChunkResult(mismatched=True)
        if len(columns) < len(self._direct):
            shards, specs = self.samples.shards, self.samples.specs
            streams = shards.streams[shards.locate(chunk.samples)[0]]
            columns[STREAM] = [specs[stream].constants[STREAM] for stream in streams.tolist()]
        result.columns = columns
        if result.sample_bytes is not None:
            result.sample_bytes += self._reader.direct_bytes
        return result

    def batches(
        self,
        steps: Sequence[Step],
        results: Sequence[ChunkResult],
        memory: BatchMemory,
        order: Order,
        epoch: int,
    ) -> Iterator[BatchResult]:
        """Collate chunks into a batch for each of the `steps` that they cover."""
        joined, stop = ChunkResult.join(results, memory), 0
        for step in steps:
            rows = slice(stop, stop + len(step.samples))
            stop = rows.stop
            result = self.samples.process(BatchChunk.of(step)) if joined.mismatched else joined
            skipped = list(result.skipped.values())
            if len(skipped) == len(step.samples):
                result = self.samples.stand_in(order, epoch, step)
            yield BatchResult(self.collate(result, rows, int(step.seeds[0]), memory), step, skipped)

    def collate(self, result: ChunkResult, rows: slice, seed: int, memory: BatchMemory | None) -> Any:
        """One batch, of the samples in `result` and the `rows` of its direct columns."""
        spec, samples, size = self.samples.specs[0], result.samples, rows.stop - rows.start
        if self.whole and 0 < len(samples) < size:
            samples = [*samples, *map(copy.copy, islice(cycle(samples), size - len(samples)))]
        if self.collate_fn is as_list:
            return samples
        direct = self._direct_values(result, rows)
        if self.collate_fn is None:
            collator = Collator(result.ragged or (), self._padding, spec.images, memory)
            batch = collator(samples) if samples else spec.blank()
            for path, column in direct.items():
                batch = with_value(batch, path, column)
            if self._is_packed:
                return with_boundaries(batch)
            return batch if self.padding.length_axes is None else self._with_lengths(batch, collator)
        samples = samples or [spec.blank() for _ in range(size)]
        for path, column in direct.items():
            samples = [with_value(sample, path, value) for sample, value in zip(samples, column, strict=True)]
        with self._collate_seeder.preserved():
            self._collate_seeder.seed(hash_of(seed))
            batch = self.collate_fn(samples)
        return with_boundaries(batch) if self._is_packed else batch

    def _with_lengths(self, batch: Any, collator: Collator) -> Any:
        """The batch with the lengths of its padded columns.

        A direct column gets lengths only if the user named it.
        """
        unpadded = dict(collator.unpadded)
        for path in (path for column in self._direct for path in column.paths):
            values = value_at(batch, path)
            if self.padding.names(path) and getattr(values, "ndim", 0) > 1:
                unpadded[path] = [values.shape[1:]] * len(values), False
        return with_lengths(batch, {path: self.padding.lengths(path, *had) for path, had in unpadded.items()})

    def _direct_values(self, result: ChunkResult, rows: slice) -> dict[Path, Any]:
        """These rows of each direct column, by path, without the samples that were skipped."""
        if not result.columns:
            return {}
        values: dict[Path, Any] = {}
        for column in self._direct:
            stored = result.columns[column.name][rows]
            if result.skipped:
                kept = [place for place in range(len(stored)) if place not in result.skipped]
                kept = list(islice(cycle(kept), len(stored))) if self.whole else kept
                stored = stored[kept] if column.layout else [stored[place] for place in kept]
            values |= dict.fromkeys(column.paths, decode_column(column, stored, self.collate_fn is None))
        return values
