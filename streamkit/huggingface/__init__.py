"""Hugging Face's `Trainer`. Accelerate needs no import: `accelerator.prepare` takes a loader as it is."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamkit.huggingface.trainer import StreamingTrainer

__all__ = ["StreamingTrainer"]


def __getattr__(name: str) -> Any:
    """Imported on first use, since a program that uses Accelerate alone may lack transformers."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not (find_spec("transformers") and find_spec("accelerate")):
        raise ImportError("StreamingTrainer needs two packages. Run `pip install transformers accelerate`.")
    return import_module("streamkit.huggingface.trainer").StreamingTrainer
