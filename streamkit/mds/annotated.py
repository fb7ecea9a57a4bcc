"""Which way up a photo was annotated. One that was annotated as it is stored loses its orientation tag."""

from collections.abc import Collection, Mapping
from typing import Any

from PIL import Image

from streamkit.errors import SampleError
from streamkit.mds.columns import unwrapped
from streamkit.mds.decoder import Decoder
from streamkit.mds.kinds import Kinds, columns_of_kind, named_like_places, plane_of
from streamkit.media.files import ImageFile, file_of, untagged
from streamkit.media.orientation import orientation_of
from streamkit.media.size import image_size
from streamkit.quoting import flag
from streamkit.stores.store import Buffer

#: Width and height.
Size = tuple[int, int]
_HEADER = 4096  # bytes


def size_of(value: Any) -> Size | None:
    """The upright size of an image, an image file or an array of pixels. None for any other value."""
    value = _as_file_if_tagged(value)
    if isinstance(value, ImageFile):
        size = image_size(value.data, 0, len(value.data))
        return size if min(size) > 0 else None
    if isinstance(value, Image.Image):
        return value.size
    shape: tuple[int, ...] = getattr(value, "shape", ())
    if len(shape) < 2:
        return None
    height, width = plane_of(shape)
    return width, height


def states_sizes(columns: Collection[str]) -> bool:
    """Whether a table has coordinates in its photos, and the `width` and `height` they refer to."""
    return {"width", "height"} <= set(columns) and bool(named_like_places(columns))


def _as_file_if_tagged(value: Any) -> Any:
    is_tagged = isinstance(value, Image.Image) and orientation_of(value) != 1
    return ImageFile(file_of(value, lossy=False)) if is_tagged else value


def _untagged(value: Any) -> Any:
    value = _as_file_if_tagged(value)
    return ImageFile(untagged(value.data)) if isinstance(value, ImageFile) and size_of(value) else value


def _stated_size(values: Mapping[str, Any], kinds: Kinds, photo: str) -> Size | None:
    """The size that a photo's boxes, or COCO's `info`, say that it has."""
    for column, kind in kinds.items():
        boxes = values.get(column)
        if kind.photo != photo or boxes is None:
            continue
        canvas = getattr(boxes, "canvas_size", None)
        if canvas:
            return canvas[1], canvas[0]
        info, annotations = unwrapped(values.get("info")), unwrapped(values.get("annotations"))
        if not isinstance(info, Mapping):
            info = {side: values.get(f"info.{side}") for side in ("width", "height")}
        sides = [str(info.get(side)).strip().removesuffix(".0") for side in ("width", "height")]
        if isinstance(annotations, list) and len(boxes) and all(s.isdecimal() and int(s) for s in sides):
            return int(sides[0]), int(sides[1])
    return None


def settled(values: Mapping[str, Any], kinds: Kinds, label: str) -> dict[str, Any]:
    """By column, a sample's images that were annotated as stored, with their orientation tags removed.

    With a `label` for the message, it refuses boxes and masks that were drawn on an image of another size.
    """
    photos, masks = columns_of_kind(kinds, "photo"), columns_of_kind(kinds, "mask")
    changed = {column: _untagged(values.get(column)) for column in photos if kinds[column].detail == "stored"}
    size_in_table = states_sizes(values) and (values["width"], values["height"])
    for photo in photos:
        stated, value = _stated_size(values, kinds, photo), changed.get(photo, values.get(photo))
        size = size_of(value) if stated or masks or size_in_table else None
        if not size:
            continue
        swapped = size[1], size[0]
        sideways_masks = [mask for mask in masks if size_of(values.get(mask)) == swapped != size]
        # A mask that fits once its own tag is gone was only saved with its photo's.
        is_as_stored = size_in_table == swapped or any(
            size_of(_untagged(values[mask])) == swapped for mask in sideways_masks
        )
        drawn_on = stated or (swapped if is_as_stored else size)
        if drawn_on != size:
            as_stored = _untagged(value)
            if size_of(as_stored) == drawn_on:
                changed[photo], size = as_stored, drawn_on
        if label and stated and stated != size:
            raise SampleError(
                f"{label} has an image of {size[0]}x{size[1]}, but was annotated as {stated[0]}x{stated[1]}. "
                "Scale the image to that size, or the boxes and the stated size to the image's."
            )
        for mask in masks:
            if size_of(values.get(mask)) == (size[1], size[0]) != size:
                changed[mask] = _untagged(values[mask])
            width, height = size_of(changed.get(mask, values.get(mask))) or size
            is_its_mask = len(photos) == 1 and isinstance(values.get(mask), ImageFile | Image.Image)
            # A mask may be stored smaller than its photo, as a map of depths often is.
            if label and is_its_mask and abs(width * size[1] / size[0] - height) > 1 + height / 50:
                raise SampleError(
                    f"{label} has an image of {size[0]}x{size[1]}, and in {mask!r} a mask of "
                    f"{width}x{height}. Give them one size; or, if that does not lie on the image, add "
                    f"`{flag('--kind', f'{mask}=none')}`."
                )
    return {column: value for column, value in changed.items() if column in values}


def may_be_tagged(parts: Mapping[str, Buffer], kinds: Kinds) -> bool:
    """Whether a stored sample has a photo of an earlier release, with EXIF data in its header."""
    photos = (column for column, kind in kinds.items() if kind.detail == "unsettled")
    return any(b"exif" in bytes(parts.get(photo, b"")[:_HEADER]).lower() for photo in photos)


def settled_files(
    decoder: Decoder, kinds: Kinds, parts: Mapping[str, Buffer], nulls: Collection[str]
) -> dict[str, bytes]:
    """Apply `settled` to a stored sample, whose columns are `parts`, and return the changed files."""
    names = {*kinds, "annotations", "info", "width", "height", *named_like_places(decoder.schema.names)}
    evidence = Decoder(
        decoder.schema, [name for name in decoder.schema.names if name in names], as_files=True
    )
    return {column: file.data for column, file in settled(evidence.build(parts, nulls), kinds, "").items()}
