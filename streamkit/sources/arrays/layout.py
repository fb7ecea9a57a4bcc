"""The layout of array files under --rows, where names alone may not tell columns from pieces."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress

from streamkit.errors import SampleError
from streamkit.sources.arrays.files import ArrayFile
from streamkit.sources.base import reading
from streamkit.sources.files.listing import Listing
from streamkit.sources.files.names import extension, mark_splits, stem_of
from streamkit.sources.files.values import ARRAYS
from streamkit.sources.folders.columns import flags, has_role, is_piece, name_columns, one_column
from streamkit.sources.folders.guess import guess_layout, single_files
from streamkit.sources.folders.partners import MOST_COLUMNS
from streamkit.sources.folders.patterns import Layout, group_files
from streamkit.sources.folders.survey import Survey
from streamkit.sources.question import Question


def guess_row_layout(listing: Listing) -> Layout:
    """The layout of array files whose rows are the samples.

    Raises a `Question` where a file for each column could also be one column in several files.
    """
    names = listing.data()
    layout = _file_per_column(names) or guess_layout(names, listing.url, listing.in_shards, rows=True)
    columns, splits = layout.patterns, list(layout.splits.values())
    if len(columns) < 2 or any(split.whole.sum() != 1 for split in splits):
        return layout
    lettered = {re.sub(r"(?<=[-_])[a-z]{1,2}(?=\.\w+$)", "{key}", name) for name in columns.values()}
    if 1 < len(lettered) <= len(columns) / 2:  # `x_a`, `x_b`, `y_a` and `y_b` are four, or two
        pieces = name_columns(sorted(lettered))
    else:
        row_types = {_row_types(listing, number) for number in splits[0].files.max(axis=0).tolist()}
        if has_role(columns) or len(row_types) > 1:
            return layout
        alone = single_files(Survey(names, listing.url, listing.in_shards))
        if len(row_types.pop()) > 1 or all(map(is_piece, columns.values())):  # each has its own x and y
            return alone
        pieces = alone.patterns
    raise Question(
        f"The files {', '.join(list(columns.values())[:4])} in {listing.url} may each be a column of the "
        "same samples, or pieces that follow one another.",
        {"For columns": flags(columns), "For pieces": flags(pieces)},
    )


def _row_types(listing: Listing, number: int) -> tuple[str, ...]:
    """The name, dtype and shape of a row of each array in a file."""
    # Reading the rows of a damaged file will say what is wrong with it.
    with (
        suppress(SampleError),
        reading(""),
        closing(ArrayFile(listing.store, listing.file(number), True)) as file,
    ):
        return tuple(
            f"{name} {getattr(array, 'dtype', '')} {tuple(getattr(array, 'shape', ()))[1:]}"
            for name, array in file.named.items()
        )
    return ()


def _file_per_column(names: Sequence[str]) -> Layout | None:
    """The layout of `x.npy` and `y.npy`, or `x_train.npy` and so on."""
    patterns = set()
    for name in names:
        if extension(name) in ARRAYS:
            patterns.add(mark_splits(name))
            if len(patterns) > 3 * MOST_COLUMNS or re.search(r"\d", stem_of(name)):
                return None
    columns = one_column(*patterns) if len(patterns) == 1 else name_columns(sorted(patterns))
    return group_files(names, columns, keyless=True) if columns else None
