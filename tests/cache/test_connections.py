"""How many connections are used and for what, counted at the server."""

import functools
import itertools
import json
import os
import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

import streamkit as sk
from streamkit.stores import open_store
from streamkit.stores.transfer import connections, ledger
from streamkit.stores.transfer.connections import budget_for
from streamkit.stores.transfer.ledger import LedgerRow
from streamkit.stores.transfer.tuning import Round, Tuning
from streamkit.units import MB
from tests.support.children import PATIENCE, PATIENT, Child, wait_until
from tests.support.http_store import http_store
from tests.support.proxy import proxied, proxy_to
from tests.support.reading import flat, ids, in_processes, loaders, size_of, watched, write_numbers
from tests.support.uploads import run

FIRST_FEW = 8  # shards, which are fetched before all others


class Gate:
    """A proxy's rule that holds the requests for shards, or those that `matches`, until they are answered."""

    def __init__(self, matches=lambda request: True):
        self._matches, self._open, self._lock = matches, False, threading.Lock()
        self.held, self.most = [], 0

    def __call__(self, request):
        if not (request.file.startswith("shard") and request.is_download and self._matches(request)):
            return None
        with self._lock:
            if self._open:
                return None
            self.held.append((request, answer := Future()))
            self.most = max(self.most, len(self.held))
        return answer.result(PATIENCE)

    def answer(self, count, fault=None):
        """The oldest."""
        with self._lock:
            for _ in range(count):
                self.held.pop(0)[1].set_result(fault)

    def open(self):
        with self._lock:
            self._open = True
        self.answer(len(self.held))


def usage(url):
    """What each process that has requests for this server shows the others."""
    with connections._lock, closing(LedgerRow(budget_for(open_store(url).server)._server)) as row:
        return [other for other in row.others() if other.active or other.waiting]


def shows(url, active, waiting):
    return [(own.active, own.waiting) for own in usage(url)] == [(active, waiting)]


@contextmanager
def meanwhile(gate, function, *arguments):
    """Gives the future of a call, which has ended once the block has ended and opened the gate."""
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(function, *arguments)
        finally:
            gate.open()


def crowd(size):
    """A rule that holds requests, but for the first few, until `size` of them are under way at once."""
    numbers, full = itertools.count(-FIRST_FEW), threading.Event()

    def rule(request):
        if (number := next(numbers)) == size:
            full.set()
        if number > 0 and not full.wait(PATIENCE):
            rule.came = False
            full.set()

    rule.came = True
    return rule


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def serve(folder, rule=lambda request: None):
            proxy = stack.enter_context(proxy_to(stack.enter_context(http_store(folder)).server_port))
            proxy.rule = rule
            return proxy

        yield serve


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Four shards of 10 MB. No sample is all zeros, which a hole in a file would give with no download."""
    return write_numbers(tmp_path_factory.mktemp("large"), 320, 80, 32_768, first=1)


def settle(capacity, cap=256, rounds=12):
    """The limits that a server gets, if each connection carries 1 and all together `capacity`."""
    tuning, limits = Tuning(), []
    for now in range(1, rounds + 1):
        seconds = tuning.limit / min(tuning.limit, capacity)
        limits.append((tuning := tuning.after(Round(1, seconds, tuning.limit), 1000, cap, now)).limit)
    return limits


def test_the_limit_rises_while_throughput_does():
    assert settle(capacity=10)[:3] == [64, 32, 32]
    assert settle(capacity=100)[:5] == [64, 128, 256, 128, 128]
    assert settle(capacity=1000, cap=40)[-1] == 40
    assert 64 in settle(capacity=10, rounds=70)[3:]  # the link may have become faster


@pytest.mark.parametrize("shuffle", [False, True])
def test_many_small_shards_are_fetched_at_once(numbers, serve, shuffle):
    proxy = serve(numbers(800), rule := crowd(32))
    (loader,) = loaders(proxy.url, 1, 32, shuffle=shuffle, storage_options=PATIENT)
    assert sorted(flat(ids(loader))) == list(range(800)) and rule.came


@pytest.mark.parametrize("status", [429, 503])
def test_fewer_are_used_when_the_server_objects(numbers, serve, status):
    proxy = serve(numbers(480), gate := Gate())
    (loader,) = loaders(proxy.url, 1, 32, storage_options=PATIENT | {"max_connections": FIRST_FEW})
    with meanwhile(gate, ids, loader) as batches:
        for allowed in (8, 4, 2, 1):
            wait_until(
                lambda n=allowed: len(gate.held) == n and shows(proxy.url, n, FIRST_FEW - n),
                f"it does not use {allowed} connections",
            )
            assert loader.stats()["connections"] == allowed
            gate.answer(allowed * (allowed > 1), status)
    assert sorted(flat(batches.result())) == list(range(480))


def test_the_limit_rests_after_a_refusal():
    tuning, last = Tuning().after_refusal(256, now=10), Round(1, 1, 16)
    assert [tuning.after(last, 1000, 256, now).limit for now in (10.5, 11)] == [16, 32]


def test_the_cap_covers_all_ranks_and_caches_and_starves_none(numbers, serve, tmp_path, monkeypatch):
    # A ledger of their own, in which a rank that a busy machine holds up does not pass for a suspended one.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(ledger, "_table", functools.cache(ledger._table.__wrapped__))
    monkeypatch.setattr(ledger, "_STALE_AFTER", PATIENCE)
    proxy = serve(numbers(320), gate := Gate())

    def job(rank):
        options = {"local": tmp_path / str(rank), "storage_options": PATIENT | {"max_connections": 4}}
        return flat(ids(loaders(f"{proxy.url}/?rank={rank}", 1, 8, shuffle=False, **options)[0]))

    def all_want_more():
        return len(gate.held) >= 4 and sum(own.waiting > 0 for own in usage(proxy.url)) == 3

    with Child(job, 0) as first:
        wait_until(lambda: len(gate.held) >= 4, "one rank does not take all the connections")
        with Child(job, 1) as second, Child(job, 2) as third:
            for turn in range(20):
                wait_until(all_want_more, "the ranks do not queue")
                assert turn < 4 or {request.path[-1] for request, _ in gate.held} == {"0", "1", "2"}
                gate.answer(1)
            gate.open()
            assert first.result() == second.result() == third.result() == list(range(320))
    assert gate.most == 4


def test_a_suspended_job_gives_up_its_connections(numbers, serve, tmp_path):
    proxy = serve(numbers(103), lambda request: "stall" if request.file.startswith("shard") else None)

    def epoch(cache):
        options = {"local": tmp_path / cache, "storage_options": PATIENT | {"max_connections": 2}}
        return sorted(flat(ids(loaders(proxy.url, 1, 8, loader={"timeout": PATIENCE}, **options)[0])))

    with Child(epoch, "theirs") as child:
        wait_until(lambda: len(proxy.injected) == 2, "it downloads nothing")
        os.kill(child.pid, signal.SIGSTOP)
        proxy.rule = lambda request: None
        assert epoch("ours") == list(range(103))


@pytest.mark.parametrize("most", [0, -1, 1.5, "many", None])
def test_a_cap_that_is_no_number_is_refused(tmp_path, most):
    with pytest.raises(sk.ConfigError, match="max_connections"):
        open_store(tmp_path, {"max_connections": most})


def test_the_shard_that_is_needed_first_gets_the_connections_first(large, serve):
    proxy = serve(large, gate := Gate(lambda request: request.span[1] > 4 * MB))
    (loader,) = loaders(proxy.url, 1, 8, shuffle=False, storage_options=PATIENT | {"max_connections": 1})
    with meanwhile(gate, ids, loader) as batches:
        wait_until(lambda: gate.held and shows(proxy.url, 1, 7), "the shards' ranges do not queue")
    assert flat(batches.result()) == list(range(1, 321))
    shards = [request.file for request in proxy.requests if request.is_ranged and request.span[1] > 4 * MB]
    assert len(shards) == 8 and shards[1:] == sorted(shards[1:])  # the first finds the connection free


@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (True, 0), (True, 2)])
def test_no_byte_is_fetched_twice(large, serve, tmp_path, shuffle, workers):
    proxy, limit = serve(large), size_of(large)
    with watched(tmp_path) as totals:
        (loader,) = loaders(proxy.url, 1, 8, workers, shuffle=shuffle, local=tmp_path, cache_limit=limit)
        assert sorted(flat(ids(loader))) == list(range(1, 321))
    assert max(totals) <= limit == loader.stats()["bytes_fetched"]
    sizes = [request.span[1] - request.span[0] for request in proxy.requests[1:]]
    assert sum(itertools.takewhile(lambda size: size < 2 * MB, sizes)) > MB  # the first batch came first
    assert_each_byte_came_once(proxy, large)


def assert_each_byte_came_once(proxy, folder):
    for path in folder.glob("*.mds"):
        starts, ends = zip(*sorted(r.span for r in proxy.requests if r.file == path.name), strict=True)
        assert (*starts, path.stat().st_size) == (0, *ends)


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_that_begin_in_the_same_shard_fetch_no_byte_twice(large, serve, shuffle, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    proxy = serve(large)

    def job(rank, barrier):
        loader = loaders(proxy.url, 3, 2, shuffle=shuffle, shuffle_window=1)[rank]
        barrier.wait(PATIENCE)
        assert loader.dataset[100]["id"] == 101
        found = flat(ids(loader))
        barrier.wait(PATIENCE)
        return found

    assert set(flat(in_processes(job, 3))) == set(range(1, 321))
    assert sum(request.span[1] - request.span[0] < MB // 2 for request in proxy.requests if request.span) >= 4
    assert_each_byte_came_once(proxy, large)


def test_a_rank_that_comes_late_waits_for_the_shard_that_is_under_way(
    large, serve, default_cache, monkeypatch
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    proxy = serve(large, gate := Gate(lambda request: request.span[1] - request.span[0] > MB))
    early, late = loaders(proxy.url, 2, 2, shuffle=False, storage_options=PATIENT)
    first = next(batches := iter(early))
    wait_until(lambda: any("00000" in request.file for request, _ in gate.held), "no download begins")
    with meanwhile(gate, ids, late) as theirs:
        wait_until(lambda: len(list(default_cache.glob("*/*.lease"))) == 2, "the other rank does not start")
    assert sorted(flat(ids([first, *batches]) + theirs.result())) == list(range(1, 321))
    assert_each_byte_came_once(proxy, large)


def test_samples_that_were_read_by_number_are_not_fetched_again(large, serve):
    proxy = serve(large)
    for numbers in ([0, 5, 90, 5, 319], [90, 91], range(320)):
        dataset = sk.StreamingDataset(proxy.url)
        assert [dataset[number]["id"] - 1 for number in numbers] == list(numbers)
    assert_each_byte_came_once(proxy, large)


def test_a_sample_that_is_read_by_number_evicts_no_shard_and_yields_to_one(large, serve, tmp_path):
    dataset = sk.StreamingDataset(serve(large).url, local=tmp_path, cache_limit=size_of(large) * 6 // 10)

    def kinds_after(numbers):
        assert [dataset[number]["id"] - 1 for number in numbers] == list(numbers)
        return sorted(path.suffix for path in tmp_path.glob("*/*") if path.suffix in (".part", ".shard"))

    assert kinds_after([*range(20), 100, 200]) == [".part", ".shard"]
    assert kinds_after(range(260, 280)) == [".shard", ".shard"]


def test_a_download_that_was_killed_is_taken_up_where_it_is_sound(large, serve, tmp_path):
    proxy = serve(large)
    list(sk.StreamingDataset(proxy.url, local=tmp_path))
    shard = next(tmp_path.glob("*/*.shard"))
    with shard.rename(shard.with_suffix(".part")).open("r+b") as part:
        part.truncate(9 * MB)
        part.seek(MB)
        part.write(b"damage")
    dataset = sk.StreamingDataset(proxy.url, local=tmp_path)
    assert flat(ids(loader := sk.StreamingDataLoader(dataset, 80))) == list(range(1, 321))
    assert MB < loader.stats()["bytes_fetched"] < 1.5 * MB


def test_the_first_batchs_bytes_do_not_outlast_the_loader(large, serve, tmp_path):
    proxy = serve(
        large, lambda request: "stall" if request.span and request.span[1] - request.span[0] > MB else None
    )
    (loader,) = loaders(proxy.url, 1, 8, local=tmp_path)
    next(iterator := iter(loader))
    wait_until(lambda: proxy.injected, "no download begins")
    loader.close()
    assert iterator and not list(tmp_path.glob("*/*.part"))


@pytest.mark.parametrize("command", ["verify", "mirror"])
def test_the_commands_fetch_ranges_side_by_side(large, serve, tmp_path, command):
    proxy = serve(large, gate := Gate(lambda request: request.span[1] > MB))
    copy = [tmp_path / "copy"] * (command == "mirror")
    with meanwhile(gate, run, command, proxy.url, *copy) as output:
        wait_until(lambda: len(gate.held) > 4, "there are no more requests than shards")
    output.result()


def test_an_upload_reads_a_large_file_in_ranges(s3, tmp_path):
    content = os.urandom(MB) * 18
    open_store(source := s3.new_url(), s3.options).write("0.bin", content)
    with proxied(s3) as (proxy, options):
        sk.convert(source, tmp_path, columns={"data": "{key}.bin"}, storage_options=options, workers=1)
    assert sk.StreamingDataset(tmp_path)[0]["data"] == content
    assert max(request.span[1] - request.span[0] for request in proxy.requests if request.span) <= 8 * MB


@pytest.mark.parametrize(("options", "limit"), [({}, 1), ({"max_connections": 2}, 0)])
def test_the_stats_say_when_the_link_is_the_limit(numbers, serve, options, limit):
    link, gather = threading.Lock(), crowd(options.get("max_connections", 32))

    def one_at_a_time(request):
        gather(request)
        with link:
            time.sleep(0.04)

    url = serve(numbers(800), one_at_a_time).url
    (loader,) = loaders(url, 1, 8, shuffle=False, storage_options=PATIENT | options)
    list(loader)
    stats = loader.stats()
    assert (stats["link_is_limit"], stats.slowest_stage) == (limit, "fetch")
    assert 0 < stats["link_bytes_per_second"] < 4 * size_of(numbers(800)) / 4


def test_the_plan_says_when_the_link_is_the_limit(large, serve):
    url, step = serve(large).url, size_of(large) / 10
    assert "a link under 0.0336 Gbit/s is the limit" in run("plan", url)
    assert "2MB/s is the limit: it feeds only 0.5 steps a second" in run("plan", url, "--link=2MB")
    assert "is enough" in run("plan", url, "--link=1Gbit", "--steps-per-second=20")
    plan = json.loads(run("plan", url, "--link=measure", "--steps-per-second=1e6", "--json"))
    assert plan["link_is_limit"] and plan["link"] > step / PATIENCE
