"""A dataset's samples one at a time, for a plain loop or a plain `DataLoader`."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from streamkit.errors import ConfigError
from streamkit.order.passes import Position
from streamkit.order.plan import BatchPlan
from streamkit.read.loader.agreement import in_agreement
from streamkit.read.loader.epoch import too_many_items, warn_of_uneven_end
from streamkit.read.loader.stats import StatsRecorder
from streamkit.read.runtime.lifecycle import LoaderRuntime, RuntimeOptions
from streamkit.read.stages.batching import BatchProcessor, as_list
from streamkit.read.torch_internals import fetching_loader
from streamkit.read.trainers import Purpose
from streamkit.units import MB

_LONGEST_PIECE = 32


def iterate(dataset: Any, purpose: Purpose, has_own_iter: bool, stops_at_len: bool) -> Iterator[Any]:
    """This rank's and this worker's samples. A `DataLoader` takes a batch from each worker in turn.

    If the reader `stops_at_len`, a subclass that makes several items of a sample is refused.
    """
    cursor, processor = dataset.data_cursor.used_for(purpose), dataset.data_description.processor
    is_evaluation, abandoned = purpose is Purpose.EVALUATION, cursor.begin()
    info, loader, share = get_worker_info(), fetching_loader(), dataset.data_description.share()
    if loader and loader.collate_fn is default_collate and dataset.data_description.is_packed:
        raise ConfigError(
            "A plain DataLoader's batches would not keep packed documents from attending to each other. Use "
            "streamkit.StreamingDataLoader, with the same arguments."
        )
    worker, workers = (info.id, info.num_workers) if info else (0, 1)
    batch_size = dataset.samples_per_turn or (loader.batch_size if loader else dataset.batch_size)
    # Ranks with unequal numbers of samples take equal steps only if each sample goes straight into a batch.
    is_direct = loader and loader.dataset is dataset and not loader.drop_last and not has_own_iter
    piece = batch_size if workers > 1 else None
    # User code is run as late as it can be: it may be slow, or have effects.
    if not piece and workers == 1 and not processor.runs_user_code:
        piece = min(MB // processor.shards.sample_bytes, _LONGEST_PIECE)
    plan = BatchPlan(
        cursor.order,
        cursor.start.epoch,
        cursor.start.offset,
        share.rank,
        share.size,
        batch_size or cursor.order.window,  # steps of a round or more keep each rank to its own lanes
        "repeat" if is_direct or is_evaluation else "even",
        worker,
        workers,
        piece or 1,
    )
    if is_evaluation and plan.repeats:
        raise ConfigError(
            f"A plain DataLoader would evaluate {plan.repeats} sample(s) twice, to give each of the "
            f"{plan.ranks} ranks a last batch. Use streamkit.StreamingDataLoader, with the same arguments."
        )
    if not worker:
        warn_of_uneven_end(plan)
    # The batches are not ours to cut short, so in training a gap would change the number of steps.
    lists = BatchProcessor(processor, as_list, whole=not is_evaluation)
    with closing(LoaderRuntime(dataset, lists, RuntimeOptions(inline=True), StatsRecorder())) as runtime:
        given = 0
        for batch in in_agreement(runtime.batches(plan), plan, cursor, abandoned):
            cursor.move(Position(plan.epoch, batch.step.end))
            if is_evaluation and not batch.counted:
                continue
            for sample in batch.pop():
                if has_own_iter and stops_at_len and loader and len(loader.items) > given:
                    raise too_many_items(dataset)
                given += 1
                yield sample
