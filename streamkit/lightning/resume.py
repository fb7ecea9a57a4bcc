"""Putting a Trainer's training loaders where a run starts, or where a checkpoint goes on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from streamkit.errors import StateError
from streamkit.lightning import internals
from streamkit.lightning.internals import ResumePoint
from streamkit.order.passes import Position
from streamkit.read.loader.cursor import Phase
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
    stateful = [loader for loader in others if hasattr(loader, "load_state_dict")]
    wrapped = [
        reader.cursor if isinstance(reader, StreamingDataLoader) else reader.data_cursor
        for reader in readers
        if reader not in loaders
    ]
    chosen = {cursor.chosen for cursor in [*wrapped, *(loader.cursor for loader in loaders)]}
    is_told_to_restart, is_known = chosen == {Position(point.epoch)}, len(point.loaders) == len(loaders)
    if point.done and not is_known and not is_told_to_restart:
        raise _unknown_samples(point, "was saved with other loaders")
    restarts = not is_known or (is_told_to_restart and wrapped and not stateful)
    done = None if restarts else point.done or None
    # At the start of any epoch but the first, Lightning makes new iterators by itself.
    with internals.loaders_stopped(trainer, restart=bool(done) or not point.epoch):
        if is_known:
            for loader, state in zip(stateful, others_states, strict=False):
                loader.load_state_dict(state)
        for cursor in wrapped:
            if done and cursor.chosen is None:
                raise _unknown_samples(point, "a plain DataLoader, or any other around ours, keeps no place")
            cursor.go_to(cursor.chosen or Position(point.epoch))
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


def _unknown_samples(point: ResumePoint, cause: str) -> StateError:
    return StateError(
        f"The checkpoint lies within epoch {point.epoch}, and {cause}, so samples would be repeated or lost. "
        "Resume from the end of an epoch. Or, to start this epoch again, call "
        f"`set_epoch({point.epoch})` on each streamkit loader or dataset for training, before `fit` or in "
        "`train_dataloader`. Give the Trainer a streamkit.StreamingDataLoader itself, and later checkpoints "
        "resume exactly."
    )
