"""`StreamingDataLoader`."""

import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, default_convert

from streamkit import system
from streamkit.errors import ConfigError
from streamkit.order.grouping.plan import Grouping
from streamkit.order.grouping.rules import UnevenRule
from streamkit.order.passes import Position
from streamkit.order.plan import BatchPlan
from streamkit.read.dataset.dataset import StreamingDataset, has_own_iter
from streamkit.read.dataset.indexing import PackedRow
from streamkit.read.loader.agreement import in_agreement
from streamkit.read.loader.batch_by import BatchBy
from streamkit.read.loader.cursor import Cursor, Phase
from streamkit.read.loader.epoch import warn_of_uneven_end, without_repeats
from streamkit.read.loader.items import item_batches
from streamkit.read.loader.stats import LoaderStats, StatsRecorder
from streamkit.read.loader.world import World
from streamkit.read.runtime.lifecycle import LoaderRuntime, RuntimeOptions
from streamkit.read.stages.batching import BatchProcessor, BatchResult, as_list
from streamkit.read.stages.collate import collate, foreign_as_tensor
from streamkit.read.stages.deliver import Delivery, check_batch_format, map_leaves, parse_device
from streamkit.read.stages.padding import Pad, Padding, PadLengths
from streamkit.read.trainers import Purpose, purpose_of, running
from streamkit.units import parse_size, whole_number


@dataclass(frozen=True)
class _Unbatched:
    """The `collate_fn` for batch_size=None, under which samples come one by one."""

    convert: Callable[[Any], Any] | None

    def __call__(self, samples: list[Any]) -> Any:
        if self.convert:
            return self.convert(samples[0])
        return default_convert(map_leaves(samples[0], foreign_as_tensor))


#: Stands for any whole epoch. It is never the shorter one that a resume after an append finishes.
_USUAL_EPOCH = Position(-1)


class _EpochSampler:
    """Stands where a loop that was written for a `DistributedSampler` calls `set_epoch`."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)  # as torch's sampler for iterable datasets does

    def set_epoch(self, epoch: int) -> None:
        # These count from 0 after every resume, or have a callback that knows better.
        if not running("lightning.", "lightning_fabric.", "pytorch_lightning.", "keras."):
            self._cursor.current().set_epoch(epoch)


class StreamingDataLoader(DataLoader[Any]):
    """Batches of a `StreamingDataset`, in one order on any number of ranks and workers.

    It takes `DataLoader`'s arguments, and:

    Args:
        batch_size: Per rank.
        shuffle: Left out, the dataset decides.
        num_workers: Processes that share the work of each batch. Threads take their place where that is
            faster: for large samples with no transform, and at times for one that is wholly fused.
        persistent_workers: Workers last, and work on into the next epoch, unless this is False.
        prefetch_factor: At most so many batches per worker are made ahead, as far as `memory_limit` allows.
        memory_limit: The most RAM for batches on this rank. By default, five batches or 16MB.
        pad: Pad ragged tensors, lists and images to the batch's largest: True (with zeros), a value to pad
            with, or a dict of values by column.
        pad_lengths: Add `<column>_length` for each padded column: the size of each sample's first axis, or
            each image's height and width. A dict chooses another axis by column.
        batch_by: Which samples share a batch: `ByLength`, `ByAspect` or `ByValue`.
        device: Where to deliver the batches. A GPU's are pinned and copied on a side stream, one batch ahead.
        batch_transform: A function of each whole batch, once it is on `device`. Its random numbers follow
            the batch's position, so a resume is exact.
        batch_format: "numpy" gives arrays in place of tensors, on the same memory.

    Example:
        >>> loader = StreamingDataLoader(dataset, batch_size=256, num_workers=4)
        >>> for batch in loader:
        ...     state = loader.state_dict()  # `load_state_dict(state)` goes on from the next batch
    """

    dataset: StreamingDataset
    #: Whether to work on into the next epoch as one ends. A loop that knows its last epoch can turn it off.
    prefetch_next_epoch = True

    # For the front ends.
    #: Whether every iteration is an evaluation, whoever asks for it.
    evaluates = False
    #: This process's share of each step, where a trainer knows better than the dataset.
    given_share: World | None = None
    #: Gives a context that lasts for each iteration.
    iteration_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    #: While the loop has a batch: which samples it has, and how many of them count.
    current_batch: BatchResult | None = None
    #: Has Accelerate's `save_state` and `load_state` take the loader's state along.
    use_stateful_dataloader = True

    def __init__(
        self,
        dataset: StreamingDataset,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = True,
        pin_memory_device: str = "",
        in_order: bool = True,
        memory_limit: int | str | None = None,
        pad: Pad = False,
        pad_lengths: PadLengths = False,
        batch_by: BatchBy | None = None,
        device: str | int | torch.device | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        batch_format: Literal["torch", "numpy"] = "torch",
    ) -> None:
        if not isinstance(dataset, StreamingDataset):
            raise ConfigError(
                f"StreamingDataLoader takes a StreamingDataset, not a {type(dataset).__name__}. For part "
                "of one use its own `random_split`, `filter` or `subset`; for several, `streams`."
            )
        if batch_sampler is not None or not (sampler is None or isinstance(sampler, _EpochSampler)):
            raise ConfigError(
                "StreamingDataLoader takes no sampler: it shuffles and divides among ranks by itself. "
                "To choose samples, use the dataset's `subset`, `filter`, `balanced` or `weighted`. To "
                "group them, use `batch_by`."
            )
        workers = whole_number(num_workers, "num_workers")
        if prefetch_factor is not None:
            whole_number(prefetch_factor, "prefetch_factor", 1)
        super().__init__(
            dataset,
            None if batch_size is None else whole_number(batch_size, "batch_size", 1),
            num_workers=workers,
            collate_fn=collate_fn or collate,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context if workers else None,
            generator=generator,
            prefetch_factor=prefetch_factor if workers else None,
            persistent_workers=persistent_workers and workers > 0,
        )
        self.pin_memory_device, self.in_order, self.pad = pin_memory_device, in_order, pad
        if batch_transform is not None and not callable(batch_transform):
            raise ConfigError("`batch_transform` must be a function that takes a batch and returns one.")
        self.device, self.batch_transform = None if device is None else parse_device(device), batch_transform
        check_batch_format(batch_format, self.device)
        self.batch_format = batch_format
        self.memory_limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
        self.pad_lengths = pad_lengths
        self.padding()  # raises now what it would raise later
        description, leader = dataset.data_description, dataset.data_cursor
        self.batch_by, shuffle = batch_by, None if shuffle is None else bool(shuffle)
        self._cursor = Cursor(description, leader.history, leader, shuffle, self._grouping())
        self._samples = batch_by.processor(description.processor) if batch_by else description.processor
        self._stats = StatsRecorder(description.processor.shards.link)
        self._runtime: LoaderRuntime | None = None
        object.__setattr__(self, "sampler", _EpochSampler(self._cursor))  # `DataLoader` forbids assignment

    def _grouping(self) -> Grouping | None:
        """The rule that `batch_by` comes to for this dataset, if it is given."""
        if self.batch_by is None:
            return None
        if not isinstance(self.batch_by, BatchBy):
            raise ConfigError(
                f"batch_by={self.batch_by!r:.100} is not understood. Give a ByLength, a ByAspect or a "
                "ByValue."
            )
        if not self.batch_size or has_own_iter(self.dataset):
            raise ConfigError("`batch_by` needs a `batch_size`, and a dataset with no `__iter__` of its own.")
        self.dataset.data_description.refuse_if_packed()
        return Grouping(self.batch_by.rule(self.dataset.data_description, self.batch_size))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_runtime": None, "_iterator": None, "_finalizer": None}

    @property
    def shuffle(self) -> bool:
        """Whether each epoch has an order of its own. It cannot be assigned."""
        return self.cursor.order.shuffle

    @property
    def cursor(self) -> Cursor:
        """Where the loader stands, after any calls that were made on its dataset."""
        return self._cursor.current()

    def padding(self) -> Padding:
        """What `pad` and `pad_lengths` ask for. Raises ConfigError if they do not fit."""
        processor = self.dataset.data_description.processor
        adds_columns = processor.runs_user_code or has_own_iter(self.dataset)
        padding = Padding.of(self.pad, self.pad_lengths, processor.specs[0], adds_columns)
        if (padding.fills and self.collate_fn is not collate) or (self.pad_lengths and not self.batch_size):
            raise ConfigError(
                "`pad` and `pad_lengths` need the default collation: a `batch_size`, and no `collate_fn`."
            )
        return padding

    def plan(self, position: Position, cursor: Cursor | None = None) -> BatchPlan:
        """This rank's steps from a position on."""
        share = self._share()
        # A subclass's items are cut into batches of one size, so its ranks cannot borrow samples.
        ending: Any = "repeat" if has_own_iter(self.dataset) else "borrow"
        ending = "drop" if self.drop_last else ending
        return (cursor or self.cursor).plan(position, share.rank, share.size, self.batch_size or 1, ending)

    def _share(self) -> World:
        """This process among those that read different samples."""
        return self.given_share or self.dataset.data_description.share()

    def _purpose(self) -> Purpose:
        purpose = purpose_of(self)
        return Purpose.EVALUATION if self.evaluates else purpose

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same number on every rank."""
        return len(self.plan(_USUAL_EPOCH, self._cursor.used_for(self._purpose())))

    @property
    def total_batch_size(self) -> int:
        """The samples in a step, over all ranks."""
        return (self.batch_size or 1) * self._share().size

    @property
    def total_dataset_length(self) -> int:
        """The samples in an epoch, over all ranks."""
        return self._cursor.used_for(self._purpose()).order.total

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate's `prepare` asks this first, and keeps a loader that says yes."""
        purpose_of(self)
        return self.iteration_context is not nullcontext

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        """It is true by then."""

    @DataLoader.multiprocessing_context.getter  # type: ignore[attr-defined,untyped-decorator]
    def multiprocessing_context(self) -> Any:
        """A library that reads this may be about to put a plain `DataLoader` in our place."""
        purpose_of(self)
        return super().multiprocessing_context

    @property
    def batches_left(self) -> int:
        """The batches still to come in the epoch that the loader is in, or that a loaded state resumes."""
        return len(self.plan(self.cursor.consumed))

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A state just loaded for that epoch keeps its position."""
        self.cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Plain values that say how far all ranks have come. Any rank's serves every rank."""
        return self.cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration go on from `state`, with any number of ranks and workers."""
        self.cursor.load(state)

    def skip(self, steps: int) -> None:
        """Step over the next so many batches without reading them, also within a loop. Call it on every rank.

        Example:
            >>> loader.load_state_dict(before_the_spike)
            >>> loader.skip(200)
        """
        cursor = self.cursor
        if not len(self) or not cursor.is_exact or (cursor.reads_ahead and cursor.phase is Phase.BEGUN):
            raise ConfigError(
                "`skip` cannot tell which batches come next: the epoch is empty, a subclass's own `__iter__` "
                "has regrouped its samples, or Keras has read ahead. Call it before the loop begins."
            )
        if whole_number(steps, "steps"):
            plan = self.plan(cursor.position)
            position = plan.after(int(steps))
            cursor.follow(plan if position.epoch == plan.epoch else self.plan(Position(position.epoch)))
            cursor.skip(position)

    def samples_at(self, step: int, epoch: int = 0) -> list[int]:
        """The samples of a step on all ranks together, as numbers for `dataset[i]`. It reads none of them.

        Args:
            step: Counted from 0 at the start of `epoch`, and on through the epochs after it.
            epoch: The epoch in which the count begins.

        Example:
            >>> suspects = dataset[loader.samples_at(1234)]
        """
        cursor, whole = self.cursor, self.plan(_USUAL_EPOCH)
        step, plan = whole_number(step, "step"), self.plan(Position(whole_number(epoch, "epoch")))
        if step >= len(plan):
            epochs, step = divmod(step - len(plan), len(whole) or 1)
            plan = self.plan(Position(plan.epoch + 1 + epochs))
        # After a resume with another batch size, the steps are cut from the resumed position on.
        resumed = self.plan(cursor.start)
        if resumed.epoch == plan.epoch and step >= len(plan) - len(resumed):
            plan, step = resumed, step - (len(plan) - len(resumed))
        positions = plan.positions_of(step)
        if not len(whole) or (plan.epoch, positions.min()) < plan.order.passes.since:
            raise ConfigError(
                "The loader has no such step: its epochs are empty, or the step lies before the mix last "
                "changed. Ask a loader of the mix as it was then."
            )
        rows: list[int] = cursor.description.rows_of(plan.order.samples(plan.epoch, positions)).tolist()
        variants = plan.order.variants(plan.epoch, positions)
        if variants is None:
            return rows
        return list(map(PackedRow.of, rows, variants.tolist()))

    def to_tf_dataset(self, specs: Mapping[Any, Any] | None = None) -> Any:
        """These batches as a `tf.data.Dataset`, each pass over which is the loader's next epoch.

        One batch is read to learn the signature. Text becomes `tf.string`, and a ragged column a
        `tf.RaggedTensor`.

        Args:
            specs: By column, a `tf.TensorSpec` or `tf.RaggedTensorSpec` in place of the one that is inferred.

        Example:
            >>> model.fit(loader.to_tf_dataset(), epochs=10)
        """
        return import_module("streamkit.keras.tf_data").tf_dataset(self, specs or {})

    def stats(self) -> LoaderStats:
        """This rank's totals so far, and what its cache and batches hold now, as a dict of numbers.

        Its attribute `slowest_stage` is "fetch", "decode", "transform", "collate" or "deliver".
        """
        shards = self.dataset.data_description.processor.shards
        with shards.cache.translate_os_errors():
            cached = shards.cache.used() if shards.cached_sizes.any() else 0
        counts = {name: shards.counts[name] for name in ("bytes_fetched", "cache_hits", "cache_misses")}
        held = {"cache_bytes": cached, "memory_bytes": self._runtime.memory_bytes if self._runtime else 0}
        return self._stats.report(counts | held)

    def close(self) -> None:
        """Stop the workers and the prefetch now, rather than when the loader is dropped."""
        if self._runtime:
            self._finalizer()
            self._runtime = None

    def _start_runtime(self, processor: BatchProcessor, delivery: Delivery) -> LoaderRuntime:
        """The runtime from the last epoch; or a new one, if an argument has changed or this is a fork."""
        options = RuntimeOptions(
            self.num_workers,
            system.worker_context(self.multiprocessing_context),
            self.worker_init_fn,
            self.persistent_workers,
            self.memory_limit,
            self.prefetch_factor,
            self.generator,
            delivery,
        )
        if self._runtime is None or not self._runtime.serves(processor, options):
            self.close()
            self._runtime = LoaderRuntime(self.dataset, processor, options, self._stats)
            self._finalizer = weakref.finalize(self, self._runtime.close)
        return self._runtime

    def _batches(self, plan: BatchPlan, purpose: Purpose) -> Generator[BatchResult, None, None]:
        """The finished batches of a plan. It leaves the cursor alone."""
        collate_fn: Any = None if self.collate_fn is collate else self.collate_fn
        if self.batch_size is None:
            collate_fn = _Unbatched(collate_fn)
        samples, is_training = self._samples, purpose is not Purpose.EVALUATION
        processor = BatchProcessor(
            samples.snapshot(), collate_fn, self.padding(), self.drop_last and is_training
        )
        delivery = Delivery.of(self.device, self.pin_memory, self.batch_transform, self.batch_format)
        prefetches = self.prefetch_next_epoch and purpose in (Purpose.UNKNOWN, Purpose.TRAINING)
        if not has_own_iter(self.dataset):
            return self._start_runtime(processor, delivery).batches(plan, prefetches, self.timeout)
        runtime = self._start_runtime(
            BatchProcessor(processor.samples, as_list, whole=is_training), Delivery()
        )
        lists = runtime.batches(plan, prefetches, self.timeout)
        return item_batches(self.dataset, lists, plan, purpose, processor, delivery)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that an iterator which is never read changes nothing.
        yield from self.iterate(self._purpose())

    def iterate(self, purpose: Purpose) -> Generator[Any, None, None]:
        """The batches from the cursor to the end of its epoch."""
        cursor, samples = self._cursor.used_for(purpose), self._samples
        if purpose is Purpose.UNKNOWN:  # a trainer that read ahead has left
            cursor.reads_ahead, cursor.trained = False, None
        abandoned = cursor.begin(self.fewest_in_a_step)
        plan, jumps = self.plan(cursor.start, cursor), cursor.jumps
        cursor.follow(plan)
        if purpose is not Purpose.EVALUATION:
            warn_of_uneven_end(plan)
        try:
            with self.iteration_context():
                while True:
                    made_for = cursor.skips, samples.snapshot()
                    with closing(self._batches(plan, purpose)) as made:
                        batches = in_agreement(made, plan, cursor, abandoned)
                        if purpose is Purpose.EVALUATION:
                            batches = without_repeats(batches, plan.ranks)
                        for self.current_batch in batches:
                            position = Position(plan.epoch, self.current_batch.step.end)
                            if cursor.jumps == jumps:
                                cursor.move(position, self.current_batch.exact)
                            yield self.current_batch.pop()
                            # After `skip`, or a change to a fused transform, what was made ahead is stale.
                            if made_for != (cursor.skips, samples.snapshot()):
                                break
                        else:
                            break
                    position = position if made_for[0] == cursor.skips else cursor.position
                    if position.epoch != plan.epoch:
                        break
                    plan, abandoned = replace(plan, start=position.offset), None
        except BaseException as error:
            if cursor.jumps == jumps and not isinstance(error, GeneratorExit):
                cursor.end(failed=True)
            raise
        finally:
            self.current_batch = None
        if cursor.jumps == jumps:
            cursor.end(failed=False)

    @property
    def fewest_in_a_step(self) -> int:
        """The fewest samples, over all ranks, that must be left of an epoch for another step."""
        is_uneven = self._cursor.grouping and isinstance(self._cursor.grouping.rule, UnevenRule)
        return self.total_batch_size if self.drop_last and not is_uneven else 1
