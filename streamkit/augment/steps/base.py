"""What every step is, and how a transform finds its step."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
import torch

from streamkit.augment.canvas import Canvas, ImageKind, finished
from streamkit.augment.generators import Generators

S = TypeVar("S", bound="type[TransformStep]")

_STEPS: "dict[str, type[TransformStep]]" = {}
#: The name of the step for objects that hold recipes, whatever their class.
HOLDER = ""
_NUMBERS = frozenset({float, int})
_METHODS = frozenset({"forward", "get_params", "make_params", "transform"})
#: What a subclass may have and still do just what its parent does. Python itself adds most of these.
_HARMLESS = frozenset(
    f"__{name}__"
    for name in (
        *("init", "repr", "doc", "module", "annotations", "annotate_func", "annotations_cache"),
        *("firstlineno", "static_attributes", "slotnames"),
    )
)


class TransformStep:
    """One transform of a recipe. This base class runs it as it is.

    A step reads its transform's arguments at every call, so a change to them takes effect at once.
    """

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self._acting_class = _acting_class(type(transform))
        self._home = self._acting_class.__module__
        self.v2 = self._home.startswith("torchvision.transforms.v2")
        self._customised = is_customised(transform)
        self.children: list[TransformStep] = []
        self.held: list[TransformStep] = []  # recipes of its own, which it calls as it likes
        self.later: Sequence[TransformStep] = ()  # the steps that come after this one in the recipe
        # Both are set by the self-check.
        self.fused = False
        self.verdict: str | None = None

    @staticmethod
    def suits(transform: Any) -> bool:
        """For a step that is not found by its transform's class."""
        return False

    def run(self, value: Any, rng: Generators) -> Any:
        """Takes and returns what the transform does, or a canvas that stands in for it."""
        return self.call(finished(value), rng)

    def call(self, value: Any, rng: Generators) -> Any:
        """The user's own path."""
        return rng.call(self.transform, value)

    def call_redirected(self, value: Any, rng: Generators) -> Any:
        """The same, for a class whose methods draw from the module `random`."""
        cls, twin = self._acting_class, altered(self.transform)
        for name, member in vars(cls).items():
            if isinstance(member, staticmethod):
                vars(twin)[name] = rng.redirected(member.__func__)
            elif isinstance(member, FunctionType) and not name.startswith("__"):
                vars(twin)[name] = functools.partial(rng.redirected(member), twin)
        return rng.call(rng.redirected(cls.__call__), twin, value)

    @property
    def keeps_to_its_generators(self) -> bool:
        """Whether it is sure to draw only from those that `run` is given."""
        return False

    def magnifies(self, eight_bit: bool) -> bool:
        """Whether a last digit that an earlier step rounded differently may grow past the tolerance here."""
        # Many of torchvision's other steps have thresholds or tables of levels.
        is_lambda = type(self.transform).__name__ == "Lambda"
        return eight_bit and self._home.startswith(("torchvision.", "timm.")) and not is_lambda

    def walk(self) -> Iterator["TransformStep"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def is_current(self) -> bool:
        """Whether the recipe still has the steps that it had when this was made."""
        return is_customised(self.transform) == self._customised


class ImageStep(TransformStep):
    """A transform that works on a canvas. Subclasses write `paint`, and `covers` if they have limits."""

    # A step that only copies pixels gains nothing, unless a costlier one beside it needs a pass anyway.
    light = False

    @property
    def keeps_to_its_generators(self) -> bool:
        return True

    def covers(self, canvas: Canvas) -> bool:
        """Whether `paint` gives torchvision's result. It must not if torchvision would refuse or warn."""
        return True

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        """Makes the transform's draws, and changes the canvas as it would change the image."""
        raise NotImplementedError

    def accepts(self, kind: ImageKind) -> bool:
        # Which of v1's results keep the type `tv_tensors.Image` is an accident of their operations.
        return kind is not ImageKind.ARRAY and (self.v2 or kind is not ImageKind.TV_IMAGE)

    def magnifies(self, eight_bit: bool) -> bool:
        return False

    def rounds_otherwise(self, canvas: Canvas) -> bool:
        """Whether a pixel's last digit may differ from torchvision's."""
        return False

    def trial_shapes(self) -> list[tuple[int, int, int]]:
        """The images of the self-check, which makes any `size` 30 at most."""
        return [(3, 37, 54), (3, 13, 6), (1, 35, 32)]

    def takes(self, canvas: Canvas) -> bool:
        return self.accepts(canvas.kind) and self.covers(canvas) and not self.is_magnified(canvas)

    def run(self, value: Any, rng: Generators) -> Any:
        if self.fused:
            canvas = value if isinstance(value, Canvas) else Canvas.open(value)
            if canvas and self.takes(canvas):
                self.paint(canvas, rng)
                return canvas
        return super().run(value, rng)

    def call(self, value: Any, rng: Generators) -> Any:
        if not self._home.startswith("torchvision."):
            return self.call_redirected(value, rng)
        # The input may be a read-only view of a shard.
        in_place = vars(self.transform).get("inplace")
        return rng.call(altered(self.transform, inplace=False) if in_place else self.transform, value)

    def chance(self, rng: Generators) -> bool:
        """Draws whether to act, with the transform's probability `p`."""
        return rng.uniform() < single(self.transform.p)

    def make_params(self, canvas: Canvas, rng: Generators) -> Any:
        """A v2 transform's own draws."""
        return rng.call(self.transform.make_params, [stand_in(canvas.shape)])

    def is_magnified(self, canvas: Canvas) -> bool:
        """Whether a later step needs this one's result to a last digit that `paint` may not give."""
        return self.rounds_otherwise(canvas) and any(step.magnifies(canvas.eight_bit) for step in self.later)


def fuses(*names: str) -> Callable[[S], S]:
    """Registers a step for torchvision's classes of these names, in v1 and v2; or for "package.Class"."""

    def register(step: S) -> S:
        _STEPS.update(dict.fromkeys(names, step))
        return step

    return register


def _acting_class(cls: type) -> type:
    """The class itself; or its parent, if it changes only how it is built."""
    if len(cls.__bases__) != 1 or cls.__module__.startswith("torchvision."):
        return cls
    (parent,) = cls.__bases__
    # v2 copies `get_params` into each subclass.
    is_same = all(n in _HARMLESS or getattr(cls, n, None) is getattr(parent, n, cls) for n in vars(cls))
    return _acting_class(parent) if is_same and parent is not object else cls


def registered_step(cls: type) -> type[TransformStep] | None:
    """The step for what this class does. It is found by name, so that its library need not be imported."""
    cls = _acting_class(cls)
    if cls is torch.nn.Sequential or cls.__module__.startswith("torchvision.transforms."):
        return _STEPS.get(cls.__name__)
    return _STEPS.get(f"{cls.__module__.partition('.')[0]}.{cls.__name__}")


def is_customised(transform: Any) -> bool:
    """Whether an instance has hooks or methods of its own. torch has no public way to ask about hooks."""
    state = getattr(transform, "__dict__", {})
    hooks = state.get("_forward_hooks") or state.get("_forward_pre_hooks")
    return bool(hooks) or not state.keys().isdisjoint(_METHODS)


def step_class(transform: Any) -> type[TransformStep]:
    step = registered_step(type(transform))
    if step is None:
        return _STEPS[HOLDER] if _STEPS[HOLDER].suits(transform) else TransformStep
    return TransformStep if is_customised(transform) else step


def altered(transform: Any, **arguments: Any) -> Any:
    """A copy of a transform with other arguments."""
    other = copy.copy(transform)
    vars(other).update(arguments)
    return other


@functools.lru_cache(maxsize=256)
def stand_in(shape: tuple[int, int, int]) -> torch.Tensor:
    """An image without memory, for torchvision's functions that ask only for a size."""
    return torch.empty(()).expand(shape)


def single(number: float) -> float:
    """A number as torch rounds it beside a float32 tensor."""
    return float(np.float32(number))


def _plain(value: Any) -> Any:
    """An array, a tensor or one of their scalars as Python's numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def per_channel(values: Any, channels: int) -> list[float] | None:
    """A number for each channel, from one number or as many. None for anything else."""
    values = _plain(values)
    numbers = list(values) if isinstance(values, (list, tuple)) else [values]
    if not _NUMBERS.issuperset(map(type, numbers)):
        numbers = list(map(_plain, numbers))
    if len(numbers) in (1, channels) and _NUMBERS.issuperset(map(type, numbers)):
        return numbers * (channels // len(numbers))
    return None
