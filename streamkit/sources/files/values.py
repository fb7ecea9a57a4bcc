"""From a file's bytes to a value, by its extension."""

import io
import json
import re
import zipfile
from typing import Any

import numpy as np
from PIL import Image

from streamkit.mds.columns import JsonValue
from streamkit.media.errors import ImageError
from streamkit.media.files import ImageFile, check_file
from streamkit.sources.files.tensors import decode_tensors
from streamkit.sources.files.text import decode_text
from streamkit.sources.limits import check_growth, check_sample

Image.init()
# Pillow also has plugins for videos, PostScript and scientific data, which it does not give a photo's type.
IMAGES = tuple(
    ending[1:]
    for ending, form in Image.registered_extensions().items()
    if form in Image.OPEN and re.match(r"image/(?!icns|sgi|x-icon|vnd)", Image.MIME.get(form, ""))
)
HDF5 = ("h5", "hdf5", "hdf", "he5")
TENSORS = ("pt", "pth")
ARRAYS = (*TENSORS, "npy", "npz")
_TEXTS = ("txt", "text", "md", "csv", "tsv", "xml", "html", "yaml", "yml", "jsonl")
_INTEGERS = ("cls", "cls2")  # WebDataset's class numbers
KNOWN = frozenset((*IMAGES, *ARRAYS, *_TEXTS, *_INTEGERS, "json"))
#: Files that are one recording, scan, document or model each, however large or few.
_MEDIA = re.compile(
    rf"\.(?:{'|'.join(IMAGES)}|{{image}}|heic|avif|exr|dng|svg|pdf|wav|flac|mp3|ogg|opus|m4a|aac|aiff?|sph|midi?"
    r"|mp4|avi|mov|mkv|webm|mpe?g|m4v|nii|dcm|nrrd|mha|svs|edf|obj|ply|stl|off|glb|las)(?:\.gz)?$",
    re.I,
)


def is_media(name: str) -> bool:
    """Whether a file's name, or a pattern, is that of one picture, recording, scan or model."""
    return _MEDIA.search(name) is not None


def _image(data: bytes) -> ImageFile:
    try:
        check_file(data, thoroughly=True)  # a file that is cut short would fail only during training
    except ImageError as error:
        raise ValueError(f"it {error}") from None
    return ImageFile(data)


def _npz(data: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        size = sum(info.file_size for info in archive.infolist())
    check_sample(size)
    check_growth(size, len(data))
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def decode(kind: str, data: bytes, encoding: str | None = None) -> Any:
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
        return JsonValue(json.loads(decode_text(data, encoding)))
    if kind in _INTEGERS:
        return int(decode_text(data))
    return decode_text(data, encoding) if kind in _TEXTS else data
