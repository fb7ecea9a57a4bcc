"""Steps that move pixels."""

import functools
import math
from typing import Any

import torch
from PIL import Image

from streamkit.augment.canvas import Canvas, ImageKind
from streamkit.augment.generators import Generators
from streamkit.augment.resample import EXACT, FILTERS, Resampler
from streamkit.augment.steps.base import ImageStep, fuses, per_channel, stand_in

_PILLOW_FILTERS = {
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
    Image.Resampling.LANCZOS: "lanczos",
}
_CROP_TRIES = 10


def _whole_numbers(value: Any, least: int) -> list[int]:
    """An int or a sequence of ints as a list. It is empty for anything else, or if one is below `least`."""
    numbers = list(value) if isinstance(value, list | tuple) else [value]
    return numbers if all(type(number) is int and number >= least for number in numbers) else []


def _size(transform: Any) -> list[int]:
    return _whole_numbers(transform.size, least=1)


def _sides(padding: Any) -> list[int]:
    """Left, top, right and bottom, from one, two or four numbers. It is empty for any other padding."""
    numbers = _whole_numbers(padding, least=0)
    return numbers * (4 // len(numbers)) if len(numbers) in (1, 2, 4) else []


@fuses("RandomHorizontalFlip")
class HorizontalFlipStep(ImageStep):
    """Swaps left and right."""

    light = True

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        if self.chance(rng):
            canvas.mirror()


@fuses("RandomVerticalFlip")
class VerticalFlipStep(ImageStep):
    """Swaps top and bottom."""

    light = True

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        if self.chance(rng):
            canvas.flip()


@fuses("CenterCrop")
class CenterCropStep(ImageStep):
    """Keeps the middle, and pads an image that is too small with zeros."""

    light = True

    def covers(self, canvas: Canvas) -> bool:
        return len(_size(self.transform)) == 2

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        height, width = self.transform.size
        short, narrow = max(height - canvas.shape[1], 0), max(width - canvas.shape[2], 0)
        if short or narrow:
            sides = narrow // 2, short // 2, (narrow + 1) // 2, (short + 1) // 2
            canvas.pad(sides, "constant", [0] * canvas.channels)
        canvas.crop(
            round((canvas.shape[1] - height) / 2), round((canvas.shape[2] - width) / 2), height, width
        )


class PaddingStep(ImageStep):
    """A transform with a `fill` and a `padding_mode`."""

    light = True

    def can_pad(self, canvas: Canvas, sides: list[int]) -> bool:
        mode, fill = self.transform.padding_mode, self.transform.fill
        levels = per_channel(fill, canvas.channels)
        if not sides or not levels or (canvas.eight_bit and any(level not in range(256) for level in levels)):
            return False
        takes_colours = mode == "constant" and (self.v2 or canvas.kind is ImageKind.PILLOW)
        if not isinstance(fill, (int, float, list, tuple) if takes_colours else (int, float)):
            return False
        if mode in ("reflect", "symmetric"):
            return max(sides[1::2]) < canvas.shape[1] and max(sides[::2]) < canvas.shape[2]
        return mode in ("constant", "edge")

    def pad(self, canvas: Canvas, sides: list[int]) -> None:
        if any(sides):
            fill = per_channel(self.transform.fill, canvas.channels) or []
            canvas.pad(sides, self.transform.padding_mode, fill)


@fuses("Pad")
class PadStep(PaddingStep):
    """Adds a border."""

    def covers(self, canvas: Canvas) -> bool:
        return self.can_pad(canvas, _sides(self.transform.padding))

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        self.pad(canvas, _sides(self.transform.padding))


@fuses("RandomCrop")
class RandomCropStep(PaddingStep):
    """Pads if asked to, and keeps a random part."""

    def covers(self, canvas: Canvas) -> bool:
        size, border = _size(self.transform), self._border()
        if len(size) != 2 or not border:
            return False
        # v1 pads for a shortfall in a second go, which a mirrored border would show.
        can_grow = self.transform.pad_if_needed and self.transform.padding_mode in ("constant", "edge")
        if any(self._shortfall(canvas, border)) and not can_grow:
            return False
        return self.can_pad(canvas, border)

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        if self.v2:
            params = self.make_params(canvas, rng)
            self.pad(canvas, params["padding"])
            canvas.crop(params["top"], params["left"], params["height"], params["width"])
            return
        border = self._border()
        self.pad(
            canvas, [side + more for side, more in zip(border, self._shortfall(canvas, border), strict=True)]
        )
        canvas.crop(*rng.call(self.transform.get_params, stand_in(canvas.shape), self.transform.size))

    def _border(self) -> list[int]:
        sides = _sides(0 if self.transform.padding is None else self.transform.padding)
        # v2 keeps them as left, right, top and bottom.
        return sides[::2] + sides[1::2] if self.v2 else sides

    def _shortfall(self, canvas: Canvas, border: list[int]) -> list[int]:
        """What `pad_if_needed` adds to each side."""
        short = self.transform.size[0] - canvas.shape[1] - sum(border[1::2])
        narrow = self.transform.size[1] - canvas.shape[2] - sum(border[::2])
        return [max(narrow, 0), max(short, 0)] * 2


def filter_name(mode: Any) -> str:
    return str(_PILLOW_FILTERS.get(mode) or getattr(mode, "value", mode))


class ResamplingStep(ImageStep):
    """A transform with an `interpolation` and `antialias`."""

    @property
    def interpolation(self) -> str:
        return filter_name(self.transform.interpolation)

    def resampler(self, canvas: Canvas) -> Resampler:
        if canvas.kind is ImageKind.PILLOW:
            return Resampler.PILLOW
        if canvas.eight_bit:
            return Resampler.TORCH_UINT8 if self.v2 else Resampler.TORCH_FLOAT_ROUNDED
        return Resampler.TORCH_FLOAT

    def can_resize(self, canvas: Canvas, new_width: int) -> bool:
        channels, height, width = canvas.shape
        if self.interpolation not in FILTERS or getattr(self.transform, "antialias", True) is not True:
            return False
        if self.interpolation == "lanczos" and canvas.kind is not ImageKind.PILLOW:
            return False
        if channels != 3 and self.resampler(canvas) in EXACT:
            return False
        # Pillow's versions differ on a tall sliver, and torch weighs the rows of a single column otherwise.
        return height <= 100 * width if canvas.kind is ImageKind.PILLOW else new_width > 1

    def resize(self, canvas: Canvas, size: tuple[int, int]) -> None:
        canvas.resize(size, self.interpolation, self.resampler(canvas))

    def rounds_otherwise(self, canvas: Canvas) -> bool:
        return self.resampler(canvas) not in EXACT


@fuses("Resize")
class ResizeStep(ResamplingStep):
    """Resizes to a height and width, or to a shorter side."""

    def covers(self, canvas: Canvas) -> bool:
        height, width = self._new_size(canvas)
        return height > 0 and width > 0 and self.can_resize(canvas, width)

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        self.resize(canvas, self._new_size(canvas))

    def _new_size(self, canvas: Canvas) -> tuple[int, int]:
        """Zeros for arguments that are left to torchvision."""
        size, limit = _size(self.transform), self.transform.max_size
        if len(size) == 2 and limit is None:
            return size[0], size[1]
        if len(size) != 1 or not (limit is None or _whole_numbers(limit, least=size[0] + 1)):
            return 0, 0
        _, height, width = canvas.shape
        short, long = size[0], int(size[0] * max(height, width) / min(height, width))
        if limit and long > limit:
            short, long = int(limit * short / long), limit
        return (long, short) if width <= height else (short, long)


@fuses("RandomResizedCrop")
class RandomResizedCropStep(ResamplingStep):
    """Keeps a random part, and resizes it."""

    def covers(self, canvas: Canvas) -> bool:
        _, height, width = canvas.shape
        size, ratio = _size(self.transform), self.transform.ratio
        never_empty = width >= min(ratio) and height * max(ratio) >= 1
        return never_empty and len(size) == 2 and self.can_resize(canvas, size[1])

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        canvas.crop(*self._draw_part(*canvas.shape[1:], rng))
        self.resize(canvas, tuple(self.transform.size))

    def _draw_part(self, height: int, width: int, rng: Generators) -> tuple[int, int, int, int]:
        """Its top, left, height and width. torchvision's own draws drop the GIL more often."""
        scale, ratio = self.transform.scale, self.transform.ratio
        logs = self.transform._log_ratio.tolist() if self.v2 else _logs(torch.get_default_dtype(), *ratio)
        for _ in range(_CROP_TRIES):
            area, aspect = height * width * rng.uniform(scale[0], scale[1]), rng.log_uniform(*logs[:2])
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                return rng.below(height - rows + 1), rng.below(width - columns + 1), rows, columns
        # The middle, in the nearest shape that is allowed.
        rows = round(width / min(ratio)) if width / height < min(ratio) else height
        columns = round(height * max(ratio)) if width / height > max(ratio) else width
        return (height - rows) // 2, (width - columns) // 2, rows, columns


@functools.lru_cache(typed=True)
def _logs(default_dtype: torch.dtype, *numbers: float) -> list[float]:
    """As torch rounds them, which depends on its default type."""
    return torch.tensor(numbers).log().tolist()


@fuses("timm.RandomResizedCropAndInterpolation")
class TimmResizedCropStep(RandomResizedCropStep):
    """The same with Python's generator, which may also choose the filter."""

    @property
    def _filters(self) -> list[str]:
        modes = self.transform.interpolation
        return list(map(filter_name, modes if isinstance(modes, list | tuple) else [modes]))

    @property
    def interpolation(self) -> str:
        """The one that is hardest to follow."""
        return max(self._filters, key=lambda name: (name not in FILTERS, name == "lanczos"))

    def paint(self, canvas: Canvas, rng: Generators) -> None:
        transform, name = self.transform, self.interpolation
        get_params = rng.redirected(transform.get_params)
        canvas.crop(*get_params(stand_in(canvas.shape), transform.scale, transform.ratio))
        if isinstance(transform.interpolation, list | tuple):
            name = rng.python.choice(self._filters)
        canvas.resize(tuple(transform.size), name, self.resampler(canvas))
