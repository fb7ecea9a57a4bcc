"""Train models on data that does not fit on the machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamkit.errors import (
    CacheError,
    ConfigError,
    DataError,
    NotFoundError,
    SampleError,
    StateError,
    StoreError,
    StreamkitError,
    StreamkitWarning,
    WorkerError,
)

if TYPE_CHECKING:
    from streamkit.augment import compile_transform
    from streamkit.read.dataset.dataset import StreamingDataset
    from streamkit.read.dataset.streams import Stream
    from streamkit.read.loader.batch_by import ByAspect, ByLength, ByValue
    from streamkit.read.loader.loader import StreamingDataLoader
    from streamkit.read.loader.world import World
    from streamkit.read.mosaic.local import LocalDataset
    from streamkit.write.add_columns import add_columns
    from streamkit.write.convert import convert
    from streamkit.write.merge import merge_index
    from streamkit.write.prune import prune
    from streamkit.write.update import delete, update
    from streamkit.write.upload import Conversion
    from streamkit.write.writer import MDSWriter

__version__ = "0.3.0"

# Imported on first use, so that the command line starts without torch.
_LAZY = {
    "ByAspect": "read.loader.batch_by",
    "ByLength": "read.loader.batch_by",
    "ByValue": "read.loader.batch_by",
    "Conversion": "write.upload",
    "LocalDataset": "read.mosaic.local",
    "MDSWriter": "write.writer",
    "Stream": "read.dataset.streams",
    "StreamingDataLoader": "read.loader.loader",
    "StreamingDataset": "read.dataset.dataset",
    "World": "read.loader.world",
    "add_columns": "write.add_columns",
    "compile_transform": "augment",
    "convert": "write.convert",
    "delete": "write.update",
    "merge_index": "write.merge",
    "prune": "write.prune",
    "update": "write.update",
}

__all__ = [
    "ByAspect",
    "ByLength",
    "ByValue",
    "CacheError",
    "ConfigError",
    "Conversion",
    "DataError",
    "LocalDataset",
    "MDSWriter",
    "NotFoundError",
    "SampleError",
    "StateError",
    "StoreError",
    "Stream",
    "StreamingDataLoader",
    "StreamingDataset",
    "StreamkitError",
    "StreamkitWarning",
    "WorkerError",
    "World",
    "add_columns",
    "compile_transform",
    "convert",
    "delete",
    "merge_index",
    "prune",
    "update",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'streamkit' has no attribute {name!r}")
    return getattr(import_module(f"streamkit.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
