"""A user's recipe as one fast callable."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from streamkit import system
from streamkit.augment.canvas import Allocator, Canvas, finished
from streamkit.augment.check import verify
from streamkit.augment.generators import GLOBAL_GENERATORS, Generators
from streamkit.augment.jit import compiling
from streamkit.augment.steps.base import ImageStep, TransformStep, step_class
from streamkit.augment.steps.structure import ContainerStep
from streamkit.errors import ConfigError


def _relate(steps: list[TransformStep]) -> None:
    """Settles what depends on a step's neighbours."""
    for number, step in enumerate(steps):
        step.later = steps[number + 1 :]
    for _, neighbours in groupby(steps, lambda step: isinstance(step, ImageStep)):
        run = list(neighbours)
        if all(isinstance(step, ImageStep) and step.light for step in run):
            for step in run:
                step.verdict = "not fused: with no costlier step beside it, torchvision is as fast"


def _recipes_under(root: TransformStep) -> Iterator[list[TransformStep]]:
    """The steps of a recipe, and then those of each that one of them holds."""
    yield (steps := list(root.walk()))
    for held in (held for step in steps for held in step.held):
        yield from _recipes_under(held)


class Translation:
    """A recipe's steps, for as long as none is added, removed or replaced."""

    def __init__(self, recipe: Any) -> None:
        self.root = step_class(recipe)(recipe)
        self._steps, self._verified = list[TransformStep](), False
        for steps in _recipes_under(self.root):
            _relate([step for step in steps if not isinstance(step, ContainerStep)])
            self._steps += steps
        for step in self._steps:
            if isinstance(step, ContainerStep):  # needs no Numba, and so is quick
                verify(step)
        self.thread_safe = all(step.keeps_to_its_generators for step in self._steps)

    def verify(self) -> None:
        if not self._verified:
            for step in self._steps:
                with compiling():
                    verify(step)
            self._verified = True

    def run(self, value: Any, rng: Generators, out: Allocator | None) -> Any:
        self.verify()
        return finished(self.root.run(value, rng), out)


class CompiledTransform:
    """Does what a torchvision recipe does, with the same draws, but faster. `compile_transform` makes one."""

    # An argument that is set here by mistake, rather than on the recipe, is refused instead of ignored.
    __slots__ = ("__weakref__", "_frozen", "_recipe", "_translation")

    def __init__(self, recipe: Callable[..., Any]) -> None:
        self._recipe, self._frozen = recipe, False
        self._translation = Translation(recipe)
        _alive.add(self)

    @property
    def recipe(self) -> Callable[..., Any]:
        """The user's own transform. A change to it holds from the next call."""
        return self._recipe

    @property
    def thread_safe(self) -> bool:
        """Whether every step is known, so that `apply` can keep all draws off the global generators."""
        return self._current().thread_safe

    def warm_up(self) -> None:
        """Compiles or loads the kernels and checks each step, which the first call does otherwise.

        It draws nothing from the global generators. A fork or an exit may come meanwhile.
        """
        self._current().verify()

    def fused_steps(self) -> dict[int, ImageStep]:
        """By the id of each one's transform."""
        self.warm_up()
        steps = list(self._current().root.walk())
        counts = Counter(id(step.transform) for step in steps)
        return {
            id(step.transform): step
            for step in steps
            if isinstance(step, ImageStep) and step.fused and counts[id(step.transform)] == 1
        }

    def freeze(self) -> None:
        """Stops looking for changes to the recipe at each call. For a copy that nobody else holds."""
        self._frozen = True

    def __call__(self, *inputs: Any, out: Allocator | None = None, **named: Any) -> Any:
        if len(inputs) != 1 or named:
            return self._recipe(*inputs, **named)
        return self._current().run(inputs[0], GLOBAL_GENERATORS, out)

    def apply(
        self, value: Any, rng: Generators, out: Allocator | None = None, overwrite: bool = False
    ) -> Any:
        """Transforms `value` with draws from `rng` alone.

        Args:
            value: What the recipe takes.
            rng: Private generators, which are left as the recipe would leave the global ones.
            out: Called at most once, as `out(shape, dtype)`, if the result is a uint8 or float32 image.
                If it returns a contiguous array, the result is a tensor over that memory.
            overwrite: Whether `value` may be written to, which saves a copy. Otherwise it never is.
        """
        translation = self._current()
        if not translation.thread_safe:
            raise ConfigError(
                "The transform has a step that streamkit does not know, and so cannot run on a thread. "
                f"If it was added during an epoch, add it between epochs instead.\n{self!r}"
            )
        return translation.run((overwrite and Canvas.open_to_overwrite(value)) or value, rng, out)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledTransform, (self._recipe,)

    def __repr__(self) -> str:
        self.warm_up()
        return "\n".join(["CompiledTransform(", *_describe(self._current().root, "    "), ")"])

    def _current(self) -> Translation:
        if not self._frozen and not self._translation.root.is_current():
            self._translation = Translation(self._recipe)
        return self._translation


def warm_up_quietly(transforms: Iterable[CompiledTransform]) -> None:
    with suppress(Exception):  # the first sample meets the same error, and reports it
        for transform in list(transforms):
            transform.warm_up()


_alive: weakref.WeakSet[CompiledTransform] = weakref.WeakSet()
# So that workers inherit the kernels, instead of each loading them in every epoch.
system.at_fork(before=lambda: warm_up_quietly(_alive))


def _describe(step: TransformStep, indent: str) -> Iterator[str]:
    name = getattr(step.transform, "__name__", type(step.transform).__name__)
    if step.fused and isinstance(step, ContainerStep):
        yield f"{indent}{name}"
        for child in step.children:
            yield from _describe(child, indent + "    ")
    else:
        yield f"{indent}{name}: {step.verdict}"
        for held in step.held:
            yield from _describe(held, indent + "    ")


def can_fuse(function: Any) -> bool:
    """Whether `function` is or holds a step that has a kernel. Imports neither Numba nor torchvision."""
    if isinstance(function, CompiledTransform):
        return True
    recipes = _recipes_under(step_class(function)(function))
    return any(isinstance(step, ImageStep) for steps in recipes for step in steps)


def compile_transform(recipe: Callable[..., Any], *, warm_up: bool = True) -> CompiledTransform:
    """Makes a torchvision transform faster, for any loader, without changing what it does.

    The result makes the same random draws, can be pickled, and says what was fused when it is printed.

    Args:
        recipe: A transform of torchvision's v1 or v2, usually a `Compose`. Unknown steps run as they are.
        warm_up: Whether to compile now, or only at the first call or fork.

    Example:
        fast = sk.compile_transform(Compose([RandomResizedCrop(224), ToTensor()]))
        tensor = fast(Image.open("photo.jpg"))
    """
    if not callable(recipe):
        raise ConfigError(f"`recipe` is a {type(recipe).__name__}. Give a transform, such as a Compose.")
    compiled = recipe if isinstance(recipe, CompiledTransform) else CompiledTransform(recipe)
    if warm_up:
        compiled.warm_up()
    return compiled
