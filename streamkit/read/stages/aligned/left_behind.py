"""Refuses a recipe that would move a photo from under its masks or boxes."""

import dis
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from streamkit.augment import CompiledTransform
from streamkit.mds.kinds import named_like_places
from streamkit.reachable import is_library
from streamkit.read.stages.aligned.recipes import (
    GEOMETRY,
    V2,
    UnalignedError,
    has_own_code,
    is_from,
    steps_in,
)
from streamkit.read.stages.spec import Path, SampleSpec, is_within

#: These draw nothing, so another function can do the same to a mask or to boxes.
_WITHOUT_DRAWS = {"CenterCrop", "CenterCropOrPad", "FiveCrop", "Pad", "Resize", "TenCrop", "TrimBorder"}
#: By package, so that none need be imported. timm's policies go by their operations, which may be any.
_MOVING = {
    "torchvision": {*GEOMETRY, "AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"},
    "timm": {
        *("CenterCropOrPad", "RandomCropOrPad", "RandomPad", "RandomResizedCropAndInterpolation"),
        *("CenterCropToSequence", "RandomCropToSequence", "RandomResizedCropToSequence", "TrimBorder"),
        *("ResizeKeepRatio", "ResizeKeepRatioToSequence", "ResizeToSequence"),
    },
}
_MOVING_OPERATIONS = ("Rotate", "Shear", "Translate")
_MOST_HELD = 256  # a longer list is data


def refuse_left_behind(steps: Sequence[tuple[Sequence[Path], Any]], spec: SampleSpec) -> None:
    """`steps` are a transform's functions, each after the paths that it is applied at."""
    for paths, function in steps:
        _refuse_places(paths, function, spec)
    names = {path: field.name for path, field in spec.fields}
    transformed = [path for paths, _ in steps for path in paths]
    under = _photos_under(spec)
    for column, photos in under.items():
        for paths, function in steps:
            if not all(is_within(photo, paths) for photo in photos):
                continue
            if is_within(column, paths):
                # A function of the user's own gets each column by itself, and boxes as plain numbers.
                is_plain = column in paths and not any(map(is_from, steps_in(function)))
                moves = _moving_steps(function) if is_plain and spec.kinds[column].name == "boxes" else set()
            else:
                moves = _moving_steps(function) - (
                    _WITHOUT_DRAWS if is_within(column, transformed) else set()
                )
            if moves:
                name, photo = names[column], names[photos[0]]
                together = (photo, *(names[path] for path in under if photos[0] in under[path]))
                raise UnalignedError(
                    f"{min(moves)} would move {photo!r} and leave {name!r} behind. Give them one recipe of "
                    f"torchvision's v2 with no function around it, as in transform={{{together!r}: recipe}}, "
                    f"or move them in a function of the whole sample, or leave {name!r} out of `columns`. If "
                    f"it may stay as it is, pass kinds={{{name!r}: 'none'}}."
                )


def _refuse_places(paths: Sequence[Path], function: Any, spec: SampleSpec) -> None:
    """Refuse a recipe that is given a column such as `bbox`, and would not know it for boxes."""
    given = {path: field.name for path, field in spec.fields if field.type and is_within(path, paths)}
    places = named_like_places([name for path, name in given.items() if path not in spec.kinds])
    has_picture = any(
        path in given and kind.name not in ("label", "none") for path, kind in spec.kinds.items()
    )
    if places and has_picture and not has_own_code(function) and _moving_steps(function):
        raise UnalignedError(
            f"{places[0]!r} may hold places in the photo, which the transform would leave behind. If each of "
            f"its rows is a box, pass kinds={{{places[0]!r}: 'boxes:xyxy'}} or 'boxes:xywh'; if it may stay "
            "as it is, 'none'."
        )


def _photos_under(spec: SampleSpec) -> dict[Path, list[Path]]:
    """For each mask and column of boxes, the photos that it may lie on, if any is read."""
    photos = [path for path, kind in spec.kinds.items() if kind.name in ("photo", "unknown")]
    under = {}
    for path, kind in spec.kinds.items():
        candidates = [photo for photo in photos if not kind.photo or photo == spec.paths.get(kind.photo)]
        if kind.name in ("mask", "boxes") and candidates:
            under[path] = candidates
    return under


def _moving_steps(function: Any) -> set[str]:
    """The names of the steps in a function that move a photo's pixels, or may."""
    waiting, seen, names = [function], dict[Any, Any](), set[str]()
    while waiting:
        value = waiting.pop()
        # A method is bound anew each time that it is found.
        key = (id(value.__func__), id(value.__self__)) if isinstance(value, MethodType) else id(value)
        if key not in seen:
            seen[key] = value
            if name := _moving_name(value):
                names.add(name)
            else:
                waiting += _held_by(value)
    return names


def _moving_name(step: Any) -> str | None:
    """A library's name for a step, or a class of steps, that moves pixels. A subclass goes by its base."""
    for base in (step if isinstance(step, type) else type(step)).__mro__:
        package, name = str(base.__module__).partition(".")[0], base.__name__
        if name in _MOVING.get(package, ()) or base.__module__ == f"{V2}._geometry":
            return name
        if (package, name) == ("timm", "AugmentOp") and getattr(step, "name", "").startswith(
            _MOVING_OPERATIONS
        ):
            return f"timm's {step.name}"
    return None


def _held_by(value: Any) -> Iterable[Any]:
    """What a function may call: a callable object's attributes, and whatever its code names."""
    if isinstance(value, CompiledTransform):
        return [value.recipe]
    if isinstance(value, list | tuple | dict):
        return islice(value.values() if isinstance(value, dict) else value, _MOST_HELD)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return _named_by(value.__func__, value.__self__)
    if isinstance(value, FunctionType):
        return _named_by(value)
    if not callable(value) or isinstance(value, type):
        return ()
    methods = (inspect.getattr_static(value, name, None) for name in ("__call__", "forward"))
    return chain(getattr(value, "__dict__", {}).values(), *(_named_by(method, value) for method in methods))


def _named_by(function: Any, owner: Any = None) -> Iterator[Any]:
    """What the user's function names. `owner` is a method's object.

    Of a dict, a module or a DataModule, which may have a recipe for each stage, only the named parts count.
    """
    if not isinstance(function, FunctionType) or is_library(str(function.__module__).partition(".")[0]):
        return
    instructions = list(_instructions(function.__code__))
    words = {step.argval for step in instructions if isinstance(step.argval, str)}
    named = [function.__globals__.get(step.argval) for step in instructions if step.opname == "LOAD_GLOBAL"]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            named.append(cell.cell_contents)
    yield from _parts(owner, words)
    for value in (*named, *(function.__defaults__ or ())):
        if isinstance(value, dict) and not words.isdisjoint(value):
            yield from map(value.get, words)
        else:
            yield value
            yield from _parts(value, words)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _parts(owner: Any, names: Iterable[str]) -> Iterator[Any]:
    """Those of an object's attributes, read without running its code. torch keeps modules apart."""
    modules = inspect.getattr_static(owner, "_modules", None)
    for name in names:
        part = inspect.getattr_static(owner, name, modules.get(name) if isinstance(modules, dict) else None)
        is_method = isinstance(part, FunctionType) and not isinstance(owner, ModuleType | type)
        yield MethodType(part, owner) if is_method and owner is not None else part
