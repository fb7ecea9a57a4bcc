"""`StreamingCallback`."""

import json
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from streamkit.errors import ConfigError, StateError
from streamkit.keras import internals
from streamkit.read.loader.loader import StreamingDataLoader


class _PositionLayer(keras.layers.Layer):  # type: ignore[misc]
    """Has no weights, and puts the position in the same file as the model's, so that they cannot disagree."""

    def __init__(self, current: Callable[[], dict[str, Any]]) -> None:
        super().__init__(name="streamkit")
        self.current = current
        self.loaded = ""  # as JSON, since a layer would track a dict

    def save_own_variables(self, store: Any) -> None:
        store["position"] = np.frombuffer(json.dumps(self.current()).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        if "position" in list(store.keys()):
            self.loaded = np.asarray(store["position"]).tobytes().decode()


class StreamingCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Keeps a loader at the batches that `fit` has trained on, and saves that position in every checkpoint.

    With `BackupAndRestore` among the callbacks, a run that was killed goes on at the next sample.

    Args:
        loader: The one that `fit` is given, as it is or through `to_tf_dataset()`.
        resume_from: A `.keras` or `.weights.h5` file that was saved under this callback, as by
            `ModelCheckpoint`. The model, its optimizer, the epoch and the position are restored from it.

    Example:
        >>> backup = keras.callbacks.BackupAndRestore("backup", 500, double_checkpoint=True)
        >>> model.fit(loader, epochs=10, shuffle=False, callbacks=[StreamingCallback(loader), backup])
    """

    def __init__(
        self, loader: StreamingDataLoader, resume_from: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        if not isinstance(loader, StreamingDataLoader):
            raise ConfigError(
                f"StreamingCallback takes a StreamingDataLoader, not a {type(loader).__name__}. Pass the "
                "loader itself, also where `fit` is given `loader.to_tf_dataset()`."
            )
        self._loader, self._resume_from = loader, resume_from
        self._epoch = self._steps_begun = 0
        self._started = False

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._layer = _PositionLayer(self._position)
        internals.save_with(self.model, self._layer)

    def _position(self) -> dict[str, Any]:
        """What a checkpoint saves: the epoch that `fit` goes on in, and the loader's state."""
        state, left = self._loader.state_dict(), self._loader.batches_left
        finished = self._steps_begun and (not left or self._steps_begun >= (self.params["steps"] or np.inf))
        return {"epoch": self._epoch + bool(finished), "loader": state}

    def on_train_begin(self, logs: Any = None) -> None:
        model, self._started = self.model, False
        self._batches_per_step = model.steps_per_execution
        if self._resume_from is not None and not self._layer.loaded:  # a backup is later
            if model.built and model.optimizer is not None and not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            model.load_weights(os.fspath(self._resume_from))
            if not self._layer.loaded:
                raise StateError(
                    f"{self._resume_from} has no position, since it was saved without a StreamingCallback. "
                    "Load it with `model.load_weights`, and give `fit` its `initial_epoch`."
                )
        self._resume_from = None  # a second `fit` goes on from the first
        self._restore()
        internals.after_train_begin(model, self._restore)  # `BackupAndRestore` may be listed later

    def _restore(self) -> None:
        """Go to the position and the epoch that were loaded with the weights, if any were.

        The epoch is set since `BackupAndRestore` records 0 for it during the first one after a resume.
        """
        if self._layer.loaded:
            saved = json.loads(self._layer.loaded)
            self._loader.load_state_dict(saved["loader"])
            self._epoch, self._steps_begun = saved["epoch"], 0
            internals.set_initial_epoch(self.model, self._epoch)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        cursor = self._loader.cursor
        if not self._started:
            self._trained = cursor.start_for_trainer(epoch)
            cursor.go_to(self._trained)
        cursor.reads_ahead, cursor.trained = True, self._trained
        self._epoch, self._steps_begun, self._started = epoch, 0, True
        internals.set_initial_epoch(self.model, None)  # or the next `fit` would start there too

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Counted from here, since a callback that saves may hear of the step's end before this one.
        self._loader.cursor.trained = self._loader.plan(self._trained).after(self._batches_per_step)
        self._steps_begun += self._batches_per_step

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        cursor = self._loader.cursor
        if cursor.consumed <= self._trained:
            raise ConfigError(
                "`fit` trained on a batch that did not come straight from the StreamingCallback's loader, so "
                "the position is unknown. Give both the same loader, read it nowhere else during an epoch, "
                "and do not `cache` or `rebatch` its tf.data.Dataset."
            )
        self._trained = cursor.chosen = cursor.trained = cursor.consumed

    def on_train_end(self, logs: Any = None) -> None:
        self._started = False
        cursor = self._loader.cursor
        cursor.go_to(cursor.consumed)
        cursor.reads_ahead, cursor.trained = False, None
        internals.set_initial_epoch(self.model, None)
        position = self._position()
        self._layer.current = lambda: position  # the model must not keep the loader's workers alive
