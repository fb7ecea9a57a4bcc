"""Kernels for what augmentation policies ask of Pillow, with its results to the last bit.

They take and give packed RGB: a uint32 array of (height, width).
"""

import numpy as np

from streamkit.augment.jit import helper, kernel
from streamkit.augment.kernels import Array, i32, index

_PACKED = "Array(uint32, 2, 'C', readonly=True)"
_BYTES = "Array(uint8, 2, 'C', readonly=True)"
#: The nearest pixel is found with whole numbers that have this many bits after the point.
PLACE_BITS = 16


@helper
def _level(word: int, channel: int) -> float:
    return float(i32(word >> (8 * channel & 31) & 255))


@helper
def _cubic(a: float, b: float, c: float, d: float, share: float) -> float:
    """From `b` toward `c`."""
    return b + share * ((c - a) + share * ((2 * (a - b) + c - d) + share * (b - a - c + d)))


@helper
def _mix_across(words: Array, shares: Array, taps: int, out: Array) -> None:
    """Each channel of the second row of `words`, moved toward the third by 1, 2 or 4 taps."""
    for channel in range(3):
        if taps == 4:
            for x in range(len(shares)):
                a, b = _level(words[0, x], channel), _level(words[1, x], channel)
                c, d = _level(words[2, x], channel), _level(words[3, x], channel)
                out[channel, x] = _cubic(a, b, c, d, shares[x])
        elif taps == 2:
            for x in range(len(shares)):
                b, c = _level(words[1, x], channel), _level(words[2, x], channel)
                out[channel, x] = b + (c - b) * shares[x]
        else:
            for x in range(len(shares)):
                out[channel, x] = _level(words[1, x], channel)


@helper
def _mix_down(lines: Array, shares: Array, taps: int) -> None:
    """The same for four lines of levels. The result replaces the second."""
    for channel in range(3):
        a, b, c, d = lines[0, channel], lines[1, channel], lines[2, channel], lines[3, channel]
        if taps == 4:
            for x in range(len(shares)):
                b[x] = _cubic(a[x], b[x], c[x], d[x], shares[x])
        elif taps == 2:
            for x in range(len(shares)):
                b[x] += (c[x] - b[x]) * shares[x]


@helper
def _locate(start: float, step: float, shift: float, size: int, pixels: Array, shares: Array) -> bool:
    """Along one axis: the pixel before each place and the way from it to the next, or -2 if it is outside.

    It returns whether any place lies between two pixels.
    """
    is_between = False
    for x in range(len(shares)):
        place = step * (i32(x) + 0.5) + start + shift
        pixel = np.floor(place - 0.5)
        shares[x] = place - 0.5 - pixel
        pixels[x] = i32(pixel if (place >= 0) & (place < size) else -2.0)
        is_between |= shares[x] != 0
    return is_between


@kernel(f"void({_PACKED}, float64[::1], int64, uint32, uint32[:, ::1])")
def warp(packed: Array, matrix: Array, taps: int, fill: int, out: Array) -> None:
    """A bilinear (2 taps) or bicubic (4) warp. `matrix` takes each pixel's centre to its place in `packed`.

    A row is made in several short loops, which vectorise. A shear or a shift lands exactly on the rows or
    on the columns, and then needs one tap on that axis.
    """
    (height, width), count, source = packed.shape, out.shape[1], packed.reshape(-1)
    left, top, right, below = np.empty(count, i32), np.empty(count, i32), np.empty(count), np.empty(count)
    places, words, lines = (
        np.empty(count, np.uint32),
        np.empty((4, count), np.uint32),
        np.empty((4, 3, count)),
    )
    for y in range(len(out)):
        across = taps if _locate(matrix[1] * (y + 0.5), matrix[0], matrix[2], width, left, right) else 1
        down = taps if _locate(matrix[4] * (y + 0.5), matrix[3], matrix[5], height, top, below) else 1
        for row in range(down < 4, down + (down < 4)):
            for column in range(across < 4, across + (across < 4)):
                for x in range(count):
                    line = min(max(i32(top[x] + row - 1), i32(0)), i32(height - 1))
                    places[x] = line * width + min(max(i32(left[x] + column - 1), i32(0)), i32(width - 1))
                for x in range(count):
                    words[column, x] = source[places[x]]
            _mix_across(words, right, across, lines[row])
        _mix_down(lines, below, down)
        for x in range(count):
            red = i32(min(max(lines[1, 0, x], 0.0), 255.0))
            green = i32(min(max(lines[1, 1, x], 0.0), 255.0))
            blue = i32(min(max(lines[1, 2, x], 0.0), 255.0))
            out[y, x] = fill if min(left[x], top[x]) == -2 else np.uint32(red | green << 8 | blue << 16)


@kernel(f"void({_PACKED}, int64[::1], uint32, uint32[:, ::1])")
def warp_to_nearest(packed: Array, matrix: Array, fill: int, out: Array) -> None:
    """`matrix` is in fixed point, and takes each pixel's corner to its place."""
    height, width = packed.shape
    for y in range(len(out)):
        across, down = matrix[1] * y + matrix[2], matrix[4] * y + matrix[5]
        step_across, step_down = matrix[0], matrix[3]
        for x in range(out.shape[1]):
            column = index((across + step_across * x) >> PLACE_BITS)
            row = index((down + step_down * x) >> PLACE_BITS)
            out[y, x] = packed[row, column] if column < index(width) and row < index(height) else fill


@kernel(f"void({_PACKED}, Array(uint8, 1, 'C', readonly=True), uint32[:, ::1])")
def look_up(packed: Array, table: Array, out: Array) -> None:
    """`table` has the 256 new levels of each channel in turn."""
    for y in range(len(out)):
        for x in range(out.shape[1]):
            word = packed[y, x]
            green, blue = table[index(256 + (word >> 8 & 255))], table[index(512 + (word >> 16 & 255))]
            out[y, x] = table[index(word & 255)] | green << 8 | blue << 16


@kernel(f"void({_BYTES}, uint8[:, ::1])")
def smooth(rows: Array, out: Array) -> None:
    """`ImageFilter.SMOOTH` on the bytes of packed rows. It leaves the border of `out` as it is."""
    for y in range(1, len(rows) - 1):
        for x in range(rows.shape[1] - 8):
            total = 4 * rows[y, index(x + 4)]
            for near in range(3):
                line = y + near - 1
                total += rows[line, x] + rows[line, index(x + 4)] + rows[line, index(x + 8)]
            out[y, index(x + 4)] = i32(np.float32(i32(total)) * np.float32(1 / 13) + np.float32(0.5))
