"""Which encoding a value gets, and which codec serves an encoding."""

import base64
import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from streamkit.mds.codecs import arrays, images, text
from streamkit.mds.codecs.base import Codec, Encoded, EncodeError
from streamkit.mds.codecs.images import DecodedForm
from streamkit.mds.kinds import PHOTO, Kind
from streamkit.media.files import ImageFile, is_jpeg
from streamkit.stores.store import Buffer

MAX_DEPTH = 32
_TAG = "$type"
_TEXT_TYPES: dict[str, Any] = {"str": str, "str_int": int, "str_float": float, "str_decimal": Decimal}
_SIMPLE_CODECS: dict[str, type[Codec]] = {
    "bytes": text.BytesCodec,
    "json": text.JsonCodec,
    "pkl": text.PickleCodec,
}
#: By encoding: the kinds that `infer_type` pairs it with, apart from those of arrays and numpy's scalars.
_KINDS = {
    "json": ("value", "unknown"),
    "bytes": ("value", "bytes", "npy"),
    "str": ("str", *text.TIMES),
    "jpeg": ("image",),
    "png": ("image",),
    "uint8": ("bool", "scalar:bool"),
    "int": ("int",),
    "str_int": ("int",),
    "float64": ("float",),
    "str_decimal": ("decimal",),
}


class ColumnType(NamedTuple):
    """How a column is stored, and what its values come back as."""

    encoding: str  # as MDS names it
    kind: str = ""  # what MDS cannot say; empty for a declared column, which has mosaic's types


@dataclass(frozen=True)
class JsonValue:
    """Marks a value to be stored in one column, so that its keys and types may differ between samples."""

    value: Any


def unwrapped(value: Any) -> Any:
    """The value inside a `JsonValue`. Any other value stays as it is."""
    return value.value if isinstance(value, JsonValue) else value


def _are_scalars(items: Iterable[Any]) -> bool:
    """Whether JSON holds all `items` as they are. Asking once is much faster for a list of tokens."""
    return {int, float, str, bool}.issuperset(map(type, items))


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` holds no arrays, images or bytes."""
    if depth > MAX_DEPTH:
        raise EncodeError(f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return _are_scalars(items) or all(is_plain(item, depth + 1) for item in items)
    return value is None or isinstance(value, str | int | float | np.generic)


def _items(container: Mapping[Any, Any] | tuple[Any, ...]) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def columns_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A sample's values, each with its column's name."""
    if isinstance(value, Mapping | tuple) and depth < MAX_DEPTH:
        for key, inner in _items(value):
            yield from columns_in(inner, f"{path}.{key}" if path else str(key), depth + 1)
    else:
        yield path or "value", arrays.as_numpy(value)


def with_columns(value: Any, columns: Mapping[str, Any], path: str = "") -> Any:
    """A sample like this one, but with new values in some columns."""
    if not any(f"{column}.".startswith(f"{path}.") or not path for column in columns):
        return value
    if not isinstance(value, Mapping | tuple):
        return columns.get(path or "value", value)
    new = {
        key: with_columns(inner, columns, f"{path}.{key}" if path else str(key))
        for key, inner in _items(value)
    }
    return new if isinstance(value, Mapping) else tuple(new.values())


def infer_type(value: Any) -> ColumnType:
    """The type of column that gives `value` back as it is. Raises EncodeError if there is none."""
    value = arrays.as_numpy(value)
    if value is None:
        return ColumnType("json", "unknown")
    if isinstance(value, JsonValue | Mapping | list | tuple):
        return ColumnType("json" if is_plain(unwrapped(value)) else "bytes", "value")
    if isinstance(value, str):
        return ColumnType("str", "str")
    if isinstance(value, bytes | bytearray):
        return ColumnType("bytes", "bytes")
    if isinstance(value, Image.Image | ImageFile):
        return ColumnType("jpeg" if is_jpeg(value) else "png", "image")
    if arrays.is_tensor(value):
        name = arrays.dtype_name(value)
        return ColumnType(f"ndarray:{arrays.stored_dtype(name, value.dtype.itemsize)}", f"tensor:{name}")
    if isinstance(value, np.ndarray | np.generic):
        name = arrays.dtype_name(value)
        stored = arrays.stored_dtype(name, value.dtype.itemsize)
        if isinstance(value, np.generic) and (name in arrays.DTYPE_TAGS or name == "bool"):
            return ColumnType(stored, f"scalar:{name}")
        if name in arrays.ML_DTYPES:
            holder = "array" if isinstance(value, np.ndarray) else "scalar"
            return ColumnType(f"ndarray:{stored}", f"{holder}:{name}")
        if isinstance(value, np.ndarray) and name in (*arrays.DTYPE_TAGS, "bool", "complex64", "complex128"):
            return ColumnType(f"ndarray:{stored}", f"array:{name}")
        return ColumnType("bytes", "npy")
    if isinstance(value, bool):
        return ColumnType("uint8", "bool")
    if isinstance(value, int):
        return ColumnType("int" if -(1 << 63) <= value < 1 << 63 else "str_int", "int")
    if isinstance(value, float):
        return ColumnType("float64", "float")
    if isinstance(value, Decimal):
        return ColumnType("str_decimal", "decimal")
    for kind, times in text.TIMES.items():
        if isinstance(value, times):
            return ColumnType("str", kind)
    raise EncodeError(
        f"has type {type(value).__name__}, which has no encoding. Convert it to tensors, arrays, numbers, "
        "text, bytes, images, lists or dicts, or declare its column `pkl`"
    )


def _is_inferred(encoding: str, kind: str) -> bool:
    """Whether `infer_type` can give this pair."""
    if kind.removeprefix("scalar:") in arrays.ML_DTYPES:
        kind = kind.replace("scalar:", "array:")
    if match := re.fullmatch(r"(?:tensor|array):(bool|[a-z]+(\d{1,3})\w*)", kind):
        return encoding == f"ndarray:{arrays.stored_dtype(match[1], max(int(match[2] or 8) // 8, 1))}"
    return kind in _KINDS.get(encoding, ()) or (
        encoding in arrays.DTYPE_TAGS and kind == f"scalar:{encoding}"
    )


def may_hold_images(column: ColumnType) -> bool:
    return isinstance(codec_for(column), images.FileCodec | images.RawCodec | images.ListCodec | ValueCodec)


@lru_cache(maxsize=1024)
def codec_for(column: ColumnType, form: DecodedForm = "pil", holds: Kind = PHOTO) -> Codec:
    """The codec of a type of column.

    `form` and `holds` decide how images come back. Raises ValueError for an encoding that MDS lacks.
    """
    encoding, kind = column
    if kind and not _is_inferred(encoding, kind):
        raise ValueError(f"{encoding!r:.80} cannot hold the type {kind!r:.80}")
    if kind in ("value", "unknown"):
        return ValueCodec(encoding == "json", form, holds)
    if kind in text.TIMES:
        return text.TimeCodec(kind)
    if kind == "npy":
        return arrays.NpyCodec()
    if match := re.fullmatch(r"ndarray(?::(\w*)(?::( *[1-9]\d* *(?:, *[1-9]\d* *)*))?)?", encoding):
        if not match[1] or match[1] in arrays.DTYPE_TAGS:
            shape = tuple(map(int, match[2].split(","))) if match[2] else None
            holder, _, dtype = kind.partition(":")
            codec = arrays.ArrayCodec(match[1], shape, holder, dtype)
            if (codec.size or 0) >> 32:
                raise ValueError(f"{encoding!r:.80} takes 4 GB or more, which MDS cannot hold")
            return codec
    elif encoding == "int" or encoding in arrays.DTYPE_TAGS:
        return arrays.NumberCodec(encoding, kind)
    elif encoding in _TEXT_TYPES:
        return text.TextCodec(_TEXT_TYPES[encoding])
    elif encoding in ("jpeg", "png"):
        return images.FileCodec(encoding == "jpeg" and not kind, form, holds)
    elif encoding == "pil":
        return images.RawCodec(form, holds)
    elif encoding in ("list[pil]", "list[jpeg]", "list[png]"):
        return images.ListCodec(codec_for(ColumnType(encoding[5:-1]), form, holds), reserved=4)
    elif encoding in ("jpeg_array", "jpegarray"):
        return images.ListCodec(codec_for(ColumnType("jpeg"), form, holds), reserved=0)
    elif encoding in _SIMPLE_CODECS:
        return _SIMPLE_CODECS[encoding]()
    raise ValueError(f"{encoding!r:.80} is not an MDS encoding")


class ValueCodec(Codec):
    """Any nesting of values, as JSON with a tag on whatever JSON would change.

    Arrays, images and bytes go in as base64 (`inline`), or else follow the JSON, whose length comes first.
    """

    def __init__(self, inline: bool, form: DecodedForm, holds: Kind) -> None:
        self._inline, self._form, self._holds = inline, form, holds

    def encode(self, value: Any) -> Encoded:
        blobs: list[Buffer] = []
        # Not as ASCII, whose escapes would merge two stray surrogates into one character.
        document = json.dumps(self._tag(value, blobs, [0], 0), ensure_ascii=False).encode()
        return Encoded([document] if self._inline else [struct.pack("<I", len(document)), document, *blobs])

    def _tag(self, value: Any, blobs: list[Buffer], used: list[int], depth: int) -> Any:
        """`value` as JSON can hold it. Binary data goes to `blobs`, whose total size is `used[0]`."""
        if depth > MAX_DEPTH:
            raise EncodeError(f"is nested more than {MAX_DEPTH} deep")
        value = arrays.as_numpy(unwrapped(value))
        if value is None or (isinstance(value, str | int | float) and not isinstance(value, np.number)):
            return value
        if isinstance(value, list | tuple):
            items = (
                value if _are_scalars(value) else [self._tag(one, blobs, used, depth + 1) for one in value]
            )
            return items if isinstance(value, list) else {_TAG: "tuple", "items": items}
        if isinstance(value, Mapping):
            pairs = [[self._tag(part, blobs, used, depth + 1) for part in pair] for pair in value.items()]
            simple = _TAG not in value and all(isinstance(key, str) for key in value)
            return dict(pairs) if simple else {_TAG: "dict", "items": pairs}
        column = infer_type(value)
        data = b"".join(codec_for(column).encode(value).parts)
        if self._inline:
            return {_TAG: list(column), "base64": base64.b64encode(data).decode()}
        blobs.append(data)
        used[0] += len(data)
        return {_TAG: list(column), "span": [used[0] - len(data), used[0]]}

    def decode(self, data: Buffer) -> Any:
        blobs: Buffer = b""
        if not self._inline:
            end = 4 + struct.unpack_from("<I", data)[0]
            data, blobs = data[4:end], data[end:]

        def untag(item: dict[str, Any]) -> Any:
            tag = item.get(_TAG)
            if tag is None:
                return item
            if tag in ("tuple", "dict"):
                return tuple(item["items"]) if tag == "tuple" else dict(item["items"])
            column = ColumnType(*tag)
            if column.encoding == "pkl" or column.kind in ("value", "unknown"):
                raise ValueError(f"a value may not hold {column.encoding} data")
            leaf = base64.b64decode(item["base64"]) if self._inline else blobs[slice(*item["span"])]
            return codec_for(column, self._form, self._holds).decode(leaf)

        document = str(data, "utf-8")
        return json.loads(document, object_hook=untag if _TAG in document else None)

    def placeholder(self) -> bytes:
        return b"".join(self.encode(None).parts)
