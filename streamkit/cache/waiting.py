"""Waiting for a lock in the cache folder, without being held up for ever by a job that is suspended."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from streamkit import system
from streamkit.cache import descriptors
from streamkit.threads import sleep

log = logging.getLogger("streamkit")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02  # seconds
_PATIENCE = 2.5  # seconds without progress, after which the holder is looked for


def attempts(path: Path, grace: float = 0) -> Iterator[None]:
    """Paces endless tries at `path`, which is the folder's lock or a claim.

    For the first `grace` seconds it goes on even if the work has been cancelled.
    """
    yield
    pause, checks_failed, began = _FIRST_PAUSE, 0, time.monotonic()
    progress, check_at = _progress(path), began + _PATIENCE
    while True:
        (time.sleep if time.monotonic() < began + grace else sleep)(pause)
        yield
        pause = min(2 * pause, _LONGEST_PAUSE)
        if time.monotonic() >= check_at:
            before, progress = progress, _progress(path)
            checks_failed = checks_failed + 1 if progress == before else 0
            if checks_failed and not _overrule_suspended(path) and checks_failed == 2:
                _name_holder(path)
            check_at = time.monotonic() + _PATIENCE


def _progress(path: Path) -> int:
    """A time stamp that changes while the holder of `path` is at work.

    Each holder of the folder's lock writes to it, and that of a claim to its part.
    """
    try:
        return (path.with_suffix(".part") if path.suffix else path).stat().st_mtime_ns
    except OSError:
        return 0


def _overrule_suspended(path: Path) -> bool:
    """Delete the locks of a suspended process that holds `path`. It copes, as with a deleted cache."""
    holders = [holder for holder in system.holders(path.parent, suspended=True) if _holds(holder, path)]
    for holder in holders:
        _warn_once(
            f"Process {holder.pid} ({holder.name}) is suspended while it holds a lock in the cache "
            f"{path.parent}, so this job goes on without waiting for it. Resume it with `fg`, or end it."
        )
        for file in holder.files:
            if file.name == "lock" or file.suffix in (".claim", ".part"):
                with suppress(OSError):
                    os.truncate(file, 0)  # or the process would keep its disk space
                system.remove(file, missing_ok=True)
    return bool(holders)


def _name_holder(path: Path) -> None:
    """Log which process holds `path` without making progress."""
    was_ours = descriptors.is_ours(path)  # the search is slow, and our own thread may let go meanwhile
    everyone = _all_holders(path.parent, int(time.monotonic() / _PATIENCE))
    named = [f"process {holder.pid} ({holder.name})" for holder in everyone if _holds(holder, path)]
    if named or (not was_ours and descriptors.is_held(path) and not descriptors.is_ours(path)):
        _warn_once(
            f"Waiting for {' or '.join(named) or 'a process that cannot be seen from here'}, which holds a "
            f"lock in the cache {path.parent} and is making no progress. If it is stuck, end it, or give "
            "this job another `local`."
        )


def _holds(holder: system.Holder, path: Path) -> bool:
    return any(file.name == path.name for file in holder.files)


@lru_cache(1)
def _all_holders(folder: Path, moment: int) -> list[system.Holder]:
    """The processes that hold files in the folder. It is slow, so one `moment` shares an answer."""
    return list(system.holders(folder, suspended=False))


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
