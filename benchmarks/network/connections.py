"""Cold epochs from a server that, like a bucket, limits each connection and not the link as a whole."""

import multiprocessing
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.common.apart import alternating
from benchmarks.common.contenders import Job
from benchmarks.common.data import MB, PAIRS, prepared
from benchmarks.common.link import Link, slow_link
from benchmarks.common.options import Options
from benchmarks.common.report import Result, beside_baseline, medians
from benchmarks.network.waiting import cold, first_batch, size_of

RATE = 10e6  # bytes a second on each connection: slow enough that 2 cores can serve and read dozens
WANTED = 14  # connections, which at a bucket's 85 MB/s fill 10 Gbit/s
_OTHERS_SECONDS, _PEERS_WORKERS = 12, 4


class PerConnectionLink(Link):
    """Paces each connection, which has a thread of its own, and counts what it sends."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        #: The bytes that have left so far. `sent` counts a whole reply as it begins.
        self.paced = multiprocessing.Value("q")
        self._connection = threading.local()

    def wait_for_turn(self, size: int) -> None:
        free_at = max(getattr(self._connection, "free_at", 0), time.monotonic() - 0.004)
        self._connection.free_at = free_at + size / RATE
        time.sleep(max(self._connection.free_at - time.monotonic(), 0))
        with self.paced.get_lock():
            self.paced.value += size


def whole_epoch(job: Job, link: PerConnectionLink) -> tuple[float, float]:
    """Connections' worth of the data's own bytes, and the bytes sent for each of those."""
    job.warm()
    began, before = time.perf_counter(), link.paced.value
    assert sum(len(batch["number"]) for batch in job.loader()) == job.data.count
    return size_of(job) / (time.perf_counter() - began) / RATE, (link.paced.value - before) / size_of(job)


def opening(job: Job, link: PerConnectionLink) -> float:
    """For those whose epoch would take minutes: connections' worth sent from their first shard on."""
    job.warm()
    before, loader = link.paced.value, job.loader()
    (reader := threading.Thread(target=lambda: sum(1 for _ in loader), daemon=True)).start()
    while link.paced.value < before + MB:
        assert reader.is_alive(), "the loader failed"
        time.sleep(0.01)
    began = time.perf_counter()
    reader.join(_OTHERS_SECONDS)
    return (link.paced.value - before) / (time.perf_counter() - began) / RATE


def peak_ram(job: Job) -> float:
    """In MB above the start, over a cold epoch. Pages of files are left out."""
    job.warm()
    process, seen = psutil.Process(), []

    def watch() -> None:
        while True:
            memory = process.memory_info()
            seen.append(memory.rss - memory.shared)
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    for _ in job.loader():
        pass
    return (max(seen) - seen[0]) / MB


def cold_epochs(ours: Job, others: list[Job], link: PerConnectionLink) -> Iterator[Result]:
    for label, shuffle in (("shuffled", True), ("in order", False)):
        runs = [cold(whole_epoch, ours._replace(shuffle=shuffle), link) for _ in range(ours.options.runs)]
        busy, sent = medians(dict(enumerate(zip(*runs, strict=True)))).values()
        detail = "; ".join(
            f"{job.name} {cold(opening, job._replace(shuffle=shuffle), link):.1f}" for job in others
        )
        yield Result(
            f"cold epoch, {label}", f"{busy:.1f} connections' worth", f"{WANTED}", busy >= WANTED, detail
        )
        yield Result(f"cold epoch, {label}", f"{sent:.4f}x the data sent", "once", sent < 1.0001)


def run(options: Options) -> Iterator[Result]:
    names = options.contenders(("litdata", "mosaic"))
    pairs = prepared(options, PAIRS, names)
    with slow_link(options.root, PerConnectionLink) as link:
        jobs = {
            name: Job(options, name, pairs, 0 if name in options.ours else _PEERS_WORKERS, link=link.url)
            for name in names
        }
        yield from cold_epochs(jobs["streamkit"], [jobs[name] for name in names[1:]], link)
        runs = alternating(lambda name: cold(first_batch, jobs[name], None), options.ours, options.runs)
        yield from beside_baseline("first batch", runs, "wait", more_is_better=False)
    if options.baseline:
        with slow_link(options.root) as link:
            link.slow.value = 0
            runs = alternating(
                lambda name: cold(peak_ram, jobs[name]._replace(link=link.url)), options.ours, options.runs
            )
        yield from beside_baseline("RAM in a cold epoch", runs, "peak in MB", more_is_better=False)
