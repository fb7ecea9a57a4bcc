"""One request for a file's bytes, and the places that they can go to."""

import copy
import errno
import io
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Self

from streamkit import system
from streamkit.errors import StreamkitError
from streamkit.stores.faults import BusyError, RangeError
from streamkit.threads import Cancelled
from streamkit.units import MB

Buffer = bytes | bytearray | memoryview
#: A file's bytes from the first number up to the second.
Span = tuple[int, int]


class Transfer:
    """One request for a file or a `span` of it. A store reports the reply here, piece by piece.

    `sink` is given each piece with its offset in the file. `on_reply` is called before the first piece of an
    HTTP reply, and may refuse it.
    """

    def __init__(
        self,
        span: Span | None,
        sink: Callable[[int, bytes], None],
        on_reply: Callable[["Transfer"], None] = lambda _: None,
    ) -> None:
        self.span, self._sink, self._on_reply = span, sink, on_reply
        #: The bytes from `start` up to `position` have arrived.
        self.start = self.position = span[0] if span else 0
        #: From an HTTP reply: whether it holds the span or everything, and the file's version and size.
        self.is_partial: bool | None = None
        self.version = ""
        self.file_size: int | None = None
        self._reply_end = -1
        self._url, self._window = "", math.inf
        self._slowest: Callable[[], float] = lambda: 0
        self._window_began: tuple[float, int] | None = None

    @property
    def received(self) -> int:
        return self.position - self.start

    @property
    def headers(self) -> dict[str, str]:
        """What asks for the rest of the span over HTTP."""
        return {"Range": f"bytes={self.position}-{self.span[1] - 1}"} if self.span else {}

    @property
    def has_more(self) -> bool:
        """Whether the last reply came whole, but held less than was asked for, as RFC 9110 allows."""
        end = min(self.span[1], self.file_size or sys.maxsize) if self.span else 0
        return self._reply_end == self.position < end

    def clock(self) -> float:
        """The seconds by which a stall or a crawl is judged."""
        return time.monotonic()

    def watch(self, url: str, window: float, slowest: Callable[[], float]) -> None:
        """Give up a body that brings under `slowest()` bytes a second for `window` seconds."""
        self._url, self._window, self._slowest = url, window, slowest

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        """Take note of a successful HTTP reply, before its body."""
        headers = {name.lower(): value for name, value in headers.items()}
        encoded = headers.get("content-encoding", "identity") not in ("identity", "")
        self.version = (
            headers.get("x-goog-generation") or headers.get("etag") or headers.get("last-modified", "")
        )
        self.is_partial, self._reply_end = status == 206 and self.span is not None, -1
        if self.is_partial:
            sent, _, size = headers.get("content-range", "").partition("/")
            if encoded or not sent.startswith(f"bytes {self.position}-"):
                raise RangeError(f"{self._url} answered with other bytes than were asked for.")
            last = sent.rpartition("-")[2]
            self._reply_end = int(last) + 1 if last.isdecimal() and int(last) >= self.position else -1
        else:  # the server may have ignored `Range`
            self.start = self.position = 0
            size = "" if encoded else headers.get("content-length", "")
        self.file_size = int(size) if size.isdecimal() else None
        self._on_reply(self)
        self.begin_body()

    def begin_body(self) -> None:
        """From now on the bytes are reported as soon as they come, so a crawl can be told."""
        self._window_began = self.clock(), 0

    def write(self, chunk: bytes) -> None:
        """Pass on the next piece of the body. Raises `BusyError` if the body comes too slowly."""
        if self.is_partial and self.span and self.position + len(chunk) > self.span[1]:
            raise RangeError(f"{self._url} answered with more bytes than were asked for.")
        self._sink(self.position, chunk)
        self.position += len(chunk)
        if not self._window_began:
            return
        began, received_before = self._window_began
        seconds, count = self.clock() - began, self.received - received_before
        if seconds > self._window:
            if count < self._slowest() * seconds:
                raise BusyError(f"The download of {self._url} crawled: {count:,} bytes in {seconds:.1f} s.")
            self._window_began = self.clock(), self.received

    def copy_from(self, file: IO[bytes]) -> None:
        """Take the span from an open file."""
        end = self.span[1] if self.span else sys.maxsize
        if self.position:
            file.seek(self.position)
        while self.position < end and (chunk := file.read(min(end - self.position, MB))):
            self.write(chunk)


class MemoryTarget:
    """Gathers a file's bytes from `start` up to `end` from several threads, and passes over the others."""

    def __init__(self, start: int = 0, end: int = sys.maxsize) -> None:
        self._start, self._end = start, end
        self._buffer, self._lock = io.BytesIO(), threading.Lock()

    def write(self, offset: int, chunk: bytes) -> None:
        part = memoryview(chunk)[max(self._start - offset, 0) : max(self._end - offset, 0)]
        if part:
            with self._lock:
                self._buffer.seek(max(offset - self._start, 0))
                self._buffer.write(part)

    def empty(self) -> None:
        with self._lock:
            self._buffer = io.BytesIO()

    def value(self) -> bytes:
        return self._buffer.getvalue()


class _DiskError(StreamkitError):
    """Carries a failure of our own disk past the code that would blame the store for it."""


class FileTarget:
    """A local file that other threads write to until its `with` block ends, and never afterwards.

    So a request that hangs can be left behind. What the file held is kept until `empty`.
    """

    def __init__(self, path: Path) -> None:
        self.fd = system.open_file(path, create=0o600)
        self._open, self._lock = True, threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._lock:
            self._open = False
        os.close(self.fd)
        if isinstance(error, _DiskError):
            # A copy: the original would be its own context, and Dask cannot pickle such a ring.
            raise copy.copy(error.args[0]) from None

    def write(self, offset: int, chunk: bytes) -> None:
        written = 0
        while written < len(chunk):
            written += self._change(system.write_at, memoryview(chunk)[written:], offset + written) or 0

    def empty(self) -> None:
        # ext4 writes a file that was truncated out to the disk when it is closed, even if it was new.
        if self._change(lambda fd: os.fstat(fd).st_size):
            self._change(os.ftruncate, 0)

    def _change(self, call: Callable[..., int | None], *arguments: object) -> int | None:
        """Make a system call on the file, unless it has been closed or deleted."""
        with self._lock:
            if not self._open:
                raise Cancelled
            try:
                if not os.fstat(self.fd).st_nlink:  # it would fill the disk where no limit sees it
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
                return call(self.fd, *arguments)
            except OSError as error:
                raise _DiskError(error) from None
