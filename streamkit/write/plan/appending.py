"""What an append adds: the samples whose keys are not stored yet, each on the side where its key belongs."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from streamkit.catalog.keys import hash_texts
from streamkit.errors import ConfigError
from streamkit.mds.index import no_catalog
from streamkit.order.hashing import Hashes, Ints
from streamkit.sources.base import Source
from streamkit.write.commit.transaction import OnConflict
from streamkit.write.encode.samples import SampleEncoder
from streamkit.write.plan.stored import StoredSamples
from streamkit.write.plan.survey import survey
from streamkit.write.plan.workforce import Workforce

log = logging.getLogger("streamkit")

_COMPARED = 32


class Newcomers(NamedTuple):
    """The source's indices that a split gets, and the rows of the dataset that they take the place of."""

    indices: Ints
    replaced: list[int]


class Appending:
    """A source beside the splits that are `stored`. `keys` gives the hashes of its samples' keys."""

    def __init__(
        self,
        source: Source,
        stored: Mapping[str, StoredSamples],
        keys: Callable[[], Hashes],
        workforce: Workforce,
    ) -> None:
        self._source, self.stored, self._find_keys, self._workforce = source, stored, keys, workforce

    @property
    def keys(self) -> Hashes:
        return self._find_keys()

    def next_key(self) -> int:
        """The number that made-up keys count on from."""
        arrived = sum(own.index.history[-1].arrived for own in self.stored.values())
        return max(arrived, *(own.after_highest_number() for own in self.stored.values()))

    def has_grown(self, encoder: SampleEncoder) -> bool:
        """Whether a source with made-up keys begins with the dataset's samples, or with most of them."""
        if len(self._source) < self.next_key():
            return False
        keys, compared, differing = hash_texts(self._source.keys()), 0, 0
        for own in self._comparable(encoder).values():
            indices = np.flatnonzero(np.isin(keys, own.keys))
            indices = indices[:: len(indices) // _COMPARED or 1]
            found = survey(self._source, indices, encoder.maker, encoder, self._workforce)
            compared, differing = (
                compared + len(indices),
                differing + len(own.overlap(found, encoder.schema).new),
            )
        return 2 * differing < compared

    def _comparable(self, encoder: SampleEncoder) -> dict[str, StoredSamples]:
        columns = set(zip(encoder.schema.names, encoder.schema.types, strict=True))
        schemas = {name: own.index.joined.schema for name, own in self.stored.items()}
        return {
            n: self.stored[n]
            for n, s in schemas.items()
            if columns <= set(zip(s.names, s.types, strict=True))
        }

    def newcomers(
        self, split: str, indices: Ints, encoder: SampleEncoder, on_conflict: OnConflict
    ) -> Newcomers:
        """Those of a split's `indices` that are to be written."""
        own, replaced = self.stored.get(split), list[int]()
        is_stored = np.isin(self.keys[indices], own.keys if own else [])
        for other in (other for name, other in self._comparable(encoder).items() if name != split):
            # Splits that the source names may use one key for two samples, so only the content can tell.
            doubtful = indices[~is_stored & np.isin(self.keys[indices], other.keys)]
            found = survey(self._source, doubtful, encoder.maker, encoder, self._workforce)
            kept = ~np.isin(indices, np.setdiff1d(doubtful, other.overlap(found, encoder.schema).new))
            indices, is_stored = indices[kept], is_stored[kept]
        if own is None:
            return Newcomers(indices, replaced)
        self._check_overlap(own, indices, encoder, on_conflict)
        compared = indices[is_stored & (on_conflict != "keep")]
        found = survey(self._source, compared, encoder.maker, encoder, self._workforce)
        new, conflicting, conflicts = own.overlap(found, encoder.schema)
        rows = np.flatnonzero(np.isin(own.keys, conflicts))
        if len(conflicting) and on_conflict == "raise":
            raise ConfigError(
                f"{own.store.url} has {len(conflicts):,} of the source's keys with other content, such as "
                f"{own.names[int(rows[0])].as_py()!r:.100}. Nothing was appended. Say which is right, with "
                "--on-conflict or on_conflict=: 'replace' takes the source's sample, 'keep' leaves the "
                "dataset's, and 'add' has both."
            )
        if len(conflicting) and on_conflict == "replace":
            if not own.index.catalog:
                raise ConfigError(no_catalog(own.store.url))
            new, replaced = np.union1d(new, found.indices[np.isin(found.keys, conflicts)]), rows.tolist()
        return Newcomers(np.union1d(indices[~is_stored], new), replaced)

    def _check_overlap(
        self, own: StoredSamples, indices: Ints, encoder: SampleEncoder, on_conflict: OnConflict
    ) -> None:
        if returning := int(
            (np.isin(keys := self.keys[indices], own.deleted_keys) & ~np.isin(keys, own.keys)).sum()
        ):
            log.warning(
                "%d sample(s) that were deleted from %s are still in the source, and come back.",
                returning,
                own.store.url,
            )
        if encoder.batch_size and on_conflict != "add" and np.isin(own.batch_keys(), keys).any():
            raise ConfigError(
                f"Part of the source is in {own.store.url} already, but the transform returned no `key`, so "
                "nothing tells which part. Append only the new files, or pass on_conflict='add' to append "
                "all. A transform that returns each row's `key` avoids this."
            )
