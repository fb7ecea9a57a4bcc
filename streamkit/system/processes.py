"""How processes start, and what this one may use."""

import errno
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

#: Forking lets a notebook's own classes and lambdas reach a child. On macOS it crashes system libraries.
START_METHOD = "fork" if sys.platform == "linux" and hasattr(os, "fork") else "spawn"

#: The processes that a `ProcessPoolExecutor` can wait for.
MOST_POOLED = 61 if sys.platform == "win32" else sys.maxsize

_C_RUNTIME_DESCRIPTORS = 8192  # on Windows
_CTRL_C_POLL = 0.2  # seconds


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there is a fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def worker_context(given: Any) -> Any:
    """The user's multiprocessing context.

    Python 3.14's own default, `forkserver`, cannot pass on a lambda.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    is_pythons_choice = chosen is None or (chosen == "forkserver" and sys.version_info >= (3, 14))
    return given or multiprocessing.get_context(START_METHOD if is_pythons_choice else chosen)


def is_running(pid: int) -> bool:
    """Whether a process exists and is no zombie."""
    import psutil

    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return bool(psutil.pid_exists(pid))


def keyboard_wait(wait: Callable[[float | None], object], timeout: float | None = None) -> bool:
    """`wait(timeout)`, which Ctrl-C can end. On Windows it does not reach a thread that waits for a lock."""
    if sys.platform != "win32":
        return bool(wait(timeout))
    end = time.monotonic() + (float("inf") if timeout is None else timeout)
    while not wait(min(max(end - time.monotonic(), 0), _CTRL_C_POLL)):
        if time.monotonic() >= end:
            return False
    return True


class Holder(NamedTuple):
    """Another process, and the files that it has open in some folder."""

    pid: int
    name: str
    files: list[Path]


def holders(folder: Path, suspended: bool) -> Iterator[Holder]:
    """The other processes, or only the `suspended` ones, with the files that each has open in `folder`."""
    import psutil

    folder = folder.resolve()
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if sys.platform == "win32" and "python" not in process.name().lower():
                continue  # each question there goes through every handle on the machine
            if not suspended or process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                files = [Path(file.path) for file in process.open_files()]
                yield Holder(pid, process.name(), [file for file in files if file.parent == folder])


def user() -> str:
    """A part of a file's name that differs from one user to the next."""
    if hasattr(os, "getuid"):
        return str(os.getuid())
    return "".join(filter(str.isalnum, os.environ.get("USERNAME", ""))).lower() or "user"


def bound_cpus() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_quota() -> int:
    """The cores' worth of time that its container may use."""
    quotas = [sys.maxsize]
    for folder in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no limit is spelled "max", or -1
                text = " ".join((folder / name).read_text() for name in names)
                time_allowed, period = map(int, text.split())
                if time_allowed > 0:
                    quotas.append(math.ceil(time_allowed / period))
    return min(quotas)


def cpus() -> int:
    return min(bound_cpus(), _cpu_quota())


def ram() -> int:
    """The bytes of memory that the machine has, or that its container may use."""
    if not hasattr(os, "sysconf"):
        import psutil

        return int(psutil.virtual_memory().total)
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder, name in product(_control_groups("memory"), ("memory.max", "memory.limit_in_bytes")):
        with suppress(OSError, ValueError):
            sizes.append(int((folder / name).read_text()))
    return min(sizes)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in either version of cgroups."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for folder in (Path(group), *Path(group).parents):
                    yield Path("/sys/fs/cgroup", controllers, folder.relative_to("/"))


def most_descriptors() -> int:
    """How many files this process may have open."""
    if sys.platform == "win32":
        return _C_RUNTIME_DESCRIPTORS
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return allowed if allowed >= 0 else 1 << 20


def free_descriptors(allowed: int) -> int:
    """How many of the `allowed` are not in use; all, where they cannot be counted."""
    if sys.platform == "win32":
        return allowed
    try:
        return allowed - len(os.listdir("/dev/fd"))
    except OSError as error:
        return 0 if error.errno == errno.EMFILE else allowed
