"""Locks on open files. Each ends when its descriptor is closed, however its process ends.

filelock takes them where there is no `fcntl`. With `fcntl` they can do more: a test for a lock never looks
like one to another test, and a folder can be locked.
"""

import errno
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from streamkit.system.files import open_file, read_at

try:
    import fcntl

    _HAS_FCNTL = True
except ImportError:
    import filelock

    _HAS_FCNTL = False


def lock(fd: int) -> None:
    """Lock a file, or raise BlockingIOError if another descriptor has the lock. A forked child shares it."""
    if _HAS_FCNTL:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    elif not filelock.lock_descriptor(fd, blocking=False):
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))


def is_locked(fd: int) -> bool:
    """Whether another descriptor has the lock. Close this one straight afterwards."""
    try:
        if _HAS_FCNTL:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        else:
            lock(fd)
    except BlockingIOError:
        return True
    return False


def wait_for_lock(fd: int) -> None:
    """Lock a file, once no other process has it. A forked child does not share this lock."""
    if _HAS_FCNTL:
        fcntl.lockf(fd, fcntl.LOCK_EX)
    else:
        filelock.lock_descriptor(fd, poll_interval=0.001)


def read_locked(path: Path) -> bytes:
    """A file that may be locked. Its first byte is given as zero: on Windows only the holder may read it."""
    fd = open_file(path)
    try:
        return b"\0" + read_at(fd, max(os.fstat(fd).st_size - 1, 0), 1)
    finally:
        os.close(fd)


def lock_byte(fd: int, offset: int) -> None:
    """Lock one byte, or raise OSError if another process has it. It stays readable through a map."""
    if sys.platform == "win32":
        import msvcrt

        os.lseek(fd, offset, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
    elif _HAS_FCNTL:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)


def unlock_byte(fd: int, offset: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(fd, offset, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)
    elif _HAS_FCNTL:
        fcntl.lockf(fd, fcntl.LOCK_UN, 1, offset)


class FolderLock:
    """A lock on a folder itself. Raises OSError where there is none: on Windows and some network disks."""

    def __init__(self, folder: Path) -> None:
        if not _HAS_FCNTL:
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        self._fd = os.open(folder, os.O_RDONLY)

    def take(self) -> bool:
        with suppress(BlockingIOError):
            lock(self._fd)
            return True
        return False

    def holder(self) -> str:
        """The number of the process that has the lock."""
        with suppress(OSError):  # only Linux tells
            pattern = rf"WRITE +(\d+) \w+:\w+:{os.fstat(self._fd).st_ino} "
            match = re.search(pattern, Path("/proc/locks").read_text())
            if match:
                return match[1]
        return "unknown"

    def close(self) -> None:
        with suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # a child forked meanwhile shares the lock
        os.close(self._fd)
