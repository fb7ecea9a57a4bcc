"""What a change costs as the dataset grows, and what reading costs as its history does."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType

from benchmarks.common.apart import alternating, apart
from benchmarks.common.data import make_once
from benchmarks.common.options import Options
from benchmarks.common.report import Result

SHARDS, PER_SHARD, SAMPLES, VERSIONS = 20, 60, 1_000_000, 100


def shard_bytes_moved(options: Options, change: str, shards: int) -> int:
    """Read and written, for one sample."""
    sk, folder, moved = options.streamkit("streamkit"), options.root / f"changed-{change}-{shards}", []
    with sk.MDSWriter(folder, size_limit=PER_SHARD * 16_100, mode="overwrite") as writer:
        for n in range(shards * PER_SHARD):
            writer.write({"key": f"{n:08}", "label": 0, "data": bytes(16_000)})
    from streamkit.stores.backends.local import LocalStore

    def counted(method: Callable) -> Callable:
        def call(store, name, *rest, **named):
            result = method(store, name, *rest, **named)
            moved.extend([(folder / name).stat().st_size] if name.startswith("shard.") else [])
            return result

        return call

    LocalStore.read, LocalStore.write = counted(LocalStore.read), counted(LocalStore.write)
    if change == "update":
        sk.update(folder, {"key": ["00000100"], "label": [1]})
    else:
        sk.delete(folder, "00000100")
    return sum(moved)


def write_history(sk: ModuleType, count: int, versions: int, folder: Path) -> None:
    """Half of the samples at once, and then appends, corrections and deletions in turn."""

    def write(numbers: range) -> None:
        with sk.MDSWriter(folder, mode="append", size_limit="1MB") as writer:
            for n in numbers:
                writer.write({"key": f"photo-{n}", "label": n % 100})

    appends = len(range(1, versions, 3))
    step = count // 2 // max(appends, 1)
    write(range(done := count - step * appends))
    for version in range(1, versions):
        if version % 3 == 1:
            write(range(done, done := done + step))
        elif version % 3 == 2:
            sk.update(folder, {"key": [f"photo-{version}"], "label": [0 if version % 100 else 1]})
        else:
            sk.delete(folder, f"photo-{version}")


def seconds_to_split(options: Options, folder: Path, stratify: str | None) -> float:
    sk = options.streamkit("streamkit")
    sk.StreamingDataset(folder).subset([0]).catalog()  # pyarrow's import, which no clock should see
    began = time.perf_counter()
    sk.StreamingDataset(folder).random_split([0.9, 0.1], stratify=stratify)
    return time.perf_counter() - began


def _history(options: Options, count: int, versions: int, folder: Path) -> None:
    write_history(options.streamkit("streamkit"), count, versions, folder)


def run(options: Options) -> Iterator[Result]:
    for change in ("update", "delete"):
        few, many = (apart(shard_bytes_moved, options, change, n) for n in (SHARDS, 10 * SHARDS))
        figure = f"{many / few:.2f}x the shard bytes at ten times the shards"
        yield Result(f"one sample's {change}", figure, "1x", few == many, f"{few:,} and {many:,} bytes")
    count = max(round(SAMPLES * options.scale), 1000)
    folders = {str(versions): options.root / f"versions-{count}-{versions}" for versions in (1, VERSIONS)}
    for versions, folder in folders.items():
        make_once(folder, partial(_history, options, count, int(versions)))
    for stratify in (None, "label"):
        runs = alternating(
            lambda name, by=stratify: apart(seconds_to_split, options, folders[name], by),
            folders,
            options.runs,
        )
        one, many = (statistics.median(seconds) for seconds in runs.values())
        label = f"splitting {count:,} samples of {VERSIONS} versions, with stratify={stratify}"
        yield Result(
            label,
            f"{many / one:.2f}x the time of one",
            "2x",
            many <= 2 * one,
            f"{one:.2f} s and {many:.2f} s",
        )
