"""A stream as an endless series of passes, and which of them it is in at any position of a run."""

from collections.abc import Sequence
from typing import NamedTuple

from streamkit.order.mixing import counts_before


class Position(NamedTuple):
    """How far a run has come."""

    epoch: int
    offset: int = 0  # the samples of that epoch that all ranks together have had


class Place(NamedTuple):
    """One pass over a stream, and how much of it is left. The other fields decide its order."""

    seed: int
    window: int  # 0 for the stored order
    epoch: int  # in which the pass began
    stream: int  # the stream's number at that time
    number: int  # how many whole passes would have fitted into that epoch before it
    length: int
    shards: int  # it reads the first so many, since the stream may have grown
    left: int = 0


class Passes(NamedTuple):
    """The passes of every stream, from the last time that the mix changed. Each field is by stream."""

    counts: Sequence[int]  # the samples that it gives to an epoch
    fresh: Sequence[Place]  # the pass that it would begin a run with
    #: Where it stood when the epoch of `since` began, had that whole epoch had today's counts.
    places: Sequence[Place]
    since: Position = Position(0)
    #: After an append: the passes that finish the epoch before `since`, which takes no new sample.
    ending: "Passes | None" = None

    @property
    def first_epoch(self) -> int:
        """The earliest epoch that the passes describe."""
        return self.since.epoch - bool(self.ending)

    def place(self, stream: int, epoch: int, taken: int = 0) -> Place:
        """Where a stream stands once it has given `taken` samples to `epoch`."""
        place, fresh, count = self.places[stream], self.fresh[stream], self.counts[stream]
        taken += (epoch - self.since.epoch) * count
        if taken <= place.left:
            return place._replace(left=place.left - taken)
        left = (place.left - taken) % fresh.length
        epochs, begun_at = divmod(taken + left - fresh.length, count)
        return fresh._replace(epoch=self.since.epoch + epochs, number=begun_at // fresh.length, left=left)

    def at(self, position: Position) -> list[Place]:
        """Where each stream stands."""
        taken = counts_before(self.counts, position.offset)
        return [self.place(stream, position.epoch, count) for stream, count in enumerate(taken)]

    def going_on_from(self, position: Position, places: Sequence[Place | None]) -> "Passes":
        """The passes that have each stream at its place when the run is at `position`. None begins a pass."""
        if not any(places) and not any(place.left for place in self.at(position)):
            return self
        taken = counts_before(self.counts, position.offset)
        now = [place or fresh for place, fresh in zip(places, self.fresh, strict=True)]
        earlier = [place._replace(left=place.left + count) for place, count in zip(now, taken, strict=True)]
        return self._replace(places=earlier, since=position, ending=None)

    def after(self, old: "Passes", position: Position) -> "Passes":
        """The passes of grown streams, after the epoch that the `old` ones finish from `position`."""
        since = Position(position.epoch + bool(position.offset))
        places = [
            place if place.left else fresh for place, fresh in zip(old.at(since), self.fresh, strict=True)
        ]
        return self._replace(places=places, since=since, ending=old if position.offset else None)
