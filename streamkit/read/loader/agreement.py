"""Noticing that the ranks are in different epochs, without ever waiting for another rank.

Ranks leave notes in the store that joins them, and the second to write a note that differs raises the error.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from streamkit.errors import StateError
from streamkit.order.passes import Position
from streamkit.order.plan import BatchPlan
from streamkit.read import torch_internals
from streamkit.read.loader.cursor import Cursor
from streamkit.read.loader.world import jax_state
from streamkit.read.stages.batching import BatchResult

_READ_AHEAD = 8  # more steps than a plain DataLoader's worker takes before the training loop has had one


class _JaxStore:
    """The key-value store of `jax.distributed`, with the two methods of torch's that are needed."""

    def __init__(self, client: Any) -> None:
        self._client, self.add = client, client.key_value_increment

    def compare_set(self, key: str, absent: str, value: str) -> bytes:
        with suppress(RuntimeError):  # it has a value
            self._client.key_value_set(key, value)
        return str(self._client.key_value_try_get(key)).encode()


def _store() -> Any:
    """The store that joins the ranks, if this process can use one."""
    in_worker = get_worker_info() is not None
    with suppress(AttributeError):  # there is none, or an older torch or JAX lacks one of these methods
        if dist.is_initialized():
            store = torch_internals.default_store()
            return store.clone() if in_worker else store  # a fork would share its parent's socket
        return None if in_worker else _JaxStore(jax_state().client)
    return None


def in_agreement(
    batches: Iterator[BatchResult], plan: BatchPlan, cursor: Cursor, abandoned: Position | None
) -> Iterator[BatchResult]:
    """The batches, until another rank is found to be elsewhere.

    One sign is that a rank has abandoned an epoch in which another reads twice as far. The other is that
    ranks in different epochs take part in one collective operation, and so are at one point of their program.
    """
    world, step_size = cursor.description.world(), plan.ranks * plan.batch_size
    store = _store() if world.size > 1 and cursor.history and not plan.worker else None
    if store is None:
        yield from batches
        return

    def note(name: str, value: str) -> None:
        """A rank's nth note under a name is compared with the others' nth."""
        key, first = f"streamkit/{plan.order.total}/{step_size}/{name}", value
        with suppress(RuntimeError):  # the rank that holds the store has finished
            nth = store.add(f"{key}/rank {world.rank}", 1)
            first = store.compare_set(f"{key}/{nth}", "", value).decode()
        if first != value:
            raise StateError(
                f"The ranks are not at one place in the data: rank {world.rank} is in epoch {plan.epoch} and "
                "another is elsewhere, so samples would be lost and repeated. Each iteration takes the next "
                "epoch, even one that only looks at a batch. Call `set_epoch(epoch)` on every rank just "
                "before each epoch's loop, and load a state on every rank."
            )

    # Whole, unshuffled epochs have the same samples at each step, so it does not matter which a rank is in.
    order = plan.order
    is_alike = not order.shuffle and all(p.per_epoch == p.size and not p.weights for p in order.parts)
    if abandoned and not is_alike:
        # The note goes where a rank that never stopped will look: at the first milestone past twice as far.
        steps = abandoned.offset // step_size + (_READ_AHEAD * plan.workers if get_worker_info() else 0)
        beyond, whole = 1 << (2 * steps).bit_length(), len(plan.following)
        if 2 * steps <= whole:
            note(f"{abandoned.epoch}/{beyond if beyond < whole else 'end'}", "abandoned")
    milestone, collectives = 2, torch_internals.collectives() if dist.is_initialized() else None
    for batch in batches:
        while milestone * step_size <= batch.step.end:
            note(f"{plan.epoch}/{milestone}", "read")
            milestone *= 2
        if batch.step.end == plan.order.total:
            note(f"{plan.epoch}/end", "read")
        yield batch
        if collectives is not None and collectives != torch_internals.collectives():
            note(f"collective {collectives}", f"{0 if is_alike else plan.epoch}/{plan.start}")
            collectives = None
