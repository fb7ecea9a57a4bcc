"""A dataset of 10 million samples: making views of it, and reading it with none."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.common.apart import alternating, apart
from benchmarks.common.options import Options
from benchmarks.common.report import Result, beside_baseline, medians

SHARDS, SAMPLES, CLASSES = 1000, 10_000, 1000
MOST_SECONDS, MOST_MB = 5, 1024

FIRST_BATCH = "next(iter(sk.StreamingDataLoader({}, 256, pad=True, batch_by={})))"
#: Each task's code, and whether it has a target.
TASKS = {
    "opening the catalog": (
        "assert dataset.catalog(['key', 'label', 'patient', 'score']).num_rows == dataset.size",
        True,
    ),
    "a filter by expression": (
        "import pyarrow.compute as pc\n"
        "assert dataset.filter((pc.field('label') < 500) & (pc.field('score') > 0.1)).size < dataset.size",
        True,
    ),
    "a stratified split": ("dataset.random_split([0.7, 0.15, 0.15], stratify='label')", True),
    "a stratified split of groups of 10": (
        "dataset.random_split([0.7, 0.15, 0.15], stratify='label', group='patient')",
        False,
    ),
    "balancing": (FIRST_BATCH.format("dataset.balanced('label')", None), True),
    "ByLength": (FIRST_BATCH.format("dataset", "sk.ByLength('tokens')"), True),
    "ByLength with max_total": (FIRST_BATCH.format("dataset", "sk.ByLength('tokens', 16384)"), True),
    "ByValue": (FIRST_BATCH.format("dataset", "sk.ByValue('label', each=4)"), True),
    "pack": (FIRST_BATCH.format("dataset.pack('tokens', 64)", None), True),
    "pack with cut": (FIRST_BATCH.format("dataset.pack('tokens', 64, cut=True)", None), True),
}
NO_VIEW = "next(iter(sk.StreamingDataLoader(dataset, 256)))"


def write_dataset(folder: Path, shards: int) -> None:
    """The shards are links to one file, to save time. The catalog has a row of its own for each sample."""
    import numpy as np
    import pyarrow as pa

    import streamkit as sk
    from streamkit.catalog.file import CatalogBuilder
    from streamkit.mds.index import read_index
    from streamkit.stores import open_store

    lengths = np.random.default_rng(0).lognormal(2, 1, SAMPLES).astype(np.int64) + 1
    with sk.MDSWriter(folder) as writer:
        for number, length in enumerate(lengths):
            tokens = np.ones(length, np.uint16)
            writer.write(
                {"key": f"scan_{number:08}", "label": 0, "patient": 0, "score": 0.0, "tokens": tokens}
            )
    index, catalog, random = read_index(open_store(folder)), CatalogBuilder(), np.random.default_rng(0)
    (first,), infos = index.shards, []
    for shard in range(shards):
        name = f"{shard}.mds"
        os.link(folder / first.raw.name, folder / name)
        infos.append(first._replace(raw=first.raw._replace(name=name)))
        numbers = np.arange(shard * SAMPLES, (shard + 1) * SAMPLES)
        columns = {
            "key": [f"scan_{number:08}" for number in numbers.tolist()],
            "label": (random.random(SAMPLES) ** 3 * CLASSES).astype(np.int64),
            "patient": random.integers(0, shards * SAMPLES // 10, SAMPLES),
            "score": random.random(SAMPLES),
            "tokens_length": lengths,
        }
        catalog.add(pa.table(columns))
    index = replace(index, shards=tuple(infos))
    built = catalog.finish(index)
    (folder / built.info.name).write_bytes(built.data)
    (folder / "index.json").write_bytes(replace(index, catalog=built.info).to_bytes())


def _peak() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return int(line.split()[1]) / 1024


def measure(checkout: str, folder: str, code: str) -> None:
    """In a fresh process. Importing torch counts in its memory, but not in its time."""
    sys.path.insert(0, checkout)
    import torch  # noqa: F401

    began, before = time.perf_counter(), _peak()
    import streamkit as sk

    assert Path(sk.__file__).parents[1] == Path(checkout)
    exec(code, {"sk": sk, "dataset": sk.StreamingDataset(folder, shuffle=True)})
    print(json.dumps([time.perf_counter() - began, _peak(), before]))


def run(options: Options) -> Iterator[Result]:
    shards = max(round(SHARDS * options.scale), 1)
    folder, size = options.root / f"views-{shards}", f"{shards * SAMPLES:,} samples"
    if not folder.exists():
        apart(write_dataset, folder, shards)

    def figures(code: str, name: str = "streamkit") -> list[float]:
        checkout = options.baseline if name == "baseline" else Path(__file__).resolve().parents[2]
        command = [sys.executable, "-m", "benchmarks.loading.views", checkout, folder, code]
        return json.loads(subprocess.check_output(command))

    for task, (code, has_target) in TASKS.items():
        runs = options.runs if has_target else 1
        seconds, peak, before = sorted(figures(code) for _ in range(runs))[runs // 2]
        met = not has_target or (seconds <= MOST_SECONDS and peak < MOST_MB)
        figure = f"{seconds:.1f} s and {peak:.0f} MB, of which torch is {before:.0f} MB"
        yield Result(f"{size}, {task}", figure, f"{MOST_SECONDS} s and 1 GB" if has_target else "", met)

    plain = alternating(lambda name: figures(NO_VIEW, name), options.ours, options.runs)
    for place, (what, unit) in enumerate({"the first batch": "seconds", "RAM": "MB"}.items()):
        runs = {name: [each[place] for each in own] for name, own in plain.items()}
        title = f"{size}, {what} with no view"
        yield Result(title, f"{medians(runs)['streamkit']:.2f} {unit}", "", True)
        yield from beside_baseline(title, runs, unit, more_is_better=False)


if __name__ == "__main__":
    measure(*sys.argv[1:])
