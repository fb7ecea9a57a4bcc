"""An index of a billion samples in 100,000 shards: opening it, and finding the samples of any step."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common.apart import apart
from benchmarks.common.options import Options
from benchmarks.common.report import Result

SHARDS, SAMPLES = 100_000, 10_000


def write_index(folder: Path) -> None:
    from streamkit.mds.index import Index
    from streamkit.mds.schema import Schema
    from streamkit.mds.shard import FileInfo, ShardInfo

    def shard(number: int) -> ShardInfo:
        name = f"shard.{number:05}.{number:016x}.{number:016x}.mds"
        return ShardInfo(SAMPLES, FileInfo(name, 64 << 20, {"xxh3_64": f"{number:016x}"}))

    schema = Schema.declared({"A": "ndarray:float32", "B": "ndarray:float32", "key": "str", "label": "int"})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "index.json").write_bytes(Index(schema, tuple(map(shard, range(SHARDS))), {}).to_bytes())


def measure(folder: str) -> None:
    """In a fresh process, so that Python and torch count too."""
    began = time.perf_counter()
    import streamkit as sk

    dataset = sk.StreamingDataset(folder, local=f"{folder}/cache", shuffle=True, world=sk.World(5, 8))
    loader = sk.StreamingDataLoader(dataset, 256)
    state = loader.state_dict()
    for position in (0, 123_456_789, SHARDS * SAMPLES - 4096):
        loader.load_state_dict(state | {"epoch": 7, "position": position})
        assert len(set(loader.samples_at(len(loader) - loader.batches_left, epoch=7))) == 8 * 256
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    print(json.dumps([time.perf_counter() - began, int(peak.split()[1]) / 1024]))


def run(options: Options) -> Iterator[Result]:
    folder, runs = options.root / "large-index", options.runs
    apart(write_index, folder)
    command = [sys.executable, "-m", "benchmarks.loading.large_index", folder]
    seconds, peak = sorted(json.loads(subprocess.check_output(command)) for _ in range(runs))[runs // 2]
    met = seconds <= 10 and peak <= 1024
    yield Result("an index of a billion samples", f"{seconds:.1f} s and {peak:.0f} MB", "10 s and 1 GB", met)


if __name__ == "__main__":
    measure(sys.argv[1])
