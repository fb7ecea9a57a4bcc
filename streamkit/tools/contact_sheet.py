"""A picture of some samples: each one's images side by side, with its boxes drawn."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from streamkit.errors import DataError
from streamkit.mds.codecs.arrays import is_tensor
from streamkit.mds.kinds import Kind, columns_of_kind
from streamkit.mds.meaning import Meaning
from streamkit.tools.summary import class_name, summary

_TILE, _GAP, _LINE, _WIDTH, _FONT = 224, 14, 16, 1000, 11
_COLOURS = ("#ff3b30", "#34c759", "#0a84ff", "#ffd60a", "#ff2dd4", "#00e5e5", "#ff9500", "#bf5af2")


def _array(value: Any) -> np.ndarray | None:
    if is_tensor(value):
        value = (value.float() if value.is_floating_point() else value).numpy()
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else None


def _pixels(values: np.ndarray) -> Image.Image:
    """An RGB image of an array. Values that fill neither 0 to 1 nor 0 to 255 are stretched to fit."""
    fractional = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if fractional and low >= 0 and high <= 1:
        values = values * 255
    elif low < 0 or not 32 <= high <= 255:
        values = (values - low) * 255 / (high - low or 1)
    return Image.fromarray(values.round().astype(np.uint8)).convert("RGB")


def _picture(value: Any) -> Image.Image | None:
    """`value` as an RGB image, or None if it does not look like one."""
    if isinstance(value, Image.Image):
        try:
            grey = value.mode[0] in "LIF" and len(value.getbands()) == 1
            return _pixels(np.asarray(value)) if grey else value.convert("RGB")
        except OSError as error:
            raise DataError(f"An image cannot be decoded ({error}). Write the dataset again.") from None
    values = _array(value)
    if values is not None and values.ndim == 3:
        values = np.moveaxis(values, 0, 2) if values.shape[0] in (1, 3, 4) else values
        values = (
            {1: values[..., 0], 3: values, 4: values[..., :3]}.get(values.shape[2]) if values.size else None
        )
    return _pixels(values) if values is not None and values.ndim > 1 and _is_flat_image(values) else None


def _is_flat_image(values: np.ndarray) -> bool:
    return values.ndim <= 3 and min(values.shape[:2]) >= 8


def _write(
    draw: ImageDraw.ImageDraw, corner: tuple[float, float], text: str, colour: str, ground: str = ""
) -> None:
    text = text.encode("ascii", "backslashreplace").decode()  # Pillow's own font has little more
    if ground:
        draw.rectangle(draw.textbbox(corner, text, font_size=_FONT), fill=ground)
    draw.text(corner, text, colour, font_size=_FONT)


def _corners(boxes: np.ndarray, form: str) -> np.ndarray:
    """Boxes of any upright format as left, top, right and bottom."""
    first, second = np.hsplit(np.nan_to_num(boxes.astype(float)), 2)
    if form == "cxcywh":
        first = first - second / 2
    last = second if form == "xyxy" else first + second
    return np.hstack([first, np.maximum(first, last)])


def _tile(column: str, picture: Image.Image, sample: Mapping[str, Any], meaning: Meaning) -> Image.Image:
    """The `picture` of a column at the sheet's size, with the boxes that lie on it."""
    scale = _TILE / max(picture.size)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    tile = picture.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.LANCZOS)
    draw = ImageDraw.Draw(tile)
    label_column = next(iter(columns_of_kind(meaning.kinds, "label")), "labels")
    labels = _array(sample.get(label_column))
    is_photo = column in columns_of_kind(meaning.kinds, "photo")
    for name, kind in _box_columns(meaning).items():
        boxes = _array(sample.get(name))
        lies_elsewhere = is_photo and kind.photo not in ("", column)
        if lies_elsewhere or boxes is None or boxes.shape[1:] != (4,):
            continue
        for place, box in enumerate((_corners(boxes, kind.detail) * scale).tolist()):
            label = int(labels[place]) if labels is not None and labels.shape == (len(boxes),) else None
            colour = _COLOURS[(label or 0) % len(_COLOURS)]
            draw.rectangle(box, outline=colour, width=2)
            if label is not None:
                text = class_name(meaning, label_column, label)
                _write(draw, (box[0] + 3, box[1] + 1), text, "black", colour)
    return tile


def _box_columns(meaning: Meaning) -> dict[str, Kind]:
    """The columns of boxes. One that is named `boxes` and has no kind is taken to be as in COCO."""
    kinds = {"boxes": Kind("boxes", "xywh"), **meaning.kinds}
    return {column: kind for column, kind in kinds.items() if kind.name == "boxes"}


def _caption(split: str, sample: Mapping[str, Any], meaning: Meaning) -> str:
    words = [f"{split}: {summary(sample.get('key', ''))}" if split else summary(sample.get("key", ""))]
    for name, value in sample.items():
        if name != "key" and (isinstance(value, str | int | float) or getattr(value, "shape", None) == ()):
            words.append(f"{name}={class_name(meaning, name, value)}")
    return "  ".join(words).strip()


def contact_sheet(samples: Sequence[tuple[str, Mapping[str, Any], Meaning]]) -> Image.Image | None:
    """Draw samples, each given with its split and its columns' meaning. None if none has an image."""
    cells = []
    for split, sample, meaning in samples:
        boxes = _box_columns(meaning)
        pictures = {name: _picture(value) for name, value in sample.items() if name not in boxes}
        tiles = {name: _tile(name, picture, sample, meaning) for name, picture in pictures.items() if picture}
        if tiles:
            cells.append((tiles, _caption(split, sample, meaning)))
    if not cells:
        return None
    width = max(len(tiles) for tiles, _ in cells) * (_TILE + 2)
    height = max(tile.height for tiles, _ in cells for tile in tiles.values()) + 2 * _LINE + 4
    across = max(1, min(len(cells), _WIDTH // (width + _GAP)))
    size = (across * (width + _GAP) + _GAP, math.ceil(len(cells) / across) * (height + _GAP) + _GAP)
    sheet = Image.new("RGB", size, "white")
    for place, (tiles, caption) in enumerate(cells):
        cell = Image.new("RGB", (width, height), "#eeeeee")
        draw = ImageDraw.Draw(cell)
        for n, (name, tile) in enumerate(tiles.items()):
            _write(draw, (n * (_TILE + 2) + 3, 1), name, "#555555")
            cell.paste(tile, (n * (_TILE + 2), _LINE))
        _write(draw, (3, height - _LINE - 1), caption, "black")
        sheet.paste(cell, (_GAP + place % across * (width + _GAP), _GAP + place // across * (height + _GAP)))
    return sheet
