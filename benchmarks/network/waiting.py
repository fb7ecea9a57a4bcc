"""Waits: for the first batch over a slow link, for a whole cold epoch, and at an epoch's start."""

import itertools
import shutil
import time
from collections.abc import Iterator

from benchmarks.common.apart import alternating, apart
from benchmarks.common.cases import flip
from benchmarks.common.checks import check_batch
from benchmarks.common.contenders import PEERS, Job
from benchmarks.common.data import EMBEDDINGS, PAIRS, prepared
from benchmarks.common.link import RATE, Link, slow_link
from benchmarks.common.options import Options
from benchmarks.common.report import Result, Runs, beside_baseline, medians

STREAMING_PEERS = ("litdata", "mosaic", "webdataset")


def cold(function, job: Job, *arguments):
    shutil.rmtree(job.cache, ignore_errors=True)
    time.sleep(0.3)  # for the link to notice that the last reader has gone
    return apart(function, job, *arguments)


def first_batch(job: Job, state: dict | None) -> float:
    job.warm()  # the server's disk is not what is measured
    began = time.perf_counter()
    loader = job.loader()
    if state:
        loader.load_state_dict(state)
    batch = next(iter(loader))
    waited = time.perf_counter() - began
    check_batch(job, batch)
    return waited


def middle_state(job: Job) -> dict:
    loader = job.loader()
    for _ in itertools.islice(loader, len(loader) // 2):
        state = loader.state_dict()
    return state


def share_of_link(job: Job) -> float:
    """Over a whole epoch."""
    job.warm()
    began = time.perf_counter()
    assert sum(len(batch["number"]) for batch in job.loader()) == job.data.count
    return size_of(job) / (time.perf_counter() - began) / RATE


def start_wait(job: Job, step: float, settings: dict) -> float:
    """In steps of a model that takes `step` seconds."""
    job.warm()
    loader = job.loader(**settings)
    for _ in loader:
        time.sleep(step)
        ended = time.perf_counter()
    next(iter(loader))
    return (time.perf_counter() - ended) / step


def size_of(job: Job) -> int:
    return sum(path.stat().st_size for path in job.folder.iterdir())


def first_batches(label: str, options: Options, jobs: dict[str, Job], states: dict) -> Iterator[Result]:
    runs = alternating(lambda name: cold(first_batch, jobs[name], states[name]), states, options.runs)
    waits = medians(runs)
    detail = "; ".join(f"{name} {wait:.2f} s" for name, wait in waits.items())
    if options.peers:
        ratio = waits["streamkit"] / min(wait for name, wait in waits.items() if name in PEERS)
        yield Result(label, f"{ratio:.2f}x the fastest peer's wait", "1x", ratio <= 1, detail)
    else:
        yield Result(label, f"{waits['streamkit']:.2f} s", "", True)
    yield from beside_baseline(label, runs, "wait", more_is_better=False)


def cold_starts(options: Options, link: Link) -> Iterator[Result]:
    names = options.contenders(STREAMING_PEERS)
    pairs = prepared(options, PAIRS, names)
    # With no workers, a peer fetches only its first batch's shards.
    jobs = {name: Job(options, name, pairs, link=link.url) for name in names}
    link.slow.value = 0
    states = {name: cold(middle_state, job) for name, job in jobs.items() if name != "webdataset"}
    link.slow.value = 1
    yield from first_batches("first batch from a cold cache", options, jobs, dict.fromkeys(names))
    yield from first_batches("first batch from a mid-epoch resume", options, jobs, states)

    runs = alternating(lambda name: cold(share_of_link, jobs[name]), options.ours, options.runs)
    detail = "; ".join(
        f"{name} {max(cold(share_of_link, job._replace(workers=n)) for n in (0, 2)):.0%}"
        for name, job in jobs.items()
        if name in PEERS
    )
    share = medians(runs)["streamkit"]
    yield Result("cold epoch", f"{share:.0%} of the link", "90%", share >= 0.9, detail)
    yield from beside_baseline("cold epoch", runs, "share of the link", more_is_better=True)


def under_one_step(label: str, runs: Runs) -> Result:
    waits = medians(runs)
    detail = "; ".join(f"{name} {wait:.2f}" for name, wait in waits.items())
    return Result(label, f"{waits['streamkit']:.2f} steps", "under 1", waits["streamkit"] < 1, detail)


def epoch_starts(options: Options, link: Link) -> Iterator[Result]:
    embeddings = prepared(options, EMBEDDINGS, options.ours)

    def over_the_link(name: str) -> float:
        job = Job(options, name, embeddings, link=link.url)
        limit = max(size_of(job) // 4, 8 * embeddings.shard_size)  # a small scale must still fit the window
        return cold(start_wait, job, 0.01, {"cache_limit": limit, "shuffle_window": 4})

    runs = alternating(over_the_link, options.ours, options.runs)
    yield under_one_step("epoch's start, a quarter cache on the link", runs)

    names = options.contenders(PEERS)
    pairs = prepared(options, PAIRS, names)
    runs = alternating(lambda name: apart(start_wait, Job(options, name, pairs, 2, flip), 0.2, {}), names, 1)
    yield under_one_step("epoch's start, flipped pairs", runs)


def run(options: Options) -> Iterator[Result]:
    with slow_link(options.root) as link:
        yield from cold_starts(options, link)
        yield from epoch_starts(options, link)
