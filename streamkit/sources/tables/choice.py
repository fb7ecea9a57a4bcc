"""Deciding whether a source's tables are its data, and whether their rows can be read as they come."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.index import CATALOG_NAME
from streamkit.quoting import flag
from streamkit.sources.base import Source, reading
from streamkit.sources.documents.document import JSON_LIST, SHEET, TABLE_NAME, Document
from streamkit.sources.files.listing import File
from streamkit.sources.files.names import (
    bare_name,
    base_name,
    extension,
    is_documentation,
    mark_splits,
    natural,
    split_in,
)
from streamkit.sources.files.values import ARRAYS, HDF5, KNOWN, is_media
from streamkit.sources.question import Question
from streamkit.sources.request import MOST_DOCUMENTS, SourceRequest
from streamkit.sources.tables.json_lines import json_source
from streamkit.sources.tables.names import note_on_mixed_files, splits_of
from streamkit.sources.tables.parsing import Table, read_table
from streamkit.sources.tables.path_columns import AS_TEXT, media_columns
from streamkit.sources.tables.source import read_listed, table_source
from streamkit.units import MB

# What the Hub, `datasets` and Spark put beside the rows, such as what `map` leaves, or unfinished attempts.
_ACCOMPANYING = re.compile(
    r"(?:^|/)(?:(?:dataset_\w+\.json|state\.json|_\w+|cache-\w+\.arrow|[^/]*\.(?:py|md|ipynb))$|_temporary/|_delta_log/)"
)
_TABLE_LOG = rb"_delta_log/|metadata/(?:v\d+|\d+-[-0-9a-f]+)\.metadata\.json"
_ANY_TABLE = TABLE_NAME.pattern.removesuffix("$").encode()
_HEAD_ROWS = 1000
#: So few other files go with a table, whatever their size.
_FEW_FILES = 3


def open_tables(request: SourceRequest) -> Source | None:
    """The source for the tables that the user gave, or that are nearly all that it holds. None otherwise."""
    if request.columns or (request.rows is False and not request.table):
        return None
    cuts_arrays = request.rows and not request.chosen and request.files(*ARRAYS, *HDF5)
    tables = [] if cuts_arrays else request.chosen or main_tables(request)
    if not tables or not (request.table or tables[0].format):
        return None
    stems = dict[str, str]()
    for name in (table.name for table in tables):
        stem = TABLE_NAME.sub("", name)
        twin = stems.setdefault(stem, name)
        if twin != name:
            raise Question(
                f"{twin} and {name} in {request.own_files.url} may hold the same rows. If not, rename one.",
                {f"For {one}": flag("--table", f"*{one.removeprefix(stem)}") for one in (twin, name)},
            )
    if tables[0].format not in (SHEET, "") and not _names_files(request, tables):
        return _streamed(request, tables)
    listed = [read_listed(request, document) for document in tables]
    for table, paths in listed:
        if not paths:
            _check_stands_alone(request, table)
    return table_source(request, listed)


def goes_along(name: str) -> bool:
    """Whether a file is documentation or a tool's metadata, which comes with tables and holds no rows."""
    return is_documentation(name) or bool(
        _ACCOMPANYING.search(name) or CATALOG_NAME.fullmatch(base_name(name))
    )


def main_tables(request: SourceRequest) -> list[Document]:
    """The tables of the format that takes the most room, if they are the data."""
    listing = request.listing
    numbers = {n for n in listing.search(_ANY_TABLE) if TABLE_NAME.search(listing[n])}
    most = MOST_DOCUMENTS + len(numbers)
    rest = (n for n, name in enumerate(listing) if n not in numbers and not goes_along(name))
    others = list(map(listing.file, islice(rest, most))) if numbers else []
    paired = {bare_name(file.name) for file in others} & {bare_name(listing[n]) for n in numbers}
    if len(others) == most or 2 * len(paired) > len(numbers) > 1:  # as `7.jsonl` is with `7.png`
        return []
    documents = [one for one in request.documents(numbers) if not goes_along(one.name)]
    by_format, known = defaultdict(list), dict[str, str]()
    for document in documents:
        # Among many JSON files the first speaks for all, which spares reading each.
        like = extension(document.name) if len(documents) > MOST_DOCUMENTS else document.name
        if like not in known:
            known[like] = document.format
        by_format[known[like]].append(document)
    unsure = by_format.pop("", [])
    if not by_format:
        return []
    tables, *lesser = sorted(by_format.values(), key=_size, reverse=True)
    # A `test.json` with one line shows no rows, but the `train.json` beside it does.
    forms = {mark_splits(table.name) for table in tables}
    tables += [one for one in unsure if mark_splits(one.name) in forms]
    others += [one.file for one in unsure if mark_splits(one.name) not in forms]
    if not _are_the_data(tables, others):
        return []
    splits = {"", *(split_in(table.name) for table in tables)}
    for rivals in lesser:
        if 2 * _size(rivals) > _size(tables) or any(split_in(rival.name) not in splits for rival in rivals):
            kinds = sorted((tables[0], rivals[0]), key=lambda table: table.format)
            raise Question(
                f"{listing.url} holds both {kinds[0].format} and {kinds[1].format} files.",
                {f"For {one.format}": flag("--table", f"*.{extension(one.name)}") for one in kinds},
            )
    logs = list(listing.search(_TABLE_LOG))
    if logs:
        raise ConfigError(
            f"{listing.url} is a Delta or Iceberg table, as {listing[logs[0]]} shows, so its files may hold "
            "rows that were deleted or replaced. Read it with its own library, and give `sk.convert` the "
            "pyarrow Table or RecordBatchReader. To take the files as they are, add --table '*.parquet'."
        )
    return tables


def _size(documents: Sequence[Document]) -> int:
    return sum(document.file.size for document in documents)


def _are_the_data(tables: Sequence[Document], others: Sequence[File]) -> bool:
    """Whether the tables hold the samples, and the `others` only go with them."""
    first, names = tables[0], [table.name for table in tables]
    outweigh = _size(tables) >= 2 * sum(file.size for file in others)
    are_notes = len(others) <= _FEW_FILES and {extension(file.name) for file in others} <= KNOWN - set(ARRAYS)
    if first.format not in (SHEET, JSON_LIST):
        return outweigh or (are_notes and (first.is_columnar or any(_is_long(one, others) for one in tables)))
    # These formats also hold single samples, such as the recordings `1.csv` and `2.csv`.
    numbered = len({re.sub(r"\d+", "", name) for name in names}) < len(names)
    if len(tables) > 1 and (numbered or not any(map(split_in, names))):
        return False
    if any(is_media(file.name) for file in others):  # a long table beside a few plots
        return are_notes and _is_long(first, others)
    return outweigh or are_notes


def _is_long(table: Document, others: Sequence[File]) -> bool:
    return table.start(MB).count(b"\n") > 10 * len(others)


def _names_files(request: SourceRequest, tables: Sequence[Document]) -> bool:
    """Whether the tables' first rows name files.

    Parquet and Arrow can hold their files, and so may name absent ones.
    """
    first = tables[0]
    if request.rows or len(tables) > MOST_DOCUMENTS:
        return False
    with suppress(SampleError):  # reading its rows says what is wrong, or skips it
        # Listing and indexing all that lies around such a file could take long.
        if first.is_columnar and request.named and not media_columns(read_table(first, most=_HEAD_ROWS)):
            return False
        if first.is_columnar and all(TABLE_NAME.search(n) or goes_along(n) for n in request.listing):
            return False
        head, paths = read_listed(request, first, _HEAD_ROWS)
        if not paths and not first.is_columnar:
            _check_stands_alone(request, head)
        return bool(paths)
    return False


def _check_stands_alone(request: SourceRequest, table: Table) -> None:
    """Raise a `Question` if a table names none of the source's files, but seems meant to."""
    if request.rows:
        return
    url = table.document.url
    remedy = "Give the folder that holds them as the source, and the table with --table."
    for name, example in media_columns(table).items():
        doubt = f"The column {name!r} of {url} names files, such as {example}, that are not beside it."
        raise Question(f"{doubt} {remedy}", AS_TEXT)
    if request.table and any(map(is_media, request.listing)):
        raise Question(f"No column of {url} names files that are in {request.listing.url}. {remedy}", AS_TEXT)


def in_splits(request: SourceRequest, tables: Sequence[Document]) -> tuple[list[Document], list[str]]:
    """The files of rows in the order in which they are read, and each one's split."""
    listing = request.own_files if request.named else request.listing
    kept = [table for table in tables if not goes_along(table.name)] or tables
    tables = sorted(kept, key=lambda table: natural(table.name))
    names = [table.file.name for table in tables]
    if listing.is_one_file and not listing.members:
        return tables, [""]
    return tables, (not request.named and _saved_splits(request, names)) or splits_of(names, listing.url)


def _streamed(request: SourceRequest, tables: Sequence[Document]) -> Source:
    """The rows of Parquet, Arrow or JSON files, which are never all in memory."""
    listing = request.own_files if request.named else request.listing
    tables, splits = in_splits(request, tables)
    names = [table.file.name for table in tables]
    if tables[0].is_columnar:
        from streamkit.sources.tables.arrow.source import arrow_source  # pyarrow is slow to import

        source = arrow_source(request, tables, splits)
    else:
        source = json_source(request, tables, splits)
    source.store = tables[0].store
    source.description, source.listing = f"rows in {len(tables):,} {tables[0].format} file(s)", listing
    used = set(names)
    rest = [n for n, name in enumerate(listing) if name not in used and not goes_along(name)]
    listing.leave_out(rest, "beside the rows")
    if not request.chosen:
        listing.left_out += note_on_mixed_files(names, splits)
    return source


def _saved_splits(request: SourceRequest, names: Sequence[str]) -> list[str]:
    """Each file's split if `save_to_disk` wrote them, with a folder for each; otherwise nothing."""
    for document in request.documents(request.listing.search(rb"dataset_dict\.json")):
        top = document.name.removesuffix("dataset_dict.json")
        splits = [name.removeprefix(top).partition("/")[0] for name in names]
        with reading(document.url):
            missing = set(json.loads(document.data)["splits"]).difference(splits)
        if missing and not request.table:
            raise ConfigError(
                f"{document.url} lists the split {min(missing)}, which is missing. Copy it again."
            )
        return splits
    return []
