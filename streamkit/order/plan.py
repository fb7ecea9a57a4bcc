"""How an epoch's positions are cut into steps, and each step among the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Literal, NamedTuple, Self

import numpy as np

from streamkit.order.hashing import Hashes, Ints
from streamkit.order.passes import Position
from streamkit.order.sequence import Order, Visits

_CHUNK = 16_384  # positions worked out at once, which spreads numpy's cost per call
EXACT_FORECAST = 262_144


class Step(NamedTuple):
    """One rank's share of a step, in position order."""

    positions: Ints
    samples: Ints
    seeds: Hashes
    end: int  # the position that all ranks have reached after it
    repeats: int = 0  # its last so many samples have come before, and only keep the ranks' steps equal
    #: For each sample, if it can be made in several ways: its bucket, or the pass that its row is packed for.
    variants: Ints | None = None

    @staticmethod
    def join(steps: Sequence["Step"]) -> "Step":
        if len(steps) == 1:
            return steps[0]
        positions, samples, seeds, ends, _, variants = zip(*steps, strict=True)
        joined = None if variants[0] is None else np.concatenate(variants)
        return Step(
            np.concatenate(positions), np.concatenate(samples), np.concatenate(seeds), ends[-1], 0, joined
        )


@dataclass(frozen=True)
class BatchPlan:
    """The steps of an epoch from `start` on, as one rank takes them. It reads nothing and never changes."""

    order: Order
    epoch: int
    start: int
    rank: int
    ranks: int
    batch_size: int
    #: What becomes of a last step that is short. It is dropped; or a rank that would get nothing borrows from
    #: the step before, if it can, or repeats a sample; or samples are repeated until all ranks have as many.
    ending: Literal["drop", "borrow", "repeat", "even"] = "borrow"
    #: With several, this is one worker's share: each step is cut into pieces, which they take in turn.
    worker: int = 0
    workers: int = 1
    piece: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", self.order.in_epoch(self.epoch))

    def __len__(self) -> int:
        left, size = self.order.total - self.start, self.ranks * self.batch_size
        return left // size if self.ending == "drop" else -(-left // size)

    @property
    def following(self) -> Self:
        """The whole of the next epoch."""
        return replace(self, epoch=self.epoch + 1, start=0)

    def after(self, steps: int) -> Position:
        """Where so many steps lead, in this epoch or a later one."""
        if steps > len(self):
            epochs, rest = divmod(steps - len(self) - 1, len(self.following))
            return replace(self, epoch=self.epoch + 1 + epochs, start=0).after(rest + 1)
        return Position(self.epoch, self.order.total if steps == len(self) else self._reached(steps))

    def _reached(self, steps: int) -> int:
        """The position that so many steps lead to, short of the epoch's end."""
        return int(self.bounds(steps, steps)[0])

    @property
    def usual_batch_size(self) -> int:
        """The samples in a typical batch, by which memory and the cache are sized."""
        return self.batch_size

    @property
    def held_positions(self) -> int:
        """How many positions' shards must be on disk at once, besides those that the lanes are in."""
        return 0

    def times(self, step: Step) -> Ints:
        """When each of a step's samples is needed, on the scale of `visits`."""
        return np.maximum.accumulate(step.positions)

    @cached_property
    def _uneven_end(self) -> tuple[int, int]:
        """The samples that the last step borrows from the one before, and those that it repeats."""
        last = (self.order.total - self.start) % (self.ranks * self.batch_size)
        if self.ending == "drop" or not last:
            return 0, 0
        if self.ending == "even":
            return 0, -last % self.ranks
        lacking = max(self.ranks - last, 0)
        can_borrow = self.ending == "borrow" and len(self) > 1 and self.batch_size > 1
        return (lacking, 0) if can_borrow else (0, lacking)

    @property
    def repeats(self) -> int:
        """How many samples come a second time, so that every rank has a last batch."""
        return self._uneven_end[1]

    def bounds(self, low: int, high: int) -> Ints:
        """Where steps `low` to `high` begin, and where the last of them ends."""
        steps = np.arange(low, high + 1)
        bounds = np.minimum(
            self.start + steps * self.ranks * self.batch_size, self.order.total + self.repeats
        )
        return np.where(steps == len(self) - 1, bounds - self._uneven_end[0], bounds)

    def positions(self, slots: Ints) -> Ints:
        """The position that each slot reads. A *slot* is a position, or a place past the epoch's end.

        The slots past the epoch's end repeat the latest samples, whose shards are at hand.
        """
        total = self.order.total
        return np.where(slots < total, slots, (total - 1 - slots) % total) if self.repeats else slots

    def _slots(self, low: int, high: int, ranks: range | None = None) -> tuple[Ints, Ints]:
        """The slots of this rank, or of those `ranks`, in those steps, and how many of them fall in each."""
        bounds, ranks = self.bounds(low, high), ranks or range(self.rank, self.rank + 1)
        sizes, slots = np.diff(bounds), np.arange(bounds[0], bounds[-1])
        if len(ranks) == self.ranks:
            return slots, sizes
        steps = np.repeat(np.arange(len(sizes)), sizes)
        ranked = np.lexsort((self.order.rank_keys(self.epoch, self.positions(slots)), steps))
        each, extra = np.divmod(sizes, self.ranks)
        before, up_to = (rank * each + np.minimum(rank, extra) for rank in (ranks.start, ranks.stop))
        places = np.arange(len(steps)) - (bounds[:-1] - bounds[0])[steps]
        return slots[np.sort(ranked[(places >= before[steps]) & (places < up_to[steps])])], up_to - before

    def positions_of(self, step: int) -> Ints:
        """The positions of one step, over all ranks."""
        return self.positions(np.arange(*self.bounds(step, step + 1)))

    def _share(self, low: int, high: int, ranks: range | None = None) -> Ints:
        """The positions of this rank, or of those `ranks`, in those steps."""
        return self.positions(self._slots(low, high, ranks)[0])

    @property
    def _steps_at_once(self) -> int:
        return max(_CHUNK // (self.batch_size * self.ranks), 1)

    def blocks_over(self, first: int, last: int) -> range:
        """The numbers of the blocks that cover two times, and a step more on each side.

        A block is a few steps that are worked out at once.
        """
        low, high = ((time - self.start) // (self.ranks * self.batch_size) for time in (first, last))
        low, high = (min(max(step, 0), len(self) - 1) for step in (low - 1, high + 1))
        return range(low // self._steps_at_once, high // self._steps_at_once + 1)

    def block(self, number: int, ranks: range) -> tuple[Ints, Ints]:
        """The samples that those ranks have in a block, and the time of each."""
        low = number * self._steps_at_once
        positions = self._share(low, min(low + self._steps_at_once, len(self)), ranks)
        return self.order.samples(self.epoch, positions), positions

    def __iter__(self) -> Iterator[Step]:
        return islice(self._pieces(), self.worker, None, self.workers)

    def _pieces(self) -> Iterator[Step]:
        """This rank's steps, each cut into pieces of `piece` samples."""
        total, piece = self.order.total, self.piece or self.batch_size
        at_once = self._steps_at_once
        for low in range(0, len(self), at_once):
            high = min(low + at_once, len(self))
            slots, counts = self._slots(low, high)
            positions, unrepeated = self.positions(slots), int(np.searchsorted(slots, total))
            samples = self.order.samples(self.epoch, positions)
            seeds = self.order.seeds(self.epoch, positions)
            variants = self.order.variants(self.epoch, positions)
            ends = [*self.bounds(low, high)[1:-1].tolist(), self.after(high).offset]
            for (first, last), end in zip(pairwise([0, *np.cumsum(counts).tolist()]), ends, strict=True):
                cuts = [*range(first, last, piece), last]
                if self.piece and self.workers == 1 and not low + first and cuts[1:2] > [1]:
                    cuts.insert(1, 1)  # so that the first sample waits for no shard but its own
                for a, b in pairwise(cuts):
                    reached = end if b == last else int(positions[a])
                    own = None if variants is None else variants[a:b]
                    yield Step(positions[a:b], samples[a:b], seeds[a:b], reached, max(b - unrepeated, 0), own)

    def visits(self, all_lanes: bool = False) -> Visits:
        """When this rank may read which shard. A long epoch is forecast by lanes.

        Unless it takes `all_lanes`, it takes those that its first steps read, and may miss a rare one.
        """
        count, size = len(self), self.batch_size * self.ranks
        if not count:
            return Visits.join([])
        if count <= 2 or count * size <= EXACT_FORECAST:
            return self.order.visits(self.epoch, self._share(0, count))
        probed = min(max(4 * _CHUNK // size, 1), count - 2)
        shards, first, last = self.order.lane_visits(
            self.epoch, None if all_lanes else self._share(0, probed)
        )
        coming = (last >= self.start) & (first < self.bounds(count, count)[0])
        usual = Visits(shards, np.maximum(first, self.start), last).where(coming)
        # The last two steps are cut unevenly, so they can stray into other ranks' lanes.
        return Visits.join([usual, self.order.visits(self.epoch, self._share(count - 2, count))])
