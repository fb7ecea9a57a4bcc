"""Which split each sample of an upload goes to. That follows from its key alone, so it stays put."""

import math
import re
from collections.abc import Collection, Mapping

import numpy as np

from streamkit.errors import ConfigError
from streamkit.order.hashing import Hashes
from streamkit.sources.base import Source
from streamkit.sources.chunks import ChunkedSource
from streamkit.write.plan.cuts import IndexedSamples, SplitSamples, places_in
from streamkit.write.plan.pools import PooledSamples, Share


def parse_shares(split: str | Mapping[str, float] | None) -> dict[str, float] | None:
    """Shares that sum to 1, from "train=0.8,val=0.2", a mapping, or one name for everything."""
    if split is None:
        return None
    try:
        if isinstance(split, str):
            pairs = [part.split("=") for part in split.split(",")] if "=" in split else [[split, "1"]]
            shares = {name.strip(): float(share.strip().removesuffix("%")) for name, share in pairs}
            if len(shares) < len(pairs):
                raise ValueError
        else:
            shares = {name: float(share) for name, share in split.items()}
        total = sum(shares.values())
        if not all(re.fullmatch(r"\w[\w.-]*", name) and share > 0 for name, share in shares.items()):
            raise ValueError
        if not any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100)):
            raise ValueError
    except (ValueError, TypeError, AttributeError):
        raise ConfigError(
            f"split={split!r} is not understood. Give names with shares that sum to 1, as in "
            "'train=0.7,val=0.15,test=0.15'."
        ) from None
    return {name: share / total for name, share in sorted(shares.items())}


def check_undivided(splits: Collection[str]) -> None:
    if len(splits) > 1:
        raise ConfigError(
            f"The source already has the splits {', '.join(splits)}. Leave out --split, or upload only the "
            "one that should be divided."
        )


def samples_of(source: Source, indices: np.ndarray) -> SplitSamples:
    if isinstance(source, ChunkedSource):
        return PooledSamples(source, range(len(source.chunks)), Share(), indices)
    return IndexedSamples(source, indices)


def divided(
    source: Source, shares: Mapping[str, float] | None, made_keys: Hashes | None
) -> dict[str, SplitSamples]:
    """Divide the source's samples among the splits, by `shares` or as the source names them.

    `made_keys` are the hashes of the keys, where the source does not know them itself.
    """
    if shares is None:
        if isinstance(source, ChunkedSource):
            return {name: PooledSamples(source, own, Share()) for name, own in source.split_chunks.items()}
        return {name: IndexedSamples(source, indices) for name, indices in source.splits.items()}
    check_undivided(list(source.split_names))
    if isinstance(source, ChunkedSource) and (
        len(shares) == 1 or not (source.reader.has_keys or made_keys is not None)
    ):
        # A row's name and number are its key, and nothing need be kept for each row.
        sizes, first = tuple(shares.values()), source.reader.first_key
        numbers = range(len(source.chunks))
        return {name: PooledSamples(source, numbers, Share(sizes, n, first)) for n, name in enumerate(shares)}
    from streamkit.catalog.keys import hash_texts

    indices = (
        np.arange(len(source)) if isinstance(source, ChunkedSource) else next(iter(source.splits.values()))
    )
    hashes = hash_texts(source.split_keys()) if made_keys is None else made_keys
    chosen = places_in(shares.values(), hashes[indices])
    return {name: samples_of(source, indices[chosen == place]) for place, name in enumerate(shares)}


def on_stored_sides(
    source: Source, splits: Mapping[str, SplitSamples], keys: Hashes, stored: Mapping[str, Hashes]
) -> dict[str, SplitSamples]:
    """`splits`, with each sample whose key is `stored` in another of them moved there."""
    names = list(dict.fromkeys([*splits, *stored]))
    sides = np.full(len(source), -1, np.int16)
    for name, samples in splits.items():
        sides[samples.indices()] = names.index(name)
    held = {names.index(name): np.isin(keys, own) for name, own in stored.items()}
    may_move = sides >= 0
    for side, is_held in held.items():
        may_move &= ~(is_held & (sides == side))
    if not any((is_held & may_move).any() for is_held in held.values()):
        return dict(splits)
    for side, is_held in held.items():
        sides[is_held & may_move] = side
    return {name: samples_of(source, np.flatnonzero(sides == side)) for side, name in enumerate(names)}
