"""The loader under Hugging Face Accelerate, which would otherwise divide its samples a second time."""

import weakref
from functools import partial
from types import FrameType
from typing import Any

import torch

from streamkit.errors import ConfigError
from streamkit.huggingface import internals
from streamkit.order.passes import Position
from streamkit.read.dataset.dataset import StreamingDataset
from streamkit.read.loader.loader import StreamingDataLoader
from streamkit.read.loader.world import Placement, World
from streamkit.read.trainers import Purpose


def notice(reader: StreamingDataLoader | StreamingDataset, frames: list[FrameType]) -> Purpose:
    """Adapt a loader or a dataset to the calls in `frames`, and say what it is being read for.

    Neither Accelerate nor Trainer asks whether a loader or a dataset divides its own samples.
    """
    calls = [(frame.f_globals["__name__"], frame.f_code.co_name, frame.f_locals) for frame in frames]
    trainers = [variables.get("self") for module, _, variables in calls if module == "transformers.trainer"]
    trainer = next(filter(None, trainers), None)
    for module, function, variables in calls:
        if isinstance(reader, StreamingDataset):
            _check_plain_loader(reader, function, variables.get("self"), trainer)
        elif (module, function) == ("accelerate.accelerator", "prepare_data_loader"):
            _prepare(reader, variables["self"], variables["device_placement"])
        elif (module, function) == ("accelerate.data_loader", "skip_first_batches"):
            _before_plain_copy(reader, trainer)
    if trainer is None:
        return Purpose.UNKNOWN
    if any(function in ("evaluation_loop", "prediction_loop") for _, function, _ in calls):
        return Purpose.EVALUATION
    return Purpose.TRAINING


def _check_plain_loader(dataset: StreamingDataset, function: str, caller: Any, trainer: Any) -> None:
    """Stop a prepared plain `DataLoader` that would lose samples."""
    # The loader by which an older Accelerate skips a resumed Trainer's batches says epoch 0 in any epoch.
    if function == "set_epoch" and trainer and getattr(caller, "skip_batches", 0):
        dataset.data_cursor.set_epoch(int(trainer.state.epoch))
    loader = None if function == "__len__" else internals.plain_loader(caller)
    if loader is None:
        return
    ranks = dataset.data_description.share().size if loader.processes > 1 else 1
    if ranks > 1:
        raise ConfigError(
            f"The dataset divides its samples among {ranks} ranks, and Accelerate would divide each share "
            "again, so that samples would be lost. Use streamkit.huggingface.StreamingTrainer in place of "
            "Trainer, or give `accelerator.prepare` a StreamingDataLoader in place of a DataLoader. To "
            "leave the dividing to Accelerate, open the dataset with world=streamkit.World(0, 1)."
        )
    # Workers that took turns by any other number would each end on a short batch, past the loader's length.
    dataset.samples_per_turn = loader.samples_per_turn


def _prepare(loader: StreamingDataLoader, accelerator: Any, to_device: bool | None) -> None:
    """Do for our loader what `Accelerator.prepare` does for a plain one."""
    if loader.given_share is None:
        _take_share(loader, accelerator)
    to_device = accelerator.device_placement if to_device is None else to_device
    movable = loader.device is None and loader.batch_format == "torch"
    if to_device and movable and accelerator.device.type != "cpu":
        loader.device = accelerator.device
    # Accelerate's own expect every rank's batch to have one size, and would skip batches by reading them.
    for method in (gather, gather_for_metrics, skip_first_batches):
        setattr(accelerator, method.__name__, partial(method, accelerator))


def _take_share(loader: StreamingDataLoader, accelerator: Any) -> None:
    """Give the loader this process's share of each step, as Accelerate has arranged the processes."""
    description, is_replica = loader.dataset.data_description, False
    share = description.share()
    # World(0, 1) is how a program leaves the dividing to Accelerate.
    if description.options.world in (None, World()):
        world = World(accelerator.process_index, accelerator.num_processes)
        per_model = internals.processes_per_model(accelerator)
        data = World(world.rank // per_model, world.size // per_model)
        share = Placement(world, data).share(description.options.replication or 1)
        is_replica = bool(world.rank % (world.size // share.size))
    if accelerator.split_batches and loader.batch_size:
        if loader.batch_size % share.size:
            raise ConfigError(
                f"With split_batches, the batch size must be a multiple of the {share.size} processes, "
                f"but it is {loader.batch_size}."
            )
        # `DataLoader` forbids plain assignment.
        object.__setattr__(loader, "batch_size", loader.batch_size // share.size)
    loader.given_share, loader.iteration_context = share, PreparedLoader(loader, is_replica)


def _before_plain_copy(loader: StreamingDataLoader, trainer: Any) -> None:
    """Have the plain loader give this one's batches, or stop where it cannot."""
    cursor, position = loader.dataset.data_cursor, loader.cursor.position
    remedy = "Use streamkit.huggingface.StreamingTrainer in place of Trainer"
    if not trainer:
        remedy = "Call `accelerator.skip_first_batches` after `prepare`, or resume with `load_state`"
    if (
        loader.pad is not False
        or loader.batch_transform
        or loader.batch_by
        or loader.dataset.data_description.is_packed
        or loader.batch_format != "torch"
        or loader.cursor.order is not cursor.order
        or (not trainer and (loader.given_share or loader.device or position.offset))
    ):
        raise ConfigError(
            "Accelerate's `skip_first_batches` would put a plain DataLoader in the StreamingDataLoader's "
            f"place, without its position or arguments such as `pad` and `device`. {remedy}."
        )
    cursor.go_to(Position(int(trainer.state.epoch)) if trainer else position)


class PreparedLoader(internals.ActiveLoader):
    """Stands for a prepared loader in Accelerate's state, while that is being read."""

    def __init__(self, loader: StreamingDataLoader, is_replica: bool) -> None:
        self._loader = weakref.proxy(loader)  # or its workers would outlive it until the next collection
        #: Whether a neighbour has the same samples, and speaks for them in metrics.
        self.is_replica = is_replica

    @property
    def end_of_dataloader(self) -> bool:
        batch = self._loader.current_batch
        return bool(batch and batch.step.end == self._loader.total_dataset_length)

    def own_rows(self, rows: Any) -> Any:
        """Leave out repeats, what another rank reports too, and the surplus of `loss.repeat(batch_size)`."""
        batch = self._loader.current_batch
        if self.is_replica or not batch.counted:
            return rows[:0]
        # A subclass's own `__iter__` may keep to no steps at all.
        is_by_sample = batch.exact and len(rows) in (len(batch.step.samples), self._loader.batch_size)
        return rows[: batch.counted] if is_by_sample else rows


def gather(accelerator: Any, tensor: Any) -> Any:
    """`Accelerator.gather`, for ranks whose batches differ in size."""
    from accelerate.utils import recursively_apply

    evenly = partial(type(accelerator).gather, accelerator)
    if accelerator.num_processes == 1 or not isinstance(internals.active_loader(accelerator), PreparedLoader):
        return evenly(tensor)

    def unevenly(rows: torch.Tensor) -> Any:
        if not rows.ndim:
            return evenly(rows)
        counts = evenly(torch.tensor([len(rows)], device=rows.device)).tolist()
        if min(counts) == max(counts):
            return evenly(rows)
        padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
        parts = evenly(padded).split(len(padded))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    return recursively_apply(unevenly, tensor, error_on_other_type=True)


def gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """`Accelerator.gather_for_metrics`, with one row for each sample."""
    from accelerate.utils import recursively_apply

    iteration = internals.active_loader(accelerator)
    if isinstance(iteration, PreparedLoader):
        if isinstance(input_data, list) and (use_gather_object or not _all_tensors(input_data)):
            # Said outright, since a list that is left empty would pass for one of tensors.
            input_data, use_gather_object = iteration.own_rows(input_data), True
        else:
            input_data = recursively_apply(lambda t: iteration.own_rows(t) if t.ndim else t, input_data)
    return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)


def _all_tensors(data: Any) -> bool:
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(id, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def skip_first_batches(accelerator: Any, dataloader: Any, num_batches: int = 0) -> Any:
    """`Accelerator.skip_first_batches`, which reads none of them. A state that was loaded keeps its place."""
    if not isinstance(dataloader, StreamingDataLoader):
        return type(accelerator).skip_first_batches(accelerator, dataloader, num_batches)
    epoch, offset = dataloader.cursor.position
    if not offset:
        dataloader.skip(min(num_batches, len(dataloader)))
        dataloader.set_epoch(epoch)
    return dataloader
