"""Queries for what is in folders, in as few requests as Drive allows."""

from collections.abc import Callable, Sequence
from typing import Any

from streamkit.errors import TransientError
from streamkit.stores.drive import quota
from streamkit.stores.drive.client import ALL_DRIVES, DriveClient, Json
from streamkit.stores.drive.items import FIELDS, DriveItem, checked, key_header
from streamkit.stores.drive.refusals import BadRequestError, MembershipError, garbled

FOLDERS_PER_QUERY = 50

#: Runs a step until it works. It is given one page at a time, so a long listing keeps its progress.
Retry = Callable[[Callable[[], Any]], Any]
#: A folder, and a name in it.
Name = tuple[DriveItem, str]


def once(step: Callable[[], Any]) -> Any:
    return step()


def _quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _pages(
    client: DriveClient, path: str, url: str, query: Json, headers: dict[str, str], retry: Retry
) -> list[Json]:
    """The items on all pages of a listing."""
    found: dict[str, Json] = {}  # by id, as a folder that changes can repeat a file on two pages

    def next_page() -> bool:
        try:
            page = client.call("GET", path, url, quota.LIST, headers=headers, params=query)
        except BadRequestError:
            if query.pop("pageToken", None) is None:
                raise
            raise TransientError(f"Drive lost its place in the listing of {url}.") from None
        if not page.keys() & {path, "incompleteSearch", "nextPageToken"}:
            raise garbled(url)  # or it would pass for an empty folder
        if page.get("incompleteSearch"):
            raise TransientError(f"Drive listed only a part of {url}.")
        files = [checked(file, url) if path == "files" else file for file in page.get(path, ())]
        found.update((file["id"], file) for file in files)
        query["pageToken"] = page.get("nextPageToken")
        return bool(query["pageToken"])  # a page can be empty without being the last

    while retry(next_page):
        pass
    return list(found.values())


def _search(
    client: DriveClient, folders: Sequence[DriveItem], url: str, retry: Retry, name: Name | None = None
) -> list[Json]:
    """All that is in `folders`, and what has that `name`."""
    terms = [f"{_quoted(folder.id)} in parents" for folder in folders]
    if name:
        terms.append(f"({_quoted(name[0].id)} in parents and name = {_quoted(name[1])})")
        folders = [*folders, name[0]]
    query = {
        "q": f"({' or '.join(terms)}) and trashed = false",
        "fields": f"nextPageToken,incompleteSearch,files({FIELDS})",
        "pageSize": 1000,
        "includeItemsFromAllDrives": "true",
        **ALL_DRIVES,
    }
    drive, headers = folders[0].drive, key_header(*folders)
    if drive and not client.anonymous and drive not in client.guest_drives:
        try:
            return _pages(
                client, "files", url, query | {"corpora": "drive", "driveId": drive}, headers, retry
            )
        except MembershipError:  # a folder was shared out of the drive, and is found without naming it
            client.guest_drives.add(drive)
    return _pages(client, "files", url, query, headers, retry)


def named(client: DriveClient, folder: DriveItem, name: str, url: str) -> list[Json]:
    """The files in `folder` that have exactly this name."""
    files = _search(client, [], url, once, (folder, name))
    return [file for file in files if file["name"] == name]  # Drive ignores case


def contents(
    client: DriveClient, folders: Sequence[DriveItem], url: str, retry: Retry, known_name: Name | None
) -> dict[str, list[Json]]:
    """The files in each of up to `FOLDERS_PER_QUERY` folders on one drive, by the folder's id.

    A query of several folders sometimes comes back empty in error, so emptiness is always checked: by
    asking again along with `known_name`, a name that exists, and if even that is not shown, folder by folder.
    """
    files = _search(client, folders, url, retry)
    if len(folders) == 1:
        return {folders[0].id: files}
    found = _by_parent(files, folders)
    empty, size = [folder for folder in folders if not found[folder.id]], FOLDERS_PER_QUERY - 1
    for some in (empty[at : at + size] for at in range(0, len(empty), size)):
        files = _search(client, some, url, retry, known_name) if known_name and len(some) > 1 else []
        if files:
            found |= _by_parent(files, some)
        else:
            found |= {folder.id: _search(client, [folder], url, retry) for folder in some}
    return found


def _by_parent(files: Sequence[Json], folders: Sequence[DriveItem]) -> dict[str, list[Json]]:
    found: dict[str, list[Json]] = {folder.id: [] for folder in folders}
    for file in files:
        for parent in found.keys() & file.get("parents", ()):
            found[parent].append(file)
    return found


def shared_drives(client: DriveClient, url: str) -> list[Json]:
    return _pages(
        client, "drives", url, {"fields": "nextPageToken,drives(id,name)", "pageSize": 100}, {}, once
    )
