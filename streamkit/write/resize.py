"""Shrinking a column's images once, at upload: photos smoothly, and masks without inventing a class."""

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from streamkit.errors import ConfigError, SampleError, StreamkitWarning
from streamkit.mds import pixels
from streamkit.mds.images import ImageFile, is_one_frame, original_bytes
from streamkit.mds.index import Index
from streamkit.sources.base import cause_of
from streamkit.sources.folders.likeness import looks_like_mask
from streamkit.write.casts import columns_in, with_columns
from streamkit.write.coco_scaling import Size, scaled_annotations

_MASK_NAMES = re.compile(r"mask|label|seg|annot|panoptic|instance|trimap|depth|disparity", re.IGNORECASE)
_JPEG_FORMATS = ("JPEG", "MPO")
_JPEG_QUALITY = 92  # 90 loses more than the benchmark allows, and 95 is a third larger and slower to decode
_IMAGES_JUDGED = 8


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
        if not (match := re.fullmatch(r"([1-9]\d{0,8})(?::(photo|mask))?", str(size).strip())):
            raise ConfigError(
                f"Cannot resize {column!r} to {size!r}. Give the shorter side in pixels, such as 256; the "
                "other side follows. 256:mask or 256:photo also says what the column holds."
            )
        rules[str(column)] = ResizeRule(int(match[1]), match[2] or "")  # a tuple's columns are numbers
    return rules


def continued(asked: Mapping[str, ResizeRule], base: Index) -> dict[str, ResizeRule]:
    """`asked`, with a column's kind as the dataset that is appended to has it."""
    earlier = parse_resize(base.metadata.get("resize"))
    return {c: rule._replace(kind=rule.kind or earlier.get(c, rule).kind) for c, rule in asked.items()}


@dataclass(frozen=True)
class Resizer:
    """Shrinks some columns of each sample. With `coco`, the annotations follow the column `image`."""

    rules: Mapping[str, ResizeRule]
    coco: bool = False

    @staticmethod
    def fitted(asked: Mapping[str, ResizeRule], samples: Sequence[Any], coco: bool) -> "Resizer":
        """Settle what each column holds, from some samples."""
        if not asked or not samples:
            return Resizer({})
        rows = [_images_in(sample) for sample in samples]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        if coco and "image" in asked:  # the other images are its masks, which the annotations describe
            asked = {**dict.fromkeys(columns, asked["image"]._replace(kind="mask")), **asked}
        rules = {}
        for column, rule in sorted(asked.items()):
            if column not in columns:
                named = ", ".join(columns) or "none"
                raise ConfigError(
                    f"Cannot resize {column!r}: the columns that hold images are {named}. Name one of those. "
                    "Arrays, and files that are kept as bytes, are not resized."
                )
            images = [row[column] for row in rows if column in row]
            rules[column] = rule._replace(kind=rule.kind or _kind_of(column, images))
        _warn_of_left_masks(rows, rules)
        return Resizer(rules, coco)

    @property
    def recorded(self) -> dict[str, str]:
        """For the index's metadata."""
        return {column: str(rule) for column, rule in self.rules.items()}

    def notes(self) -> list[str]:
        lines = []
        for column, (side, kind) in self.rules.items():
            other = "photo" if kind == "mask" else "mask"
            how = "as a mask, which keeps its values" if kind == "mask" else "as a photo, which blends pixels"
            lines.append(
                f"{column} is shrunk to a shorter side of {side} {how} (if not, say {column}={side}:{other})."
            )
        if lines:
            follows = self.coco and "image" in self.rules
            lines.append("The annotations are scaled with it." if follows else "No other column is scaled.")
        return lines

    def apply(self, sample: Any, label: str) -> Any:
        """`sample` with its large images shrunk. Those that are small enough stay as they are."""
        shrunk = {}
        for column, value in _images_in(sample).items() if self.rules else ():
            if column not in self.rules:
                continue
            try:
                image, data = _opened(value)
                before, after = image.size, _shrunk_size(image.size, self.rules[column].side)
                if after != before:
                    if data is not None and not is_one_frame(data):
                        raise ValueError("it has more depth, bands or pages than resizing keeps")
                    shrunk[column] = _shrink(
                        image, after, self.rules[column].kind, from_file=data is not None
                    )
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                raise SampleError(f"{label} cannot be resized: {column!r}: {cause_of(error)}.") from None
            if self.coco and column == "image" and after != before and "boxes" in sample:
                shrunk |= scaled_annotations(sample, before, after, label)
        return with_columns(sample, shrunk)


def _images_in(sample: Any) -> dict[str, ImageFile | Image.Image]:
    return {name: value for name, value in columns_in(sample) if isinstance(value, ImageFile | Image.Image)}


def _opened(value: ImageFile | Image.Image) -> tuple[Image.Image, bytes | None]:
    """An image and its file, if it has one. Then the image is newly opened, and the caller's is untouched."""
    data = value.data if isinstance(value, ImageFile) else original_bytes(value)
    if data is None:
        assert isinstance(value, Image.Image)
        return value, None
    return pixels.open_image(data), data


def _shrunk_size(size: Size, side: int) -> Size:
    """As torchvision's `Resize(side)` has it, but never larger."""
    shorter = min(size)
    return size if shorter <= side else (size[0] * side // shorter, size[1] * side // shorter)


def _shrink(image: Image.Image, size: Size, kind: str, from_file: bool) -> ImageFile | Image.Image:
    """A JPEG photo stays a JPEG file. Anything else is stored without loss."""
    lossy = kind == "photo" and image.format in _JPEG_FORMATS
    if kind == "mask" or image.mode in ("P", "PA", "1"):
        small = image.resize(size, Image.Resampling.NEAREST)
    elif image.mode.startswith("I;16"):  # Pillow blends only some byte orders rightly
        blended = Image.fromarray(np.asarray(image, np.float32)).resize(size, Image.Resampling.BILINEAR)
        small = Image.fromarray(np.asarray(blended).round().astype(np.uint16))
    else:
        # A JPEG's decoder can reduce by 2, 4 or 8 for a fraction of the work. `box` leaves out its padding.
        draft = image.draft(None, size) if lossy and from_file else None
        small = image.resize(size, Image.Resampling.BILINEAR, box=draft[1] if draft else None)
    # The pixels are not turned, so the tag that says how to turn them must stay. A thumbnail need not.
    exif, file = Image.Exif(), io.BytesIO()
    if "exif" in image.info and (orientation := image.getexif().get(Tag.Orientation, 1)) != 1:
        exif[Tag.Orientation] = orientation
    if not lossy and not exif:
        return small
    kept = {"icc_profile": image.info.get("icc_profile"), "exif": exif.tobytes() if exif else b""}
    small.save(file, "JPEG" if lossy else "PNG", quality=_JPEG_QUALITY, **kept)
    return ImageFile(file.getvalue())


def _kind_of(column: str, images: Sequence[ImageFile | Image.Image]) -> str:
    """In doubt a mask: a photo then only looks harsher, where a blended mask would have wrong classes."""
    if _MASK_NAMES.search(column):
        return "mask"
    votes = []
    for value in images[:: -(-len(images) // _IMAGES_JUDGED)]:
        with suppress(Exception):  # a bad file is refused by name when its turn comes
            image = _opened(value)[0]
            votes.append(image.format not in _JPEG_FORMATS and looks_like_mask(image))
    return "mask" if 2 * sum(votes) >= max(len(votes), 1) else "photo"


def _warn_of_left_masks(rows: Sequence[Mapping[str, Any]], rules: Mapping[str, ResizeRule]) -> None:
    """Images of one size lie on each other pixel for pixel, until only one of them is shrunk."""
    parted = {}
    for row in rows[:_IMAGES_JUDGED]:
        with suppress(Exception):  # a bad file is refused by name when its turn comes
            before = {column: _opened(value)[0].size for column, value in row.items()}
            after = before | {c: _shrunk_size(before[c], rules[c].side) for c in rules.keys() & row.keys()}
            for column, other in product(row.keys() & rules.keys(), row.keys() - rules.keys()):
                if before[column] == before[other] != after[column]:
                    parted[other] = column
    for other, column in sorted(parted.items()):
        warnings.warn(
            f"{other} has the size of {column}, but is not resized with it, so their pixels will no longer "
            f"line up. If they should, add `--resize {other}={rules[column].side}`.",
            StreamkitWarning,
            stacklevel=2,
        )
