"""How many samples each stream gives to an epoch, from the weights that the user gave."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from streamkit.errors import ConfigError
from streamkit.order.mixing import apportion
from streamkit.units import parse_count


class Weight(NamedTuple):
    """How much of a stream an epoch takes, as the user gave it."""

    proportion: float | None = None
    repeat: float | None = None
    choose: int | str | None = None


def samples_per_epoch(
    streams: Sequence[Weight], sizes: Sequence[int], epoch_size: int | str | None
) -> list[int]:
    """What each stream, of `sizes` samples, gives to an epoch."""
    total = None if epoch_size is None else parse_count(epoch_size, "epoch_size")
    shares = [float(stream.proportion) for stream in streams if stream.proportion is not None]
    if shares and len(shares) != len(streams):
        raise ConfigError(
            "Give `proportion` to every Stream or to none; it cannot mix with `repeat` or `choose`."
        )
    if total is not None and any(
        stream.repeat is not None or stream.choose is not None for stream in streams
    ):
        raise ConfigError(
            "`repeat` and `choose` fix the epoch's size. Drop `epoch_size`, or use `proportion`."
        )
    weights = shares or sizes
    if (shares or total is not None) and any(weights):
        counts = apportion(total or sum(sizes), weights)
    elif shares:
        counts = [0] * len(streams)
    else:
        counts = [_absolute(stream, size) for stream, size in zip(streams, sizes, strict=True)]
    if not any(counts) or any(count and not size for count, size in zip(counts, sizes, strict=True)):
        raise ConfigError(
            f"An epoch would take {counts} samples from streams that hold {list(sizes)}. "
            "Give a stream that has samples a weight above 0, and an empty one none."
        )
    if sum(counts) > sys.maxsize:
        raise ConfigError(
            f"An epoch of {sum(counts):,} samples is more than `len` can count. Lower `epoch_size` or the "
            f"streams' weights to {sys.maxsize:,} samples or fewer."
        )
    return counts


def _absolute(stream: Weight, size: int) -> int:
    """The samples that a stream of `size` gives to an epoch under `choose` or `repeat`."""
    if stream.choose is not None:
        return parse_count(stream.choose, "choose") if stream.choose else 0
    # Rounded first, or 0.29 of 100 would be 28.
    return size if stream.repeat is None else int(round(stream.repeat * size, 6))
