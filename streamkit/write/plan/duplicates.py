"""Samples of a source that a dataset holds under other keys, so that an append would store them twice."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamkit.catalog.keys import hash_texts, hash_values
from streamkit.errors import ConfigError
from streamkit.mds.kinds import columns_of_kind
from streamkit.mds.meaning import meaning_of
from streamkit.mds.schema import Schema
from streamkit.order.hashing import Hashes, Ints
from streamkit.sources.base import Source
from streamkit.write.commit.revision import by_shard
from streamkit.write.encode.samples import SampleEncoder
from streamkit.write.plan.stored import StoredSamples
from streamkit.write.plan.survey import survey
from streamkit.write.plan.workforce import Workforce

#: Fewer equal samples may be chance.
FEWEST_MATCHES = 3
MOST_PROBED_SHARDS = 16
_GIVE_KEYS = "Append only the new samples, or write a new dataset whose samples have a `key` of their own."


@dataclass
class DuplicateFinder:
    """Matches samples by content, without their keys. A content that repeats is no evidence."""

    source: Source
    encoder: SampleEncoder
    workforce: Workforce

    def refuse_recounted(self, stored: Collection[StoredSamples]) -> None:
        """Before made-up keys count on: refuse a source that holds most of some earlier upload."""
        schema = self._schema_without()
        if not stored or not schema:
            return
        _, contents = self._in_source(np.arange(len(self.source)), schema)
        for own in stored:
            ends = np.cumsum([shard.samples for shard in own.index.shards])
            lasts = sorted({min(version.shards, len(ends)) - 1 for version in own.index.history})
            for last in {*lasts[: MOST_PROBED_SHARDS // 2], *lasts[-MOST_PROBED_SHARDS // 2 :]}:
                # An upload's last shard may be nearly empty.
                start = min(
                    ends[last] - own.index.shards[last].samples, max(ends[last] - 2 * FEWEST_MATCHES, 0)
                )
                digests = own.digests(np.arange(start, ends[last]), schema)
                if np.isin(occurring_once(digests), contents).sum() >= max(
                    FEWEST_MATCHES, len(digests) // 2 + 1
                ):
                    raise ConfigError(
                        f"Part of the source is in {own.store.url} already, at other places, and without "
                        f"keys nothing tells which samples are new. {_GIVE_KEYS} To append them all, pass "
                        "on_conflict='add'."
                    )

    def refuse_shifted(self, own: StoredSamples, rows: Ints, indices: Ints) -> None:
        """Refuse if the `indices` differ from the `rows` that have their keys because rows have moved."""
        rows = own.numbered(rows)
        if (
            len(rows) >= FEWEST_MATCHES
            and len(self._matching(own, rows, indices, self._schema_without())) >= FEWEST_MATCHES
        ):
            raise ConfigError(
                f"The keys in {own.store.url} are the numbers of rows, and rows of the source have moved "
                f"since, so nothing was appended. {_GIVE_KEYS}"
            )

    def moved(self, own: StoredSamples, keys: Hashes, indices: Ints) -> Ints:
        """Those of the `indices` whose files lie in another folder than when they were stored.

        `keys` are all of the source's. A label is not compared, since it may be the folder's name.
        """
        paths = own.names.cast(pa.string())
        is_file = pc.and_not(pc.match_substring(paths, "/"), pc.match_substring_regex(paths, r"\.\w+/\d+$"))
        is_gone = is_file.fill_null(False).to_numpy() & ~np.isin(own.keys, keys)
        if not is_gone.any() or not len(indices):
            return indices[:0]
        stored = hash_values(pc.replace_substring_regex(paths, "^.*/", ""))
        names = hash_texts(key.rpartition("/")[2] for key in self.source.keys())  # noqa: SIM118
        if 2 * np.isin(stored, names).sum() <= len(stored):  # the source is another batch, not the whole
            return indices[:0]
        labels = columns_of_kind(meaning_of(own.index).kinds, "label")

        def among(rows: Ints) -> Ints:
            alike = indices[np.isin(names[indices], stored[rows])]
            return self._matching(own, rows, alike, self._schema_without(*labels))

        rows = np.flatnonzero(is_gone & np.isin(stored, names[indices]))
        shards = list(by_shard(own.index, rows).values())
        probed = sum(map(len, shards[:MOST_PROBED_SHARDS]))
        found = among(rows[:probed])
        return among(rows) if len(found) and probed < len(rows) else found

    def _schema_without(self, *ignored: str) -> Schema | None:
        """The schema without the key and the `ignored` columns. None if none is left."""
        root = self.encoder.schema.root
        kept = tuple(child for child in root.children if child[0] not in ("key", *ignored))
        return Schema.of(replace(root, children=kept)) if kept else None

    def _in_source(self, indices: Ints, schema: Schema) -> tuple[Ints, Hashes]:
        found = survey(self.source, indices, self.encoder.maker, self.encoder, self.workforce, schema)
        return found.indices, found.digests

    def _matching(self, own: StoredSamples, rows: Ints, indices: Ints, schema: Schema | None) -> Ints:
        """Those of the source's `indices` whose content equals that of one of the stored `rows`."""
        if schema is None or not len(rows):
            return indices[:0]
        places, contents = self._in_source(indices, schema)
        return np.unique(places[np.isin(contents, occurring_once(own.digests(rows, schema)))])


def occurring_once(digests: Hashes) -> Hashes:
    values, counts = np.unique(digests, return_counts=True)
    return np.asarray(values[counts == 1])
