"""What a dataset holds already, by key, for an append to compare its samples with."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamkit.catalog.file import CatalogFile, stacked
from streamkit.catalog.keys import hash_values
from streamkit.catalog.ledger import Ledger
from streamkit.catalog.scan import scan
from streamkit.mds.index import Index
from streamkit.mds.schema import Schema
from streamkit.mds.stored import shards_at_once, stored_header, stored_samples
from streamkit.order.hashing import Hashes, Ints
from streamkit.stores import Store
from streamkit.threads import threaded
from streamkit.write.commit.revision import by_shard
from streamkit.write.encode.samples import cells_digest, sample_digest
from streamkit.write.encode.transform import ROW_MARK
from streamkit.write.plan.survey import Survey


class Overlap(NamedTuple):
    """How some surveyed samples stand to a dataset."""

    #: The source's indices that gave a sample which is not stored, and those of them whose key is.
    new: Ints
    conflicting: Ints
    #: The keys that are stored with other content.
    conflicts: Hashes


class StoredSamples:
    """The keys of one dataset. Without a catalog, they cost a pass over its shards."""

    def __init__(self, store: Store, index: Index) -> None:
        self.store, self.index = store, index
        if index.catalog:
            catalog = CatalogFile.fetch(store, index)
            tables = [catalog.read(["key"] if "key" in catalog.schema.names else [])]
        else:
            tables = [stacked([rows], ["key"]) for rows in scan(store, index)]
        #: Each sample's key, and its hash.
        self.names: pa.ChunkedArray = stacked(tables, ["key"])["key"]
        self.keys = hash_values(self.names)
        self.deleted_keys = Ledger.fetch(store, index).deleted_values("key")

    def batch_keys(self) -> Hashes:
        """The key hashes of the samples that began a batch whose rows got made-up keys."""
        names, mark = self.names.cast(pa.string()), f"{ROW_MARK}0"
        return hash_values(pc.utf8_slice_codeunits(names.filter(pc.ends_with(names, mark)), 0, -len(mark)))

    @cached_property
    def numbers(self) -> Ints:
        """For each sample, the number that its key was made up from, or -1."""
        found = pc.extract_regex(self.names.cast(pa.string()), r"^(?P<number>\d{1,15})(?:\+\d+)?$")
        return np.asarray(pc.struct_field(found, 0).cast(pa.int64()).fill_null(-1).to_numpy())

    def numbered(self, rows: Ints) -> Ints:
        """Those of the `rows` whose key is a number, or a row's number in a file."""
        is_number = pc.match_substring_regex(self.names.take(rows).cast(pa.string()), r"(^|/)\d+$")
        return np.compress(is_number.to_numpy(), rows)

    def digests(self, rows: Ints, schema: Schema) -> Hashes:
        """The digests of these ascending `rows`, over the columns of `schema`."""
        shards = by_shard(self.index, rows)
        parts = threaded(
            lambda n: list(self._digests(n, shards[n], schema)), shards, shards_at_once(self.index.shards)
        )
        return np.fromiter(chain.from_iterable(parts), np.uint64, len(rows))

    def overlap(self, found: Survey, schema: Schema, batched: bool = False) -> Overlap:
        """Compare the samples `found` in a source with the stored ones.

        If they were `batched`, all that were made from one index stand or fall together.
        """
        rows = np.flatnonzero(np.isin(self.keys, found.keys))
        digests, keys = self.digests(rows, schema), self.keys[rows]
        is_made = found.digests != 0
        is_new = differs = ~np.isin(found.digests, digests) & is_made
        if batched:
            has_lost_one = np.isin(found.keys, keys[~np.isin(digests, found.digests)]) & is_made
            differs = np.isin(found.indices, found.indices[is_new | has_lost_one])
        conflicts = differs & np.isin(found.keys, keys)
        return Overlap(
            *map(np.unique, (found.indices[is_new], found.indices[conflicts], found.keys[conflicts]))
        )

    def _digests(self, number: int, rows: dict[int, int], schema: Schema) -> Iterator[int]:
        shard, layers = self.index.shards[number], self.index.layers_for(schema.root)
        if shard.header_hash and layers[-1].index is self.index and schema == self.index.schema:
            header = stored_header(self.store, shard)
            assert header.checksums is not None and header.nulls is not None
            return (sample_digest(header.checksums[row], header.nulls.get(row)) for row in rows)
        return (
            cells_digest(schema, cells, nulls)
            for row, (cells, nulls) in enumerate(stored_samples(self.store, layers, number))
            if row in rows
        )
