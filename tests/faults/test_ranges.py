"""A large shard comes as parallel ranges, and goes as parallel parts. Faults strike single ones."""

import contextlib
import os
import shutil
import threading
import time

import pytest

import streamkit as sk
from streamkit.stores import open_store
from streamkit.stores.transfer.request import Transfer
from streamkit.units import MB
from tests.faults import data
from tests.faults.conftest import BUCKETS, Remote
from tests.faults.gcs_parts import taking_parts
from tests.support.children import PATIENCE, PATIENT
from tests.support.http_store import http_store
from tests.support.proxy import CRAWL_PAUSE, Reply, proxied, proxy_to

SAMPLES, MIDDLE = 18, 9 * MB  # one shard of 18 MB; the byte whose range is struck


@pytest.fixture(scope="session")  # a process may come back to this file
def large(source):
    return data.write(source.with_name("one-large-shard"), range(SAMPLES), size=MB, per_shard=SAMPLES + 1)


@pytest.fixture(params=["http", "nginx", *BUCKETS])
def remote(request, large, uploaded):
    kind, server = request.param, request.getfixturevalue(request.param)
    with contextlib.ExitStack() as stack:
        if kind in BUCKETS:
            if (kind, large) not in uploaded:
                store = open_store(url := server.new_url(), server.options)
                for path in large.iterdir():
                    store.write(path.name, path.read_bytes())
                uploaded[kind, large] = url
            proxy, options = stack.enter_context(proxied(server))
            yield Remote(kind, uploaded[kind, large], options, proxy)
        else:
            proxy = stack.enter_context(proxy_to(server.port))
            yield Remote(kind, f"{proxy.url}/{large.name}", {}, proxy)


only_http = pytest.mark.parametrize("remote", ["http"], indirect=True)


@pytest.fixture
def impatient(remote, monkeypatch):
    """Options with a short timeout, which runs for struck ranges alone: a busy machine stalls any."""
    earlier, watch = {}, Transfer.watch

    def watch_and_count(transfer, *limits):
        if transfer.span and transfer.span[0] <= MIDDLE < transfer.span[1]:
            earlier[transfer] = len(remote.proxy.injected)
        watch(transfer, *limits)

    def clock(transfer):
        # The first fault since it began, as not every transfer gets as far as this proxy.
        since = remote.proxy.injected[earlier[transfer] :] if transfer in earlier else []
        fault = since[0][0] if since else None
        if fault == "crawl":
            return transfer.received * CRAWL_PAUSE
        halfway = fault == "stall midway" and transfer.received == (transfer.span[1] - transfer.span[0]) // 2
        return time.monotonic() if fault == "stall" or halfway else 0

    monkeypatch.setattr(Transfer, "watch", watch_and_count)
    monkeypatch.setattr(Transfer, "clock", clock)
    return {"stall_timeout": 0.4} if remote.kind == "http" else {}  # drivers have timeouts of their own


def read(remote, **options):
    return data.stored(remote.url, storage_options=remote.options | options)


def holds(request, byte):
    return request.is_download and request.is_ranged and request.span[0] <= byte < request.span[1]


def once(remote, fault, matches=lambda request: holds(request, MIDDLE)):
    remote.proxy.rule = lambda request: fault if matches(request) and not remote.proxy.injected else None


def shard_requests(remote):
    return [request for request in remote.proxy.requests if request.is_download and ".mds" in request.file]


def spans_but_the_struck(remote):
    struck = [request for _, request in remote.proxy.injected]
    return sorted(r.span for r in shard_requests(remote) if not any(r is other for other in struck))


def covers_once(spans, size):
    return [start for start, _ in spans] + [size] == [0] + [end for _, end in spans]


def size_of(large):
    return next(large.glob("*.mds")).stat().st_size


def test_the_ranges_of_a_shard_are_under_way_together(remote, large):
    together = threading.Barrier(3)

    def wait_for_the_others(request):
        if request.is_ranged and request.span[0]:
            together.wait(PATIENCE)

    remote.proxy.rule = wait_for_the_others
    assert read(remote) == list(range(SAMPLES))
    assert covers_once(spans_but_the_struck(remote), size_of(large))


@pytest.mark.parametrize(
    ("remote", "fault"),
    [("http", fault) for fault in (429, 500, 503, "reset", "stall")]
    + [(kind, 503) for kind in ("nginx", "s3", "seaweed", "azurite")],
    indirect=["remote"],
)
def test_a_range_that_fails_is_fetched_again_alone(remote, large, impatient, fault):
    once(remote, fault)
    assert read(remote, **impatient) == list(range(SAMPLES))
    assert len(remote.proxy.injected) == 1 and covers_once(spans_but_the_struck(remote), size_of(large))


@pytest.mark.parametrize(
    ("remote", "fault"),
    [("http", fault) for fault in ("cut", "cut quietly", "stall midway", "crawl")]
    + [(kind, "cut") for kind in ("s3", "seaweed", "azurite")],
    indirect=["remote"],
)
def test_a_range_that_breaks_goes_on_from_there(remote, impatient, fault):
    once(remote, fault)
    assert read(remote, **impatient) == list(range(SAMPLES))
    ((_, struck),) = remote.proxy.injected
    ((start, end),) = (span for span in spans_but_the_struck(remote) if span[1] == struck.span[1])
    assert struck.span[0] < start < end
    assert len(shard_requests(remote)) == 5


@only_http
@pytest.mark.parametrize(
    "fault",
    [
        "flip",
        "ignore range",
        416,
        Reply(206, bytes(100), (("Content-Range", "bytes 5-104/1000"),)),
        Reply(206, b"", (("Content-Encoding", "gzip"),)),
    ],
    ids=["flip", "ignore range", "416", "other bytes", "encoded"],
)
def test_a_range_with_the_wrong_bytes_is_not_served(remote, fault):
    once(remote, fault)
    assert read(remote) == list(range(SAMPLES)) and remote.proxy.injected


@pytest.mark.parametrize("remote", ["http", "gcs", "s3"], indirect=True)
def test_a_server_that_ignores_ranges_sends_a_shard_once(remote):
    remote.proxy.rule = lambda request: "ignore range"
    assert read(remote) == list(range(SAMPLES))
    assert len(shard_requests(remote)) == 1


@only_http
@pytest.mark.parametrize("status", [400, 403, 416, 501])
def test_a_server_that_refuses_ranges(remote, status):
    remote.proxy.rule = lambda request: status if request.is_ranged else None
    assert read(remote, retries=0) == list(range(SAMPLES))


@only_http
@pytest.mark.parametrize(("fault", "cause"), [(503, "HTTP 503"), ("crawl", r"crawled: \d+ bytes in")])
def test_a_range_that_keeps_failing_names_the_shard(remote, impatient, fault, cause):
    remote.proxy.rule = lambda request: fault if holds(request, MIDDLE) else None
    with pytest.raises(sk.StoreError, match=f"shard.00000.*{cause}.*2 attempt"):
        read(remote, retries=1, **impatient)


@pytest.mark.parametrize("kind", ["http", "drive"])
def test_a_server_that_sends_a_few_bytes_a_second_times_out(request, tmp_path, monkeypatch, kind):
    with contextlib.ExitStack() as stack:
        if kind == "drive":
            drive = request.getfixturevalue("drive")
            open_store("gdrive://MyDrive/set", drive.options).write("file", bytes(100_000))
            proxy = stack.enter_context(proxy_to(int(drive.api.endpoint.rpartition(":")[2])))
            url, options = "gdrive://MyDrive/set", drive.options | {"endpoint": proxy.url}
        else:
            (tmp_path / "file").write_bytes(bytes(100_000))
            proxy = stack.enter_context(proxy_to(stack.enter_context(http_store(tmp_path)).server_port))
            url, options = proxy.url, {}
        store = open_store(url, options | {"retries": 1})
        monkeypatch.setattr(Transfer, "clock", lambda transfer: transfer.received * 10)
        proxy.rule = lambda request: "crawl" if kind == "http" or "alt=media" in request.path else None
        with pytest.raises(sk.StoreError, match=r"file crawled: \d+ bytes.*2 attempt"):
            store.read("file")
        monkeypatch.setattr(Transfer, "clock", lambda transfer: transfer.received / 2000)
        proxy.rule = lambda request: "trickle" if kind == "http" or "alt=media" in request.path else None
        before = len(proxy.injected)
        assert store.read("file") == bytes(100_000)  # in 50 s by that clock: slow, but it gets there
        assert len(proxy.injected) == before + 1


@pytest.mark.parametrize("remote", ["http", "s3", "seaweed", "azurite"], indirect=True)
def test_a_file_that_is_replaced_between_two_ranges_is_never_mixed(request, remote, large):
    old, new = os.urandom(MB) * 17, os.urandom(MB) * 17
    if remote.kind == "http":
        writer = open_store(large.with_name("replaced"))
        reader = open_store(f"{remote.proxy.url}/replaced", PATIENT)
    else:
        bucket = request.getfixturevalue(remote.kind)
        writer = open_store(bucket.new_url(), bucket.options)
        reader = open_store(writer.url, remote.options | PATIENT)
    writer.write("file", old)
    replacing = threading.Lock()

    def replace(request):
        if request.is_ranged and request.span[0] and replacing.acquire(blocking=False):
            writer.write("file", new)

    remote.proxy.rule = replace
    assert reader.read("file", len(old)) == new


def test_a_shard_that_is_replaced_between_two_ranges_is_an_error(large, tmp_path):
    folder = shutil.copytree(large, tmp_path / "set")
    other = data.write(tmp_path / "other", range(100, 100 + SAMPLES), size=MB, per_shard=SAMPLES + 1)
    (shard,), (replacement,) = folder.glob("*.mds"), other.glob("*.mds")
    with http_store(folder) as server:
        server.on_get = lambda _, ranged: ranged and replacement.exists() and replacement.replace(shard)
        with pytest.raises(sk.DataError, match="shard.00000"):
            data.stored(server.url, storage_options={"retries": 0})


def test_on_drive_a_large_shard_is_one_request(drive, large):
    store = open_store("gdrive://MyDrive/set", drive.options)
    for path in large.iterdir():
        store.write(path.name, path.read_bytes())
    assert data.stored(store.url, storage_options=drive.options) == list(range(SAMPLES))
    assert drive.count("download") == 2  # with the index


@only_http
def test_a_pause_that_the_server_asks_for_is_kept(remote):
    once(remote, Reply(429, b"", (("Retry-After", "2"),)), lambda request: True)
    began = time.monotonic()
    open_store(remote.url).read("index.json")
    assert time.monotonic() - began >= 2


@pytest.mark.parametrize("remote", ["seaweed"], indirect=True)
def test_on_s3_one_signature_serves_a_shards_ranges_until_it_is_refused(remote, large):
    def calls():
        return [request.headers["amz-sdk-invocation-id"] for request in shard_requests(remote)]

    once(remote, 403)
    assert read(remote, retries=0) == list(range(SAMPLES))
    assert len(calls()) == 5 and len(set(calls())) == 2
    assert covers_once(spans_but_the_struck(remote), size_of(large))


def is_part(request):
    return request.is_upload and ("partNumber=" in request.path or "comp=block&" in request.path)


@pytest.fixture
def gcs_with_parts(gcs):
    with taking_parts(gcs) as bucket:
        yield bucket


@pytest.mark.parametrize(
    "kind", ["seaweed", "azurite", pytest.param("gcs_with_parts", marks=pytest.mark.colab)]
)
@pytest.mark.parametrize("fault", [503, "flip"])
def test_a_large_file_goes_up_in_parts_and_a_broken_one_again_alone(request, kind, fault):
    bucket, together, content = request.getfixturevalue(kind), threading.Barrier(3), os.urandom(MB) * 17

    def rule(request):
        if is_part(request) and not proxy.injected and not together.wait(PATIENCE):
            return fault
        return None

    with proxied(bucket, **PATIENT) as (proxy, options):
        proxy.rule, store = rule, open_store(bucket.new_url(), options)
        store.write("a b/é+100%", content[:5], memoryview(content)[5:])
    assert sum(map(is_part, proxy.requests)) == 4
    assert open_store(store.url, bucket.options).read("a b/é+100%") == content


@pytest.mark.parametrize("kind", ["s3", "gcs_with_parts"])
def test_parts_are_dropped_after_a_failure_and_not_needed_by_every_server(request, kind):
    with proxied(bucket := request.getfixturevalue(kind), retries=0) as (proxy, options):
        store = open_store(bucket.new_url(), options)
        proxy.rule = lambda request: 500 if is_part(request) else None
        with pytest.raises(sk.StoreError, match="HTTP 500"):
            store.write("file", bytes(17 * MB))
        assert proxy.requests[-1].method == "DELETE" and not store.exists("file")
        proxy.rule = lambda request: 405 if "?uploads" in request.path else None
        store.write("file", bytes(17 * MB))
        assert store.stat("file").size == 17 * MB
