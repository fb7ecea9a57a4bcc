"""Drive's files as paths: shortcuts followed, and one name for each thing in a folder."""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

from streamkit.errors import NotFoundError
from streamkit.stores.drive import quota
from streamkit.stores.drive.client import ALL_DRIVES, DriveClient, Json
from streamkit.stores.drive.refusals import garbled

log = logging.getLogger("streamkit")

_GOOGLE_TYPE = "application/vnd.google-apps."
FOLDER, SHORTCUT = _GOOGLE_TYPE + "folder", _GOOGLE_TYPE + "shortcut"
FIELDS = (
    "id,name,mimeType,size,md5Checksum,createdTime,parents,driveId,resourceKey,trashed,"
    "shortcutDetails(targetId,targetMimeType,targetResourceKey)"
)
#: Ends the name of what was removed by an account that may not use the trash. Listings leave it out.
REMOVED = ".removed-by-streamkit"
_ALIAS = re.compile(r"[／．]| \(\d+\)(\.[^.]*)?$")


class DriveItem(NamedTuple):
    """A file or folder on Drive, with what it takes to ask for it."""

    id: str  # empty for a shortcut whose target is gone
    is_folder: bool = False
    size: int = 0
    md5: str | None = None
    key: str = ""  # some shared files open only with their resource key
    drive: str = ""  # the shared drive that holds it
    is_renamed: bool = False  # it is known by an alias, since another has its name

    @staticmethod
    def of(file: Json) -> "DriveItem":
        return DriveItem(
            file["id"],
            file["mimeType"] == FOLDER,
            int(file.get("size", 0)),
            file.get("md5Checksum"),
            file.get("resourceKey", ""),
            file.get("driveId", ""),
        )


def key_header(*items: DriveItem) -> dict[str, str]:
    """The header that gives Drive these items' resource keys, if they have any."""
    keys = ",".join(f"{item.id}/{item.key}" for item in items if item.key)
    return {"X-Goog-Drive-Resource-Keys": keys} if keys else {}


def checked(file: Json, url: str) -> Json:
    """A file's metadata as it came, once it is seen to be that."""
    if not (isinstance(file, dict) and file.keys() >= {"id", "name", "mimeType"}):
        raise garbled(url)
    return file


def fetch(client: DriveClient, item: DriveItem, url: str) -> Json | None:
    """A file's metadata now, or None if it is gone, in the trash or not shared with us."""
    query = {"fields": FIELDS, **ALL_DRIVES}
    try:
        file = client.call("GET", f"files/{item.id}", url, quota.GET, headers=key_header(item), params=query)
    except NotFoundError:
        return None
    return None if file.get("trashed") else {"resourceKey": item.key} | checked(file, url)


def follow(client: DriveClient, file: Json, url: str) -> DriveItem:
    """The item that a file stands for: a shortcut's target, or else itself."""
    if file["mimeType"] != SHORTCUT:
        return DriveItem.of(file)
    details = file.get("shortcutDetails", {})
    wanted = DriveItem(details.get("targetId", ""), key=details.get("targetResourceKey", ""))
    target = fetch(client, wanted, url) if wanted.id else None
    # Drive makes no shortcuts to shortcuts.
    return (
        DriveItem.of(target) if target and target["mimeType"] != SHORTCUT else DriveItem("", is_folder(file))
    )


def resolve_name(client: DriveClient, namesakes: Sequence[Json], url: str) -> DriveItem:
    """What a name leads to: the first of its `ranked` files that is not a broken shortcut, if any."""
    followed = (follow(client, file, url) for file in namesakes)
    first = next(followed)
    return first if first.id else next((item for item in followed if item.id), first)


def broken(url: str) -> str:
    """The message for a shortcut that leads nowhere."""
    return (
        f"{url} is a shortcut to something that is gone, or not shared with this account. Restore that, or "
        "remove the shortcut."
    )


def _kind(file: Json) -> str:
    return str(file.get("shortcutDetails", {}).get("targetMimeType") or file["mimeType"])


def is_folder(file: Json) -> bool:
    return _kind(file) == FOLDER


def is_document(file: Json) -> bool:
    """Whether this is one of Google's Docs, Sheets and the like, which have no bytes to download."""
    return _kind(file).startswith(_GOOGLE_TYPE) and not is_folder(file)


def ranked(namesakes: Iterable[Json]) -> list[Json]:
    """Files of one name, with the one that holds the name first.

    That is the oldest folder, since others may already be filling it, or else the newest file. Every process
    must agree, so only fields that never change count.
    """
    by_age = sorted(namesakes, key=lambda file: (file.get("createdTime", ""), file["id"]))
    folders = [file for file in by_age if is_folder(file)]
    return folders + [file for file in reversed(by_age) if not is_folder(file)]


def may_be_alias(name: str) -> bool:
    """Whether `name_all` may have given this name, so that Drive does not know it."""
    return bool(_ALIAS.search(name))


def name_all(
    files: Iterable[Json], url: str, resolve: Callable[[Json, str], DriveItem]
) -> dict[str, DriveItem]:
    """A folder's content by name. Identical copies count once; other namesakes become `name (1).ext`."""
    groups: dict[str, list[Json]] = defaultdict(list)
    documents = []
    for file in files:
        if is_document(file):
            documents.append(file["name"])
        elif not file["name"].endswith(REMOVED):
            name = file["name"].replace("/", "／")
            groups[name if name.strip(".") else "．" * max(len(name), 1)].append(file)
    if documents:
        log.warning("Left out %d Google document(s) in %s, such as %r.", len(documents), url, documents[0])
    named: dict[str, DriveItem] = {}
    renamed = []
    for name, namesakes in sorted(groups.items()):
        distinct: dict[str, DriveItem] = {}
        for file in ranked(namesakes):
            item = resolve(file, f"{url}/{name}")
            distinct.setdefault(item.md5 or item.id, item)
        named[name], *others = sorted(distinct.values(), key=lambda item: not item.id)  # as in `resolve_name`
        numbers = count(1)
        for item in others:
            stem, suffix = (name, "") if item.is_folder else posixpath.splitext(name)
            aliases = (f"{stem} ({number}){suffix}" for number in numbers)
            alias = next(alias for alias in aliases if alias not in groups)
            named[alias] = item._replace(is_renamed=True)
            renamed.append(alias)
    if renamed:
        log.warning(
            "%d name(s) in %s belong to several different files or folders. The others appear under names "
            "such as %r; delete them on Drive if they are not wanted.",
            len(renamed),
            url,
            renamed[0],
        )
    return named
