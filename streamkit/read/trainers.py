"""The one hook for training libraries, which never tell a loader or a dataset what they are using it for.

So the call stack says which of them is calling, and that library's front end is asked. It may also act.
"""

import sys
from enum import Enum, auto
from importlib import import_module
from types import FrameType
from typing import Any

#: By the start of a library's module names: our module whose `notice(reader, frames)` answers for it.
_FRONT_ENDS = {
    ("pytorch_lightning.loops.", "lightning.pytorch.loops."): "streamkit.lightning.hook",
    ("accelerate.", "transformers.trainer"): "streamkit.huggingface.accelerate",
    ("keras.", "streamkit.keras.tf_data"): "streamkit.keras.hook",
}


class Purpose(Enum):
    """Why a loader or a dataset is being read."""

    UNKNOWN = auto()  # as in the user's own loop
    TRAINING = auto()  # by a trainer, which ends an epoch after `len` batches
    EVALUATION = auto()  # every sample counts once, and the cursor stays where it is
    PEEK = auto()  # the cursor stays where it is


def running(*modules: str, frame: FrameType | None = None) -> list[FrameType]:
    """The running functions of the modules whose names start so, innermost first."""
    frames, frame = [], frame or sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            frames.append(frame)
        frame = frame.f_back
    return frames


def purpose_of(reader: Any) -> Purpose:
    """What the caller wants of a loader or a dataset."""
    for modules, front_end in _FRONT_ENDS.items():
        if frames := running(*modules):
            purpose: Purpose = import_module(front_end).notice(reader, frames)
            return purpose
    return Purpose.UNKNOWN
