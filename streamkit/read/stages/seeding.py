"""Seeding what users' code draws from: the three global generators, and any that the code keeps itself."""

import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from streamkit.augment import Generators
from streamkit.order.hashing import hash_of
from streamkit.reachable import reachable


class RandomSource(NamedTuple):
    """A generator of any library, as the three things that are done to it."""

    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def _python(generator: Any) -> RandomSource:
    return RandomSource(generator.seed, generator.getstate, generator.setstate)


def _legacy_numpy(generator: Any) -> RandomSource:
    return RandomSource(lambda seed: generator.seed(seed >> 32), generator.get_state, generator.set_state)


def _numpy(generator: Any) -> RandomSource:
    bits = getattr(generator, "bit_generator", generator)
    set_state = partial(setattr, bits, "state")
    return RandomSource(lambda seed: set_state(type(bits)(seed).state), lambda: bits.state, set_state)


def _torch(generator: Any) -> RandomSource:
    return RandomSource(generator.manual_seed, generator.get_state, generator.set_state)


def _as_source(value: Any, devices: Collection[str]) -> RandomSource | None:
    """`value` as a source, if it is a generator that can be seeded."""
    kind = type(value)  # not `isinstance`, which would wake a lazy proxy
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _python(value)
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        return _numpy(value)
    if issubclass(kind, np.random.RandomState) and "MT19937" in str(value):  # it can reseed no other kind
        return _legacy_numpy(value)
    return _torch(value) if issubclass(kind, torch.Generator) and value.device.type in devices else None


def _global_generators() -> list[Any]:
    draws = random.seed, np.random.uniform
    return [*(getattr(draw, "__self__", None) for draw in draws), torch.default_generator]


def _device_sources(device: torch.device | None) -> list[RandomSource]:
    if device is None or device.type in ("cpu", "meta"):
        return []
    module = getattr(torch, device.type)
    if device.type == "cuda":
        module.init()
        return [_torch(module.default_generators[device.index])]
    return [RandomSource(module.manual_seed, module.get_rng_state, module.set_rng_state)]


class Seeder:
    """Seeds, saves and restores every generator that `functions` can draw from."""

    #: Generators that a fused transform draws from in place of the global ones.
    private: Generators | None = None

    def __init__(self, *functions: Any, device: torch.device | None = None) -> None:
        self._functions, self._device = functions, device
        self._devices = {"cpu", device.type if device else "cpu"}
        self._own: list[RandomSource] = []
        self._known: dict[int, Any] = {}  # their generators, by id
        #: Goes up whenever a search finds a generator that the one before did not.
        self.finds = 0
        self.search_again()

    @cached_property
    def _shared(self) -> list[RandomSource]:
        """The global generators.

        Found on first use, so that a reader with no transform never imports `np.random`.
        """
        # Not `torch.manual_seed`, which would reseed the GPUs too.
        everywhere = [_python(random), _legacy_numpy(np.random), _torch(torch.default_generator)]
        return everywhere + _device_sources(self._device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Seeder, self._functions

    def search_again(self) -> None:
        """Search around each of the next calls: one may make a generator, and the user may replace any."""
        self._searches_left = 4 if any(function is not None for function in self._functions) else 0

    def search(self, if_any_is_kept: bool = False) -> None:
        """Look for the functions' own generators, if a search is due."""
        if self._searches_left or (if_any_is_kept and self._own):
            self._searches_left = max(self._searches_left - 1, 0)
            found = reachable(self._functions, avoid=_global_generators())
            candidates = ((value, _as_source(value, self._devices)) for value in found)
            own = [(value, source) for value, source in candidates if source]
            self.finds += any(id(value) not in self._known for value, _ in own)
            self._known = {id(value): value for value, _ in own}
            self._own = [source for _, source in own]

    def seed(self, seed: int) -> None:
        for source in self._shared:
            source.seed(seed)
        for number, source in enumerate(self._own):
            source.seed(hash_of(seed, number))

    def capture(self) -> Callable[[], None]:
        """A function that puts the generators back as they are now."""
        states = [(source, source.get_state()) for source in self._shared + self._own]

        def restore() -> None:
            for source, state in states:
                source.set_state(state)

        return restore

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Leaves the generators as they were, for the training process's own use."""
        self.search()
        restore = self.capture()
        try:
            yield
        finally:
            restore()


class PrivateSeeder(Seeder):
    """Has generators of its own that draw as the global ones would, so it can run beside the training."""

    def __init__(self) -> None:
        super().__init__()
        self.private = Generators(torch.Generator(), random.Random())
        self._shared = [_torch(self.private.torch_generator), _python(self.private.python)]
