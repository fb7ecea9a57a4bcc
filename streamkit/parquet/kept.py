"""What a node has learnt of some Parquet files. It lies beside the cache's shards, and is never evicted."""

from collections.abc import Callable
from contextlib import suppress

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from streamkit.cache.folder import CacheFolder, extract_of

_CHECKSUM_BYTES = 8


def kept(cache: CacheFolder, about: object, find_out: Callable[[], bytes]) -> bytes:
    """The result of `find_out`, which one process of the node computes and all then read from the cache.

    `about` is the cache's key, and must hold everything that the result depends on.
    """
    name = xxh3_64_hexdigest(ascii(about).encode())
    path = cache.path / cache.NOTES / name

    def read() -> bytes | None:
        with suppress(OSError):
            stored = path.read_bytes()
            checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if xxh3_64_digest(data) == checksum:
                return data
        return None

    with cache.translate_os_errors():
        cache.prepare()
        data = read()
        if data is None:
            with cache.claim(extract_of(name)):
                data = read()  # another process may have held the claim
                if data is None:
                    data = find_out()
                    with suppress(FileNotFoundError):  # the cache was cleared just then
                        path.parent.mkdir(exist_ok=True)
                        path.write_bytes(xxh3_64_digest(data) + data)
    return data
