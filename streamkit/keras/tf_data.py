"""A loader's batches as a `tf.data.Dataset`. Only `to_tf_dataset` imports this, and with it TensorFlow."""

import atexit
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from streamkit.errors import ConfigError, WorkerError
from streamkit.mds.codecs.arrays import as_numpy, to_array
from streamkit.read.dataset.dataset import has_own_iter
from streamkit.read.loader.batch_by import ByAspect
from streamkit.read.loader.loader import StreamingDataLoader
from streamkit.read.stages.spec import Path, is_within, value_at
from streamkit.read.trainers import Purpose

_ARRAYS = (np.ndarray, torch.Tensor)


def tf_dataset(loader: StreamingDataLoader, specs: Mapping[Any, Any]) -> Any:
    """The loader's batches as a `tf.data.Dataset`. One batch is read now, to learn the signature."""
    view, padding = loader.dataset.data_description, loader.padding()
    spec = view.processor.specs[0]
    with closing(loader.iterate(Purpose.PEEK)) as batches:
        first = next(batches, None)
    if first is None:
        raise ConfigError("The loader has no batch to learn a signature from. Leave out `drop_last`.")
    given = {spec.final(spec.paths[k]) if k in spec.paths else (k,): value for k, value in specs.items()}
    ragged = {final for stream in view.processor.specs for _, final in stream.ragged}
    touched = [spec.final(path) for path in view.processor.touched]

    def varies(path: Path) -> bool:
        """Whether the sizes of a column that comes as one array may differ from batch to batch."""
        if isinstance(loader.batch_by, ByAspect) or path in [("cu_seq_lens_q",), ("cu_seq_lens_k",)]:
            return True
        if padding.fill_at(path) is None and loader.batch_size is not None:
            return False
        remade = view.processor.custom or is_within(path, touched)
        return path in ragged or len(view.processor.specs) > 1 or bool(remade and padding.fills)

    # A list holds columns, unless each sample is a lone text or a lone ragged array.
    if isinstance(first, list) and () not in ragged and not isinstance(first[0], str | bytes):
        first = tuple(first)
    signature = _signature(first, given, varies, loader.batch_size is not None)
    unknown = [path for path in given if path not in _paths(signature)]
    if unknown:
        raise ConfigError(f"`specs` names {_name(unknown[0])}, which is not an array or text in the batches.")
    length = None if has_own_iter(loader.dataset) else len(loader)
    return _from_batches(loader, signature, length, view.share().size > 1)


def _from_batches(loader: StreamingDataLoader, signature: Any, length: int | None, divided: bool) -> Any:
    """Build the `tf.data.Dataset` for a known signature.

    Each pass iterates the loader: `length` batches in a whole epoch, `divided` among ranks or not.
    """
    columns = list(map(_TensorColumn, _paths(signature), tf.nest.flatten(signature)))
    exiting, cut_off = threading.Event(), threading.Event()
    atexit.register(exiting.set)  # runs before the hooks that stop the loader, which are older

    def generate() -> Iterator[tuple[np.ndarray, ...]]:
        if length is not None and len(loader) > length:
            raise ConfigError(
                "Evaluation has every sample once, but the tf.data.Dataset ends after an epoch of "
                "`epoch_size` or of the streams' weights. Give Keras the loader itself, or leave those out."
            )
        if cut_off.is_set():  # or `repeat` would start the workers again
            return
        try:
            for batch in loader:
                yield tuple(part for column in columns for part in column.parts(batch))
        except (ConfigError, WorkerError):
            if not exiting.is_set():
                raise
            cut_off.set()  # TensorFlow prefetches on while Python exits, and would log the loader's end

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def assemble(*flat: Any) -> Any:
        tensors = iter(flat)
        return tf.nest.pack_sequence_as(signature, [column.joined(tensors) for column in columns])

    # Given only dense tensors, a generator hands its arrays over with no copy and no eager operation.
    dense = tuple(spec for column in columns for spec in column.part_specs)
    dataset = tf.data.Dataset.from_generator(generate, output_signature=dense)
    if length is not None:
        # `assert_cardinality` would fail a resumed epoch for being short. Nothing, repeated, counts as
        # endless but ends at once, so `take` states the length and enforces none.
        nothing = tf.data.Dataset.from_generator(tuple, output_signature=dense).repeat()
        dataset = dataset.concatenate(nothing).take(length)
    options = tf.data.Options()
    # The tuner's thread often misses its cancellation, and a pass then ends with up to a minute's wait.
    options.autotune.enabled = False
    if divided:  # or a strategy would divide each rank's share again, and drop the rest
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    if type(signature) is not tuple or signature != dense:  # a map costs about as much as the generator
        dataset = dataset.map(assemble)
    dataset = dataset.with_options(options)
    dataset.streamkit_loader = loader  # by which `hook` tells training data from validation data
    return dataset


def _signature(
    batch: Any, given: Mapping[Path, Any], varies: Callable[[Path], bool], batched: bool, path: Path = ()
) -> Any:
    """The specs of a batch's columns: those that are `given`, and open sizes where one `varies`."""
    if path in given:
        if not isinstance(given[path], tf.TensorSpec | tf.RaggedTensorSpec):
            raise ConfigError(f"`specs` needs a tf.TensorSpec or a tf.RaggedTensorSpec for {_name(path)}.")
        return given[path]
    if isinstance(batch, Mapping):
        return {key: _signature(batch[key], given, varies, batched, (*path, key)) for key in batch}
    if isinstance(batch, tuple):
        items = [_signature(item, given, varies, batched, (*path, n)) for n, item in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)
    if batched and isinstance(batch, list):
        rows = [_array(row, path) for row in batch]
        row = max(rows, key=lambda row: row.size)  # an empty list has no type
        kind = tf.RaggedTensorSpec if row.ndim else tf.TensorSpec
        return kind([None] * (1 + row.ndim), _dtype(row))
    array = _array(batch, path)
    unknown = array.ndim if varies(path) else min(batched, array.ndim)
    return tf.TensorSpec([None] * unknown + [*array.shape[unknown:]], _dtype(array))


def _paths(signature: Any, path: Path = ()) -> list[Path]:
    """The path of each spec, in the order of `tf.nest.flatten`, which sorts a dict's keys."""
    if not isinstance(signature, dict | tuple):
        return [path]
    keys = sorted(signature) if isinstance(signature, dict) else range(len(signature))
    return [inner for key in keys for inner in _paths(signature[key], (*path, key))]


def _name(path: Path) -> str:
    return f"column {'.'.join(map(str, path))!r}" if path else "the batch"


def _dtype(array: np.ndarray) -> Any:
    return tf.string if array.dtype.hasobject else tf.as_dtype(array.dtype)


def _array(value: Any, path: Path) -> np.ndarray:
    """A value as an array that TensorFlow takes.

    Text becomes objects, since numpy's own strings lose the zeros at their end.
    """
    value = as_numpy(to_array(value) if isinstance(value, torch.Tensor) else value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject and value.dtype.kind not in "SUMm":
        return value
    kinds = {type(value)}
    if isinstance(value, list | tuple | np.ndarray):
        kinds = set(map(type, np.array(value, object).flat))
    if all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        return np.array(value)
    if all(issubclass(kind, str | bytes) for kind in kinds):
        return np.array(value, object)
    found = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise ConfigError(
        f"A tf.data.Dataset cannot hold {_name(path)}, which has values of type {found}. Leave it out with "
        "`columns`, or have the transform make arrays or text of it, as `numpy.asarray` does of an image."
    )


class _TensorColumn:
    """One column's way into TensorFlow. A ragged one goes as its values, and each ragged axis's lengths."""

    def __init__(self, path: Path, spec: Any) -> None:
        self._path, self._spec, self._ragged = path, spec, isinstance(spec, tf.RaggedTensorSpec)
        self._checked: tuple[Any, ...] = ()  # the last type and shape, since asking the spec is slow
        self.part_specs = [spec]
        if self._ragged:
            values = tf.TensorSpec([None, *spec.shape[1 + spec.ragged_rank :]], spec.dtype)
            self.part_specs = [values, *[tf.TensorSpec([None], spec.row_splits_dtype)] * spec.ragged_rank]

    def parts(self, batch: Any) -> list[np.ndarray]:
        """The dense arrays that carry this column of a batch."""
        value = value_at(batch, self._path)
        if self._ragged:
            rows, axes = self._rows(value), self._spec.ragged_rank
            sizes = np.array([row.shape[:axes] for row in rows])
            lengths = [np.repeat(sizes[:, axis], sizes[:, :axis].prod(1)) for axis in range(axes)]
            values = [row.reshape(math.prod(row.shape[:axes]), *row.shape[axes:]) for row in rows]
            return [np.concatenate([part for part in values if len(part)] or values), *lengths]
        if isinstance(value, list) and value and isinstance(value[0], _ARRAYS):
            return [np.stack(self._rows(value))]
        array = _array(value, self._path)
        self._check(array, array.shape)
        return [array]

    def joined(self, parts: Iterator[Any]) -> Any:
        """The column, from the next of the tensors that its `parts` have become."""
        values, *lengths = islice(parts, len(self.part_specs))
        return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False) if lengths else values

    def _rows(self, value: Any) -> list[np.ndarray]:
        path = self._path
        rows = [_array(row, path) for row in (value if isinstance(value, list) else _array(value, path))]
        for number, row in enumerate(rows):
            if row.shape == (0,):  # an empty list does not say what it would hold
                rows[number] = row = np.empty([0, *(size or 0 for size in self._spec.shape[2:])], row.dtype)
            self._check(row, (len(rows), *row.shape), self._ragged or row.shape == rows[0].shape)
        return rows

    def _check(self, array: np.ndarray, shape: tuple[int, ...], fits: bool = True) -> None:
        """Refuse an array that does not fit the spec.

        TensorFlow would cast the values to the spec's type, even floats to ints.
        """
        if fits and self._checked == (array.dtype, shape):
            return
        wanted = np.dtype(self._spec.dtype.as_numpy_dtype)
        castable = array.dtype == wanted or not array.size or np.can_cast(array.dtype, wanted, "same_kind")
        if not (fits and castable and self._spec.shape.is_compatible_with(shape)):
            raise ConfigError(
                f"In this batch {_name(self._path)} holds {array.dtype} of shape {shape}, which does not fit "
                f"{self._spec}. Say what it can hold with `to_tf_dataset(specs=...)`: None for each size "
                "that varies, and a tf.RaggedTensorSpec if it varies within a batch."
            )
        self._checked = (array.dtype, shape)
