"""Bytes as text."""

import codecs
import json
import re

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """The text in UTF-8, UTF-16, UTF-32 or the given `encoding`, with plain newlines. Raises ValueError."""
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        encoding = None  # the file names its own
    try:
        return data.decode(encoding or json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not {(encoding or 'UTF-8')} text. Save the file as UTF-8, or give the upload "
            "its encoding, as in --encoding cp1252"
        ) from None


def is_text(data: bytes, encoding: str | None) -> bool:
    """Whether a file of an unknown kind holds text. Zeros among its first bytes are more likely numbers."""
    try:
        return b"\0" not in data[:2] and not _CONTROL.search(decode_text(data, encoding))
    except ValueError:
        return False
