"""What a column holds: photos, masks, boxes or labels."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from streamkit.errors import ConfigError

_SPELLING = re.compile(
    r"photo(:stored|:unsettled|:flat)?|mask(:classes)?|boxes(:(xywhr?|xyxy|cxcywhr?|xyxyxyxy)(:.+)?)?|label|none"
)
_MASK_NAME = re.compile(
    r"(?<!attention_)mask(?!ed)|annot(?!ated)|seg|panoptic|instance|trimap|depth|disparity", re.IGNORECASE
)
#: What a model is to give: as often a clean photo as a mask.
_TARGET_NAME = re.compile(r"label(?!l?ed)|target|(?<![a-z])gt(?![a-z])", re.IGNORECASE)
_PHOTO_NAME = re.compile(r"image|img|photo|rgb", re.IGNORECASE)
_PLACE_WORD = re.compile(
    r"[xy](min|max|\d)|b?box(es)?|bndbox|(key)?points?|polygons?|landmarks?|joints|segmentation|top|bottom"
)
_MOST_BANDS = 4


class Kind(NamedTuple):
    """A column's kind. Users and the index spell it with colons, as in `boxes:xyxy:image`."""

    #: "photo", "mask", "boxes", "label" or "none"; or "unknown", for images of which no writer has said.
    name: str
    #: For boxes, their format. A mask of "classes" holds class numbers, as a label does. A "stored" photo is
    #: never turned upright, an "unsettled" one was written before anybody asked how it was annotated, and a
    #: "flat" one has so few colours that an upload does not blend them.
    detail: str = ""
    #: For boxes, the column that they lie on.
    photo: str = ""

    def __str__(self) -> str:
        return ":".join(self).rstrip(":")

    @property
    def is_numbered(self) -> bool:
        """Whether its values are the numbers of the dataset's classes."""
        return self.name == "label" or self.detail == "classes"

    @property
    def keeps_indices(self) -> bool:
        """Whether a palette image means its numbers, and not its colours."""
        return self.name in ("mask", "unknown")


#: By column.
Kinds = Mapping[str, Kind]

PHOTO, MASK, LABEL, UNKNOWN = Kind("photo"), Kind("mask"), Kind("label"), Kind("unknown")
CLASS_MASK, UNSETTLED = Kind("mask", "classes"), Kind("photo", "unsettled")
#: The columns of COCO, Pascal VOC and YOLO.
DETECTION = {"image": PHOTO, "boxes": Kind("boxes", "xywh", "image"), "labels": LABEL}


def parse_kinds(kinds: Any) -> dict[str, Kind]:
    """Check the argument `kinds`, and parse each column's kind."""
    if not isinstance(kinds, Mapping | None):
        raise ConfigError(f"kinds={kinds!r} is not understood. Give a dict, as in {{'gt': 'mask'}}.")
    parsed = {}
    for column, text in (kinds or {}).items():
        name, detail, photo = [*str(text).strip().split(":", 2), "", ""][:3]
        kind = Kind(name.lower(), detail.lower(), photo)
        if not _SPELLING.fullmatch(str(kind)):
            raise ConfigError(
                f"The kind {text!r} of {column!r} is not known. Use photo, photo:stored, mask, mask:classes, "
                "label, none, or boxes with their format: boxes:xywh, boxes:xyxy or boxes:cxcywh."
            )
        parsed[str(column)] = kind  # a tuple's columns are numbers
    return parsed


def columns_of_kind(kinds: Kinds, name: str) -> list[str]:
    return [column for column, kind in kinds.items() if kind.name == name]


def overruled(kinds: Kinds, given: Kinds, columns: Collection[str]) -> dict[str, Kind]:
    """`kinds`, with those that the user has `given`, and with a format and a photo for all boxes."""
    result = dict(kinds)
    for column, kind in given.items():
        if column not in columns:
            raise ConfigError(
                f"`kinds` names {column!r}, which is not among {', '.join(map(repr, columns))}."
            )
        if kind != Kind(result.get(column, UNKNOWN).name):  # or it would lose the details that are known
            result[column] = kind
    photos = columns_of_kind(result, "photo")
    for column in columns_of_kind(result, "boxes"):
        _, form, photo = result[column]
        photo = photo or (photos[0] if photos else "")
        if photo and photo not in columns:
            raise ConfigError(f"The boxes {column!r} cannot lie on {photo!r}: there is no such column.")
        result[column] = Kind("boxes", form or "xywh", photo)
    return result


def named_like_masks(columns: Collection[str]) -> list[str]:
    """The image columns whose names suggest masks.

    Where all have such a name, `seg_images` is the photo of `seg_masks`.
    """
    named = list(filter(_MASK_NAME.search, columns))
    return named if len(named) < len(columns) else [name for name in named if not _PHOTO_NAME.search(name)]


def named_like_targets(columns: Collection[str]) -> list[str]:
    """The image columns whose names suggest a model's target, if there are several images."""
    return list(filter(_TARGET_NAME.search, columns)) if len(columns) > 1 else []


def named_like_places(names: Collection[str]) -> list[str]:
    """The columns or keys that are likely to count pixels, such as `bbox`, or `eye_x` beside `eye_y`."""
    words = {
        name: [word.lower() for word in re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*", name)] for name in names
    }
    with_y = [own for own in words.values() if "y" in own]
    return [
        name
        for name, own in words.items()
        if any(map(_PLACE_WORD.fullmatch, own))
        or ("x" in own and ["y" if word == "x" else word for word in own] in with_y)
    ]


def has_bands_last(shape: Sequence[int]) -> bool:
    """Whether an array of pixels is laid out as (height, width, bands)."""
    return len(shape) == 3 and shape[2] <= _MOST_BANDS < shape[0]


def plane_of(shape: Sequence[int]) -> Sequence[int]:
    """The height and width of an array of pixels."""
    return shape[:2] if has_bands_last(shape) else shape[-2:]


def kinds_of_arrays(
    arrays: Mapping[str, tuple[Sequence[int], str]], planes: Collection[Sequence[int]]
) -> Kinds:
    """Guess which arrays are masks, and which are their photos.

    An array that is named like a mask is one, if it has the height and width of an image or of another
    array. `arrays` has their shapes and dtypes, and `planes` the images' heights and widths.
    """
    pixels = {column: plane_of(shape) for column, (shape, _) in arrays.items() if len(shape) in (2, 3)}
    whole = [column for column in filter(_TARGET_NAME.search, pixels) if "float" not in arrays[column][1]]
    named, kinds = [*filter(_MASK_NAME.search, pixels), *whole], dict[str, Kind]()
    for column in named:
        # No photo has 64-bit integers, but a batch of tokens does.
        beside = [
            c
            for c in pixels
            if pixels[c] == pixels[column] and c not in named and "int64" not in arrays[c][1]
        ]
        if beside or pixels[column] in planes:
            kinds |= dict.fromkeys(() if planes else beside, PHOTO) | {column: MASK}
    return kinds
