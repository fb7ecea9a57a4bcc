"""`StreamingCallback`."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_utilities import apply_to_collection

from streamkit.lightning import internals, resume
from streamkit.lightning.bases import Callback
from streamkit.lightning.internals import KEY, ResumePoint
from streamkit.lightning.resume import our_loaders
from streamkit.read.loader.cursor import Cursor
from streamkit.read.loader.loader import StreamingDataLoader
from streamkit.read.loader.world import Placement, World, set_trainer_placement

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

_STATS_SECONDS = 60.0  # `stats()` lists the cache folder


def callback_of(trainer: Any) -> StreamingCallback:
    """The Trainer's `StreamingCallback`, which is added if it has none."""
    for callback in trainer.callbacks:
        if isinstance(callback, StreamingCallback):
            return callback
    callback = StreamingCallback()
    # First, except that the Tuner looks for its own there. A new list, since the old may be in use.
    trainer.callbacks = sorted([callback, *trainer.callbacks], key=lambda c: ".tuner." not in c.__module__)
    return callback


class StreamingCallback(Callback):
    """Makes every checkpoint resume at the next sample, and logs the training loader's `stats()`.

    It also gives datasets the strategy's data rank, which under tensor parallelism is not the global one. A
    Trainer gets one as soon as it sets up a loader of ours. Pass it yourself if your hooks need that rank
    sooner.

    Example:
        >>> Trainer(callbacks=[StreamingCallback()]).fit(model, loader, ckpt_path="last")
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_set_up = False
        #: By id, the loaders and datasets of ours that the training loop has asked for their length.
        self.readers: dict[int, Any] = {}
        self._point: ResumePoint | None = None
        self._point_step: int | None = None  # None outside the training loop
        self._loaded: tuple[ResumePoint, list[Any]] | None = None
        self._cursors: list[Cursor] = []  # of the training loaders
        self._seed: str | None = None
        self._restore_metrics: Callable[[], None] | None = None
        self._repeated: list[int] = []  # the loader of each batch that was predicted only to keep in step
        self._skips = 0
        self._logged = 0.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.is_set_up, self._loaded, self._point_step = True, None, None
        if sampler := getattr(trainer.strategy, "distributed_sampler_kwargs", None):
            data = World(sampler["rank"], sampler["num_replicas"])
            world = World(trainer.global_rank, trainer.world_size)
            set_trainer_placement(Placement(world, data, trainer.num_devices))
        # Lightning suspects every iterable dataset of duplicating samples among its workers.
        warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__` defined")

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._advance_if_stepped(trainer)  # a callback that saves may run before this one
        if self._point:
            internals.save_point(checkpoint, self._point)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and "loops" in checkpoint:
            self._loaded = internals.take_point(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Rank 0's, since `seed_everything(seed + rank)` must not give the ranks different orders.
        self._seed = trainer.strategy.broadcast(os.environ.get("PL_GLOBAL_SEED"))
        self._adopt_loaders(trainer)
        loaded, self._loaded, self._logged = self._loaded, None, time.monotonic()
        if loaded:
            resume.resume_from(trainer, *loaded, self.readers.values())
        else:
            resume.start(trainer)
        states = [cursor.state() for cursor in self._cursors]
        done = internals.batches_done(trainer) if trainer.fit_loop.restarting else 0
        self._point = ResumePoint(trainer.current_epoch, internals.batches_begun(trainer), done, states)
        self._point_step = trainer.global_step
        for loader in our_loaders(trainer):  # a lone epoch has none after it
            loader.prefetch_next_epoch = trainer.current_epoch + 1 != trainer.max_epochs

    def _adopt_loaders(self, trainer: Trainer) -> None:
        """Follow the Trainer's current training loaders, and offer them its seed."""
        self._cursors = [loader.cursor for loader in our_loaders(trainer)]
        self._skips = sum(cursor.skips for cursor in self._cursors)
        if self._seed:
            for cursor in self._cursors:
                cursor.suggest(shuffle_seed=int(self._seed) % 2**64)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._point and self._cursors != [loader.cursor for loader in our_loaders(trainer)]:  # reloaded
            self._adopt_loaders(trainer)
            resume.begin_epoch(trainer, self._point.loaders)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        skips = sum(cursor.skips for cursor in self._cursors)
        if skips != self._skips:
            self._skips = skips
            internals.count_skipped(trainer, resume.batches_behind(trainer, internals.batches_done(trainer)))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if pl_module.automatic_optimization:
            self._advance_if_stepped(trainer)
        else:
            self._advance(trainer, trainer.is_last_batch)
        if time.monotonic() - self._logged > _STATS_SECONDS:
            self._log_stats(trainer, internals.logger_step(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        internals.count_in_floats(trainer)
        # This hook also runs when `max_steps` or `max_time` stops training in the middle of an epoch.
        if trainer.is_last_batch or not (
            trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        ):
            self._advance(trainer, finished=True)
        self._log_stats(trainer, max(internals.logger_step(trainer) - 1, 0))

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """A batch that only keeps this rank in step with the others must not count."""
        batches = [getattr(loader, "current_batch", None) for loader in internals.current_loaders(trainer)]
        is_repeat = any(batch and not batch.counted for batch in batches)
        self._restore_metrics = internals.keep_metrics(trainer) if is_repeat else None

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._restore_metrics:
            self._restore_metrics()
        internals.count_in_floats(trainer)  # evaluation takes its means before its epoch-end hooks

    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        current = getattr(internals.current_loaders(trainer)[dataloader_idx], "current_batch", None)
        if current and not current.counted:
            self._repeated.append(dataloader_idx)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._repeated:  # they came last
            del trainer.predict_loop._predictions[self._repeated.pop()][-1:]

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._advance_if_stepped(trainer)
        self._finish(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        """Close the loaders. The Trainer keeps them, and they would hold workers, batches and shards."""
        self._point_step, self._cursors, self.readers = None, [], {}
        set_trainer_placement(None)
        for loader in our_loaders(trainer):
            loader.prefetch_next_epoch, loader.cursor.chosen = True, None
        names = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")
        loaders = [getattr(trainer, name) for name in names]
        apply_to_collection(loaders, StreamingDataLoader, StreamingDataLoader.close)

    def _advance_if_stepped(self, trainer: Trainer) -> None:
        """Move the resume point if the optimizer has stepped since it last moved.

        Gradients are not saved, so batches that have not reached the optimizer must be served again.
        """
        if trainer.global_step != self._point_step:
            self._advance(trainer, trainer.is_last_batch)

    def _advance(self, trainer: Trainer, finished: bool) -> None:
        """Move the resume point to where the loaders are, or to the next epoch if this one is `finished`."""
        if self._point_step is not None:
            states = [
                loader.cursor.state(loader.cursor.upcoming(loader.fewest_in_a_step) if finished else None)
                for loader in our_loaders(trainer)
            ]
            done = 0 if finished else internals.batches_done(trainer)
            self._point = ResumePoint(
                trainer.current_epoch + finished, internals.batches_begun(trainer), done, states
            )
            self._point_step = trainer.global_step

    def _log_stats(self, trainer: Trainer, step: int) -> None:
        self._logged = time.monotonic()
        loaders = our_loaders(trainer)
        if loaders and trainer.is_global_zero and trainer.loggers:
            stats = {f"{KEY}/{name}": float(value) for name, value in loaders[0].stats().items()}
            for logger in trainer.loggers:
                logger.log_metrics(stats, step)
