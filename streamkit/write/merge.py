"""`merge_index`: one dataset from the work of several writers."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamkit.errors import ConfigError, DataError, NotFoundError, StreamkitWarning
from streamkit.mds.index import INDEX_NAME, Index
from streamkit.mds.meaning import meaning_of
from streamkit.mds.schema import Shapes, merge_shapes
from streamkit.mds.shard import FileInfo, ShardInfo
from streamkit.sources.files.names import is_junk, natural, split_in
from streamkit.stores import Location, Options, Store, open_store
from streamkit.threads import threaded
from streamkit.write.commit.catalogs import continued_catalog
from streamkit.write.commit.completion import publish_uploads
from streamkit.write.commit.journal import FOLDER, PLAN_NAME, CompletedUpload, Journal, UploadPlan
from streamkit.write.commit.lock import PublishLock
from streamkit.write.commit.permission import check_merge, is_split
from streamkit.write.commit.transaction import Transaction, current_index, overtaken, read_unless_empty
from streamkit.write.encode.sink import files_by_shard, with_shards
from streamkit.write.writer import as_list, output_places

OutputPlace = Location | tuple[Location, Location]
#: Metadata in which the datasets of one index must agree.
_SHARED_NOTES = ("classes", "casts", "resize")


def merge_index(
    index_file_urls: Sequence[OutputPlace] | OutputPlace | None = None,
    out: OutputPlace | bool | None = None,
    keep_local: bool = True,
    download_timeout: float = 60,
    *,
    mirrors: Location | Sequence[Location] = (),
    storage_options: Options | None = None,
) -> None:
    """Write one index over several datasets, or publish what the parts of a `convert` wrote.

    `merge_index(root)` finds them in `root`. `merge_index(index_file_urls, out)` takes the datasets
    listed, which must lie in `out`. As in mosaicml-streaming, a place may be a (local, remote) pair.

    Args:
        index_file_urls: The folder to search, or a list of the datasets' `index.json` files.
        out: With a list, the folder that gets the merged index.
        keep_local: Whether the local one of a pair gets the index too, if the shards are there.
        download_timeout: Seconds without progress after which a request is made again.
        mirrors: The mirrors that the parts were given.
        storage_options: Passed to the stores.

    Example:
        >>> for part in range(4):  # on four machines, say
        ...     with sk.MDSWriter(f"gs://bucket/numbers/{part}") as writer:
        ...         writer.write({"n": part})
        >>> sk.merge_index("gs://bucket/numbers")
        >>> len(sk.StreamingDataset("gs://bucket/numbers"))
        4
    """
    urls = index_file_urls if isinstance(index_file_urls, list) else None
    place: Any = out
    if urls is None and index_file_urls is not None:  # the form (root, keep_local, download_timeout)
        place, keep_local = index_file_urls, keep_local if out is None else bool(out)
    if not place or urls == [] or (urls is None and isinstance(out, str | os.PathLike) and out != place):
        raise ConfigError(
            "Call merge_index(root), or merge_index([index, ...], out) with at least one index."
        )
    options = {"stall_timeout": download_timeout, **(storage_options or {})}
    root, *local = (open_store(location, options) for location in output_places(place, keep_local))
    others = [open_store(location, options) for location in as_list(mirrors)]
    if urls is None:
        merged = _merge_folder(root, others)
    else:
        roots = [open_store(location, options) for location in output_places(place, True)]
        folders = dict.fromkeys(_folder_of(url, roots, options) for url in urls)
        merged = {root.url: _join([root, *others], list(folders))}
    if not merged:
        warnings.warn(f"There is nothing to merge in {root.url}.", StreamkitWarning, stacklevel=2)
    for store in local:
        index = merged.get(root.url)
        if index and all(store.exists(shard.stored.name) for shard in index.all_shards):
            if index.catalog:
                store.write(index.catalog.name, root.read(index.catalog.name, index.catalog.size))
            store.write(INDEX_NAME, index.to_bytes())


def _folder_of(url: OutputPlace, roots: Sequence[Store], options: Options) -> str:
    """Where a listed index lies, relative to the merged one."""
    addresses = [open_store(location, options).url for location in output_places(url, True)]
    for address in addresses:
        folder = address.rstrip("/").removesuffix(f"/{INDEX_NAME}")
        for prefix in (root.url.rstrip("/") + "/" for root in roots):
            if folder.startswith(prefix):
                return folder.removeprefix(prefix)
    raise ConfigError(
        f"{addresses[0]} is not in a folder inside {roots[0].url}, so an index there could not reach its "
        "shards. Merge into a folder that holds all of the datasets."
    )


def merge_and_report(dest: Location, mirrors: Sequence[Location], options: Options) -> None:
    """What `streamkit merge` does: `merge_index(dest)`, with a line on each dataset that it wrote."""
    root = open_store(dest, options)
    merged = _merge_folder(root, [open_store(place, options) for place in mirrors])
    for url, index in merged.items():
        print(f"Wrote {url}: {index.samples:,} samples in {len(index.shards):,} shard(s).")
    if not merged:
        print(f"Nothing to do: {root.url} is already finished.")


def _merge_folder(root: Store, mirrors: Sequence[Store]) -> dict[str, Index]:
    """Publish the uploads in `root`, or merge its datasets. Returns the new indexes by URL."""
    names = sorted((entry.name for entry in root.entries()), key=natural)
    plans = _unfinished_uploads(root, names)
    if plans:
        roots = [root, *mirrors]
        uploads = [_completed(name, roots, plan) for name, plan in plans.items()]
        urls = [upload.transaction.stores[0].url for upload in uploads]
        return dict(zip(urls, publish_uploads(roots, uploads), strict=True))
    found = {n.rpartition("/")[0] for n in names if n.endswith(f"/{INDEX_NAME}") and not is_junk(n)}
    folders = [f for f in found if not any(f[:n] in found for n, mark in enumerate(f) if mark == "/")]
    if not folders and INDEX_NAME not in names:
        raise NotFoundError(f"There is no dataset and no unfinished upload in {root.url}. Check the URL.")
    # A second `merge` must not pour train and val together.
    indexes = {folder: current_index(root.child(folder)) for folder in sorted(folders)}
    splits = [folder for folder, index in indexes.items() if is_split(folder, index)]
    if len(splits) == len(folders):
        return {}
    sides = {(index and index.metadata.get("split")) or split_in(f): f for f, index in indexes.items()}
    named = [folder for side, folder in sides.items() if side]
    if not splits and len(named) > 1:
        splits = named
    if splits:
        raise ConfigError(
            f"{root.url} holds the split {splits[0]}, and a merge would pour held-out samples in with the "
            "others. Merge within one split's folder, or list the datasets: merge_index([index, ...], out)."
        )
    return {root.url: _join([root, *mirrors], sorted(folders, key=natural))}


def _unfinished_uploads(root: Store, names: Sequence[str]) -> dict[str, UploadPlan]:
    """The plans that are `merge`'s to publish, by folder."""
    ending, plans = f"/{FOLDER}/{PLAN_NAME}", {}
    for folder in (f"/{name}".removesuffix(ending)[1:] for name in names if f"/{name}".endswith(ending)):
        store = root.child(folder)
        plan = Journal([store]).load_plan()
        if plan is None and store.exists(ending[1:]):
            raise DataError(f"The plan of the upload to {store.url} is damaged. Run any of its parts again.")
        if plan is None:
            raise overtaken(store)
        if plan.in_parts or not plan.superseded:
            plans[folder] = plan
    # Beside parts that wait, any other journal is that of an upload which is running, or has failed.
    plans = {folder: plan for folder, plan in plans.items() if plan.in_parts and not plan.superseded} or plans
    splits = [name for name, plan in plans.items() if plan.metadata.get("split") == name]
    if "" in plans and splits:
        raise ConfigError(
            f"{root.url} has an unfinished upload without splits, which would hide another to "
            f"{', '.join(splits)}. Delete the {FOLDER} folders of the one that you do not want."
        )
    return plans


def _completed(name: str, roots: Sequence[Store], plan: UploadPlan) -> CompletedUpload:
    """The upload in the folder `name`, ready to publish. Raises if some of its jobs remain."""
    stores = [root.child(name) for root in roots]
    journal, url = Journal(stores), stores[0].url
    if plan.mirrors != len(stores) - 1:
        raise ConfigError(f"The upload to {url} has {plan.mirrors} mirror(s). Give each with --mirror.")
    receipts = journal.still_stored(journal.load_receipts(), plan.jobs)
    missing = [number for number, job in enumerate(plan.jobs) if job not in receipts]
    if missing:
        rule = "job J belongs to part J mod N" if plan.starts else "each part has an equal stretch of them"
        raise ConfigError(
            f"The upload to {url} is not finished: {len(missing):,} of its {len(plan.jobs):,} jobs "
            f"remain ({', '.join(map(str, missing[:8]))}; {rule}). "
            "Run the parts that did not finish, or the same upload without --part."
        )
    return CompletedUpload(name, Transaction(stores, plan.mode), plan, receipts)


def _moved(shard: ShardInfo, folder: str) -> ShardInfo:
    def move(file: FileInfo) -> FileInfo:
        return file._replace(name=f"{folder}/{file.name}")

    return shard._replace(raw=move(shard.raw), zipped=shard.zipped and move(shard.zipped))


def _join(stores: Sequence[Store], folders: Sequence[str]) -> Index:
    """Publish one index over the datasets in `folders`."""
    # The lock comes first, so that an upload of several splits is seen whole or not at all.
    with PublishLock(stores) as lock:
        transaction = Transaction(stores, "overwrite")
        parts = _parts(transaction, folders)
        index = _chained(parts)
        columns = {name: {folder: part.added[name] for folder, part in parts.items()} for name in index.added}
        index = replace(index, added={name: _chained(each) for name, each in columns.items()})
        order, old = list(range(len(index.shards))), transaction.current
        places = {shard.stored.name: place for place, shard in enumerate(index.shards)}
        has_grown = old is not None and all(
            index.shards[places.get(s.stored.name, 0)] == s for s in old.shards
        )
        corrected = [folder for folder, part in parts.items() if part.ledger]
        if old and corrected and not has_grown:
            raise ConfigError(
                f"Samples of {stores[0].url_of(corrected[0])} were changed after it was merged, and a new "
                f"merge would split {stores[0].url} anew. Make the same change there instead, or delete its "
                f"{INDEX_NAME} to start afresh."
            )
        if old and has_grown:  # it is an append, so the samples that were there keep their places and sides
            order = list(dict.fromkeys([*(places[shard.stored.name] for shard in old.shards), *order]))
            files = files_by_shard(index)
            index = with_shards(index, [file for place in order for file in files[place]], {})
            index = replace(index, versions=old.versions, retired=old.retired)
        catalog = continued_catalog(
            [(stores[0].child(folder), part) for folder, part in parts.items()], order
        )
        is_changed = old is not None and has_grown and index.all_shards != old.all_shards
        return transaction.commit(index, catalog, lock, "merged again" if is_changed else "")


def _parts(transaction: Transaction, folders: Sequence[str]) -> dict[str, Index]:
    """The datasets in `folders`, if they can be merged."""
    root = transaction.stores[0]
    for store in transaction.stores:
        old = current_index(store)
        if old:
            check_merge(store, old)
    indexes = threaded(lambda folder: read_unless_empty(root.child(folder)), folders)
    parts = {folder: index for folder, index in zip(folders, indexes, strict=True) if index}
    if not parts:
        raise ConfigError(f"The datasets in {root.url} are all empty, so there is nothing to merge.")
    first_folder, first = next(iter(parts.items()))
    expected = _traits(first)
    for folder, index in parts.items():
        differences = [name for name, trait in _traits(index).items() if trait != expected[name]]
        if differences:
            raise ConfigError(
                f"{root.url_of(folder)} and {root.url_of(first_folder)} have different {differences[0]}; "
                "`streamkit info` shows them. Write them alike, or read each as its own `Stream`."
            )
    return parts


def _traits(index: Index) -> dict[str, object]:
    """What all datasets of a merge must have in common, by the name that a message gives it."""
    return {
        "columns": (index.schema.names, index.schema.types),
        **{name: index.metadata.get(name) for name in _SHARED_NOTES},
        "formats of boxes": [kind for kind in meaning_of(index).kinds.values() if kind.name == "boxes"],
        "added columns": {name: column.schema for name, column in index.added.items()},
    }


def _chained(parts: Mapping[str, Index]) -> Index:
    """One index with the shards of `parts`, a folder after another."""
    first, shapes = next(iter(parts.values())), Shapes()
    for index in parts.values():
        merge_shapes(shapes, index.shapes or {})
    shared = {name: first.metadata[name] for name in (*_SHARED_NOTES, "kinds") if name in first.metadata}
    known = all(index.shapes is not None for index in parts.values())
    shards = [_moved(shard, folder) for folder, index in parts.items() for shard in index.shards]
    return Index(first.schema, tuple(shards), shapes if known else None, shared, added=first.added)
