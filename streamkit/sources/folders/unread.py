"""Files of many samples in formats that are not read. Storing each as one value would pass for success."""

import re
import shlex
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from streamkit.errors import ConfigError
from streamkit.mds.columns import JsonValue
from streamkit.sources.files.listing import File, Listing, where
from streamkit.sources.files.names import extension
from streamkit.sources.files.values import ARRAYS, IMAGES, TENSORS
from streamkit.sources.folders.columns import Question, is_counted_piece
from streamkit.sources.folders.patterns import Layout
from streamkit.sources.folders.rules import split_name
from streamkit.sources.request import MOST_DOCUMENTS, SourceRequest
from streamkit.units import MB

#: Files that are one recording, scan, document or model each, however large or few.
MEDIA = frozenset(
    (
        *IMAGES,
        *("heic", "avif", "jp2", "exr", "dng", "svg", "pdf"),
        *("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "aif", "aiff", "sph", "mid", "midi"),
        *("mp4", "avi", "mov", "mkv", "webm", "mpg", "mpeg", "m4v"),
        *("nii", "dcm", "nrrd", "mha", "svs", "edf", "obj", "ply", "stl", "off", "glb", "las"),
    )
)
# A table whose first column is a clock that starts at 0 or 1.
_RECORDING = re.compile(
    r"(?i)\W*(?:t|time(?:stamp|step)?|frame|step|sec(?:ond)?s?|ms)(?![a-z]).*\n\"?[01](?:\.0*)?\"?[,;\t]"
)
_MANY = 10
_LARGE_PIECE = 8 * MB


class UnreadFormat(NamedTuple):
    """How to know a format by a file's name or first bytes, and the code that yields its samples."""

    name: str
    names: str
    magic: bytes
    code: str


_YOUR_OWN = """
    def samples():
        for record in read_records(PATH):  # with the format's own library
            yield {"x": record.x, "y": record.y}"""
_FORMATS = (
    UnreadFormat(
        "TFRecord",
        r"\.tf_?rec(?:ords?)?(?:[-_.][^/]*)?$|\.record(?:-\d+-of-\d+)?$|(?:^|/)[^/.]+-\d+-of-\d+$",
        rb"(?!\0{3}).{3}\0{5}(?!\0{2}).{4}\n.{1,4}\n",  # a length, its checksum, and an Example's first tags
        """
    import tensorflow as tf

    def samples():
        for record in tf.data.TFRecordDataset(tf.io.gfile.glob(FILES)):
            features = tf.train.Example.FromString(record.numpy()).features.feature
            yield {name: list(getattr(f, f.WhichOneof("kind")).value) for name, f in features.items()}""",
    ),
    UnreadFormat(
        "LMDB",
        r"(?:^|/)data\.mdb$|\.lmdb$",
        rb".{16}\xde\xc0\xef\xbe",
        """
    import lmdb

    def samples():
        with lmdb.open(PATH, subdir=False, readonly=True, lock=False) as env, env.begin() as records:
            for key, value in records.cursor():
                yield {"key": key.decode(), "data": value}""",
    ),
    UnreadFormat(
        "Zarr",
        r"\.zarr/",
        b"",
        """
    import zarr

    def samples():
        opened = zarr.open(FOLDER, mode="r")
        arrays = dict(opened.arrays()) if isinstance(opened, zarr.Group) else {"data": opened}
        for start in range(0, max(array.shape[0] for array in arrays.values()), 256):
            for row in zip(*(array[start : start + 256] for array in arrays.values()), strict=True):
                yield dict(zip(arrays, row))""",
    ),
    UnreadFormat(
        "SQLite",
        r"\.(?:sqlite3?|db3?)$",
        rb"SQLite format 3\x00",
        """
    import sqlite3

    def samples():
        database = sqlite3.connect(PATH)
        database.row_factory = sqlite3.Row
        yield from map(dict, database.execute("SELECT * FROM your_table"))
        database.close()""",
    ),
    *(
        UnreadFormat(name, names, magic, _YOUR_OWN)
        for name, names, magic in (
            ("Avro", r"\.avro$", rb"Obj\x01"),
            ("ORC", r"\.orc$", b""),
            ("DuckDB", r"\.duckdb$", rb".{8}DUCK"),
            ("LevelDB or RocksDB", r"(?:^|/)\d+\.(?:ldb|sst)$", b""),
            ("RecordIO", r"\.(?:rec|recordio)$", rb"\x0a\x23\xd7\xce"),
            ("ArrayRecord", r"\.array_?record(?:-[^/]*)?$", b""),
            ("Lance", r"\.lance$", b""),
            ("FFCV", r"\.beton$", b""),
            ("AnnData", r"\.h5ad$", b""),
            ("WARC", r"\.(?:warc|wet)(?:\.gz)?$", rb"WARC/\d"),
            ("MNIST's IDX", r"idx\d-ubyte(?:\.gz)?$", b""),
            ("CIFAR's", r"(?:^|/)(?:data_batch_\d|test_batch)(?:\.bin)?$", b""),
            ("litdata's", r"(?:^|/)chunk-\d+-\d+(?:\.\w+)?\.bin$", b""),
        )
    ),
)
_ZARR = _FORMATS[2]
_UNKNOWN = UnreadFormat("", "", b"", _YOUR_OWN)
_LINES = """
    def samples():
        with open(PATH, encoding="utf-8") as lines:
            yield from ({"text": line.rstrip("\\n")} for line in lines)"""
_ITEMS = """
    import json

    def samples():
        with open(PATH, encoding="utf-8") as file:
            yield from json.load(file)  # or the list within it"""
_ARRAYS = """
    import numpy as np
    import torch

    def samples():
        held = LOAD
        for x, y in zip(held["x"], held["y"], strict=True):  # or however it holds them
            yield {"x": x, "y": y}"""
_SHEET = re.compile(r"(?i)\.(?:xlsx?|ods|[ct]sv\.(?:gz|bz2|xz|zst))$")
_SHEET_ROWS = """
    import pandas as pd

    def samples():
        yield from LOAD.to_dict("records")"""
_ROWS_BY_START = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow"}
_ANY_NAME = re.compile("|".join(form.names for form in _FORMATS), re.I)
# Without their anchors, which a listing's packed names do not have.
_HINTS = rb"(?i:rec|-of-|db|zarr|sqlite|avro|\.orc|\.sst|lance|beton|h5ad|warc|\.wet|ubyte|_batch|chunk-)"


def is_media(name: str) -> bool:
    return extension(name.removesuffix(".gz")) in MEDIA or name.endswith("{image}")


def refuse_known_formats(request: SourceRequest) -> None:
    """By their names, unless they are parts of samples that have a picture or a recording, or mere strays."""
    listing, layout = request.listing, request.layout
    patterns = layout.patterns if isinstance(layout, Layout) else {}
    if any(map(is_media, patterns.values())) or (patterns and patterns.keys() <= set(request.raw)):
        return
    markers = [listing[n] for n in listing.search(rb"zarr\.json") if listing[n].endswith("zarr.json")]
    if markers := sorted(markers + listing.zarr_markers, key=len):
        raise _refusal(listing, File(markers[0], 0, 0), _ZARR, isinstance(layout, Layout))
    numbers = [number for number in listing.search(_HINTS) if _ANY_NAME.search(listing[number])]
    is_data = isinstance(layout, Layout) and len(patterns) == 1 and not set(numbers) <= set(layout.unmatched)
    is_data |= bool(
        numbers and not patterns and not listing.with_extension(*MEDIA)
    )  # nothing else explains it
    if is_data or 2 * sum(listing.sizes[number] for number in numbers) > sum(listing.sizes):
        if len(patterns) > 1 and any(extension(pattern) in ARRAYS for pattern in patterns.values()):
            return
        file = max(map(listing.file, numbers), key=lambda file: (file.size, file.name))
        form = next(form for form in _FORMATS if re.search(form.names, file.name, re.I))
        raise _refusal(listing, file, form, isinstance(layout, Layout))


def refuse_by_content(listing: Listing, file: File, value: Any, suspect: bool) -> None:
    """`value` is what the file would be stored as. A `suspect` one is named or placed like a dataset."""
    if isinstance(value, bytes):
        known = (form for form in _FORMATS if form.magic and re.match(form.magic, value[:32], re.S))
        if form := next(known, _UNKNOWN if suspect else None):
            raise _refusal(listing, file, form)
    elif suspect and isinstance(value, str) and value.count("\n") >= _MANY:
        raise _refusal(listing, file, _UNKNOWN._replace(code=_LINES))
    elif suspect and isinstance(value, JsonValue):
        inner = value.value.values() if isinstance(value.value, Mapping) else ()
        if any(isinstance(one, list | Mapping) and len(one) >= _MANY for one in (value.value, *inner)):
            raise _refusal(listing, file, _UNKNOWN._replace(code=_ITEMS))
    elif suspect and extension(file.name) in ARRAYS and _holds_many(value):
        load = "torch.load(PATH)" if extension(file.name) in TENSORS else "np.load(PATH)"
        raise _refusal(listing, file, _UNKNOWN._replace(code=_ARRAYS.replace("LOAD", load)))


def _holds_many(value: Any) -> bool:
    """Whether this has a long stack of arrays with a value for each, or a long list of records."""
    parts = list(
        value.values() if isinstance(value, Mapping) else value if type(value) in (list, tuple) else ()
    )
    shapes = [tuple(part.shape) for part in parts if hasattr(part, "shape")]
    if any(len(shape) > 1 and shape[0] >= _MANY and shape[:1] in shapes for shape in shapes):
        return True
    records = sum(
        isinstance(part, Mapping | tuple | list) or bool(getattr(part, "ndim", 0)) for part in parts
    )
    return records >= _MANY or any(map(_holds_many, parts))


def refuse_pieces(listing: Listing, file: File, value: Any) -> None:
    """A file with no partner or class may be a piece of a dataset, though its name does not say so."""
    kind, few = extension(file.name), len(listing) <= MOST_DOCUMENTS
    if kind in ("csv", "tsv") and isinstance(value, str):
        has_id = split_name(file.name)[1].isdigit() or not few
        is_sample = value.strip().count("\n") < (_MANY if has_id else 2) or _RECORDING.match(value)
        if is_counted_piece(file.name) or not is_sample:
            names = shlex.quote(f"*.{file.name.rpartition('.')[2]}")
            raise Question(
                f"The tables in {listing.url} may have a sample in each row, or be one sample each.",
                {"For rows": f"--table {names}", "For a sample per file": "--no-rows"},
            )
    elif isinstance(value, bytes) and value.startswith(tuple(_ROWS_BY_START)):
        ending = next(ending for start, ending in _ROWS_BY_START.items() if value.startswith(start))
        raise ConfigError(
            f"{where(listing.store, file)} is in {ending.title()} format, which holds many samples. Rename "
            f"such files to end in .{ending}, and each row becomes one. If each file is one, add --no-rows."
        )
    elif _SHEET.search(file.name):
        load = "pd.read_csv(PATH, sep=None, engine='python')" if "sv." in file.name else "pd.read_excel(PATH)"
        raise _refusal(listing, file, _UNKNOWN._replace(code=_SHEET_ROWS.replace("LOAD", load)))
    elif isinstance(value, JsonValue) and isinstance(items := value.value, list):
        refuse_by_content(listing, file, value, len(items) > len(listing) and isinstance(items[0], Mapping))
    else:
        refuse_by_content(listing, file, value, few and file.size > _LARGE_PIECE)


def _refusal(listing: Listing, file: File, form: UnreadFormat, has_layout: bool = True) -> ConfigError:
    store, (folder, _, name) = listing.store, file.name.rpartition("/")
    alike = re.sub(r"\d+(?=-of-|\D*$)", "*", name, count=1)
    # The code reads a file on the user's disk, where it has to be put first if it is elsewhere.
    base = Path(store.url) if store.folder and not listing.members else None
    places = {"PATH": file.name, "FILES": f"{folder}/{alike}".lstrip("/"), "FOLDER": folder}
    code = re.sub(
        r"\b(PATH|FILES|FOLDER)\b",
        lambda word: repr(str(base / places[word[0]]) if base else places[word[0]] or "."),
        textwrap.dedent(form.code).strip(),
    )
    program = f'import streamkit as sk\n\n{code}\n\nsk.convert(samples(), "DEST")'
    what = f"is in {form.name} format, which holds" if form.name else "may hold"
    copy = "" if base else ", on a copy on your disk"
    many = "PATH" in form.code and len(listing.with_extension(extension(name))) > 1
    others = "Loop over the other such files in the same way. " if many else ""
    whole = "--no-rows" if has_layout else "--column data='{key}'"
    return ConfigError(
        f"{where(store, file)} {what} many samples, and `upload` cannot take it apart. These lines "
        f"do{copy}:\n\n{textwrap.indent(program, '    ')}\n\n"
        f"{others}If each such file is one sample, add {whole}."
    )
