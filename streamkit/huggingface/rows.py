"""An evaluation's rows, from the order in which the ranks gave them to that of `dataset[i]`."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from streamkit.order.hashing import Ints
from streamkit.order.passes import Position
from streamkit.read.dataset.dataset import has_own_iter
from streamkit.read.loader.loader import StreamingDataLoader
from streamkit.read.trainers import Purpose


class RowOrder:
    """Sorts the arrays that were gathered in an evaluation of a prepared loader. Every rank must call it."""

    def __init__(self, accelerator: Any, loader: StreamingDataLoader) -> None:
        self._accelerator, self._loader = accelerator, loader

    def __call__(self, outputs: Any) -> Any:
        if has_own_iter(self._loader.dataset):
            return outputs
        return recursively_apply(lambda rows: rows[self._rows], outputs, test_type=self._has_every_row)

    def _has_every_row(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.shape[:1] == self._rows.shape

    @cached_property
    def _rows(self) -> Ints:
        """For each of the dataset's rows, its place among the gathered ones."""
        loader: Any = self._loader
        description = loader.dataset.data_description
        plan = loader.plan(Position(0), loader.cursor.used_for(Purpose.EVALUATION))
        own = np.full((1, len(plan), plan.batch_size), -1)
        if not loader.iteration_context.is_replica:
            for number, step in enumerate(plan):
                count = len(step.samples) - step.repeats
                own[0, number, :count] = step.samples[:count]
        by_rank = self._accelerator.gather(torch.from_numpy(own).to(self._accelerator.device))
        samples = by_rank.transpose(0, 1).cpu().numpy()
        rows: Ints = np.argsort(samples[samples >= 0], kind="stable")
        return description.listed(rows) if len(rows) == description.size else rows
