"""Python objects: anything with `len()` and `[i]`, or any iterable, and a function for each item."""

import os
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any

import numpy as np

from streamkit.errors import ConfigError, SampleError, StreamkitWarning
from streamkit.mds.index import Index
from streamkit.sources.base import Source, is_skippable
from streamkit.sources.objects.iterables import IterableSource
from streamkit.sources.request import SourceRequest


def open_objects(request: SourceRequest) -> Source:
    items = request.source
    torch = sys.modules.get("torch")
    getter = getattr(type(items), "__getitem__", None)
    in_turn = torch and getter is torch.utils.data.Dataset.__getitem__  # which only raises
    indexed = hasattr(items, "__len__") and getter is not None and not in_turn
    if isinstance(items, Mapping | Set | bytes) or not (indexed or isinstance(items, Iterable)):
        raise ConfigError(
            f"Cannot convert a {type(items).__name__}: give a path, a URL, a sequence with len() and [i], or "
            "an iterable that gives its samples in a fixed order."
        )
    if torch and isinstance(items, torch.utils.data.DataLoader) and items.batch_sampler is not None:
        raise ConfigError("A DataLoader gives batches, not samples. Convert its `dataset`.")
    if request.transform is not None and not callable(request.transform):
        raise ConfigError("`transform` must be a function that makes a sample from an item.")
    if not indexed:
        return IterableSource(request)
    return ObjectSource(items, request.transform, divided=len(request.shares) > 1)


class ObjectSource(Source):
    """The items of a sequence, each made into a sample. `divided` says that their keys choose splits."""

    def __init__(self, items: Any, transform: Callable[[Any], Any] | None, divided: bool) -> None:
        self._items, self._transform, self._divided = items, transform, divided
        self._in_memory = type(items) in (list, tuple) and transform is None
        self._adds_key = True
        self.description = f"a {type(items).__name__}"
        self.probes = 10_000 if self._in_memory else 32
        if description := getattr(items, "data_description", None):
            meaning = description.processor.served_meaning(transform is not None)
            self.kinds, classes, is_sure = meaning.kinds, meaning.classes, bool(meaning.numbered)
        else:  # as torchvision's `ImageFolder` has them
            classes = list(getattr(items, "classes", ())) if hasattr(items, "class_to_idx") else []
            is_sure = not (transform or getattr(items, "target_transform", None))
        self.metadata = {"classes": classes} if classes and is_sure else {}
        self.doubted_classes = [] if is_sure else classes

    def __len__(self) -> int:
        # The `len` of a StreamingDataset is one rank's part of an epoch.
        return int(self._items.size) if hasattr(self._items, "data_description") else len(self._items)

    def __getitem__(self, index: int) -> Any:
        if not self._in_memory:
            seed_generators(
                index
            )  # so that a dataset with random transforms is the same for any number of workers
        try:
            sample = self._items[index]
            sample = self._transform(sample) if self._transform else sample
        except Exception as error:
            if not is_skippable(error):
                raise
            raise SampleError(f"{self.describe(index)} could not be made: {error!r}.") from error
        if self._adds_key and isinstance(sample, Mapping) and sample and "key" not in sample:
            return {"key": self.key(index), **sample}
        return sample

    def key(self, index: int) -> str:
        item = self._items[index] if type(self._items) in (list, tuple) else None
        if self._in_memory and isinstance(item, Mapping) and isinstance(item.get("key"), str):
            return str(item["key"])
        return str(item if self._transform and isinstance(item, str | os.PathLike) else index)

    def continue_from(self, base: Index) -> None:
        self._adds_key = "key" in base.schema.names

    def probe(self, indices: Sequence[int]) -> Iterable[Any]:
        samples = list(self.read_many(indices))
        if self._divided and any(map(self._brings_its_own_key, indices, samples)):
            warnings.warn(
                "Splits are chosen before the samples are made, so by each item's index, not its `key`: "
                "adding or reordering items moves samples between splits. To keep them put, pass a list of "
                "the keys, as text, and a `transform` that makes a sample from its key.",
                StreamkitWarning,
                stacklevel=2,
            )
        return samples

    def _brings_its_own_key(self, index: int, sample: Any) -> bool:
        own = sample.get("key") if isinstance(sample, Mapping) else None
        return isinstance(own, str | int) and str(own) != self.key(index) == str(index)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Reading objects seeds the global generators, which in the caller's own process must not show."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


def seed_generators(index: int) -> None:
    random.seed(index)
    np.random.seed(index % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(index)
