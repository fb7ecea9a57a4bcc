"""Parquet files as the Hugging Face Hub has them: sorted by class, with their features in the schema."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common.data import make_once, photo
from benchmarks.common.options import Options

FILES, CLASSES, WIDTH = 4, 100, 32
_WORDS = np.array([f"{n * 2654435761 % 36**4:x}"[: 2 + n % 5] for n in range(5000)])


def _photos(numbers: np.ndarray) -> dict:
    # Parquet would store a repeated file once, so each has its number in a comment.
    comments = {n: b"\xff\xd8\xff\xfe\x00\x0a%08d" % n for n in numbers.tolist()}
    files = [comment + photo(500, n)["image"][2:] for n, comment in comments.items()]
    return {"image": [{"bytes": file, "path": f"{n}.jpg"} for n, file in zip(comments, files, strict=True)]}


def _small(numbers: np.ndarray) -> dict:
    random = np.random.default_rng(numbers[0])
    words = random.choice(_WORDS, (len(numbers), 16)).tolist()
    vectors = random.random(len(numbers) * WIDTH, np.float32)
    return {
        "text": list(map(" ".join, words)),
        "score": random.random(len(numbers)),
        "vector": pa.ListArray.from_arrays(np.arange(0, len(vectors) + 1, WIDTH, np.int32), vectors),
    }


class ParquetData(NamedTuple):
    """A set of files, and the batches in which it is read."""

    name: str
    make: Callable[[np.ndarray], dict]
    count: int
    group_rows: int
    batch_size: int
    mosaic_columns: dict[str, str]

    def files(self, options: Options) -> list[Path]:
        """They are made if they are not there, and brought into the page cache."""
        folder = options.root / f"parquet-{self.name.replace(' ', '-')}-{self.count}"
        make_once(folder, partial(_write, self))
        for file in (files := sorted(folder.iterdir())):
            with file.open("rb", buffering=0) as stream:
                while stream.read(1 << 20):
                    pass
        return files

    def scaled(self, scale: float) -> "ParquetData":
        step = FILES * self.group_rows
        return self._replace(count=max(round(self.count * scale / step), 1) * step)


_NUMBERS = {"number": "int", "label": "int"}
_SMALL = {"text": "str", "score": "float64", "vector": f"ndarray:float32:{WIDTH}"}
SETS = (
    ParquetData("photos", _photos, 4000, 100, 32, _NUMBERS | {"image": "bytes"}),
    ParquetData("small rows", _small, 200_000, 10_000, 256, _NUMBERS | _SMALL),
)


def _groups(data: ParquetData, numbers: np.ndarray) -> Iterator[pa.Table]:
    features = {"label": {"_type": "ClassLabel", "names": list(map(str, range(CLASSES)))}}
    features |= {"image": {"_type": "Image"}} if "image" in data.mosaic_columns else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    for own in numbers.reshape(-1, data.group_rows):
        columns = {"number": own, "label": own * CLASSES // data.count, **data.make(own)}
        yield pa.table(columns, metadata=metadata)


def _write(data: ParquetData, out: Path) -> None:
    out.mkdir()
    for n, numbers in enumerate(np.arange(data.count).reshape(FILES, -1)):
        first = next(groups := _groups(data, numbers))
        with pq.ParquetWriter(out / f"train-{n:05}-of-{FILES:05}.parquet", first.schema) as writer:
            writer.write_table(first)
            for group in groups:
                writer.write_table(group)
