"""A function for every source, sample by sample or in batches, and casts to integers."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import streamkit as sk
from tests.support.uploads import by_key, contents, convert, picture, put, samples
from tests.write.changes.support import add_columns, write

TEXTS = [" ".join(map(str, range(n % 9))) for n in range(300)]
ROWS = [{"key": f"doc{n}", "text": text} for n, text in enumerate(TEXTS)]


def pieces(batch):
    """Cuts long documents, and drops empty ones."""
    found = [
        (key, words[start : start + 4])
        for key, words in zip(
            batch["key"], (list(map(int, text.split())) for text in batch["text"]), strict=True
        )
        for start in range(0, len(words), 4)
    ]
    return {"key": [key for key, _ in found], "ids": [ids for _, ids in found]}


def parquet(folder, rows=ROWS, name="a"):
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / f"part-{name}.parquet", row_group_size=50)
    return folder


SOURCES = {
    "parquet": parquet,
    "lines": lambda folder: put(folder, {"a.jsonl": "\n".join(map(json.dumps, ROWS))}),
    "list": lambda _: ROWS,
    "generator": lambda _: iter(ROWS),
    "frame": lambda _: pa.Table.from_pylist(ROWS),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_batches_give_any_number_of_rows_and_the_same_for_any_workers(tmp_path, kind):
    options = {"transform": pieces, "batch_size": 16, "cast": {"ids": "uint16"}, "shard_size": "4KB"}
    source = SOURCES[kind](tmp_path / "src")
    convert(source, tmp_path / "one", **options)
    convert(iter(ROWS) if kind == "generator" else source, tmp_path / "two", workers=2, **options)
    expected, found = pieces({"key": [row["key"] for row in ROWS], "text": TEXTS}), samples(tmp_path / "one")
    assert sorted((s["key"], s["ids"].tolist()) for s in found) == sorted(
        zip(*expected.values(), strict=True)
    )
    assert found[0]["ids"].dtype == np.uint16 and contents(tmp_path / "one") == contents(tmp_path / "two")


def test_a_documents_pieces_stay_together_and_are_appended_once(src, out):
    options = {"transform": pieces, "batch_size": 16}
    convert(parquet(src, ROWS[:200]), out, split="train=0.7,val=0.3", **options)
    convert(parquet(src, ROWS[200:], "b"), out, mode="append", **options)
    train, val = ([sample["key"] for sample in samples(out, name)] for name in ("train", "val"))
    assert not set(train) & set(val)
    assert sorted(train + val) == sorted(pieces({"key": [row["key"] for row in ROWS], "text": TEXTS})["key"])


def test_rows_without_keys_get_distinct_ones_and_are_not_appended_twice(src, out, tmp_path):
    options = {"transform": lambda batch: {"ids": pieces(batch)["ids"]}, "batch_size": 16}
    count = convert(parquet(src, ROWS[:200]), out, **options).samples[""]
    with pytest.raises(sk.ConfigError, match="returned no `key`.*only the new files"):
        convert(parquet(src, ROWS[200:], "b"), out, mode="append", **options)
    convert(src / "part-b.parquet", out, mode="append", **options)
    assert count < len(by_key(out)) == len(pieces({"key": TEXTS, "text": TEXTS})["ids"])


def test_a_failed_upload_goes_on_without_calling_the_function_again(src, out):
    seen, broken = [], {"doc299"}

    def counted(batch):
        seen.extend(batch["key"])
        assert broken.isdisjoint(batch["key"])
        return batch

    options = {"transform": counted, "batch_size": 10, "shard_size": "2KB", "shuffle": False}
    with pytest.raises(sk.SampleError, match="Row 299 of part-a.parquet could not be transformed"):
        convert(parquet(src), out, **options)
    seen.clear(), broken.clear()
    convert(src, out, **options)
    assert "doc40" not in seen and samples(out) == ROWS


def test_only_the_sample_at_fault_is_skipped(out):
    with pytest.warns(sk.StreamkitWarning, match="Skipped 1 sample"):
        done = convert(
            range(50),
            out,
            transform=lambda ns: {"x": [1 / (n - 7) for n in ns]},
            batch_size=8,
            on_error="skip",
        )
    assert done.samples == {"": 49} and done.skipped[0][0] == "7"


def test_files_come_as_a_reader_gives_them_and_keep_their_keys_and_classes(src, tmp_path):
    put(src, {f"{name}/{name}{n}.png": picture(n) for name in ("cat", "dog") for n in range(3)})
    convert(
        src,
        tmp_path / "wide",
        transform=lambda s: {"image": s["image"], "label": s["label"], "w": s["image"].width},
    )
    assert by_key(tmp_path / "wide")["dog/dog1"] == {"image": picture(1), "label": 1, "w": 12}
    assert sk.StreamingDataset(tmp_path / "wide").classes == ["cat", "dog"]
    convert(src, tmp_path / "swapped", transform=lambda s: s | {"label": 1 - s["label"]})
    assert sk.StreamingDataset(tmp_path / "swapped").classes is None


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch["text"], "must return a dict of lists"),
        (lambda batch: {"a": [1], "b": [1, 2]}, "differ in length: 'a' has 1, 'b' has 2"),
        (lambda batch: {"a": []}, "gave no rows"),
        (None, "must be a function"),
    ],
)
def test_a_function_that_gives_no_columns_is_refused(out, function, message):
    with pytest.raises(sk.ConfigError, match=message):
        convert(ROWS, out, transform=function, batch_size=4)


@pytest.mark.parametrize("kind", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_a_cast_keeps_every_integer_or_refuses(tmp_path, kind):
    low, high = np.iinfo(kind).min, np.iinfo(kind).max
    rows = [
        {"list": [low, 1], "one": high, "tensor": torch.tensor([1.0, 2.0])},
        {"list": [], "one": 0, "tensor": torch.ones(1)},
    ]
    convert(rows, tmp_path / "fits", cast=dict.fromkeys(rows[0], kind), shuffle=False)
    first, second = samples(tmp_path / "fits")
    assert [first[name].tolist() for name in rows[0]] == [[low, 1], high, [1, 2]]
    assert first["list"].dtype == second["list"].dtype == first["one"].dtype == kind
    for bad in ([high + 1], [low - 1], [1.5], [[1], [1, 2]]):
        with pytest.raises(sk.SampleError, match="would lose data|cannot be cast"):
            convert([{"list": [1]}, {"list": bad}], tmp_path / "not", cast={"list": kind})


def test_columns_are_added_in_batches_of_as_many_rows(out):
    sizes = []

    def embed(batch):
        sizes.append(len(batch["label"]))
        return {"vector": torch.tensor(batch["label"]).float()[:, None].repeat(1, 3).requires_grad_()}

    write(out, range(100), shard_size="1MB")
    add_columns(out, embed, columns=["label"], batch_size=16)
    assert max(sizes) == 16 and all(s["vector"].tolist() == [s["label"]] * 3 for s in samples(out))
    with pytest.raises(sk.ConfigError, match="returned 1 row.* for 16 sample"):
        add_columns(out, lambda batch: {"x": [1]}, batch_size=16)


def test_a_cast_keeps_integers_that_no_float_holds(out):
    numbers = [2**63 + 1, 2**53 + 1]
    convert([{"x": numbers}], out, cast={"x": "uint64"})
    assert samples(out)[0]["x"].tolist() == numbers
    with pytest.raises(sk.SampleError, match="cannot be cast"):
        convert([{"x": [2**53 + 1, 1.0]}], out, cast={"x": "uint64"}, mode="overwrite")
