"""Keeps the heap near what the samples need. It does nothing without glibc and /proc."""

import ctypes
import mmap
import os
from contextlib import suppress

import numpy as np

from streamkit.system.files import read_at
from streamkit.units import MB

_SLACK = 3 * MB


def _trim_heap() -> None:
    """Give back what has been freed, which glibc keeps for the thread that had it."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


class HeapTrimmer:
    """Gives back the holes in a worker's heap, which pile up as an aligned tensor seldom fits into one."""

    def __init__(self) -> None:
        self._needed: int | None = None
        self._statm: int | None = None
        with suppress(OSError):
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)  # now, while descriptors are free
        # Once glibc has freed a block this large, it reuses smaller ones instead of faulting in new pages.
        np.empty(8 * MB, np.uint8)

    def tidy(self) -> None:
        """For between chunks. A page given back costs a fault to use again, so only growth prompts it."""
        if self._statm is None:
            return
        _, resident, of_files = map(int, read_at(self._statm, 256, 0).split()[:3])
        held = (resident - of_files) * mmap.PAGESIZE
        if self._needed is None:
            self._needed = held
        elif held > self._needed + _SLACK:
            _trim_heap()
            self._needed = None
