"""Any fsspec URL, with a stall timeout, and safe across fork and spawn."""

import asyncio
import copy
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Self, TypeVar

import fsspec
import fsspec.asyn

from streamkit import system
from streamkit.errors import ConfigError, NotFoundError, StreamkitError, TransientError
from streamkit.stores.faults import SIGN_IN, AccessError, ForbiddenError, NoCredentialsError, explain
from streamkit.stores.redact import redact, secrets_in
from streamkit.stores.retry import pause_before_retry, with_retries
from streamkit.stores.store import Buffer, Entry, Store
from streamkit.stores.transfer.download import split
from streamkit.stores.transfer.request import Transfer
from streamkit.threads import ForkSafeLock, wait

T = TypeVar("T")

_EXTRAS = {"s3": "s3fs", "az": "adlfs"}
# Transfers that report no progress count as stalled only when slower than this many bytes a second.
_SLOWEST_LINK = 200_000
# Seconds in which a 403 does not replace a client: some buckets give one for every missing file.
_FRESH_CLIENT = 10.0
_METADATA_PAUSES = 3  # about four seconds in all, which a user who has no credentials waits too
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "Last-Modified")

# Clients by process and options. A child never drops those it inherits: collecting one would close
# sockets that its parent still uses.
_clients: dict[tuple[int, str], Any] = {}
_built_at: dict[tuple[int, str], float] = {}
_retired: list[Any] = []
_accepted: set[str] = set()  # the clients that have worked
_building = ForkSafeLock()


system.at_fork(after_in_child=fsspec.asyn.reset_lock)  # older fsspec keeps the parent's dead event loop


class RemoteStore(Store):
    """A folder behind any fsspec driver. Each process builds its own client, when it first needs one."""

    _write_condition: Mapping[str, Any] = {}

    def __init__(self, address: str, options: Mapping[str, Any], protocol: str) -> None:
        super().__init__(address, options)
        self._protocol = protocol
        # The part of the address that picks the client; the rest is a path within it.
        origin = address if "::" in address else "/".join(address.split("/")[:3])
        self._client_key = repr((origin, self.stall_timeout, sorted(self._options.items())))

    @property
    def server(self) -> str:
        """A cloud's buckets count as one server, since it is the machine's link that they share."""
        endpoint = self._options.get("endpoint_url") or self._options.get("connection_string") or ""
        host = "" if self._protocol in ("s3", "gs", "az") else self._address.partition("://")[2].split("/")[0]
        return f"{self._protocol} {host} {endpoint}"

    @property
    def _secrets(self) -> Mapping[str, Any]:
        return {"options": self._options, "secrets": secrets_in(self._address)}

    @property
    def _driver_options(self) -> dict[str, Any]:
        """The user's options, with fsspec's caches off: they would outlive a fork, and hide new files."""
        return {"skip_instance_cache": True, "use_listings_cache": False, **self._options}

    def _connect(self) -> Any:
        return fsspec.core.url_to_fs(self._address, **self._driver_options)[0]

    @property
    def _fs(self) -> Any:
        """This process's client, which is built on first use."""
        key = (os.getpid(), self._client_key)
        with _building:
            if key not in _clients:
                try:
                    _clients[key], _built_at[key] = self._connect(), time.monotonic()
                except ImportError as error:
                    package = _EXTRAS.get(self._protocol)
                    advice = f"Run `pip install {package}`." if package else f"{error}."
                    raise ConfigError(f"{self.url} needs a driver that is not installed. {advice}") from None
                except (TypeError, ValueError, FileNotFoundError) as error:
                    cause = redact(str(error), self._secrets).rstrip(".")
                    raise ConfigError(
                        f"Cannot open {self.url}: {cause}. Check the URL and `storage_options`. "
                        + SIGN_IN.get(self._protocol, "")
                    ) from None
            return _clients[key]

    def _path(self, name: str) -> str:
        address = self._address.split("::")[0]
        root = str(self._fs._strip_protocol(address))
        if name and root:
            return f"{root.rstrip('/')}/{name}"
        return name or root.rstrip("/") or root  # gcsfs keeps a URL's last slash

    def _call(self, name: str, request: Callable[[], T]) -> T:
        """Make a request about the file `name`, raising only our errors."""
        key = (os.getpid(), self._client_key)
        for tries in count():
            try:
                result = request()
                _accepted.add(self._client_key)
                return result
            except StreamkitError:
                raise
            except Exception as error:
                ours = explain(error, self.url_of(name), self._protocol, self._secrets)
            is_unsigned = isinstance(ours, NoCredentialsError)
            may_be_throttled = (
                is_unsigned and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
            )
            most_tries = _METADATA_PAUSES if may_be_throttled else 0
            if not isinstance(ours, AccessError) or tries > most_tries:
                break
            # Credentials are often renewed on disk during a long run; a new client reads them.
            age = time.monotonic() - _built_at.get(key, 0)
            if not isinstance(ours, ForbiddenError) or age > _FRESH_CLIENT:
                _retired[:] = [*_retired[-7:], _clients.pop(key, None)]
            if may_be_throttled:
                pause_before_retry(tries)
        raise TransientError(str(ours)) if may_be_throttled and self._client_key in _accepted else ours

    def _run(self, method: str, *args: Any, size: int = 0, **kwargs: Any) -> Any:
        """Call a driver's method, allowing the stall timeout and the time that `size` bytes may take."""
        fs = self._fs
        if not fs.async_impl:
            return getattr(fs, method)(*args, **kwargs)
        request = getattr(fs, f"_{method}")(*args, **kwargs)
        return _run_on_loop(request, fs.loop, self.stall_timeout + size / _SLOWEST_LINK)

    def entries(self, recursive: bool = True) -> Iterator[Entry]:
        pending: list[tuple[str, str | None]] = [("", None)]
        while pending:
            prefix, token = pending.pop()
            try:
                page, token = self._retried_page(prefix, token, recursive)
            except NotFoundError:
                continue
            if token:
                pending.append((prefix, token))
            for entry in page:
                if recursive and entry.name.endswith("/"):
                    pending.append((entry.name, None))
                else:
                    yield entry

    def _retried_page(self, prefix: str, token: str | None, deep: bool) -> tuple[list[Entry], str | None]:
        return with_retries([self], lambda _: self._call(prefix, lambda: self._page(prefix, token, deep)))

    def _page(self, prefix: str, token: str | None, deep: bool) -> tuple[list[Entry], str | None]:
        """One page of a folder's entries, and the token of the next. `deep` allows those of subfolders."""
        folder = self._path(prefix).rstrip("/")
        page = []
        for info in self._run("ls", folder, detail=True, size=600 * _SLOWEST_LINK):
            path = info["name"].rstrip("/")
            name = prefix + path.rpartition("/")[2]
            if path.strip("/") != folder.strip("/"):
                page.append(Entry(name + "/", 0) if info["type"] == "directory" else _entry(name, info))
        return page, None

    def _stat(self, name: str) -> Entry:
        def request() -> Entry:
            info = self._run("info", self._path(name))
            if info["type"] == "directory":
                raise IsADirectoryError
            return _entry(name, info)

        return self._call(name, request)

    def _stream(self, name: str, transfer: Transfer) -> None:
        self._call(name, lambda: self._receive(name, transfer))

    def _receive(self, name: str, transfer: Transfer) -> None:
        """Bring a file, or the transfer's span of it, through the driver's own methods."""
        fs, path = self._fs, self._path(name)
        if transfer.span:
            start, end = transfer.span
            data = self._run("cat_file", path, start=start, end=end, size=end - start)
            if len(data) > end - start:
                transfer.begin(200, {})  # the server ignored `Range`
            transfer.write(data)
            return
        size = self._run("info", path).get("size") if fs.async_impl else None
        if size:
            for start, end in split(0, size):  # a file object of such a driver would never time out
                transfer.write(self._run("cat_file", path, start=start, end=end, size=end - start))
        else:
            with fs.open(path, "rb") as file:
                transfer.copy_from(file)

    def _write(self, name: str, parts: Sequence[Buffer]) -> None:
        data = b"".join(parts)

        def request() -> None:
            if not self._fs.async_impl:  # object stores have no folders, but the others may
                with suppress(FileExistsError):
                    self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
            self._run("pipe_file", self._path(name), data, size=len(data), **self._write_condition)

        try:
            self._call(name, request)
        except NotFoundError:
            raise NotFoundError(
                f"Cannot write {self.url_of(name)}: its bucket does not exist. Create it, or check the URL."
            ) from None

    def guarded(self, name: str) -> Self | None:
        guarded = copy.copy(self)
        try:
            with self.looking_for(name):
                condition = with_retries([self], lambda _: self._call(name, lambda: self._unchanged(name)))
        except NotFoundError:
            condition = {"mode": "create"}
        guarded._write_condition = condition
        return guarded if condition else None

    def _unchanged(self, name: str) -> Mapping[str, Any]:
        """The driver's arguments for writing only over the file's present version."""
        return {}

    def _delete(self, name: str) -> None:
        self._call(name, lambda: self._run("rm_file", self._path(name)))


class StreamingStore(RemoteStore):
    """A service whose replies we read as they arrive, since its driver would hold them in memory."""

    serves_ranges: bool | None = None

    def _receive(self, name: str, transfer: Transfer) -> None:
        fs = self._fs
        _run_on_loop(self._get(fs, self._path(name), transfer), fs.loop, self.stall_timeout, transfer)

    def _await(self, request: Coroutine[Any, Any, T], size: int = 0) -> T:
        return _run_on_loop(request, self._fs.loop, self.stall_timeout + size / _SLOWEST_LINK)

    @abstractmethod
    async def _get(self, fs: Any, path: str, transfer: Transfer) -> None:
        """Send one GET with `transfer.headers`, and report its reply to `transfer`."""


def _run_on_loop(
    request: Coroutine[Any, Any, T],
    loop: asyncio.AbstractEventLoop,
    timeout: float,
    transfer: Transfer | None = None,
) -> T:
    """Run a request on its driver's loop, and give it up after `timeout` seconds without progress."""
    future = asyncio.run_coroutine_threadsafe(request, loop)
    clock = transfer.clock if transfer else time.monotonic
    received, deadline = 0, clock() + timeout
    try:
        while not wait(future, timeout / 4):
            if transfer and transfer.received != received:
                received, deadline = transfer.received, clock() + timeout
            elif clock() >= deadline:
                raise TimeoutError(f"stalled, with no progress for {timeout:.1f} s")
        return future.result()
    finally:
        future.cancel()


def _entry(name: str, info: Mapping[str, Any]) -> Entry:
    version = next((str(info[field]) for field in (*_VERSION_FIELDS, "created") if info.get(field)), "")
    settings = info.get("content_settings") or {}  # Azure's
    if "gzip" in (settings.get("content_encoding") or ""):
        return Entry(name, 0, version)
    md5 = settings.get("content_md5")
    return Entry(name, int(info.get("size") or 0), version, bytes(md5).hex() if md5 else None)
