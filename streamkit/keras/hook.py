"""What Keras is reading a loader for, as its running functions show."""

import sys
import threading
from types import FrameType
from typing import Any

from streamkit.errors import ConfigError, StateError
from streamkit.keras import internals
from streamkit.order.passes import Position
from streamkit.read.loader.loader import StreamingDataLoader
from streamkit.read.trainers import Purpose, running


def notice(reader: Any, frames: list[FrameType]) -> Purpose:
    """Say what Keras is reading a loader or a dataset for, and place its cursor when training begins."""
    main = threading.main_thread()
    if threading.current_thread() is main:
        if running("keras.src.callbacks."):
            return Purpose.PEEK
    else:  # TensorFlow reads on threads of its own
        frames = frames + running("keras.", frame=sys._current_frames().get(main.ident or 0))
    calls = {frame.f_code.co_name: frame for frame in frames}
    fit = calls["fit"].f_locals if "fit" in calls else {}
    is_trained_on = _feeds(reader, fit.get("x"))
    if (
        "predict" in calls
        and getattr(reader, "batch_by", None)
        and _feeds(reader, calls["predict"].f_locals.get("x"))
    ):
        raise ConfigError(
            "Under `batch_by`, predictions would not come in stored order. Give `predict` a loader without "
            "it."
        )
    evaluated = [calls[name].f_locals.get("x") for name in ("evaluate", "predict") if name in calls]
    if any(
        _feeds(reader, data) for data in (*evaluated, None if is_trained_on else fit.get("validation_data"))
    ):
        return Purpose.EVALUATION
    if not is_trained_on:
        return Purpose.UNKNOWN
    if calls.keys() & {"_symbolic_build", "_maybe_symbolic_build", "get_tf_dataset"}:  # for a batch's shapes
        return Purpose.PEEK
    _begin_training(reader.cursor if isinstance(reader, StreamingDataLoader) else reader.data_cursor, fit)
    return Purpose.TRAINING


def _feeds(reader: Any, data: Any) -> bool:
    """Whether Keras's `data` is the reader, or a plain `DataLoader` or a `tf.data.Dataset` of it."""
    if data is reader or any(getattr(data, name, None) is reader for name in ("dataset", "streamkit_loader")):
        return True
    return any(_feeds(reader, source) for source in getattr(data, "_inputs", tuple)())


def _begin_training(cursor: Any, fit: dict[str, Any]) -> None:
    """Put the cursor at the epoch that `fit` starts in. `fit` has that function's local variables.

    Without our callback, Keras's own count is all that says where a resumed run goes on.
    """
    if "epoch" not in fit or cursor.trained:  # it is not yet reading, or the callback is there
        return
    if not cursor.reads_ahead and cursor.chosen is None:
        backups = [callback for callback in fit["callbacks"].callbacks if hasattr(callback, "backup_dir")]
        if internals.was_restored(fit["self"]) and any(backup.save_freq != "epoch" for backup in backups):
            raise StateError(
                "Keras restored a backup from within an epoch, which does not say which samples were seen. "
                "Give `fit` a streamkit.keras.StreamingCallback. It starts this epoch again, and resumes "
                "exactly from later backups."
            )
        if fit["epoch"]:
            cursor.go_to(Position(fit["epoch"]))
    cursor.reads_ahead = True
