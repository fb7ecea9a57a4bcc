"""`pack`: how many rows each shard gives, worked out from the catalog one shard at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streamkit.errors import ConfigError
from streamkit.mds.index import Index
from streamkit.read.dataset.catalog import catalog_columns, catalog_contents, rows_by_shard
from streamkit.read.dataset.description import Description, OpenStream, processor_for
from streamkit.read.dataset.options import DatasetOptions
from streamkit.read.stages.packs import OUTDATED, Packing, count_rows, lengths_in
from streamkit.units import whole_number

_LONGEST_ROW = 1 << 24


def packed(view: Description, column: str, length: int, cut: bool) -> Description:
    """The view whose samples are rows of `length` tokens, made of the documents of `view`."""
    length = whole_number(length, "length", 1)
    if length > _LONGEST_ROW:
        raise ConfigError(f"length={length:,} is over the {_LONGEST_ROW:,} tokens that a row may have.")
    if view.processor.runs_user_code or any(stream.sample_weights for stream in view.streams):
        raise ConfigError(
            "`pack` goes by the stored tokens, so it takes no dataset with a transform, a `__getitem__` or "
            "samples' weights. Give the packed dataset a transform with `with_options`, and weigh packed "
            "streams in a mix."
        )
    streams = []
    for number, (stream, known) in enumerate(zip(view.streams, catalog_columns(view), strict=True)):
        packing = _packing(view, number, known, column, length, bool(cut))
        origin = stream.origin.with_columns(packing.read)
        streams.append(replace(stream, origin=origin, chosen=None, packing=packing, options=DatasetOptions()))
    options = view.options._replace(columns=None, kinds=None, decode_images="pil")
    call = f"pack({column!r}, {length}{', cut=True' * bool(cut)})"
    processor = processor_for(streams, options, view.local)
    return replace(
        view, streams=streams, options=options, processor=processor, listing=None, calls=(*view.calls, call)
    )


def _packing(
    view: Description, number: int, known: Sequence[str], column: str, length: int, cut: bool
) -> Packing:
    """How stream `number` is packed. `known` are the columns of its catalog."""
    stream, spec = view.streams[number], view.processor.specs[number]
    index = stream.origin.index
    shapes = index.joined.shapes or {}
    sequences = [
        field.name
        for path, field in spec.fields
        if len(path) == 1
        and field.type
        and (f"{field.name}_length" in known or len(shapes.get(field.name) or ()) == 1)
    ]
    if column not in sequences:
        raise ConfigError(
            f"`pack` needs a column of tokens, as lists or arrays, and {column!r} is none among those that "
            f"are read. {catalog_contents(view)}"
        )
    companions = [name for name in sequences if name not in (column, "input_ids", *OUTDATED)]
    read = [column, *companions, *({"attention_mask"} & set(sequences))]
    rows, first = [], 0
    for table in rows_by_shard(view, number, [f"{name}_length" for name in read]):
        start, first = first, first + len(table)
        own = np.arange(start, first)
        if stream.chosen is not None:
            own = stream.chosen[slice(*np.searchsorted(stream.chosen, [start, first]))]
        lengths = {name: lengths_in(table, name, index)[own - start] for name in (column, *companions)}
        _check(stream, column, own, lengths)
        rows.append(count_rows(lengths[column], length, cut))
    types = {
        name: "float32" if _holds_floats(index, name) and name != "labels" else "int64" for name in companions
    }
    return Packing(column, length, cut, types, read, stream.chosen, np.array(rows, np.int64))


def _holds_floats(index: Index, name: str) -> bool:
    schema = index.joined.schema
    return "float" in "".join(schema.types[schema.names.index(name)])


def _check(stream: OpenStream, column: str, numbers: np.ndarray, lengths: dict[str, np.ndarray]) -> None:
    """Refuse an empty document, or one whose other columns are not as long as its tokens."""
    is_empty = lengths[column] <= 0
    if is_empty.any():
        raise ConfigError(
            f"Sample {numbers[is_empty][0]} of {stream.origin.url} has no tokens in {column!r}. Leave such "
            f"samples out, as in filter(pyarrow.compute.field('{column}_length') > 0)."
        )
    for name, own in lengths.items():
        differs = own != lengths[column]
        if differs.any():
            raise ConfigError(
                f"Sample {numbers[differs][0]} of {stream.origin.url} has {lengths[column][differs][0]:,} "
                f"token(s) in {column!r} but {max(own[differs][0], 0):,} in {name!r}, so they cannot be "
                "packed together. If it does not belong to the tokens, leave it out with `columns`."
            )
