"""Array files of many samples, cut along their first axis."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.arrays import is_tensor
from streamkit.sources.arrays.blocks import BlockSource
from streamkit.sources.arrays.files import ArrayFile, row_count
from streamkit.sources.arrays.hdf5.file import HDF5
from streamkit.sources.arrays.layout import ArrayOutline, guess_row_layout
from streamkit.sources.base import Skip, Source, cause_of, is_skippable
from streamkit.sources.detect import register
from streamkit.sources.files.listing import File, Listing, where
from streamkit.sources.files.names import extension, text_hash
from streamkit.sources.files.open_files import open_files
from streamkit.sources.files.source import FileSample
from streamkit.sources.files.values import ARRAYS
from streamkit.sources.folders.source import FolderSource
from streamkit.sources.identity import spell_rows
from streamkit.sources.request import SourceRequest
from streamkit.stores import Store
from streamkit.threads import threaded
from streamkit.units import MB


@register("rows")
def open_arrays(request: SourceRequest) -> Source | None:
    listing = request.listing if request.rows else None
    if listing is None or (listing.with_extension(*HDF5) and not listing.with_extension(*ARRAYS)):
        return None
    layout = request.given_layout() or guess_row_layout(
        listing.data(), listing.url, listing.in_shards, partial(_outline, listing)
    )
    return RowSource(FolderSource(request, layout))


class ArrayBlock(NamedTuple):
    """Files that hold the same samples, one in each row."""

    key: str
    files: Mapping[str, File]
    rows: int
    size: int
    version: int

    def row_key(self, row: int) -> str:
        return f"{self.key}/{row}" if self.key else str(row)


class RowSource(BlockSource[ArrayBlock]):
    """The rows of the files that would otherwise be samples."""

    description = "array files of many samples"
    store: Store

    def __init__(self, files: FolderSource) -> None:
        if files.reader.classes:
            raise ConfigError(
                "--rows takes no classes from folders. Give patterns without {label} with --column."
            )
        self.store, self.notes, self._spread = files.listing.store, files.notes, files.reader.spread
        self.broken = files.broken
        splits: dict[str, list[ArrayBlock]] = {split: [] for split in files.splits}
        for split, indices in files.splits.items():
            samples = files.addresses(indices.tolist())
            measured = threaded(self._measure, samples, 1 if self.store.folder else 4)
            for sample, block in zip(samples, measured, strict=True):
                if isinstance(block, SampleError):
                    self.broken[split].append(Skip(sample.key, str(block)))
                elif block.rows:
                    splits[split].append(block)
        super().__init__(splits)
        self.reads, self.probes = files.reads + sum(block.size for block in self.blocks) // MB, 1
        if self.blocks and all(self._is_seekable(f) for block in self.blocks for f in block.files.values()):
            self.places, self.probes = self._scattered_order(), 8

    def key(self, index: int) -> str:
        block, row = self.locate(index)
        return block.row_key(row)

    def version(self, index: int) -> int:
        block, row = self.locate(index)
        return text_hash(block.row_key(row), block.version)

    def describe(self, index: int) -> str:
        block, row = self.locate(index)
        return f"Row {row} of {', '.join(file.name for file in block.files.values())}"

    def read_rows(self, block: ArrayBlock, rows: list[int]) -> list[dict[str, Any]]:
        samples: dict[int, dict[str, Any]] = {row: {} for row in rows}
        runs = [[row for _, row in run] for _, run in groupby(enumerate(rows), lambda at: at[1] - at[0])]
        for column, file in block.files.items():
            try:
                arrays = self._open(column, file)
                for inner, array in arrays.named.items():
                    name = inner if inner and self._spread else f"{column}.{inner}" if inner else column
                    for run in runs:
                        values = array[run[0] : run[-1] + 1]
                        values = values.clone() if is_tensor(values) else values  # lets go of the mapping
                        for row, value in zip(run, values, strict=True):
                            samples[row][name] = value
                if self._is_seekable(file):
                    arrays.close()
            except Exception as error:
                raise self._unreadable(file, error) from None
        return list(samples.values())

    def _open(self, column: str, file: File) -> ArrayFile:
        """A file that cannot seek stays open for the next job, until its column needs another."""
        if self._is_seekable(file):
            return ArrayFile(self.store, file)
        kept = open_files(self.store)
        if (column, file) not in kept:
            for other in [name for name in kept if name[0] == column]:
                kept.pop(other).close()
            kept[column, file] = ArrayFile(self.store, file)
        arrays: ArrayFile = kept[column, file]
        return arrays

    def _is_seekable(self, file: File) -> bool:
        kind = extension(file.name)
        return not file.member and (kind == "npy" or (kind != "npz" and self.store.folder is not None))

    def _unreadable(self, file: File, error: Exception) -> SampleError:
        if not is_skippable(error):
            raise error
        return SampleError(f"{where(self.store, file)} cannot be read: {cause_of(error)}.")

    def _measure(self, sample: FileSample) -> ArrayBlock | SampleError:
        key, files, counts, size = sample.key, sample.files, {}, 0
        for file in files.values():
            if extension(file.name) not in ARRAYS:
                raise ConfigError(f"--rows cuts .npy, .npz and .pt files, but not {where(self.store, file)}.")
            try:
                with closing(ArrayFile(self.store, file, shapes_only=True)) as arrays:
                    for inner, array in arrays.named.items():
                        counts[f"{inner} in {file.name}" if inner else file.name] = row_count(array)
                    size += sum(getattr(array, "nbytes", 0) for array in arrays.named.values()) or file.size
            except Exception as error:
                return self._unreadable(file, error)
        if len(set(counts.values())) != 1 or (rows := next(iter(counts.values()))) is None:
            listed = ", ".join(f"{name} has {'none' if n is None else n}" for name, n in counts.items())
            return SampleError(
                f"The arrays in {self.store.url} must have the same number of rows, but {listed}."
            )
        return ArrayBlock(key, files, rows, size, text_hash(spell_rows(key, files, rows)))

    def _scattered_order(self) -> np.ndarray:
        """An order that takes stretches of rows from all over, each long enough to be worth a request."""
        total = sum(block.size for block in self.blocks)
        stretch, places = min(4 * MB, max(total // 4096, 0 if self.store.folder else MB)), []
        for block in self.blocks:
            step = max(1, stretch * block.rows // max(block.size, 1))
            hashes = [text_hash(block.row_key(row), 3) for row in range(0, block.rows, step)]
            places.append(np.repeat(np.array(hashes, np.uint64), step)[: block.rows])
        return np.concatenate(places)


def _outline(listing: Listing, number: int) -> ArrayOutline | None:
    try:
        with closing(ArrayFile(listing.store, listing.file(number), shapes_only=True)) as arrays:
            row_types = {
                name: (str(getattr(array, "dtype", "")), tuple(getattr(array, "shape", ()))[1:])
                for name, array in arrays.named.items()
            }
            return ArrayOutline(row_types, set(map(row_count, arrays.named.values())))
    except Exception as error:
        if not is_skippable(error):
            raise
        return None  # reading its rows will say what is wrong
