"""A cursor as plain values, and how such a state is carried over to the data that is open now."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from operator import index
from typing import Any

from streamkit.errors import ConfigError, StateError
from streamkit.order.grouping.plan import GroupedPlan, Grouping
from streamkit.order.grouping.schedule import CHANGED_VALUES, Cut
from streamkit.order.passes import Passes, Place, Position
from streamkit.order.sequence import Order
from streamkit.read.dataset.description import Description, OpenStream

STATE_VERSION = 2
_MOST_TRIED = 1000  # earlier sizes of the streams, for a state that does not say which it had
#: What a state says of one stream.
Entry = dict[str, Any]


def save(
    description: Description, order: Order, position: Position, removed: Sequence[Entry]
) -> dict[str, Any]:
    """The state of a run at `position`, as plain values.

    `removed` are the streams that left the mix in the middle of a pass, and may come back.
    """
    passes, identity = order.in_epoch(position.epoch).passes, description.identity
    streams = [
        {**stream.identity, "count": count, "fresh": list(first), "place": list(place)}
        for stream, count, first, place in zip(description.streams, *passes[:3], strict=True)
    ]
    if passes is order.passes.ending:  # it is saved as a state of the data from before the append
        identity = description.before_appends([first.shards for first in passes.fresh])[0]
        for entry, stream, first in zip(streams, description.streams, passes.fresh, strict=True):
            entry["samples"] = stream.fingerprint(first.shards)
    state: dict[str, Any] = {"version": STATE_VERSION, "epoch": position.epoch, "position": position.offset}
    state |= order.settings | identity
    return state | {"since": list(passes.since), "streams": streams, "removed": list(removed)}


def inexact(epoch: Any) -> str:
    """The message for a state that does not say which samples were seen."""
    return (
        f"Epoch {epoch!r:.20} cannot go on from its middle without losing or repeating samples: the "
        "dataset's own `__iter__` does not give one item for each sample, or Keras read ahead with no "
        "StreamingCallback. Start an epoch afresh with `set_epoch`. To resume anywhere, pack samples when "
        "writing them or in `collate_fn`, and drop them with `filter`; under Keras, add the callback."
    )


class SavedState:
    """What `save` returned, in this release or an earlier one."""

    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping) or "version" not in state:
            raise StateError(
                f"This is not a streamkit state: {state!r:.120}. Pass what `state_dict()` returned."
            )
        if state["version"] not in (1, STATE_VERSION):
            raise StateError(
                f"The state has version {state['version']!r:.20}. Upgrade streamkit to resume it."
            )
        if not state.get("exact", True):
            raise StateError(inexact(state.get("epoch")))
        self._state = state
        try:
            self.position = Position(*_whole([state["epoch"], state["position"]]))
            self.settings = {name: state[name] for name in ("shuffle", "shuffle_seed", "shuffle_window")}
            self.fingerprint, self._removed = state["dataset"], state.get("removed", [])
            self._streams, self._batching = state.get("streams", []), state.get("batching")
            self._cuts = tuple(Cut(*cut) for cut in self._batching["cuts"]) if self._batching else ()
            self._passes = Passes(
                _whole([entry["count"] for entry in self._streams]),
                [Place(*_whole(entry["fresh"])) for entry in self._streams],
                [Place(*_whole(entry["place"])) for entry in self._streams],
                Position(*_whole(state.get("since", [0]))),
            )
        except (KeyError, TypeError) as error:
            raise StateError(f"The state is damaged ({error!r}). Use an earlier checkpoint.") from None

    def resumed(self, description: Description, order: Order) -> tuple[Position, Passes, list[Entry]]:
        """The position and the passes by which `order` goes on, and the streams that it lacks."""
        difference = self._difference(description, order)
        if not difference:
            return self.position, self._continued(order), self._removed
        old = self._before_appends(description, order)
        if old:
            return self.position, order.passes.after(self._unchanged(old), self.position), self._removed
        removed = self._unfinished()
        places = [_take_place(removed, stream) for stream in description.streams]
        unknown = {
            s.identity["label"] for s, place in zip(description.streams, places, strict=True) if not place
        }
        if not self._streams:
            remedy = "The state is of version 1, so load it that way and save it again before any change."
        elif any(entry["label"] and entry["label"] in unknown for entry in removed):
            remedy = (
                "A stream has other samples now, of which some would come twice. To start on those afresh, "
                'give them as a Stream with a new `name`, and the dataset on_change="continue".'
            )
        elif description.options.on_change != "continue":
            remedy = 'Or give it on_change="continue", and each stream goes on from its own place.'
        else:
            has_ended = self.position.offset >= min(sum(self._passes.counts), order.total)
            position = Position(self.position.epoch, order.total) if has_ended else self.position
            begun = [place or fresh for place, fresh in zip(places, order.passes.fresh, strict=True)]
            return position, order.passes.going_on_from(position, begun), removed
        raise StateError(f"The state was saved {difference}. {self._how_to_open(description)} {remedy}")

    def grouped_plan(
        self, description: Description, order: Order, grouping: Grouping | None
    ) -> GroupedPlan | None:
        """How `batch_by` had cut its epoch, if that still holds.

        `order` is the one that it was `resumed` in.
        """
        if not self._batching:
            return None
        is_same_mix = self.fingerprint == description.identity["dataset"] or order.passes.ending
        is_same_rule = grouping is not None and grouping.rule.name == self._batching["by"]
        if grouping and is_same_rule and is_same_mix:
            ranks, batch_size, ending, limit, _ = self._cuts[-1]
            earlier = Grouping(replace(grouping.rule, limit=limit)) if limit else grouping  # type: ignore[call-arg]
            plan = GroupedPlan(
                order, *self.position, 0, ranks, batch_size, ending, grouping=earlier, cuts=self._cuts
            )
            if plan.state(self.position.offset) != self._batching:
                raise StateError(CHANGED_VALUES)
            return plan
        if self._batching["open"]:
            raise StateError(
                f"The state was saved by a loader with batch_by={self._batching['by']}, in the middle of a "
                "stretch of samples that it had regrouped. Load it into such a loader, of the same mix. A "
                f"state that is saved {self._batching['open']} step(s) later, or at the end of an epoch, "
                "fits any."
            )
        return None

    def _before_appends(self, description: Description, order: Order) -> Order | None:
        """The order that the state fits, if the streams have only grown since."""
        histories = [
            [version.shards for version in s.origin.index.history[::-1]] for s in description.streams
        ]
        saved = [[place.shards for place in self._passes.fresh]] if self._streams else product(*histories)
        for shards in islice(saved, _MOST_TRIED):
            if len(shards) == len(histories) and all(
                0 < n <= own[0] for n, own in zip(shards, histories, strict=True)
            ):
                with suppress(ConfigError):  # the view had no samples then
                    identity, parts = description.before_appends(shards)
                    if identity["dataset"] == self.fingerprint and not self._other_setting(order):
                        return Order(parts, **order.settings)  # type: ignore[arg-type]
        return None

    def _how_to_open(self, description: Description) -> str:
        """The advice that names the versions which the state was saved with."""
        # No release that saved states of version 1 could read a dataset's later versions.
        saved = [entry.get("version", 1) for entry in self._streams] or [1] * len(description.streams)
        ways = []
        if len(saved) == len(description.streams):
            for number, stream in zip(saved, description.streams, strict=True):
                index = stream.origin.index
                if number != index.version:
                    is_pruned = number < index.version and not index.versions[number - 1].file
                    note = " (which has been pruned)" if is_pruned else ""
                    ways.append(f"{stream.origin.url} with version={number}{note}")
        return f"Open the dataset as it was{': ' if ways else ''}{', and '.join(ways)}."

    def carried_on(self, description: Description, order: Order, epoch: int) -> tuple[Passes, list[Entry]]:
        """The passes by which `order` begins `epoch`, and the streams that it lacks. Any data will do."""
        if not self._difference(description, order) and epoch <= self.position.epoch + 1:
            return self._continued(order), self._removed
        removed, passes = self._unfinished(), order.passes
        # A stream that comes whole in each epoch must begin each with a pass.
        places = [
            _take_place(removed, stream) if count % max(fresh.length, 1) else None
            for stream, count, fresh in zip(description.streams, passes.counts, passes.fresh, strict=True)
        ]
        return passes.going_on_from(Position(epoch), places), removed

    def _difference(self, description: Description, order: Order) -> str:
        """Why the state does not fit as it stands, if it does not."""
        ours, saved_view = description.identity, self._state.get("view", "")
        if self.fingerprint == ours["dataset"]:
            return self._other_setting(order)
        if not saved_view and not ours["view"]:
            return "from other data: the dataset, split, streams, their weights or `epoch_size` differ"
        if self._state.get("data", ours["data"]) != ours["data"]:
            return "from other data: the stored dataset has changed, or is another one"
        if saved_view == ours["view"]:
            return f"from other data: both views are {saved_view}, but choose or weigh samples differently"
        theirs = f"has the view {saved_view!s:.1000}" if saved_view else "names no view"
        return f"from other data: it {theirs}, and this dataset has {ours['view'] or 'none'}"

    def _other_setting(self, order: Order) -> str:
        """Names a shuffle setting in which the state and the order differ, if there is one."""
        for name, value in order.settings.items():
            if self.settings[name] != value and (order.shuffle or name != "shuffle_window"):
                return f"with {name}={self.settings[name]!r:.40}, but the dataset has {value!r}"
        return ""

    def _unchanged(self, order: Order) -> Passes:
        """The passes of an order that the state fits."""
        if self.position.offset > order.total:
            raise StateError(f"The state is damaged: it has {self.position}. Use an earlier checkpoint.")
        if self._streams:
            windows, passes = [place.window for place in self._passes.fresh], self._passes
        else:  # in version 1, each epoch began a pass of every stream, and each stream had a whole window
            windows = [order.window * order.shuffle] * len(order.parts)
            passes = order.passes.going_on_from(Position(self.position.epoch), [None] * len(order.parts))
        fresh = [place._replace(window=n) for place, n in zip(order.passes.fresh, windows, strict=True)]
        return passes._replace(fresh=fresh)

    def _continued(self, order: Order) -> Passes:
        """The passes of an order that the state fits, with today's windows from the next epoch on."""
        saved = self._unchanged(order)
        return saved if saved.fresh == order.passes.fresh else order.passes.after(saved, self.position)

    def _unfinished(self) -> list[Entry]:
        """The streams that are in the middle of a pass, each with its place now."""
        places = self._passes.at(self.position) if self._streams else []
        now = [entry | {"place": list(place)} for entry, place in zip(self._streams, places, strict=True)]
        return [entry for entry in (*now, *self._removed) if Place(*entry["place"]).left]


def _take_place(entries: list[Entry], stream: OpenStream) -> Place | None:
    """The place of a stream, which may have grown since. Its entry is taken out of `entries`."""
    for entry in sorted(entries, key=lambda entry: entry["label"] != stream.identity["label"]):
        shards = Place(*entry["fresh"]).shards
        if entry["start"] == stream.identity["start"] and entry["samples"] == stream.fingerprint(shards):
            entries.remove(entry)
            return Place(*entry["place"])
    return None


def _whole(numbers: Sequence[Any]) -> list[int]:
    """The numbers as ints. Raises TypeError unless all are whole, and 0 or more."""
    if min(numbers, default=0) < 0:
        raise TypeError(f"{numbers} are not all counts")
    return list(map(index, numbers))
