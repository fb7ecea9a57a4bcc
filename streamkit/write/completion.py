"""The end of an upload: its receipts become the dataset, unless another writer has come first."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from streamkit.errors import ConfigError, OvertakenError, SampleError, StreamkitWarning
from streamkit.mds.classes import joined, parse_classes
from streamkit.mds.index import Index
from streamkit.mds.schema import Shapes, merge_shapes
from streamkit.sources.base import Skip
from streamkit.sources.files.listing import REPORT_NAME
from streamkit.stores import Store
from streamkit.write.cataloguing import continued_catalog
from streamkit.write.journal import CompletedUpload, Journal, layout_of, version_of
from streamkit.write.kinds import known_classes
from streamkit.write.lock import PublishLock
from streamkit.write.neighbours import neighbour_notes, other_splits
from streamkit.write.publish import Destination, current_index, holds

if TYPE_CHECKING:
    from streamkit.catalog.file import CatalogBuilder


def publish_uploads(roots: Sequence[Store], uploads: Sequence[CompletedUpload]) -> list[Index]:
    """Publish the splits of one upload in one turn, or none of them if a rival has changed any."""
    with PublishLock([*roots, *(store for upload in uploads for store in upload.destination.stores)]) as lock:
        try:
            _check_neighbours_again(roots, uploads)
            found = [_published_already(upload) for upload in uploads]
            _check_classes_again(roots[0], [] if all(found) else uploads)
            indexes = [index or _publish(upload, lock) for upload, index in zip(uploads, found, strict=True)]
        except (ConfigError, OvertakenError):
            for upload in uploads:
                Journal(upload.destination.stores).mark_lost(upload.plan.identity)
            raise
        # Only now, so that a run cut short between two splits finds the receipts of both.
        for upload, index in zip(uploads, indexes, strict=True):
            Journal(upload.destination.stores).clear(upload, index, lock)
    return indexes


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
    if plan := next(iter(splits.values()), None):
        for root in roots:
            neighbour_notes(root, splits, plan.options["split"], plan.mode == "overwrite")


def _check_classes_again(root: Store, uploads: Sequence[CompletedUpload]) -> None:
    """Another split may have been published since these were numbered."""
    if uploads and (classes := parse_classes(uploads[0].plan.metadata.get("classes"))):
        bases = [each.destination.base for each in uploads if each.destination.base]
        others = other_splits(root, [each.name for each in uploads])
        if joined(known_classes(bases, others, classes), classes)[1]:
            raise OvertakenError(
                f"Another split was published to {root.url} in the meantime, with other numbers for the "
                "classes. Run this upload again, which then keeps to those."
            )


def _published_already(upload: CompletedUpload) -> Index | None:
    """The dataset, if another run of this very upload has published it. Raises if any other writer has."""
    destination, plan = upload.destination, upload.plan
    index = current_index(destination.stores[0])
    done = holds(index, plan.identity)
    if index and plan.mode == "overwrite":  # which is done anew when asked again, and leaves nothing else
        done = done and index != destination.current and index.shards == upload.shards
    if done:
        check_mirrored(destination.stores, index)
        return index
    destination.check_writable()
    unrecorded = plan.planned_on is None and not layout_of(destination.current)
    if plan.mode == "append" and not unrecorded and plan.planned_on != version_of(destination.current):
        raise OvertakenError(
            f"Another writer published to {destination.stores[0].url} after these parts were planned, so "
            "their class numbers or columns may no longer fit. Run the parts again, which keeps the shards "
            "that still do, and then merge."
        )
    destination.check_ready(upload.shards)
    return None


def _publish(upload: CompletedUpload, lock: PublishLock) -> Index:
    """Make the shards of the plan's jobs the dataset, and list the skipped samples beside it."""
    destination, plan, receipts = upload.destination, upload.plan, upload.receipts
    ordered = [receipts[job] for job in plan.jobs]
    skipped, url = plan.skipped(receipts), destination.stores[0].url
    if not upload.shards:
        raise SampleError(
            f"Every sample was skipped, so {url} was not written. The first: {skipped[0].reason}"
        )
    shapes: Shapes = dict.fromkeys(plan.ragged)
    for receipt in ordered:
        merge_shapes(shapes, receipt.shapes)
    _report_skipped(destination, skipped)
    index = destination.index_of(plan.schema, upload.shards, shapes, plan.metadata, plan.identity)
    index = destination.publish_with_catalog(index, _catalog_of(upload, index), lock)
    for column in sorted({column for receipt in ordered for column in receipt.rounding}):
        if error := max(receipt.rounding.get(column, 0) for receipt in ordered):
            message = f"float16 rounded the values of {column} in {url}, by at most {error:.3g}."
            warnings.warn(message, StreamkitWarning, stacklevel=2)
    return index


def _catalog_of(upload: CompletedUpload, index: Index) -> CatalogBuilder | None:
    """The rows of `index`, whose last shards are the upload's."""
    from streamkit.catalog.scan import scan_shard

    stores, base, jobs = upload.destination.stores, upload.destination.base, upload.plan.jobs
    if (catalog := continued_catalog([(stores[0], base)] if base else [])) is None:
        return None
    end = len(base.shards) if base else 0
    for job, saved in zip(jobs, Journal(stores).rows(jobs), strict=True):
        numbers = range(end, end := end + len(upload.receipts[job].shards) // len(index.layers))
        for rows in saved or (scan_shard(stores[0], index, number) for number in numbers):
            catalog.add(rows)
    return catalog


def _report_skipped(destination: Destination, skipped: list[Skip]) -> None:
    store = destination.stores[0]
    lines = [json.dumps(skip._asdict()) for skip in skipped]
    appending = destination.base and lines and store.exists(REPORT_NAME)
    earlier = store.read(REPORT_NAME).decode().splitlines() if appending else []
    if lines:
        store.write(REPORT_NAME, "".join(f"{line}\n" for line in dict.fromkeys(earlier + lines)).encode())
        message = f"Skipped {len(lines):,} sample(s), which {store.url_of(REPORT_NAME)} lists."
        warnings.warn(f"{message} The first: {skipped[0].reason}", StreamkitWarning, stacklevel=2)
    elif destination.current and not destination.base and "uploads" in destination.current.metadata:
        store.delete(REPORT_NAME)  # it was about the dataset that this one replaces
