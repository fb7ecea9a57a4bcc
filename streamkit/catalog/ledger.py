"""The ledger: what the catalog held of a sample before it was corrected or deleted.

A split deals samples by the values that they arrived with, so it needs these for as long as the dataset
lives. A sample is known here by its *arrival*: its number among all that were ever written.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamkit.catalog.file import BuiltCatalog, CatalogFile
from streamkit.catalog.keys import hash_values
from streamkit.catalog.rows import source_of, table_of
from streamkit.mds.index import Index
from streamkit.mds.stored import read_catalog_file
from streamkit.order.hashing import Hashes, Ints
from streamkit.stores import Store

#: The `column` of the entry that says a sample is deleted.
_DELETED = ""
_NO_HASH = pa.scalar(0, pa.uint64())
_SCHEMA = pa.schema(
    {
        "arrival": pa.int64(),
        "column": pa.string(),
        "value": pa.string(),
        "hash": pa.uint64(),  # in place of a value that pruning has erased, and otherwise 0
        "version": pa.int32(),
    }
)


class FormerRows(NamedTuple):
    """Some samples' rows of the catalog, as they arrived."""

    table: pa.Table
    #: For each column with values that were erased: their hashes, and 0 for the others.
    erased: dict[str, Hashes]


def differences(first: int, before: pa.Table, after: pa.Table) -> Iterator[tuple[Ints, str, pa.Array]]:
    """The rows, the column and the old values wherever two tables differ that both start at row `first`."""
    for name in before.column_names:
        if name in after.column_names and not before[name].equals(after[name]):
            old, new = (table[name].cast(pa.string()) for table in (before, after))
            differs = pc.coalesce(pc.not_equal(old, new), pc.xor(old.is_null(), new.is_null()))
            yield first + np.flatnonzero(differs.to_numpy()), name, old.filter(differs)


def deletions(first: int, before: pa.Table, rows: Ints) -> Iterator[tuple[Ints, str, pa.Array]]:
    """As `differences`, for the `rows` of a table that are deleted."""
    yield first + rows, _DELETED, pa.nulls(len(rows), pa.string())
    for name in before.column_names:
        yield first + rows, name, before[name].take(rows).cast(pa.string())


@dataclass(frozen=True)
class Ledger:
    """An entry for each value that a change replaced or removed, oldest first."""

    entries: pa.Table

    @staticmethod
    def parse(data: bytes | None, version: int) -> Ledger:
        """The ledger in the file `data`, as it was at `version`. Without a file it is empty."""
        entries = pq.ParquetFile(pa.BufferReader(data)).read() if data else _SCHEMA.empty_table()
        return Ledger(entries.filter(pc.less_equal(entries["version"], version)))

    @staticmethod
    def fetch(store: Store, index: Index) -> Ledger:
        return Ledger.parse(index.ledger and read_catalog_file(store, index.ledger), index.version)

    def build(self) -> BuiltCatalog:
        file = pa.BufferOutputStream()
        pq.write_table(self.entries.combine_chunks(), file, compression="zstd")
        return BuiltCatalog.of(file.getvalue().to_pybytes(), "ledger")

    def _of(self, column: str) -> pa.Table:
        return self.entries.filter(pc.equal(self.entries["column"], column))

    @cached_property
    def deleted(self) -> Ints:
        """The arrivals of the deleted samples, ascending."""
        return np.sort(self._of(_DELETED)["arrival"].to_numpy())

    @cached_property
    def touched(self) -> Ints:
        """The arrivals of all that were corrected or deleted, ascending."""
        return np.unique(self.entries["arrival"].to_numpy())

    def arrivals(self, rows: Ints) -> Ints:
        """The arrival of each of these rows of the catalog."""
        return rows + np.searchsorted(self.deleted - np.arange(len(self.deleted)), rows, "right")

    def deleted_values(self, column: str) -> Hashes:
        """The hashes of what the deleted samples held there."""
        entries = self._of(column)
        entries = entries.filter(np.isin(entries["arrival"].to_numpy(), self.deleted))
        hashes: Hashes = hash_values(entries["value"]) | entries["hash"].to_numpy()
        return hashes

    def extended(self, changes: Sequence[tuple[Ints, str, pa.Array]], version: int) -> Ledger:
        """This ledger, with entries for the `differences` and `deletions` that make `version`."""
        tables = [self.entries]
        for rows, column, values in changes:
            constants = (column, 0, version)
            name, no_hash, number = (pa.repeat(constant, len(rows)) for constant in constants)
            tables.append(pa.table([self.arrivals(rows), name, values, no_hash, number], _SCHEMA.names))
        return Ledger(pa.concat_tables(table.cast(_SCHEMA) for table in tables))

    def former(self, catalog: pa.Table, arrivals: Ints, skip_nulls: bool = False) -> FormerRows:
        """The rows of `catalog` for these `arrivals`, with the values that the samples came with.

        With `skip_nulls`, a value that was filled in later counts as if it had come with its sample.
        """
        rows = pa.array(
            arrivals - np.searchsorted(self.deleted, arrivals), mask=np.isin(arrivals, self.deleted)
        )
        columns, erased = {}, {}
        for name in catalog.column_names:
            entries, now = self._of(name), _taken(catalog[name], rows)
            if skip_nulls:
                entries = entries.filter(
                    pc.or_(entries["value"].is_valid(), pc.not_equal(entries["hash"], _NO_HASH))
                )
            places = pc.index_in(pa.array(arrivals), entries["arrival"])
            oldest = entries.take(places)
            values = oldest["value"]
            with suppress(pa.ArrowException):  # the column may have been replaced by one of another type
                values = values.cast(now.type)
            columns[name] = pc.if_else(places.is_valid(), values, now.cast(values.type))
            hashes = oldest["hash"].fill_null(_NO_HASH).to_numpy()
            if hashes.any():
                erased[name] = hashes
        return FormerRows(table_of(columns, len(arrivals)), erased)

    def erased(self, up_to: int, catalog: CatalogFile) -> Ledger:
        """This ledger, with a hash in place of each value that was gone by version `up_to`.

        A value that some sample still has stays. So do sizes and bools: they name nobody, and filters need
        them.
        """
        texts, names = self.entries["value"], self.entries["column"]
        hashes, stored = hash_values(texts), catalog.index.joined.schema.names
        is_gone = pc.less_equal(self.entries["version"], up_to).to_numpy()
        for name in pc.unique(names).to_pylist():
            is_column = pc.equal(names, name).to_numpy()
            if source_of(name, stored) != name:
                is_gone &= ~is_column
            elif name in catalog.schema.names:
                living = pc.unique(catalog.read([name])[name])
                is_gone &= ~(is_column & (living.type == pa.bool_() or np.isin(hashes, hash_values(living))))
        changed = {
            "value": pc.if_else(is_gone, None, texts),
            "hash": hashes * is_gone | self.entries["hash"].to_numpy(),
        }
        return Ledger(
            pa.table({name: changed.get(name, self.entries[name]) for name in _SCHEMA.names}, _SCHEMA)
        )


def _taken(column: pa.ChunkedArray, rows: pa.Array) -> pa.ChunkedArray:
    """`take` for ascending rows. By itself it joins all of a column's chunks, which fails past 2 GB."""
    wanted = np.zeros(len(column), bool)
    wanted[rows.drop_null().to_numpy()] = True
    is_missing = rows.is_null().to_numpy(zero_copy_only=False)
    return column.filter(wanted).take(pa.array(np.cumsum(~is_missing) - 1, mask=is_missing))
