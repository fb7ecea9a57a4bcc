"""Which way up a photo was annotated. One that was annotated as it is stored loses its orientation tag."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from streamkit.errors import SampleError
from streamkit.mds.arrays import is_tensor
from streamkit.mds.kinds import Kinds, columns_of_kind
from streamkit.media.files import ImageFile, file_of, untagged
from streamkit.media.orientation import orientation_of
from streamkit.media.size import image_size

#: Width and height.
Size = tuple[int, int]


def size_of(value: Any) -> Size | None:
    """Of an image or an array, as a reader will get it."""
    if isinstance(value := _as_file_if_tagged(value), ImageFile):
        size = image_size(value.data, 0, len(value.data))
        return size if min(size) > 0 else None
    if isinstance(value, Image.Image):
        return value.size
    shape: tuple[int, ...] = getattr(value, "shape", ())
    if len(shape) < 2:
        return None
    bands_last = len(shape) == 3 and shape[2] <= 4 and not is_tensor(value)
    return (shape[1], shape[0]) if bands_last else (shape[-1], shape[-2])


def _as_file_if_tagged(value: Any) -> Any:
    is_tagged = isinstance(value, Image.Image) and orientation_of(value) != 1
    return ImageFile(file_of(value, lossy=False)) if is_tagged else value


def _untagged(value: Any) -> Any:
    value = _as_file_if_tagged(value)
    return ImageFile(untagged(value.data)) if isinstance(value, ImageFile) and size_of(value) else value


def _stated_size(values: Mapping[str, Any], kinds: Kinds, photo: str) -> Size | None:
    """The size that a photo's boxes, or COCO's `info`, say that it has."""
    for column, kind in kinds.items():
        if kind.photo != photo or (boxes := values.get(column)) is None:
            continue
        if canvas := getattr(boxes, "canvas_size", None):
            return canvas[1], canvas[0]
        info, annotations = (getattr(values.get(n), "value", values.get(n)) for n in ("info", "annotations"))
        info = (
            info if isinstance(info, Mapping) else {s: values.get(f"info.{s}") for s in ("width", "height")}
        )
        sides = [str(info.get(side)).strip().removesuffix(".0") for side in ("width", "height")]
        if isinstance(annotations, list) and len(boxes) and all(s.isdecimal() and int(s) for s in sides):
            return int(sides[0]), int(sides[1])
    return None


def settled(values: Mapping[str, Any], kinds: Kinds, label: str) -> dict[str, Any]:
    """Those of a sample's images, by column, that must not be turned. Refuses boxes for another size."""
    photos, masks = columns_of_kind(kinds, "photo"), columns_of_kind(kinds, "mask")
    changed = {column: _untagged(values.get(column)) for column in photos if kinds[column].detail == "stored"}
    for photo in photos:
        stated, value = _stated_size(values, kinds, photo), changed.get(photo, values.get(photo))
        if not (stated or masks) or not (size := size_of(value)):
            continue
        swapped = size[1], size[0]
        crosswise = [mask for mask in masks if size_of(values.get(mask)) == swapped != size]
        # A mask that fits once its own tag is gone was only saved with its photo's.
        is_as_stored = any(size_of(_untagged(values[mask])) == swapped for mask in crosswise)
        drawn_on = stated or (swapped if is_as_stored else size)
        if drawn_on != size and size_of(as_stored := _untagged(value)) == drawn_on:
            changed[photo], size = as_stored, drawn_on
        if stated and stated != size:
            raise SampleError(
                f"{label} has an image of {size[0]}x{size[1]}, but was annotated as {stated[0]}x{stated[1]}. "
                "Scale the image to that size, or the boxes and the stated size to the image's."
            )
        for mask in masks:
            if size_of(values.get(mask)) == (size[1], size[0]) != size:
                changed[mask] = _untagged(values[mask])
    return {column: value for column, value in changed.items() if column in values}
