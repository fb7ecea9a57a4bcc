"""Bytes, text, numbers as digits, times, plain JSON and pickles."""

import json
import pickle
import pickletools
from collections import deque
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from streamkit.mds.codecs.base import Cells, Codec, Encoded, EncodeError, expect
from streamkit.stores.store import Buffer


class BytesCodec(Codec):
    """MDS's `bytes`, stored as they are."""

    def encode(self, value: Any) -> Encoded:
        expect(value, (bytes, bytearray), "bytes")
        return Encoded([value])

    def encode_all(self, values: Sequence[Any], kinds: set[type]) -> Cells | None:
        return Cells(list(values), set()) if kinds == {bytes} else None

    def decode(self, data: Buffer) -> Any:
        return bytes(data)

    def placeholder(self) -> bytes:
        return b""


class TextCodec(Codec):
    """`str`, and the `str_int`, `str_float` and `str_decimal` that keep any precision."""

    def __init__(self, kind: type[str | int | float | Decimal]) -> None:
        self.kind = kind

    def encode(self, value: Any) -> Encoded:
        expect(value, self.kind, self.kind.__name__)
        if isinstance(value, bool):
            raise EncodeError("has type bool, but its column holds int")
        try:
            return Encoded([str.encode(value if self.kind is str else str(self.kind(value)))])
        except UnicodeEncodeError:
            raise EncodeError("is not valid Unicode; store it as bytes") from None

    def encode_all(self, values: Sequence[Any], kinds: set[type]) -> Cells | None:
        return Cells(list(map(str.encode, values)), set()) if self.kind is str and kinds == {str} else None

    def decode(self, data: Buffer) -> Any:
        return self.kind(str(data, "utf-8"))

    def placeholder(self) -> bytes:
        return b"" if self.kind is str else b"0"


#: By kind. A datetime is also a date, so it comes first.
TIMES: dict[str, Any] = {"datetime": datetime, "date": date, "time": time, "timedelta": timedelta}
_MICROSECOND = timedelta(microseconds=1)


class TimeCodec(Codec):
    """A `str` with a date or time in ISO 8601, which keeps a zone's offset; or a duration's microseconds."""

    def __init__(self, kind: str) -> None:
        self._type = TIMES[kind]

    def encode(self, value: Any) -> Encoded:
        expect(value, self._type, self._type.__name__)
        if self._type is date and isinstance(value, datetime):
            raise EncodeError("has type datetime, but its column holds date")
        if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):  # pandas's own
            raise EncodeError("has nanoseconds or is NaT, which Python's times lack; store its `to_numpy()`")
        return Encoded(
            [(str(value // _MICROSECOND) if self._type is timedelta else value.isoformat()).encode()]
        )

    def decode(self, data: Buffer) -> Any:
        text = str(data, "ascii")
        return int(text) * _MICROSECOND if self._type is timedelta else self._type.fromisoformat(text)

    def placeholder(self) -> bytes:
        return b""


class JsonCodec(Codec):
    """MDS's `json`, for a declared column. Unlike `ValueCodec`, it turns tuples into lists."""

    def encode(self, value: Any) -> Encoded:
        try:
            return Encoded([json.dumps(value.tolist() if isinstance(value, np.ndarray) else value).encode()])
        except (TypeError, ValueError, RecursionError) as error:
            raise EncodeError(f"is not JSON ({error})") from None

    def decode(self, data: Buffer) -> Any:
        return json.loads(str(data, "utf-8"))

    def placeholder(self) -> bytes:
        return b"null"


class PickleCodec(Codec):
    """MDS's `pkl`. Decoding it can run any code."""

    def encode(self, value: Any) -> Encoded:
        try:
            return Encoded([pickle.dumps(value)])
        except Exception as error:
            raise EncodeError(f"cannot be pickled ({error})") from None

    def decode(self, data: Buffer) -> Any:
        return pickle.loads(data)

    def placeholder(self) -> bytes:
        return pickle.dumps(None)


def check_pickle(data: bytes) -> None:
    """Raises ValueError unless `data` has the form of a pickle. None of it is run."""
    deque(pickletools.genops(data), maxlen=0)
