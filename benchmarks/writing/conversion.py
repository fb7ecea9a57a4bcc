"""Pairs from `.pt` files to shards on a local disk: streamkit, mosaic's MDSWriter and litdata's optimize.

Every contender gets the same files (in the page cache), the same cores, 64MB shards and no compression, in
a process of its own whose imports are done before the clock starts. mosaic's writer is serial, so it is also
run in a pool of processes and merged, as its guide to parallel conversion has it. streamkit also shuffles
and hashes, which the others do not.
"""

import json
import multiprocessing
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.common.apart import alternating, apart
from benchmarks.common.data import make_once
from benchmarks.common.options import Options
from benchmarks.common.report import Result, beside_baseline, medians

SHAPE = (3, 224, 224)
COUNT, TARGET = 2000, 1.5


def make_pairs(count: int, folder: Path) -> None:
    folder.mkdir()
    for index in range(count):
        for name in "AB":
            torch.save(torch.rand(SHAPE), folder / f"train_{name}_images_{index}.pt")
        torch.save(torch.tensor(index % 2), folder / f"train_labels_{index}.pt")


def load_pair(folder: Path, index: int) -> dict:
    a, b, label = (
        torch.load(folder / f"train_{name}_{index}.pt", weights_only=True)
        for name in ("A_images", "B_images", "labels")
    )
    return {"key": str(index), "A": a, "B": b, "label": int(label)}


def with_streamkit(sk: ModuleType, source: Path, out: Path, count: int, workers: int) -> None:
    sk.convert(source, out, shard_size="64MB", workers=workers, progress=False)


def mosaic_part(source: Path, out: Path, indices: range) -> None:
    from streaming import MDSWriter

    image = f"ndarray:float32:{','.join(map(str, SHAPE))}"
    columns = {"key": "str", "A": image, "B": image, "label": "int"}
    with MDSWriter(out=str(out), columns=columns, size_limit="64mb") as writer:
        for index in indices:
            pair = load_pair(source, index)
            writer.write(pair | {"A": pair["A"].numpy(), "B": pair["B"].numpy()})


def with_mosaic(source: Path, out: Path, count: int, workers: int) -> None:
    mosaic_part(source, out, range(count))


def with_mosaic_pool(source: Path, out: Path, count: int, workers: int) -> None:
    from streaming.base.util import merge_index

    parts = [(source, out / str(n), range(n, count, workers)) for n in range(workers)]
    with multiprocessing.get_context("fork").Pool(workers, torch.set_num_threads, (1,)) as pool:
        pool.starmap(mosaic_part, parts)
    merge_index(str(out))


def with_litdata(source: Path, out: Path, count: int, workers: int) -> None:
    from litdata import optimize

    # Forking spares its workers their imports, as it does everyone else's.
    options = {"chunk_bytes": "64MB", "num_workers": workers, "start_method": "fork"}
    optimize(partial(load_pair, source), list(range(count)), str(out), **options)


PEERS = {"mosaic": with_mosaic, "mosaic, pooled": with_mosaic_pool, "litdata": with_litdata}


def samples_in(out: Path) -> int:
    index = json.loads(
        next(p for p in (out / "index.json", out / "train/index.json") if p.exists()).read_text()
    )
    return sum(part.get("samples", part.get("chunk_size")) for part in index.get("shards") or index["chunks"])


def rate(options: Options, name: str, source: Path, count: int) -> float:
    convert = PEERS[name] if name in PEERS else partial(with_streamkit, options.streamkit(name))
    out = options.root / "converted"
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # nobody pays for the writes of the one before
    for path in source.iterdir():
        path.read_bytes()
    began = time.perf_counter()
    convert(source, out, count, os.cpu_count())
    elapsed = time.perf_counter() - began
    assert samples_in(out) == count
    shutil.rmtree(out)
    return count / elapsed


def run(options: Options) -> Iterator[Result]:
    count = max(round(COUNT * options.scale), 16)
    source, label = options.root / f"pair-files-{count}", f"converting {count:,} pairs"
    make_once(source, partial(make_pairs, count))
    names = options.contenders(tuple(PEERS))
    runs = alternating(lambda name: apart(rate, options, name, source, count), names, options.runs)
    rates = medians(runs)
    detail = "; ".join(f"{name} {speed:,.0f}/s" for name, speed in rates.items())
    if options.peers:
        ratio = rates["streamkit"] / max(rates[name] for name in PEERS)
        yield Result(label, f"{ratio:.2f}x the best peer", f"{TARGET}x", ratio >= TARGET, detail)
    else:
        yield Result(label, f"{rates['streamkit']:,.0f} a second", "", True)
    yield from beside_baseline(label, runs, "speed", more_is_better=True)
