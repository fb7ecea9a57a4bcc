"""The catalog's rows for shards that are already stored."""

from collections.abc import Iterator
from itertools import pairwise

import pyarrow as pa

from streamkit.catalog.rows import rows_of, side_by_side
from streamkit.mds.index import Index, damaged
from streamkit.mds.shard import ShardInfo
from streamkit.mds.stored import read_shard, shards_at_once
from streamkit.stores import Store
from streamkit.threads import threaded


def stored_rows(store: Store, index: Index, shard: ShardInfo) -> pa.Table:
    """The rows of one of the shards of `index`, which is downloaded and checked."""
    _, content, header = read_shard(store, shard)
    try:
        index.check_schema(header.root)
        bodies = [bytes(content[start:end]) for start, end in pairwise(header.offsets)]
        return rows_of(index.schema, bodies, header.nulls or {})
    except ValueError as error:
        raise damaged(store, shard, error) from None


def scan_shard(store: Store, index: Index, number: int) -> pa.Table:
    """The rows of a shard, with its added columns."""
    parts = [(stored_rows(store, layer, layer.shards[number]), fields) for layer, fields in index.layers]
    return side_by_side(parts)


def scan(store: Store, index: Index) -> Iterator[pa.Table]:
    """The rows of each shard in turn."""
    numbers, threads = range(len(index.shards)), shards_at_once(index.all_shards)
    return threaded(lambda number: scan_shard(store, index, number), numbers, threads)
