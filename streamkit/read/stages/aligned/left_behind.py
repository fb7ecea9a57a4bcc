"""Refuses a recipe that would move a photo from under its masks or boxes."""

from collections.abc import Sequence
from typing import Any

from streamkit.read.stages.aligned.recipes import UnalignedError, moving_steps
from streamkit.read.stages.spec import Path, SampleSpec, is_within

#: These draw nothing, so another function can do the same to a mask or to boxes.
_WITHOUT_DRAWS = {"CenterCrop", "FiveCrop", "Pad", "Resize", "TenCrop"}


def refuse_left_behind(steps: Sequence[tuple[Sequence[Path], Any]], spec: SampleSpec) -> None:
    """`steps` are a transform's functions, each after the paths that it is applied at."""
    names = {path: field.name for path, field in spec.fields}
    transformed = [path for paths, _ in steps for path in paths]
    under = _photos_under(spec)
    for column, photos in under.items():
        for paths, function in steps:
            if is_within(column, paths) or not all(is_within(photo, paths) for photo in photos):
                continue
            moves = set(moving_steps(function))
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


def _photos_under(spec: SampleSpec) -> dict[Path, list[Path]]:
    """For each mask and column of boxes, the photos that it may lie on, if any is read."""
    photos = [path for path, kind in spec.kinds.items() if kind.name in ("photo", "unknown")]
    under = {}
    for path, kind in spec.kinds.items():
        candidates = [photo for photo in photos if not kind.photo or photo == spec.paths.get(kind.photo)]
        if kind.name in ("mask", "boxes") and candidates:
            under[path] = candidates
    return under
