"""What `batch_by` and `pack` save: padding, cropping, and a small language model's time for an epoch."""

import io
import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.common.apart import alternating, apart
from benchmarks.common.data import MB, make_once
from benchmarks.common.options import Options
from benchmarks.common.report import Result, medians

DOCUMENTS, CLASSES, VOCABULARY = 100_000, 100, 1000
ROW, BUDGET, TRAINED_ON = 2048, 16_384, 1500
#: Cameras' and screens' shapes, and how common each is.
SHAPES = {(4, 3): 35, (3, 2): 25, (3, 4): 15, (2, 3): 10, (16, 9): 7, (1, 1): 5, (9, 16): 2, (3, 1): 1}


@cache
def lengths() -> np.ndarray:
    return np.random.default_rng(0).lognormal(5, 1, DOCUMENTS).clip(2, ROW).astype(int)


def document(number: int) -> dict:
    tokens = (np.arange(lengths()[number], dtype=np.int32) * 7919 + number) % (VOCABULARY - 1) + 1
    return {"input_ids": tokens, "number": number, "label": number * 7919 % 10_007 % CLASSES}


def write_documents(options: Options, name: str, count: int, out: Path) -> None:
    if name == "litdata":
        from litdata import optimize

        optimize(
            document, list(range(count)), str(out), chunk_bytes=4 * MB, num_workers=1, start_method="fork"
        )
        return
    with options.streamkit(name).MDSWriter(out, size_limit=4 * MB) as writer:
        for number in range(count):
            writer.write(document(number))


def plans(options: Options, folder: Path) -> list[Result]:
    sk = options.streamkit("streamkit")
    dataset = sk.StreamingDataset(folder, shuffle=True, columns=["number", "label"])

    def batches(size: int, batch_by: Any, column: str = "number") -> list[np.ndarray]:
        return [batch[column].numpy() for batch in sk.StreamingDataLoader(dataset, size, batch_by=batch_by)]

    tokens, results = lengths()[: dataset.size].sum(), []
    plain, grouped = (
        1 - tokens / sum(len(batch) * lengths()[batch].max() for batch in batches(16, batch_by))
        for batch_by in (None, sk.ByLength("input_ids"))
    )
    results.append(Result("ByLength", f"{grouped:.1%} padding", "5%", grouped <= 0.05, f"plain {plain:.1%}"))
    used = tokens / BUDGET / len(batches(1024, sk.ByLength("input_ids", BUDGET)))
    results.append(Result(f"ByLength with max_total={BUDGET}", f"{used:.1%} is data", "90%", used >= 0.9))
    labels = batches(64, sk.ByValue("label", each=4), "label")
    whole = sum(len(list(run)) // 4 * 4 for batch in labels for _, run in groupby(batch)) / dataset.size
    results.append(Result(f"ByValue with {CLASSES} classes", f"{whole:.1%} in runs", "95%", whole >= 0.95))
    for cut in (False, True):
        used = tokens / ROW / sk.StreamingDataset(folder).pack("input_ids", ROW, cut).size
        results.append(Result(f"pack with cut={cut}", f"{used:.2%} is data", "99%", used >= 0.99))
    return results


def cropping(options: Options, folder: Path) -> Result:
    sk, shapes = options.streamkit("streamkit"), [shape for shape, n in SHAPES.items() for _ in range(n)]
    with sk.MDSWriter(folder, mode="overwrite") as writer:
        for width, height in shapes * 20:
            Image.new("RGB", (16 * width, 16 * height)).save(file := io.BytesIO(), "JPEG")
            writer.write({"image": Image.open(file), "ratio": width / height})
    dataset, kept = sk.StreamingDataset(folder, shuffle=True), []
    for batch in sk.StreamingDataLoader(dataset, 8, batch_by=sk.ByAspect("image", 512, 32)):
        ratios = batch["ratio"] / (batch["image"][0].width / batch["image"][0].height)
        kept += torch.minimum(ratios, 1 / ratios).tolist()
    cropped = 1 - float(np.mean(kept))
    return Result("ByAspect", f"{cropped:.1%} cropped", "10%", cropped < 0.1)


def packing_rate(options: Options, name: str, folder: Path) -> float:
    """The documents' tokens a second, in one process, from opening the dataset to the end of an epoch."""
    sk, began = options.streamkit("streamkit"), time.perf_counter()
    if name == "litdata":
        from litdata import Pipeline

        batches = Pipeline.from_path(str(folder)).pack(ROW, strategy="best_fit").batch(8)
    else:
        batches = sk.StreamingDataLoader(sk.StreamingDataset(folder, shuffle=True).pack("input_ids", ROW), 8)
    tokens = sum(np.count_nonzero(np.asarray(batch["input_ids"])) for batch in batches)
    return tokens / (time.perf_counter() - began)


def epoch_seconds(options: Options, way: str, folder: Path) -> float:
    """Of a Llama with two layers, on the CPU. Documents are cut at 512 tokens, which is also a row."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sk, out = options.streamkit("streamkit"), folder.with_name("short-documents")
    with sk.MDSWriter(out, mode="overwrite") as writer:
        for number in range(round(TRAINED_ON * options.scale)):
            writer.write({"input_ids": document(number)["input_ids"][:512].astype(np.int64)})
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, dataset = (
        LlamaForCausalLM(LlamaConfig(VOCABULARY, **sizes)),
        sk.StreamingDataset(out, shuffle=True),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    if way == "pack":
        loader = sk.StreamingDataLoader(dataset.pack("input_ids", 512), 6)  # about 16 documents
    else:
        batch_by = sk.ByLength("input_ids") if way == "ByLength" else None
        loader = sk.StreamingDataLoader(dataset, 16, pad=True, batch_by=batch_by)
    began = time.perf_counter()
    for batch in loader:
        labels = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
        model(**{"labels": labels, **batch}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - began


def run(options: Options) -> Iterator[Result]:
    count, names = round(DOCUMENTS * min(options.scale, 1)), ("streamkit", *["litdata"] * options.peers)
    folders = {name: options.root / f"documents-{count}" / name for name in names}
    for name, folder in folders.items():
        make_once(folder, partial(write_documents, options, name, count))
    yield from apart(plans, options, folders["streamkit"])
    yield apart(cropping, options, options.root / "shapes")
    if not options.peers:
        return
    rates = medians(alternating(lambda n: apart(packing_rate, options, n, folders[n]), names, options.runs))
    ratio = rates["streamkit"] / rates["litdata"]
    detail = "; ".join(f"{name} {rate / 1e6:.1f} million tokens/s" for name, rate in rates.items())
    yield Result("packing", f"{ratio:.1f}x litdata's speed", "3x", ratio >= 3, detail)
    ways = ("padded", "ByLength", "pack")
    times = medians(alternating(lambda w: apart(epoch_seconds, options, w, folders["streamkit"]), ways, 1))
    for way in ways[1:]:
        detail = f"{times[way]:.1f} s, and {times['padded']:.1f} s with plain padded batches"
        yield Result(
            f"a model's epoch with {way}", f"{times['padded'] / times[way]:.1f}x as fast", "", True, detail
        )
