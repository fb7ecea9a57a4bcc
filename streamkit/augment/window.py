"""Pixels that are read only once it is known which of them are wanted.

They come as planes of (channels, height, width) with any strides, or packed as Pillow keeps RGB: a uint32
array of (height, width) whose fourth byte means nothing.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from streamkit.augment.kernels import Array, pack

PadMode = Literal["constant", "edge", "reflect", "symmetric"]


def as_slice(span: range) -> slice:
    """The slice that picks `span` from an array."""
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step)


def bounds(span: range) -> tuple[int, int]:
    """The lowest index and one past the highest, whichever way `span` runs."""
    return (span.start, span.stop) if span.step > 0 else (span.stop + 1, span.start + 1)


class Window(NamedTuple):
    """Some rows and columns of a source. A range that counts down is a flip."""

    source: Callable[[range, range], Array]
    rows: range
    columns: range

    @classmethod
    def over(cls, pixels: Array) -> "Window":
        height, width = pixels.shape[-2:]
        return cls(
            lambda rows, columns: pixels[..., as_slice(rows), as_slice(columns)], range(height), range(width)
        )

    def part(self, rows: slice, columns: slice) -> "Window":
        return Window(self.source, self.rows[rows], self.columns[columns])

    def read(self) -> Array:
        return self.source(self.rows, self.columns)


def is_packed(pixels: Array) -> bool:
    return pixels.ndim == 2


def as_planes(pixels: Array) -> Array:
    return pixels[..., None].view(np.uint8).transpose(2, 0, 1)[:3] if is_packed(pixels) else pixels


def as_packed(pixels: Array) -> Array:
    if is_packed(pixels):
        return pixels
    packed = np.empty(pixels.shape[1:], np.uint32)
    pack(pixels.astype(np.uint8, copy=False), packed)
    return packed


def padded(pixels: Array, sides: Sequence[int], mode: PadMode, fill: Sequence[float]) -> Array:
    left, top, right, bottom = sides
    *channels, height, width = pixels.shape
    if mode != "constant":
        return np.pad(pixels, [(0, 0)] * len(channels) + [(top, bottom), (left, right)], mode)
    colour = np.array(fill)[:, None, None]
    out = np.empty((*channels, top + height + bottom, left + width + right), pixels.dtype)
    out[...] = as_packed(colour) if is_packed(pixels) else colour
    out[..., top : top + height, left : left + width] = pixels
    return out
