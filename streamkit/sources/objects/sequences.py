"""Python objects: anything with `len()` and `[i]`, or any iterable, and a function for each item."""

import os
import random
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.index import Index
from streamkit.reachable import code_of
from streamkit.sources.base import KeyOrigin, Source, is_skippable, own_key
from streamkit.sources.objects.iterables import IterableSource
from streamkit.sources.request import SourceRequest


def open_objects(request: SourceRequest) -> Source:
    """The source for a sequence or an iterable. Raises for anything that has no fixed order of samples."""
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
    if not indexed:
        return IterableSource(request)
    return ObjectSource(items, request.transform, request.batched)


class ObjectSource(Source):
    """The items of a sequence, each made into a sample."""

    applies_transform = True

    def __init__(self, items: Any, transform: Callable[[Any], Any] | None, batched: bool) -> None:
        self._items, self._transform = items, transform
        self._is_transformed = batched or transform is not None
        self._in_memory = type(items) in (list, tuple) and not self._is_transformed
        self._adds_key, self._first_key = True, 0
        self.description = f"a {type(items).__name__}"
        self.probes = 10_000 if self._in_memory else 32
        description = getattr(items, "data_description", None)
        if description:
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
        sample = self._made(index)
        if self._adds_key and isinstance(sample, Mapping) and sample and "key" not in sample:
            return {"key": self.key(index), **sample}
        return sample

    def _made(self, index: int) -> Any:
        """The sample that an item and the transform give, before a key is added."""
        if self._transform or type(self._items) not in (list, tuple):
            seed_generators(index)  # so that random transforms do not depend on the number of workers
        try:
            sample = self._items[index]
            return self._transform(sample) if self._transform else sample
        except Exception as error:
            if not is_skippable(error):
                raise
            raise SampleError(f"{self.describe(index)} could not be made: {error!r}.") from error

    def _name(self, index: int) -> str | None:
        """The key that an item shows before its sample is made."""
        item = self._items[index] if type(self._items) in (list, tuple) else None
        if not self._transform and isinstance(item, Mapping) and isinstance(item.get("key"), str):
            return str(item["key"])
        return str(item) if self._is_transformed and isinstance(item, str | os.PathLike) else None

    def key(self, index: int) -> str:
        name = self._name(index)
        return str(self._first_key + index) if name is None else name

    def split_keys(self) -> Iterable[str]:
        """The keys, with paths cut to the fewest last parts that tell all apart: folders may change."""
        keys = list(super().split_keys())
        if not self._is_transformed or self._name(0) is None or not os.path.exists(keys[0]):
            return keys
        paths = list(map(os.path.abspath, keys))
        distinct, parts, ends = len(set(paths)), 0, list[str]()
        while len(set(ends)) < distinct:
            parts += 1
            ends = ["/".join(path.split(os.sep)[-parts:]) for path in paths]
        return ends

    def key_origin(self) -> KeyOrigin:
        tried = range(len(self)) if self._in_memory else {0, len(self) // 2, len(self) - 1}
        for index in tried:
            with suppress(SampleError):
                if own_key(self._made(index)) not in (None, self._name(index)):
                    return KeyOrigin.SAMPLE
        return KeyOrigin.COUNTED if self._name(0) is None else KeyOrigin.SOURCE

    def count_from(self, first: int) -> None:
        self._first_key = first

    def witness(self, indices: Sequence[int]) -> str:
        if self._in_memory:  # to encode them again costs no more than to hash them
            return uuid.uuid4().hex
        items = map(self._items.__getitem__, indices) if type(self._items) in (list, tuple, range) else ()
        return repr([code_of(self._transform), *map(_appearance, items)])

    def continue_from(self, base: Index) -> None:
        self._adds_key = "key" in base.schema.names


def _appearance(item: Any, depth: int = 0) -> Any:
    """An item's numbers and texts, and the sizes and times of the files that they name."""
    if isinstance(item, Mapping | list | tuple) and depth < 2:
        return [_appearance(one, depth + 1) for one in (item.values() if isinstance(item, Mapping) else item)]
    if isinstance(item, str | os.PathLike):
        with suppress(OSError, ValueError):
            found = os.stat(item)
            return os.fspath(item), found.st_size, found.st_mtime_ns
    return item if isinstance(item, str | int | float) else None


@contextmanager
def generators_kept() -> Iterator[None]:
    """Restores the global random generators afterwards, since reading objects seeds them."""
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
    """Seed the global random generators of Python, numpy and torch."""
    random.seed(index)
    np.random.seed(index % 2**32)
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.manual_seed(index)
