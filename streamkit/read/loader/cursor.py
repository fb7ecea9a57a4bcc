"""The cursor: where a run stands in each stream, and where its next iteration starts."""

import copy
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, Self

from streamkit.errors import ConfigError, StateError
from streamkit.order.grouping.plan import GroupedPlan, Grouping
from streamkit.order.passes import Position
from streamkit.order.plan import BatchPlan
from streamkit.read.dataset.description import Description
from streamkit.read.loader import state as states
from streamkit.read.loader.shared import History, SharedCursor
from streamkit.read.mosaic import compatibility
from streamkit.read.trainers import Purpose
from streamkit.units import whole_number


class Phase(IntEnum):
    """What the next iteration makes of the cursor's position."""

    READY = 0  # it starts there, or at the next epoch if no step is left
    NAMED = 1  # it starts there in any case, since that epoch was asked for by number
    BEGUN = 2  # it takes the next epoch, since an iteration has used this one


class Cursor:
    """A position in an order, whose passes turn it into a place in each stream.

    A dataset has one, which lies in shared memory. Each loader has one that follows it, its `leader`,
    wherever the user sends that. A new cursor starts after the last epoch in its `history`.

    Each setting of the order is the user's, or else a loaded state's, or else a trainer's.
    """

    def __init__(
        self,
        description: Description,
        history: History | None,
        leader: "Cursor | None" = None,
        shuffle: bool | None = None,
        grouping: Grouping | None = None,
    ) -> None:
        self.grouping = grouping
        #: Under `batch_by`, how the last epochs that it was in are cut into steps.
        self._grouped: dict[int, GroupedPlan] = {}
        self.description, self.history, self._leader = description, history, leader
        self._shared = None if leader else SharedCursor()
        #: What the user has asked of the dataset, and how much of that lies before a finished epoch.
        self._requests: list[Callable[[Cursor], None]] = []
        self._settled = 0
        self._followed: int = leader._settled if leader else 0
        options = description.options if shuffle is None else description.options._replace(shuffle=shuffle)
        self._given = options.order_settings
        self._saved: Mapping[str, Any] = {}
        self._removed: list[states.Entry] = []
        self.order = description.order_with(self._given)
        #: Where the user last put it.
        self.chosen: Position | None = None
        #: Whether a trainer takes batches before it trains on them, and how far it says that it has trained.
        self.reads_ahead = False
        self.trained: Position | None = None
        #: These count the calls that running iterations must notice.
        self.jumps = self.skips = 0
        self._first = Position(history.next_epoch(description.world()) if history else 0)
        if history and self._first.epoch:
            state = history.latest([stream.identity["samples"] for stream in description.streams])
            if state:
                self._saved = state["loaded_settings"]
                self.carry_on(state, self._first.epoch)
        self.go_to(self._first)

    def request(self, call: Callable[["Cursor"], None]) -> None:
        """Move a dataset's cursor, and so its loaders' too."""
        call(self.current())
        self._requests.append(call)

    def follow_requests(self, other: "Cursor") -> None:
        """Go where a dataset with the same order was sent, unless an epoch has been finished since."""
        if other.position >= self._first:
            for call in other._requests[other._settled :]:
                self.request(call)

    def current(self, joining: bool = False) -> Self:
        """Itself, once it has taken in what its leader was asked, or what its workers have done."""
        if self._leader:
            for call in self._leader._requests[self._followed :]:
                self._followed += 1
                call(self)
        if self._shared:
            epoch, offset, phase, order, reached, begun = self._shared.read(self.description.world(), joining)
            if order != self._order_hash():
                raise ConfigError(
                    "The DataLoader's persistent workers began before this state was loaded, and cannot "
                    "follow it to another order. Build the DataLoader after `load_state_dict`."
                )
            self.position, self.phase = Position(epoch, offset), Phase(phase)
            if begun:
                self.position, self.phase = Position(self.upcoming().epoch + begun - 1, reached), Phase.BEGUN
        return self

    def _order_hash(self) -> int:
        """What shows whether a worker's copy of the cursor has the same order."""
        passes = self.order.passes
        unfinished = [place for place in passes.places if place.left]
        return hash(
            (*self.order.settings.values(), *unfinished, *(passes.ending.fresh if passes.ending else ()))
        )

    @property
    def _total(self) -> int:
        """The samples in the epoch that it is in."""
        return self.order.in_epoch(self.position.epoch).total

    def used_for(self, purpose: Purpose) -> Self:
        """The cursor to read by: itself, or a copy that moves nothing else.

        Evaluation's is at the start of epoch 0, in which each sample comes once.
        """
        if purpose in (Purpose.UNKNOWN, Purpose.TRAINING):
            return self.current()
        other = copy.copy(self.current())
        other.history = other._shared = other._leader = None
        other._grouped = dict(self._grouped)
        if purpose is Purpose.EVALUATION:
            other.description = self.description.each_once
            other.order = other.description.order_with(self._given)
            other.go_to(Position(0))
        return other

    def plan(self, position: Position, rank: int, ranks: int, batch_size: int, ending: Any) -> BatchPlan:
        """A rank's steps from a position on."""
        arguments = (self.order, *position, rank, ranks, batch_size, ending)
        if self.grouping is None:
            return BatchPlan(*arguments)
        earlier = self._grouped.get(position.epoch)
        return GroupedPlan(*arguments, grouping=self.grouping, cuts=() if earlier is None else earlier.cuts)

    def follow(self, plan: BatchPlan) -> None:
        """Remember how `batch_by` has cut the plan's epoch, for states and for later plans.

        The epoch before is kept too, since a trainer that reads ahead may still be in it.
        """
        if isinstance(plan, GroupedPlan):
            before = {epoch: old for epoch, old in self._grouped.items() if epoch == plan.epoch - 1}
            self._grouped = before | {plan.epoch: plan}

    def start_for_trainer(self, epoch: int) -> Position:
        """Where a run with no checkpoint begins: at the trainer's `epoch`, unless a pass is unfinished."""
        is_within_a_pass = any(place.left for place in self.order.passes.at(self._first))
        return self.chosen or (self._first if is_within_a_pass else Position(epoch))

    def suggest(self, **settings: Any) -> None:
        """Take a trainer's settings of the order where the user has given none."""
        order = self.description.order_with({**settings, **self._saved, **self._given})
        self.order = order.with_passes(self.order.passes._replace(fresh=order.passes.fresh))

    def go_to(self, position: Position, phase: Phase = Phase.READY) -> None:
        """Put the cursor at `position`. Iterations that are running no longer move it."""
        if position.epoch < self.order.passes.first_epoch:  # back to before the mix last changed
            self.order, self._removed = self.description.order_with(self.order.settings), []
        # `start` is where the latest iteration began or the next will; `_served` follows the last batch.
        self.position = self.start = self._served = position
        self.phase, self.is_exact = phase, True
        self.jumps += 1
        if self._shared:
            self._shared.place(self.description.world(), [*position, phase, self._order_hash()])

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A position within it is kept, unless an iteration has used it."""
        is_same = whole_number(epoch, "epoch") == self.position.epoch
        self.chosen = self.position if is_same and self.phase is not Phase.BEGUN else Position(int(epoch))
        self.go_to(self.chosen, Phase.NAMED)
        if is_same:
            self.jumps -= 1  # an iteration that is in that epoch may go on

    def skip(self, position: Position) -> None:
        """Move on to `position`, where running iterations follow."""
        self.move(position)
        self.chosen, self.phase = position, Phase.READY
        self.skips += 1

    def upcoming(self, fewest: int = 1) -> Position:
        """Where the next iteration starts, if a step needs the `fewest` samples."""
        epoch, offset = self.position
        is_over = self.phase is Phase.READY and offset and self._total - offset < fewest
        return Position(epoch + 1) if is_over or self.phase is Phase.BEGUN else self.position

    def begin(self, fewest: int = 1) -> Position | None:
        """Start an iteration at `start`. Returns the position that this abandons, if there is one."""
        abandoned = self.position if self.current(joining=True)._is_within_iteration else None
        self.position = self.start = self.upcoming(fewest)
        self.phase, self.is_exact = Phase.BEGUN, self.is_exact or not self.start.offset
        if not self.is_exact:
            raise StateError(states.inexact(self.start.epoch))
        return abandoned

    @property
    def _is_within_iteration(self) -> bool:
        return self.phase is Phase.BEGUN and 0 < self.position.offset < self._total

    def move(self, position: Position, is_exact: bool = True) -> None:
        """An iteration has handed over the batch before `position`."""
        self.position = self._served = position
        self.phase, self.is_exact = Phase.BEGUN, is_exact
        if self._shared:
            self._shared.reach(self.description.world(), position.offset)
        if self.history and position.offset == self._total:
            state = states.save(self.description, self.order, position, self._removed)
            self.history.finish(self.description.world(), state | {"loaded_settings": self._saved})
            leader = self._leader or self
            leader._settled = len(leader._requests)

    def end(self, failed: bool) -> None:
        """Note that an iteration has ended.

        An iteration that failed is taken up by the next. One that is abandoned never calls this.
        """
        if self.phase is Phase.BEGUN:
            if not failed:
                self.move(Position(self.position.epoch, self._total))
                self.position = self.start = Position(self.position.epoch + 1)
            self.phase = Phase.READY

    @property
    def consumed(self) -> Position:
        """The position, less what a trainer has only read ahead."""
        return min(self._served, self.trained) if self.trained else self.position

    def state(self, position: Position | None = None) -> dict[str, Any]:
        """Plain values for `position`, or by default for what has been consumed."""
        epoch, offset = position or self.consumed
        state = states.save(self.description, self.order, Position(epoch, offset), self._removed)
        plan = self._grouped.get(epoch)
        if plan is not None and 0 < offset < plan.order.total:
            state["batching"] = plan.state(offset)
        is_ahead = self.reads_ahead and not self.trained and self._is_within_iteration
        return state if position or (self.is_exact and not is_ahead) else state | {"exact": False}

    def load(self, state: Any) -> None:
        """Go on from a state. Under on_change="continue" it may be of another mix."""
        epoch = compatibility.saved_epoch(state)
        if epoch is not None:
            self.go_to(Position(epoch))
        else:
            saved = states.SavedState(state)
            description = self.description.as_saved(saved.fingerprint)
            order = description.order_with({**saved.settings, **self._given})
            position, passes, removed = saved.resumed(description, order)
            plan = saved.grouped_plan(description, order.with_passes(passes), self.grouping)
            self._removed, self._grouped = removed, {} if plan is None else {plan.epoch: plan}
            self.description, self._saved, self.order = description, saved.settings, order.with_passes(passes)
            self.go_to(position)
        self.chosen = self.position

    def carry_on(self, state: Mapping[str, Any], epoch: int) -> None:
        """Start `epoch` after a state from the end of an earlier one, which may be of any data."""
        order = self.description.order_with({**self.order.settings, **self._saved, **self._given})
        passes, self._removed = states.SavedState(state).carried_on(self.description, order, epoch)
        self.order = order.with_passes(passes)
        self.go_to(Position(epoch))

    def load_between_epochs(self, state: Mapping[str, Any], start: Position) -> None:
        """Go to the `start` of the epoch after a trainer's checkpoint. There the data is free to change."""
        try:
            self.load(state)
            self.go_to(start)
        except StateError:
            self.carry_on({**state, "exact": True}, start.epoch)
