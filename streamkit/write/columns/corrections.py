"""A user's corrected values, in the types, casts and class numbers that a dataset has."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.classes import by_number
from streamkit.mds.codecs.arrays import DTYPE_TAGS, is_tensor, to_tensor
from streamkit.mds.decoder import Decoder
from streamkit.mds.index import Index
from streamkit.mds.kinds import LABEL, columns_of_kind
from streamkit.mds.meaning import meaning_of
from streamkit.mds.schema import Field, Schema
from streamkit.mds.stored import stored_samples
from streamkit.sources.kinds import Conformer
from streamkit.stores import Store
from streamkit.write.columns.values import Labelled
from streamkit.write.encode.casts import Casts
from streamkit.write.encode.edits import Correction


class Corrector:
    """Encodes new values for these `columns` of one dataset."""

    def __init__(self, store: Store, index: Index, columns: Collection[str], from_file: bool) -> None:
        self._from_file = from_file
        self._store, self._index, self._meaning = store, index, meaning_of(index)
        self._fields = dict(index.joined.schema.root.children)
        for name in columns:
            if name == "key":
                raise ConfigError(
                    "The column 'key' names the samples. To change one, delete it and append it."
                )
            if name not in self._fields:
                raise ConfigError(
                    f"{store.url} has no column {name!r}; it has {', '.join(map(repr, self._fields))}. Leave "
                    "it out of the table, or add it with `add_columns`."
                )
        self._casts = Casts({column: tuple(rule) for column, rule in index.metadata.get("casts", {}).items()})
        self._names = by_number(self._meaning.classes)
        self._numbers = {name: number for number, name in self._names.items()}
        # A photo, a mask or boxes must fit the rest of their sample.
        self._conformer = Conformer(self._meaning, {})
        spatial = {
            c.partition(".")[0]
            for c, kind in self._meaning.kinds.items()
            if kind.name in ("photo", "mask", "boxes")
        }
        self._labels = columns_of_kind(self._meaning.kinds, "label")
        self._boxes = columns_of_kind(self._meaning.kinds, "boxes")
        needs_fitting = self._conformer.has_work and not spatial.isdisjoint(columns)
        self._needs_sample = needs_fitting or (self._boxes and {*self._labels, *self._boxes} & {*columns})
        self._schemas: dict[tuple[str, ...], Schema] = {}

    def corrections(self, number: int, rows: Mapping[int, Labelled]) -> dict[int, Correction]:
        """Encode the new values for some `rows` of shard `number`."""
        fitted = {
            row: (
                label,
                {name: self._fitted(self._fields[name], value, label) for name, value in values.items()},
            )
            for row, (label, values) in rows.items()
        }
        if self._needs_sample:
            decoder = Decoder(self._index.joined.schema, as_files=True)
            for row, stored in enumerate(stored_samples(self._store, self._index.layers, number)):
                if row in fitted:
                    label, values = fitted[row]
                    before = decoder.build(*stored)
                    whole = self._conformer.apply(before | values, label)
                    self._check_counts(before, whole, label)
                    values.update({name: whole[name] for name in values})
        return {row: self._encoded(*each) for row, each in fitted.items()}

    def _check_counts(self, before: Mapping[str, Any], after: Mapping[str, Any], label: str) -> None:
        """Refuse a correction after which there is no longer a label for each box."""
        for pair in product(self._boxes, self._labels):
            were, are = ([np.shape(sample.get(name, 0))[:1] for name in pair] for sample in (before, after))
            if were[0] == were[1] != () and are[0] != are[1]:
                raise SampleError(
                    f"{label} would leave {pair[0]!r} and {pair[1]!r} with different lengths. Give both, "
                    "with a label for each box."
                )

    def _encoded(self, label: str, values: Mapping[str, Any]) -> Correction:
        names = tuple(values)
        if names not in self._schemas:
            self._schemas[names] = Schema.of_dict((name, self._fields[name]) for name in names)
        return Correction.of(self._schemas[names], self._schemas[names].encode(values, label))

    def _fitted(self, field: Field, value: Any, label: str) -> Any:
        """`value` with the class numbers, the cast and the type that `field` has."""
        if field.children and isinstance(value, Mapping):
            children = dict(field.children)
            return {
                k: self._fitted(children[k], inner, label) if k in children else inner
                for k, inner in value.items()
            }
        if value is None or field.type is None:
            return value
        if self._names and self._meaning.kinds.get(field.name) == LABEL:
            value = self._class_number(value, label)
        if field.name in self._boxes and not np.size(_plain(value)):
            value = np.zeros((0, 4))
        # Whole numbers are as the dataset has them, and floats as its source had them.
        if field.name in self._casts.rules and np.asarray(_plain(value)).dtype.kind == "f":
            value = self._casts.apply({field.name: value}, label, {})[field.name]
        return _as_type(field, value)

    def _class_number(self, value: Any, label: str) -> Any:
        """The number of a class that is given by name or number. A negative one means none."""
        plain = _plain(value)
        if np.ndim(plain):
            numbers = [self._class_number(one, label) for one in plain]
            return numbers if any(isinstance(one, str) for one in plain) else value
        is_digit_name = self._from_file and str(value).isdecimal() and str(value) in self._numbers
        if is_digit_name and self._names.get(int(value), str(value)) != str(value):
            raise SampleError(
                f"{label} has the label {value}, which is one class's name and another's number. Call "
                "`sk.update` with a dict, in which a text is a name and an int is a number."
            )
        number = value
        if isinstance(value, str):
            number = self._numbers.get(value, int(value) if value.isdecimal() else value)
        if isinstance(number, str) or (
            isinstance(number, int | np.integer) and number >= 0 and number not in self._names
        ):
            raise SampleError(
                f"{label} has the label {value!r:.80}, which is none of the dataset's {len(self._names):,} "
                "classes. Give one of `dataset.classes`, or its number. An append can bring a new class."
            )
        return number


def _plain(value: Any) -> Any:
    return value.tolist() if is_tensor(value) else value


def _as_type(field: Field, value: Any) -> Any:
    """Convert numbers to their column's type, unless that would change a whole number.

    The encoder refuses the rest.
    """
    assert field.type is not None
    encoding, kind = field.type
    holder, _, named = kind.partition(":")
    stored = "int64" if encoding == "int" else encoding.removeprefix("ndarray:").partition(":")[0]
    dtype = "bool" if kind.endswith("bool") else named or stored
    if stored not in DTYPE_TAGS or dtype not in (stored, "bool") or isinstance(value, bytes):
        return value
    with suppress(ValueError, TypeError, ArithmeticError), np.errstate(all="raise", under="ignore"):
        given = np.asarray(value.numpy(force=True) if is_tensor(value) else value)
        array = given.astype(dtype)
        if given.dtype.kind in "biuf" and (array.dtype.kind == "f" or (array == given).all()):
            if type(value).__module__.startswith("torchvision.") and holder == "tensor":
                return value.to(to_tensor(array).dtype)  # which keeps its format, to be checked
            if holder == "tensor":
                return to_tensor(array)
            if kind in ("int", "float", "bool"):
                return array.item()
            return array if encoding.startswith("ndarray") and holder != "scalar" else array[()]
    return value
