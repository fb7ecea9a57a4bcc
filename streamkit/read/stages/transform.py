"""Stage 3: the user's function of a sample, or functions by column. `augment/` fuses those that it knows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from streamkit.augment import CompiledTransform, can_fuse, compile_transform
from streamkit.augment.generators import GLOBAL_GENERATORS
from streamkit.errors import ConfigError
from streamkit.read.stages.aligned.left_behind import refuse_left_behind
from streamkit.read.stages.aligned.recipes import has_own_code
from streamkit.read.stages.aligned.step import aligned_step, check_repeatable
from streamkit.read.stages.collate import BatchMemory
from streamkit.read.stages.seeding import Seeder
from streamkit.read.stages.spec import Path, SampleSpec, value_at, with_value

Function = Callable[[Any], Any]
Transform = Function | Mapping[Any, Function | None]
#: By stream: the transforms that its samples go through in turn.
Chains = Sequence[Sequence[Transform | None]]
#: How many samples show whether a function of several columns draws numbers that cannot be shared.
_SAMPLES_CHECKED = 16


class BatchRow(NamedTuple):
    """A sample's place in the memory of its batch."""

    memory: BatchMemory
    row: int


@dataclass
class _Output:
    """Gives a fused transform the sample's row of a column."""

    place: BatchRow
    path: Path
    takes_unscaled: bool

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        kind, (memory, row) = np.dtype(str(dtype).removeprefix("torch.")), self.place
        return memory.rows(row, 1, self.path, math.prod(shape) * kind.itemsize).view(kind).reshape(shape)


def functions_in(*transforms: Transform | None) -> list[Function]:
    """Each function in these transforms, once."""
    given = chain.from_iterable(t.values() if isinstance(t, Mapping) else [t] for t in transforms)
    return list({id(function): function for function in given if function is not None}.values())


def compile_recipes(transform: Transform | None) -> Transform | None:
    """The same transform, with each torchvision recipe in it compiled when it is first used."""
    compiled = {id(f): compile_transform(f, warm_up=False) for f in functions_in(transform) if can_fuse(f)}
    if isinstance(transform, Mapping):
        return {key: compiled.get(id(function), function) for key, function in transform.items()}
    return compiled.get(id(transform), transform)


class SampleTransform:
    """The `transform` argument as steps, each a function and the paths that it is applied at.

    The paths of one step get the same random numbers. A function of the whole sample has the empty path.
    """

    def __init__(self, transforms: Sequence[Transform | None], spec: SampleSpec) -> None:
        steps = [step for transform in transforms for step in _steps_of(transform, spec)]
        self._steps = [(paths, function, aligned_step(paths, function, spec)) for paths, function in steps]
        refuse_left_behind(steps, spec)
        together = [joint for _, _, joint in self._steps if joint]
        self.paths = [path for paths, _ in steps for path in paths]
        #: Columns that are not given to a function, but lose their rows with the boxes.
        self.also_changed = [path for joint in together for path in joint.per_box]
        self.aligns = any(joint.is_certain for joint in together)
        #: The columns with a row for each box, as a finished sample has them, if boxes may be dropped.
        self.per_box = {spec.final(path) for joint in together for path in joint.per_box}
        #: The paths that code other than torchvision's sees.
        self.free = [path for paths, function in steps if has_own_code(function) for path in paths]
        #: Where a finished sample may hold an `Unscaled` image. A function of the whole sample could move it.
        is_last_fused = steps and isinstance(steps[-1][1], CompiledTransform) and () not in self.paths
        self.unscaled_at = spec.final(self.paths[-1]) if is_last_fused else None
        self._checks_left = _SAMPLES_CHECKED
        # A column that `columns` names twice, by itself and with its parent, is one array in two places.
        self._unshared = len({field.name for _, field in spec.fields}) == len(spec.fields)
        self.shares_draws = len(self.paths) > len(self._steps)

    def __call__(self, sample: Any, seeder: Seeder, batch_row: BatchRow | None = None) -> Any:
        left = len(self.paths)
        self._checks_left -= 1
        for paths, function, joint in self._steps:
            if joint and joint.applies_to(sample):
                left -= len(paths)
                sample = (seeder.private or GLOBAL_GENERATORS).call(joint, sample, seeder)
                continue
            restore = seeder.capture() if len(paths) > 1 else None
            is_known = isinstance(function, CompiledTransform) and function.thread_safe if restore else True
            if self._checks_left >= 0 and not is_known:
                check_repeatable(function, value_at(sample, paths[0]), seeder)
            for number, path in enumerate(paths):
                left -= 1
                if restore and number:
                    restore()
                value = value_at(sample, path)
                if value is None and path:
                    continue
                if isinstance(function, CompiledTransform):
                    # Only a column's last step may write into the batch.
                    last = not left or path not in self.paths[-left:]
                    out = None
                    if batch_row and last:
                        takes_unscaled = batch_row.memory.is_sent and not left and bool(self.unscaled_at)
                        out = _Output(batch_row, path, takes_unscaled)
                    rng = seeder.private
                    value = (
                        function.apply(value, rng, out, self._unshared) if rng else function(value, out=out)
                    )
                else:
                    value = function(value)
                sample = with_value(sample, path, value)
        return sample


def _steps_of(transform: Transform | None, spec: SampleSpec) -> Iterator[tuple[list[Path], Function]]:
    """Each function of a transform, with the paths that it is applied at."""
    if isinstance(transform, Mapping):
        for key, function in transform.items():
            paths = [_path_of(name, spec) for name in (key if isinstance(key, tuple) else (key,))]
            if callable(function):
                yield paths, function
            elif function is not None:
                raise ConfigError(f"transform[{key!r}] is a {type(function).__name__}. Give a function.")
    elif callable(transform):
        yield [()], transform
    elif transform is not None:
        raise ConfigError(
            f"`transform` is a {type(transform).__name__}. Give a function of the sample, or a dict of "
            "functions by column."
        )


def _path_of(name: Any, spec: SampleSpec) -> Path:
    if name not in spec.paths:
        raise ConfigError(
            f"`transform` names {name!r}, which is not among the columns read: "
            f"{', '.join(map(repr, spec.paths))}."
        )
    return spec.paths[name]
