"""From a source's samples to their bytes, by way of resizing and casts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from streamkit.errors import SampleError
from streamkit.mds.bulk import EncodedRow, encode_columns, encode_rows
from streamkit.mds.schema import EncodedSample, Schema, merge_shapes
from streamkit.sources.base import SampleReader, Skip, single
from streamkit.sources.chunks import RowBatch, row_key
from streamkit.write.casts import Casts
from streamkit.write.journal import Receipt
from streamkit.write.kinds import Conformer
from streamkit.write.resize import Resizer


@dataclass(frozen=True)
class Changes:
    """All that an upload does to a sample before it is encoded."""

    conformer: Conformer
    resizer: Resizer
    casts: Casts

    def __bool__(self) -> bool:
        return bool(self.conformer.has_work or self.resizer.rules or self.casts.rules)

    def apply(self, sample: Any, label: str, rounding: dict[str, float]) -> Any:
        return self.casts.apply(
            self.resizer.apply(self.conformer.apply(sample, label), label), label, rounding
        )


@dataclass
class SampleEncoder:
    """Encodes the samples of one split. With `skip`, an error stands in the place of each that is refused."""

    reader: SampleReader
    changes: Changes
    schema: Schema
    skip: bool

    def each(self, addresses: Sequence[Any], receipt: Receipt) -> Iterator[EncodedSample | SampleError]:
        """One at a time, since a source may fill the same array again for its next sample."""
        for address, sample in zip(addresses, self.reader.read_many(addresses), strict=True):
            try:
                label = self.reader.describe(address)
                yield self.schema.encode(self._changed(sample, label, receipt), label)
            except SampleError as error:
                if not self.skip:
                    raise
                yield error

    def together(self, batch: RowBatch, receipt: Receipt) -> Sequence[EncodedRow | Skip]:
        """The same bytes, many times faster if samples are small. Their shapes go straight to `receipt`."""
        changes, rows = self.changes, None
        with suppress(Exception):  # `each` then says which sample is at fault, and why
            if batch.columns is not None and not changes:
                encoded, shapes = encode_columns(self.schema, batch.columns)
            else:
                samples = list(self.reader.read_many(rows := list(batch.rows)))
                samples = [self._changed(sample, "", receipt) for sample in samples] if changes else samples
                encoded, shapes = encode_rows(self.schema, samples)
            merge_shapes(receipt.shapes, shapes)
            return encoded
        rows, found = rows or list(batch.rows), list[EncodedRow | Skip]()
        for (name, row, _), sample in zip(rows, self.each(rows, receipt), strict=True):
            if isinstance(sample, SampleError):
                found.append(Skip(row_key(name, row), str(sample)))
            else:
                merge_shapes(receipt.shapes, sample.shapes)
                found.append((sample.data, sample.nulls) if sample.nulls else sample.data)
        return found

    def _changed(self, sample: Any, label: str, receipt: Receipt) -> Any:
        return self.changes.apply(single([sample]), label, receipt.rounding)
