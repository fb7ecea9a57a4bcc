"""A pass over some of a source's samples that stores nothing, and tells their keys and their contents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streamkit.catalog.keys import hash_texts
from streamkit.mds.decoder import Decoder
from streamkit.mds.schema import EncodedSample, Schema
from streamkit.order.hashing import Hashes, Ints
from streamkit.sources.base import Skip, Source, own_key
from streamkit.sources.chunks import Chunk, ChunkedSource, ChunkReader, row_key
from streamkit.write.encode.samples import SampleEncoder, SampleMaker, cells_digest, sample_digest
from streamkit.write.encode.sink import Receipt
from streamkit.write.plan.workforce import Workforce

_AT_ONCE = 256


class Survey(NamedTuple):
    """For each sample that was made: the index that it was made from, its key's hash, and its digest."""

    indices: Ints
    keys: Hashes
    digests: Hashes

    @property
    def samples(self) -> int:
        """How many of the source's samples these were made from."""
        return len(np.unique(self.indices))


class _SurveyTask(NamedTuple):
    """Some indices, with their addresses and keys; or with their chunk, and their rows in it."""

    indices: Ints
    addresses: Any
    keys: Sequence[str] = ()
    chunk: Chunk | None = None


@dataclass
class _Surveyor:
    """The `Runner` of a survey."""

    maker: SampleMaker
    encoder: SampleEncoder | None
    compared: Schema | None

    @property
    def reader(self) -> SampleMaker:
        return self.maker

    def finish(self, task: _SurveyTask) -> Iterator[Survey]:
        addresses, keys = task.addresses, task.keys
        if task.chunk and isinstance(self.maker.reader, ChunkReader):
            addresses = list(self.maker.reader.rows_of(task.chunk, addresses))
        places, found, digests = [], [], []
        for made in self.maker.make(addresses, keys or [row_key(name, row) for name, row, _ in addresses]):
            if self.encoder:
                (sample,) = self.encoder.encode_each(addresses, [made], Receipt())
                digests.append(0 if isinstance(sample, Skip) else self._digest(sample))
            places.append(made.place)
            found.append(own_key(made.sample) or made.key)
        yield Survey(task.indices[places], hash_texts(found), np.array(digests, np.uint64))

    def _digest(self, sample: EncodedSample) -> int:
        if self.compared:
            return cells_digest(self.compared, self._decoder.split(sample.data), sample.nulls)
        return sample_digest(xxh3_64_intdigest(sample.data), sample.nulls)

    @cached_property
    def _decoder(self) -> Decoder:
        assert self.encoder is not None
        return Decoder(self.encoder.schema)


def survey(
    source: Source,
    indices: Ints,
    maker: SampleMaker,
    encoder: SampleEncoder | None,
    workforce: Workforce,
    compared: Schema | None = None,
) -> Survey:
    """Make the source's samples at `indices`, and return their keys and digests by ascending index.

    There are digests only with an `encoder`, and 0 is that of a sample that is skipped. They are of the
    `compared` columns, or of all.
    """
    if maker.transform and maker.transform.batch_size:  # so that each row is known by what it was made from
        maker = replace(maker, transform=replace(maker.transform, batch_size=1))
    found = [Survey(np.zeros(0, np.int64), np.zeros(0, np.uint64), np.zeros(0, np.uint64))]
    tasks, count = _tasks(source, indices), -(-len(indices) // _AT_ONCE)
    found += workforce.run("Checking", _Surveyor(maker, encoder, compared), tasks, count, len(indices))
    whole = Survey(*map(np.concatenate, zip(*found, strict=True)))
    order = np.argsort(whole.indices, kind="stable")
    return Survey(whole.indices[order], whole.keys[order], whole.digests[order] if encoder else whole.digests)


def _tasks(source: Source, indices: Ints) -> Iterator[_SurveyTask]:
    if not isinstance(source, ChunkedSource):
        if source.places is not None:
            indices = indices[np.argsort(source.places[indices], kind="stable")]
        for start in range(0, len(indices), _AT_ONCE):
            own = indices[start : start + _AT_ONCE]
            yield _SurveyTask(own, source.addresses(own.tolist()), list(map(source.key, own.tolist())))
        return
    by_chunk = np.split(indices, np.searchsorted(indices, source.starts[1:-1]))
    for chunk, start, own in zip(source.chunks, source.starts, by_chunk, strict=False):
        if len(own) and source.is_private:
            yield _SurveyTask(own, list(source.reader.rows_of(chunk, own - start)))
        elif len(own):
            yield _SurveyTask(own, own - start, (), chunk)
