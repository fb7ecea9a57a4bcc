"""JSON Lines, read a line at a time: the types of its columns, and its rows."""

import bz2
import gzip
import io
import json
import lzma
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from streamkit.mds.columns import JsonValue
from streamkit.sources.files.fetch import open_file
from streamkit.sources.files.listing import File
from streamkit.sources.files.names import extension
from streamkit.stores import Store
from streamkit.units import MB

_RUN_BYTES, _LONGEST_LINE, _MOST_BAD_LINES = 4 * MB, 1024 * MB, 100
#: A value's type, and for an array the shape of its items. An empty list fits any array.
Kind = tuple[str, tuple[int, ...] | None]
_ANY, _EMPTY = ("any", None), ("empty", ())
_SCALARS: dict[type, Kind] = {bool: ("bool", None), float: ("float", None), str: ("str", None), dict: _ANY}
_DTYPES = {"bool": "bool", "int": "int64", "float": "float64"}


def _zstd(stream: IO[bytes]) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(stream, "zstd"))


_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": _zstd,
}


class LineRun(NamedTuple):
    """Lines that are read together, from the byte `start`, which begins the line numbered `line`."""

    start: int
    line: int
    rows: int
    size: int
    #: The numbers of the lines that are not JSON objects.
    bad: tuple[int, ...]


@contextmanager
def lines_of(store: Store, file: File, run: LineRun | None = None) -> Iterator[Iterator[bytes]]:
    unpack = _UNPACKERS.get(extension(file.name))
    with open_file(store, file, min(run.size, 2 * _RUN_BYTES) if run else _RUN_BYTES) as stream:
        stream.seek(run.start if run else 0)
        yield iter(partial((unpack(stream) if unpack else stream).readline, _LONGEST_LINE), b"")


def parse_line(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line.decode("utf-8-sig" if line.startswith(b"\xef") else "utf-8"))
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _integers(least: int, most: int) -> str:
    """A float holds an "int" exactly, and int64 a "long"."""
    return "int" if max(-least, most) <= 2**53 else "long" if max(-least - 1, most) < 2**63 else "any"


def _kind(value: Any, depth: int = 0) -> Kind:
    if type(value) is not list:
        return _SCALARS.get(type(value)) or (_integers(value, value), None)
    held = set(map(type, value))
    if held == {list} and depth < 8 and len(set(map(len, value))) == 1:
        inner = {_kind(item, depth + 1) for item in value}
        name, shapes = _common_name({name for name, _ in inner}), {shape for _, shape in inner}
        shape = shapes.pop()
        return _ANY if shapes or shape is None or name == "any" else (name, (len(value[0]), *shape))
    if held == {int} or held == {int, float}:
        whole = value if len(held) == 1 else [number for number in value if type(number) is int]
        name = _common_name({_integers(min(whole), max(whole)), "float" if float in held else "int"})
        return _ANY if name == "any" else (name, ())
    return (held.pop().__name__, ()) if held in ({float}, {bool}) else _ANY if held else _EMPTY


def _common_name(names: Collection[str]) -> str:
    if len(names) == 1 and "empty" not in names:
        return min(names)
    return next((name for name in ("long", "float") if set(names) == {"int", name}), "any")


def empty_array(shapes: Collection[tuple[int, ...]], dtype: Any) -> np.ndarray:
    """For an empty list, in a column whose other lists have items of these shapes."""
    return np.zeros(
        (0, *(sizes[0] if len(set(sizes)) == 1 else 0 for sizes in zip(*shapes, strict=True))), dtype
    )


def example_of(kinds: Collection[Kind]) -> Any:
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
        if (value := row.get(name)) is None or type(value) is type(example):
            typed[name] = value
        elif isinstance(example, np.ndarray):
            typed[name] = np.array(value, example.dtype) if value else example
        else:
            typed[name] = type(example)(value)
    return typed


@dataclass
class LineSurvey:
    """What one pass over a file shows."""

    runs: list[LineRun] = field(default_factory=list)
    kinds: dict[str, set[Kind]] = field(default_factory=dict)
    #: The columns that every row has.
    usual: set[str] = field(default_factory=set)


def survey_lines(store: Store, file: File) -> LineSurvey:
    found, seekable = LineSurvey(), extension(file.name) not in _UNPACKERS and not file.member
    start, first, rows, size, bad = 0, 1, 0, 0, list[int]()
    with lines_of(store, file) as lines:
        for number, line in enumerate(lines, 1):
            size += len(line)
            if (row := parse_line(line)) is not None:
                found.usual = found.usual & row.keys() if rows or found.runs else set(row)
                rows += 1
                for name, value in row.items():
                    kinds = found.kinds.setdefault(name, set())
                    if value is not None and _ANY not in kinds:
                        kinds.add(_kind(value))
            elif line.strip():
                bad.append(number)
                if len(bad) > _MOST_BAD_LINES + rows:
                    raise ValueError("it is not JSON Lines in UTF-8, with one object on each line")
            if seekable and size >= _RUN_BYTES:
                found.runs.append(LineRun(start, first, rows, size, tuple(bad)))
                start, first, rows, size, bad = start + size, number + 1, 0, 0, []
    found.runs.append(LineRun(start, first, rows, size, tuple(bad)))
    return found
