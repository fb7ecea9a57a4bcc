"""Transforms that hold other transforms."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from streamkit.augment.generators import Generators
from streamkit.augment.steps.base import TransformStep, altered, fuses, single, step_class


class ContainerStep(TransformStep):
    """A transform that runs some of its children. Subclasses write `choose`."""

    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        self.children = [step_class(child)(child) for child in self._transforms()]

    def choose(self, rng: Generators) -> Sequence[TransformStep]:
        """Makes the transform's draws, and returns the children to run."""
        raise NotImplementedError

    def run(self, value: Any, rng: Generators) -> Any:
        if not self.fused:
            return super().run(value, rng)
        for child in self.choose(rng):
            value = child.run(value, rng)
        return value

    @property
    def keeps_to_its_generators(self) -> bool:
        return self.fused

    def with_children(self, make: Callable[[int], Any]) -> Any:
        """A copy of the transform, with what `make` gives for each child's number."""
        return altered(self.transform, transforms=list(map(make, range(len(self.children)))))

    def is_current(self) -> bool:
        transforms = self._transforms()
        if not super().is_current() or len(transforms) != len(self.children):
            return False
        for child, transform in zip(self.children, transforms, strict=True):
            if child.transform is not transform or not child.is_current():
                return False
        return True

    def _transforms(self) -> Any:
        return (
            self.transform if isinstance(self.transform, torch.nn.Sequential) else self.transform.transforms
        )


@fuses("Compose", "Sequential")
class ComposeStep(ContainerStep):
    """Runs every child."""

    def choose(self, rng: Generators) -> Sequence[TransformStep]:
        return self.children


@fuses("RandomApply")
class RandomApplyStep(ContainerStep):
    """Runs every child or none."""

    def choose(self, rng: Generators) -> Sequence[TransformStep]:
        below = operator.lt if self.v2 else operator.le
        return self.children if below(rng.uniform(), single(self.transform.p)) else ()


@fuses("RandomChoice")
class RandomChoiceStep(ContainerStep):
    """Runs one child. v1 draws it from Python's generator, and v2 from torch's."""

    def choose(self, rng: Generators) -> Sequence[TransformStep]:
        if not self.v2:
            return rng.python.choices(self.children, self.transform.p)
        index = torch.multinomial(torch.tensor(self.transform.p), 1, generator=rng.torch_generator)
        return [self.children[int(index)]]

    def call(self, value: Any, rng: Generators) -> Any:
        return super().call(value, rng) if self.v2 else self.call_redirected(value, rng)


@fuses("open_clip.color_jitter", "open_clip.gray_scale")
class OpenClipChanceStep(ContainerStep):
    """Runs its one child or not, by Python's generator."""

    def choose(self, rng: Generators) -> Sequence[TransformStep]:
        return self.children if rng.python.random() < self.transform.p else ()

    def call(self, value: Any, rng: Generators) -> Any:
        return self.call_redirected(value, rng)

    def with_children(self, make: Callable[[int], Any]) -> Any:
        return altered(self.transform, transf=make(0))

    def _transforms(self) -> Any:
        return [getattr(self.transform, "transf", None)]
