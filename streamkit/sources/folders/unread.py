"""Files of many samples in formats that are not read. Storing each as one value would pass for success."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from streamkit.errors import ConfigError
from streamkit.mds.columns import JsonValue
from streamkit.quoting import flag
from streamkit.sources.documents.document import JSON_LIST, SHEET, Document
from streamkit.sources.files.listing import File, Listing, where
from streamkit.sources.files.names import bare_name, extension
from streamkit.sources.files.source import FileSource
from streamkit.sources.files.values import ARRAYS, KNOWN, is_media
from streamkit.sources.folders.columns import is_counted_piece
from streamkit.sources.folders.patterns import Layout
from streamkit.sources.question import Question
from streamkit.sources.request import MOST_DOCUMENTS, SourceRequest
from streamkit.units import MB

#: Each group matches the names of one format's files.
_BY_NAME = re.compile(
    r"(?P<TFRecord>\.tf_?rec(?:ords?)?(?:[-_.][^/]*)?$|\.record(?:-\d+-of-\d+)?$|(?:^|/)[^/.]+-\d+-of-\d+$)"
    r"|(?P<LMDB>(?:^|/)(?:data|lock)\.mdb$|\.lmdb$)"
    r"|(?P<Zarr>\.zarr/|(?:^|/)(?:zarr\.json|\.zarray|\.zgroup)$)"
    r"|(?P<SQLite>\.(?:sqlite3?|db3?)$)"
    r"|(?P<Avro>\.avro$)|(?P<ORC>\.orc$)|(?P<DuckDB>\.duckdb$)|(?P<LevelDB>(?:^|/)\d+\.(?:ldb|sst)$)"
    r"|(?P<RecordIO>\.(?:rec|recordio)$)|(?P<ArrayRecord>\.array_?record(?:-[^/]*)?$)"
    r"|(?P<Lance>\.lance$)|(?P<FFCV>\.beton$)|(?P<AnnData>\.h5ad$)|(?P<WARC>\.(?:warc|wet)(?:\.gz)?$)"
    r"|(?P<IDX>idx\d-ubyte(?:\.gz)?$)|(?P<CIFAR>(?:^|/)(?:data_batch_\d|test_batch)(?:\.bin)?$)"
    r"|(?P<litdata>(?:^|/)chunk-\d+-\d+(?:\.\w+)?\.bin$)|(?P<workbook>\.(?:xlsx?|ods)$)",
    re.I,
)
# Without their anchors, which a listing's packed names do not have.
_HINTS = (
    rb"(?i:rec|-of-|db|zarr|sqlite|avro|\.orc|\.sst|lance|beton|h5ad|warc|\.wet|ubyte|_batch|chunk-"
    rb"|\.xls|\.ods)"
)
_BY_START = re.compile(
    rb"(?P<TFRecord>(?!\0{3}).{3}\0{5}(?!\0{2}).{4}\n.{1,4}\n)"  # a length, its checksum, an Example's tags
    rb"|(?P<LMDB>.{16}\xde\xc0\xef\xbe)|(?P<SQLite>SQLite format 3\x00)|(?P<Avro>Obj\x01)"
    rb"|(?P<DuckDB>.{8}DUCK)|(?P<RecordIO>\x0a\x23\xd7\xce)|(?P<WARC>WARC/\d)"
    rb"|(?P<Parquet>PAR1\x15)|(?P<Arrow>ARROW1\0\0)",
    re.S,
)
# A table whose first column is a clock that starts at 0 or 1.
_RECORDING = re.compile(
    rb"(?i)\W*(?:t|time(?:stamp|step)?|frame|step|sec(?:ond)?s?|ms)(?![a-z]).*\n\"?[01](?:\.0*)?\"?[,;\t]"
)
_MANY = 10
_LARGE_PIECE, _LARGE_FILE = 8 * MB, 256 * MB
_ROWS_OR_NOT = {"To make each row a sample": "--rows", "To keep each file whole": "--no-rows"}


def refuse_by_name(request: SourceRequest) -> None:
    """Raise for files in a known format of many samples, unless they are strays or go with pictures."""
    listing, layout = request.listing, request.layout
    patterns = layout.patterns if isinstance(layout, Layout) else {}
    if any(map(is_media, patterns.values())) and len(patterns) > 1:
        return
    known = [listing[n] for n in listing.search(_HINTS) if _BY_NAME.search(listing[n])]
    markers = [
        name for name in (*known, *listing.junk) if re.search(r"zarr\.json$|\.z(?:array|group)$", name)
    ]
    if isinstance(layout, Layout):
        strays = {listing[number] for number in layout.unmatched}
        known = [name for name in known if name not in strays]
    if markers or known:
        name = markers[0] if markers else min(known)
        form = _BY_NAME.search(name)
        whole = "--no-rows" if patterns else "--column data='{key}'"
        raise _refusal(listing, File(name, 0, 0), form and form.lastgroup, whole)


def check_whole_files(request: SourceRequest, source: FileSource, may_be_many: bool) -> None:
    """Look into a few samples, to see that their files are one sample each."""
    listing = request.listing
    indices = [index for own in source.splits.values() for index in own[:3].tolist()]
    files = [source.sample(index).files for index in indices]
    largest = source.sample(int(source.weights.argmax())).files.values()
    are_arrays = all(extension(file.name) in ARRAYS for file in largest)
    for file in largest:
        if file.size > _LARGE_FILE and are_arrays:
            raise Question(f"{where(listing.store, file)} is large, and may hold many samples.", _ROWS_OR_NOT)
        if file.size > _LARGE_FILE and may_be_many:
            raise _refusal(listing, file)
    # A dataset of one sample in each split is not what anybody means.
    alone = may_be_many and len(source) <= len(source.splits)
    is_lone = may_be_many and len(largest) == 1 and not source.reader.classes
    samples = [
        (own, one) for own, one in zip(files, source.probe(indices), strict=True) if isinstance(one, dict)
    ]
    shapes = [{name: tuple(a.shape) for name, a in one.items() if hasattr(a, "shape")} for _, one in samples]
    if are_arrays and shapes and all(_look_like_rows(own.values(), alone) for own in shapes):
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes[0].items())
        doubt = (
            f"The arrays in {listing.url} share their first axis ({listed}), so a file may hold many samples."
        )
        raise Question(doubt, _ROWS_OR_NOT)
    if not may_be_many:
        return
    for own, sample in samples:
        for column, file in own.items():
            is_suspect = (is_lone and _may_be_a_piece(listing, file)) or alone or is_counted_piece(file.name)
            value = sample.get(column, sample)  # a file's dict is spread over the columns
            form = _BY_START.match(value) if isinstance(value, bytes) else None
            if form:
                raise _refusal(listing, file, form.lastgroup)
            if is_suspect and _holds_many(value):
                raise _refusal(listing, file)
    if is_lone and not source.reader.hdf5 and extension(min(largest).name) not in KNOWN:
        listing.left_out.append(
            f"Each of the {len(source):,} file(s) becomes one sample, since `upload` cannot look into their "
            "format. If a file holds many, give `sk.convert` a generator that yields them; if not, --no-rows "
            "silences this."
        )


def _look_like_rows(shapes: Collection[tuple[int, ...]], alone: bool) -> bool:
    """Whether arrays share a first axis that is neither an image's channels nor its and a mask's height."""
    firsts, seconds = {shape[:1] for shape in shapes}, {shape[1:2] for shape in shapes}
    return len(firsts) == 1 and firsts.pop() > (4,) and (len(seconds) > 1 or (alone and seconds != {()}))


def _holds_many(value: Any) -> bool:
    """Whether this cannot be looked into, or has many lines, many records, or many arrays with labels."""
    if isinstance(value, bytes | str):
        return isinstance(value, bytes) or value.count("\n") >= _MANY
    value = value.value if isinstance(value, JsonValue) else value
    if not isinstance(value, Mapping | list | tuple):
        return False
    parts = list(value.values() if isinstance(value, Mapping) else value)
    shapes = [tuple(part.shape) for part in parts if getattr(part, "ndim", 0)]
    nested = [part for part in parts if isinstance(part, Mapping | list | tuple)]
    labelled = any(shape[1:] and shape[0] >= _MANY and shape[:1] in shapes for shape in shapes)
    return labelled or len(shapes) + len(nested) >= _MANY or any(map(_holds_many, nested))


def _may_be_a_piece(listing: Listing, file: File) -> bool:
    """Whether a file with no partner or class is one of a few large ones. Asks about one that is a table."""
    table, is_few = Document(listing.store, file, file.name), len(listing) <= MOST_DOCUMENTS
    if table.format in (SHEET, JSON_LIST):
        start = b"" if table.is_compressed else table.start(MB)
        rows = start.strip().count(b"\n" if table.format == SHEET else b"{")
        has_id = bare_name(file.name).isdigit() or not is_few
        is_sample = start and (rows < (_MANY if has_id else 2) or _RECORDING.match(start))
        if is_counted_piece(file.name) or not is_sample:
            raise Question(
                f"The tables in {listing.url} may have a sample in each row, or be one sample each.",
                {
                    "For rows": flag("--table", f"*.{file.name.rpartition('.')[2]}"),
                    "For a sample per file": "--no-rows",
                },
            )
    return is_few and file.size > _LARGE_PIECE


def _refusal(listing: Listing, file: File, form: str | None = None, whole: str = "--no-rows") -> ConfigError:
    """`form` is the format, if it is known. `whole` is the flag that stores such files as they are."""
    what = f"is in {form} format, which holds" if form else "may hold"
    remedy = (
        f"Rename such files to end in .{form.lower()}, and each row becomes one"
        if form in ("Parquet", "Arrow")
        else '`upload` cannot take it apart, but `sk.convert` takes a generator that does: see "Formats that '
        "are not read\" in the manual's sources.md"
    )
    return ConfigError(
        f"{where(listing.store, file)} {what} many samples. {remedy}. If each such file is one sample, "
        f"add {whole}."
    )
