"""What a catalog says of each column: its range, and how often each class occurs."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamkit.cache.catalogs import keeps_catalogs, open_kept_catalog
from streamkit.cache.folder import CacheFolder
from streamkit.cache.provider import Origin
from streamkit.catalog.file import CatalogFile
from streamkit.errors import DataError, NotFoundError
from streamkit.mds.index import Index, no_catalog
from streamkit.mds.kinds import LABEL
from streamkit.mds.meaning import Meaning
from streamkit.stores import Store
from streamkit.tools.summary import class_name, summary

_MOST_COUNTED, _MOST_SHOWN = 1000, 10


def catalog_facts(store: Store, index: Index) -> dict[str, Any]:
    """The catalog's `url` and its `columns`, or the `problem` that there is with it."""
    if index.catalog:
        try:
            return _facts(CatalogFile.fetch(store, index), store.url_of(index.catalog.name), index)
        except (DataError, NotFoundError) as error:
            return {"problem": str(error)}
    cache = CacheFolder()
    if keeps_catalogs(cache):
        with open_kept_catalog(Origin([store], in_place=False), cache) as kept:
            if kept:
                return _facts(CatalogFile(kept, index, kept.name), kept.name, index)
    return {"problem": no_catalog(store.url)}


def _facts(catalog: CatalogFile, url: str, index: Index) -> dict[str, Any]:
    names = [name for name in catalog.schema.names if name != "key"]
    stored = set(index.joined.schema.names)
    # One column at a time, since all of a large catalog may not fit in memory.
    return {"url": url, "columns": {n: _column_facts(catalog.read([n])[n], n in stored) for n in names}}


def _column_facts(values: pa.ChunkedArray, stored: bool) -> dict[str, Any]:
    """A column's gaps and range; and its counts, if it is `stored` and so may hold classes."""
    facts: dict[str, Any] = {"missing": values.null_count}
    if values.null_count == len(values):
        return facts
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        bounds = pc.min_max(values).as_py()
        facts |= {name: n if math.isfinite(n) else str(n) for name, n in bounds.items()}  # JSON has no NaN
    if stored and not pa.types.is_floating(values.type):
        counts = pc.value_counts(values.drop_null())
        facts["distinct"] = len(counts)
        if len(counts) <= _MOST_COUNTED:
            facts["counts"] = sorted([item["values"], item["counts"]] for item in counts.to_pylist())
    return facts


def catalog_lines(facts: Mapping[str, Any], meaning: Meaning) -> Iterator[str]:
    """The lines that `info` prints for `catalog_facts`."""
    if "problem" in facts:
        yield f"  {facts['problem']}"
        return
    yield "  In the catalog:" if facts["columns"] else "  The catalog has no columns but the key."
    width = max(map(len, facts["columns"]), default=0)
    for name, column in facts["columns"].items():
        yield f"    {name:<{width}}  {'; '.join(_phrases(name, column, meaning))}"


def _phrases(name: str, column: Mapping[str, Any], meaning: Meaning) -> Iterator[str]:
    has_classes = meaning.classes and meaning.kinds.get(name) == LABEL
    counts = column.get("counts", ())
    most = max((count for _, count in counts), default=0)
    many = len(counts) > _MOST_SHOWN and most > 1
    # Values that never repeat are ids or measurements.
    if counts and (has_classes or (most > 1 and not many)):
        more = f", and {len(counts) - _MOST_SHOWN:,} more" if len(counts) > _MOST_SHOWN else ""
        shown = (f"{class_name(meaning, name, value)} ({count:,})" for value, count in counts[:_MOST_SHOWN])
        yield ", ".join(shown) + more
    elif "min" in column:
        yield " to ".join(dict.fromkeys([summary(column["min"]), summary(column["max"])]))
    elif "distinct" in column and not many:
        yield f"{column['distinct']:,} different"
    if many:
        yield f"{len(counts):,} values, with {min(count for _, count in counts):,} to {most:,} samples each"
    if column["missing"]:
        yield f"{column['missing']:,} None"
