"""What Drive charges for a request, and a pace that stays under its rate."""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import platformdirs

from streamkit import system
from streamkit.threads import ForkSafeLock

DEFAULT_QUOTA = 325_000  # units a minute, per user
GET, LIST, DOWNLOAD, EDIT = 5, 100, 200, 50

# A minute's spending is at most the burst plus 60 s at this share of the rate: 97% of the quota.
_SHARE, _BURST_SECONDS = 0.92, 3.0
_LONGEST_QUEUE = 600.0  # a time further off than this was written under another clock
_TIME = struct.Struct("d")

_lock = ForkSafeLock()
_paid_until = 0.0


def seconds_for(units: float, quota: float) -> float:
    return units * 60 / (quota * _SHARE)


@contextmanager
def _ledger() -> Iterator[int | None]:
    """A locked file that all of this user's processes share, or None on a read-only home."""
    with ExitStack() as stack:
        ledger = None
        with suppress(OSError):
            folder = platformdirs.user_state_path("streamkit", ensure_exists=True)
            file = system.open_file(folder / "drive-quota", create=0o600)
            stack.callback(os.close, file)
            system.wait_for_lock(file)
            ledger = file
        yield ledger


def spend(units: int, quota: float) -> None:
    """Wait until `units` can be spent. Workers, ranks and jobs on a machine take turns."""
    global _paid_until
    with _lock, _ledger() as ledger:
        now, until = time.time(), _paid_until
        saved = b"" if ledger is None else system.read_at(ledger, _TIME.size, 0)
        if len(saved) == _TIME.size:
            (until,) = _TIME.unpack(saved)
        our_turn = until if now < until < now + _LONGEST_QUEUE else now
        _paid_until = until = our_turn + seconds_for(units, quota)
        if ledger is not None:
            with suppress(OSError):
                system.write_at(ledger, _TIME.pack(until), 0)
    pause = until - _BURST_SECONDS - now
    if pause > 0:
        time.sleep(pause)
