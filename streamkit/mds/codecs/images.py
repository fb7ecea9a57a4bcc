"""The codecs of images: files that are kept as they are, raw pixels, and lists of either."""

import json
import struct
from typing import Any, Literal

from PIL import Image

from streamkit.mds.codecs.arrays import to_tensor
from streamkit.mds.codecs.base import Codec, Encoded, EncodeError, expect
from streamkit.mds.kinds import PHOTO, Kind
from streamkit.media import pixels
from streamkit.media.errors import ImageError
from streamkit.media.files import (
    ImageFile,
    check_file,
    check_paged,
    file_of,
    image_or_array,
    is_one_frame,
    lossless,
    source_file,
)
from streamkit.stores.store import Buffer

ImageForm = Literal["pil", "tensor", "mask", "bytes"]
#: What a codec can give. A "file" is an `ImageFile`, for a sample that will be written again.
DecodedForm = ImageForm | Literal["file"]


def image_to_tensor(image: Image.Image, kind: Kind = PHOTO) -> Any:
    """A (channels, height, width) tensor of an image's current frame."""
    values = pixels.colours(image, kind.keeps_indices)
    check_paged(image)
    return to_tensor(values)


class FileCodec(Codec):
    """MDS's `jpeg` and `png`. Both are read by content, so either can hold any image file.

    Only a declared `jpeg` column compresses pixels with loss.
    """

    def __init__(self, lossy: bool, form: DecodedForm, kind: Kind) -> None:
        self._lossy, self.form, self._kind = lossy, form, kind

    def encode(self, value: Any) -> Encoded:
        expect(value, (Image.Image, ImageFile), "images")
        try:
            data = value.data if isinstance(value, ImageFile) else file_of(value, self._lossy)
            check_file(data)
        except ImageError as error:
            raise EncodeError(str(error)) from None
        return Encoded([data])

    def decode(self, data: Buffer) -> Any:
        data, turn = bytes(data), self._kind.detail != "stored"
        match self.form:
            case "bytes":
                return data
            case "tensor":
                return to_tensor(pixels.read_pixels(data, indices=self._kind.keeps_indices, turn=turn))
            case "mask":
                return to_tensor(pixels.class_numbers(pixels.read_pixels(data, as_stored=True, turn=turn)))
            case "pil":
                return image_or_array(data, turn)
        return ImageFile(data)

    def placeholder(self) -> bytes:
        return lossless(Image.new("L", (1, 1)))


class RawCodec(Codec):
    """MDS's `pil`: size, mode and raw pixels. A palette follows the pixels, where mosaic does not look."""

    def __init__(self, form: DecodedForm, kind: Kind) -> None:
        self.form, self._kind = form, kind

    def encode(self, value: Any) -> Encoded:
        value = pixels.open_image(value.data) if isinstance(value, ImageFile) else value
        expect(value, Image.Image, "images")
        data = source_file(value)
        if data and not is_one_frame(data):
            raise EncodeError(
                "comes from a file with more depth, bands or pages than a `pil` column holds; declare it "
                "`png`, or write its `copy()` for the first frame as Pillow shows it"
            )
        mode = value.mode.encode()
        parts: list[Buffer] = [struct.pack("<3I", *value.size, len(mode)), mode, value.tobytes()]
        if value.mode in ("P", "PA") and value.palette:
            clear = value.info.get("transparency")
            palette = [
                value.palette.mode,
                value.getpalette(None),
                list(clear) if isinstance(clear, bytes) else clear,
            ]
            parts.append(json.dumps(palette).encode())
        return Encoded(parts)

    def decode(self, data: Buffer) -> Any:
        width, height, length = struct.unpack_from("<3I", data)
        mode, raw = str(data[12 : 12 + length], "ascii"), bytes(data[12 + length :])
        if width * height > len(raw) * 8:
            raise ValueError(f"a {width}x{height} image cannot fit in {len(raw)} bytes")
        image = Image.frombytes(mode, (width, height), raw)
        tail = raw[width * height * len(mode) :] if mode in ("P", "PA") else b""
        if tail:
            palette_mode, colours, clear = json.loads(tail)
            if (mode, palette_mode) == ("P", "RGBA"):  # as in PNG; a palette's alpha is lost in a pickle
                palette_mode, clear = "RGB", colours[3::4]
                del colours[3::4]
            image.putpalette(colours, palette_mode)
            if clear is not None:
                image.info["transparency"] = bytes(clear) if isinstance(clear, list) else clear
        if self.form == "mask":
            return to_tensor(pixels.class_numbers(pixels.stored_values(image)))
        if self.form == "bytes":
            return lossless(image)
        return image_to_tensor(image, self._kind) if self.form == "tensor" else image

    def placeholder(self) -> bytes:
        return b"".join(self.encode(Image.new("L", (1, 1))).parts)


class ListCodec(Codec):
    """MDS's `list[...]` (a reserved word, a count, sizes, items) and `jpeg_array` (no reserved word)."""

    def __init__(self, item: Codec, reserved: int) -> None:
        self._item, self._reserved = item, reserved

    def encode(self, value: Any) -> Encoded:
        expect(value, (list, tuple), "lists of images")
        if not value and not self._reserved:
            raise EncodeError("is empty, which `jpeg_array` cannot hold; declare it `list[jpeg]`")
        files = (ImageFile(bytes(item)) if isinstance(item, bytes | bytearray) else item for item in value)
        items = [b"".join(self._item.encode(item).parts) for item in files]
        head = bytes(self._reserved) + struct.pack(f"<{len(items) + 1}I", len(items), *map(len, items))
        return Encoded([head, *items])

    def decode(self, data: Buffer) -> Any:
        (count,) = struct.unpack_from("<I", data, self._reserved)
        start, items = self._reserved + 4 + 4 * count, []
        for size in struct.unpack_from(f"<{count}I", data, self._reserved + 4):
            items.append(self._item.decode(data[start : start + size]))
            start += size
        return items

    def placeholder(self) -> bytes:
        item = self._item.placeholder()
        return bytes(self._reserved) + struct.pack("<2I", 1, len(item)) + item
