"""Rotations, affine maps, and the policies that choose among those and tables of levels."""

from typing import Any

from streamkit.augment.canvas import Canvas, ImageKind
from streamkit.augment.generators import Generators
from streamkit.augment.steps.base import ImageStep, fuses


@fuses("RandAugment", "TrivialAugmentWide", "AutoAugment", "RandomRotation", "RandomAffine")
class WarpingStep(ImageStep):
    """The library's own code and draws, on an image whose warps, tables and smoothing are kernels."""

    def covers(self, canvas: Canvas) -> bool:
        # v2 looks up a dict of fills by the image's exact type.
        has_one_fill = not isinstance(getattr(self.transform, "fill", None), dict)
        return canvas.kind is ImageKind.PILLOW and canvas.channels == 3 and has_one_fill

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        canvas.become(self.call(canvas.as_image(), rng))

    def call(self, value: Any, rng: Generators) -> Any:
        return rng.call(self.transform, value)

    def magnifies(self, eight_bit: bool) -> bool:
        return eight_bit


@fuses("timm.RandAugment", "timm.AutoAugment")
class TimmPolicyStep(WarpingStep):
    """It draws from Python's and numpy's global generators, in many functions."""

    @property
    def keeps_to_its_generators(self) -> bool:
        return False

    def covers(self, canvas: Canvas) -> bool:
        choices = getattr(self.transform, "policy", None) or [getattr(self.transform, "ops", [None])]
        functions = (getattr(operation, "aug_fn", None) for choice in choices for operation in choice)
        return super().covers(canvas) and all(getattr(f, "__module__", "") == self._home for f in functions)
