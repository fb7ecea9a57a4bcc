"""Progress bars that no other process can hold up.

tqdm shares its lock with forked children, so one that is killed while drawing blocks the parent for ever.
"""

import sys
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from tqdm import std
from tqdm.auto import tqdm

from streamkit import system
from streamkit.quoting import visible

T = TypeVar("T")


def say(*lines: str) -> None:
    """Print lines, with escapes for the letters that the output's encoding lacks or that a terminal obeys."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(visible("\n".join(lines)).encode(encoding, "backslashreplace").decode(encoding), flush=True)


if TYPE_CHECKING:
    Bar = tqdm  # generic only in its stubs
else:

    class Bar(tqdm):
        """A progress bar whose lock is this process's alone."""

        # The half of tqdm's lock that is for threads, since the user's bars and ours are on one list.
        _lock = std.TqdmDefaultWriteLock.th_lock

    # A thread that held it at the fork does not exist in the child.
    system.at_fork(after_in_child=lambda: Bar.set_lock(threading.RLock()))


def passing_bar(
    items: Iterable[T], doing: str, unit: str, shown: bool, total: int | None = None
) -> Iterable[T]:
    """`items`, with a bar that shows only if they take a while, and leaves nothing behind."""
    return Bar(items, doing, total, unit=f" {unit}", delay=2, leave=False, disable=not shown)
