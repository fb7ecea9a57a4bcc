"""Telling what a user's subclass of a dataset does by itself."""

import sys
from typing import Any

from streamkit.errors import ConfigError
from streamkit.read.dataset.options import ORDER_SETTINGS, DatasetOptions

_FIXED = {*DatasetOptions._fields, "streams"} - {"batch_size"}


def overrides(dataset: Any, base: type, *methods: str) -> bool:
    """Whether the dataset's class replaces any of these methods of `base`."""
    return any(getattr(type(dataset), name, None) is not getattr(base, name, None) for name in methods)


def refuse_assignment(dataset: Any, name: str, options: DatasetOptions, base: type) -> None:
    """Raise ConfigError if `name` is a setting that is fixed once a dataset is built.

    Call it from `__setattr__`. A subclass may keep settings of its own under the names of ours.
    """
    if name not in _FIXED:
        return
    by_own_method = sys._getframe(2).f_locals.get("self") is dataset
    has_own_code = overrides(dataset, base, "__getitem__", "get_item", "__iter__")
    is_ours = name in (*options.given, *ORDER_SETTINGS, "epoch_size")
    if not by_own_method and (is_ours or not has_own_code):
        raise ConfigError(
            f"`{name}` is fixed once a dataset is built. Build another with the new value, as a "
            f"StreamingDataset does with `with_options({name}=...)`."
        )
