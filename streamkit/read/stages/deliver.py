"""Stage 5: a finished batch goes to its device or becomes arrays, and is given to `batch_transform`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import cached_property
from typing import Any

import torch

from streamkit.errors import ConfigError
from streamkit.mds.codecs.arrays import to_array
from streamkit.order.hashing import hash_of
from streamkit.read import torch_internals
from streamkit.read.stages.seeding import Seeder


def parse_device(device: Any) -> torch.device:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f"device={device!r} is not a device. Give one such as 'cuda' or 'cpu'.") from None
    count = torch.cuda.device_count() if parsed.type == "cuda" else None
    if count is not None and (parsed.index or 0) >= count:
        raise ConfigError(f"device={device!r} does not exist: torch sees {count} GPU(s). Give another one.")
    return parsed


def check_batch_format(batch_format: Any, device: Any) -> None:
    if batch_format not in ("torch", "numpy"):
        raise ConfigError(f"batch_format={batch_format!r} is not known. Use 'torch' or 'numpy'.")
    if batch_format == "numpy" and device is not None and device.type != "cpu":
        raise ConfigError(
            "numpy's arrays cannot be on a `device`. Leave it out, and move them in `batch_transform`, as "
            "`jax.device_put` does."
        )


@dataclasses.dataclass(frozen=True)
class Delivery:
    """The last steps of one loader's batches: `send` runs ahead on a thread of its own, if at all."""

    device: torch.device | None = None
    #: The GPU that pinning is for. Without it a new thread would open a context on GPU 0.
    gpu: int | None = None
    batch_transform: Callable[[Any], Any] | None = None
    as_arrays: bool = False

    @staticmethod
    def of(
        device: Any, pin_memory: bool, batch_transform: Callable[[Any], Any] | None, batch_format: str
    ) -> "Delivery":
        """The delivery that a loader's arguments ask for.

        Call it on the training thread, whose current GPU a plain "cuda" means.
        """
        device, gpu = None if device is None else parse_device(device), None
        check_batch_format(batch_format, device)
        if device and device.type == "cuda":
            gpu = torch.cuda.current_device() if device.index is None else device.index
            device = torch.device("cuda", gpu)
        elif pin_memory and torch.cuda.is_available():
            gpu = torch.cuda.current_device()
        return Delivery(device, gpu, batch_transform, batch_format == "numpy")

    @property
    def copies(self) -> bool:
        """Whether `send` has anything to do. Apple's GPUs are not safe to use from two threads."""
        return self.gpu is not None or (self.device is not None and self.device.type not in ("cpu", "mps"))

    @cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self.gpu) if self.device and self.device.type == "cuda" else None

    @cached_property
    def _seeder(self) -> Seeder:
        return Seeder(self.batch_transform, device=self.device)

    def begin_epoch(self) -> None:
        if self.batch_transform is not None:
            self._seeder.search_again()

    def adopt_thread(self) -> None:
        """Set up the calling thread for `send`, as torch does its own thread for pinning."""
        if self.gpu is not None:
            torch.set_num_threads(1)  # or each copy would take every core
            torch.cuda.set_device(self.gpu)

    def send(self, batch: Any) -> tuple[Any, Any]:
        """Pin a batch and start its copy. Gives the batch, and the event that ends a copy under way."""
        if self.gpu is None:
            return map_leaves(batch, self._send_tensor), None
        # A copy, since torch frees pinned memory safely only for the tensors that its own allocator made.
        batch = _pinned(batch)
        stream = self._stream
        if stream is None:
            return batch, None
        with torch.cuda.stream(stream):
            return map_leaves(batch, self._send_tensor), stream.record_event()

    def _send_tensor(self, leaf: Any) -> Any:
        """Copy a dense tensor to the device.

        Any other leaf moves in `receive`: a sparse tensor cannot be handed from one stream to another.
        """
        return leaf.to(self.device, non_blocking=self._stream is not None) if _is_dense(leaf) else leaf

    def receive(self, batch: Any, copied: Any, seed: int) -> Any:
        """On the training thread: await the copy, move what is left, and run `batch_transform`."""
        if copied is not None:
            torch.cuda.current_stream(self.gpu).wait_event(copied)
        if self.device is not None:
            batch = map_leaves(batch, self._receive_leaf)
        if self.as_arrays:
            batch = map_leaves(batch, _as_arrays)
        if self.batch_transform is None:
            return batch
        with self._seeder.preserved():
            self._seeder.seed(hash_of(seed, 1))  # `collate_fn` has the hash of the seed alone
            return self.batch_transform(batch)

    def _receive_leaf(self, leaf: Any) -> Any:
        if _is_dense(leaf) and leaf.is_cuda:
            # Or its memory could go to the next copy while the model still reads it.
            leaf.record_stream(torch.cuda.current_stream(leaf.device))
        if (
            isinstance(leaf, torch.Tensor)
            and leaf.dtype == torch.float64
            and str(self.device).startswith("mps")
        ):
            leaf = leaf.float()  # Apple's GPUs have no float64, which is what Python's floats collate to
        return leaf.to(self.device) if _moves_itself(leaf) else leaf


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided


def _pinned(batch: Any) -> Any:
    """As `DataLoader` pins, by a custom batch's own method too; but only dense CPU tensors can be pinned."""

    def pin(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.pin_memory() if _is_dense(leaf) and leaf.is_cpu else leaf
        return torch_internals.pin_memory(leaf)

    return pin(batch) if hasattr(type(batch), "pin_memory") else map_leaves(batch, pin)


def _as_arrays(leaf: Any) -> Any:
    if isinstance(leaf, Mapping):  # such as a tokenizer's, which JAX would not look into
        return map_leaves(dict(leaf), _as_arrays)
    return to_array(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _moves_itself(value: Any) -> bool:
    """Whether a value has a method `to`. The class is asked, since a batch's fields may be attributes."""
    return callable(getattr(type(value), "to", None))


def leaves_of(value: Any) -> list[Any]:
    """The values that `map_leaves` would visit."""
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    return leaves


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, with `function` applied to each value in them.

    A container with a `to` of its own is a leaf, since it knows which of its parts to move.
    """
    if type(value) in (str, bytes):  # a batch may list thousands
        return value
    if _moves_itself(value):
        return function(value)
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapped.update({key: map_leaves(item, function) for key, item in value.items()})
        return mapped
    if isinstance(value, list | tuple):
        items = [map_leaves(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):  # past `__setattr__`, since it may be frozen
            object.__setattr__(value, field.name, map_leaves(getattr(value, field.name), function))
        return value
    return function(value)
