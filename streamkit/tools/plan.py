"""What a run will need, worked out from the index before it starts."""

import json
import math
import re
import sys
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from streamkit.cache import sizing
from streamkit.cache.provider import Origin
from streamkit.errors import ConfigError
from streamkit.mds.stored import datasets_at, shards_at_once
from streamkit.order.plan import BatchPlan
from streamkit.order.sequence import Order, Part
from streamkit.read.dataset.dataset import StreamingDataset
from streamkit.read.runtime import budget
from streamkit.read.stages.batching import BatchProcessor
from streamkit.read.stages.collate import weigh
from streamkit.stores import Location, Options, open_store
from streamkit.threads import threaded
from streamkit.units import format_size, parse_count, parse_size, whole_number

_SAMPLES_WEIGHED = 8
_SECONDS_MEASURED = 5  # in which downloads are begun


class Forecast(NamedTuple):
    """Bytes, but for the first three. Those of RAM, disk and download are for the busiest node."""

    samples: int
    shards: int
    steps: int
    stored: int
    batch: int
    ram: int
    least_disk: int
    disk: int
    first_download: int
    later_download: int
    download_per_step: int


def forecast(
    dataset: StreamingDataset,
    batch_size: int,
    ranks: int = 1,
    nodes: int = 1,
    workers: int = 0,
    cache_limit: int | None = None,
    memory_limit: int | None = None,
    window: int = 32,
    samples: int | None = None,
) -> Forecast:
    """For a shuffled run through a cache. With `samples`, as if the dataset had so many of its kind."""
    for name, value in {"batch size": batch_size, "ranks": ranks, "nodes": nodes, "window": window}.items():
        whole_number(value, name, 1)
    if ranks % nodes:
        raise ConfigError(f"{ranks} ranks do not divide among {nodes} nodes. Count the ranks of all nodes.")
    infos = dataset.data_description.processor.shards.infos
    table = np.array([(info.samples, info.raw.size, info.stored.size) for info in infos], np.int64)
    if samples is not None:
        fullest = table[table[:, 0].argmax()]
        table = np.tile(fullest, (math.ceil(samples / fullest[0]), 1))
        table[-1] = np.ceil(fullest * ((samples - 1) % fullest[0] + 1) / fullest[0])
    counts, raw, stored = table.T
    order = Order([Part(counts, int(counts.sum()))], True, dataset.shuffle_seed, window)
    demand = sizing.CacheDemand([(np.sort(raw)[::-1], order.lanes[0].count)])
    capacity = cache_limit or demand.whole
    sizing.check_capacity(demand, order, capacity)

    most_ahead = budget.most_ahead(None, whole_number(workers, "workers"))
    allowed = budget.MemoryBudget(
        batch_size, memory_limit, sys.maxsize, most_ahead, sample_bytes=_weight(dataset)
    )
    allowed.check()

    local = ranks // nodes
    steps = [BatchPlan(order, 0, 0, rank, ranks, batch_size) for rank in range(ranks)]
    shares = (_shards_of(steps[first : first + local]) for first in range(0, ranks, local))
    share = max(shares, key=lambda shards: raw[shards].sum())
    size, download = int(raw[share].sum()), int(stored[share].sum())
    # What the cache holds at an epoch's end serves the next, but for about half of the last window,
    # which is evicted before its turn comes.
    window_share = demand.least(per_lane=1) / demand.whole
    later = min(1, max(1 - capacity / size, 0) * (1 + window_share / 2))
    return Forecast(
        samples=order.total,
        shards=len(counts),
        steps=len(steps[0]),
        stored=int(stored.sum()),
        batch=allowed.batch_bytes,
        ram=local * (allowed.ahead + budget.BATCHES_BESIDES) * allowed.batch_bytes,
        least_disk=demand.least(),
        disk=min(capacity, size),
        first_download=download,
        later_download=round(download * later),
        download_per_step=round(download / len(steps[0])),
    )


def _shards_of(ranks: Sequence[BatchPlan]) -> np.ndarray:
    return np.unique(np.concatenate([steps.visits().shards for steps in ranks]))


def _weight(dataset: StreamingDataset) -> float:
    if (known := BatchProcessor(dataset.data_description.processor).workload.sample_bytes) is not None:
        return known
    return float(np.mean([weigh(sample) for sample in dataset[:_SAMPLES_WEIGHED]]))


def plan(
    url: Location,
    *,
    batch_size: int,
    ranks: int,
    nodes: int,
    workers: int,
    cache_limit: str | None,
    memory_limit: str | None,
    shuffle_window: int,
    samples: str | None,
    steps_per_second: float,
    link: str | None,
    as_json: bool,
    options: Options,
) -> None:
    """Print the forecast for the dataset at `url`, or for its training split."""
    if not 0 < steps_per_second < math.inf:
        raise ConfigError(f"--steps-per-second {steps_per_second} is not allowed. Give a positive number.")
    splits = list(datasets_at(open_store(url, options)))
    split = "train" if "train" in splits else splits[0]
    dataset = StreamingDataset(url, split=split, storage_options=options, decode_images="tensor")
    need = forecast(
        dataset,
        batch_size,
        ranks,
        nodes,
        workers,
        None if cache_limit is None else parse_size(cache_limit, "--cache-limit"),
        None if memory_limit is None else parse_size(memory_limit, "--memory-limit"),
        shuffle_window,
        None if samples is None else parse_count(samples, "--samples"),
    )
    wanted = need.download_per_step * steps_per_second
    rate = _link_rate(link, dataset.data_description.processor.shards.origins[0]) if link else None
    if as_json:
        compared = {} if rate is None else {"link": round(rate), "link_is_limit": rate < wanted}
        print(json.dumps(need._asdict() | compared, indent=2))
        return
    pace = "one step" if steps_per_second == 1 else f"{steps_per_second:g} steps"
    size = format_size
    print(
        f"{split or 'The dataset'}: {need.samples:,} samples in {need.shards:,} shards, {size(need.stored)}; "
        f"{need.steps:,} steps an epoch\n"
        "On each node:\n"
        f"  RAM        up to {size(need.ram)} for batches of {size(need.batch)}\n"
        f"  Disk       {size(need.disk)} of cache (the least that works is {size(need.least_disk)})\n"
        f"  Download   {size(need.first_download)} in the first epoch, "
        f"about {size(need.later_download)} in each later one\n"
        f"  Bandwidth  {size(wanted)}/s in the first epoch, at {pace} a second"
    )
    if rate is None:
        verdict = f"a link under {wanted * 8 / 1e9:.3g} Gbit/s is the limit; `--link measure` tries this one"
    elif rate < wanted:
        steps = rate / need.download_per_step
        verdict = f"{size(rate)}/s is the limit: it feeds only {steps:.3g} steps a second"
    else:
        verdict = f"{size(rate)}/s is enough"
    print(f"  Link       {verdict}")


def _link_rate(link: str, origin: Origin) -> float:
    """Bytes a second, from a size, from bits as in "10Gbit", or by downloading some shards."""
    if bits := re.fullmatch(r"(\d+(?:\.\d+)?) *([mg])(?:bits?(?:/s)?|bps)", link.lower()):
        return float(bits[1]) * {"m": 1e6, "g": 1e9}[bits[2]] / 8
    if link != "measure":
        return parse_size(link.removesuffix("/s"), "--link")
    store, shards = origin.stores[0], origin.index.shards
    began = time.perf_counter()
    files = takewhile(lambda _: time.perf_counter() < began + _SECONDS_MEASURED, (s.stored for s in shards))
    sizes = threaded(lambda file: len(store.read(file.name, file.size)), files, shards_at_once(shards))
    return sum(sizes) / (time.perf_counter() - began)
