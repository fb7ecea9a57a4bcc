"""The provider that makes a shard of each chunk of a Parquet table, as it enters the cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from streamkit import system
from streamkit.cache.files import OpenShard, read_exactly
from streamkit.cache.folder import CacheFolder, estimated
from streamkit.cache.provider import Origin, unpacking
from streamkit.errors import ConfigError, DataError, NotFoundError
from streamkit.mds.decoder import Decoder
from streamkit.mds.hashes import OWN_HASH, digest
from streamkit.mds.index import Index
from streamkit.mds.shard import MAX_SHARD_BYTES, FileInfo, ShardInfo
from streamkit.parquet.catalog import ParquetCatalog
from streamkit.parquet.encoding import RowEncoder
from streamkit.parquet.finding import find_parquet, upload_command
from streamkit.parquet.table import ParquetTable, SplitNeeded
from streamkit.stores import Location, Options
from streamkit.stores.transfer.request import FileTarget
from streamkit.threads import cancellation
from streamkit.units import format_size

#: A cached shard ends in its own name, which vouches for its header.
_NAME_BYTES = len(f"shard.00000.{'0' * 16}.{'0' * 16}.mds")
_MARGIN = 1.05  # on a shard's estimated size
_COPIES_IN_RAM = 4  # of a row group that is being converted: Parquet's, Arrow's, Python's and ours


class ParquetIndex(Index):
    """The index of a Parquet table. Its shards are not made yet, so their sizes are estimates."""

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same rows of the same versions of the files, whichever columns are read."""
        return digest(OWN_HASH, (shard.raw.name.encode() for shard in self.shards))


class ParquetOrigin(Origin):
    """Provides the cache with shards that hold the `wanted` columns of a table, or all."""

    def __init__(self, table: ParquetTable, wanted: Sequence[Any] | None) -> None:
        self._table, self._wanted, self.stores = table, wanted, [table.store]
        self._check_ram(table.sizes([name for name in table.names if not wanted or name in wanted])[:, 1])
        self.encoder = encoder = RowEncoder(table, wanted)
        sizes = encoder.expected_sizes() * encoder.growth * _MARGIN + _NAME_BYTES
        shards = []
        for chunk, size, (stored, _) in zip(table.chunks, sizes, table.sizes(encoder.names), strict=True):
            file = table.file_of(chunk).file
            identity = xxh3_64_hexdigest(ascii((file, chunk.first, chunk.rows, chunk.mask)).encode())
            made, source = FileInfo(identity, int(size), {}), FileInfo(file.name, int(stored), {})
            shards.append(ShardInfo(chunk.rows, made, source, "Parquet"))
        self.index = ParquetIndex(encoder.schema, tuple(shards), encoder.shapes, encoder.notes)
        self.in_place, self._versions = [False] * len(shards), {}
        self._made_as = repr((self.url, encoder.schema.root.to_json(), encoder.notes))

    def _check_ram(self, sizes: np.ndarray) -> None:
        largest = int(sizes.max())
        if largest > min(system.ram() // (2 * _COPIES_IN_RAM), MAX_SHARD_BYTES):
            url = self._table.file_of(self._table.chunks[int(sizes.argmax())]).url
            raise ConfigError(
                f"A row group of {url} takes {format_size(largest)}, too much to convert in this machine's "
                f"RAM. Read fewer `columns`, or {self.smaller_shards}."
            )

    @property
    def smaller_shards(self) -> str:
        return f"make smaller shards with {upload_command(self.url)}"

    @property
    def recognisable(self) -> bool:
        return all(file.has_version for file in self._table.files.values())

    @property
    def stored_names(self) -> Sequence[str]:
        return self._table.names

    def with_columns(self, wanted: Sequence[Any] | None) -> Origin:
        wanted = _in_order(wanted)
        return self if wanted == self._wanted else ParquetOrigin(self._table, wanted)

    @cached_property
    def own_catalog(self) -> ParquetCatalog:
        return ParquetCatalog(self._table, self.index.fingerprint)

    def describe(self, shard: int, row: int) -> str:
        chunk = self._table.chunks[shard]
        return f"row {chunk.first + int(chunk.places(np.array(row)))} of {self._table.file_of(chunk).url}"

    def damaged(self, shard: int, cause: object) -> DataError:
        return DataError(
            f"The cached shard of {self.describe(shard, 0)} is damaged: {cause}. Check the disk."
        )

    def cache_name(self, shard: int) -> str:
        made = self.index.shards[shard].raw
        return estimated(xxh3_64_hexdigest(ascii((self._made_as, made.name)).encode()), made.size)

    def download(
        self, shard: int, file: FileTarget, due: float, thorough: bool, make_room: Callable[[int], None]
    ) -> int:
        fetched = self.encoder.fetch(shard)
        with unpacking():
            cancellation().check()
            built = self.encoder.build(shard, fetched).build(0, None, [OWN_HASH], None)
            make_room(built.info.raw.size + _NAME_BYTES)
            file.empty()
            position = 0
            for part in (*built.parts, built.info.raw.name.encode()):
                file.write(position, bytes(part))
                position += len(part)
        return sum(map(len, fetched.values()))

    def samples(self, shard: int) -> Iterator[tuple[Any, Sequence[str]]]:
        """Without the cache: each sample's bytes by column, and its fields that are None."""
        builder, decoder = self.encoder.build(shard, self.encoder.fetch(shard)), Decoder(self.index.schema)
        return ((decoder.split(body), builder.nulls.get(row, ())) for row, body in enumerate(builder.samples))

    def open_cached(self, shard: int, path: Path) -> OpenShard:
        fd = system.open_file(path)
        try:
            size = os.fstat(fd).st_size - _NAME_BYTES
            made = FileInfo(read_exactly(fd, size, size + _NAME_BYTES).decode(), size, {})
        finally:
            os.close(fd)
        info = ShardInfo(self.index.shards[shard].samples, made)
        if not info.header_hash:
            raise ValueError("it is cut short")
        return OpenShard(path, info, _NAME_BYTES)


def _in_order(columns: Sequence[Any] | None) -> list[Any] | None:
    return None if columns is None else sorted(set(columns), key=str)


def open_parquet(
    place: Location,
    split: str | None,
    wanted: Sequence[Any] | None,
    options: Options,
    cache: CacheFolder,
    no_index: NotFoundError,
) -> ParquetOrigin:
    """Open the Parquet files of one split at `place`. Raises `no_index` if the place has no data."""
    table = ParquetTable(find_parquet(place, options, no_index), split, cache)
    return ParquetOrigin(table, _in_order(wanted))


def parquet_splits(place: Location, options: Options, no_index: NotFoundError) -> dict[str, ParquetOrigin]:
    """Open each split of the Parquet files at `place`, with all columns."""
    found, cache = find_parquet(place, options, no_index), CacheFolder()
    try:
        return {"": ParquetOrigin(ParquetTable(found, None, cache), None)}
    except SplitNeeded as needed:
        return {name: ParquetOrigin(ParquetTable(found, name, cache), None) for name in needed.splits}
