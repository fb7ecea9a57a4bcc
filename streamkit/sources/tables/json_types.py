"""The type of a JSON column, which only all of its values show."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from streamkit.mds.columns import JsonValue

#: A value's type, and for an array the shape of its items. An empty list fits any array.
JsonType = tuple[str, tuple[int, ...] | None]
ANY, _EMPTY = ("any", None), ("empty", ())
_SCALARS: dict[type, JsonType] = {bool: ("bool", None), float: ("float", None), str: ("str", None), dict: ANY}
_DTYPES = {"bool": "bool", "int": "int64", "float": "float64"}


def _integers(least: int, most: int) -> str:
    """The name of the type for this range: "int" if a float holds it exactly, "long" if int64 does."""
    if max(-least, most) <= 2**53:
        return "int"
    return "long" if max(-least - 1, most) < 2**63 else "any"


def json_type_of(value: Any, depth: int = 0) -> JsonType:
    """The narrowest type that holds a JSON value."""
    if type(value) is not list:
        return _SCALARS.get(type(value)) or (_integers(value, value), None)
    held = set(map(type, value))
    if held == {list} and depth < 8 and len(set(map(len, value))) == 1:
        inner = {json_type_of(item, depth + 1) for item in value}
        name, shapes = _common_name({name for name, _ in inner}), {shape for _, shape in inner}
        shape = shapes.pop()
        return ANY if shapes or shape is None or name == "any" else (name, (len(value[0]), *shape))
    if held == {int} or held == {int, float}:
        whole = value if len(held) == 1 else [number for number in value if type(number) is int]
        name = _common_name({_integers(min(whole), max(whole)), "float" if float in held else "int"})
        return ANY if name == "any" else (name, ())
    if held in ({float}, {bool}):
        return held.pop().__name__, ()
    return ANY if held else _EMPTY


def _common_name(names: Collection[str]) -> str:
    if len(names) == 1 and "empty" not in names:
        return min(names)
    return next((name for name in ("long", "float") if set(names) == {"int", name}), "any")


def empty_array(shapes: Collection[tuple[int, ...]], dtype: Any) -> np.ndarray:
    """The array for an empty list, in a column whose other lists have items of these shapes."""
    return np.zeros(
        (0, *(sizes[0] if len(set(sizes)) == 1 else 0 for sizes in zip(*shapes, strict=True))), dtype
    )


def example_of(kinds: Collection[JsonType]) -> Any:
    """A value of the type that holds all of these."""
    name = _common_name({name for name, _ in kinds} - {"empty"}).replace("long", "int")
    shapes = [shape for kind, shape in kinds if shape is not None and kind != "empty"]
    if name != "any" and all(shape is None for _, shape in kinds):
        return {"bool": False, "int": 0, "float": 0.0, "str": ""}[name]
    if name in _DTYPES and all(shape is not None for _, shape in kinds) and len(set(map(len, shapes))) == 1:
        return empty_array(shapes, _DTYPES[name])
    return JsonValue(None)


def typed_row(row: Mapping[str, Any], examples: Mapping[str, Any]) -> dict[str, Any]:
    """`row` with every column, each in the type of its example."""
    typed = {}
    for name, example in examples.items():
        value = row.get(name)
        if value is None or type(value) is type(example):
            typed[name] = value
        elif isinstance(example, np.ndarray):
            typed[name] = np.array(value, example.dtype) if value else example
        else:
            typed[name] = type(example)(value)
    return typed
