"""The loops over pixels.

They work on planes: a contiguous float32 array of (channels, height, width), which holds an 8-bit image as
whole numbers up to 255. Each library's operations are kept in its own order and precision, because a
difference of one level would grow to many in a later step. Nothing is reordered by the compiler, so the
bits do not depend on how an array is aligned.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from streamkit.augment.jit import helper, kernel, multiply_add

Array: TypeAlias = NDArray[Any]
Real: TypeAlias = Any  # a float32, which a Python float beside it would widen

# Whose arithmetic a kernel follows.
PILLOW, V1, V2 = range(3)
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
# 8-bit images are resampled with whole-number weights that have this many bits after the point.
WEIGHT_BITS = 22

_LANES = 256
_STRIP_ROWS = 128
_WORDS = "Array(uint32, 2, 'A', readonly=True)"
_PLANES = "float32[:, :, ::1]"
_PIXELS = "float32[:, ::1]"  # planes with each channel in one line
_TAPS = "int32[::1], int32[::1]"
f32, i32 = np.float32, np.int32
# An unsigned index spares Numba's test for a negative one, which would stop a loop from being vectorised.
index = np.uint64


@helper
def _clamp(value: Real, top: Real) -> Real:
    """Keeps NaN, as torch does."""
    value = f32(0) if value < 0 else value
    return top if value > top else value


@helper
def _gray(red: Real, green: Real, blue: Real, dialect: int, eight_bit: bool) -> Real:
    if dialect == PILLOW:
        gray = (red * f32(19595) + green * f32(38470) + blue * f32(7471) + f32(32768)) * f32(1 / 65536)
    elif dialect == V1:
        gray = red * f32(0.2989) + green * f32(0.587) + blue * f32(0.114)
    else:
        gray = multiply_add(blue, f32(0.114), multiply_add(green, f32(0.587), red * f32(0.2989)))
    return np.floor(gray) if eight_bit else gray


@helper
def _blend(value: Real, other: Real, factor: float, dialect: int, eight_bit: bool) -> Real:
    if dialect == PILLOW:
        mixed = other + f32(factor) * (value - other)
    elif dialect == V1:
        mixed = f32(factor) * value + f32(1 - factor) * other
    else:
        mixed = multiply_add(other, f32(1 - factor), value * f32(factor))
    return np.floor(_clamp(mixed, f32(255))) if eight_bit else _clamp(mixed, f32(1))


@helper
def _to_gray(pixels: Array, out: Array, dialect: int, eight_bit: bool) -> None:
    for i in range(len(out)):
        out[i] = _gray(pixels[0, i], pixels[1, i], pixels[2, i], dialect, eight_bit)


@kernel(f"void({_PIXELS}, float32[::1], int64, boolean)")
def to_gray(pixels: Array, out: Array, dialect: int, eight_bit: bool) -> None:
    _to_gray(pixels, out, dialect, eight_bit)


@helper
def _mean(values: Array) -> float:
    """Summed in lanes, since the compiler may not reorder one sum to vectorise it."""
    lanes = np.zeros(_LANES)
    for start in range(0, len(values), _LANES):
        for i in range(min(_LANES, len(values) - start)):
            lanes[i] += values[index(start + i)]
    total = 0.0
    for lane in lanes:
        total += lane
    return total / len(values)


@helper
def _blend_with_level(pixels: Array, level: Real, factor: float, dialect: int, eight_bit: bool) -> None:
    for channel in range(len(pixels)):
        for i in range(pixels.shape[1]):
            pixels[channel, i] = _blend(pixels[channel, i], level, factor, dialect, eight_bit)


@helper
def _blend_with_gray(pixels: Array, gray: Array, factor: float, dialect: int, eight_bit: bool) -> None:
    """A channel at a time: with all three in one loop, the compiler leaves the dialects' branches in it."""
    for channel in range(len(pixels)):
        for i in range(len(gray)):
            pixels[channel, i] = _blend(pixels[channel, i], gray[i], factor, dialect, eight_bit)


@helper
def _hue_terms(red: Real, green: Real, blue: Real) -> tuple[Real, Real, Real, Real, Real]:
    """The value, the saturation, and the hue in sixths of a turn as `start + ahead - behind`."""
    high, low = (red, green) if red > green else (green, red)
    high = blue if blue > high else high
    low = blue if blue < low else low
    start, ahead, behind = f32(4), green, red
    if green == high:
        start, ahead, behind = f32(2), red, blue
    if red == high:
        start, ahead, behind = f32(0), blue, green
    spread = f32(1) if high == low else high - low
    saturation = (high - low) / (f32(1) if high == low else high)
    return high, saturation, start, (high - ahead) / spread, (high - behind) / spread


@helper
def _channel(sector: Real, high: Real, low: Real, falling: Real, rising: Real) -> Real:
    """Red in a sector from -4 to 6 of the colour wheel. Green is two sectors behind, and blue four."""
    sector = sector + f32(6) if sector < 0 else sector
    value = falling if sector == 1 else high
    value = low if sector >= 2 else value
    value = rising if sector == 4 else value
    return high if sector >= 5 else value


@helper
def _turn_hue(pixels: Array, turn: Real, dialect: int) -> None:
    """torchvision's hue, on values from 0 to 1. Three short loops overlap their divisions better than one."""
    one = f32(1)
    for i in range(pixels.shape[1]):
        high, saturation, start, ahead, behind = _hue_terms(pixels[0, i], pixels[1, i], pixels[2, i])
        pixels[0, i], pixels[1, i], pixels[2, i] = start + ahead - behind, saturation, high
    for i in range(pixels.shape[1]):
        hue = (pixels[0, i] / f32(6) if dialect == V1 else pixels[0, i] * f32(1 / 6)) + one
        hue = hue - np.floor(hue) + turn
        pixels[0, i] = (hue - np.floor(hue)) * f32(6)
    for i in range(pixels.shape[1]):
        hue, saturation, high = pixels[0, i], pixels[1, i], pixels[2, i]
        sector = np.floor(hue)
        part = hue - sector
        rise = one - saturation * (one - part) if dialect == V1 else saturation * part + (one - saturation)
        low = _clamp(high * (one - saturation), one)
        falling = _clamp(high * (one - saturation * part), one)
        rising = _clamp(high * rise, one)
        # A NaN in any channel reaches all three. In v1, so does one that arises on the way.
        nan = (low if dialect == V1 else hue) * f32(0) + hue * f32(0)
        pixels[0, i] = _channel(sector, high, low, falling, rising) + nan
        pixels[1, i] = _channel(sector - f32(2), high, low, falling, rising) + nan
        pixels[2, i] = _channel(sector - f32(4), high, low, falling, rising) + nan


@helper
def _turn_pillow_hue(pixels: Array, levels: float) -> None:
    """Pillow's way to 8-bit HSV and back, which mixes single and double precision."""
    for i in range(pixels.shape[1]):
        high, saturation, start, ahead, behind = _hue_terms(pixels[0, i], pixels[1, i], pixels[2, i])
        pixels[0, i], pixels[2, i] = np.float64(start) + ahead - behind, high
        pixels[1, i] = f32(np.floor(saturation * 255.0)) / f32(255)
    for i in range(pixels.shape[1]):
        hue = pixels[0, i] / 6.0 + 1.0
        hue = np.floor(f32(hue - np.floor(hue)) * 255.0) + levels
        pixels[0, i] = hue - 256.0 if hue > 255.0 else hue
    for i in range(pixels.shape[1]):
        hue, saturation, high = pixels[0, i] * 6.0 / 255.0, pixels[1, i], pixels[2, i]
        sector = f32(np.floor(hue))
        part = f32(hue - sector)
        low = f32(np.floor(high * (1.0 - saturation) + 0.5))
        falling = f32(np.floor(high * (1.0 - saturation * part) + 0.5))
        rising = f32(np.floor(high * (1.0 - saturation * (1.0 - part)) + 0.5))
        pixels[0, i] = _channel(sector, high, low, falling, rising)
        pixels[1, i] = _channel(sector - f32(2), high, low, falling, rising)
        pixels[2, i] = _channel(sector - f32(4), high, low, falling, rising)


@kernel(f"void({_PIXELS}, int64[::1], UniTuple(float64, 4), float32[::1], int64, boolean)")
def jitter(pixels: Array, order: Array, factors: Any, gray: Array, dialect: int, eight_bit: bool) -> None:
    """Brightness, contrast, saturation and hue, in `order` and unless NaN. `gray` is scratch space.

    They are one kernel so that a thread takes the GIL back only once.
    """
    values, colour = pixels.reshape(-1), len(pixels) == 3
    for step in order:
        factor = factors[step]
        if np.isnan(factor) or (step >= _SATURATION and not colour):
            continue
        if colour and _BRIGHTNESS < step < _HUE:
            _to_gray(pixels, gray, dialect, eight_bit)
        if step < _SATURATION:
            level = 0.0 if step == _BRIGHTNESS else _mean(gray if colour else values)
            level = np.floor(level + 0.5) if dialect == PILLOW else level
            _blend_with_level(pixels, f32(level), factor, dialect, eight_bit)
        elif step == _SATURATION:
            _blend_with_gray(pixels, gray, factor, dialect, eight_bit)
        elif dialect == PILLOW:
            _turn_pillow_hue(pixels, float(int(factor * 255) % 256))
        else:
            for i in range(len(values) * eight_bit):
                values[i] = values[i] / f32(255) if dialect == V1 else values[i] * f32(1 / 255)
            _turn_hue(pixels, f32(factor), dialect)
            for i in range(len(values) * eight_bit):
                values[i] = np.floor(values[i] * f32(255.999))


@kernel("void(float32[::1], float32, float32)")
def solarize(values: Array, threshold: Real, top: Real) -> None:
    for i in range(len(values)):
        values[i] = top - values[i] if values[i] >= threshold else values[i]


@helper
def _reflect(row: int, height: int) -> int:
    return abs(row) if row < height else 2 * height - 2 - row


@kernel(f"void({_PLANES}, float32[::1], float32[::1], float32[:, ::1])")
def blur(planes: Array, across: Array, down: Array, padded: Array) -> None:
    """Convolves with two symmetric filters. Each runs from the centre out, and fits in the image.

    `padded` is scratch space for one plane, with room for the filter on its left and right. Each tap is a
    pass over the plane, because loading a row that was only just stored stalls the CPU.
    """
    channels, height, width = planes.shape
    radius = len(across) - 1
    for channel in range(channels):
        for tap in range(1, len(down)):
            centre, weight = down[0], down[tap]
            for y in range(height):
                above, below = _reflect(y - tap, height), _reflect(y + tap, height)
                for x in range(width):
                    so_far = centre * planes[channel, y, x] if tap == 1 else padded[y, index(radius + x)]
                    pair = planes[channel, above, x] + planes[channel, below, x]
                    padded[y, index(radius + x)] = so_far + weight * pair
        for y in range(height):
            for tap in range(1, radius + 1):
                padded[y, radius - tap] = padded[y, radius + tap]
                padded[y, radius + width - 1 + tap] = padded[y, radius + width - 1 - tap]
        for tap in range(1, radius + 1):
            centre, weight = across[0], across[tap]
            for y in range(height):
                for x in range(width):
                    so_far = centre * padded[y, index(radius + x)] if tap == 1 else planes[channel, y, x]
                    pair = padded[y, index(radius + x - tap)] + padded[y, index(radius + x + tap)]
                    planes[channel, y, x] = so_far + weight * pair


@kernel(f"void({_PLANES}, int64, int64, int64, boolean, float32[:, ::1], {_PLANES})")
def store(planes: Array, top: int, step: int, left: int, mirrored: bool, scaling: Array, out: Array) -> None:
    """Copies a window of `planes`, flipped and scaled. `step` is 1, or -1 to go up from `top`."""
    channels, height, width = out.shape
    for channel in range(channels):
        multiplier, divisor = scaling[0, channel], scaling[1, channel]
        mean, std = scaling[2, channel], scaling[3, channel]
        for y in range(height):
            line = planes[channel, top + y * step, left:]
            for x in range(width):
                value = line[index(width - 1 - x)] if mirrored else line[x]
                scaled = value * multiplier if divisor == 1 else value / divisor
                out[channel, y, x] = (scaled - mean) / std


@kernel(f"void(Array(uint32, 1, 'C', readonly=True), float32[:, ::1], {_PIXELS})")
def unpack(packed: Array, scaling: Array, out: Array) -> None:
    """Spreads Pillow's four bytes a pixel over three planes, scaled."""
    for channel in range(3):
        multiplier, divisor = scaling[0, channel], scaling[1, channel]
        mean, std = scaling[2, channel], scaling[3, channel]
        for i in range(len(packed)):
            value = f32(i32(packed[i] >> (8 * channel & 31) & 255))
            out[channel, i] = (value * multiplier / divisor - mean) / std


@kernel("void(Array(uint8, 3, 'A', readonly=True), uint32[:, ::1])")
def pack(planes: Array, out: Array) -> None:
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            out[y, x] = i32(planes[0, y, x]) | i32(planes[1, y, x]) << 8 | i32(planes[2, y, x]) << 16


@helper
def _transpose(words: Array, out: Array) -> None:
    height, width = words.shape
    whole = height - height % 8
    for top in range(0, whole, 8):
        for x in range(width):
            for y in range(8):
                out[x, index(top + y)] = words[index(top + y), x]
    for y in range(whole, height):
        for x in range(width):
            out[x, y] = words[y, x]


@kernel(f"void({_WORDS}, uint32[:, ::1])")
def transpose(words: Array, out: Array) -> None:
    _transpose(words, out)


@helper
def _mix_byte_rows(rows: Array, first: Array, count: Array, weights: Array, out: Array) -> None:
    """Makes each row of `out` a weighted sum of `count` rows from `first` on."""
    sums = np.empty(out.shape[1], i32)
    for y in range(len(out)):
        row, weight, last = first[y], weights[y, 0], count[y] - 1
        for x in range(len(sums)):
            sums[x] = (1 << (WEIGHT_BITS - 1)) + weight * rows[row, x]
        for tap in range(1, last):
            row, weight = first[y] + tap, weights[y, tap]
            for x in range(len(sums)):
                sums[x] += weight * rows[row, x]
        row, weight = first[y] + last, weights[y, last] if last else i32(0)
        for x in range(len(sums)):
            level = i32(sums[x] + weight * rows[row, x]) >> WEIGHT_BITS
            out[y, x] = min(max(i32(level), i32(0)), i32(255))


@kernel(f"void(Array(uint32, 2, 'C', readonly=True), {_TAPS}, int32[:, ::1], uint32[:, ::1])")
def mix_packed_rows(packed: Array, first: Array, count: Array, weights: Array, out: Array) -> None:
    _mix_byte_rows(packed.view(np.uint8), first, count, weights, out.view(np.uint8))


@kernel(f"void({_WORDS}, {_TAPS}, int32[:, ::1], uint32[:, ::1])")
def mix_packed_columns(packed: Array, first: Array, count: Array, weights: Array, out: Array) -> None:
    """Only rows vectorise well, so it turns one strip at a time, which stays in the CPU's cache."""
    for top in range(0, len(packed), _STRIP_ROWS):
        strip = packed[top : top + _STRIP_ROWS]
        turned = np.empty((packed.shape[1], len(strip)), np.uint32)
        mixed = np.empty((len(first), len(strip)), np.uint32)
        _transpose(strip, turned)
        _mix_byte_rows(turned.view(np.uint8), first, count, weights, mixed.view(np.uint8))
        _transpose(mixed, out[top : top + _STRIP_ROWS])


@kernel(f"void(float32[:, ::1], {_TAPS}, float32[:, ::1], float32[:, ::1])")
def mix_float_rows(rows: Array, first: Array, count: Array, weights: Array, out: Array) -> None:
    for y in range(len(out)):
        for x in range(out.shape[1]):
            out[y, x] = 0
        for tap in range(count[y]):
            row, weight = first[y] + tap, weights[y, tap]
            for x in range(out.shape[1]):
                out[y, x] += weight * rows[row, x]
