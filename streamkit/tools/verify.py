"""Checking every shard of a dataset against its index, and its catalog against the shards."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat

import pyarrow as pa

from streamkit.catalog.file import CatalogFile, as_type
from streamkit.catalog.rows import side_by_side
from streamkit.catalog.scan import stored_rows
from streamkit.errors import DataError, NotFoundError
from streamkit.mds.index import Index
from streamkit.mds.stored import datasets_at, earlier_versions, read_catalog_file, read_shard, shards_at_once
from streamkit.stores import Location, Options, Store, open_store
from streamkit.threads import threaded
from streamkit.tools.datasets import passed_over, progress_bar, unlisted


def verify(url: Location, options: Options) -> bool:
    """Print the bad shards and catalogs and the lost indexes at `url`, and return whether all is sound."""
    store = open_store(url, options)
    datasets = datasets_at(store)
    broken, hidden = passed_over(store, datasets)
    for line in (*hidden, *broken, *unlisted(datasets)):
        print(line)
    shards = [shard for _, index in datasets.values() for shard in index.all_shards]
    with progress_bar("Verifying", shards) as bar:
        checks = [_Check(*dataset).run(bar.update) for dataset in datasets.values()]
    others = [line for check in checks for line in check.other_faults]
    bad = [line for check in checks for line in check.bad_shards]
    for line in others:
        print(line)
    if bad:
        print(*bad, f"{len(bad):,} of {len(shards):,} shard(s) are bad.", sep="\n")
    elif broken:
        print(
            f"{len(broken):,} folder(s) have no index. The {len(shards):,} shard(s) of the others are sound."
        )
    if bad or broken:
        return False
    samples = sum(index.samples for _, index in datasets.values())
    print(f"All {len(shards):,} shard(s) are sound, with {samples:,} samples.")
    unhashed = sum(not shard.stored.hashes for shard in shards)
    if unhashed:
        print(f"{unhashed:,} of them have no hash, so only their size and the store's checksum were checked.")
    return not others


class _Check:
    """One pass over a dataset, and what it finds wrong."""

    def __init__(self, store: Store, index: Index) -> None:
        self._store, self._index = store, index
        self.bad_shards: list[str] = []
        self.other_faults: list[str] = []

    def run(self, advance: Callable[[int], object]) -> "_Check":
        index, differing = self._index, dict[str, None]()
        results = threaded(self._read, range(len(index.shards)), shards_at_once(index.all_shards))
        for number, ((faults, rows), listed) in enumerate(zip(results, self._listed(), strict=False)):
            advance(index.stored_size(number))
            self.bad_shards += faults
            if rows is not None and listed is not None:
                differing |= dict.fromkeys(
                    name
                    for name in listed.column_names
                    if not (_agrees(listed, rows, name) or _has_stored_sizes(listed, rows, name))
                )
        if differing:
            self.other_faults.append(
                f"The catalog of {self._store.url} differs from the shards in {', '.join(differing)}. "
                f"Run `streamkit catalog {self._store.url} --rebuild`."
            )
        try:
            self._check_history()
        except (DataError, NotFoundError) as error:
            self.other_faults.append(f"The history of {self._store.url} is not whole. {error}")
        return self

    def _check_history(self) -> None:
        """Check the ledger, and the files that only earlier versions use."""
        store, own = self._store, {file.name for file in self._index.files}
        earlier = earlier_versions(store, self._index).values()
        shards = {s.stored.name: s for index in earlier for s in index.all_shards if s.stored.name not in own}
        for _ in threaded(partial(read_shard, store), shards.values(), shards_at_once(shards.values())):
            pass
        for file in filter(None, [self._index.ledger, *(index.catalog for index in earlier)]):
            read_catalog_file(store, file)

    def _listed(self) -> Iterator[pa.Table | None]:
        """The catalog's rows for each shard; and None for ever, once the catalog has failed or ended."""
        try:
            if self._index.catalog:
                yield from CatalogFile.fetch(self._store, self._index).by_shard()
        except (DataError, NotFoundError) as error:
            self.other_faults.append(str(error))
        yield from repeat(None)

    def _read(self, number: int) -> tuple[list[str], pa.Table | None]:
        """What is wrong with a shard's files, and its rows if there is a catalog to compare them with."""
        faults, parts = [], []
        for layer, fields in self._index.layers:
            try:
                if self._index.catalog:
                    parts.append((stored_rows(self._store, layer, layer.shards[number]), fields))
                else:
                    read_shard(self._store, layer.shards[number])
            except (DataError, NotFoundError) as error:
                faults.append(str(error))
        return faults, side_by_side(parts) if parts and not faults else None


def _has_stored_sizes(listed: pa.Table, found: pa.Table, name: str) -> bool:
    """Whether only widths and heights are swapped, as in a catalog from before photos came upright."""
    image, _, measure = name.rpartition("_")
    sides = [f"{image}_width", f"{image}_height"]
    if measure not in ("width", "height") or not {*sides} <= {*listed.column_names} & {*found.column_names}:
        return False
    ours, theirs = (
        [{*size.values()} for size in table.select(sides).to_pylist()] for table in (listed, found)
    )
    return ours == theirs


def _agrees(listed: pa.Table, found: pa.Table, name: str) -> bool:
    """Whether the catalog's column `name` has the values that were `found` in the shard."""
    ours = listed[name]
    if name not in found.column_names:
        return bool(ours.null_count == len(ours))
    try:
        theirs = as_type(found[name], ours.type)
    except pa.ArrowException:
        return False
    # NaN equals nothing, itself included.
    return bool(ours.equals(theirs)) or repr(ours.to_pylist()) == repr(theirs.to_pylist())
