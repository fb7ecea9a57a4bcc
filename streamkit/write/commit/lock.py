"""The lock for publishing, which keeps a writer from deleting a shard that another is about to list."""

import logging
import os
import random
import socket
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Self

from xxhash import xxh32_hexdigest

from streamkit import system
from streamkit.errors import StoreError
from streamkit.stores import Store

log = logging.getLogger("streamkit")

_PREFIX = ".publishing."
_PAUSE, _NOTICE_AFTER = 0.05, 3.0
_jitter = random.SystemRandom()  # leaves the caller's generator alone


class PublishLock:
    """A lock on some folders, held while their indexes are replaced and old files are deleted.

    A writer stores a marker file, and holds the lock if it then lists no other. A marker that stays for a
    third of `stall_timeout` is removed as a dead writer's, so a holder asks `held()` before each step.

    On a disk it first takes `flock`, which dies with its holder. That may reach no further than this machine,
    as on NFS and Lustre, but it shows that a marker from here whose process has ended is a dead writer's.
    """

    def __init__(self, stores: Iterable[Store]) -> None:
        self._stores = {system.real_path(s.folder) if s.folder else s.url.rstrip("/"): s for s in stores}
        self._flocks = ExitStack()
        self._marked: list[Store] = []
        self._flocked: list[Store] = []
        self._marker = ""
        self._notice_at = time.monotonic() + _NOTICE_AFTER
        #: Whether every folder is on a disk, where no writer overlooks a marker.
        self.certain = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # In one order, so that two writers never wait for each other.
            stores = [store for _, store in sorted(self._stores.items())]
            self._flocked = [store for store in stores if self._flock(store, stack)]
            self._mark_when_free(stores)
            self._flocks, self.certain = stack.pop_all(), self._flocked == stores
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._flocks:
            # Ctrl-C must not wait for a store that has stalled.
            if self.certain or kind is not KeyboardInterrupt:
                self._unmark()

    def held(self, store: Store) -> bool:
        """Whether this writer still holds the lock on `store`."""
        return all(each.exists(self._marker) for each in self._marked if each.url == store.url)

    def _flock(self, store: Store, stack: ExitStack) -> bool:
        if not store.folder:
            return False
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(closing(system.FolderLock(store.folder)))
            while not lock.take():
                self._pause(store, lock.holder)
        except OSError:
            return False
        return True

    def _mark_when_free(self, stores: list[Store]) -> None:
        """Wait until no other writer has a marker in `stores`, and leave ours in each."""
        first_seen: dict[tuple[Store, str], float] = {}
        dead: set[tuple[Store, str]] = set()
        while True:
            markers = self._rival_markers(stores) - dead
            if not markers:
                self._mark(stores)
                markers = self._rival_markers(stores) - dead
            if not markers:
                return
            self._unmark()
            now = time.monotonic()
            for store, name in markers:
                is_old = now - first_seen.setdefault((store, name), now) > store.stall_timeout / 3
                if is_old or (store in self._flocked and _has_ended_here(name)):
                    dead.add((store, name))
                    with suppress(StoreError):
                        store.delete(name)
            self._pause(
                store, partial(_marker_holder, name), max(_PAUSE, (now - min(first_seen.values())) / 8)
            )

    def _rival_markers(self, stores: list[Store]) -> set[tuple[Store, str]]:
        found = set()
        for store in stores:
            with suppress(StoreError):  # the right to write does not always come with the right to list
                names = (entry.name for entry in store.entries(recursive=False))
                found |= {
                    (store, name) for name in names if name.startswith(_PREFIX) and name != self._marker
                }
        return found

    def _mark(self, stores: list[Store]) -> None:
        self._marker = f"{_PREFIX}{uuid.uuid4().hex}.{_machine()}.{os.getpid()}"
        for store in stores:
            with suppress(StoreError):  # a writer may have rights in a split's folder, and none above it
                store.write(self._marker, b"A writer is publishing here.\n")
                self._marked.append(store)

    def _unmark(self) -> None:
        while self._marked:
            with suppress(StoreError):  # it will be taken for a dead writer's
                self._marked.pop().delete(self._marker)

    def _pause(self, store: Store, holder: Callable[[], str], seconds: float = _PAUSE) -> None:
        if time.monotonic() > self._notice_at:
            log.warning(
                "Waiting for another writer (process %s), which is publishing to %s.", holder(), store.url
            )
            self._notice_at = float("inf")
        time.sleep(min(seconds, 1.0) * _jitter.uniform(0.5, 1.5))


def _machine() -> str:
    return xxh32_hexdigest(os.fsencode(socket.gethostname()))


def _has_ended_here(marker: str) -> bool:
    """Whether a marker is from a process of this machine that has ended."""
    *_, machine, pid = marker.split(".")
    return machine == _machine() and pid.isdecimal() and not system.is_running(int(pid))


def _marker_holder(name: str) -> str:
    return f"{name.rpartition('.')[2]}, perhaps on another machine"
