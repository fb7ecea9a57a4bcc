"""A shuffled epoch of an uploaded Parquet set, beside Hugging Face's `datasets` streaming the files.

Both read a warm disk and give batches of tensors, with each photo decoded, at their best number of workers.
`datasets` shuffles with its default buffer, and gets the better of its two ways to make batches. It
needs a newer huggingface_hub than mosaic allows, so this runs in the environment of the frameworks' tests.
"""

import importlib
import os
import statistics
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from benchmarks.common.apart import apart
from benchmarks.common.data import make_once
from benchmarks.common.options import Options
from benchmarks.common.parquet_data import SETS, ParquetData
from benchmarks.common.report import Result


def ours(options: Options, data: ParquetData, folder: Path, workers: int) -> Iterable[dict]:
    sk = options.streamkit("streamkit")
    dataset = sk.StreamingDataset(folder, split="train", shuffle=True, decode_images="tensor")
    photos = "image" in data.mosaic_columns
    return sk.StreamingDataLoader(dataset, data.batch_size, num_workers=workers, pad=photos)


def theirs(data: ParquetData, files: list[Path], workers: int, by_columns: bool) -> Iterable[dict]:
    from datasets import load_dataset

    rows = load_dataset("parquet", data_files=list(map(str, files)), split="train", streaming=True)
    rows = rows.shuffle(seed=0)
    if by_columns:
        batches = rows.with_format("torch").batch(data.batch_size)
        return DataLoader(batches, None, num_workers=workers)
    return DataLoader(rows.with_format("torch"), data.batch_size, num_workers=workers)


def epoch(data: ParquetData, make: partial[Iterable[dict]]) -> tuple[float, float]:
    """Samples a second, and the classes in a batch."""
    loader, numbers, classes = make(), [], []
    began = time.perf_counter()
    for batch in loader:
        numbers.append(batch["number"])
        classes.append(len(set(batch["label"].tolist())))
    elapsed = time.perf_counter() - began
    assert torch.equal(torch.cat(numbers).sort().values, torch.arange(data.count))
    values = batch["image" if "image" in data.mosaic_columns else "vector"]
    assert values.shape[1:] in ((3, 375, 500), (32,))
    return data.count / elapsed, statistics.mean(classes)


def _upload(options: Options, source: Path, out: Path) -> None:
    options.streamkit("streamkit").convert(source, out)


def run(options: Options) -> Iterator[Result]:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(options.root / "huggingface"))
    importlib.import_module("datasets")  # which no clock should see
    for data in SETS:
        photos = "image" in data.mosaic_columns
        data = data.scaled(options.scale / 2 if photos else options.scale)
        ways = (True, False) if photos else (True,)  # row by row, small ones come many times slower
        files, counts = data.files(options), (0, os.cpu_count() or 1)
        folder = files[0].parent.with_name(f"{files[0].parent.name}-uploaded")
        make_once(folder, partial(_upload, options, files[0].parent))
        loaders = {
            "streamkit": [partial(ours, options, data, folder, n) for n in counts],
            "datasets": [partial(theirs, data, files, n, way) for n in counts for way in ways],
        }
        best = {name: max(apart(epoch, data, make) for make in own) for name, own in loaders.items()}
        detail = "; ".join(f"{name} {rate:,.0f}/s, {n:.0f} classes" for name, (rate, n) in best.items())
        figure = f"{best['streamkit'][0] / best['datasets'][0]:.1f}x the speed of datasets"
        yield Result(f"a shuffled epoch of {data.count:,} {data.name}", figure, "", True, detail)
