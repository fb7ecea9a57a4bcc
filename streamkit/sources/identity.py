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
    place = member and "Member(archive={!r}, archive_size={}, start={}, end={}, method={}, crc={})".format(
        *member
    )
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
    """JSON values and finite arrays, by column."""
    return "{" + ", ".join([f"{name!r}: {_value(value)}" for name, value in fields.items()]) + "}"


def spell_sample(key: str, files: Mapping[str, File], fields: Mapping[str, Any], label: str | None) -> str:
    spelled = spell_fields(fields) if fields else "{}"
    return f"Item(key={key!r}, files={_files(files)}, fields={spelled}, label={label!r})"


def spell_rows(key: str, files: Mapping[str, File], rows: int) -> str:
    return f"Block(key={key!r}, files={_files(files)}, rows={rows})"


def spell_listing(files: Iterable[File]) -> str:
    return f"[{', '.join(map(_file, sorted(files)))}]"
