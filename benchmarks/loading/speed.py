"""Samples a second from a warm disk, with each contender at its best number of workers."""

import io
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common.apart import alternating, apart
from benchmarks.common.cases import CASES, Case
from benchmarks.common.checks import check_batch, difference_from_torchvision
from benchmarks.common.contenders import Job, decode
from benchmarks.common.data import PAIRS, prepared
from benchmarks.common.options import Options
from benchmarks.common.report import Result, beside_baseline, medians

CORES = os.cpu_count() or 1


def rate(job: Job, seconds: float) -> tuple[float, float]:
    """Samples a second once the workers are running, and how many 32nds of the stored order a batch spans."""
    job.warm()
    batches = itertools.chain.from_iterable(itertools.repeat(job.loader()))
    check_batch(job, next(batches))
    # Workers deliver in bursts, so the clock starts and stops on whole rounds of them.
    burst, warm = max(job.workers, 1), time.perf_counter() + 0.3
    for count, _ in enumerate(batches, 2):
        if count % burst == 0 and time.perf_counter() > warm:
            break
    numbers, began = [], time.perf_counter()
    while len(numbers) % burst or time.perf_counter() - began < seconds:
        numbers.append(next(batches)["number"])
    elapsed = time.perf_counter() - began
    spans = [len(set((batch * 32 // job.data.count).tolist())) for batch in numbers[:500]]
    return sum(map(len, numbers)) / elapsed, statistics.mean(spans)


def copy_rate() -> float:
    """Pairs a second that one thread copies into a new batch, from more memory than any CPU cache holds."""
    size = PAIRS.batch_size * 2 * 3 * 224 * 224
    sources, began = [np.ones(size, np.float32) for _ in range(8)], time.perf_counter()
    for source in sources * 4:
        source.copy()
    return 32 * PAIRS.batch_size / (time.perf_counter() - began)


def _pillow(jpeg: bytes) -> None:
    Image.open(io.BytesIO(jpeg)).load()


def _decode_for(decoder: Callable, jpegs: list[bytes], seconds: float) -> float:
    began = time.perf_counter()
    for count, jpeg in enumerate(itertools.cycle(jpegs), 1):
        decoder(jpeg)
        if (elapsed := time.perf_counter() - began) > seconds:
            return count / elapsed
    raise ValueError("There is nothing to decode.")


def decoding_rate(job: Job, seconds: float) -> float:
    """The photos that streamkit stores, decoded from RAM on every core by the faster of two libraries."""
    dataset = job.options.streamkit(job.name).StreamingDataset(job.folder, decode_images="bytes")
    jpegs = [dataset[number]["image"] for number in range(job.data.batch_size)]
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        return max(
            sum(pool.starmap(_decode_for, [(decoder, jpegs, seconds / 4)] * CORES))
            for decoder in (decode, _pillow)
        )


def fastest(job: Job, case: Case, seconds: float) -> Job:
    counts = job.options.workers if case.workers is None else (case.workers,)
    jobs = [job._replace(workers=count) for count in counts]
    if job.name == "litdata":
        jobs += [job._replace(batch_decode=256) for job in jobs]
    return jobs[0] if len(jobs) == 1 else max(jobs, key=lambda job: apart(rate, job, seconds / 2))


def measure(options: Options, label: str, case: Case) -> Iterator[Result]:
    names, seconds = options.contenders(case.rivals), case.seconds * options.scale
    data = prepared(options, case.data, names)
    jobs = {
        name: fastest(Job(options, name, data, transform=case.transform), case, seconds) for name in names
    }
    results = alternating(lambda name: apart(rate, jobs[name], seconds), names, options.runs)
    runs = {name: [speed for speed, _ in own] for name, own in results.items()}
    rates, spans = medians(runs), medians({name: [span for _, span in own] for name, own in results.items()})
    ours = rates["streamkit"]
    detail = "; ".join(
        f"{n} {rates[n]:,.0f}/s ({jobs[n].workers} workers, span {spans[n]:.0f})" for n in names
    )
    if options.peers:
        best = max(case.rivals, key=rates.get)
        ratio = ours / rates[best]
        _save(options.root / "speed.json", label, {"streamkit": ours, best: rates[best]})
        yield Result(
            label, f"{ratio:.2f}x the best of the others", f"{case.target}x", ratio >= case.target, detail
        )
    else:
        yield Result(label, f"{ours:,.0f} samples a second", "", True, detail)
    yield from beside_baseline(label, runs, "speed", more_is_better=True)

    if case.tolerance:
        error = apart(difference_from_torchvision, jobs["streamkit"])
        yield Result(
            label, f"at most {error:.1e} from torchvision", f"{case.tolerance:.1e}", error <= case.tolerance
        )
    if "image" in data.mosaic_columns:
        alone = statistics.median(
            apart(decoding_rate, jobs["streamkit"], seconds) for _ in range(options.runs)
        )
        yield Result(label, f"{ours / alone:.0%} of decoding alone", "", True, f"decoding {alone:,.0f}/s")
    if label == "plain pairs":
        copies = statistics.median(apart(copy_rate) for _ in range(options.runs))
        share = ours / copies
        yield Result(label, f"{share:.0%} of one memory copy", "70%", share >= 0.7, f"copy {copies:,.0f}/s")


def _save(file: Path, label: str, rates: dict[str, float]) -> None:
    """For the chart. Other cases' figures stay, so that one case can be run again."""
    saved = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(saved | {label: rates}))


def run(options: Options) -> Iterator[Result]:
    labels = [label for label in CASES if any(text in label for text in options.cases)]
    if not labels:
        sys.exit(f"No case has such a name. They are: {'; '.join(CASES)}.")
    for label in labels:
        yield from measure(options, label, CASES[label])
