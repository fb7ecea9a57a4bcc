"""The same samples, made from their number alone, in each contender's own format."""

import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from benchmarks.common.apart import apart
from benchmarks.common.options import Options

MB = 1 << 20
_DISTINCT_PHOTOS = 61  # they are slow to make, and no contender gains from a repeat


def pair(number: int) -> dict:
    a, b = torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(number))
    return {"A": a.clone(), "B": b.clone(), "number": number}


def embedding(number: int) -> dict:
    vector = torch.arange(480, dtype=torch.float32) * 0.37 + number
    return {"vector": vector, "name": f"sp|P{number}|X", "number": number}


def tokens(number: int) -> dict:
    return {"tokens": (torch.arange(1024, dtype=torch.int32) * 7919 + number) % 50_000, "number": number}


def photo(width: int, number: int) -> dict:
    return {"image": _jpeg(width, number % _DISTINCT_PHOTOS), "number": number}


@cache
def _jpeg(width: int, seed: int) -> bytes:
    """Noise at three scales, which compresses about as a photograph does."""
    random, height = np.random.default_rng(seed), width * 3 // 4
    pixels = np.zeros((height, width, 3), np.float32)
    for grain, weight in ((100, 0.6), (12, 0.25), (2, 0.15)):
        noise = Image.fromarray(random.integers(0, 256, (height // grain, width // grain, 3), np.uint8))
        pixels += weight * np.asarray(noise.resize((width, height), Image.Resampling.BILINEAR))
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()


class Data(NamedTuple):
    """A dataset, and the batches in which it is read."""

    name: str
    make: Callable[[int], dict]
    count: int
    batch_size: int
    shard_size: int
    mosaic_columns: dict[str, str]
    #: Whether streamkit stores the JPEG files as images. The peers always store their bytes.
    images: bool = False
    #: The shorter side to which streamkit shrinks them at upload. The others keep the originals.
    resize: int | None = None

    def scaled(self, scale: float) -> "Data":
        batches = max(round(self.count / self.batch_size * scale), 2)
        return self._replace(count=batches * self.batch_size)

    def folder(self, root: Path, name: str) -> Path:
        return root / f"{self.name}-{self.count}" / ("pt" if name == "ram" else name)


_TENSOR, _JPEG = "ndarray:float32:3,224,224", {"image": "bytes"}
PAIRS = Data("pairs", pair, 2176, 64, 64 * MB, {"A": _TENSOR, "B": _TENSOR})
EMBEDDINGS = Data(
    "embeddings", embedding, 128_000, 256, 4 * MB, {"vector": "ndarray:float32:480", "name": "str"}
)
TOKENS = Data("tokens", tokens, 64_000, 256, 4 * MB, {"tokens": "ndarray:int32:1024"})
PHOTOS = Data("photos", partial(photo, 600), 2048, 32, 4 * MB, _JPEG, images=True)
JPEG_BYTES = PHOTOS._replace(name="jpeg-bytes", images=False)
SMALL_PHOTOS = PHOTOS._replace(name="small-photos", make=partial(photo, 500))
LARGE_PHOTOS = Data("large-photos", partial(photo, 1600), 1024, 32, 16 * MB, _JPEG, images=True, resize=256)


def _samples(data: Data) -> Iterable[dict]:
    return map(data.make, range(data.count))


def _pt(data: Data, out: Path) -> None:
    out.mkdir()
    for number, sample in enumerate(_samples(data)):
        torch.save(sample, out / f"{number}.pt")


def _streamkit(sk: ModuleType, data: Data, out: Path) -> None:
    with sk.MDSWriter(out, size_limit=data.shard_size) as writer:
        for sample in _samples(data):
            writer.write(
                sample | {"image": Image.open(io.BytesIO(sample["image"]))} if data.images else sample
            )


def _upload_resized(sk: ModuleType, data: Data, out: Path) -> None:
    """From JPEG files, and in the order of their numbers, as the others are stored."""
    with tempfile.TemporaryDirectory(dir=out.parent) as name:
        files, rows = Path(name), ["image,number"]
        for number, sample in enumerate(_samples(data)):
            (files / f"{number:06}.jpg").write_bytes(sample["image"])
            rows.append(f"{number:06}.jpg,{number}")
        (files / "table.csv").write_text("\n".join(rows))
        sk.convert(files, out, table="table.csv", shuffle=False, resize={"image": data.resize})


def _mosaic(data: Data, out: Path) -> None:
    from streaming import MDSWriter

    with MDSWriter(
        out=str(out), columns=data.mosaic_columns | {"number": "int"}, size_limit=data.shard_size
    ) as writer:
        for sample in _samples(data):
            writer.write({k: v.numpy() if torch.is_tensor(v) else v for k, v in sample.items()})


def _litdata(data: Data, out: Path) -> None:
    from litdata import optimize

    options = {"chunk_bytes": data.shard_size, "num_workers": 1, "start_method": "fork"}
    optimize(data.make, list(range(data.count)), str(out), **options)


def _webdataset(data: Data, out: Path) -> None:
    from webdataset import ShardWriter

    out.mkdir()
    with ShardWriter(str(out / "%05d.tar"), maxsize=data.shard_size, verbose=0) as writer:
        for sample in _samples(data):
            files = {"__key__": str(sample.pop("number"))}
            for name, value in sample.items():
                files[f"{name}.npy" if torch.is_tensor(value) else f"{name}.raw"] = (
                    value.numpy() if torch.is_tensor(value) else value
                )
            writer.write(files)


_PEERS_WRITERS = {"pt": _pt, "ram": _pt, "mosaic": _mosaic, "litdata": _litdata, "webdataset": _webdataset}


def _write(options: Options, data: Data, name: str, out: Path) -> None:
    if name == "streamkit" and data.resize:  # a baseline may be older than `resize`
        _upload_resized(options.streamkit(name), data, out)
    elif name in options.ours:
        _streamkit(options.streamkit(name), data, out)
    else:
        _PEERS_WRITERS[name](data, out)


def make_once(out: Path, write: Callable[[Path], None]) -> None:
    """Fill the folder `out`, unless an earlier run left it whole."""
    if not (done := out.with_suffix(".done")).exists():
        shutil.rmtree(out, ignore_errors=True)
        out.parent.mkdir(parents=True, exist_ok=True)
        apart(write, out)
        os.sync()  # so that no measurement pays for the writing
        done.touch()


def prepared(options: Options, data: Data, names: Iterable[str]) -> Data:
    """`data` at the scale that was asked for, once each of these contenders has its copy."""
    data = data.scaled(options.scale)
    if "image" in data.mosaic_columns:  # made here, so that every forked process has them
        for number in range(_DISTINCT_PHOTOS):
            data.make(number)
    for name in names:
        make_once(data.folder(options.root, name), partial(_write, options, data, name))
    return data
