"""Exact resumes under Keras's `fit`, on any back end, and a loader's batches for `tf.data`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamkit.keras.callback import StreamingCallback

__all__ = ["StreamingCallback"]


def __getattr__(name: str) -> Any:
    """Imported on first use, since importing Keras settles its back end, and `tf.data` does not need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("streamkit.keras.callback").StreamingCallback
