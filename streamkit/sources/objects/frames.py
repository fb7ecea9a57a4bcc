"""A table in memory: a DataFrame, a pyarrow Table, or anything else that hands its rows to Arrow."""

from collections.abc import Sized

from streamkit.errors import ConfigError
from streamkit.sources.base import Source, cause_of
from streamkit.sources.request import SourceRequest

_AS_DICTS = "Give its rows as dicts instead, as pandas' `to_dict('records')` and pyarrow's `to_pylist()` do."


def open_frame(request: SourceRequest) -> Source | None:
    """The source for a table in memory, or None. It is no sequence, since its `[i]` is a column."""
    given, kind = request.source, type(request.source)
    has_columns = hasattr(kind, "columns") or hasattr(kind, "schema")  # a Series has a stream too
    if not (has_columns and hasattr(kind, "__arrow_c_stream__")):
        return None
    import pyarrow as pa  # it is slow to import

    from streamkit.sources.objects.arrow import spooled_source
    from streamkit.sources.tables.arrow.columns import columns_of, index_ranges, with_fields
    from streamkit.sources.tables.arrow.files import in_pieces

    try:
        batches = pa.RecordBatchReader.from_stream(given)
        index = index_ranges(batches.schema, len(given) if isinstance(given, Sized) else -1)
        columns = columns_of(batches.schema, index)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise ConfigError(f"Arrow cannot hold this {kind.__name__}: {cause_of(error)}. {_AS_DICTS}") from None
    pieces = with_fields((piece for batch in batches for piece in in_pieces(batch)), index)
    tables = (pa.Table.from_batches([piece]) for piece in pieces)
    source = spooled_source(request, columns, {"": tables}, divide=True)
    source.description = f"the rows of a {kind.__name__}"
    return source
