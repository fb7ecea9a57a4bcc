"""What every store must do, on each kind that can be written."""

import os
import uuid

import pytest

import streamkit as sk
from streamkit.stores import open_store
from tests.support.servers import free_port

pytestmark = pytest.mark.colab


@pytest.fixture
def ending():
    return ""


@pytest.fixture(params=["local", "memory", "gcs", "s3", "drive"])
def store(request, tmp_path, ending):
    if request.param == "local":
        return open_store(f"{tmp_path}/store{ending}")
    if request.param == "drive":
        return open_store(f"gdrive://MyDrive/some/store{ending}", request.getfixturevalue("drive").options)
    if request.param == "memory":
        return open_store(f"memory://{uuid.uuid4().hex}{ending}")
    bucket = request.getfixturevalue(request.param)
    return open_store(bucket.new_url() + ending, bucket.options)


@pytest.mark.parametrize("ending", ["", "/", "//"])
def test_files_are_written_listed_read_and_deleted(store, tmp_path):
    assert list(store.entries()) == []
    store.write("a é.bin", b"01234", memoryview(b"56789"))
    store.write("deep/er/b.bin", b"b")
    assert store.read("a é.bin") == b"0123456789"
    assert store.read_range("a é.bin", 2, 5) == b"234"
    assert {(e.name, e.size) for e in store.entries()} == {("a é.bin", 10), ("deep/er/b.bin", 1)}
    assert {e.name for e in store.entries(recursive=False)} == {"a é.bin", "deep/"}
    assert store.child("deep").read("er/b.bin") == b"b"
    with store.open("a é.bin", 10) as file:
        file.seek(-3, os.SEEK_END)
        assert file.read() == b"789"
    store.download("a é.bin", tmp_path / "copy", 10)
    assert (tmp_path / "copy").read_bytes() == b"0123456789"
    with pytest.raises(sk.DataError, match="longer than"):
        store.download("a é.bin", tmp_path / "copy", 9)
    store.delete("a é.bin")
    store.delete("a é.bin")
    assert not store.exists("a é.bin")
    assert not store.exists("deep")
    for use in (store.read, lambda name: store.download(name, tmp_path / "copy", 10)):
        with pytest.raises(sk.NotFoundError, match="gone.bin"):
            use("gone.bin")


def test_a_large_file_arrives_whole(store):
    data = os.urandom(1 << 20) * 70
    store.write("large", data)
    assert store.read("large") == data
    store.delete("large")


def test_gcs_never_uses_the_class_that_breaks_after_a_fork(gcs):
    from gcsfs.core import GCSFileSystem

    assert type(open_store(gcs.root, gcs.options)._fs) is GCSFileSystem


@pytest.mark.parametrize("scheme", ["gs", "http"])
def test_a_dead_server_is_retried_and_then_named(scheme):
    endpoint = f"http://127.0.0.1:{free_port()}"
    options = {"gs": {"token": "anon", "project": "test", "endpoint_url": endpoint}, "retries": 1}
    store = open_store("gs://bkt/data" if scheme == "gs" else f"{endpoint}/data", options)
    for use in (store.read, store.stat):
        with pytest.raises(sk.StoreError, match=r"Could not reach .*data/file.*2 attempt"):
            use("file")


def test_an_unknown_protocol_or_missing_driver_says_what_to_do():
    with pytest.raises(sk.ConfigError, match="nosuch"):
        open_store("nosuch://x").read("y")
    with pytest.raises(sk.ConfigError, match="(?i)install"):
        open_store("dvc://x").read("y")
