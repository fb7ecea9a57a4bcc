"""Parquet, Arrow and JSON Lines files, with a sample in each row. This decides whether they are the data."""

import json
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.index import CATALOG_NAME
from streamkit.sources.base import Source
from streamkit.sources.detect import register
from streamkit.sources.documents.records import NotAnnotations
from streamkit.sources.files.fetch import read_file
from streamkit.sources.files.listing import File, Listing, where
from streamkit.sources.files.names import (
    bare_name,
    common_folder,
    extension,
    is_paperwork,
    natural,
    split_in,
)
from streamkit.sources.request import MOST_DOCUMENTS, TABLES, SourceRequest
from streamkit.sources.tables.json_lines import lines_of, parse_line
from streamkit.sources.tables.lines import JsonLineSource
from streamkit.sources.tables.names import (
    ANY_ENDING,
    JSON_LINES,
    format_of,
    missing_pieces,
    poured_together,
    splits_of,
)
from streamkit.sources.tables.parsing import path_columns
from streamkit.sources.tables.rows import reading

_ACCOMPANYING = re.compile(r"(?:^|/)(?:dataset_\w+\.json|state\.json|_\w+|[^/]*\.(?:py|md|ipynb))$")
_TABLE_LOG = rb"_delta_log/|metadata/(?:v\d+|\d+-[-0-9a-f]+)\.metadata\.json"
_HEAD_ROWS = 1000


@register("table")
def open_row_files(request: SourceRequest) -> Source | None:
    listing = request.named_file or request.listing
    numbers = [n for n in listing.search(ANY_ENDING.encode()) if _holds_rows(listing[n])]
    if not numbers or request.coco or not (request.named_file or _are_the_data(listing, numbers)):
        return None
    saved = _saved_splits(listing)
    chosen = [n for n in numbers if _is_chosen(request, listing[n]) and (not saved or listing[n] in saved)]
    files = sorted(map(listing.file, chosen), key=lambda file: natural(file.name))
    if not files or (len(files) <= MOST_DOCUMENTS and _is_a_table(request, listing, files)):
        return None
    names = [file.name for file in files]
    if not (request.table or request.named_file) and (logs := list(listing.search(_TABLE_LOG))):
        raise ConfigError(
            f"{listing.url} is a Delta or Iceberg table, as {listing[logs[0]]} shows, so its files may hold "
            "rows that were deleted or replaced. Read it with its own library, and give `sk.convert` the "
            "pyarrow Table or RecordBatchReader. To take the files as they are, add --table '*.parquet'."
        )
    if len(formats := sorted(set(map(format_of, names)))) > 1:
        raise ConfigError(
            f"{listing.url} holds both {' and '.join(formats)} files. Give the folder of one kind as the "
            f"source, or choose with --table, as in --table '*.{extension(names[0])}'."
        )
    if request.optional:
        raise ConfigError("`optional` is for samples of whole files, not for rows. Leave it out.")
    one_named = len(listing) == 1 and listing.url != listing.store.url
    splits = (
        [saved[name] for name in names] if saved else [""] if one_named else splits_of(names, listing.url)
    )
    source: Source
    if formats == [JSON_LINES]:
        source = JsonLineSource(request, listing.store, files, splits)
    else:
        from streamkit.sources.tables.arrow.source import ArrowFileSource  # pyarrow is slow to import

        source = ArrowFileSource(request, listing, files, splits)
    source.description = f"rows in {len(files):,} {formats[0]} file(s)"
    source.notes = [*source.notes, *([] if one_named or request.table else missing_pieces(names))]
    request.listing, used = listing, set(chosen)
    rest = [n for n, name in enumerate(listing) if n not in used and not _goes_along(name)]
    listing.leave_out(rest, "beside the rows")
    listing.left_out += [] if request.table else poured_together(names, splits)
    return source


def _holds_rows(name: str) -> bool:
    if re.search(r"(?:^|/)(?:_temporary|_delta_log)/", name):  # Spark's unfinished attempts; a table's log
        return False
    return bool(format_of(name)) and not CATALOG_NAME.fullmatch(name.rpartition("/")[2])


def _goes_along(name: str) -> bool:
    return is_paperwork(name) or _ACCOMPANYING.search(name) is not None


def _are_the_data(listing: Listing, numbers: Sequence[int]) -> bool:
    """They are not if other files outweigh them, or pair with them as `7.png` does with `7.jsonl`."""
    ours, most = set(numbers), 32 + len(numbers)
    others = list(
        islice((n for n, name in enumerate(listing) if n not in ours and not _goes_along(name)), most)
    )
    if len(others) == most or 2 * sum(listing.sizes[n] for n in others) > sum(listing.sizes[n] for n in ours):
        return False
    stems = {bare_name(listing[n]) for n in others if extension(listing[n]) not in TABLES}
    return len(ours) == 1 or 2 * sum(bare_name(listing[n]) in stems for n in ours) <= len(ours)


def _is_chosen(request: SourceRequest, name: str) -> bool:
    if not request.table or request.named_file:
        return True
    return fnmatchcase(f"/{name}", f"*/{os.fspath(request.table)}")


def _saved_splits(listing: Listing) -> dict[str, str]:
    """By file, its split in a folder of `save_to_disk`, where `map` leaves other files too."""
    names = {listing[n]: n for n in listing.search(rb"state\.json|dataset_dict\.json|\.arrow")}
    folders = {name[: name.rfind("/") + 1] for name in names if name.endswith(".arrow")}
    if not (folders := {folder for folder in folders if f"{folder}state.json" in names}):
        return {}

    def entry(name: str, key: str) -> Any:
        if name not in names:
            raise ConfigError(f"{listing.url} lacks {name}, which `save_to_disk` wrote. Copy it again.")
        with reading(where(listing.store, file := listing.file(names[name]))):
            return json.loads(read_file(listing.store, file))[key]

    def files(folder: str) -> list[str]:
        return [folder + file["filename"] for file in entry(f"{folder}state.json", "_data_files")]

    if (top := common_folder(list(names))) + "dataset_dict.json" in names:
        splits = entry(f"{top}dataset_dict.json", "splits")
        saved = {name: split for split in splits for name in files(f"{top}{split}/")}
    else:
        listed = [name for folder in sorted(folders) for name in files(folder)]
        saved = dict(zip(listed, splits_of(listed, listing.url), strict=True))
    if missing := sorted(saved.keys() - names.keys()):
        raise ConfigError(f"{listing.url} lacks {missing[0]}, which its state.json lists. Copy it again.")
    return saved


def _head(listing: Listing, file: File) -> dict[str, list[Any]] | None:
    """The first rows by column, or None if they are in an encoding that only tables may have."""
    with reading(where(listing.store, file)):
        if format_of(file.name) != JSON_LINES:
            from streamkit.sources.tables.arrow.source import first_rows

            return first_rows(listing.store, file)
        with lines_of(listing.store, file) as lines:
            head = list(islice(lines, _HEAD_ROWS))
    if head and json.detect_encoding(head[0]) not in ("utf-8", "utf-8-sig"):
        return None
    rows = list(filter(None, map(parse_line, head)))
    return {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}


def _is_a_table(request: SourceRequest, listing: Listing, files: Sequence[File]) -> bool:
    """Whether the rows name other files, or their own splits, which `table.py` then sees to."""
    is_text = extension(files[0].name) in TABLES
    if not is_text and all(format_of(name) or _goes_along(name) for name in request.listing):
        return False
    try:
        if (head := _head(listing, files[0])) is None:
            return is_text
    except SampleError:
        return False  # reading its rows says what is wrong, or skips it
    splits = [str(cell).lower() for name in head if name.lower() == "split" for cell in head[name]]
    if is_text and len(files) == 1 and any(word and split_in(word) == word for word in splits):
        return True
    url = where(listing.store, files[0])
    try:
        columns, bare = path_columns(head, request.finder, url)
        # A cell such as `train` has the stem of one of these files only by chance.
        if not bare or {str(cell) for cell in head[columns[0]]}.isdisjoint(bare_name(f.name) for f in files):
            return True
    except NotAnnotations:
        pass
    if is_text:
        path_columns(head, None, url)  # raises if they name files that are not there
    return False
