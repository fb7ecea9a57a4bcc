"""What a column holds: photos, masks, boxes or labels."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from streamkit.errors import ConfigError

_SPELLING = re.compile(
    r"photo(:stored|:unsettled|:flat)?|mask(:classes)?|boxes(:(xywhr?|xyxy|cxcywhr?|xyxyxyxy)(:.+)?)?|label|none"
)
_MASK_NAME = re.compile(
    r"mask(?!ed)|label(?!l?ed)|annot(?!ated)|seg|panoptic|instance|trimap|depth|disparity", re.IGNORECASE
)
_PHOTO_NAME = re.compile(r"image|img|photo|rgb", re.IGNORECASE)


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
CLASS_MASK = Kind("mask", "classes")
#: The columns of COCO, Pascal VOC and YOLO.
DETECTION = {"image": PHOTO, "boxes": Kind("boxes", "xywh", "image"), "labels": LABEL}


def parse_kinds(kinds: Any) -> dict[str, Kind]:
    """The argument `kinds`."""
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
    """Of some columns of images. Where all have such a name, `seg_images` is the photo of `seg_masks`."""
    named = list(filter(_MASK_NAME.search, columns))
    return named if len(named) < len(columns) else [name for name in named if not _PHOTO_NAME.search(name)]


def kinds_of_arrays(shapes: Mapping[str, tuple[int, ...]], sizes: Collection[tuple[int, ...]]) -> Kinds:
    """An array that is named like a mask is one, if it has the height and width of an image or an array.

    `sizes` are those of the images. An array that it lies on is its photo.
    """
    planes = {column: shape for column, shape in shapes.items() if len(shape) in (2, 3)}
    named, kinds = list(filter(_MASK_NAME.search, planes)), dict[str, Kind]()
    for column in named:
        size = planes[column][-2:]
        beside = [c for c, shape in planes.items() if size in (shape[-2:], shape[:2]) and c not in named]
        if beside or size in sizes:
            kinds |= dict.fromkeys(filter(_PHOTO_NAME.search, beside), PHOTO) | {column: MASK}
    return kinds
