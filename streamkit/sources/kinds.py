"""Deciding what each column holds and how its classes are numbered, and making samples agree with that."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from PIL import Image

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.annotated import settled, size_of, states_sizes
from streamkit.mds.classes import Classes, Renumbering, by_number, joined, parse_classes, renumbered
from streamkit.mds.columns import columns_in, with_columns
from streamkit.mds.index import Index
from streamkit.mds.kinds import (
    CLASS_MASK,
    LABEL,
    MASK,
    PHOTO,
    UNKNOWN,
    Kind,
    columns_of_kind,
    kinds_of_arrays,
    named_like_masks,
    named_like_targets,
    overruled,
)
from streamkit.mds.meaning import LABEL_COLUMNS, Meaning, check_renumbering, meaning_of
from streamkit.media.files import ImageFile, original_bytes
from streamkit.media.masks import looks_like_mask
from streamkit.media.pixels import open_whole

_SAMPLES_JUDGED, _VALUES_JUDGED = 256, 8
_TV_KINDS = {"Image": PHOTO, "Mask": MASK, "BoundingBoxes": Kind("boxes")}
NOTHING_SAID = Meaning({}, [])


@dataclass(frozen=True)
class Conformer:
    """Makes samples agree with a dataset's `meaning`: in their class numbers, and in which way is up."""

    meaning: Meaning
    renumbering: Renumbering
    #: Whether the samples say what size their photos were annotated at, though they have no boxes.
    has_sizes: bool = False

    @staticmethod
    def fitted(
        samples: Sequence[Any],
        asked: Meaning,
        said: Meaning = NOTHING_SAID,
        bases: Sequence[Index] = (),
        neighbours: Sequence[Index] = (),
    ) -> Conformer:
        """Decide the kinds and classes from examples, what the user `asked` and what the source `said`.

        `bases` are the datasets that are appended to, and `neighbours` the other splits.
        """
        values: dict[str, list[Any]] = {}
        for sample in _evenly_spaced(samples, _SAMPLES_JUDGED):
            for column, value in columns_in(dict(enumerate(sample)) if isinstance(sample, list) else sample):
                own = values.setdefault(column, [])
                if value is not None:
                    own.append(value)
        kinds = _guessed(values, {**said.kinds, **asked.kinds}) | dict(said.kinds)
        for column, own in values.items():
            declared = _kind_of_tv_tensor(own[0]) if own else None
            if declared:
                kinds[column] = declared
        for base in bases:
            theirs = {column: kind for column, kind in meaning_of(base).kinds.items() if kind != UNKNOWN}
            for column in columns_of_kind(theirs, "boxes"):
                _check_format(column, asked.kinds.get(column), theirs[column], ConfigError)
            kinds |= theirs
        kinds = overruled({c: kind for c, kind in kinds.items() if c in values}, asked.kinds, values)
        has_names = bool(said.classes or asked.classes)
        if not any(kind.is_numbered for kind in kinds.values()):
            kinds |= _numbered_columns(kinds, values, has_names)
        known = known_classes(bases, neighbours, asked.classes, kinds) if has_names else []
        if said.classes and asked.classes:
            unlisted = set(by_number(said.classes).values()) - set(by_number(asked.classes).values())
            if unlisted:
                raise ConfigError(
                    f"The source has the class {min(unlisted)!r}, which `classes` lacks. Add it."
                )
            known = joined(known, asked.classes)[0]
        classes, renumbering = joined(known, said.classes or asked.classes)
        meaning = Meaning(kinds, classes)
        if renumbering or (asked.classes and not meaning.numbered):
            shapes = {
                column: np.shape(own[0])
                for column, own in values.items()
                if own and kinds.get(column) == LABEL
            }
            check_renumbering(meaning, shapes, len(said.classes or asked.classes), "the samples")
        return Conformer(meaning, renumbering, states_sizes(values))

    @cached_property
    def has_work(self) -> bool:
        kinds = self.meaning.kinds.values()
        return bool(self.renumbering or self.has_sizes) or any(
            k.name in ("mask", "boxes") or k.detail == "stored" for k in kinds
        )

    def apply(self, sample: Any, label: str) -> Any:
        """The sample with its classes renumbered and its annotations upright. `label` names it in errors."""
        if not self.has_work:
            return sample
        values, kinds = dict(columns_in(sample)), self.meaning.kinds
        for column in columns_of_kind(kinds, "boxes"):
            _check_format(column, _kind_of_tv_tensor(values.get(column)), kinds[column], SampleError)
        try:
            changed = settled(values, kinds, label)
            if self.renumbering:
                for column in self.meaning.numbered:
                    changed[column] = renumbered(changed.get(column, values.get(column)), self.renumbering)
        except SampleError:
            raise
        except (OSError, ValueError, OverflowError) as error:
            raise SampleError(
                f"{label} cannot be made to fit the dataset's kinds and classes: {error}."
            ) from None
        return with_columns(sample, changed)

    def notes(self) -> list[str]:
        """What an upload prints."""
        kinds = [f"{column}={kind}" for column, kind in self.meaning.kinds.items()]
        lines = [f"Kinds: {', '.join(kinds)}. `--kind COLUMN=KIND` overrules one."] if kinds else []
        if self.renumbering:
            moved = len(self.renumbering)
            lines.append(f"{moved:,} class(es) get the numbers that the dataset has for their names.")
        return lines


def with_added_columns(
    old: Meaning, columns: Collection[str], examples: Sequence[Any], asked: Meaning
) -> Meaning:
    """A dataset's meaning once `columns` are added or replaced. A replaced label's names go with it."""
    kept = Meaning({column: kind for column, kind in old.kinds.items() if column not in columns}, old.classes)
    if old.numbered and not kept.numbered:
        kept = kept._replace(classes=[])
    if kept.numbered and joined(kept.classes, asked.classes)[1]:
        raise ConfigError(
            "A dataset has one numbering of classes, and `classes` contradicts that of "
            f"{kept.numbered[0]!r}. Number the new column alike, or leave `classes` out."
        )
    # The photos are among the columns, so that new boxes and masks can lie on them.
    photos = {column: kept.kinds[column] for column in columns_of_kind(kept.kinds, "photo")}
    replaced = {c: kind for c, kind in old.kinds.items() if c in columns and kind.name in ("photo", "mask")}
    said = Meaning({c: Kind(kind.name) for c, kind in replaced.items()} | photos, [])
    new = Conformer.fitted([*examples, dict.fromkeys([*photos, *columns])], asked, said).meaning
    classes = joined(kept.classes, asked.classes)[0] if kept.numbered else asked.classes or kept.classes
    return Meaning({**kept.kinds, **new.kinds}, classes)


def known_classes(
    bases: Sequence[Index], neighbours: Sequence[Index], given: Classes, columns: Iterable[str] = ()
) -> Classes:
    """The numbering that new samples must keep to. The `given` names stand in where a base has none."""
    known: Classes = []
    for base in bases:
        theirs = meaning_of(base).classes or given
        if not theirs and set(columns) & set(LABEL_COLUMNS) & set(base.joined.schema.names):
            raise ConfigError(
                "The dataset's labels are numbers without names, so new classes cannot be matched with them. "
                "Give the names of its numbers, in order (classes=[...], --classes), or write a new dataset."
            )
        known, moved = joined(known, theirs)
        if moved:
            raise ConfigError("The splits number their classes differently. Append to one at a time.")
    for neighbour in neighbours:
        known = joined(known, parse_classes(neighbour.metadata.get("classes")))[0]
    return known


def _evenly_spaced(values: Sequence[Any], most: int) -> Sequence[Any]:
    return values[:: math.ceil(len(values) / most) or 1]


def _kind_of_tv_tensor(value: Any) -> Kind | None:
    kind = _TV_KINDS.get(type(value).__name__)
    if not kind or not type(value).__module__.startswith("torchvision."):
        return None
    return kind._replace(detail=value.format.value.lower()) if kind.name == "boxes" else kind


def _check_format(column: str, new: Kind | None, kind: Kind, error: type[Exception]) -> None:
    if new and new.detail not in ("", kind.detail):
        raise error(
            f"The column {column!r} holds boxes as {kind.detail}, but these are {new.detail}. Convert them, "
            "as torchvision's `box_convert` does."
        )


def _numbered_columns(
    kinds: Mapping[str, Kind], columns: Mapping[str, Sequence[Any]], has_names: bool
) -> dict[str, Kind]:
    """Choose the columns that hold class numbers, where nobody has named them."""
    free = {column.rpartition(".")[2]: column for column in columns if column not in kinds}
    labels = [free[name] for name in LABEL_COLUMNS if name in free]
    if labels and (has_names or columns_of_kind(kinds, "boxes")):
        return {labels[0]: LABEL}
    if not has_names:
        return {}
    masks = columns_of_kind(kinds, "mask")
    if masks:
        return dict.fromkeys(masks, CLASS_MASK)
    numbers = [c for c in free.values() if columns[c] and isinstance(columns[c][0], int | np.integer)]
    return {numbers[0]: LABEL} if len(numbers) == 1 else {}


def _guessed(values: Mapping[str, Sequence[Any]], decided: Mapping[str, Kind]) -> dict[str, Kind]:
    """Guess each column's kind from its values.

    Images are masks if their pixels could be a mask's, and they are named like one or lie beside a photo.
    """
    images = {}
    for column, own in values.items():
        held = [item for value in own for item in (value[:1] if isinstance(value, list) else [value])]
        if held and isinstance(held[0], ImageFile | Image.Image):
            images[column] = _evenly_spaced(held, _VALUES_JUDGED)
    named, targets = named_like_masks(images), named_like_targets(images)
    is_flat = {
        c: c not in decided and _mostly(partial(_is_flat, c in named), own) for c, own in images.items()
    }
    masks = [column for column in (*named, *targets) if is_flat[column]]
    if not masks and not all(is_flat.values()):
        masks = [column for column in images if is_flat[column] and _mostly(_has_few_values, images[column])]
    kinds = {column: Kind("photo", "flat" if is_flat[column] else "") for column in images}
    kinds |= dict.fromkeys(masks, MASK)
    arrays = {
        c: (tuple(own[0].shape), str(own[0].dtype))
        for c, own in values.items()
        if own and hasattr(own[0], "dtype")
    }
    sizes = [size_of(own[0]) for own in images.values()] if arrays else []
    planes = [size[::-1] for size in sizes if size]
    return kinds | dict(kinds_of_arrays(arrays, planes))


def _is_flat(is_named: bool, image: Any) -> bool:
    """Whether it could be a mask. One that Pillow cannot hold is None."""
    if is_named:
        return image is None or len(image.getbands()) == 1 or looks_like_mask(image)
    return image.format not in ("JPEG", "MPO") and looks_like_mask(image)


def _has_few_values(image: Image.Image) -> bool:
    """A drawing is flat too, but has many shades at its edges. A blank image shows nothing."""
    return len(image.getbands()) == 1 or len(image.getcolors(256) or ()) > 1


def _mostly(test: Callable[[Any], bool], images: Sequence[ImageFile | Image.Image]) -> bool:
    votes = []
    for value in images:
        with suppress(Exception):  # a bad file is refused by name when its turn comes
            data = value.data if isinstance(value, ImageFile) else original_bytes(value)
            votes.append(test(open_whole(data) if data else value))  # the caller's own is left unloaded
    return 2 * sum(votes) >= max(len(votes), 1)
