"""Memory for batches. Reusing it saves the page faults that otherwise cost as much as the read."""

import mmap
import threading
import weakref
from typing import Any

import numpy as np

from streamkit import system
from streamkit.read.stages.fetch import Bytes
from streamkit.units import KB

_WORTH_REUSING = 128 * KB  # below this, malloc keeps freed memory anyway


class BufferPool:
    """Lends buffers. One comes back only when nothing refers to it, so a kept batch is never overwritten."""

    def __init__(self) -> None:
        self._free: list[mmap.mmap] = []
        self._lent: dict[int, tuple[object, mmap.mmap]] = {}
        self._taking = threading.Lock()
        #: The most bytes to keep for reuse.
        self.spare = 0

    @property
    def all_lent(self) -> bool:
        return bool(self._lent) and not self._free

    def take(self, size: int) -> Bytes:
        if size < _WORTH_REUSING:
            return np.empty(size, np.uint8)
        with self._taking:
            memory = min(
                (free for free in self._free if size <= len(free) <= 2 * size), key=len, default=None
            )
            if memory is not None:
                self._free.remove(memory)
            elif self._free:
                self._free.pop(0)  # sizes that no longer come up must not stay for ever
        if memory is None:
            memory = system.private_memory(size)
        array = np.frombuffer(memory, np.uint8, size)
        # Not `weakref.finalize`, whose registry must not change while the interpreter exits.
        loan = weakref.ref(array, self._give_back)
        self._lent[id(loan)] = loan, memory
        return array

    def _give_back(self, loan: object) -> None:
        # This runs wherever the last reference dies, so it takes no lock.
        _, memory = self._lent.pop(id(loan))
        if sum(map(len, self._free)) + len(memory) <= self.spare:
            self._free.append(memory)

    def release(self) -> None:
        self.spare = 0
        with self._taking:
            self._free.clear()


class BatchBlocks:
    """The memory of `count` samples of a batch, from its `first`: a block per column, a row per sample."""

    def __init__(self, count: int, pool: BufferPool, first: int = 0, is_sent: bool = False) -> None:
        self._count, self._pool, self._first, self.is_sent = count, pool, first, is_sent
        self._allocating = threading.Lock()
        self.blocks: dict[Any, Bytes] = {}

    def take(self, size: int) -> Bytes:
        return self._pool.take(size)

    def rows(self, start: int, count: int, key: Any, width: int) -> Bytes:
        """Part of the block `key`; or memory apart from it, if its first rows had another width."""
        with self._allocating:
            if key not in self.blocks:
                self.blocks[key] = self.take(self._count * width).reshape(self._count, width)
        block, start = self.blocks[key], start - self._first
        return block[start : start + count] if block.shape[1] == width else np.empty((count, width), np.uint8)
