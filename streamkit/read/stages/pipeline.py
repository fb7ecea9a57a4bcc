"""The first three stages in turn: each sample of a chunk is fetched, decoded and transformed."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from streamkit.augment import CompiledTransform
from streamkit.cache.reader import ShardReader, cells_of
from streamkit.errors import SampleError, StreamkitError
from streamkit.mds.kinds import UNKNOWN, Kind
from streamkit.mds.meaning import Meaning
from streamkit.media.files import check_paged
from streamkit.order.hashing import Hashes, Ints
from streamkit.order.plan import Step
from streamkit.order.sequence import Order
from streamkit.read.loader.stats import Stopwatch
from streamkit.read.stages.aligned.buckets import BucketFit
from streamkit.read.stages.aligned.recipes import UnalignedError
from streamkit.read.stages.collate import BatchMemory, weigh
from streamkit.read.stages.decode import decode_sample, with_settled_photos
from streamkit.read.stages.fetch import Columns, StoredSample, fetch_whole
from streamkit.read.stages.seeding import PrivateSeeder, Seeder
from streamkit.read.stages.spec import Path, SampleSpec, is_within, value_at
from streamkit.read.stages.transform import BatchRow, Chains, SampleTransform, functions_in

_ABOUT_CHANNELS = re.compile("broadcast|must match the size|channels")
_MOST_STAND_INS = 100


class BatchChunk(NamedTuple):
    """Consecutive samples of a batch, which one thread or worker takes on."""

    samples: Ints
    seeds: Hashes
    start: int = 0  # the place of the first in its batch
    variants: Ints | None = None

    @staticmethod
    def of(step: Step, rows: slice = slice(0, None)) -> BatchChunk:
        variants = None if step.variants is None else step.variants[rows]
        return BatchChunk(step.samples[rows], step.seeds[rows], rows.start, variants)


@dataclass
class ChunkResult:
    """A chunk, or all of a batch's chunks joined, ready to be collated."""

    #: Each sample that was not skipped, without its direct columns. Empty if there are no others.
    samples: list[Any] = field(default_factory=list)
    columns: Columns = field(default_factory=dict)
    #: Where every sample still holds, untouched, a field that its schema does not let a batch stack.
    ragged: set[Path] | None = None
    #: For each sample left out: its place in the batch, and why.
    skipped: dict[int, str] = field(default_factory=dict)
    #: Whether the batch must be read again sample by sample, because a layout was not as promised.
    mismatched: bool = False
    sample_bytes: int | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def keep_ragged(self, paths: set[Path] | None) -> None:
        """Narrow `ragged` to the paths that are also among these."""
        if paths is not None:
            self.ragged = paths if self.ragged is None else self.ragged & paths

    @staticmethod
    def join(results: Sequence[ChunkResult], memory: BatchMemory) -> ChunkResult:
        if any(result.mismatched for result in results):
            return ChunkResult(mismatched=True)
        joined = ChunkResult()
        for result in results:
            joined.samples += result.samples
            joined.skipped |= result.skipped
            joined.keep_ragged(result.ragged)
        for name, rows in results[0].columns.items():
            texts = chain.from_iterable(result.columns[name] for result in results)
            joined.columns[name] = list(texts) if isinstance(rows, list) else memory.blocks[name]
        return joined


@dataclass(eq=False)
class SampleProcessor:
    """Fetches, decodes and transforms a dataset's samples, and names the one that fails."""

    shards: ShardReader
    specs: Sequence[SampleSpec]  # by stream
    chains: Chains
    skip: bool
    #: The `__getitem__` of a subclass that has its own.
    custom: Callable[[int], Any] | None = None
    #: For a `snapshot`: the pickle that its transforms were loaded from.
    pickled: bytes | None = None
    #: For `ByAspect`: what brings each sample to its batch's shape, before the transform.
    fit: BucketFit | None = None

    def __post_init__(self) -> None:
        self.transforms = list(map(SampleTransform, self.chains, self.specs))
        self.functions: list[Any] = functions_in(*chain.from_iterable(self.chains))
        #: The paths that a transform of any stream sees, or that a mix renumbers.
        self.touched = {
            path for transform in self.transforms for path in transform.paths + transform.also_changed
        }
        self.runs_user_code = bool(self.custom or self.touched)
        self.touched |= {path for spec in self.specs for path in spec.renumbered}
        self.touched |= self.fit.paths if self.fit else set()
        self._snapshot: SampleProcessor | None = None

    def snapshot(self) -> SampleProcessor:
        """Itself; or, if the transforms are wholly fused, a processor that threads can run ahead of time.

        That one has a copy of them, which runs on generators of its own. It is replaced whenever the user has
        changed the originals.
        """
        fused = all(isinstance(f, CompiledTransform) and f.thread_safe for f in self.functions)
        if self.custom or not self.functions or not fused or any(t.aligns for t in self.transforms):
            return self
        try:
            pickled = pickle.dumps(self.chains)
        except (pickle.PicklingError, AttributeError, TypeError):
            return self
        if self._snapshot is None or pickled != self._snapshot.pickled:
            self._snapshot = replace(self, chains=pickle.loads(pickled), pickled=pickled)
            for function in self._snapshot.functions:
                function.freeze()
        return self._snapshot

    def served_meaning(self, through_a_function: bool = False) -> Meaning:
        """The kinds of the columns that are read, less the boxes and labels that a function may change."""
        kinds = dict[str, Kind]()
        for spec, transform in zip(self.specs, self.transforms, strict=True):
            free = [()] if through_a_function or self.custom else transform.free
            for path, column in spec.fields:
                kind, is_seen = spec.kinds.get(path, UNKNOWN), is_within(path, free)
                if kind != UNKNOWN and not (is_seen and (kind.is_numbered or kind.name == "boxes")):
                    kinds[column.name] = kind
        return Meaning(kinds, self.specs[-1].meaning.classes)

    @cached_property
    def seeder(self) -> Seeder:
        return Seeder(*self.functions, self.custom)

    def get(self, number: int, variant: int = 0) -> Any:
        """One sample, on the caller's own random numbers."""
        stored = StoredSample(
            number, self.shards.stream_of(number), *self.shards.read_by_number(number, variant)
        )
        seeder = self.seeder
        if not self.transforms[stored.stream].shares_draws:
            return self._transform(stored, self._decode(stored), seeder)
        seeder.search(if_any_is_kept=not self.custom)  # no epoch begins here, to say when one may be new
        finds, sample = seeder.finds, self._transform(stored, self._decode(stored), seeder)
        seeder.search()
        return sample if seeder.finds == finds else self._transform(stored, self._decode(stored), seeder)

    def process(
        self,
        chunk: BatchChunk,
        memory: BatchMemory | None = None,
        fetch: Callable[[], Iterable[StoredSample]] | None = None,
        again: bool = False,
    ) -> ChunkResult:
        """Make a chunk's samples, each under its own seed. They are read whole, unless by `fetch`."""
        result, seeded = ChunkResult(), self.runs_user_code
        fetch = fetch or partial(fetch_whole, self.shards, chunk.samples, chunk.variants)
        items: Iterable[Any] = chunk.samples.tolist() if self.custom else fetch()
        seeder = PrivateSeeder() if self.pickled else self.seeder
        with seeder.preserved() if seeded else nullcontext():
            finds = seeder.finds
            for place, item in enumerate(items):
                result.stopwatch.lap("fetch")
                if seeded:
                    seeder.seed(int(chunk.seeds[place]))
                batch_row = BatchRow(memory, chunk.start + place) if memory else None
                variant = 0 if chunk.variants is None else int(chunk.variants[place])
                try:
                    sample = (
                        self._custom(item)
                        if self.custom
                        else self._make(item, variant, result, seeder, batch_row)
                    )
                    result.samples.append(sample)
                except SampleError as error:
                    if not self.skip:
                        raise
                    result.skipped[chunk.start + place] = str(error)
                seeder.search()
                if seeder.finds != finds and not again:  # the transform has just made a generator, unseeded
                    return self.process(chunk, memory, fetch, again=True)
                result.stopwatch.lap("transform")
        result.stopwatch.lap("fetch")
        result.sample_bytes = weigh(result.samples[0]) if result.samples else None
        return result

    def stand_in(self, order: Order, epoch: int, step: Step) -> ChunkResult:
        """The next good sample, for where skipping would leave a rank with fewer steps than the others."""
        variants = None if step.variants is None else step.variants[:1]
        positions = (step.positions[-1] + 1 + np.arange(min(_MOST_STAND_INS, order.total))) % order.total
        samples, seeds = order.samples(epoch, positions), order.seeds(epoch, positions)
        for place in range(len(positions)):
            result = self.process(
                BatchChunk(samples[place : place + 1], seeds[place : place + 1], 0, variants)
            )
            if result.samples:
                return result
        raise SampleError(
            f"{len(positions)} samples in a row failed, too many for on_error='skip'. {result.skipped[0]}"
        )

    def _make(
        self,
        stored: StoredSample,
        variant: int,
        result: ChunkResult,
        seeder: Seeder,
        batch_row: BatchRow | None,
    ) -> Any:
        """Decode and transform one sample, and note in `result` which of its fields stay ragged."""
        # A transform may ask Pillow for less than the whole image.
        sample = self._decode(stored, lazily=self.runs_user_code or bool(self.fit))
        ragged = [(final, value_at(sample, path)) for path, final in self.specs[stored.stream].ragged]
        result.stopwatch.lap("decode")
        sample = self._transform(stored, sample, seeder, batch_row, variant)
        if result.ragged is None or result.ragged:
            per_box = self.transforms[stored.stream].per_box  # whose lengths may differ in the next batch
            per_box = per_box | self.fit.per_box if self.fit else per_box
            result.keep_ragged({path for path, value in ragged if _holds(sample, path, value)} | per_box)
        return sample

    def _decode(self, stored: StoredSample, lazily: bool = True) -> Any:
        try:
            spec = self.specs[stored.stream]
            if spec.unsettled:
                stored = with_settled_photos(spec, stored, partial(self._whole, stored))
            return decode_sample(spec, stored, lazily)
        except Exception as error:
            raise self._failure(stored.number, "decoded", error, stored.data) from error

    def _whole(self, stored: StoredSample) -> StoredSample:
        if isinstance(stored.data, bytes):
            return stored
        return next(fetch_whole(self.shards, np.array([stored.number])))

    def _transform(
        self,
        stored: StoredSample,
        sample: Any,
        seeder: Seeder,
        batch_row: BatchRow | None = None,
        variant: int = 0,
    ) -> Any:
        spec, transform = self.specs[stored.stream], self.transforms[stored.stream]
        images = [value_at(sample, path) for path in spec.lazy_images] if transform.paths else []
        try:
            if self.fit:
                sample = self.fit(sample, stored.stream, variant, seeder)
            sample = transform(sample, seeder, batch_row)
            for image in images:
                check_paged(image)
            return spec.finish(sample)
        except UnalignedError:
            raise
        except Exception as error:
            hint = self._mode_hint(stored) if _ABOUT_CHANNELS.search(str(error)) else ""
            raise self._failure(stored.number, "transformed", error, stored.data, hint) from error

    def _mode_hint(self, stored: StoredSample) -> str:
        """Advice for a sample whose image is not RGB, or nothing.

        Most sets of photos have a few grey ones, on which a recipe for RGB fails with an obscure error.
        """
        sample = self._decode(stored)  # again, since the transform may have changed the first
        spec = self.specs[stored.stream]
        images = [value_at(sample, path) for path in spec.lazy_images]
        modes = [image.mode for image in images if isinstance(image, Image.Image)]
        if not modes or "RGB" in modes:  # the others are then masks
            return ""
        return f" Its image has mode {modes[0]}: for RGB, begin the transform with torchvision's v2.RGB()."

    def _custom(self, number: int) -> Any:
        assert self.custom is not None
        try:
            return self.custom(number)
        except StreamkitError:
            raise
        except Exception as error:
            raise self._failure(number, "made by __getitem__", error) from error

    def _failure(
        self, number: int, stage: str, error: Exception, data: Any = None, hint: str = ""
    ) -> SampleError:
        """The error that names a sample, by its number, key and place, and the stage that it failed in."""
        decoder, key = self.specs[self.shards.stream_of(number)].decoder, ""
        with suppress(Exception):  # it has no key, or is too broken to tell
            data = data if isinstance(data, bytes) else self.shards.read_by_number(number).data
            cells = cells_of(decoder, data)
            key = f"key {decoder.codecs['key'].decode(cells['key'])!r}, "
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        remedy = "" if self.skip else " Mend the sample or the code, or pass on_error='skip'."
        return SampleError(
            f"Sample {number} ({key}{self.shards.describe(number)}) cannot be {stage}: {cause}.{hint}{remedy}"
        )


def _holds(sample: Any, path: Path, value: Any) -> bool:
    """Whether a transformed sample still has this very value at `path`."""
    try:
        for key in path:
            if not isinstance(sample, Mapping | tuple | list):
                return sample is None
            sample = sample[key]  # type: ignore[index]
    except (LookupError, TypeError):
        return False
    return sample is value
