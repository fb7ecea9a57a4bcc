"""The other datasets in a folder, which writing some splits there could hide or outdate."""

import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress

from streamkit.errors import ConfigError, StoreError, StreamkitWarning
from streamkit.mds.index import Index, find_splits
from streamkit.sources.files.names import SPLIT_NAMES, SPLIT_WORD
from streamkit.stores import Store
from streamkit.write.publish import current_index

#: In a split's metadata: the shares by which its source was divided.
SHARES = "shares"


def is_split(folder: str, index: Index | None) -> bool:
    return folder in SPLIT_NAMES or (index is not None and index.metadata.get("split") == folder)


def other_splits(root: Store, names: Collection[str]) -> list[Index]:
    """Those beside the splits `names` of `root`; or beside `root` itself, if it is named like `val2017`."""
    if "" not in names:
        found = {name: current_index(root.child(name)) for name in find_splits(root) if name not in names}
        return [index for name, index in found.items() if index and is_split(name, index)]
    own = re.split(r"[/\\]", root.url.rstrip("/"))[-1]
    if word := SPLIT_WORD.search(own):
        cased = str.upper if word[0].isupper() else str.title if word[0].istitle() else str.lower
        others = {own.replace(word[0], cased(name), 1) for name in SPLIT_NAMES} - {own}
        with suppress(StoreError):  # the right to write here may be all that there is
            return list(filter(None, (current_index(root.sibling(name)) for name in sorted(others))))
    return []


def neighbour_notes(
    root: Store, names: Collection[str], shares: Mapping[str, float] | None, overwrite: bool
) -> list[str]:
    """Refuse if writing the splits `names` would hide a dataset, and return warnings of what it outdates.

    Nothing is deleted, because a split may have come from another source.
    """
    top = current_index(root)
    if "" in names and top:
        return []
    others = {name: current_index(root.child(name)) for name in find_splits(root) if name not in names}
    if "" in names:
        if hidden := [name for name, index in others.items() if is_split(name, index)]:
            raise ConfigError(
                f"{root.url} holds the split(s) {', '.join(hidden)}, which a dataset without splits would "
                "hide. Delete them first, name a split for it (--split NAME), or choose another place."
            )
        return []
    if top and not all("/" in shard.stored.name for shard in top.shards):
        raise ConfigError(
            f"{root.url} holds a dataset without splits, which would hide {', '.join(names)}. Delete it "
            "first, or choose another place."
        )
    notes = []
    if top:
        notes.append(
            f"{root.url} is a merge of the datasets in it. Run `streamkit merge` again after changing them."
        )
    for name, index in others.items():
        earlier, url = index.metadata.get(SHARES, {}) if index else {}, root.url_of(name)
        parted = [other for other in names if other in earlier]
        if overwrite and parted and shares and len(shares) > 1 and name not in shares:
            raise ConfigError(
                f"{url} was divided from one source with {' and '.join(parted)}, and would be left with "
                "samples that the new splits hold too. Delete it first, keep it among the splits, or choose "
                "another place."
            )
        if overwrite or (earlier and earlier != shares):
            notes.append(
                f"{url} is from an earlier upload, and stays as it is. If its samples came from the same "
                f"source, they may be in {' or '.join(names)} too: delete it then."
            )
    return notes


def check_neighbours(
    root: Store, names: Collection[str], shares: Mapping[str, float] | None, overwrite: bool
) -> None:
    """`neighbour_notes`, as warnings."""
    for note in neighbour_notes(root, names, shares, overwrite):
        warnings.warn(note, StreamkitWarning, stacklevel=3)
