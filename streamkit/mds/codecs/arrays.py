"""Numbers, numpy arrays and torch tensors. JAX's and TensorFlow's arrays count as numpy's."""

import io
import math
import numbers
import struct
import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from operator import add, attrgetter
from typing import Any

import numpy as np

from streamkit.errors import DataError
from streamkit.mds.codecs.base import (
    ArrayLayout,
    Cells,
    Codec,
    Encoded,
    EncodeError,
    Shape,
    as_cells,
    describe,
    expect,
)
from streamkit.stores.store import Buffer

# MDS tags a dtype with its width in bits, plus 0 if unsigned, 1 if signed and 2 if floating.
DTYPE_TAGS = {
    f"{family}{bits}": bits + offset
    for offset, family in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
    if (family, bits) != ("float", 8)
}
#: The types that ml_dtypes adds to numpy, as far as torch has them too: batches are made of tensors.
ML_DTYPES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
DTYPES_BY_TAG = {tag: np.dtype(name) for name, tag in DTYPE_TAGS.items()}
_DIMENSION_FORMATS = "BHIQ"
_MOST_AXES = 31  # numpy 1 has 32, and a batch takes one


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # a tensor cannot exist before torch is imported
    return torch is not None and isinstance(value, torch.Tensor)


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is an ordinary one: not sparse, nested, quantized or meta."""
    return str(tensor.layout) == "torch.strided" and not (
        tensor.is_quantized or tensor.is_nested or tensor.is_meta
    )


@lru_cache(maxsize=256)
def is_framework_array(kind: type) -> bool:
    """Whether it is a class of array or variable in JAX, TensorFlow or Keras."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return hasattr(kind, "__array__") and not packages.isdisjoint(("jax", "jaxlib", "keras", "tensorflow"))


def as_numpy(value: Any) -> Any:
    """A framework's array as numpy's, and TensorFlow's text as bytes. Any other value stays as it is."""
    kind: type = type(value)
    if not is_framework_array(kind):
        return value
    array = np.asarray(value)
    return array.tolist() if array.dtype.hasobject else array


def is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.isbuiltin == 2 and dtype.name in ML_DTYPES  # the name is slow to make


def _numpy_dtype(name: str) -> Any:
    if name not in ML_DTYPES:
        return name
    try:
        import ml_dtypes

        return getattr(ml_dtypes, name)
    except (ImportError, AttributeError):
        raise DataError(f"numpy needs a package for {name}. Run `pip install --upgrade ml_dtypes`.") from None


def dtype_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def stored_dtype(name: str, itemsize: int) -> str:
    """The MDS dtype that carries `name`: itself, pairs of floats, or its bits as unsigned ints."""
    if name in DTYPE_TAGS:
        return name
    return f"float{itemsize * 4}" if name.startswith("complex") else f"uint{itemsize * 8}"


def _tensor_values(tensor: Any, stored: str) -> np.ndarray:
    """A tensor's values on the CPU, viewed as the `stored` dtype."""
    import torch

    if not is_dense(tensor):
        raise EncodeError("is a sparse, nested, quantized or meta tensor; make it an ordinary dense one")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    values: np.ndarray = tensor.view(getattr(torch, stored)).numpy()
    return values


def to_tensor(array: np.ndarray, dtype: str | None = None) -> Any:
    """A tensor on the memory of `array`, which holds the stored form of `dtype`."""
    import torch

    tensor = torch.from_numpy(array)
    if dtype is None or dtype in DTYPE_TAGS:
        return tensor
    if not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise DataError(f"The dataset holds tensors of {dtype}, which this torch lacks. Upgrade torch.")
    if dtype.startswith("complex"):
        if not array.size:  # numpy gives empty arrays strides that torch will not view
            return torch.empty(array.shape[:-1], dtype=getattr(torch, dtype))
        return torch.view_as_complex(tensor)
    return tensor.view(getattr(torch, dtype))


def to_array(tensor: Any) -> np.ndarray:
    """An array on the memory of `tensor`, if that is on the CPU."""
    name = dtype_name(tensor)
    if name in ML_DTYPES:
        bits = _tensor_values(tensor, stored_dtype(name, tensor.itemsize))
        array: np.ndarray = bits.view(_numpy_dtype(name))
    else:
        array = tensor.numpy(force=True)
    return array


class ArrayCodec(Codec):
    """MDS's `ndarray[:dtype[:shape]]`. `holder` ("tensor", "array", "scalar") and `dtype` restore it."""

    numeric = True

    def __init__(self, stored: str | None, shape: Shape | None, holder: str = "", dtype: str = "") -> None:
        self._stored = np.dtype(stored) if stored else None
        self._shape = shape
        self._holder = holder
        self._dtype = dtype or stored
        if self._stored is not None and shape is not None:
            self.size = math.prod(shape) * self._stored.itemsize

    def encode(self, value: Any) -> Encoded:
        array = self._values(value)
        if self._shape is not None and array.shape != self._shape:
            raise EncodeError(f"has shape {array.shape}, but its column holds {self._shape}")
        if array.ndim > _MOST_AXES:
            raise EncodeError(f"has more than {_MOST_AXES} axes")
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        shape = array.shape if self._stored is not None else None
        return Encoded([self._prefix(array.dtype, array.shape), flat.data], shape)

    def encode_all(self, values: Sequence[Any], kinds: set[type]) -> Cells | None:
        if kinds != {np.ndarray} or self._holder != "array" or self._dtype not in (*DTYPE_TAGS, "bool"):
            return None
        shapes = list(map(attrgetter("shape"), values))
        dtype, distinct = np.dtype(self._dtype), set(shapes)
        if set(map(attrgetter("dtype"), values)) != {dtype} or max(map(len, distinct)) > _MOST_AXES:
            return None
        prefixes = {shape: self._prefix(dtype, shape) for shape in distinct}
        return Cells(list(map(add, map(prefixes.get, shapes), map(np.ndarray.tobytes, values))), distinct)

    def _values(self, value: Any) -> np.ndarray:
        """Check `value` against the column, and return it as an array of the stored dtype."""
        holder = "tensor" if is_tensor(value) else "array" if isinstance(value, np.ndarray) else "other"
        if self._holder == "scalar" and isinstance(value, np.generic):
            holder = "scalar"
        wanted = f"{self._holder or 'array'}s of {self._dtype or 'ints or floats'}"
        if holder == "other" or self._holder not in ("", holder) or isinstance(value, np.ma.MaskedArray):
            raise EncodeError(f"has type {describe(value)}, but its column holds {wanted}")
        name = dtype_name(value)
        fits = name == self._dtype if self._dtype else name in DTYPE_TAGS
        if not fits:
            raise EncodeError(f"has dtype {name}, but its column holds {wanted}")
        stored = name if self._stored is None else self._stored.name
        if holder == "tensor":
            return _tensor_values(value, stored)
        array = np.asarray(value)
        return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array.view(stored)

    def _prefix(self, dtype: np.dtype[Any], shape: Shape) -> bytes:
        """The bytes before an array's values: its dtype and its shape, unless the column fixes them."""
        tag = bytes([DTYPE_TAGS[dtype.name]]) if self._stored is None else b""
        if self._shape is not None:
            return tag
        width = next(w for w in range(4) if max(shape, default=0) < 1 << (8 << w))
        return tag + struct.pack(
            f"<B{len(shape)}{_DIMENSION_FORMATS[width]}", len(shape) << 2 | width, *shape
        )

    def decode(self, data: Buffer | np.ndarray) -> Any:
        if isinstance(data, np.ndarray):  # a reader that knew the layout has read the values into it
            return self._restore(data)
        dtype, shape, start = self._stored, self._shape, 0
        if dtype is None:
            dtype, start = DTYPES_BY_TAG[data[0]], 1
        if shape is None:
            axes, width = data[start] >> 2, data[start] & 3
            shape = struct.unpack_from(f"<{axes}{_DIMENSION_FORMATS[width]}", data, start + 1)
            start += 1 + (axes << width)
        # The copy is aligned and writable, which the bytes in a shard are not.
        return self._restore(np.frombuffer(data, np.uint8)[start:].copy().view(dtype).reshape(shape))

    def _restore(self, array: np.ndarray) -> Any:
        """The value that was written, from an array of the stored dtype."""
        if self._holder == "tensor":
            return to_tensor(array, self._dtype)
        if self._dtype is None or self._dtype in DTYPE_TAGS:
            return array
        if self._dtype.startswith("complex"):
            return array.reshape(-1).view(self._dtype).reshape(array.shape[:-1])
        array = array.view(_numpy_dtype(self._dtype))
        return array[()] if self._holder == "scalar" else array

    def placeholder(self) -> bytes:
        shape = self._shape or ((0, 2) if str(self._dtype).startswith("complex") else (0,))
        empty = np.zeros(shape, self._stored or np.uint8)
        return self._prefix(empty.dtype, shape) + empty.tobytes()

    def block(self, shape: Shape | None) -> ArrayLayout | None:
        shape = self._shape or shape
        if self._stored is None or shape is None:
            return None
        # The shape may come from an index, which can say anything.
        unpaired = str(self._dtype).startswith("complex") and shape[-1:] != (2,)
        if unpaired or len(shape) > _MOST_AXES or math.prod(filter(None, shape)) >> 32:
            return None
        prefix = self._prefix(self._stored, shape)
        return ArrayLayout(prefix, self._stored, shape, partial(to_tensor, dtype=self._dtype), self._restore)


_PYTHON_TYPES: dict[str, type] = {"int": int, "float": float, "bool": bool}


class NumberCodec(Codec):
    """One number. `kind` is a Python type's name, "scalar" or "scalar:bool" for numpy's, or empty."""

    numeric = True

    def __init__(self, encoding: str, kind: str) -> None:
        self._stored = np.dtype("int64" if encoding == "int" else encoding)
        self._strict = bool(kind)
        self._dtype = "bool" if kind.endswith("bool") else self._stored.name
        self._type = _PYTHON_TYPES.get(kind or encoding, np.dtype(self._dtype).type)
        self.size = self._stored.itemsize

    def encode(self, value: Any) -> Encoded:
        if self._strict:
            # bool is an int and numpy's float64 a float, but neither would read back as it was.
            found = np.dtype(value.dtype.name).type if isinstance(value, np.number) else type(value)
            if found is not self._type and (
                isinstance(value, bool | np.generic) or not isinstance(value, self._type)
            ):
                raise EncodeError(
                    f"has type {type(value).__name__}, but its column holds {self._type.__name__}"
                )
        elif not isinstance(value, numbers.Real):
            value = value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value
            expect(value, numbers.Real, f"{self._stored} numbers")
        try:
            with np.errstate(over="raise"):
                number = np.array(value if self._stored.kind == "f" else int(value), self._stored)
            if self._stored.kind != "f" and number.item() != value:
                raise ValueError
        except (OverflowError, FloatingPointError, ValueError):
            raise EncodeError(f"is {value!r}, which {self._stored} cannot hold") from None
        return Encoded([number.tobytes()], ())

    def encode_all(self, values: Sequence[Any], kinds: set[type]) -> Cells | None:
        if not self._strict or kinds != {self._type}:
            return None
        return Cells(as_cells(np.array(values, self._stored)), {()})

    def decode(self, data: Buffer) -> Any:
        return self._type(np.frombuffer(data, self._stored)[0])

    def placeholder(self) -> bytes:
        return bytes(self._stored.itemsize)

    def block(self, shape: Shape | None) -> ArrayLayout:
        return ArrayLayout(
            b"", self._stored, (), partial(to_tensor, dtype=self._dtype), lambda array: self._type(array[()])
        )


def _foreign_dtype(dtype: np.dtype[Any]) -> str | None:
    """The name of any dtype within `dtype` that another package added. `np.save` would lose it."""
    inner = (_foreign_dtype(dtype.base[name]) for name in dtype.base.names or ())
    return dtype.base.name if dtype.base.isbuiltin == 2 else next(filter(None, inner), None)


class NpyCodec(Codec):
    """numpy's own format, for what MDS has no dtype for: text, dates, records, other byte orders."""

    def encode(self, value: Any) -> Encoded:
        expect(value, (np.ndarray, np.generic), "numpy values")
        if value.dtype.hasobject or isinstance(value, np.ma.MaskedArray):
            raise EncodeError("is an object or masked array; store a list, or the values and the mask")
        unknown = _foreign_dtype(value.dtype)
        if unknown:
            raise EncodeError(
                f"holds {unknown}{' in records' if value.dtype.names else ''}, which cannot be stored; "
                "convert it with `astype`, or store its bits with `view`"
            )
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        return Encoded([bytes([isinstance(value, np.generic)]), file.getvalue()])

    def decode(self, data: Buffer) -> Any:
        array = np.load(io.BytesIO(data[1:]), allow_pickle=False)
        return array[()] if data[0] else array

    def placeholder(self) -> bytes:
        return b""
