"""A dataset's first samples, as a table and as a picture."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from streamkit.errors import ConfigError, DataError
from streamkit.mds.decoder import Decoder
from streamkit.mds.index import Index
from streamkit.mds.meaning import meaning_of
from streamkit.mds.stored import stored_samples
from streamkit.media.errors import ImageError
from streamkit.stores import Location, Options, Store
from streamkit.tools.contact_sheet import contact_sheet
from streamkit.tools.datasets import readable_at
from streamkit.tools.summary import summary


def preview(url: Location, count: int, png: Path | None, options: Options) -> None:
    """Print the first `count` samples of each split at `url`, and draw their images into `png`."""
    datasets, parquet = readable_at(url, options)
    shown = []
    for split, (store, index) in datasets.items():
        read = parquet[split].samples if parquet else partial(stored_samples, store, index.layers)
        samples = list(_first_samples(store, index, read, count))
        print(
            f"{store.url_of(split if parquet else '')}: {len(samples)} of {index.samples:,} samples",
            *_table(samples),
            "",
            sep="\n",
        )
        meaning = meaning_of(index)
        shown += [(split, sample, meaning) for sample in samples]
    if png:
        sheet = contact_sheet(shown)
        if sheet is None:
            raise ConfigError("No column holds images, or arrays shaped like them. Leave out --png.")
        sheet.save(png, "PNG")
        print(f"Wrote {png}.")


def _first_samples(
    store: Store, index: Index, read: Callable[[int], Iterator[Any]], count: int
) -> Iterator[dict[str, Any]]:
    """Samples as flat dicts by column. Pickles are never opened."""
    types = index.joined.schema.root.column_types()
    safe = [name for name, kind in types.items() if kind.encoding != "pkl"]
    decoder = Decoder(index.joined.schema, safe, kinds=meaning_of(index).kinds)
    for number, shard in enumerate(index.shards):
        if count <= 0:
            return
        for row, (parts, nulls) in enumerate(islice(read(number), count)):
            try:
                values = {name: _value(decoder, name, parts[name], nulls) for name in safe}
            except Exception as error:
                raise DataError(
                    f"Sample {row} of {store.url_of(shard.stored.name)} cannot be decoded ({error}). Write "
                    "the dataset again."
                ) from None
            yield {name: values.get(name, "(a pickle)") for name in types}
        count -= shard.samples


def _value(decoder: Decoder, column: str, data: memoryview, nulls: Collection[str]) -> Any:
    try:
        return decoder.build({column: data}, nulls)[column]
    except ImageError:  # a sound file, which only "bytes" gives whole
        return bytes(data)


def _table(samples: list[dict[str, Any]]) -> Iterator[str]:
    rows: list[Mapping[str, str]] = [{name: name for name in samples[0]}] if samples else []
    rows += [{name: summary(value) for name, value in sample.items()} for sample in samples]
    for row in rows:
        yield "  ".join(text.ljust(max(len(r[name]) for r in rows)) for name, text in row.items()).rstrip()
