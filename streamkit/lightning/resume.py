"""Putting a Trainer's training loaders where a run starts, or where a checkpoint goes on."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from streamkit.errors import StateError, StreamkitWarning
from streamkit.lightning import internals
from streamkit.lightning.internals import ResumePoint
from streamkit.order.passes import Position
from streamkit.read.loader.cursor import Cursor, Phase
from streamkit.read.loader.loader import StreamingDataLoader

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def our_loaders(trainer: Trainer) -> list[StreamingDataLoader]:
    return [
        loader for loader in internals.training_loaders(trainer) if isinstance(loader, StreamingDataLoader)
    ]


def batches_behind(trainer: Trainer, counted: int) -> int:
    """The epoch's batches, as they are now cut, that lie behind the loaders. Lightning has `counted` them."""
    loaders = our_loaders(trainer)
    if len(loaders) < len(internals.training_loaders(trainer)):
        return counted
    pacer = (min if internals.combining_mode(trainer) == "min_size" else max)(loaders, key=len)
    return len(pacer) - pacer.batches_left


def start(trainer: Trainer) -> None:
    """With no checkpoint, a loader starts where the user has put it, and otherwise at the Trainer's epoch."""
    for loader in our_loaders(trainer):
        loader.cursor.go_to(loader.cursor.start_for_trainer(trainer.current_epoch))
        loader.cursor.go_to(loader.cursor.upcoming(loader.fewest_in_a_step))
        if loader.cursor.position.offset:
            loader.cursor.skips += 1  # Lightning's count must catch up, as after `skip`


def begin_epoch(trainer: Trainer, states: list[dict[str, Any]]) -> None:
    """Start an epoch after the `states` that ended the last, which may be those of other loaders."""
    loaders = our_loaders(trainer)
    for number, loader in enumerate(loaders):
        if len(states) == len(loaders):
            epoch, offset = states[number]["epoch"], states[number]["position"]
            loader.cursor.load_between_epochs(states[number], Position(epoch, offset))
        else:
            loader.cursor.go_to(Position(trainer.current_epoch))


def resume_from(
    trainer: Trainer, point: ResumePoint, others_states: list[Any], readers: Iterable[Any]
) -> None:
    """Have the Trainer go on from a checkpoint. `readers` include those of ours that other loaders wrap."""
    loaders = our_loaders(trainer)
    others = [loader for loader in internals.training_loaders(trainer) if loader not in loaders]
    is_known = len(point.loaders) == len(loaders)
    if point.done and not is_known:
        warnings.warn(
            f"The checkpoint does not say which samples epoch {point.epoch} had used, since it was saved "
            "with other loaders. That epoch starts again from its beginning.",
            StreamkitWarning,
            stacklevel=1,
        )
    done = point.done if point.done and is_known else None
    # At the start of any epoch but the first, Lightning makes new iterators by itself.
    with internals.loaders_stopped(trainer, restart=bool(done) or not point.epoch):
        stateful = [loader for loader in others if hasattr(loader, "load_state_dict")]
        if is_known:
            for loader, state in zip(stateful, others_states, strict=False):
                loader.load_state_dict(state)
        for reader in readers:
            if reader not in loaders:
                _resume_wrapped_reader(
                    reader.cursor if isinstance(reader, StreamingDataLoader) else reader.data_cursor, point
                )
    if done is None:
        internals.go_to(trainer, point, None)
        begin_epoch(trainer, [] if point.done else point.loaders)
        return
    for loader, state in zip(loaders, point.loaders, strict=True):
        try:
            loader.load_state_dict(state)
        except StateError as error:
            remedy = "With Lightning, a checkpoint from the end of an epoch resumes on any data."
            raise StateError(f"{error} {remedy}") from None
        # Among several loaders, one that has run out must not begin its next epoch before the others do.
        cursor = loader.cursor
        epoch, offset = cursor.position
        cursor.go_to(cursor.position if offset else Position(epoch - 1, cursor.order.total), Phase.NAMED)
    internals.go_to(trainer, point, batches_behind(trainer, done))
    if trainer.current_epoch > point.epoch:  # larger batches have left nothing of the saved epoch
        for loader in loaders:
            loader.cursor.go_to(Position(loader.cursor.position.epoch + 1))


def _resume_wrapped_reader(cursor: Cursor, point: ResumePoint) -> None:
    """Place the cursor of a reader that another loader wraps. Only an epoch's start is known for it."""
    if point.done and cursor.chosen is None:
        raise StateError(
            f"The checkpoint lies within epoch {point.epoch}, and a plain DataLoader, or any other loader "
            "around ours, does not say which samples it had served. Give the Trainer a "
            "streamkit.StreamingDataLoader itself: it starts this epoch again, and resumes exactly from "
            "later checkpoints. Or resume from the end of an epoch."
        )
    cursor.go_to(cursor.chosen or Position(point.epoch))
