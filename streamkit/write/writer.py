"""`MDSWriter`: samples in, shards out, in the background."""

import os
import threading
import uuid
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, Never, Self

from streamkit.errors import ConfigError, SampleError, StreamkitError, UnsupportedError
from streamkit.mds.compression import check_compression
from streamkit.mds.decoder import Decoder
from streamkit.mds.hashes import check_hashes
from streamkit.mds.index import Index
from streamkit.mds.meaning import Meaning
from streamkit.mds.schema import Schema, merge_shapes
from streamkit.mds.shard import MAX_SHARD_BYTES, ShardBuilder
from streamkit.progress import Bar
from streamkit.sources.kinds import Conformer
from streamkit.stores import Location, Options, open_store
from streamkit.units import parse_size, whole_number
from streamkit.write.commit.catalogs import continued_catalog
from streamkit.write.commit.permission import other_splits
from streamkit.write.commit.transaction import EMPTY_INDEX, Mode, Transaction, appended
from streamkit.write.encode.sink import Receipt, ShardSink, layers_of

if TYPE_CHECKING:
    from streamkit.catalog.file import CatalogBuilder


def check_size_limit(size_limit: int | str | None, name: str = "size_limit") -> int:
    limit = MAX_SHARD_BYTES if size_limit is None else parse_size(size_limit, name)
    if limit > MAX_SHARD_BYTES:
        raise ConfigError(
            f"{name}={size_limit!r} is too large: an MDS shard must stay under 4GB. Try '64MB'."
        )
    return limit


def as_list(places: Location | Sequence[Location] | None) -> list[Location]:
    return [places] if isinstance(places, str | os.PathLike) else list(places or ())


def output_places(out: Location | tuple[Location, Location], keep_local: bool) -> list[Location]:
    """The places to write to. mosaic's `out` may be a (local, remote) pair."""
    if not isinstance(out, tuple | list):
        return [out]
    if len(out) != 2:
        raise ConfigError("`out` is one path or URL, or a (local, remote) pair. Give others as `mirrors`.")
    local, remote = out
    return [remote, local] if remote and keep_local else [remote or local]


class MDSWriter:
    """Writes samples as MDS shards. The dataset appears, whole, only when the writer finishes cleanly.

    Threads may share a writer, and take turns; processes may not.

    Args:
        out: A folder or URL.
        columns: Names and MDS encodings, as in mosaicml-streaming. By default they are inferred.
        kinds: By column: `photo`, `mask`, `label` or `boxes:xyxy`. By default the first sample shows them.
        classes: The names of the labels' numbers.
        compression: `zstd`, `snappy`, `gz`, `bz2` or `br`, with an optional level (`zstd:7`).
        hashes: Hashes to record beside our own `xxh3_64`.
        size_limit: The most bytes in a shard before compression. A larger sample gets its own.
        mode: `create` refuses an existing dataset; `append` adds to it; `overwrite` replaces it.
        mirrors: More places that receive the same dataset.
        storage_options: Passed to the stores.
        max_workers: Shards compressed and uploaded at once. RAM holds that many, plus the one being filled.
        keep_local, exist_ok, progress_bar, retry: As in mosaicml-streaming. `exist_ok` means `overwrite`.

    Example:
        >>> with sk.MDSWriter("gs://bucket/squares", compression="zstd") as writer:
        ...     for n in range(1000):
        ...         writer.write({"n": n, "square": torch.tensor([n * n])})
        >>> len(sk.StreamingDataset("gs://bucket/squares"))
        1000
    """

    def __init__(
        self,
        out: Location | tuple[Location, Location],
        *,
        columns: Mapping[str, str] | None = None,
        kinds: Mapping[Any, str] | None = None,
        classes: Sequence[str] | Mapping[int, str] | None = None,
        compression: str | None = None,
        hashes: Iterable[str] | None = None,
        size_limit: int | str | None = "64MB",
        mode: Mode = "create",
        mirrors: Location | Sequence[Location] = (),
        storage_options: Options | None = None,
        max_workers: int | None = None,
        keep_local: bool = False,
        exist_ok: bool = False,
        progress_bar: bool = False,
        retry: int | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:  # a ValueError in mosaicml-streaming, and a TypeError anywhere else
            raise UnsupportedError(f"Invalid Writer argument(s): {list(unknown)}. See help(MDSWriter).")
        form = check_compression(compression), check_hashes(hashes), check_size_limit(size_limit)
        self._workers = whole_number(max_workers or 3, "max_workers", 1)
        schema = None if columns is None else Schema.declared(columns)
        self._asked = Meaning.parse(kinds, classes)
        self._conformer: Conformer | None = None
        options = {**({} if retry is None else {"retries": retry}), **(storage_options or {})}
        places = output_places(out, keep_local) + as_list(mirrors)
        self._transaction = Transaction(
            [open_store(place, options) for place in places],
            "overwrite" if exist_ok and mode == "create" else mode,
        )
        self._transaction.check_writable()
        self._base = base = self._transaction.base
        self._sink = ShardSink(self._transaction.stores, layers_of(base), *form)
        if (
            base
            and schema
            and schema.mds_columns() not in (own.schema.mds_columns() for own in (base, base.joined))
        ):
            raise ConfigError(
                f"`columns` differs from those of the existing dataset, {base.joined.schema.mds_columns()}. "
                "Leave `columns` out, or write a new dataset."
            )
        schema = base.joined.schema if base else schema
        self._builder = ShardBuilder(schema) if schema else None
        self._number = len(base.shards) if base else 0
        self._offered = 0
        self._stored = Receipt()
        self._uploads: deque[Future[Receipt]] = deque()
        self._cancel = threading.Event()
        self._bar = Bar(desc="Writing", unit=" samples", disable=not progress_bar)
        self._closed = False
        self._failure: BaseException | None = None
        self._lock, self._owner = threading.RLock(), os.getpid()

    def write(self, sample: Any) -> None:
        """Add a sample. One that does not fit raises `SampleError`, and the writer stays usable."""
        with self._owner_lock():
            self._add(sample)

    def finish(self) -> None:
        """Store the last shard and then the index. Leaving a `with` block without an error does this."""
        with self._owner_lock():
            self._publish()

    def _owner_lock(self) -> AbstractContextManager[Any]:
        if os.getpid() != self._owner:
            raise ConfigError(
                "This writer belongs to another process, which would never see what is written here. Use "
                "`streamkit.convert`, or give each process a writer and a folder of its own and merge them."
            )
        return self._lock

    def _add(self, sample: Any) -> None:
        if self._closed:
            raise self._failure or ConfigError("This writer has finished. Open another with mode='append'.")
        label = f"Sample {self._offered}"
        self._offered += 1
        builder = self._builder or ShardBuilder(Schema.infer([sample], label))
        # Until a shard is stored, a column that has held only None can still learn its type.
        schema = builder.schema if self._number else builder.schema.refined(sample)
        same_columns = schema is builder.schema or schema == builder.schema
        conformer = self._conformer if self._conformer and same_columns else self._fitted(sample)
        if self._base and self._base.added and isinstance(sample, Mapping):
            sample = dict.fromkeys(self._base.added) | dict(sample)
        encoded = schema.encode(conformer.apply(sample, label), label)
        if not same_columns:
            builder = _rebuilt(builder, schema)
        if builder.samples and builder.size + builder.cost(encoded) > self._sink.size_limit:
            self._flush(builder)
            builder = ShardBuilder(schema)
        builder.add(encoded)
        self._builder, self._conformer = builder, conformer
        self._bar.update()

    def _fitted(self, sample: Any) -> Conformer:
        """Decide the columns' kinds, from the first sample or one that first fills some column."""
        base, said = self._base, self._conformer.meaning.kinds if self._conformer else {}
        neighbours = other_splits(self._transaction.stores[0], [""]) if self._asked.classes else []
        return Conformer.fitted([sample], self._asked, Meaning(said, []), [base] if base else [], neighbours)

    def _publish(self) -> None:
        if self._closed:
            if self._failure:
                raise self._failure
            return
        try:
            if self._builder and self._builder.samples:
                self._flush(self._builder)
            self._collect(keep=0)
            if self._builder and self._stored.shards:
                self._publish_shards(self._builder.schema)
            elif not self._base:
                self._publish_nothing()
        except BaseException as error:
            self._close(error)
            raise
        self._close(None)

    def _publish_shards(self, schema: Schema) -> None:
        transaction = self._transaction
        # Two appends of equal samples count twice, so each must tell its index from the other's.
        identity = uuid.uuid4().hex[:16] if transaction.mode == "append" else None
        notes = self._conformer.meaning.notes if self._conformer else {}
        new = Index(schema, tuple(self._stored.shards), self._stored.shapes, notes)
        index = replace(appended(self._base, new, identity), catalog=None)
        change = f"appended {index.samples - self._base.samples:,} sample(s)" if self._base else ""
        with transaction.lock() as lock:
            transaction.commit(index, self._catalog, lock, change)

    def _publish_nothing(self) -> None:
        """Write an empty index as mosaicml-streaming does, unless that would lose a dataset."""
        transaction, url = self._transaction, self._transaction.stores[0].url
        if not self._builder:
            raise SampleError(
                f"No sample was written to {url}, so no dataset was made. Check that the source is not "
                "empty, or give `columns` if an empty dataset will do."
            )
        if transaction.current:
            raise SampleError(
                f"No sample was written, so the dataset at {url} stays as it is. Check that the source is "
                "not empty; to empty the dataset, delete its folder first."
            )
        with transaction.lock() as lock:
            transaction.publish(EMPTY_INDEX, lock)

    @cached_property
    def _catalog(self) -> "CatalogBuilder | None":
        return continued_catalog([(self._transaction.stores[0], self._base)] if self._base else [])

    def _add_to_catalog(self, builder: ShardBuilder) -> None:
        from streamkit.catalog.rows import rows_in_runs

        if self._catalog:
            for rows in rows_in_runs(builder):
                self._catalog.add(rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.finish()
        else:
            self._close(error)

    def _flush(self, builder: ShardBuilder) -> None:
        """Start storing a full shard in the background, once a worker is free."""
        try:
            self._collect(keep=self._workers - 1)
            upload = Future[Receipt]()
            self._uploads.append(upload)
            # Not a pool, whose threads Python waits for: Ctrl-C must end a process whose store has stalled.
            arguments = (builder, self._number, upload)
            threading.Thread(target=self._store, args=arguments, name="streamkit-write", daemon=True).start()
            self._add_to_catalog(builder)
        except BaseException as error:
            self._close(error)
            raise
        self._number += 1

    def _store(self, builder: ShardBuilder, number: int, upload: Future[Receipt]) -> None:
        try:
            shards = list(self._sink.build(builder, number))
            for shard in shards:
                self._transaction.check_shard(shard.info)
            upload.set_result(self._sink.store(shards, Receipt(), cancel=self._cancel))
        except BaseException as error:
            upload.set_exception(error)

    def _collect(self, keep: int) -> None:
        """Note the finished uploads in order, and wait until at most `keep` are under way."""
        while self._uploads and (len(self._uploads) > keep or self._uploads[0].done()):
            receipt = self._uploads.popleft().result()
            self._stored.shards += receipt.shards
            merge_shapes(self._stored.shapes, receipt.shapes)

    def _close(self, error: BaseException | None) -> None:
        if error is not None and not self._closed:
            stopped = StreamkitError(
                f"This writer stopped after {error!r}, and published nothing. Write again."
            )
            self._failure = error if isinstance(error, StreamkitError) else stopped
        self._closed, self._builder = True, None
        self._cancel.set()
        self._bar.close()


def _rebuilt(builder: ShardBuilder, schema: Schema) -> ShardBuilder:
    """A builder with the same samples, encoded again for `schema`."""
    decoder, rebuilt = Decoder(builder.schema, as_files=True), ShardBuilder(schema)
    for row, data in enumerate(builder.samples):
        rebuilt.add(schema.encode(decoder.decode(data, builder.nulls.get(row, ())), "An earlier sample"))
    return rebuilt
