"""Pillow images to pixels and back. A JPEG is decoded only as far down as it is read."""

import io
from functools import partial

import numpy as np
from PIL import Image, ImageFile

from streamkit.augment.kernels import Array
from streamkit.augment.window import Window, as_packed, as_slice, bounds
from streamkit.media import jpeg
from streamkit.media.files import original_bytes

# Not the progressive kind, whose blocks may be smoothed with those far below them.
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_START_OF_SCAN = 0xDA
# A row's colour is interpolated from the rows around it.
_CONTEXT_ROWS = 4
#: The attribute in which an image that is still not loaded keeps the rows that were decoded.
_DECODED = "_streamkit_rows"


def window_on(image: Image.Image) -> Window | None:
    """None unless the image is RGB or gray."""
    if data := _undecoded_jpeg(image):
        source = partial(_decode, image, data)
    else:
        image.load()  # some formats know their mode and size only then
        source = partial(read, image)
    return Window(source, range(image.height), range(image.width)) if image.mode in ("RGB", "L") else None


def decode_whole(image: object) -> None:
    """Have the first view of an image decode it for all the others."""
    if isinstance(image, Image.Image):
        vars(image).setdefault(_DECODED, ())


def to_pillow(pixels: Array) -> Image.Image:
    size = pixels.shape[-1], pixels.shape[-2]
    if pixels.shape[:-2] == (1,):
        return Image.frombytes("L", size, pixels.astype(np.uint8, order="C").data)
    return Image.frombytes("RGB", size, np.ascontiguousarray(as_packed(pixels)).data, "raw", "RGBX")


def read(image: Image.Image, rows: range, columns: range) -> Array:
    (top, bottom), (left, right) = bounds(rows), bounds(columns)
    if (len(columns), len(rows)) != image.size:
        image = image.crop((left, top, right, bottom))
    if image.mode == "L":
        pixels: Array = np.frombuffer(image.tobytes(), np.uint8).reshape(1, len(rows), -1)
    else:
        pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(len(rows), -1)
    return pixels[..., :: rows.step, :: columns.step]


def _undecoded_jpeg(image: Image.Image) -> bytes | None:
    """The file behind a colour JPEG. One that may be cut short is left to Pillow, which knows the error."""
    data = original_bytes(image) if (image.format, image.mode) == ("JPEG", "RGB") else None
    return data if data and data.endswith(jpeg.END) else None


def _with_height(data: bytes, height: int) -> bytes | None:
    """A JPEG whose header claims fewer rows, so that the decoder stops there."""
    at = 2
    while at + 9 < len(data) and data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
        if data[at + 1] in _SEQUENTIAL_FRAMES:
            return b"".join((data[: at + 5], height.to_bytes(2), memoryview(data)[at + 7 :]))
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return None


def _decode(image: Image.Image, data: bytes, rows: range, columns: range) -> Array:
    height = min(bounds(rows)[1] + _CONTEXT_ROWS, image.height)
    if (earlier := vars(image).get(_DECODED)) is not None:
        if len(earlier) >= height:
            return earlier[as_slice(rows), as_slice(columns)]  # type: ignore[no-any-return]
        height = image.height  # it has several views, so more may come
    shortened = _with_height(data, height)
    if shortened is None:
        return read(image, rows, columns)
    packed = np.empty((height, image.width), np.uint32)
    # An image that shares the array's memory, so that Pillow's decoder writes straight into it.
    target = Image.frombuffer("RGBX", (image.width, height), packed, "raw", "RGBX", 0, 1)
    try:
        target.frombytes(shortened, "jpeg", "RGB", "")
    except ValueError:  # the file is damaged, and Pillow has the words for it
        return read(image, rows, columns)
    _close_file(image, data)
    vars(image)[_DECODED] = packed
    return packed[as_slice(rows), as_slice(columns)]


def _close_file(image: Image.Image, data: bytes) -> None:
    """Closes a file that Pillow opened, as loading would have. The image can still be loaded later."""
    if isinstance(image, ImageFile.ImageFile) and image.filename and image.fp:
        image.fp.close()
        image.fp = io.BytesIO(data)
