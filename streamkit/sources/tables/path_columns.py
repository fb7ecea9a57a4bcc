"""Which columns of a table name files."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any

from streamkit.errors import ConfigError
from streamkit.quoting import flag
from streamkit.sources.documents.paths import FileFinder
from streamkit.sources.files.names import PATH_HEADING, extension
from streamkit.sources.files.values import ARRAYS, IMAGES, KNOWN
from streamkit.sources.question import Question
from streamkit.sources.tables.parsing import Table

# Not `id` or `name`, which a class has too.
_SPEAKS_OF_FILES = re.compile(r"(?i)(?:file|path|image|img|photo)[\W_]?(?:id|name|path|file|no|number)?s?")
_VALUES_LOOKED_AT = 2000
AS_TEXT = {"To store the table's own values alone": "--rows"}


def paths_in(cell: Any) -> list[str]:
    """What a cell would name: one file, a list of them, or none."""
    values = cell if type(cell) is list else [cell]
    return [str(value) for value in values if type(value) in (str, int) and str(value).strip()]


def _distinct(cells: Iterable[Any]) -> set[str]:
    return set(islice(chain.from_iterable(map(paths_in, cells)), _VALUES_LOOKED_AT))


def media_columns(table: Table) -> dict[str, str]:
    """The columns that read like the paths of pictures or arrays, each with an example."""
    found = {}
    for name, cells in table.columns.items():
        values = _distinct(cells)
        paths = [value for value in values if extension(value) in (*IMAGES, *ARRAYS) and "://" not in value]
        if 2 * len(paths) > len(values):
            found[name] = min(paths)
    return found


def path_columns(table: Table, finder: FileFinder, is_the_source: bool) -> dict[str, bool]:
    """The columns that name files, each with whether it leaves out their extensions."""
    columns = {name: _distinct(cells) for name, cells in table.columns.items()}
    named = {}
    for name, values in columns.items():
        # A whole name is seldom chance, so the values that are not found are missing files.
        found = sum(map(finder.knows, values))
        if found and 2 * max(found, sum(extension(value) in KNOWN for value in values)) > len(values):
            named[name] = False
    if not named:
        return _stem_column(table, columns, finder, is_the_source)
    are_few = 10 * max(len(columns[name]) for name in named) < min(len(table.lines), _VALUES_LOOKED_AT)
    if are_few and table.has_header and not any(map(PATH_HEADING.search, named)):
        raise Question(
            f"The column {next(iter(named))!r} of {table.document.url} names the same few files in many "
            "rows. To store a copy in each row, call it `file`.",
            _as_text(table, is_the_source),
        )
    return named


def _stem_column(
    table: Table, columns: Mapping[str, set[str]], finder: FileFinder, is_the_source: bool
) -> dict[str, bool]:
    """The column that names files without their extensions, if there is one.

    Labels and row numbers look like stems too, so it takes a heading, or nearly all rows' own files.
    """
    counts = {name: sum(finder.knows(v, bare=True) for v in values) for name, values in columns.items()}
    most = max(counts.values(), default=0)
    possible = [name for name, count in counts.items() if 2 * count > max(most, len(columns[name]))]
    varied = [name for name in possible if 2 * len(columns[name]) > min(len(table.lines), _VALUES_LOOKED_AT)]
    headed = (
        list(filter(_SPEAKS_OF_FILES.fullmatch, possible))
        or list(filter(_SPEAKS_OF_FILES.search, varied))
        or list(filter(PATH_HEADING.search, varied))
    )
    sure = headed or [name for name in varied if len(columns[name]) - counts[name] <= 2 + counts[name] // 10]
    url = table.document.url
    if len(sure) > 1:
        raise ConfigError(
            f"The columns {' and '.join(sure)} of {url} could each name the files. Add the files' extensions "
            "to the one that does."
        )
    doubtful = varied if is_the_source else possible
    if doubtful and not sure:
        raise Question(
            f"The column {doubtful[0]!r} of {url} may name files without their extensions, or agree with "
            "their names by chance. If it names them, call it `file`.",
            _as_text(table, is_the_source),
        )
    return dict.fromkeys(sure, True)


def _as_text(table: Table, is_the_source: bool) -> dict[str, str]:
    return AS_TEXT if is_the_source else {"If not,": f"{flag('--table', table.document.name)} --rows"}
