"""Refuses a recipe that would move a photo from under its masks or boxes."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

from streamkit.augment import CompiledTransform
from streamkit.mds.kinds import named_like_places
from streamkit.read.stages.aligned.recipes import GEOMETRY, V2, UnalignedError, has_own_code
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
            if is_within(column, paths) or not all(is_within(photo, paths) for photo in photos):
                continue
            moves = _moving_steps(function)
            if is_within(column, transformed):
                moves -= _WITHOUT_DRAWS
            if moves:
                name, photo = names[column], names[photos[0]]
                together = (photo, *(names[path] for path in under if photos[0] in under[path]))
                raise UnalignedError(
                    f"{min(moves)} would move {photo!r} and leave {name!r} behind. Give them one recipe, as "
                    f"in transform={{{together!r}: recipe}}, or leave {name!r} out of `columns`. If it may "
                    f"stay as it is, pass kinds={{{name!r}: 'none'}}."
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
    waiting, seen, names = [function], dict[int, Any](), set[str]()
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if name := _moving_name(value):
                names.add(name)
            else:
                waiting += _held_by(value)
    return names


def _moving_name(step: Any) -> str | None:
    """A library's name for a step that moves pixels. A subclass goes by its base."""
    for base in type(step).__mro__:
        package, name = str(base.__module__).partition(".")[0], base.__name__
        if name in _MOVING.get(package, ()) or base.__module__ == f"{V2}._geometry":
            return name
        if (package, name) == ("timm", "AugmentOp") and step.name.startswith(_MOVING_OPERATIONS):
            return f"timm's {step.name}"
    return None


def _held_by(value: Any) -> Iterable[Any]:
    """What a function may call: a callable object's attributes, and whatever a function's code names."""
    if isinstance(value, CompiledTransform):
        return [value.recipe]
    if isinstance(value, list | tuple | dict):
        return islice(value.values() if isinstance(value, dict) else value, _MOST_HELD)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        # Only those that it names, since its object may be a DataModule with a recipe for each stage.
        attributes = getattr(value.__self__, "__dict__", {})
        attributes = {**attributes, **attributes.get("_modules", {})}
        return [value.__func__, *map(attributes.get, value.__func__.__code__.co_names)]
    if isinstance(value, FunctionType):
        with suppress(ValueError):  # a variable that it closes over has no value yet
            named = inspect.getclosurevars(value)
            return [value.__defaults__, *named.nonlocals.values(), *named.globals.values()]
    return getattr(value, "__dict__", {}).values() if callable(value) and not isinstance(value, type) else ()
