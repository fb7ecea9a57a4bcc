"""A table's file as typed columns, and which of them name files."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from streamkit.errors import ConfigError
from streamkit.mds.columns import JsonValue
from streamkit.sources.base import cause_of
from streamkit.sources.documents.paths import FileFinder
from streamkit.sources.documents.records import NotAnnotations
from streamkit.sources.files.names import extension
from streamkit.sources.files.text import document_text
from streamkit.sources.files.values import ARRAYS, IMAGES, KNOWN
from streamkit.sources.request import Document
from streamkit.sources.tables.cells import typed
from streamkit.sources.tables.csv_rows import read_rows
from streamkit.sources.tables.header import header_at, plain_header_at
from streamkit.sources.tables.names import ARROW, PARQUET, format_of

MEDIA = {*IMAGES, *ARRAYS}


@dataclass
class Table:
    """A parsed table: its values by column, and the line that each row starts on."""

    lines: list[int]
    columns: dict[str, list[Any]]
    #: The columns that name files, and whether they leave out the extension.
    paths: list[str]
    bare: bool
    #: By line, for rows that do not fit the header.
    faults: dict[int, str]
    #: What a message calls those lines.
    unit: str = "line"
    #: The cells as they were written, in the columns whose type was worked out from them.
    written: dict[str, list[str]] = field(default_factory=dict)
    separator: str = ","


def path_columns(
    columns: dict[Any, list[Any]], finder: FileFinder | None, url: str
) -> tuple[list[Any], bool]:
    """The columns that name files, and whether without extensions. With no `finder`, none should."""
    texts = {
        name: {str(v) for v in values if type(v) in (str, int) and v != ""}
        for name, values in columns.items()
    }
    if finder is None:
        for name, values in texts.items():
            paths = [value for value in values if extension(value) in MEDIA and "://" not in value]
            if 2 * len(paths) > len(values):
                raise NotAnnotations(
                    f"The column {name!r} of {url} names files, such as {min(paths)}, that are not beside "
                    "it. Give the folder that holds them as the source, and the table with --table."
                )
        return [], False
    named = []
    for name, values in texts.items():
        known = sum(finder.knows(value) for value in values)
        if known and 2 * max(known, sum(extension(value.strip()) in KNOWN for value in values)) >= len(
            values
        ):
            named.append(name)
    if named:
        return named, False
    # Labels such as 0 and 1 can look like files' stems too, but there are fewer of them.
    counts = {name: sum(finder.knows(v, bare=True) for v in values) for name, values in texts.items()}
    most = max(counts.values(), default=0)
    # With a file missing, a column of row numbers can fit better than the one that is meant.
    best = [name for name, count in counts.items() if 2 * count > most and len(texts[name]) >= most]
    if not best:
        raise NotAnnotations(
            f"No column of {url} names files that are in {finder.place}. Give the folder that holds "
            "them as the source, and the table with --table."
        )
    return best, True


def _parse_sheet(text: str, finder: FileFinder | None, url: str, on: str | None) -> Table:
    rows, separator = read_rows(text, url, finder.knows if finder else lambda *_: False)
    if not rows:
        raise NotAnnotations(f"{url} is empty. Name another table.")
    if finder:
        width = max(len(cells) for _, cells in rows)
        sample = {n: [cells[n] for _, cells in rows[:1000] if n < len(cells)] for n in range(width)}
        places, bare = path_columns(sample, finder, url)
        place = header_at(rows, places, lambda cell: finder.knows(cell, bare), url)
        first = 0 if place is None else place + 1
    else:
        place, first = plain_header_at(rows, url)
    header = rows[place][1] if place is not None else []
    # A header that comes again is from joined files, but one of a single cell may be a value too.
    rows = [row for row in rows[first:] if row[1] != header or (not finder and len(header) == 1)]
    width = len(header) or max(len(cells) for _, cells in rows)
    while header and not header[width - 1] and not any("".join(c[width - 1 : width]) for _, c in rows):
        width -= 1
    faults = {
        line: f"it has {len(cells)} cells for {width} columns; put quotes around text with {separator!r}"
        for line, cells in rows
        if any(cells[width:])
    }
    cells_of: dict[str, list[str]] = {}
    for n in range(width):
        cells = [row[n] if n < len(row) else "" for _, row in rows]
        name = " ".join(header[n].lstrip("#").split()) if header else ""
        if name in cells_of:
            raise ConfigError(f"{url} has two columns named {name!r}. Rename one.")
        if name or any(cells):
            cells_of[name or f"column_{n + 1}"] = cells
    paths, bare = ([], False) if on else path_columns(cells_of, finder, url)
    texts = {*paths, "key", *(name for name in cells_of if on and name.lower() == on.lower())}
    columns = {
        name: cells if name in texts else typed(cells, separator, f"column {name!r} of {url}")
        for name, cells in cells_of.items()
    }
    if not header and len(paths) == 1 and len(columns) <= 2:
        file = "image" if bare or extension(cells_of[paths[0]][0]) in IMAGES else "data"
        columns, paths = {file if name in paths else "label": v for name, v in columns.items()}, [file]
    written = {name: cells for name, cells in cells_of.items() if name in columns and name not in texts}
    return Table([line for line, _ in rows], columns, paths, bare, faults, "line", written, separator)


def _alike(values: list[Any]) -> list[Any]:
    """A JSON column's values, in a form that one encoding holds."""
    kinds = {type(value) for value in values if value is not None}
    if any(type(value) is int and abs(value) > 2**53 for value in values):
        kinds.add(object)
    if kinds == {int, float}:
        return [value if value is None else float(value) for value in values]
    return values if len(kinds) == 1 and kinds < {int, float, str, bool} else list(map(JsonValue, values))


def _parse_lines(text: str, finder: FileFinder | None, url: str, on: str | None) -> Table:
    records, faults = {}, {}
    for line, content in enumerate(text.split("\n"), 1):
        try:
            if content.strip():
                records[line] = {**json.loads(content)}
        except (ValueError, TypeError, RecursionError):
            records[line], faults[line] = {}, "it is not a JSON object"
    if len(faults) == len(records):
        raise NotAnnotations(f"{url} is not JSON Lines. Put one JSON object on each line.")
    names = dict.fromkeys(name for record in records.values() for name in record)
    columns = {name: [record.get(name) for record in records.values()] for name in names}
    paths, bare = ([], False) if on else path_columns(columns, finder, url)
    columns = {name: values if name in paths else _alike(values) for name, values in columns.items()}
    return Table(list(records), columns, paths, bare, faults)


def _parse_arrow(document: Document, finder: FileFinder | None) -> Table:
    from streamkit.sources.tables.arrow.source import table_columns

    try:
        columns = table_columns(document.data)
    except Exception as error:
        raise NotAnnotations(f"{document.url} cannot be read: {cause_of(error)}. Copy it again.") from None
    paths, bare = path_columns(columns, finder, document.url) if finder else ([], False)
    return Table(list(range(max(map(len, columns.values()), default=0))), columns, paths, bare, {}, "row")


def parse_table(document: Document, finder: FileFinder | None, on: str | None = None) -> Table:
    """With no `finder`, the rows are samples on their own, or are to be joined to some `on` a column."""
    if format_of(document.name) in (PARQUET, ARROW):
        return _parse_arrow(document, finder)
    text = document_text(document.data, document.url)
    if "\0" in text:
        raise ConfigError(f"{document.url} is not UTF-8 text. Save the file as UTF-8.")
    lines = extension(document.name) in ("jsonl", "ndjson") or text.lstrip().startswith("{")
    try:
        return (_parse_lines if lines else _parse_sheet)(text, finder, document.url, on)
    except NotAnnotations:
        # Passing over a table that is about these files would upload them without their labels.
        sample = [line for line in text[:100_000].split("\n") if line.strip()]
        words = (re.split(r"[\s,;|:=\"'()\[\]]+", line) for line in sample)
        if not finder or 2 * sum(any(map(finder.knows, each)) for each in words) < max(len(sample), 1):
            raise
    raise ConfigError(
        f"{document.url} mentions files of the source, but no column holds just their paths. Give them a "
        "column of their own, set apart by commas or tabs; or leave the table out, with --column."
    )
