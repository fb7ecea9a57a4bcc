"""`Stream`: one dataset in a mixture, and how much of it an epoch takes."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from streamkit.cache.folder import CacheFolder
from streamkit.cache.provider import Origin
from streamkit.errors import ConfigError, DataError, NotFoundError, StreamkitError
from streamkit.mds.index import find_splits, read_index
from streamkit.read.dataset.description import Description, OpenStream
from streamkit.read.dataset.shares import Weight
from streamkit.read.mosaic.compatibility import MissingLocalError, retry_options
from streamkit.stores import Location, Options, Store, open_store
from streamkit.units import whole_number

_NO_SPLIT = (
    "{} is itself a dataset, and has no split {!r} (no index.json there). Leave out `split`, and use "
    "`random_split` to divide it."
)

# In this order, or LightningCLI turns a list of mirrors into one string.
Remote = Sequence[Location] | Location


@dataclass(frozen=True, repr=False)
class Stream:
    """One dataset to mix with others. Give at most one of its three weights.

    As in mosaicml-streaming, building a dataset fills in all three with what its epoch takes. Another
    dataset built from the same stream starts again from the weight that was given.

    Args:
        remote, local, split, version, storage_options: As for `StreamingDataset`, whose own are the defaults.
            `remote` may also be a dataset or a view, which keeps its columns and its transform.
        name: Its samples carry this in the column "stream".
        proportion: Its share of every batch, relative to the other streams'.
        repeat: How many times an epoch goes through it; it may be a fraction.
        choose: How many of its samples an epoch takes.
        download_retry, download_timeout, validate_hash, keep_zip: As in mosaicml-streaming.

    Example:
        >>> real = Stream("gs://my-bucket/real", proportion=0.8)
        >>> rendered = Stream("gs://my-bucket/rendered", proportion=0.2)
        >>> dataset = StreamingDataset(streams=[real, rendered], split="train", shuffle=True)
    """

    remote: Remote | IterableDataset[Any] | None = None
    _: KW_ONLY
    name: str | None = None
    local: Location | None = None
    split: str | None = None
    version: int | None = None
    proportion: float | None = field(default=None, compare=False)
    repeat: float | None = field(default=None, compare=False)
    choose: int | str | None = field(default=None, compare=False)
    storage_options: Options | None = None
    download_retry: int | None = None
    download_timeout: float | None = None
    validate_hash: str | None = None
    keep_zip: bool | None = None
    given_weight: Weight = field(init=False)

    def __post_init__(self) -> None:
        if self.name is not None and not (self.name and isinstance(self.name, str)):
            raise ConfigError(f"name={self.name!r} is not allowed. Give a text.")
        if not self.view and not self.remote and not self.local:
            raise ConfigError("Say where the data is: give `remote` (a URL or a folder), or `local`.")
        if sum(weight is not None for weight in (self.proportion, self.repeat, self.choose)) > 1:
            raise ConfigError(
                "A Stream takes only one of `proportion`, `repeat` and `choose`. To copy one whose weights a "
                "dataset has filled in, pass `**stream.given_weight._asdict()` too."
            )
        for name in ("proportion", "repeat"):
            value = getattr(self, name)
            if value is not None and not _is_weight(value):
                raise ConfigError(f"{name}={value!r} is not allowed. Give a number, 0 or more.")
        if self.choose is not None and not isinstance(self.choose, str):
            whole_number(self.choose, "choose")
        if self.version is not None:
            whole_number(self.version, "version", 1)
        object.__setattr__(self, "given_weight", Weight(self.proportion, self.repeat, self.choose))

    @property
    def view(self) -> Description | None:
        """What the dataset or view is that was given as `remote`, if one was."""
        return getattr(self.remote, "data_description", None)


class ParquetSettings(NamedTuple):
    """What Parquet must know as it is opened."""

    columns: Sequence[Any] | None
    cache: CacheFolder


def _is_weight(value: Any) -> bool:
    try:
        return bool(0 <= value < math.inf)
    except TypeError:
        return False


def _is_dataset(store: Store) -> bool:
    try:
        read_index(store)
    except StreamkitError:
        return False
    return True


def _origin(
    stream: Stream, split: str | None, options: Options, cached: bool, unsafe: bool, parquet: ParquetSettings
) -> Origin:
    """Open a stream's dataset, as MDS or else as Parquet. `cached` sends even a folder through the cache."""
    own = retry_options(stream.download_retry, stream.download_timeout)
    options = {**options, **own, **(stream.storage_options or {})}
    places: Any = stream.remote or stream.local
    mirrors = places if isinstance(places, list | tuple) else [places]
    stores = roots = [open_store(place, options) for place in mirrors]
    split = stream.split or split
    if split:
        stores = [store.child(split) for store in stores]
    try:
        origin = Origin(stores, not stream.remote or not (stream.local or cached), stream.version)
    except NotFoundError as missing:
        error = (
            NotFoundError(_NO_SPLIT.format(roots[0].url, split))
            if split and _is_dataset(roots[0])
            else missing
        )
        error = error if stream.remote else MissingLocalError(error)
        if len(mirrors) > 1 or stream.version or find_splits(roots[0]):
            raise error from None
        from streamkit.parquet.origin import open_parquet  # pyarrow is slow to import

        origin = open_parquet(mirrors[0], split, parquet.columns, options, parquet.cache, error)
    schema = origin.index.joined.schema
    pickled = [name for name, kind in zip(schema.names, schema.types, strict=True) if kind.encoding == "pkl"]
    if pickled and not unsafe:
        raise DataError(
            f"The column {pickled[0]!r} of {origin.url} holds pickles, which can run any code when read. "
            "If you trust the dataset, pass allow_unsafe_types=True."
        )
    return origin


def open_streams(
    streams: Sequence[Stream],
    split: str | None,
    options: Options,
    cached: bool,
    unsafe: bool,
    parquet: ParquetSettings,
) -> list[OpenStream]:
    """Read each stream's index, or take over the view that it was given."""
    opened = []
    for stream in streams:
        weight, view = stream.given_weight, stream.view
        if view is None:
            origin = _origin(stream, split, options, cached, unsafe, parquet)
            opened.append(OpenStream(origin, weight, stream.name))
            continue
        (own, *others), total = view.streams, view.order.total
        if others or view.processor.custom or stream.split or stream.local or stream.version:
            raise ConfigError(
                "A Stream's view must be of one stored dataset, with no `__getitem__` of its own, and takes "
                "no `split`, `local` or `version`. List each of a mix's streams by itself, and move code to "
                "`transform`."
            )
        if weight == Weight() and total != view.size:
            weight = Weight(choose=total)
        settings = own.options._replace(**view.options.given)
        opened.append(replace(own, weight=weight, name=stream.name or own.name, options=settings))
    return opened
