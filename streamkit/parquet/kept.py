"""What a node has learnt of some Parquet files. It lies beside the cache's shards, and is never evicted."""

from collections.abc import Callable
from contextlib import suppress

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from streamkit.cache.folder import CacheFolder, extract_of

_CHECKSUM_BYTES = 8


def kept(cache: CacheFolder, about: object, find_out: Callable[[], bytes]) -> bytes:
    """What `find_out` gives, which only one of the node's processes calls.

    `about` has all that decides it.
    """
    name = xxh3_64_hexdigest(ascii(about).encode())
    path = cache.path / cache.NOTES / name

    def read() -> bytes | None:
        with suppress(OSError):
            stored = path.read_bytes()
            if xxh3_64_digest(data := stored[_CHECKSUM_BYTES:]) == stored[:_CHECKSUM_BYTES]:
                return data
        return None

    with cache.explained():
        cache.prepare()
        if (data := read()) is None:
            with cache.claim(extract_of(name)):
                if (data := read()) is None:
                    data = find_out()
                    with suppress(FileNotFoundError):  # the cache was cleared just then
                        path.parent.mkdir(exist_ok=True)
                        path.write_bytes(xxh3_64_digest(data) + data)
    return data
