"""JSON Lines files and JSON lists of records, read a line at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np

from streamkit.mds.columns import JsonValue
from streamkit.sources.base import Skip, reading
from streamkit.sources.chunks import Chunk, ChunkedSource
from streamkit.sources.documents.document import Document
from streamkit.sources.limits import LONGEST_LINE, STREAMED, check_columns, check_growth, check_json_line
from streamkit.sources.request import SourceRequest
from streamkit.sources.tables.json_types import ANY, JsonType, example_of, json_type_of, typed_row
from streamkit.sources.tables.rows import KeyedReader, RowFiles, different_columns
from streamkit.stores import Store
from streamkit.units import MB

NOT_AN_OBJECT = "it is not a JSON object in UTF-8. For another encoding, add the likes of --encoding cp1252"
_RUN_BYTES, _MOST_BAD_LINES = 4 * MB, 100
#: What a row costs beyond its text, as in Parquet.
_ROW_BYTES = 256


class LineRun(NamedTuple):
    """Lines that are read together, from the byte `start`, which begins the line numbered `line`."""

    start: int
    line: int
    rows: int
    size: int
    #: The numbers of the lines that are not JSON objects.
    bad: tuple[int, ...]
    #: Whether the file holds lines in UTF-8, as opposed to a list or another encoding.
    is_plain: bool


def _is_plain(document: Document) -> bool:
    start = document.start(1024)
    is_utf8 = json.detect_encoding(start).startswith("utf-8") and not document.encoding
    return is_utf8 and not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")


@contextmanager
def lines_of(document: Document, run: LineRun | None = None) -> Iterator[Iterator[bytes]]:
    """A file's lines in UTF-8, with one for each item of a JSON list. Errors in the block name the file."""
    is_plain = run.is_plain if run else _is_plain(document)
    if is_plain:
        with document.open(min(run.size, 2 * _RUN_BYTES) if run else _RUN_BYTES) as stream:
            if run and run.start:
                stream.seek(run.start)
            yield iter(partial(stream.readline, LONGEST_LINE + 1), b"")
        return
    with reading(document.url):
        text = document.text
        lines = map(json.dumps, json.loads(text)) if text.lstrip().startswith("[") else text.split("\n")
        yield (line.encode() for line in lines)


def parse_line(line: bytes, number: int = 0) -> dict[str, Any] | None:
    """The object on a line, or None if it holds anything else."""
    check_json_line(number, line)
    try:
        row = json.loads(line.decode("utf-8-sig" if line.startswith(b"\xef") else "utf-8"))
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


@dataclass
class LineSurvey:
    """What one pass over a file shows."""

    runs: list[LineRun] = field(default_factory=list)
    kinds: dict[str, set[JsonType]] = field(default_factory=dict)
    #: The columns that every row has.
    usual: set[str] = field(default_factory=set)


def survey_lines(document: Document) -> LineSurvey:
    """Read a whole file for its columns' types, its bad lines, and the places where it can be cut."""
    found, file, is_plain = LineSurvey(), document.file, _is_plain(document)
    seekable = is_plain and not document.is_compressed and not file.member
    if document.is_compressed and file.size < MB:  # unpacking shows a bomb far sooner than parsing does
        for size in accumulate(len(one) + _ROW_BYTES * one.count(b"\n") for one in document.pieces(STREAMED)):
            check_growth(size, file.size)
    start, first, rows, size, bad = 0, 1, 0, 0, list[int]()
    with lines_of(document) as lines:
        for number, line in enumerate(lines, 1):
            size += len(line)
            row = parse_line(line, number)
            if row is not None:
                found.usual = found.usual & row.keys() if rows or found.runs else set(row)
                rows += 1
                for name, value in row.items():
                    if name not in found.kinds:
                        found.kinds[name] = set()
                        check_columns(len(found.kinds))
                    if value is not None and ANY not in found.kinds[name]:
                        found.kinds[name].add(json_type_of(value))
            elif line.strip():
                bad.append(number)
                if len(bad) > _MOST_BAD_LINES + rows:
                    raise ValueError(f"from line {bad[0]} on, {NOT_AN_OBJECT}")
            if size >= _RUN_BYTES:
                check_growth(size, file.size)
                if seekable:
                    found.runs.append(LineRun(start, first, rows, size, tuple(bad), is_plain))
                    start, first, rows, size, bad = start + size, number + 1, 0, 0, []
    found.runs.append(LineRun(start, first, rows, size, tuple(bad), is_plain))
    return found


@dataclass
class JsonLineReader(KeyedReader):
    """Parses only the lines that are asked for."""

    store: Store
    encoding: str | None
    example: dict[str, Any]

    def read(self, chunk: Chunk, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        file, run, fields = chunk.address
        with lines_of(Document(self.store, file, file.name, self.encoding), run) as lines:
            bad = set(run.bad)
            sound = (line for n, line in enumerate(lines, run.line) if line.strip() and n not in bad)
            for gap in (np.diff(rows, prepend=-1) - 1).data:
                row = parse_line(next(islice(sound, gap, None), b""))
                if row is None:
                    raise ValueError("it changed while the upload ran")
                yield typed_row(fields | row, self.example)


def json_source(request: SourceRequest, tables: Sequence[Document], splits: Sequence[str]) -> ChunkedSource:
    """The source for JSON rows. It reads every file beforehand, since only all rows show a column's type."""
    files, kinds, added = RowFiles(splits), dict[str, set[JsonType]](), dict[str, Any]()
    first: tuple[str, LineSurvey] | None = None
    for table, split, fields, found in files.survey(request, tables, splits, survey_lines):
        for line in (line for run in found.runs for line in run.bad):
            reason = f"Line {line} of {table.url}: {NOT_AN_OBJECT}."
            files.broken[split].append(Skip(f"{table.file.name}:{line}", reason))
        if found.kinds:
            first = first or (table.url, found)
            difference = _difference(first[1], found)
            if difference:
                raise different_columns(table.url, first[0], difference)
        for name, own in found.kinds.items():
            kinds.setdefault(name, set()).update(own)
        added |= {name: value for name, value in fields.items() if value is not None}
        files.add(table, split, found.runs, fields)
    example = {name: example_of(own) for name, own in kinds.items()}
    example |= {name: value for name, value in added.items() if name not in kinds}
    reader = JsonLineReader(tables[0].store, request.encoding, example)
    files.divide(reader, request.own_files.url)
    return files.source(request, reader)


def _difference(ours: LineSurvey, theirs: LineSurvey) -> str | None:
    """How two files' columns differ, if they do.

    A field that only some rows have, or whose type varies within a file, is no difference.
    """
    lacking = ours.usual - theirs.kinds.keys()
    if lacking:
        return f"it lacks the column {min(lacking)!r}"
    extra = theirs.usual - ours.kinds.keys()
    if extra:
        return f"it has the extra column {min(extra)!r}"
    for name in sorted(ours.kinds.keys() & theirs.kinds.keys()):
        one, other = (type(example_of(survey.kinds[name])) for survey in (ours, theirs))
        if (one is str) != (other is str) and {one, other}.isdisjoint((JsonValue, np.ndarray)):
            return f"its column {name!r} holds {other.__name__}, not {one.__name__}"
    return None
