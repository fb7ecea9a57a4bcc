"""What a dataset's columns mean: their kinds, and the names of its classes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from streamkit.errors import ConfigError, DataError
from streamkit.mds.annotated import states_sizes
from streamkit.mds.classes import Classes, parse_classes
from streamkit.mds.index import Index
from streamkit.mds.kinds import (
    CLASS_MASK,
    DETECTION,
    LABEL,
    MASK,
    PHOTO,
    UNKNOWN,
    UNSETTLED,
    Kind,
    Kinds,
    columns_of_kind,
    kinds_of_arrays,
    named_like_masks,
    named_like_targets,
    overruled,
    parse_kinds,
)

#: A folder's class is in `label_` where its files have a `label` of their own.
LABEL_COLUMNS = ("label_", "label", "labels")


class Meaning(NamedTuple):
    """The kinds of a dataset's columns and the names of its classes, as the index keeps them."""

    kinds: Kinds
    classes: Classes

    @staticmethod
    def parse(kinds: Any, classes: Any) -> Meaning:
        """Check and parse a writer's arguments `kinds` and `classes`."""
        return Meaning(parse_kinds(kinds), parse_classes(classes))

    @property
    def is_coco(self) -> bool:
        """Whether `annotations` and `info`, if there are any, are as COCO, Pascal VOC and YOLO give them."""
        return self.kinds.get("boxes") == DETECTION["boxes"]

    @property
    def numbered(self) -> list[str]:
        """The columns that hold the numbers of classes."""
        columns = [column for column, kind in self.kinds.items() if kind.is_numbered]
        return [*columns, "annotations"] if columns and self.is_coco else columns

    @property
    def notes(self) -> dict[str, Any]:
        """The entries that the index's metadata gets."""
        kinds = {column: str(kind) for column, kind in self.kinds.items() if kind != UNKNOWN}
        classes = self.classes
        if isinstance(classes, dict):
            classes = {str(number): name for number, name in classes.items()}
        notes = {"kinds": kinds, "classes": classes}
        return {name: note for name, note in notes.items() if note}


def check_renumbering(meaning: Meaning, shapes: Mapping[str, Any], count: int, whose: str) -> None:
    """Refuses labels that cannot be given other numbers. They were made for `count` classes."""
    if not meaning.numbered:
        raise ConfigError(
            f"No column of {whose} is known to hold the numbers of its classes. Name it, as in "
            "kinds={'y': 'label'} or `--kind y=label`."
        )
    if columns_of_kind(meaning.kinds, "boxes"):  # there is a label for each box, however many
        return
    for column in columns_of_kind(meaning.kinds, "label"):
        if shapes.get(column) == (count,):
            raise ConfigError(
                f"{column!r} of {whose} has a value for each class, and the classes are in another order "
                "than the dataset's. Write it with the dataset's `classes`, in their order."
            )


def meaning_of(index: Index, given: Kinds | None = None) -> Meaning:
    """A dataset's kinds and classes, stored or guessed. The kinds that are `given` overrule those."""
    index, classes = index.joined, parse_classes(index.metadata.get("classes"))
    try:
        stored = parse_kinds(index.metadata.get("kinds"))
    except ConfigError as error:
        raise DataError(f"The dataset's index is from a later streamkit; upgrade. {error}") from None
    encodings = {name: column.encoding for name, column in index.schema.root.column_types().items()}
    images = {
        column: name for column, name in encodings.items() if name.endswith(("jpeg", "png", "pil", "]"))
    }
    kinds = dict.fromkeys(images, UNKNOWN) | (stored or _guess_kinds(index, encodings, images, classes))
    return Meaning(overruled(kinds, given or {}, encodings), classes)


def _guess_kinds(
    index: Index, encodings: dict[str, str], images: dict[str, str], classes: Classes
) -> dict[str, Kind]:
    """Guess the kinds of a dataset whose writer stored none. `images` is a part of `encodings`."""
    columns = index.schema.names
    # A target that is stored without loss beside JPEGs is a mask.
    targets = named_like_targets(images) if "jpeg" in images.values() else []
    masks = [column for column in (*named_like_masks(images), *targets) if images[column] != "jpeg"]
    others = [column for column in images if column not in masks]
    photos = [column for column in others if images[column] == "jpeg" or len(others) == 1]
    kinds = dict.fromkeys(photos, PHOTO) | dict.fromkeys(masks, MASK)
    kinds |= kinds_of_arrays(
        {c: (shape, encodings[c]) for c, shape in (index.shapes or {}).items() if shape}, ()
    )
    labels = [column for column in LABEL_COLUMNS if column in columns]
    if {*DETECTION, "annotations", "info"} <= set(columns):
        kinds |= DETECTION
        if "difficult" in columns and "mask" in masks:  # Pascal VOC
            kinds["mask"] = CLASS_MASK
    elif classes and labels:
        kinds[labels[0]] = LABEL
    elif classes:
        kinds |= dict.fromkeys(masks, CLASS_MASK)
    if masks or "boxes" in kinds or states_sizes(columns):
        kinds |= dict.fromkeys(columns_of_kind(kinds, "photo"), UNSETTLED)
    return kinds
