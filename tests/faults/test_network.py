"""After a network fault the samples are those of a clean run, or a prompt error names the shard."""

import random
import threading
import time
from collections import Counter

import pytest

import streamkit as sk
from streamkit.stores import open_store
from tests.faults import data
from tests.faults.conftest import SHARDS
from tests.support import programs
from tests.support.proxy import Reply, proxied, proxy_to

PASSING = [429, 500, 503, "reset", "cut", "cut quietly", "flip", "stall", "stall midway"]
IMPATIENT = {"stall_timeout": 0.5}
EXPIRED = b"<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>"


def first_times(faults, matches):
    """A rule that gives each file's first requests these faults, in turn."""
    seen = Counter()

    def rule(request):
        if not matches(request):
            return None
        seen[request.file] += 1
        return next(iter(faults[seen[request.file] - 1 :]), None)

    return rule


def timeout_for(fault):
    return IMPATIENT if "stall" in str(fault) else {}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_round_trip(any_bucket, compression):
    url, options = any_bucket.new_url(), {"storage_options": any_bucket.options}
    data.write(url, range(20), compression=compression, **options)
    data.write(url, range(20, 30), mode="append", **options)
    assert data.stored(url, workers=2, **options) == list(range(30))
    data.write(url, range(5, 9), mode="overwrite", **options)
    assert data.stored(url, **options) == [5, 6, 7, 8]
    with pytest.raises(sk.NotFoundError, match="no index.json"):
        data.stored(f"{url}/nothing", **options)


@pytest.mark.parametrize("fault", PASSING)
def test_a_fault_on_every_file_passes(remote, expected, fault):
    remote.proxy.rule = first_times([fault], lambda request: request.is_download)
    assert remote.epoch(**timeout_for(fault)) == expected
    assert len(remote.proxy.injected) == SHARDS + 1


@pytest.mark.parametrize("fault", [503, "reset", "cut", "flip", "stall midway", 404, 403])
def test_a_lasting_fault_names_the_shard_and_a_later_try_goes_on(remote, expected, fault):
    remote.proxy.rule = lambda request: fault if request.file.startswith("shard.00003") else None
    # With one retry, the sound files need room for a busy machine.
    options = remote.options | {"retries": 1} | ({"stall_timeout": 1.5} if fault == "stall midway" else {})
    loader, batches = data.loader_of(remote.url, storage_options=options), []
    cause = {
        503: "HTTP 503.*`retries`",
        "flip": "damaged.*`streamkit verify`",
        "stall midway": "(stalled|[Tt]imeout).*`stall_timeout`",
        404: "does not exist.*restore the shard",
        403: "refused.*credentials",
    }.get(fault, "Could not reach.*Check the network")
    with pytest.raises(
        sk.StreamkitError, match=f"shard.00003.*{cause}|{cause.replace('.*', '.*shard.00003.*')}"
    ):
        batches.extend(map(data.numbers_in, loader))
    remote.proxy.rule = lambda request: None
    batches.extend(map(data.numbers_in, loader))
    assert batches == expected


@pytest.mark.timeout(900 if data.SOAK else 180)
def test_a_storm_of_faults(remote, source):
    for seed in range(20 if data.SOAK else 1):

        def storm(request, seen=Counter(), seed=seed):  # noqa: B006
            seen[key := (request.method, request.file)] += 1
            chance = random.Random(f"{seed} {key} {seen[key]}")
            return chance.choice(PASSING[:-2]) if seen[key] < 3 and chance.random() < 0.7 else None

        remote.proxy.rule = storm
        options = {"shuffle_seed": seed, "cache_limit": "60KB", "workers": 2}
        assert data.epoch(remote.url, storage_options=remote.options, **options) == data.epoch(
            source, **options
        )
    assert len({fault for fault, _ in remote.proxy.injected}) >= 3


def test_a_slow_download_is_not_a_stall(remote, expected):
    """A trickle takes twice the timeout. Taken for a stall, it would fail every attempt.

    A pause of this machine is a real stall, but costs only the attempt that it falls in.
    """
    remote.proxy.rule = lambda request: "trickle" if request.file.startswith("shard.00001") else None
    assert remote.epoch(**IMPATIENT) == expected


@pytest.mark.parametrize("remote", ["gcs", "s3"], indirect=True)
def test_a_slow_source_file_is_not_a_stall(remote, source):
    (shard,) = source.glob("shard.00001.*")
    remote.proxy.rule = lambda request: "trickle"
    store = open_store(remote.url, remote.options | IMPATIENT)
    assert store.read(shard.name) == shard.read_bytes()


@pytest.mark.parametrize(
    "seconds", [1, pytest.param(60, marks=[data.soak_only, pytest.mark.timeout(300)])], ids="{} s".format
)
def test_an_outage_is_ridden_out_with_default_settings(remote, expected, seconds):
    end = []

    def outage(request):
        if not end and request.file.startswith("shard.00002"):
            end.append(time.monotonic() + seconds)
        return "reset" if end and time.monotonic() < end[0] else None

    remote.proxy.rule = outage
    assert remote.epoch() == expected
    assert 0 < len(remote.proxy.injected) < 300  # it backs off


def test_a_server_that_is_killed_and_started_again(tmp_path):
    source = data.write(tmp_path / "set", range(200))
    with programs.nginx_server(tmp_path) as server:
        batches = iter(data.loader_of(f"{server.root}/set", cache_limit="80KB"))
        seen = [data.numbers_in(next(batches))]
    reader = threading.Thread(target=lambda: seen.extend(map(data.numbers_in, batches)), daemon=True)
    reader.start()
    reader.join(0.5)
    assert reader.is_alive()
    with programs.nginx_server(tmp_path, port=server.port):
        reader.join()
    assert seen == data.epoch(source)


@pytest.mark.parametrize("directives", ["max_ranges 0;", "gzip on; gzip_types *;", "keepalive_requests 1;"])
def test_web_servers_differ(tmp_path, directives):
    source = data.write(tmp_path / "set", range(600), size=20_000, per_shard=200)
    with programs.nginx_server(tmp_path, directives) as server:
        sample = sk.StreamingDataset(f"{server.root}/set")[250]
        assert (sample["n"], sample["x"].tobytes()) == (250, data.payload(250, 20_000).tobytes())
        assert data.epoch(f"{server.root}/set", batch_size=2) == data.epoch(source, batch_size=2)


@pytest.mark.parametrize("fault", [None, "ignore range", "flip", "cut quietly", "reset", "stall midway", 416])
def test_a_fault_in_a_range_read_falls_back_on_the_shard(http, source, fault):
    """Shards must be large for ranges to be worth it."""
    large = source.with_name("large")
    if not large.exists():
        data.write(large, range(600), size=20_000, per_shard=200)
    with proxy_to(http.port) as proxy:
        # Past the header, so that the fault hits a sample too.
        proxy.rule = lambda request: fault if request.headers.get("range", "=0-").count("=0-") == 0 else None
        options = {"storage_options": timeout_for(fault), "batch_size": 2}
        assert data.epoch(f"{proxy.url}/large", **options) == data.epoch(large, batch_size=2)
        assert any(request.is_ranged for request in proxy.requests)
        assert bool(proxy.injected) == bool(fault)


@pytest.mark.parametrize("remote", ["s3"], indirect=True)
@pytest.mark.parametrize("renewed", [True, False])
def test_credentials_that_expire_during_a_run(remote, expected, renewed, tmp_path, monkeypatch):
    def sign_in(key):
        (tmp_path / "keys").write_text(f"[run]\naws_access_key_id={key}\naws_secret_access_key=secret\n")

    sign_in("OLDKEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    options = {name: value for name, value in remote.options.items() if name not in ("key", "secret")}
    options["profile"] = "run"
    loader = data.loader_of(remote.url, storage_options=options)
    remote.proxy.rule = lambda request: (
        Reply(400, EXPIRED) if "OLDKEY" in request.headers["authorization"] else None
    )
    if not renewed:
        with pytest.raises(sk.StoreError, match="shard.*expired.*aws configure"):
            list(loader)
    sign_in("NEWKEY")
    assert list(map(data.numbers_in, loader)) == expected
    assert remote.proxy.injected


@pytest.mark.parametrize("remote", ["http", "gcs", "seaweed", "azurite"], indirect=True)
def test_a_token_that_stays_expired(remote):
    remote.proxy.rule = lambda request: 401 if request.file.startswith("shard") else None
    with pytest.raises(sk.StoreError, match="shard.*refused.*credentials are missing, expired"):
        remote.epoch()


def test_a_wrong_secret_is_not_mistaken_for_a_missing_dataset(seaweed):
    url = data.write(seaweed.new_url(), range(3), storage_options=seaweed.options)
    with pytest.raises(sk.StoreError, match="index.json was refused.*`key` and `secret`"):
        sk.StreamingDataset(url, storage_options=seaweed.options | {"secret": "not-the-secret"})


@pytest.mark.parametrize("fault", [429, 503, "reset", "lose reply", "flip", "stall"])
def test_a_fault_on_every_upload_passes(any_bucket, fault):
    url = any_bucket.new_url()
    with proxied(any_bucket, **timeout_for(fault)) as (proxy, options):
        proxy.rule = first_times([fault], lambda request: request.is_upload and request.file)
        data.write(url, range(16), storage_options=options)
    assert len(proxy.injected) == 3
    assert data.stored(url, storage_options=any_bucket.options) == list(range(16))


def test_an_outage_is_not_mistaken_for_an_empty_destination(any_bucket):
    url = data.write(any_bucket.new_url(), range(3), storage_options=any_bucket.options)
    with proxied(any_bucket, retries=0) as (proxy, options):
        proxy.rule = lambda request: None if request.is_upload else 500
        with pytest.raises(sk.StoreError, match="HTTP 500"):
            data.write(url, [7], storage_options=options)
    assert data.stored(url, storage_options=any_bucket.options) == [0, 1, 2]
