"""A file fetched as parallel ranges, or in one request where ranges cannot be relied on."""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Protocol, TypeVar

from streamkit.errors import DataError, NotFoundError, StoreError, TransientError
from streamkit.stores.faults import RangeError
from streamkit.stores.transfer.request import FileTarget, MemoryTarget, Span, Transfer
from streamkit.threads import threaded
from streamkit.units import KB, MB

T = TypeVar("T")

RANGE_SIZE = 8 * MB  # as S3 advises
_FIRST_RANGE = MB  # asked for alone, to learn whether the server heeds `Range`
_AT_ONCE = 16
#: An attempt that brings less is a failure, or a crawl could go on for ever.
_LEAST_PROGRESS = 64 * KB


class FileServer(Protocol):
    """What a download needs of a `Store`."""

    retries: int
    serves_ranges: bool | None

    def url_of(self, name: str) -> str: ...

    def request(
        self, name: str, transfer: Transfer, due: float, drop_if_slow: bool, wanted: Callable[[], bool] | None
    ) -> None: ...


def split(start: int, end: int) -> list[Span]:
    """Cut at multiples of `RANGE_SIZE`, where the parts that a service keeps apart usually end too."""
    cuts = range(start - start % RANGE_SIZE + RANGE_SIZE, end, RANGE_SIZE)
    return list(pairwise([start, *cuts, end])) if start < end else []


def side_by_side(request: Callable[[T, Callable[[], bool]], None], pieces: Sequence[T]) -> None:
    """Make a request for each piece, and raise the gravest error once all have ended.

    One broken piece does not stop the others, but an outage is not met with them all: a request that has got
    its connection asks its second argument whether it is still wanted.
    """
    errors: list[StoreError | DataError] = []
    succeeded = threading.Event()

    def wanted() -> bool:
        return not errors or (succeeded.is_set() and all(isinstance(e, TransientError) for e in errors))

    def run(piece: T) -> None:
        try:
            request(piece, wanted)
        except (StoreError, DataError) as error:
            errors.append(error)
        else:
            if not errors:  # or it may only have been passed over
                succeeded.set()

    list(threaded(run, pieces, _AT_ONCE))
    if errors:
        raise max(
            errors, key=lambda error: error.retry_after if isinstance(error, TransientError) else math.inf
        )


class Download:
    """Brings the file `name` to `target`. It keeps what has arrived, so each attempt asks for the rest alone.

    Args:
        size: What the file is expected to have. Without it, it comes in one request.
        limit: A longer file is a `DataError`.
        present: Spans that the target already holds.
        checked: Whether the caller checks a hash. If not, ranges must all name one version.
        due: Among requests that wait for a connection, the one that is due first goes first.
    """

    def __init__(
        self,
        name: str,
        target: FileTarget | MemoryTarget,
        size: int | None = None,
        limit: int = sys.maxsize,
        *,
        present: Iterable[Span] = (),
        checked: bool = False,
        due: float = 0,
    ) -> None:
        self._name, self._target, self._size, self._limit = name, target, size, limit
        self._checked, self._due = checked, due
        self._arrived = list(present)
        self._in_ranges = bool(size)
        self._store: FileServer | None = None
        self._version: str | None = None
        self._attempts, self._least_lacking = 0, size or 0
        self._lock = threading.Lock()
        #: The bytes that came over the network, in all attempts.
        self.received = 0

    def restart(self) -> None:
        """Forget what has arrived."""
        self._arrived, self._version = [], None
        self._target.empty()

    def attempt(self, store: FileServer) -> None:
        """Ask `store` once for each piece that is missing."""
        if self._store not in (None, store):  # mirrors' versions cannot be compared
            self.restart()
        self._store = store
        self._attempts += 1
        missing = self._missing()
        if self._in_ranges and store.serves_ranges is not False and missing != [(0, self._size)]:
            self._least_lacking = min(self._least_lacking, self._lacking())
            try:
                if store.serves_ranges is None and missing:
                    start, end = missing[0]
                    self._fetch(store, (start, min(start + _FIRST_RANGE, end)))
                side_by_side(partial(self._fetch, store), self._missing())
                return
            except TransientError as error:
                # Not what it lacked before this attempt: each change of mirror starts the file again.
                error.brought_data = self._least_lacking - self._lacking() >= _LEAST_PROGRESS
                self._least_lacking = min(self._least_lacking, self._lacking())
                raise
            except NotFoundError:
                raise
            except StoreError as error:
                # A server that has never served a range may refuse one with any status.
                if store.serves_ranges and not isinstance(error, RangeError):
                    raise
                self._in_ranges = False
        self.restart()
        self._fetch(store, None)

    def _missing(self) -> list[Span]:
        size, position, pieces = self._size or 0, 0, []
        for start, end in [*sorted(self._arrived), (size, size)]:
            pieces += split(position, start)
            position = max(position, end)
        return pieces

    def _lacking(self) -> int:
        return sum(end - start for start, end in self._missing())

    def _fetch(self, store: FileServer, span: Span | None, wanted: Callable[[], bool] | None = None) -> None:
        """One request. `wanted` is given to those that run beside others."""
        transfer = Transfer(span, self._write, self._accept_range if wanted else self._accept_any)
        # A request that lags far behind the others is dropped only once, since the link may have turned slow.
        drop_if_slow = self._attempts == 1 and store.retries > 0 and (self._size or 0) >= MB
        try:
            store.request(self._name, transfer, self._due, drop_if_slow and bool(store.serves_ranges), wanted)
        finally:
            with self._lock:
                self.received += transfer.received
            if transfer.received and self._has_the_size(transfer):
                self._arrived.append((transfer.start, transfer.position))
        if transfer.is_partial is False:
            self._arrived = [(0, sys.maxsize)]  # whether it has the right size is the caller's to judge
        elif transfer.is_partial and transfer.span and transfer.position < transfer.span[1]:
            raise TransientError(f"Could not reach {store.url_of(self._name)} (a range was cut short).")

    def _has_the_size(self, transfer: Transfer) -> bool:
        """Whether a reply is of a file of the expected size. If it states none, a hash must tell."""
        is_unstated = bool(transfer.is_partial) and transfer.file_size is None
        return transfer.file_size == self._size or (is_unstated and self._checked)

    def _write(self, offset: int, chunk: bytes) -> None:
        if offset + len(chunk) > self._limit and self._store:
            url = self._store.url_of(self._name)
            raise DataError(f"{url} is longer than the {self._limit} bytes expected.")
        self._target.write(offset, chunk)

    def _accept_any(self, transfer: Transfer) -> None:
        """Accept a range, or the whole file, which is as good while no other request is under way."""
        if transfer.is_partial:
            self._accept_range(transfer)
        else:
            self.restart()
            self._version = transfer.version

    def _accept_range(self, transfer: Transfer) -> None:
        """Raise `RangeError` unless the reply is a range of the same file as the earlier ones."""
        with self._lock:
            if self._version is None:
                self._version = transfer.version
        one_version = transfer.version == self._version and (self._version or self._checked)
        if not (transfer.is_partial and one_version and self._has_the_size(transfer)):
            raise RangeError(f"The ranges of {self._name} do not come from one file of the size expected.")
