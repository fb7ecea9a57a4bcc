"""Reading datasets, whole shards and catalogs back from a store, with every check."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

from streamkit.errors import DataError, NotFoundError
from streamkit.mds.decoder import Decoder
from streamkit.mds.index import Index, Layer, damaged, find_splits, read_index, read_version
from streamkit.mds.shard import FileInfo, Header, ShardInfo, check_samples, read_header
from streamkit.stores import Store, with_retries
from streamkit.stores.store import Buffer, md5_of
from streamkit.threads import threaded
from streamkit.units import MB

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


def earlier_versions(store: Store, index: Index) -> dict[int, Index]:
    """The indexes of the earlier versions that have not been pruned, by number."""
    numbers = [number for number, version in enumerate(index.versions, 1) if version.file]
    return dict(zip(numbers, threaded(partial(read_version, store, index), numbers), strict=True))


def shards_at_once(shards: Iterable[ShardInfo]) -> int:
    """How many of `shards` to download at once: as many as 256 MB of RAM holds, from 4 to 32."""
    return min(max(256 * MB // max((shard.raw.size for shard in shards), default=1), 4), 32)


def read_shard(store: Store, shard: ShardInfo) -> tuple[bytes, Buffer, Header]:
    """A shard's stored file, its content and its header, after every check that there is."""

    def attempt(_: Store) -> tuple[bytes, Buffer, Header]:
        try:
            entry = store.stat(shard.stored.name)
            if entry.size and entry.size != shard.stored.size:
                raise ValueError(f"it has {entry.size} bytes, not {shard.stored.size}")
            stored = store.read(shard.stored.name, shard.stored.size, limit=shard.stored.size)
            if entry.md5 and md5_of([stored]) != entry.md5:
                raise ValueError("it does not match the store's checksum")
            content = shard.unpack(stored)
            return stored, content, check_samples(shard, content)
        except ValueError as error:
            raise DataError(
                f"{store.url_of(shard.stored.name)} is damaged: {error}. Restore it with `streamkit mirror` "
                "from a sound copy, or upload again with --overwrite."
            ) from None

    return with_retries([store], attempt)


def stored_header(store: Store, shard: ShardInfo) -> Header:
    """The header of one of our own shards, without the rest if it is not compressed."""
    if shard.zipped:
        return read_shard(store, shard)[2]
    try:
        return read_header(shard, partial(store.read_range, shard.raw.name))
    except ValueError as error:
        raise damaged(store, shard, error) from None


def stored_samples(
    store: Store, layers: Sequence[Layer], number: int
) -> Iterator[tuple[dict[str, memoryview], list[str]]]:
    """For each sample of a shard: the bytes of these layers' columns, and the fields that are None."""

    def samples(index: Index, fields: frozenset[str]) -> Iterator[tuple[dict[str, memoryview], list[str]]]:
        _, content, header = read_shard(store, index.shards[number])
        decoder, view, nulls = Decoder(index.schema), memoryview(content), header.nulls or {}
        try:
            index.check_schema(header.root)
            for row, (start, end) in enumerate(pairwise(header.offsets)):
                parts = {
                    name: part for name, part in decoder.split(view[start:end]).items() if name in fields
                }
                yield parts, [name for name in nulls.get(row, ()) if name in fields]
        except ValueError as error:
            raise damaged(store, index.shards[number], error) from None

    for by_layer in zip(*(samples(*layer) for layer in layers), strict=True):
        columns = {name: part for parts, _ in by_layer for name, part in parts.items()}
        yield columns, [name for _, nulls in by_layer for name in nulls]


def read_catalog_file(store: Store, info: FileInfo) -> bytes:
    """The bytes of a catalog or a ledger, checked against their size and hash."""

    def attempt(_: Store) -> bytes:
        try:
            data = store.read(info.name, info.size, limit=info.size)
            info.check([data], len(data))
        except (NotFoundError, ValueError) as error:
            raise unusable_catalog(store.url_of(info.name), error) from None
        return data

    return with_retries([store], attempt)


def unusable_catalog(url: str, cause: Exception) -> DataError | NotFoundError:
    """The error for a catalog or a ledger that is missing or damaged."""
    remedy = f"Run `streamkit catalog {url.rpartition('/')[0]}` to build it again."
    kind = url.rpartition("/")[2].partition(".")[0]
    if kind == "ledger":
        remedy = "Restore it from a mirror, or write the dataset again, which starts its splits afresh."
    if isinstance(cause, NotFoundError):
        return NotFoundError(f"The {kind} {url} does not exist. {remedy}")
    return DataError(f"The {kind} {url} is damaged: {str(cause)[:200].rstrip('.')}. {remedy}")
