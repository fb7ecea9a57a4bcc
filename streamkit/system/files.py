"""Files that several threads and processes read, write, replace and delete at once."""

import ctypes
import mmap
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

if sys.platform == "win32":
    from streamkit.system.windows import open_file, remove, replace
else:

    def open_file(path: str | os.PathLike[str], create: int | None = None) -> int:
        """A descriptor to read from, or with permissions to `create` the file with, to write to as well.

        The file can be deleted and renamed while it is open.
        """
        if create is None:
            return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe in a file's place must not hang
        return os.open(path, os.O_RDWR | os.O_CREAT, create)

    def remove(path: str | os.PathLike[str], missing_ok: bool = False) -> None:
        """Delete a file, whose name is then free even if `open_file` has it open."""
        Path(path).unlink(missing_ok)

    def replace(source: Path, target: Path) -> None:
        """Give a file the name of another in one step."""
        os.replace(source, target)


if hasattr(os, "preadv"):
    read_at, read_into, write_at = os.pread, os.preadv, os.pwrite
else:
    _seeking = [threading.Lock() for _ in range(64)]  # by descriptor, whose position its threads share

    def read_at(fd: int, length: int, offset: int, /) -> bytes:
        with _seeking[fd % len(_seeking)]:
            os.lseek(fd, offset, os.SEEK_SET)
            return os.read(fd, length)

    def read_into(fd: int, buffers: Sequence[Any], offset: int, /) -> int:  # type: ignore[misc]
        with _seeking[fd % len(_seeking)], open(fd, "rb", closefd=False) as file:
            file.seek(offset)
            return sum(map(file.readinto, buffers))

    def write_at(fd: int, data: Any, offset: int, /) -> int:
        with _seeking[fd % len(_seeking)]:
            os.lseek(fd, offset, os.SEEK_SET)
            return os.write(fd, data)


#: Whether a file can be deleted while it is mapped into memory.
DELETES_MAPPED = sys.platform != "win32"


def open_reader(path: Path) -> IO[bytes]:
    """`open_file` as a file object."""
    return open(path, "rb", opener=lambda name, _: open_file(name))


def open_own_file(path: str) -> int:
    """Create or open a file, to append to, in a folder where other users may have put theirs."""
    if sys.platform == "win32":  # each user has a temporary folder
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_BINARY)
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    if os.fstat(fd).st_uid != os.geteuid():
        os.close(fd)
        raise PermissionError(f"{path} is another user's.")
    return fd


def data_spans(fd: int) -> Iterator[tuple[int, int]]:
    """The parts of a file between its holes; all of it, where the system does not tell."""
    if not hasattr(os, "SEEK_DATA"):
        yield 0, os.fstat(fd).st_size
        return
    end = 0
    with suppress(OSError):  # which also ends the loop, after the last data
        while True:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = os.lseek(fd, start, os.SEEK_HOLE)
            yield start, end


_HAS_HOLES = hasattr(os.stat_result, "st_blocks")
_BLOCK = 4096


def disk_use(path: Path) -> int:
    """A file's bytes, less its holes."""
    status = path.stat()
    return min(status.st_size, 512 * status.st_blocks) if _HAS_HOLES else status.st_size


def room_for(spans: Sequence[tuple[int, int]], size: int) -> int:
    """The most that a sparse file of `size` bytes grows by when these spans are written."""
    blocks = sum(-(-end // _BLOCK) - start // _BLOCK for start, end in spans)
    listing = 1 + len(spans) // 128  # blocks in which the disk notes where the others lie
    return min((blocks + listing) * _BLOCK, size) if _HAS_HOLES else size


def free_space(folder: Path) -> int:
    """The free bytes on the disk that holds `folder`, or will once it is made."""
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        if folder == folder.parent:
            raise
        return free_space(folder.parent)


_NETWORK_DISKS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "afs")


def is_network_disk(path: Path) -> bool:
    """Whether a path is on NFS, Lustre or the like. Only Linux tells."""
    with suppress(OSError):
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text(errors="replace").splitlines()]
        kinds = {Path(folder.replace("\\040", " ")): kind for folder, kind in mounts}
        real = path.resolve()
        return next((kinds[at] for at in (real, *real.parents) if at in kinds), "").startswith(_NETWORK_DISKS)
    return False


def make_private(folder: Path) -> bool:
    """Create a folder if need be, and shut other users out of it. False if it is another user's."""
    with suppress(FileExistsError):  # `exist_ok` would raise if it were deleted again meanwhile
        if not os.path.lexists(folder):
            folder.mkdir(0o700, parents=True)
    if not hasattr(os, "geteuid"):
        return True
    status = folder.stat()
    owners = {status.st_uid, folder.lstat().st_uid} - {os.geteuid()}
    if owners:  # some disks give every file one owner, ours too
        with suppress(PermissionError), tempfile.TemporaryFile(dir=folder) as ours:
            owners.discard(os.fstat(ours.fileno()).st_uid)
    if not owners and status.st_mode & 0o077:
        with suppress(OSError):  # the same disks have no modes either
            folder.chmod(status.st_mode & 0o700)
    return not owners


def set_label(fd: int, name: str, text: str) -> None:
    """Attach a note to a file, if its disk keeps such notes."""
    with suppress(OSError, AttributeError):
        os.setxattr(fd, f"user.{name}", text.encode())


def label(path: Path, name: str) -> str | None:
    """The note that `set_label` attached to a file, if any."""
    with suppress(OSError, AttributeError):
        return os.getxattr(path, f"user.{name}").decode(errors="replace")
    return None


def private_memory(size: int) -> mmap.mmap:
    """Memory outside the heap, which a forked child does not share."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


#: Whether there are `MemoryFile`s.
KERNEL_GATHERS = hasattr(os, "memfd_create")
_MOST_SPANS = 1024  # that one system call takes


class MemoryFile:
    """A file in memory, which the kernel copies buffers into and this process reads through a map."""

    def __init__(self, size: int) -> None:
        self._fd = os.memfd_create("streamkit")
        os.ftruncate(self._fd, size)
        self.data, self.pid = mmap.mmap(self._fd, size, access=mmap.ACCESS_READ), os.getpid()
        self._writev = ctypes.CDLL(None).writev

    def fill(self, spans: NDArray[np.uintp]) -> int:
        """Copy in memory, given as rows of an address and a length. A bad address cuts the count short.

        `os.writev` would need an object for each span, which costs more than copying a small one.
        """
        os.lseek(self._fd, 0, os.SEEK_SET)
        for start in range(0, len(spans), _MOST_SPANS):
            some = np.ascontiguousarray(spans[start : start + _MOST_SPANS], np.uintp)
            self._writev(self._fd, ctypes.c_void_p(some.ctypes.data), len(some))
        return os.lseek(self._fd, 0, os.SEEK_CUR)

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone when the interpreter exits
        if hasattr(self, "_fd"):
            close(self._fd)
