"""Cutting a CSV or TSV text into rows and cells, without letting a stray quote take any of it."""

import re
from collections import Counter
from collections.abc import Callable

from streamkit.errors import ConfigError

Row = tuple[int, list[str]]  # with its line's number
#: Whether a cell is a file's name; with True, one without its extension.
NamesFile = Callable[[str, bool], bool]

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


def _swallowing(text: str, rows: list[Row], separator: str, names_file: NamesFile) -> int | None:
    """The first line where two stray quotes happen to pair up around other rows."""
    spanning = [(line, cells, n) for line, cells in rows if (n := sum(cell.count("\n") for cell in cells))]
    lines = text.split("\n") if spanning else []
    for line, cells, more in spanning:
        inner = [each.split(separator) for each in lines[line - 1 : line + more]]
        for n, cell in enumerate(cells):
            for bare in (False, True):
                # A number in running text can be a file's stem, so such a line must also be as wide as a row.
                whole = [row for row in inner if len(row) > n and (not bare or len(row) == len(cells))]
                if names_file(cell, bare) and sum(names_file(row[n].strip(' "'), bare) for row in whole) > 1:
                    return line
    return None


def _separator(text: str, names_file: NamesFile) -> str:
    """Of those that set the files' names apart, the one that gives most rows the same width."""
    tried = {separator: _quoted_rows(text, separator)[0] for separator in _SEPARATORS}

    def agreement(separator: str) -> int:
        return max(Counter(len(cells) for _, cells in tried[separator] if len(cells) > 1).values(), default=0)

    for bare in (False, True):
        counts = {
            separator: sum(any(names_file(cell, bare) for cell in cells) for _, cells in rows)
            for separator, rows in tried.items()
        }
        if most := max(counts.values()):
            return max((separator for separator in tried if 2 * counts[separator] >= most), key=agreement)
    return max(tried, key=agreement)


def read_rows(text: str, url: str, names_file: NamesFile) -> tuple[list[Row], str]:
    """The rows that are not empty, and the separator."""
    if stated := re.match(r'"?sep=(.).*', text):
        text = text[stated.end() :]
    separator = stated[1] if stated else _separator(text[:_SAMPLE], names_file)
    rows, strays = _quoted_rows(text, separator)
    swallowing = _swallowing(text, rows, separator, names_file)
    if separator == "\t" and (strays or swallowing):  # many TSV files have no quoting, so quotes are text
        return _plain_rows(text, separator), separator
    unclosed = swallowing or next((line for line, cell in strays.items() if cell.count('"') % 2), None)
    if unclosed:
        raise ConfigError(
            f"A quote in line {unclosed} of {url} is not closed at the end of its cell. Remove it, or put "
            "the whole cell in quotes and double those inside it."
        )
    return rows, separator
