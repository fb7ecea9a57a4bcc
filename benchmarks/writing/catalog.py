"""What the catalog costs `MDSWriter`, which is timed with it and with its one call to it taken out."""

import io
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common.apart import apart
from benchmarks.common.options import Options
from benchmarks.common.report import Result, medians


def _rows(count: int) -> list[Any]:
    return [
        {
            "key": f"{n * 2654435761 % 2**32:010}",
            "label": n % 1000,
            "score": n / 7,
            "tokens": np.arange(n % 9),
        }
        for n in range(count)
    ]


def _captions(count: int) -> list[Any]:
    random = np.random.default_rng(0)
    words = [random.bytes(3).hex() for _ in range(5000)]
    chosen = random.integers(0, len(words), (count, 12)).tolist()
    return [{"key": str(n), "caption": " ".join(words[w] for w in row)} for n, row in enumerate(chosen)]


def _photos(count: int) -> list[Any]:
    from streamkit.media.files import ImageFile

    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(file, "JPEG")
    return [{"key": str(n), "image": ImageFile(file.getvalue()), "label": n % 10} for n in range(count)]


#: Small samples, where the catalog's share is largest. The cost per sample does not depend on their number.
CASES: dict[str, tuple[Callable[[int], list[Any]], int]] = {
    "numbers and tokens": (_rows, 200_000),
    "captions": (_captions, 400_000),
    "64x64 JPEGs": (_photos, 40_000),
}


def seconds(case: str, scale: float, folder: Path, with_catalog: bool) -> float:
    """CPU time, once pyarrow is imported."""
    import streamkit as sk

    def write(samples: list[Any]) -> None:
        with sk.MDSWriter(folder, mode="overwrite") as writer:
            if not with_catalog:
                writer._catalog = None
            for sample in samples:
                writer.write(sample)

    make, count = CASES[case]
    samples = make(int(count * scale))
    write(samples[:10])
    began = time.process_time()
    write(samples)
    taken = time.process_time() - began
    assert any(folder.glob("catalog.*.parquet")) == with_catalog
    shutil.rmtree(folder)
    return taken


def run(options: Options) -> Iterator[Result]:
    for case, (_, count) in CASES.items():
        runs: dict[str, list[float]] = {"with": [], "without": []}
        for _ in range(options.runs):
            for name, figures in runs.items():
                figures.append(apart(seconds, case, options.scale, options.root / "catalog", name == "with"))
        middle = medians(runs)
        ratio, each = middle["with"] / middle["without"], 1e6 / int(count * options.scale)
        detail = "; ".join(f"{name} {', '.join(f'{s * each:.1f}' for s in runs[name])}" for name in runs)
        figure = f"{ratio:.2f}x the time without"
        yield Result(
            f"writing {case} with a catalog", figure, "at most 1.10x", ratio <= 1.1, f"us a sample: {detail}"
        )
