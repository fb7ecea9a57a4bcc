"""The shape of a dataset's samples: a tree of fields, whose leaves are MDS columns."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from streamkit.errors import ConfigError, SampleError, SampleMismatchError, UnsupportedError
from streamkit.mds.codecs.arrays import as_numpy
from streamkit.mds.codecs.base import Codec, Encoded, EncodeError, Shape
from streamkit.mds.codecs.text import check_pickle
from streamkit.mds.columns import MAX_DEPTH, ColumnType, JsonValue, codec_for, infer_type, is_plain
from streamkit.media.files import ImageFile
from streamkit.stores.store import Buffer

Key = str | int
#: By field name: the one stored shape of a numeric column, or None where samples differ or hold None.
Shapes = dict[str, Shape | None]

CONTAINERS: dict[str, Any] = {"dict": Mapping, "tuple": tuple, "list": list}
LARGEST_SAMPLE = (1 << 32) - (1 << 24)
_FILE_ENCODINGS = ("jpeg", "png")


@dataclass(frozen=True)
class Field:
    """A column (with `type`), or a dict, tuple or list of fields."""

    name: str
    type: ColumnType | None = None
    container: str = ""
    children: tuple[tuple[Key, Field], ...] = ()

    @property
    def holds_none(self) -> bool:
        """Whether its encoding has None among its values."""
        return self.type is not None and self.type.encoding in ("json", "pkl")

    def walk(self) -> Iterator[Field]:
        """This field and every field below it, parents first."""
        yield self
        for _, child in self.children:
            yield from child.walk()

    def all_names(self) -> frozenset[str]:
        """The names of this field and of every field below it."""
        return frozenset(field.name for field in self.walk())

    def column_types(self) -> dict[str, ColumnType]:
        """The type of each column at or below this field, by name, in the order of the tree."""
        return {field.name: field.type for field in self.walk() if field.type}

    def to_json(self) -> dict[str, Any]:
        if self.type:
            return {"name": self.name, "encoding": self.type.encoding, "kind": self.type.kind}
        return {"name": self.name, self.container: [[key, child.to_json()] for key, child in self.children]}

    @staticmethod
    def from_json(item: Mapping[str, Any], depth: int = 0) -> Field:
        if depth > MAX_DEPTH:
            raise ValueError(f"the schema is nested more than {MAX_DEPTH} deep")
        if "encoding" in item:
            return Field(str(item["name"]), ColumnType(str(item["encoding"]), str(item["kind"])))
        (container,) = CONTAINERS.keys() & item.keys()
        children = tuple((key, Field.from_json(child, depth + 1)) for key, child in item[container])
        if not children or not all(isinstance(key, Key) for key, _ in children):
            raise ValueError("a field has no children, or a key that is neither text nor a number")
        return Field(str(item["name"]), None, container, children)


class EncodedSample(NamedTuple):
    """One sample's bytes, and what its shard and the index record about it."""

    data: bytes
    nulls: tuple[str, ...]  # the fields that are None
    shapes: Shapes


@dataclass(frozen=True)
class Schema:
    """The fields that every sample of a dataset has, and how to encode them."""

    root: Field
    #: The columns in stored order.
    names: tuple[str, ...]

    @staticmethod
    def of(root: Field) -> Schema:
        return Schema(root, tuple(sorted(field.name for field in root.walk() if field.type)))

    @staticmethod
    def of_dict(children: Iterable[tuple[Key, Field]]) -> Schema:
        """The schema of dicts that have these keys and fields."""
        return Schema.of(Field("", None, "dict", tuple(children)))

    @staticmethod
    def flat(columns: Mapping[str, str]) -> Schema:
        """A dict of columns with mosaic's types, stored in the order given."""
        children = tuple((name, Field(name, ColumnType(encoding))) for name, encoding in columns.items())
        return Schema(Field("", None, "dict", children), tuple(columns))

    @staticmethod
    def declared(columns: Mapping[str, str]) -> Schema:
        """The schema for a writer's `columns` argument, which is checked here."""
        if not isinstance(columns, Mapping) or not columns:
            raise ConfigError(
                "`columns` must map names to encodings, as in {'x': 'ndarray'}; or leave it out."
            )
        for name, encoding in columns.items():
            try:
                if not isinstance(name, str):
                    raise ValueError("its name is not text")
                codec_for(ColumnType(encoding))
            except (ValueError, TypeError) as error:
                raise UnsupportedError(
                    f"Column {name!r}: {error}. Use one such as 'int', 'float32', 'str', 'bytes', 'json', "
                    "'jpeg', 'png' or 'ndarray:float32', or leave `columns` out to have them inferred."
                ) from None
        return Schema.flat(dict(sorted(columns.items())))

    @staticmethod
    def infer(samples: Sequence[Any], label: str = "The first sample") -> Schema:
        """The schema of the first sample, widened where the others show that its fields vary."""
        if all(
            sample is None or (isinstance(sample, Mapping | list | tuple) and not sample)
            for sample in samples
        ):
            raise SampleError(f"{label} is empty. A sample needs at least one field.")
        try:
            return Schema.of(_infer(samples, "", set(), 0))
        except EncodeError as error:
            raise SampleError(f"{label} cannot be written: {error}.") from None

    @cached_property
    def types(self) -> tuple[ColumnType, ...]:
        by_name = self.root.column_types()
        return tuple(by_name[name] for name in self.names)

    @property
    def codecs(self) -> list[Codec]:
        return [codec_for(column) for column in self.types]

    @cached_property
    def sizes(self) -> tuple[int | None, ...]:
        return tuple(codec.size for codec in self.codecs)

    def mds_columns(self) -> dict[str, list[Any]]:
        """The columns as MDS lists them, in the index and in each shard."""
        encodings = [column.encoding for column in self.types]
        return {"column_names": [*self.names], "column_encodings": encodings, "column_sizes": [*self.sizes]}

    def refined(self, sample: Any) -> Schema:
        """This schema, with a type for each column that has held only None and now has a value."""
        if all(column.kind != "unknown" for column in self.types):
            return self

        def refine(field: Field, value: Any) -> Field:
            try:
                if field.type:
                    return replace(field, type=infer_type(value)) if field.type.kind == "unknown" else field
                return replace(field, children=tuple((k, refine(f, value[k])) for k, f in field.children))
            except Exception:
                return field  # `encode` says what is wrong

        return Schema(refine(self.root, sample), self.names)

    def encode(self, sample: Any, label: str) -> EncodedSample:
        """The bytes of a sample, or a `SampleError` that starts with `label` and names the field."""
        found: dict[str, Encoded] = {}
        nulls: list[str] = []
        try:
            if sample is None:
                raise EncodeError("it is None")
            _encode(self.root, sample, found, nulls)
        except EncodeError as error:
            raise SampleMismatchError(
                f"{label} cannot be written: {error}. Convert it to match the other samples, or leave it out."
            ) from None
        sizes, body = [], []
        shapes: Shapes = dict.fromkeys(nulls)
        for name, codec in zip(self.names, self.codecs, strict=True):
            parts, shape = found.get(name) or ([codec.placeholder()], None)
            body += parts
            if codec.size is None:
                sizes.append(sum(map(len, parts)))
            if codec.numeric and (shape is not None or name not in found):
                shapes[name] = shape
        if sum(map(len, body)) >= LARGEST_SAMPLE:
            raise SampleError(
                f"{label} takes about 4 GB or more, which MDS cannot hold. Split it into parts."
            )
        return EncodedSample(b"".join([struct.pack(f"<{len(sizes)}I", *sizes), *body]), tuple(nulls), shapes)


def merge_shapes(known: Shapes, new: Shapes) -> None:
    """Add `new` to `known`, in place. A column whose shapes differ gets None."""
    for name, shape in new.items():
        if known.setdefault(name, shape) != shape:
            known[name] = None


def _field_error(name: str, error: Exception) -> EncodeError:
    # Values come from other libraries, which fail in their own ways: a closed file, an endless number.
    cause = (
        error if isinstance(error, EncodeError) else f"cannot be encoded ({type(error).__name__}: {error})"
    )
    return EncodeError(f"field {name!r} {cause}")


def _keys(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Mapping) else list(range(len(value)))


def _container(value: Any, top: bool) -> str:
    """The container that `value` is split as, or "" if it is one column. Lists vary in length, so are one."""
    if isinstance(value, Mapping):
        return "dict" if value and all(type(key) in (str, int) for key in value) else ""
    if isinstance(value, tuple) and value and (top or not is_plain(value)):
        return "tuple"
    return "list" if isinstance(value, list) and top and not is_plain(value) else ""


def _infer(values: Sequence[Any], path: str, taken: set[str], depth: int) -> Field:
    """The field that holds `values`. `taken` collects the names in use, which must be unique."""
    present = [value for value in values if value is not None]
    first = present[0] if present else None
    try:
        if depth > MAX_DEPTH:
            raise EncodeError(f"is nested more than {MAX_DEPTH} deep")
        container = _container(first, not depth)
        alike = [v for v in present if container and isinstance(v, CONTAINERS[container])]
        alike = [v for v in alike if set(_keys(v)) == set(_keys(first))]
        alike = [v for v in alike if not any(isinstance(key, bool | float) for key in _keys(v))]
        split = container and (not depth or len(alike) == len(present))
        column = None if split else _common_type(present)
    except Exception as error:
        raise _field_error(path or "value", error) from None
    name = path if depth or split else "value"
    while name in taken:  # "a.b" and a nested "b" in "a", or 1 and "1"
        name += "_"
    taken.add(name)
    if column:
        return Field(name, column)
    prefix = f"{name}." if depth else ""
    children = [(k, _infer([v[k] for v in alike], f"{prefix}{k}", taken, depth + 1)) for k in _keys(first)]
    return Field(name, None, container, tuple(children))


def _common_type(values: list[Any]) -> ColumnType:
    """The first value's type; or, where the types differ, one that holds any value."""
    types = [infer_type(value) for value in values or [None]]
    if ColumnType("bytes", "value") in types:
        return ColumnType("bytes", "value")
    if len(set(types)) > 1 and all(isinstance(value, JsonValue) or is_plain(value) for value in values):
        return ColumnType("json", "value")
    return types[0]


def _encode(field: Field, value: Any, found: dict[str, Encoded], nulls: list[str]) -> None:
    """Put the bytes of each column below `field` in `found`, and the fields that are None in `nulls`."""
    if value is None and not field.holds_none:
        nulls.append(field.name)
    elif field.type:
        try:
            found[field.name] = encode_column(field.type, value)
        except Exception as error:
            raise _field_error(field.name, error) from None
    else:
        where = f"field {field.name!r}" if field.name else "it"
        if not isinstance(value, CONTAINERS[field.container]):
            raise EncodeError(
                f"{where} has type {type(value).__name__}, where a {field.container} is expected"
            )
        keys, expected = dict.fromkeys(_keys(value)), dict(field.children)
        # True and 1.0 would find the column of 1, and read back as 1.
        extra = [key for key in keys if key not in expected or isinstance(key, bool | float)]
        if extra:
            raise EncodeError(f"{where} has the extra field {extra[0]!r}, for which there is no column")
        missing = [key for key in expected if key not in keys]
        if missing:
            raise EncodeError(f"{where} lacks the field {missing[0]!r} (None stands for a missing value)")
        for key, child in field.children:
            _encode(child, value[key], found, nulls)


def encode_column(column: ColumnType, value: Any) -> Encoded:
    """The bytes of one value. Raises EncodeError if it does not fit the column."""
    codec = codec_for(column)
    if column.encoding != "pkl":
        value = as_numpy(value)
    if column.kind or not isinstance(value, bytes):
        return codec.encode(value)
    # As in mosaic, bytes under a declared encoding are taken as already encoded.
    if column.encoding in _FILE_ENCODINGS:
        return codec.encode(ImageFile(value))
    parts: list[Buffer] = [value]
    try:
        if codec.size not in (None, len(value)):
            raise ValueError(f"{len(value)} bytes, not {codec.size}")
        decoded = (check_pickle if column.encoding == "pkl" else codec.decode)(value)
    except Exception as error:
        raise EncodeError(f"holds bytes that are not valid {column.encoding} data ({error})") from None
    return Encoded(parts, codec.encode(decoded).shape if codec.numeric else None)
