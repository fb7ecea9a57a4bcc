"""The interface between one column's values and their bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamkit.stores.store import Buffer

Shape = tuple[int, ...]


class EncodeError(Exception):
    """A value does not fit its column. The message completes "field 'x' ..."."""


class Encoded(NamedTuple):
    """One value's bytes."""

    parts: list[Buffer]  # may be views of the caller's memory
    shape: Shape | None = None  # as stored, for numbers and arrays


class Cells(NamedTuple):
    """The bytes of each of many values, and the shapes among them."""

    data: list[bytes]
    shapes: set[Shape]


def as_cells(array: np.ndarray) -> list[bytes]:
    """The bytes of each row."""
    rows = np.ascontiguousarray(array).reshape(len(array), -1)
    cells: list[bytes] = rows.view(f"V{rows[0].nbytes}")[:, 0].tolist()
    return cells


class ArrayLayout(NamedTuple):
    """How values of one shape lie in their bytes, so that a batch can be read without decoding each."""

    prefix: bytes
    dtype: np.dtype[Any]
    shape: Shape
    to_tensor: Callable[[np.ndarray], Any]  # takes the stacked values
    to_value: Callable[[np.ndarray], Any]  # takes one of them, and gives what `decode` would


class Codec(ABC):
    """Turns the values of one type of column into bytes, and back."""

    #: The size of every encoded value, if the encoding fixes it.
    size: int | None = None
    #: Whether values are numbers or arrays, which a batch can stack.
    numeric = False

    @abstractmethod
    def encode(self, value: Any) -> Encoded: ...

    def encode_all(self, values: Sequence[Any], kinds: set[type]) -> Cells | None:
        """What `encode` gives for each, if there is a faster way for values whose types are `kinds`."""
        return None

    @abstractmethod
    def decode(self, data: Buffer) -> Any: ...

    @abstractmethod
    def placeholder(self) -> bytes:
        """What is stored, and what mosaicml-streaming sees, where a sample has None."""

    def block(self, shape: Shape | None) -> ArrayLayout | None:
        """The layout of values whose stored shape is `shape` (None: not known), if they have one."""
        return None


def describe(value: Any) -> str:
    kind = type(value).__name__
    return f"{kind} of {value.dtype}" if hasattr(value, "dtype") and hasattr(value, "strides") else kind


def expect(value: Any, kinds: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, kinds):
        raise EncodeError(f"has type {describe(value)}, but its column holds {wanted}")
