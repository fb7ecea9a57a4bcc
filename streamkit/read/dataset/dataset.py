"""`StreamingDataset`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from multiprocessing.context import get_spawning_popen
from operator import methodcaller
from typing import Any, Literal, Self

import numpy as np
from torch.utils.data import IterableDataset

from streamkit.cache.folder import CacheFolder
from streamkit.errors import ConfigError
from streamkit.mds.decoder import ImageForms
from streamkit.order.passes import Position
from streamkit.order.plan import BatchPlan
from streamkit.read.dataset.description import Description, processor_for, stored_columns, with_columns
from streamkit.read.dataset.indexing import Indexable
from streamkit.read.dataset.iteration import iterate
from streamkit.read.dataset.options import ORDER_SETTINGS, SAMPLE_SETTINGS, DatasetOptions
from streamkit.read.dataset.streams import ParquetSettings, Remote, Stream, open_streams
from streamkit.read.dataset.subclass import overrides, refuse_assignment
from streamkit.read.dataset.views.selectable import Selectable
from streamkit.read.loader.cursor import Cursor
from streamkit.read.loader.shared import History
from streamkit.read.loader.stats import StatsRecorder
from streamkit.read.loader.world import World
from streamkit.read.mosaic import compatibility as mosaic
from streamkit.read.runtime.lifecycle import LoaderRuntime, RuntimeOptions
from streamkit.read.stages.batching import BatchProcessor
from streamkit.read.stages.transform import Transform
from streamkit.read.trainers import Purpose, purpose_of, running
from streamkit.stores import Location, Options
from streamkit.units import whole_number

#: Where torch asks for a dataset's length in order to choose indices by it.
_INDEXING_MODULES = ("torch.utils.data.dataset", "torch.utils.data.sampler", "torch.utils.data.distr")
_INDEXING_FUNCTIONS = ("random_split", "num_samples", "__init__", "__iter__")


class StreamingDataset(Indexable, Selectable, mosaic.ShardAttributes, IterableDataset[Any]):
    """An MDS dataset, downloaded, cached and evicted as it is read.

    Args:
        remote: A URL or a folder, or a list of mirrors. A folder with no `local` is read in place.
        local: The cache folder; by default the user's own. With no `remote`, a dataset to read in place.
        split: A subfolder, such as "train".
        version: An earlier version's number, as `streamkit history` lists them. By default, the newest.
        shuffle: Whether each epoch has an order of its own. Left out, a loaded state, the loader or a trainer
            decides; otherwise only a weighted view shuffles.
        shuffle_seed: Decides that order, and the random numbers that the transform draws. Left out, it is a
            loaded state's, a trainer's or 9176.
        shuffle_window: How many shards are mixed at a time, rounded down to a power of two. By default 32.
        cache_limit: The most that the cache folder may hold. By default, the free disk less a margin.
        transform: A function of the sample, or a dict of functions by column. The columns in a tuple key,
            as in `{("A", "B"): augment}`, get the same random numbers.
        compile_transform: Run torchvision recipes through fused kernels, which give the same augmentation.
        columns: The columns to decode, in order.
        as_tuple: Give a tuple of the columns instead of a dict. It applies after the transform.
        decode_images: Give images as "pil" images, as "tensor"s (channels first), as "mask"s of class numbers
            or as their "bytes". A dict chooses by column.
        kinds: By column: "photo", "mask", "label" or "boxes:xyxy", where the dataset does not say, or says
            otherwise. "photo:stored" leaves a photo's EXIF orientation unapplied.
        streams: Several datasets to mix, in place of `remote`.
        epoch_size: The samples in an epoch, over all ranks. By default, all of them. Each epoch goes on
            where the last stopped.
        batch_size: The samples in a batch, where code of your own cuts the batches.
        replication: How many neighbouring ranks get the same samples.
        world: This rank and their number. By default, torch, JAX or torchrun says.
        storage_options: Passed to the stores.
        on_error: "raise", or "skip" to log and leave out a sample that cannot be decoded or transformed.
        on_change: "raise", or "continue" to load a state that was saved with other weights or streams.
        allow_unsafe_types: Read `pkl` columns, which can run any code.
        download_retry, download_timeout, **mosaic_arguments: As in mosaicml-streaming.

    Example:
        >>> dataset = StreamingDataset("gs://my-bucket/pairs", split="train", shuffle=True)
        >>> dataset[0].keys()
        dict_keys(['key', 'A', 'B', 'label'])
        >>> loader = StreamingDataLoader(dataset, batch_size=256)
    """

    data_description: Description
    data_cursor: Cursor
    num_samples: int
    epoch_size: int
    shuffle: bool
    shuffle_seed: int
    replication: int
    #: The name of each label, where `streamkit upload` found any.
    classes: Any
    #: What the next iteration gives, when a `StreamingDataLoader` runs a subclass's own `__iter__`.
    lent_samples: Iterator[Any] | None = None
    #: What is taken from one worker at a time, where a front end knows that to be more than a batch.
    samples_per_turn: int | None = None
    _parents_purpose: Purpose | None = None
    _len_was_a_share = False

    def __init__(
        self,
        remote: Remote | None = None,
        *,
        local: Location | None = None,
        split: str | None = None,
        version: int | None = None,
        shuffle: bool | None = None,
        shuffle_seed: int | None = None,
        shuffle_window: int | None = None,
        cache_limit: int | str | None = None,
        transform: Transform | None = None,
        compile_transform: bool = True,
        columns: Sequence[str | int] | None = None,
        as_tuple: bool = False,
        decode_images: ImageForms = "pil",
        kinds: Mapping[Any, str] | None = None,
        streams: Sequence[Stream] | None = None,
        epoch_size: int | str | None = None,
        batch_size: int | None = None,
        replication: int | None = None,
        world: World | None = None,
        storage_options: Options | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        on_change: Literal["raise", "continue"] = "raise",
        allow_unsafe_types: bool = False,
        download_retry: int | None = None,
        download_timeout: float | None = None,
        **mosaic_arguments: Any,
    ) -> None:
        mosaic.accept(mosaic_arguments)
        if streams is not None:
            streams = list(streams) if isinstance(streams, Iterable) else []
        if streams is not None and (remote or not streams or not all(isinstance(s, Stream) for s in streams)):
            raise ConfigError("`streams` takes a list of one or more `Stream`s, in place of `remote`.")
        if streams and version is not None:
            raise ConfigError("Each stream has versions of its own. Give `version` to its `Stream`.")
        self.streams = list(streams or [Stream(remote, local=local, version=version)])
        options = DatasetOptions(
            shuffle,
            shuffle_seed,
            shuffle_window,
            cache_limit,
            transform,
            compile_transform,
            columns,
            as_tuple,
            decode_images,
            kinds,
            epoch_size,
            batch_size,
            replication,
            world,
            on_error,
            on_change,
        ).checked()
        for_stores = {**mosaic.retry_options(download_retry, download_timeout), **(storage_options or {})}
        # One folder for all the streams, so that one limit covers them.
        folders: list[Any] = [s.view.local if s.view else s.remote and s.local for s in self.streams]
        folder = next(filter(None, [local if streams else None, *folders]), None)
        parquet = ParquetSettings(stored_columns(options), CacheFolder(folder, options.cache_limit))
        opened = open_streams(self.streams, split, for_stores, bool(local), allow_unsafe_types, parquet)
        # What concerns the whole mix, and was left out, is taken from the first view that says.
        for stream in opened:
            inherited = {n: value for n, value in stream.options.given.items() if n not in SAMPLE_SETTINGS}
            options = DatasetOptions(**inherited | options.given)
        opened = with_columns(opened, options)
        description = Description(opened, options, folder, processor_for(opened, options, folder))
        self.classes = description.processor.specs[-1].meaning.classes or None
        views: list[Any] = [stream.remote for stream in self.streams if stream.view]
        self._describe(description, views[0].data_cursor.history if views else History())
        mosaic.fill_in_weights(self.streams, self.data_description)

    def _describe(self, description: Description, history: History | None) -> Self:
        """Become the dataset that is described. Only for a new object, or a copy that nobody has yet."""
        custom = self._custom(description)
        if custom:
            description = replace(description, processor=replace(description.processor, custom=custom))
        options, order = description.options, description.order
        attributes = {
            "data_description": description,
            "data_cursor": Cursor(description, history),
            "num_samples": description.size,
            "epoch_size": order.total,
            "shuffle": order.shuffle,
            "shuffle_seed": order.seed,
            "batch_size": options.batch_size,
            "cache_limit": options.cache_limit,
            "replication": options.replication or 1,
        }
        for name, value in attributes.items():
            object.__setattr__(self, name, value)
        return self

    def _custom(self, description: Description) -> Callable[[int], Any] | None:
        """What gives a stored sample by way of a subclass's own code, if there is any."""
        if not overrides(self, StreamingDataset, "__getitem__", "get_item"):
            return None
        if all(stream.chosen is None for stream in description.streams):
            return self.__getitem__
        return partial(_by_stored_number, self)

    def _copy(self, description: Description, history: History | None) -> Self:
        other = type(self).__new__(type(self))
        other.__dict__.update(self.__dict__)  # with a subclass's own attributes
        return other._describe(description, history)

    def __copy__(self) -> Self:
        return self._copy(self.data_description, self.data_cursor.history)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker cannot see whose loader started it.
        return {**self.__dict__, "_parents_purpose": purpose_of(self) if get_spawning_popen() else None}

    def __setattr__(self, name: str, value: Any) -> None:
        if "data_description" in self.__dict__:
            refuse_assignment(self, name, self.data_description.options, StreamingDataset)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        places = ", ".join(stream.origin.url for stream in self.data_description.streams)
        name = ".".join([type(getattr(self, "_whole", self)).__name__, *self.data_description.calls])
        return f"<{name} of {self.size} samples at {places}>"

    def with_options(self, **options: Any) -> Self:
        """A dataset of the same samples, with other settings.

        Args:
            **options: Any of `StreamingDataset`'s that do not say where the samples are. None is the default.

        Example:
            >>> val = val.with_options(transform=evaluation, shuffle=False)
        """
        if unknown := options.keys() - DatasetOptions._fields:
            raise ConfigError(
                f"`with_options` cannot change {min(unknown)!r}, but only "
                f"{', '.join(DatasetOptions._fields)}. Build another dataset."
            )
        description = self.data_description
        # Another `world` is another reader, whose epochs are not those of this one's ranks.
        history = History() if "world" in options else self.data_cursor.history
        other = self._copy(
            description.with_options(description.options._replace(**options).checked()), history
        )
        # Parquet's classes come with their column.
        other.classes = self.classes or other.data_description.processor.specs[-1].meaning.classes or None
        if options.keys().isdisjoint((*ORDER_SETTINGS, "epoch_size", "on_change", "world")):
            other.data_cursor.follow_requests(self.data_cursor)
        return other

    def _with_view(self, view: Description) -> Any:
        """A dataset like this one, with the samples of `view`."""
        if has_own_iter(self):
            raise ConfigError(
                f"A subset or view cannot run {type(self).__name__}'s own `__iter__`. Move that code to "
                "`__getitem__` or to `transform`."
            )
        if view.processor.custom:
            return _SubclassView(getattr(self, "_whole", self), view, self.data_cursor.history)
        return self._copy(view, self.data_cursor.history)

    @property
    def size(self) -> int:
        """All the samples that are stored, or that a view has."""
        return self.data_description.size

    @property
    def version(self) -> int | None:
        """The number of the version that is read, from 1. A mix has None."""
        first, *others = self.data_description.streams
        return None if others else first.origin.index.version

    @property
    def kinds(self) -> dict[str, str]:
        """What the columns hold that are a "photo", a "mask", "boxes" or a "label"."""
        specs = self.data_description.processor.specs
        kinds = {
            field.name: spec.kinds[path].name
            for spec in specs
            for path, field in spec.fields
            if path in spec.kinds
        }
        return {column: kind for column, kind in sorted(kinds.items()) if kind not in ("none", "unknown")}

    def __len__(self) -> int:
        """The samples that iterating gives this rank in an epoch."""
        total = self.data_cursor.used_for(purpose_of(self)).order.total
        share = -(-total // self.data_description.share().size)
        if share != self.size:
            self._len_was_a_share = True
            callers = running(*_INDEXING_MODULES)
            if callers and callers[0].f_code.co_name in _INDEXING_FUNCTIONS:
                self.__getitems__([])  # raises now, before any index is chosen
        return share

    def __getitems__(self, rows: Sequence[int]) -> Any:
        """How torch's `Subset` reads. Its rows were most likely chosen by `len`."""
        if self._len_was_a_share:
            raise ConfigError(
                f"`len(dataset)` is this rank's share of an epoch, so choosing among the {self.size:,} "
                "samples by it, as torch's `random_split`, `Subset` and samplers do, would leave most out. "
                "Use the dataset's own `random_split` or `subset`, and no sampler."
            )
        return self[list(rows)]

    def get_item(self, sample_id: int) -> Any:
        """One sample, by its number in stored order. A subclass may override this, or `__getitem__`."""
        return self.data_description.processor.get(
            self._number_of(sample_id), getattr(sample_id, "variant", 0)
        )

    def _number_of(self, row: int) -> int:
        """The stored sample that `dataset[row]` is."""
        if not -self.size <= row < self.size:
            raise IndexError(f"There is no sample {row}: the dataset has {self.size}.")
        return self.data_description.number_of(row % self.size)

    def __iter__(self) -> Iterator[Any]:
        """This rank's, and this worker's, samples. Each iteration takes the next epoch."""
        lent, self.lent_samples = self.lent_samples, None
        if lent:
            return lent
        purpose = self._parents_purpose or purpose_of(self)
        stops_at_len = purpose is not Purpose.UNKNOWN and not overrides(self, StreamingDataset, "__len__")
        return iterate(self, purpose, has_own_iter(self), stops_at_len)

    def load_all(self) -> Any:
        """Every sample, in stored order, as one batch: a matrix for each fixed-shape column, else a list."""
        order = self.data_description.each_once.order_with({"shuffle": False})
        processor = BatchProcessor(self.data_description.processor.snapshot())
        with closing(LoaderRuntime(self, processor, RuntimeOptions(), StatsRecorder())) as runtime:
            return next(runtime.batches(BatchPlan(order, 0, 0, 0, 1, self.size))).value

    @property
    def next_epoch(self) -> int:
        """The epoch that the next iteration of the dataset will take."""
        return self.data_cursor.current().upcoming().epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A state just loaded for that epoch keeps its position."""
        self.data_cursor.request(methodcaller("set_epoch", epoch))
        purpose_of(self)  # a trainer's front end may know better

    def state_dict(self, num_samples: int, from_beginning: bool = False) -> dict[str, Any]:
        """For a plain `DataLoader`: the state after all ranks together have had `num_samples`.

        They are counted from where this iteration began, or with `from_beginning` from its epoch's start.
        """
        cursor = self.data_cursor.current()
        epoch, offset = cursor.position.epoch, whole_number(num_samples, "num_samples")
        if cursor.start.epoch == epoch and not from_beginning:
            offset += cursor.start.offset
        return cursor.state(Position(epoch, min(offset, cursor.order.in_epoch(epoch).total)))

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Have the next iteration go on from a state that this dataset, or its loader, saved."""
        self.data_cursor.request(methodcaller("load", obj))


def has_own_iter(dataset: StreamingDataset) -> bool:
    """Whether a subclass has its own `__iter__`, which may drop, split or join samples."""
    return overrides(dataset, StreamingDataset, "__iter__")


def _by_stored_number(dataset: StreamingDataset, number: int) -> Any:
    """`dataset[row]`, for the row that holds the stored sample `number`."""
    return dataset[int(dataset.data_description.rows_of(np.array([number]))[0])]


class _SubclassView(StreamingDataset):
    """A view of a subclass. Its `__getitem__` numbers all the samples, so it runs in a copy of the whole."""

    def __init__(self, whole: StreamingDataset, view: Description, history: History | None) -> None:
        own = replace(whole.data_description, processor=view.processor)
        object.__setattr__(self, "_whole", whole._copy(own, None))
        self._describe(view, history)

    def _copy(self, description: Description, history: History | None) -> Any:
        return _SubclassView(self._whole, description, history)

    def _custom(self, description: Description) -> Any:
        return self._whole.data_description.processor.custom

    def get_item(self, sample_id: int) -> Any:
        return self._custom(self.data_description)(self._number_of(sample_id))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_whole":
            raise AttributeError(name)
        return getattr(self._whole, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name == "batch_size" or hasattr(StreamingDataset, name)
        (super() if is_ours else self._whole).__setattr__(name, value)
