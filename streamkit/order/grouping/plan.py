"""A rank's steps under `batch_by`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from streamkit.memo import Memo
from streamkit.order.grouping.rules import Rule
from streamkit.order.grouping.schedule import Cut, Schedule, Stretch, schedule_of
from streamkit.order.hashing import Ints
from streamkit.order.plan import EXACT_FORECAST, BatchPlan, Step
from streamkit.order.sequence import Order, Visits
from streamkit.order.strata import split_by

_SCHEDULES_KEPT = 6


@dataclass(eq=False)
class Grouping:
    """A rule, and the last few schedules that were made by it. Each costs a pass over its values."""

    rule: Rule
    _schedules: Memo[Schedule] = field(default_factory=lambda: Memo(_SCHEDULES_KEPT))

    def schedule(self, order: Order, epoch: int, cuts: tuple[Cut, ...]) -> Schedule:
        key = repr((order.passes, [bool(part.weights) for part in order.parts], epoch, cuts))
        return self._schedules.get(key, lambda: schedule_of(order, epoch, self.rule, cuts))


@dataclass(frozen=True, kw_only=True)
class GroupedPlan(BatchPlan):
    """A `BatchPlan` whose steps are regrouped by a rule.

    Its `start`, and its steps' ends, count slots. `cuts` say how the epoch was cut before `start`.
    """

    grouping: Grouping
    cuts: tuple[Cut, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        own = Cut(
            self.ranks, self.batch_size, self.ending, getattr(self.grouping.rule, "limit", None), self.start
        )
        earlier = self.cuts if self.start and self.cuts and self.cuts[-1].origin <= self.start else ()
        is_same = bool(earlier) and earlier[-1]._replace(origin=self.start) == own
        object.__setattr__(self, "cuts", earlier if is_same else (*earlier, own))

    @cached_property
    def _schedule(self) -> Schedule:
        return self.grouping.schedule(self.order, self.epoch, self.cuts)

    @cached_property
    def _taken(self) -> int:
        """How many of the schedule's steps lie before `start`."""
        return self._schedule.steps_until(self.start)

    def __len__(self) -> int:
        return self._schedule.steps - self._taken

    @property
    def repeats(self) -> int:
        left = self.order.total - self.cuts[-1].origin
        return max(self._schedule.steps * self.ranks - left, 0)

    @property
    def usual_batch_size(self) -> int:
        steps = max(self._schedule.steps * self.ranks, 1)
        return min(max(-(-(self.order.total - self.cuts[-1].origin) // steps), 1), self.batch_size)

    @property
    def held_positions(self) -> int:
        return int(np.diff(self._schedule.edges).max())

    def _locate(self, step: int) -> tuple[Stretch, int]:
        """The stretch that holds one of the plan's steps, and the step's number within it."""
        number = self._schedule.stretch_of(self._taken + step)
        return self._schedule.stretch(number), self._taken + step - self._schedule.steps_before(number)

    def _reached(self, steps: int) -> int:
        if not steps:
            return self.start
        stretch, step = self._locate(steps - 1)
        return int(stretch.ends[step])

    def positions_of(self, step: int) -> Ints:
        stretch, step = self._locate(step)
        positions: Ints = stretch.positions[stretch.steps == step]
        return positions

    def _to_come(self, number: int, ranks: range, keep: bool) -> tuple[Stretch, Ints]:
        """A stretch, and the places in it of what those ranks have yet to take."""
        stretch = self._schedule.stretch(number, keep)
        taken = self._taken - self._schedule.steps_before(number)
        is_theirs = (stretch.ranks >= ranks.start) & (stretch.ranks < ranks.stop)
        return stretch, np.flatnonzero(is_theirs & (stretch.steps >= taken))

    def blocks_over(self, first: int, last: int) -> range:
        return range(self._schedule.stretch_at(max(first, self.start)), self._schedule.stretch_at(last) + 1)

    def block(self, number: int, ranks: range) -> tuple[Ints, Ints]:
        stretch, places = self._to_come(number, ranks, keep=False)
        return stretch.samples[places], np.full(len(places), max(self._schedule.edges[number], self.start))

    def __iter__(self) -> Iterator[Step]:
        rule = self.grouping.rule
        if not len(self):
            return
        for number in self.blocks_over(self.start, self.order.total):
            stretch, places = self._to_come(number, range(self.rank, self.rank + 1), keep=True)
            seeds = self.order.seeds(self.epoch, stretch.positions)
            for own in split_by(stretch.steps, places):
                samples, end = stretch.samples[own], int(stretch.ends[stretch.steps[own[0]]])
                variants, repeats = rule.variants(rule.values[samples]), int(stretch.is_repeat[own].sum())
                yield Step(stretch.positions[own], samples, seeds[own], end, repeats, variants)

    def times(self, step: Step) -> Ints:
        return np.maximum(np.arange(step.end - len(step.samples), step.end), self.start)

    def visits(self, all_lanes: bool = False) -> Visits:
        """A shard is needed throughout each stretch that has any of its samples."""
        if not len(self):
            return Visits.join([])
        schedule, numbers = self._schedule, self.blocks_over(self.start, self.order.total)
        is_short = self.order.total - self.start <= EXACT_FORECAST
        own = (
            self._to_come(n, range(self.rank, self.rank + 1), False)
            for n in numbers[: None if is_short else 2]
        )
        positions = np.concatenate([stretch.positions[places] for stretch, places in own])
        if is_short:
            shards, first, last = self.order.visits(self.epoch, positions)
        else:
            shards, first, last = self.order.lane_visits(self.epoch, None if all_lanes else positions)
        edges, carried = np.array(schedule.edges), schedule.carried
        coming = last >= min(edges[numbers[0]], *carried[:1], self.start)
        last = np.maximum(last, max(self.cuts[-1].origin + len(carried) - 1, self.start))
        begins = edges[(np.searchsorted(edges, first, "right") - 1).clip(0, len(edges) - 2)]
        ends = edges[np.searchsorted(edges, last, "right").clip(1, len(edges) - 1)] - 1
        return Visits(shards, np.maximum(begins, self.start), ends).where(coming)

    def state(self, slot: int) -> dict[str, Any]:
        """What a state at that slot must say. Until `open` more steps are taken, it depends on the rule."""
        schedule = self._schedule
        number = schedule.stretch_at(slot)
        carried_to = self.cuts[-1].origin + len(schedule.carried)
        closes = schedule.stretch_at(max(slot, carried_to) - 1) + 1
        is_closed = slot >= carried_to and (slot in schedule.edges or slot >= schedule.edges[-1])
        state = {"by": self.grouping.rule.name, "cuts": list(map(list, self.cuts)), "open": 0, "check": 0}
        if not is_closed:
            state["open"] = schedule.steps_before(closes) - schedule.steps_until(slot)
            state["check"] = schedule.stretch(number).checksum
        return state
