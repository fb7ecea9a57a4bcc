"""What real stores do and their emulators do not.

A proxy's rule plays each part, as its source describes it.
"""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

import streamkit as sk
from streamkit.stores import open_store
from streamkit.units import MB
from tests.faults import data
from tests.support.http_store import http_store
from tests.support.proxy import Reply, proxied, proxy_to
from tests.support.uploads import run


def test_an_append_to_a_public_bucket_whose_index_is_cached(gcs):
    url = data.write(gcs.new_url(), range(8), storage_options=gcs.options)
    stale = open_store(url, gcs.options).read("index.json")

    def cache(request):
        is_cached = request.is_download and request.file == "index.json" and "generation=" not in request.path
        return Reply(200, stale) if is_cached else None

    with proxied(gcs) as (proxy, options):
        proxy.rule = cache
        for first in (8, 10):
            data.write(url, range(first, first + 2), mode="append", storage_options=options)
    assert len(sk.StreamingDataset(url, storage_options=gcs.options).catalog()) == 12
    indexes = [r.body for r in proxy.requests if r.is_upload and r.file == "index.json"]
    assert len(indexes) == 2 and all(b'"cacheControl": "no-cache"' in body for body in indexes)


def test_a_writer_that_reads_back_a_stale_index_deletes_nothing(s3):
    url = data.write(s3.new_url(), range(8), storage_options=s3.options)
    stale = open_store(url, s3.options).read("index.json")
    with proxied(s3) as (proxy, options):
        proxy.rule = lambda r: Reply(200, stale) if r.is_download and r.file == "index.json" else None
        with pytest.raises(sk.StoreError, match="Another writer"):
            data.write(url, range(8, 10), mode="append", storage_options=options)
    assert len(sk.StreamingDataset(url, storage_options=s3.options).catalog()) == 10


@pytest.mark.parametrize("size", [1000, 17 * MB])
def test_uploads_over_tls_carry_no_checksum_trailer(s3, certificate, size):
    refusal = Reply(400, b"<Error><Code>XAmzContentSHA256Mismatch</Code></Error>")
    with proxied(s3, certificate, retries=0) as (proxy, options):
        proxy.rule = lambda request: refusal if "x-amz-trailer" in request.headers else None
        (store := open_store(s3.new_url(), options)).write("file", bytes(size))
        assert store.read("file", size) == bytes(size)


@pytest.mark.parametrize("kind", ["http", "s3", "gcs", "drive"])
def test_a_certificate_that_is_not_trusted_is_named_at_once(request, certificate, kind, caplog):
    server = request.getfixturevalue(kind)
    port = int(server.api.endpoint.rpartition(":")[2]) if kind == "drive" else server.port
    with proxy_to(port, certificate) as proxy:
        url = {"http": proxy.url, "drive": "gdrive://MyDrive/set"}.get(kind) or server.new_url()
        endpoint = {"http": {}, "drive": {"endpoint": proxy.url}}.get(kind, {"endpoint_url": proxy.url})
        with pytest.raises(sk.StoreError, match="certificate.*not trusted.*self.signed.*SSL_CERT_FILE"):
            open_store(url, server.options | endpoint).read("file")
    assert "Trying again" not in caplog.text


def test_the_authority_that_the_error_advises_is_trusted(s3, certificate, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    with proxy_to(s3.port, certificate) as proxy:
        assert not open_store(s3.new_url(), s3.options | {"endpoint_url": proxy.url}).exists("file")


def test_a_signed_query_is_sent_to_the_letter(http, source):
    with proxy_to(http.port) as proxy:
        proxy.rule = lambda request: None if request.path.endswith("?sig=a%2Fb%3B%7E") else 403
        assert data.stored(f"{proxy.url}/set?sig=a%2Fb%3B%7E") == data.stored(source)


def test_a_token_that_expires_on_a_head_request_is_read_again(s3, tmp_path, monkeypatch):
    def sign_in(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=secret\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    sign_in("expiring")
    with proxy_to(s3.port) as proxy:
        (store := open_store(s3.new_url(), {"endpoint_url": proxy.url})).write("file", b"abc")
        sign_in("renewed")
        proxy.rule = lambda request: Reply(400) if "expiring" in request.headers["authorization"] else None
        assert store.stat("file").size == 3 and proxy.injected


class _Metadata(BaseHTTPRequestHandler):
    """EC2's service for credentials, which is throttled for its first second."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.opens_at = self.server.opens_at or time.monotonic() + 1
        keys = {
            "AccessKeyId": "role",
            "SecretAccessKey": "s",
            "Token": "t",
            "Expiration": "2999-01-01T00:00:00Z",
        }
        body = json.dumps(keys) if self.path.endswith("/role") else "role"
        self.send_response(200 if time.monotonic() > self.server.opens_at else 429)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    do_PUT = do_GET


def test_a_throttled_metadata_service_is_waited_for(s3, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Metadata) as service, proxy_to(s3.port) as proxy:
        service.opens_at = None
        threading.Thread(target=service.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{service.server_port}/")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        assert not open_store(s3.new_url(), {"endpoint_url": proxy.url}).exists("file")
        service.shutdown()
    assert "Credential=role/" in proxy.requests[0].headers["authorization"]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return data.write(tmp_path_factory.mktemp("one-shard"), range(12), size=MB, per_shard=13)


@pytest.mark.parametrize("total", ["{}", "*"])
def test_a_server_that_sends_less_than_a_range_is_asked_for_the_rest(large, total):
    def short(request):
        if not request.span:
            return None
        content, start = (large / unquote(request.file)).read_bytes(), request.span[0]
        end = min(request.span[1], start + MB // 2)
        extent = f"bytes {start}-{end - 1}/{total.format(len(content))}"
        sent.append(end - start)
        return Reply(206, content[start:end], (("Content-Range", extent), ("ETag", '"1"')))

    sent = []
    with http_store(large) as server, proxy_to(server.server_port) as proxy:
        proxy.rule = short
        assert data.stored(proxy.url, storage_options={"retries": 0}) == list(range(12))
    assert sum(sent) == next(large.glob("*.mds")).stat().st_size and not server.shard_bytes


def test_attempts_that_bring_data_do_not_use_up_the_retries(large):
    with http_store(large) as server, proxy_to(server.server_port) as proxy:
        proxy.rule = lambda r: "cut" if r.span and r.span[1] - r.span[0] > MB // 4 else None
        assert data.stored(proxy.url, storage_options={"retries": 1}) == list(range(12))
    assert len(proxy.injected) > 8


def test_mirrors_that_both_cut_their_replies_are_given_up(large):
    with http_store(large) as server, proxy_to(server.server_port) as a, proxy_to(server.server_port) as b:
        a.rule = b.rule = lambda r: "cut" if r.span and r.span[1] - r.span[0] > MB // 4 else None
        with pytest.raises(sk.StoreError, match="Every mirror failed"):
            data.stored([a.url, b.url], storage_options={"retries": 1})


def test_verify_notices_the_shards_of_an_append_whose_index_was_replaced(tmp_path):
    before = (data.write(tmp_path, range(8)) / "index.json").read_bytes()
    catalogs = {path: path.read_bytes() for path in tmp_path.glob("catalog.*")}
    assert "no index lists" not in run("verify", tmp_path)
    data.write(tmp_path, range(8, 10), mode="append")
    for path, content in {tmp_path / "index.json": before, **catalogs}.items():
        path.write_bytes(content)
    assert re.search(r"1 shard\(s\) that no index lists.*run it again", run("verify", tmp_path))


def test_a_writer_that_lost_its_turn_on_a_store_with_no_condition_says_so(drive, monkeypatch):
    url = data.write("gdrive://MyDrive/set", range(8), storage_options=drive.options)
    store = open_store(url, drive.options)
    write = type(store)._write

    def write_late(self, name, parts):
        if name == "index.json":  # a rival takes the marker for a dead writer's
            store.delete(
                next(entry.name for entry in store.entries() if entry.name.startswith(".publishing"))
            )
        write(self, name, parts)

    monkeypatch.setattr(type(store), "_write", write_late)
    with pytest.raises(sk.StoreError, match="may have replaced that writer's.*streamkit verify"):
        data.write(url, range(8, 10), mode="append", storage_options=drive.options)
