"""What is added to a plan's batches, under our loader and under a plain `DataLoader` alike."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from streamkit.errors import ConfigError, StreamkitWarning
from streamkit.order.plan import BatchPlan
from streamkit.read.loader.world import live_placement
from streamkit.read.stages.batching import BatchResult
from streamkit.read.torch_internals import collectives


def without_repeats(batches: Iterator[BatchResult], ranks: int) -> Iterator[BatchResult]:
    """For evaluation: leaves out the batches that are there only to keep the ranks' steps equal.

    If the steps talk to other ranks, those would wait for ever. Such batches then come last, and the
    trainer's front end keeps them out of the metrics.
    """
    may_talk = talks = ranks > 1 and live_placement() is not None
    is_known = may_talk and dist.is_initialized()
    spare, owed = None, 0
    for batch in batches:
        if batch.counted:
            before = is_known and collectives(every_group=True)
            yield batch
            talks = collectives(every_group=True) != before if is_known else may_talk
        else:
            spare, owed = batch, owed + 1
    if spare and talks:
        for _ in range(owed):
            yield replace(spare, value=copy.copy(spare.value))


def too_many_items(dataset: Any) -> ConfigError:
    return ConfigError(
        f"{type(dataset).__name__}'s own `__iter__` gives more items than it reads samples, but a trainer "
        "ends an epoch after `len(loader)` batches, and would never reach the rest. Cut the samples up when "
        "you write them, or in `collate_fn`."
    )


def warn_of_uneven_end(plan: BatchPlan) -> None:
    """Warn if a plan has no step at all, or repeats samples to fill its last."""
    if not plan.start and not len(plan):
        warnings.warn(
            f"The epoch is empty: its {plan.order.total} sample(s) do not fill one global batch of "
            f"{plan.ranks * plan.batch_size}. Use a smaller batch, or leave out `drop_last`.",
            StreamkitWarning,
            stacklevel=3,
        )
    if plan.repeats:
        # Borrowing from the step before avoids repeats, unless it was tried or the epoch has too few samples.
        has_tried = plan.ending == "borrow" and plan.batch_size > 1
        is_avoidable = not has_tried and plan.order.total - plan.start >= plan.ranks
        remedy = " A StreamingDataLoader with a batch size above 1 avoids this." if is_avoidable else ""
        warnings.warn(
            f"{plan.repeats} sample(s) are repeated at the end of the epoch, so that each of the "
            f"{plan.ranks} ranks takes the same number of steps.{remedy}",
            StreamkitWarning,
            stacklevel=3,
        )
