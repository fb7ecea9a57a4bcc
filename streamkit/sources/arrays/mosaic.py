"""Shards in mosaicml-streaming's JSON, CSV and TSV formats, decoded by its own readers."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from streamkit.errors import ConfigError, DataError
from streamkit.mds.index import INDEX_NAME, parse_file
from streamkit.mds.shard import ShardInfo
from streamkit.sources.arrays.blocks import BlockSource
from streamkit.sources.base import Source, reading
from streamkit.sources.files.names import base_name, text_hash
from streamkit.sources.identity import spell_listing
from streamkit.sources.request import SourceRequest
from streamkit.stores import Store


def open_mosaic(request: SourceRequest) -> Source | None:
    """The source for one mosaic dataset, or one for each split. None for any other files."""
    listing = request.listing
    names = (listing[number] for number in listing.search(INDEX_NAME.encode()))
    indexes = sorted(n for n in names if base_name(n) == INDEX_NAME and n.count("/") <= 1)
    if listing.members or not indexes or not any(base_name(n).startswith("shard.") for n in listing):
        return None
    folders = [""] if INDEX_NAME in indexes else [name.partition("/")[0] for name in indexes]
    seed, count, splits = text_hash(spell_listing(map(listing.file, range(len(listing))))), 0, {}
    for folder in folders:
        splits[folder] = list(_shards(listing.store.child(folder), count, seed))
        count += sum(shard.rows for shard in splits[folder])
    source = BlockSource(splits, "shards that mosaicml-streaming wrote", listing)
    source.probes, source.reads = 3, 2 * len(source.blocks)
    own = tuple(f"{name}/{start}".lstrip("/") for name in folders for start in (INDEX_NAME, "shard."))
    listing.leave_out([n for n, name in enumerate(listing) if not name.startswith(own)], "beside the shards")
    return source


class MosaicShard(NamedTuple):
    """A shard: its dataset and index entry, and the number there of its first sample."""

    store: Store
    entry: Mapping[str, Any]
    first: int
    rows: int
    size: int
    #: The samples in the splits before its own, and a hash of all the files.
    before: int
    seed: int

    def key(self, row: int) -> str:
        return str(self.first + row)

    def version(self, row: int) -> int:
        return text_hash(str(self.before + self.first + row), self.seed)

    def describe(self, row: int) -> str:
        return f"Sample {self.key(row)} of {self.store.url}"

    def read(self, rows: list[int]) -> list[Mapping[str, Any]]:
        decode = _decoder(self.entry)
        with reading(self.store.url_of(self.entry["raw_data"]["basename"])):
            data, offsets = self._part("data"), np.frombuffer(self._part("meta"), "<u4", self.rows + 1, 4)
            return [decode(data[offsets[row] : offsets[row + 1]]) for row in rows]

    def _part(self, part: str) -> bytes:
        entry = self.entry
        zipped = parse_file(entry[f"zip_{part}"]) if entry["compression"] else None
        info = ShardInfo(entry["samples"], parse_file(entry[f"raw_{part}"]), zipped, entry["compression"])
        return bytes(info.unpack(self.store.read(info.stored.name, info.stored.size)))


def _shards(store: Store, before: int, seed: int) -> Iterator[MosaicShard]:
    """The shards that a dataset's index lists."""
    first = 0
    try:
        for entry in json.loads(store.read(INDEX_NAME))["shards"]:
            if entry["format"] == "mds":
                raise ConfigError(f"{store.url} is a dataset already. Read it, or `streamkit mirror` it.")
            _decoder(entry)
            rows, size = entry["samples"], parse_file(entry["raw_data"]).size
            if not 0 <= rows <= size:
                raise ValueError("a shard claims more samples than it has bytes")
            yield MosaicShard(store, entry, first, rows, size, before, seed)
            first += rows
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DataError(f"{store.url_of(INDEX_NAME)} is damaged ({error!r}). Restore it.") from None


def _decoder(entry: Mapping[str, Any]) -> Any:
    """mosaic's function from the bytes of one of this shard's samples to its fields."""
    try:
        from streaming.base.format import reader_from_json
    except ImportError:
        raise ConfigError(
            f"Mosaic's {entry['format']} shards need its reader. Run `pip install mosaicml-streaming`."
        ) from None
    return reader_from_json("", None, entry).decode_sample
