"""`StreamingDataModule`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Protocol

import torch

from streamkit.errors import ConfigError, NotFoundError, StreamkitWarning
from streamkit.lightning.bases import LightningDataModule, use_defaults_of
from streamkit.lightning.callback import callback_of
from streamkit.mds.decoder import ImageForms
from streamkit.read.dataset.dataset import StreamingDataset
from streamkit.read.dataset.options import DatasetOptions
from streamkit.read.dataset.shares import Weight
from streamkit.read.dataset.streams import Remote, Stream
from streamkit.read.loader.batch_by import BatchBy, ByAspect, ByValue
from streamkit.read.loader.loader import StreamingDataLoader
from streamkit.read.loader.world import Placement, World, live_placement
from streamkit.read.stages.padding import Pad, PadLengths
from streamkit.read.stages.transform import Function
from streamkit.stores import Location, Options
from streamkit.units import whole_number

#: The subfolders that each stage tries, in order. None is a dataset that has no splits.
_SPLITS: dict[str, tuple[str | None, ...]] = {
    "train": ("train", None, "training", "Train", "Training", "Tr", "TR"),
    "val": ("val", "Val", "valid", "Validation", "validation", "VD", "Valid", "dev", "Dev", "eval", "Eval"),
    "test": ("test", "testing", "Test", "Testing", "Ts", "TE"),
    "predict": ("predict", "test", None, "testing", "Test", "Testing", "Ts", "TE"),
}
_STAGES = {"train", "eval"}
#: The settings that replace those of a dataset that is given.
_FOR_ANY_DATASET = {"shuffle", "epoch_size", "transform", "compile_transform", "on_change"}


class _Callable(Protocol):
    """A transform that is an object, which LightningCLI builds from its class and arguments."""

    def __call__(self, sample: Any, /) -> Any: ...


#: `Transform`, in the one order that lets LightningCLI both read and save each of its forms.
_Transform = _Callable | Mapping[Any, Function | None] | Function


class _EvaluationLoader(StreamingDataLoader):
    """Serves each sample once, also to a loop that is not a Trainer's."""

    evaluates = True


class StreamingDataModule(LightningDataModule):
    """The `train`, `val` and `test` datasets under one URL, resumable on any number of devices.

    The arguments not listed are `StreamingDataset`'s and `StreamingDataLoader`'s. Of those, `shuffle`,
    `epoch_size`, `drop_last`, `ByValue` with `each`, and the weights of `streams` apply to training alone.

    Args:
        remote: The URL or folder that holds the splits, or a list of mirrors.
        batch_size: Samples in a batch on each device.
        global_batch_size: Samples in a batch on all devices together, in place of `batch_size`.
        train_transform: The `transform` for training.
        eval_transform: The `transform` for validation, test and prediction.
        batch_transform: For every stage; or a dict for "train" and "eval", as in `{"train": mix_up}`.
        train_dataset, val_dataset, test_dataset, predict_dataset: A dataset or a view, in place of that
            stage's split. It keeps its own settings, except for `shuffle`, `epoch_size` and the transforms.

    Example:
        >>> data = StreamingDataModule("gs://my-bucket/pairs", global_batch_size=1024, num_workers=12)
        >>> Trainer(devices=4, max_epochs=10).fit(model, data, ckpt_path="last")
    """

    _size: int
    _size_is_global = False

    def __init__(
        self,
        remote: Remote | None = None,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        train_transform: _Transform | None = None,
        eval_transform: _Transform | None = None,
        train_dataset: StreamingDataset | None = None,
        val_dataset: StreamingDataset | None = None,
        test_dataset: StreamingDataset | None = None,
        predict_dataset: StreamingDataset | None = None,
        compile_transform: bool = True,
        local: Location | None = None,
        shuffle: bool = True,
        shuffle_seed: int | None = None,
        shuffle_window: int | None = None,
        cache_limit: int | str | None = None,
        columns: Sequence[str | int] | None = None,
        as_tuple: bool = False,
        decode_images: ImageForms = "pil",
        kinds: Mapping[Any, str] | None = None,
        streams: Sequence[Stream] | None = None,
        epoch_size: int | str | None = None,
        replication: int | None = None,
        storage_options: Options | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        on_change: Literal["raise", "continue"] = "raise",
        allow_unsafe_types: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        memory_limit: int | str | None = None,
        pad: Pad = False,
        pad_lengths: PadLengths = False,
        batch_by: BatchBy | None = None,
        device: str | int | torch.device | None = None,
        batch_transform: _Transform | None = None,
        multiprocessing_context: Any = None,
    ) -> None:
        super().__init__()
        if (batch_size is None) == (global_batch_size is None):
            raise ConfigError("Give either `batch_size` (per device) or `global_batch_size` (all devices).")
        if streams and not all(isinstance(stream, Stream) and not stream.split for stream in streams):
            raise ConfigError(
                "`streams` takes `Stream`s without a `split`: each stage chooses its own. Give each the "
                "folder that holds its splits."
            )
        self.batch_size, self.global_batch_size = batch_size, global_batch_size
        self._shuffle, self._drop_last, self._epoch_size = shuffle, drop_last, epoch_size
        self._train_transform, self._eval_transform = train_transform, eval_transform
        self._remote, self._streams = remote, streams
        #: How to reach the stored splits, and how to read any dataset.
        self._access: dict[str, Any] = {
            "local": local,
            "storage_options": storage_options,
            "allow_unsafe_types": allow_unsafe_types,
        }
        self._settings = DatasetOptions(
            shuffle_seed=shuffle_seed,
            shuffle_window=shuffle_window,
            cache_limit=cache_limit,
            compile_transform=compile_transform,
            columns=columns,
            as_tuple=as_tuple,
            decode_images=decode_images,
            kinds=kinds,
            replication=replication,
            on_error=on_error,
            on_change=on_change,
        )
        self._loader_options: dict[str, Any] = {
            "num_workers": num_workers,
            "collate_fn": collate_fn,
            "pin_memory": pin_memory,
            "memory_limit": memory_limit,
            "pad": pad,
            "pad_lengths": pad_lengths,
            "device": device,
            "multiprocessing_context": multiprocessing_context,
        }
        self._batch_by = batch_by
        self._batch_transforms: dict[Any, Any] = (
            dict(batch_transform)
            if isinstance(batch_transform, Mapping)
            else dict.fromkeys(_STAGES, batch_transform)
        )
        if not self._batch_transforms.keys() <= _STAGES:
            raise ConfigError("`batch_transform` takes a function, or a dict of them for 'train' and 'eval'.")
        given = {"train": train_dataset, "val": val_dataset, "test": test_dataset}
        given["predict"] = test_dataset if predict_dataset is None else predict_dataset
        self._given = {stage: dataset for stage, dataset in given.items() if dataset is not None}
        for stage, dataset in self._given.items():
            if not isinstance(dataset, StreamingDataset):
                raise ConfigError(
                    f"`{stage}_dataset` takes a StreamingDataset, not a {type(dataset).__name__}. For part "
                    "of one, use its own `random_split`, `filter` or `subset`."
                )
        self._only_given = bool(self._given) and not (remote or streams)
        for name in (*filter(self._access.get, self._access), *self._settings.given):
            if self._only_given and name not in _FOR_ANY_DATASET:
                raise ConfigError(
                    f"`{name}` would do nothing to datasets that are built. Give it to StreamingDataset."
                )

    @property
    def trainer(self) -> Any:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        # Here rather than in `setup`, which subclasses override without calling ours.
        self._trainer = trainer
        if trainer is not None:
            use_defaults_of(trainer, self)
            callback_of(trainer)

    @property
    def batch_size(self) -> int | None:
        """Samples in a batch on each device; of a global batch, unknown without a Trainer.

        Setting either size, as the Tuner does, puts it in the other's place.
        """
        if not self._size_is_global:
            return self._size
        if not self.trainer:
            return None
        world = World(0, self.trainer.world_size)
        train = self._given.get("train")
        replication = self._settings.replication or (1 if train is None else train.replication)
        return self._share(live_placement() or Placement(world, world), replication)

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        if size is not None:
            self._size, self._size_is_global = whole_number(size, "batch_size", 1), False

    @property
    def global_batch_size(self) -> int | None:
        return self._size if self._size_is_global else None

    @global_batch_size.setter
    def global_batch_size(self, size: int | None) -> None:
        if size is not None:
            self._size, self._size_is_global = whole_number(size, "global_batch_size", 1), True

    def train_dataloader(self) -> StreamingDataLoader:
        shuffle = self._shuffle and not (self.trainer and self.trainer.overfit_batches)
        dataset = self._open(
            "train", shuffle=shuffle, transform=self._train_transform, epoch_size=self._epoch_size
        )
        return StreamingDataLoader(
            dataset,
            self._rank_batch_size(dataset),
            drop_last=self._drop_last,
            batch_by=self._batch_by,
            batch_transform=self._batch_transforms.get("train"),
            **self._loader_options,
        )

    def val_dataloader(self) -> StreamingDataLoader | list[StreamingDataLoader]:
        try:
            return self._evaluation_loader("val")
        except NotFoundError as error:
            if not self.trainer or self.trainer.state.fn != "fit":
                raise
            warnings.warn(f"Training goes on without validation. {error}", StreamkitWarning, stacklevel=1)
            return []

    def test_dataloader(self) -> StreamingDataLoader:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> StreamingDataLoader:
        return self._evaluation_loader("predict")

    def _evaluation_loader(self, stage: str) -> StreamingDataLoader:
        dataset = self._open(stage, shuffle=False, transform=self._eval_transform)
        size, batch_transform = self._rank_batch_size(dataset), self._batch_transforms.get("eval")
        batch_by = None if isinstance(self._batch_by, ByValue) and self._batch_by.each else self._batch_by
        if batch_by and stage == "predict":  # results that come in another order would not fit their samples
            if isinstance(batch_by, ByAspect) or getattr(batch_by, "max_total", None):
                raise ConfigError(
                    f"Under {type(batch_by).__name__}, predictions would not come in stored order. Give "
                    "`predict` the DataModule's `test_dataloader()`, and return each sample's key with its "
                    "prediction."
                )
            batch_by = None
        return _EvaluationLoader(
            dataset, size, batch_by=batch_by, batch_transform=batch_transform, **self._loader_options
        )

    def _open(self, stage: str, **settings: Any) -> StreamingDataset:
        """The dataset of a stage: one that was given, a split, or a mix of the streams' splits."""
        options = self._settings._replace(**settings).given
        if stage in self._given:
            return self._given[stage].with_options(
                **{n: options[n] for n in _FOR_ANY_DATASET & options.keys()}
            )
        if self._only_given:
            raise NotFoundError(f"The DataModule has no data for this stage. Give it `{stage}_dataset`.")
        if not self._streams:
            return self._find(stage, lambda split: {"remote": self._remote, "split": split}, options)
        streams, missing = [], []
        for stream in self._streams:
            weight = stream.given_weight if stage == "train" else Weight()
            try:
                streams.append(Stream(self._split_of(stream, stage), name=stream.name, **weight._asdict()))
            except NotFoundError as error:
                missing.append(error)
        if missing and (stage == "train" or not streams):
            raise missing[0]
        return StreamingDataset(streams=streams, **options)

    def _split_of(self, stream: Stream, stage: str) -> Any:
        """One stream's dataset for a stage.

        Each stream may have a name of its own for the split. A view has no splits, and is for training.
        """
        if not stream.view:
            alone = replace(stream, name=None, **Weight()._asdict())
            return self._find(stage, lambda split: {"streams": [alone], "split": split}, self._settings.given)
        if stage != "train":
            raise NotFoundError(
                f"A Stream that is a view has no splits. Give the DataModule `{stage}_dataset`."
            )
        return stream.remote

    def _find(
        self, stage: str, where: Callable[[str | None], Any], options: dict[str, Any]
    ) -> StreamingDataset:
        """Open the first of a stage's usual split names that exists. `where` gives the arguments for one."""
        missing = []
        for split in _SPLITS[stage]:
            try:
                return StreamingDataset(**where(split), **self._access, **options)
            except NotFoundError as error:
                missing.append(error)
        others = " or ".join(repr(split) for split in _SPLITS[stage][1:] if split)
        raise NotFoundError(f"{missing[0]} A split named {others} would do too.")

    def _rank_batch_size(self, dataset: StreamingDataset) -> int | None:
        placement = dataset.data_description.placement()
        return self._share(placement, dataset.replication) if self._size_is_global else self.batch_size

    def _share(self, placement: Placement, replication: int) -> int:
        """One rank's share of the global batch size."""
        ranks = placement.share(replication).size
        if self._size % ranks:
            raise ConfigError(
                f"global_batch_size={self._size} cannot be divided evenly among {ranks} ranks. "
                f"Choose a multiple of {ranks}, or another number of devices."
            )
        return self._size // ranks
