"""HDF5 arrays that share their first axis, with a sample in each row."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkit.errors import ConfigError
from streamkit.sources.arrays.hdf5.file import Hdf5Array
from streamkit.sources.arrays.hdf5.plan import Hdf5Plan, opened_file
from streamkit.sources.base import Skip
from streamkit.sources.chunks import Chunk, ChunkedSource, ChunkReader
from streamkit.sources.files.listing import File, where
from streamkit.sources.files.names import mark_splits, text_hash
from streamkit.sources.folders.columns import flags
from streamkit.sources.identity import spell_listing
from streamkit.stores import Store
from streamkit.units import MB

_CHUNK = 4 * MB

Columns = dict[str, tuple[File, Hdf5Array]]


@dataclass
class Hdf5RowReader(ChunkReader):
    """Reads rows of HDF5 arrays. A chunk's address has the file and the path of each column."""

    store: Store
    raw: Collection[str]

    def read(self, chunk: Chunk, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        columns: dict[str, Any] = {}
        start, stop = chunk.first + int(rows[0]), chunk.first + int(rows[-1]) + 1
        for column, (file, path) in chunk.address.items():
            with opened_file(self.store, file) as opened:
                columns |= opened.rows(column, path, start, stop, column in self.raw)
        for row in (rows - rows[0]).tolist():
            yield {column: values[row] for column, values in columns.items()}


class Hdf5RowSource(ChunkedSource):
    """The rows of arrays that share their first axis, in one file or in a file for each column."""

    description = "HDF5 arrays with a sample in each row"

    def __init__(self, plan: Hdf5Plan) -> None:
        splits: dict[str, list[Chunk]] = defaultdict(list)
        firsts: dict[str, Columns] = {}
        runs = _columns_by_run(plan)
        for (split, name), columns in runs.items():
            fault = _mismatch(plan.store, columns, firsts.get(split, columns))
            if fault:
                plan.broken[split].append(Skip(name, fault))
            else:
                firsts.setdefault(split, columns)
                splits[split] += _chunks(name, columns, whole_files=not plan.has_ids)
        super().__init__(dict(sorted(splits.items())), Hdf5RowReader(plan.store, plan.request.raw))
        self.reads = sum(len(chunk.address) * (1 + chunk.size // MB) for chunk in self.chunks)
        plan.finish(self, {(file, array.path) for own in runs.values() for file, array in own.values()})


def _columns_by_run(plan: Hdf5Plan) -> dict[tuple[str, str], Columns]:
    """The columns of each run of rows, by its split and its name."""
    runs: dict[tuple[str, str], Columns] = defaultdict(dict)
    for file, unit in plan.units(plan.files):
        arrays = unit.row_arrays
        if not arrays:
            reason = f"{where(plan.store, file)} has single values, and no rows."
            plan.broken[unit.split].append(Skip(unit.key, reason))
        for column, array in arrays.items():
            run_name = "_".join(re.findall(r"\d+", unit.key)) if plan.column_of_form else unit.key
            run = runs[unit.split, run_name]
            name = plan.column_of_form.get(plan.form(file)) or column
            if run.setdefault(name, (file, array)) != (file, array):
                other = where(plan.store, run[name][0])
                raise ConfigError(f"{other} and {file.name} both have the rows of {name}. Upload them apart.")
    return dict(runs)


def _mismatch(store: Store, columns: Columns, first: Columns) -> str | None:
    """What is wrong with these arrays, by themselves or beside the first of their split."""
    places = " and ".join(dict.fromkeys(where(store, file) for file, _ in columns.values()))
    if len({array.shape[0] for _, array in columns.values()}) > 1:
        lengths = ", ".join(
            f"{array.path} has {array.shape[0]:,}" for _, array in list(columns.values())[:20]
        )
        column, (_, array) = max(columns.items(), key=lambda item: item[1][1].size)
        return (
            f"The arrays in {places} must have the same number of rows, but {lengths}. To leave some out, "
            f"name the others, as in {flags({column: mark_splits(array.path)})}."
        )
    ours, theirs = (
        {c: "text" if a.is_text else a.dtype for c, (_, a) in one.items()} for one in (columns, first)
    )
    if ours != theirs:
        other = where(store, next(iter(first.values()))[0])
        return f"{places} has the arrays {ours}, but {other} has {theirs}."
    return None


def _chunks(name: str, columns: Columns, whole_files: bool) -> Iterator[Chunk]:
    """Cut the rows into chunks at the largest array's own HDF5 chunks, so that none is unpacked twice."""
    arrays, files = [array for _, array in columns.values()], {file for file, _ in columns.values()}
    main, size = max(arrays, key=lambda array: array.size), sum(array.size for array in arrays)
    # Values of their own length take what the file has beyond its arrays.
    if whole_files and any(array.dtype == "object" for array in arrays):
        size = max(size, sum(file.size for file in files))
    rows, address = main.shape[0], {column: (file, array.path) for column, (file, array) in columns.items()}
    step = max(1, _CHUNK * rows // max(size, 1) // main.step) * main.step
    version = text_hash(spell_listing(files) + repr([(c, path) for c, (_, path) in address.items()]))
    for first in range(0, rows, step):
        count = min(step, rows - first)
        yield Chunk(name, first, count, size * count // rows, version, address)
