"""An upload's columns and their size, learnt from a few samples."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.classes import parse_classes
from streamkit.mds.hashes import OWN_HASH, digest
from streamkit.mds.index import Index
from streamkit.mds.kinds import LABEL
from streamkit.mds.meaning import LABEL_COLUMNS, Meaning
from streamkit.mds.schema import Schema, Shapes, merge_shapes
from streamkit.mds.shard import ShardBuilder
from streamkit.sources.base import Source, single
from streamkit.sources.kinds import Conformer
from streamkit.write.encode.casts import Casts, suggestions
from streamkit.write.encode.resize import Resizer, ResizeRule
from streamkit.write.encode.samples import Changes
from streamkit.write.encode.sink import schema_for_append
from streamkit.write.encode.transform import KeyedSample, Transform
from streamkit.write.plan.cuts import SplitSamples, has_versions

_MORE_PROBES = 64  # times as many


@dataclass
class SplitFindings:
    """What the samples of one split show."""

    schema: Schema
    shapes: Shapes
    #: Stored bytes for each unit of a sample's weight.
    ratio: float
    #: Of the samples' content, for sources that cannot say when they change.
    content: str


class _Example(NamedTuple):
    """A sample or a `SampleError`, how a message about it starts, and the weight of what it was made from."""

    sample: Any
    label: str
    weight: float


class Probe:
    """A few samples from across each split, which show its columns and their size."""

    def __init__(
        self,
        source: Source,
        transform: Transform | None,
        splits: Mapping[str, SplitSamples],
        cast: Mapping[str, str],
        resize: Mapping[str, ResizeRule],
        asked: Meaning,
        bases: Sequence[Index],
        neighbours: Sequence[Index],
        skip: bool,
    ) -> None:
        self._source, self._transform, self._skip = source, transform, skip
        self._failures: list[SampleError] = []
        inputs, self._examples = self._make(splits, 1)
        if not any(self._examples.values()):  # a transform that keeps few of its rows
            inputs, self._examples = self._make(splits, _MORE_PROBES)
        if not any(self._examples.values()):
            raise ConfigError(
                f"The transform gave no rows for {len(inputs):,} samples from across the source, so the "
                "columns are not known. Check it; or if it keeps that few, filter the source first."
            )
        made = {id(one): one.sample for own in self._examples.values() for one in own}.values()
        samples = [sample for sample in made if self._is_sound(sample)]
        said = Meaning(source.kinds, parse_classes(source.metadata.get("classes")))
        if transform and not _labels_are_kept(inputs, samples, said):
            said = Meaning({c: kind for c, kind in said.kinds.items() if not kind.is_numbered}, [])
        conformer = (
            Conformer.fitted(samples, asked, said, bases, neighbours) if samples else Conformer(said, {})
        )
        resizer = Resizer.fitted(resize, samples, conformer.meaning, asked.kinds)
        casts = Casts.fitted(cast if samples else {}, samples)
        self.changes = Changes(conformer, resizer, casts)
        self.notes = conformer.notes() + resizer.notes() + casts.notes() + suggestions(samples, cast)

    def _make(
        self, splits: Mapping[str, SplitSamples], times: int
    ) -> tuple[list[Any], dict[str, list[_Example]]]:
        """The source's own samples, and by split what is made of them."""
        source, transform = self._source, self._transform
        chosen = {name: samples.probes(times) for name, samples in splits.items()}
        weights = {index: weight for own in chosen.values() for index, weight in own.items()}
        indices = list(weights)
        inputs = list(source.probe(indices))
        made: Iterable[KeyedSample] = map(KeyedSample, count(), map(source.key, indices), inputs)
        if transform:
            made = list(transform.apply(made, lambda place: source.describe(indices[place])))
            if transform.batch_size:  # its rows belong to no one sample, so all of them speak for every split
                weight = sum(weights.values()) / max(len(made), 1)
                examples = [_Example(one.sample, "A row that the transform returned", weight) for one in made]
                return inputs, dict.fromkeys(splits, examples)
        found = {indices[one.place]: one.sample for one in made}
        return inputs, {
            name: [_Example(found[index], source.describe(index), weight) for index, weight in own.items()]
            for name, own in chosen.items()
        }

    def _is_sound(self, sample: Any) -> bool:
        """Whether `sample` is no error. An error is raised, or noted if errors are skipped."""
        if not isinstance(sample, SampleError):
            return True
        if not self._skip:
            raise sample
        self._failures.append(sample)
        return False

    def _mapped(self, function: Callable[[Any, str], Any], examples: Iterable[_Example]) -> list[_Example]:
        """The results of `function` for the `examples` that it does not refuse."""
        results = []
        for sample, label, weight in examples:
            try:
                results.append(_Example(function(single([sample]), label), label, weight))
            except SampleError as error:
                self._is_sound(error)
        return results

    def findings(self, split: str, base: Index | None) -> SplitFindings:
        """What the samples of `split` show. `base` is the dataset that is being appended to."""
        tried, self._failures = self._examples.pop(split), []
        changed = self._mapped(lambda sample, label: self.changes.apply(sample, label, {}), tried)
        samples, encoded = [one.sample for one in changed], []
        if samples:
            schema = schema_for_append(base, samples) if base else _usual_schema(samples, changed[0].label)
            if not (base or self._transform or self._source.example is None):
                schema = schema.refined(self._source.example)
            encoded = self._mapped(schema.encode, changed)
        if not encoded:
            raise SampleError(
                f"None of the {len(tried)} samples tried can be used. The first: {self._failures[0]}"
            )
        shapes: Shapes = {}
        for one in encoded:
            merge_shapes(shapes, one.sample.shapes)
        ratio = sum(ShardBuilder.cost(one.sample) for one in encoded) / sum(one.weight for one in encoded)
        sums = [digest(OWN_HASH, [one.sample.data]).encode() for one in encoded]
        is_versioned = has_versions(self._source) and not self._transform
        return SplitFindings(schema, shapes, ratio, "" if is_versioned else digest(OWN_HASH, sums))


def _labels_are_kept(inputs: Sequence[Any], outputs: Sequence[Any], said: Meaning) -> bool:
    """Whether a transform left the numbers of the classes as they were, as far as a few samples show."""
    for column in [column for column, kind in said.kinds.items() if kind == LABEL] or LABEL_COLUMNS:
        before, after = (
            [np.ravel(one[column]).tolist() for one in own if isinstance(one, Mapping) and column in one]
            for own in (inputs, outputs)
        )
        # A crop may drop some boxes, and a batch some samples.
        pairs = (
            zip(before, after, strict=True)
            if len(before) == len(after)
            else [(chain(*before), chain(*after))]
        )
        if (before and not after) or not all(set(new) <= set(old) for old, new in pairs):
            return False
    return True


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
