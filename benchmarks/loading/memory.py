"""Batch data in RAM, for flipped pairs. It is read from the whole machine, which must be otherwise idle.

The figure is the peak of anonymous and shared memory, less that of a run whose transform gives one pixel.
Beside a baseline it is the whole peak, so that growth outside the batches shows too.
"""

import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.common.apart import alternating, apart
from benchmarks.common.cases import flip
from benchmarks.common.contenders import PEERS, Job
from benchmarks.common.data import MB, PAIRS, prepared
from benchmarks.common.options import Options
from benchmarks.common.report import Result, beside_baseline

BATCH = PAIRS.batch_size * 2 * 3 * 224 * 224 * 4
PIXEL = torch.zeros(1, 1, 1)


def in_use() -> int:
    found = re.findall(r"^(?:AnonPages|Shmem): +(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return 1024 * sum(map(int, found))


def one_pixel(image):
    return PIXEL  # a new tensor each time would fragment the heap, and so raise the floor


def peaks(job: Job, epochs: int = 1, **settings) -> list[int]:
    """Each epoch's. The loop pauses once in each, so that the loader fills whatever it may."""
    before, seen = in_use(), []

    def watch() -> None:
        while True:
            seen.append(in_use() - before)
            time.sleep(0.005)

    loader, found = job.loader(**settings), []
    threading.Thread(target=watch, daemon=True).start()
    for _ in range(epochs):
        for step, _batch in enumerate(loader):
            time.sleep((0.5 + job.workers / 4) * (step == 1))
        found.append(max(seen))
        seen.clear()
    return found


def in_batches(job: Job, found: list[int]) -> list[float]:
    (floor,) = apart(peaks, job._replace(transform=one_pixel))
    return [(peak - floor) / BATCH for peak in found]


def planned(job: Job) -> int:
    flags = [f"--batch-size={job.data.batch_size}", f"--workers={job.workers}", "--json"]
    command = [sys.executable, "-m", "streamkit", "plan", str(job.folder), *flags]
    return json.loads(subprocess.check_output(command))["ram"]


def measure(job: Job) -> Iterator[Result]:
    options, label = job.options, f"RAM with {job.workers} workers"
    *epochs, larger = in_batches(job, apart(peaks, job, 3) + apart(partial(peaks, times_over=10), job))
    details = [
        f"by epoch {', '.join(f'{n:.1f}' for n in epochs)}",
        f"with the data ten times over {larger:.1f}",
    ]
    for name in PEERS if options.peers else ():
        peer = job._replace(name=name)
        details.append(f"{name} {in_batches(peer, apart(peaks, peer))[0]:.1f}")
    most = max(*epochs, larger)
    yield Result(label, f"{most:.1f} batches", "at most 5", most <= 5, "; ".join(details))
    share = most * BATCH / planned(job)
    yield Result(label, f"{share:.0%} of `streamkit plan`'s", "100%", share <= 1)
    if options.baseline:
        runs = alternating(
            lambda name: apart(peaks, job._replace(name=name))[0] / MB, options.ours, options.runs
        )
        yield from beside_baseline(label, runs, "whole peak in MB", more_is_better=False)


def run(options: Options) -> Iterator[Result]:
    pairs = prepared(options, PAIRS, options.contenders(PEERS))
    for workers in (2, 12):
        yield from measure(Job(options, "streamkit", pairs, workers, flip))
