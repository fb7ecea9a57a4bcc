"""A CSV, TSV, JSON Lines, Parquet or Arrow table with a sample in each row, which may name files."""

import re
import shlex
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations, islice

from streamkit.errors import ConfigError, StreamkitWarning
from streamkit.mds.columns import JsonValue
from streamkit.sources.base import Source
from streamkit.sources.detect import BY_ANNOTATIONS, register
from streamkit.sources.documents.records import AnnotatedSource, NotAnnotations, Record, parse_documents
from streamkit.sources.documents.splits import FOLDER_NAME
from streamkit.sources.files.listing import Listing
from streamkit.sources.files.names import extension, is_paperwork, split_in
from streamkit.sources.files.source import FileReader
from streamkit.sources.folders.columns import Question, differ_in_words, flags
from streamkit.sources.folders.patterns import Layout
from streamkit.sources.request import MOST_DOCUMENTS, TABLES, Document, SourceRequest, read_documents
from streamkit.sources.tables.cells import typed
from streamkit.sources.tables.header import PATH_HEADING
from streamkit.sources.tables.parsing import MEDIA, Table, parse_table

_MOST_OTHER_SPLITS = 8
_MOST_OTHER_FILES = 3


@register("table", BY_ANNOTATIONS)
def open_table(request: SourceRequest) -> Source | None:
    if not request.table and isinstance(request.layout, Layout):
        _ask_about_archives(request.listing, request.layout)
    alone = _tables_alone(request)
    try:
        parsed = parse_documents(request, TABLES, lambda document: parse_table(document, request.finder))
    except NotAnnotations:
        if not (alone or request.is_document):
            raise
        parsed = {}
    # Among tables alone, a cell such as `train` has a file's stem only by chance.
    by_chance = alone and all(table.bare for table in parsed.values())
    if by_chance or (request.is_document and not parsed):
        documents = request.documents if request.table else read_documents(request.listing, alone)
        parsed = {document: parse_table(document, None) for document in documents}
    if not request.option and not request.documents:
        parsed |= _arrow_tables(request)
    return TableSource(request, parsed) if parsed else None


def _arrow_tables(request: SourceRequest) -> dict[Document, "Table"]:
    """Those such as `metadata.parquet`, which list files that have no other annotations."""
    listing, layout = request.listing, request.layout
    if isinstance(layout, Layout) and not layout.tentative:
        return {}
    left_out = {*layout.unmatched, *listing.sidecars} if isinstance(layout, Layout) else range(len(listing))
    numbers = [n for n in listing.with_extension("parquet", "arrow", "feather") if n in left_out]
    parsed = {}
    for document in read_documents(listing, numbers) if len(numbers) <= MOST_DOCUMENTS else ():
        with suppress(NotAnnotations):
            parsed[document] = parse_table(document, request.finder)
    return parsed


def _tables_alone(request: SourceRequest) -> list[int]:
    """The source's tables, if they are its data, and are not each a sample, as `1.csv` and `2.csv` are."""
    tables, others = [], []
    for number, name in enumerate(request.listing):
        if extension(name) in TABLES:
            tables.append(number)
        elif not is_paperwork(name):
            others.append(extension(name))
        if (len(tables) > MOST_DOCUMENTS and not request.table) or len(others) > _MOST_OTHER_FILES:
            return []
    names, layout = [request.listing[number] for number in tables], request.layout
    left_out = {*layout.unmatched, *request.listing.sidecars} if isinstance(layout, Layout) else set()
    if left_out.issuperset(tables) or set(others) & MEDIA:
        return []
    numbered = not request.table and any(not differ_in_words(pair) for pair in combinations(names, 2))
    return tables if request.table or len(tables) == 1 or (any(map(split_in, names)) and not numbered) else []


class TableSource(AnnotatedSource):
    """The rows of one table, or of one for each split."""

    description, option = "a table", "table"

    def __init__(self, request: SourceRequest, parsed: Mapping[Document, Table]) -> None:
        _type_pieces_alike(parsed)
        records = {document: list(_records(table, document)) for document, table in parsed.items()}
        bare = [document for document, table in parsed.items() if table.bare]
        super().__init__(request, FileReader(request.listing.store, request.raw), records, bare)


def _type_pieces_alike(parsed: Mapping[Document, Table]) -> None:
    """Numbered files get the types of one table, though one may have only whole numbers in a column."""
    pieces = defaultdict(list)
    for document, table in parsed.items():
        for name in table.written:
            pieces[re.sub(r"\d+", "*", document.name), name].append(table)
    for (series, name), tables in pieces.items():
        if len({frozenset(map(type, table.columns[name])) - {type(None)} for table in tables}) > 1:
            cells = [cell for table in tables for cell in table.written[name]]
            values = iter(typed(cells, tables[0].separator, f"column {name!r} of {series}"))
            for table in tables:
                table.columns[name] = list(islice(values, len(table.lines)))


def _records(table: Table, document: Document) -> Iterator[Record]:
    url = document.url
    _one_path_column(table, url)
    splits, keys = _splits_by_row(table, url), table.columns.get("key", [])
    keyed = keys and "key" not in table.paths and all(type(key) in (str, int) and key != "" for key in keys)
    for place, (line, split) in enumerate(zip(table.lines, splits, strict=True)):
        fields = {name: cells[place] for name, cells in table.columns.items()}
        written = {name: fields.pop(name) for name in table.paths}
        paths = {name: str(path) for name, path in written.items() if path is not None and str(path).strip()}
        fields |= {name: None for name in written if name not in paths}
        own_key = None if table.paths else f"{document.name}/{place}"
        key, fault = str(fields.pop("key")) if keyed else own_key, table.faults.get(line)
        yield Record(
            f"{table.unit.title()} {line} of {url}", f"{table.unit} {line}", paths, fields, fault, key, split
        )


def _ask_about_archives(listing: Listing, layout: Layout) -> None:
    tables = [number for number in listing.sidecars if extension(listing[number]) in TABLES]
    for table in read_documents(listing, tables[:MOST_DOCUMENTS]):
        if table.lists({member.archive for member in listing.members.values()}):
            readings = {
                "To store each as a sample": f"--table {shlex.quote(table.name)}",
                "To read the files in them": flags(layout.patterns),
            }
            raise Question(f"{table.name} in {listing.url} lists the archives themselves.", readings)


def _one_path_column(table: Table, url: str) -> None:
    if table.bare and len(table.paths) > 1:
        headed = [name for name in table.paths if PATH_HEADING.search(name)]
        headed = [name for name in headed if name.lower() != "id"] or headed
        if len(headed) != 1:
            raise ConfigError(
                f"The columns {' and '.join(table.paths)} of {url} could each name the files. Add the files' "
                "extensions to the one that does."
            )
        for name in set(table.paths) - set(headed):
            table.columns[name] = typed(["" if v is None else str(v) for v in table.columns[name]], ",", url)
        table.paths = headed


def _splits_by_row(table: Table, url: str) -> list[str | None]:
    """Takes the column `split` out of the table if it names splits. A row that has none gets a fault."""
    for name in [name for name in table.columns if name.lower() == "split" and name not in table.paths]:
        cells = [value.value if isinstance(value, JsonValue) else value for value in table.columns[name]]
        words = ["" if cell is None else str(cell).strip().lower() for cell in cells]
        names = {word for word in set(words) if word and split_in(word) == word}
        if not names:
            continue
        del table.columns[name]
        sound = {word for word, line in zip(words, table.lines, strict=True) if line not in table.faults}
        others = sorted(filter(FOLDER_NAME.fullmatch, sound - names))
        if 0 < len(others) <= _MOST_OTHER_SPLITS:
            names.update(others)
            message = (
                f"The column {name!r} of {url} also has {', '.join(map(repr, others))}; each becomes a split "
                "of its own. If one is a slip, mend it."
            )
            warnings.warn(message, StreamkitWarning, stacklevel=2)
        for word, line in zip(words, table.lines, strict=True):
            if word not in names:
                cause = (
                    f"its {name} is {repr(word[:60]) if word else 'empty'}; write one such as {min(names)}"
                )
                table.faults.setdefault(line, cause)
        return [word if word in names else None for word in words]
    return [None] * len(table.lines)
