"""Copying a dataset to another place: checked shards first, and the index last."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain

from streamkit.errors import ConfigError, DataError, NotFoundError, StoreError
from streamkit.mds.hashes import best_hash
from streamkit.mds.index import INDEX_NAME, Index, read_version
from streamkit.mds.shard import ShardInfo, is_own_name
from streamkit.mds.stored import (
    Datasets,
    datasets_at,
    earlier_versions,
    read_catalog_file,
    read_shard,
    shards_at_once,
)
from streamkit.stores import Location, Options, Store, open_store
from streamkit.threads import threaded
from streamkit.tools.datasets import passed_over, progress_bar
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.permission import (
    SHARES,
    check_copy,
    check_neighbours,
    neighbour_notes,
    staying_splits,
)
from streamkit.write.commit.transaction import Mode, Transaction, current_index, overtaken


def mirror(source: Location, dest: Location, overwrite: bool, options: Options) -> None:
    """Copy the dataset or splits at `source` to `dest`, and print what was copied."""
    origin, target = open_store(source, options), open_store(dest, options)
    datasets = datasets_at(origin)
    copied, kept = _copy_datasets(origin, datasets, target, overwrite)
    print(f"Copied {copied:,} shard(s) to {target.url}; {kept:,} were already there and sound.")
    for line in chain(*passed_over(origin, datasets)):
        print(f"Not copied: {line}")


def _copy_shard(source: Store, target: Store, lock: PublishLock, shard: ShardInfo) -> bool:
    """Copy a shard unless `target` has a sound copy. Returns whether it was written."""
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


def _copy_others(source: Store, versions: Sequence[Index], target: Store) -> None:
    """Copy the catalogs, the ledger and the earlier indexes of `versions`, whose first is the newest."""
    tables = {file.name: file for index in versions for file in (index.catalog, index.ledger) if file}
    for name, file in tables.items():
        try:
            read_catalog_file(target, file)
        except (NotFoundError, DataError):
            target.write(name, read_catalog_file(source, file))
    for number, version in enumerate(versions[0].versions, 1):
        try:
            if version.file:
                read_version(target, versions[0], number)
        except (NotFoundError, DataError):
            target.write(version.file, source.read(version.file))


def _copy_datasets(source: Store, datasets: Datasets, dest: Store, overwrite: bool) -> tuple[int, int]:
    """Copy the `datasets` at `source`. Returns how many shards were copied, and how many were there."""
    if source.url.rstrip("/") == dest.url.rstrip("/"):
        raise ConfigError(f"{source.url} is both the source and the mirror. Choose another place.")
    copies = {name: Transaction([dest.child(name)], "overwrite") for name in datasets}
    if not overwrite:
        for name, copy in copies.items():
            check_copy(copy, datasets[name][1])
    mode: Mode = "overwrite" if overwrite else "create"
    versions = {
        name: [index, *earlier_versions(store, index).values()] for name, (store, index) in datasets.items()
    }
    shards = {
        name: list({shard.stored.name: shard for index in own for shard in index.all_shards}.values())
        for name, own in versions.items()
    }
    shares = max((index.metadata.get(SHARES, {}) for _, index in datasets.values()), key=len)
    check_neighbours(dest, datasets, shares, mode)
    if staying := staying_splits(dest, datasets, shares, mode):
        from streamkit.write.plan.leaks import Arriving

        for name, dataset in datasets.items():
            if copies[name].current != dataset[1]:
                Arriving.stored(name, *dataset).refuse_leaks(staying)
    lock = PublishLock([dest, *(copy.stores[0] for copy in copies.values())])
    # Others' shards are named by number alone, so a rival's could take their place during the copy.
    named_by_content = all(is_own_name(shard.stored.name) for shard in chain(*shards.values()))
    with ExitStack() as stack:
        if not named_by_content:
            stack.enter_context(lock)
            _outdated(datasets, copies)
        copied = _copy_shards(datasets, shards, copies, lock)
        files = {name: _index_file(store, index) for name, (store, index) in datasets.items()}
        if named_by_content:
            stack.enter_context(lock)
        neighbour_notes(dest, datasets, shares, mode)  # its refusals again, now that the lock is held
        outdated = _outdated(datasets, copies)
        # Under the lock, since a publisher deletes every catalog but its own.
        for name, (store, _) in datasets.items():
            _copy_others(store, versions[name], copies[name].stores[0])
        for name in outdated:
            copies[name].publish(files[name], lock)
    return copied, sum(map(len, shards.values())) - copied


def _outdated(datasets: Datasets, copies: Mapping[str, Transaction]) -> list[str]:
    """The copies that lack their dataset's index. Raises if a rival has put another there."""
    names = [name for name, copy in copies.items() if current_index(copy.stores[0]) != datasets[name][1]]
    for name in names:
        copies[name].check_ready()
    return names


def _copy_shards(
    datasets: Datasets,
    shards: Mapping[str, Sequence[ShardInfo]],
    copies: Mapping[str, Transaction],
    lock: PublishLock,
) -> int:
    copied = 0
    with progress_bar("Mirroring", chain(*shards.values())) as bar:
        for name, (store, index) in datasets.items():
            target, old = copies[name].stores[0], copies[name].current
            named = {shard.stored.name: shard for shard in index.shards}
            if old and any(named.get(shard.stored.name, shard) != shard for shard in old.shards):
                copies[name].withdraw()  # others' shards keep their names, and must not be read mixed
            threads = shards_at_once(shards[name])
            results = threaded(partial(_copy_shard, store, target, lock), shards[name], threads)
            try:
                for shard, written in zip(shards[name], results, strict=True):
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
