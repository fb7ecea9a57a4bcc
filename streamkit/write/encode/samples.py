"""From a source's samples to their bytes, by way of the transform, resizing and casts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from xxhash import xxh3_64_intdigest

from streamkit.errors import SampleError
from streamkit.mds.bulk import EncodedRow, encode_columns, encode_rows
from streamkit.mds.schema import EncodedSample, Schema, merge_shapes
from streamkit.sources.base import SampleReader, Skip, single
from streamkit.sources.chunks import RowBatch, row_key
from streamkit.sources.kinds import Conformer
from streamkit.stores.store import Buffer
from streamkit.write.encode.casts import Casts
from streamkit.write.encode.resize import Resizer
from streamkit.write.encode.sink import Receipt, assemble_sample
from streamkit.write.encode.transform import KeyedSample, Transform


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

    def apply_all(self, samples: Sequence[Any], rounding: dict[str, float]) -> list[Any]:
        """As `apply`, for many samples. Its errors name no sample."""
        if self.conformer.has_work or self.resizer.rules:
            samples = [self.resizer.apply(self.conformer.apply(single([one]), ""), "") for one in samples]
        return self.casts.apply_all(samples, rounding)


def sample_digest(checksum: int, nulls: Sequence[str] | None) -> int:
    """A hash that is equal for samples stored alike. Their `checksum` cannot tell None from 0."""
    return xxh3_64_intdigest(repr(sorted(nulls)).encode(), checksum) if nulls else checksum


def cells_digest(compared: Schema, cells: Mapping[str, Buffer], nulls: Sequence[str]) -> int:
    """The `sample_digest` of a sample that has only the `compared` columns."""
    fields = compared.root.all_names() if nulls else ()
    checksum = xxh3_64_intdigest(assemble_sample(compared, cells, ()).data)
    return sample_digest(checksum, [name for name in nulls if name in fields])


@dataclass(frozen=True)
class SampleMaker:
    """Reads a source's samples, and calls the user's function on them."""

    reader: SampleReader
    transform: Transform | None = None

    def make(self, addresses: Sequence[Any], keys: Iterable[str]) -> Iterator[KeyedSample]:
        """Yield the samples at `addresses` one by one, since a source may reuse its arrays."""
        read = map(KeyedSample, count(), keys, self.reader.read_many(addresses))
        if self.transform is None:
            return read
        return self.transform.apply(read, lambda place: self.reader.describe(addresses[place]))


@dataclass
class SampleEncoder:
    """Encodes the samples of one split. With `skip`, a `Skip` stands in the place of each that is refused."""

    maker: SampleMaker
    changes: Changes
    schema: Schema
    skip: bool

    @property
    def batch_size(self) -> int | None:
        return self.maker.transform.batch_size if self.maker.transform else None

    def encode_each(
        self, addresses: Sequence[Any], made: Iterable[KeyedSample], receipt: Receipt
    ) -> Iterator[EncodedSample | Skip]:
        """Encode the samples that were `made` from those `addresses`, one by one."""
        for place, key, sample in made:
            label = self.maker.reader.describe(addresses[place])
            label = f"{label}, or another in its batch," if self.batch_size else label
            try:
                yield self.schema.encode(self.changes.apply(single([sample]), label, receipt.rounding), label)
            except SampleError as error:
                if not self.skip:
                    raise
                yield Skip(key, str(error))

    def encode_batch(self, batch: RowBatch, receipt: Receipt) -> Sequence[EncodedRow | Skip]:
        """Make and encode a batch by column, which is many times faster for small samples.

        The bytes are those that `encode_each` gives. The shapes go straight to `receipt`.
        """
        changes = self.changes
        with suppress(Exception):  # `encode_each` then says which sample is at fault, and why
            if batch.columns is not None and not changes and not self.maker.transform:
                encoded, shapes = encode_columns(self.schema, batch.columns)
                merge_shapes(receipt.shapes, shapes)
                return encoded
        rows = list(batch.rows)
        made = list(self.maker.make(rows, (row_key(name, row) for name, row, _ in rows)))
        with suppress(Exception):
            samples = changes.apply_all([one.sample for one in made], receipt.rounding)
            encoded, shapes = encode_rows(self.schema, samples)
            merge_shapes(receipt.shapes, shapes)
            return encoded
        found = list[EncodedRow | Skip]()
        for sample in self.encode_each(rows, made, receipt):
            if isinstance(sample, Skip):
                found.append(sample)
            else:
                merge_shapes(receipt.shapes, sample.shapes)
                found.append((sample.data, sample.nulls) if sample.nulls else sample.data)
        return found
