"""The parts of samples that came after a dataset's first. Users' splits depend on every value given here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamkit.errors import ConfigError
from streamkit.order.hashing import Ints, hash_each, hash_of
from streamkit.order.mixing import apportion, interleave
from streamkit.order.strata import Codes, shuffled_within

_STEPS = 1_000_000  # to which a share is rounded


class SplitColumns(NamedTuple):
    """The columns that a split goes by, with a code for each sample. Equal values have one code."""

    classes: Codes
    groups: Codes | None
    keys: Codes | None

    def take(self, places: Ints | slice) -> "SplitColumns":
        return SplitColumns(
            self.classes[places], *(None if codes is None else codes[places] for codes in self[1:])
        )


class Arrivals(NamedTuple):
    """When each sample joined its stream."""

    streams: Ints
    #: Among all that its stream has ever had.
    numbers: Ints
    #: 0 for those that the stream began with, and then one more with each append.
    batches: Ints
    #: A corrected sample is not dealt. Its former self is, which is in the line too.
    is_dealt: NDArray[np.bool_]

    @staticmethod
    def of(stream: int, numbers: Ints, ends: Ints, is_dealt: NDArray[np.bool_] | None = None) -> "Arrivals":
        """The arrivals of one stream's samples. `ends` are the numbers at which its batches end."""
        is_dealt = np.ones(len(numbers), bool) if is_dealt is None else is_dealt
        return Arrivals(
            np.full(len(numbers), stream), numbers, np.searchsorted(ends, numbers, "right"), is_dealt
        )

    @staticmethod
    def join(many: Sequence["Arrivals"]) -> "Arrivals":
        return many[0] if len(many) == 1 else Arrivals(*map(np.concatenate, zip(*many, strict=True)))


def split_over_time(
    everyone: SplitColumns,
    arrivals: Arrivals,
    shares: Sequence[float],
    seed: int,
    split_first: Callable[[SplitColumns], Codes],
    has_former: bool,
    stream_count: int,
) -> Codes:
    """Each sample's part. `split_first` is given the first batch, just as it was when that was all."""
    names = arrivals.streams << 48 | arrivals.numbers
    places, corrected = np.flatnonzero(arrivals.is_dealt), np.flatnonzero(~arrivals.is_dealt)
    if has_former:  # they go back to where they stood
        places = places[np.argsort(names[places], kind="stable")]
    line = everyone.take(places)
    keys = by_first_appearance(line.keys) if has_former and line.keys is not None else line.keys
    is_later = arrivals.batches[places] > 0
    order, count = np.argsort(is_later, kind="stable"), int((~is_later).sum())
    places, line = places[order], line._replace(keys=keys).take(order)
    groups = None if line.groups is None else by_first_appearance(line.groups)
    line, streams = (
        SplitColumns(by_first_appearance(line.classes), groups, line.keys),
        arrivals.streams[places],
    )

    first = line.take(slice(count))
    parts: Codes = np.empty(len(names), np.min_scalar_type(len(shares)))
    parts[places[:count]] = split_first(
        first._replace(classes=first.classes * stream_count + streams[:count])
    )
    leaders = _leaders(line, count, streams)
    is_new = (leaders == np.arange(len(places))) & is_later[order]
    for stream in np.flatnonzero(np.bincount(streams[is_new])).tolist():
        is_own = streams == stream
        classes = by_first_appearance(line.classes[is_own]) if stream_count > 1 else line.classes
        new = places[is_own & is_new]
        parts[new] = _deal_later(
            shares, hash_of(seed, stream), classes[is_new[is_own]], arrivals.batches[new]
        )
    parts[places] = parts[places[leaders]]

    # A correction may bring a sample into a filtered view. It goes by its key, its group, or else by chance.
    parts[corrected] = _parts_at(shares, _turns(hash_of(seed), names[corrected]))
    for codes in (everyone.groups, everyone.keys):
        if codes is not None and len(corrected):
            both = np.concatenate([places, corrected])
            parts[corrected] = parts[both[firsts_of(codes[both])[len(places) :]]]
    return parts


def _leaders(line: SplitColumns, count: int, streams: Ints) -> Ints:
    """For each sample, the sample whose part it gets.

    The first `count` lead themselves. A later one follows the first with its key, or else with its group.
    """
    own = leaders = np.arange(len(streams))
    for codes in (line.groups, line.keys):
        if codes is not None:
            firsts = firsts_of(codes)
            leaders = np.where((firsts < own) & (own >= count), firsts, leaders)
    if ((leaders >= count) & (streams[leaders] != streams)).any():
        raise ConfigError(
            "A group was appended to several of the streams, and nothing says which had it first, so its "
            "side could change. Split each stream by itself, and mix the parts."
        )
    return _roots(leaders)


def _deal_later(shares: Sequence[float], key: int, classes: Codes, batches: Ints) -> Codes:
    """The parts of appended samples.

    Each class goes on where its last batch stopped, so that many small batches also keep to the shares.
    """
    line = shuffled_within(classes.astype(np.int64) * (int(batches.max()) + 1) + batches, key)
    counts = np.bincount(classes)
    starts = _turns(key, np.arange(len(counts))) - (np.cumsum(counts) - counts)
    turns = np.empty(len(line), np.int64)
    turns[line] = np.arange(len(line)) + np.repeat(starts, counts)
    return _parts_at(shares, turns)


def _turns(key: int, numbers: Ints) -> Ints:
    """A pseudo-random turn, from 0 to `_STEPS`, for each number."""
    return (hash_each(key, numbers) % np.uint64(_STEPS)).astype(np.int64)


def _parts_at(shares: Sequence[float], turns: Ints) -> Codes:
    """The part that each turn falls to. Any run of turns keeps to the shares, within a sample or two."""
    parts = np.empty(len(turns), np.min_scalar_type(len(shares)))
    for part, where, _ in interleave(apportion(_STEPS, shares), turns):
        parts[where] = part
    return parts


def firsts_of(codes: Codes) -> Ints:
    """For each sample, the first that has its code."""
    firsts = np.full(int(codes.max(initial=0)) + 1, len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    return firsts[codes]


def _roots(parents: Ints) -> Ints:
    """The root of each node in a forest, by pointer jumping."""
    while True:
        grandparents = parents[parents]
        if np.array_equal(parents, grandparents):
            return parents
        parents = grandparents


def by_first_appearance(codes: Codes) -> Codes:
    """The same groups, numbered from 0 in the order in which they come."""
    firsts = firsts_of(codes)
    numbers: Codes = (np.cumsum(firsts == np.arange(len(codes))) - 1)[firsts]
    return numbers


def merge_groups_by_key(groups: Codes, keys: Codes) -> Codes:
    """The groups, with any that share a key made one."""
    labels, firsts = np.arange(int(groups.max()) + 1), firsts_of(keys)
    while True:
        ours, theirs = labels[groups], labels[groups[firsts]]
        if np.array_equal(ours, theirs):
            return by_first_appearance(ours)
        np.minimum.at(labels, np.maximum(ours, theirs), np.minimum(ours, theirs))
        labels = _roots(labels)
