"""Rows of the arrays in a `.npy`, `.npz` or `.pt` file, without loading all of it."""

import math
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from streamkit import system
from streamkit.mds.codecs.arrays import is_tensor
from streamkit.sources.files.fetch import open_file
from streamkit.sources.files.listing import File
from streamkit.sources.files.names import extension
from streamkit.sources.files.tensors import load_tensors
from streamkit.sources.files.values import TENSORS
from streamkit.sources.limits import check_sample
from streamkit.stores import Store
from streamkit.units import MB


class NpyRows:
    """An array in numpy's format, read by slices of its first axis."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        formats = np.lib.format
        first = formats.read_magic(stream) == (1, 0)
        read_header = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
        self.shape, self.by_column, self.dtype = read_header(stream)
        if self.dtype.hasobject:
            raise ValueError("it holds Python objects, which are not loaded, since they can run code")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._stream, self._start = stream, stream.tell()
        if self._start + max(self.nbytes, *self.shape[:1], 0) > size:
            raise ValueError(f"it is too short for its stated shape {self.shape}")
        check_sample(self.nbytes / max(1, *self.shape[:1], 1))

    def _values(self, first: int, count: int) -> np.ndarray:
        self._stream.seek(self._start + first * self.dtype.itemsize)
        data = self._stream.read(count * self.dtype.itemsize)
        if len(data) < count * self.dtype.itemsize:
            raise ValueError("it is cut short")
        return np.frombuffer(data, self.dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        count, rest = rows.stop - rows.start, self.shape[1:]
        width = math.prod(rest)
        if not self.by_column:
            return self._values(rows.start * width, count * width).reshape(count, *rest)
        columns = [self._values(n * self.shape[0] + rows.start, count) for n in range(width)]
        return np.concatenate(columns).reshape((count, *rest), order="F")


def _mapped(path: Path) -> Any:
    return load_tensors(path, mmap=zipfile.is_zipfile(path))  # torch's older format cannot be mapped


def _tensors(store: Store, file: File, shapes_only: bool) -> Any:
    """Load a `.pt` file, mapped into memory where possible. With `shapes_only`, it may lack its values."""
    if store.folder and not file.member:
        return _mapped(store.folder / file.name)
    if file.member or shapes_only:
        return load_tensors(
            open_file(store, file, MB, may_hold=False), map_location="meta" if shapes_only else "cpu"
        )
    with tempfile.TemporaryDirectory(prefix="streamkit-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "rows.pt")
        store.download(file.name, path, file.size, file.size)
        return _mapped(path) if system.DELETES_MAPPED else load_tensors(path)


class ArrayFile:
    """A file's arrays by name, or its one array under "". Raises whatever its parser does."""

    def __init__(self, store: Store, file: File, shapes_only: bool = False) -> None:
        self.named: dict[str, Any] = {}
        self._stream: IO[bytes] | None = None
        kind = extension(file.name)
        if kind in TENSORS:
            self._flatten("", _tensors(store, file, shapes_only))
            return
        self._stream = open_file(store, file, MB, may_hold=False)
        try:
            if kind == "npy":
                self.named[""] = NpyRows(self._stream, file.size)
            else:
                archive = zipfile.ZipFile(self._stream)
                for info in archive.infolist():
                    self.named[info.filename.removesuffix(".npy")] = NpyRows(
                        archive.open(info), info.file_size
                    )
        except BaseException:
            self.close()
            raise

    def _flatten(self, name: str, value: Any) -> None:
        """Add the arrays in a loaded value to `named`, with a dot between the keys that lead to each."""
        several = isinstance(value, tuple | list) and 0 < len(value) <= 4 and all(map(is_tensor, value))
        if isinstance(value, Mapping) or (several and not name):
            entries = value.items() if isinstance(value, Mapping) else enumerate(value)
            for key, inner in entries:
                self._flatten(f"{name}.{key}" if name else str(key), inner)
        else:
            self.named[name] = value

    def close(self) -> None:
        if self._stream:
            self._stream.close()


def row_count(array: Any) -> int | None:
    return len(array) if isinstance(array, list | tuple) else next(iter(getattr(array, "shape", ())), None)
