"""`MDSWriter`: its modes, its limits, and when the dataset appears."""

import hashlib
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xxhash

import streamkit as sk
from streamkit.mds.schema import Schema
from streamkit.mds.shard import ShardBuilder
from tests.support.children import in_child
from tests.support.extras import need_module
from tests.support.proxy import proxied
from tests.support.uploads import run
from tests.support.values import noise

pytestmark = pytest.mark.colab

COMPRESSIONS = [None, "zstd", "zstd:19", "snappy", "gz", "gz:0", "bz2", "br:3"]


def sample(n):
    return {"n": n, "x": noise(n, 1000)}


def write(out, numbers, **options):
    with sk.MDSWriter(out, **{"size_limit": "4KB"} | options) as writer:
        for n in numbers:
            writer.write(sample(n))


def read(out, **options):
    samples = list(sk.StreamingDataset(out, **options))
    assert samples == [sample(each["n"]) for each in samples]
    return [each["n"] for each in samples]


def entries(folder):
    return json.loads((folder / "index.json").read_text())["shards"]


@pytest.fixture(params=["disk", "gcs", "s3"])
def place(request, tmp_path):
    if request.param == "disk":
        return tmp_path / "out", {}
    bucket = request.getfixturevalue(request.param)
    return bucket.new_url(), {"storage_options": bucket.options}


def test_modes(place):
    out, options = place
    write(out, range(5), **options)
    with pytest.raises(sk.ConfigError, match="already holds a dataset.*append.*overwrite"):
        write(out, [9], **options)
    write(out, range(5, 9), mode="append", compression="zstd", **options)
    assert read(out, **options) == list(range(9))
    write(out, [0, 1, 2, 20], mode="overwrite", **options)  # its first shard is also the old one's
    assert read(out, **options) == [0, 1, 2, 20]


def test_threads_may_share_a_writer(tmp_path):
    with sk.MDSWriter(tmp_path, size_limit="20KB") as writer, ThreadPoolExecutor(8) as pool:
        list(pool.map(writer.write, map(sample, range(2000))))
    assert sorted(read(tmp_path)) == list(range(2000))


def test_another_process_may_not_share_a_writer(tmp_path):
    with sk.MDSWriter(tmp_path) as writer:
        writer.write(sample(0))
        for use in (lambda: writer.write(sample(1)), writer.finish):
            with pytest.raises(sk.ConfigError, match="another process.*convert"):
                in_child(use)
    assert read(tmp_path) == [0]


@pytest.mark.parametrize(("mode", "held"), [("create", [7]), ("append", [7]), ("append", [])])
def test_a_mirror_that_holds_something_else_gets_no_shard(tmp_path, mode, held):
    main, mirror = tmp_path / "main", tmp_path / "mirror"
    if held:
        write(mirror, held)
    if mode == "append":
        write(main, [0])
    before = set(tmp_path.rglob("shard*"))
    with pytest.raises(sk.ConfigError, match="mirror"):
        write(main, range(20), mode=mode, mirrors=[mirror])
    assert set(tmp_path.rglob("shard*")) == before


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_any_mode_makes_a_new_dataset(tmp_path, mode):
    write(tmp_path / "a" / "b", [1], mode=mode)
    assert read(tmp_path / "a" / "b") == [1]


@pytest.mark.parametrize("options", [{"mode": "overwrite"}, {"exist_ok": True}])
def test_overwriting_deletes_its_old_shards_and_nothing_else(tmp_path, options):
    write(tmp_path, range(10))
    theirs = ["notes.txt", "shard.00000.mds"]
    for name in theirs:
        (tmp_path / name).write_text("keep")
    write(tmp_path, [50], **options)
    (entry,) = entries(tmp_path)
    (catalog,) = tmp_path.glob("catalog.*.parquet")
    assert set(os.listdir(tmp_path)) == {"index.json", catalog.name, entry["raw_data"]["basename"], *theirs}


def test_appending_keeps_the_columns_and_learns_of_a_new_shape(tmp_path):
    with sk.MDSWriter(tmp_path) as writer:
        writer.write({"x": np.zeros(2)})
    with pytest.raises(sk.ConfigError, match="`columns` differs"):
        sk.MDSWriter(tmp_path, mode="append", columns={"x": "int"})
    with sk.MDSWriter(tmp_path, mode="append") as writer:
        with pytest.raises(sk.SampleError, match="field 'x' has dtype int64"):
            writer.write({"x": np.ones(2, np.int64)})
        writer.write({"x": np.ones(3)})
    (batch,) = sk.StreamingDataLoader(sk.StreamingDataset(tmp_path), 2)
    assert [row.tolist() for row in batch["x"]] == [[0, 0], [1, 1, 1]]


def test_a_damaged_index_is_replaced_only_by_overwriting(tmp_path):
    (tmp_path / "index.json").write_text("{")
    with pytest.raises(sk.ConfigError, match="already holds"):
        write(tmp_path, [1])
    with pytest.raises(sk.DataError, match="index.json"):
        write(tmp_path, [1], mode="append")
    write(tmp_path, [1], mode="overwrite")
    assert read(tmp_path) == [1]


@pytest.mark.parametrize("mode", ["create", "overwrite"])
def test_an_empty_index_is_never_published(tmp_path, mode):
    with pytest.raises(sk.SampleError, match="No sample was written"):
        write(tmp_path, [], mode=mode)
    assert not os.listdir(tmp_path)


def test_a_writer_with_columns_and_no_samples_leaves_mosaics_empty_index(tmp_path):
    columns = {"n": "int", "x": "bytes"}
    for name, numbers in {"a": [], "b": [1, 2], "c": []}.items():
        write(tmp_path / name, numbers, columns=columns)
    assert (tmp_path / "a/index.json").read_text() == json.dumps({"shards": [], "version": 2})
    with pytest.raises(FileExistsError):
        write(tmp_path / "a", [0], columns=columns)
    write(tmp_path / "c", [3], columns=columns, mode="append")
    write(tmp_path / "c", [], columns=columns, mode="append")
    sk.merge_index(tmp_path)
    assert read(tmp_path) == [1, 2, 3]
    with pytest.raises(sk.SampleError, match="stays as it is.*delete its folder first"):
        write(tmp_path / "b", [], columns=columns, exist_ok=True)
    assert read(tmp_path / "b") == [1, 2]
    shutil.rmtree(tmp_path / "b")
    write(tmp_path / "b", [], columns=columns, exist_ok=True)
    assert os.listdir(tmp_path / "b") == ["index.json"] and entries(tmp_path / "b") == []


def test_a_merge_does_not_pour_splits_together(tmp_path):
    for number, name in enumerate(("train", "val", "holdout")):
        write(tmp_path / name, [number])
    with pytest.raises(sk.ConfigError, match="holds the split train.*list the datasets"):
        sk.merge_index(tmp_path)
    sk.merge_index([str(tmp_path / name / "index.json") for name in ("train", "holdout")], tmp_path)
    assert read(tmp_path) == [0, 2]


def test_a_mirror_with_other_added_columns_is_refused(tmp_path):
    places = [tmp_path / "main", tmp_path / "copy"]
    write(places[0], [1, 2])
    run("mirror", *places)
    sk.add_columns(places[0], lambda sample: {"n": 7}, replace=True, progress=False, workers=1)
    with pytest.raises(sk.ConfigError, match="not mirrors. Run `streamkit mirror`"):
        sk.StreamingDataset(places[::-1])
    run("mirror", *places)
    assert [sample["n"] for sample in sk.StreamingDataset(places[::-1])] == [7, 7]


@pytest.mark.parametrize("package", ["streamkit", "streaming"])
@pytest.mark.parametrize(
    ("options", "value", "error"),
    [
        ({"out": "taken"}, None, FileExistsError),
        ({"columns": {"x": "complex"}}, None, TypeError),
        ({"min_workers": 1}, None, ValueError),
        ({"compression": "rar"}, None, ValueError),
        ({"hashes": ["crc"]}, None, ValueError),
        ({"size_limit": -1}, None, ValueError),
        ({"out": "nowhere://x"}, None, ValueError),
        ({}, {"y": "a"}, KeyError),
        ({}, {"x": 5}, AttributeError),
        ({"columns": {"x": "int"}}, {"x": {}}, AttributeError),
        ({"columns": {"x": "ndarray:uint8"}}, {"x": np.zeros(2)}, ValueError),
    ],
)
def test_a_script_catches_the_errors_that_it_caught_from_mosaic(
    tmp_path, monkeypatch, package, options, value, error
):
    writer_class = need_module(package).MDSWriter
    monkeypatch.chdir(tmp_path)
    with writer_class(out="taken", columns={"x": "str"}) as writer:
        writer.write({"x": "a"})
    with pytest.raises(error) as caught:
        writer_class(**{"out": "new", "columns": {"x": "str"}} | options).write(value)
    if package == "streamkit":
        assert isinstance(caught.value, sk.StreamkitError) and str(caught.value) == caught.value.args[0]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_an_exception_leaves_the_dataset_as_it_was(tmp_path, mode, error):
    if mode != "create":
        write(tmp_path, range(5))
    with pytest.raises(error), sk.MDSWriter(tmp_path, mode=mode, size_limit="4KB") as writer:
        for n in range(10, 30):
            writer.write(sample(n))
        raise error
    for late in (writer.finish, lambda: writer.write(sample(0))):
        with pytest.raises(sk.StreamkitError, match="published nothing"):
            late()
    if mode == "create":
        assert not (tmp_path / "index.json").exists()
    else:
        assert read(tmp_path) == list(range(5))


def test_a_finished_writer_takes_no_more(tmp_path):
    with sk.MDSWriter(tmp_path) as writer:
        writer.write(sample(0))
        writer.finish()
    with pytest.raises(sk.ConfigError, match="mode='append'"):
        writer.write(sample(1))
    assert read(tmp_path) == [0]


def test_the_index_goes_last(bucket):
    with proxied(bucket) as (proxy, options):
        write(bucket.new_url(), range(30), storage_options=options)
    uploads = [request.file for request in proxy.requests if request.is_upload]
    assert len(uploads) > 10
    assert uploads.index("index.json") == len(uploads) - 1


def test_a_shard_that_cannot_be_stored_stops_the_index(bucket):
    url = bucket.new_url()
    with proxied(bucket, retries=1) as (proxy, options):
        proxy.rule = lambda request: 503 if request.file.startswith("shard.00002") else None
        with pytest.raises(sk.StoreError, match="shard.00002.*503"):
            write(url, range(12), storage_options=options)
    with pytest.raises(sk.NotFoundError, match="no index.json"):
        read(url, storage_options=bucket.options)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_shard_that_is_lost_after_its_upload_stops_the_index(tmp_path, harm):
    writer = sk.MDSWriter(tmp_path, size_limit=1, max_workers=1)
    for n in range(3):
        writer.write(sample(n))
    harm(*tmp_path.glob("shard.00000.*"))
    with pytest.raises(sk.StoreError, match="shard.00000.*missing or cut short"):
        writer.finish()
    assert not (tmp_path / "index.json").exists()


@pytest.mark.parametrize("workers", [1, 3])
def test_uploads_run_in_the_background_and_hold_back_a_fast_producer(gcs, workers):
    url, taken, release, uploading = gcs.new_url(), [], threading.Event(), threading.Semaphore(0)

    def hold(request):
        if request.is_upload:
            uploading.release()
            release.wait()

    def numbers():
        for n in range(20):
            taken.append(n)
            yield n

    with proxied(gcs) as (proxy, options):
        proxy.rule = hold
        settings = {"size_limit": 1, "max_workers": workers, "storage_options": options}
        producer = threading.Thread(target=write, args=(url, numbers()), kwargs=settings)
        producer.start()
        try:
            assert all(uploading.acquire(timeout=60) for _ in range(workers))
            assert not uploading.acquire(timeout=0.5)
            assert len(taken) <= workers + 2  # also the shard being filled, and the sample that waits
        finally:
            release.set()
            producer.join()
    assert read(url, storage_options=gcs.options) == list(range(20))


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_compression_and_hashes(tmp_path, compression):
    out = tmp_path / "out"
    with sk.MDSWriter(out, compression=compression, hashes=["sha256", "xxh64"], size_limit="64KB") as writer:
        for n in range(40):
            writer.write({"x": bytes([n]) * 5000})
    assert list(sk.StreamingDataset(out)) == [{"x": bytes([n]) * 5000} for n in range(40)]
    for entry in entries(out):
        file = entry["zip_data"] or entry["raw_data"]
        data = (out / file["basename"]).read_bytes()
        assert file["bytes"] == len(data)
        assert file["hashes"] == {
            "sha256": hashlib.sha256(data).hexdigest(),
            "xxh64": xxhash.xxh64_hexdigest(data),
            "xxh3_64": xxhash.xxh3_64_hexdigest(data),
        }
        assert (len(data) < entry["raw_data"]["bytes"] / 4) == (compression not in (None, "gz:0"))


@pytest.mark.parametrize("name", ["x", "😀" * 40], ids=["short", "escaped"])
def test_only_a_shard_of_one_sample_passes_the_size_limit(tmp_path, name):
    values = [None if n % 20 == 19 else bytes(9000 if n == 100 else n % 50) for n in range(600)]
    hashes = {*hashlib.algorithms_guaranteed, *xxhash.algorithms_available} - {"shake_128", "shake_256"}
    with sk.MDSWriter(tmp_path, size_limit=4096, hashes=hashes) as writer:
        for value in values:
            writer.write({name: value})
    sizes = [(entry["raw_data"]["bytes"], entry["samples"]) for entry in entries(tmp_path)]
    assert [count for size, count in sizes if size > 4096] == [1]
    assert np.median([size for size, _ in sizes]) > 3000
    assert [each[name] for each in sk.StreamingDataset(tmp_path)] == values


def test_the_same_samples_give_the_same_files(tmp_path):
    for name, workers in (("a", 1), ("b", 4)):
        write(tmp_path / name, range(20), compression="gz", max_workers=workers)
    a, b = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b


def test_a_size_limit_past_32_bit_offsets_is_refused(tmp_path):
    with pytest.raises(sk.ConfigError, match="size_limit='4GB'.*under 4GB"):
        sk.MDSWriter(tmp_path, size_limit="4GB")


def test_a_sample_past_32_bit_offsets_is_refused(tmp_path):
    untouched = np.zeros(1 << 31, np.uint8)  # takes no RAM
    with sk.MDSWriter(tmp_path, size_limit=None) as writer:
        with pytest.raises(sk.SampleError, match="Sample 0 takes about 4 GB"):
            writer.write({"a": untouched, "b": untouched})
        writer.write({"a": 1})
    assert sk.StreamingDataset(tmp_path)[:] == [{"a": 1}]


def test_offsets_never_wrap_around():
    builder = ShardBuilder(Schema.flat({"x": "bytes"}))
    encoded = builder.schema.encode({"x": bytes(1 << 20)}, "It")
    for _ in range(4096):
        builder.add(encoded)
    with pytest.raises(ValueError, match="4 GB"):
        builder.build(0, None, ["xxh3_64"], None)
