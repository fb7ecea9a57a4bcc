"""A file that lists or describes samples, and which kind of table it is, if any."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

from streamkit.errors import ConfigError
from streamkit.sources.base import reading
from streamkit.sources.files.fetch import open_file
from streamkit.sources.files.listing import File, where
from streamkit.sources.files.names import base_name, extension
from streamkit.sources.files.text import decode_text
from streamkit.sources.limits import HELD_IN_MEMORY, check_growth
from streamkit.stores import Store
from streamkit.units import MB

PARQUET, ARROW, JSON_LINES, JSON_LIST, SHEET = "Parquet", "Arrow", "JSON Lines", "JSON", "CSV"
_COMPRESSED = r"\.(?:gz|bz2|xz|zst)"
_ENDINGS = {
    PARQUET: r"\.(?:parquet|parq|pqt?)(?:\.(?:gz|gzip|snappy|zstd?|brotli|lz4))?",  # the codec of its pages
    ARROW: r"\.(?:arrows?|feather|ipc)",
    JSON_LINES: rf"\.(?:jsonl|ndjson)(?:{_COMPRESSED})?|\.json{_COMPRESSED}",
    SHEET: rf"\.[ct]sv(?:{_COMPRESSED})?",
}
#: The names of the files that may be tables.
TABLE_NAME = re.compile(rf"(?i:{'|'.join(_ENDINGS.values())}|\.json)$")
_STARTS = {JSON_LIST: r"\s*\[\s*\{", JSON_LINES: r"\s*\{.*\}\s*\n\s*\{"}
_WORD_BREAKS = re.compile(r"[\s,;|:=#<>\"'()\[\]{}]+")
_CELL_BREAKS = re.compile(r"[\r\n\t,;|\"]+")


def _zstd(stream: IO[bytes]) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(stream, "zstd"))


_UNPACKERS: dict[str, Callable[..., Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open, "zst": _zstd}


@dataclass(frozen=True)
class Document:
    """A file that may list or describe samples, read when first needed. `name` is its place in the source."""

    store: Store
    file: File
    name: str
    encoding: str | None = None

    @property
    def url(self) -> str:
        return where(self.store, self.file)

    @property
    def is_compressed(self) -> bool:
        return extension(self.name) in _UNPACKERS and not self.is_columnar

    @property
    def is_columnar(self) -> bool:
        return self._format_by_name in (PARQUET, ARROW)

    @cached_property
    def _format_by_name(self) -> str:
        return next((kind for kind, end in _ENDINGS.items() if re.search(f"(?i:{end})$", self.name)), "")

    @cached_property
    def format(self) -> str:
        """The kind of table that it is; or nothing. The content says whether a `.json` holds rows."""
        if extension(self.name) != "json":
            return self._format_by_name
        start = self.start(MB)
        text = start.decode(json.detect_encoding(start), "replace")
        return next((kind for kind, form in _STARTS.items() if re.match(form, text)), "")

    @contextmanager
    def open(self, at_once: int = MB) -> Iterator[IO[bytes]]:
        """Its content, unpacked. Whatever fails in the block is said of this file."""
        with (
            reading(self.url, "is damaged or cut short"),
            open_file(self.store, self.file, at_once) as stream,
        ):
            yield _UNPACKERS[extension(self.name)](stream) if self.is_compressed else stream

    def start(self, size: int) -> bytes:
        with self.open(size) as stream:
            return stream.read(size)

    def pieces(self, limit: tuple[int, int]) -> Iterator[bytes]:
        """Its content in pieces, up to a limit on how far a file may unpack."""
        size = 0
        with self.open(16 * MB) as stream:
            while piece := stream.read(16 * MB):
                size += len(piece)
                check_growth(size, self.file.size, limit)
                yield piece

    @cached_property
    def data(self) -> bytes:
        return b"".join(self.pieces(HELD_IN_MEMORY))

    @property
    def text(self) -> str:
        """Its text, with plain newlines, and without the marks that DOS left at the end of a file."""
        if self.data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise ConfigError(f"{self.url} is a workbook, not text. Save it as 'CSV UTF-8'.")
        try:
            text = decode_text(self.data, self.encoding)
        except ValueError as error:
            raise ConfigError(f"{self.url} cannot be read: {error}.") from None
        return text.replace("\r", "\n").rstrip("\x1a\0")

    def words(self) -> set[str]:
        """The cells and words at its start, without folders. This shows what a file is about unparsed."""
        start = self.start(4 * MB)
        text = start.decode(json.detect_encoding(start), "replace").replace("\\", "/")
        found = {*_WORD_BREAKS.split(text), *_CELL_BREAKS.split(text)}
        return {base_name(word.strip()) for word in found} - {""}
