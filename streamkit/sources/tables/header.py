"""Which row of a CSV file names its columns, if any does. Titles may come above it."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, zip_longest

from streamkit.errors import ConfigError
from streamkit.sources.files.names import PATH_HEADING, extension
from streamkit.sources.files.values import KNOWN
from streamkit.sources.tables.cells import NULL_WORDS
from streamkit.sources.tables.csv_rows import NamesFile, Row

_ROWS_LOOKED_AT = 1000
_NUMBER = re.compile(r"\s*[-+\u2212]?(?:[0-9.,' \u00a0\u202f]*[0-9](?:[eE][-+]?[0-9]+)?|[iI]nf)\s*")
_SENTENCE = re.compile(r"[.!?\u3002]$|(?:\S+\s+){5}")
_ADDRESS = re.compile(r"\w+://\S+|[-0-9a-f]{16,}")
_USUAL_HEADING = re.compile(
    r"(?i)(?:\w+[ _])?(?:text|sentence|comment|review|tweet|message|content|title|question|answer|prompt"
    r"|label|class|category|name|id)[ _]?\d?"
)


def find_header(rows: Sequence[Row], url: str, names_file: NamesFile) -> tuple[list[str], int]:
    """The header's cells, or none; and the place of the first row of data."""
    table = [cells for _, cells in rows[:_ROWS_LOOKED_AT]]
    filled = [sum(map(bool, cells)) for cells in table]
    usual_length = Counter(map(len, table)).most_common(1)[0][0]
    width = max(count for count in filled if count <= usual_length)

    def compare(place: int) -> tuple[list[str], list[str]]:
        below = [cells for cells in table[place + 1 :] if cells != table[place]]
        return _compare(table[place], below, names_file)

    for place, cells in enumerate(table):
        like, unlike = compare(place)
        # Text resembles text easily, so a usual heading that its column lacks outweighs that.
        is_named = set(like) <= {"repeated", "sentence"} and any(
            _USUAL_HEADING.fullmatch(cell) and not any(cell in row[n : n + 1] for row in table[place + 1 :])
            for n, cell in enumerate(cells)
        )
        like = [] if is_named else like
        if _counts_up(cells) and len(like) == len(cells) and "repeated" in like:
            raise _header_or_row(rows[place][0], url)
        if like and not unlike and not _counts_up(cells):
            if filled[place] < min(width, 2) or (set(like) == {"number"} and len(like) < filled[place]):
                raise _header_or_row(rows[place][0], url)
            # A header may leave a column unnamed.
            has_header = place and filled[place - 1] >= max(2, width - 1)
            return table[place - 1] if has_header else [], place
        # Titles fill fewer cells, and so does the header that pandas writes above its row numbers.
        if filled[place] < width - (not cells[0]):
            continue
        is_headed = any(map(PATH_HEADING.search, cells))
        if {"number", "repeated"}.intersection(like) and not (is_headed or _counts_up(cells)):
            raise _header_or_row(rows[place][0], url)
        if not (unlike or is_named or _counts_up(cells) or _may_be_names(cells, table[place + 1 :])):
            raise _header_or_row(rows[place][0], url)
        next_like, next_unlike = compare(place + 1) if table[place + 2 :] else ([], [])
        if next_like or not next_unlike or is_headed:
            return cells, place + 1
        if not any(map(PATH_HEADING.search, table[place + 1])):
            raise ConfigError(
                f"Lines {rows[place][0]} and {rows[place + 1][0]} of {url} could both be its header. "
                "Keep one."
            )
    return [], 0


def _compare(cells: list[str], below: list[list[str]], names_file: NamesFile) -> tuple[list[str], list[str]]:
    """In what ways a row's cells are like the columns below them, and the cells that are clearly not."""
    like, unlike = [], []
    for cell, column in zip(cells, zip_longest(*below or [cells], fillvalue=""), strict=False):
        values = [value for value in column if value.lower() not in NULL_WORDS]
        if not values or cell.lower() in NULL_WORDS or not (below or names_file(cell)):
            continue
        ((usual, count),) = Counter(_form(value, names_file) for value in values).most_common(1)
        has_form = usual and 2 * count > len(values)
        # One word among many different ones may be a heading's twin by chance.
        if cell in values and (has_form or len(set(values)) <= len(values) / 2 + 1):
            like.append("repeated")
        elif has_form and (_form(cell, names_file) == usual or _shape(cell) == _shape(values[0])):
            # A survey has a question above its answers.
            if not cell.endswith("?") or any("?" in value for value in values):
                like.append(usual)
        elif has_form and (usual != "sentence" or re.fullmatch(r"[a-z_]+", cell)):
            unlike.append(cell)
    return like, unlike


def _form(cell: str, names_file: NamesFile) -> str:
    """What a cell has in common with others of its kind; nothing for a few plain words, as in a heading."""
    if _NUMBER.fullmatch(cell):
        return "number"
    if _SENTENCE.search(cell) and not names_file(cell):
        return "sentence"
    if extension(cell) in KNOWN or names_file(cell):
        return "file"
    if _ADDRESS.fullmatch(cell):
        return "address"
    return _shape(cell) if _shape(cell) != cell else ""


def _may_be_names(cells: list[str], below: list[list[str]]) -> bool:
    """A name has a word or two, or more than any value in its column. It is no statement."""
    columns = zip_longest(cells, *below, fillvalue="")
    return not any(cell.endswith(".") and " " in cell for cell in cells) and all(
        cell.count(" ") < 2 or all(value.count(" ") < cell.count(" ") for value in values)
        for cell, *values in columns
    )


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "\0", cell)


def _counts_up(cells: Sequence[str]) -> bool:
    """Columns are often named 0, 1, 2, or by years."""
    numbers = [int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,9}", cell)]
    return len(numbers) > 1 and not 0 < numbers[0] < 1000 and all(b == a + 1 for a, b in pairwise(numbers))


def _header_or_row(line: int, url: str) -> ConfigError:
    return ConfigError(
        f"Line {line} of {url} could be its header or its first row. Add a header; or, if it is one, name "
        "the columns unlike their values, as in y2020."
    )
