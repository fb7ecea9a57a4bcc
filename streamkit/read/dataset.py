"""`StreamingDataset`."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from torch.utils.data import IterableDataset, get_worker_info

from streamkit.cache.folder import CacheFolder
from streamkit.cache.joined import ranges_of
from streamkit.cache.ranges import RangeReader
from streamkit.cache.sizing import check_room
from streamkit.errors import ConfigError
from streamkit.mds.decoder import ImageForms
from streamkit.order.lanes import DEFAULT_WINDOW
from streamkit.read import mosaic
from streamkit.read.accelerator import check_plain_loader
from streamkit.read.checkpoint import Position
from streamkit.read.distributed import World
from streamkit.read.epochs import SharedEpochs
from streamkit.read.huggingface_internals import intended_epoch
from streamkit.read.indexing import Indexable
from streamkit.read.runtime.inline import iterate
from streamkit.read.runtime.lifecycle import LoaderRuntime, RuntimeOptions
from streamkit.read.selectable import Selectable
from streamkit.read.stages.batching import BatchProcessor
from streamkit.read.stages.joined import open_shards
from streamkit.read.stages.pipeline import SampleProcessor
from streamkit.read.stages.spec import SampleSpec
from streamkit.read.stages.transform import Transform, fused
from streamkit.read.stats import StatsRecorder
from streamkit.read.streams import (
    Remote,
    Stream,
    class_names,
    fill_in_weights,
    open_stream,
    retry_options,
)
from streamkit.read.subclass import SampleLedger
from streamkit.read.views import DatasetView, warn_of_uneven_end, warn_of_unreached_samples
from streamkit.stores import Location, Options
from streamkit.units import parse_size, whole_number

_FIXED = {"transform", "columns", "as_tuple", "decode_images", "streams", "epoch_size", "cache_limit"}
_FIXED |= {"shuffle", "shuffle_seed", "shuffle_window", "replication", "on_error", "compile_transform"}


class StreamingDataset(Indexable, Selectable, mosaic.ShardAttributes, IterableDataset[Any]):
    """An MDS dataset, downloaded, cached and evicted as it is read.

    Args:
        remote: A URL or a folder, or a list of mirrors. A folder with no `local` is read in place.
        local: The cache folder; by default the user's own. With no `remote`, a dataset to read in place.
        split: A subfolder, such as "train".
        shuffle: Whether each epoch has an order of its own.
        shuffle_seed: Decides that order, and the random numbers that the transform draws.
        shuffle_window: How many shards are mixed at a time, rounded down to a power of two.
        cache_limit: The most that the cache folder may hold. By default, the free disk less a margin.
        transform: A function of the sample, or a dict of functions by column. The columns in a tuple key,
            as in `{("A", "B"): augment}`, get the same random numbers.
        compile_transform: Run torchvision recipes through fused kernels, which give the same augmentation.
        columns: The columns to decode, in order.
        as_tuple: Give a tuple of the columns instead of a dict. It applies after the transform.
        decode_images: Give images as "pil" images, as "tensor"s (channels first), as "mask"s of class numbers
            or as their "bytes". A dict chooses by column.
        streams: Several datasets to mix, in place of `remote`.
        epoch_size: The samples in an epoch, over all ranks. By default, all of them.
        batch_size: A plain `DataLoader`'s batch size, which makes its batches the same for any workers.
        replication: How many neighbouring ranks get the same samples.
        world: This rank and their number. By default, `torch.distributed` or torchrun says.
        storage_options: Passed to the stores.
        on_error: "raise", or "skip" to log and leave out a sample that cannot be decoded or transformed.
        allow_unsafe_types: Read `pkl` columns, which can run any code.
        download_retry, download_timeout, **mosaic_arguments: As in mosaicml-streaming.

    Example:
        >>> dataset = StreamingDataset("gs://my-bucket/pairs", split="train", shuffle=True)
        >>> dataset[0].keys()
        dict_keys(['key', 'A', 'B', 'label'])
        >>> loader = StreamingDataLoader(dataset, batch_size=256)
    """

    num_samples: int
    epoch_size: int
    data_view: DatasetView
    shared_epochs: SharedEpochs
    sample_ledger: SampleLedger
    _ranges: RangeReader
    _loader_batch_size: int | None = None  # as learnt from a plain loader that Accelerate has prepared

    def __init__(
        self,
        remote: Remote | None = None,
        *,
        local: Location | None = None,
        split: str | None = None,
        shuffle: bool = False,
        shuffle_seed: int = 9176,
        shuffle_window: int = DEFAULT_WINDOW,
        cache_limit: int | str | None = None,
        transform: Transform | None = None,
        compile_transform: bool = True,
        columns: Sequence[str | int] | None = None,
        as_tuple: bool = False,
        decode_images: ImageForms = "pil",
        streams: Sequence[Stream] | None = None,
        epoch_size: int | str | None = None,
        batch_size: int | None = None,
        replication: int | None = None,
        world: World | None = None,
        storage_options: Options | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        allow_unsafe_types: bool = False,
        download_retry: int | None = None,
        download_timeout: float | None = None,
        **mosaic_arguments: Any,
    ) -> None:
        mosaic.accept(mosaic_arguments)
        if on_error not in ("raise", "skip"):
            raise ConfigError(f"on_error={on_error!r} is not known. Use 'raise' or 'skip'.")
        if world is not None and not isinstance(world, World):
            raise ConfigError(f"world={world!r} is not a World. Give streamkit.World(rank, size).")
        if streams is not None:
            streams = list(streams) if isinstance(streams, Iterable) else []
        if streams is not None and (remote or not streams or not all(isinstance(s, Stream) for s in streams)):
            raise ConfigError("`streams` takes a list of one or more `Stream`s, in place of `remote`.")
        self.streams = list(streams or [Stream(remote, local=local)])
        self.batch_size = None if batch_size is None else whole_number(batch_size, "batch_size", 1)
        self.cache_limit = None if cache_limit is None else parse_size(cache_limit, "cache_limit")
        self.shuffle, self.shuffle_seed = bool(shuffle), whole_number(shuffle_seed, "shuffle_seed")
        self.replication = 1 if replication is None else whole_number(replication, "replication", 1)
        window = whole_number(shuffle_window, "shuffle_window", 1)

        options = {**retry_options(download_retry, download_timeout), **(storage_options or {})}
        origins = [open_stream(s, split, options, bool(local), allow_unsafe_types) for s in self.streams]
        # One folder for all the streams, so that one limit covers them.
        folders = [local if streams else None, *(stream.local for stream in self.streams if stream.remote)]
        cache = CacheFolder(next(filter(None, folders), None), self.cache_limit)
        #: The name of each label, where `streamkit upload` found any.
        self.classes = class_names(origins)
        specs = [SampleSpec(origin.index.joined, columns, as_tuple, decode_images) for origin in origins]
        shards = open_shards(origins, specs, cache)
        transform = fused(transform) if compile_transform else transform
        custom = self.__getitem__ if overrides(self, "__getitem__", "get_item") else None
        processor = SampleProcessor(shards, specs, transform, on_error == "skip", custom)
        ordering = self.shuffle, self.shuffle_seed, window, self.replication
        weights = [stream.given_weight for stream in self.streams]
        self._adopt(DatasetView(processor, weights, epoch_size, *ordering, world))
        fill_in_weights(self.streams, self.data_view.order)
        warn_of_unreached_samples(self.data_view.order)

    def _adopt(self, view: DatasetView) -> None:
        check_room(view.processor.shards, view.order)
        # Past `__setattr__`: these belong to a subset itself, and not to the copy of its parent.
        vars(self).update(
            data_view=view,
            shared_epochs=SharedEpochs(),
            sample_ledger=SampleLedger(),
            _ranges=ranges_of(view.processor.shards),
            num_samples=view.size,
            epoch_size=view.order.total,
        )

    def __copy__(self) -> Self:
        """A subclass's `__getitem__` then sees the copy's attributes."""
        other = whole = type(self).__new__(type(self))
        vars(other).update(
            vars(self), shared_epochs=copy.copy(self.shared_epochs), sample_ledger=SampleLedger()
        )
        if "_whole" in vars(self):
            whole = vars(other)["_whole"] = copy.copy(vars(self)["_whole"])
        processor = self.data_view.processor
        processor = replace(processor, custom=processor.custom and whole.__getitem__)
        vars(other)["data_view"] = replace(self.data_view, processor=processor)
        return other

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may keep settings of its own under these names.
        if (
            name in _FIXED
            and "data_view" in vars(self)
            and type(vars(self).get("_whole", self)) is StreamingDataset
        ):
            raise ConfigError(f"`{name}` is fixed once a dataset is built. Build another with the new value.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        places = ", ".join(origin.url for origin in self.data_view.processor.shards.origins)
        name = ".".join([type(vars(self).get("_whole", self)).__name__, *self.data_view.calls])
        return f"<{name} of {self.data_view.size} samples at {places}>"

    @property
    def size(self) -> int:
        """All the samples that are stored, or that a view has."""
        return self.data_view.size

    def __len__(self) -> int:
        """The samples that iterating gives this rank in an epoch."""
        return -(-self.data_view.order.total // self.data_view.steps(Position(0), 1).ranks)

    def get_item(self, sample_id: int) -> Any:
        """One sample, by its number in stored order. A subclass may override this, or `__getitem__`."""
        view = self.data_view
        if not -view.size <= sample_id < view.size:
            raise IndexError(f"There is no sample {sample_id}: the dataset has {view.size}.")
        sample = int(sample_id % view.size if view.indices is None else view.indices[sample_id])
        if view.processor.custom and view.calls:
            return view.processor.custom(sample)
        return view.processor.get(sample, self._ranges.read_one(sample))

    def __iter__(self) -> Iterator[Any]:
        """This rank's, and this worker's, samples. Each call takes the next epoch."""
        view, info = self.data_view, get_worker_info()
        worker, workers, iteration = (info.id, info.num_workers, info.seed - info.id) if info else (0, 1, 0)
        check_plain_loader(view)
        batch_size = self._loader_batch_size or self.batch_size
        position = self.shared_epochs.begin(view.world(), worker, iteration)
        # With no batch size, steps of a round or more still keep each rank to its own lanes.
        steps = view.steps(position, batch_size or view.order.window, even=True)
        if not worker:
            warn_of_uneven_end(steps)
        samples = iterate(view.processor, steps, worker, workers, by_batch=batch_size is not None)
        return self.sample_ledger.count(samples) if overrides(self, "__iter__") else samples

    def _with_view(self, view: DatasetView) -> StreamingDataset:
        if overrides(self, "__iter__"):
            raise ConfigError(
                f"A subset or view cannot run {type(self).__name__}'s own `__iter__`. Move that code to "
                "`__getitem__` or to `transform`."
            )
        own, subset = copy.copy(self), _Subset.__new__(_Subset)
        vars(subset).update(vars(own))
        vars(subset).setdefault("_whole", own)
        subset._adopt(replace(view, processor=own.data_view.processor))
        return subset

    def load_all(self) -> Any:
        """Every sample, in stored order, as one batch: a matrix for each fixed-shape column, else a list."""
        view = replace(self.data_view.each_once(), shuffle=False, given_world=World())
        steps = replace(view, replication=1).steps(Position(0), view.size)
        runtime = LoaderRuntime(
            self, BatchProcessor(view.processor.snapshot()), RuntimeOptions(), StatsRecorder()
        )
        try:
            return runtime.open(steps, prefetch_next_epoch=False).next()[0]
        finally:
            runtime.close()

    @property
    def next_epoch(self) -> int:
        """The epoch that the next iteration of the dataset will take."""
        return self.shared_epochs.begun(self.data_view.world())

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A state just loaded for that epoch keeps its position."""
        vars(self)["_loader_batch_size"] = check_plain_loader(self.data_view)
        epoch = intended_epoch(epoch)
        resumed = self.shared_epochs.resumed_at(self.data_view.world())
        self._go_to(
            resumed if resumed.epoch == epoch == self.next_epoch else Position(whole_number(epoch, "epoch"))
        )

    def state_dict(self, num_samples: int, from_beginning: bool = False) -> dict[str, Any]:
        """For a plain `DataLoader`: the state after all ranks together have had `num_samples`.

        They are counted from where this iteration began, or with `from_beginning` from its epoch's start.
        """
        resumed = self.shared_epochs.resumed_at(self.data_view.world())
        epoch = max(self.next_epoch - 1, resumed.epoch)
        start = resumed.offset if resumed.epoch == epoch and not from_beginning else 0
        offset = start + whole_number(num_samples, "num_samples")
        return self.data_view.save(Position(epoch, min(offset, self.data_view.order.total)))

    def load_state_dict(self, obj: Mapping[str, Any]) -> None:
        """Have the next iteration go on from a state that this dataset, or its loader, saved."""
        position = self.data_view.load(obj)
        self._go_to(
            Position(position.epoch + 1) if position.offset == self.data_view.order.total else position
        )

    def _go_to(self, position: Position) -> None:
        self.shared_epochs.set(self.data_view.world(), position)
        self.shared_epochs.requested = position


def overrides(dataset: StreamingDataset, *methods: str) -> bool:
    return any(getattr(type(dataset), name) is not getattr(StreamingDataset, name) for name in methods)


def restaged(dataset: StreamingDataset, transform: Transform | None, **settings: Any) -> StreamingDataset:
    """A copy with other `settings` in its view and, if one is given, another transform."""
    other = copy.copy(dataset)
    if transform is not None:
        for each in (other, vars(other).get("_whole", other)):
            processor = replace(each.data_view.processor, transform=transform)
            vars(each)["data_view"] = replace(each.data_view, processor=processor)
    other._adopt(replace(other.data_view, **settings))
    vars(other)["shuffle"] = other.data_view.shuffle
    return other


class _Subset(StreamingDataset):
    """A view. A subclass numbers the whole dataset's samples, so it lives on in the copy `_whole`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_whole" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["_whole"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "next_epoch":
            setattr(vars(self)["_whole"], name, value)
