"""The user's function, called on a source's samples one by one or in batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.codecs.arrays import is_tensor
from streamkit.mds.columns import JsonValue
from streamkit.media.files import ImageFile, image_or_array
from streamkit.sources.base import is_skippable, own_key
from streamkit.sources.chunks import as_rows
from streamkit.sources.files.names import text_hash
from streamkit.sources.objects.sequences import seed_generators

#: Stands between the key of a batch's first sample and a row's number, in a key that is made up for the row.
ROW_MARK = "+"


class KeyedSample(NamedTuple):
    """A sample or a `SampleError`, with the place and the key of the first input that it was made from."""

    place: int
    key: str
    sample: Any


@dataclass(frozen=True)
class Transform:
    """The user's function. It gives one sample for each, or with a `batch_size` any number."""

    function: Callable[[Any], Any]
    batch_size: int | None = None
    #: Whether a dict that has no key is given one.
    adds_key: bool = True

    def apply(self, inputs: Iterable[KeyedSample], describe: Callable[[int], str]) -> Iterator[KeyedSample]:
        """Yield the function's results for `inputs`. `describe` names the input at a place."""
        remaining = iter(inputs)
        while batch := list(islice(remaining, self.batch_size or 1)):
            yield from (one for one in batch if isinstance(one.sample, SampleError))
            sound = [one for one in batch if not isinstance(one.sample, SampleError)]
            if sound:
                yield from self._results(sound, describe)

    def _results(self, batch: Sequence[KeyedSample], describe: Callable[[int], str]) -> Iterator[KeyedSample]:
        place, key = batch[0].place, own_key(batch[0].sample) or batch[0].key
        seed_generators(text_hash(key) >> 1)  # so that random numbers do not depend on the workers
        try:
            samples = [_as_read(one.sample) for one in batch]
            result = self.function(as_columns(samples) if self.batch_size else samples[0])
        except Exception as error:
            if not is_skippable(error):
                raise
            if len(batch) > 1:  # one at a time, which finds the sample that is at fault
                yield from (made for one in batch for made in self._results([one], describe))
            else:
                failure = SampleError(f"{describe(place)} could not be transformed: {error!r}.")
                failure.__cause__ = error
                yield KeyedSample(place, key, failure)
            return
        for number, sample in enumerate(rows_in(result) if self.batch_size else [result]):
            if self.adds_key and isinstance(sample, Mapping) and sample and "key" not in sample:
                sample = {"key": f"{key}{ROW_MARK}{number}" if self.batch_size else key, **sample}
            yield KeyedSample(place, key, sample)


def as_columns(samples: Sequence[Any]) -> Any:
    """A dict of lists; or the list itself, if the samples are not dicts."""
    if not all(isinstance(sample, Mapping) for sample in samples):
        return list(samples)
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: [sample.get(name) for sample in samples] for name in names}


def is_column(values: Any) -> bool:
    """Whether `values` can be a value for each row: a list or an array, and not one text or dict."""
    is_sized = hasattr(values, "__len__") and getattr(values, "ndim", True)
    return bool(is_sized) and not isinstance(values, str | bytes | Mapping)


def rows_in(result: Any) -> Iterator[dict[str, Any]]:
    """The rows of what a function returned for a batch."""
    columns: dict[str, Any] = dict(result) if isinstance(result, Mapping) else {"": None}
    for name, values in columns.items():
        if not is_column(values):
            raise ConfigError(
                f"With `batch_size`, the function must return a dict of lists or arrays, not {result!r:.80}. "
                "Return a value for each row, or leave `batch_size` out."
            )
        if is_tensor(values):  # one copy from the device, and not one for each row
            columns[name] = values.detach().cpu()
    if len(set(map(len, columns.values()))) > 1:
        lengths = ", ".join(f"{name!r} has {len(values):,}" for name, values in columns.items())
        raise ConfigError(
            f"The function's columns differ in length: {lengths}. Give each a value for each row."
        )
    return as_rows(columns)


def _as_read(value: Any) -> Any:
    """A source's sample as a reader of the dataset would get it."""
    if type(value) in (str, int, float):
        return value
    if isinstance(value, ImageFile):
        return image_or_array(value.data, turn=True)
    if isinstance(value, JsonValue):
        return value.value
    if type(value) is dict:
        return {name: _as_read(inner) for name, inner in value.items()}
    is_list_of_files = type(value) is list and value and isinstance(value[0], ImageFile | JsonValue | dict)
    return list(map(_as_read, value)) if is_list_of_files else value
