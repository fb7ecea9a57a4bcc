"""One split of an upload: what is there already, the jobs that remain, and its publication."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamkit.errors import ConfigError, DatasetExistsError, StoreError
from streamkit.mds.kinds import UNSETTLED, columns_of_kind
from streamkit.mds.shard import ShardBuilder
from streamkit.reachable import code_of
from streamkit.sources.base import Skip, Source
from streamkit.write.commit.completion import CHECKSUMS, check_mirrored, total_checksum
from streamkit.write.commit.journal import (
    FOLDER,
    CompletedUpload,
    Journal,
    UploadPlan,
    added_schemas,
    dataset_fingerprint,
    fingerprint,
)
from streamkit.write.commit.permission import SHARES
from streamkit.write.commit.transaction import Transaction, current_index, has_upload, occupied
from streamkit.write.encode.samples import Changes, SampleEncoder
from streamkit.write.encode.sink import Receipt, ShardSink, layers_of
from streamkit.write.encode.transform import Transform
from streamkit.write.plan.cuts import SplitSamples, shard_size_for
from streamkit.write.plan.jobs import Job, JobRunner, Task
from streamkit.write.plan.probe import SplitFindings
from streamkit.write.plan.workforce import Workforce

#: A job holds all of its samples before a batch is made of them, so they may take only so many shards.
_MOST_SHRINKING = 8
_CLASS_LISTS = "class_lists"


class SplitUpload:
    """The upload of one split. `first_key` is the number at which made-up keys begin."""

    def __init__(
        self,
        name: str,
        samples: SplitSamples,
        transaction: Transaction,
        found: SplitFindings,
        options: dict[str, Any],
        transform: Transform | None,
        first_key: int,
    ) -> None:
        self.name, self.samples, self.found, self._options = name, samples, found, options
        self._transaction, self._mode, self.stores = transaction, transaction.mode, transaction.stores
        self._transform, self._counted = transform, [first_key] if first_key else []
        self.journal, self.url = Journal(self.stores), self.stores[0].url
        self.index, self.base = transaction.current, transaction.base
        self.identity = fingerprint(options, found.content, samples.version(), *self._counted)
        self.finished = self._mode != "overwrite" and has_upload(self.index, self.identity)
        self.receipts: dict[str, Receipt] = {}
        self.notes: list[str] = []
        self._redone: list[Receipt] = []
        self._kept: dict[str, set[str]] = {}
        self._replaced: list[int] = []

    @property
    def size(self) -> float:
        return self.samples.weight * self.found.ratio

    @property
    def sink(self) -> ShardSink:
        layers = layers_of(self.base) if self.base and self.base.added else ()
        return ShardSink(self.stores, layers, self._options["compression"], size_limit=self.plan.shard_size)

    def cut(self, source: Source, changes: Changes, notes: dict[str, Any], broken: list[Skip]) -> None:
        """Make the plan, which has these `notes` for the index. Nothing is written."""
        options, found = self._options, self.found
        notes = notes | self._recognise_classes(source.metadata.get("classes"))
        self._earlier = earlier = self.journal.load_plan()
        if earlier and not self.finished and earlier.options != options:
            self._refuse_other_options(earlier, options)
            earlier = None
        shard_size = options["shard_size"] or (earlier.shard_size if earlier else shard_size_for(self.size))
        room = max(1, shard_size - ShardBuilder(found.schema).size)
        self.samples.is_slow = is_batched = "batch_size" in options
        ratio = max(found.ratio, 1 / _MOST_SHRINKING) if is_batched else found.ratio
        starts = earlier.starts if earlier else ()
        versions = self.samples.cut(ratio, room, options["shuffle"], starts) if len(self.samples) else []
        resizer, casts, meaning_notes = changes.resizer, changes.casts, changes.conformer.meaning.notes
        made = {
            "split": self.name,
            "casts": casts.rules,
            "resize": resizer.recorded,
            "classes": meaning_notes.get("classes"),
        }
        metadata = {name: note for name, note in source.metadata.items() if name != "classes"} | {
            name: note for name, note in made.items() if note
        }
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
            *added_schemas(self.base),
            *self._counted,
        )
        if earlier and changes.conformer.has_work and "kinds" in meaning_notes:
            # The jobs that an earlier release has done did not ask which way up their photos were annotated.
            for column in columns_of_kind(changes.conformer.meaning.kinds, "photo"):
                if earlier.metadata.get("kinds", {column: str(UNSETTLED)}).get(column) == str(UNSETTLED):
                    meaning_notes["kinds"][column] = str(UNSETTLED)
        # Only now, so that the jobs of a release that had no kinds keep their names.
        metadata |= meaning_notes | notes
        if len(options["split"] or ()) > 1:
            metadata[SHARES] = options["split"]
        self.plan = UploadPlan(
            identity=self.identity,
            options=options,
            mode=self._mode,
            mirrors=len(self.stores) - 1,
            schema=found.schema,
            shard_size=shard_size,
            starts=list(self.samples.starts),
            jobs=_made_unique([fingerprint(shared, shard_size, version) for version in versions]),
            ragged=list(source.ragged),
            metadata=metadata,
            broken=broken,
            planned_on=dataset_fingerprint(self.index),
            replaced=self._replaced,
        )

    def confirm_finished(self, encoder: SampleEncoder, workforce: Workforce) -> None:
        """Where only a few samples said that the upload is finished, make all of them, and compare."""
        if not (self.finished and self.found.content and self.index):
            return
        runner = JobRunner({self.name: encoder}, {self.name: replace(self.sink, stores=())})
        recorded = self.index.metadata.get(CHECKSUMS, {}).get(self.identity)
        numbers = range(len(self.plan.jobs))
        tasks = self.tasks(numbers, workforce.workers)
        finished = workforce.run("Checking", runner, tasks, len(numbers), len(self.samples))
        receipts = [job.receipt for job in finished]
        # Release 0.2 recorded no checksum, but the same samples give the same shards.
        headers = {shard.header_hash for receipt in receipts for shard in receipt.shards}
        checksum, stored = total_checksum(receipts), {shard.header_hash for shard in self.index.all_shards}
        is_unchanged = checksum == recorded if recorded else headers <= stored
        if not is_unchanged:
            self.identity = self.plan.identity = fingerprint(self.identity, checksum)
            self.finished = has_upload(self.index, self.identity)

    def restrict_to(self, samples: SplitSamples, replaced: list[int], is_whole: bool) -> None:
        """Write only those samples. `cut` must follow.

        `is_whole` says that the dataset has the others just as the source does.
        """
        passed = len(self.samples) - len(samples)
        if passed:
            self.notes.append(
                f"{passed:,} sample(s) for {self.url} are stored or deleted, and are passed over."
            )
        # A checksum of these alone must not be taken for one of all, nor this upload for an earlier one.
        if self.found.content or self.finished or not is_whole:
            self.identity = fingerprint(self.identity, dataset_fingerprint(self.index))
        self.samples, self._replaced, self.finished = samples, replaced, not len(samples)

    def _recognise_classes(self, classes: Any) -> dict[str, Any]:
        """Count the same files with another list of classes as another upload.

        Returns the note that records this upload's list.
        """
        if not classes:
            return {}
        own, recorded = fingerprint(classes), self.index.metadata.get(_CLASS_LISTS, {}) if self.index else {}
        if self.finished and recorded.get(self.identity, own) != own:
            self.identity = fingerprint(self.identity, own)
            self.finished = has_upload(self.index, self.identity)
        return {_CLASS_LISTS: (recorded if self.base else {}) | {self.identity: own}}

    def _refuse_other_options(self, earlier: UploadPlan, options: Mapping[str, Any]) -> None:
        abandoned = earlier.superseded or has_upload(self.index, earlier.identity)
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
        self._transaction.check_writable()
        if self._mode != "overwrite":
            for mirror in self.stores[1:]:
                theirs = current_index(mirror)
                if theirs not in (None, self.base) and not has_upload(theirs, self.plan.identity):
                    raise occupied(mirror)
        found = self.journal.load_receipts() if self._earlier else {}
        usable = {job: receipt for job, receipt in found.items() if skip or not receipt.skipped}
        stored = self.journal.still_stored(usable, self.plan.jobs)
        self._kept = {job: {shard.stored.name for shard in receipt.shards} for job, receipt in stored.items()}
        # A job whose source may have changed is done again, and stores only the shards that differ.
        self.receipts = {
            job: stored[job]
            for number, job in enumerate(self.plan.jobs)
            if job in stored and stored[job].witness in (None, self._witness(number))
        }
        self._redone = [receipt for job, receipt in found.items() if job not in self.receipts]
        if self._earlier and self._earlier.identity != self.plan.identity:
            self.notes.append(f"The source or options of {self.url} have changed; what they touch is redone.")
        if self.receipts:
            kept = sum(len(receipt.shards) for receipt in self.receipts.values())
            self.notes.append(f"Resuming {self.url}: {kept:,} finished shard(s) are kept.")

    def _witness(self, number: int) -> str | None:
        """What can be seen of the source and the transform for a job. None if it has versions."""
        if not self.found.content:
            return None
        return fingerprint(
            self.samples.witness(number), self._transform and code_of(self._transform.function)
        )

    def add(self, job: str, receipt: Receipt) -> int:
        """Note a finished job. Gives the number of files that it wrote."""
        self.receipts[job] = receipt
        return sum(shard.stored.name not in self._kept.get(job, ()) for shard in receipt.shards)

    def pending(self, part: tuple[int, int]) -> list[int]:
        """The numbers of this `part`'s jobs that have no receipt."""
        jobs = [] if self.finished else self.plan.jobs
        ours = (n for n in range(len(jobs)) if self.samples.part_of(n, part[1]) == part[0])
        return [n for n in ours if jobs[n] not in self.receipts]

    def begin(self, in_parts: bool) -> None:
        """Put the plan in the journal."""
        self.plan.in_parts = in_parts
        if self.finished:
            return
        on_file = self.journal.load_plan()
        if on_file != self.plan:
            self._refuse_to_drop_parts(on_file)
            self.journal.save_plan(self.plan)

    def _refuse_to_drop_parts(self, other: UploadPlan | None) -> None:
        """Refuse to replace the plan of `other` parts that wait for their `merge`.

        A job in common shows that both plans are of one source.
        """
        if other is None or other.superseded or not other.in_parts or self._mode == "overwrite":
            return
        unrelated = other.identity != self.plan.identity and set(other.jobs).isdisjoint(self.plan.jobs)
        replacing = other.mode == "overwrite" and self.index is not None
        if replacing or (unrelated and not has_upload(self.index, other.identity)):
            raise ConfigError(
                f"{self.url} holds the parts of another upload, or of this one before all of its files "
                f"changed. Publish them first with `streamkit merge`, or delete its {FOLDER} folder."
            )

    def check_plan_on_file(self) -> None:
        """Raise if another upload has replaced the plan, which `merge` must find."""
        on_file, identity = self.journal.load_plan(), self.plan.identity
        waiting = on_file is not None and (on_file.identity, on_file.mode) == (identity, self._mode)
        if not waiting and not self.finished and not has_upload(current_index(self.stores[0]), identity):
            raise StoreError(
                f"Another upload to {self.url} has replaced the plan of this one. Let it finish, and then "
                "run these parts again."
            )

    def tasks(self, numbers: Sequence[int], workers: int) -> Iterator[Task]:
        first = len(self.base.shards) if self.base else 0
        jobs = {
            n: Job(
                self.name,
                self.plan.jobs[n],
                first + n,
                witness=self._witness(n),
                kept=self._kept.get(self.plan.jobs[n], ()),
            )
            for n in numbers
        }
        return self.samples.tasks(jobs, workers)

    @property
    def unpublished(self) -> bool:
        """Whether there is an index to write, or a journal that an earlier run did not get to remove."""
        return not self.finished or bool(self._earlier and has_upload(self.index, self._earlier.identity))

    def completed(self) -> CompletedUpload | None:
        """What remains to be published. None if the dataset has all samples and no journal is left."""
        plan = self._earlier if self.finished and self._earlier and self.unpublished else self.plan
        if self.finished and not has_upload(self.index, plan.identity):
            return None
        return CompletedUpload(self.name, self._transaction, plan, self.receipts, self._redone)


def _made_unique(names: Sequence[str]) -> list[str]:
    """Rename jobs whose names are equal, as those of one sample may be, so that none share a receipt."""
    counts = Counter(names)
    return [name if counts[name] == 1 else fingerprint(name, number) for number, name in enumerate(names)]
