"""An image file's width and height as a viewer shows it, from its header."""

import struct
import warnings
from contextlib import suppress

from PIL.ExifTags import Base as Tag

from streamkit.media import jpeg, pixels, tiff
from streamkit.media.orientation import upright_size

_PNG_START, _PNG_SIZE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", struct.Struct(">II")


def image_size(data: bytes, start: int, end: int) -> tuple[int, int]:
    """The upright width and height of the file in `data[start:end]`, or -1 and -1 if it is no image."""
    if data.startswith(_PNG_START, start) and end - start >= 24:  # far quicker than Pillow
        has_exif = data.find(b"eXIf", start, max(data.find(b"IDAT", start, end), start)) >= 0
        return _size_by_pillow(data[start:end]) if has_exif else _PNG_SIZE.unpack_from(data, start + 16)
    return jpeg.stated_size(data, start, end) or _size_by_pillow(data[start:end])


def _size_by_pillow(data: bytes) -> tuple[int, int]:
    with warnings.catch_warnings(action="ignore"):
        with suppress(Exception):  # each of Pillow's formats fails in its own way
            if not tiff.is_tiff(data) or tiff.suits_pillow(data):
                return upright_size(pixels.open_image(data))
        with suppress(Exception):
            tags = tiff.pages(data)[0]
            return int(tags[Tag.ImageWidth]), int(tags[Tag.ImageLength])
    return -1, -1
