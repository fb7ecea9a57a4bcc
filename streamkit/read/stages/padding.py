"""The arguments `pad` and `pad_lengths`: what is padded with which value, and the lengths that it had."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import torch

from streamkit.errors import ConfigError
from streamkit.read.stages.spec import Path, SampleSpec

Pad = bool | float | Mapping[Any, float]
PadLengths = bool | Mapping[Any, int]


@dataclass(frozen=True)
class Padding:
    """How one loader pads its batches."""

    #: The value to pad with at, and below, each path. None leaves it unpadded.
    fills: Mapping[Path, float | None] = field(default_factory=dict)
    #: The axis to measure, where the user chose one. None if no lengths are wanted.
    length_axes: Mapping[Path, int] | None = None

    @staticmethod
    def of(pad: Pad, pad_lengths: PadLengths, spec: SampleSpec, transformed: bool) -> Padding:
        """Check the loader's arguments. If samples are `transformed`, they may name unknown columns."""
        values = pad.values() if isinstance(pad, Mapping) else [pad or 0]
        if not all(isinstance(value, Number) for value in values):
            raise ConfigError(
                f"pad={pad!r} is not understood. Give True, a number, or a dict of them by column."
            )
        if isinstance(pad, Mapping):
            fills = _by_path("pad", pad, spec, transformed)
        else:
            fills = {} if pad is False or pad is None else {(): 0 if pad is True else pad}
        if not pad_lengths:
            return Padding(fills)
        axes = {} if pad_lengths is True else pad_lengths
        if not isinstance(axes, Mapping) or not all(type(axis) is int for axis in axes.values()):
            raise ConfigError(
                f"pad_lengths={pad_lengths!r} is not understood. Give True, or a dict of axes by column."
            )
        by_path = _by_path("pad_lengths", axes, spec, transformed)
        padding = Padding(fills, by_path)
        if not fills or any(padding.fill_at(path) is None for path in by_path):
            raise ConfigError("`pad_lengths` measures the columns that are padded, so give `pad` for them.")
        return padding

    def fill_at(self, path: Path) -> float | None:
        """The value to pad with at `path`: its own, or the nearest above it. None for no padding."""
        return next((self.fills[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self.fills), None)

    def names(self, path: Path) -> bool:
        """Whether the user named this very column."""
        return bool(path) and (path in self.fills or path in (self.length_axes or ()))

    def lengths(self, path: Path, shapes: Sequence[Sequence[int]], is_image: bool) -> torch.Tensor:
        """Each sample's length, or each image's height and width."""
        sizes, name = torch.tensor(shapes), path[-1] if path else "the sample"
        dimensions = sizes.shape[1]
        axis = (self.length_axes or {}).get(path)
        if axis is not None:
            if not -dimensions <= axis < dimensions:
                raise ConfigError(f"`pad_lengths` asks for axis {axis} of {name!r}, which has {dimensions}.")
            return sizes[:, axis].contiguous()
        measured = [dimensions - 2, dimensions - 1] if is_image and dimensions > 1 else [0]
        others = [n for n in range(dimensions) if n not in measured and (sizes[:, n] != sizes[0, n]).any()]
        if others:
            raise ConfigError(
                f"{name!r} is padded along axis {others[-1]}, so it is unclear what its length is. Choose "
                f"the axis to measure, as in pad_lengths={{{name!r}: {others[-1]}}}."
            )
        return sizes[:, measured].squeeze(1)


def _by_path(
    argument: str, values: Mapping[Any, Any], spec: SampleSpec, transformed: bool
) -> dict[Path, Any]:
    """An argument's values by column name, keyed by where each column lies in a batch."""
    known = spec.paths
    # A transform may add columns of its own.
    unknown = [key for key in values if key not in known]
    if unknown and not transformed:
        raise ConfigError(
            f"`{argument}` names {unknown[0]!r}, which is not among {', '.join(map(repr, known))}."
        )
    return {spec.final(known[key]) if key in known else (key,): value for key, value in values.items()}


def with_lengths(batch: Any, lengths: Mapping[Path, torch.Tensor]) -> Any:
    """`batch` with each column's lengths beside it: by name in a dict, and at the end of a tuple or list."""
    if not lengths:
        return batch
    if () in lengths:
        return batch, lengths[()]
    extended: Any = copy.copy(batch) if isinstance(batch, Mapping) else list(batch)
    for key in batch if isinstance(batch, Mapping) else range(len(batch)):
        within = {path[1:]: value for path, value in lengths.items() if path[0] == key}
        if () not in within:
            extended[key] = with_lengths(batch[key], within)
        elif hasattr(batch, "_fields"):
            raise ConfigError(
                f"A {type(batch).__name__} has no field for `pad_lengths`. Use a dict or a tuple."
            )
        elif isinstance(extended, list):
            extended.append(within[()])
        elif f"{key}_length" in batch:
            raise ConfigError(
                f"`pad_lengths` would replace the column '{key}_length'. Leave that out with `columns`."
            )
        else:
            extended[f"{key}_length"] = within[()]
    if hasattr(batch, "_fields"):
        return type(batch)(*extended)
    return tuple(extended) if isinstance(batch, tuple) else extended
