"""What the fixtures in v0_3 hold, and how they were made. Like them, it never changes."""

import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import streamkit as sk

STORED = Path(__file__).parent / "v0_3"
QUIET = {"workers": 1, "progress": False}
MEANING = {"kinds": {"outline": "mask"}, "classes": ["cat", "dog", "owl"]}
FIRST, APPENDED, CORRECTED, DELETED = range(48), range(48, 64), 5, (7, 50)
#: By name: the view of the changed dataset, and its loader's `batch_by`.
RUNS = {
    "whole": (lambda data: data, None),
    "held out": (lambda data: data.random_split([0.6, 0.4], seed=1, stratify="label")[1], None),
    "by length": (lambda data: data, sk.ByLength("input_ids")),
    "by budget": (lambda data: data, sk.ByLength("input_ids", max_total=16)),
    "by value": (lambda data: data, sk.ByValue("label", each=2)),
    "packed": (lambda data: data.pack("input_ids", 12), None),
}


def sample(n):
    return {
        "key": f"k{n}",
        "n": n,
        "label": n % 3,
        "image": Image.new("RGB", (2 + n % 3, 2), (n, 0, 0)),
        "outline": Image.new("L", (2 + n % 3, 2), n % 3),
        "input_ids": np.full(1 + n % 7, n + 1, np.int32),
    }


def parquet_copy(scratch):
    """A file is known by its name, size and time, and git keeps no times."""
    copy = shutil.copytree(STORED / "parquet", Path(scratch) / "rows", dirs_exist_ok=True)
    os.utime(copy / "rows.parquet", (1_700_000_000, 1_700_000_000))
    return copy


def loader(name, scratch):
    options = {"shuffle": True, "shuffle_window": 4}
    if name == "mixed":
        shares = {"changed": 0.7, "pruned": 0.3}
        streams = [
            sk.Stream(STORED / folder, proportion=share, name=folder) for folder, share in shares.items()
        ]
        data, batch_by = (
            sk.StreamingDataset(streams=streams, columns=["input_ids"], epoch_size=40, **options),
            None,
        )
    elif name == "parquet":
        data, batch_by = sk.StreamingDataset(parquet_copy(scratch), **options), None
    else:
        view, batch_by = RUNS[name]
        data = view(sk.StreamingDataset(STORED / "changed", columns=["input_ids"], **options))
    return sk.StreamingDataLoader(data, 4, pad=True, batch_by=batch_by)


def tokens(batches):
    """Each row's tokens name its samples, whether it is padded or packed."""
    return [batch["input_ids"].tolist() for batch in batches]


def upload(numbers, dest, **options):
    return sk.convert([sample(n) for n in numbers], dest, shard_size="4KB", **MEANING, **QUIET, **options)


def _make_datasets():
    changed = STORED / "changed"
    upload(FIRST, changed)
    upload(APPENDED, changed, mode="append")
    sk.update(changed, {"key": [f"k{CORRECTED}"], "label": [0]})
    sk.delete(changed, [f"k{n}" for n in DELETED])
    sk.prune(shutil.copytree(changed, STORED / "pruned"), keep=1)
    (STORED / "parquet").mkdir()
    rows = pa.table({"input_ids": [sample(n)["input_ids"] for n in FIRST]})
    pq.write_table(rows, STORED / "parquet/rows.parquet", row_group_size=12)


def upload_rows(scratch, dest, **options):
    return sk.convert(parquet_copy(scratch), dest, shard_size=900, **QUIET, **options)


def _state(name, scratch):
    batches = loader(name, scratch)
    batches.set_epoch(3)
    running = iter(batches)
    list(itertools.islice(running, 2))
    return {"state": batches.state_dict(), "epochs": [tokens(running), tokens(batches)]}


if __name__ == "__main__":
    STORED.mkdir()
    _make_datasets()
    with tempfile.TemporaryDirectory() as folder:
        upload_rows(folder, STORED / "unfinished", part="0/2")
        states = {name: _state(name, folder) for name in (*RUNS, "mixed", "parquet")}
    (STORED / "states.json").write_text(json.dumps(states) + "\n")
