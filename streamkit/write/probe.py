"""An upload's columns and their size, learnt from a few samples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from streamkit.errors import SampleError
from streamkit.mds.classes import parse_classes
from streamkit.mds.hashes import OWN_HASH, digest
from streamkit.mds.index import Index
from streamkit.mds.meaning import Meaning
from streamkit.mds.schema import Schema, Shapes, merge_shapes
from streamkit.mds.shard import ShardBuilder
from streamkit.sources.base import Source
from streamkit.write.casts import Casts, suggestions
from streamkit.write.encoding import Changes
from streamkit.write.kinds import Conformer
from streamkit.write.planning import SplitSamples, has_versions
from streamkit.write.resize import Resizer, ResizeRule


@dataclass
class SplitFindings:
    """What the samples of one split show."""

    schema: Schema
    shapes: Shapes
    #: Stored bytes for each unit of a sample's weight.
    ratio: float
    #: Of the samples' content, for sources that cannot say when they change.
    content: str


class Probe:
    """A few samples from across each split, which show its columns and their size."""

    def __init__(
        self,
        source: Source,
        splits: Mapping[str, SplitSamples],
        cast: Mapping[str, str],
        resize: Mapping[str, ResizeRule],
        asked: Meaning,
        bases: Sequence[Index],
        neighbours: Sequence[Index],
        skip: bool,
    ) -> None:
        self._source, self._skip = source, skip
        self._chosen = {name: samples.probes() for name, samples in splits.items()}
        indices = [index for chosen in self._chosen.values() for index in chosen]
        self._failures: dict[int, SampleError] = {}
        self._samples: dict[int, Any] = {}
        for index, sample in zip(indices, source.probe(indices), strict=True):
            if isinstance(sample, SampleError):
                self._fail(index, sample)
            else:
                self._samples[index] = sample
        samples = list(self._samples.values())
        said = Meaning(source.kinds, parse_classes(source.metadata.get("classes")))
        conformer = (
            Conformer.fitted(samples, asked, said, bases, neighbours) if samples else Conformer(said, {})
        )
        resizer = Resizer.fitted(resize, samples, conformer.meaning, asked.kinds)
        casts = Casts.fitted(cast if samples else {}, samples)
        self.changes = Changes(conformer, resizer, casts)
        self.notes = conformer.notes() + resizer.notes() + casts.notes() + suggestions(samples, cast)

    def _fail(self, index: int, error: SampleError) -> None:
        if not self._skip:
            raise error
        self._failures[index] = error

    def findings(self, split: str, schema: Schema | None) -> SplitFindings:
        """`schema` is that of a dataset being appended to."""
        samples, labels = {}, {}
        for index in self._chosen[split]:
            labels[index] = self._source.describe(index)
            try:
                if index in self._samples:
                    samples[index] = self.changes.apply(self._samples.pop(index), labels[index], {})
            except SampleError as error:
                self._fail(index, error)
        if samples and schema is None:
            schema = _usual_schema(list(samples.values()), labels[next(iter(samples))])
            schema = schema if self._source.example is None else schema.refined(self._source.example)
        shapes: Shapes = {}
        sums, stored, weight = [], 0, 0.0
        for index, sample in samples.items():
            assert schema is not None
            try:
                encoded = schema.encode(sample, labels[index])
            except SampleError as error:
                self._fail(index, error)
                continue
            merge_shapes(shapes, encoded.shapes)
            sums.append(digest(OWN_HASH, [encoded.data]).encode())
            stored, weight = stored + ShardBuilder.cost(encoded), weight + self._chosen[split][index]
        if schema is None or not sums:
            first = self._failures[next(iter(self._chosen[split]))]
            raise SampleError(f"None of the {len(labels)} samples tried can be used. The first: {first}")
        content = "" if has_versions(self._source) else digest(OWN_HASH, sums)
        return SplitFindings(schema, shapes, stored / weight, content)


def _usual_schema(samples: Sequence[Any], label: str) -> Schema:
    """The schema of most samples, so that it is the odd one that is refused, wherever it comes."""
    singles: dict[int, Schema] = {}
    for place in range(0, len(samples), -(-len(samples) // 64)):
        with suppress(SampleError):
            singles[place] = Schema.infer([samples[place]])
    if not singles:
        return Schema.infer(samples, label)
    usual = Counter(singles.values()).most_common(1)[0][0]
    first = next(samples[place] for place, schema in singles.items() if schema == usual)
    try:
        return Schema.infer([first, *samples], label)
    except SampleError:
        return usual
