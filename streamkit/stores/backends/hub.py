"""Repositories on the Hugging Face Hub, read through its HTTP interface."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from streamkit.errors import ConfigError, StoreError, TransientError
from streamkit.stores.backends.remote import RemoteStore
from streamkit.stores.backends.services import HttpStore, Page
from streamkit.stores.store import Buffer, Entry

_ADDRESS = re.compile(
    r"hf://(?:(?P<kind>datasets|spaces|models)/)?+(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.S,
)
_MOST_RENAMES = 10


class _RepositoryPath(NamedTuple):
    """A file or folder in one revision of a repository."""

    kind: str
    repository: str
    revision: str  # as it goes in a URL
    path: str


def _parse(address: str) -> _RepositoryPath:
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise ConfigError(f"{address} names no repository. Use hf://datasets/OWNER/NAME/path.")
    revision = quote(unquote(match["revision"] or "main"), safe="")
    path = "/".join(filter(None, (match["path"] or "").split("/")))
    return _RepositoryPath(match["kind"] or "models", match["repository"], revision, path)


def _saved_token() -> str | None:
    """The user's token for the Hub, from HF_TOKEN or from where `hf auth login` saves it."""
    try:
        from huggingface_hub import get_token
    except ImportError:  # `hf auth login` may have run in another environment
        caches = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
        home = Path(os.environ.get("HF_HOME", caches / "huggingface"))
        saved = Path(os.environ.get("HF_TOKEN_PATH", home / "token")).expanduser()
        return (os.environ.get("HF_TOKEN") or (saved.read_text() if saved.is_file() else "")).strip()
    token: str | None = get_token()
    return token


class HubStore(HttpStore):
    """A folder in a repository on the Hugging Face Hub. A file's version is the hash of its content."""

    # The Hub rations requests, and a range counts as much as a whole file.
    cheap_ranges = serves_ranges = False

    def __init__(self, address: str, options: Mapping[str, Any], protocol: str) -> None:
        super().__init__(address, options, protocol)
        _parse(address)
        self._given_options = dict(options)
        endpoint = self._options.pop("endpoint", None) or os.environ.get("HF_ENDPOINT")
        self._endpoint = str(endpoint or "https://huggingface.co").rstrip("/")

    def _request_options(self) -> dict[str, Any]:
        token = self._options.get("token")
        token = _saved_token() if token in (None, True) else token
        # aiohttp drops this header when the Hub redirects to its CDN.
        return {"headers": {"Authorization": f"Bearer {token}"} if token else {}}

    def _join(self, name: str) -> str:
        return f"{self._address.rstrip('/')}/{name}" if name else self._address

    def url_of(self, name: str) -> str:
        return self._join(name)

    def _path(self, name: str) -> str:
        kind, repository, revision, path = _parse(self._join(name))
        if not path:
            raise IsADirectoryError
        prefix = "" if kind == "models" else f"{kind}/"
        return f"{self._endpoint}/{prefix}{repository}/resolve/{revision}/{quote(path)}"

    def _may_be_missing(self, name: str) -> bool:
        return False

    def _check(self, reply: Any) -> None:
        if reply.status == 403 and reply.history and reply.url.origin() != reply.history[0].url.origin():
            raise TransientError(f"The Hub's CDN refused a link that the Hub gave for {self.url} (HTTP 403).")
        super()._check(reply)

    async def _describe(self, fs: Any, name: str) -> Entry:
        session, url = await fs.set_session(), self._path(name)
        headers = fs.kwargs["headers"] | {"Accept-Encoding": "identity"}
        for _ in range(_MOST_RENAMES):
            async with session.head(url, headers=headers, allow_redirects=False) as reply:
                reply.raise_for_status()
            # A large file is described by the redirect to it. The CDN's own ETag is another one.
            if "X-Linked-Size" in reply.headers or reply.status < 300:
                tag = reply.headers.get("X-Linked-Etag") or reply.headers.get("ETag", "")
                length = reply.headers.get("Content-Length") if reply.status < 300 else None
                size = reply.headers.get("X-Linked-Size") or length or 0
                return Entry(name, int(size), tag.removeprefix("W/").strip('"'))
            url = urljoin(url, reply.headers["Location"])
            if not url.startswith(f"{self._endpoint}/"):
                headers.pop("Authorization", None)
        raise StoreError(f"{self.url_of(name)} redirects without end. Check the URL and the endpoint.")

    def _page(self, prefix: str, token: str | None, deep: bool) -> Page:
        kind, repository, revision, root = _parse(self._address)
        folder = quote(_parse(self._join(prefix)).path, safe="")
        tree = f"{self._endpoint}/api/{kind}/{repository}/tree/{revision}/{folder}".rstrip("/")
        items, token = self._await(self._list(self._fs, token or f"{tree}?recursive={deep}"))
        page = []
        for item in items:
            name = item["path"].removeprefix(f"{root}/" if root else "")
            if item["type"] == "file":
                page.append(Entry(name, item["size"], (item.get("lfs") or item)["oid"]))
            elif not deep:
                page.append(Entry(f"{name}/", 0))
        return page, token

    @staticmethod
    async def _list(fs: Any, url: str) -> tuple[list[Any], str | None]:
        """One page of a listing, and the URL of the next."""
        session = await fs.set_session()
        async with session.get(url, **fs.kwargs) as reply:
            reply.raise_for_status()
            later = reply.links.get("next")
            return await reply.json(), str(later["url"]) if later else None

    def _write(self, name: str, parts: Sequence[Buffer]) -> None:
        self._driver().write(name, *parts)

    def _delete(self, name: str) -> None:
        self._driver().delete(name)

    def _driver(self) -> RemoteStore:
        """The same folder through huggingface_hub, which knows how to make a commit."""
        return RemoteStore(self._address, self._given_options, self._protocol)
