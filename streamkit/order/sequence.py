"""The one order: which sample stands at each position of each epoch."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamkit.memo import Memo
from streamkit.order.hashing import Hashes, Ints, hash_each, hash_of
from streamkit.order.lanes import DEFAULT_WINDOW, Lanes, Pass, power_of_two
from streamkit.order.mixing import interleave, interleaved_positions
from streamkit.order.passes import Passes, Place
from streamkit.order.strata import Codes, split_by
from streamkit.order.weights import SampleWeights, WeightedDraw

DEFAULT_SEED = 9176
# Beyond this many segments, the passes of a much-repeated stream are left out of a forecast.
_MOST_FORECAST = 1_000_000
#: A mix of more streams than this shares so many windows among them, by weight.
_WINDOWS = 4
_TURN_BITS = 32


class Part(NamedTuple):
    """One stream, as the order sees it."""

    sizes: Ints  # the samples in each shard
    per_epoch: int  # the samples it gives to an epoch
    chosen: Ints | None = None  # for a subset: its samples' numbers within the stream, ascending
    weights: SampleWeights | None = None  # of the chosen samples, or else of all
    is_packed: bool = False  # its samples are rows, whose documents change from pass to pass

    @property
    def size(self) -> int:
        return int(self.sizes.sum()) if self.chosen is None else len(self.chosen)

    def first(self, shards: int) -> "Part":
        """The stream as it was when it had only so many shards."""
        sizes, size = self.sizes[:shards], self.sizes[:shards].sum()
        rows = slice(size if self.chosen is None else np.searchsorted(self.chosen, size))
        chosen = None if self.chosen is None else self.chosen[rows]
        return Part(sizes, self.per_epoch, chosen, self.weights and self.weights.take(rows), self.is_packed)


class Visits(NamedTuple):
    """Each stretch of positions during which a shard is being read."""

    shards: Ints
    first: Ints
    last: Ints

    def where(self, selection: NDArray[Any]) -> "Visits":
        """The visits that a mask or an array of indices selects."""
        return Visits(*(column[selection] for column in self))

    @staticmethod
    def join(many: Sequence["Visits"]) -> "Visits":
        """All the visits, sorted by first position."""
        empty = np.zeros(0, np.int64)
        joined = Visits(*(np.concatenate([empty, *(one[i] for one in many)]) for i in range(3)))
        return joined.where(np.argsort(joined.first, kind="stable"))


class _OpenPass(NamedTuple):
    """One pass over a stream. It reads *slots*: a sample has one for each time that it comes."""

    order: Pass
    first_slots: Ints  # by shard
    slot_ends: Codes | None  # by sample, if there are weights
    rank_keys: Ints  # by turn
    variant: int


def _reversed_bits(turns: Ints) -> Ints:
    result = np.zeros_like(turns)
    for bit in range(int(turns.max(initial=0)).bit_length()):
        result |= (turns >> bit & 1) << (_TURN_BITS - 1 - bit)
    return result


def _variant(place: Place) -> int:
    """The seed by which a pass packs documents into rows.

    0 in stored order and in the very first pass, which then have the rows that `dataset[i]` gives.
    """
    is_later = place.window and (place.epoch or place.number)
    return hash_of(place.seed, place.epoch, place.number) >> 1 if is_later else 0


class Order:
    """Which sample stands at each position. Samples and shards are numbered through all the streams."""

    def __init__(
        self,
        parts: Sequence[Part],
        shuffle: bool = False,
        shuffle_seed: int = DEFAULT_SEED,
        shuffle_window: int = DEFAULT_WINDOW,
    ) -> None:
        self.parts, self.shuffle = parts, shuffle
        self.seed, self.window = shuffle_seed, power_of_two(shuffle_window)
        self.counts = [part.per_epoch for part in parts]
        self.total = sum(self.counts)
        # Under weights a pass is one draw, of as many samples as the stream gives to an epoch.
        lengths = [part.per_epoch if part.weights else part.size for part in parts]
        fresh = [
            Place(self.seed, self._window_of(part) * shuffle, 0, stream, 0, lengths[stream], len(part.sizes))
            for stream, part in enumerate(parts)
        ]
        self.passes = Passes(self.counts, fresh, fresh)
        self.first_shards = np.cumsum([0, *(len(part.sizes) for part in parts)])
        self.shard_starts = np.cumsum(np.concatenate([[0], *(part.sizes for part in parts)]))
        self._later: Self | None = None
        self._draws: dict[tuple[int, Place], WeightedDraw] = {}
        self._open_passes: Memo[_OpenPass] = Memo(3 * len(parts))

    def _window_of(self, part: Part) -> int:
        """How many of a stream's shards are mixed at a time."""
        if len(self.parts) <= _WINDOWS:
            return self.window
        return min(power_of_two(_WINDOWS * self.window * part.per_epoch // max(self.total, 1)), self.window)

    def with_passes(self, passes: Passes) -> Self:
        """The same streams and settings, going on from other places."""
        other = copy.copy(self)
        other.passes = passes
        return other

    def in_epoch(self, epoch: int) -> Self:
        """Itself; or with the counts from before an append, for the epoch that was under way then."""
        order = self._later or self
        if not order.passes.ending or epoch != order.passes.first_epoch:
            return order
        old = order.with_passes(order.passes.ending)
        old.counts, old.total = list(old.passes.counts), sum(old.passes.counts)
        old.lanes, old._later = order.lanes, order
        return old

    @property
    def settings(self) -> dict[str, int]:
        """The arguments that give this order."""
        return {"shuffle": self.shuffle, "shuffle_seed": self.seed, "shuffle_window": self.window}

    @cached_property
    def lanes(self) -> list[Lanes]:
        """Each stream's lanes. Under weights they are epoch 0's: others differ only in slots per shard."""
        return [self._lanes(stream, place)[0] for stream, place in enumerate(self.passes.fresh)]

    def _lanes(self, stream: int, place: Place) -> tuple[Lanes, Codes | None]:
        """The lanes of a pass and, under weights, where each sample's slots end."""
        part = self.parts[stream].first(place.shards)
        ends, slot_ends = np.cumsum(part.sizes), None
        if part.chosen is not None:
            ends = np.searchsorted(part.chosen, ends)
        if part.weights and place.length:
            key = stream, place._replace(epoch=0, number=0)
            if key not in self._draws:
                seed = hash_of(place.seed, place.stream, 0)
                self._draws[key] = WeightedDraw(part.weights, place.length, seed)
            slot_ends = self._draws[key].running_counts(place.epoch)
            ends = np.where(ends > 0, slot_ends[ends - 1].astype(np.int64), 0)
        return Lanes(np.diff(ends, prepend=0), place.window), slot_ends

    def _open_pass(self, stream: int, place: Place) -> _OpenPass:
        place = place._replace(left=0)
        return self._open_passes.get((stream, place), lambda: self._new_open_pass(stream, place))

    def _new_open_pass(self, stream: int, place: Place) -> _OpenPass:
        lanes, slot_ends = self._lanes(stream, place)
        order = Pass(lanes, hash_of(place.seed, place.epoch, place.stream, place.number))
        keys = _reversed_bits(np.arange(lanes.count))
        if 0 < place.window < self.window:  # streams with few lanes would all crowd on the first ranks
            keys += (1 << _TURN_BITS) // lanes.count * stream // len(self.parts)
        variant = _variant(place) if self.parts[stream].is_packed else 0
        return _OpenPass(order, np.cumsum(lanes.sizes) - lanes.sizes, slot_ends, keys, variant)

    def _split(self, epoch: int, positions: Ints) -> Iterator[tuple[int, _OpenPass, Ints, Ints]]:
        """By stream and pass: which of `positions` fall there, and where in that pass."""
        for stream, where, inner in interleave(self.counts, positions):
            # Counted from the end of the pass that the last epoch left unfinished, which gets the number -1.
            beyond = inner - self.passes.place(stream, epoch).left
            numbers = np.maximum(beyond // self.passes.fresh[stream].length, -1)
            for group in split_by(numbers, np.arange(len(numbers))):
                place = self.passes.place(stream, epoch, int(inner[group[0]]) + 1)
                yield stream, self._open_pass(stream, place), where[group], beyond[group] % place.length

    def _map_passes(
        self, epoch: int, positions: Ints, values: Callable[[_OpenPass, Ints], Ints | int]
    ) -> Ints:
        """A value for each position, from `values` of its pass and of its place in that pass."""
        result = np.empty_like(positions)
        for _, reading, where, inner in self._split(epoch, positions):
            result[where] = values(reading, inner)
        return result

    def rank_keys(self, epoch: int, positions: Ints) -> Ints:
        """Sorting a step by these gives a rank the same lanes in every step, and so its own shards."""
        return self._map_passes(epoch, positions, lambda one, inner: one.rank_keys[one.order.turns(inner)])

    def samples(self, epoch: int, positions: Ints) -> Ints:
        """The number of the sample at each position."""
        samples = np.empty_like(positions)
        for stream, (order, first_slots, slot_ends, *_), where, inner in self._split(epoch, positions):
            shards, rows, _ = order.locate(inner)
            found, chosen = first_slots[shards] + rows, self.parts[stream].chosen
            if slot_ends is not None:
                found = np.searchsorted(slot_ends, found.astype(slot_ends.dtype), "right")
            base = self.shard_starts[self.first_shards[stream]]
            samples[where] = base + (found if chosen is None else chosen[found])
        return samples

    def variants(self, epoch: int, positions: Ints) -> Ints | None:
        """For packed streams: what names the pass that each position falls in."""
        if not any(part.is_packed for part in self.parts):
            return None
        return self._map_passes(epoch, positions, lambda one, _: one.variant)

    def seeds(self, epoch: int, positions: Ints) -> Hashes:
        """What the transform's generators start from at each position."""
        return hash_each(hash_of(self.seed, epoch), positions)

    def visits(self, epoch: int, positions: Ints) -> Visits:
        """The visits that exactly these positions make."""
        found = []
        for stream, reading, where, inner in self._split(epoch, positions):
            shards, _, segments = reading.order.locate(inner, rows=False)
            order = np.lexsort((positions[where], segments))
            starts = np.flatnonzero(np.diff(segments[order], prepend=-1))
            times, base = positions[where][order], self.first_shards[stream]
            found.append(
                Visits(base + shards[order][starts], times[starts], np.maximum.reduceat(times, starts))
            )
        return Visits.join(found)

    def lane_visits(self, epoch: int, probes: Ints | None) -> Visits:
        """The whole epoch's visits in all lanes, or in those on which `probes` fall.

        It looks at no position.
        """
        found = []
        turns: dict[int, Ints | None] = {stream: None for stream, count in enumerate(self.counts) if count}
        if probes is not None:
            probed = self._map_passes(epoch, probes, lambda one, inner: one.order.turns(inner))
            turns = {stream: np.unique(probed[where]) for stream, where, _ in interleave(self.counts, probes)}
        for stream, own_turns in turns.items():
            count, taken = self.counts[stream], 0
            for _ in range(2 + _MOST_FORECAST // (len(self.lanes[stream].segment_shards) + 1000)):
                place = self.passes.place(stream, epoch, taken + 1)
                taken += 1 + place.left
                shards, first, last = self._open_pass(stream, place).order.spans(own_turns)
                first, last = first + (taken - place.length), last + (taken - place.length)
                within = (first < count) & (last >= 0)
                times = (
                    interleaved_positions(self.counts, stream, at[within].clip(0, count - 1))
                    for at in (first, last)
                )
                found.append(Visits(self.first_shards[stream] + shards[within], *times))
                if taken >= count:
                    break
        return Visits.join(found)
