"""The EXIF orientation, with which a camera says how its stored pixels must be turned to stand upright."""

from contextlib import suppress

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

#: The orientations that swap width and height. 1 is upright, and the others mirror or turn over.
SIDEWAYS = (5, 6, 7, 8)
#: Those that reverse the stored rows, and the stored columns.
_ROWS_REVERSED, _COLUMNS_REVERSED = (3, 4, 6, 7), (2, 3, 7, 8)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8.

    As in a viewer, a missing or damaged tag counts as 1. So does a TIFF's, since Pillow itself turns a
    TIFF.
    """
    if "exif" in image.info and image.format != "TIFF":
        with suppress(Exception):
            exif = Image.Exif()
            exif.load(image.info["exif"])
            if exif.get(Tag.Orientation) in _TURNS:
                return int(exif[Tag.Orientation])
    return 1


def upright_size(image: Image.Image) -> tuple[int, int]:
    return (image.height, image.width) if orientation_of(image) in SIDEWAYS else image.size


def upright(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it. A turned one has no EXIF or XMP data, which would turn it again."""
    orientation = orientation_of(image)
    if orientation == 1:
        return image
    shown = image.transpose(_TURNS[orientation])
    shown.format = image.format
    shown.info = {name: value for name, value in image.info.items() if not _may_turn(str(name).lower())}
    return shown


def _may_turn(name: str) -> bool:
    return "exif" in name or "xmp" in name


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn an array upright, whose last axes are the stored height and width."""
    if orientation == 1:
        return values
    values = values[..., ::-1, :] if orientation in _ROWS_REVERSED else values
    values = values[..., ::-1] if orientation in _COLUMNS_REVERSED else values
    return (values.swapaxes(-1, -2) if orientation in SIDEWAYS else values).copy()
