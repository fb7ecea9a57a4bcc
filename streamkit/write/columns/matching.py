"""Finding the samples that a user's keys name, through the catalogs of a dataset's splits."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamkit.catalog.file import CatalogFile
from streamkit.errors import ConfigError
from streamkit.mds.index import Index, no_catalog
from streamkit.mds.stored import Datasets
from streamkit.stores import Store
from streamkit.write.commit.permission import SHARES

_EXAMPLES = 3


class KeyMatch:
    """Looks for `keys` in the column `on` of each split's catalog."""

    def __init__(self, keys: Any, datasets: Datasets, on: str) -> None:
        self.keys = _as_text(keys)
        self._stored = {split: _as_text(_column(*dataset, on)) for split, dataset in datasets.items()}
        self.url = " and ".join(store.url for store, _ in datasets.values())
        #: By split, for each sample: the place of its key among those given, or -1.
        self.places = {
            split: pc.index_in(own, self.keys, skip_nulls=True).fill_null(-1).to_numpy()
            for split, own in self._stored.items()
        }
        found = {split: own.filter(self.places[split] >= 0) for split, own in self._stored.items()}
        self._found = pa.concat_arrays(list(map(pc.unique, found.values())))
        # Splits that one source was divided into mean the same by a value, as by a person's id.
        is_one_source = on != "key" and all(SHARES in index.metadata for _, index in datasets.values())
        shared = describe_keys(_repeated(self._found), "key(s) are in more than one split")
        if shared and not is_one_source:
            raise ConfigError(
                f"In {self.url}, {shared[0]}, so it is not clear which sample is meant. Change each split on "
                "its own, by its own URL."
            )
        for split, (store, index) in datasets.items():
            if on != "key":
                break
            repeated = _repeated(found[split])
            if _has_counted_twice(index, repeated):
                raise ConfigError(
                    f"In {store.url}, separate uploads gave unrelated samples the same numbers as keys, such "
                    f"as {repeated[0].as_py()!r}. Name another column that tells them apart (on=, --on)."
                )

    @property
    def unknown(self) -> pa.Array:
        """The keys that no sample has."""
        return self.keys.filter(pc.invert(pc.is_in(self.keys, self._found, skip_nulls=True)))

    @property
    def faults(self) -> list[str]:
        """Phrases about the keys that are repeated or unknown, which a table must not have."""
        return [
            *describe_keys(_repeated(self.keys), "key(s) have more than one row"),
            *describe_keys(self.unknown, "row(s) have a key that no sample has"),
        ]

    def not_given(self) -> list[str]:
        """A phrase about the samples whose keys were not given, if there are any."""
        missing = pa.concat_arrays(
            [own.filter(self.places[split] < 0) for split, own in self._stored.items()]
        )
        return describe_keys(missing, "sample(s) have no row")


def _column(store: Store, index: Index, on: str) -> pa.ChunkedArray:
    if not index.catalog:
        raise ConfigError(f"Keys are looked up in the catalog. {no_catalog(store.url)}")
    catalog = CatalogFile.fetch(store, index)
    names = [name for name in catalog.schema.names if name in index.joined.schema.names]
    if on not in names:
        raise ConfigError(
            f"The catalog of {store.url} has no column {on!r} to join on. Name another that tells the "
            f"samples apart (on=, --on; it has {', '.join(map(repr, names)) or 'none'}), or add one with a "
            "function."
        )
    return catalog.read([on])[on]


def _has_counted_twice(index: Index, repeated: pa.Array) -> bool:
    """Whether the `repeated` keys are numbers that several uploads each made up from 0.

    The parts of a merge do so, as did each append of release 0.2.
    """
    is_merged = len({shard.stored.name.rpartition("/")[0] for shard in index.shards}) > 1
    is_from_several = is_merged or len(index.metadata.get("uploads", ())) > index.version
    return is_from_several and bool(len(repeated)) and bool(pc.all(pc.utf8_is_digit(repeated)).as_py())


def _as_text(keys: Any) -> pa.Array:
    """Keys as an Arrow array of text, since one side may have as a number what the other has as text."""
    if not isinstance(keys, pa.ChunkedArray):
        items = keys.tolist() if hasattr(keys, "tolist") else list(keys)
        try:
            keys = pa.chunked_array([pa.array(items)])
        except (pa.ArrowException, OverflowError):
            keys = pa.chunked_array([pa.array([None if key is None else str(key) for key in items])])
    try:
        return keys.cast(pa.large_string()).combine_chunks()
    except pa.ArrowException:
        raise ConfigError(f"Keys must be text or numbers, not {keys.type}. Convert them.") from None


def describe_keys(keys: pa.Array, what: str) -> list[str]:
    """A part of a message about these keys, if there are any."""
    examples = ", ".join(f"{key!r:.80}" for key in keys[:_EXAMPLES].to_pylist())
    return [f"{len(keys):,} {what}, such as {examples}"] if len(keys) else []


def _repeated(keys: pa.Array) -> pa.Array:
    counts = pc.value_counts(keys)
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1))
