"""Files that hold many samples: archives, arrays of rows, and mosaic's other formats."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import streamkit as sk
from streamkit.stores import open_store
from tests.support.extras import need_module
from tests.support.http_store import http_store
from tests.support.uploads import archive, as_bytes, by_key, convert, picture, put, samples, text_files

KINDS = ["zip", "tar", "tar.gz", "tgz", "tar.bz2", "tar.xz"]


def parallel(count):
    images = {f"./set é/images/{n}.png": picture(n) for n in range(count)}
    return images | {f"./set é/labels/{n}.txt": str(n) for n in range(count)} | {"__MACOSX/._0.png": b"x"}


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_is_read_like_a_folder(src, tmp_path, kind):
    put(src, {f"data.{kind}": archive(kind, parallel(60))})
    convert(src / f"data.{kind}", tmp_path / "a", shard_size="3KB", workers=2 if kind == "tgz" else 1)
    convert(src, tmp_path / "b", columns={"images": "images/{key}.png", "labels": "labels/{key}.txt"})
    expected = {str(n): {"images": picture(n), "labels": str(n)} for n in range(60)}
    assert by_key(tmp_path / "a") == by_key(tmp_path / "b") == expected
    assert list(by_key(tmp_path / "a")) != list(expected)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_an_archive_is_read_in_its_bucket(gcs, out, kind):
    source = open_store(gcs.new_url(), gcs.options)
    source.write(f"data.{kind}", archive(kind, parallel(30)))
    convert(source.url_of(f"data.{kind}"), out, shard_size="3KB", storage_options=gcs.options)
    assert by_key(out) == {str(n): {"images": picture(n), "labels": str(n)} for n in range(30)}


def test_webdataset_shards_may_repeat_names_and_name_their_splits(src, out):
    for shard, name in enumerate(["train-000", "train-001", "val-000"]):
        files = {}
        for n in range(4):
            files |= {f"{n}.jpg": picture(n), f"{n}.seg.png": picture(shard), f"{n}.cls": str(shard)}
        put(src, {f"{name}.tar": archive("tar", files)})
    assert convert(src, out).samples == {"train": 8, "val": 4}
    assert by_key(out, "train")["001/2"] == {"jpg": picture(2), "seg": picture(1), "cls": 1}


def test_annotations_are_found_inside_an_archive(src, out):
    put(
        src,
        {"a.zip": archive("zip", {"d/1.png": picture(1), "d/2.png": picture(2), "d/t.csv": "f,y\n2.png,5"})},
    )
    convert(src / "a.zip", out)
    assert by_key(out) == {"d/2.png": {"f": picture(2), "y": 5}}


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_member_that_leaves_its_archive_is_refused(src, out, kind):
    put(src, {f"a.{kind}": archive(kind, {"1.txt": "a", "x/../../2.txt": "b"})})
    with pytest.raises(sk.DataError, match=r"x/\.\./\.\./2.txt.* leaves the archive"):
        convert(src, out)


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("kept", [0.5, 0.7])
def test_an_archive_that_is_cut_short_is_refused(src, out, kind, kept):
    data = archive(kind, text_files(range(100)))
    put(src, {f"a.{kind}": data[: 1024 * 50 if (kind, kept) == ("tar", 0.5) else int(len(data) * kept)]})
    with pytest.raises(sk.DataError, match="damaged or cut short"):
        convert(src, out)


def test_a_damaged_zip_member_is_named(src, out):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as opened:
        for name, text in text_files(range(5)).items():
            opened.writestr(name, text)
    put(src, {"a.zip": packed.getvalue().replace(b"text 0003", b"text 9999", 1)})
    with pytest.raises(sk.SampleError, match="3.txt in .*a.zip cannot be unpacked"):
        convert(src, out)


X, Y = np.arange(40 * 6, dtype=np.float32).reshape(40, 2, 3), np.arange(40)
HALVES = {"000": slice(0, 25), "001": slice(25, 40)}
ROW_FILES = {
    "npy": lambda n, s: {f"x_{n}.npy": X[s], f"y_{n}.npy": Y[s]},
    "by column": lambda n, s: {f"x_{n}.npy": np.asfortranarray(X[s]), f"y_{n}.npy": Y[s]},
    "npz": lambda n, s: {f"{n}.npz": {"x": X[s], "y": Y[s]}},
    "pt": lambda n, s: {f"x_{n}.pt": torch.tensor(X[s]), f"y_{n}.pt": torch.tensor(Y[s])},
    "pt dict": lambda n, s: {f"{n}.pt": {"x": torch.tensor(X[s]), "y": Y[s].tolist()}},
}


@pytest.mark.colab
@pytest.mark.parametrize("place", ["disk", "bucket", "zip"])
@pytest.mark.parametrize("form", ROW_FILES)
def test_rows_are_cut_from_every_kind_of_array_file(src, out, gcs, form, place):
    files = {name: value for n, rows in HALVES.items() for name, value in ROW_FILES[form](n, rows).items()}
    source = open_store(gcs.new_url() if place == "bucket" else src, {"gs": gcs.options})
    for name, value in ({"all.zip": archive("zip", files)} if place == "zip" else files).items():
        source.write(name, as_bytes(name, value))
    convert(source.url, out, rows=True, shard_size=1000, storage_options={"gs": gcs.options})
    stored = by_key(out)
    assert int(stored["001/2"]["y"]) == 27
    assert sorted(int(sample["y"]) for sample in stored.values()) == list(range(40))
    assert all(np.array_equal(sample["x"], X[int(sample["y"])]) for sample in stored.values())


def test_one_array_file_for_each_column_and_split(src, out):
    put(src, {"x_train.npy": X[:30], "y_train.npy": Y[:30], "x_test.npy": X[30:], "y_test.npy": Y[30:]})
    convert(src, out, rows=True, shuffle=False)
    assert [(s["key"], s["y"], s["x"][0, 0]) for s in samples(out, "test")] == [
        (str(n), 30 + n, 6 * (30 + n)) for n in range(10)
    ]


def test_arrays_that_may_be_rows_ask_which_they_are(src, out):
    put(src, {name: value for n, rows in HALVES.items() for name, value in ROW_FILES["npy"](n, rows).items()})
    with pytest.raises(sk.ConfigError, match="share their first axis.*--rows.*--no-rows"):
        convert(src, out)
    assert convert(src, out, rows=False).samples == {"": 2}


def test_arrays_of_different_lengths_are_refused(src, out):
    put(src, {"x_0.npy": X, "y_0.npy": Y, "x_1.npy": X, "y_1.npy": Y[1:]})
    with pytest.raises(sk.SampleError, match="x_1.npy has 40, y_1.npy has 39"):
        convert(src, out, rows=True)


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_rows_are_cut_in_far_less_memory_than_their_file_takes(src, out, name):
    array = np.zeros((1024, 16384), np.float32)
    put(src, {name: array if name == "x.npy" else {"x": array}})
    tracemalloc.start()
    try:
        assert convert(src, out, rows=True, shard_size="1MB").samples == {"": 1024}
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 3
    finally:
        tracemalloc.stop()


@pytest.mark.colab
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("writer", ["JSONWriter", "CSVWriter", "TSVWriter"])
def test_mosaics_other_formats_are_converted(src, out, writer, compression):
    rows = [{"n": n, "text": f"é {n}", "score": n / 4} for n in range(90)]
    options = {"compression": compression, "hashes": ["sha1"], "size_limit": 512}
    columns = {"n": "int", "text": "str", "score": "float"}
    with getattr(need_module("streaming"), writer)(
        out=str(src / "val"), columns=columns, **options
    ) as opened:
        for row in rows:
            opened.write(row)
    convert(src, out, shard_size="1KB")
    assert by_key(out, "val") == {str(n): row for n, row in enumerate(rows)}


def test_an_array_that_claims_more_rows_than_it_has_is_refused(src, out):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 2)}
    )
    with pytest.raises(sk.SampleError, match="x.npy cannot be read: it is too short"):
        convert(put(src, {"x.npy": header.getvalue()}), out, rows=True)


def test_an_archive_is_read_from_a_signed_link(src, out):
    with http_store(put(src, {"my data.zip": archive("zip", parallel(5))})) as server:
        convert(f"{server.url}/my%20data.zip?signature=a/b.c", out)
    assert by_key(out) == {str(n): {"images": picture(n), "labels": str(n)} for n in range(5)}
    assert b"signature" not in (out / "index.json").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_need_not_say_how_its_names_are_encoded(src, out, encoding):
    name = "café".encode(encoding)
    packed = archive("zip", {"x" * len(name) + f"{n}.txt": "text" for n in range(2)})
    convert(put(src, {"a.zip": packed.replace(b"x" * len(name), name)}), out)
    assert sorted(by_key(out)) == ["café0", "café1"]
