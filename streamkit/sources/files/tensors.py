"""Files that `torch.save` wrote."""

import io
import pickle
import re
import struct
import warnings
from typing import Any

_END, _ENTRY = struct.Struct("<4s6xHII2x"), struct.Struct("<10xH8xIIHHH8xI")
_MOST_FORMS = 1024

# `torch.load` takes 260 microseconds a file, more than all the rest of an upload, and this path 17. The files
# of a column mostly hold the same pickle: if the first was one plain tensor, the others are just its bytes.
_forms: dict[tuple[bytes, bytes, int], tuple[Any, tuple[int, ...]]] = {}


def load_tensors(file: Any, **options: Any) -> Any:
    """`torch.load` of tensors and plain values only. Raises ValueError for anything else."""
    import torch

    try:
        return torch.load(file, **{"map_location": "cpu", **options}, weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if not named:
            raise ValueError("it is not a file that torch.save wrote") from None
        raise ValueError(
            f"it holds a {named[1]}, and only tensors and plain values are loaded, since others can run "
            "code. If you trust it, load it in a function given to `streamkit.convert`"
        ) from None


def _records(data: bytes) -> dict[bytes, memoryview]:
    """The members of a small, uncompressed zip, without their folder; nothing for any other file."""
    records, view = {}, memoryview(data)
    try:
        mark, count, _, at = _END.unpack_from(data, len(data) - _END.size)
        if mark != b"PK\x05\x06" or count >= 12:
            return {}
        for _ in range(count):
            method, _, size, name_size, extra, comment, header = _ENTRY.unpack_from(data, at)
            start = header + 30 + sum(struct.unpack_from("<HH", data, header + 26))
            if method or start + size > len(data) or not data.startswith(b"PK\x03\x04", header):
                return {}
            at += _ENTRY.size
            records[data[at : at + name_size].partition(b"/")[2]] = view[start : start + size]
            at += name_size + extra + comment
    except struct.error:
        return {}
    return records


def decode_tensors(data: bytes) -> Any:
    """What `torch.load` gives, perhaps as a view of `data`."""
    import torch

    records = _records(data)
    storages = [record for name, record in records.items() if name.startswith(b"data/")]
    if len(storages) != 1 or not storages[0] or b"data.pkl" not in records:
        return load_tensors(io.BytesIO(data))
    (storage,) = storages
    form = (bytes(records[b"data.pkl"]), bytes(records.get(b"byteorder", b"")), len(storage))
    known = _forms.get(form)
    if known:
        return torch.frombuffer(storage, dtype=known[0]).view(known[1])
    value = load_tensors(io.BytesIO(data))
    if _is_plain(value, len(storage)) and form[1] != b"big" and len(_forms) < _MOST_FORMS:
        with warnings.catch_warnings(action="ignore"):  # torch warns, once, of views that are read-only
            torch.frombuffer(storage, dtype=torch.uint8)
        _forms[form] = value.dtype, tuple(value.shape)
    return value


def _is_plain(value: Any, size: int) -> bool:
    import torch

    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized:
        return False
    lazy = value.is_nested or value.is_conj() or value.is_neg()
    return not lazy and value.is_contiguous() and value.nbytes == size and not value.storage_offset()
