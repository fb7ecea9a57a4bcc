"""Pillow's affine warp to the last bit, on an image that libraries' own code can be given."""

import math
from typing import Any

import numpy as np
from PIL import Image

from streamkit.augment.jit import kernel
from streamkit.augment.kernels import Array
from streamkit.augment.pillow import to_pillow

_SMOOTH = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)


@kernel("void(Array(uint32, 2, 'C', readonly=True), float64[::1], boolean, uint32, uint32[:, ::1])")
def warp(packed: Array, matrix: Array, is_cubic: bool, fill: int, out: Array) -> None:
    """`matrix` takes each pixel's centre to its place in `packed`.

    A shear or a shift lands exactly on the rows or on the columns, and then needs a quarter of the work.
    """
    height, width = packed.shape

    def between(a: float, b: float, c: float, d: float, share: float) -> float:
        """From `b` toward `c`."""
        if not is_cubic:
            return b + (c - b) * share
        return b + share * ((c - a) + share * ((2 * (a - b) + c - d) + share * (b - a - c + d)))

    def level(row: int, column: int, shift: int) -> float:
        return float(np.int32(packed[np.uint64(row), np.uint64(column)] >> shift & 255))

    def along(row: int, columns: tuple[int, int, int, int], shift: int, share: float) -> float:
        b = level(row, columns[1], shift)
        if share == 0:
            return b
        a, d = (level(row, columns[0], shift), level(row, columns[3], shift)) if is_cubic else (0.0, 0.0)
        return between(a, b, level(row, columns[2], shift), d, share)

    def around(middle: int, size: int) -> tuple[int, int, int, int]:
        return max(middle - 1, 0), max(middle, 0), min(middle + 1, size - 1), min(middle + 2, size - 1)

    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            across = matrix[0] * (x + 0.5) + matrix[1] * (y + 0.5) + matrix[2]
            down = matrix[3] * (x + 0.5) + matrix[4] * (y + 0.5) + matrix[5]
            if not (0 <= across < width and 0 <= down < height):
                out[y, x] = fill
                continue
            left, top = math.floor(across - 0.5), math.floor(down - 0.5)
            right, below = across - 0.5 - left, down - 0.5 - top
            columns, rows, pixel = around(left, width), around(top, height), 0
            for shift in range(0, 24, 8):
                value = along(rows[1], columns, shift, right)
                if below:
                    first = along(rows[0], columns, shift, right) if is_cubic else 0.0
                    last = along(rows[3], columns, shift, right) if is_cubic else 0.0
                    value = between(first, value, along(rows[2], columns, shift, right), last, below)
                pixel |= int(min(max(value, 0.0), 255.0)) << shift
            out[y, x] = pixel


class WarpingImage(Image.Image):
    """An image like any other, but for the speed of `transform`, which `rotate` calls too."""

    @staticmethod
    def of(image: Image.Image) -> Image.Image:
        """`image` itself, which nobody else may hold."""
        image.__class__ = WarpingImage
        return image

    def _new(self, im: Any) -> Image.Image:
        return self.of(super()._new(im))

    def transform(
        self,
        size: Any,
        method: Any,
        data: Any = None,
        resample: Any = 0,
        fill: int = 1,
        fillcolor: Any = None,
    ) -> Image.Image:
        is_smooth = method == Image.Transform.AFFINE and resample in _SMOOTH and self.mode == "RGB"
        if not (is_smooth and fill == 1 and min(size) > 0 and data is not None and len(data) == 6):
            return self.of(super().transform(size, method, data, resample, fill, fillcolor))
        colour = int.from_bytes(Image.new("RGB", (1, 1), fillcolor or 0).tobytes(), "little")
        packed = np.frombuffer(self.tobytes("raw", "RGBX"), np.uint32).reshape(self.height, self.width)
        out = np.empty((size[1], size[0]), np.uint32)
        warp(packed, np.array(data, np.float64), resample == Image.Resampling.BICUBIC, colour, out)
        image = self.of(to_pillow(out))
        image.info = self.info.copy()
        return image


def warps_as_pillow_does() -> bool:
    noise = np.random.default_rng(0)
    image = Image.fromarray(noise.integers(0, 256, (19, 23, 3), np.uint8))
    matrices = [(1, 0.3, 0, 0, 1, 0), (1, 0, 0, 0, 1, -2.25), (0.9, -0.4, 3.3, 0.4, 0.9, -4.1)]
    calls = [
        ((25, 18), Image.Transform.AFFINE, matrix, mode, 1, (9, 8, 7))
        for matrix in matrices
        for mode in _SMOOTH
    ]
    warping = WarpingImage.of(image.copy())
    return all(warping.transform(*call).tobytes() == image.transform(*call).tobytes() for call in calls)
