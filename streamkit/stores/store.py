"""What every store can do."""

from __future__ import annotations

import copy
import hashlib
import io
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from streamkit.errors import ConfigError, DataError, NotFoundError, TransientError
from streamkit.stores.faults import ForbiddenError, RangeError
from streamkit.stores.redact import redact
from streamkit.stores.retry import with_retries
from streamkit.stores.transfer.connections import LinkReport, budget_for
from streamkit.stores.transfer.download import RANGE_SIZE, Download, split
from streamkit.stores.transfer.multipart import MultipartUpload
from streamkit.stores.transfer.request import Buffer as Buffer
from streamkit.stores.transfer.request import FileTarget, MemoryTarget, Transfer
from streamkit.threads import interruptibly, threaded
from streamkit.units import KB, MB, whole_number

DEFAULT_RETRIES = 10  # with the backoff, rides out about two minutes
DEFAULT_STALL_TIMEOUT = 30.0
DEFAULT_MAX_CONNECTIONS = 256
# A transfer crawls below so many bytes a second for all connections, or this share of their usual speed.
_SLOWEST_LINK, _SLOWEST_SHARE = KB, 1 / 50


class Entry(NamedTuple):
    """A file in a store. A folder's name ends in "/"."""

    name: str
    size: int  # 0 if the store cannot tell, as for a file that it keeps gzipped
    version: str = ""  # changes when the content does; empty if the store cannot tell
    md5: str | None = None  # in hex
    is_ambiguous: bool = False  # another file has the same path, which Drive allows


class Store(ABC):
    """A folder at a URL. Names are relative to it, with "/" between their parts.

    A store holds only its address and options, so it survives fork and pickle. A subclass gives the
    single attempts (`_stat`, `_stream`, ...), which raise only streamkit's errors; the retries are here.
    """

    #: Whether many small range requests are a fair way to read from here.
    cheap_ranges = True
    #: Whether a large file may be fetched as parallel ranges. None until the server has shown it.
    serves_ranges: bool | None = False

    def __init__(self, address: str, options: Mapping[str, Any]) -> None:
        self._address = address
        self._options = dict(options)
        try:
            self.retries = int(self._options.pop("retries", DEFAULT_RETRIES))
            self.stall_timeout = float(self._options.pop("stall_timeout", DEFAULT_STALL_TIMEOUT))
            if self.retries < 0 or not self.stall_timeout > 0:
                raise ValueError
        except (TypeError, ValueError):
            raise ConfigError(
                "The storage option `retries` must be 0 or more, and `stall_timeout` a positive "
                "number of seconds."
            ) from None
        most = self._options.pop("max_connections", DEFAULT_MAX_CONNECTIONS)
        self.max_connections = min(
            whole_number(int(most) if str(most).isdecimal() else most, "max_connections", 1), 1 << 20
        )
        self.demoted_until = 0.0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    @property
    def url(self) -> str:
        """The address without its secrets: safe to show and to save."""
        return self.url_of("")

    def url_of(self, name: str) -> str:
        return redact(self._join(name))

    @property
    def folder(self) -> Path | None:
        """The folder, if this is a plain disk whose files can be read in place."""
        return None

    @property
    def server(self) -> str | None:
        """What names the server, whose stores all share one budget of connections. None for a disk."""
        return None

    def link(self) -> LinkReport:
        return budget_for(self.server).report() if self.server else LinkReport()

    def child(self, name: str | None) -> Self:
        """The store of a subfolder. With no name, as for a dataset without splits, it is this store."""
        if not name:
            return self
        child = copy.copy(self)
        child._address = self._join(name.strip("/"))
        return child

    def sibling(self, name: str) -> Self:
        """The store of the folder `name` beside this one."""
        sibling = copy.copy(self)
        sibling._address = re.sub(r"[^/\\]+/?$", lambda _: name, self._address)
        return sibling

    def stat(self, name: str) -> Entry:
        """A file's size and version. The name "" asks whether the address itself is a file."""
        return with_retries([self], lambda _: self._stat(name))

    @contextmanager
    def looking_for(self, name: str) -> Iterator[None]:
        """Around a request for a file that need not exist: a refusal that may mean so is `NotFoundError`."""
        try:
            yield
        except ForbiddenError as refusal:
            if not self._may_be_missing(name):
                raise
            raise NotFoundError(
                f"There is no such file, or it may not be read: the store does not say which. {refusal}"
            ) from None

    def _may_be_missing(self, name: str) -> bool:
        """Whether a file that was forbidden may just not be there."""
        return False

    def exists(self, name: str) -> bool:
        try:
            with self.looking_for(name):
                self.stat(name)
        except NotFoundError:
            return False
        return True

    def read(self, name: str, size: int | None = None, limit: int = sys.maxsize) -> bytes:
        """A whole file of at most `limit` bytes. If its `size` is known, it can come in parallel ranges."""
        target = MemoryTarget()
        with self.looking_for(name):
            with_retries([self], Download(name, target, size, limit, due=_due(size)).attempt)
        return target.value()

    def read_range(self, name: str, start: int, end: int) -> bytes:
        """Bytes `start` to `end`, which must lie inside the file."""

        def attempt(_: Store) -> bytes:
            target = MemoryTarget(start, end)
            spans = split(start, end) if self.serves_ranges else [(start, end)]
            transfers = [Transfer(span, target.write) for span in spans]
            try:
                list((threaded if len(spans) > 1 else map)(partial(self.request, name), transfers))
            except RangeError:
                spans, transfers = [(start, end)], [Transfer(None, target.write)]
                self.request(name, transfers[0])
            if len({transfer.version for transfer in transfers}) > 1:
                raise TransientError(f"{self.url_of(name)} was replaced while it was being read.")
            if any(transfer.position < span[1] for span, transfer in zip(spans, transfers, strict=True)):
                raise DataError(f"{self.url_of(name)} is cut short: it ends before byte {end}.")
            return target.value()

        return with_retries([self], attempt) if end > start else b""

    def download(self, name: str, path: Path, limit: int, size: int | None = None) -> None:
        """Like `read`, but to `path`, and not atomically. A failure to write that is the plain `OSError`."""
        with FileTarget(path) as target:
            target.empty()
            download = Download(name, target, size, limit, due=_due(size))
            with_retries([self], lambda _: interruptibly(lambda: download.attempt(self)))

    def request(
        self,
        name: str,
        transfer: Transfer,
        due: float = 0,
        drop_if_slow: bool = False,
        wanted: Callable[[], bool] | None = None,
    ) -> None:
        """Make one request for a file, once there is a connection and if it is then still `wanted`.

        With `drop_if_slow`, it is also given up if it is far slower than the others have been.
        """

        def slowest() -> float:
            budget = budget_for(self.server or "")
            share_of_usual = budget.usual_speed * _SLOWEST_SHARE if drop_if_slow else 0
            return max(_SLOWEST_LINK / max(budget.in_use, 1), share_of_usual)

        transfer.watch(self.url_of(name), self.stall_timeout, slowest)
        try:
            with self._connection(lambda: transfer.received, due):
                if not wanted or wanted():
                    self._stream(name, transfer)
                    while transfer.has_more:
                        self._stream(name, transfer)
        finally:
            if transfer.span and transfer.is_partial is False:
                if self.serves_ranges:  # one odd answer only puts the server on trial again
                    self.serves_ranges = None
                else:
                    self.serves_ranges = self.cheap_ranges = False
            elif transfer.is_partial and self.serves_ranges is None:
                self.serves_ranges = True

    def _connection(self, carried: Callable[[], int], due: float = 0) -> AbstractContextManager[None]:
        if not self.server:
            return nullcontext()
        return budget_for(self.server).connection(self.max_connections, carried, due)

    def open(self, name: str, size: int, at_once: int | None = None) -> io.BufferedReader:
        """A seekable view of a file of `size` bytes, read in ranges of at least `at_once`."""
        if not size and not self.folder:
            raise DataError(
                f"{self.url_of(name)} is empty or of unknown size, so it cannot be read in parts. If it is "
                "stored with `Content-Encoding: gzip`, store it as it is."
            )
        return io.BufferedReader(
            _RangeFile(self, name, size), buffer_size=at_once or (MB if self.cheap_ranges else 16 * MB)
        )

    def write(self, name: str, *parts: Buffer) -> None:
        """Store a file whole or not at all, replacing any of that name, and confirm that it arrived."""
        size = sum(map(len, parts))
        multipart = self._multipart(name) if size > 2 * RANGE_SIZE else None
        connection = partial(self._connection, due=_due(size))

        def attempt(_: Store) -> None:
            if not (multipart and multipart.attempt(parts, connection)):
                with connection(lambda: size):
                    self._write(name, parts)
            try:
                entry = self._stat(name)
            except NotFoundError:
                raise TransientError(f"{self.url_of(name)} is missing just after its upload.") from None
            if entry.size != size or (entry.md5 and entry.md5 != md5_of(parts)):
                raise TransientError(f"{self.url_of(name)} differs from what was uploaded.")

        try:
            with_retries([self], attempt)
        except Exception:  # not after Ctrl-C, which must not wait for a server
            if multipart:
                multipart.abandon()
            raise

    def _multipart(self, name: str) -> MultipartUpload | None:
        """A way to send a large file as parallel parts, if the service has one."""
        return None

    def guarded(self, name: str) -> Self | None:
        """A copy whose write of `name` fails if that file changes from now on; None if it cannot be had."""
        return None

    def delete(self, name: str) -> None:
        """Remove a file, if it exists."""
        with suppress(NotFoundError):
            with_retries([self], lambda _: self._delete(name))

    def estimate(self, reads: int, writes: int) -> str | None:
        """What reading and writing so many files costs, in a sentence, if this store rations requests."""
        return None

    @abstractmethod
    def entries(self, recursive: bool = True) -> Iterator[Entry]:
        """Every file below the folder, in any order; nothing if the folder does not exist.

        Without `recursive`: the files and folders directly in it. It retries page by page.
        """

    def _join(self, name: str) -> str:
        return f"{self._address.rstrip('/')}/{name}" if name else self._address

    @abstractmethod
    def _stat(self, name: str) -> Entry: ...

    @abstractmethod
    def _stream(self, name: str, transfer: Transfer) -> None: ...

    @abstractmethod
    def _write(self, name: str, parts: Sequence[Buffer]) -> None: ...

    @abstractmethod
    def _delete(self, name: str) -> None: ...


def _due(size: int | None) -> float:
    """A request's place in the queue for connections. An index or a lock does not wait behind large files."""
    return time.monotonic() if size and size >= MB else 0


def md5_of(parts: Sequence[Buffer]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


class _RangeFile(io.RawIOBase):
    """A store's file as a seekable one, in which each read is a request."""

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self._name, self._size = store, name, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, count: int) -> bytes:
        data = self._store.read_range(self._name, self._position, min(self._position + count, self._size))
        self._position += len(data)
        return data
