"""What a run will need, worked out from the index before it starts."""

import json
import math
import re
import sys
import time
from collections.abc import Mapping, Sequence
from itertools import takewhile, zip_longest
from typing import NamedTuple

import numpy as np

from streamkit.cache import sizing
from streamkit.cache.partial import has_ranges, range_requests
from streamkit.cache.provider import Origin
from streamkit.errors import ConfigError
from streamkit.mds.shard import FileInfo, ShardInfo, header_size
from streamkit.mds.stored import shards_at_once
from streamkit.order.plan import BatchPlan
from streamkit.order.sequence import Order, Part
from streamkit.read.dataset.dataset import StreamingDataset
from streamkit.read.dataset.streams import Stream
from streamkit.read.runtime import budget
from streamkit.read.runtime.needs import Needs
from streamkit.read.stages.batching import BatchProcessor
from streamkit.read.stages.collate import weigh
from streamkit.stores import Location, Options, Store
from streamkit.stores.transfer.download import split
from streamkit.threads import threaded
from streamkit.tools.datasets import readable_at
from streamkit.units import format_size, parse_count, parse_size, whole_number
from streamkit.write.plan.cuts import shard_size_for

_SAMPLES_WEIGHED = 8
_NODES_COMPARED, _LONGEST_EXACT, _SHARDS_FOLLOWED = 4, 1_000_000, 64
_SECONDS_MEASURED = 5  # in which downloads are begun


class _StoredShard(NamedTuple):
    """A shard's file for each layer, and where they lie."""

    files: Sequence[ShardInfo]
    store: Store

    def scaled_to(self, samples: int) -> "_StoredShard":
        def scaled(file: FileInfo) -> FileInfo:
            return file._replace(size=math.ceil(file.size * samples / self.files[0].samples))

        files = [
            f._replace(samples=samples, raw=scaled(f.raw), zipped=f.zipped and scaled(f.zipped))
            for f in self.files
        ]
        return self._replace(files=files)


class _Traffic(NamedTuple):
    """A node's epoch: the bytes on its disk and over its link, and the requests."""

    disk: int
    download: int
    requests: int


class Forecast(NamedTuple):
    """What a run needs. All are bytes, except `samples`, `shards`, `steps` and `requests`.

    Those of RAM, disk and download are for the busiest node.
    """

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
    requests: int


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
    shuffle: bool = True,
) -> Forecast:
    """Work out what a run through a cache needs. With `samples`, as if the dataset had that many."""
    for name, value in {"batch size": batch_size, "ranks": ranks, "nodes": nodes, "window": window}.items():
        whole_number(value, name, 1)
    if ranks % nodes:
        raise ConfigError(f"{ranks} ranks do not divide among {nodes} nodes. Count the ranks of all nodes.")
    reader, parts = dataset.data_description.processor.shards, dataset.data_description.order.parts
    shards = [
        _StoredShard(
            [reader.files.infos[file] for file in reader.files_of(shard)], reader.origins[stream].stores[0]
        )
        for shard, stream in enumerate(reader.streams.tolist())
    ]
    if samples is not None:
        if len(parts) > 1 or parts[0].chosen is not None:
            raise ConfigError("--samples goes with one whole dataset. Leave it out, or leave out the others.")
        shards = _grown(shards, samples)
        parts = [Part(np.array([shard.files[0].samples for shard in shards]), samples)]
    order = Order(parts, shuffle, dataset.shuffle_seed, window)
    plans = [BatchPlan(order, 0, 0, rank, ranks, batch_size) for rank in range(ranks)]
    raw, local = np.array([sum(file.raw.size for file in shard.files) for shard in shards]), ranks // nodes
    demand = sizing.CacheDemand.of(raw, order).among(local, plans[0])
    capacity = cache_limit or demand.whole
    sizing.check_capacity(demand, order, capacity, reader.origins[0])

    most_ahead = budget.most_ahead(None, whole_number(workers, "workers"))
    allowed = budget.MemoryBudget(
        batch_size, memory_limit, sys.maxsize, most_ahead, sample_bytes=_weight(dataset)
    )
    allowed.check()

    looked_at = sorted({node * nodes // _NODES_COMPARED for node in range(_NODES_COMPARED)})
    size, download, requests = max(_traffic(plans[node * local :][:local], shards) for node in looked_at)
    # What the cache holds at an epoch's end serves the next, but for about half of the last window,
    # which is evicted before its turn comes.
    window_share = demand.least(per_lane=1) / demand.whole
    uncached_share = 0 if capacity >= demand.whole else max(1 - capacity / size, 0)
    later = min(1, uncached_share * (1 + window_share / 2))
    return Forecast(
        samples=order.total,
        shards=len(shards),
        steps=len(plans[0]),
        stored=sum(file.stored.size for shard in shards for file in shard.files),
        batch=allowed.batch_bytes,
        ram=local * (allowed.ahead + budget.BATCHES_BESIDES) * allowed.batch_bytes,
        least_disk=demand.least(),
        disk=min(capacity, size),
        first_download=download,
        later_download=round(download * later),
        download_per_step=round(download / len(plans[0])),
        requests=requests,
    )


def _grown(shards: Sequence[_StoredShard], samples: int) -> list[_StoredShard]:
    """The shards that the same upload would make of so many `samples`. A trial's are seldom full."""
    fullest = max(shards, key=lambda shard: shard.files[0].samples)
    file, total = fullest.files[0], sum(shard.files[0].raw.size for shard in shards)
    sample_bytes = file.raw.size / file.samples
    limit = parse_size(file.size_limit or file.raw.size, "size_limit")
    if limit == shard_size_for(total):  # the default, which follows the total
        limit = shard_size_for(samples * sample_bytes)
    full = fullest.scaled_to(max(file.samples, int(limit / sample_bytes)))
    whole, rest = divmod(samples - 1, full.files[0].samples)
    return [full] * whole + [fullest.scaled_to(rest + 1)]


def _traffic(node: Sequence[BatchPlan], shards: Sequence[_StoredShard]) -> _Traffic:
    """What the ranks of a node fetch in an epoch.

    Of a long one, evenly spaced shards speak for the others.
    """
    whole, traffic = set[tuple[int, int]](), np.zeros(3)
    by_rank = [Needs(plan, range(node[0].rank, node[-1].rank + 1)) for plan in node]
    visits = [needs.visits() for needs in by_rank]
    visited = np.unique(np.concatenate([own.shards for own in visits]))
    is_long = node[0].order.total > _LONGEST_EXACT and (
        node[0].ranks > 1 or node[0].order.parts[0].chosen is not None
    )
    followed = visited[:: len(visited) // _SHARDS_FOLLOWED + 1] if is_long else visited
    for needs, own in zip(by_rank, visits, strict=True):
        for shard, first, last in zip(*(c[np.isin(own.shards, followed)].tolist() for c in own), strict=True):
            files, store = shards[shard]
            for layer, file in enumerate(files):
                rows = needs.rows(shard, first, last, file if has_ranges(file, store) else None)
                if rows is None and (shard, layer) not in whole:
                    whole.add((shard, layer))
                    pieces = split(0, file.stored.size) if store.cheap_ranges else [file]
                    traffic += file.raw.size, file.stored.size, len(pieces)
                elif rows is not None and len(rows):
                    size = len(rows) * file.raw.size / file.samples + header_size(file)
                    traffic += size, size, range_requests(rows)
    return _Traffic(*(round(total * len(visited) / len(followed)) for total in traffic))


def _weight(dataset: StreamingDataset) -> float:
    """The bytes that a decoded sample takes in RAM."""
    known = BatchProcessor(dataset.data_description.processor).workload.sample_bytes
    if known is not None:
        return known
    return float(np.mean([weigh(sample) for sample in dataset[:_SAMPLES_WEIGHED]]))


def plan(
    urls: Sequence[Location],
    *,
    weights: Sequence[float],
    where: Mapping[str, str],
    fraction: float,
    shuffle: bool,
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
    """Print the forecast for the datasets at `urls`, or for their training splits."""
    if not 0 < steps_per_second < math.inf:
        raise ConfigError(f"--steps-per-second {steps_per_second} is not allowed. Give a positive number.")
    if len(weights) not in (0, len(urls)):
        raise ConfigError(f"There are {len(urls)} URL(s) but {len(weights)} --weight(s). Give one for each.")
    streams = []
    for url, weight in zip_longest(urls, weights):
        splits = list(readable_at(url, options)[0])
        streams.append(Stream(url, split="train" if "train" in splits else splits[0], proportion=weight))
    dataset = StreamingDataset(
        streams=streams, storage_options=options, decode_images="tensor", shuffle_window=1
    )
    if where:
        dataset = dataset.filter(
            lambda row: all(str(row[column]) == value for column, value in where.items())
        )
    if fraction != 1:
        dataset = dataset.random_split([fraction, 1 - fraction])[0]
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
        shuffle,
    )
    wanted = need.download_per_step * steps_per_second
    rate = _link_rate(link, dataset.data_description.processor.shards.origins[0]) if link else None
    if as_json:
        compared = {} if rate is None else {"link": round(rate), "link_is_limit": rate < wanted}
        print(json.dumps(need._asdict() | compared, indent=2))
        return
    pace = "one step" if steps_per_second == 1 else f"{steps_per_second:g} steps"
    size = format_size
    later = (
        f"about {size(need.later_download)} in each later one"
        if need.later_download
        else "and nothing after it"
    )
    name = "The mix" if len(streams) > 1 else streams[0].split or "The dataset"
    print(
        f"{name}: {need.samples:,} samples in {need.shards:,} shards, {size(need.stored)}; "
        f"{need.steps:,} steps an epoch\n"
        "On each node:\n"
        f"  RAM        up to {size(need.ram)} for batches of {size(need.batch)}\n"
        f"  Disk       {size(need.disk)} of cache (the least that works is {size(need.least_disk)})\n"
        f"  Download   {size(need.first_download)} in the first epoch, {later}\n"
        f"  Requests   {need.requests:,} in the first epoch\n"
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
    sizes = threaded(
        lambda file: len(store.read_range(file.name, 0, file.size)), files, shards_at_once(shards)
    )
    return sum(sizes) / (time.perf_counter() - began)
