"""The steps of an upload: plan each split's jobs, run those that the journal lacks, and publish."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from streamkit.errors import ConfigError, DatasetExistsError, SampleError, StoreError
from streamkit.mds.classes import joined, parse_classes
from streamkit.mds.kinds import UNSETTLED, columns_of_kind, parse_kinds
from streamkit.mds.meaning import Meaning
from streamkit.mds.shard import ShardBuilder
from streamkit.progress import Bar, say
from streamkit.sources.base import Skip, Source
from streamkit.sources.chunks import ChunkedSource
from streamkit.sources.files.names import printable
from streamkit.stores import Store
from streamkit.units import format_size
from streamkit.write.completion import check_mirrored, publish_uploads
from streamkit.write.describe import column_lines
from streamkit.write.jobs import Job, JobRunner, SplitOutput, Task, run_jobs
from streamkit.write.journal import (
    FOLDER,
    CompletedUpload,
    Journal,
    Receipt,
    UploadPlan,
    fingerprint,
    layout_of,
    version_of,
)
from streamkit.write.kinds import known_classes
from streamkit.write.layers import layers_of, with_remedy
from streamkit.write.neighbours import SHARES, check_neighbours, other_splits
from streamkit.write.planning import SplitSamples, has_versions, indexed_splits, shard_size_for
from streamkit.write.pools import pooled_splits
from streamkit.write.probe import Probe
from streamkit.write.publish import Destination, Mode, current_index, holds, occupied
from streamkit.write.resize import continued, parse_resize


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
        self, source: Source, roots: Sequence[Store], mode: Mode, skip: bool, progress: bool, in_parts: bool
    ) -> None:
        self.source, self.roots, self.mode, self.skip, self.progress = source, roots, mode, skip, progress
        self.splits: dict[str, SplitUpload] = {}
        self.in_parts = in_parts
        self.written = 0
        self.published = False

    def say(self, *lines: str) -> None:
        if self.progress and lines:
            say(*lines)

    def prepare(self, options: dict[str, Any]) -> None:
        """Divide the samples among the splits, learn their columns, and plan each split's jobs."""
        source = self.source
        notes = [*source.notes, *(source.listing.left_out if source.listing else ())]
        self.say(f"Found {source.description}.", *(f"  {printable(note)}" for note in notes))
        broken = [skip for skips in source.broken.values() for skip in skips]
        if broken and not self.skip:
            more = f" {len(broken) - 1:,} more sample(s) are like it." if len(broken) > 1 else ""
            raise SampleError(broken[0].reason + more)
        shares = options["split"]
        assigned = (
            pooled_splits(source, shares)
            if isinstance(source, ChunkedSource)
            else indexed_splits(source, shares)
        )
        for name, samples in assigned.items():
            if len(samples):
                self.splits[name] = SplitUpload(name, samples, self.roots, self.mode)
            elif name:
                self.say(f"No sample falls in the split {name}, so it is not written.")
        if not self.splits:
            cause = (
                f"The first that was skipped: {broken[0].reason}" if broken else "Check that it is not empty."
            )
            raise ConfigError(f"The source has no samples, so no dataset was made. {cause}")
        for root in self.roots:
            check_neighbours(root, self.splits, options["split"], self.mode == "overwrite")
        resize = parse_resize(options.get("resize"))
        kinds = {column: rule.kind for column, rule in resize.items() if rule.kind} | options.get("kinds", {})
        asked = Meaning(parse_kinds(kinds), parse_classes(options.get("classes")))
        bases = [split.base for split in self.splits.values() if split.base]
        for base in bases:
            source.continue_from(base)
            resize = continued(resize, base)
        chosen = {name: split.samples for name, split in self.splits.items()}
        has_classes = asked.classes or source.metadata.get("classes") or source.doubted_classes
        neighbours = other_splits(self.roots[0], self.splits) if has_classes else []
        doubted = [] if asked.classes else source.doubted_classes
        if doubted and joined(known_classes(bases, neighbours, doubted), doubted)[1]:
            raise ConfigError(
                "The source numbers its classes unlike the dataset, and a function may have changed its "
                "labels. Give the names of the numbers that it returns, as in classes=source.classes."
            )
        self.probe = Probe(source, chosen, options["cast"], resize, asked, bases, neighbours, self.skip)
        # What belongs to no split that is written is reported with the first.
        unplaced = [
            skip for name, skips in source.broken.items() if name not in self.splits for skip in skips
        ]
        for name, split in self.splits.items():
            split.prepare(source, self.probe, options, source.broken.get(name, []) + unplaced)
            unplaced = []

    def report(self, dry_run: bool, part: tuple[int, int]) -> None:
        """Say what was found, and how much of it earlier runs have stored."""
        shown: list[str] = []
        for split in self.splits.values():
            lines = column_lines(split.plan.schema, split.found.shapes | dict.fromkeys(self.source.ragged))
            if lines != shown:
                self.say("Columns:", *(shown := lines))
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

    def write(
        self, compression: str | None, workers: int, scheduler: str | None, part: tuple[int, int]
    ) -> None:
        """Run this part's jobs that have no receipt."""
        pending = {split: split.pending(part) for split in self.splits.values()}
        outputs = {name: split.begin(self.in_parts) for name, split in self.splits.items()}
        if not (count := sum(map(len, pending.values()))):
            return
        runner = JobRunner(self.source.worker_reader(), self.probe.changes, outputs, compression, self.skip)
        tasks = chain(*(split.tasks(todo, workers) for split, todo in pending.items()))
        total = sum(split.samples.samples_in(n) for split, todo in pending.items() for n in todo)
        with (
            Bar(desc="Writing", total=total, unit=" samples", delay=1, disable=not self.progress) as bar,
            closing(run_jobs(runner, tasks, min(workers, count), scheduler)) as results,
        ):
            for name, job, samples, receipt in results:
                self.splits[name].receipts[job] = receipt
                self.written += len(receipt.shards)
                bar.update(samples)

    def publish(self) -> None:
        splits = list(self.splits.values())
        if any(split.unpublished for split in splits):
            indexes = publish_uploads(self.roots, [split.completed() for split in splits])
            for split, index in zip(splits, indexes, strict=True):
                split.index = index
        self.published = True
        for split in splits:
            assert split.index is not None
            holds = f"{split.index.samples:,} samples in {len(split.index.shards):,} shard(s)"
            if not split.finished:
                self.say(f"Wrote {split.url}: {holds}.")
            elif has_versions(self.source):
                self.say(f"Nothing to do: {split.url} is already finished, with {holds}.")
            else:
                self.say(
                    f"Nothing to do: {split.url} is already finished, judging by the source's length and a "
                    "spread of its samples. mode='overwrite' writes it again."
                )

    def result(self) -> Conversion:
        samples, skipped = {}, []
        for name, split in self.splits.items():
            samples[name] = split.index.samples if split.index and self.published else len(split.samples)
            skipped += [(skip.key, skip.reason) for skip in split.plan.skipped(split.receipts)]
        return Conversion(samples, self.written, skipped)


class SplitUpload:
    """One split of an upload: what is there already, the jobs that remain, and its publication."""

    def __init__(self, name: str, samples: SplitSamples, roots: Sequence[Store], mode: Mode) -> None:
        self.name, self.samples, self._mode = name, samples, mode
        self.stores = [root.child(name) for root in roots]
        self.journal = Journal(self.stores)
        self.url = self.stores[0].url
        # The one look at the dataset: all that is decided from it holds only while it stays the same.
        self._destination = Destination(self.stores, mode)
        self.index, self.base = self._destination.current, self._destination.base
        self.receipts: dict[str, Receipt] = {}
        self.notes: list[str] = []
        self._redone: list[Receipt] = []

    def prepare(self, source: Source, probe: Probe, options: dict[str, Any], broken: list[Skip]) -> None:
        """Make the plan, and find how much of it is done. Nothing is written."""
        try:
            self.found = found = probe.findings(self.name, self.base.joined.schema if self.base else None)
        except SampleError as error:
            if (better := with_remedy(error, self.base)) is error:
                raise
            raise ConfigError(str(better)) from None
        self.size = self.samples.weight * found.ratio
        identity = fingerprint(options, found.content, self.samples.version())
        self.finished = self._mode != "overwrite" and holds(self.index, identity)
        self._earlier = earlier = self.journal.load_plan()
        if earlier and not self.finished and earlier.options != options:
            self._refuse_other_options(earlier, options)
            earlier = None
        shard_size = options["shard_size"] or (earlier.shard_size if earlier else shard_size_for(self.size))
        room = max(1, shard_size - ShardBuilder(found.schema).size)
        starts = earlier.starts if earlier else ()
        versions = self.samples.cut(found.ratio, room, options["shuffle"], starts)
        resizer, casts, meant = (
            probe.changes.resizer,
            probe.changes.casts,
            probe.changes.conformer.meaning.notes,
        )
        notes = {
            "split": self.name,
            "casts": casts.rules,
            "resize": resizer.recorded,
            "classes": meant.get("classes"),
        }
        metadata = dict(source.metadata) | {name: note for name, note in notes.items() if note}
        if self.base and fingerprint(self.base.metadata.get("casts", {})) != fingerprint(casts.rules):
            raise ConfigError(
                f"{self.url} has other casts or scales ({self.base.metadata.get('casts')}). "
                "Append with the same --cast, or write a new dataset."
            )
        if self.base:
            resizer.check_append(self.base, self.url)
        shared = fingerprint(
            options,
            found.content,
            found.schema.root.to_json(),
            metadata,
            source.learned,
            *layout_of(self.base),
        )
        if earlier and probe.changes.conformer.has_work and "kinds" in meant:
            # The jobs that an earlier release has done did not ask which way up their photos were annotated.
            for column in columns_of_kind(probe.changes.conformer.meaning.kinds, "photo"):
                if earlier.metadata.get("kinds", {column: str(UNSETTLED)}).get(column) == str(UNSETTLED):
                    meant["kinds"][column] = str(UNSETTLED)
        metadata |= meant  # only now, so that the jobs of a release that had no kinds keep their names
        if len(options["split"] or ()) > 1:
            metadata[SHARES] = options["split"]
        self.plan = UploadPlan(
            identity=identity,
            options=options,
            mode=self._mode,
            mirrors=len(self.stores) - 1,
            schema=found.schema,
            shard_size=shard_size,
            starts=list(self.samples.starts),
            jobs=[fingerprint(shared, shard_size, version) for version in versions],
            ragged=list(source.ragged),
            metadata=metadata,
            broken=broken,
            planned_on=version_of(self.index),
        )

    def _refuse_other_options(self, earlier: UploadPlan, options: Mapping[str, Any]) -> None:
        abandoned = earlier.lost or holds(self.index, earlier.identity)
        if self._mode != "overwrite" and not abandoned:
            name = next(
                name
                for name in {**options, **earlier.options}
                if options.get(name) != earlier.options.get(name)
            )
            raise ConfigError(
                f"The unfinished upload in {self.url} began with {name}={earlier.options.get(name)!r}, not "
                f"{options.get(name)!r}. If it is still running, wait for it. If not, use the same options "
                f"to finish it; to start over, add --overwrite or delete its {FOLDER} folder."
            )

    def resume(self, skip: bool) -> None:
        """Take over what earlier runs finished."""
        if self.finished:
            check_mirrored(self.stores, self.index)
            return
        if self._mode == "create" and self.index and "uploads" in self.index.metadata:
            raise DatasetExistsError(
                f"{self.url} already holds a dataset, and the source or the options have changed since it "
                "was written. Replace it (--overwrite, mode='overwrite'), add to it (--append, "
                "mode='append'), or choose another place."
            )
        self._destination.check_writable()
        for mirror in () if self._mode == "overwrite" else self.stores[1:]:
            theirs = current_index(mirror)
            if theirs not in (None, self.base) and not holds(theirs, self.plan.identity):
                raise occupied(mirror)
        found = self.journal.load_receipts() if self._earlier else {}
        usable = {
            job: found[job] for job in self.plan.jobs if job in found and (skip or not found[job].skipped)
        }
        self.receipts = self.journal.still_stored(usable)
        self._redone = [receipt for job, receipt in found.items() if job not in self.receipts]
        if self._earlier and self._earlier.identity != self.plan.identity:
            self.notes.append(f"The source or options of {self.url} have changed; what they touch is redone.")
        if self.receipts:
            kept = sum(len(receipt.shards) for receipt in self.receipts.values())
            self.notes.append(f"Resuming {self.url}: {kept:,} finished shard(s) are kept.")

    def pending(self, part: tuple[int, int]) -> list[int]:
        jobs = [] if self.finished else self.plan.jobs
        ours = (n for n in range(len(jobs)) if self.samples.part_of(n, part[1]) == part[0])
        return [n for n in ours if jobs[n] not in self.receipts]

    def begin(self, in_parts: bool) -> SplitOutput:
        """Put the plan in the journal."""
        self.plan.in_parts = in_parts
        if not self.finished and (on_file := self.journal.load_plan()) != self.plan:
            self._refuse_to_drop_parts(on_file)
            self.journal.save_plan(self.plan)
        return SplitOutput(self.stores, self.plan.schema, self.plan.shard_size, layers_of(self.base))

    def _refuse_to_drop_parts(self, other: UploadPlan | None) -> None:
        """Without its plan, their `merge` would find nothing to do. A job in common shows one source."""
        if other is None or other.lost or not other.in_parts or self._mode == "overwrite":
            return
        unrelated = other.identity != self.plan.identity and set(other.jobs).isdisjoint(self.plan.jobs)
        replacing = other.mode == "overwrite" and self.index is not None
        if replacing or (unrelated and not holds(self.index, other.identity)):
            raise ConfigError(
                f"{self.url} holds the parts of another upload, or of this one before all of its files "
                f"changed. Publish them first with `streamkit merge`, or delete its {FOLDER} folder."
            )

    def check_plan_on_file(self) -> None:
        """A part is done only if `merge` will find its plan, which a rival may have replaced."""
        on_file, identity = self.journal.load_plan(), self.plan.identity
        waiting = on_file is not None and (on_file.identity, on_file.mode) == (identity, self._mode)
        if not waiting and not holds(current_index(self.stores[0]), identity):
            raise StoreError(
                f"Another upload to {self.url} has replaced the plan of this one. Let it finish, and then "
                "run these parts again."
            )

    def tasks(self, numbers: Sequence[int], workers: int) -> Iterator[Task]:
        first = len(self.base.shards) if self.base else 0
        return self.samples.tasks({n: Job(self.name, self.plan.jobs[n], first + n) for n in numbers}, workers)

    @property
    def unpublished(self) -> bool:
        """Whether there is an index to write, or a journal that an earlier run did not get to remove."""
        return not self.finished or (
            self._earlier is not None and self._earlier.identity == self.plan.identity
        )

    def completed(self) -> CompletedUpload:
        return CompletedUpload(self.name, self._destination, self.plan, self.receipts, self._redone)
