"""Which row of a table names its columns: titles may come above it, and rows of missing files below."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from streamkit.errors import ConfigError
from streamkit.sources.files.names import extension
from streamkit.sources.files.values import KNOWN
from streamkit.sources.tables.cells import NOTHING
from streamkit.sources.tables.csv_rows import Row

PATH_HEADING = re.compile(r"file|path|image|img|(?<!un)name|photo|(?<![a-z])id(?![a-z])", re.I)
_ONLY_HEADING = re.compile(r"(?:(?:file|path|image|img|name|photo|id)s?[\W_]*)+", re.I)
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+")


def _shape(cell: str) -> str:
    return re.sub(r"[0-9]+", "0", cell.casefold())


def _counts_up(cells: Sequence[str]) -> bool:
    """Columns are often named 0, 1, 2, or by years."""
    numbers = [int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,9}", cell)]
    return len(numbers) > 1 and all(b == a + 1 for a, b in pairwise(numbers))


def _data_test(data: list[list[str]], places: Sequence[int]) -> Callable[[list[str]], bool]:
    """Whether a row is like these, whose files exist."""
    paths = {cells[n] for cells in data for n in places if n < len(cells) and cells[n]}
    shapes, kinds = set(map(_shape, paths)), KNOWN | set(map(extension, paths)) - {""}
    lengths = {len(path) for path in paths}
    values = [{cells[n] for cells in data if n < len(cells)} for n in range(max(map(len, data)))]

    def like_path(cell: str) -> bool:
        coded = len(cell) in lengths and re.search(r"[0-9]", cell) and not PATH_HEADING.search(cell)
        return extension(cell) in kinds or _shape(cell) in shapes or bool(coded)

    def like_value(cell: str, seen: set[str]) -> bool:
        return cell in seen or (bool(_NUMBER.fullmatch(cell)) and any(map(_NUMBER.fullmatch, seen)))

    def test(cells: list[str]) -> bool:
        own = [cells[n] for n in places if n < len(cells) and cells[n]]
        if any(map(_ONLY_HEADING.fullmatch, own)):
            return False
        if own and all(map(like_path, own)):
            return True
        rest = [(c, values[n]) for n, c in enumerate(cells[: len(values)]) if c and n not in places]
        return bool(rest) and all(like_value(*pair) for pair in rest) and not _counts_up(cells)

    return test


def header_at(rows: list[Row], places: Sequence[int], exists: Callable[[str], bool], url: str) -> int | None:
    """The header's place in `rows`, if there is one. The columns at `places` name files."""

    def paths(n: int) -> list[str]:
        return [rows[n][1][place].strip() for place in places if place < len(rows[n][1])]

    first = next(n for n in range(len(rows)) if any(map(exists, paths(n))))
    sound = [rows[n][1] for n in range(first, min(first + 1000, len(rows))) if any(map(exists, paths(n)))]
    is_data, filled = _data_test(sound, places), sum(map(bool, rows[first][1]))
    widths = {n: sum(map(bool, rows[n][1])) for n in range(first) if not is_data(rows[n][1])}
    above = [n for n, width in widths.items() if width >= max(min(filled, 2), filled - 1) and any(paths(n))]
    if plain := [n for n in above if any(map(_ONLY_HEADING.fullmatch, paths(n)))]:
        return plain[-1]
    likely = [n for n in above if any(map(PATH_HEADING.search, paths(n)))] or above
    if len(likely) > 1:
        lines = " and ".join(str(rows[n][0]) for n in likely[:2])
        raise ConfigError(
            f"Lines {lines} of {url} could both be its header. Remove what is above the header, or name "
            "the column of files `file`."
        )
    if not likely and 1 in widths.values():
        raise ConfigError(f"{url} has no row that names its columns above line {rows[first][0]}. Add one.")
    return likely[0] if likely else None


def plain_header_at(rows: list[Row], url: str) -> tuple[int | None, int]:
    """For a table that names no files: the header's place, if there is one, and that of the first data."""
    filled = [sum(map(bool, cells)) for _, cells in rows[:1000]]
    widest = Counter(len(cells) for _, cells in rows[:1000] if len(cells) > 1).most_common(1)
    width = max(count for count in filled if not widest or count <= widest[0][0])
    # Titles fill fewer cells, and so does the header that pandas writes above its row numbers.
    first = next(n for n, count in enumerate(filled) if count >= width - (width > 1 and not rows[n][1][0]))
    top, below = rows[first][1], [cells for _, cells in rows[first + 1 : 1000] if cells != rows[first][1]]
    columns = [[cells[n] for cells in below if n < len(cells) and cells[n]] for n in range(len(top))]
    numeric = [n for n, cells in enumerate(columns) if 2 * sum(map(_is_number, cells)) > len(cells)]
    numbers = [n for n in numeric if _is_number(top[n])]
    if numbers and not _counts_up(top):
        if _data_test(below, ())(top) or all(top[n] in columns[n] for n in numbers):
            return None, first
        raise ConfigError(
            f"Line {rows[first][0]} of {url} could be its header or its first row. Add a header, or write "
            "the header's numbers with a letter, as in y2020."
        )
    if numeric and all(n < len(below[0]) and _is_heading(below[0][n]) for n in numeric):
        raise ConfigError(
            f"Lines {rows[first][0]} and {rows[first + 1][0]} of {url} could both be its header. Keep one."
        )
    recurs = len(top) > 1 and all(cell in column for cell, column in zip(top, columns, strict=True))
    return (None, first) if recurs and not _counts_up(top) else (first, first + 1)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"\s*[-+]?[0-9.,]*[0-9](?:[eE][-+]?[0-9]+)?\s*", cell) is not None


def _is_heading(cell: str) -> bool:
    return cell[:1].isalpha() and cell.lower() not in NOTHING and not cell.lower().startswith("inf")
