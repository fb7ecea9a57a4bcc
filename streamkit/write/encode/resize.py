"""Shrinking a column's images once, at upload: photos smoothly, and masks without inventing a class."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.annotated import Size, size_of
from streamkit.mds.codecs.arrays import is_tensor, to_tensor
from streamkit.mds.columns import columns_in, unwrapped, with_columns
from streamkit.mds.index import Index
from streamkit.mds.kinds import PHOTO, Kinds, columns_of_kind, named_like_places
from streamkit.mds.meaning import Meaning
from streamkit.media import jpeg
from streamkit.media.files import ImageFile, is_one_frame, original_bytes
from streamkit.media.orientation import SIDEWAYS, orientation_of
from streamkit.media.pixels import open_image
from streamkit.quoting import flag
from streamkit.sources.base import cause_of
from streamkit.write.encode.coco_scaling import nearest_pixels, scaled_annotations

_JPEG_QUALITY = 92  # 90 loses more than the benchmark allows, and 95 is a third larger and slower to decode
_SAMPLES_JUDGED = 8


class ResizeRule(NamedTuple):
    """A column's shorter side, and whether it holds a `photo` or a `mask`. That is "" until it is known."""

    side: int
    kind: str

    def __str__(self) -> str:
        return f"{self.side}:{self.kind}" if self.kind else str(self.side)


def parse_resize(resize: Mapping[str, int | str] | None) -> dict[str, ResizeRule]:
    if resize is not None and not isinstance(resize, Mapping):
        raise ConfigError(f"resize={resize!r} is not understood. Give a dict, as in {{'image': 256}}.")
    rules = {}
    for column, size in (resize or {}).items():
        match = re.fullmatch(r"([1-9]\d{0,8})(?::(photo|mask))?", str(size).strip())
        if not match:
            raise ConfigError(
                f"Cannot resize {column!r} to {size!r}. Give the shorter side in pixels, such as 256; the "
                "other side follows. 256:mask or 256:photo also says what the column holds."
            )
        rules[str(column)] = ResizeRule(int(match[1]), match[2] or "")  # a tuple's columns are numbers
    return rules


def with_stored_kinds(asked: Mapping[str, ResizeRule], base: Index) -> dict[str, ResizeRule]:
    """`asked`, with a column's kind as the dataset that is appended to has it."""
    earlier = parse_resize(base.metadata.get("resize"))
    return {c: rule._replace(kind=rule.kind or earlier.get(c, rule).kind) for c, rule in asked.items()}


@dataclass(frozen=True)
class Resizer:
    """Shrinks some columns of each sample, and with a photo the masks, boxes and arrays that lie on it."""

    rules: Mapping[str, ResizeRule]
    meaning: Meaning

    @staticmethod
    def fitted(
        asked: Mapping[str, ResizeRule], samples: Sequence[Any], meaning: Meaning, given: Kinds
    ) -> "Resizer":
        """Check the rules that were `asked` against some `samples`, and decide each column's kind.

        Refuses a column that may belong to a photo and cannot follow it, unless its kind is `given`.
        """
        if not asked or not samples:
            return Resizer({}, meaning)
        rows, rules = [dict(columns_in(sample)) for sample in samples], {}
        images = list(dict.fromkeys(c for row in rows for c, value in row.items() if _is_image(value)))
        for column, rule in sorted(asked.items()):
            if column not in images:
                raise ConfigError(
                    f"Cannot resize {column!r}: the columns that hold images are "
                    f"{', '.join(images) or 'none'}. Name one of those. Arrays follow their photo, and bytes "
                    "are not resized."
                )
            kind = meaning.kinds.get(column, PHOTO)
            rules[column] = rule._replace(
                kind=rule.kind or ("mask" if kind.name == "mask" or kind.detail == "flat" else "photo")
            )
        resizer = Resizer(rules, meaning)
        for row in rows[:: -(-len(rows) // _SAMPLES_JUDGED)]:
            resizer._check_nothing_is_left_behind(row, given)
        return resizer

    def _check_nothing_is_left_behind(self, row: Mapping[str, Any], given: Kinds) -> None:
        kinds, scaled = self.meaning.kinds, ("annotations", "info") if self.meaning.is_coco else ()
        places = named_like_places(row)
        for column, (before, _) in self._changes(row).items():
            for other in sorted(row.keys() - self.rules.keys() - given.keys() - {*scaled}):
                value = unwrapped(row[other])
                if other in columns_of_kind(kinds, "photo") and size_of(value) == before:
                    both = flag("--resize", f"{other}={self.rules[column].side}")
                    raise ConfigError(
                        f"{other} has the size of {column}, so their pixels may belong together. To shrink "
                        f"both, add `{both}`; to leave it as it is, `{flag('--kind', f'{other}=photo')}`."
                    )
                keys = re.findall(r"'(\w+)':", repr(value)) if isinstance(value, list | dict) else ()
                if other not in kinds and (other in places or named_like_places(keys)):
                    boxes, neither = (flag("--kind", f"{other}={kind}") for kind in ("boxes:xyxy", "none"))
                    raise ConfigError(
                        f"{other} may hold places in {column}, which `--resize` would leave behind. If each "
                        f"row of it is a box, add `{boxes}` or `boxes:xywh`; if it does not count pixels, "
                        f"`{neither}`. Otherwise leave out `--resize`."
                    )

    @property
    def _followers(self) -> list[str]:
        """The masks and boxes that have no rule of their own, and shrink with their photo."""
        kinds = self.meaning.kinds
        if not self.rules.keys() & columns_of_kind(kinds, "photo"):
            return []
        return [c for c in kinds if kinds[c].name in ("mask", "boxes") and c not in self.rules]

    @property
    def recorded(self) -> dict[str, str]:
        """The rules as the index's metadata records them."""
        masks = [column for column in self._followers if self.meaning.kinds[column].name == "mask"]
        rules = {mask: ResizeRule(min(self.rules.values()).side, "mask") for mask in masks} | dict(self.rules)
        return {column: str(rule) for column, rule in rules.items()}

    def check_append(self, base: Index, url: str) -> None:
        """Refuse to append to a dataset that was resized in another way."""
        theirs = base.metadata.get("resize", {})
        compared = (theirs.keys() | self.rules.keys()) - set(self._followers)
        if any(theirs.get(column) != self.recorded.get(column) for column in compared):
            flags = " ".join(flag("--resize", f"{column}={rule}") for column, rule in theirs.items())
            raise ConfigError(
                f"{url} was written with {flags or 'no --resize'}. Append with the same, or write a new "
                "dataset."
            )

    def notes(self) -> list[str]:
        lines = []
        for column, (side, kind) in self.rules.items():
            other = "photo" if kind == "mask" else "mask"
            how = "as a mask, which keeps its values" if kind == "mask" else "as a photo, which blends pixels"
            lines.append(
                f"{column} is shrunk to a shorter side of {side} {how} (if not, say {column}={side}:{other})."
            )
        if self._followers:
            lines.append(f"With it go {', '.join(self._followers)}.")
        return lines

    def _changes(self, values: Mapping[str, Any]) -> dict[str, tuple[Size, Size]]:
        """The upright size before and after, of each image that is too large."""
        sizes = {column: size_of(values[column]) for column in self.rules if _is_image(values.get(column))}
        return {
            column: (size, _shrunk_size(size, self.rules[column].side))
            for column, size in sizes.items()
            if size and min(size) > self.rules[column].side
        }

    def apply(self, sample: Any, label: str) -> Any:
        """`sample` with its large images shrunk. Those that are small enough stay as they are."""
        values, shrunk = dict(columns_in(sample)) if self.rules else {}, {}
        photos = columns_of_kind(self.meaning.kinds, "photo")
        for column, (before, after) in self._changes(values).items():
            other = column
            try:
                shrunk[column] = _shrink(values[column], after, self.rules[column].kind)
                for other in values.keys() - self.rules.keys():
                    if column in photos and values[other] is not None and other not in photos:
                        shrunk |= self._following(other, values[other], column, before, after)
            except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
                raise SampleError(f"{label} cannot be resized: {other!r}: {cause_of(error)}.") from None
            if self.meaning.is_coco and column == "image" and values.get("annotations") is not None:
                shrunk |= scaled_annotations(sample, before, after, label)
        return with_columns(sample, shrunk)

    def _following(self, column: str, value: Any, photo: str, before: Size, after: Size) -> dict[str, Any]:
        """A column's new value, if it lies on the photo."""
        kind, factors = self.meaning.kinds.get(column, PHOTO), np.divide(after, before)
        is_only_photo = len(columns_of_kind(self.meaning.kinds, "photo")) == 1
        if kind.name == "boxes" and kind.photo == photo:
            return {column: _like(value, _scaled_boxes(_as_array(value), factors))}
        if kind.name == "mask" and isinstance(value, list):
            return {column: [self._following(column, v, photo, before, after).get(column, v) for v in value]}
        if kind.name == "mask" and _is_image(value):
            size = size_of(value) or before
            width, height = np.rint(size * factors).clip(1).astype(int).tolist()
            return (
                {column: _shrink(value, (width, height), "mask")} if size == before or is_only_photo else {}
            )
        shape = tuple(getattr(value, "shape", ())) if kind.name != "none" else ()
        axes = [axis for axis in range(len(shape) - 1) if shape[axis : axis + 2] == before[::-1]]
        if not axes:
            return {}
        rows = _as_array(value).take(nearest_pixels(before[1], factors[1]), axes[0])
        return {column: _like(value, rows.take(nearest_pixels(before[0], factors[0]), axes[0] + 1))}


def _is_image(value: Any) -> bool:
    return isinstance(value, ImageFile | Image.Image)


def _as_array(value: Any) -> np.ndarray:
    return np.asarray(value.numpy(force=True) if is_tensor(value) else unwrapped(value))


def _like(value: Any, array: np.ndarray) -> Any:
    """`array` in the type of `value`. Whole numbers are rounded, unless a list holds them."""
    if not hasattr(value, "dtype"):
        return array.tolist()
    dtype = _as_array(value).dtype
    array = (array if dtype.kind == "f" or array.dtype == dtype else np.rint(array)).astype(dtype)
    return to_tensor(array) if is_tensor(value) else array


def _scaled_boxes(boxes: np.ndarray, factors: np.ndarray) -> np.ndarray:
    if boxes.size and boxes.shape[-1:] != (4,):
        raise ValueError(f"boxes have four numbers each, but these have the shape {boxes.shape}")
    return np.reshape(boxes.reshape(-1, 2) * factors, boxes.shape)


def _shrunk_size(size: Size, side: int) -> Size:
    """The size that torchvision's `Resize(side)` gives, but never a larger one."""
    shorter = min(size)
    return size if shorter <= side else (size[0] * side // shorter, size[1] * side // shorter)


def _shrink(value: ImageFile | Image.Image, size: Size, kind: str) -> ImageFile | Image.Image:
    """Shrink to this upright size. A JPEG photo stays a JPEG file, and all else is stored without loss."""
    data = value.data if isinstance(value, ImageFile) else original_bytes(value)
    if data and not is_one_frame(data):
        raise ValueError("it has more depth, bands or pages than resizing keeps")
    image = open_image(data) if data else value  # the caller's own is left as it is
    assert isinstance(image, Image.Image)
    # The pixels are not turned, so the tag that says how to turn them must stay. A thumbnail need not.
    exif, file = Image.Exif(), io.BytesIO()
    orientation = orientation_of(image)
    if orientation != 1 and (data or size_of(value) != image.size):
        exif[Tag.Orientation] = orientation
        size = size[::-1] if orientation in SIDEWAYS else size
    lossy = kind == "photo" and image.format in jpeg.FORMATS
    if kind == "mask" or image.mode in ("P", "PA", "1"):
        small = image.resize(size, Image.Resampling.NEAREST)
    elif image.mode.startswith("I;16"):  # Pillow blends only some byte orders rightly
        blended = Image.fromarray(np.asarray(image, np.float32)).resize(size, Image.Resampling.BILINEAR)
        small = Image.fromarray(np.asarray(blended).round().astype(np.uint16))
    else:
        # A JPEG's decoder can reduce by 2, 4 or 8 for a fraction of the work. `box` leaves out its padding.
        draft = image.draft(None, size) if lossy and data else None
        small = image.resize(size, Image.Resampling.BILINEAR, box=draft[1] if draft else None)
    if not lossy and not exif:
        return small
    kept = {"icc_profile": image.info.get("icc_profile"), "exif": exif.tobytes() if exif else b""}
    small.save(file, "JPEG" if lossy else "PNG", quality=_JPEG_QUALITY, **kept)
    return ImageFile(file.getvalue())
