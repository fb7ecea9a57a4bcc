"""The steps of an upload: plan each split's jobs, run those that the journal lacks, and publish."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.classes import joined
from streamkit.mds.index import Index
from streamkit.mds.meaning import Meaning
from streamkit.mds.schema import Schema
from streamkit.order.hashing import Hashes, Ints
from streamkit.progress import say
from streamkit.sources.base import KeyOrigin, Source, own_key
from streamkit.sources.files.names import printable
from streamkit.sources.kinds import known_classes
from streamkit.stores import Store
from streamkit.units import format_size
from streamkit.write.commit.completion import publish_uploads
from streamkit.write.commit.journal import fingerprint
from streamkit.write.commit.permission import (
    SHARES,
    check_neighbours,
    other_splits,
    shares_for_append,
    staying_splits,
    stored_splits,
)
from streamkit.write.commit.transaction import Mode, OnConflict, Transaction
from streamkit.write.describe import column_lines
from streamkit.write.encode.resize import parse_resize, with_stored_kinds
from streamkit.write.encode.samples import SampleEncoder, SampleMaker
from streamkit.write.encode.transform import KeyedSample, Transform
from streamkit.write.plan.cuts import SplitSamples
from streamkit.write.plan.jobs import JobRunner
from streamkit.write.plan.probe import Probe
from streamkit.write.plan.split_upload import SplitUpload
from streamkit.write.plan.splits import divided, on_stored_sides, samples_of
from streamkit.write.plan.workforce import Workforce

if TYPE_CHECKING:
    from streamkit.write.plan.appending import Appending
    from streamkit.write.plan.leaks import Arriving

#: In the metadata: for each append of a source with made-up keys, the number that they began at.
_FIRST_KEYS = "first_keys"
_KEYS_PROBED = 32  # samples


@dataclass(frozen=True)
class Conversion:
    """What `convert` did.

    Attributes:
        samples: The samples in each split's dataset, under "" if there are no splits. After a dry run
            or a part, which publish nothing, the samples that were found.
        written: The shards that this call wrote. It is 0 if the upload was finished already.
        skipped: The key of each sample that `on_error="skip"` left out, and the reason.

    Example:
        >>> done = sk.convert([{"n": n} for n in range(100)], "numbers", progress=False)
        >>> done.samples, done.written, done.skipped
        ({'': 100}, 1, [])
    """

    samples: dict[str, int]
    written: int
    skipped: list[tuple[str, str]]


class Upload:
    """One call of `convert`, over all splits. Its steps are prepare, report, write and publish."""

    def __init__(
        self,
        source: Source,
        transform: Transform | None,
        roots: Sequence[Store],
        mode: Mode,
        skip: bool,
        workforce: Workforce,
    ) -> None:
        self.source, self.roots, self.mode, self.skip, self.workforce = source, roots, mode, skip, workforce
        self._transform = transform
        # The one look at each dataset: all that is decided from it holds only while it stays the same.
        self._transaction = cache(lambda name: Transaction([root.child(name) for root in roots], mode))
        self.splits: dict[str, SplitUpload] = {}
        self.written = self._first_key = 0
        self.published = False

    def say(self, *lines: str) -> None:
        if self.workforce.progress and lines:
            say(*lines)

    @property
    def _maker(self) -> SampleMaker:
        return SampleMaker(self.source.worker_reader(), self._transform)

    def _encoder(self, split: SplitUpload) -> SampleEncoder:
        return SampleEncoder(self._maker, self.probe.changes, split.found.schema, self.skip)

    def prepare(self, options: dict[str, Any], on_conflict: OnConflict) -> None:
        """Divide the samples among the splits, learn their columns, and plan each split's jobs."""
        source, notes = self.source, dict[str, Any]()
        found = [*source.notes, *(source.listing.left_out if source.listing else ())]
        self.say(f"Found {source.description}.", *(f"  {printable(note)}" for note in found))
        broken = [skip for skips in source.broken.values() for skip in skips]
        if broken and not self.skip:
            more = f" {len(broken) - 1:,} more sample(s) are like it." if len(broken) > 1 else ""
            raise SampleError(broken[0].reason + more)
        if not len(source):
            cause = (
                f"The first that was skipped: {broken[0].reason}" if broken else "Check that it is not empty."
            )
            raise ConfigError(f"The source has no samples, so no dataset was made. {cause}")
        stored = stored_splits(self.roots[0], self._transaction) if self.mode == "append" else {}
        options["split"] = shares_for_append(stored, options["split"], list(source.split_names))
        appending = self._appending(stored)
        if (
            stored
            and (appending or len(options["split"] or ()) > 1)
            and self._key_origin is KeyOrigin.COUNTED
        ):
            notes = self._continue_keys(
                [index for _, index in stored.values()], appending, options, on_conflict
            )
        assigned = self._divided(options["split"])
        if appending and options["split"]:
            siblings = {
                *options["split"],
                *(n for n, (_, index) in stored.items() if SHARES in index.metadata),
            }
            sides = {
                name: np.union1d(held.keys, held.deleted_keys)
                for name, held in appending.stored.items()
                if name in siblings
            }
            assigned = on_stored_sides(source, assigned, appending.keys, sides)
        for name, samples in assigned.items():
            if name and not len(samples) and name not in stored:
                self.say(f"No sample falls in the split {name}, so it is not written.")
        for root in self.roots:
            check_neighbours(
                root, [name for name in assigned if len(assigned[name])], options["split"], self.mode
            )
        self._probe_splits(assigned, options)
        # What belongs to no split that is written is reported with the first.
        unplaced = [
            skip for name, skips in source.broken.items() if name not in self.splits for skip in skips
        ]
        for name, split in self.splits.items():
            split.cut(source, self.probe.changes, notes, source.broken.get(name, []) + unplaced)
            unplaced = []
            split.confirm_finished(self._encoder(split), self.workforce)
            # What an upload stored may have been changed since, and the source is then to have the last word.
            restores = (
                on_conflict == "add" and appending and len(appending.deleted(name, split.samples.indices()))
            )
            overrules = (
                split.finished and (on_conflict == "replace" or restores) and "batch_size" not in options
            )
            if appending and (overrules or not split.finished):
                indices, replaced = appending.new_samples(
                    name, split.samples.indices(), self._encoder(split), on_conflict
                )
                if len(indices) < len(split.samples) or replaced or overrules:
                    split.restrict_to(samples_of(source, indices), replaced, is_whole=on_conflict != "keep")
                    split.cut(source, self.probe.changes, notes, split.plan.broken)
        self._refuse_leaks(options["split"])

    def _refuse_leaks(self, shares: Mapping[str, float] | None) -> None:
        """Refuse to write samples that a split which stays has too."""
        unfinished = [split for split in self.splits.values() if not split.finished]
        roots = self.roots if unfinished else ()
        staying = [own for root in roots for own in staying_splits(root, self.splits, shares, self.mode)]
        for schema in dict.fromkeys(split.found.schema for split in unfinished) if staying else ():
            self._arriving([split for split in unfinished if split.found.schema == schema]).refuse_leaks(
                staying
            )

    def _arriving(self, splits: Sequence[SplitUpload]) -> Arriving:
        """The samples of some splits that have the same columns."""
        from streamkit.write.plan.leaks import Arriving
        from streamkit.write.plan.survey import survey

        encoder = self._encoder(splits[0])
        indices = np.sort(np.concatenate([split.samples.indices() for split in splits]))

        def digests(places: Ints, schema: Schema) -> Hashes:
            return survey(
                self.source, indices[places], encoder.maker, encoder, self.workforce, schema
            ).digests

        has_keys = "key" in encoder.schema.names and self._key_origin is not KeyOrigin.COUNTED
        keys, names = self._keys[indices] if has_keys else None, [split.name for split in splits]
        return Arriving(names, len(indices), encoder.schema, splits[0].plan.metadata, keys, digests)

    def _appending(self, stored: Mapping[str, tuple[Store, Index]]) -> Appending | None:
        """What compares the source with the `stored` splits. None if those have no keys."""
        keyed = {name: own for name, own in stored.items() if "key" in own[1].joined.schema.names}
        if not keyed:
            return None
        from streamkit.write.plan.appending import Appending
        from streamkit.write.plan.stored import StoredSamples

        samples = {name: StoredSamples(*own) for name, own in keyed.items()}
        return Appending(self.source, samples, lambda: self._keys, self.workforce)

    @cached_property
    def _key_origin(self) -> KeyOrigin:
        """Where the stored keys come from: the source, or a transform that returns its own."""
        source, transform = self.source, self._transform
        if transform:
            indices = list(range(min(len(source), _KEYS_PROBED)))
            inputs = list(map(KeyedSample, indices, map(source.key, indices), source.read_many(indices)))
            given = {own_key(one.sample) or one.key for one in inputs}
            outputs = replace(transform, adds_key=False).apply(inputs, source.describe)
            if not {own_key(one.sample) for one in outputs} - {None} <= given:
                return KeyOrigin.SAMPLE
        return source.key_origin()

    @cached_property
    def _keys(self) -> Hashes:
        """For each of the source's samples, the hash of the key that it is stored under."""
        from streamkit.catalog.keys import hash_texts
        from streamkit.write.plan.survey import survey

        keys = hash_texts(self.source.keys())
        if self._key_origin is KeyOrigin.SAMPLE:
            maker = replace(
                self._maker, transform=self._transform and replace(self._transform, adds_key=False)
            )
            found = survey(self.source, np.arange(len(keys)), maker, None, self.workforce)
            indices, firsts = np.unique(found.indices, return_index=True)
            keys[indices] = found.keys[firsts]
        return keys

    def _divided(self, shares: Mapping[str, float] | None) -> dict[str, SplitSamples]:
        needs_samples = len(shares or ()) > 1 and self._key_origin is KeyOrigin.SAMPLE
        return divided(self.source, shares, self._keys if needs_samples else None)

    def _continue_keys(
        self,
        stored: Sequence[Index],
        appending: Appending | None,
        options: dict[str, Any],
        on_conflict: OnConflict,
    ) -> dict[str, Any]:
        """Number made-up keys on from the dataset's, unless it already holds this source.

        Returns the note that records the first number.
        """
        self._probe_splits(self._divided(options["split"]), options)
        splits = list(self.splits.values())
        if any(split.finished for split in splits):
            return {}
        name = fingerprint(*(split.identity for split in splits))
        earlier = {n: first for index in stored for n, first in index.metadata.get(_FIRST_KEYS, {}).items()}
        first = earlier.get(name)
        if first is None and appending and on_conflict != "add":
            first = self._grown_from(appending, sorted({0, *earlier.values()}), self._encoder(splits[0]))
        if first is None:
            first = appending.next_key() if appending else sum(index.history[-1].arrived for index in stored)
        self._first_key = first
        self.source.count_from(first)
        return {_FIRST_KEYS: earlier | {name: first}} if first else {}

    def _grown_from(self, appending: Appending, firsts: Sequence[int], encoder: SampleEncoder) -> int | None:
        """The first key of a source that continues the whole dataset, or its last upload. Else None."""
        candidates = [firsts, firsts[-1:]] if len(firsts) > 1 else [firsts]
        for uploads in candidates:
            self.source.count_from(uploads[0])
            if appending.has_grown(encoder, uploads):
                return uploads[0]
        appending.refuse_recounted(encoder)
        return None

    def _probe_splits(self, assigned: Mapping[str, SplitSamples], options: dict[str, Any]) -> None:
        """Learn each split's columns, and whether an earlier run has finished it."""
        source, chosen = self.source, {name: samples for name, samples in assigned.items() if len(samples)}
        resize = parse_resize(options.get("resize"))
        kinds = {column: rule.kind for column, rule in resize.items() if rule.kind} | options.get("kinds", {})
        asked = Meaning.parse(kinds, options.get("classes"))
        bases = list(filter(None, (self._transaction(name).base for name in chosen)))
        for base in bases:
            source.continue_from(base)
            resize = with_stored_kinds(resize, base)
            self._transform = self._transform and replace(
                self._transform, adds_key="key" in base.schema.names
            )
        has_classes = asked.classes or source.metadata.get("classes") or source.doubted_classes
        neighbours = other_splits(self.roots[0], chosen) if has_classes else []
        doubted = [] if asked.classes else source.doubted_classes
        if doubted and joined(known_classes(bases, neighbours, doubted), doubted)[1]:
            raise ConfigError(
                "The source numbers its classes unlike the dataset, and a function may have changed its "
                "labels. Give the names of the numbers that it returns, as in classes=source.classes."
            )
        transform = self._transform
        self.probe = Probe(
            source, transform, chosen, options["cast"], resize, asked, bases, neighbours, self.skip
        )
        self.splits = {}
        for name, samples in chosen.items():
            transaction = self._transaction(name)
            found = self.probe.findings(name, transaction.base)
            self.splits[name] = SplitUpload(
                name, samples, transaction, found, options, transform, self._first_key
            )

    def report(self, dry_run: bool, part: tuple[int, int]) -> None:
        """Say what was found, and how much of it earlier runs have stored."""
        shown: list[str] = []
        for split in self.splits.values():
            lines = column_lines(split.plan.schema, split.found.shapes | dict.fromkeys(self.source.ragged))
            if lines != shown:
                self.say("Columns:", *lines)
                shown = lines
            size = f"about {format_size(split.size)} in shards of up to {format_size(split.plan.shard_size)}"
            self.say(f"{split.name or 'In all'}: {len(split.samples):,} samples, {size} -> {split.url}")
        self.say(*self.probe.notes)
        for split in self.splits.values():
            split.resume(self.skip)
            self.say(*split.notes)
        if dry_run:
            writes = 2 * sum(len(split.pending(part)) + 1 for split in self.splits.values())
            store = self.source.store
            costs = [
                store.estimate(self.source.reads, 0) if store else None,
                *(s.estimate(0, writes) for s in self.roots),
            ]
            self.say(*filter(None, costs), "This was a dry run, so nothing was written.")

    def write(self, part: tuple[int, int], in_parts: bool) -> None:
        """Run this part's jobs that have no receipt."""
        pending = {split: split.pending(part) for split in self.splits.values()}
        for split in pending:
            split.begin(in_parts)
        encoders = {split.name: self._encoder(split) for split in pending}
        runner = JobRunner(encoders, {split.name: split.sink for split in pending})
        tasks = chain(*(split.tasks(todo, self.workforce.workers) for split, todo in pending.items()))
        total = sum(split.samples.samples_in(n) for split, todo in pending.items() for n in todo)
        count = sum(map(len, pending.values()))
        for job in self.workforce.run("Writing", runner, tasks, count, total):
            self.written += self.splits[job.split].add(job.name, job.receipt)

    def publish(self) -> None:
        splits = list(self.splits.values())
        if any(split.unpublished for split in splits):
            completed = {split: split.completed() for split in splits}
            uploads = {split: upload for split, upload in completed.items() if upload}
            indexes = publish_uploads(self.roots, list(uploads.values()))
            for split, index in zip(uploads, indexes, strict=True):
                split.index = index
        self.published = True
        for split in splits:
            contents = (
                f"{split.index.samples:,} samples in {len(split.index.shards):,} shard(s)"
                if split.index
                else "no samples"
            )
            if split.finished:
                self.say(f"Nothing to do: {split.url} is already finished, with {contents}.")
            else:
                self.say(f"Wrote {split.url}: {contents}.")

    def result(self) -> Conversion:
        samples, skipped = {}, []
        for name, split in self.splits.items():
            samples[name] = split.index.samples if split.index and self.published else len(split.samples)
            skipped += [(skip.key, skip.reason) for skip in split.plan.skipped(split.receipts)]
        return Conversion(samples, self.written, skipped)
