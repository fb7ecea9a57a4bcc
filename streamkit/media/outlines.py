"""An object's outline as COCO writes it: polygons, or a mask in run lengths."""

from typing import Any

import numpy as np


def box_around(outline: Any) -> list[float]:
    """The box of an object that has only polygons, or only a mask in run lengths."""
    if isinstance(outline, dict):
        counts = outline["counts"]
        ends = np.cumsum(unpack_counts(counts) if isinstance(counts, str) else counts)
        firsts, lasts = ends[:-1:2], ends[1::2] - 1
        height = outline["size"][0]
        xs, ys = np.divmod([firsts, lasts], height)  # the runs go down each column in turn
        if (xs[0] != xs[1]).any():
            ys = np.array([0, height - 1])
        return [xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1]
    points = np.hstack(outline).astype(float).reshape(-1, 2)
    return [*points.min(axis=0), *np.ptp(points, axis=0)]


# In COCO's text form, each count from the fourth on is the difference from the one two before it. A count is
# signed, and written five bits to a letter from "0" up, lowest first; a sixth bit says that more follow.


def unpack_counts(text: str) -> list[int]:
    counts: list[int] = []
    value = bits = 0
    for letter in text:
        code = ord(letter) - ord("0")
        value, bits = value | (code & 31) << bits, bits + 5
        if not code & 32:
            value -= 1 << bits if code & 16 else 0
            counts.append(value + counts[-2] if len(counts) > 2 else value)
            value = bits = 0
    return counts


def pack_counts(counts: list[int]) -> str:
    letters = []
    for place, count in enumerate(counts):
        value = count - counts[place - 2] if place > 2 else count
        while not -16 <= value < 16:
            letters.append(chr(ord("0") + 32 + (value & 31)))
            value >>= 5
        letters.append(chr(ord("0") + (value & 31)))
    return "".join(letters)
