"""Every private interface of Lightning that streamkit uses. A test names the one that a new version moves.

Most are its loop counters. Lightning infers what to do on a resume from the hook that saved the checkpoint,
and in several cases skips or adds batches. So every checkpoint is brought to one of two forms: an epoch's
start, or its middle.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

#: Of the resume point: in a checkpoint, and in the state of each of our loaders there.
KEY = "streamkit"
_COUNTERS = ("ready", "started", "processed", "completed")


class ResumePoint(NamedTuple):
    """Where training goes on from."""

    epoch: int
    batches: int  # in all epochs so far
    done: int  # in this epoch; 0 at its start, where the data is free to change
    loaders: list[dict[str, Any]]  # the state of each of ours


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def combining_mode(trainer: Trainer) -> str:
    combined: Any = trainer.fit_loop._combined_loader
    return str(combined._mode)


def batches_done(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def batches_begun(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.total.ready


def logger_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def _is_ours(state: Any) -> bool:
    return isinstance(state, dict) and "shuffle_window" in state


def save_point(checkpoint: dict[str, Any], point: ResumePoint) -> None:
    """Write a resume point into a checkpoint.

    It also goes in the loaders' states, which are all that Lightning still has when a callback comes late.
    """
    epoch, batches, done, loaders = point
    checkpoint[KEY] = {"epoch": epoch, "batches": batches, "done": done}
    checkpoint[KEY]["loader"] = loaders[0] if len(loaders) == 1 else loaders
    loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    for state in filter(_is_ours, loop.get("combined_loader", ())):
        state[KEY] = checkpoint[KEY]


def take_point(checkpoint: dict[str, Any]) -> tuple[ResumePoint, list[Any]]:
    """The resume point of a checkpoint that is being loaded, or the nearest; and other loaders' states.

    The checkpoint then says that the point's epoch has yet to start.
    """
    loop = checkpoint["loops"]["fit_loop"]
    states = loop["state_dict"].pop("combined_loader", [])
    ours = list(filter(_is_ours, states))
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    done = 0 if batches["is_last_batch"] else batches["current"]["processed"]
    epoch = epochs["completed"] if done else max(epochs["started"], epochs["processed"])
    point = ResumePoint(epoch, batches["total"]["processed"], done, ours if done else [])
    saved = checkpoint.get(KEY) or (ours and ours[0].get(KEY))
    if saved:
        loaders = [saved["loader"]] if _is_ours(saved["loader"]) else saved["loader"] or []
        # Before release 0.3 a state was saved only within an epoch, with no count of batches.
        point = ResumePoint(saved["epoch"], saved["batches"], saved.get("done", len(loaders)), loaders)
    loop["epoch_progress"] = _progress(point.epoch, point.epoch)
    loop["epoch_loop.batch_progress"] = _progress(point.batches, 0) | {"is_last_batch": False}
    return point, [state for state in states if not _is_ours(state)]


@contextmanager
def loaded_checkpoint(trainer: Trainer) -> Iterator[dict[str, Any]]:
    """What is left of `fit`'s checkpoint after `on_load_checkpoint`. Changes to it take effect."""
    loop, pending = trainer.fit_loop, trainer._checkpoint_connector._loaded_checkpoint
    if pending or not loop.is_resuming:
        yield pending
    else:
        state = loop.state_dict()
        state["state_dict"]["combined_loader"] = loop._combined_loader_states_to_load
        yield {"loops": {"fit_loop": state}}
        loop.load_state_dict(state)


@contextmanager
def loaders_stopped(trainer: Trainer, restart: bool) -> Iterator[None]:
    """Drop the training loaders' iterators for the length of the block, and perhaps make new ones.

    A `DataLoader`'s workers begin to read as soon as Lightning has made its iterator.
    """
    fetcher: Any = trainer.fit_loop._data_fetcher
    combined, stopped = fetcher.iterator, fetcher.iterator._iterator
    combined.reset()
    combined._iterator = stopped  # which its `len` needs
    yield
    if restart:
        iter(fetcher)


def count_skipped(trainer: Trainer, done: int) -> None:
    """Have the batch that has just been taken be the epoch's `done`th, so that its end is not missed."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for counter in _COUNTERS:
        setattr(progress.current, counter, done - (counter != "ready"))
    fetcher.fetched = done
    fetcher.done = progress.is_last_batch = done >= trainer.num_training_batches


def go_to(trainer: Trainer, point: ResumePoint, done: int | None) -> None:
    """Have the fit loop start the point's epoch, or with `done` join it after so many batches."""
    loop = trainer.fit_loop
    inner = loop.epoch_loop
    loop.epoch_progress.load_state_dict(_progress(point.epoch, point.epoch))
    inner.batch_progress.load_state_dict(_progress(point.batches, done or 0) | {"is_last_batch": False})
    automatic = trainer.lightning_module.automatic_optimization
    inner._batches_that_stepped = trainer.global_step if automatic else point.batches
    if done is None:
        loop.on_iteration_done()  # the `restarting` setter would not take False under `max_steps`
        inner.restarting = False
    elif done >= trainer.num_training_batches:  # larger batches can leave nothing of the epoch
        inner.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        go_to(trainer, point._replace(epoch=point.epoch + 1), None)
    else:
        loop.epoch_progress.increment_ready()
        loop.epoch_progress.increment_started()
        loop.restarting = True
        loop.update_restart_stage()
        inner._batches_that_stepped -= not inner._should_accumulate()  # a restart adds this
        fetcher: Any = loop._data_fetcher
        fetcher.iterator._iterator._idx = done  # the `batch_idx` that a `dataloader_iter` gives
    inner.reset_restart_stage()
    inner.val_loop.reset_restart_stage()


def _progress(total: int, current: int) -> dict[str, Any]:
    return {"total": dict.fromkeys(_COUNTERS, total), "current": dict.fromkeys(_COUNTERS, current)}


def count_in_floats(trainer: Trainer) -> None:
    """Make the sample counts of logged values floats.

    `sync_dist` averages the ranks' sample counts as integers, so 101 on 2 ranks would count as 100.
    """
    for metric in (trainer._results or {}).values():
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)


def current_loaders(trainer: Trainer) -> list[Any]:
    """The loaders of the validation, test or prediction that is running."""
    loop: Any = trainer._active_loop
    return list(loop._combined_loader.flattened)


def keep_metrics(trainer: Trainer) -> Callable[[], None]:
    """Gives a function that puts logged values and torchmetrics back as they are now."""

    def metrics() -> list[Any]:
        found = [*(trainer._results or {}).values(), *trainer.lightning_module.modules()]
        return [metric for metric in found if hasattr(metric, "_defaults")]

    before = {id(m): {name: copy.deepcopy(getattr(m, name)) for name in m._defaults} for m in metrics()}

    def restore() -> None:
        for metric in metrics():
            for name, value in before.get(id(metric), copy.deepcopy(metric._defaults)).items():
                setattr(metric, name, value.to(metric.device) if hasattr(value, "to") else value)

    return restore
