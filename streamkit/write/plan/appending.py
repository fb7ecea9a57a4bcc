"""What an append adds: the samples whose keys are not stored yet, each on the side where its key belongs."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from streamkit.catalog.keys import hash_texts
from streamkit.errors import ConfigError
from streamkit.mds.index import no_catalog
from streamkit.order.hashing import Hashes, Ints
from streamkit.sources.base import Source
from streamkit.write.commit.transaction import OnConflict
from streamkit.write.encode.samples import SampleEncoder
from streamkit.write.plan.duplicates import DuplicateFinder
from streamkit.write.plan.stored import Overlap, StoredSamples
from streamkit.write.plan.survey import survey
from streamkit.write.plan.workforce import Workforce

_COMPARED = 32


class NewSamples(NamedTuple):
    """The source's indices that a split gets, and the rows of the dataset that they take the place of."""

    indices: Ints
    replaced: list[int]


class Appending:
    """Compares a source with the `stored` splits. `keys` gives the hashes of the source's keys."""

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
        """The first free number for made-up keys. Skipped samples leave gaps, so it may pass the size."""
        arrived = sum(own.index.history[-1].arrived for own in self.stored.values())
        return max(arrived, *(int(own.numbers.max()) + 1 for own in self.stored.values()))

    def has_grown(self, encoder: SampleEncoder, firsts: Sequence[int]) -> bool:
        """Whether a source with made-up keys begins with most samples of each of the last uploads.

        `firsts` are the numbers that those uploads' keys began at, and the source's begin at the first.
        """
        keys, stored = hash_texts(self._source.keys()), self._comparable(encoder).values()
        if len(keys) < sum(int((own.numbers >= firsts[0]).sum()) for own in stored):
            return False
        for first, stop in pairwise([*firsts, self.next_key()]):
            compared = differing = 0
            for own in stored:
                indices = np.flatnonzero(
                    np.isin(keys, own.keys[(first <= own.numbers) & (own.numbers < stop)])
                )
                indices = indices[:: len(indices) // _COMPARED or 1]
                compared += len(indices)
                differing += len(self._overlap(own, indices, encoder).new)
            if 2 * differing >= compared:
                return False
        return True

    def refuse_recounted(self, encoder: SampleEncoder) -> None:
        DuplicateFinder(self._source, encoder, self._workforce).refuse_recounted(
            self._comparable(encoder).values()
        )

    def _overlap(self, own: StoredSamples, indices: Ints, encoder: SampleEncoder) -> Overlap:
        found = survey(self._source, indices, encoder.maker, encoder, self._workforce)
        return own.overlap(found, encoder.schema, bool(encoder.batch_size))

    def _comparable(self, encoder: SampleEncoder) -> dict[str, StoredSamples]:
        """The stored splits that have all of the encoder's columns, in the same types."""
        columns = set(zip(encoder.schema.names, encoder.schema.types, strict=True))
        schemas = {name: own.index.joined.schema for name, own in self.stored.items()}
        return {
            n: self.stored[n]
            for n, s in schemas.items()
            if columns <= set(zip(s.names, s.types, strict=True))
        }

    def deleted(self, split: str, indices: Ints) -> Ints:
        """Those of the `indices` whose keys the split has had, and has no longer."""
        own = self.stored.get(split)
        return indices[np.isin(self.keys[indices], np.setdiff1d(own.deleted_keys, own.keys) if own else [])]

    def new_samples(
        self, split: str, indices: Ints, encoder: SampleEncoder, on_conflict: OnConflict
    ) -> NewSamples:
        """Which of a split's `indices` to write. Refuses conflicts that `on_conflict` leaves open."""
        own, replaced = self.stored.get(split), list[int]()
        duplicates = DuplicateFinder(self._source, encoder, self._workforce)
        is_stored = np.isin(self.keys[indices], own.keys if own else [])
        compared, new = indices[is_stored], indices[~is_stored]
        for other in self._comparable(encoder).values():
            if other is not own:
                new = np.setdiff1d(new, self._held_by(other, own, new, encoder, on_conflict))
            moved = duplicates.moved(other, self.keys, new if on_conflict != "add" else new[:0])
            if len(moved) and on_conflict != "keep":
                raise ConfigError(
                    f"{other.store.url} has {len(moved):,} of the source's samples from another folder, "
                    f"such as {self._source.key(int(moved[0]))!r:.100}. Nothing was appended. Pass "
                    "on_conflict='keep' (--on-conflict) to pass over them, and correct any label with "
                    "`update`; or 'add' to have both."
                )
            new = np.setdiff1d(new, moved)
        if own is None:
            return NewSamples(new, replaced)
        self._check_overlap(own, np.union1d(new, compared), encoder, on_conflict)
        deleted = self.deleted(split, new if on_conflict != "add" else new[:0])
        if len(deleted) and on_conflict == "raise":
            # Their former content may be erased, so nothing tells a leftover from a mended sample.
            raise ConfigError(
                f"{len(deleted):,} of the source's samples were deleted from {own.store.url}, such as "
                f"{self._source.key(int(deleted[0]))!r:.100}. Nothing was appended. Remove them from the "
                "source, or pass on_conflict='keep' or 'replace' (--on-conflict) to leave them deleted. To "
                "bring them back, append them alone with 'add'."
            )
        new = np.setdiff1d(new, deleted)
        # Rows that have moved must be noticed even if the stored ones are kept.
        compared = compared[-_COMPARED:] if on_conflict == "keep" else compared
        changed, conflicting, conflicts = self._overlap(own, compared, encoder)
        rows = np.flatnonzero(np.isin(own.keys, conflicts))
        if on_conflict != "add":
            duplicates.refuse_shifted(own, rows, conflicting)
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
            has_key = np.isin(self.keys[compared], conflicts)
            changed, replaced = np.union1d(changed, [*conflicting, *compared[has_key]]), rows.tolist()
        return NewSamples(new if on_conflict == "keep" else np.union1d(new, changed), replaced)

    def _held_by(
        self,
        other: StoredSamples,
        own: StoredSamples | None,
        indices: Ints,
        encoder: SampleEncoder,
        on_conflict: OnConflict,
    ) -> Ints:
        """Those of the `indices`, meant for the split `own`, that belong to the split `other`."""
        keys = self.keys[indices]
        doubtful = indices[np.isin(keys, other.keys)]
        differing = self._overlap(other, doubtful, encoder).new
        if np.isin(own.keys, other.keys).any() if own else len(differing):
            # Splits that the source names may use one key for two samples, so only the content can tell.
            return np.setdiff1d(doubtful, differing)
        if own and len(differing) and on_conflict != "keep":
            raise ConfigError(
                f"{other.store.url} has {len(differing):,} key(s) with other content that the source would "
                f"put in {own.store.url}, such as {self._source.key(int(differing[0]))!r:.100}. A key keeps "
                "its side, so nothing was appended. Pass over them with on_conflict='keep' "
                "(--on-conflict), and correct them with `update`. If they are other samples, give them "
                "other keys."
            )
        return np.union1d(doubtful, indices[np.isin(keys, other.deleted_keys)])

    def _check_overlap(
        self, own: StoredSamples, indices: Ints, encoder: SampleEncoder, on_conflict: OnConflict
    ) -> None:
        """Refuse batches that cannot be told apart."""
        keys = self.keys[indices]
        if encoder.batch_size and on_conflict != "add" and np.isin(own.batch_keys(), keys).any():
            raise ConfigError(
                f"Part of the source is in {own.store.url} already, but the transform returned no `key`, so "
                "nothing tells which part. Append only the new files, or pass on_conflict='add' to append "
                "all. A transform that returns each row's `key` avoids this."
            )
