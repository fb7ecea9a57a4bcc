"""Whether a writer may publish in a folder, given the datasets that it would hide, outdate or replace."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from streamkit.errors import ConfigError, DatasetExistsError, StoreError, StreamkitWarning
from streamkit.mds.index import INDEX_NAME, Index, find_splits
from streamkit.mds.stored import Datasets
from streamkit.sources.files.names import SPLIT_NAMES, SPLIT_WORD
from streamkit.stores import Store
from streamkit.write.commit.transaction import Mode, Transaction, current_index, listed_files

#: In a split's metadata: the shares by which its source was divided.
SHARES = "shares"


def is_split(folder: str, index: Index | None) -> bool:
    return folder in SPLIT_NAMES or (index is not None and index.metadata.get("split") == folder)


def other_splits(root: Store, names: Collection[str]) -> list[Index]:
    """The indexes of the splits in `root` other than `names`.

    If `root` is itself the dataset, and is named like `val2017`, they are those of the folders beside it.
    """
    if "" not in names:
        found = {name: current_index(root.child(name)) for name in find_splits(root) if name not in names}
        return [index for name, index in found.items() if index and is_split(name, index)]
    own = _own_name(root)
    word = SPLIT_WORD.search(own)
    if word:
        cased = str.upper if word[0].isupper() else str.title if word[0].istitle() else str.lower
        others = {own.replace(word[0], cased(name), 1) for name in SPLIT_NAMES} - {own}
        with suppress(StoreError):  # the right to write here may be all that there is
            return list(filter(None, (current_index(root.sibling(name)) for name in sorted(others))))
    return []


def _sibling_splits(root: Store, index: Index) -> Datasets:
    """The other splits of the same upload, if `root` is the folder of one that `--split` made."""
    own = index.metadata.get("split")
    if _own_name(root) != own:
        return {}
    found = {}
    with suppress(StoreError):  # the right to write here may be all that there is
        for name in sorted(index.metadata.get(SHARES, {}).keys() - {own}):
            store = root.sibling(name)
            other = current_index(store)
            if other:
                found[name] = store, other
    return found


def stored_splits(root: Store, transaction: Callable[[str], Transaction]) -> Datasets:
    """The datasets whose keys an append to `root` must keep to."""
    top = transaction("").current
    if top:
        return {"": (root, top), **_sibling_splits(root, top)}
    found = {name: transaction(name).current for name in find_splits(root)}
    return {
        name: (root.child(name), index) for name, index in found.items() if index and is_split(name, index)
    }


def staying_splits(
    root: Store, names: Collection[str], shares: Mapping[str, float] | None, mode: Mode
) -> list[tuple[Store, Index]]:
    """The splits that stay beside `names`, and may have come from the same source.

    A split that is named and new, beside others that were named, is taken at its word.
    """
    is_dealt_anew = mode == "overwrite" or len(shares or ()) > 1
    others = [] if "" in names else [name for name in find_splits(root) if name not in names]
    found = {name: current_index(root.child(name)) for name in others}
    return [
        (root.child(name), index)
        for name, index in found.items()
        if index and is_split(name, index) and (is_dealt_anew or SHARES in index.metadata)
    ]


def shares_for_append(
    stored: Datasets, asked: dict[str, float] | None, source_splits: Collection[str]
) -> dict[str, float] | None:
    """The shares that divide an append: the recorded ones, unless the splits are named."""
    if "" in stored:
        return asked
    for store, index in stored.values():
        recorded: dict[str, float] = index.metadata.get(SHARES, {})
        if recorded and asked is None and list(source_splits) == [""]:
            return recorded
        if (
            recorded
            and asked
            and len(asked) > 1
            and not recorded.keys().isdisjoint(asked)
            and asked != recorded
        ):
            shown = ",".join(f"{name}={share:g}" for name, share in recorded.items())
            raise ConfigError(
                f"{store.url} was divided by {shown}, and an append keeps to that. Leave out --split, or "
                "name the one split that gets all the new samples."
            )
    return asked


def neighbour_notes(
    root: Store, names: Collection[str], shares: Mapping[str, float] | None, mode: Mode
) -> list[str]:
    """Refuse if writing the splits `names` would hide a dataset, and return warnings of what it outdates.

    Nothing is deleted, because a split may have come from another source.
    """
    top = current_index(root)
    if "" in names and top:
        if mode == "overwrite":
            for store, _ in _sibling_splits(root, top).values():
                raise _left_behind(store.url, [top.metadata["split"]])
        return []
    others = {name: current_index(root.child(name)) for name in find_splits(root) if name not in names}
    if "" in names:
        hidden = [name for name, index in others.items() if is_split(name, index)]
        if hidden:
            raise ConfigError(
                f"{root.url} holds the split(s) {', '.join(hidden)}, which a dataset without splits would "
                "hide. Delete them first, name a split for it (--split NAME), or choose another place."
            )
        return []
    if top and not _is_merged(top):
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
        if mode == "overwrite" and parted and not (shares and name in shares):
            raise _left_behind(url, parted)
    return notes


def check_neighbours(
    root: Store, names: Collection[str], shares: Mapping[str, float] | None, mode: Mode
) -> None:
    """`neighbour_notes`, as warnings."""
    for note in neighbour_notes(root, names, shares, mode):
        warnings.warn(note, StreamkitWarning, stacklevel=3)


def _left_behind(url: str, parted: Collection[str]) -> ConfigError:
    return ConfigError(
        f"{url} was divided from one source with {' and '.join(parted)}, and would be left with samples that "
        "the new splits hold too. Delete it first, keep it among the splits, or choose another place."
    )


def check_copy(copy: Transaction, index: Index) -> None:
    """Refuse to mirror `index` over anything but an earlier state of itself."""
    old, url = copy.current, copy.stores[0].url
    if old is None or index.descends_from(old):
        return
    for column, added in old.added.items():
        if not {shard.stored.name for shard in added.shards} <= listed_files(index):
            raise DatasetExistsError(
                f"{url} has a column {column!r} of its own. Add --overwrite to replace the whole dataset."
            )
    # Release 0.2 kept no versions, so its appends and added columns show only in the files.
    if old.versions or old.shards != index.shards[: len(old.shards)]:
        raise DatasetExistsError(
            f"{url} holds another dataset, or changes of its own. Add --overwrite to replace it."
        )


def check_merge(store: Store, old: Index) -> None:
    """Refuse to merge over anything but an earlier merge."""
    for name, column in old.added.items():
        if not _is_merged(column):
            raise ConfigError(
                f"The column {name!r} was added to {store.url} as a whole, and a new merge would lose "
                f"it. Delete {store.url_of(INDEX_NAME)}, merge, and add the column again."
            )
    if old.ledger or not _is_merged(old):
        raise ConfigError(
            f"{store.url} holds a dataset of its own, or changes that a new merge would undo. Append to it, "
            "or move it into a folder there first."
        )


def check_not_merged(store: Store) -> None:
    """Refuse to correct or erase in a part, which the dataset that was merged from it would not follow."""
    with suppress(StoreError):  # the right to write here may be all that there is
        above = store.sibling("")
        merged = current_index(above) if store.url.rstrip("/").count("/") > 2 or store.folder else None
        if merged and any(shard.stored.name.startswith(f"{_own_name(store)}/") for shard in merged.shards):
            raise ConfigError(f"{store.url} is a part of the merged dataset {above.url}. Change that one.")


def _is_merged(index: Index) -> bool:
    """Whether all of an index's shards lie in subfolders, as a merge leaves them."""
    return all("/" in shard.stored.name for shard in index.shards)


def _own_name(store: Store) -> str:
    return re.split(r"[/\\]", store.url.rstrip("/"))[-1]
