"""Tables that are held in memory: those that name files, and CSV files."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

from streamkit.errors import ConfigError, SampleError
from streamkit.quoting import flag
from streamkit.sources.accounting import documents_naming_files
from streamkit.sources.base import Source
from streamkit.sources.documents.document import Document
from streamkit.sources.documents.paths import WrittenPath
from streamkit.sources.documents.records import Record, add_records
from streamkit.sources.documents.splits import check_split_names
from streamkit.sources.files.listed import ListedSource
from streamkit.sources.files.names import extension
from streamkit.sources.files.source import FileReader
from streamkit.sources.files.values import IMAGES
from streamkit.sources.folders.columns import flags
from streamkit.sources.folders.patterns import Layout
from streamkit.sources.identity import spelled_in_full
from streamkit.sources.question import Question
from streamkit.sources.request import SourceRequest, lists_archives
from streamkit.sources.tables.names import NO_SPLIT, are_splits, partitions_of, split_column, split_words
from streamkit.sources.tables.parsing import Table, give_types, read_table
from streamkit.sources.tables.path_columns import path_columns, paths_in

#: A table, and its columns that name files, each with whether it leaves out their extensions.
TableWithPaths = tuple[Table, dict[str, bool]]


def open_listed_files(request: SourceRequest) -> Source | None:
    """The source for files whose names say little, if tables among them list them. None otherwise."""
    archives = {member.archive for member in request.listing.members.values()}
    for document in request.documents(request.listing.sidecars):
        if isinstance(request.layout, Layout) and document.format and lists_archives(document, archives):
            readings = {
                "To store each as a sample": flag("--table", document.name),
                "To read the files in them": flags(request.layout.patterns),
            }
            raise Question(f"{document.url} lists the archives themselves.", readings)
    tables = []
    for document in request.spare_documents:
        try:
            tables += [read_listed(request, document)] if document.format else []
        except (ConfigError, SampleError) as error:
            # A file that is about something else need not be a sound table.
            if isinstance(error, Question) or documents_naming_files([document], request.listing):
                raise
    listing_tables = [(table, paths) for table, paths in tables if paths]
    if not listing_tables or not _name_most_files(request, listing_tables):
        return None
    has_labels = any("label" in table.columns or not table.has_header for table, _ in listing_tables)
    if isinstance(request.layout, Layout) and request.layout.labelled and not has_labels:
        request.listing.left_out.append(
            "The table gives the columns, so the folders give no `label`. For a class per folder and no "
            f"table, add {request.layout.flags}."
        )
    return table_source(request, listing_tables)


def _name_most_files(request: SourceRequest, tables: Sequence[TableWithPaths]) -> bool:
    """Whether the tables name most files of the folders and extensions that they name any of."""
    namesakes = {}  # by the first of them, since thousands of paths can lead to the same long list
    for table, paths in tables:
        for column, bare in paths.items():
            for path in chain.from_iterable(map(paths_in, table.columns[column])):
                found = request.finder.named(path, bare)
                if found:
                    namesakes[found[0]] = found
    named = set().union(*namesakes.values())
    kinds = [hash((name.rpartition("/")[0], extension(name))) for name in request.listing]
    return 2 * len(named) >= sum(map({kinds[number] for number in named}.__contains__, kinds))


def read_listed(
    request: SourceRequest, document: Document, most: int | None = None, literal: bool = False
) -> TableWithPaths:
    """Read a table, and find its columns that name files. With --rows, none does."""
    if request.rows:
        return read_table(document, most=most, literal=literal), {}
    finder = request.finder
    table = read_table(document, partial(finder.knows, bare=True), most, literal)
    return table, path_columns(table, finder, bool(request.named))


def table_source(request: SourceRequest, tables: Sequence[TableWithPaths]) -> Source:
    """The rows of one table, or of one for each split."""
    if any(table.literal_quotes for table, _ in tables):  # the program that wrote one wrote them all
        tables = [read_listed(request, table.document, literal=True) for table, _ in tables]
    tables = [_with_names(table, paths) for table, paths in tables]
    for table, paths in tables:
        table.as_written = {*paths, _split_column(table), "key" if table.separator else ""}
    give_types(table for table, _ in tables)
    partitions = partitions_of([table.document.name for table, _ in tables])
    for (table, paths), added in zip(tables, partitions, strict=True):
        if not paths:
            for name, value in added.items():
                table.columns.setdefault(name, [value] * len(table.lines))
    records = {table.document.name: list(_records(table, paths)) for table, paths in tables}
    file_columns = [name for _, paths in tables for name in paths]
    source = ListedSource(request, FileReader(request.listing.store, request.raw), file_columns)
    source.description = f"a table in {', '.join(records)}"
    add_records(source, request, records, "--table")
    return source


def _with_names(table: Table, paths: dict[str, bool]) -> TableWithPaths:
    """Name the columns of a table without a header: a column of files, and at most one other as `label`."""
    if table.has_header or len(paths) != 1 or len(table.columns) > 2:
        return table, paths
    ((column, bare),) = paths.items()
    file = "image" if bare or extension(table.columns[column][0]) in IMAGES else "data"
    table.columns = {file if name == column else "label": cells for name, cells in table.columns.items()}
    return table, {file: bare}


def _split_column(table: Table) -> str:
    column = split_column(table.columns)
    return column if column and are_splits(set(split_words(table.columns[column]))) else ""


def _records(table: Table, path_columns: dict[str, bool]) -> Iterator[Record]:
    """A record for each row of a table."""
    document, columns = table.document, dict(table.columns)
    unit = "row" if document.is_columnar else "line"
    column = _split_column(table)
    splits = split_words(columns.pop(column)) if column else []
    check_split_names(set(splits), document.url)
    keys = columns.get("key", [])
    keyed = keys and "key" not in path_columns and all(type(key) in (str, int) and key != "" for key in keys)
    for place, line in enumerate(table.lines):
        fields = {name: spelled_in_full(cells[place]) for name, cells in columns.items()}
        paths, gaps = {}, dict[str, Any]()
        for name, bare in path_columns.items():
            cell = fields.pop(name)
            for n, path in enumerate(paths_in(cell)):
                paths[f"{name}[{n}]" if type(cell) is list else name] = WrittenPath(path, document.name, bare)
            if name not in paths:
                gaps[name] = [] if type(cell) is list else None
        split, fault = splits[place] if splits else None, table.faults.get(line)
        if split == "":
            fault = fault or NO_SPLIT
        if path_columns and not paths:
            fault = fault or "it names no file"
        own_key = None if path_columns else f"{document.name}/{place}"
        key = str(fields.pop("key")) if keyed else own_key
        where = f"{unit.title()} {line} of {document.url}"
        yield Record(where, f"{unit} {line}", paths, fields | gaps, fault, key, split)
