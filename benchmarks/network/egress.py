"""The bytes and requests that a node downloads, counted at the server, for the bytes that it reads.

Of several nodes, a few are run, one after the other, each with an empty cache.
"""

import os
import random
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.common.apart import apart
from benchmarks.common.contenders import Job
from benchmarks.common.data import MB, Data, prepared
from benchmarks.common.link import Link, slow_link
from benchmarks.common.options import Options
from benchmarks.common.report import Result

SAMPLE_BYTES, NODES_RUN = 64 << 10, 3


def sample(number: int) -> dict:
    return {"vector": torch.full((SAMPLE_BYTES // 4,), number + 0.5), "number": number}


DATA = Data("egress", sample, 16_384, 8, 4 * MB, {"vector": f"ndarray:float32:{SAMPLE_BYTES // 4}"})


def samples_in(loader: Any) -> int:
    loader.prefetch_next_epoch = False
    return sum(len(batch["number"]) for batch in loader)


def opened(job: Job, **settings: Any) -> Any:
    settings = settings if "streams" in settings else {"remote": f"{job.link}/{job.path}", **settings}
    return job.options.streamkit(job.name).StreamingDataset(local=job.cache, **settings)


def epoch(job: Job, dataset: Any) -> int:
    return samples_in(job.options.streamkit(job.name).StreamingDataLoader(dataset, job.data.batch_size))


def filtered(job: Job, rank: int, nodes: int) -> int:
    return epoch(job, opened(job, shuffle=True).filter(lambda row: row["number"] % 50 == 0))


def validation(job: Job, rank: int, nodes: int) -> int:
    """Twice, and the second time should be free."""
    limit = job.data.count * SAMPLE_BYTES * 3 // 10
    _, part = opened(job, cache_limit=limit).random_split([0.99, 0.01])
    return max(epoch(job, part), epoch(job, part))


def by_number(job: Job, rank: int, nodes: int) -> int:
    dataset = opened(job, cache_limit=8 * job.data.shard_size)
    return len([dataset[number] for number in random.Random(0).sample(range(job.data.count), 500)])


def plain(job: Job, rank: int, nodes: int) -> int:
    if job.name in job.options.ours:
        world = job.options.streamkit(job.name).World(rank, nodes)
        return epoch(job, opened(job, shuffle=job.shuffle, world=world))
    if job.name == "litdata":
        import litdata

        place = litdata.utilities.env._DistributedEnv(nodes, rank, nodes)
        litdata.utilities.env._DistributedEnv.detect = lambda: place
    else:
        import streaming

        streaming.base.world.World.detect = lambda: streaming.base.world.World(nodes, 1, 1, rank)
        streaming.base.dataset.maybe_init_dist = lambda: False
    return samples_in(job.loader())


def mix(weights: list[float], job: Job, rank: int, nodes: int) -> int:
    """Each stream is a run of the dataset's shards."""
    sk, whole = job.options.streamkit(job.name), opened(job)
    edges = [round(sum(weights[:end]) * job.data.count) for end in range(len(weights) + 1)]
    streams = [
        sk.Stream(whole.subset(range(start, stop)), proportion=weight)
        for start, stop, weight in zip(edges, edges[1:], weights, strict=False)
    ]
    return epoch(job, opened(job, streams=streams, shuffle=True, world=sk.World(rank, nodes)))


class Case(NamedTuple):
    """A way to read, which gives the number of samples that it has read, and its target."""

    read: Callable[[Job, int, int], int]
    nodes: int = 1
    shuffle: bool = True
    target: float = 1.25


CASES = {
    "a whole epoch": Case(plain, target=1.02),
    "a filter that keeps 2%": Case(filtered),
    "two validations on 1%, with a 30% cache": Case(validation),
    "stored order on 8 nodes": Case(plain, 8, shuffle=False),
    "shuffled on 64 nodes": Case(plain, 64),
    "shuffled on 128 nodes": Case(plain, 128),
    "a 70/30 mix on 16 nodes": Case(partial(mix, [0.7, 0.3]), 16),
    "20 streams on 8 nodes": Case(partial(mix, [0.05] * 20), 8),
    "dataset[i] at random, with a small cache": Case(by_number, target=2),
}


def cost(job: Job, case: Case, link: Link) -> tuple[float, int]:
    """The bytes for each byte used, and the requests for a node."""
    link.sent[:], used = (0, 0), 0
    ranks = random.Random(0).sample(range(case.nodes), min(case.nodes, NODES_RUN))
    for rank in ranks:
        shutil.rmtree(job.cache, ignore_errors=True)
        used += apart(case.read, job, rank, case.nodes) * SAMPLE_BYTES
    shutil.rmtree(job.cache, ignore_errors=True)
    return link.sent[0] / used, link.sent[1] // len(ranks)


def run(options: Options) -> Iterator[Result]:
    os.environ.pop("LOCAL_WORLD_SIZE", None)
    names = options.contenders(("mosaic", "litdata"))
    data = prepared(options, DATA, names)
    with slow_link(options.root) as link:
        link.slow.value = 0
        for title, case in CASES.items():
            costs = {
                name: cost(Job(options, name, data, link=link.url, shuffle=case.shuffle), case, link)
                for name in (names if case.read is plain else options.ours)
            }
            detail = "; ".join(f"{name} {ratio:.2f}x in {n:,} requests" for name, (ratio, n) in costs.items())
            ratio = costs["streamkit"][0]
            yield Result(
                title, f"{ratio:.2f}x the bytes used", f"{case.target}x", ratio <= case.target, detail
            )
