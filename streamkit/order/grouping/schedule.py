"""An epoch as stretches of the order, each regrouped into steps by a rule.

A *slot* is a place in the regrouped epoch, and a state counts slots. A stretch's slots hold the samples of
the same positions, except after a resume with other ranks or batches: what the old stretch had left then
comes first.
"""

import heapq
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streamkit.errors import ConfigError, StateError
from streamkit.memo import Memo
from streamkit.order.grouping.rules import FULL, USUAL_STEPS, Budget, Rule, UnevenRule, Values
from streamkit.order.hashing import Ints, hash_each, hash_of
from streamkit.order.plan import BatchPlan
from streamkit.order.sequence import Order, Part
from streamkit.order.strata import split_by
from streamkit.threads import ForkSafeLock

CHANGED_VALUES = (
    "The state does not fit these batches: the values that `batch_by` goes by have changed. Open the "
    "version that it was saved with, and give `batch_by` the same column."
)
_STRETCHES_KEPT = 3
_AT_ONCE = 1 << 20  # samples, so that temporary arrays stay small
#: Where epochs differ in their samples, the steps allow for costs this many standard deviations above the
#: mean.
_DEVIATIONS = 5


class Cut(NamedTuple):
    """How an epoch is cut into steps from the slot `origin` on."""

    ranks: int
    batch_size: int
    ending: Any
    limit: float | None
    origin: int


class Stretch(NamedTuple):
    """The samples of some steps, sorted by step and by rank."""

    positions: Ints
    samples: Ints
    steps: Ints  # counted from the stretch's first
    ranks: Ints
    is_repeat: Any
    ends: Ints  # by step: the slot that all ranks have reached after it
    checksum: int  # of which samples each step has


class Schedule(ABC):
    """The steps of an epoch under the last of its `cuts`."""

    #: The slots at which the stretches begin, and the last ends.
    edges: list[int]
    steps: int

    def __init__(self, order: Order, epoch: int, rule: Rule, cuts: Sequence[Cut]) -> None:
        self.order, self.epoch, self.cut = order, epoch, cuts[-1]
        self.rule = (
            replace(rule, limit=self.cut.limit) if isinstance(rule, Budget) and self.cut.limit else rule
        )
        #: The positions in the slots from the origin on, as far as they are not the slots' own.
        self.carried: Ints = np.zeros(0, np.int64)
        if len(cuts) > 1:
            self.carried = schedule_of(order, epoch, rule, cuts[:-1])._left_at(self.cut.origin)
        self._stretches: Memo[Stretch] = Memo(_STRETCHES_KEPT)
        # In the epoch that an append falls in, the streams are as they were before it.
        self._parts = [
            part.first(fresh.shards) for part, fresh in zip(order.parts, order.passes.fresh, strict=True)
        ]

    @abstractmethod
    def steps_before(self, number: int) -> int:
        """How many steps the stretches before that one have."""

    @abstractmethod
    def _arranged(self, number: int) -> Stretch:
        """Work out which step and rank each sample of a stretch goes to."""

    def positions(self, slots: Ints) -> Ints:
        """The position of the order that each slot holds before it is regrouped."""
        places = slots - self.cut.origin
        is_carried = (places >= 0) & (places < len(self.carried))
        positions = slots.copy()
        positions[is_carried] = self.carried[places[is_carried]]
        return positions

    def stretch(self, number: int, keep: bool = True) -> Stretch:
        return self._stretches.get(number, lambda: self._arranged(number), keep)

    def stretch_at(self, slot: int) -> int:
        """The number of the stretch that holds a slot."""
        return min(max(bisect_right(self.edges, slot) - 1, 0), len(self.edges) - 2)

    def stretch_of(self, step: int) -> int:
        """The number of the stretch that holds a step."""
        return next(n for n in range(len(self.edges) - 1) if self.steps_before(n + 1) > step)

    def steps_until(self, slot: int) -> int:
        """How many steps lead to a slot. Raises StateError if no step ends there."""
        if slot <= self.cut.origin or slot >= self.edges[-1]:
            return self.steps if slot > self.cut.origin else 0
        number = self.stretch_at(slot)
        if slot == self.edges[number]:
            return self.steps_before(number)
        ends = self.stretch(number).ends.tolist()
        if slot not in ends:
            raise StateError(CHANGED_VALUES)
        return self.steps_before(number) + int(ends.index(slot)) + 1

    def _left_at(self, slot: int) -> Ints:
        """The positions that are still to come, as far as they are not those of the slots from there on."""
        left, later = np.zeros(0, np.int64), slot
        if self.cut.origin < slot < self.edges[-1] and slot not in self.edges:
            number = self.stretch_at(slot)
            stretch, taken = self.stretch(number), self.steps_until(slot) - self.steps_before(number)
            left = np.sort(stretch.positions[(stretch.steps >= taken) & ~stretch.is_repeat])
            later = self.edges[number + 1]
        return np.concatenate([left, self.carried[later - self.cut.origin :]])

    def _values_of(self, stream: int) -> Values:
        part, first = self._parts[stream], self.order.shard_starts[self.order.first_shards[stream]]
        values = self.rule.values[first : first + part.sizes.sum()]
        return values if part.chosen is None else values[part.chosen]

    def _all_values(self) -> Values:
        by_stream = [self._values_of(stream) for stream, count in enumerate(self.order.counts) if count]
        return np.concatenate(by_stream) if len(by_stream) > 1 else by_stream[0]

    def _steps_in_a_stretch(self, step_size: int) -> int:
        """What the rule wants, as far as a cache can be expected to hold the shards of so many samples."""
        in_windows = sum(
            max(fresh.window, 1) * part.size // len(part.sizes)
            for part, fresh in zip(self._parts, self.order.passes.fresh, strict=True)
        )
        most = max(self.order.total // 16, in_windows // 2) // step_size
        return max(min(self.rule.steps_wanted(self._all_values(), self.cut.batch_size), most), USUAL_STEPS)

    def _key(self, number: int) -> int:
        """The seed of a stretch's random choices."""
        return hash_of(self.order.seed, self.epoch * self.order.shuffle, self.edges[number], 1)

    def _line(self, number: int, values: Values) -> Ints:
        return self.rule.line(values, self.cut.batch_size, self._key(number), is_alone=len(self.edges) == 2)

    def _shuffled_steps(self, number: int, count: int, fixed: int) -> Ints:
        """A permutation of a stretch's steps that leaves the last `fixed` in place.

        It is the same on all ranks, so that a step's batches are alike.
        """
        moved = np.argsort(hash_each(self._key(number), np.arange(max(count - fixed, 0))))
        return np.concatenate([moved, np.arange(len(moved), count)])

    def _sorted(
        self,
        number: int,
        positions: Ints,
        samples: Ints,
        places: Ints,
        steps: Ints,
        ranks: Ints,
        is_repeat: Any,
    ) -> Stretch:
        """Build a `Stretch` from an assignment of its samples.

        `places` are in `positions` and `samples`, and each goes to one of the `steps` and `ranks`.
        """
        order = np.lexsort((is_repeat, ranks, steps))
        places, ends = places[order], self.edges[number] + np.cumsum(np.bincount(steps[~is_repeat]))
        if number == len(self.edges) - 2:
            ends[-1] = self.order.total
        steps = steps[order]
        checksum = int(hash_each(0, positions[places] * len(ends) + steps).sum() >> np.uint64(32))
        return Stretch(
            positions[places], samples[places], steps, ranks[order], is_repeat[order], ends, checksum
        )


class EvenSchedule(Schedule):
    """A schedule whose steps have the sizes, and whose ranks the samples, that they have without a rule."""

    def __init__(self, order: Order, epoch: int, rule: Rule, cuts: Sequence[Cut]) -> None:
        super().__init__(order, epoch, rule, cuts)
        ranks, batch_size, ending, _, origin = self.cut
        self._plain = BatchPlan(order, epoch, origin, 0, ranks, batch_size, ending)
        self.steps = len(self._plain)
        count = max(self.steps // self._steps_in_a_stretch(ranks * batch_size), 1)
        self._firsts = np.arange(count + 1) * self.steps // count
        self.edges = np.minimum(origin + self._firsts * ranks * batch_size, order.total).tolist()

    def steps_before(self, number: int) -> int:
        return int(self._firsts[number])

    def _arranged(self, number: int) -> Stretch:
        bounds, count = self._plain.bounds(*self._firsts[number : number + 2]), self.cut.ranks
        slots, sizes = np.arange(bounds[0], bounds[-1]), np.diff(bounds)
        positions = self.positions(self._plain.positions(slots))
        samples, is_repeat = self.order.samples(self.epoch, positions), slots >= self.order.total
        steps, ranks = np.repeat(np.arange(len(sizes)), sizes), np.zeros_like(slots)
        shares = sizes[:, None] // count + (np.arange(count) < sizes[:, None] % count)
        if count > 1:
            by_lane = np.lexsort((self.order.rank_keys(self.epoch, positions), steps))
            ranks[by_lane] = np.repeat(np.tile(np.arange(count), len(sizes)), shares.ravel())
        turns = self._shuffled_steps(
            number, len(sizes), fixed=int((sizes != count * self.cut.batch_size).sum())
        )
        places = np.arange(len(slots))
        for own in split_by(ranks, places[~is_repeat]):
            room = np.bincount(steps[own], minlength=len(sizes))
            by_step = np.argsort(np.repeat(turns, room[turns]), kind="stable")
            places[own] = own[self._line(number, self.rule.values[samples[own]])][by_step]
        return self._sorted(number, positions, samples, places, steps, ranks, is_repeat)


class _Costs(NamedTuple):
    """What all the samples of a schedule cost, in shares of a batch."""

    total: int
    variance: float  # 0 if no epoch has more than the total
    waste: int
    is_exact: bool = True


class UnevenSchedule(Schedule):
    """A schedule for batches that differ in size.

    The number of steps is an upper bound that holds in every epoch. Batches are halved to make up for it.
    """

    rule: UnevenRule

    def __init__(self, order: Order, epoch: int, rule: Rule, cuts: Sequence[Cut]) -> None:
        super().__init__(order, epoch, rule, cuts)
        ranks, origin = self.cut.ranks, self.cut.origin
        left = order.total - origin
        self._costs = costs = self._all_costs()
        self._waste = costs.waste + FULL * (ranks > 1)  # a rank may get one sample more than its share
        step_size = ranks * max(FULL * left // max(costs.total, 1), 1)
        count = max(left // (self._steps_in_a_stretch(step_size) * step_size), 1)
        self.edges = [*(origin + np.arange(count) * (left // ranks) // count * ranks).tolist(), order.total]
        self.steps = self._count_steps(left) if left else 0
        self._firsts, self._spent, self._lock = [0], 0, ForkSafeLock()

    def _count_steps(self, left: int) -> int:
        """The steps that are enough for the `left` samples in any epoch."""
        costs, ranks, count = self._costs, self.cut.ranks, len(self.edges) - 1
        bound = (_with_margin(costs.total, costs.variance) // ranks + count * self._waste) // FULL
        if count == 1 and costs.is_exact:
            values = self.rule.values[self._samples(self.cut.origin, self.order.total)[1]]
            needed = -(-len(self._batches(0, values)[1]) // ranks)
            return needed if ranks == 1 else max(min(bound, left // ranks), needed)
        # A rank needs a sample for each step. Where few can share a batch, some are repeated for the last.
        can_share = 2 * costs.total <= left * FULL and left >= ranks
        return min(bound, left // ranks if can_share else -(-left // ranks))

    def _samples(self, start: int, stop: int) -> tuple[Ints, Ints]:
        positions = self.positions(np.arange(start, stop))
        return positions, self.order.samples(self.epoch, positions)

    def _cost_of(self, start: int, stop: int) -> int:
        pieces = (self._samples(low, min(low + _AT_ONCE, stop))[1] for low in range(start, stop, _AT_ONCE))
        return sum(int(self.rule.costs(self.rule.values[own], self.cut.batch_size).sum()) for own in pieces)

    def _all_costs(self) -> _Costs:
        order, total, variance, is_exact = self.order, 0, 0.0, True
        for stream, (part, count) in enumerate(zip(self._parts, order.counts, strict=True)):
            if count:
                values, place = self._values_of(stream), order.passes.place(stream, self.epoch)
                own, spread = self._stream_costs(part, values)
                is_exact &= not (count % part.size or place.left % part.size or part.weights)
                if place.window or part.weights:
                    total, variance = total + -(-own * count // part.size), variance + spread * count
                else:
                    total += own * (count // part.size) + self._costliest_run(values, count % part.size)
        waste = self.rule.waste(self._all_values(), self.cut.batch_size)
        if self.cut.origin:
            return _Costs(self._cost_of(self.cut.origin, order.total), 0, waste)
        return _Costs(total, 0 if is_exact else float(f"{variance:.2g}"), waste, is_exact)

    def _costliest_run(self, values: Values, count: int) -> int:
        """The highest cost of `count` consecutive samples: in stored order, chance evens nothing out."""
        if not count:
            return 0
        sums = np.cumsum(self.rule.costs(np.concatenate([values, values[:count]]), self.cut.batch_size))
        return int((sums[count:] - sums[:-count]).max())

    def _stream_costs(self, part: Part, values: Values) -> tuple[int, float]:
        """The cost of a pass, and the variance that each sample adds to the cost of a part of one."""
        ends = np.cumsum(part.sizes)
        ends = np.unique([0, *(ends if part.chosen is None else np.searchsorted(part.chosen, ends))])
        sums, squares, weighted = np.zeros(len(ends) - 1, np.int64), 0.0, 0.0
        for number, (start, stop) in enumerate(zip(ends.tolist(), ends[1:].tolist(), strict=False)):
            costs = self.rule.costs(values[start:stop], self.cut.batch_size)
            sums[number], squares = costs.sum(), squares + float(np.square(costs, dtype=np.float64).sum())
            if part.weights:
                weighted += float(np.cumsum(costs * part.weights.values[start:stop])[-1])
        mean = int(sums.sum()) / part.size
        between_shards = float(np.square(sums - mean * np.diff(ends)).sum()) / part.size
        total = math.ceil(weighted / part.weights.total * part.size) if part.weights else int(sums.sum())
        return total, max(squares / part.size - mean**2, 0) + between_shards

    def steps_before(self, number: int) -> int:
        with self._lock:
            while len(self._firsts) <= number:
                self._firsts.append(self._firsts[-1] + self._steps_of_next_stretch(len(self._firsts) - 1))
            return self._firsts[number]

    def _steps_of_next_stretch(self, number: int) -> int:
        """The steps of the next stretch: those that it may need, and its share of those that are to spare."""
        start, stop = self.edges[number : number + 2]
        ranks, costs, left = self.cut.ranks, self._costs, self.steps - self._firsts[-1]
        if stop == self.order.total:
            return left
        cost = self._cost_of(start, stop)
        self._spent += cost
        share = (self.order.total - stop) / (self.order.total - self.cut.origin)
        later = costs.total - self._spent
        if costs.variance:
            later = _with_margin(int(costs.total * share), costs.variance * share)
        stretches_left = len(self.edges) - 2 - number
        own = cost // ranks + self._waste
        others = later // ranks + stretches_left * self._waste
        most_later = max((self.order.total - stop) // ranks, self.steps - (stop - self.cut.origin) // ranks)
        steps = max(own // FULL, left * own // (own + others), left - most_later)
        return max(min(steps, (stop - start) // ranks, left - stretches_left), 1)

    def _batches(self, number: int, values: Values) -> tuple[Ints, list[int]]:
        """The samples' order, and the sizes of the fewest batches that it can be cut into."""
        line = self._line(number, values)
        return line, list(self.rule.sizes(values[line], self.cut.batch_size))

    def _arranged(self, number: int) -> Stretch:
        count, ranks = self.steps_before(number + 1) - self.steps_before(number), self.cut.ranks
        positions, samples = self._samples(*self.edges[number : number + 2])
        values = self.rule.values[samples]
        # Each rank keeps to its own lanes, as far as they have its share of the costs.
        by_lane = np.argsort(self.order.rank_keys(self.epoch, positions), kind="stable")
        costs = self.rule.costs(values[by_lane], self.cut.batch_size)
        ends = np.cumsum(costs)
        owners = (ends - costs) // -(-int(ends[-1]) // ranks)
        by_rank = [
            (own, *self._batches(number, values[own]))
            for own in np.split(by_lane, np.searchsorted(owners, range(1, ranks)))
        ]
        if all(len(sizes) <= count <= len(own) for own, _, sizes in by_rank):
            places = np.concatenate([own[line] for own, line, _ in by_rank])
            sizes = np.concatenate([_halved(sizes, count) for _, _, sizes in by_rank])
            ranks_of, steps_of = np.divmod(np.arange(ranks * count), count)
        else:  # there are hardly more samples than batches
            places, fewest = self._batches(number, values)
            if len(fewest) > ranks * count:
                raise ConfigError(
                    f"The samples of epoch {self.epoch} need more than its {self.steps:,} steps, since they "
                    "are unlike those of an average epoch. Shuffle the dataset, or let an epoch take all "
                    "of each stream."
                )
            sizes = _halved(fewest, min(ranks * count, len(places)))
            steps_of, ranks_of = np.divmod(np.arange(ranks * count), ranks)
        repeats = ranks * count - len(sizes)
        places = np.append(places, places[-1:].repeat(repeats))
        sizes = np.append(sizes, np.ones(repeats, int))
        steps = self._shuffled_steps(number, count, fixed=repeats > 0)[steps_of]
        is_repeat = np.arange(len(places)) >= len(positions)
        return self._sorted(
            number, positions, samples, places, steps.repeat(sizes), ranks_of.repeat(sizes), is_repeat
        )


def _with_margin(total: int, variance: float) -> int:
    return total + math.ceil(_DEVIATIONS * math.sqrt(variance))


def _halved(sizes: Sequence[int], count: int) -> Ints:
    """`count` sizes for the same line, made by halving the largest batch again and again."""
    batches = list(zip((-size for size in sizes), np.cumsum([0, *sizes]).tolist(), strict=False))
    heapq.heapify(batches)
    while len(batches) < count:
        less, start = heapq.heappop(batches)
        heapq.heappush(batches, (less // 2, start))
        heapq.heappush(batches, (less - less // 2, start - less // 2))
    return np.diff([*sorted(start for _, start in batches), sum(sizes)])


def schedule_of(order: Order, epoch: int, rule: Rule, cuts: Sequence[Cut]) -> Schedule:
    return (UnevenSchedule if isinstance(rule, UnevenRule) else EvenSchedule)(order, epoch, rule, cuts)
