"""Telling a mask from a photo by its pixels."""

import numpy as np
from PIL import Image

#: A mask has few values, or else (instance ids) nearly all of its pixels equal the next one.
_FEW_VALUES, _MOSTLY_FLAT = 64, 0.8


def looks_like_mask(image: Image.Image) -> bool:
    """Whether an image has a palette, few values, or mostly flat areas."""
    if image.mode in ("P", "PA", "1"):
        return True
    pixels = np.atleast_3d(np.asarray(image))
    rows = pixels[:: -(-len(pixels) // 32)]
    flat = (rows[:, 1:] == rows[:, :-1]).all(axis=2).sum() >= _MOSTLY_FLAT * rows[:, 1:, 0].size
    return bool(flat) or len(np.unique(rows.reshape(-1, rows.shape[2]), axis=0)) <= _FEW_VALUES
