"""What COCO, Pascal VOC and YOLO have in common: the columns of an image with boxes, and their classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamkit.mds.columns import JsonValue
from streamkit.mds.kinds import DETECTION, MASK, Kinds
from streamkit.sources.files.source import FileReader, FileSample

#: Of a source of images with `boxes`, `labels`, `annotations` and `info`.
BOX_KINDS: Kinds = DETECTION | dict.fromkeys(("mask", "instances"), MASK)
RAGGED = ("boxes", "labels")


class BoxReader(FileReader):
    """Reads the images. A sample's first file is its image."""

    def annotate(self, sample: FileSample, built: dict[str, Any], image: bytes) -> dict[str, Any]:
        """The finished sample, for a format whose boxes are made as it is read."""
        return built

    def build(self, sample: FileSample, contents: list[bytes]) -> Any:
        return self.annotate(sample, super().build(sample, contents), contents[0])


def box_columns(annotations: list[dict[str, Any]], info: Mapping[str, Any]) -> dict[str, Any]:
    """The columns for annotations that each have COCO's `bbox` and `category_id`."""
    return {
        "boxes": np.array([one["bbox"] for one in annotations], np.float32).reshape(-1, 4),
        "labels": np.array([one["category_id"] for one in annotations], np.int64),
        "annotations": JsonValue(annotations),
        "info": JsonValue(info),
    }


def plain_id(value: Any) -> str:
    """An id as text. Exporters mix 7, 7.0 and "7" for one id."""
    return str(value).strip().removesuffix(".0")
