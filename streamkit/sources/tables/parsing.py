"""Tables of any format, held in memory as columns."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from streamkit.errors import ConfigError
from streamkit.mds.columns import JsonValue
from streamkit.sources.base import reading
from streamkit.sources.documents.document import JSON_LINES, JSON_LIST, Document
from streamkit.sources.limits import check_columns
from streamkit.sources.tables.cells import typed
from streamkit.sources.tables.csv_rows import NamesFile, read_rows
from streamkit.sources.tables.header import find_header
from streamkit.sources.tables.json_lines import NOT_AN_OBJECT, lines_of, parse_line
from streamkit.sources.tables.json_types import example_of, json_type_of, typed_row


@dataclass
class Table:
    """A table's values by column. Until `give_types`, those of a text file are as they were written."""

    document: Document
    #: The line that each row starts on; in Parquet and Arrow, its number.
    lines: list[int]
    columns: dict[str, list[Any]]
    #: By line, for rows that cannot be read.
    faults: dict[int, str] = field(default_factory=dict)
    #: Of a CSV or TSV file: what parts its cells, whether it has a header, and whether quotes are mere text.
    separator: str = ""
    has_header: bool = True
    literal_quotes: bool = False
    #: The columns that `give_types` leaves alone.
    as_written: set[str] = field(default_factory=set)


def read_table(
    document: Document,
    names_file: NamesFile = lambda _: False,
    most: int | None = None,
    literal: bool = False,
) -> Table:
    """Read a table of any format.

    Of JSON, Parquet and Arrow only the first `most` rows are needed. With `literal`, quotes are text.
    """
    if document.is_columnar:
        from streamkit.sources.tables.arrow.source import table_columns  # pyarrow is slow to import

        columns = table_columns(document, only_start=bool(most))
        return Table(document, list(range(max(map(len, columns.values()), default=0))), columns)
    if document.format in (JSON_LINES, JSON_LIST) or document.data.lstrip().startswith(b"{"):
        return _read_json(document, most)
    return _read_sheet(document, names_file, literal)


def _read_json(document: Document, most: int | None) -> Table:
    with lines_of(document) as lines:
        rows = {n: parse_line(line, n) for n, line in enumerate(islice(lines, most), 1) if line.strip()}
        names = dict.fromkeys(name for row in rows.values() for name in row or ())
        check_columns(len(names))
    columns = {name: [row.get(name) if row else None for row in rows.values()] for name in names}
    return Table(document, list(rows), columns, {n: NOT_AN_OBJECT for n, row in rows.items() if row is None})


def _read_sheet(document: Document, names_file: NamesFile, literal: bool) -> Table:
    """Read a CSV or TSV file, with its cells as text."""
    url, text = document.url, document.text
    if "\0" in text:
        raise ConfigError(f"{url} is not UTF-8 text. Save the file as UTF-8.")
    with reading(url):
        rows, separator, literal = read_rows(text, url, names_file, literal)
    if not rows:
        raise ConfigError(f"{url} is empty. Name another table.")
    header, first = find_header(rows, url, names_file)
    # A header that comes again is from joined files, but one of a single word may be a value too.
    rows = [row for row in rows[first:] if row[1] != header or len(header) == 1]
    width = len(header) or max(len(cells) for _, cells in rows)
    faults = {
        line: f"it has {len(cells)} cells for {width} columns; put quotes around text with {separator!r}"
        for line, cells in rows
        if any(cells[width:])
    }
    columns: dict[str, list[str]] = {}
    for n in range(width):
        cells = [row[n] if n < len(row) else "" for _, row in rows]
        name = " ".join(header[n].lstrip("#").split()) if header else ""
        if name in columns:
            raise ConfigError(f"{url} has two columns named {name!r}. Rename one.")
        if name or any(cells):
            columns[name or f"column_{n + 1}"] = cells
    return Table(document, [line for line, _ in rows], columns, faults, separator, bool(header), literal)


def give_types(tables: Iterable[Table]) -> None:
    """Convert each column to one type in all the tables, though one may have only whole numbers there."""
    sharing = defaultdict(list)
    for table in tables:
        for name in table.columns:
            if name not in table.as_written and not table.document.is_columnar:
                sharing[name, table.separator].append(table)
    for (name, separator), own in sharing.items():
        cells = [cell for table in own for cell in table.columns[name]]
        what = f"column {name!r} of {own[0].document.url}"
        values = iter(typed(cells, separator, what) if separator else _typed_json(cells))
        for table in own:
            table.columns[name] = list(islice(values, len(table.lines)))


def _typed_json(values: list[Any]) -> list[Any]:
    example = example_of({json_type_of(value) for value in values if value is not None})
    if isinstance(example, JsonValue):
        return list(map(JsonValue, values))
    return [typed_row({"": value}, {"": example})[""] for value in values]
