"""The ways to name a place on Drive."""

import re
from urllib.parse import parse_qs, unquote

from streamkit.errors import ConfigError
from streamkit.stores.redact import redact

SCHEME = "gdrive://"
MY_DRIVE, SHARED_DRIVES = "MyDrive", "Shareddrives"
FORMS = (
    f"Use {SCHEME}{MY_DRIVE}/path, {SCHEME}{SHARED_DRIVES}/NAME/path, {SCHEME}FOLDER_ID/path, "
    "or a folder's link."
)

_ROOTS = {MY_DRIVE.lower(): MY_DRIVE, SHARED_DRIVES.lower(): SHARED_DRIVES}
_LINK = re.compile(r"https?://drive\.google\.com(?:/|$)", re.I)
_ID = r"[A-Za-z0-9_-]+"


def is_link(address: str) -> bool:
    return bool(_LINK.match(address))


def root_named(word: str) -> str | None:
    """`MY_DRIVE` or `SHARED_DRIVES`, if `word` is a spelling of one."""
    return _ROOTS.get(word.replace(" ", "").lower())


def is_id(root: str) -> bool:
    return root.partition("/")[0] not in _ROOTS.values()


def parse(address: str) -> tuple[str, str]:
    """The address in its `gdrive://` form, and the resource key that some shared links need."""
    rest = _from_link(address.strip()) if is_link(address) else address.partition("://")[2]
    rest, _, key = rest.rstrip("/").partition("?resourcekey=")
    first, *parts = _names(rest, address) or [""]
    root = root_named(first) or first
    if (
        not re.fullmatch(_ID, root)
        or (root == SHARED_DRIVES and not parts)
        or not re.fullmatch(f"({_ID})?", key)
    ):
        raise ConfigError(f"{redact(address)} does not name a place on Google Drive. {FORMS}")
    return SCHEME + "/".join((root, *parts)), key


def _names(path: str, address: str) -> list[str]:
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:  # below a shortcut or a folder's id it has no one meaning
        raise ConfigError(
            f'{redact(address)} goes through "..", which Drive lacks. Give the path without it.'
        )
    return names


def _from_link(link: str) -> str:
    """The place that a link from the browser names, with its resource key."""
    path, _, query = link.partition("#")[0].partition("?")
    values = {name: found[0] for name, found in parse_qs(query).items()}
    match = re.search(r"/folders/(.+)", path) or re.search(f"/d/({_ID})", path)
    if match:
        place = unquote(match[1])
    else:
        place = MY_DRIVE if path.rstrip("/").endswith("/my-drive") else values.get("id", "")
    return f"{place}?resourcekey={values.get('resourcekey', '')}"


def split(address: str) -> tuple[str, list[str]]:
    """The root (My Drive, a shared drive or an id) of a parsed address, and the names below it."""
    parts = _names(address.removeprefix(SCHEME), address)
    depth = 2 if parts[0] == SHARED_DRIVES else 1
    return "/".join(parts[:depth]), parts[depth:]
