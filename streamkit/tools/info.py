"""A dataset's splits, size and columns, for a person or as JSON."""

import json
from itertools import chain
from typing import Any

from streamkit.mds.classes import by_number
from streamkit.mds.index import Index
from streamkit.mds.meaning import meaning_of
from streamkit.stores import Location, Options, Store, open_store
from streamkit.tools.datasets import passed_over, readable_at
from streamkit.tools.statistics import catalog_facts, catalog_lines
from streamkit.units import format_size
from streamkit.write.describe import column_lines, describe_columns

_BOOKKEEPING = ("uploads", "checksums", "class_lists", "first_keys")


def info(url: Location, as_json: bool, options: Options) -> None:
    """Print what the indexes and catalogs at `url` say. No shard is read."""
    store = open_store(url, options)
    datasets, parquet = readable_at(url, options)
    facts = {name: _facts(*dataset) for name, dataset in datasets.items()}
    for name, origin in parquet.items():
        listed = f"Parquet, read where it lies. Views can use {', '.join(origin.own_catalog.names)}."
        facts[name] |= {"url": store.url_of(name), "catalog": {"problem": listed}}
    if as_json:
        totals = {
            name: sum(split[name] for split in facts.values()) for name in ("samples", "shards", "bytes")
        }
        print(json.dumps(facts.get("") or {"url": store.url, **totals, "splits": facts}, indent=2))
        return
    for name, (_, index) in datasets.items():
        own = facts[name]
        size = format_size(own["bytes"])
        if own["compression"]:
            size += f" ({format_size(own['stored_bytes'])} with {', '.join(own['compression'])})"
        print(f"{own['url']}: {own['samples']:,} samples in {own['shards']:,} shard(s), {size}")
        print(*column_lines(index.joined.schema, index.joined.shapes), sep="\n")
        meaning = meaning_of(index)
        kinds = meaning.notes.get("kinds")
        if kinds:
            print("  Kinds: " + ", ".join(map("=".join, kinds.items())))
        if meaning.classes:
            pairs = list(by_number(meaning.classes).items())
            more = f", and {len(pairs) - 10:,} more" if len(pairs) > 10 else ""
            print("  Classes: " + ", ".join(f"{number} {label}" for number, label in pairs[:10]) + more)
        if index.versions:
            print(f"  Version: {index.version}")
        if index.added:
            print(f"  Added: {', '.join(index.added)}")
        print(*catalog_lines(own["catalog"], meaning), sep="\n")
    if not parquet:
        for line in chain(*passed_over(store, datasets)):
            print(line)


def _facts(store: Store, index: Index) -> dict[str, Any]:
    return {
        "url": store.url,
        "version": index.version,
        "samples": index.samples,
        "shards": len(index.shards),
        "bytes": sum(shard.raw.size for shard in index.all_shards),
        "stored_bytes": sum(shard.stored.size for shard in index.all_shards),
        "largest_shard_bytes": max(shard.raw.size for shard in index.shards),
        "compression": sorted({shard.compression for shard in index.shards if shard.compression}),
        "columns": describe_columns(index.joined.schema, index.joined.shapes),
        "added_columns": list(index.added),
        "catalog": catalog_facts(store, index),
        "metadata": {name: value for name, value in index.metadata.items() if name not in _BOOKKEEPING},
    }
