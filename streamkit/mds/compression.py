"""The five compressions of MDS, named `family` or `family:level`."""

from typing import Any, NamedTuple

import cramjam
import numpy as np

from streamkit.errors import ConfigError
from streamkit.stores.store import Buffer


class _Family(NamedTuple):
    """One compression algorithm, and the levels that MDS allows it."""

    module: Any
    levels: range
    default: int | None
    suffix: str = ""  # snappy has a framed form and a raw one; MDS uses the raw


_FAMILIES = {
    "br": _Family(cramjam.brotli, range(12), 11),
    "bz2": _Family(cramjam.bzip2, range(1, 10), 9),
    "gz": _Family(cramjam.gzip, range(10), 9),
    "snappy": _Family(cramjam.snappy, range(0), None, "_raw"),
    "zstd": _Family(cramjam.zstd, range(1, 23), 3),
}


def _parse(name: str) -> tuple[_Family, int | None]:
    prefix, colon, level = str(name).partition(":")
    family = _FAMILIES.get(prefix)
    if family is None or (colon and not (level.isdecimal() and int(level) in family.levels)):
        raise ConfigError(
            f"{name!r} is not a compression. Use zstd (or a level, as in 'zstd:7'), snappy, gz, bz2 or br."
        )
    return family, int(level) if colon else family.default


def check_compression(name: str | None) -> str | None:
    if name:
        _parse(name)
    return name or None


def compress(name: str, data: Buffer) -> memoryview:
    family, level = _parse(name)
    options = {} if level is None else {"level": level}
    return memoryview(getattr(family.module, f"compress{family.suffix}")(data, **options))


def decompress(name: str, data: Buffer, size: int) -> memoryview:
    """Exactly `size` bytes, or ValueError. No more than that is ever allocated."""
    family, _ = _parse(name)
    try:
        output = np.empty(size, np.uint8)  # pages are taken only as they are written
    except MemoryError:
        raise ValueError(f"its stated {size} bytes do not fit in memory") from None
    try:
        written = getattr(family.module, f"decompress{family.suffix}_into")(data, output)
    except (cramjam.DecompressionError, OSError) as error:
        raise ValueError(f"it does not decompress to its stated {size} bytes ({error})") from None
    if written != size:
        raise ValueError(f"it decompresses to {written} bytes, not its stated {size}")
    return output.data
