"""Parquet files to shards, beside mosaic's MDSWriter and litdata's optimize; and at ten times the rows.

Every contender gets the same files (in the page cache), the same cores, the same size of shard and no
compression, in a process of its own whose imports are done before the clock starts. The peers are fed in the
fastest way that we know: by pyarrow, a batch at a time, with each photo left as bytes. They store the rows in
the order of the files. streamkit also mixes them, hashes them, checks each photo and writes a catalog.
For a column that reads back as images, as ours does, the peers need PIL images. That is timed as well.
"""

import importlib
import io
import multiprocessing
import os
import pkgutil
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType

import psutil
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.common.apart import alternating, apart
from benchmarks.common.data import MB
from benchmarks.common.options import Options
from benchmarks.common.parquet_data import SETS, WIDTH, ParquetData
from benchmarks.common.report import Result, medians
from benchmarks.writing.conversion import samples_in

TARGET, SHARD_SIZE, CORES = 2, 4 * MB, os.cpu_count() or 1


def rows_in(file: Path, data: ParquetData) -> Iterator[dict]:
    for batch in pq.ParquetFile(file, pre_buffer=False).iter_batches(100, use_threads=False):
        columns = {}
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            if name == "vector":
                columns[name] = array.flatten().to_numpy().reshape(-1, WIDTH)
            else:
                array = array.field("bytes") if name == "image" else array
                columns[name] = array.to_numpy(zero_copy_only=False).tolist()
            if data.mosaic_columns[name] == "jpeg":
                columns[name] = [Image.open(io.BytesIO(photo)) for photo in columns[name]]
        yield from (dict(zip(columns, row)) for row in zip(*columns.values()))  # noqa: B905


def with_streamkit(sk: ModuleType, data: ParquetData, files: list[Path], out: Path) -> None:
    sk.convert(files[0].parent, out, shard_size=SHARD_SIZE, workers=CORES, progress=False)


def with_mosaic(data: ParquetData, files: list[Path], out: Path) -> None:
    from streaming import MDSWriter

    with MDSWriter(out=str(out), columns=data.mosaic_columns, size_limit=SHARD_SIZE) as writer:
        for file in files:
            for row in rows_in(file, data):
                writer.write(row)


def with_mosaic_pool(data: ParquetData, files: list[Path], out: Path) -> None:
    from streaming.base.util import merge_index

    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        pool.starmap(with_mosaic, [(data, [file], out / file.stem) for file in files])
    merge_index(str(out))


def with_litdata(data: ParquetData, files: list[Path], out: Path) -> None:
    from litdata import optimize

    def rows(number: int) -> Iterator[dict]:  # litdata would first copy an input that is a path
        yield from rows_in(files[number], data)

    options = {"chunk_bytes": SHARD_SIZE, "num_workers": CORES, "start_method": "fork"}
    optimize(rows, list(range(len(files))), str(out), **options)


PEERS = {"mosaic": with_mosaic, "mosaic, pooled": with_mosaic_pool, "litdata": with_litdata}


def imported(options: Options) -> ModuleType:
    """streamkit, with the modules that an upload imports only when it needs them."""
    sk = options.streamkit("streamkit")
    for module in pkgutil.walk_packages(
        importlib.import_module("streamkit.sources").__path__, "streamkit.sources."
    ):
        importlib.import_module(module.name)
    importlib.import_module("streamkit.catalog.scan")
    return sk


def seconds_to_convert(options: Options, data: ParquetData, name: str) -> float:
    convert = PEERS[name] if name in PEERS else partial(with_streamkit, imported(options))
    files, out = data.files(options), options.root / "converted"
    shutil.rmtree(out, ignore_errors=True)
    os.sync()  # nobody pays for the writes of the one before
    began = time.perf_counter()
    convert(data, files, out)
    elapsed = time.perf_counter() - began
    assert samples_in(out) == data.count
    shutil.rmtree(out)
    return elapsed


def peak_memory(options: Options, data: ParquetData) -> float:
    """The most MB that any one of an upload's processes takes, beyond what this one had before."""

    def held(process: psutil.Process) -> int:
        with suppress(psutil.Error):
            return (memory := process.memory_info()).rss - memory.shared  # files' pages can be dropped
        return 0

    imported(options)
    before, peak = held(ours := psutil.Process()), 0
    upload = multiprocessing.get_context("fork").Process(
        target=seconds_to_convert, args=(options, data, "streamkit")
    )
    upload.start()
    while upload.is_alive():
        peak = max([peak, *map(held, ours.children(recursive=True))])
        time.sleep(0.01)
    assert upload.exitcode == 0
    return (peak - before) / MB


def beside_peers(options: Options, data: ParquetData) -> Result:
    names = ("streamkit", *(PEERS if options.peers else ()))
    runs = alternating(partial(apart, seconds_to_convert, options, data), names, options.runs)
    rates = {name: data.count / seconds for name, seconds in medians(runs).items()}
    label = f"converting {data.count:,} {data.name} from Parquet"
    label += ", which the peers take as PIL images" * ("jpeg" in data.mosaic_columns.values())
    if not options.peers:
        return Result(label, f"{rates['streamkit']:,.0f} a second", "", True)
    ratio = rates["streamkit"] / max(rates[name] for name in PEERS)
    detail = "; ".join(f"{name} {speed:,.0f}/s" for name, speed in rates.items())
    return Result(label, f"{ratio:.2f}x the best peer", f"{TARGET}x", ratio >= TARGET, detail)


def ten_times(options: Options, data: ParquetData) -> Iterator[Result]:
    """The files grow, and not their number. Equal uploads differ by a few MB from run to run."""
    sizes, label = (data, data._replace(count=10 * data.count)), f"ten times the {data.name}"
    for size in sizes:
        size.files(options)
    few, many = (apart(seconds_to_convert, options, size, "streamkit") for size in sizes)
    detail = f"{few:.2f} s, then {many:.2f} s"
    yield Result(label, f"{many / few:.1f}x the time", "at most 10x", many <= 10 * few, detail)
    few, many = (apart(peak_memory, options, size) for size in sizes)
    detail = f"{few:.0f} MB, then {many:.0f} MB"
    yield Result(label, f"{many / few:.2f}x the memory", "1x, within a tenth", many <= 1.1 * few, detail)


def run(options: Options) -> Iterator[Result]:
    for data in SETS:
        (data := data.scaled(options.scale)).files(options)
        yield beside_peers(options, data)
        if options.peers and "image" in data.mosaic_columns:
            yield beside_peers(options, data._replace(mosaic_columns=data.mosaic_columns | {"image": "jpeg"}))
        yield from ten_times(options, data)
