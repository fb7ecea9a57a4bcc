"""What an unfinished upload keeps at its destination: its plan, and a receipt for each finished job."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from streamkit.errors import DataError, NotFoundError, StateError
from streamkit.mds.hashes import OWN_HASH, digest
from streamkit.mds.index import CATALOG_NAME, Index
from streamkit.mds.schema import Field, Schema
from streamkit.mds.shard import ShardInfo
from streamkit.sources.base import Skip
from streamkit.stores import Store
from streamkit.stores.faults import ForbiddenError
from streamkit.threads import threaded
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.transaction import Mode, Transaction, delete_files, listed_files
from streamkit.write.encode.sink import Receipt

if TYPE_CHECKING:
    import pyarrow as pa


T = TypeVar("T")

JOURNAL_VERSION = 1
FOLDER = ".upload"
PLAN_NAME = "plan.json"
LEFTOVER = re.compile(r"\.(shard|catalog|ledger|index)\..*\.[0-9a-f]{8}\.partial")


def fingerprint(*values: object) -> str:
    """A short hash of bytes and JSON values. Jobs and uploads are named by it."""
    parts = (v if isinstance(v, bytes) else json.dumps(v, sort_keys=True).encode() for v in values)
    return digest(OWN_HASH, parts)


def dataset_fingerprint(index: Index | None) -> str:
    """A fingerprint of a dataset's shards, notes and added columns. Empty if there is no dataset."""
    return fingerprint(index.fingerprint, index.metadata, *added_schemas(index)) if index else ""


def added_schemas(index: Index | None) -> list[Any]:
    """The schemas of the added columns, which an append must keep to."""
    return [column.schema.root.to_json() for column in index.added.values()] if index else []


@dataclass
class UploadPlan:
    """The jobs of one split's upload, and enough else to publish it without its source."""

    identity: str  # of the samples and the options
    options: dict[str, Any]
    mode: Mode
    mirrors: int
    schema: Schema
    shard_size: int
    starts: list[int]
    jobs: list[str]
    ragged: Sequence[str]
    metadata: dict[str, Any]
    broken: list[Skip]
    #: The `dataset_fingerprint` at the time of planning. Release 0.1 did not record it.
    planned_on: str | None = None
    #: Whether it is run with `part`, and so waits here for `merge`.
    in_parts: bool = False
    #: Whether another writer published first. Its shards wait for a rerun, but it blocks no other upload.
    superseded: bool = False
    #: The rows of the dataset that its samples take the place of.
    replaced: list[int] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        body = {**vars(self), "schema": [self.schema.root.to_json(), self.schema.names]}
        body["lost"] = body.pop("superseded")
        return body

    @staticmethod
    def from_json(body: dict[str, Any]) -> UploadPlan:
        root, names = body["schema"]
        schema, broken = Schema(Field.from_json(root), tuple(names)), [Skip(*s) for s in body["broken"]]
        body.update(schema=schema, broken=broken, superseded=body.pop("lost", False))
        return UploadPlan(**body)

    def skipped(self, receipts: Mapping[str, Receipt]) -> list[Skip]:
        """The samples that are left out so far."""
        return [
            *self.broken,
            *(skip for job in self.jobs if job in receipts for skip in receipts[job].skipped),
        ]


class Journal:
    """The `.upload` folder of one dataset. It lies in the first store; the others are mirrors."""

    def __init__(self, stores: Sequence[Store], folder: str = FOLDER) -> None:
        self.stores = stores
        self._folder = stores[0].child(folder)

    def save_plan(self, plan: UploadPlan) -> None:
        self._save(PLAN_NAME, plan.to_json())

    def load_plan(self) -> UploadPlan | None:
        return self._load(PLAN_NAME, UploadPlan.from_json)

    def mark_superseded(self, identity: str) -> None:
        plan = self.load_plan()
        if plan and plan.identity == identity:
            self.save_plan(replace(plan, superseded=True))

    def save_receipt(self, job: str, receipt: Receipt, schema: Schema) -> Receipt:
        """Record a finished job. Returns the receipt without its catalog rows, to spare memory."""
        self._save(f"{job}.json", receipt.to_json(schema))
        return replace(receipt, rows=[])

    def rows(self, jobs: Sequence[str]) -> Iterator[list[pa.Table] | None]:
        """For each job, the catalog's rows of its shards. None if release 0.1 wrote it, or it is gone."""
        from streamkit.catalog.file import unpack

        def parse(body: dict[str, Any]) -> list[pa.Table]:
            return [unpack(base64.b64decode(packed)) for packed in body["rows"]]

        # A shard's rows can be as large as the shard, and on a disk there is no wait to hide.
        return threaded(lambda job: self._load(f"{job}.json", parse), jobs, 2 if self._folder.folder else 8)

    def load_receipts(self, known: Collection[str] = ()) -> dict[str, Receipt]:
        """Every job's receipt but those `known`."""
        names = (re.fullmatch(r"([0-9a-f]{16})\.json", name) for name in self._names())
        jobs = [match[1] for match in names if match and match[1] not in known]
        loaded = threaded(lambda job: self._load(f"{job}.json", Receipt.from_json), jobs)
        return {job: receipt for job, receipt in zip(jobs, list(loaded), strict=True) if receipt}

    def still_stored(self, found: Mapping[str, Receipt], jobs: Iterable[str]) -> dict[str, Receipt]:
        """The receipts `found` for these `jobs` whose shards are in every store."""
        receipts = {job: found[job] for job in jobs if job in found}
        if not receipts:
            return {}
        for store in self.stores:
            try:
                there = {(entry.name, entry.size) for entry in store.entries(recursive=False)}
            except ForbiddenError:  # it may not be listed, so ask for each
                files = [shard.stored for receipt in receipts.values() for shard in receipt.shards]
                present = threaded(store.exists, [file.name for file in files])
                there = {file[:2] for file, exists in zip(files, present, strict=True) if exists}
            receipts = {j: r for j, r in receipts.items() if all(s.stored[:2] in there for s in r.shards)}
        return receipts

    def clear(self, upload: CompletedUpload, index: Index, lock: PublishLock) -> None:
        """Remove what `upload` no longer needs now that `index` is published, unlisted shards too."""
        plan = self.load_plan()
        ours = upload.plan
        if plan and (plan.identity != ours.identity or (plan.in_parts and plan.mode != ours.mode)):
            # Another upload's, which may still be running.
            own = upload.receipts.keys() - plan.jobs
            list(threaded(self._folder.delete, [f"{job}.json" for job in own]))
            return
        receipts = [*self.load_receipts(upload.receipts).values(), *upload.receipts.values(), *upload.redone]
        self.remove(receipts, index, lock)

    def remove(self, receipts: Sequence[Receipt], index: Index, lock: PublishLock) -> None:
        """Delete the journal, and those of the `receipts`' shards that `index` does not list."""
        written = {shard.stored.name for receipt in receipts for shard in receipt.shards}
        for store in self.stores:
            there = []
            with suppress(ForbiddenError):
                there = [entry.name for entry in store.entries(recursive=False)]
            delete_files(
                store, written.union(filter(CATALOG_NAME.fullmatch, there)) - listed_files(index), lock
            )
            if store.folder:
                for name in filter(LEFTOVER.fullmatch, there):
                    store.delete(name)
        names = set(self._names()) - {PLAN_NAME}
        self._folder.delete(PLAN_NAME)
        list(threaded(self._folder.delete, names))
        if self._folder.folder:
            with suppress(OSError):
                self._folder.folder.rmdir()

    def _names(self) -> list[str]:
        try:
            return [entry.name for entry in self._folder.entries(recursive=False)]
        except ForbiddenError:  # it may not be listed, but the plan says what to look for
            plan = self.load_plan()
            return [f"{job}.json" for job in plan.jobs] if plan else []

    def _save(self, name: str, body: dict[str, Any]) -> None:
        body = json.loads(json.dumps(body))
        document = {"version": JOURNAL_VERSION, "checksum": fingerprint(body), **body}
        self._folder.write(name, json.dumps(document).encode())

    def _load(self, name: str, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """Read and `parse` a file. None if it is missing or damaged, so that its work is done again."""
        try:
            with self._folder.looking_for(name):
                body = json.loads(self._folder.read(name))
            version = body.pop("version")
            if version != JOURNAL_VERSION:
                raise StateError(
                    f"{self._folder.url_of(name)} has format version {version!r}: another release of "
                    "streamkit began this upload. Finish it with that release, or delete "
                    f"{self._folder.url} to start over."
                )
            return parse(body) if body.pop("checksum") == fingerprint(body) else None
        except StateError:
            raise
        except (NotFoundError, DataError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None


@dataclass
class CompletedUpload:
    """One split whose jobs are all done, and that only remains to be published."""

    name: str
    transaction: Transaction
    plan: UploadPlan
    receipts: Mapping[str, Receipt]
    #: Receipts of earlier runs that were of no use, and whose shards are to be deleted.
    redone: Sequence[Receipt] = ()

    @property
    def shards(self) -> tuple[ShardInfo, ...]:
        """In the plan's order. A split that was published earlier has none."""
        done = (self.receipts[job] for job in self.plan.jobs if job in self.receipts)
        return tuple(shard for receipt in done for shard in receipt.shards)
