"""Every private interface of Accelerate and Trainer that streamkit uses. A test names the one that moves.

Nothing here imports them, or changes them for other loaders.
"""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple


class PlainLoader(NamedTuple):
    """What Accelerate has made of a plain `DataLoader`."""

    processes: int  # among which it divides what the dataset gives
    samples_per_turn: int | None = None  # taken from one worker at a time, if that is more than a batch


def plain_loader(caller: Any) -> PlainLoader | None:
    """Describe `caller`, or give None if it is not one of Accelerate's loaders."""
    kind, dataset = type(caller).__name__, getattr(caller, "dataset", None)
    if kind == "DataLoaderDispatcher":
        return PlainLoader(caller.state.num_processes)
    if kind != "DataLoaderShard" or type(dataset).__name__ != "IterableDatasetShard":
        return None
    shard: Any = dataset
    size = shard.batch_size and shard.batch_size * (1 if shard.split_batches else shard.num_processes)
    return PlainLoader(shard.num_processes, size)


def processes_per_model(accelerator: Any) -> int:
    """The neighbours that need the same batches, under tensor or context parallelism."""
    mesh = accelerator._prepare_device_mesh()
    if not mesh:
        return 1
    return math.prod(mesh[name].size() for name in mesh.mesh_dim_names if name in ("tp", "cp"))


class ActiveLoader:
    """What `accumulate` and `gather_for_metrics` ask of the loader that is being read, in its context."""

    remainder = 0  # no rows were added, so Accelerate is to cut none off

    @contextmanager
    def __call__(self) -> Iterator[None]:
        state = sys.modules["accelerate.state"].GradientState()
        state._add_dataloader(self)
        try:
            yield
        finally:
            state._remove_dataloader(self)


def active_loader(accelerator: Any) -> Any:
    return accelerator.gradient_state.active_dataloader


class ResumedLoader(Sized):
    """A training loader whose length is what `set_epoch` found left of that epoch."""

    @abstractmethod
    def set_epoch(self, epoch: int) -> None: ...


class TrainerInternals:
    """A base for a subclass of `Trainer`, which names in one place what differs among its versions."""

    args: Any

    def _collator(self, description: str) -> Callable[[list[Any]], Any]:
        """The data collator, after `remove_unused_columns`."""
        trainer: Any = self
        return trainer._get_collator_with_removed_columns(trainer.data_collator, description)  # type: ignore[no-any-return]

    def _training_batch_size(self) -> int:
        """The batch size that the arguments give.

        Version 4 would take a checkpoint's, so the global batch could not be kept on fewer processes.
        """
        if not self.args.auto_find_batch_size:
            self._train_batch_size: int = self.args.train_batch_size
        return self._train_batch_size

    def _run_epoch(self, **arguments: Any) -> Any:
        """Run an epoch with the length that is left of it.

        Version 5 measures the loader only once, but an epoch that is resumed is shorter.
        """
        loader = arguments["train_dataloader"]
        if isinstance(loader, ResumedLoader):
            loader.set_epoch(arguments["epoch"])
            arguments["steps_in_epoch"] = len(loader)
        return super()._run_epoch(**arguments)  # type: ignore[misc]


def with_totals(values: tuple[Any, ...], change: Callable[[int, int], tuple[int, int]]) -> tuple[Any, ...]:
    """What `Trainer.set_initial_training_values` returns, with a `change` to its epochs and its steps."""
    epochs, steps = change(values[0], values[-1])
    return epochs, *values[1:-1], steps
