"""`index.json`: the list of a dataset's shards, with the schema and a checksum of our own."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from streamkit import system
from streamkit.errors import (
    CacheError,
    ConfigError,
    DataError,
    EmptyDatasetError,
    NotFoundError,
    StreamkitError,
)
from streamkit.mds.compression import check_compression
from streamkit.mds.hashes import OWN_HASH, digest
from streamkit.mds.schema import Field, Schema, Shapes
from streamkit.mds.shard import (
    FORMAT_VERSION,
    MAX_SHARD_BYTES,
    FileInfo,
    ShardInfo,
    check_samples,
    is_own_name,
    read_header,
)
from streamkit.mds.versions import Version
from streamkit.stores import Store, with_retries
from streamkit.units import MB

INDEX_NAME = "index.json"
MAX_INDEX_BYTES = 512 * MB
MAX_NAME_BYTES = 1024
#: Release 0.1 refuses this version. It would serve a replaced column, and append without the added ones.
ADDED_COLUMNS_VERSION = 2
#: Release 0.2 refuses this one. It would split the dataset anew, and delete files of its earlier versions.
HISTORY_VERSION = 3
CATALOG_NAME = re.compile(r"(?:catalog|ledger)\.([0-9a-f]{16})\.parquet")
_NOTE_TYPES: dict[str, Any] = {
    "classes": list | dict,
    "kinds": dict,
    "casts": dict,
    "resize": dict,
    "uploads": list,
    "shares": dict,
    "checksums": dict,
    "first_keys": dict,
}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
_canonical = json.JSONEncoder(sort_keys=True, check_circular=False).encode
_COLUMN_KEYS = ("column_names", "column_encodings", "column_sizes")
_columns_of = itemgetter(*_COLUMN_KEYS)


def catalog_file(hashed: str, size: int, kind: str = "catalog") -> FileInfo:
    """The entry of a catalog's or a ledger's file, which is named after its hash."""
    return FileInfo(f"{kind}.{hashed}.parquet", size, {OWN_HASH: hashed})


class Layer(NamedTuple):
    """One set of files that holds all of a dataset's samples: its own shards, or an added column's."""

    index: Index  # type: ignore[assignment]  # it hides `tuple.index`
    #: The fields that are read from it, by name. A replaced one is still stored, but is not among them.
    fields: frozenset[str]


@dataclass(frozen=True)
class Index:
    """What `index.json` says about a dataset."""

    schema: Schema
    shards: tuple[ShardInfo, ...]
    #: None if the writer did not record which columns have one shape.
    shapes: Shapes | None = None
    #: The writer's notes, such as class names and how a conversion was made. Any JSON.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    catalog: FileInfo | None = None
    #: Each added column, as a dataset of its own whose shards are cut at the same samples.
    added: Mapping[str, Index] = field(default_factory=dict)
    #: The files that earlier versions need. They stay until the dataset is pruned or overwritten.
    retired: tuple[str, ...] = ()
    #: From the first to this one. Empty until the dataset changes.
    versions: tuple[Version, ...] = ()
    #: What the catalog held of the samples that were corrected or deleted.
    ledger: FileInfo | None = None

    @property
    def version(self) -> int:
        return len(self.versions) or 1

    @property
    def history(self) -> tuple[Version, ...]:
        """`versions`, with an entry also for a dataset that has never changed."""
        return self.versions or (self.as_version("written", self.samples),)

    def as_version(self, change: str, arrived: int) -> Version:
        """The entry that describes this index in the dataset's history."""
        added = (shard.raw.name for column in self.added.values() for shard in column.shards)
        content = digest(OWN_HASH, map(str.encode, (self.fingerprint, *sorted(added))))
        return Version(change, self.samples, len(self.shards), arrived, content)

    def descends_from(self, other: Index) -> bool:
        """Whether `other` is this version of the dataset, or an earlier one."""
        return [version.content for version in self.history[: other.version]] == [
            version.content for version in other.history
        ]

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def all_shards(self) -> list[ShardInfo]:
        """The dataset's own shards, and then those of the added columns."""
        return [shard for index in (self, *self.added.values()) for shard in index.shards]

    @property
    def files(self) -> list[FileInfo]:
        """Every file that a reader of this version may need."""
        return [*(shard.stored for shard in self.all_shards), *filter(None, (self.catalog, self.ledger))]

    @cached_property
    def layers(self) -> list[Layer]:
        """The dataset's own shards as a layer, and then a layer for each added column."""
        root = self.schema.root
        kept = replace(root, children=tuple(child for child in root.children if child[0] not in self.added))
        added = [(column, column.schema.root.children[0][1]) for column in self.added.values()]
        roots = [(self, kept), *added]
        return [Layer(index, root.all_names()) for index, root in roots]

    def stored_size(self, number: int) -> int:
        """The bytes that a shard takes in the store, with the files of its added columns."""
        return sum(layer.index.shards[number].stored.size for layer in self.layers)

    def layers_for(self, chosen: Field) -> list[Layer]:
        """The layers that hold the columns below `chosen`."""
        wanted = chosen.column_types().keys()
        return [layer for layer in self.layers if wanted & layer.fields]

    @cached_property
    def joined(self) -> Index:
        """The dataset as a reader sees it: its schema and shapes take in the added columns."""
        if not self.added:
            return self
        children = {key: child for index, _ in self.layers for key, child in index.schema.root.children}
        shapes = {
            n: s for index, fields in self.layers for n, s in (index.shapes or {}).items() if n in fields
        }
        schema = Schema.of(replace(self.schema.root, children=tuple(children.items())))
        return Index(schema, self.shards, shapes, self.metadata)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for copies of a dataset, however they are compressed."""
        described = ((s.samples, s.raw.size, sorted(s.raw.hashes.items())) for s in self.shards)
        return digest(OWN_HASH, (repr(item).encode() for item in (self.schema.names, *described)))

    @cached_property
    def all_ours(self) -> bool:
        """Whether streamkit wrote every shard."""
        return all(shard.header_hash for shard in self.shards)

    def check_schema(self, root: Field | None) -> None:
        """Raises ValueError if a shard's own schema differs. mosaic merges any that have equal encodings."""
        if root is None or root == self.schema.root or not self.all_ours:
            return
        for name, ours, theirs in zip(
            self.schema.names, self.schema.types, Schema.of(root).types, strict=True
        ):
            if ours != theirs and {ours.kind, theirs.kind} != {"value", "unknown"}:
                raise ValueError(
                    f"its column {name!r} holds {theirs.kind or theirs.encoding}, but was merged with shards "
                    f"that hold {ours.kind or ours.encoding}; read each part as its own `Stream`"
                )

    def to_bytes(self) -> bytes:
        version = ADDED_COLUMNS_VERSION if self.added else FORMAT_VERSION
        own: dict[str, Any] = {"version": HISTORY_VERSION if self.versions else version}
        own |= {"schema": self.schema.root.to_json(), "shapes": self.shapes}
        own["metadata"] = {**self.metadata, **self._listed_beside()}
        shards = [shard.to_json(self.schema) for shard in self.shards]
        own = json.loads(json.dumps(own))  # the checksum must see what a reader will
        own["checksum"] = _checksum(map(_canonical, shards), own)
        return json.dumps({"version": 2, "shards": shards, "streamkit": own}, sort_keys=True).encode()

    def _listed_beside(self) -> dict[str, Any]:
        """The notes that list the catalog, the added columns and the earlier versions."""
        added = [
            {"schema": column.schema.root.to_json(), "shapes": column.shapes, "metadata": column.metadata}
            | {"files": [shard.raw[:2] for shard in column.shards]}
            for column in self.added.values()
        ]
        catalog = self.catalog and {
            "basename": self.catalog.name,
            "bytes": self.catalog.size,
            "rows": self.samples,
        }
        notes: dict[str, Any] = {"catalog": catalog, "added": added, "retired": self.retired}
        notes["versions"] = [version._asdict() for version in self.versions]
        notes["ledger"] = self.ledger and {"basename": self.ledger.name, "bytes": self.ledger.size}
        return {name: note for name, note in notes.items() if note}

    @staticmethod
    def parse(data: bytes, url: str) -> Index:
        """The index in `data`. Raises a `DataError` that names `url` if it cannot be used."""
        try:
            return _parse(data)
        except MemoryError:
            raise DataError(f"{url} does not fit in memory. Write the dataset in larger shards.") from None
        except _MALFORMED as error:
            cause = str(error) if isinstance(error, ValueError) else f"it is malformed ({error!r})"
            raise (type(error) if isinstance(error, DataError) else DataError)(
                f"{url} cannot be used: {cause[:300].rstrip('.')}. If it is damaged, restore it from a "
                "mirror or write the dataset again."
            ) from None


def _checksum(entries: Iterable[str], own: Mapping[str, Any]) -> str:
    # Of the values rather than the file, so that reformatting the JSON does no harm.
    rest = {key: value for key, value in own.items() if key != "checksum"}
    return digest(OWN_HASH, map(str.encode, (_canonical(rest), *entries)))


class _EntryReader:
    """Turns each shard's entry into a `ShardInfo` as soon as the JSON parser has made it.

    Kept until the end, a large index's lists and dicts would double the time, all in garbage collections.
    """

    def __init__(self, checksummed: bool) -> None:
        self._checksummed = checksummed
        self.texts: list[str] = []
        self.columns: tuple[Any, ...] = ()

    def read(self, entry: Any) -> ShardInfo:
        shard, columns = parse_shard(entry), _columns_of(entry)
        self.columns = self.columns or columns
        if columns != self.columns:
            raise ValueError("its shards have different columns; read each part as its own `Stream`")
        if self._checksummed:
            self.texts.append(_canonical(entry))
        return shard

    def read_if_sound(self, item: dict[str, Any]) -> Any:
        """A faulty entry stays as it is, so that an unknown version is reported first."""
        try:
            return self.read(item) if "raw_data" in item else item
        except _MALFORMED:
            return item


def _parse(data: bytes) -> Index:
    text = data.decode(json.detect_encoding(data))
    reader = _EntryReader(checksummed='"streamkit"' in text)
    document = json.loads(text, object_hook=reader.read_if_sound)
    if document["version"] != 2:
        raise ValueError(f"it has MDS version {document['version']!r}, and only version 2 is known")
    entries, own = document["shards"], document.get("streamkit")
    if not isinstance(entries, list) or not entries:
        raise EmptyDatasetError("it lists no shards")
    if own is not None and own["version"] not in (FORMAT_VERSION, ADDED_COLUMNS_VERSION, HISTORY_VERSION):
        raise ValueError(f"it has format version {own['version']!r}; upgrade streamkit to read it")
    shards = tuple(entry if isinstance(entry, ShardInfo) else reader.read(entry) for entry in entries)
    if own is not None and own["checksum"] != _checksum(reader.texts, own):
        raise ValueError("it does not match its checksum")
    columns = dict(zip(_COLUMN_KEYS, reader.columns, strict=True))
    names, encodings = columns["column_names"], columns["column_encodings"]
    if not names or not all(isinstance(word, str) for word in (*names, *encodings)):
        raise ValueError("its columns have no proper names or encodings")
    schema = Schema.flat(dict(zip(names, encodings, strict=True)))
    if schema.mds_columns() != columns:
        raise ValueError("its column sizes do not fit their encodings")
    if own is None:
        return Index(schema, shards)
    for name, kind in _NOTE_TYPES.items():
        if name in own["metadata"] and not isinstance(own["metadata"][name], kind):
            raise ValueError(f"its note {name!r} is malformed")
    schema, notes = _with_root(schema, Field.from_json(own["schema"])), dict(own["metadata"])
    catalog, added, retired = notes.pop("catalog", None), notes.pop("added", ()), notes.pop("retired", ())
    versions, ledger = tuple(map(Version.from_json, notes.pop("versions", ()))), notes.pop("ledger", None)
    index = Index(schema, shards, _shapes(own["shapes"]), notes, retired=tuple(map(str, retired)))
    index = replace(index, versions=versions, ledger=ledger and _table_file(ledger, "ledger"))
    if catalog:
        file = _table_file(catalog, "catalog")
        # If the counts differ, release 0.1 appended samples, and copied this note unchanged.
        if catalog["rows"] == index.samples:
            index = replace(index, catalog=file)
    return _with_added(index, added)


def _shapes(item: Mapping[str, Any] | None) -> Shapes | None:
    if item is None:
        return None
    return {
        name: None if shape is None else tuple(_number(n, "a dimension", 0) for n in shape)
        for name, shape in item.items()
    }


def _table_file(item: Mapping[str, Any], kind: str) -> FileInfo:
    match, size = CATALOG_NAME.fullmatch(item["basename"]), item["bytes"]
    if not match or type(size) is not int or size < 1:
        raise ValueError(f"its {kind} has no proper name or size")
    return catalog_file(match[1], size, kind)


def _with_added(index: Index, items: Iterable[Mapping[str, Any]]) -> Index:
    """`index` with the added columns that its note `items` lists."""
    added, retired = {}, list(index.retired)
    for item in items:
        schema = Schema.of(Field.from_json(item["schema"]))
        ((name, _),) = schema.root.children
        schema.mds_columns()  # raises for an encoding that does not exist
        if type(name) is not str or {schema.root.container, index.schema.root.container} != {"dict"}:
            raise ValueError(f"its added column {name!r:.80} is no field of its samples")
        if len(item["files"]) == len(index.shards):
            shards = tuple(map(_added_shard, item["files"], index.shards))
            added[name] = Index(schema, shards, _shapes(item["shapes"]), dict(item["metadata"]))
        else:  # release 0.1 appended shards without this column
            retired += [str(file) for file, _ in item["files"]]
    index = replace(index, added=added, retired=tuple(retired))
    if added and len(set(index.joined.schema.names)) < len(index.joined.schema.names):
        raise ValueError("an added column has the name of another")
    return index


def _added_shard(item: tuple[str, int], beside: ShardInfo) -> ShardInfo:
    name, size = item
    if not is_own_name(name) or size < 4 * (beside.samples + 2):
        raise ValueError(f"{name!r:.80} cannot be the shard of an added column")
    hashes = {OWN_HASH: name.split(".")[-3]}
    return ShardInfo(beside.samples, parse_file({"basename": name, "bytes": size, "hashes": hashes}))


def _with_root(flat: Schema, root: Field) -> Schema:
    schema = Schema.of(root)
    if schema.mds_columns() != flat.mds_columns():
        raise ValueError("its schema does not match its columns")
    return schema


def _number(value: Any, what: str, least: int) -> int:
    if type(value) is not int or not least <= value <= MAX_SHARD_BYTES:
        raise ValueError(f"{what} is {value!r:.40}, outside {least} to {MAX_SHARD_BYTES}")
    return value


def parse_file(item: Mapping[str, Any]) -> FileInfo:
    name = item["basename"]
    odd = not name.isprintable() or "\\" in name or "::" in name or system.has_drive(name)
    if odd or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"the shard name {name!r:.80} leaves the dataset's folder")
    if len(name.encode()) > MAX_NAME_BYTES or any(len(part) > 255 for part in name.encode().split(b"/")):
        raise ValueError(f"the shard name {name!r:.80} is too long")
    if not all(isinstance(value, str) for value in item["hashes"].values()):
        raise ValueError(f"the hashes of {name} are not text")
    return FileInfo(name, _number(item["bytes"], f"the size of {name}", 8), item["hashes"])


def parse_shard(entry: Mapping[str, Any]) -> ShardInfo:
    if entry["format"] != "mds":
        raise ValueError(
            f"its shards are in mosaic's {entry['format']!r:.20} format; convert them with `streamkit upload`"
        )
    if entry["version"] != 2:
        raise ValueError(f"a shard has MDS version {entry['version']!r}, and only version 2 is known")
    raw, compression = parse_file(entry["raw_data"]), check_compression(entry["compression"])
    samples = _number(entry["samples"], f"the sample count of {raw.name}", 0)
    if 4 * (samples + 2) > raw.size:
        raise ValueError(f"{raw.name} is too small for its {samples} samples")
    zipped = parse_file(entry["zip_data"]) if compression else None
    return ShardInfo(samples, raw, zipped, compression, entry.get("size_limit"))


def damaged(store: Store, shard: ShardInfo, cause: object) -> DataError:
    """The error for a shard that does not match its index."""
    return DataError(
        f"The shard {store.url_of(shard.stored.name)} is damaged, or was rewritten after its index was "
        f"read: {cause}. Open the dataset again; if that does not help, `streamkit verify` lists the "
        "shards to restore from a mirror or write again."
    )


def no_catalog(url: str) -> str:
    """The message for a dataset that lacks a catalog."""
    return f"{url} has no catalog. Run `streamkit catalog {url}`, which reads the dataset once."


def read_index(store: Store) -> Index:
    """The index of the dataset in `store`. Raises `NotFoundError` if there is none."""

    def attempt(_: Store) -> Index:
        try:
            data = read_at_most(store, INDEX_NAME, MAX_INDEX_BYTES)
        except NotFoundError:
            raise NotFoundError(
                f"There is no dataset at {store.url}: it has no {INDEX_NAME}. Check the URL and the split; "
                "if an upload was cut short, run it again."
            ) from None
        index = Index.parse(data, store.url_of(INDEX_NAME))
        if index.shapes is None and index.all_ours:
            return replace(index, schema=_schema_in_shard(store, index))
        return index

    with store.looking_for(INDEX_NAME):
        return with_retries([store], attempt)


def read_version(store: Store, newest: Index, number: int | None) -> Index:
    """The index of version `number` of the dataset whose current index is `newest`."""
    if number is None or number == newest.version:
        return newest
    kept = [n for n, version in enumerate(newest.versions, 1) if version.file] + [newest.version]
    if number not in kept:
        cause = "was pruned" if number < newest.version else "does not exist"
        raise ConfigError(
            f"Version {number} of {store.url} {cause}. Choose one from {kept[0]} to {kept[-1]}; "
            "`streamkit history` lists them."
        )
    name = newest.versions[number - 1].file
    index = with_retries(
        [store], lambda _: Index.parse(read_at_most(store, name, MAX_INDEX_BYTES), store.url_of(name))
    )
    return replace(index, versions=newest.versions[:number], ledger=newest.ledger)


def read_at_most(store: Store, name: str, limit: int) -> bytes:
    """A whole file, or a `DataError` if it has more than `limit` bytes."""
    if store.folder:
        if store.stat(name).size > limit:
            raise DataError(f"{store.url_of(name)} is longer than the {limit} bytes expected.")
        return store.read(name)
    try:
        # A download is bounded and watched for stalls, which a read into memory is not.
        with tempfile.TemporaryDirectory(prefix="streamkit-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "file")
            store.download(name, path, limit)
            return path.read_bytes()
    except StreamkitError:
        raise
    except OSError as error:
        raise CacheError(
            f"Cannot keep {store.url_of(name)} in a temporary folder: {error}. Free some disk "
            "space, or set TMPDIR to a folder that can be written."
        ) from None


def _schema_in_shard(store: Store, index: Index) -> Schema:
    """Read the schema from the first shard, since mosaic's `merge_index` drops it from the index."""
    shard = index.shards[0]
    try:
        if shard.zipped:
            stored = read_at_most(store, shard.zipped.name, shard.zipped.size)
            header = check_samples(shard, shard.unpack(stored))
        else:
            size = store.stat(shard.raw.name).size
            if size not in (0, shard.raw.size):  # 0: the store cannot tell
                raise ValueError(f"it has {size} bytes, not {shard.raw.size}")
            header = read_header(shard, lambda start, end: store.read_range(shard.raw.name, start, end))
        assert header.root is not None
        return _with_root(index.schema, header.root)
    except ValueError as error:
        raise damaged(store, shard, error) from None


def find_splits(store: Store) -> list[str]:
    """The subfolders that hold a dataset."""
    try:
        names = sorted(
            entry.name[:-1] for entry in store.entries(recursive=False) if entry.name.endswith("/")
        )
    except StreamkitError:  # HTTP, or a bucket that may be read but not listed
        names = ["train", "val", "valid", "validation", "test"]
    return [name for name in names if store.exists(f"{name}/{INDEX_NAME}")]
