"""Creating, replacing and removing, so that a name exists once however often a step is repeated."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from streamkit.errors import NotFoundError, StoreError, StreamkitWarning, TransientError
from streamkit.stores.drive import items, quota, recent
from streamkit.stores.drive.client import ALL_DRIVES, DriveClient, Json
from streamkit.stores.drive.items import DriveItem, key_header
from streamkit.stores.drive.refusals import ConflictError, FilePermissionError
from streamkit.stores.drive.tree import DriveTree
from streamkit.stores.store import Buffer, md5_of
from streamkit.units import MB

_BINARY = "application/octet-stream"  # any other type may make Drive convert or index the file


def _create(tree: DriveTree, folder: DriveItem, parts: Sequence[str], send: Callable[[Json], object]) -> None:
    """Have `send` create a file or folder under its reserved id, so that a repeat makes no twin."""
    file_id = tree.id_for(parts)
    try:
        send({"id": file_id, "name": parts[-1], "parents": [folder.id]})
    except ConflictError:
        if not tree.namesakes(folder, parts):  # the file with that id has since been moved or removed
            tree.reserved_ids.pop(tuple(parts), None)
        raise
    finally:  # a request that failed may still have made it
        recent.note(tree.client, folder, parts[-1], file_id)


def _trash(client: DriveClient, file: Json, url: str) -> None:
    """Move a file to the trash, or rename it if this account may not."""
    # Not a deletion: it can be undone, and a shared drive lets only its managers delete.
    arguments = {"headers": key_header(DriveItem.of(file)), "params": {"fields": "id", **ALL_DRIVES}}
    change = partial(client.call, "PATCH", f"files/{file['id']}", url, quota.EDIT, **arguments)
    with suppress(NotFoundError):
        try:
            change(json={"trashed": True})
        except FilePermissionError:  # a Contributor, or an editor who is not the owner, may still rename
            change(json={"name": file["name"] + items.REMOVED})
            warnings.warn(
                "This account may not move files to Google Drive's trash, so those that are no longer needed "
                f"now end in {items.REMOVED}. Their owner or a Content manager can delete them.",
                StreamkitWarning,
                stacklevel=1,
            )


def _make_folder(tree: DriveTree, parent: DriveItem, parts: Sequence[str]) -> DriveItem:
    """Create a folder, and return the one that all who race to create it agree on."""
    url = tree.url(parts)

    def send(metadata: Json) -> None:
        arguments = {"headers": key_header(parent), "params": {"fields": "id", **ALL_DRIVES}}
        tree.client.call(
            "POST", "files", url, quota.EDIT, json=metadata | {"mimeType": items.FOLDER}, **arguments
        )

    with suppress(ConflictError):  # a fellow worker, or an earlier attempt, has made it
        _create(tree, parent, parts, send)
    found = tree.namesakes(parent, parts)
    if not found:
        raise TransientError(f"The folder {url} is missing just after it was made.")
    # Separate jobs can race to make one folder. All use the oldest, and each takes back its own.
    for file in found[1:]:
        if file["id"] == tree.reserved_ids.get(tuple(parts)):
            _trash(tree.client, file, url)
    folder = items.resolve_name(tree.client, found, url)
    tree.remember(parent, parts[-1], folder)
    return folder


def _folder(tree: DriveTree, parts: Sequence[str]) -> DriveItem:
    """The folder at a path, which is created if need be."""
    folder = tree.root()
    for depth in range(len(parts) + 1):
        with tree.lock:
            folder = tree.find(parts[:depth]) or _make_folder(tree, folder, parts[:depth])
        if not folder.is_folder:
            raise StoreError(
                f"Cannot write in {tree.url(parts[:depth])}: it is not a folder. Choose another."
            )
    return folder


class _UploadBody:
    """A file's bytes from an offset on, in pieces, so that the timeout measures a stall, not the whole."""

    def __init__(self, data: Sequence[Buffer], offset: int) -> None:
        self._data, self._offset = data, offset

    def __len__(self) -> int:
        return sum(map(len, self._data)) - self._offset

    def __iter__(self) -> Iterator[memoryview]:
        skip = self._offset
        for part in self._data:
            yield from (memoryview(part)[start : start + MB] for start in range(skip, len(part), MB))
            skip = max(0, skip - len(part))


class ResumableUpload:
    """One file on its way to Drive. It goes on from where an earlier upload of the same bytes broke off."""

    def __init__(self, tree: DriveTree, parts: Sequence[str], data: Sequence[Buffer]) -> None:
        self._tree, self._parts, self._data = tree, parts, data
        self._client, self._url = tree.client, tree.url(parts)
        self._size, self._md5 = sum(map(len, data)), md5_of(data)
        self._key = (self._url, self._md5)
        self._session = tree.uploads.get(self._key, "")

    def run(self) -> None:
        """Upload the file, and trash any others of its name."""
        folder = _folder(self._tree, self._parts[:-1])
        if self._session:
            self._send(self._status())
        else:
            self._begin(folder)
        self._tree.uploads.pop(self._key, None)
        found = self._tree.namesakes(folder, self._parts)
        if not found:
            raise TransientError(f"{self._url} is missing just after its upload.")
        # Writers that race all keep the newest file, so exactly one is left.
        for file in found[1:]:
            if not items.is_folder(file):
                _trash(self._client, file, self._url)
        self._tree.remember(folder, self._parts[-1], DriveItem.of(found[0]))

    def _begin(self, folder: DriveItem) -> None:
        """Start to create or replace the file, unless it already has these bytes."""

        def create(metadata: Json) -> None:
            self._open("POST", "", folder, metadata | {"mimeType": _BINARY})

        old = next(iter(self._tree.namesakes(folder, self._parts)), None)
        if old and items.is_folder(old):
            raise StoreError(f"Cannot write {self._url}: a folder has that name. Choose another.")
        # A shortcut is replaced, and its target left as it is.
        if old is None or old["mimeType"] == items.SHORTCUT:
            _create(self._tree, folder, self._parts, create)
        elif old.get("md5Checksum") != self._md5:
            self._open("PATCH", f"/{old['id']}", DriveItem.of(old), {})

    def _open(self, method: str, path: str, about: DriveItem, metadata: Json) -> None:
        """Open an upload session, and send the bytes through it."""
        address = f"{self._client.endpoint}/upload/drive/v3/files{path}"
        headers = {"X-Upload-Content-Length": str(self._size), "X-Upload-Content-Type": _BINARY}
        query = {"uploadType": "resumable", "fields": "id", **ALL_DRIVES}
        reply = self._client.send(
            method, address, self._url, quota.EDIT, headers | key_header(about), params=query, json=metadata
        )
        if "Location" not in reply.headers:
            raise TransientError(f"Drive did not begin the upload of {self._url}.")
        self._session = self._tree.uploads[self._key] = reply.headers["Location"]
        self._send(0)

    def _send(self, offset: int | None) -> None:
        """Send the rest. A break that follows progress is not counted against the retries."""
        while offset is not None:
            try:
                span = f"{offset}-{self._size - 1}" if offset < self._size else "*"
                reached = self._put(span, _UploadBody(self._data, offset) or b"")
            except TransientError:
                if self._key not in self._tree.uploads:
                    raise
                reached = self._status()
                if reached == offset:
                    raise
            if reached is not None and reached <= offset:
                raise TransientError(f"Drive took no more of {self._url}.")
            offset = reached

    def _status(self) -> int | None:
        return self._put("*", b"")

    def _put(self, span: str, body: _UploadBody | bytes) -> int | None:
        """How many bytes Drive holds after this request, or None if it has the whole file."""
        headers = {"Content-Range": f"bytes {span}/{self._size}"}
        try:
            reply = self._client.send("PUT", self._session, self._url, quota.GET, headers, (308,), data=body)
        except (NotFoundError, ConflictError):
            self._tree.uploads.pop(self._key, None)
            raise TransientError(f"Drive dropped the upload of {self._url}.") from None
        if reply.status_code != 308:
            return None
        return int(reply.headers["Range"].rpartition("-")[2]) + 1 if "Range" in reply.headers else 0


def remove(tree: DriveTree, parts: Sequence[str]) -> None:
    """Move every file of that name to the trash."""
    folder = tree.find(parts[:-1])
    if folder and folder.is_folder:
        for file in tree.namesakes(folder, parts):
            if not items.is_folder(file):
                _trash(tree.client, file, tree.url(parts))
                recent.drop(tree.client, folder, parts[-1], file["id"])
        tree.reserved_ids.pop(tuple(parts), None)
        tree.forget(parts)
