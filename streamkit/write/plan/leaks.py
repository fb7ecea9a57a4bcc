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
                self._refuse_by_key(self.keys, other, schema)
            elif schema:
                theirs = occurring_once(other.digests(_probed(index, np.arange(index.samples)), schema))
                ours = contents(schema)
                # Of one source, the smaller lies mostly in the larger. Rows of a few small numbers are also
                # equal by chance, at most as often as the source repeats itself.
                share, chance = min(self.size / max(index.samples, 1), 1), 1 - len(ours) / max(self.size, 1)
                if np.isin(theirs, ours).sum() >= max(FEWEST_MATCHES, len(theirs) * (share / 4 + chance)):
                    raise self._leak(store)

    def _refuse_by_key(self, keys: Hashes, other: StoredSamples, schema: Schema | None) -> None:
        """Splits that a source names may use one key for two samples, so the content decides."""
        rows = _probed(other.index, np.flatnonzero(np.isin(other.keys, keys)))
        if len(rows) and schema:
            key = [child for child in self.schema.root.children if child[0] == "key"]
            schema = Schema.of(replace(schema.root, children=(*key, *schema.root.children)))
            ours = self.digests(np.flatnonzero(np.isin(keys, other.keys[rows])), schema)
            equal = rows[np.isin(other.digests(rows, schema), ours)]
            # Unrelated files share the numbers of their rows, and may have a blank line at the same one.
            rows = equal if 2 * len(equal) > len(rows) else np.setdiff1d(equal, other.numbered(equal))
        if len(rows) and (schema or SHARES in other.index.metadata or SHARES in self.metadata):
            doubt = "" if schema else " Their keys say so, and other columns or casts hide their content."
            raise self._leak(other.store, f" One is {other.names[int(rows[0])].as_py()!r:.100}.{doubt}")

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

    def _leak(self, store: Store, evidence: str = "") -> ConfigError:
        return ConfigError(
            f"{store.url} is from an earlier upload, and has samples that would be in "
            f"{' or '.join(self.splits)} too.{evidence} Nothing was written. Delete it first, leave its "
            "samples out of the source, or choose another place."
        )


def _probed(index: Index, rows: Ints) -> Ints:
    """Those of the `rows` that lie in a few shards, which are spread over the dataset."""
    counts = list(map(len, by_shard(index, rows).values()))
    parts = np.split(rows, np.cumsum(counts)[:-1])
    return np.concatenate(parts[:: -(-len(parts) // MOST_PROBED_SHARDS)])
