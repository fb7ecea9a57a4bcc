"""An image that libraries' own code can be given, whose slowest methods run as kernels."""

import functools
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from streamkit.augment import pillow, warp
from streamkit.augment.kernels import Array

_TAPS = {Image.Resampling.NEAREST: 1, Image.Resampling.BILINEAR: 2, Image.Resampling.BICUBIC: 4}


class PackedImage(Image.Image):
    """An RGB image that stays an array until one of Pillow's own routines loads it."""

    def __init__(self, packed: Array, info: dict[Any, Any]) -> None:
        super().__init__()
        self._mode, self._size, self.info = "RGB", (packed.shape[1], packed.shape[0]), info.copy()
        self._packed: Array | None = np.ascontiguousarray(packed)

    @staticmethod
    def pixels_of(image: Image.Image) -> Array:
        """Any RGB image as an array, which must not be written to."""
        packed = getattr(image, "_packed", None)
        return pillow.read(image, range(image.height), range(image.width)) if packed is None else packed

    def load(self) -> Any:
        if self._packed is not None:
            self.im, self._packed = pillow.to_pillow(self._packed).im, None
        return super().load()

    def _new(self, im: Any) -> Image.Image:
        """What Pillow makes of such an image is one too, for the policy's next operation."""
        image = super()._new(im)
        image.__class__, vars(image)["_packed"] = PackedImage, None
        return image

    def transform(
        self,
        size: Any,
        method: Any,
        data: Any = None,
        resample: Any = 0,
        fill: int = 1,
        fillcolor: Any = None,
    ) -> Image.Image:
        is_affine = method == Image.Transform.AFFINE and data is not None and len(data) == 6
        taps = (
            _TAPS.get(resample) if is_affine and self.mode == "RGB" and fill == 1 and min(size) > 0 else None
        )
        fixed = _in_fixed_point(data, size) if taps == 1 else None
        if not taps or (taps == 1 and fixed is None):
            return super().transform(size, method, data, resample, fill, fillcolor)
        colour = int.from_bytes(Image.new("RGB", (1, 1), fillcolor or 0).tobytes(), "little")
        out = np.empty((size[1], size[0]), np.uint32)
        if taps == 1:
            warp.warp_to_nearest(self.pixels_of(self), fixed, colour, out)
        else:
            warp.warp(self.pixels_of(self), np.array(data, np.float64), taps, colour, out)
        return PackedImage(out, self.info)

    def point(self, lut: Any, mode: str | None = None) -> Image.Image:
        table = b""
        if self.mode == "RGB" and mode is None and type(lut) is list:
            with suppress(TypeError, ValueError):  # Pillow rounds and clips other numbers
                table = bytes(lut)
        if len(table) != 3 * 256:
            return super().point(lut, mode)
        out = np.empty((self.height, self.width), np.uint32)
        warp.look_up(self.pixels_of(self), np.frombuffer(table, np.uint8), out)
        return PackedImage(out, self.info)

    def filter(self, filter: Any) -> Image.Image:
        if filter is not ImageFilter.SMOOTH or self.mode != "RGB":
            return super().filter(filter)
        packed = self.pixels_of(self)
        out = packed.copy()
        warp.smooth(packed.view(np.uint8), out.view(np.uint8))
        return PackedImage(out, self.info)


def _in_fixed_point(matrix: Any, size: tuple[int, int]) -> Array | None:
    """A matrix as Pillow uses it for the nearest pixel. None where Pillow takes another route."""
    a, b, c, d, e, f = map(float, matrix)
    reach = (abs(a) + abs(d)) * size[0] + (abs(b) + abs(e)) * size[1] + abs(c) + abs(f)
    if b == d == 0 or not reach < 1 << (warp.PLACE_BITS - 1):
        return None
    from_corners = np.array([a, b, c + a * 0.5 + b * 0.5, d, e, f + d * 0.5 + e * 0.5])
    fixed: Array = np.floor(from_corners * (1 << warp.PLACE_BITS) + 0.5).astype(np.int64)
    return fixed


@functools.cache
def acts_as_pillow_does() -> bool:
    """Whether each kernel gives what this version of Pillow gives."""
    noise = np.random.default_rng(0)
    image = Image.fromarray(noise.integers(0, 256, (19, 23, 3), np.uint8))
    matrices = [(1, 0.3, 0, 0, 1, 0), (1, 0, 0, 0, 1, -2.25), (0.9, -0.4, 3.3, 0.4, 0.9, -4.1)]
    calls: list[Any] = [
        ("transform", (25, 18), Image.Transform.AFFINE, matrix, mode, 1, (9, 8, 7))
        for matrix in matrices
        for mode in _TAPS
    ]
    calls += [("point", noise.integers(0, 256, 3 * 256).tolist()), ("filter", ImageFilter.SMOOTH)]
    return all(
        getattr(PackedImage(PackedImage.pixels_of(image), {}), name)(*arguments).tobytes()
        == getattr(image, name)(*arguments).tobytes()
        for name, *arguments in calls
    )
