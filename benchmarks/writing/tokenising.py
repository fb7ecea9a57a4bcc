"""Parquet text to token ids: `convert` with a batched transform, beside `datasets.map(batched=True)`.

Both get the same files, tokeniser, batches of 1,000 and one process for each core. `datasets` has loaded the
files before its clock starts, and stores int32; streamkit also reads the Parquet, shuffles and hashes.
"""

import importlib
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common.apart import alternating, apart
from benchmarks.common.data import make_once
from benchmarks.common.options import Options
from benchmarks.common.report import Result, medians

DOCUMENTS, FILES, BATCH = 80_000, 4, 1000


def make_texts(count: int, folder: Path) -> None:
    """Zipf's words in documents of lognormal length, and a byte-level BPE that is trained on some."""
    from tokenizers import ByteLevelBPETokenizer

    chance, letters = np.random.default_rng(0), list("etaoinshrdlucmfwypvbgk")
    words = np.array(["".join(chance.choice(letters, n)) for n in chance.integers(2, 10, 50_000)])
    lengths = chance.lognormal(5, 0.8, count).astype(int) + 1
    texts = [" ".join(words[chance.zipf(1.2, length) % len(words)]) for length in lengths]
    (folder / "texts").mkdir(parents=True)
    for part in range(FILES):
        table = pa.table({"text": texts[part::FILES]})
        pq.write_table(table, folder / f"texts/part-{part}.parquet", row_group_size=BATCH)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:2000], 8000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def rate(options: Options, name: str, folder: Path) -> float:
    """Tokens a second."""
    from datasets import load_dataset
    from tokenizers import Tokenizer

    tokenizer, cores = Tokenizer.from_file(str(folder / "tokenizer.json")), os.cpu_count()
    sk, out = options.streamkit("streamkit"), options.root / "tokenised"

    def tokenize(batch: dict) -> dict:
        return {"input_ids": [one.ids for one in tokenizer.encode_batch_fast(batch["text"])]}

    shutil.rmtree(out, ignore_errors=True)
    if name == "datasets":
        texts = load_dataset("parquet", data_dir=str(folder / "texts"), split="train", cache_dir=str(out))
        began = time.perf_counter()
        rows = texts.map(tokenize, batched=True, batch_size=BATCH, num_proc=cores, remove_columns="text")
        seconds = time.perf_counter() - began
        return sum(len(chunk.flatten()) for chunk in rows.data["input_ids"].chunks) / seconds
    began = time.perf_counter()
    sk.convert(folder / "texts", out, transform=tokenize, batch_size=BATCH, cast={"input_ids": "int32"})
    seconds = time.perf_counter() - began
    return sk.StreamingDataset(out).catalog()["input_ids_length"].to_numpy().sum() / seconds


def run(options: Options) -> Iterator[Result]:
    os.environ.update(
        HF_HUB_OFFLINE="1", HF_HOME=str(options.root / "huggingface"), TOKENIZERS_PARALLELISM="false"
    )
    importlib.import_module("datasets")  # which no clock should see
    count = max(round(DOCUMENTS * options.scale), 4000)
    make_once(folder := options.root / f"texts-{count}", partial(make_texts, count))
    names = ("streamkit", "datasets")
    rates = medians(alternating(lambda name: apart(rate, options, name, folder), names, options.runs))
    ratio, detail = (
        rates["streamkit"] / rates["datasets"],
        "; ".join(f"{n} {r:,.0f} tokens/s" for n, r in rates.items()),
    )
    yield Result(f"tokenising {count:,} documents", f"{ratio:.2f}x datasets.map", "1x", ratio >= 1, detail)
