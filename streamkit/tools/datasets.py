"""What the tools share: finding the datasets at a URL."""

import re
from collections.abc import Mapping
from typing import Never

from streamkit.errors import NotFoundError, StreamkitError
from streamkit.mds.index import INDEX_NAME, Index, find_splits, read_index
from streamkit.progress import Bar
from streamkit.stores import Store
from streamkit.write.journal import FOLDER

_SHARD = re.compile(r"shard\..*\.mds(?:\.\w+)?")

#: Each split's folder and index, by its name. A dataset without splits has the name "".
Datasets = Mapping[str, tuple[Store, Index]]


def datasets_at(store: Store) -> Datasets:
    """The dataset at `store` under the name "", or else those of its splits."""
    try:
        return {"": (store, read_index(store))}
    except NotFoundError:
        children = {name: store.child(name) for name in find_splits(store)}
        if not children:
            raise
    return {name: (child, read_index(child)) for name, child in children.items()}


def _names_in(store: Store) -> set[str]:
    try:
        return {entry.name for entry in store.entries(recursive=False)}
    except StreamkitError:  # HTTP, or a bucket that may be read but not listed
        return set()


def passed_over(store: Store, datasets: Datasets) -> tuple[list[str], list[str]]:
    """Sentences on what else is at `store`: datasets without an index, and whole ones that are hidden."""
    top = _names_in(store)
    merged = (
        {shard.stored.name.partition("/")[0] for shard in datasets[""][1].shards} if "" in datasets else ()
    )
    folders = sorted(name[:-1] for name in top if name.endswith("/") and not name.startswith("."))
    broken, hidden = [], []
    for folder in ("", *folders):
        if folder in datasets or folder in merged:
            continue
        names, url = _names_in(store.child(folder)) if folder else top, store.url_of(folder)
        if INDEX_NAME in names:
            hidden.append(f"{url} is a dataset apart from the one in {store.url}. Give its URL to reach it.")
        elif f"{FOLDER}/" in names:
            broken.append(f"{url} is an unfinished upload. Run it again, or `streamkit merge` after --part.")
        elif any(map(_SHARD.fullmatch, names)):
            broken.append(
                f"{url} has shards but no {INDEX_NAME}, so they cannot be read. Upload it again, or "
                "restore it with `streamkit mirror` from a sound copy."
            )
    return broken, hidden


def progress_bar(action: str, datasets: Datasets) -> "Bar[Never]":
    total = sum(shard.stored.size for _, index in datasets.values() for shard in index.all_shards)
    return Bar(desc=action, total=total, unit="B", unit_scale=True, unit_divisor=1024, delay=1)
