"""Antialiased resizing, with the weights and the rounding of the library that it stands in for."""

import functools
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from PIL import Image

from streamkit.augment import kernels
from streamkit.augment.kernels import WEIGHT_BITS, Array
from streamkit.augment.window import Window, as_packed, as_planes, as_slice


class Resampler(Enum):
    """Whose routine is followed. The first two take RGB only, and are matched exactly."""

    PILLOW = auto()
    TORCH_UINT8 = auto()
    TORCH_FLOAT = auto()
    TORCH_FLOAT_ROUNDED = auto()


def _triangle(distance: Array) -> Array:
    return np.where(distance < 1, 1 - distance, 0)


def _cubic(distance: Array) -> Array:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _lanczos(distance: Array) -> Array:
    return np.where(distance < 3, np.sinc(distance) * np.sinc(distance / 3), 0)


# Each filter's reach in pixels, and its weight at a distance.
FILTERS = {"bilinear": (1, _triangle), "bicubic": (2, _cubic), "lanczos": (3, _lanczos)}
EXACT = (Resampler.PILLOW, Resampler.TORCH_UINT8)


class Taps(NamedTuple):
    """For each output row or column: the first input that it mixes, how many, and with which weights."""

    first: Array
    counts: Array
    weights: Array

    def select(self, span: range) -> tuple["Taps", slice]:
        """The taps of some outputs, counted from the first input that they need, and those inputs."""
        if span == range(len(self.first)):
            return self, slice(None)
        first, counts, weights = (np.ascontiguousarray(array[as_slice(span)]) for array in self)
        low, high = (0, -1) if span.step > 0 else (-1, 0)
        return Taps(first - first[low], counts, weights), slice(first[low], first[high] + counts[high])


@functools.lru_cache(maxsize=1024)
def _taps(before: int, after: int, interpolation: str, resampler: Resampler) -> Taps:
    reach, weigh = FILTERS[interpolation]
    precision = np.float64 if resampler in EXACT else np.float32
    scale = float(precision(before / after))
    stretch = max(scale, 1.0)
    centres = ((np.arange(after) + 0.5) * scale).astype(precision).astype(np.float64)
    first = np.maximum(centres - reach * stretch + 0.5, 0).astype(np.int32)
    counts = np.minimum(centres + reach * stretch + 0.5, before).astype(np.int32) - first
    offsets = np.arange(counts.max())
    weights = weigh(np.abs((first[:, None] + offsets - centres[:, None] + 0.5) * (1 / stretch)))
    weights *= offsets < counts[:, None]
    weights /= weights.sum(axis=1, keepdims=True)
    return Taps(
        first, counts, _whole(weights, resampler) if resampler in EXACT else weights.astype(np.float32)
    )


def _whole(weights: Array, resampler: Resampler) -> Array:
    """Weights in fixed point. torch keeps only as many bits as fit an int16."""
    bits, largest = WEIGHT_BITS, weights.max()
    while resampler is Resampler.TORCH_UINT8 and largest * (1 << bits) + 0.5 >= 1 << 15:
        bits -= 1
    rounded: Array = (weights * (1 << bits) + np.copysign(0.5, weights)).astype(np.int32)
    return rounded * np.int32(1 << (WEIGHT_BITS - bits))


def _transposed(words: Array) -> Array:
    out = np.empty(words.shape[::-1], words.dtype)
    kernels.transpose(words.view(np.uint32), out.view(np.uint32))
    return out


def _mix_rows(image: Array, taps: Taps) -> Array:
    image = np.ascontiguousarray(image)
    out = np.empty((len(taps.first), image.shape[1]), image.dtype)
    mix = kernels.mix_float_rows if image.dtype == np.float32 else kernels.mix_packed_rows
    mix(image, *taps, out)
    return out


def _mix_columns(image: Array, taps: Taps) -> Array:
    if image.dtype == np.float32:  # only whole rows vectorise well
        return _transposed(_mix_rows(_transposed(image), taps))
    out = np.empty((len(image), len(taps.first)), np.uint32)
    kernels.mix_packed_columns(image, *taps, out)
    return out


@functools.cache
def _pillow_may_go_down_first() -> bool:
    """Pillow rounds between its two passes, and its newer versions choose their order by the sizes."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 16), np.uint8))
    return image.resize((15, 20)) != image.resize((15, 40)).resize((15, 20))


def resized(window: Window, size: tuple[int, int], interpolation: str, resampler: Resampler) -> Window:
    """`window` at a new (height, width). Only what is read of it is computed."""
    height, width = size
    all_down = _taps(len(window.rows), height, interpolation, resampler)
    all_across = _taps(len(window.columns), width, interpolation, resampler)
    mostly_shortened = len(window.rows) - height > max(2 * (len(window.columns) - width), 0)
    down_first = resampler is Resampler.PILLOW and mostly_shortened and _pillow_may_go_down_first()

    def source(rows: range, columns: range) -> Array:
        down, needed_rows = all_down.select(rows)
        across, needed_columns = all_across.select(columns)
        pixels = window.part(needed_rows, needed_columns).read()
        if down_first:
            return _mix_columns(_mix_rows(as_packed(pixels), down), across)
        if resampler in EXACT:
            return _mix_rows(_mix_columns(as_packed(pixels), across), down)
        planes = np.require(as_planes(pixels), np.float32, ["A"])
        planes = np.stack([_mix_rows(_mix_columns(plane, across), down) for plane in planes])
        if resampler is Resampler.TORCH_FLOAT_ROUNDED:
            np.rint(planes.clip(0, 255, out=planes), out=planes)
        return planes

    return Window(source, range(height), range(width))
