"""Numbered shard files in the cache: fetching each whole or in part, and opening whichever has a sample."""

import errno
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from streamkit import system
from streamkit.cache.files import OpenFiles, OpenShard, held_open, read_exactly
from streamkit.cache.folder import CacheFolder, extract_of, size_of
from streamkit.cache.gather import PackedSamples, gather
from streamkit.cache.partial import Head, has_ranges, opened, sound_spans
from streamkit.cache.provider import Origin, RangesFailed
from streamkit.errors import StreamkitError
from streamkit.mds.shard import header_size
from streamkit.memo import Memo
from streamkit.order.hashing import Ints
from streamkit.stores.transfer.download import split
from streamkit.stores.transfer.request import FileTarget, Span
from streamkit.threads import cancellation

T = TypeVar("T")

#: A verified download may still be deleted or damaged in the cache before it is read.
_TRIES = 5
_HEADS_KEPT = 64


class Fetch(NamedTuple):
    """What is asked for of one file, and how urgently."""

    file: int
    #: In ascending order. None asks for the whole file.
    rows: Ints | None = None
    #: One that is not needed yet displaces nothing that will be read soon.
    needed: bool = True
    #: The one that is due first gets the connections first.
    due: float = 0
    #: Called once it has its room in the cache, or need not wait for any.
    on_room: Callable[[], None] = lambda: None


class _Outgrown(ValueError):
    """A shard is larger than its estimate, and the cache has no room for the rest just now."""


class ShardFiles:
    """The files of some origins, numbered in order. Each is read in place or through the cache.

    The cache may hold a file whole; as the *part* that a download will complete; or as an *extract* of the
    few samples that a node reads, which is charged only for those.
    """

    def __init__(self, origins: Sequence[Origin], cache: CacheFolder) -> None:
        self.origins, self.cache = list(origins), cache
        self.infos = [info for origin in origins for info in origin.index.shards]
        counts = [len(origin.index.shards) for origin in origins]
        self._origin_of = np.repeat(np.arange(len(origins)), counts)
        self._first = np.cumsum([0, *counts]).tolist()
        #: Each file's name in the cache; empty for one that is read in place.
        self.names = [
            "" if here else origin.cache_name(shard)
            for origin in origins
            for shard, here in enumerate(origin.in_place)
        ]
        self.cached_sizes = np.array([size_of(name) if name else 0 for name in self.names], np.int64)
        #: What this process has done: `bytes_fetched`, `cache_hits` and `cache_misses`.
        self.counts: Counter[str] = Counter(bytes_fetched=0, cache_hits=0, cache_misses=0)
        self._open = OpenFiles()
        self._heads: Memo[Head] = Memo(_HEADS_KEPT)
        self._outgrown: dict[int, int] = {}  # the true sizes of such files
        #: False for a reader that needs all of a file to find its way in it.
        self.by_range = True
        cache.adopt(filter(None, self.names))

    @cached_property
    def fit(self) -> bool:
        """Whether the cache can hold all of the files."""
        return self.cache.current_capacity() >= int(self.cached_sizes.sum())

    def origin(self, file: int) -> tuple[Origin, int]:
        """A file's origin, and its number among that origin's shards."""
        place = self._origin_of[file]
        return self.origins[place], file - self._first[place]

    def is_local(self, file: int) -> bool:
        """Whether all of it is on this machine."""
        with self.cache.translate_os_errors():
            return not self.names[file] or self.cache.file(self.names[file]).exists()

    def has_ranges(self, file: int) -> bool:
        """Whether single samples of a file can be fetched."""
        return (
            self.by_range
            and bool(self.names[file])
            and has_ranges(self.infos[file], self.origin(file)[0].stores[0])
        )

    def fetch(self, request: Fetch) -> bool:
        """Bring a file, or an extract of it, into the cache. False if there is no room for it yet."""
        with self._fetching():
            return self.cache.within_quota(partial(self._fetch, request))
        return True  # the cache was deleted; `use` copes

    def _fetch(self, request: Fetch) -> bool:
        if request.rows is not None:
            with suppress(RangesFailed):
                return self._fetch_extract(request, request.rows.tolist())
        return self._fetch_whole(request)

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        """The context of a fetch. It ends the fetch quietly if the cache folder is deleted meanwhile."""
        with cancellation().awaited(), self.cache.translate_os_errors():
            try:
                yield
            except FileNotFoundError as error:
                if type(error) is not FileNotFoundError:
                    raise

    def _fetch_whole(self, request: Fetch) -> bool:
        file = request.file
        while not self.is_local(file):
            room = self._outgrown.get(file, 0)
            with (
                suppress(_Outgrown),
                self.cache.claim(self.names[file], request.needed, request.on_room, room) as claimed,
            ):
                if not claimed:
                    return False
                if self.is_local(file):
                    break
                self._download(file, request.due)
                return True
        self.counts["cache_hits"] += 1
        return True

    def _download(self, file: int, due: float = 0, thorough: bool = False) -> None:
        """Download a file whose claim is held, and admit it to the cache."""
        origin, number = self.origin(file)

        def make_room(size: int) -> None:
            name = self.names[file]
            growth = size - self._outgrown.get(file, size_of(name))
            if growth > 0:
                self._outgrown[file] = size
                # It must not wait for room while it holds a claim.
                if not more.enter_context(self.cache.claim(extract_of(name), False, growth=growth)):
                    raise _Outgrown

        with FileTarget(self.cache.file(self.names[file], "part")) as target, ExitStack() as more:
            self._take_over_extract(file, target)
            fetched = origin.download(number, target, due, thorough, make_room)
            self.counts["bytes_fetched"] += fetched
            self.counts["cache_misses"] += 1
            self.cache.admit(self.names[file], target.fd, origin.url)

    def _take_over_extract(self, file: int, target: FileTarget) -> None:
        """Copy what an extract holds, so that the download leaves it out."""
        with opened(self.cache.file(extract_of(self.names[file]), "part")) as extract, suppress(ValueError):
            if extract is not None:
                for start, end in sound_spans(self.infos[file], extract):
                    target.write(start, read_exactly(extract, start, end))

    def _fetch_extract(self, request: Fetch, rows: list[int]) -> bool:
        """Bring some rows into the file's extract. False if there is no room for them yet."""
        info, name = self.infos[request.file], extract_of(self.names[request.file])
        spans: list[Span] = []
        # First the header alone, which tells how much room the rows take.
        for wanted in ([], rows):
            with opened(self.cache.file(name, "part")) as fd:
                head = Head.in_file(info, fd)
                spans = head.missing(wanted, fd) if head else [(0, header_size(info))]
            if spans:
                room = system.room_for(spans, info.raw.size)
                with self.cache.claim(name, request.needed, request.on_room, room) as claimed:
                    if not claimed:
                        return False
                    with FileTarget(self.cache.file(name, "part")) as target:
                        self._fill(request.file, wanted if head else [], target, request.due)
        self.counts["cache_misses" if spans else "cache_hits"] += 1
        return True

    def fetch_ahead(self, file: int, rows: list[int], may_evict: bool) -> bool:
        """Put some samples in the part that the file's download will complete.

        Says whether they are on disk.
        """
        with (
            self._fetching(),
            _unless_full(),
            suppress(RangesFailed),
            self.cache.part(self.names[file], may_evict) as target,
        ):
            if target:
                self._fill(file, rows, target, 0)
            return bool(target) or self.is_local(file)
        return False

    def use_once(self, file: int, row: int, read: Callable[[OpenShard], T]) -> T:
        """`read` a file that has only that row, and lies outside the cache. Raises `RangesFailed`."""
        with self.cache.translate_os_errors(), tempfile.TemporaryDirectory(prefix="streamkit-") as folder:
            path = Path(folder, "shard")
            with FileTarget(path) as target:
                self._fill(file, [row], target, 0)
            return read(self._checked(file, OpenShard(path, self.infos[file])))

    def _fill(self, file: int, rows: list[int], target: FileTarget, due: float) -> None:
        """Give a partial file its header and these rows: from the whole file if that is here."""
        info, (origin, number) = self.infos[file], self.origin(file)
        with opened(self.cache.file(self.names[file])) as whole:
            head = Head.in_file(info, target.fd)
            if head is None:
                head = Head.in_file(info, whole) or self._download_head(file, due)
                target.write(0, head.data)
                system.set_label(target.fd, CacheFolder.SOURCE, origin.url)
            os.ftruncate(target.fd, info.raw.size)
            if whole is not None:
                with suppress(ValueError):  # it may be evicted meanwhile
                    for span in head.missing(rows, target.fd):
                        for start, end in split(*span):
                            target.write(start, read_exactly(whole, start, end))
        fetched = origin.download_rows(number, head, rows, target, due) if rows else 0
        self.counts["bytes_fetched"] += fetched

    def _download_head(self, file: int, due: float) -> Head:
        """Fetch a file's header. The last few stay in memory, for samples that the cache has no room for."""

        def download() -> Head:
            origin, number = self.origin(file)
            head = origin.download_head(number, due)
            self.counts["bytes_fetched"] += len(head.data)
            return head

        return self._heads.get(file, download)

    def _copies(self, file: int) -> Iterator[OpenShard]:
        """Each copy of a file on this machine, opened anew. One that is read in place may raise."""
        self._open.drop(file)
        (origin, number), name = self.origin(file), self.names[file]
        if not name:
            with cancellation().awaited():
                shard = origin.open_in_place(number)
            yield self._open.put(file, self._checked(file, shard))
            return
        for path in (self.cache.file(name), *(self.cache.file(n, "part") for n in (name, extract_of(name)))):
            try:
                shard = self._open_cached(file, path)
            except (ValueError, OSError):
                continue
            yield shard

    def _open_cached(self, file: int, path: Path) -> OpenShard:
        if path.suffix == ".part" and not self.infos[file].header_hash:
            raise ValueError("it is not verified yet")
        origin, number = self.origin(file)
        with cancellation().awaited():
            shard = origin.open_cached(number, path)
        return self._open.put(file, self._checked(file, shard))

    def _checked(self, file: int, shard: OpenShard) -> OpenShard:
        """The shard, once its schema is found to be the index's."""
        self.origin(file)[0].index.check_schema(shard.root)
        shard.root = None  # a wide schema would be kept once for every open file
        return shard

    def find(self, file: int, read: Callable[[OpenShard], T]) -> T:
        """`read` the first copy that has what it wants. Raises ValueError or OSError if none does."""
        failure: Exception = ValueError("it is not in the cache")
        for shard in self._copies(file):
            try:
                return read(shard)
            except (ValueError, OSError) as error:
                failure = error
        raise failure

    def use(self, file: int, read: Callable[[OpenShard], T]) -> T:
        """`read` a file, fetching it again if it has been evicted, deleted or damaged."""
        shard = self._open.get(file)
        if shard is not None:
            try:
                return read(shard)
            except (ValueError, OSError):
                pass
        try:
            return self.find(file, read)
        except (ValueError, OSError) as error:
            if not self.names[file]:
                raise self.failure(file, error) from None
        with cancellation().awaited(), self.cache.translate_os_errors():
            for left in reversed(range(_TRIES)):
                try:
                    return self.cache.within_quota(partial(self._use_pinned, file, read))
                except FileNotFoundError as error:
                    if type(error) is not FileNotFoundError or not left:
                        raise
                except ValueError as error:
                    if isinstance(error, StreamkitError) or not left:
                        raise self.failure(file, error) from None
        raise AssertionError

    def _use_pinned(self, file: int, read: Callable[[OpenShard], T]) -> T:
        """`read` a file under its claim, downloading it again if its copy fails."""
        # The claim lasts until the read is done, so jobs that compete for room still make progress.
        name = self.names[file]
        with self.cache.claim(name, growth=self._outgrown.get(file, 0)):
            try:
                return read(self._open_cached(file, self.cache.file(name)))
            except (ValueError, OSError):
                self.cache.remove(name)
            self._download(file, thorough=True)
            return read(self._open_cached(file, self.cache.file(name)))

    def failure(self, file: int, error: Exception) -> Exception:
        """The error to raise for a file that cannot be read, which names the shard."""
        origin, number = self.origin(file)
        return error if isinstance(error, StreamkitError) else origin.damaged(number, error)

    def read_many(self, files: Ints, rows: Ints) -> PackedSamples:
        """The bytes of these samples, without their nulls."""
        distinct = set(files.tolist())
        with suppress(ValueError, OSError), held_open(len(distinct)) as allowed:
            if allowed and system.KERNEL_GATHERS:
                shards = {file: self._open.get(file) or self.find(file, _itself) for file in distinct}
                return gather(shards, files, rows)
        places = zip(files.tolist(), rows.tolist(), strict=True)
        datas = [self.use(file, partial(OpenShard.read, row=row)) for file, row in places]
        bounds = np.cumsum([0, *map(len, datas)])
        return PackedSamples(b"".join(datas), bounds[:-1], bounds[1:])


@contextmanager
def _unless_full() -> Iterator[None]:
    """Suppress a disk quota's error, which is left for a whole download to cope with."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EDQUOT:
            raise


def _itself(shard: OpenShard) -> OpenShard:
    return shard
