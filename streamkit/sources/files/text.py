"""Bytes as text."""

import json
import re
import warnings

from streamkit.errors import ConfigError, StreamkitWarning

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with plain newlines. Raises UnicodeDecodeError."""
    # Not charset_normalizer, which takes some short UTF-8 tables for Windows-1252, and refuses others.
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")


def is_text(data: bytes) -> bool:
    """For a file of an unknown kind, in which zeros among the first bytes are more likely numbers."""
    try:
        return b"\0" not in data[:2] and not _CONTROL.search(decode_text(data))
    except UnicodeDecodeError:
        return False


def document_text(data: bytes, url: str) -> str:
    """The text of a file of annotations, which a spreadsheet may have saved as Windows-1252."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ConfigError(f"{url} is a workbook, not text. Save it as 'CSV UTF-8'.")
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # Accents come one or two at a time; longer runs are another script, which cannot be guessed.
        if re.search(rb"[\x80-\xff]{3}|[\x81\x8d\x8f\x90\x9d\x00]", data):
            raise ConfigError(f"Line {line} of {url} is not UTF-8 text. Save the file as UTF-8.") from None
        text = data.decode("cp1252")
        example = text.split("\n")[line - 1].strip()[:80]
        message = (
            f"{url} is not UTF-8, and is read as Windows-1252. If {example!r} is wrong, save it as UTF-8."
        )
        warnings.warn(message, StreamkitWarning, stacklevel=2)
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a\0")
