"""What mosaicml-streaming's scripts expect of a dataset: its arguments, attributes, states and errors."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from streamkit.errors import ConfigError, NotFoundError, StateError
from streamkit.order.hashing import Ints
from streamkit.read.dataset.description import Description

log = logging.getLogger("streamkit")

#: They decide which samples are seen, so only the behaviour that we have is accepted.
_FIXED = {
    "sampling_method": ("balanced", "use `dataset.subset(indices)` for the same samples in every epoch"),
    "sampling_granularity": (1, "samples are always chosen one by one"),
    "batching_method": ("random", "every global batch holds the streams in their proportions"),
    "stream_name": ("stream", "pass `streams`"),
    "stream_config": (None, "pass `streams`"),
}
_TUNING = (
    "predownload",
    "keep_zip",
    "validate_hash",
    "partition_algo",
    "num_canonical_nodes",
    "shuffle_algo",
    "shuffle_block_size",
)
_noticed: set[str] = set()


def accept(arguments: Mapping[str, Any]) -> None:
    """Check mosaicml-streaming's own arguments: refuse those that change samples, and note ignored ones."""
    for name, value in arguments.items():
        if name in _FIXED and value != _FIXED[name][0]:
            raise ConfigError(f"{name}={value!r} is not supported: {_FIXED[name][1]}. Leave it out.")
        if name not in _FIXED and name not in _TUNING:
            raise TypeError(f"StreamingDataset got an unexpected keyword argument {name!r}")
    new = [name for name in _TUNING if arguments.get(name) and name not in _noticed]
    if new:
        _noticed.update(new)
        log.warning(
            "streamkit ignores %s: it always verifies and prefetches, and shuffles by `shuffle_window`.",
            ", ".join(new),
        )


def retry_options(download_retry: int | None, download_timeout: float | None) -> dict[str, Any]:
    """`download_retry` and `download_timeout` as storage options."""
    given = {"retries": download_retry, "stall_timeout": download_timeout}
    return {name: value for name, value in given.items() if value is not None}


def fill_in_weights(streams: Sequence[Any], description: Description) -> None:
    """Set each `Stream`'s `proportion`, `repeat` and `choose` to what an epoch takes, as mosaic does."""
    order = description.order
    for stream, part in zip(streams, order.parts, strict=True):
        count = part.per_epoch
        filled = {"proportion": count / order.total, "repeat": count / max(part.size, 1), "choose": count}
        for name, value in filled.items():
            object.__setattr__(stream, name, value)


def saved_epoch(state: Any) -> int | None:
    """The epoch at whose start mosaicml-streaming saved `state`. None if the state is not mosaic's."""
    if not isinstance(state, Mapping) or "sample_in_epoch" not in state:
        return None
    epoch = state.get("epoch")
    if state["sample_in_epoch"] or type(epoch) is not int or epoch < 0:
        raise StateError(
            "This state was saved by mosaicml-streaming in the middle of an epoch, and its order differs "
            "from ours. Start an epoch afresh with `set_epoch` instead."
        )
    return epoch


class MissingLocalError(NotFoundError, RuntimeError):
    """`local` alone was given, and holds no dataset."""


@dataclass(frozen=True)
class ShardSummary:
    """One of `dataset.shards`. Its `len` is its number of samples."""

    samples: int
    compression: str | None
    raw_size: int
    zip_size: int | None

    def __len__(self) -> int:
        return self.samples

    @property
    def size(self) -> int:
        return self.samples

    def get_raw_size(self) -> int:
        return self.raw_size

    def get_zip_size(self) -> int | None:
        return self.zip_size


class ShardAttributes:
    """What mosaic's dataset says of its shards and streams. A subclass may assign to any of these."""

    data_description: Description

    @cached_property
    def shards(self) -> list[ShardSummary]:
        infos = self.data_description.processor.shards.infos
        return [ShardSummary(i.samples, i.compression, i.raw.size, i.zipped and i.zipped.size) for i in infos]

    @cached_property
    def num_shards(self) -> int:
        return len(self.data_description.processor.shards.infos)

    @cached_property
    def num_streams(self) -> int:
        return len(self.data_description.order.parts)

    @cached_property
    def samples_per_shard(self) -> Ints:
        return np.diff(self.data_description.order.shard_starts)

    @cached_property
    def shards_per_stream(self) -> Ints:
        return np.diff(self.data_description.order.first_shards)

    @cached_property
    def stream_per_shard(self) -> Ints:
        return np.repeat(np.arange(self.num_streams), self.shards_per_stream)

    @cached_property
    def samples_per_stream(self) -> Ints:
        return np.array([part.sizes.sum() for part in self.data_description.order.parts])
