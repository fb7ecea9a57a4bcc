"""Array files of many samples, cut along their first axis."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.codecs.arrays import is_tensor
from streamkit.sources.arrays.blocks import BlockSource
from streamkit.sources.arrays.files import ArrayFile, row_count
from streamkit.sources.arrays.layout import guess_row_layout
from streamkit.sources.base import Skip, Source, reading
from streamkit.sources.chunks import as_rows, row_key
from streamkit.sources.files.listing import File, where
from streamkit.sources.files.names import extension, text_hash
from streamkit.sources.files.open_files import open_files
from streamkit.sources.files.source import FileReader, FileSample
from streamkit.sources.files.values import ARRAYS
from streamkit.sources.folders.patterns import Layout
from streamkit.sources.folders.source import FolderSource
from streamkit.sources.identity import spell_rows
from streamkit.sources.request import SourceRequest
from streamkit.stores import Store
from streamkit.threads import threaded
from streamkit.units import MB


class ArrayBlock(NamedTuple):
    """Files that hold the same samples, one in each row."""

    reader: FileReader
    name: str
    files: Mapping[str, File]
    rows: int
    size: int
    seed: int

    def key(self, row: int) -> str:
        return row_key(self.name, row)

    def version(self, row: int) -> int:
        return text_hash(self.key(row), self.seed)

    def describe(self, row: int) -> str:
        return f"Row {row} of {', '.join(file.name for file in self.files.values())}"

    def read(self, rows: list[int]) -> list[dict[str, Any]]:
        store, columns = self.reader.store, dict[str, list[Any]]()
        runs = [[row for _, row in run] for _, run in groupby(enumerate(rows), lambda at: at[1] - at[0])]
        for column, file in self.files.items():
            with reading(where(store, file)), _opened(store, column, file) as arrays:
                for inner, array in arrays.named.items():
                    name = inner if inner and self.reader.spread else f"{column}.{inner}".removesuffix(".")
                    parts = (array[run[0] : run[-1] + 1] for run in runs)
                    # A copy lets go of the file's mapping.
                    columns[name] = [
                        row for part in parts for row in (part.clone() if is_tensor(part) else part)
                    ]
        return list(as_rows(columns))


def open_arrays(request: SourceRequest) -> Source:
    """The source whose samples are the rows of array files."""
    listing, store = request.listing, request.listing.store
    files = FolderSource(
        request, cast(Layout, request.layout) if request.columns else guess_row_layout(listing)
    )
    if files.reader.classes:
        raise ConfigError(
            "--rows takes no classes from folders. Give patterns without {label} with --column."
        )
    splits: dict[str, list[ArrayBlock]] = {split: [] for split in files.splits}
    for split, indices in files.splits.items():
        samples = files.addresses(indices.tolist())
        for block in threaded(partial(_measure, files.reader), samples, 1 if store.folder else 4):
            if isinstance(block, Skip):
                files.broken[split].append(block)
            elif block.rows:
                splits[split].append(block)
    source = BlockSource(splits, "array files of many samples", listing)
    blocks = [block for own in splits.values() for block in own]
    size = sum(block.size for block in blocks)
    source.notes, source.broken = files.notes, files.broken
    source.reads, source.probes = files.reads + size // MB, 1
    if blocks and all(_is_seekable(store, file) for block in blocks for file in block.files.values()):
        # Each stretch of rows is long enough to be worth a request.
        stretch = min(4 * MB, max(size // 4096, 0 if store.folder else MB))
        source.places, source.probes = np.concatenate([_scattered(block, stretch) for block in blocks]), 8
    return source


def _opened(store: Store, column: str, file: File) -> AbstractContextManager[ArrayFile]:
    """Open an array file. One that cannot seek stays open until its column needs another."""
    if _is_seekable(store, file):
        return closing(ArrayFile(store, file))
    kept = open_files(store)
    if (column, file) not in kept:
        for other in [name for name in kept if name[0] == column]:
            kept.pop(other).close()
        kept[column, file] = ArrayFile(store, file)
    return nullcontext(kept[column, file])


def _is_seekable(store: Store, file: File) -> bool:
    kind = extension(file.name)
    return not file.member and (kind == "npy" or (kind != "npz" and store.folder is not None))


def _measure(reader: FileReader, sample: FileSample) -> ArrayBlock | Skip:
    """Count the rows in files that belong together. A `Skip` if they cannot be read, or differ in length."""
    store, key, counts, size = reader.store, sample.key, {}, 0
    for file in sample.files.values():
        if extension(file.name) not in ARRAYS:
            raise ConfigError(f"--rows cuts .npy, .npz and .pt files, but not {where(store, file)}.")
        try:
            with reading(where(store, file)), closing(ArrayFile(store, file, shapes_only=True)) as arrays:
                for inner, array in arrays.named.items():
                    counts[f"{inner} in {file.name}" if inner else file.name] = row_count(array)
                size += sum(getattr(array, "nbytes", 0) for array in arrays.named.values()) or file.size
        except SampleError as error:
            return Skip(key, str(error))
    rows, *others = set(counts.values()) or [None]
    if others or rows is None:
        listed = ", ".join(f"{name} has {'none' if n is None else n}" for name, n in counts.items())
        return Skip(key, f"The arrays in {store.url} must have the same number of rows, but {listed}.")
    return ArrayBlock(reader, key, sample.files, rows, size, text_hash(spell_rows(key, sample.files, rows)))


def _scattered(block: ArrayBlock, stretch: int) -> np.ndarray:
    """Places for a block's rows, in an order that takes `stretch` bytes at a time from all over."""
    step = max(1, stretch * block.rows // max(block.size, 1))
    hashes = [text_hash(block.key(row), 3) for row in range(0, block.rows, step)]
    return np.repeat(np.array(hashes, np.uint64), step)[: block.rows]
