"""The rows of JSON Lines files that name no other files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from streamkit.mds.columns import JsonValue
from streamkit.sources.base import Skip
from streamkit.sources.chunks import Chunk
from streamkit.sources.files.listing import File, where
from streamkit.sources.request import SourceRequest
from streamkit.sources.tables.json_lines import (
    Kind,
    LineSurvey,
    example_of,
    lines_of,
    parse_line,
    survey_lines,
    typed_row,
)
from streamkit.sources.tables.names import partitions_of
from streamkit.sources.tables.rows import (
    ColumnSource,
    KeyedReader,
    different_columns,
    file_chunks,
    reading,
    survey_files,
)
from streamkit.stores import Store


@dataclass
class JsonLineReader(KeyedReader):
    """Parses only the lines that are asked for."""

    store: Store
    example: dict[str, Any]

    def read(self, chunk: Chunk, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        file, run, fields = chunk.address
        with reading(where(self.store, file)), lines_of(self.store, file, run) as lines:
            bad = set(run.bad)
            sound = (line for n, line in enumerate(lines, run.line) if line.strip() and n not in bad)
            for gap in (np.diff(rows, prepend=-1) - 1).data:
                if (row := parse_line(next(islice(sound, gap, None), b""))) is None:
                    raise ValueError("it changed while the upload ran")
                yield typed_row(fields | row, self.example)


class JsonLineSource(ColumnSource):
    """Reads every file once before the upload, since only all of its rows show a column's type."""

    def __init__(
        self, request: SourceRequest, store: Store, files: Sequence[File], splits: Sequence[str]
    ) -> None:
        chunks: dict[str, list[Chunk]] = {split: [] for split in splits}
        broken: dict[str, list[Skip]] = {split: [] for split in splits}
        kinds: dict[str, set[Kind]] = {}
        first: tuple[str, LineSurvey] | None = None
        surveys = survey_files(request, store, files, lambda file: survey_lines(store, file))
        partitions = partitions_of([file.name for file in files])
        for file, split, fields, found in zip(files, splits, partitions, surveys, strict=True):
            if isinstance(found, Skip):
                broken[split].append(found)
                continue
            url = where(store, file)
            for line in (line for run in found.runs for line in run.bad):
                broken[split].append(
                    Skip(f"{file.name}:{line}", f"Line {line} of {url}: it is not a JSON object.")
                )
            if found.kinds:
                first = first or (url, found)
                if difference := _difference(first[1], found):
                    raise different_columns(url, first[0], difference)
            for name, own in found.kinds.items():
                kinds.setdefault(name, set()).update(own)
            chunks[split] += file_chunks(file, found.runs, fields)
        added = {name: value for fields in partitions for name, value in fields.items() if value is not None}
        example = {name: example_of(own) for name, own in kinds.items()}
        super().__init__(
            request, chunks, JsonLineReader(store, example | {n: added[n] for n in added if n not in kinds})
        )
        self.store, self.reads, self.broken = store, len(self.chunks), broken


def _difference(ours: LineSurvey, theirs: LineSurvey) -> str | None:
    """A field that only some rows have, or whose type varies within a file, is no difference."""
    if lacking := ours.usual - theirs.kinds.keys():
        return f"it lacks the column {min(lacking)!r}"
    if extra := theirs.usual - ours.kinds.keys():
        return f"it has the extra column {min(extra)!r}"
    for name in sorted(ours.kinds.keys() & theirs.kinds.keys()):
        one, other = ours.kinds[name], theirs.kinds[name]
        scalars = not any(isinstance(example_of(kinds), JsonValue | np.ndarray) for kinds in (one, other))
        if scalars and isinstance(example_of(one), str) != isinstance(example_of(other), str):
            return f"its column {name!r} holds {min(other)[0]}, not {min(one)[0]}"
    return None
