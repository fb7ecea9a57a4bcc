"""A dataset after some of its stored shards have new files: its index, its catalog and its ledger."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamkit.catalog.file import CatalogBuilder, CatalogFile
from streamkit.catalog.ledger import Ledger, deletions, differences
from streamkit.catalog.rows import side_by_side
from streamkit.catalog.scan import scan_shard
from streamkit.mds.index import Index
from streamkit.mds.schema import Shapes, merge_shapes
from streamkit.mds.stored import shards_at_once
from streamkit.order.hashing import Ints
from streamkit.progress import passing_bar
from streamkit.stores import Store
from streamkit.threads import threaded
from streamkit.write.commit.journal import Journal, fingerprint
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.transaction import Transaction
from streamkit.write.encode.edits import ShardEdit, rewrite
from streamkit.write.encode.sink import Receipt, files_by_shard, with_shards

EDIT_FOLDER = ".edit"


class Revision(NamedTuple):
    """What a transaction commits. The ledger is None if it stays as it is."""

    index: Index  # type: ignore[assignment]  # it hides `tuple.index`
    catalog: CatalogBuilder | None
    ledger: Ledger | None


def revised(
    store: Store,
    before: Index,
    after: Index,
    new_rows: Callable[[int, pa.Table], pa.Table],
    deleted: Mapping[int, Iterable[int]] = {},
) -> Revision:
    """The index `after`, with a new catalog and a ledger of how that differs from the one `before`.

    `new_rows` gives a shard's rows from its number and from the rows that it had, less the `deleted`.
    """
    if not before.catalog:
        return Revision(after, None, None)
    catalog, changes, first = CatalogBuilder(), list[Any](), 0
    for number, old in enumerate(CatalogFile.fetch(store, before).by_shard()):
        gone = sorted(deleted.get(number, ()))
        if gone:
            changes += deletions(first, old, np.array(gone))
            catalog.add(new_rows(number, old.filter(~np.isin(np.arange(len(old)), gone))))
        else:
            new = new_rows(number, old)
            catalog.add(new)
            changes += differences(first, old, new)
        first += len(old)
    ledger = Ledger.fetch(store, before).extended(changes, before.version + 1) if changes else None
    return Revision(after, catalog, ledger)


def by_shard(index: Index, rows: Ints) -> dict[int, dict[int, int]]:
    """By shard and by the row in it: where each of `rows` stands among them."""
    starts = np.cumsum([0, *(shard.samples for shard in index.shards)])
    numbers = np.searchsorted(starts, rows, "right") - 1
    found: dict[int, dict[int, int]] = {}
    for place, (number, row) in enumerate(
        zip(numbers.tolist(), (rows - starts[numbers]).tolist(), strict=True)
    ):
        found.setdefault(number, {})[row] = place
    return found


class Edits:
    """Applies corrections or deletions to one dataset. A rerun after a kill keeps the rewritten shards."""

    def __init__(self, transaction: Transaction, edits: Mapping[int, ShardEdit]) -> None:
        assert transaction.base is not None
        self.transaction, self._base, self._edits = transaction, transaction.base, edits
        self._files = files_by_shard(self._base)
        self.journal = Journal(transaction.stores, EDIT_FOLDER)
        self._jobs = {n: fingerprint(n, self._files[n], *_identity(edit)) for n, edit in edits.items()}
        self._found = self.journal.load_receipts()
        self._receipts = self.journal.still_stored(self._found, self._jobs.values())

    @staticmethod
    def deleting(transaction: Transaction, rows: Ints) -> Edits:
        """The edits that delete these `rows` of the dataset."""
        assert transaction.base is not None
        found = by_shard(transaction.base, np.unique(rows))
        return Edits(transaction, {number: ShardEdit(deleted=own.keys()) for number, own in found.items()})

    def write(self, progress: bool = False) -> Edits:
        """Rewrite the shards that no earlier run has rewritten."""

        def run(number: int) -> tuple[str, Receipt]:
            receipt = rewrite(self.transaction.stores, self._base, number, self._edits[number])
            return self._jobs[number], self.journal.save_receipt(
                self._jobs[number], receipt, self._base.schema
            )

        pending = [number for number, job in self._jobs.items() if job not in self._receipts]
        results = threaded(run, pending, shards_at_once(self._base.all_shards) // 2)
        self._receipts.update(passing_bar(results, "Rewriting", "shards", progress, len(pending)))
        return self

    def revision(self) -> Revision:
        """What to commit, once `write` is done."""
        files, shapes = list(self._files), Shapes()
        for number, job in self._jobs.items():
            files[number] = self._receipts[job].shards
            merge_shapes(shapes, self._receipts[job].shapes)
        after, store = with_shards(self._base, list(chain(*files)), shapes), self.transaction.stores[0]

        def new_rows(number: int, old: pa.Table) -> pa.Table:
            if number not in self._edits or self._edits[number].deleted:
                return old
            (saved,) = self.journal.rows([self._jobs[number]])
            changed = frozenset().union(*(own.fields for own in self._edits[number].corrected.values()))
            rewritten = [fields for _, fields in after.layers if fields & changed]
            if saved is None:
                return scan_shard(store, after, number)
            kept = set(after.joined.schema.names).difference(*rewritten)
            return side_by_side([(old, kept), *zip(saved, rewritten, strict=True)])

        deleted = {number: edit.deleted for number, edit in self._edits.items()}
        return revised(store, self._base, after, new_rows, deleted)

    def clear(self, index: Index, lock: PublishLock) -> None:
        """Remove the journal, now that `index` is published."""
        receipts = [*self._found.values(), *self._receipts.values()]
        if receipts:
            self.journal.remove(receipts, index, lock)


def _identity(edit: ShardEdit) -> Iterator[object]:
    """The values that name the job of an edit."""
    yield sorted(edit.deleted)
    for row, own in edit.corrected.items():
        yield row, own.nulls, {name: len(cell) for name, cell in own.cells.items()}
        yield from own.cells.values()
