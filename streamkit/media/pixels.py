"""An image file's pixels, with all their depth, bands and pages, or an error that says what is in the way."""

import io
import re
import struct
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile

from streamkit.errors import StreamkitWarning
from streamkit.media import jpeg, tiff
from streamkit.media.errors import ImageError, check_pixel_bytes
from streamkit.media.orientation import orientation_of, turned

# Pillow would hand an EPS file to Ghostscript, which untrusted data must not reach.
_REFUSED_FORMATS = {"EPS"}
_PNG_BITS, _PNG_COLOUR_TYPE = 24, 25  # places in the file


def open_image(data: bytes) -> ImageFile:
    """The file as Pillow sees it, which may be only a part of it."""
    image = Image.open(io.BytesIO(data))
    if image.format in _REFUSED_FORMATS:
        raise ImageError(f"is an {image.format} image, and those are not decoded")
    return image


def open_whole(data: bytes) -> ImageFile | None:
    """The file as a PIL image, or None if Pillow would cut it to 8 bits, rescale it or drop a part of it."""
    if not tiff.is_tiff(data):
        image = open_image(data)
        return None if _is_reduced(image, data) else image
    with suppress(UnidentifiedImageError):  # a compression or a layout that Pillow lacks
        if tiff.suits_pillow(data):  # asked first, since Pillow logs an error for many bands
            return open_image(data)
    return None


def _is_reduced(image: ImageFile, data: bytes) -> bool:
    """Whether Pillow would lose some of the file's depth, bands or planes."""
    match image.format:
        case "PNG":
            return data[_PNG_BITS] == 16 and data[_PNG_COLOUR_TYPE] != 0
        case "PPM":
            peak = _ppm_peak(image)
            return peak > 255 and (peak, image.mode) != (65535, "I")
        case "JPEG2000":
            size = data.index(b"\xff\x4f\xff\x51") + 40  # the bands, then each one's sign and bits less one
            depths = data[size + 2 :: 3][: struct.unpack_from(">H", data, size)[0]]
            return set(depths) != {7} and list(depths) != [15]
        case "AVIF":
            config = re.search(rb"av1C\x81.(.)", data, re.S)
            return bool(config and config[1][0] & 0x40)  # its flag for 10 or 12 bits
        case "SGI":
            return data[3] == 2  # bytes a value
        case "DDS":  # floats, or a cube's faces or a volume's slices
            return str(getattr(image, "pixel_format", "")).startswith("BC6") or any(data[112:116])
        case "PSD":
            return data[13] > len(image.getbands())
        case "FITS":  # Pillow reads one plane, 16 bits as unsigned and 64 as 32
            return not re.search(rb"BITPIX += +(8|32|-32) .*NAXIS += +2 ", data[:240])
    return False


def _ppm_peak(image: ImageFile) -> int:
    """The header's largest value where Pillow rescales by it, and otherwise 255."""
    last = image.tile[0].args[-1]  # type: ignore[index]
    return last if isinstance(last, int) and last > 0 else 255


def page_numbers(image: ImageFile, data: bytes) -> Sequence[int]:
    """The frames of a newly opened file that are pictures in their own right."""
    if not getattr(image, "is_animated", False) or image.format == "PSD":  # whose frames are layers
        return [image.tell()]
    if image.format == "TIFF":
        return list(tiff.pages(data))
    if image.format != "MPO":
        return range(image.n_frames)  # type: ignore[attr-defined]
    # Cameras add smaller previews and gain maps to a photo, and editors cut them off but leave them listed.
    numbers, other = [0], open_image(data)
    with suppress(ValueError, SyntaxError, OSError, IndexError, struct.error):
        for number in range(1, other.n_frames):  # type: ignore[attr-defined]
            other.seek(number)
            if other.width >= image.width:
                numbers.append(number)
    return numbers


def colours(image: Image.Image, indices: bool = False) -> np.ndarray:
    """One frame as (bands, height, width): uint8, unless it is deeper than 8 bits.

    With `indices`, a palette image gives the numbers that it stores, as a mask must.
    """
    if image.mode in ("P", "PA") and not indices:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif image.mode == "CMYK" and image.format in jpeg.FORMATS:  # as in ImageNet, among RGB photos
        warn("A CMYK JPEG was turned into RGB. For its four inks, read it as 'pil'.")
        image = image.convert("RGB")
    elif image.mode in ("1", "YCbCr", "HSV"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    image.load()  # some formats know their mode only then
    if image.mode not in ("RGB", "RGBA"):
        return _bands_first(np.asarray(image))
    # Band by band is the quickest way to channels first, and later copies are then plain ones.
    planes = np.empty((len(image.mode), image.height, image.width), np.uint8)
    for plane, band in zip(planes, image.mode, strict=True):
        plane.reshape(-1)[:] = np.frombuffer(image.tobytes("raw", band), np.uint8)
    return planes


def warn(message: str) -> None:
    warnings.warn(
        f"{message} `decode_images` chooses the form of each column.", StreamkitWarning, stacklevel=1
    )


def _bands_first(values: np.ndarray) -> np.ndarray:
    return np.atleast_3d(values).transpose(2, 0, 1).astype(values.dtype.newbyteorder("="), order="C")


def stored_values(image: Image.Image, data: bytes = b"") -> np.ndarray:
    """One frame's numbers as the file `data` has them. Below 8 bits, Pillow makes shades of grey of them."""
    peak, inverted = 255, False
    if image.format == "PNG":
        peak = 2 ** data[_PNG_BITS] - 1
    elif image.format == "PPM":
        peak = _ppm_peak(image)  # type: ignore[arg-type]
    elif tags := getattr(image, "tag_v2", None):
        peak = 2 ** tags.get(Tag.BitsPerSample, (1,))[0] - 1
        inverted = not tags.get(Tag.PhotometricInterpretation)
    values = np.asarray(image)
    if image.mode == "1":
        values = values.view(np.uint8).clip(max=1) ^ inverted
    elif image.mode == "L" and (peak != 255 or inverted):
        values = np.rint((255 - values if inverted else values) * (peak / 255)).astype(np.uint8)
    return _bands_first(values)


def read_pixels(data: bytes, as_stored: bool = False, indices: bool = False, turn: bool = True) -> np.ndarray:
    """A file's pixels as (bands, height, width), with an axis in front if there are several pages.

    `as_stored` gives the numbers in the file in place of colours, `indices` does so for a palette image
    alone, and `turn` makes the pixels upright.
    """
    image = open_whole(data)
    if image is None:
        pages = _read_deep(data)
        orientation = 1 if tiff.is_tiff(data) else orientation_of(open_image(data))
    else:
        pages, numbers, orientation = [], page_numbers(image, data), orientation_of(image)
        check_pixel_bytes(4 * image.width * image.height * len(numbers))
        for number in numbers:
            if number != image.tell():
                image.seek(number)
            if image.format == "GIF" and len(numbers) > 1 and image.mode != "L" and not as_stored:
                # Pillow gives only the first frame with a palette.
                pages.append(colours(image.convert("RGBA" if image.has_transparency_data else "RGB")))
            else:
                pages.append(stored_values(image, data) if as_stored else colours(image, indices))
    pages = [turned(page, orientation if turn else 1) for page in pages]
    if len(pages) == 1:
        return pages[0]
    if len({(page.shape, page.dtype) for page in pages}) > 1:
        raise ImageError(f"has {len(pages)} pages that differ in size, bands or depth; read it as 'bytes'")
    return np.stack(pages)


def bands_last(values: np.ndarray) -> np.ndarray:
    """Move the bands to the last axis, as numpy lays out a PIL image. A single band gets no axis."""
    return (
        values[..., 0, :, :] if values.shape[-3] == 1 else np.ascontiguousarray(np.moveaxis(values, -3, -1))
    )


def class_numbers(values: np.ndarray) -> np.ndarray:
    """Stored values of one band, without that axis, as the int64 that losses take."""
    if values.shape[-3] != 1:
        raise ImageError(
            f"has {values.shape[-3]} bands, where a 'mask' has one of class numbers; read it as a 'tensor', "
            "and look its colours up in a transform"
        )
    with np.errstate(invalid="ignore"):
        numbers = values[..., 0, :, :].real.astype(np.int64)
    if not np.can_cast(values.dtype, np.int64) and not np.array_equal(numbers, values[..., 0, :, :]):
        raise ImageError("has values that are not whole numbers, so is no 'mask'; read it as a 'tensor'")
    return numbers


def _read_deep(data: bytes) -> list[np.ndarray]:
    """The pages of a file that Pillow cannot hold whole."""
    form = "TIFF" if tiff.is_tiff(data) else str(open_image(data).format)
    if form not in _DEEP_READERS:
        raise ImageError(f"is a {form} file whose depth or planes cannot be decoded; read it as 'bytes'")
    try:
        return _DEEP_READERS[form](data)
    except ImportError:
        raise ImageError(
            f"is a {form} file that Pillow cannot read whole; run `pip install tifffile imagecodecs`"
        ) from None


def _read_png(data: bytes) -> list[np.ndarray]:
    """Read a 16-bit PNG. Pillow keeps each value's high byte, or in the other byte order the low one."""

    def decoded(raw_mode: str) -> np.ndarray:
        image = open_image(data)
        if getattr(image, "is_animated", False):
            raise ImageError("is an animated PNG with several bands of 16 bits; read it as 'bytes'")
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        return np.asarray(image)

    if data[_PNG_COLOUR_TYPE] == 4:  # grey and alpha, whose four bytes fit in one pixel
        return [_bands_first(decoded("RGBA").view(">u2"))]
    mode = "RGB" if data[_PNG_COLOUR_TYPE] == 2 else "RGBA"
    return [_bands_first(decoded(f"{mode};16B").astype(np.uint16) << 8 | decoded(f"{mode};16L"))]


def _read_ppm(data: bytes) -> list[np.ndarray]:
    image = open_image(data)
    body, count = data[image.tile[0].offset :], image.width * image.height * len(image.getbands())
    if data.startswith((b"P2", b"P3")):
        values = np.array(re.sub(rb"#.*", b"", body).split()[:count], np.uint16)
    else:
        values = np.frombuffer(body, ">u2", count)
    values = values.reshape(image.height, image.width, -1)
    return [_bands_first(values.astype(np.int32) if image.mode == "I" else values)]  # as Pillow gives grey


def _read_with_imagecodecs(data: bytes) -> list[np.ndarray]:
    import imagecodecs

    image = open_image(data)
    frames = getattr(image, "n_frames", 1)
    check_pixel_bytes(8 * image.width * image.height * frames)
    values = (imagecodecs.avif_decode if image.format == "AVIF" else imagecodecs.jpeg2k_decode)(data)
    return list(map(_bands_first, values if frames > 1 else [values]))


_DEEP_READERS: dict[str, Callable[[bytes], list[np.ndarray]]] = {
    "PNG": _read_png,
    "PPM": _read_ppm,
    "TIFF": tiff.read_tiff,
    "JPEG2000": _read_with_imagecodecs,
    "AVIF": _read_with_imagecodecs,
}
