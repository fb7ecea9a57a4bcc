"""The one retry loop: backoff on a single store, and failover among mirrors."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Protocol, TypeVar

from streamkit.errors import DataError, NotFoundError, StoreError, StreamkitError, TransientError
from streamkit.threads import sleep


class Mirror(Protocol):
    """What the retry loop needs of a `Store`."""

    retries: int
    #: Until this time of `time.monotonic`, the other mirrors are tried first.
    demoted_until: float

    @property
    def url(self) -> str: ...


S = TypeVar("S", bound=Mirror)
T = TypeVar("T")
log = logging.getLogger("streamkit")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_LONGEST_ASKED_PAUSE = 300.0  # that a server's `Retry-After` can have
# Damage in transit does not repeat; damage in the store does, and each try costs a download.
_TRIES_WHEN_DAMAGED = 3
_DEMOTED_FOR = 300.0

_jitter = random.SystemRandom()  # leaves the training process's generator alone
_retrying = ContextVar("retrying", default=False)


def with_retries(stores: Sequence[S], action: Callable[[S], T], cancel: threading.Event | None = None) -> T:
    """Run `action` on the first of `stores` where it works, pausing only once all of them have failed.

    Store calls made inside `action` get a single attempt, so that a whole step (download, then verify)
    is what repeats. Setting `cancel` ends the pauses and the attempts.
    """
    if _retrying.get() and len(stores) == 1:
        return action(stores[0])
    token = _retrying.set(True)
    try:
        return _attempts(stores, action, cancel.wait if cancel else sleep)
    finally:
        _retrying.reset(token)


def _backoff(attempt: int) -> float:
    return min(_FIRST_PAUSE * 2.0**attempt, _LONGEST_PAUSE) * _jitter.uniform(0.75, 1.25)


def pause_before_retry(attempt: int) -> None:
    sleep(_backoff(attempt))


def _attempts(stores: Sequence[S], action: Callable[[S], T], wait: Callable[[float], bool | None]) -> T:
    """Try the stores in rounds. `wait` pauses between two rounds, and returns True to give up."""
    now = time.monotonic()
    remaining = sorted(stores, key=lambda store: store.demoted_until > now)
    errors: dict[S, StreamkitError] = {}
    damaged = dict.fromkeys(stores, 0)
    attempt = 0
    while True:
        for store in list(remaining):
            try:
                result = action(store)
            except (StoreError, DataError) as error:
                errors[store] = error
                if getattr(error, "brought_data", False):
                    attempt = 0
                damaged[store] += isinstance(error, DataError)
                if not isinstance(error, DataError | NotFoundError):
                    store.demoted_until = time.monotonic() + _DEMOTED_FOR
                curable = isinstance(error, TransientError | DataError)
                if not curable or attempt >= store.retries or damaged[store] >= _TRIES_WHEN_DAMAGED:
                    remaining.remove(store)
            else:
                for failed in errors.keys() - {store}:
                    log.warning("Used the mirror %s, because: %s", store.url, errors[failed])
                return result
        if remaining:
            pause = _backoff(attempt)
            asked = min(getattr(errors[store], "retry_after", 0.0) for store in remaining)
            pause = max(pause, min(asked, _LONGEST_ASKED_PAUSE))
            level = logging.WARNING if attempt >= 2 else logging.INFO
            log.log(level, "%s Trying again in %.1f s.", errors[remaining[0]], pause)
        if not remaining or wait(pause):
            raise _final(list(errors.values()), attempt + 1) from None
        attempt += 1


def _final(errors: list[StreamkitError], attempts: int) -> StreamkitError:
    """The error to raise once every store has been given up."""
    if len(errors) > 1:
        same = all(type(error) is type(errors[0]) for error in errors)
        kind = type(errors[0]) if same and not isinstance(errors[0], TransientError) else StoreError
        return kind("Every mirror failed:" + "".join(f"\n- {error}" for error in errors))
    if isinstance(errors[0], TransientError):
        return StoreError(
            f"{errors[0]} Gave up after {attempts} attempt(s). Check the network and the store, then run "
            "again; the storage options `retries` and `stall_timeout` allow more time."
        )
    return errors[0]
