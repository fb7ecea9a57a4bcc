"""A table in memory: a DataFrame, a pyarrow Table, or anything else that hands its rows to Arrow."""

from streamkit.errors import ConfigError
from streamkit.sources.base import Source, cause_of
from streamkit.sources.detect import register
from streamkit.sources.request import SourceRequest

_AS_DICTS = "Give its rows as dicts instead, as pandas' `to_dict('records')` and pyarrow's `to_pylist()` do."


@register("items")
def open_frame(request: SourceRequest) -> Source | None:
    """A table's `[i]` is a column, so it must never be read as a sequence."""
    given, kind = request.source, type(request.source)
    has_columns = hasattr(kind, "columns") or hasattr(kind, "schema")  # a Series has a stream too
    if request.option != "items" or not (has_columns and hasattr(kind, "__arrow_c_stream__")):
        return None
    if request.transform is not None:
        raise ConfigError(f"`transform` needs items, not a {kind.__name__}. {_AS_DICTS}")
    import pyarrow as pa  # it is slow to import

    from streamkit.sources.objects.arrow import spooled_source
    from streamkit.sources.tables.arrow.columns import columns_of
    from streamkit.sources.tables.arrow.files import in_pieces

    try:
        batches = pa.RecordBatchReader.from_stream(given)
        columns = columns_of(batches.schema)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise ConfigError(f"Arrow cannot hold this {kind.__name__}: {cause_of(error)}. {_AS_DICTS}") from None
    tables = (pa.Table.from_batches([piece]) for batch in batches for piece in in_pieces(batch))
    source = spooled_source(request, columns, {"": tables})
    source.description = f"the rows of a {kind.__name__}"
    return source
