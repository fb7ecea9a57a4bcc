"""Steps that change an image's type or scale."""

import torch

from streamkit.augment.canvas import Canvas, ImageKind
from streamkit.augment.generators import Generators
from streamkit.augment.steps.base import ImageStep, fuses, per_channel, single

_TENSORS = (ImageKind.TENSOR, ImageKind.TV_IMAGE)


@fuses("ToTensor", "timm.MaybeToTensor", "open_clip.MaybeToTensor")
class ToTensorStep(ImageStep):
    """A Pillow image or an array becomes a float32 tensor."""

    def accepts(self, kind: ImageKind) -> bool:
        return kind not in _TENSORS

    def covers(self, canvas: Canvas) -> bool:
        return torch.get_default_dtype() is torch.float32

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        canvas.convert(ImageKind.TENSOR)
        if canvas.eight_bit:
            canvas.to_float(divisor=255)


@fuses("PILToTensor", "timm.MaybePILToTensor")
class PILToTensorStep(ImageStep):
    """A Pillow image becomes a uint8 tensor."""

    light = True

    def accepts(self, kind: ImageKind) -> bool:
        return kind is ImageKind.PILLOW

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        canvas.convert(ImageKind.TENSOR)


@fuses("RGB", "open_clip.MaybeConvertMode")
class ConvertModeStep(ImageStep):
    """Leaves an image that has the mode already."""

    light = True

    def covers(self, canvas: Canvas) -> bool:
        wants_rgb = self.v2 or self.transform.mode == "RGB"
        return wants_rgb and canvas.kind is ImageKind.PILLOW and canvas.channels == 3

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        canvas.crop(0, 0, *canvas.shape[1:])  # the result is a copy


@fuses("ToImage")
class ToImageStep(ImageStep):
    """Any image becomes a `tv_tensors.Image`."""

    light = True

    def accepts(self, kind: ImageKind) -> bool:
        return True

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        canvas.convert(ImageKind.TV_IMAGE)


@fuses("ToPureTensor")
class ToPureTensorStep(ImageStep):
    """A `tv_tensors.Image` becomes a plain tensor."""

    light = True

    def accepts(self, kind: ImageKind) -> bool:
        return kind in _TENSORS

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        canvas.convert(ImageKind.TENSOR)


@fuses("ToDtype", "ConvertImageDtype")
class ToDtypeStep(ImageStep):
    """A uint8 tensor becomes a float32 one. torch makes the other conversions as fast as a kernel would."""

    def covers(self, canvas: Canvas) -> bool:
        dtype = self.transform.dtype
        return canvas.kind in _TENSORS and (
            dtype is torch.float32 or (dtype is torch.uint8 and canvas.eight_bit)
        )

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        if not canvas.eight_bit or self.transform.dtype is torch.uint8:
            return
        if not getattr(self.transform, "scale", True):
            canvas.to_float()
        elif self.v2:
            canvas.to_float(multiplier=1 / 255)
        else:
            canvas.to_float(divisor=255)

    def magnifies(self, eight_bit: bool) -> bool:
        return self.transform.dtype not in (torch.float32, torch.float64)


@fuses("Normalize")
class NormalizeStep(ImageStep):
    """Subtracts a mean and divides by a deviation, in the pass that writes the result."""

    def covers(self, canvas: Canvas) -> bool:
        mean, std = self._statistics(canvas)
        return bool(not canvas.eight_bit and mean and std and single(min(map(abs, std))))

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        canvas.normalize(*self._statistics(canvas))

    def trial_shapes(self) -> list[tuple[int, int, int]]:
        counts = (torch.as_tensor(values).numel() for values in (self.transform.mean, self.transform.std))
        return [(max(counts), 5, 7)]

    def _statistics(self, canvas: Canvas) -> tuple[list[float], list[float]]:
        mean, std = self.transform.mean, self.transform.std
        return per_channel(mean, canvas.channels) or [], per_channel(std, canvas.channels) or []
