"""One shard: its entry in the index, how it is built, and how its header is read and checked.

A shard is a sample count, offsets, a JSON block and the samples. Ours are named
`shard.NUMBER.FILEHASH.HEADERHASH.mds`: the name vouches for the header, and the header for each sample.
"""

from __future__ import annotations

import base64
import json
import re
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from streamkit.mds.compression import compress, decompress
from streamkit.mds.hashes import OWN_HASH, best_hash, digest
from streamkit.mds.schema import EncodedSample, Field, Schema, Shapes, merge_shapes
from streamkit.stores.store import Buffer

FORMAT_VERSION = 1
MAX_SHARD_BYTES = (1 << 32) - 1  # offsets are 32 bits wide
#: Samples below this many bytes cost less to copy together than to handle one by one.
SMALL_SAMPLE = 1024

#: The file name of a shard, whichever library wrote it.
SHARD_NAME = re.compile(r"shard\..*\.mds(?:\.\w+)?")
_OWN_NAME = re.compile(r"(?:^|/)shard\.\d+\.[0-9a-f]{16}\.([0-9a-f]{16})\.mds(?:\.\w+)?$")
_BYTES_PER_SAMPLE = 4 + 11  # an offset, and a checksum in base64


def is_own_name(name: str) -> bool:
    """Whether streamkit wrote the file of this name."""
    return _OWN_NAME.search(name) is not None


def inverted(lists: Mapping[Any, Iterable[Any]]) -> dict[Any, list[Any]]:
    """For each item, the keys that list it. It turns the None fields by row into rows by field, and back."""
    keys_by_item: dict[Any, list[Any]] = {}
    for key, items in lists.items():
        for item in items:
            keys_by_item.setdefault(item, []).append(key)
    return keys_by_item


class FileInfo(NamedTuple):
    """A shard's file, as the index describes it."""

    name: str
    size: int
    hashes: Mapping[str, str]

    def to_json(self) -> dict[str, Any]:
        return {"basename": self.name, "bytes": self.size, "hashes": dict(self.hashes)}

    def check(self, parts: Iterable[Buffer], size: int) -> None:
        """Raises ValueError unless the file of `size` bytes, made of `parts`, is this one."""
        if size != self.size:
            raise ValueError(f"it has {size} bytes, not {self.size}")
        name = best_hash(self.hashes)
        if name and digest(name, parts) != self.hashes[name]:
            raise ValueError(f"its {name} hash does not match the index")


class ShardInfo(NamedTuple):
    """A shard's entry in the index."""

    samples: int
    raw: FileInfo
    zipped: FileInfo | None = None
    compression: str | None = None
    size_limit: int | str | None = None

    @property
    def stored(self) -> FileInfo:
        """The file that is in the store."""
        return self.zipped or self.raw

    @property
    def header_hash(self) -> str | None:
        """The hash of the header, from the file's name. None for another library's shard."""
        match = _OWN_NAME.search(self.raw.name)
        return match[1] if match else None

    def to_json(self, schema: Schema) -> dict[str, Any]:
        files = {"raw_data": self.raw.to_json(), "zip_data": self.zipped.to_json() if self.zipped else None}
        config = _config(schema, self.compression, sorted(self.raw.hashes), self.size_limit)
        return config | files | {"samples": self.samples}

    def unpack(self, data: Buffer) -> Buffer:
        """The shard, from the bytes of its stored file. Raises ValueError if any hash disagrees."""
        self.stored.check([data], len(data))
        if self.zipped and self.compression:
            data = decompress(self.compression, data, self.raw.size)
            self.raw.check([data], len(data))
        return data


def _config(schema: Schema, compression: str | None, hashes: Sequence[str], limit: Any) -> dict[str, Any]:
    config = {"version": 2, "format": "mds", "compression": compression, "hashes": [*hashes]}
    return config | {"size_limit": limit} | schema.mds_columns()


class BuiltShard(NamedTuple):
    """A finished shard that is not stored yet."""

    info: ShardInfo
    parts: list[Buffer]  # of the stored file
    shapes: Shapes


class ShardBuilder:
    """Gathers encoded samples. `size` is about what the shard would take, and never less."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.samples: list[bytes] = []
        #: By row, the fields that are None.
        self.nulls: dict[int, tuple[str, ...]] = {}
        self.shapes: Shapes = {}
        self.size = 512 + len(json.dumps([schema.mds_columns(), schema.root.to_json()]))

    @staticmethod
    def cost(sample: EncodedSample) -> int:
        """The most bytes that `sample` adds to a shard."""
        cost = len(sample.data) + _BYTES_PER_SAMPLE
        for name in sample.nulls:
            cost += len(name) * (6 if name.isascii() else 12) + 16  # JSON escapes
        return cost

    def add(self, sample: EncodedSample) -> None:
        if sample.nulls:
            self.nulls[len(self.samples)] = sample.nulls
        merge_shapes(self.shapes, sample.shapes)
        self.samples.append(sample.data)
        self.size += self.cost(sample)

    def add_all(self, samples: Sequence[bytes], limit: int) -> bool:
        """Add samples that hold no None, unless `size` would pass `limit`. Their shapes are not noted."""
        size = self.size + sum(map(len, samples)) + _BYTES_PER_SAMPLE * len(samples)
        if size <= limit:
            self.samples += samples
            self.size = size
        return size <= limit

    def build(
        self, number: int, compression: str | None, hashes: Sequence[str], size_limit: int | None
    ) -> BuiltShard:
        """Make the file of shard `number`. Raises ValueError if it would pass `MAX_SHARD_BYTES`."""
        nulls = inverted(self.nulls)
        bodies = self.samples
        checksums = np.fromiter(map(xxh3_64_intdigest, bodies), "<u8", len(bodies))
        own = {"version": FORMAT_VERSION, "schema": self.schema.root.to_json(), "nulls": nulls}
        own["checksums"] = base64.b64encode(checksums.tobytes()).decode()
        config = _config(self.schema, compression, hashes, size_limit) | {"streamkit": own}
        block = json.dumps(config, sort_keys=True).encode()
        offsets = np.cumsum([4 * (len(bodies) + 2) + len(block), *map(len, bodies)])
        if offsets[-1] > MAX_SHARD_BYTES:
            raise ValueError("a shard cannot hold 4 GB or more")
        header = struct.pack("<I", len(bodies)) + offsets.astype("<u4").tobytes() + block

        def describe(parts: list[Buffer], suffix: str) -> FileInfo:
            sums = {name: digest(name, parts) for name in hashes}
            name = f"shard.{number:05}.{sums[OWN_HASH]}.{digest(OWN_HASH, [header])}.mds{suffix}"
            return FileInfo(name, sum(map(len, parts)), sums)

        parts: list[Buffer] = [header, *bodies]
        if offsets[-1] < SMALL_SAMPLE * len(bodies):
            parts = [b"".join(parts[n : n + 1024]) for n in range(0, len(parts), 1024)]
        raw, zipped = describe(parts, ""), None
        if compression:
            parts = [compress(compression, b"".join(parts))]
            zipped = describe(parts, "." + compression.partition(":")[0])
        return BuiltShard(ShardInfo(len(bodies), raw, zipped, compression, size_limit), parts, self.shapes)


@dataclass
class Header:
    """Where a shard's samples lie. The views give plain ints, faster than numpy does one at a time."""

    offsets: memoryview
    checksums: memoryview | None = None
    nulls: Mapping[int, list[str]] | None = None  # by row
    root: Field | None = None


def header_size(info: ShardInfo) -> int:
    """How many bytes to read first: enough for most headers, which saves a second request."""
    return min(info.raw.size, info.samples * _BYTES_PER_SAMPLE + 4096)


def read_header(info: ShardInfo, read: Callable[[int, int], Buffer]) -> Header:
    """Parse and check a header through `read(start, end)`. Raises ValueError if it is damaged."""
    table_end = 4 * (info.samples + 2)
    expected = info.header_hash
    head = bytes(read(0, header_size(info) if expected else table_end))
    if len(head) < table_end:
        raise ValueError("it is cut short")
    (count,) = struct.unpack_from("<I", head)
    if count != info.samples:
        raise ValueError(f"it claims {count} samples, not {info.samples}")
    offsets = np.frombuffer(head, "<u4", count + 1, 4).astype(np.uint32)
    if offsets[0] < table_end or offsets[-1] != info.raw.size or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("its sample offsets are out of order or outside the file")
    if expected is None:
        return Header(offsets.data)
    end = int(offsets[0])
    head = head[:end] if len(head) >= end else head + bytes(read(len(head), end))
    if digest(OWN_HASH, [head]) != expected:
        raise ValueError("its header does not match the hash in its name")
    try:
        own = json.loads(head[table_end:])["streamkit"]
        if own["version"] != FORMAT_VERSION:
            raise ValueError(f"it has format version {own['version']!r}; upgrade streamkit to read it")
        checksums = np.frombuffer(base64.b64decode(own["checksums"]), "<u8").astype(np.uint64)
        root = Field.from_json(own["schema"])
        nulls: dict[int, list[str]] = inverted(own["nulls"])
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its JSON block is malformed ({error!r:.80})") from None
    if len(checksums) != count:
        raise ValueError("it does not have one checksum per sample")
    return Header(offsets.data, checksums.data, nulls, root)


def check_samples(info: ShardInfo, data: Buffer) -> Header:
    """Check a whole shard's header and every sample's checksum. Raises ValueError."""
    view = memoryview(data)
    header = read_header(info, lambda start, end: view[start:end])
    for row, checksum in enumerate(header.checksums or ()):
        if xxh3_64_intdigest(view[header.offsets[row] : header.offsets[row + 1]]) != checksum:
            raise ValueError(f"its sample {row} does not match its checksum")
    return header
