"""What the real services do by their own documents, and what mosaicml-streaming's users have set."""

import gzip
import os
import re
import time
from email.utils import formatdate
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest

import streamkit as sk
from streamkit.stores import open_store
from tests.faults import data
from tests.support import programs
from tests.support.drive import faults as drive_faults
from tests.support.extras import need_module
from tests.support.proxy import Reply, proxied, proxy_to
from tests.support.reading import write_foreign
from tests.support.servers import BUCKET, free_port

DENIED = {
    "s3": Reply(403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"),
    "gs": Reply(403, b'{"error": {"code": 403, "message": "Permission denied (or it may not exist)."}}'),
}


def upload(source, dest, options, **arguments):
    sk.convert(source, dest, storage_options=options, workers=1, progress=False, **arguments)


def test_files_in_a_bucket_are_uploaded_to_it(any_bucket):
    """An upload reads whole files into memory, which some versions of s3fs do with other arguments."""
    source, dest = open_store(any_bucket.new_url(), any_bucket.options), any_bucket.new_url()
    for n in range(4):
        source.write(f"{n}.txt", b"note %d" % n)
    upload(source.url, dest, any_bucket.options)
    samples = sk.StreamingDataset(dest, storage_options=any_bucket.options)
    assert sorted(sample["data"] for sample in samples) == [f"note {n}" for n in range(4)]


@pytest.fixture
def unlistable(bucket):
    """An account that may get and put but not list, and so is not told that a key is missing."""
    everything, denied = open_store(bucket.root, bucket.options), DENIED[bucket.root[:2]]

    def rule(request):
        key = re.search(f"/{BUCKET}(?:/o)?/?([^?]*)", unquote(request.path))[1]
        return denied if request.method in ("GET", "HEAD") and not everything.exists(key) else None

    with proxied(bucket) as (proxy, options):
        proxy.rule = rule
        yield SimpleNamespace(options=options, proxy=proxy)


def test_a_bucket_that_cannot_be_listed_is_written_and_read(bucket, unlistable):
    url = bucket.new_url()
    data.write(f"{url}/train", range(10), storage_options=unlistable.options)
    data.write(f"{url}/train", range(10, 12), mode="append", storage_options=unlistable.options)
    assert data.stored(url, split="train", storage_options=unlistable.options) == list(range(12))
    with pytest.raises(sk.ConfigError, match="already holds a dataset"):
        data.write(f"{url}/train", [0], storage_options=unlistable.options)
    with pytest.raises(sk.NotFoundError, match="holds train"):
        sk.StreamingDataset(url, storage_options=unlistable.options)
    with pytest.raises(sk.NotFoundError, match="no such file, or it may not be read.*val/index.json.*creden"):
        sk.StreamingDataset(url, split="val", storage_options=unlistable.options)


def test_an_upload_to_a_bucket_that_cannot_be_listed_resumes_and_leaves_no_journal(bucket, unlistable):
    url, parts = bucket.new_url(), {"shard_size": "1KB"}
    samples = [{"n": n, "x": data.payload(n, 300)} for n in range(9)]
    upload(samples, url, unlistable.options, part="1/2", **parts)
    listed = open_store(url, bucket.options)
    begun = {entry.name for entry in listed.entries(recursive=False) if entry.name.endswith(".mds")}
    unlistable.proxy.requests.clear()
    upload(samples, url, unlistable.options, **parts)
    uploads = [request for request in unlistable.proxy.requests if request.is_upload]
    sent = {
        r.file for r in uploads if b".upload" not in r.path.encode() + r.body[:400]
    }  # receipts name shards
    assert begun and not begun & sent and any(name.endswith(".mds") for name in sent)
    assert sorted(data.stored(url, storage_options=unlistable.options)) == list(range(9))
    assert not list(listed.child(".upload").entries())


def test_the_datamodule_finds_its_splits_in_a_bucket_that_cannot_be_listed(bucket, unlistable):
    need_module("pytorch_lightning")
    from streamkit.lightning import StreamingDataModule

    url = bucket.new_url()
    data.write(f"{url}/validation", range(4), storage_options=bucket.options)
    loader = StreamingDataModule(
        url, batch_size=4, num_workers=0, storage_options=unlistable.options
    ).val_dataloader()
    assert [data.numbers_in(batch) for batch in loader] == [[0, 1, 2, 3]]


def test_a_web_server_that_forbids_what_is_missing_still_shows_its_splits(tmp_path):
    data.write(tmp_path / "set/train", range(4))
    with programs.nginx_server(tmp_path, "try_files $uri =403;") as server:
        with pytest.raises(sk.NotFoundError, match="holds train"):
            sk.StreamingDataset(f"{server.root}/set")
        assert data.stored(f"{server.root}/set", split="train") == [0, 1, 2, 3]


def test_a_forbidden_index_in_a_bucket_that_lists_it_is_not_written_over(bucket):
    url = data.write(bucket.new_url(), range(3), storage_options=bucket.options)
    with proxied(bucket) as (proxy, options):
        proxy.rule = lambda request: (
            DENIED[url[:2]] if request.file and "prefix=" not in request.path else None
        )
        with pytest.raises(sk.StoreError, match="^Access to .*index.json was refused"):
            data.write(url, [7], storage_options=options)
    assert not any(request.is_upload for request in proxy.requests)


def test_a_wrong_secret_does_not_make_a_file_seem_missing(seaweed):
    with pytest.raises(sk.StoreError, match="^Access to .* was refused"):
        open_store(seaweed.new_url(), seaweed.options | {"secret": "not-the-secret"}).exists("last.ckpt")


@pytest.mark.colab
def test_an_outage_of_the_sign_in_service_is_retried_but_a_revoked_token_is_not(gcs, drive):
    open_store(url := gcs.new_url(), gcs.options).write("x", b"x")
    outage = drive.inject(drive_faults.refuse(503, "backendError"), "token", times=np.inf)
    options = gcs.options | {"token": drive.user(), "retries": 0}
    with pytest.raises(sk.StoreError, match="sign-in service failed.*Gave up after 1 attempt"):
        open_store(url, options).read("x")
    outage.fault = drive_faults.refuse(400, "invalid_grant")
    with pytest.raises(sk.StoreError, match="refused.*gcloud auth"):
        open_store(url, options).read("x")
    drive.rules.clear()
    assert open_store(url, options).read("x") == b"x"


@pytest.fixture(params=["gcs", "s3", "azurite", "nginx"])
def gzipped(request, tmp_path):
    """`gzipped(folder)` stores its files with `Content-Encoding: gzip`, and gives a URL and options."""

    def packed(folder):
        return {str(path.relative_to(folder)): gzip.compress(path.read_bytes()) for path in folder.iterdir()}

    if request.param == "nginx":
        (served := tmp_path / "served").mkdir()

        def serve(folder):
            for name, content in packed(folder).items():
                (served / f"{name}.gz").write_bytes(content)
            return server.root, {}

        with programs.nginx_server(served, "gzip_static always;") as server:
            yield serve
        return
    bucket, stored = request.getfixturevalue(request.param), {}
    driver, label = {
        "gcs": ("gcsfs.core.GCSFileSystem", {"fixed_key_metadata": {"content_encoding": "gzip"}}),
        "s3": ("s3fs.S3FileSystem", {"ContentEncoding": "gzip"}),
        "azurite": ("adlfs.AzureBlobFileSystem", {}),
    }[request.param]
    module, _, name = driver.rpartition(".")
    fs = getattr(need_module(module), name)(skip_instance_cache=True, **bucket.options)
    if request.param == "azurite":
        label = {
            "content_settings": need_module("azure.storage.blob").ContentSettings(content_encoding="gzip")
        }

    def store(folder):
        url = bucket.new_url()
        stored.update(packed(folder))
        for name, content in stored.items():
            fs.pipe_file(f"{url.partition('://')[2]}/{name}", content, **label)
        return url, options

    def transcode(request):
        """Cloud Storage ignores `Range` for such an object, and unpacks it unless told that it need not."""
        content = stored.get(unquote(request.path).partition("?")[0].rpartition("/")[2])
        if not content or "alt=media" not in request.path:
            return None
        if "gzip" in request.headers.get("accept-encoding", ""):
            return Reply(200, content, (("Content-Encoding", "gzip"),))
        return Reply(200, gzip.decompress(content))

    with proxied(bucket) as (proxy, options):
        proxy.rule = transcode
        yield store


@pytest.mark.parametrize("hashed", [True, False])
def test_a_dataset_that_is_stored_gzipped_is_read(gzipped, tmp_path, hashed):
    folder = tmp_path / "set"
    data.write(folder, range(60), size=20_000, per_shard=30) if hashed else write_foreign(folder, 40)
    url, options = gzipped(folder)
    local, remote = sk.StreamingDataset(folder), sk.StreamingDataset(url, storage_options=options)
    np.testing.assert_equal(remote[35], local[35])
    np.testing.assert_equal(list(remote), list(local))
    name, content = next((path.name, path.read_bytes()) for path in folder.glob("*.mds"))
    for start in (0, 50, len(content) - 10):
        assert open_store(url, options).read_range(name, start, start + 10) == content[start : start + 10]


@pytest.mark.parametrize("gzipped", ["gcs", "s3", "azurite"], indirect=True)
def test_source_files_that_are_stored_gzipped_are_uploaded(gzipped, src, out):
    src.mkdir()
    for n in range(4):
        (src / f"{n}.txt").write_text(f"note {n}")
        np.save(src / f"{n}.npy", np.full(500, n))
    url, options = gzipped(src)
    upload(url, out, options)
    found = sorted((sample["txt"], sample["npy"].sum()) for sample in sk.StreamingDataset(out))
    assert found == [(f"note {n}", 500 * n) for n in range(4)]


@pytest.mark.parametrize("gzipped", ["gcs"], indirect=True)
def test_a_gzipped_file_that_must_be_read_in_parts_is_refused_with_the_cause(gzipped, src, out):
    src.mkdir()
    np.save(src / "x.npy", np.arange(600).reshape(200, 3))
    url, options = gzipped(src)
    with pytest.raises(sk.StreamkitError, match="x.npy.*cannot be read in parts.*Content-Encoding"):
        upload(url, out, options, rows=True)


@pytest.fixture
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.colab
@pytest.mark.usefixtures("no_proxies")
@pytest.mark.parametrize("scheme", ["gs", "http", "hf"])
def test_the_proxy_in_the_environment_is_used_unless_the_host_is_exempt(monkeypatch, scheme):
    endpoint = f"http://127.0.0.1:{free_port()}"  # nothing listens there
    url = {"gs": "gs://bkt/data", "http": endpoint, "hf": "hf://datasets/lab/set"}[scheme]
    gcs = {"token": "anon", "project": "test", "endpoint_url": endpoint}
    store = open_store(url, {"gs": gcs, "hf": {"endpoint": endpoint, "token": False}, "retries": 0})
    with proxy_to(None) as proxy:
        proxy.rule = lambda request: Reply(200, b"through the proxy")
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert store.read("file") == b"through the proxy"
        assert proxy.requests[0].path.startswith(endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with pytest.raises(sk.StoreError, match="Could not reach"):
            store.read("file")


@pytest.mark.parametrize("remote", ["http", "s3", "azurite"], indirect=True)
@pytest.mark.parametrize("form", ["seconds", "date"])
def test_a_pause_lasts_as_long_as_the_server_asks(remote, form):
    times = []

    def rule(request):
        times.append(time.time())
        after = "1" if form == "seconds" else formatdate(times[0] + 2, usegmt=True)
        return Reply(429, b"", (("Retry-After", after),)) if len(times) == 1 else None

    remote.proxy.rule = rule
    assert open_store(remote.url, remote.options).read("index.json")
    assert times[1] - times[0] >= 0.99


def test_last_modified_tells_whether_a_cached_shard_without_a_hash_is_current(tmp_path):
    def epoch():
        proxy.requests.clear()
        ids = [sample["id"] for sample in sk.StreamingDataset(f"{proxy.url}/set")]
        return ids, sum(request.is_download and request.file != "index.json" for request in proxy.requests)

    for path in write_foreign(tmp_path / "set", 40).iterdir():
        os.utime(path, (1e9, 1e9))
    with programs.nginx_server(tmp_path, "etag off;") as server, proxy_to(server.port) as proxy:
        ids, downloads = epoch()
        assert downloads > 0 and epoch() == (ids, 0)
        write_foreign(tmp_path / "set", 40, offset=1000)
        assert epoch()[0] == list(range(1000, 1040))


@pytest.mark.parametrize(("variable", "anonymous"), [(None, False), ("true", True)])
def test_azure_looks_for_a_sign_in_unless_told_not_to(monkeypatch, variable, anonymous):
    need_module("adlfs")
    monkeypatch.setenv("AZURE_STORAGE_ANON", variable) if variable else None
    # Building the client contacts nobody. A real sign-in would.
    client = open_store("az://container/x", {"account_name": f"anonymous{anonymous}".lower()})._fs
    assert (client.credential is None) == anonymous


@pytest.mark.parametrize(
    ("url", "account"),
    [
        ("azure://container/set", "lab"),
        ("azure://lab/container/set", "lab"),
        ("azure://other.blob.core.windows.net/container/set", "other"),
        ("azure-dl://container/set", "lab"),
    ],
)
def test_mosaics_azure_urls_and_variables_name_the_account(monkeypatch, url, account):
    need_module("adlfs")
    monkeypatch.setenv("AZURE_ACCOUNT_NAME", "lab")
    monkeypatch.setenv("AZURE_ACCOUNT_ACCESS_KEY", "a2V5")
    store = open_store(url)
    assert store._fs.service_client.url == f"https://{account}.blob.core.windows.net/"
    assert store._fs.service_client.credential.account_key == "a2V5"
    assert store._path("x") == "container/set/x"


def test_what_mosaic_writes_to_under_one_azure_url_it_reads_under_another(azurite):
    place = azurite.new_url().removeprefix("az://")
    data.write(f"azure://{place}", range(10), storage_options=azurite.options)
    url = f"azure://acct.blob.core.windows.net/{place}"
    assert data.stored(url, storage_options={"azure": azurite.options}) == list(range(10))


def test_mosaics_s3_variables_are_read_and_an_option_wins(s3, monkeypatch):
    keys = {name: s3.options[name] for name in ("key", "secret")}
    with proxy_to(s3.port) as proxy:
        monkeypatch.setenv("S3_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("S3_CANNED_ACL", "bucket-owner-full-control")
        monkeypatch.setenv("MOSAICML_STREAMING_AWS_REQUESTER_PAYS", f"other, {BUCKET}")
        (store := open_store(s3.new_url(), keys)).write("x", b"x")
        assert store.read("x") == b"x"
        put, *reads = proxy.requests
        assert put.headers["x-amz-acl"] == "bucket-owner-full-control"
        assert {request.headers.get("x-amz-request-payer") for request in reads} == {"requester"}
        for endpoint in (s3.options, keys | {"client_kwargs": {"endpoint_url": s3.options["endpoint_url"]}}):
            assert open_store(store.url, endpoint).read("x") == b"x"
        assert proxy.requests == [put, *reads]


def test_hmac_keys_reach_cloud_storage_through_its_s3_interface(seaweed, gcs, monkeypatch):
    monkeypatch.setenv("GCS_KEY", seaweed.options["key"])
    monkeypatch.setenv("GCS_SECRET", seaweed.options["secret"])
    url = seaweed.new_url().replace("s3://", "gs://")
    with proxy_to(seaweed.port) as proxy:
        options = {"storage_options": {"endpoint_url": proxy.url}}
        assert data.stored(data.write(url, range(10), **options), **options) == list(range(10))
    assert not any("checksum" in str(request.headers) for request in proxy.requests if request.is_upload)
    assert not open_store(url, gcs.options).exists("index.json")  # with a `token`, gcsfs is used
