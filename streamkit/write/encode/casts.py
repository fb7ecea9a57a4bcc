"""Storing a column in a smaller type, never with a loss that goes unsaid."""

from array import array as Array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.codecs.arrays import is_dense, is_ml_dtype, is_tensor, to_tensor
from streamkit.mds.columns import columns_in, unwrapped, with_columns
from streamkit.quoting import flag

_INTEGERS = [np.iinfo(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
_RANGES = {limits.dtype.name: f"{limits.min:,} to {limits.max:,}" for limits in _INTEGERS}
CAST_TYPES = ("float16", *_RANGES, "bytes")
# k/255 and k*(1/255) differ in the last bits of a float32, and both are the pixel k.
_PIXEL_TOLERANCE = 1e-4


def _is_array(value: Any) -> bool:
    """Whether `value` is a tensor, an array, or one of numpy's scalars, as a 1-D array's rows are."""
    return is_tensor(value) or isinstance(value, np.ndarray | np.number | np.bool_)


def _castable(value: Any) -> Any:
    """An array as it is, and Python's numbers, or lists of them, as one. Anything else is None."""
    value = unwrapped(value)
    if not isinstance(value, list | int | float):
        return value if _is_array(value) else None
    try:
        array = np.array(value)
    except ValueError:  # lists of unequal lengths
        array = np.array(value, object)
    if array.dtype == np.float64 and (np.abs(array) >= 2**53).any():  # numpy may have rounded whole numbers
        exact = np.array(value, object)
        if all(type(number) is int and number >= 0 for number in exact.flat):
            array = exact.astype(np.uint64)
        elif any(type(number) is int and float(number) != number for number in exact.flat):
            array = exact
    return array if isinstance(value, list) or array.dtype.hasobject else array[()]


def _is_dense(value: Any) -> bool:
    """Whether an array can be cast. Any other is left for the encoder to refuse, with its remedy."""
    return is_dense(value) if is_tensor(value) else not isinstance(value, np.ma.MaskedArray)


def _numbers(value: Any) -> np.ndarray:
    if is_tensor(value):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
    array = np.asarray(value)
    return array.astype(np.float32) if is_ml_dtype(array.dtype) else array


def _as_bytes(values: np.ndarray, scale: int) -> np.ndarray | None:
    """`values * scale` as uint8, if that loses nothing."""
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = values * np.float32(scale)
        whole = np.rint(scaled)
        close = np.abs(scaled - whole) <= (_PIXEL_TOLERANCE if scale > 1 else 0)
        return np.asarray(whole, np.uint8) if (close & (whole >= 0) & (whole <= 255)).all() else None


def _as_integers(values: np.ndarray, kind: str) -> np.ndarray | None:
    """`values` in that type, if that loses nothing."""
    with np.errstate(invalid="ignore"):
        whole = values.astype(kind)
    limits = np.iinfo(kind)
    in_range = not values.size or limits.min <= values.min().item() <= values.max().item() <= limits.max
    return whole if in_range and (values.dtype.kind != "f" or (whole == values).all()) else None


def _scale(columns: Sequence[np.ndarray]) -> int | None:
    """The factor, 1 or 255, by which all these arrays become uint8 without loss. None if neither does."""
    return next((s for s in (1, 255) if all(_as_bytes(values, s) is not None for values in columns)), None)


@dataclass(frozen=True)
class Casts:
    """The casts that the user asked for, fitted to the first samples."""

    #: By column: the type, and what its values are multiplied by.
    rules: Mapping[str, tuple[str, int]]

    @staticmethod
    def fitted(asked: Mapping[str, str], samples: Sequence[Any]) -> "Casts":
        """Check the casts that were `asked` against some `samples`, and choose each one's scale."""
        found = _by_column(samples if asked else ())
        rules = {}
        for column, kind in sorted(asked.items()):
            if kind == "bytes":  # the reader's job
                if not any(isinstance(s, Mapping) and isinstance(s.get(column), bytes) for s in samples):
                    raise ConfigError(f"--cast {column}=bytes needs a column of files. Check its name.")
                continue
            if column not in found:
                raise ConfigError(
                    f"Cannot cast {column!r}: the columns that hold numbers are "
                    f"{', '.join(found) or 'none'}. Name one that does, or leave out the cast."
                )
            arrays = [_numbers(value) for value in found[column] if kind == "uint8" and _is_dense(value)]
            scales = [_scale([array]) for array in arrays if array.dtype.kind in "biuf"]
            rules[column] = (kind, 255 if 255 in scales else 1)
        return Casts(rules)

    def apply(self, sample: Any, label: str, errors: dict[str, float]) -> Any:
        """`sample` with its columns cast. `errors` keeps the largest rounding in each."""
        if not self.rules:
            return sample
        cast = {}
        for column, value in columns_in(sample):
            array = _castable(value) if column in self.rules else None
            if array is not None and _is_dense(array):
                cast[column] = self._cast(column, array, label, errors)
        return with_columns(sample, cast)

    def apply_all(self, samples: Sequence[Any], errors: dict[str, float]) -> list[Any]:
        """As `apply`, but many times faster for lists of tokens. Its errors name no sample."""
        others = dict(self.rules)
        for column, (kind, scale) in self.rules.items():
            with suppress(TypeError, LookupError):  # it has other values, or is nested
                if kind in _RANGES and scale == 1 and all(type(sample[column]) is list for sample in samples):
                    code = np.dtype(kind).char  # `array` refuses floats and overflows, where numpy would not
                    samples = [
                        {**one, column: np.frombuffer(Array(code, one[column]), kind)} for one in samples
                    ]
                    del others[column]
        rest = Casts(others)
        return [rest.apply(sample, "", errors) for sample in samples] if others else list(samples)

    def _cast(self, column: str, value: Any, label: str, errors: dict[str, float]) -> Any:
        (kind, scale), values = self.rules[column], _numbers(value)
        if values.dtype.kind not in "biuf":
            raise SampleError(f"{label} has {values.dtype} in {column!r}, which cannot be cast to {kind}.")
        if kind == "float16":
            result, holds = _as_half(values, column, errors), "values up to 65504"
        elif kind == "uint8":
            result, holds = _as_bytes(values, scale), "0 to 255, or those divided by 255"
        else:
            result, holds = _as_integers(values, kind), f"whole numbers from {_RANGES[kind]}"
        if result is None:
            raise SampleError(
                f"{label} would lose data: {column!r} runs from {values.min():.6g} to {values.max():.6g}, "
                f"and {kind} holds only {holds}. Choose a wider type, or leave out "
                f"`{flag('--cast', f'{column}={kind}')}`."
            )
        if isinstance(value, np.generic):
            return result[()]
        return to_tensor(result) if is_tensor(value) else result

    def notes(self) -> list[str]:
        scaled = [column for column, (_, scale) in self.rules.items() if scale > 1]
        return [
            f"{column} is stored as 0 to 255; divide it by 255 to get the floats back." for column in scaled
        ]


def _as_half(values: np.ndarray, column: str, errors: dict[str, float]) -> np.ndarray | None:
    """`values` as float16, or None if they overflow it or are integers that it would round."""
    with np.errstate(over="ignore", invalid="ignore"):
        half = values.astype(np.float16)
        error = float(np.max(np.abs(half - values), initial=0, where=np.isfinite(values)))
    if error == np.inf or (error and values.dtype.kind != "f"):
        return None
    errors[column] = max(errors.get(column, 0.0), error)
    return half


def _by_column(samples: Sequence[Any]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for sample in samples:
        for column, value in columns_in(sample):
            array = _castable(value)
            if array is not None:
                found.setdefault(column, []).append(array)
    return found


def suggestions(samples: Sequence[Any], asked: Mapping[str, str]) -> list[str]:
    """A line for each float column that is really an 8-bit image."""
    lines = []
    for column, values in _by_column(samples[:8]).items():
        first = values[0]
        if column in asked or not str(first.dtype).endswith(("float32", "float64")) or first.ndim < 2:
            continue
        arrays = [_numbers(value) for value in values if _is_dense(value)]
        if arrays and _scale(arrays) and any(len(np.unique(array)) > 16 for array in arrays):
            saving = f"`{flag('--cast', f'{column}=uint8')}` stores them in 1/{first.itemsize} of the space"
            lines.append(f"The floats in {column} look like 8-bit images: {saving}, without loss.")
    return lines
