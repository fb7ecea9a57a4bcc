"""Copying a dataset to another place: checked shards first, and the index last."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain

from streamkit.errors import ConfigError, DataError, DatasetExistsError, NotFoundError, StoreError
from streamkit.mds.hashes import best_hash
from streamkit.mds.index import INDEX_NAME, Index
from streamkit.mds.shard import ShardInfo, is_own_name
from streamkit.mds.stored import read_catalog_file, read_shard, shards_at_once
from streamkit.stores import Location, Options, Store, open_store
from streamkit.threads import threaded
from streamkit.tools.datasets import (
    Datasets,
    datasets_at,
    passed_over,
    progress_bar,
)
from streamkit.write.lock import PublishLock
from streamkit.write.neighbours import SHARES, check_neighbours, neighbour_notes
from streamkit.write.publish import Destination, current_index, names_in, overtaken


def mirror(source: Location, dest: Location, overwrite: bool, options: Options) -> None:
    """Copy the dataset or splits at `source` to `dest`, and print what was copied."""
    origin, target = open_store(source, options), open_store(dest, options)
    datasets = datasets_at(origin)
    copied, kept = _copy_datasets(origin, datasets, target, overwrite)
    print(f"Copied {copied:,} shard(s) to {target.url}; {kept:,} were already there and sound.")
    for line in chain(*passed_over(origin, datasets)):
        print(f"Not copied: {line}")


def _copy_shard(source: Store, target: Store, lock: PublishLock, shard: ShardInfo) -> bool:
    """Whether the shard had to be written."""
    there = None
    with suppress(NotFoundError, DataError):
        there = read_shard(target, shard)[0]
    if there is not None and best_hash(shard.stored.hashes):
        return False
    data = read_shard(source, shard)[0]
    if data != there:
        if not lock.held(target):
            raise overtaken(target)
        target.write(shard.stored.name, data)
    return data != there


def _copy_catalog(source: Store, index: Index, target: Store) -> None:
    if index.catalog:
        try:
            read_catalog_file(target, index.catalog)
        except (NotFoundError, DataError):
            target.write(index.catalog.name, read_catalog_file(source, index.catalog))


def _copy_datasets(source: Store, datasets: Datasets, dest: Store, overwrite: bool) -> tuple[int, int]:
    """Copy the `datasets` at `source`. Returns how many shards were copied, and how many were there."""
    if source.url.rstrip("/") == dest.url.rstrip("/"):
        raise ConfigError(f"{source.url} is both the source and the mirror. Choose another place.")
    copies = {name: Destination([dest.child(name)], "overwrite") for name in datasets}
    for name, copy in copies.items():
        # An earlier state of a dataset that was appended to is brought up to date.
        old = copy.current.shards if copy.current else ()
        url, index = copy.stores[0].url, datasets[name][1]
        if not overwrite and old != index.shards[: len(old)]:
            raise DatasetExistsError(f"{url} holds another dataset. Add --overwrite to replace it.")
        for column, added in copy.current.added.items() if copy.current and not overwrite else ():
            if not {shard.stored.name for shard in added.shards} <= names_in(index):
                raise DatasetExistsError(
                    f"{url} has a column {column!r} of its own. Add --overwrite to replace the whole dataset."
                )
    shares = max((index.metadata.get(SHARES, {}) for _, index in datasets.values()), key=len)
    check_neighbours(dest, datasets, shares, overwrite)
    shards = [shard for _, index in datasets.values() for shard in index.all_shards]
    lock = PublishLock([dest, *(copy.stores[0] for copy in copies.values())])
    # Others' shards are named by number alone, so a rival's could take their place during the copy.
    named_by_content = all(is_own_name(shard.stored.name) for shard in shards)
    with ExitStack() as stack:
        if not named_by_content:
            stack.enter_context(lock)
            _outdated(datasets, copies)
        copied = _copy_shards(datasets, copies, lock)
        files = {name: _index_file(store, index) for name, (store, index) in datasets.items()}
        if named_by_content:
            stack.enter_context(lock)
        neighbour_notes(dest, datasets, shares, overwrite)  # its refusals again, now that the turn is ours
        outdated = _outdated(datasets, copies)
        # In our turn, since a publisher deletes every catalog but its own.
        for name, (store, index) in datasets.items():
            _copy_catalog(store, index, copies[name].stores[0])
        for name in outdated:
            copies[name].publish(files[name], lock)
    return copied, len(shards) - copied


def _outdated(datasets: Datasets, copies: Mapping[str, Destination]) -> list[str]:
    """The copies that lack their dataset's index. Raises if a rival has put another there."""
    names = [name for name, copy in copies.items() if current_index(copy.stores[0]) != datasets[name][1]]
    for name in names:
        copies[name].check_ready()
    return names


def _copy_shards(datasets: Datasets, copies: Mapping[str, Destination], lock: PublishLock) -> int:
    copied = 0
    with progress_bar("Mirroring", datasets) as bar:
        for name, (store, index) in datasets.items():
            target, old = copies[name].stores[0], copies[name].current
            named = {shard.stored.name: shard for shard in index.shards}
            if old and any(named.get(shard.stored.name, shard) != shard for shard in old.shards):
                copies[name].withdraw()  # others' shards keep their names, and must not be read mixed
            threads = shards_at_once(index.all_shards)
            results = threaded(partial(_copy_shard, store, target, lock), index.all_shards, threads)
            try:
                for shard, written in zip(index.all_shards, results, strict=True):
                    copied += written
                    bar.update(shard.stored.size)
            except NotFoundError:
                _index_file(store, index)  # says so if the source was replaced
                raise
    return copied


def _index_file(store: Store, index: Index) -> bytes:
    """The source's `index.json` byte for byte, if it still lists the shards that were copied."""
    data = store.read(INDEX_NAME)
    if Index.parse(data, store.url_of(INDEX_NAME)).files != index.files:
        raise StoreError(f"{store.url} changed while it was being mirrored. Run this again.")
    return data
