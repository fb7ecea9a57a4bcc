"""The arrays and attributes in an HDF5 file. Nothing that it points to outside itself is ever opened."""

import io
import math
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from importlib import import_module
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np

from streamkit.errors import ConfigError
from streamkit.mds.columns import JsonValue
from streamkit.quoting import flag
from streamkit.sources.limits import check_growth, check_sample
from streamkit.units import GB

_DEEPEST = 32
_MOST_ARRAYS_IN_A_SAMPLE = 10_000
_SELF_CONTAINED = "Copy the data into the file, or upload the files that hold it"


class Hdf5Array(NamedTuple):
    """What is known of a dataset in the file without reading it."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    size: int
    #: How many rows are compressed together.
    step: int = 1

    @property
    def is_text(self) -> bool:
        """Values of their own length count too."""
        return self.dtype.startswith(("object", "|S"))


def load_h5py() -> Any:
    """Import h5py, with its compression plugins if they are installed."""
    try:
        import h5py
    except ImportError:
        raise ConfigError("HDF5 files need h5py. Run `pip install h5py`.") from None
    with suppress(ImportError):
        import_module("hdf5plugin")  # it adds zstd, Blosc and LZ4
    return h5py


class Hdf5File:
    """An open file. Its methods raise ValueError, with words that follow its name, or whatever h5py does."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size, self._h5py = stream, size, load_h5py()
        try:
            self._file = self._h5py.File(stream, "r")
        except BaseException:
            stream.close()
            raise

    def close(self) -> None:
        self._file.close()
        self._stream.close()

    def _find(self, path: str, group: Any = None, depth: int = 0) -> Any:
        """The group or array at `path`. It follows links itself, since HDF5 would open other files."""
        if depth > _DEEPEST:
            raise ValueError(f"the links at {path} go round in a loop")
        node = self._file if group is None or path.startswith("/") else group
        for name in (name for name in path.split("/") if name not in ("", ".")):
            link = node.get(name, getlink=True) if isinstance(node, self._h5py.Group) else None
            if link is None:
                raise ValueError(f"it has no {path}")
            if isinstance(link, self._h5py.ExternalLink):
                raise ValueError(f"{path} is a link to the file {link.filename!r:.80}. {_SELF_CONTAINED}")
            soft = isinstance(link, self._h5py.SoftLink)
            node = self._find(link.path, node, depth + 1) if soft else node[name]
        if isinstance(node, self._h5py.Dataset):
            self._check_storage(path, node, depth)
        return node

    def _check_storage(self, path: str, dataset: Any, depth: int) -> None:
        """Refuse an array whose values lie in another file."""
        # Before its shape is asked for, which may open a virtual dataset's sources.
        if dataset.external:
            raise ValueError(
                f"{path} is stored in the file {dataset.external[0][0]!r:.80}. {_SELF_CONTAINED}"
            )
        if dataset.is_virtual:
            plist = dataset.id.get_create_plist()
            numbers = range(plist.get_virtual_count())
            sources = {(plist.get_virtual_filename(n), plist.get_virtual_dsetname(n)) for n in numbers}
            for file, inner in sources:
                if file != "." or "%" in inner:  # a pattern may stand for any name
                    raise ValueError(f"{path} is a virtual dataset of {file!r:.80}. {_SELF_CONTAINED}")
                if getattr(self._find(inner, None, depth + 1), "is_virtual", True):
                    raise ValueError(f"{path} is a virtual dataset of {inner}, which is no plain array")

    def _walk(self, path: str, node: Any, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
        yield path, node
        if isinstance(node, self._h5py.Group):
            if len(above) > _DEEPEST or node.id in above:
                raise ValueError(f"the groups at {path:.80} hold each other, or nest over {_DEEPEST} deep")
            for name in node:
                yield from self._walk(f"{path}/{name}", self._find(name, node), (*above, node.id))

    def outline(self) -> list[Hdf5Array]:
        """Every dataset that has values."""
        arrays = []
        for count, (path, node) in enumerate(self._walk("", self._file)):
            if count > 1000 + self._size // 16:  # less than any link takes
                raise ValueError("its groups link to each other too many times over")
            if isinstance(node, self._h5py.Group) and "pandas_type" in node.attrs:
                raise ValueError(
                    "pandas wrote it in a form of its own; give `sk.convert` what `read_hdf` returns"
                )
            if isinstance(node, self._h5py.Dataset) and node.shape is not None:
                size = self._size_of(path, node)
                arrays.append(Hdf5Array(path, node.shape, str(node.dtype), size, (node.chunks or (1,))[0]))
        return arrays

    def _size_of(self, path: str, dataset: Any) -> int:
        """An array's size in bytes. Raises if it is past a limit, or needs a plugin that is missing."""
        size: int = math.prod(dataset.shape) * dataset.dtype.itemsize
        check_sample(size / max(1, *dataset.shape[:1], 1))
        check_growth(max((size, *dataset.shape)), self._size)
        filters = dataset.id.get_create_plist()
        for number in range(filters.get_nfilters()):
            if not self._h5py.h5z.filter_avail(filters.get_filter(number)[0]):
                raise ConfigError(f"The HDF5 array {path} needs a plugin. Run `pip install hdf5plugin`.")
        return size

    def rows(self, column: str, path: str, start: int, stop: int, raw: bool) -> dict[str, Any]:
        """A sequence of values by column: one, or one for each field of a compound type."""
        return dict(self._columns(column, self._find(path)[start:stop], raw))

    def fields(self, column: str, path: str, raw: Collection[str] = ()) -> dict[str, Any]:
        """All that is at and below `path`, with attributes, by their names from `column` on."""
        fields: dict[str, Any] = {}
        nodes = list(islice(self._walk("", self._find(path)), _MOST_ARRAYS_IN_A_SAMPLE + 1))
        datasets = {
            inner: n for inner, n in nodes if isinstance(n, self._h5py.Dataset) and n.shape is not None
        }
        size = sum(self._size_of(path + inner, dataset) for inner, dataset in datasets.items())
        if size >= 4 * GB or len(nodes) > _MOST_ARRAYS_IN_A_SAMPLE:
            raise ValueError(f"{path or 'it'} holds too much for one sample; --rows cuts it into many")
        for inner, node in nodes:
            name = (column + inner.replace("/", ".")).lstrip(".")
            values = {name or "data": datasets[inner][...]} if inner in datasets else {}
            for attribute in node.attrs:
                with suppress(OSError, TypeError):  # of a type that h5py cannot read
                    value = node.attrs[attribute]
                    if _is_data(value, node.attrs.get_id(attribute).dtype):
                        values[f"{name}.{attribute}".lstrip(".")] = np.asarray(value)
            for own, value in values.items():
                for field, (one,) in self._columns(own, value[None], own in raw):
                    fields[f"{field}_" if field in fields else field] = one
        return fields

    def _columns(self, column: str, rows: np.ndarray, raw: bool) -> Iterator[tuple[str, Any]]:
        """Rows as columns of storable values: one column for each field of a compound type."""
        if rows.dtype.names:
            for field in rows.dtype.names:
                yield from self._columns(f"{column}.{field}", rows[field], raw)
            return
        if rows.dtype.kind not in "OSUV":
            yield column, rows.astype(rows.dtype.newbyteorder("="), copy=False)
            return
        values = [_plain(column, row, raw or rows.dtype.kind == "V") for row in rows.tolist()]
        yield column, values if rows.ndim == 1 else list(map(JsonValue, values))


def _is_data(value: Any, dtype: np.dtype) -> bool:
    """Whether an attribute holds a value, and not a reference of HDF5's, such as to an axis's labels."""
    import h5py

    return not isinstance(value, h5py.Empty) and (not dtype.hasobject or bool(h5py.check_string_dtype(dtype)))


def _plain(column: str, value: Any, raw: bool) -> Any:
    """A text, some bytes or an array of its own length, or lists of those."""
    if isinstance(value, list):
        return [_plain(column, one, raw) for one in value]
    if not isinstance(value, str | bytes | np.ndarray):
        raise ValueError(f"{column} holds references to other objects, which are no values")
    try:
        return value.decode() if isinstance(value, bytes) and not raw else value
    except UnicodeDecodeError:
        raise ValueError(
            f"{column} is not UTF-8 text. `{flag('--cast', f'{column}=bytes')}` stores it as it is"
        ) from None


def decode_hdf5(data: bytes) -> dict[str, Any]:
    """A file that is one sample."""
    with closing(Hdf5File(io.BytesIO(data), len(data))) as file:
        return file.fields("", "")
