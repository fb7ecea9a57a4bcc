"""What this process has made on Drive. Searches lag behind writes, but requests by id do not."""

from collections.abc import Iterator

from streamkit.stores.drive import items
from streamkit.stores.drive.client import DriveClient, Json
from streamkit.stores.drive.items import DriveItem

# By endpoint and folder id, so whatever address led there; then by name.
_made: dict[tuple[str, str], dict[str, set[str]]] = {}


def note(client: DriveClient, folder: DriveItem, name: str, file_id: str) -> None:
    _made.setdefault((client.endpoint, folder.id), {}).setdefault(name, set()).add(file_id)


def drop(client: DriveClient, folder: DriveItem, name: str, file_id: str) -> None:
    _made.get((client.endpoint, folder.id), {}).get(name, set()).discard(file_id)


def unseen(
    client: DriveClient, folder: DriveItem, seen: list[Json], name: str | None = None
) -> Iterator[tuple[str, str]]:
    """The names and ids of what was made in `folder`, under any name or one, and is not among `seen`."""
    made, shown = _made.get((client.endpoint, folder.id), {}), {file["id"] for file in seen}
    names = list(made) if name is None else [name]
    for each in names:
        yield from ((each, file_id) for file_id in made.get(each, set()) - shown)


def confirm(client: DriveClient, folder: DriveItem, name: str, file_id: str, url: str) -> list[Json]:
    """That file, if it is still there under that name."""
    file = items.fetch(client, DriveItem(file_id), url)
    if file and file["name"] == name and folder.id in file.get("parents", ()):
        return [file]
    drop(client, folder, name, file_id)
    return []
