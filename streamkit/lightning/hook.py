"""What Lightning is reading a loader for. A Trainer that reads one gets a `StreamingCallback`."""

from types import FrameType
from typing import Any

from streamkit.lightning import internals
from streamkit.lightning.callback import callback_of
from streamkit.read.trainers import Purpose


def notice(reader: Any, frames: list[FrameType]) -> Purpose:
    """Say what Lightning is reading a loader or a dataset for, and set up the callback if it came late."""
    calls = {
        (frame.f_globals["__name__"].rpartition(".")[2], frame.f_code.co_name): frame for frame in frames
    }
    loops = {module for module, _ in calls}
    for (module, function), frame in calls.items():
        if function == "setup_data":
            trainer = frame.f_locals["self"].trainer
            callback = callback_of(trainer)
            if not callback.is_set_up:
                callback.setup(trainer, trainer.lightning_module, "")
                with internals.loaded_checkpoint(trainer) as checkpoint:
                    callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
            if module == "fit_loop" and internals.training_loaders(trainer):  # which are built by now
                callback.readers[id(reader)] = reader
    if loops & {"evaluation_loop", "prediction_loop"}:
        return Purpose.EVALUATION
    if "fetchers" in loops:
        return Purpose.TRAINING
    # A callback or a step is reading: either one of the Trainer's own loaders, or one that it runs by itself.
    trainer = next(
        frame.f_locals["self"].trainer for frame in frames if "trainer" in dir(frame.f_locals.get("self"))
    )
    own = [
        part for one in internals.training_loaders(trainer) for part in (one, getattr(one, "dataset", None))
    ]
    return Purpose.PEEK if any(reader is part for part in own) else Purpose.UNKNOWN
