"""What a view's column would give for corrected and deleted samples, as they were when they arrived."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from streamkit.order.hashing import Hashes, Ints
from streamkit.read.dataset.catalog import as_served, ledger_of, stored_catalog
from streamkit.read.dataset.description import Description
from streamkit.read.dataset.views.columns import ColumnLike, is_expression

if TYPE_CHECKING:
    import pyarrow as pa

    from streamkit.catalog.ledger import FormerRows


class Unknowable(BaseException):
    """A value is needed that nothing has kept. A user's function must not catch it."""


class Former:
    """The corrected and deleted samples of one stream that the view would have, had they never changed."""

    def __init__(self, view: Description, stream: int) -> None:
        self._view, self._stream = view, stream
        self.ledger, members = ledger_of(view, stream), view.streams[stream].former
        if isinstance(members, str) and len(self.ledger.touched):
            raise Unknowable(members)
        self.arrivals: Ints = members if isinstance(members, np.ndarray) else self.ledger.touched

    def _rows(self, columns: Collection[str] | None, skip_nulls: bool) -> FormerRows:
        rows = self.ledger.former(
            stored_catalog(self._view, self._stream, columns), self.arrivals, skip_nulls
        )
        return rows._replace(table=as_served(self._view, self._stream, rows.table, columns))

    def hashes(self, given: ColumnLike, call: str, skip_nulls: bool = False) -> Hashes:
        """A hash of each sample's value in a column as it arrived, with 0 for None. `call` is for errors."""
        from streamkit.catalog.keys import hash_values

        if not isinstance(given, str):
            return hash_values(self.values(given, call, skip_nulls))
        table, erased = self._rows([given], skip_nulls)
        if given not in table.column_names:
            return np.zeros(len(table), np.uint64)
        return hash_values(table[given]) | erased.get(given, np.uint64(0))

    def values(self, given: ColumnLike, call: str, skip_nulls: bool = False) -> pa.Array | pa.ChunkedArray:
        """What an expression or a function gives for each sample as it arrived."""
        import pyarrow as pa
        import pyarrow.dataset

        if not len(self.arrivals):
            return pa.nulls(0)
        if not is_expression(given) and not callable(given):
            raise Unknowable(call)
        table, erased = self._rows(None, skip_nulls)
        try:
            if not is_expression(given):
                return pa.array(list(_results(given, table, erased, call)))
            if not any(name in str(given) or "FieldPath(" in str(given) for name in erased):
                return pyarrow.dataset.dataset(table).to_table({"value": given})["value"]
        except pa.ArrowException:
            pass  # a column had another type then
        raise Unknowable(call)


class _Row(dict[str, Any]):
    """A row that notices when an erased value is asked for."""

    erased: Collection[str]
    call: str

    def __getitem__(self, name: str) -> Any:
        if name in self.erased:
            raise Unknowable(self.call)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.erased else super().get(name, default)


def _results(function: Any, table: pa.Table, erased: dict[str, Hashes], call: str) -> Iterator[Any]:
    for place, values in enumerate(table.to_pylist()):
        row, result = _Row(values), None
        row.erased, row.call = [name for name, hashes in erased.items() if hashes[place]], call
        with suppress(Exception):  # it needs a column that the sample never had
            result = function(row)
        yield result


def former_members(view: Description, condition: Any, call: str) -> list[Ints | str | None]:
    """Each stream's `former`, once the view is filtered."""

    def is_met(row: dict[str, Any]) -> bool:
        return bool(condition(row))

    found: list[Ints | str | None] = []
    for number, stream in enumerate(view.streams):
        try:
            if stream.origin.index.ledger:
                former = Former(view, number)
                values = former.values(condition if is_expression(condition) else is_met, call)
                found.append(former.arrivals[np.array(values.to_pylist(), bool)])
            else:
                found.append(None)
        except Unknowable as unknown:
            found.append(str(unknown))
    return found
