"""From a URL and options to the store that serves it."""

import os
import re
from collections.abc import Mapping
from typing import Any

from streamkit import system
from streamkit.errors import ConfigError
from streamkit.stores.backends import mosaic
from streamkit.stores.backends.local import LocalStore
from streamkit.stores.backends.mount import MountStore, drive_url
from streamkit.stores.drive.address import is_link
from streamkit.stores.redact import redact
from streamkit.stores.store import Store

Location = str | os.PathLike[str]
Options = Mapping[str, Any]

_ALIASES = {
    "gcs": "gs",
    "s3a": "s3",
    "abfs": "az",
    "abfss": "az",
    "azure": "az",
    "azure-dl": "az",
    "https": "http",
    "local": "file",
}
_SCOPES = {"gs", "s3", "az", "http", "hf", "gdrive", "file"}
_SERVICES = {scheme for scheme in (*_SCOPES, *_ALIASES) if _ALIASES.get(scheme, scheme) != "file"}
_SCHEME = re.compile(r"\s*([a-z][a-z0-9-]+):([/\\]*)(.*)", re.I | re.S)


def is_url(address: str) -> bool:
    return "://" in address and not system.has_drive(address)


def _as_url(path: str) -> str | None:
    """The URL that `path` would be with the right slashes after its colon."""
    match = _SCHEME.fullmatch(path)
    if not match:
        return None
    from fsspec import available_protocols

    scheme, slashes, rest = match[1].lower(), match[2], match[3].replace("\\", "/")
    # fsspec's protocols include plain words, and "data:2024" is a fair name for a folder.
    if scheme not in _SERVICES and not (slashes and scheme in available_protocols()):
        return None
    return f"{scheme}:///{rest}" if scheme in ("file", "local", "dbfs") else f"{scheme}://{rest}"


def refuse_mistyped_url(path: str) -> None:
    """Raise if `path` is a URL that has lost a slash, and so would be taken for a folder on this machine."""
    url = _as_url(path)
    # It may have been made absolute since.
    for part in re.finditer(r"(?<=/)[\w-]+:/", path.replace(os.sep, "/")):
        if not url and not os.path.isdir(os.path.expanduser(path[: part.end()])):
            url = _as_url(path[part.start() :])
    if url:
        local = " For the local folder of that name, begin the path with ./" if os.path.exists(path) else ""
        raise ConfigError(
            f"A URL needs two slashes after its colon: write {redact(url)} instead. Give it as a string, "
            f"since pathlib and os.path drop a slash.{local}"
        )


def _normalized(address: str) -> str:
    """`address` with its scheme in lower case, which is how the drivers know it."""
    scheme, mark, rest = address.partition("://")
    if mark and _SCHEME.fullmatch(scheme + mark):
        return scheme.lower() + mark + rest
    if not mark:
        refuse_mistyped_url(address)
    return address


def _protocol(address: str) -> str:
    if is_link(address):
        return "gdrive"
    scheme = address.partition("://")[0]
    return _ALIASES.get(scheme, scheme) if is_url(address) else "file"


def _options_for(address: str, protocol: str, options: Options) -> dict[str, Any]:
    """Plain options apply to every store; those under a protocol or a URL prefix, to that one alone."""
    plain: dict[str, Any] = {}
    scoped: dict[str, Any] = {}
    for name, value in sorted(options.items(), key=lambda item: len(item[0])):
        scope = _ALIASES.get(name, name)
        if not isinstance(value, Mapping) or not (scope in _SCOPES or scope == protocol or "://" in name):
            plain[name] = value
        elif scope == protocol or ("://" in name and address.startswith(name)):
            scoped.update(value)
    return plain | scoped


def open_store(location: Location, options: Options | None = None) -> Store:
    """Open a folder or URL to read and write files in it, with retries. Nothing is contacted yet.

    Args:
        location: A path, or a URL such as `gs://bucket/folder`, `s3://...`, `az://...`, `gdrive://...` or
            `https://...`.
        options: The storage options: `retries`, `stall_timeout`, `max_connections`, and the driver's own.
            Those under a protocol or a URL prefix, as in `{"s3": {"anon": True}}`, apply there alone.

    Returns:
        A store. `write(name, data)` stores a file whole or not at all, `read(name)` gives its bytes,
        `exists(name)` says whether it is there, and `url` is the address without its secrets.

    Example:
        >>> store = open_store("gs://my-bucket/runs/first")
        >>> store.write("notes.txt", b"lr=0.01")
        >>> store.read("notes.txt")
        b'lr=0.01'
    """
    address = os.fspath(location) if isinstance(location, str | os.PathLike) else ""
    if not address:
        raise ConfigError(f"Expected a path or a URL such as gs://bucket/folder, not {location!r}.")
    address = _normalized(mosaic.databricks_path(address))
    protocol = _protocol(address)
    chosen = _options_for(address, protocol, options or {})
    if protocol == "file":
        path = system.absolute(address.partition("://")[2] if is_url(address) else address)
        direct = drive_url(path)
        return MountStore(path, chosen, direct) if direct else LocalStore(path, chosen)
    if protocol == "gdrive":
        from streamkit.stores.drive.store import DriveStore

        return DriveStore(address, chosen)

    from streamkit.stores.backends.hub import HubStore
    from streamkit.stores.backends.remote import RemoteStore
    from streamkit.stores.backends.services import AzureStore, GcsHmacStore, GcsStore, HttpStore, S3Store

    hmac_keys = mosaic.gcs_hmac_keys(chosen) if protocol == "gs" else None
    if hmac_keys:
        return GcsHmacStore(address, hmac_keys | chosen, protocol)
    if protocol == "s3":
        chosen = mosaic.s3_options(address, chosen)
    if protocol == "az":
        address, chosen = mosaic.azure_place(address, chosen)
    if protocol == "hf" and not address.startswith("hf://buckets/"):  # those are no repositories
        return HubStore(address, chosen, protocol)
    kinds = {"gs": GcsStore, "s3": S3Store, "az": AzureStore, "http": HttpStore}
    return kinds.get(protocol, RemoteStore)(address, chosen, protocol)
