"""Stage 4: samples become a batch. What has one shape stacks, and the rest is listed or padded."""

import copy
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from streamkit.augment.unscaled import Unscaled
from streamkit.errors import ConfigError
from streamkit.mds.codecs.arrays import as_numpy, is_framework_array, is_ml_dtype, stored_dtype, to_tensor
from streamkit.mds.codecs.images import image_to_tensor
from streamkit.mds.kinds import UNKNOWN, Kind
from streamkit.read.stages.fetch import Bytes
from streamkit.read.stages.padding import Padding
from streamkit.read.stages.spec import Path
from streamkit.units import MB

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class BatchMemory(Protocol):
    """The memory that the runtime lends to one batch."""

    #: Blocks in which a column's values may already lie, a row for each sample.
    blocks: dict[Any, Bytes]
    #: Whether the samples go to another process before they are collated.
    is_sent: bool

    def take(self, size: int) -> Bytes: ...

    def rows(self, start: int, count: int, key: Any, width: int) -> Bytes: ...


def weigh(value: Any) -> int:
    """About how much RAM a sample takes."""
    value = as_numpy(value)
    if isinstance(value, torch.Tensor | np.ndarray | Unscaled):
        return 128 + int(value.nbytes)
    if isinstance(value, Image.Image):
        return 128 + value.width * value.height * (1 if value.mode in ("1", "L", "P") else 4)
    if isinstance(value, Mapping | list | tuple):
        return 64 + sum(map(weigh, value.values() if isinstance(value, Mapping) else value))
    return 32 + (len(value) if isinstance(value, str | bytes | bytearray) else 0)


def foreign_as_tensor(value: Any) -> Any:
    """A tensor of what torch does not know: JAX's and TensorFlow's arrays, and numpy's of `ml_dtypes`."""
    array = as_numpy(value)
    if isinstance(array, np.ndarray | np.generic) and is_ml_dtype(array.dtype):
        bits = np.array(array).view(stored_dtype(array.dtype.name, array.itemsize))
        return to_tensor(bits, array.dtype.name)
    return value if array is value else _as_tensor(array)


def _as_tensor(value: Any) -> Any:
    value = foreign_as_tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.isnative:
        usable = value.flags.writeable and min(value.strides, default=0) >= 0
        return torch.from_numpy(value if usable else value.copy())
    return value


def _has_arrays(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_arrays, value.values() if isinstance(value, Mapping) else value))
    kind: type = type(value)
    return isinstance(value, torch.Tensor | np.ndarray) or is_framework_array(kind)


def _same_channels(images: list[Any]) -> list[Any]:
    """The images with one number of channels: grey ones among RGB become RGB.

    Padding the channels would turn a grey image red, and an opaque one clear.
    """
    channels = {len(image) for image in images}
    if len(channels) == 1 or images[0].ndim != 3 or max(channels) > 4:  # a transform may move the axis
        return images
    if channels != {1, 3}:
        raise ConfigError(
            f"Images with {sorted(channels)} channels cannot be padded into one batch. Give them one mode in "
            "the transform, as with `image.convert('RGB')`."
        )
    return [image.expand(3, -1, -1) for image in images]


def _as_arrays(values: Sequence[Any]) -> Sequence[Any]:
    """Lists of numbers as arrays of one type. Other values stay as they are."""
    if not all(type(value) is list and not _has_arrays(value[:1]) for value in values):
        return values
    try:
        arrays = list(map(np.array, values))
    except ValueError:  # a list of lists of several lengths
        return values
    # An empty list does not say what it would hold.
    telling = [array for array in arrays if array.size] or [np.zeros(0, np.int64)]
    if any(array.dtype.kind not in "biuf" for array in telling):
        return values
    dtype, empty = np.result_type(*{array.dtype for array in telling}), telling[0][:0]
    return [(array if len(array) else empty).astype(dtype, copy=False) for array in arrays]


def _type_that_holds(fill: float, dtype: torch.dtype) -> torch.dtype:
    """`dtype`, or int64 for an integer such as -100 that it cannot hold."""
    if dtype.is_floating_point or dtype.is_complex or torch.tensor(fill).to(dtype).item() == fill:
        return dtype
    if fill % 1 or dtype == torch.uint64:
        raise ConfigError(f"{dtype} cannot be padded with {fill}. Give `pad` a value for each column.")
    return torch.int64


class Collator:
    """The default collation of one batch. `ragged` are the paths to list even where the shapes agree."""

    def __init__(
        self,
        ragged: Collection[Path],
        padding: Padding,
        images: Mapping[Path, Kind],
        memory: BatchMemory | None,
    ) -> None:
        self._ragged, self._padding, self._images, self._memory = ragged, padding, images, memory
        self._blocks = {block.ctypes.data: block for block in memory.blocks.values()} if memory else {}
        #: For each padded path, if lengths are wanted: the shapes that it had, and whether it holds images.
        self.unpadded: dict[Path, tuple[Sequence[Sequence[int]], bool]] = {}

    def __call__(self, values: Sequence[Any], path: Path = ()) -> Any:
        first = values[0]
        fill = self._padding.fill_at(path)
        padded = None if fill is None else self._padded(values, fill, path)
        if padded is not None:
            return padded
        if path in self._ragged or any(type(value) is not type(first) for value in values):
            if path not in self._ragged and {*map(type, values)} == {int, float}:
                return torch.tensor(values, dtype=torch.float64)
            return list(values)
        if isinstance(first, Mapping):
            if any(value.keys() != first.keys() for value in values):
                return list(values)
            batch = copy.copy(first) if isinstance(first, MutableMapping) else {}
            batch.update({key: self([value[key] for value in values], (*path, key)) for key in first})
            return batch
        if isinstance(first, tuple) or (isinstance(first, list) and (not path or _has_arrays(first))):
            if any(len(value) != len(first) for value in values):
                return list(values)
            items = [self(column, (*path, place)) for place, column in enumerate(zip(*values, strict=True))]
            if hasattr(first, "_fields"):
                return type(first)(*items)
            return tuple(items) if isinstance(first, tuple) else items
        return self._leaf(values)

    def _leaf(self, values: Sequence[Any]) -> Any:
        """One tensor, of numbers or of arrays that agree in shape and type; otherwise a list."""
        first = values[0]
        if type(first) in _NUMBER_TYPES:
            fits = type(first) is not int or -(1 << 63) <= min(values) <= max(values) < 1 << 63
            return torch.tensor(values, dtype=_NUMBER_TYPES[type(first)]) if fits else list(values)
        if isinstance(first, np.number | np.bool_) and first.dtype.kind in "biufc":
            return torch.from_numpy(np.array(values))
        tensors = list(map(_as_tensor, values))
        first = tensors[0]
        if all(
            isinstance(t, torch.Tensor) and t.shape == first.shape and t.dtype == first.dtype for t in tensors
        ):
            return self._stacked(tensors)
        return list(map(as_numpy, values))

    def _stacked(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """`torch.stack`, with no copy where the tensors are already the rows of one block."""
        first, shape = tensors[0], (len(tensors), *tensors[0].shape)
        plain = first.layout == torch.strided and first.is_cpu and not any(t.requires_grad for t in tensors)
        if not plain or not first.numel():
            return torch.stack(tensors)
        start, size = first.data_ptr(), first.nbytes
        block = self._blocks.get(start)
        if (
            block is None
            or block.shape[1] != size
            or not all(
                t.data_ptr() == start + row * size and t.is_contiguous() for row, t in enumerate(tensors)
            )
        ):
            if size * len(tensors) < MB or self._memory is None:
                return torch.stack(tensors)
            out = torch.from_numpy(self._memory.take(size * len(tensors))).view(first.dtype).view(shape)
            torch.stack(tensors, out=out)
            return out
        return torch.from_numpy(block[: len(tensors)]).view(first.dtype).view(shape)

    def _padded(self, values: Sequence[Any], fill: float, path: Path) -> torch.Tensor | None:
        """One tensor of the values, padded to the largest; or None if they cannot be padded."""
        # A sample that is a list holds columns, unless it is stored as one.
        values = _as_arrays(values) if path or path in self._ragged else values
        kind = self._images.get(path, UNKNOWN)
        tensors = [image_to_tensor(v, kind) if isinstance(v, Image.Image) else _as_tensor(v) for v in values]
        first = tensors[0]
        if not all(
            isinstance(t, torch.Tensor) and t.ndim == first.ndim and t.dtype == first.dtype for t in tensors
        ):
            return None
        is_image = path in self._images or isinstance(values[0], Image.Image)
        if first.ndim and is_image and kind.name != "mask":
            tensors = _same_channels(tensors)
            first = tensors[0]
        if first.ndim and self._padding.length_axes is not None:
            self.unpadded[path] = [tensor.shape for tensor in tensors], is_image
        shape, dtype = [max(sizes) for sizes in zip(*(t.shape for t in tensors), strict=True)], first.dtype
        is_even = all(tensor.shape == first.shape for tensor in tensors)
        # A column that can need padding has the same type in the batches that happen to need none.
        if not is_even or (first.ndim and (path in self._ragged or self._padding.names(path))):
            dtype = _type_that_holds(fill, dtype)
        if is_even:
            return self._stacked(tensors).to(dtype)
        batch = torch.full((len(tensors), *shape), fill, dtype=dtype)
        for row, tensor in zip(batch, tensors, strict=True):
            row[tuple(map(slice, tensor.shape))] = tensor
        return batch


def collate(samples: Sequence[Any]) -> Any:
    """A loader's `collate_fn` when it was given none. The loader itself also knows each column's shape."""
    return Collator((), Padding(), {}, None)(samples)
