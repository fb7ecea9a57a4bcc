"""A loader's position in a Trainer's checkpoint, and the epochs that are left after it."""

import json
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from transformers import TrainerCallback

from streamkit.errors import StateError, StreamkitWarning
from streamkit.huggingface.internals import ResumedLoader
from streamkit.order.passes import Position
from streamkit.read.loader.loader import StreamingDataLoader


def _trainer_state(checkpoint: str | Path) -> Any:
    return json.loads(Path(checkpoint, "trainer_state.json").read_bytes())


def last_whole_checkpoint(folder: str) -> str | bool:
    """What `resume_from_checkpoint=True` comes to. The Trainer writes its own state last."""
    found = [path for path in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for path in sorted(found, key=lambda path: int(path.name.partition("-")[2]), reverse=True):
        try:
            _trainer_state(path)
        except (FileNotFoundError, json.JSONDecodeError):
            warnings.warn(f"{path} was not saved whole, and is passed over.", StreamkitWarning, stacklevel=3)
        else:
            return str(path)
    return not found  # with none at all, the Trainer says so


class TrainingEpochs(ResumedLoader):
    """Stands for the loader in the Trainer's loop.

    The Trainer works out the epoch from `global_step`, which is wrong once the global batch has changed. So
    its count only drives its loop, and the epoch that is read comes from the checkpoint.
    """

    def __init__(self, trainer: Any, loader: StreamingDataLoader, checkpoint: str | None) -> None:
        self._trainer, self.loader, self._checkpoint = trainer, loader, checkpoint
        self._ignore_data_skip = trainer.args.ignore_data_skip
        self._length = len(loader)
        self._lead = 0  # of the Trainer's count over the loader's
        self.end = 0  # the first epoch that is not read

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    @contextmanager
    def followed(self) -> Iterator[Self]:
        """Has the Trainer save the position, and keeps it from skipping batches by itself."""
        self._trainer.remove_callback(PositionCallback)
        self._trainer.add_callback(PositionCallback)
        self._trainer.args.ignore_data_skip = True
        try:
            yield self
        finally:
            self._trainer.args.ignore_data_skip = self._ignore_data_skip

    def set_epoch(self, epoch: int) -> None:
        trainer, loader = self._trainer, self.loader
        trainer.args.ignore_data_skip = self._ignore_data_skip  # before a checkpoint saves the arguments
        # Ours goes first, since the others may read the `state.epoch` that it sets.
        trainer.callback_handler.callbacks.sort(key=lambda other: not isinstance(other, PositionCallback))
        loader.set_epoch(epoch - self._lead)
        loader.prefetch_next_epoch = epoch - self._lead + 1 < self.end
        self._length = loader.batches_left

    def plan(self, epochs: int, max_steps: int) -> tuple[int, int]:
        """Go to the checkpoint's position. Takes and gives the Trainer's counts at which training ends."""
        self.end = epochs
        if not self._checkpoint:
            return epochs, max_steps
        epoch, step = self._load(self._checkpoint)
        accumulation = self._trainer.args.gradient_accumulation_steps
        per_epoch = max(math.ceil(len(self.loader) / accumulation), 1)
        # How far a run with today's global batch would have come, by the steps that are left of the epoch.
        done = (epoch + 1) * per_epoch - math.ceil(self.loader.batches_left / accumulation)
        left = max(max_steps - (step if self._trainer.args.max_steps > 0 else done), 0)
        first = done // per_epoch  # with `drop_last`, a larger batch can leave nothing of the saved epoch
        self.end = math.ceil((done + left) / per_epoch) if left else first
        self._lead = step // per_epoch - first
        return self.end + self._lead, step + left

    def _load(self, checkpoint: str) -> tuple[int, int]:
        """Put the loader at a checkpoint's position. Gives the checkpoint's epoch and step."""
        saved = _trainer_state(checkpoint)
        epoch, begun = divmod(saved["epoch"] or 0, 1)
        ours = saved["stateful_callbacks"].get(PositionCallback.__name__, {})
        is_ours = ours.get("step") == saved["global_step"]
        if begun and not is_ours:
            raise StateError(
                f"{checkpoint} was saved in the middle of an epoch by another Trainer, so it does not "
                "say which samples were seen. Pass ignore_data_skip=True to start that epoch afresh."
            )
        if begun:
            self.loader.load_state_dict(ours["loader"])
        elif is_ours:
            self.loader.cursor.load_between_epochs(ours["loader"], Position(int(epoch)))
        self.loader.set_epoch(int(epoch))
        return int(epoch), saved["global_step"]


class PositionCallback(TrainerCallback):  # type: ignore[misc]
    """Keeps the loader's position in the Trainer's state, which every checkpoint holds.

    It has no state of its own, since `restore_callback_states_from_checkpoint` builds callbacks anew.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        epochs = others["train_dataloader"]
        if isinstance(epochs, TrainingEpochs):
            state.num_train_epochs = epochs.end

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        epochs = others["train_dataloader"]
        whole = len(epochs.loader) if isinstance(epochs, TrainingEpochs) else 0
        if whole:
            position = epochs.loader.state_dict()
            state.epoch = position["epoch"] + (whole - epochs.loader.batches_left) / whole
            state.stateful_callbacks[type(self).__name__] = {"loader": position, "step": state.global_step}

    on_epoch_end = on_step_end
