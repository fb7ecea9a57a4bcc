"""Any value in a few characters that are safe to print."""

from typing import Any

from PIL import Image

from streamkit.mds.classes import by_number
from streamkit.mds.kinds import LABEL
from streamkit.mds.meaning import Meaning

_WIDEST = 36


def summary(value: Any) -> str:
    if isinstance(value, Image.Image):
        text = f"{value.format or 'image'} {value.width}x{value.height} {value.mode}"
    elif hasattr(value, "shape"):
        dtype, shape = str(value.dtype).removeprefix("torch."), tuple(value.shape)
        small = not shape or (len(shape) == 1 and shape[0] <= 6 and "int" in dtype)
        text = summary(value.tolist()) if small else f"{dtype} {shape}"
    elif isinstance(value, bytes):
        text = f"{len(value):,} bytes"
    else:
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
    # What a dataset holds must not steer the terminal.
    text = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * _WIDEST]).split())
    return text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."


def class_name(meaning: Meaning, column: str, value: Any) -> str:
    """A `summary` of `value`, or of its class's name if `column` holds labels."""
    text = summary(value)
    names = by_number(meaning.classes) if meaning.kinds.get(column) == LABEL else {}
    return next((summary(name) for number, name in names.items() if str(number) == text), text)
