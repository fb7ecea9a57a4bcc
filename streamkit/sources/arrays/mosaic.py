"""Shards in mosaicml-streaming's JSON, CSV and TSV formats, decoded by its own readers."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamkit.errors import ConfigError, DataError, NotFoundError, SampleError
from streamkit.mds.index import INDEX_NAME, parse_file
from streamkit.mds.shard import ShardInfo
from streamkit.sources.arrays.blocks import BlockSource
from streamkit.sources.base import Source
from streamkit.sources.detect import register
from streamkit.sources.files.listing import Listing
from streamkit.sources.files.names import text_hash
from streamkit.sources.identity import spell_listing
from streamkit.sources.request import SourceRequest
from streamkit.stores import Store


@register()
def open_mosaic(request: SourceRequest) -> Source | None:
    """None unless the files are one mosaic dataset, or one for each split."""
    listing = request.listing
    names = (listing[number] for number in listing.search(INDEX_NAME.encode()))
    indexes = sorted(n for n in names if n.rpartition("/")[2] == INDEX_NAME and n.count("/") <= 1)
    if listing.members or not indexes or not any(n.rpartition("/")[2].startswith("shard.") for n in listing):
        return None
    if request.optional:
        raise ConfigError("`optional` is for samples of whole files, not for mosaic's shards. Leave it out.")
    return MosaicSource(listing, [""] if INDEX_NAME in indexes else [n.partition("/")[0] for n in indexes])


class MosaicShard(NamedTuple):
    """A shard: its dataset and index entry, and the number there of its first sample."""

    store: Store
    entry: Mapping[str, Any]
    first: int
    rows: int
    size: int

    def read(self, part: str) -> bytes:
        entry = self.entry
        zipped = parse_file(entry[f"zip_{part}"]) if entry["compression"] else None
        info = ShardInfo(entry["samples"], parse_file(entry[f"raw_{part}"]), zipped, entry["compression"])
        return bytes(info.unpack(self.store.read(info.stored.name, info.stored.size)))


class MosaicSource(BlockSource[MosaicShard]):
    """The samples of the mosaic datasets in these folders of a listing, each folder a split."""

    description = "shards that mosaicml-streaming wrote"
    probes = 3

    def __init__(self, listing: Listing, folders: Sequence[str]) -> None:
        store = listing.store
        super().__init__({name: list(_shards(store.child(name) if name else store)) for name in folders})
        self.store, self.reads = store, 2 * len(self.blocks)
        own = tuple(f"{name}/{start}".lstrip("/") for name in folders for start in (INDEX_NAME, "shard."))
        listing.leave_out(
            [n for n, name in enumerate(listing) if not name.startswith(own)], "beside the shards"
        )
        self._version = text_hash(spell_listing(map(listing.file, range(len(listing)))))

    def key(self, index: int) -> str:
        shard, row = self.locate(index)
        return str(shard.first + row)

    def version(self, index: int) -> int:
        return text_hash(str(index), self._version)

    def describe(self, index: int) -> str:
        return f"Sample {self.key(index)} of {self.locate(index)[0].store.url}"

    def read_rows(self, block: MosaicShard, rows: list[int]) -> list[Mapping[str, Any]]:
        decode = _decoder(block.entry)
        try:
            data, offsets = block.read("data"), np.frombuffer(block.read("meta"), "<u4", block.rows + 1, 4)
            return [decode(data[offsets[row] : offsets[row + 1]]) for row in rows]
        except (ValueError, LookupError, NotFoundError) as error:
            url = block.store.url_of(block.entry["raw_data"]["basename"])
            raise SampleError(f"The shard {url} cannot be read: {error}.") from None


def _shards(store: Store) -> Iterator[MosaicShard]:
    first = 0
    try:
        for entry in json.loads(store.read(INDEX_NAME))["shards"]:
            if entry["format"] == "mds":
                raise ConfigError(f"{store.url} is a dataset already. Read it, or `streamkit mirror` it.")
            _decoder(entry)
            rows, size = entry["samples"], parse_file(entry["raw_data"]).size
            if not 0 <= rows <= size:
                raise ValueError("a shard claims more samples than it has bytes")
            yield MosaicShard(store, entry, first, rows, size)
            first += rows
    except ConfigError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DataError(f"{store.url_of(INDEX_NAME)} is damaged ({error!r}). Restore it.") from None


def _decoder(entry: Mapping[str, Any]) -> Any:
    try:
        from streaming.base.format import reader_from_json
    except ImportError:
        raise ConfigError(
            f"Mosaic's {entry['format']} shards need its reader. Run `pip install mosaicml-streaming`."
        ) from None
    return reader_from_json("", None, entry).decode_sample
