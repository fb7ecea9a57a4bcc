"""What streamkit needs of Keras beyond its documented interface. The tests of resuming cover each."""

from collections.abc import Callable
from typing import Any


def save_with(model: Any, layer: Any) -> None:
    """Have `layer` saved and loaded with the model.

    Keras saves every layer among a model's attributes. Untracked, this one is no part of the model.
    """
    object.__setattr__(model, "_streamkit", layer)


def set_initial_epoch(model: Any, epoch: int | None) -> None:
    """Set the epoch that `fit` starts in, as `BackupAndRestore` does.

    `fit` reads it once all callbacks have had `on_train_begin`.
    """
    model._initial_epoch = epoch


def was_restored(model: Any) -> bool:
    """Whether `BackupAndRestore` has found a backup."""
    return model._initial_epoch is not None


def after_train_begin(model: Any, action: Callable[[], None]) -> None:
    """Call `action` once, after the other callbacks' `on_train_begin`: Keras puts its `History` last."""
    history = model.history

    def on_train_begin(logs: Any = None) -> None:
        del history.on_train_begin
        history.on_train_begin(logs)
        action()

    if history is not None:
        history.on_train_begin = on_train_begin
