import functools
import gc
import multiprocessing.resource_tracker
import os
import signal
import sys

from tests.support.loopback import confine

confine()
# A shell starts background jobs with Ctrl-C ignored, which the processes that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# torch's idle threads would spin, and starve the other tests' processes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests.support import servers  # noqa: E402
from tests.support.drive import drive_server  # noqa: E402
from tests.support.extras import need_frameworks, need_module  # noqa: E402
from tests.support.warm import warm_python  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported modules are most of the heap, and hardly any is garbage.

    So it is searched once, when they are all in. Collections in the tests, and in their forks, skip them.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("frameworks"):
        need_frameworks()


@pytest.fixture(autouse=True)
def default_cache(tmp_path, monkeypatch):
    """Keeps every test out of the user's own cache."""
    monkeypatch.setenv("STREAMKIT_CACHE", str(tmp_path / "default-cache"))
    return tmp_path / "default-cache"


@pytest.fixture
def warm_spawn():
    """Spawned processes still inherit nothing from the test, but need not import torch."""
    if os.name == "posix":
        multiprocessing.resource_tracker.ensure_running()  # it outlives the test
    multiprocessing.set_executable(warm_python())
    yield
    multiprocessing.set_executable(sys.executable)


@pytest.fixture(scope="session")
def gcs():
    with servers.gcs_server() as bucket:
        yield bucket


@pytest.fixture(scope="session")
def s3():
    need_module("s3fs")
    need_module("moto")
    with servers.s3_server() as bucket:
        yield bucket


@pytest.fixture(params=["gcs", "s3"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def drive(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))  # where processes share the quota
    monkeypatch.setenv("no_proxy", "127.0.0.1")  # or `requests` searches the environment for each request
    with drive_server() as server:
        yield server


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    """`numbers(count, ...)` is the folder of such a dataset. Tests must not change it."""
    from tests.support.reading import write_numbers

    @functools.cache
    def build(count, per_shard=8, width=256, first=0):
        return write_numbers(tmp_path_factory.mktemp("numbers"), count, per_shard, width, first)

    return build
