"""Where a transform's random numbers come from."""

import random
import threading
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

_DRAWS = {
    torch.multinomial,
    torch.rand,
    torch.randint,
    torch.randn,
    torch.randperm,
    torch.Tensor.normal_,
    torch.Tensor.uniform_,
}


class _DrawFrom(TorchFunctionMode):
    """Hands a generator to the torch functions that draw, on this thread alone."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _DRAWS:
            kwargs = {**(kwargs or {}), "generator": self._generator}
        return function(*args, **kwargs) if kwargs else function(*args)


class _Scratch(threading.local):
    """A number to draw into. It is made once and read without torch, whose every call drops the GIL."""

    def __init__(self) -> None:
        self.values = array("f", [0])
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(self.values, dtype=torch.float32)
            self.whole = torch.zeros(1, dtype=torch.int64, device="cpu")


_scratch = _Scratch()


@dataclass(frozen=True)
class Generators:
    """The two generators that torchvision draws from. None stands for torch's global one.

    Example:
        rng = Generators(torch.Generator(), random.Random())
        rng.seed(7)
    """

    torch_generator: torch.Generator | None
    python: random.Random

    def seed(self, seed: int) -> None:
        (self.torch_generator or torch.default_generator).manual_seed(seed)
        self.python.seed(seed)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        """The number that `torch.empty(1).uniform_(low, high)` would hold, or `torch.rand(1)`."""
        if torch.get_default_dtype() is not torch.float32:
            return torch.empty(1).uniform_(low, high, generator=self.torch_generator).item()
        _scratch.tensor.uniform_(low, high, generator=self.torch_generator)
        return _scratch.values[0]

    def log_uniform(self, low: float, high: float) -> float:
        """The number that `torch.empty(1).uniform_(low, high).exp()` would hold."""
        if torch.get_default_dtype() is not torch.float32:
            return torch.empty(1).uniform_(low, high, generator=self.torch_generator).exp().item()
        _scratch.tensor.uniform_(low, high, generator=self.torch_generator).exp_()
        return _scratch.values[0]

    def below(self, stop: int) -> int:
        """The number that `torch.randint(stop, (1,))` would hold."""
        return int(_scratch.whole.random_(0, stop, generator=self.torch_generator))

    def permutation(self, count: int) -> NDArray[np.int64]:
        return torch.randperm(count, generator=self.torch_generator).numpy()

    def redirected(self, function: Any) -> Any:
        """A library's own function, in which the name `random` means Python's generator of these."""
        if self.python is cast(random.Random, random):
            return function
        names = function.__globals__ | {"random": self.python}
        return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls torchvision's own code, and redirects its draws from torch's global generator."""
        if self.torch_generator is None:
            return function(*args)
        with _DrawFrom(self.torch_generator):
            return function(*args)


# The `random` module has the methods of its hidden instance.
GLOBAL_GENERATORS = Generators(None, cast(random.Random, random))
