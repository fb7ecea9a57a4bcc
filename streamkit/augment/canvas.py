"""One image on its way through fused steps."""

import sys
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamkit.augment import kernels, pillow
from streamkit.augment.kernels import Array
from streamkit.augment.packed_image import PackedImage
from streamkit.augment.resample import Resampler, resized
from streamkit.augment.unscaled import Unscaled
from streamkit.augment.window import PadMode, Window, as_packed, as_planes, bounds, is_packed, padded

# Gives the memory for a result of this shape and type, or None to have it allocated.
Allocator = Callable[[tuple[int, ...], torch.dtype], Array | None]

_ALL, _REVERSED = slice(None), slice(None, None, -1)


class ImageKind(Enum):
    """The Python type that the recipe would hold the image in."""

    PILLOW = "PIL.Image"
    ARRAY = "numpy.ndarray"
    TENSOR = "torch.Tensor"
    TV_IMAGE = "tv_tensors.Image"


def tv_image_class() -> Any:
    """None until the user has imported v2."""
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


class Canvas:
    """Stands in for an image, and puts off crops, flips, resizing and scaling until pixels are needed.

    It never writes to the image that `open` was given.
    """

    def __init__(
        self, original: Any, kind: ImageKind, window: Window, channels: int, eight_bit: bool
    ) -> None:
        self.kind, self.channels, self.eight_bit = kind, channels, eight_bit
        self._original = original  # None once anything has changed
        self._info = original.info if kind is ImageKind.PILLOW else {}
        self._window = window
        self._planes: Array | None = None  # what the window looks at, if that is this canvas's own memory
        # Each value is still to become `(value * multiplier / divisor - mean) / std`.
        self._factors: tuple[float, float] | None = None
        self._statistics: tuple[Sequence[float], Sequence[float]] | None = None

    @classmethod
    def open(cls, value: Any) -> "Canvas | None":
        """None unless `value` is a single image of a kind that the kernels take."""
        if isinstance(value, Image.Image):
            window = pillow.window_on(value) if value.width and value.height else None
            return window and cls(value, ImageKind.PILLOW, window, len(value.mode), eight_bit=True)
        if type(value) is np.ndarray and value.ndim in (2, 3):
            # torch refuses the other strides.
            if any(stride < 0 or stride % value.itemsize for stride in value.strides):
                return None
            kind, pixels = ImageKind.ARRAY, np.atleast_3d(value).transpose(2, 0, 1)
        elif type(value) is torch.Tensor or type(value) is tv_image_class():
            kind = ImageKind.TENSOR if type(value) is torch.Tensor else ImageKind.TV_IMAGE
            try:
                pixels = value.numpy()
            except (TypeError, RuntimeError):  # on a GPU, needs gradients, or has no NumPy type
                return None
        else:
            return None
        if pixels.ndim != 3 or not pixels.size or pixels.dtype not in (np.uint8, np.float32):
            return None
        return cls(value, kind, Window.over(pixels), len(pixels), pixels.dtype == np.uint8)

    @classmethod
    def open_to_overwrite(cls, value: Any) -> "Canvas | None":
        """For a tensor that nobody else holds, which is edited where it lies if the kernels can take it."""
        canvas = cls.open(value) if type(value) is torch.Tensor else None
        if canvas and not canvas.eight_bit and value.is_contiguous():
            canvas._planes = value.numpy()
        return canvas

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, len(self._window.rows), len(self._window.columns)

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self._look_at(self._window.part(slice(top, top + height), slice(left, left + width)))

    def mirror(self) -> None:
        self._look_at(self._window.part(_ALL, _REVERSED))

    def flip(self) -> None:
        self._look_at(self._window.part(_REVERSED, _ALL))

    def resize(self, size: tuple[int, int], interpolation: str, resampler: Resampler) -> None:
        if size != self.shape[1:]:
            self._move_to(resized(self._scaled_window(), size, interpolation, resampler))

    def pad(self, sides: Sequence[int], mode: PadMode, fill: Sequence[float]) -> None:
        """`sides` are left, top, right and bottom, and `fill` has a value for each channel."""
        self._move_to(Window.over(padded(self._scaled_window().read(), sides, mode, fill)))

    def convert(self, kind: ImageKind) -> None:
        if kind is not self.kind:
            self.kind, self._original = kind, None

    def to_float(self, multiplier: float = 1, divisor: float = 1) -> None:
        """Makes an 8-bit image a float32 one. v1 divides by 255, and v2 multiplies by its inverse."""
        self.eight_bit, self._factors, self._original = False, (multiplier, divisor), None

    def normalize(self, mean: Sequence[float], std: Sequence[float]) -> None:
        if self._statistics:
            self.edit()
        self._statistics, self._original = (mean, std), None

    def edit(self) -> Array:
        """The image as float32 planes, for the caller to change in place."""
        planes, (_, rows, columns) = self._planes, self._window
        flipped = rows.step < 0 or columns.step < 0
        if planes is None or planes.shape != self.shape or flipped or self._is_scaled:
            planes = self._render(np.empty(self.shape, np.float32))
            self.replace(planes)
        return planes

    def replace(self, planes: Array) -> None:
        """Takes contiguous float32 planes as the image, and as its own."""
        self._look_at(Window.over(planes))
        self._planes, self.channels, self._info = planes, len(planes), {}
        self._factors = self._statistics = None

    def as_image(self) -> PackedImage:
        """An RGB image for Pillow's own routines, whose result `become` takes."""
        return PackedImage(as_packed(self._window.read()), self._info)

    def become(self, image: Image.Image) -> None:
        self._move_to(Window.over(PackedImage.pixels_of(image)))
        self._info = image.info

    def unscaled(self) -> Unscaled | None:
        """In place of `finish`, if 8-bit RGB only remains to be scaled."""
        if not self._factors or self.channels != 3:
            return None
        kind = tv_image_class() if self.kind is ImageKind.TV_IMAGE else torch.Tensor
        return Unscaled(np.ascontiguousarray(as_packed(self._window.read())), self._scaling(), kind)

    def finish(self, out: Allocator | None = None) -> Any:
        """The image as the recipe would return it. A tensor lies in the memory that `out` gives."""
        if self.kind is ImageKind.PILLOW and self._original is None:
            image = pillow.to_pillow(self._window.read())
            image.info.update(self._info)
            return image
        row = None
        if out and self.kind in (ImageKind.TENSOR, ImageKind.TV_IMAGE):
            row = out(self.shape, torch.uint8 if self.eight_bit else torch.float32)
        if row is not None:
            if row.shape != self.shape:
                raise ValueError(f"`out` gave an array of {row.shape} for an image of {self.shape}")
            pixels = self._render(row)
        elif self._original is not None:
            return self._original
        else:
            pixels = self._render(np.empty(self.shape, np.uint8)) if self.eight_bit else self.edit()
        tensor = torch.from_numpy(pixels)
        return tensor.as_subclass(tv_image_class()) if self.kind is ImageKind.TV_IMAGE else tensor

    @property
    def _is_scaled(self) -> bool:
        return bool(self._factors or self._statistics)

    def _look_at(self, window: Window) -> None:
        self._window, self._original = window, None

    def _move_to(self, window: Window) -> None:
        """Looks at another source."""
        self._look_at(window)
        self._planes = None

    def _scaled_window(self) -> Window:
        if self._is_scaled:
            self.edit()
        return self._window

    def _scaling(self) -> Array:
        multiplier, divisor = self._factors or (1, 1)
        count = self.channels
        mean, std = self._statistics or ([0] * count, [1] * count)
        return np.array([[multiplier] * count, [divisor] * count, mean, std], np.float32)

    def _render(self, out: Array) -> Array:
        """Does all that was put off, in one pass over `out`."""
        if self._planes is not None and out.dtype == np.float32:
            _, rows, columns = self._window
            left, mirrored = bounds(columns)[0], columns.step < 0
            kernels.store(self._planes, rows.start, rows.step, left, mirrored, self._scaling(), out)
            return out
        pixels = self._window.read()
        if out.dtype == np.float32 and is_packed(pixels):
            kernels.unpack(pixels.ravel(), self._scaling(), out.reshape(3, -1))
        elif out.dtype == np.float32 and (self._is_scaled or pixels.strides[-1] < 0):
            mirrored = pixels.strides[-1] < 0  # which NumPy copies slowly
            planes = np.require(pixels[..., ::-1] if mirrored else pixels, np.float32, ["C", "A", "W"])
            kernels.store(planes, 0, 1, 0, mirrored, self._scaling(), out)
        else:
            out[...] = as_planes(pixels)
        return out


def finished(value: Any, out: Allocator | None = None) -> Any:
    """What the recipe would hold now, where `value` may be a canvas."""
    if isinstance(value, Canvas) and getattr(out, "takes_unscaled", False) and (unscaled := value.unscaled()):
        return unscaled
    if out and isinstance(value, torch.Tensor):
        value = Canvas.open(value) or value
    return value.finish(out) if isinstance(value, Canvas) else value
