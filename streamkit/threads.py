"""Work on several threads at once, and stopping it."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from streamkit import system

A = TypeVar("A")
B = TypeVar("B")

_LONGEST_CANCEL = 10.0  # seconds; only a disk that hangs takes so long


def threads_live(
    owner: int, getpid: Callable[[], int] = os.getpid, is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> bool:
    """Whether the daemon threads of the process `owner` still run here.

    A fork and the interpreter's exit both end them where they stand, so their locks may stay held for ever.
    Cleanup that the collector can start, such as a generator's `finally`, must ask before it takes one.
    At exit a module's names may be gone by then, so bind this beforehand: `partial(threads_live, pid)`.
    """
    return getpid() == owner and not is_finalizing()


class ForkSafeLock:
    """A lock that starts out free in a forked or unpickled copy."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()


class Cancelled(BaseException):
    """Ends work whose `Cancellation` has come. Like asyncio's, it passes through `except Exception`."""


class _Signal:
    """An event for one waiter, which can be set from anywhere, even by the collector inside `wait`.

    `threading.Event` would then deadlock, and `SimpleQueue.get` can overlook a short timeout for ever.
    """

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        with suppress(RuntimeError):  # it was set already
            self._unset.release()

    def wait(self, timeout: float | None) -> None:
        if system.keyboard_wait(self._acquire, timeout):
            self.set()

    def _acquire(self, timeout: float | None) -> bool:
        return self._unset.acquire(
            timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        )


class Cancellation:
    """Stops the threads that work under it: their `wait`, `sleep` and `threaded` raise `Cancelled`.

    It shares no lock with them, since the collector may call `cancel` on any thread at any moment.
    """

    def __init__(self) -> None:
        self.cancelled = False
        self._sleepers: set[_Signal] = set()
        self._unfinished: dict[_Signal, int] = {}  # and the thread that each is on

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put this thread, and those that it starts through `threaded`, under the cancellation."""
        token = _cancellation.set(self)
        try:
            yield
        finally:
            _cancellation.reset(token)

    def cancel(self) -> None:
        """Cancel the work, and wait until the other threads have left their `awaited` blocks."""
        self.cancelled = True
        for sleeper in list(self._sleepers):
            sleeper.set()
        deadline = time.monotonic() + _LONGEST_CANCEL
        for finished, thread in self._unfinished.copy().items():
            if thread != threading.get_ident():
                finished.wait(deadline - time.monotonic())

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """A block that never begins after `cancel`, and that `cancel` waits for."""
        finished = _Signal()
        self._unfinished[finished] = threading.get_ident()
        try:
            self.check()
            yield
        finally:
            del self._unfinished[finished]
            finished.set()

    def wait(self, future: Future[Any], timeout: float | None) -> bool:
        """Whether `future` was done within `timeout` seconds. Raises `Cancelled` as soon as that comes."""
        sleeper = _Signal()
        self._sleepers.add(sleeper)
        try:
            self.check()
            future.add_done_callback(lambda _: sleeper.set())
            sleeper.wait(timeout)
        finally:
            self._sleepers.discard(sleeper)
        self.check()
        return future.done()


_NEVER = Cancellation()
_cancellation = ContextVar("cancellation", default=_NEVER)


def cancellation() -> Cancellation:
    """The cancellation that this thread works under."""
    return _cancellation.get()


def wait(future: Future[Any], timeout: float | None = None) -> bool:
    """Whether `future` was done within `timeout` seconds."""
    return future.done() or cancellation().wait(future, timeout)


def sleep(seconds: float) -> None:
    """`time.sleep`, but a cancellation ends it."""
    wait(Future(), seconds)


def result_of(future: Future[B]) -> B:
    """`future.result()`, but a cancellation ends the wait."""
    wait(future)
    return future.result()


def interruptibly(function: Callable[[], B]) -> B:
    """Make a call that may hang on a thread of its own, which a cancellation leaves behind."""
    (result,) = threaded(lambda _: function(), [None])
    return result


def threaded(function: Callable[[A], B], items: Iterable[A], threads: int = 16) -> Iterator[B]:
    """`map` on threads, never more than `threads` items ahead of its reader."""
    pending: deque[Future[B]] = deque()
    tasks: SimpleQueue[tuple[Future[B], A] | None] = SimpleQueue()
    started: list[threading.Thread] = []
    is_live = partial(threads_live, os.getpid())

    def work() -> None:
        while task := tasks.get():
            if task[0].set_running_or_notify_cancel():
                try:
                    task[0].set_result(function(task[1]))
                except BaseException as error:
                    task[0].set_exception(error)
            del task

    try:
        for item in items:
            if len(pending) == threads:
                yield result_of(pending.popleft())
            if len(started) < threads:
                # Not a pool, whose threads Python waits for: Ctrl-C must work though a store has stalled.
                started.append(
                    threading.Thread(
                        target=copy_context().run, args=(work,), name="streamkit-io", daemon=True
                    )
                )
                started[-1].start()
            pending.append(Future())
            tasks.put((pending[-1], item))
        while pending:
            yield result_of(pending.popleft())
    finally:
        if is_live():
            for future in pending:
                future.cancel()
            for _ in started:
                tasks.put(None)
    for thread in started:
        thread.join()
