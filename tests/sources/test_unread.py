"""A file of many samples in a format that is not read is refused, and the manual has a program for it."""

import gzip
import pickle
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import streamkit as sk
from tests.support.extras import need_module
from tests.support.uploads import archive, by_key, convert, picture, put, samples

BLOB = bytes(range(256))
LINES = [f"line {n}" for n in range(12)]


MANUAL = Path(__file__).parents[2] / "docs" / "sources.md"


def follow_the_advice(src, out, form, path):
    """The samples that the manual's generator for a format stores."""
    with pytest.raises(sk.ConfigError, match="Formats that are not read"):
        convert(src, out)
    assert not out.exists()
    section = MANUAL.read_text().partition("## Formats that are not read")[2]
    exec(re.search(rf"^def {form}_samples.*?(?=^\S)", section, re.M | re.S)[0], names := {})
    convert(names[f"{form}_samples"](str(path)), out, shuffle=False)
    return [{column: value for column, value in one.items() if column != "key"} for one in samples(out)]


@pytest.mark.parametrize(
    ("names", "content", "form"),
    [
        ("train-00000-of-00002.tfrecord train-00001-of-00002.tfrecord", BLOB, "TFRecord"),
        ("mnist-train.tfrecord-00000-of-00001 dataset_info.json features.json", b"{}", "TFRecord"),
        ("train-00000-of-01024 validation-00000-of-00128", BLOB, "TFRecord"),
        ("a.TFRecords b.TFRecords c.TFRecords", BLOB, "TFRecord"),
        ("train_lmdb/data.mdb train_lmdb/lock.mdb val_lmdb/data.mdb val_lmdb/lock.mdb", BLOB, "LMDB"),
        ("d.zarr/.zgroup d.zarr/x/.zarray d.zarr/x/0.0 d.zarr/x/1.0", BLOB, "Zarr"),
        (".zarray 0.0 0.1 1.0 1.1", BLOB, "Zarr"),
        ("zarr.json x/zarr.json x/c/0/0 x/c/1/0", b"{}", "Zarr"),
        ("all.sqlite3", BLOB, "SQLite"),
        ("rome.dat paris.dat", b"SQLite format 3\0" + BLOB, "SQLite"),
        ("a.data b.data", b"\x10" + bytes(7) + b"\xab\xcd\xef\x01\n\x0e\n" + BLOB, "TFRecord"),
        ("1.avro 2.avro", BLOB, "Avro"),
        ("train.rec train.idx", BLOB, "RecordIO"),
        ("train-images-idx3-ubyte.gz train-labels-idx1-ubyte.gz", gzip.compress(BLOB, mtime=0), "IDX"),
        ("data_batch_1 data_batch_2 test_batch", BLOB, "CIFAR"),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_a_known_format_is_named(src, out, names, content, form):
    with pytest.raises(sk.ConfigError, match=rf"(?s){form}.* many samples.*Formats that are not read"):
        convert(put(src, dict.fromkeys(names.split(), content)), out)
    assert not out.exists()


X, Y = np.zeros((20, 3)), np.arange(20)


@pytest.mark.parametrize(
    ("names", "content"),
    [
        ("all.mat", BLOB),
        ("train.pkl test.pkl", pickle.dumps(LINES)),
        ("shard_0.bin shard_1.bin", BLOB),
        ("a.pkl b.pkl", BLOB * 40_000),
        ("jan.xlsx feb.xlsx", BLOB),
        ("d1.csv.gz d2.csv.gz", BLOB),
        ("d1.json d2.json", [{"text": line} for line in LINES]),
        ("mnist.npz", {"x_train": X, "y_train": Y, "x_test": X[:5], "y_test": Y[:5]}),
        ("training.pt test.pt", (torch.tensor(X), torch.tensor(Y))),
        ("all.pt", {"items": [{"x": torch.zeros(3), "y": 1}] * 20}),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_any_other_file_that_looks_like_a_dataset_is_stored_only_if_asked(src, out, names, content):
    put(src, dict.fromkeys(names.split(), content))
    with pytest.raises(sk.ConfigError, match=r"(many samples|in each row).* add --no-rows"):
        convert(src, out)
    assert sum(convert(src, out, rows=False).samples.values()) == len(names.split())


def test_an_archive_hides_nothing(src, out):
    put(src, {"a.zip": archive("zip", {"d/0.tfrecord": BLOB, "d/1.tfrecord": BLOB})})
    with pytest.raises(sk.ConfigError, match="d/0.tfrecord is in TFRecord"):
        convert(src, out)


def test_one_array_of_many_rows_is_asked_about(src, out):
    with pytest.raises(sk.ConfigError, match="--rows"):
        convert(put(src, {"x.npy": np.zeros((50, 3))}), out)


@pytest.mark.parametrize(
    ("names", "count"),
    [("one.wav", 1), ("part-1.mp4 part-2.mp4", 2), ("1.pkl 2.pkl", 2), ("1.png 2.png 1.db 2.db", 2)],
)
def test_parts_of_samples_stay_bytes(src, out, names, count):
    convert(put(src, {name: picture(0) if "png" in name else BLOB for name in names.split()}), out)
    stored = by_key(out).values()
    assert len(stored) == count and all(BLOB in sample.values() for sample in stored)


@pytest.mark.parametrize(
    ("kind", "content"), [("pkl", BLOB), ("nc", BLOB), ("fasta", b">a\nAC\n>b\nGT\n")], ids=len
)
def test_lone_files_that_cannot_be_looked_into_get_a_notice(src, out, tmp_path, caplog, kind, content):
    put(src, {f"data_{n}.{kind}": content for n in range(3)})
    assert convert(src, tmp_path / "said", rows=False).samples == {"": 3} and not caplog.text
    assert convert(src, out).samples == {"": 3}
    assert "Each of the 3 file(s) becomes one sample" in caplog.text


def test_the_program_for_sqlite_works(src, out):
    src.mkdir(exist_ok=True)
    with closing(sqlite3.connect(src / "it's.db")) as database, database:
        database.execute("CREATE TABLE reviews (n, text)")
        database.executemany("INSERT INTO reviews VALUES (?, ?)", enumerate(LINES))
    assert follow_the_advice(src, out, "sqlite", src / "it's.db") == [
        {"n": n, "text": text} for n, text in enumerate(LINES)
    ]


def test_the_program_for_lines_works(src, out):
    put(src, {"README.md": "", "corpus.txt": "\n".join(LINES) + "\n"})
    assert follow_the_advice(src, out, "line", src / "corpus.txt") == [{"text": line} for line in LINES]


def test_the_program_for_lmdb_works(src, out):
    with need_module("lmdb").open(str(src)) as env, env.begin(write=True) as records:
        for n in range(5):
            records.put(b"%d" % n, BLOB[n:])
    assert follow_the_advice(src, out, "lmdb", src) == [{"data": BLOB[n:]} for n in range(5)]


@pytest.mark.parametrize("version", [2, 3])
def test_the_program_for_zarr_works(src, out, version):
    arrays = {"x": np.arange(600).reshape(300, 2), "y": np.arange(300)}
    group = need_module("zarr").open_group(src / "d", mode="w", zarr_format=version)
    for name, array in arrays.items():
        group.create_array(name, data=array, chunks=(64, 2)[: array.ndim])
    np.testing.assert_equal(
        follow_the_advice(src, out, "zarr", src / "d"),
        [{"x": [2 * n, 2 * n + 1], "y": n} for n in range(300)],
    )


@pytest.mark.frameworks
def test_the_program_for_tfrecords_works(src, out):
    import tensorflow as tf

    src.mkdir(exist_ok=True)
    for n in range(2):
        features = {"photo": {"bytes_list": {"value": [BLOB]}}, "label": {"int64_list": {"value": [n]}}}
        with tf.io.TFRecordWriter(str(src / f"train-0000{n}-of-00002.tfrecord")) as writer:
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    stored = sorted(
        follow_the_advice(src, out, "tfrecord", src / "*.tfrecord"), key=lambda sample: sample["label"]
    )
    assert stored == [{"photo": [BLOB], "label": [n]} for n in range(2)]
