"""What COCO, Pascal VOC and YOLO have in common: the columns of an image with boxes, and their classes."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from streamkit.errors import ConfigError, StreamkitWarning
from streamkit.mds.columns import JsonValue
from streamkit.mds.index import Index
from streamkit.mds.pixels import open_image
from streamkit.sources.files.listed import ListedSource
from streamkit.sources.files.listing import where
from streamkit.sources.files.source import FileReader, FileSample

#: The EXIF orientations that swap width and height. 1 is upright, and the others up to 8 mirror or turn over.
SIDEWAYS = range(5, 9)


class BoxSource(ListedSource):
    """Images with `boxes`, `labels`, `annotations` and `info`. `metadata` has each class's name by its id."""

    ragged: tuple[str, ...] = ("boxes", "labels")

    def continue_from(self, base: Index) -> None:
        ours, theirs = self.metadata["classes"], base.metadata.get("classes")
        if ours and isinstance(theirs, dict):
            if clash := [number for number in ours if theirs.get(number, ours[number]) != ours[number]]:
                raise ConfigError(
                    f"Category {clash[0]} is {ours[clash[0]]!r} here, but {theirs[clash[0]]!r} in the "
                    "dataset. Give both the same ids, or write a new dataset."
                )
            self.metadata = {"classes": theirs | ours}


class BoxReader(FileReader):
    """Reads the images, and warns once if boxes may not fit them. A sample's first file is its image."""

    _warned = False

    def annotate(self, sample: FileSample, built: dict[str, Any], image: bytes) -> dict[str, Any]:
        """The finished sample, for a format whose boxes are made as it is read."""
        return built

    def build(self, sample: FileSample, contents: list[bytes]) -> Any:
        built = self.annotate(sample, super().build(sample, contents), contents[0])
        boxed = not self._warned and len(built.get("boxes", ()))
        if boxed and (cause := _misfit(contents[0], built["info"].value)):
            self._warned = True
            message = f"Boxes may be misplaced: {where(self.store, sample.files['image'])} {cause}."
            warnings.warn(f"{message} Other images may be like it.", StreamkitWarning, stacklevel=2)
        return built


def box_columns(annotations: list[dict[str, Any]], info: Mapping[str, Any]) -> dict[str, Any]:
    """The columns for annotations that each have COCO's `bbox` and `category_id`."""
    return {
        "boxes": np.array([one["bbox"] for one in annotations], np.float32).reshape(-1, 4),
        "labels": np.array([one["category_id"] for one in annotations], np.int64),
        "annotations": JsonValue(annotations),
        "info": JsonValue(info),
    }


def orientation_of(image: Image.Image) -> Any:
    return image.getexif().get(Tag.Orientation) if "exif" in image.info else None


def plain_id(value: Any) -> str:
    """Exporters mix 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")


def _misfit(data: bytes, record: dict[str, Any]) -> str | None:
    """Why boxes may not lie where they should on this image's stored pixels."""
    try:
        image = open_image(data)
        orientation = orientation_of(image)
    except Exception:  # whether the file is sound is not decided here
        return None
    stated, stored = (
        (plain_id(record.get("width")), plain_id(record.get("height"))),
        tuple(map(str, image.size)),
    )
    known = all(side.isdigit() and side != "0" for side in stated)
    sizes = f"is stored as {'x'.join(stored)}, but annotated as {'x'.join(stated)}"
    if orientation not in range(2, 9):
        return f"{sizes}. Scale the images or the boxes to agree" if known and stated != stored else None
    if known and stated == stored != stored[::-1] and orientation in SIDEWAYS:
        return None  # the sizes show that it was annotated as stored
    cause = f"{sizes}, and has" if known and stated != stored else "has"
    return (
        f"{cause} an EXIF orientation, which is not applied. Turn such images upright before uploading, or "
        "with PIL.ImageOps.exif_transpose in a transform"
    )
