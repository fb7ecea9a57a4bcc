"""The layout of array files under --rows, where names alone may not tell columns from pieces."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from streamkit.sources.files.names import extension, mark_splits
from streamkit.sources.files.values import ARRAYS
from streamkit.sources.folders.columns import Question, flags, has_role, is_piece, name_columns, one_column
from streamkit.sources.folders.guess import guess_layout, single_files
from streamkit.sources.folders.partners import MOST_COLUMNS
from streamkit.sources.folders.patterns import MISSING, Layout, group_files
from streamkit.sources.folders.rules import WHOLE_NAME, split_name
from streamkit.sources.folders.survey import Survey


class ArrayOutline(NamedTuple):
    """The arrays in one file: the dtype and shape of a row of each, and their lengths."""

    row_types: dict[str, tuple[str, tuple[int, ...]]]
    lengths: set[int | None]


def guess_row_layout(
    names: Sequence[str], place: str, in_shards: bool, outline: Callable[[int], ArrayOutline | None]
) -> Layout:
    """As `guess_layout`. `outline` is asked about a few files, by number, where the names leave doubt."""
    layout = _file_per_column(names) or guess_layout(names, place, in_shards, rows=True)
    columns, splits = layout.patterns, list(layout.splits.values())
    if len(columns) < 2 or any(split.whole.sum() != 1 for split in splits):
        return layout
    # What looks like one file for each column may be one column in several files.
    survey = Survey(names, place, in_shards)
    lettered = Counter(re.sub(r"(?<=[-_])[a-z]{1,2}(?=\.\w+$)", "{key}", name) for name in columns.values())
    if len(lettered) > 1 and min(lettered.values()) > 1:  # `x_a`, `x_b`, `y_a` and `y_b` are four, or two
        raise _question(place, columns, name_columns({one: {extension(one)} for one in lettered}))
    if has_role(columns):
        return layout
    if all(map(is_piece, columns.values())):
        return single_files(survey)
    (numbers,) = splits[0].files[splits[0].whole].tolist()
    outlines = list(filter(None, (outline(number) for number in numbers if number != MISSING)))
    if len(outlines) < 2 or any(other.row_types != outlines[0].row_types for other in outlines):
        return layout
    if len(outlines[0].row_types) > 1 or any(other.lengths != outlines[0].lengths for other in outlines):
        return single_files(survey)  # each has its own x and y, or they cannot lie side by side
    if len(pieces := survey.patterns(WHOLE_NAME)) == 1:
        raise _question(place, columns, one_column(*pieces))
    return layout


def _file_per_column(names: Sequence[str]) -> Layout | None:
    """The layout of `x.npy` and `y.npy`, or `x_train.npy` and so on."""
    patterns: dict[str, set[str]] = {}
    for name in names:
        if extension(name) in ARRAYS:
            patterns[mark_splits(name)] = {extension(name)}
            if len(patterns) > 3 * MOST_COLUMNS or re.search(r"\d", split_name(name)[1]):
                return None
    columns = one_column(*patterns) if len(patterns) == 1 else name_columns(dict(sorted(patterns.items())))
    return group_files(names, columns, keyless=True) if columns else None


def _question(place: str, columns: dict[str, str], pieces: dict[str, str]) -> Question:
    return Question(
        f"The files {', '.join(list(columns.values())[:4])} in {place} may each be a column of the same "
        "samples, or pieces that follow one another.",
        {"For columns": flags(columns), "For pieces": flags(pieces)},
    )
