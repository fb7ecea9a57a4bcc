"""The memory in which a plain `DataLoader`'s short-lived workers tell their parent how far they came."""

import multiprocessing
from collections.abc import Collection, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from streamkit.order.hashing import Ints
from streamkit.read.loader.world import World

_RANKS, _WORKERS, _TAG_BITS = 32, 251, 24
_FIELDS = 5


class SharedRows:
    """Numbers in memory that child processes share. Each rank has a row, since forked ranks share it too."""

    def __init__(self, width: int) -> None:
        self._memory = multiprocessing.RawArray("q", _RANKS * width)

    def __getstate__(self) -> Any:
        return self._memory if get_spawning_popen() else self._memory[:]

    def __setstate__(self, memory: Any) -> None:
        self._memory = multiprocessing.RawArray("q", memory) if isinstance(memory, list) else memory

    def _rows(self, world: World) -> Ints:
        """The rows to write, of which the first is read. Before the ranks are forked, write every rank's."""
        rows = np.frombuffer(memoryview(self._memory), np.int64).reshape(_RANKS, -1)
        return rows if world.size == 1 else rows[world.rank % _RANKS][None]


class History(SharedRows):
    """The epochs that were finished on a dataset or any view of it, after which new readers go on."""

    def __init__(self) -> None:
        super().__init__(1)
        #: For each choice of samples, the state that this process last finished with. The latest is last.
        self._states: dict[frozenset[str], dict[str, Any]] = {}

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._states

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])
        self._states = state[1]

    def next_epoch(self, world: World) -> int:
        return int(self._rows(world)[0, 0])

    def latest(self, samples: Collection[str]) -> dict[str, Any] | None:
        """The state of the last reader of any of these streams' `samples`; or else of the last reader."""
        shared = [state for read, state in self._states.items() if not read.isdisjoint(samples)]
        return next(reversed(shared or self._states.values()), None)

    def finish(self, world: World, state: dict[str, Any]) -> None:
        """Record the state at the end of an epoch.

        A reader that lags, as one for validation does, moves nothing back. One that starts over does.
        """
        samples = frozenset(entry["samples"] for entry in state["streams"])
        starts_over = self._states.pop(samples, {"epoch": -1})["epoch"] > state["epoch"]
        self._states[samples] = state
        self._rows(world)[:] = max(state["epoch"] + 1, 0 if starts_over else self.next_epoch(world))


class SharedCursor(SharedRows):
    """The fields of a dataset's cursor as it was last placed, and the iterations that have begun since.

    The last field is the offset that the latest has reached. Then each worker has a cell, with the number of
    iterations that it has joined above a tag of the last.
    """

    def __init__(self) -> None:
        super().__init__(_FIELDS + _WORKERS)

    def place(self, world: World, fields: Sequence[int]) -> None:
        """Write the cursor's fields, and forget the iterations that have begun."""
        rows = self._rows(world)
        rows[:], rows[:, : len(fields)] = 0, fields

    def reach(self, world: World, offset: int) -> None:
        """Record how far the latest iteration has come."""
        self._rows(world)[:, _FIELDS - 1] = offset

    def read(self, world: World, joining: bool) -> list[int]:
        """The fields, and the number of iterations: all of them, or those before the one that is joined.

        A worker joins the iteration that another with the same base seed has begun, or else begins the next.
        """
        rows = self._rows(world)
        begun, latest = divmod(int(rows[0, _FIELDS:].max()), 1 << _TAG_BITS)
        if joining:
            info = get_worker_info()
            worker, base_seed = (info.id, info.seed - info.id) if info else (0, 0)
            cell, tag = _FIELDS + worker % _WORKERS, base_seed % ((1 << _TAG_BITS) - 1) + 1
            begun += latest != tag or int(rows[0, cell]) >> _TAG_BITS == begun
            rows[:, cell] = begun << _TAG_BITS | tag
        return [*rows[0, :_FIELDS].tolist(), begun - joining]
