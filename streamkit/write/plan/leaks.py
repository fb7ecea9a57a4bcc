"""Refuses to write samples into some splits while a split that stays beside them holds the same."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from streamkit.errors import ConfigError
from streamkit.mds.index import Index
from streamkit.mds.kinds import columns_of_kind
from streamkit.mds.meaning import meaning_of
from streamkit.mds.schema import Schema
from streamkit.order.hashing import Hashes, Ints
from streamkit.stores import Store
from streamkit.write.commit.permission import SHARES
from streamkit.write.commit.revision import by_shard
from streamkit.write.plan.duplicates import FEWEST_MATCHES, MOST_PROBED_SHARDS, occurring_once
from streamkit.write.plan.stored import StoredSamples


@dataclass
class Arriving:
    """The samples that are about to be written. `keys` is None if they have none but their numbers."""

    splits: Collection[str]
    size: int
    schema: Schema
    #: Their index's, which says how they are divided, cast and resized.
    metadata: Mapping[str, Any]
    keys: Hashes | None
    #: The digests of those at some indices, over some columns.
    digests: Callable[[Ints, Schema], Hashes]

    @staticmethod
    def stored(name: str, store: Store, index: Index) -> "Arriving":
        own = StoredSamples(store, index)
        keys = own.keys if "key" in index.schema.names and (own.numbers < 0).any() else None
        return Arriving([name], index.samples, index.schema, index.metadata, keys, own.digests)

    def refuse_leaks(self, staying: Collection[tuple[Store, Index]]) -> None:
        """Refuse if a split that is `staying` has some of them. Only a few of its shards are compared."""
        contents = cache(lambda schema: occurring_once(self.digests(np.arange(self.size), schema)))
        for store, index in staying:
            other, schema = StoredSamples(store, index), self._compared(index)
            if self.keys is not None and "key" in index.schema.names:
                rows = _probed(index, np.flatnonzero(np.isin(other.keys, self.keys)))
                if not len(rows):
                    continue
                # Splits that a source names may use one key for two samples, so the content decides.
                if schema:
                    ours = self.digests(np.flatnonzero(np.isin(self.keys, other.keys[rows])), schema)
                    if np.isin(other.digests(rows, schema), ours).any():
                        raise self._leak(store)
                elif SHARES in index.metadata or SHARES in self.metadata:
                    raise self._leak(store, is_certain=False)
            elif schema:
                rows = _probed(index, np.arange(index.samples))
                theirs = occurring_once(other.digests(rows, schema))
                # A few equal contents are chance. Of one source, the smaller lies mostly in the larger.
                expected = len(theirs) * min(self.size / max(index.samples, 1), 1)
                if np.isin(theirs, contents(schema)).sum() >= max(FEWEST_MATCHES, expected / 4):
                    raise self._leak(store)

    def _compared(self, index: Index) -> Schema | None:
        """The columns that tell whether two samples are one. Labels may have been renumbered or corrected."""
        ignored = {"key", *columns_of_kind(meaning_of(index).kinds, "label")}
        if all(name in ignored for name, _ in index.schema.root.children):
            ignored = {"key"}
        ours, theirs = (
            [child for child in schema.root.children if child[0] not in ignored]
            for schema in (self.schema, index.schema)
        )
        common = tuple(child for child in ours if child in theirs)
        is_alike = self.metadata.get("resize") == index.metadata.get("resize")
        if not (is_alike and 0 < len(common) == min(len(ours), len(theirs))):
            return None
        return Schema.of(replace(self.schema.root, children=common))

    def _leak(self, store: Store, is_certain: bool = True) -> ConfigError:
        doubt = (
            "" if is_certain else " Their keys say so, and other columns, casts or sizes hide their content."
        )
        return ConfigError(
            f"{store.url} is from an earlier upload, and has samples that would be in "
            f"{' or '.join(self.splits)} too.{doubt} Nothing was written. Delete it first, leave its samples "
            "out of the source, or choose another place."
        )


def _probed(index: Index, rows: Ints) -> Ints:
    """Those of the `rows` that lie in a few shards, which are spread over the dataset."""
    counts = list(map(len, by_shard(index, rows).values()))
    parts = np.split(rows, np.cumsum(counts)[:-1])
    return np.concatenate(parts[:: -(-len(parts) // MOST_PROBED_SHARDS)])
