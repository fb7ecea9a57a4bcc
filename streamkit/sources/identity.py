"""The text that is hashed to tell whether a sample was uploaded before.

Unfinished uploads and finished appends store these hashes, so every character here is part of the format.
The words in it name no class, and must stay as they are when a class is renamed.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from streamkit.mds.columns import JsonValue
from streamkit.sources.files.listing import File

_ARRAY_STYLE: dict[str, Any] = {
    "precision": 8,
    "threshold": 1000,
    "edgeitems": 3,
    "linewidth": 75,
    "suppress": False,
    "sign": "-",
    "floatmode": "maxprec",
    "formatter": None,
    "legacy": False,
}


def _file(file: File) -> str:
    name, size, version, member = file
    form = "Member(archive={!r}, archive_size={}, start={}, end={}, method={}, crc={})"
    place = form.format(*member) if member else None
    return f"File(name={name!r}, size={size}, version={version}, member={place})"


def _files(files: Mapping[str, File]) -> str:
    return "{" + ", ".join([f"{column!r}: {_file(file)}" for column, file in files.items()]) + "}"


def _value(value: Any) -> str:
    if isinstance(value, JsonValue):
        return f"Whole(value={value.value!r})"
    if isinstance(value, np.ndarray):
        with np.printoptions(**_ARRAY_STYLE):
            return repr(value)
    return repr(value)


def spell_fields(fields: Mapping[str, Any]) -> str:
    """The text for a sample's JSON values and finite arrays, by column."""
    return "{" + ", ".join([f"{name!r}: {_value(value)}" for name, value in fields.items()]) + "}"


def spell_sample(key: str, files: Mapping[str, File], fields: Mapping[str, Any], label: str | None) -> str:
    """The text for a sample that is made of whole files."""
    spelled = spell_fields(fields) if fields else "{}"
    return f"Item(key={key!r}, files={_files(files)}, fields={spelled}, label={label!r})"


def spell_rows(key: str, files: Mapping[str, File], rows: int) -> str:
    """The text for array files that have a sample in each row."""
    return f"Block(key={key!r}, files={_files(files)}, rows={rows})"


def spell_listing(files: Iterable[File]) -> str:
    """The text for a set of files, in whatever order they come."""
    return f"[{', '.join(map(_file, sorted(files)))}]"


class _SpelledArray(np.ndarray):
    """A table's row is known again by its values' `repr`, and numpy's own is slow and leaves values out."""

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}{self.tobytes().hex()}"


def spelled_in_full(value: Any) -> Any:
    """A table's cell, with arrays that are hashed by all of their values."""
    if isinstance(value, dict):
        return {name: spelled_in_full(inner) for name, inner in value.items()}
    return value.view(_SpelledArray) if isinstance(value, np.ndarray) else value
