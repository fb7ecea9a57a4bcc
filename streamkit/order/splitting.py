"""Which part of a random split each sample falls in. Users' splits depend on every value given here."""

from collections.abc import Sequence

import numpy as np

from streamkit.order.hashing import hash_each, hash_of
from streamkit.order.mixing import interleave
from streamkit.order.strata import CHUNK, Codes, counts_of, narrowest, shuffled_within


def split(sizes: Sequence[int], seed: int, classes: Codes, groups: Codes | None = None) -> Codes:
    """Each sample's part. Each part has its share of each class and, without `groups`, its exact size."""
    key = hash_of(seed, 0, 0, 0, 0)
    counts = counts_of(classes)
    # The rarest come first, so that what rounding leaves over falls on the classes that can bear it.
    by_rarity = np.lexsort((hash_each(hash_of(key, 0), np.arange(len(counts))), counts))
    strata = narrowest(np.argsort(by_rarity))[classes]
    if groups is not None:
        return _split_groups(sizes, key, strata.astype(np.uint32), groups)[groups]
    line, parts = shuffled_within(strata, key), np.empty(len(strata), np.min_scalar_type(len(sizes)))
    for start in range(0, len(line), CHUNK):
        for part, where, _ in interleave(sizes, np.arange(start, min(start + CHUNK, len(line)))):
            parts[line[start + where]] = part
    return parts


def _split_groups(sizes: Sequence[int], key: int, strata: Codes, groups: Codes) -> Codes:
    """Each group goes to the part that is furthest behind its share. It counts as of its rarest class."""
    members = np.bincount(groups)
    rarest = np.full(len(members), strata.max())
    np.minimum.at(rarest, groups, strata)
    # A group that would unbalance a part goes first, and where it fits best. The others go without a look
    # at their size, or the small parts would get the small groups.
    large = members > np.bincount(rarest, members)[rarest] * (min(sizes) / len(groups) / 4)
    line = shuffled_within(2 * rarest + ~large, key)
    parts, behind = np.empty(len(members), np.min_scalar_type(len(sizes))), [0] * len(sizes)
    for start in range(0, len(line), CHUNK):
        chunk, chosen = line[start : start + CHUNK], []
        for count, is_large in zip(members[chunk].tolist(), large[chunk].tolist(), strict=True):
            after = [lack + count * size for lack, size in zip(behind, sizes, strict=True)]
            needs = after if is_large else behind
            part = needs.index(max(needs))
            chosen.append(part)
            after[part] -= count * len(groups)
            behind = after
        parts[chunk] = chosen
    _fill_empty_parts(parts, len(sizes), line[np.argsort(members[line], kind="stable")[: 2 * len(sizes)]])
    return parts


def _fill_empty_parts(parts: Codes, count: int, smallest: Codes) -> None:
    """Move one of the `smallest` groups into each part that got none."""
    held = np.bincount(parts, minlength=count)
    for group in smallest:
        if held.min() == 0 and held[parts[group]] > 1:
            held[parts[group]] -= 1
            parts[group] = held.argmin()
            held[parts[group]] = 1
