"""Image files that are kept as they are, and PIL images that are saved without loss."""

import io
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from streamkit.media import jpeg, pixels, tiff
from streamkit.media.errors import ImageError
from streamkit.media.orientation import orientation_of, upright

_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}
_ENDINGS = {"JPEG": jpeg.END, "MPO": jpeg.END, "PNG": b"IEND\xaeB`\x82"}


@dataclass(frozen=True)
class ImageFile:
    """The bytes of an image file, to be stored unchanged and read back as an image."""

    data: bytes


def check_file(data: bytes, thoroughly: bool = False) -> None:
    """Raises ImageError unless `data` is an image file that ends where it should.

    Decoding is slow, so only a file that lacks its last marker is tried. `thoroughly` adds a PNG's checksums,
    and the formats that have no such marker.
    """
    size = data.endswith(jpeg.END) and jpeg.plain_size(data)
    if size and size[0] * size[1] <= (Image.MAX_IMAGE_PIXELS or 0):
        return
    try:
        if tiff.is_tiff(data):
            complete = tiff.is_complete(data)
            if not is_one_frame(data):  # reading it may take a decoder that this machine lacks
                if not complete:
                    raise ImageError(tiff.CUT_SHORT)
                return
            thoroughly |= not complete  # some writers overstate a sound page's size
        image = pixels.open_image(data)
        ending = _ENDINGS.get(image.format or "")
        needs_decoding = not data.endswith(ending) if ending else thoroughly
        if thoroughly and image.format == "PNG":
            image.verify()
        elif needs_decoding:
            image.load()
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError("has more pixels than Pillow will open; store it as an array") from None
    except UnidentifiedImageError:
        raise ImageError("is not an image file that Pillow can open") from None
    except Exception as error:
        raise ImageError(f"is an image file that is damaged or cut short ({error}); copy it again") from None


def is_jpeg(value: Image.Image | ImageFile) -> bool:
    data = value.data if isinstance(value, ImageFile) else original_bytes(value)
    return data is not None and data.startswith(jpeg.START)


def original_bytes(image: Image.Image) -> bytes | None:
    """The file behind an image whose pixels are not yet loaded, and so cannot have been changed."""
    file = getattr(image, "fp", None)
    unloaded = getattr(image, "tile", None) or getattr(image, "_im", True) is None  # WebP has no tiles
    return None if file is None or not unloaded or image.tell() or _is_drafted(image) else _contents(file)


def _is_drafted(image: Image.Image) -> bool:
    """Whether a JPEG was asked to decode at a smaller size, as `thumbnail` does."""
    return bool(vars(image).get("decoderconfig"))


def _contents(file: Any) -> bytes:
    position = file.tell()
    file.seek(0)
    data: bytes = file.read()
    file.seek(position)
    return data


def source_file(image: Image.Image) -> bytes | None:
    """The file that an image came from, if it can still be found. Either may have changed."""
    held = vars(image)
    with suppress(Exception):  # Pillow's closed and unpickled images fail in their own ways
        if held.get("filename") and Path(held["filename"]).is_file():
            return Path(held["filename"]).read_bytes()
        return held.get("streamkit_file") or _contents(held.get("_fp") or held["fp"])
    return None


def is_one_frame(data: bytes) -> bool:
    """Whether the first frame, as Pillow loads it, is all that the file has."""
    image = pixels.open_whole(data)
    return image is not None and len(pixels.page_numbers(image, data)) == 1


def _is_unchanged(image: Image.Image, data: bytes) -> bool:
    """Whether `image` still has the pixels and the metadata of the file `data`."""

    def state(one: Image.Image) -> tuple[Any, ...]:
        return one.tobytes(), one.mode, one.size, one.getpalette(None), one.info

    with suppress(OSError):
        opened = pixels.open_image(data)
        return not image.tell() and state(image) in (state(opened), state(upright(opened)))
    return False


def file_of(image: Image.Image, lossy: bool) -> bytes:
    """An image's own file where its pixels alone would lose something, and otherwise a new one."""
    data = original_bytes(image)
    if data is not None:
        return data
    was_jpeg = image.format in jpeg.FORMATS
    has_pages = vars(image).get("is_animated")
    data = source_file(image)
    if data:
        with suppress(OSError, ImageError):  # the file has been replaced by something else
            if (was_jpeg or not is_one_frame(data)) and _is_unchanged(image, data):
                return data
            has_pages = len(pixels.page_numbers(pixels.open_image(data), data)) > 1
    if has_pages:
        raise ImageError(
            "has several pages, and was edited or left at a later one. To store them all, `seek(0)` first, "
            "or open the file again; to store this page alone, write its `copy()`"
        )
    # Without its file, a JPEG that was only looked at cannot be told from one that was drawn on.
    keep_exactly = was_jpeg and not _is_drafted(image)
    return _save(image, "JPEG") if lossy and not keep_exactly else lossless(image)


def untagged(data: bytes) -> bytes:
    """An image file with the same stored pixels, and no orientation that turns them."""
    image = pixels.open_image(data)
    orientation = orientation_of(image)
    if orientation == 1:
        return data
    patched = jpeg.with_orientation_1(data, orientation) if image.format in jpeg.FORMATS else None
    return patched or lossless(image)


def image_or_array(data: bytes, turn: bool) -> Image.Image | np.ndarray:
    """A file as a PIL image, where that can hold it. With `turn`, it is upright."""
    image = pixels.open_whole(data)
    if image is None:
        array = pixels.bands_last(pixels.read_pixels(data, turn=turn))
        pixels.warn("An image has more depth or bands than a PIL image holds, so it came as a numpy array.")
        return array
    if len(pixels.page_numbers(image, data)) > 1:
        return _with_pages(data)
    if turn and orientation_of(image) != 1:
        shown = upright(image)
        vars(shown)["streamkit_file"] = data  # so that writing it again keeps the file
        return shown
    return image


def _with_pages(data: bytes) -> Image.Image:
    """An image that notes whether it is paged through, and keeps all its pages when it is pickled."""
    image = pixels.open_image(data)
    own = {"__reduce_ex__": partial(_reduce, image, data), "seek": partial(_seek, image)}
    # An MPO's first page is the photo, so it counts as chosen.
    vars(image).update(own, streamkit_file=data, streamkit_paged=image.format == "MPO")
    return image


def _seek(image: Image.Image, page: int) -> None:
    vars(image)["streamkit_paged"] = True
    type(image).seek(image, page)


def check_paged(image: Any) -> None:
    """Raises ImageError if the pixels of an image with several pages were read, and no page was chosen."""
    if getattr(image, "streamkit_paged", True) is False and original_bytes(image) is None:
        raise ImageError(
            "An image has several pages, and all but the first would be lost. To get them all, pass "
            "decode_images='tensor'; or choose a page with `image.seek(number)` in the transform"
        )


def _reduce(image: Image.Image, data: bytes, protocol: int) -> Any:
    if _is_unchanged(image, data):
        return _with_pages, (data,)
    return object.__reduce_ex__(image, protocol)


def _save(image: Image.Image, form: str, **options: Any) -> bytes:
    file = io.BytesIO()
    try:
        image.save(file, form, **options)
    except (OSError, ValueError, SystemError) as error:
        raise ImageError(f"cannot be saved as {form} ({error}); convert it to RGB") from None
    return file.getvalue()


def lossless(image: Image.Image) -> bytes:
    """`image` as a PNG file, or as a TIFF where PNG lacks its mode."""
    # With a short palette Pillow would store fewer bits, and clip any index beyond it.
    if image.mode == "P" and np.asarray(image).max(initial=0) >= len(image.getpalette() or ()) // 3:
        image = image.copy()
        bands = image.palette.mode if image.palette else "RGB"
        black = [0, 0, 0, 255][: len(bands)]
        image.putpalette(((image.getpalette(bands) or []) + 256 * black)[: 256 * len(bands)], bands)
    if image.mode in _PNG_MODES:
        return _save(image, "PNG", compress_level=3)
    data = _save(image, "TIFF", compression="raw")
    back = pixels.open_image(data)
    if back.mode != image.mode or back.tobytes() != image.tobytes():
        raise ImageError(f"has mode {image.mode}, which no image file keeps exactly; convert it to RGB")
    return data
