"""A Drive folder as a store."""

import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from streamkit.errors import DataError, NotFoundError, StoreError, TransientError
from streamkit.stores.drive import address, edits, quota, search
from streamkit.stores.drive.client import DriveClient
from streamkit.stores.drive.items import DriveItem, broken, key_header
from streamkit.stores.drive.tree import DriveTree
from streamkit.stores.retry import with_retries
from streamkit.stores.store import Buffer, Entry, Store
from streamkit.stores.transfer.request import Transfer
from streamkit.threads import threaded, threads_live

_LISTERS = 8  # a query takes far longer than its share of the quota
# A write looks the name up before and after, asks for an id, opens an upload and sends the bytes.
_WRITE_COSTS = (quota.LIST, quota.LIST, quota.GET, quota.EDIT, quota.GET)

_Folder = tuple[Sequence[str], DriveItem]


class DriveStore(Store):
    """A folder on Google Drive.

    Once a file is known, `stat` costs nothing and reading it costs one request. Listings are fresh.
    """

    cheap_ranges = False  # a range costs as much quota as the whole file

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        parsed, key = address.parse(location)
        super().__init__(parsed, options)
        root = address.split(parsed)[0]
        self._client = DriveClient(self._options, self.stall_timeout, by_link=address.is_id(root))
        self._tree = DriveTree(self._client, root, key)

    def url_of(self, name: str) -> str:
        return self._join(name)  # holds no secret, and a "?" in it is part of a name

    @property
    def server(self) -> str:
        return self._client.endpoint

    def estimate(self, reads: int, writes: int) -> str:
        units = reads * quota.DOWNLOAD + writes * sum(_WRITE_COSTS)
        minutes = math.ceil(quota.seconds_for(units, self._client.quota) / 60)
        return (
            f"About {reads + writes * len(_WRITE_COSTS):,} requests to Google Drive ({units:,} quota units); "
            f"its limit of {self._client.quota:,.0f} units a minute allows that in {minutes:,} min."
        )

    def entries(self, recursive: bool = True) -> Iterator[Entry]:
        top = self._parts("")
        folder = with_retries([self], lambda _: self._tree.find(top))
        if folder and not folder.is_folder and not top:
            raise StoreError(
                f"{self.url} is a file, not a folder. Give its path, or its folder's id and its name, as in "
                f"{address.SCHEME}FOLDER_ID/data.zip."
            )
        # Each folder carries the ids of those above it, so a shortcut that loops ends there.
        level = {(tuple(top), folder): frozenset[str]()} if folder and folder.is_folder else {}
        while level:
            below = {}
            for (parts, folder), content in self._list([*level]):
                above = level[tuple(parts), folder] | {folder.id}
                for name, item in content.items():
                    is_renamed = item.is_renamed or folder.is_renamed
                    if not item.is_folder:
                        entry = _entry("/".join((*parts[len(top) :], name)), item)
                        yield entry._replace(is_ambiguous=is_renamed)
                    elif not recursive:
                        yield Entry(f"{name}/", 0)
                    elif item.id not in above:
                        self._tree.check(item, (*parts, name))
                        below[(*parts, name), item._replace(is_renamed=is_renamed)] = above
            level = below

    def _list(self, folders: Sequence[_Folder]) -> Iterator[tuple[_Folder, dict[str, DriveItem]]]:
        """Each folder with its content, in as few queries as Drive allows."""
        by_drive: dict[str, list[_Folder]] = {}
        for folder in folders:
            by_drive.setdefault(folder[1].drive, []).append(folder)
        # Sorting one answer into several folders takes `parents`, which is not promised to an API key.
        size = 1 if self._client.anonymous else search.FOLDERS_PER_QUERY
        batches = [same[at : at + size] for same in by_drive.values() for at in range(0, len(same), size)]
        abandoned, owner = threading.Event(), os.getpid()

        def retry(step: Callable[[], Any]) -> Any:
            return with_retries([self], lambda _: step(), abandoned)

        list_folders = partial(self._tree.list_folders, retry=retry)
        try:
            answers = (
                threaded(list_folders, batches, _LISTERS) if len(batches) > 1 else map(list_folders, batches)
            )
            for batch, found in zip(batches, answers, strict=True):
                yield from ((folder, found[folder[1].id]) for folder in batch)
        finally:
            if threads_live(owner):
                abandoned.set()

    def _write(self, name: str, parts: Sequence[Buffer]) -> None:
        edits.ResumableUpload(self._tree, self._parts(name), parts).run()

    def _delete(self, name: str) -> None:
        edits.remove(self._tree, self._parts(name))

    def _parts(self, name: str) -> list[str]:
        return address.split(self._join(name))[1]

    def _file(self, name: str) -> DriveItem:
        """The file called `name`, as it was last seen."""
        item = self._tree.find(self._parts(name), siblings=bool(name))
        if item is None or item.is_folder:
            raise NotFoundError(
                f"There is no file {self.url_of(name)}, or it is not shared with this account."
            )
        if not item.id:
            raise NotFoundError(broken(self.url_of(name)))
        return item

    def _file_now(self, name: str) -> DriveItem:
        """The file called `name`, asked for afresh."""
        self._tree.forget(self._parts(name))
        return self._file(name)

    def _stat(self, name: str) -> Entry:
        is_marker = name.startswith(".publishing.")  # which is asked for to learn whether a rival removed it
        return _entry(name, self._file_now(name) if is_marker else self._file(name))

    def _stream(self, name: str, transfer: Transfer) -> None:
        start = transfer.position
        if transfer.span and start >= self._file(name).size and start >= self._file_now(name).size:
            return
        chunks = self._content(name, transfer.headers) if transfer.span else self._checked(name)
        for chunk in chunks:
            if not transfer.received:
                transfer.begin_body()
            transfer.write(chunk)

    def _content(self, name: str, headers: Mapping[str, str]) -> Iterator[bytes]:
        item = self._file(name)
        try:
            yield from self._client.content(item.id, self.url_of(name), {**headers, **key_header(item)})
        except NotFoundError:
            if self._file_now(name).id == item.id:
                raise
            raise TransientError(f"{self.url_of(name)} was replaced by another file.") from None

    def _checked(self, name: str) -> Iterator[bytes]:
        """A whole file's bytes in pieces. Raises at the end if they do not match Drive's MD5."""
        digest = hashlib.md5(usedforsecurity=False)
        for chunk in self._content(name, {}):
            digest.update(chunk)
            yield chunk
        # A file that was rewritten since it was listed is not damaged.
        if (
            self._file(name).md5 not in (None, digest.hexdigest())
            and self._file_now(name).md5 != digest.hexdigest()
        ):
            raise DataError(
                f"{self.url_of(name)} arrived damaged: it does not match Drive's checksum. Check the network "
                "and any proxy, then run again."
            )


def _entry(name: str, item: DriveItem) -> Entry:
    return Entry(name, item.size, item.md5 or "", item.md5)
