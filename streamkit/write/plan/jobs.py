"""The jobs of an upload."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from streamkit.mds.schema import EncodedSample, Schema
from streamkit.mds.shard import ShardBuilder
from streamkit.sources.base import Skip
from streamkit.write.commit.journal import Journal
from streamkit.write.encode.samples import SampleEncoder, sample_digest
from streamkit.write.encode.sink import Receipt, ShardSink


@dataclass
class Job:
    """About a shard's worth of samples: the unit of work that is shared out, and that a rerun keeps."""

    split: str
    name: str
    number: int
    keys: Sequence[str] = ()
    #: What the source's reader needs for each sample.
    addresses: Sequence[Any] = ()
    #: Only where the source has no versions: its receipt's, and the shards that an earlier run of it stored.
    witness: str | None = None
    kept: Collection[str] = ()

    def jobs(self, encoder: SampleEncoder) -> Iterator["Job"]:
        yield self

    def shards(self, encoder: SampleEncoder, limit: int, receipt: Receipt) -> Iterator[ShardBuilder]:
        """Its samples, in shards of up to `limit` bytes. `receipt` notes those that are left out."""
        samples = encoder.encode_each(self.addresses, encoder.maker.make(self.addresses, self.keys), receipt)
        return fill_shards(encoder.schema, samples, limit, receipt)


def fill_shards(
    schema: Schema, samples: Iterable[EncodedSample | Skip], limit: int, receipt: Receipt
) -> Iterator[ShardBuilder]:
    """Put `samples` in shards of up to `limit` bytes. `receipt` notes those that are skipped."""
    builder = ShardBuilder(schema)
    for sample in samples:
        if isinstance(sample, Skip):
            receipt.skipped.append(sample)
            continue
        if builder.samples and builder.size + builder.cost(sample) > limit:
            yield builder
            builder = ShardBuilder(schema)
        builder.add(sample)
    if builder.samples:
        yield builder


class Task(Protocol):
    """What a worker is given at one time: a job, or several that are cheaper to read together."""

    @property
    def split(self) -> str: ...

    def jobs(self, encoder: SampleEncoder) -> Iterator[Job]: ...


class FinishedJob(NamedTuple):
    """What comes back from a worker for each job."""

    split: str
    name: str
    samples: int
    receipt: Receipt


@dataclass
class JobRunner:
    """Reads a job's samples, stores them as shards and leaves a receipt. Each process gets it once."""

    #: By split. With a sink that has no stores, the receipts are all that comes of it.
    encoders: Mapping[str, SampleEncoder]
    sinks: Mapping[str, ShardSink]

    @property
    def reader(self) -> object:
        return next(iter(self.encoders.values())).maker

    def finish(self, task: Task) -> Iterator[FinishedJob]:
        encoder = self.encoders[task.split]
        for job in task.jobs(encoder):
            yield FinishedJob(job.split, job.name, len(job.addresses), self._run(job, encoder))
            del job  # its samples, before the next one's are loaded

    def _run(self, job: Job, encoder: SampleEncoder) -> Receipt:
        sink, receipt, checksum = self.sinks[job.split], Receipt(witness=job.witness), 0
        for builder in job.shards(encoder, sink.size_limit, receipt):
            sink.store(sink.build(builder, job.number), receipt, job.kept)
            if sink.stores:
                receipt.add_rows(builder, sink.layers)
            if job.witness is not None:
                nulls = map(builder.nulls.get, range(len(builder.samples)))
                checksum += sum(map(sample_digest, map(xxh3_64_intdigest, builder.samples), nulls))
            del builder  # before the next is filled
        receipt.digest = None if job.witness is None else checksum % 2**64
        return (
            Journal(sink.stores).save_receipt(job.name, receipt, encoder.schema) if sink.stores else receipt
        )
