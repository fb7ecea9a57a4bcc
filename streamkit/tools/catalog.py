"""Building the catalog of a dataset that has none, in one pass over its shards."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from streamkit.cache.catalogs import keep_catalog, open_kept_catalog
from streamkit.cache.files import OpenShard
from streamkit.cache.folder import CacheFolder
from streamkit.cache.provider import Origin
from streamkit.cache.reader import ShardReader
from streamkit.catalog.file import CatalogBuilder, CatalogFile
from streamkit.catalog.rows import rows_of, side_by_side
from streamkit.catalog.scan import scan
from streamkit.errors import DataError, NotFoundError, OvertakenError, StoreError
from streamkit.mds.index import Index
from streamkit.mds.schema import Schema
from streamkit.mds.stored import datasets_at, shards_at_once
from streamkit.stores import Location, Options, Store, open_store
from streamkit.threads import threaded
from streamkit.tools.datasets import progress_bar
from streamkit.write.commit.transaction import Transaction, overtaken


def catalog(url: Location, rebuild: bool, local: Location | None, options: Options) -> None:
    """Give the dataset or splits at `url` a catalog, and print where it is."""
    cache = CacheFolder(local)
    for store, index in datasets_at(open_store(url, options)).values():
        place = None if rebuild else _existing(store, index, cache)
        print(f"The catalog of {store.url} is {place or _build(store, index, cache)}")


def _existing(store: Store, index: Index, cache: CacheFolder) -> str | None:
    """Where a sound catalog of the dataset is, in its store or in the cache. None if there is none."""
    if index.catalog:
        try:
            CatalogFile.fetch(store, index)
            return store.url_of(index.catalog.name)
        except (DataError, NotFoundError):
            pass
    with open_kept_catalog(Origin([store], in_place=False), cache) as kept:
        return kept.name if kept else None


def _build(store: Store, index: Index, cache: CacheFolder) -> str:
    """Build the catalog, and return where it is: in the store, or in the cache if the store refuses."""
    transaction, origin = Transaction([store], "overwrite"), Origin([store], in_place=False)
    if transaction.current != index or origin.index != index:
        raise overtaken(store)
    rows = CatalogBuilder()
    with progress_bar("Reading", index.all_shards) as bar:
        for number, found in enumerate(_scan(origin, cache)):
            rows.add(found)
            bar.update(index.stored_size(number))
    try:
        with transaction.lock() as lock:
            published = transaction.commit(index, rows, lock)
    except OvertakenError:
        raise
    except StoreError as refusal:
        if not origin.recognisable:
            raise StoreError(
                f"{refusal} The catalog cannot stay on this machine either: the shards have neither hashes "
                "nor versions, so nothing would show that it is outdated. Copy the dataset with "
                "`streamkit mirror`."
            ) from None
        print(f"{refusal}\nThe catalog is kept in the cache instead, where readers on this machine find it.")
        return str(keep_catalog(origin, cache, *rows.finish(index)))
    assert published.catalog is not None
    return store.url_of(published.catalog.name)


def _scan(origin: Origin, cache: CacheFolder) -> Iterator[pa.Table]:
    """The rows of each shard. The shards stay in the cache if they all fit, since training comes next."""
    store, index = origin.stores[0], origin.index
    reader = None if store.folder else ShardReader([origin], [index.layers], cache)
    if not (reader and origin.recognisable and reader.files.fit):
        return scan(store, index)

    def rows_in(schema: Schema, shard: OpenShard) -> pa.Table:
        return rows_of(schema, list(map(shard.read, range(len(shard.offsets) - 1))), shard.nulls or {})

    def rows_of_shard(number: int) -> pa.Table:
        files = zip(reader.files_of(number), index.layers, strict=True)
        return side_by_side(
            [
                (reader.files.use(file, partial(rows_in, layer.schema)), fields)
                for file, (layer, fields) in files
            ]
        )

    return threaded(rows_of_shard, range(len(index.shards)), shards_at_once(index.all_shards))
