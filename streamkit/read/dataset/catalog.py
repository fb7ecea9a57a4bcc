"""Reading the catalogs of a dataset's streams. pyarrow is imported only then."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from streamkit.cache.catalogs import open_catalog, open_kept_catalog
from streamkit.errors import ConfigError, DataError, NotFoundError
from streamkit.mds.classes import renumbered
from streamkit.mds.index import no_catalog, read_index
from streamkit.mds.shard import FileInfo
from streamkit.read.dataset.description import Description
from streamkit.read.stages.spec import STREAM

if TYPE_CHECKING:
    import pyarrow as pa

    from streamkit.catalog.file import CatalogFile
    from streamkit.catalog.ledger import Ledger


def catalog_columns(description: Description) -> list[list[Any]]:
    """The columns of each stream's catalog."""
    names = []
    for stream, spec in enumerate(description.processor.specs):
        with _opened(description, stream) as catalog:
            names.append([*catalog.names, *spec.constants])
    return names


def stream_catalogs(description: Description, columns: Collection[str] | None = None) -> Iterator[pa.Table]:
    """For each stream, the rows of its chosen samples in stored order, with those `columns` that it has."""
    for number, stream in enumerate(description.streams):
        table = as_served(description, number, stored_catalog(description, number, columns), columns)
        chosen = stream.chosen
        if chosen is not None:
            # `take` would first join all of a column's chunks, which fails for more than 2 GB of text.
            kept = np.zeros(len(table), bool)
            kept[chosen] = True
            table = table.filter(kept)
            table = table if len(table) == len(chosen) else table.take(np.cumsum(kept)[chosen] - 1)
        yield table


def stored_catalog(description: Description, stream: int, columns: Collection[str] | None) -> pa.Table:
    """The rows of all of a stream's stored samples."""
    with _opened(description, stream) as catalog:
        wanted = catalog.usual_names if columns is None else columns
        table = catalog.read([name for name in catalog.names if name in wanted])
    for name, length in constant_lengths(description, stream).items():
        if name in wanted and name not in table.column_names:
            table = table.append_column(name, [np.full(len(table), length)])
    return table


def constant_lengths(description: Description, stream: int) -> dict[str, int]:
    """The `_length` columns that a catalog leaves out, since their arrays all have one shape."""
    shapes = description.streams[stream].origin.index.joined.shapes or {}
    return {f"{name}_length": shape[0] for name, shape in shapes.items() if shape}


def rows_by_shard(description: Description, stream: int, columns: Collection[str]) -> Iterator[pa.Table]:
    """A stream's catalog, a shard at a time, so that it may be of any size."""
    with _opened(description, stream) as catalog:
        yield from catalog.by_shard([name for name in catalog.names if name in columns])


def as_served(
    description: Description, stream: int, table: pa.Table, columns: Collection[str] | None
) -> pa.Table:
    """Stored rows, with the mix's class numbers and the stream's name."""
    import pyarrow as pa

    spec, name = description.processor.specs[stream], description.streams[stream].name
    for column in set(spec.meaning.numbered) & set(table.column_names):
        kind = table[column].type
        if spec.renumbering and pa.types.is_integer(kind):
            labels = renumbered(table[column].fill_null(0).to_numpy(), spec.renumbering)
            array = pa.array(labels, kind, mask=table[column].is_null().to_numpy())
            table = table.set_column(table.column_names.index(column), column, array)
    if spec.constants and (columns is None or STREAM in columns):
        table = table.append_column(STREAM, pa.repeat(pa.scalar(name, pa.string()), len(table)))
    return table


def ledger_of(description: Description, stream: int) -> Ledger:
    """The record of a stream's corrected and deleted samples."""
    from streamkit.catalog.ledger import Ledger

    origin = description.streams[stream].origin

    def read(info: FileInfo) -> bytes:
        with open_catalog(origin, info, description.processor.shards.cache) as file:
            file.seek(0)
            return file.read()

    try:
        data = origin.index.ledger and read(origin.index.ledger)
    except NotFoundError:  # a later one has taken its place, and has all that it had
        later = read_index(origin.stores[0])
        if not (later.ledger and later.descends_from(origin.index)):
            raise
        data = read(later.ledger)
    return Ledger.parse(data or None, origin.index.version)


def catalog_of(description: Description, columns: Sequence[str] | None = None) -> pa.Table:
    """A row for each of the dataset's rows. A column that a stream lacks is null there."""
    from streamkit.catalog.file import stacked

    columns = [columns] if isinstance(columns, str) else columns or None
    tables = list(stream_catalogs(description, columns))
    names = list(dict.fromkeys(name for table in tables for name in table.column_names))
    for name in columns or ():
        if name not in names:
            raise ConfigError(f"Found no column {name!r}. {catalog_contents(description)}")
    return description.listed(stacked(tables, columns or names))


def catalog_contents(description: Description) -> str:
    """Sentences that say which columns the catalog has, for the error about one that it lacks."""
    by_stream = catalog_columns(description)
    names = dict.fromkeys(chain.from_iterable(by_stream))
    message = f"The catalog has {', '.join(map(repr, names))}."
    schemas = [stream.origin.index.joined.schema for stream in description.streams]
    stored = dict.fromkeys(name for schema in schemas for name in schema.names)
    others = [name for name in stored if name not in names]
    if others:
        message += (
            f" It leaves out {', '.join(map(repr, others))}, since it holds only numbers, bools and texts of "
            "up to 256 bytes. `add_columns` can compute such a column from them."
        )
        if any(kind.encoding == "bytes" for schema in schemas for kind in schema.types):
            message += " If sounds lack their durations, run `streamkit catalog --rebuild`."
    for stream, own in zip(description.streams, by_stream, strict=True):
        lacking = [name for name in names if name not in own]
        if lacking:
            return (
                f"{message} But {stream.origin.url} lacks {', '.join(map(repr, lacking))}. Make the view of "
                "the dataset that has the column, and mix that, as in `Stream(web.filter(...))`."
            )
    return message


@contextmanager
def _opened(description: Description, stream: int) -> Iterator[CatalogFile]:
    """Open a stream's catalog: the stored one, one built on this machine, or one stored since."""
    from streamkit.catalog.file import CatalogFile

    description.refuse_if_packed()
    origin, cache = description.streams[stream].origin, description.processor.shards.cache
    store, index = origin.stores[0], origin.index
    if origin.own_catalog:
        yield origin.own_catalog
        return
    with ExitStack() as stack:
        try:
            if not index.catalog:
                raise ConfigError(no_catalog(origin.url))
            file = stack.enter_context(open_catalog(origin, index.catalog, cache))
            catalog = CatalogFile(file, index, store.url_of(index.catalog.name))
        except (ConfigError, NotFoundError, DataError):
            kept = stack.enter_context(open_kept_catalog(origin, cache))
            if kept:
                catalog = CatalogFile(kept, index, kept.name)
            else:  # `streamkit catalog` may have built another since the dataset was opened
                later = read_index(store)
                if (
                    later.all_shards != index.all_shards
                    or not later.catalog
                    or later.catalog == index.catalog
                ):
                    raise
                file = stack.enter_context(open_catalog(origin, later.catalog, cache))
                catalog = CatalogFile(file, later, store.url_of(later.catalog.name))
        yield catalog
