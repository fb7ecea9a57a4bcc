"""Where the processes of one user on one machine show each other the connections that they use.

It is a small file that each maps into memory. A process writes only the rows that it has locked, and a row
counts only while it is renewed, so a process that is killed or suspended holds nobody up.
"""

import mmap
import os
import struct
import tempfile
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from streamkit import system
from streamkit.stores.transfer.tuning import Tuning

_ROW = struct.Struct("<QddIII" + "IIIdddd")
_ROWS = 1024
_STALE_AFTER = 3.0  # seconds

_taken: set[int] = set()  # a process's own locks do not keep it out
system.at_fork(after_in_child=_taken.clear)


class Usage(NamedTuple):
    """What one process is doing with one server."""

    served_at: float  # when it last got a connection
    active: int
    waiting: int
    cap: int
    tuning: Tuning


class _LedgerFile(NamedTuple):
    """The open file. It is never closed, since that would end all of this process's locks on it."""

    fd: int
    rows: mmap.mmap


@cache
def _table() -> _LedgerFile | None:
    """The shared file. None where there is no temporary folder; each process then has a budget of its own."""
    size = _ROWS * _ROW.size
    with suppress(OSError, ValueError):
        path = os.path.join(tempfile.gettempdir(), f"streamkit-{system.user()}.connections")
        fd = system.open_own_file(path)
        # Written out, since a hole in a mapped file gives a bus error on a full disk.
        os.write(fd, bytes(max(size - os.fstat(fd).st_size, 0)))
        return _LedgerFile(fd, mmap.mmap(fd, size))
    return None


class LedgerRow:
    """This process's row about one server, until `close`. Make and close rows one at a time."""

    def __init__(self, server: int) -> None:
        self._server, self._table, self._number = server, _table(), -1
        if not self._table:
            return
        for number in range(_ROWS):
            with suppress(OSError):
                if number not in _taken:
                    # Readers stop at a blank row, and its taker may be slow to write. This bit is the last
                    # of the row's time, so it is safe to set in any.
                    self._table.rows[number * _ROW.size + 8] |= 1
                    system.lock_byte(self._table.fd, number)
                    _taken.add(number)
                    self._number = number
                    return
        self._table = None

    def write(self, usage: Usage) -> None:
        if self._table:
            row = _ROW.pack(self._server, time.monotonic(), *usage[:-1], *usage.tuning)
            self._table.rows[self._number * _ROW.size : (self._number + 1) * _ROW.size] = row

    def others(self) -> list[Usage]:
        """What the other processes are doing with the same server."""
        if not self._table:
            return []
        found, now = [], time.monotonic()
        for number, row in enumerate(_ROW.iter_unpack(self._table.rows)):
            server, renewed_at, served_at, active, waiting, cap, *tuning = row
            if not renewed_at and number > self._number:  # rows are taken from the top
                break
            if server == self._server and number != self._number and abs(now - renewed_at) < _STALE_AFTER:
                found.append(Usage(served_at, active, waiting, cap, Tuning(*tuning)))
        return found

    def close(self) -> None:
        if self._table:
            with suppress(OSError):
                system.unlock_byte(self._table.fd, self._number)
            _taken.discard(self._number)
