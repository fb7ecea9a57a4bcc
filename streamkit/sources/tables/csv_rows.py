"""Cutting a CSV or TSV text into rows and cells, without letting a stray quote take any of it."""

import re
from collections import Counter
from collections.abc import Callable

from streamkit.errors import ConfigError
from streamkit.sources.files.names import extension
from streamkit.sources.limits import check_columns, check_line

Row = tuple[int, list[str]]  # with its line's number
#: Whether a cell is a file's name, with or without its extension.
NamesFile = Callable[[str], bool]

_SEPARATORS = "\t;,|"
_SAMPLE = 100_000


def _plain_rows(text: str, separator: str) -> list[Row]:
    rows = ([cell.strip() for cell in line.split(separator)] for line in text.split("\n"))
    return [(line, cells) for line, cells in enumerate(rows, 1) if any(cells)]


def _quoted_rows(text: str, separator: str) -> tuple[list[Row], dict[int, str]]:
    """The rows, and by line any cell that starts with a quote but is not enclosed in a pair."""
    if '"' not in text:
        return _plain_rows(text, separator), {}
    # Not `csv`, which drops the quotes of `"Stop" sign` and does not say which cells had any.
    mark = re.escape(separator)
    pattern = re.compile(rf'(?: *"((?:[^"]++|"")*+)" *|([^{mark}\n]*))({mark}|\n|\Z)')
    rows, strays, cells, line, breaks = [], {}, [], 1, 0
    for match in pattern.finditer(text):
        quoted, plain, end = match.groups()
        cells.append(plain.strip() if quoted is None else quoted.replace('""', '"'))
        breaks += match[0].count("\n")
        if quoted is None and cells[-1].startswith('"') and (line not in strays or cells[-1].count('"') % 2):
            strays[line] = cells[-1]
        if end != separator:
            if any(map(str.strip, cells)):
                rows.append((line, cells))
            cells, line, breaks = [], line + breaks, 0
    return rows, strays


def _line_that_swallows_rows(text: str, rows: list[Row], separator: str, names_file: NamesFile) -> int | None:
    """The first line where two stray quotes happen to pair up around other rows."""
    spanning = [(line, cells) for line, cells in rows if "\n" in "".join(cells)]
    lines = text.split("\n") if spanning else []
    for line, cells in spanning:
        last_line = line + "".join(cells).count("\n")
        inner = [each.split(separator) for each in lines[line - 1 : last_line]]
        # A number in running text can be a file's stem, so the lines must also be as wide as a row.
        whole = [row for row in inner if len(row) == len(cells)]
        for n, cell in enumerate(cells):
            named = [row[n].strip(' "') for row in whole if names_file(row[n].strip(' "'))]
            if len(named) > 1 and cell in named and len(set(map(extension, named))) == 1:
                return line
    return None


def _separator(text: str, names_file: NamesFile) -> str:
    """Of those that set the files' names apart, the one that gives most rows the same width."""
    named, agreement = {}, {}
    for separator in _SEPARATORS:
        rows = [cells for _, cells in _quoted_rows(text, separator)[0]]
        named[separator] = sum(
            any(names_file(cell) for cell in cells if not cell.isdigit()) for cells in rows[:200]
        )
        agreement[separator] = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
    return max(_SEPARATORS, key=lambda one: (2 * named[one] >= max(named.values()), agreement[one]))


def read_rows(text: str, url: str, names_file: NamesFile, literal: bool) -> tuple[list[Row], str, bool]:
    """The rows that are not empty, the separator, and whether quotes are text, as `literal` asks of a TSV."""
    stated = re.match(r'"?sep=(.).*', text)
    if stated:
        text = text[stated.end() :]
    separator = stated[1] if stated else _separator(text[:_SAMPLE], names_file)
    for number, line in enumerate(text.split("\n"), 1):
        check_line(number, len(line))
    rows, strays = _quoted_rows(text, separator)
    check_columns(max((len(cells) for _, cells in rows), default=0))
    swallowing = _line_that_swallows_rows(text, rows, separator, names_file)
    # Many TSV files have no quoting, so quotes are text.
    if separator == "\t" and (literal or strays or swallowing):
        return _plain_rows(text, separator), separator, True
    unclosed = swallowing or next((line for line, cell in strays.items() if cell.count('"') % 2), None)
    if unclosed:
        raise ConfigError(
            f"A quote in line {unclosed} of {url} is not closed at the end of its cell. Remove it, or put "
            "the whole cell in quotes and double those inside it."
        )
    return rows, separator, False
