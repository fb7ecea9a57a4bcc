"""TIFF files. Pillow reads those that it can hold whole, and tifffile the scientific and medical ones."""

from __future__ import annotations

import io
import re
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.ExifTags import Base as Tag

from streamkit.media.errors import ImageError, check_pixel_bytes

if TYPE_CHECKING:
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

_CLASSIC, _BIG = (b"II*\0", b"MM\0*"), (b"II+\0", b"MM\0+")
_IMAGE_DEPTH = 32997  # the tag for a volume's slices
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_DEEP_GREY = {(_UNSIGNED, 12), (_UNSIGNED, 16), (_SIGNED, 16), (_SIGNED, 32), (_FLOAT, 32)}
#: By photometric interpretation: RGB, CMYK, YCbCr and Lab. Grey and palette images have one.
_COLOUR_BANDS = {2: 3, 5: 4, 6: 3, 8: 3}
# ImageJ and tifffile can put a whole stack behind its first page, and mention it only in the description.
_UNLISTED_PAGES = re.compile(r'^ImageJ=.*\nimages=(?!1\b)|^\{.*"truncated": true', re.S)
CUT_SHORT = "is a TIFF file that is cut short; copy it again"


def is_tiff(data: bytes) -> bool:
    return data.startswith(_CLASSIC + _BIG)


def pages(data: bytes) -> dict[int, ImageFileDirectory_v2]:
    """Each page's tags by its place in the file. Thumbnails and a pyramid's smaller levels are not pages."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2  # slow to import, and few datasets need it

    header = data[: 16 if data.startswith(_BIG) else 8]
    found: dict[int, ImageFileDirectory_v2] = {}
    file, start = io.BytesIO(data), ImageFileDirectory_v2(header).next
    while start and start not in found:
        if start >= len(data):
            raise ImageError(CUT_SHORT)
        found[start] = tags = ImageFileDirectory_v2(header)
        file.seek(start)
        tags.load(file)
        start = tags.next
    return {number: tags for number, tags in enumerate(found.values()) if not number or not _is_reduced(tags)}


def _is_reduced(tags: ImageFileDirectory_v2) -> bool:
    return bool(tags.get(Tag.NewSubfileType, 0) & 1)


def is_complete(data: bytes) -> bool:
    """Whether each page's pixels lie within the file. It needs no decoder."""
    if data.startswith(_BIG[1]):  # Pillow cannot list its tags
        return True
    for tags in pages(data).values():
        starts = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets)
        sizes = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts) or (0,)
        if not starts or max(map(sum, zip(starts, sizes, strict=False))) > len(data):
            return False
    return True


def suits_pillow(data: bytes) -> bool:
    """Whether Pillow would keep every page's bands and values."""
    return not data.startswith(_BIG[1]) and all(map(_page_suits_pillow, pages(data).values()))


def _page_suits_pillow(tags: ImageFileDirectory_v2) -> bool:
    if tags.get(_IMAGE_DEPTH, 1) != 1 or _hides_pages(tags):
        return False
    bands, bits = tags.get(Tag.SamplesPerPixel, 1), max(tags.get(Tag.BitsPerSample, (1,)))
    number = max(tags.get(Tag.SampleFormat, (_UNSIGNED,)))
    if number == _UNSIGNED and bits <= 8:
        has_alpha = tags.get(Tag.ExtraSamples, (1,))[0] != 0  # Pillow drops a band that is not said to be
        return bool(bands <= _COLOUR_BANDS.get(tags.get(Tag.PhotometricInterpretation, 1), 1) + has_alpha)
    # Pillow swaps the bytes of these after libtiff has done so.
    swapped = tags.prefix == b"MM" and number != _UNSIGNED and tags.get(Tag.Compression, 1) != 1
    return bands == 1 and (number, bits) in _DEEP_GREY and not swapped


def _hides_pages(tags: ImageFileDirectory_v2) -> bool:
    """Whether a last page stands for a stack, or is the thumbnail of a camera's raw image."""
    stack = _UNLISTED_PAGES.search(str(tags.get(Tag.ImageDescription)))
    return not tags.next and bool(stack or (_is_reduced(tags) and Tag.SubIFDs in tags))


def read_tiff(data: bytes) -> list[np.ndarray]:
    """Each page's stored values, bands first. Raises ImportError without tifffile."""
    if not data.startswith(_BIG[1]) and _hides_pages(pages(data)[0]):
        raise ImageError("is a TIFF with pages that its directory does not list; read it as 'bytes'")
    import tifffile

    # With `is_ome`, it would open the other files that a description names.
    with tifffile.TiffFile(io.BytesIO(data), is_ome=False) as file:
        listed: list[Any] = list(file.pages)
        listed = [page for page in listed if page is listed[0] or not page.keyframe.is_reduced]
        check_pixel_bytes(sum(page.keyframe.nbytes for page in listed))
        # A page's axes are planes, slices, height, width and interleaved bands.
        shaped = [page.asarray(maxworkers=1).reshape(page.keyframe.shaped) for page in listed]
    return [one.reshape(-1, *page.shape[2:4]) for page in shaped for one in page.transpose(1, 0, 4, 2, 3)]
