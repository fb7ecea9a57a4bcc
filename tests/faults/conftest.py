import contextlib
from typing import NamedTuple

import pytest

from tests.faults import data
from tests.support import programs
from tests.support.http_store import http_store
from tests.support.proxy import Proxy, proxied, proxy_to, self_signed
from tests.support.servers import Bucket

SHARDS = 6
BUCKETS = ["gcs", "s3", "seaweed", "azurite"]


class Remote(NamedTuple):
    """A dataset on a real server, behind a proxy that injects faults."""

    kind: str
    url: str
    options: dict
    proxy: Proxy

    def epoch(self, workers=0, **options):
        return data.epoch(self.url, workers=workers, storage_options=self.options | options)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return data.write(tmp_path_factory.mktemp("served") / "set", range(SHARDS * data.PER_SHARD))


@pytest.fixture(scope="session")
def expected(source):
    """The batches of a run without faults."""
    return data.epoch(source)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """More shards than `source`, for tests of the cache."""
    return data.write(tmp_path_factory.mktemp("longer"), range(320))


@pytest.fixture
def server(folder):
    with http_store(folder) as server:
        yield server


@pytest.fixture(scope="session")
def seaweed():
    with programs.seaweed_server() as bucket:
        yield bucket


@pytest.fixture(scope="session")
def azurite():
    with programs.azurite_server() as bucket:
        yield bucket


@pytest.fixture(scope="session")
def nginx(source):
    with programs.nginx_server(source.parent) as server:
        yield server


@pytest.fixture(scope="session")
def http(source):
    with http_store(source.parent) as server:
        yield Bucket(server.url, {}, server.server_port, None)


@pytest.fixture(params=BUCKETS)
def any_bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def uploaded():
    return {}


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"))


@pytest.fixture(params=["http", "nginx", *BUCKETS])
def remote(request, uploaded):
    kind, server = request.param, request.getfixturevalue(request.param)
    tls = request.getfixturevalue("certificate") if kind == "s3" else None  # SeaweedFS stands for plain HTTP
    with contextlib.ExitStack() as stack:
        if kind in BUCKETS:
            if kind not in uploaded:
                numbers = range(SHARDS * data.PER_SHARD)
                uploaded[kind] = data.write(server.new_url(), numbers, storage_options=server.options)
            proxy, options = stack.enter_context(proxied(server, tls))
            yield Remote(kind, uploaded[kind], options, proxy)
        else:
            proxy = stack.enter_context(proxy_to(server.port))
            yield Remote(kind, f"{proxy.url}/set", {}, proxy)
