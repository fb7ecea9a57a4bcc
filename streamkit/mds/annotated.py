"""Which way up a photo was annotated. One that was annotated as it is stored loses its orientation tag."""

from collections.abc import Collection, Mapping
from typing import Any

from PIL import Image

from streamkit.errors import SampleError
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
    """Of an image or an array, as a reader will get it."""
    if isinstance(value := _as_file_if_tagged(value), ImageFile):
        size = image_size(value.data, 0, len(value.data))
        return size if min(size) > 0 else None
    if isinstance(value, Image.Image):
        return value.size
    shape: tuple[int, ...] = getattr(value, "shape", ())
    return (plane_of(shape)[1], plane_of(shape)[0]) if len(shape) > 1 else None


def states_sizes(columns: Collection[str]) -> bool:
    """Whether they are those of a table with places in its photos, and with the size that those count in."""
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
    """Those of a sample's images, by column, that must not be turned.

    With a `label` for the message, it refuses boxes and masks that were drawn on an image of another size.
    """
    photos, masks = columns_of_kind(kinds, "photo"), columns_of_kind(kinds, "mask")
    changed = {column: _untagged(values.get(column)) for column in photos if kinds[column].detail == "stored"}
    in_a_table = states_sizes(values) and (values["width"], values["height"])
    for photo in photos:
        stated, value = _stated_size(values, kinds, photo), changed.get(photo, values.get(photo))
        if not (stated or masks or in_a_table) or not (size := size_of(value)):
            continue
        swapped = size[1], size[0]
        crosswise = [mask for mask in masks if size_of(values.get(mask)) == swapped != size]
        # A mask that fits once its own tag is gone was only saved with its photo's.
        is_as_stored = in_a_table == swapped or any(
            size_of(_untagged(values[mask])) == swapped for mask in crosswise
        )
        drawn_on = stated or (swapped if is_as_stored else size)
        if drawn_on != size and size_of(as_stored := _untagged(value)) == drawn_on:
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
    """`settled`, for such a sample. `parts` has all of its columns."""
    names = {*kinds, "annotations", "info", "width", "height", *named_like_places(decoder.schema.names)}
    witnesses = Decoder(
        decoder.schema, [name for name in decoder.schema.names if name in names], as_files=True
    )
    return {column: file.data for column, file in settled(witnesses.build(parts, nulls), kinds, "").items()}
