"""From paths to Drive's ids, remembering them so that nobody has to ask twice."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from streamkit.errors import StoreError, TransientError
from streamkit.stores.drive import address, items, quota, recent, search
from streamkit.stores.drive.client import DriveClient, Json
from streamkit.stores.drive.items import DriveItem
from streamkit.stores.drive.refusals import garbled
from streamkit.threads import ForkSafeLock


class DriveTree:
    """Finds the item at a path below one root, and remembers what it has found.

    A store shares it with its children, and hands it to workers. Only what exists is remembered: a name
    that is not known is always asked for.
    """

    def __init__(self, client: DriveClient, root: str, key: str) -> None:
        self.client = client
        self.lock = ForkSafeLock()
        self._root_name, self._root_key = root, key
        self._root: DriveItem | None = None
        self._children: dict[str, dict[str, DriveItem]] = {}
        self._listed: set[str] = set()
        # Where shortcuts lead, by folder, from listings that a fault cut short.
        self._followed: dict[str, dict[str, DriveItem]] = {}
        #: The ids that we chose for new files and folders, by path.
        self.reserved_ids: dict[tuple[str, ...], str] = {}
        #: The addresses of uploads that broke off, by URL and MD5.
        self.uploads: dict[tuple[str, str], str] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Copies, since other threads may be adding to these.
        listed = self._listed.copy()
        children = {folder: known.copy() for folder, known in self._children.copy().items()}
        given = self.reserved_ids.copy()
        unfinished: dict[str, Any] = {"uploads": {}, "_followed": {}}
        return vars(self) | {"_children": children, "_listed": listed, "reserved_ids": given} | unfinished

    def url(self, parts: Sequence[str]) -> str:
        return address.SCHEME + "/".join((self._root_name, *parts))

    def root(self) -> DriveItem:
        if self._root is None:
            with self.lock:
                self._root = self._root or self._find_root()
        return self._root

    def _find_root(self) -> DriveItem:
        url = self.url(())
        kind, _, name = self._root_name.partition("/")
        if kind == address.SHARED_DRIVES:
            drives = search.shared_drives(self.client, url)
            ids = [drive["id"] for drive in drives if drive["name"] == name]
            if len(ids) != 1:
                names = ", ".join(sorted(repr(drive["name"]) for drive in drives)[:20]) or "none"
                raise StoreError(
                    f"This account has {len(ids) or 'no'} shared drives named {name!r} (it has: {names}). "
                    "Check the name, or use the folder's link."
                )
            return DriveItem(ids[0], is_folder=True, drive=ids[0])
        file = items.fetch(
            self.client, DriveItem("root" if kind == address.MY_DRIVE else kind, key=self._root_key), url
        )
        root = items.follow(self.client, file, url) if file else None
        if root is None or not root.id:
            audience = "anyone with the link" if self.client.anonymous else "this account"
            raise StoreError(
                f"Drive has nothing with the id {kind!r}, or it is not shared with {audience}. "
                + address.FORMS
            )
        return root

    def find(self, parts: Sequence[str], siblings: bool = False) -> DriveItem | None:
        """The item at a path. With `siblings`, finding a file also lists the rest of its folder."""
        item: DriveItem | None = self.root()
        for depth, name in enumerate(parts):
            if item is None or not item.is_folder:
                return None
            item = self.known(item, name) or self._ask(item, parts[: depth + 1], siblings)
            if item is None and siblings:
                self._reserve(parts[:-1], depth)
            if item and item.is_folder:
                self.check(item, parts[: depth + 1])
        return item

    def check(self, folder: DriveItem, parts: Sequence[str]) -> None:
        """Raise if `folder` is a shortcut that leads nowhere."""
        # Not a NotFoundError, which callers take to mean an empty folder or a split that was never there.
        if not folder.id:
            raise StoreError(items.broken(self.url(parts)))

    def id_for(self, parts: Sequence[str]) -> str:
        """The id to create a path with. Drive refuses a repeat of it, instead of making a twin."""
        if tuple(parts) not in self.reserved_ids:
            self.client.require_account(self.url(parts))
            reply = self.client.call(
                "GET", "files/generateIds", self.url(parts), quota.GET, params={"count": 1}
            )
            if not reply.get("ids"):
                raise garbled(self.url(parts))
            self.reserved_ids.setdefault(tuple(parts), reply["ids"][0])
        return self.reserved_ids[tuple(parts)]

    def _reserve(self, folders: Sequence[str], existing: int) -> None:
        """Choose ids for the missing folders now.

        A writer looks before it starts its workers, which then agree on the ids even while a search does not
        show what the first of them has made.
        """
        with suppress(StoreError):  # a reader may lack the right, and has no need of them
            for depth in range(existing, len(folders)):
                self.id_for(folders[: depth + 1])

    def known(self, folder: DriveItem, name: str) -> DriveItem | None:
        return self._children.get(folder.id, {}).get(name)

    def _ask(self, folder: DriveItem, parts: Sequence[str], siblings: bool) -> DriveItem | None:
        """Ask Drive for the item under a path's last name in `folder`, and remember it."""
        name = parts[-1]
        with self.lock:
            item = self.known(folder, name)
            if item:  # another thread asked first
                return item
            files = self.namesakes(folder, parts)
            if files:
                item = items.resolve_name(self.client, files, self.url(parts))
                if siblings and not item.is_folder and folder.id not in self._listed:
                    with suppress(TransientError):  # the siblings only save later requests
                        self._list_once(folder, parts[:-1])
                self.remember(folder, name, item)
            elif items.may_be_alias(name) and folder.id not in self._listed:
                self._list_once(folder, parts[:-1])
            return self.known(folder, name)

    def _list_once(self, folder: DriveItem, parts: Sequence[str]) -> None:
        """One attempt at a listing, within a step that is retried whole. The next goes on from this one."""
        self.list_folders([(parts, folder)], search.once, self._followed.setdefault(folder.id, {}))
        del self._followed[folder.id]

    def namesakes(self, folder: DriveItem, parts: Sequence[str]) -> list[Json]:
        """What Drive has now under a path's last name in `folder`, the holder of the name first."""
        name, url = parts[-1], self.url(parts)
        files = search.named(self.client, folder, name, url)
        given = self.reserved_ids.get(tuple(parts))
        unseen = {file_id for _, file_id in recent.unseen(self.client, folder, files, name)}
        if given and all(file["id"] != given for file in files):  # a fellow worker may have made it
            unseen.add(given)
        for file_id in unseen:
            files += recent.confirm(self.client, folder, name, file_id, url)
        if given and any(file["id"] == given for file in files):
            recent.note(self.client, folder, name, given)
        return items.ranked(file for file in files if not items.is_document(file))

    def list_folders(
        self,
        folders: Sequence[tuple[Sequence[str], DriveItem]],
        retry: search.Retry,
        followed: dict[str, DriveItem] | None = None,
    ) -> dict[str, dict[str, DriveItem]]:
        """List some folders afresh, given with their paths, and return their content by folder id."""
        paths = {folder: parts for parts, folder in folders}
        first, targets = folders[0][0], {} if followed is None else followed
        above = retry(partial(self.find, first[:-1])) if first and len(paths) > 1 else None
        known_name = (above, first[-1]) if above else None
        found = search.contents(self.client, [*paths], self.url(first), retry, known_name)

        def resolve(file: Json, url: str) -> DriveItem:
            if file["mimeType"] != items.SHORTCUT:
                return DriveItem.of(file)
            if file["id"] not in targets:
                targets[file["id"]] = retry(partial(items.follow, self.client, file, url))
            return targets[file["id"]]

        listed = {}
        for folder, parts in paths.items():
            files, url = found[folder.id], self.url(parts)
            for name, file_id in [*recent.unseen(self.client, folder, files)]:
                files += retry(partial(recent.confirm, self.client, folder, name, file_id, url))
            listed[folder.id] = items.name_all(files, url, resolve)
            self._children[folder.id] = listed[folder.id].copy()
            self._listed.add(folder.id)
        return listed

    def remember(self, folder: DriveItem, name: str, item: DriveItem) -> None:
        self._children.setdefault(folder.id, {})[name] = item

    def forget(self, parts: Sequence[str]) -> None:
        """Drop what is remembered of a path, so that the next `find` asks Drive."""
        if not parts:
            self._root = None
            return
        folder = self.find(parts[:-1])
        if folder:
            self._children.get(folder.id, {}).pop(parts[-1], None)
            if items.may_be_alias(parts[-1]):  # only a listing can find it again
                self._listed.discard(folder.id)
