"""One pass over one dataset: equal runs of the stored order, read side by side."""

from typing import NamedTuple

import numpy as np

from streamkit.order.hashing import Ints, hash_each, hash_of, permute

DEFAULT_WINDOW = 32


def power_of_two(number: int) -> int:
    """The largest power of two that is not above `number`."""
    return 1 << (max(number, 1).bit_length() - 1)


class Lanes:
    """What every pass shares: the lanes, and the segments into which their edges cut the shards.

    A `window` of 0 stands for the stored order.
    """

    def __init__(self, sizes: Ints, window: int) -> None:
        self.sizes, self.shuffle = sizes, window > 0
        self.total = int(sizes.sum())
        # A lane of one sample would be the same in every epoch.
        self.count = count = power_of_two(min(window, self.total // 2))
        self.lane_of_turn = np.arange(count) * (int(0.618 * count) | 1) % count
        self.turn_of_lane = np.argsort(self.lane_of_turn)
        lengths = self.total // count + (self.turn_of_lane < self.total % count)
        self.lane_starts = np.cumsum(lengths) - lengths
        shard_ends = np.cumsum(sizes)
        cuts = np.union1d(shard_ends, self.lane_starts)
        self.segment_lengths = np.diff(cuts)
        self.segment_shards = np.searchsorted(shard_ends, cuts[:-1], "right")
        self.segment_lanes = np.searchsorted(self.lane_starts, cuts[:-1], "right") - 1
        self.segment_offsets = cuts[:-1] - (shard_ends - sizes)[self.segment_shards]


class Locations(NamedTuple):
    """Where the samples at some positions are stored."""

    shards: Ints
    rows: Ints
    segments: Ints


class Pass:
    """The order of one pass, chosen by `key`. Its memory grows with the shards, not the samples."""

    def __init__(self, lanes: Lanes, key: int) -> None:
        self._lanes, self._key = lanes, key
        self._hashes = hash_each(hash_of(key, 0), np.arange(len(lanes.sizes)))
        if lanes.shuffle:
            self._segments = np.lexsort((self._hashes[lanes.segment_shards], lanes.segment_lanes))
        else:
            self._segments = np.arange(len(lanes.segment_shards))
        lengths = lanes.segment_lengths[self._segments]
        self._starts = np.cumsum(lengths) - lengths

    def _shifts(self, rounds: Ints) -> Ints:
        """By how much each round of the lanes is rotated. The last, short round is not."""
        count = self._lanes.count
        shifts = (hash_each(hash_of(self._key, 1), rounds) % np.uint64(count)).view(np.int64)
        return np.where(rounds < self._lanes.total // count, shifts, 0)

    def turns(self, positions: Ints) -> Ints:
        """Whose turn each position is: `lane_of_turn` gives the lane that it reads."""
        return (positions + self._shifts(positions // self._lanes.count)) % self._lanes.count

    def locate(self, positions: Ints, rows: bool = True) -> Locations:
        """Where the samples at these positions are stored.

        Without `rows`, the rows are left unshuffled, which saves most of the work.
        """
        lanes = self._lanes
        items = lanes.lane_starts[lanes.lane_of_turn[self.turns(positions)]] + positions // lanes.count
        places = np.searchsorted(self._starts, items, "right") - 1
        segments = self._segments[places]
        shards = lanes.segment_shards[segments]
        found = items - self._starts[places] + lanes.segment_offsets[segments]
        if lanes.shuffle and rows:
            found = permute(self._hashes[shards], lanes.sizes[shards], found)
        return Locations(shards, found, segments)

    def spans(self, turns: Ints | None) -> tuple[Ints, Ints, Ints]:
        """For each segment in the lanes of `turns`, or in all: its shard, and its first and last position."""
        lanes = self._lanes
        lane = lanes.segment_lanes[self._segments]
        turn = lanes.turn_of_lane[lane]
        first_round = self._starts - lanes.lane_starts[lane]
        last_round = first_round + lanes.segment_lengths[self._segments] - 1
        first, last = (
            r * lanes.count + (turn - self._shifts(r)) % lanes.count for r in (first_round, last_round)
        )
        chosen = slice(None) if turns is None else np.isin(turn, turns)
        return lanes.segment_shards[self._segments][chosen], first[chosen], last[chosen]
