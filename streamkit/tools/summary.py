"""Any value in a few characters that are safe to print."""

from typing import Any

from PIL import Image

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


def names_by_label(classes: Any) -> dict[str, Any]:
    """A dataset's `classes`, which are a list, a dict or None, by each label as text."""
    pairs = classes.items() if isinstance(classes, dict) else enumerate(classes or ())
    return {str(label): name for label, name in pairs}
