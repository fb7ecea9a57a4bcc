"""The end of an upload: its receipts become the dataset, unless another writer has come first."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from streamkit.errors import ConfigError, OvertakenError, SampleError, StreamkitWarning
from streamkit.mds.classes import joined, parse_classes
from streamkit.mds.index import Index
from streamkit.mds.schema import Shapes, merge_shapes
from streamkit.sources.base import Skip
from streamkit.sources.files.listing import REPORT_NAME
from streamkit.sources.kinds import known_classes
from streamkit.stores import Store
from streamkit.write.commit.catalogs import continued_catalog
from streamkit.write.commit.journal import CompletedUpload, Journal, added_schemas, dataset_fingerprint
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.permission import neighbour_notes, other_splits
from streamkit.write.commit.transaction import Transaction, appended, current_index, has_upload
from streamkit.write.encode.sink import Receipt

if TYPE_CHECKING:
    from streamkit.catalog.file import CatalogBuilder
    from streamkit.write.commit.revision import Edits

#: In the metadata: by upload, a checksum of the samples of a source that has no versions.
CHECKSUMS = "checksums"


def publish_uploads(roots: Sequence[Store], uploads: Sequence[CompletedUpload]) -> list[Index]:
    """Publish the splits of one upload under one lock, or none if another writer has changed any."""
    # Before the lock, which must be held briefly.
    edits = [_replacing(upload) for upload in uploads]
    with PublishLock([*roots, *(store for upload in uploads for store in upload.transaction.stores)]) as lock:
        try:
            _check_neighbours_again(roots, uploads)
            found = [_published_already(upload) for upload in uploads]
            _check_classes_again(roots[0], [] if all(found) else uploads)
            indexes = [
                index or _publish(upload, own, lock)
                for upload, own, index in zip(uploads, edits, found, strict=True)
            ]
        except (ConfigError, OvertakenError):
            for upload in uploads:
                Journal(upload.transaction.stores).mark_superseded(upload.plan.identity)
            raise
        # Only now, so that a run cut short between two splits finds the receipts of both.
        for upload, own, index in zip(uploads, edits, indexes, strict=True):
            Journal(upload.transaction.stores).clear(upload, index, lock)
            if own:
                own.clear(index, lock)
    return indexes


def _replacing(upload: CompletedUpload) -> Edits | None:
    """Rewrite the shards that hold the samples which the upload's take the place of."""
    if not upload.plan.replaced or upload.plan.planned_on != dataset_fingerprint(upload.transaction.base):
        return None
    from streamkit.write.commit.revision import Edits

    return Edits.deleting(upload.transaction, np.array(upload.plan.replaced)).write()


def check_mirrored(stores: Sequence[Store], index: Index | None) -> None:
    """Refuse to call an upload finished while a mirror lacks it."""
    for mirror in stores[1:]:
        if current_index(mirror) != index:
            raise ConfigError(
                f"{stores[0].url} is finished, but the mirror {mirror.url} lacks it. Copy it there with "
                "`streamkit mirror`."
            )


def _check_neighbours_again(roots: Sequence[Store], uploads: Sequence[CompletedUpload]) -> None:
    # `merge` also finds uploads that were made straight to a subfolder, which are no splits of the root.
    splits = {each.name: each.plan for each in uploads if each.name == each.plan.metadata.get("split", "")}
    if splits:
        plan = next(iter(splits.values()))
        for root in roots:
            neighbour_notes(root, splits, plan.options["split"], plan.mode)


def _check_classes_again(root: Store, uploads: Sequence[CompletedUpload]) -> None:
    """Refuse class numbers that clash with a split which was published in the meantime."""
    classes = parse_classes(uploads[0].plan.metadata.get("classes")) if uploads else []
    if classes:
        bases = [each.transaction.base for each in uploads if each.transaction.base]
        others = other_splits(root, [each.name for each in uploads])
        if joined(known_classes(bases, others, classes), classes)[1]:
            raise OvertakenError(
                f"Another split was published to {root.url} in the meantime, with other numbers for the "
                "classes. Run this upload again, which then keeps to those."
            )


def _published_already(upload: CompletedUpload) -> Index | None:
    """The dataset, if another run of this very upload has published it. Raises if any other writer has."""
    transaction, plan = upload.transaction, upload.plan
    index = current_index(transaction.stores[0])
    done = has_upload(index, plan.identity)
    if index and plan.mode == "overwrite":  # which is done anew when asked again, and leaves nothing else
        done = done and index != transaction.current and index.shards == upload.shards
    if done:
        check_mirrored(transaction.stores, index)
        return index
    transaction.check_writable()
    unrecorded = plan.planned_on is None and not added_schemas(transaction.current)
    if (
        plan.mode == "append"
        and not unrecorded
        and plan.planned_on != dataset_fingerprint(transaction.current)
    ):
        raise OvertakenError(
            f"Another writer published to {transaction.stores[0].url} after these parts were planned, so "
            "their class numbers or columns may no longer fit. Run the parts again, which keeps the shards "
            "that still do, and then merge."
        )
    transaction.check_ready(upload.shards)
    return None


def _publish(upload: CompletedUpload, edits: Edits | None, lock: PublishLock) -> Index:
    """Make the shards of the plan's jobs the dataset, and list the skipped samples beside it."""
    transaction, plan, receipts = upload.transaction, upload.plan, upload.receipts
    ordered = [receipts[job] for job in plan.jobs]
    skipped, url = plan.skipped(receipts), transaction.stores[0].url
    if not upload.shards:
        cause = (
            f"The first that was skipped: {skipped[0].reason}" if skipped else "The transform gave no rows."
        )
        raise SampleError(f"Every sample was skipped, so {url} was not written. {cause}")
    shapes: Shapes = dict.fromkeys(plan.ragged)
    for receipt in ordered:
        merge_shapes(shapes, receipt.shapes)
    _report_skipped(transaction, skipped)
    base, catalog, ledger = edits.revision() if edits else (transaction.base, None, None)
    catalog = catalog or continued_catalog([(transaction.stores[0], base)] if base else [])
    notes, earlier = dict(plan.metadata), base.metadata.get(CHECKSUMS, {}) if base else {}
    checksum = total_checksum(ordered)
    if checksum is not None:
        notes[CHECKSUMS] = {**earlier, plan.identity: checksum}
    index = appended(base, Index(plan.schema, upload.shards, shapes, notes), plan.identity)
    if catalog:
        _add_rows(catalog, upload, index, len(base.shards) if base else 0)
    change = f"appended {index.samples - base.samples:,} sample(s)" if base else ""
    if edits:
        change += f" in place of {len(plan.replaced):,}"
    index = transaction.commit(replace(index, catalog=None), catalog, lock, change, ledger)
    for column in sorted({column for receipt in ordered for column in receipt.rounding}):
        error = max(receipt.rounding.get(column, 0) for receipt in ordered)
        if error:
            message = f"float16 rounded the values of {column} in {url}, by at most {error:.3g}."
            warnings.warn(message, StreamkitWarning, stacklevel=2)
    return index


def total_checksum(receipts: Collection[Receipt]) -> str | None:
    """A checksum of the receipts' samples that ignores their order. None unless each has a digest."""
    sums = [receipt.digest for receipt in receipts if receipt.digest is not None]
    return f"{sum(sums) % 2**64:016x}" if len(sums) == len(receipts) else None


def _add_rows(catalog: CatalogBuilder, upload: CompletedUpload, index: Index, first: int) -> None:
    """Add the rows of the upload's shards, which are those of `index` from the `first` on."""
    from streamkit.catalog.scan import scan_shard

    stores, jobs = upload.transaction.stores, upload.plan.jobs
    for job, saved in zip(jobs, Journal(stores).rows(jobs), strict=True):
        count = len(upload.receipts[job].shards) // len(index.layers)
        numbers = range(first, first + count)
        first += count
        for rows in saved or (scan_shard(stores[0], index, number) for number in numbers):
            catalog.add(rows)


def _report_skipped(transaction: Transaction, skipped: list[Skip]) -> None:
    """List the skipped samples in a file beside the dataset, and warn of them."""
    store = transaction.stores[0]
    lines = [json.dumps(skip._asdict()) for skip in skipped]
    appending = transaction.base and lines and store.exists(REPORT_NAME)
    earlier = store.read(REPORT_NAME).decode().splitlines() if appending else []
    if lines:
        store.write(REPORT_NAME, "".join(f"{line}\n" for line in dict.fromkeys(earlier + lines)).encode())
        message = f"Skipped {len(lines):,} sample(s), which {store.url_of(REPORT_NAME)} lists."
        warnings.warn(f"{message} The first: {skipped[0].reason}", StreamkitWarning, stacklevel=2)
    elif transaction.current and not transaction.base and "uploads" in transaction.current.metadata:
        store.delete(REPORT_NAME)  # it was about the dataset that this one replaces
