"""Batches of what a subclass's own `__iter__` makes of the samples."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from streamkit.order.plan import BatchPlan
from streamkit.read.loader.epoch import too_many_items
from streamkit.read.stages.batching import BatchProcessor, BatchResult
from streamkit.read.stages.deliver import Delivery
from streamkit.read.stages.pipeline import ChunkResult
from streamkit.read.trainers import Purpose


def item_batches(
    dataset: Any,
    lists: Generator[BatchResult, None, None],
    plan: BatchPlan,
    purpose: Purpose,
    processor: BatchProcessor,
    delivery: Delivery,
) -> Generator[BatchResult, None, None]:
    """Collate and deliver the items that a subclass's own `__iter__` gives.

    The subclass runs in this process, and its `super().__iter__()` gives the samples in `lists`.

    A batch is exact for as long as no sample has been dropped, split, joined or held back.
    """
    latest: BatchResult | None = None
    balance, is_exact = 0, True  # the samples taken, less the items given

    def samples() -> Iterator[Any]:
        nonlocal latest, balance
        for latest in lists:
            is_stand_in = latest.skipped and not latest.counted
            if is_stand_in and purpose is Purpose.EVALUATION:
                continue
            for sample in latest.pop():
                balance += 1
                yield sample

    dataset.lent_samples = samples()
    try:
        with closing(lists):
            items, steps_left = iter(dataset), len(plan)
            while batch := list(islice(items, plan.batch_size)):
                balance, steps_left = balance - len(batch), steps_left - 1
                is_trainers_last = not steps_left and purpose in (Purpose.TRAINING, Purpose.EVALUATION)
                if is_trainers_last and list(islice(items, 1)):
                    raise too_many_items(dataset)
                if plan.ending == "drop" and len(batch) < plan.batch_size:
                    return
                is_exact = is_exact and not balance
                latest = latest or BatchResult(None, next(iter(plan)), [])  # it may read no sample at all
                seed = int(latest.step.seeds[0])
                value = processor.collate(ChunkResult(batch), slice(0, len(batch)), seed, None)
                value, copied = delivery.send(value) if delivery.copies else (value, None)
                yield replace(latest, value=delivery.receive(value, copied, seed), exact=is_exact)
    finally:
        dataset.lent_samples = None
