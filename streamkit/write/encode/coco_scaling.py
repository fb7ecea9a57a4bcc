"""Scaling what a COCO file says about an image, when the image is shrunk."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamkit.errors import SampleError
from streamkit.mds.annotated import Size
from streamkit.mds.columns import JsonValue, unwrapped
from streamkit.media.outlines import pack_counts, unpack_counts
from streamkit.sources.base import cause_of

#: What x and y are multiplied by.
Factors = tuple[float, float]


def scaled_annotations(sample: Mapping[str, Any], before: Size, after: Size, label: str) -> dict[str, Any]:
    """The columns `annotations` and `info` of a sample whose image goes from one size to another."""
    info, annotations = unwrapped(sample.get("info")) or {}, unwrapped(sample.get("annotations"))
    x, y = after[0] / before[0], after[1] / before[1]
    try:
        stated = {side: float(info[side]) for side in ("width", "height") if info.get(side)}
        sizes = {side: round(stated[side] * (x if side == "width" else y)) for side in stated}
        annotations = [_scaled(annotation, (x, y)) for annotation in annotations or ()]
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise SampleError(f"{label} has an annotation that cannot be scaled ({cause_of(error)}).") from None
    sizes_in_columns = {f"info.{side}": size for side, size in sizes.items()}
    return {"annotations": JsonValue(annotations), "info": JsonValue(info | sizes), **sizes_in_columns}


def _scaled(annotation: dict[str, Any], factors: Factors) -> dict[str, Any]:
    scaled = dict(annotation)
    for name, value in annotation.items():
        if not value:
            continue
        # COCO-WholeBody has `face_box` and others.
        if name in ("bbox", "point") or name.endswith(("_box", "_bbox")):
            scaled[name] = _points(value, factors)
        elif name == "keypoints" or name.endswith("_kpts"):
            scaled[name] = _points(value, (*factors, 1))  # the third number is the visibility
        elif name == "area":
            scaled[name] = float(value) * factors[0] * factors[1]
        elif name == "segmentation":
            scaled[name] = _scaled_rle(value, factors) if isinstance(value, dict) else _points(value, factors)
        elif name in ("segments_info", "parts"):
            scaled[name] = [_scaled(segment, factors) for segment in value]
    return scaled


def _points(values: list[Any], factors: tuple[float, ...]) -> list[Any]:
    """Scale a flat list of coordinates, or lists of such lists."""
    if not isinstance(values, list):
        raise ValueError(f"{values!r:.60} is not a list of coordinates")
    if all(isinstance(value, list) for value in values):
        return [_points(value, factors) for value in values]
    if len(values) % len(factors):
        raise ValueError(f"{values!r:.60} does not have {len(factors)} numbers for each point")
    pairs = zip(values, factors * (len(values) // len(factors)), strict=True)
    return [value if factor == 1 else float(value) * factor for value, factor in pairs]


def _scaled_rle(rle: dict[str, Any], factors: Factors) -> dict[str, Any]:
    """Scale a mask in run lengths, by nearest neighbour. Its runs go down each column in turn."""
    (height, width), packed = rle["size"], isinstance(rle["counts"], str)
    counts = np.array(unpack_counts(rle["counts"]) if packed else rle["counts"], np.int64)
    if counts.sum() != height * width or counts.min() < 0:
        raise ValueError(f"its run lengths do not add up to {height}x{width}")
    columns, rows = nearest_pixels(width, factors[0]), nearest_pixels(height, factors[1])
    inside = np.searchsorted(counts.cumsum(), (columns[:, None] * height + rows).ravel(), "right") % 2
    changes = np.flatnonzero(np.diff(inside, prepend=0))
    runs = np.diff(changes, prepend=0, append=len(inside)).tolist()
    return rle | {"size": [len(rows), len(columns)], "counts": pack_counts(runs) if packed else runs}


def nearest_pixels(length: int, factor: float) -> np.ndarray:
    """The old pixel under the centre of each new one."""
    count = max(1, round(length * factor))
    return (2 * np.arange(count) + 1) * length // (2 * count)
