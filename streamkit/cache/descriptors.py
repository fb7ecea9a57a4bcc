"""File descriptors that a forked child does not keep.

A lock or a socket lasts while any process holds it, so an inherited one would outlive its killed owner.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from streamkit import system

_owned: set[int] = set()
_guard = threading.RLock()
_turns: dict[str, object] = {}


def _disown() -> None:
    global _guard
    _guard = threading.RLock()
    _turns.clear()
    if _owned:
        # Replaced rather than closed: inherited objects still hold these numbers.
        null = os.open(os.devnull, os.O_RDONLY)
        for fd in _owned:
            os.dup2(null, fd, inheritable=False)
        os.close(null)
        _owned.clear()


system.at_fork(
    before=lambda: _guard.acquire(), after_in_parent=lambda: _guard.release(), after_in_child=_disown
)


def own(opener: Callable[[], int]) -> int:
    """Open a descriptor with `opener`, and keep it from forked children until `close` or `disown`."""
    with _guard:
        fd = opener()
        _owned.add(fd)
    return fd


def disown(fd: int) -> None:
    with _guard:
        _owned.discard(fd)


def close(fd: int) -> None:
    with _guard:
        disown(fd)
        os.close(fd)


def hold(path: Path) -> int:
    """Create `path` if need be, and lock it until `close`, or until this process dies.

    Raises BlockingIOError if another holds it: a wait inside the system could not be cancelled.
    """
    fd = own(lambda: system.open_file(path, create=0o600))
    try:
        system.lock(fd)
    except BaseException:
        close(fd)
        raise
    return fd


@contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """Let one thread of this process at a time try the lock at `path`. The others get BlockingIOError.

    That takes no system call. Where opening a file is slow, as on Windows, dozens of threads that try a lock
    would starve its holder.
    """
    name, ours = str(path), object()  # text is hashed and compared without letting another thread in
    try:
        if _turns.setdefault(name, ours) is not ours:
            raise BlockingIOError
        yield
    finally:
        if _turns.get(name) is ours:
            del _turns[name]


def is_held(path: Path) -> bool:
    """Whether a live process holds `path`."""
    try:
        fd = own(lambda: system.open_file(path))
    except FileNotFoundError:
        return False
    try:
        return system.is_locked(fd)
    finally:
        close(fd)


def is_at(fd: int, path: Path) -> bool:
    """Whether `path` still names the open file. The cache may be deleted at any moment."""
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except OSError:
        return False


def is_ours(path: Path) -> bool:
    """Whether this process holds `path`."""
    return any(is_at(fd, path) for fd in list(_owned))
