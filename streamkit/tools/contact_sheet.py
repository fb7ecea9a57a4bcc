"""A picture of some samples: each one's images side by side, with its boxes drawn."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from streamkit.errors import DataError
from streamkit.mds.codecs.arrays import is_tensor
from streamkit.tools.summary import summary

_TILE, _GAP, _LINE, _WIDTH, _FONT = 224, 14, 16, 1000, 11
_COLOURS = ("#ff3b30", "#34c759", "#0a84ff", "#ffd60a", "#ff2dd4", "#00e5e5", "#ff9500", "#bf5af2")


def _array(value: Any) -> np.ndarray | None:
    if is_tensor(value):
        value = (value.float() if value.is_floating_point() else value).numpy()
    return value if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else None


def _pixels(values: np.ndarray) -> Image.Image:
    """Values that fill neither 0 to 1 nor 0 to 255, such as masks and normalised images, are stretched."""
    fractional = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if fractional and low >= 0 and high <= 1:
        values = values * 255
    elif low < 0 or not 32 <= high <= 255:
        values = (values - low) * 255 / (high - low or 1)
    return Image.fromarray(values.round().astype(np.uint8)).convert("RGB")


def _picture(value: Any) -> Image.Image | None:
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


def _tile(picture: Image.Image, sample: Mapping[str, Any], classes: Mapping[str, str]) -> Image.Image:
    scale = _TILE / max(picture.size)
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    tile = picture.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.LANCZOS)
    boxes, labels = _array(sample.get("boxes")), _array(sample.get("labels"))
    if boxes is None or boxes.shape[1:] != (4,):
        return tile
    draw = ImageDraw.Draw(tile)
    for place, (x, y, width, height) in enumerate((np.nan_to_num(boxes) * scale).tolist()):
        label = int(labels[place]) if labels is not None and labels.shape == (len(boxes),) else None
        colour = _COLOURS[(label or 0) % len(_COLOURS)]
        draw.rectangle((x, y, x + max(width, 0), y + max(height, 0)), outline=colour, width=2)
        if label is not None:
            _write(draw, (x + 3, y + 1), summary(classes.get(str(label), label)), "black", colour)
    return tile


def _caption(split: str, sample: Mapping[str, Any], classes: Mapping[str, str]) -> str:
    words = [f"{split}: {summary(sample.get('key', ''))}" if split else summary(sample.get("key", ""))]
    for name, value in sample.items():
        if name != "key" and (isinstance(value, str | int | float) or getattr(value, "shape", None) == ()):
            text = summary(value)
            words.append(f"{name}={classes.get(text, text) if name == 'label' else text}")
    return "  ".join(words).strip()


def contact_sheet(
    samples: Sequence[tuple[str, Mapping[str, Any]]], classes: Mapping[str, str]
) -> Image.Image | None:
    """`samples` come with their splits; `classes` names each label. None if nothing looks like an image."""
    cells = []
    for split, sample in samples:
        pictures = {name: _picture(value) for name, value in sample.items() if name != "boxes"}
        if tiles := {name: _tile(each, sample, classes) for name, each in pictures.items() if each}:
            cells.append((tiles, _caption(split, sample, classes)))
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
