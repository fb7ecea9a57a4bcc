"""From a file's bytes to a value, by its extension."""

import io
import json
import zipfile
from typing import Any

import numpy as np

from streamkit.mds.columns import JsonValue
from streamkit.media.errors import ImageError
from streamkit.media.files import ImageFile, check_file
from streamkit.sources.files.tensors import decode_tensors
from streamkit.sources.files.text import decode_text
from streamkit.units import GB

IMAGES = ("jpg", "jpeg", "png", "bmp", "gif", "tif", "tiff", "webp", "ppm", "pgm", "pbm", "jfif")
TENSORS = ("pt", "pth")
ARRAYS = (*TENSORS, "npy", "npz")
_TEXTS = ("txt", "text", "md", "csv", "tsv", "xml", "html", "yaml", "yml", "jsonl")
_INTEGERS = ("cls", "cls2")  # WebDataset's class numbers
KNOWN = frozenset((*IMAGES, *ARRAYS, *_TEXTS, *_INTEGERS, "json"))


def _image(data: bytes) -> ImageFile:
    try:
        check_file(data, thoroughly=True)  # a file that is cut short would fail only during training
    except ImageError as error:
        raise ValueError(f"it {error}") from None
    return ImageFile(data)


def _npz(data: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(info.file_size for info in archive.infolist()) >= 4 * GB:
            raise ValueError("it unpacks to over 4GB, too much for one sample; --rows cuts it into many")
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def json_fault(error: Exception) -> str:
    """What is wrong with a `.json` file. Spark and `datasets` give that ending to JSON Lines too."""
    if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and error.doc.startswith("{"):
        return "it has an object on each line, and for a sample of each its name must end in .jsonl"
    return str(error)


def _json(data: bytes) -> JsonValue:
    try:
        return JsonValue(json.loads(decode_text(data)))
    except json.JSONDecodeError as error:
        raise ValueError(json_fault(error)) from None


def decode(kind: str, data: bytes) -> Any:
    """The value in a file with the extension `kind`. Raises whatever its parser does."""
    if kind in TENSORS:
        return decode_tensors(data)
    if kind in IMAGES:
        return _image(data)
    if kind == "npy":
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    if kind == "npz":
        return _npz(data)
    if kind == "json":
        return _json(data)
    if kind in _INTEGERS:
        return int(decode_text(data))
    return decode_text(data) if kind in _TEXTS else data
