"""Each library's shuffled loader, set up to give the same decoded batches."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.io import decode_jpeg

from benchmarks.common.data import Data
from benchmarks.common.options import Options

PEERS = ("litdata", "mosaic", "webdataset", "pt")


def decode(jpeg: bytes) -> torch.Tensor:
    """torchvision's is the fastest JPEG decoder that all of the peers can use."""
    return decode_jpeg(torch.frombuffer(jpeg, dtype=torch.uint8))


class Job(NamedTuple):
    """One contender's way of reading one dataset."""

    options: Options
    name: str
    data: Data
    workers: int = 0
    transform: Callable | None = None  # of the photo, or of each image in a pair
    link: str | None = None  # the server to read from, instead of the disk
    batch_decode: int | str = "auto"  # litdata's, whose default is slow on small samples
    shuffle: bool = True  # of streamkit, litdata and mosaic

    @property
    def folder(self) -> Path:
        return self.data.folder(self.options.root, self.name)

    @property
    def path(self) -> str:
        """The folder as the link serves it."""
        return self.folder.relative_to(self.options.root).as_posix()

    @property
    def cache(self) -> Path:
        return self.options.root / "cache"

    @property
    def image_columns(self) -> list[str]:
        return [column for column in ("A", "B", "image") if column in self.data.mosaic_columns]

    def warm(self) -> None:
        """Do what no clock should see: import the contender, and bring its files into the page cache."""
        if self.name in self.options.ours:
            self.options.streamkit(self.name)
        scratch = bytearray(1 << 20)
        for entry in os.scandir(self.folder):
            with open(entry, "rb", buffering=0) as file:
                while file.readinto(scratch):
                    pass

    def loader(self, **settings: Any) -> DataLoader:
        return _LOADERS[self.name](self, **settings)

    def finish(self, sample: dict) -> dict:
        """What a peer's user writes. A transform of photos takes them from Pillow."""
        sample = {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in sample.items()}
        if self.data.images:
            jpeg = sample["image"]
            sample["image"] = Image.open(io.BytesIO(jpeg)) if self.transform else decode(jpeg)
        if self.transform:
            sample |= {column: self.transform(sample[column]) for column in self.image_columns}
        return sample

    @property
    def batching(self) -> dict:
        return {
            "batch_size": self.data.batch_size,
            "num_workers": self.workers,
            "persistent_workers": self.workers > 0,
        }


def _streamkit(job: Job, times_over: int = 1, **settings: Any) -> DataLoader:
    sk = job.options.streamkit(job.name)
    if times_over > 1:
        settings["streams"] = [sk.Stream(job.folder)] * times_over
    elif job.link:
        settings |= {"remote": f"{job.link}/{job.path}", "local": job.cache}
    else:
        settings["remote"] = job.folder
    if job.transform:
        settings["transform"] = dict.fromkeys(job.image_columns, job.transform)
    as_tensors = job.data.images and not job.transform
    dataset = sk.StreamingDataset(
        shuffle=job.shuffle, decode_images="tensor" if as_tensors else "pil", **settings
    )
    return sk.StreamingDataLoader(dataset, job.data.batch_size, num_workers=job.workers, pad=as_tensors)


def _bucket(job: Job) -> str:
    """The link also answers as S3, for the peers that have no plain HTTP."""
    os.environ.update(S3_ENDPOINT_URL=job.link, AWS_ENDPOINT_URL=job.link, AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_ACCESS_KEY_ID="benchmark", AWS_SECRET_ACCESS_KEY="benchmark")
    return f"s3://{job.path}"


def _mosaic(job: Job) -> DataLoader:
    import streaming

    class Finished(streaming.StreamingDataset):
        def __getitem__(self, index):
            return job.finish(super().__getitem__(index))

    streaming.base.util.clean_stale_shared_memory()
    remote, local = (_bucket(job), job.cache) if job.link else (None, job.folder)
    dataset = Finished(remote=remote, local=str(local), shuffle=job.shuffle, batch_size=job.data.batch_size)
    return streaming.StreamingDataLoader(dataset, **job.batching)


def _litdata(job: Job) -> DataLoader:
    import litdata

    settings = {"transform": job.finish} if job.transform or job.data.images else {}
    if job.link:
        litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for this
        settings |= {"cache_dir": str(job.cache), "storage_options": {"endpoint_url": job.link}}
    place = _bucket(job) if job.link else str(job.folder)
    dataset = litdata.StreamingDataset(place, shuffle=job.shuffle, batch_decode=job.batch_decode, **settings)
    return litdata.StreamingDataLoader(dataset, **job.batching)


def _webdataset(job: Job) -> DataLoader:
    import webdataset

    def parse(files: dict) -> dict:
        sample = {"number": int(files["__key__"])}
        for name, value in files.items():
            column, _, kind = name.partition(".")
            if kind == "npy":
                sample[column.upper() if len(column) == 1 else column] = np.load(io.BytesIO(value))
            elif kind == "raw":
                sample[column] = value.decode() if column == "name" else value
        return job.finish(sample)

    base = f"{job.link}/{job.path}" if job.link else job.folder
    shards = [f"{base}/{path.name}" for path in sorted(job.folder.iterdir())]
    # Its guide's buffer of 1,000 samples, unless they would take more than a few batches of RAM.
    buffer = 100 if job.data.name == "pairs" else 1000
    dataset = webdataset.WebDataset(shards, shardshuffle=100, empty_check=False).shuffle(buffer).map(parse)
    return DataLoader(dataset, **job.batching)


def _plain(job: Job, stored: Callable[[int], dict]) -> DataLoader:
    class Samples(Dataset):
        def __len__(self):
            return job.data.count

        def __getitem__(self, number):
            return job.finish(stored(number))

    return DataLoader(Samples(), shuffle=True, **job.batching)


def _pt(job: Job) -> DataLoader:
    folder = job.folder
    return _plain(job, lambda number: torch.load(folder / f"{number}.pt", weights_only=True))


def _ram(job: Job) -> DataLoader:
    """A plain DataLoader that reads nothing. Its photos are in RAM as JPEG files, as the others have them."""
    samples = [torch.load(job.folder / f"{number}.pt", weights_only=True) for number in range(job.data.count)]
    return _plain(job, samples.__getitem__)


_LOADERS = {
    "streamkit": _streamkit,
    "baseline": _streamkit,
    "mosaic": _mosaic,
    "litdata": _litdata,
    "webdataset": _webdataset,
    "pt": _pt,
    "ram": _ram,
}
