"""Single signed, paced requests to the Drive API. Retrying is the caller's job."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import requests
import urllib3
from google.auth.transport.requests import Request
from requests.adapters import HTTPAdapter

from streamkit.errors import ConfigError
from streamkit.stores.drive import auth, quota
from streamkit.stores.drive.refusals import SIGN_IN, garbled, refusal, unreachable
from streamkit.stores.faults import AccessError
from streamkit.threads import ForkSafeLock
from streamkit.units import MB

Json = dict[str, Any]
ALL_DRIVES = {"supportsAllDrives": "true"}

_SIGN_IN_TRIES = 3

# By process. A child keeps the sessions that it inherits, and never touches their sockets.
_sessions: dict[int, tuple[requests.Session, Request]] = {}


def _transport() -> tuple[requests.Session, Request]:
    """This process's HTTP session, and google-auth's wrapper of it."""
    if os.getpid() not in _sessions:
        session = requests.Session()
        session.auth = lambda request: request  # or a ~/.netrc could replace our header
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(pool_maxsize=64))
        # google-auth's wrapper closes the session when it is collected, so it is kept too.
        _sessions.setdefault(os.getpid(), (session, Request(session)))
    return _sessions[os.getpid()]


class DriveClient:
    """Sends requests to the Drive API, for one account or with an API key.

    Each method takes `url`, the place that the user knows, to name in errors. `by_link` says whether that
    place is given by its id: no other can be found without an account.
    """

    def __init__(self, options: Mapping[str, Any], timeout: float, by_link: bool) -> None:
        self.endpoint = str(options.get("endpoint") or "https://www.googleapis.com").rstrip("/")
        if not self.endpoint.startswith(("http://", "https://")):
            raise ConfigError("The storage option `endpoint` must start with https:// or http://.")
        try:
            self.quota = float(options.get("quota_per_minute", quota.DEFAULT_QUOTA))
            if not self.quota >= quota.DOWNLOAD:
                raise ValueError
        except (TypeError, ValueError):
            raise ConfigError(
                f"The storage option `quota_per_minute` must be a number, at least the {quota.DOWNLOAD} "
                f"units that one download costs. Drive's default is {quota.DEFAULT_QUOTA}."
            ) from None
        self._given, self._timeout = options.get("credentials"), timeout
        #: Whether requests carry an API key instead of a sign-in.
        self.anonymous = by_link and self._given is None and options.get("api_key") is not None
        if self.anonymous:
            self._given = auth.from_api_key(options["api_key"])
        #: The shared drives in which this account can reach a folder, though it is not a member.
        self.guest_drives: set[str] = set()
        self._credentials: Any = None
        self._lock = ForkSafeLock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_credentials": None}  # another machine finds its own

    def require_account(self, url: str) -> None:
        if self.anonymous:
            raise AccessError(f"Cannot change {url}: an API key only reads. Leave `api_key` out. {SIGN_IN}")

    def call(self, method: str, path: str, url: str, cost: int, **arguments: Any) -> Json:
        """A request under `/drive/v3/` whose answer is JSON."""
        reply = self.send(method, f"{self.endpoint}/drive/v3/{path}", url, cost, **arguments)
        try:
            return dict(reply.json())
        except (ValueError, TypeError):
            raise garbled(url) from None

    def content(self, file_id: str, url: str, headers: Mapping[str, str]) -> Iterator[bytes]:
        """A file's bytes, in pieces as they arrive."""
        address, query = f"{self.endpoint}/drive/v3/files/{file_id}", {"alt": "media", **ALL_DRIVES}
        with self.send("GET", address, url, quota.DOWNLOAD, headers, params=query, stream=True) as reply:
            try:
                while chunk := reply.raw.read1(MB, decode_content=True):  # what has come, so a crawl shows
                    yield chunk
            except urllib3.exceptions.HTTPError as error:
                raise unreachable(error, url) from None

    def send(
        self,
        method: str,
        address: str,
        url: str,
        cost: int,
        headers: Mapping[str, str] | None = None,
        allow: Iterable[int] = (),
        **arguments: Any,
    ) -> requests.Response:
        """The reply, if it is a success or has a status in `allow`."""
        if method != "GET":
            self.require_account(url)
        # To an upload, 308 means "go on", not "look elsewhere".
        arguments |= {"timeout": self._timeout, "allow_redirects": method == "GET"}
        signed: dict[str, str] = {}
        try:
            for _ in range(_SIGN_IN_TRIES):
                quota.spend(cost, self.quota)
                signed = self._sign(url, refused=signed)
                reply = _transport()[0].request(
                    method, address, headers={**signed, **(headers or {})}, **arguments
                )
                if reply.status_code < 300 or reply.status_code in allow:
                    return reply
                error = refusal(reply, url)
                if reply.status_code != 401:
                    break
        except requests.RequestException as cause:
            raise unreachable(cause, url) from None
        raise error

    def _sign(self, url: str, refused: Mapping[str, str]) -> dict[str, str]:
        """The headers that sign a request. The token is renewed if it has expired or was just `refused`."""
        headers: dict[str, str] = {}
        with self._lock:
            credentials = self._credentials = self._credentials or auth.load(self._given, url)
            # Of the threads that were refused one token, only the first fetches another.
            if not credentials.valid or refused.get("authorization") == f"Bearer {credentials.token}":
                self._credentials = None  # after a failure, look again: the user may have signed in since
                auth.refresh(credentials, _transport()[1], self._timeout, url)
                self._credentials = credentials
            credentials.apply(headers)
        return headers
