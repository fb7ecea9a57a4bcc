"""Catalogs on the local disk: a dataset's own is cached, and one that was built here is kept."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from xxhash import xxh3_64_hexdigest

from streamkit import system
from streamkit.cache.folder import CacheFolder, extract_of
from streamkit.cache.provider import Origin
from streamkit.errors import NotFoundError
from streamkit.mds.hashes import OWN_HASH
from streamkit.mds.index import catalog_file
from streamkit.mds.shard import FileInfo
from streamkit.mds.stored import unusable_catalog
from streamkit.stores import Store, with_retries
from streamkit.stores.store import Buffer
from streamkit.units import MB

_KEPT = "catalogs"


def _check(file: IO[bytes], info: FileInfo) -> None:
    info.check(iter(lambda: file.read(MB), b""), os.fstat(file.fileno()).st_size)


def _download(origin: Origin, info: FileInfo, path: Path) -> None:
    def attempt(store: Store) -> None:
        try:
            with store.looking_for(info.name):
                store.download(info.name, path, info.size, info.size)
            with path.open("rb") as file:
                _check(file, info)
        except (NotFoundError, ValueError) as error:
            raise unusable_catalog(store.url_of(info.name), error) from None

    with_retries(origin.stores, attempt)


def _open_if_sound(path: Path, info: FileInfo, stack: ExitStack) -> IO[bytes] | None:
    """The file, open until `stack` closes; or None if it is missing or fails its hash."""
    with suppress(OSError, ValueError):
        file = stack.enter_context(system.open_reader(path))
        _check(file, info)
        return file
    return None


@contextmanager
def open_catalog(origin: Origin, info: FileInfo, cache: CacheFolder) -> Iterator[IO[bytes]]:
    """Open and verify a catalog: in place, or through the cache unless it is too large for that."""
    name, folder = extract_of(info.hashes[OWN_HASH]), origin.stores[0].folder
    path = folder / info.name if folder else cache.file(name, "part")
    with ExitStack() as stack:
        with cache.translate_os_errors():
            is_cached = not folder and (path.exists() or info.size <= cache.capacity(0) // 2)
            if is_cached:  # the claim keeps the file from being evicted while it is read
                stack.enter_context(cache.claim(name, growth=0 if path.exists() else info.size))
            file = _open_if_sound(path, info, stack) if folder or is_cached else None
            if is_cached and not file:
                _download(origin, info, path)
                if file := _open_if_sound(path, info, stack):
                    system.set_label(file.fileno(), cache.SOURCE, origin.url)
            if not file:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="streamkit-")), info.name)
                _download(origin, info, path)
                file = stack.enter_context(path.open("rb"))
        yield file


def keeps_catalogs(cache: CacheFolder) -> bool:
    """Whether any catalog was ever built into this cache."""
    return (cache.path / _KEPT).exists()


def _kept_in(origin: Origin, cache: CacheFolder) -> Path:
    """The folder for a catalog that was built on this machine.

    Named after the shards' contents or versions, so that any change to the dataset leaves it behind.
    """
    names = [origin.cache_name(shard) for shard in range(len(origin.index.shards))]
    names += [shard.raw.name for column in origin.index.added.values() for shard in column.shards]
    return cache.path / _KEPT / xxh3_64_hexdigest(" ".join(names).encode())


def keep_catalog(origin: Origin, cache: CacheFolder, info: FileInfo, data: Buffer) -> Path:
    """Save the catalog of a dataset whose store cannot take it.

    It cost a pass over the data, so it is never evicted.
    """
    with cache.translate_os_errors():
        cache.prepare()
        folder = _kept_in(origin, cache)
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.iterdir():
            system.remove(earlier)
        (folder / info.name).write_bytes(data)  # one that is cut short fails its hash
    return folder / info.name


@contextmanager
def open_kept_catalog(origin: Origin, cache: CacheFolder) -> Iterator[IO[bytes] | None]:
    """What `keep_catalog` left in this cache or in the user's default one, if anything."""
    with ExitStack() as stack:
        paths = (
            path
            for each in (cache, CacheFolder())
            for path in _kept_in(origin, each).glob("catalog.*.parquet")
        )
        files = (
            _open_if_sound(p, catalog_file(p.name.split(".")[1], p.stat().st_size), stack) for p in paths
        )
        yield next(filter(None, files), None)
