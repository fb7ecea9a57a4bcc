"""What the tools share: what else lies beside a URL's datasets, and a progress bar."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Never

from streamkit.errors import NotFoundError, StreamkitError
from streamkit.mds.index import INDEX_NAME
from streamkit.mds.shard import SHARD_NAME, ShardInfo, is_own_name
from streamkit.mds.stored import Datasets, datasets_at
from streamkit.progress import Bar
from streamkit.stores import Location, Options, Store, open_store
from streamkit.write.commit.journal import FOLDER
from streamkit.write.commit.transaction import listed_files

if TYPE_CHECKING:
    from streamkit.parquet.origin import ParquetOrigin


def _entries_of(store: Store) -> set[str]:
    try:
        return {entry.name for entry in store.entries(recursive=False)}
    except StreamkitError:  # HTTP, or a bucket that may be read but not listed
        return set()


def readable_at(url: Location, options: Options) -> tuple[Datasets, Mapping[str, "ParquetOrigin"]]:
    """By split: the datasets at `url`, and what makes their shards if they are Parquet."""
    try:
        return datasets_at(open_store(url, options)), {}
    except NotFoundError as no_index:
        from streamkit.parquet.origin import parquet_splits  # pyarrow is slow to import

        origins = parquet_splits(url, options, no_index)
    return {name: (origin.stores[0], origin.index) for name, origin in origins.items()}, origins


def passed_over(store: Store, datasets: Datasets) -> tuple[list[str], list[str]]:
    """Sentences on what else is at `store`: datasets without an index, and whole ones that are hidden."""
    top = _entries_of(store)
    merged = (
        {shard.stored.name.partition("/")[0] for shard in datasets[""][1].shards} if "" in datasets else ()
    )
    folders = sorted(name[:-1] for name in top if name.endswith("/") and not name.startswith("."))
    broken, hidden = [], []
    for folder in ("", *folders):
        if folder in datasets or folder in merged:
            continue
        names, url = _entries_of(store.child(folder)) if folder else top, store.url_of(folder)
        if INDEX_NAME in names:
            hidden.append(f"{url} is a dataset apart from the one in {store.url}. Give its URL to reach it.")
        elif f"{FOLDER}/" in names:
            broken.append(f"{url} is an unfinished upload. Run it again, or `streamkit merge` after --part.")
        elif any(map(SHARD_NAME.fullmatch, names)):
            broken.append(
                f"{url} has shards but no {INDEX_NAME}, so they cannot be read. Upload it again, or "
                "restore it with `streamkit mirror` from a sound copy."
            )
    return broken, hidden


def unlisted(datasets: Datasets) -> Iterator[str]:
    """Sentences on shards that no version lists and no unfinished work accounts for."""
    for store, index in datasets.values():
        names = _entries_of(store)
        stray = sorted(filter(is_own_name, names - listed_files(index)))
        if stray and not any(name.startswith(".") and name.endswith("/") for name in names):
            yield (
                f"{store.url} has {len(stray):,} shard(s) that no index lists, such as {stray[0]}. A writer "
                "is still running, was killed, or had its index replaced by another's: run it again. "
                "`streamkit prune` erases them."
            )


def progress_bar(action: str, shards: Iterable[ShardInfo]) -> "Bar[Never]":
    total = sum(shard.stored.size for shard in shards)
    return Bar(desc=action, total=total, unit="B", unit_scale=True, unit_divisor=1024, delay=1)
