"""Values across a socket. Large arrays go from the sender's memory to wherever the receiver wants them.

No shared memory is used, so the size of /dev/shm does not matter and a kill leaves nothing behind.
"""

import io
import pickle
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from streamkit.units import KB

_LENGTH = struct.Struct("<Q")
_SENT_APART = 16 * KB

#: Memory for the given bytes of a value's nth large array: `place(note, value, nth, size)`.
Placer = Callable[[Any, int, int, int], Any]


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], kind: Any, state: dict[str, Any]) -> Any:
    """Rebuild a tensor that `_TensorPickler` took apart, on the memory of `data`."""
    if data is None:
        tensor = torch.empty(shape, dtype=dtype)
    else:
        tensor = torch.from_numpy(np.frombuffer(data, np.uint8)).view(dtype).view(shape)
    if kind is not torch.Tensor:
        tensor = tensor.as_subclass(kind)
    vars(tensor).update(state)
    return tensor


class _TensorPickler(pickle.Pickler):
    """Pickles a tensor as its bytes, so that they can be sent apart."""

    def reducer_override(self, value: Any) -> Any:
        # torch's own pickle copies a view's whole storage, twice. torchvision's subclasses are plain tensors.
        kind = type(value)
        if kind is not torch.Tensor and not (
            isinstance(value, torch.Tensor) and kind.__module__.startswith("torchvision.")
        ):
            return NotImplemented
        plain = (
            value.layout == torch.strided and value.is_cpu and not value.is_quantized and not value.is_nested
        )
        if not plain or value.requires_grad:
            return NotImplemented
        if not value.numel():  # torch cannot unpickle its newer dtypes, such as uint16
            return _tensor, (None, value.dtype, tuple(value.shape), kind, vars(value))
        dense = value.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        # Decoders give their channels last, which numpy reorders twice as fast as torch does.
        is_bytes = dense.dtype == torch.uint8
        dense = torch.from_numpy(np.ascontiguousarray(dense.numpy())) if is_bytes else dense.contiguous()
        data = pickle.PickleBuffer(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)
        return _tensor, (data, value.dtype, tuple(value.shape), kind, vars(value))


def pack(note: Any, values: Sequence[Any] = ()) -> list[Any]:
    """The buffers to send for a `note` and some `values`."""
    apart: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _SENT_APART:
            apart.append(view)
        return view.nbytes < _SENT_APART

    listed = []
    for value in values:
        file, first = io.BytesIO(), len(apart)
        _TensorPickler(file, 5, buffer_callback=stays_inside).dump(value)
        listed.append((file.getvalue(), [view.nbytes for view in apart[first:]]))
    head = pickle.dumps((note, listed), 5)
    return [_LENGTH.pack(len(head)) + head, *apart]


def send(connection: socket.socket, buffers: Sequence[Any]) -> None:
    for buffer in buffers:
        connection.sendall(buffer)


def _fill(connection: socket.socket, buffer: Any) -> Any:
    view = memoryview(buffer)
    while len(view):
        count = connection.recv_into(view, min(len(view), 1 << 30), socket.MSG_WAITALL)
        if not count:
            raise EOFError
        view = view[count:]
    return buffer


def receive(
    connection: socket.socket, place: Placer = lambda note, value, nth, size: bytearray(size)
) -> tuple[Any, list[tuple[bytes, list[Any]]]]:
    """The note, and the values for `unpack`."""
    (length,) = _LENGTH.unpack(_fill(connection, bytearray(_LENGTH.size)))
    note, listed = pickle.loads(_fill(connection, bytearray(length)))
    return note, [
        (data, [_fill(connection, place(note, number, nth, size)) for nth, size in enumerate(sizes)])
        for number, (data, sizes) in enumerate(listed)
    ]


def unpack(received: Sequence[tuple[bytes, list[Any]]]) -> list[Any]:
    return [pickle.loads(data, buffers=buffers) for data, buffers in received]
