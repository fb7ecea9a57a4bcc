"""An Arrow schema's columns in a plain form, in which files that hold the same kind of rows agree."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from streamkit.sources.limits import check_columns

#: The names that lead to a value inside structs. "" stands for the items of a list.
Path = tuple[str, ...]


class Column(NamedTuple):
    """A column, with its entry among Hugging Face's features if it has one."""

    name: str
    type: pa.DataType
    feature: Any


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_large_list(kind) or types.is_fixed_size_list(kind))


def plain_type(kind: pa.DataType) -> pa.DataType:
    """`kind` without what is only a way of storing it: dictionaries, extensions, the width of offsets."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    if types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type), kind.list_size)
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    is_bytes = types.is_binary(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind)
    return pa.large_binary() if is_bytes else kind


def _own_feature(kind: pa.DataType) -> Any:
    """What Arrow's own extension types say, as a feature."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return {"_type": "Tensor", "shape": kind.shape, "permutation": kind.permutation}
    return {"_type": "Uuid"} if getattr(kind, "extension_name", "") == "arrow.uuid" else None


def columns_of(schema: pa.Schema, index: Collection[str] = ()) -> list[Column]:
    """A schema's columns, with those of an `index`, and without pandas' row numbers. Raises ValueError."""
    check_columns(len(schema))
    name, count = max(Counter(schema.names).items(), key=itemgetter(1), default=("", 1))
    if count > 1:
        raise ValueError(f"it has two columns named {name!r}")
    noted = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = noted.get("info", {}).get("features") or {}
    unnamed = [name for name in _pandas_index(schema) if str(name).startswith("__index_level_")]
    fields = [field for field in schema if not (field.name in unnamed and types.is_integer(field.type))]
    fields += [pa.field(name, pa.int64()) for name in index]
    return [Column(f.name, plain_type(f.type), _own_feature(f.type) or features.get(f.name)) for f in fields]


def _pandas_index(schema: pa.Schema) -> list[Any]:
    return list((schema.pandas_metadata or {}).get("index_columns", ()))


def index_ranges(schema: pa.Schema, rows: int) -> dict[str, range]:
    """By name, an index that pandas notes as a range and does not store. One of another length is stale."""
    noted = [one for one in _pandas_index(schema) if isinstance(one, dict) and one["name"]]
    ranges = {str(one["name"]): range(one["start"], one["stop"], one["step"]) for one in noted}
    return {name: own for name, own in ranges.items() if len(own) == rows and name not in schema.names}


def with_fields(
    batches: Iterable[pa.RecordBatch], fields: Mapping[str, Any], first: int = 0
) -> Iterator[pa.RecordBatch]:
    """The batches, from the row `first` on, with a column for each field: one value for all, or a range."""
    for batch in batches:
        for name in fields.keys() - batch.schema.names:
            value, count = fields[name], len(batch)
            own = value[first : first + count] if isinstance(value, range) else pa.repeat(value, count)
            batch = batch.append_column(name, pa.array(own))
        first += len(batch)
        yield batch


def child_feature(feature: Any, name: str) -> Any:
    """The feature of a struct's field `name`."""
    if not isinstance(feature, Mapping):
        return None
    if feature.get("_type") == "Sequence":  # of a dict, which older releases store as a dict of lists
        return [child_feature(feature["feature"], name)]
    return feature.get(name)


def item_feature(feature: Any) -> Any:
    """The feature of a list's items."""
    if isinstance(feature, list):
        return feature[0] if feature else None
    return feature.get("feature") if isinstance(feature, Mapping) else None


def holds_file(kind: pa.DataType, feature: Any) -> bool:
    """Whether this is an `Image`, `Audio` or the like, whose cells have a file's bytes or its path."""
    named = isinstance(feature, Mapping) and isinstance(feature.get("_type"), str)
    return named and types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def fixed_axes(kind: pa.DataType) -> list[int | None] | None:
    """For nested lists of numbers, the length that the type gives to each level, if any. Otherwise None."""
    axes = []
    while is_list(kind):
        axes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return axes if axes and is_number else None


def array_columns(columns: Sequence[Column], path: Path = ()) -> Iterator[tuple[Path, bool]]:
    """The lists that may be arrays, and whether their items may differ in length. Declared ones are not."""
    for name, kind, feature in columns:
        axes = fixed_axes(kind)
        if types.is_struct(kind):
            inner = [Column(field.name, field.type, child_feature(feature, field.name)) for field in kind]
            yield from array_columns(inner, (*path, name))
        elif axes and not (isinstance(feature, Mapping) and "shape" in feature):
            yield (*path, name), None in axes[1:]


def class_labels(columns: Sequence[Column]) -> dict[str, list[str]]:
    """The names of each `ClassLabel`'s classes, by column."""

    def find(feature: Any, name: str) -> Iterator[tuple[str, list[str]]]:
        if isinstance(feature, list):
            yield from find(item_feature(feature), name)
        elif isinstance(feature, Mapping) and not isinstance(feature.get("_type"), str):
            yield from (found for key, inner in feature.items() for found in find(inner, f"{name}.{key}"))
        elif isinstance(feature, Mapping) and feature["_type"] == "ClassLabel":
            yield name, list(map(str, feature.get("names") or ()))
        elif isinstance(feature, Mapping):
            yield from find(feature.get("feature"), name)

    return {name: names for column in columns for name, names in find(column.feature, column.name) if names}


def common_columns(ours: Sequence[Column], theirs: Sequence[Column]) -> list[Column]:
    """Columns that hold both. Raises ValueError with what `theirs` has instead, as in "it lacks ..."."""
    others, common = {column.name: column for column in theirs}, []
    for column in ours or theirs:
        other = others.pop(column.name, None)
        if other is None:
            raise ValueError(f"it lacks the column {column.name!r}")
        schemas = [pa.schema({"": each.type}) for each in (column, other)]
        try:
            (kind,) = pa.unify_schemas(schemas, promote_options="permissive").types
        except pa.ArrowException:
            found, wanted = (str(each.type).replace("large_", "") for each in (other, column))
            raise ValueError(f"its column {column.name!r} holds {found}, not {wanted}") from None
        if column.feature and other.feature and class_labels([column]) != class_labels([other]):
            raise ValueError(f"its column {column.name!r} has other classes")
        common.append(Column(column.name, kind, column.feature or other.feature))
    if others:
        raise ValueError(f"it has the extra column {min(others)!r}")
    return common
