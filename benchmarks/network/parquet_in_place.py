"""Parquet read where it lies over a limited link, beside the streaming of `datasets` and of litdata.

All shuffle, and give batches of tensors with each photo decoded. `datasets` needs a newer huggingface_hub
than mosaic allows, so each peer is measured in the environment that has it.
"""

import importlib.util
import os
import shutil
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

from benchmarks.common.apart import alternating, apart
from benchmarks.common.contenders import decode
from benchmarks.common.link import slow_link
from benchmarks.common.options import Options
from benchmarks.common.parquet_data import SETS, ParquetData
from benchmarks.common.report import Result


class Figures(NamedTuple):
    """Seconds, but for the classes in a batch."""

    first_batch: float
    cold: float
    warm: float
    classes: float


def loader_of(options: Options, name: str, data: ParquetData, files: list[Path], link: str) -> Iterable[dict]:
    folder, cache = files[0].parent.name, options.root / "cache"
    os.environ.update(AWS_ACCESS_KEY_ID="benchmark", AWS_SECRET_ACCESS_KEY="benchmark")
    os.environ.update(AWS_ENDPOINT_URL=link, AWS_DEFAULT_REGION="us-east-1")
    if name == "streamkit":
        sk = options.streamkit(name)
        place = {
            "remote": f"hf://datasets/benchmark/{folder}",
            "storage_options": {"endpoint": link, "token": False},
        }
        dataset = sk.StreamingDataset(
            **place, split="train", local=cache, shuffle=True, decode_images="tensor"
        )
        return sk.StreamingDataLoader(dataset, data.batch_size, pad="image" in data.mosaic_columns)
    if name == "datasets":
        from datasets import load_dataset

        urls = [f"{link}/{folder}/{file.name}" for file in files]
        rows = load_dataset("parquet", data_files=urls, split="train", streaming=True).shuffle(seed=0)
        return DataLoader(rows.with_format("torch").batch(data.batch_size), None)
    import litdata

    def finish(row: dict) -> dict:
        if "image" in row:
            return row | {"image": decode(row["image"]["bytes"])}
        return row | {"vector": torch.tensor(row["vector"])}

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for this
    settings = {"item_loader": litdata.streaming.item_loader.ParquetLoader(), "transform": finish}
    settings |= {"cache_dir": str(cache), "storage_options": {"endpoint_url": link}}
    dataset = litdata.StreamingDataset(f"s3://indexed/{folder}", shuffle=True, **settings)
    return litdata.StreamingDataLoader(dataset, batch_size=data.batch_size)


def measure(options: Options, name: str, data: ParquetData, files: list[Path], link: str) -> Figures:
    options.streamkit("streamkit")
    shutil.rmtree(options.root / "cache", ignore_errors=True)
    began = time.perf_counter()
    loader, times, ends, classes = loader_of(options, name, data, files, link), [], [], []
    for _ in range(2):
        numbers = []
        for batch in loader:
            times.append(time.perf_counter() - began)
            numbers.append(batch["number"])
            classes.append(len(set(batch["label"].tolist())))
        ends.append(times[-1])
        assert torch.equal(torch.cat(numbers).sort().values, torch.arange(data.count))
    return Figures(times[0], ends[0], ends[1] - ends[0], statistics.mean(classes))


def index_for_litdata(files: list[Path]) -> None:
    """Before its clock starts, and in a folder of its own."""
    import litdata

    folder = files[0].parents[1] / "indexed" / files[0].parent.name
    if not folder.exists():
        shutil.copytree(files[0].parent, folder, copy_function=os.link)
        litdata.index_parquet_dataset(str(folder), num_workers=1)


def run(options: Options) -> Iterator[Result]:
    os.environ.update(HF_HOME=str(options.root / "huggingface"), HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="0")
    peer = next(name for name in ("datasets", "litdata") if importlib.util.find_spec(name))
    for module in (peer, "pyarrow.parquet"):  # which no clock should see
        importlib.import_module(module)
    for data in SETS:
        data = data.scaled(options.scale)
        files, names = data.files(options), ("streamkit", peer)
        if peer == "litdata":
            apart(index_for_litdata, files)
        with slow_link(options.root) as link:
            runs = alternating(
                lambda name: apart(measure, options, name, data, files, link.url),  # noqa: B023
                names,
                options.runs,
            )
        ours, theirs = (Figures(*map(statistics.median, zip(*runs[name], strict=True))) for name in names)
        for title, figure, other, target in zip(Figures._fields, ours, theirs, (1, 1, 2, 1), strict=True):
            ratio, detail = (
                figure / other if title == "classes" else other / figure,
                f"{figure:.2f}; {peer} {other:.2f}",
            )
            yield Result(
                f"{data.name} in place, {title}",
                f"{ratio:.2f}x as good",
                f"{target}x",
                ratio >= target,
                detail,
            )
