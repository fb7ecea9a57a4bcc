"""A dataset that lies is refused by name, under a memory cap, however it is read."""

import io
import json
import os
import pickle
import struct
import sys
import zlib

import cramjam
import numpy as np
import pytest
import torch

import streamkit as sk
from tests.faults import forge
from tests.faults.forge import MB, capped, foreign, load, save
from tests.support.http_store import http_store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")

MOST = 2**32 - 1


def refused(folder, said, kind=sk.DataError, **options):
    def run():
        for read in (forge.read_by_index, forge.read_in_batches):
            for remote in (folder, server.url):
                with pytest.raises(kind, match=said):
                    read(remote, **options)

    with http_store(folder) as server:
        capped(run)
    return server


def ours(folder, **options):
    with sk.MDSWriter(folder, **options) as writer:
        for n in range(4):
            writer.write({"x": torch.full((2,), n, dtype=torch.bfloat16)})
    return load(folder)


def test_the_forged_datasets_are_sound_until_they_are_changed(tmp_path):
    foreign(tmp_path / "a", [b"a", b"bc"])
    assert capped(forge.read_by_index, tmp_path / "a") == [{"x": b"a"}, {"x": b"bc"}]
    index = ours(tmp_path / "b")
    block, samples = forge.take_apart(tmp_path / "b")
    forge.put_together(tmp_path / "b", index, block | {"more": 1}, samples)
    assert [sample["x"][0] for sample in forge.read_by_index(tmp_path / "b")] == [0, 1, 2, 3]


@pytest.mark.parametrize("key", ["raw_data", "zip_data"])
@pytest.mark.parametrize(
    "name",
    [
        "../shard.mds",
        "a/../../shard.mds",
        "{}/shard.mds",
        "..\\shard.mds",
        "file://{}/x",
        "a::b",
        "a\0",
        "",
        ".",
    ],
)
def test_a_shard_name_that_leaves_the_folder(tmp_path, name, key):
    foreign(tmp_path, [b"outside"])
    (entry,) = (index := foreign(tmp_path / "set", [b"outside"]))["shards"]
    entry |= {"compression": "gz", "zip_data": dict(entry["raw_data"])}
    entry[key]["basename"] = name.format(tmp_path)
    save(tmp_path / "set", index)
    with pytest.raises(sk.DataError, match="index.json.*leaves the dataset's folder"):
        forge.read_by_index(tmp_path / "set")


@pytest.mark.parametrize("name", ["%2e%2e/shard.mds", "%2e%2e%2fshard.mds", "x?/shard.mds"])
def test_a_shard_name_is_not_read_as_a_url(tmp_path, name):
    foreign(tmp_path, [b"outside"])
    index = foreign(tmp_path / "set", [b"outside"])
    index["shards"][0]["raw_data"]["basename"] = name
    save(tmp_path / "set", index)
    with http_store(tmp_path) as server, pytest.raises(sk.NotFoundError, match="does not exist"):
        forge.read_by_index(f"{server.url}/set")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"samples": 2}, "claims 3 samples, not 2"),
        ({"samples": 4}, "claims 3 samples, not 4"),
        ({"samples": -1}, "sample count.*is -1"),
        ({"samples": 3.0}, "sample count.*is 3.0"),
        ({"samples": 10**9}, "too small for its 1000000000 samples"),
        ({"samples": 10**8, "bytes": 10**9}, "it has 40 bytes, not 1000000000"),
        ({"bytes": 39}, "has 40 bytes, not 39|longer than the 39"),
        ({"bytes": 41}, "has 40 bytes, not 41"),
        ({"bytes": 2**32}, "size of shard.mds is 4294967296"),
        ({"basename": "x" * 300}, "too long"),
        ({"column_sizes": [1]}, "sizes do not fit"),
        ({"column_encodings": ["eval"]}, "not an MDS encoding"),
        ({"column_encodings": ["ndarray:uint8:99999,99999"], "column_sizes": [99999**2]}, "4 GB"),
        ({"compression": "rar"}, "not a compression"),
        ({"version": 3}, "MDS version 3"),
        ({"format": "csv"}, "'csv' format.*streamkit upload"),
    ],
    ids=str,
)
def test_a_false_entry_in_the_index(tmp_path, change, said):
    (entry,) = (index := foreign(tmp_path / "set", [b"a", b"bc", b"def"]))["shards"]
    for name, value in change.items():
        (entry["raw_data"] if name in entry["raw_data"] else entry)[name] = value
    save(tmp_path / "set", index)
    refused(tmp_path / "set", f"(index.json|shard.mds).*({said})")


@pytest.mark.parametrize(("slot", "value"), [(0, MOST), (1, 0), (1, MOST), (2, MOST), (3, 24), (4, 39)])
def test_false_offsets(tmp_path, slot, value):
    foreign(tmp_path / "set", [b"a", b"bc", b"def"])
    with (tmp_path / "set" / "shard.mds").open("r+b") as file:
        file.seek(4 * slot)
        file.write(struct.pack("<I", value))
    refused(tmp_path / "set", "shard.mds is damaged.*(offsets|claims)")


def png_of_size(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    head = struct.pack(">2I5B", width, height, 8, 6, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(bytes(99)))


@pytest.mark.parametrize(
    ("encoding", "value"),
    [
        ("ndarray:uint8", struct.pack("<B2Q", 2 << 2 | 3, 2**20, 2**20)),
        ("ndarray", b"\x07\x04\x01x"),
        ("pil", struct.pack("<3I", 60_000, 60_000, 4) + b"RGBA"),
        ("png", png_of_size(60_000, 60_000)),
        ("png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n%%EndComments\n"),
        ("list[png]", struct.pack("<2I", 0, MOST)),
        ("jpeg_array", struct.pack("<2I", 1, MOST)),
        ("json", b"[" * 200_000),
        ("str", b"\xff"),
        ("str_int", b"9" * 1_000_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_lies_about_its_size_or_nests_too_deep(tmp_path, encoding, value):
    foreign(tmp_path / "set", [value], encoding)
    refused(tmp_path / "set", r"Sample 0 \(row 0 of .*shard.mds\) cannot be decoded", sk.SampleError)


CODECS = {"zstd": cramjam.zstd, "gz": cramjam.gzip, "bz2": cramjam.bzip2, "br": cramjam.brotli}


def zipped(folder, compression, data, stated):
    (entry,) = (index := foreign(folder, [b"a"]))["shards"]
    (folder / "shard.mds").unlink()
    (folder / "shard.mds.z").write_bytes(data)
    entry |= {
        "compression": compression,
        "zip_data": {"basename": "shard.mds.z", "bytes": len(data), "hashes": {}},
    }
    entry["raw_data"]["bytes"] = stated
    save(folder, index)


@pytest.mark.parametrize("compression", [*CODECS, "snappy"])
def test_a_shard_that_decompresses_past_its_stated_size(tmp_path, compression):
    if compression == "snappy":
        bomb = b"\xff\xff\xff\xff\x0f" + bytes(cramjam.snappy.compress_raw(bytes(MB)))[3:]  # says 4 GB
    elif compression == "br":
        bomb = bytes(cramjam.brotli.compress(np.zeros(400 * MB, np.uint8), level=1))
    else:
        bomb = bytes(CODECS[compression].compress(bytes(4 * MB))) * 1000  # their streams can be joined
    zipped(tmp_path / "set", compression, bomb, 1000)
    refused(tmp_path / "set", "shard.mds.z is damaged.*stated 1000 bytes")


@pytest.mark.parametrize("stated", [1000, MOST - 8])
def test_a_shard_that_decompresses_to_less_than_its_stated_size(tmp_path, stated):
    zipped(tmp_path / "set", "zstd", bytes(cramjam.zstd.compress(bytes(100))), stated)
    refused(tmp_path / "set", f"shard.mds.z is damaged.*stated {stated}|has room for only", sk.StreamkitError)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "Expecting value"),
        ("<html>Sign in</html>", "Expecting value"),
        ("[" * 200_000, "malformed"),
        ("[]", "malformed"),
        ('{"version": 2, "shards": []}', "lists no shards"),
        ('{"version": 3, "shards": []}', "MDS version 3"),
    ],
    ids=["empty", "a web page", "deep", "a list", "no shards", "version"],
)
def test_an_index_that_is_no_index(tmp_path, text, said):
    (tmp_path / "index.json").write_text(text)
    refused(tmp_path, f"index.json cannot be used.*{said}")


def test_an_endless_index(tmp_path):
    (tmp_path / "index.json").touch()
    os.truncate(tmp_path / "index.json", 3000 * MB)

    def run():
        with pytest.raises(sk.DataError, match=f"index.json is longer than the {512 * MB} bytes"):
            sk.StreamingDataset(tmp_path, **forge.NO_RETRIES)

    capped(run)


def test_a_changed_index_fails_its_checksum_but_a_reformatted_one_does_not(tmp_path):
    index = ours(tmp_path / "set")
    (tmp_path / "set" / "index.json").write_text(json.dumps(index, indent=4))
    assert len(forge.read_by_index(tmp_path / "set")) == 4
    index["shards"] *= 2
    (tmp_path / "set" / "index.json").write_text(json.dumps(index))
    refused(tmp_path / "set", "does not match its checksum")


def deep_schema(leaf):
    for depth in range(100):
        leaf = {"name": str(depth), "list": [[0, leaf]]}
    return leaf


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda own: own.update(version=4), "format version 4; upgrade streamkit"),
        (lambda own: own.update(schema=deep_schema(own["schema"])), "nested more than 32 deep"),
        (lambda own: own["schema"]["dict"][0][1].update(kind="tensor:load"), "cannot hold the type"),
        (lambda own: own["schema"]["dict"][0][1].update(kind="tensor:float64"), "cannot hold the type"),
        (lambda own: own["schema"]["dict"][0][1].update(name="y"), "does not match its columns"),
    ],
    ids=["version", "deep", "no dtype", "wider dtype", "other column"],
)
@pytest.mark.parametrize("place", ["index", "shard"])
def test_a_false_schema_or_a_later_version(tmp_path, change, said, place):
    index = ours(folder := tmp_path / "set")
    block, samples = forge.take_apart(folder)
    change((index if place == "index" else block)["streamkit"])
    if place == "shard":
        del index["streamkit"]  # as mosaic's merge does, which leaves the shard's schema in charge
    forge.put_together(folder, index, block, samples)
    refused(folder, said)


@pytest.mark.parametrize("shape", [[2**31, 2**31], [0, MOST, MOST, MOST], [1] * 100, [1], []], ids=str)
def test_a_false_shape_is_only_a_bad_hint(tmp_path, shape):
    index = ours(tmp_path / "set")
    index["streamkit"]["shapes"]["x"] = shape
    save(tmp_path / "set", index)
    values = capped(lambda: forge.read_in_batches(tmp_path / "set")[0]["x"].tolist())
    assert sorted(values) == [[n, n] for n in range(4)]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_column_is_not_run(tmp_path):
    foreign(tmp_path / "set", [pickle.dumps(Trap(tmp_path / "ran"))], "pkl")
    server = refused(tmp_path / "set", "'x'.*pickles.*allow_unsafe_types=True")
    assert not (tmp_path / "ran").exists()
    assert server.shard_bytes == 0
    forge.read_by_index(tmp_path / "set", allow_unsafe_types=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("tag", [["pkl", ""], ["pkl", "bytes"], ["bytes", "npy"]], ids=str)
def test_a_pickle_hidden_in_another_column_is_not_run(tmp_path, tag):
    hidden = pickle.dumps(Trap(tmp_path / "ran"))
    if tag[1] == "npy":
        np.save(file := io.BytesIO(), np.array([Trap(tmp_path / "ran")]))
        hidden = b"\0" + file.getvalue()
    document = json.dumps({"$type": tag, "span": [0, len(hidden)]}).encode()
    index = foreign(tmp_path / "set", [struct.pack("<I", len(document)) + document + hidden])
    schema = {"name": "x", "encoding": "bytes", "kind": "value"}
    save(
        tmp_path / "set",
        index | {"streamkit": {"version": 1, "schema": schema, "shapes": {}, "metadata": {}}},
    )
    refused(tmp_path / "set", "may not hold pkl|allow_pickle=False", sk.SampleError)
    assert not (tmp_path / "ran").exists()


def test_a_shard_that_is_a_pipe(tmp_path):
    foreign(tmp_path / "set", [b"a"])
    (tmp_path / "set" / "shard.mds").unlink()
    os.mkfifo(tmp_path / "set" / "shard.mds")

    def run():
        for options in ({}, {"local": tmp_path / "cache"}):
            with pytest.raises(sk.StreamkitError, match="shard.mds"):
                forge.read_by_index(tmp_path / "set", **options)

    capped(run)
