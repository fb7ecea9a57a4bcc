"""A node downloads little more than it reads, counted at the server."""

import json
import os
import random
import re
import shutil
import signal
import threading
from contextlib import closing, suppress

import numpy as np
import pytest

import streamkit as sk
from tests.support.children import PATIENCE, Child, wait_until
from tests.support.http_store import http_store
from tests.support.proxy import proxy_to
from tests.support.reading import (
    flat,
    ids,
    in_processes,
    loaders,
    shard_infos,
    size_of,
    watched,
    write_numbers,
)
from tests.support.uploads import run

COUNT, WIDTH = 2048, 16_384
SAMPLE = 4 * WIDTH


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """64 shards of 32 samples of 64KB."""
    return write_numbers(tmp_path_factory.mktemp("partial"), COUNT, 32, WIDTH)


@pytest.fixture
def server(data):
    with http_store(data) as server:
        yield server


def epoch(dataset, batch_size=8, **options):
    with closing(sk.StreamingDataLoader(dataset, batch_size, **options)) as loader:
        loader.prefetch_next_epoch = False
        return flat(ids(loader))


def opened(url, **options):
    return sk.StreamingDataset(url, **{"shuffle_window": 4} | options)


def every_fiftieth(dataset):
    return dataset.filter(lambda row: row["id"] % 50 == 0)


@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (True, 0), (True, 2)])
def test_a_narrow_filter_costs_its_samples_once(server, data, shuffle, workers):
    options = {"shuffle": shuffle, "transform": dict if workers else None}
    view = every_fiftieth(opened(server.url, **options))
    assert epoch(view, num_workers=workers) == epoch(every_fiftieth(opened(data, **options)))
    assert (sent := server.shard_bytes) <= 1.1 * view.size * SAMPLE
    epoch(view)
    assert server.shard_bytes == sent


def test_a_narrow_view_needs_room_for_its_samples_alone(server, tmp_path):
    view = every_fiftieth(sk.StreamingDataset(server.url, shuffle=True, local=tmp_path))
    view = view.with_options(cache_limit="8MB")
    with watched(tmp_path) as totals:
        assert sorted(epoch(view)) == list(range(0, COUNT, 50))
    assert server.shard_bytes <= 1.1 * view.size * SAMPLE and max(totals) <= 8 << 20


def test_a_whole_shard_is_completed_from_its_extract(server, data):
    dataset = opened(server.url)
    epoch(dataset.filter(lambda row: row["id"] % 32 < 16))
    assert epoch(dataset) == list(range(COUNT)) and server.shard_bytes <= 1.02 * size_of(data)


@pytest.mark.parametrize("share", [0.15, 0.3])
def test_validation_stays_cached_while_training_goes_through_the_rest(server, data, tmp_path, share):
    limit = int(size_of(data) * share)
    train, val = opened(server.url, local=tmp_path, cache_limit=limit).random_split([0.99, 0.01])
    costs = []
    with watched(tmp_path) as totals:
        for _ in range(2):
            epoch(train, 32, shuffle=True)
            before = server.shard_bytes
            assert len(epoch(val)) == val.size
            costs.append(server.shard_bytes - before)
    assert 0 < costs[0] <= 1.25 * val.size * SAMPLE and costs[1] == 0 and max(totals) <= limit


@pytest.mark.parametrize(
    ("shuffle", "nodes", "batch_size"), [(False, 8, 4), (False, 3, 7), (True, 8, 4), (True, 16, 4)]
)
def test_each_node_downloads_its_own_samples(server, tmp_path, shuffle, nodes, batch_size):
    seen = []
    for rank in range(nodes):
        options = {"world": sk.World(rank, nodes), "local": tmp_path / str(rank), "shuffle": shuffle}
        seen += epoch(opened(server.url, **options), batch_size)
    assert sorted(seen) == list(range(COUNT)) and server.shard_bytes <= 1.1 * COUNT * SAMPLE


@pytest.mark.parametrize("weights", [[0.7, 0.3], [0.05] * 20])
def test_the_nodes_of_a_mix_download_their_own_samples(tmp_path, weights):
    each = 1280 // len(weights)
    for number in range(len(weights)):
        write_numbers(tmp_path / "data" / str(number), each, 16, WIDTH, first=number * each)
    with http_store(tmp_path / "data") as server:
        streams = [sk.Stream(f"{server.url}/{n}", proportion=weight) for n, weight in enumerate(weights)]
        for rank in (0, 5):
            before, world = server.shard_bytes, sk.World(rank, 8)
            mix = sk.StreamingDataset(streams=streams, shuffle=True, world=world, local=tmp_path / str(rank))
            used = len(set(epoch(mix, 3))) * SAMPLE
            assert used <= server.shard_bytes - before <= 1.25 * used


def test_a_node_of_several_ranks_takes_whole_shards(server, data, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    for rank in range(4):
        epoch(opened(server.url, world=sk.World(rank, 4)), 4)
    assert server.shard_bytes == size_of(data) and len(server.sent) < 64 + 40


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_long_epoch_downloads_no_shard_that_the_node_does_not_read(tmp_path, compression):
    rows = np.arange(300_000)
    np.save(tmp_path / "n.npy", rows)
    options = {"shard_size": "32KB", "shuffle": False, "compression": compression, "rows": True}
    sk.convert(tmp_path / "n.npy", tmp_path / "set", workers=1, progress=False, **options)
    with http_store(tmp_path / "set") as server:
        dataset = sk.StreamingDataset(server.url, world=sk.World(3, 16))
        with closing(sk.StreamingDataLoader(dataset, 4096)) as loader:
            loader.prefetch_next_epoch = False
            read = [int(key.rpartition("/")[2]) for batch in loader for key in batch["key"]]
    ends = np.cumsum(dataset.samples_per_shard)
    names = [info.stored.name for info in shard_infos(tmp_path / "set")]
    fetched = {names.index(sent.name) for sent in server.sent if ".mds" in sent.name}
    assert fetched == set(np.searchsorted(ends, read, "right").tolist()) and len(fetched) < len(ends) / 8


def test_samples_by_number_at_random_cost_themselves(server, data, tmp_path):
    dataset = sk.StreamingDataset(server.url, local=tmp_path, cache_limit=size_of(data) // 20)
    numbers = random.Random(0).choices(range(COUNT), k=600)
    assert [dataset[number]["id"] for number in numbers] == numbers
    assert server.shard_bytes <= 1.1 * len(numbers) * SAMPLE


def test_a_views_added_column_comes_with_its_ranges(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "set")
    sk.add_columns(
        folder, lambda sample: {"twice": 2 * sample["id"]}, columns=["id"], workers=1, progress=False
    )
    with http_store(folder) as server:
        view = every_fiftieth(sk.StreamingDataset(server.url))
        assert [(s["id"], s["twice"]) for s in view] == [(n, 2 * n) for n in range(0, COUNT, 50)]
        assert server.shard_bytes <= 1.15 * view.size * SAMPLE


@pytest.mark.parametrize("fault", [503, "reset", "cut", "cut quietly", "flip", "ignore range", 416])
def test_a_fault_in_a_samples_range_costs_no_sample(server, fault):
    with proxy_to(server.server_port) as proxy:
        view = every_fiftieth(opened(proxy.url))
        proxy.rule = lambda r: fault if r.span and r.span[0] > SAMPLE and len(proxy.injected) < 2 else None
        assert epoch(view) == list(range(0, COUNT, 50)) and proxy.injected
    if fault in (503, "reset", "cut", "cut quietly"):
        assert server.shard_bytes <= 1.2 * view.size * SAMPLE


def test_ranges_come_from_a_mirror_when_the_first_store_is_down(server):
    with proxy_to(server.server_port) as proxy:
        view = every_fiftieth(opened([proxy.url, server.url]))
        proxy.rule = lambda request: 503
        assert epoch(view) == list(range(0, COUNT, 50)) and server.shard_bytes <= 1.2 * view.size * SAMPLE


def scribble_on(file):
    """Zeroes the first bytes that a sparse file holds. Filling a hole would be the test's own use of disk."""
    try:
        start = os.lseek(file.fileno(), 0, os.SEEK_DATA)
    except OSError:  # it holds nothing yet
        return
    os.pwrite(file.fileno(), bytes(min(9000, os.lseek(file.fileno(), start, os.SEEK_HOLE) - start)), start)


@pytest.mark.parametrize("harm", ["delete", "scribble", None])
def test_ranks_share_partial_shards_in_a_small_cache_that_is_harmed(server, data, tmp_path, harm):
    limit = size_of(data) // 6

    def node(rank, barrier):
        os.environ["LOCAL_WORLD_SIZE"] = "3"
        options = {"local": tmp_path, "cache_limit": limit, "world": sk.World(rank, 3), "shuffle": True}
        view, seen = opened(server.url, shuffle_window=2, **options).subset(range(0, COUNT, 3)), []
        for step, batch in enumerate(sk.StreamingDataLoader(view, 4)):
            seen += flat(ids([batch]))
            barrier.wait(PATIENCE)
            for path in tmp_path.glob("*/*-0.part") if harm and not rank and step % 16 == 1 else ():
                with suppress(FileNotFoundError), path.open("r+b") as file:
                    path.unlink() if harm == "delete" else scribble_on(file)
        return seen

    with watched(tmp_path) as totals:
        assert sorted(flat(in_processes(node, 3))) == list(range(0, COUNT, 3))
    assert max(totals) <= limit


def test_a_killed_job_leaves_ranges_that_the_next_one_uses(server):
    view, hold = every_fiftieth(opened(server.url)), threading.Event()
    server.on_get = lambda *_: len(server.sent) > 50 and hold.wait(PATIENCE)
    with Child(epoch, view) as child:
        wait_until(lambda: len(server.sent) > 51, "it does not get so far")
        os.kill(child.pid, signal.SIGKILL)
    hold.set()
    before = server.shard_bytes
    assert epoch(view) == list(range(0, COUNT, 50)) and server.shard_bytes - before < view.size * SAMPLE


def least_limit(read):
    """The first that is accepted, if each refusal's advice is followed."""
    limit = 1
    while True:
        try:
            read(limit)
            return limit
        except sk.ConfigError as refusal:
            limit = int(re.search(r"\((\d+) bytes\)", str(refusal))[1])


@pytest.mark.parametrize("in_step", [True, False])
def test_eight_ranks_in_stored_order_download_once_under_the_least_limit(
    numbers, tmp_path, monkeypatch, in_step
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    folder = numbers(2048)

    def first_batch(limit):
        next(iter(loaders(folder, 8, 6, shuffle=False, local=tmp_path / "tried", cache_limit=limit)[0]))

    def node(rank, barrier):
        group[rank].prefetch_next_epoch, seen = False, []
        for step, batch in enumerate(group[rank]):
            seen += flat(ids([batch]))
            if in_step or not step:
                barrier.wait(PATIENCE)
        return seen

    limit = least_limit(first_batch)
    with http_store(folder) as server:
        group = loaders(server.url, 8, 6, shuffle=False, local=tmp_path / "cache", cache_limit=limit)
        assert sorted(flat(in_processes(node, 8))) == list(range(2048))
    assert limit < size_of(folder) / 15 and server.shard_bytes <= 1.1 * size_of(folder)


@pytest.mark.parametrize("seed", range(6))
def test_a_window_of_two_downloads_once_under_the_least_limit(numbers, tmp_path, seed):
    with http_store(numbers(409)) as server:
        options = {"shuffle": True, "shuffle_window": 2, "shuffle_seed": seed, "local": tmp_path}
        limit = least_limit(lambda limit: opened(server.url, cache_limit=limit, **options))
        assert sorted(epoch(opened(server.url, cache_limit=limit, **options))) == list(range(409))
    assert server.shard_bytes <= 1.05 * size_of(numbers(409))


def test_a_suspended_jobs_downloads_give_up_their_disk_space(server, data, tmp_path):
    def hidden_blocks():
        paths = (f"/proc/{child.pid}/fd/{fd}" for fd in os.listdir(f"/proc/{child.pid}/fd"))
        return [os.stat(path).st_blocks for path in paths if os.readlink(path).endswith(".part (deleted)")]

    if not os.path.exists("/proc/self/fd"):
        pytest.skip("only Linux shows another process's deleted files")
    options = {"local": tmp_path, "cache_limit": size_of(data) // 16}
    with proxy_to(server.server_port) as proxy:
        proxy.rule = lambda r: "stall midway" if r.file.startswith("shard") else None
        with Child(lambda: epoch(opened(proxy.url, **options), 64)) as child:
            wait_until(
                lambda: any(p.stat().st_size > SAMPLE for p in tmp_path.glob("*/*.part")), "no download"
            )
            os.kill(child.pid, signal.SIGSTOP)
            assert epoch(opened(server.url, **options), 64) == list(range(COUNT))
            assert set(hidden_blocks()) == {0}


def test_many_streams_share_the_window(numbers, tmp_path):
    folders = [numbers(409, first=1000 * n) for n in range(2)] * 100
    shard, options = size_of(folders[0]) / 52, {"shuffle": True, "local": tmp_path}

    def mix(count, limit):
        return sk.StreamingDataset(
            streams=list(map(sk.Stream, folders[:count])), cache_limit=limit, **options
        )

    assert least_limit(lambda limit: mix(200, limit)) < 640 * shard
    assert least_limit(lambda limit: mix(4, limit)) > 4 * 48 * shard


def test_a_catalog_is_downloaded_once_though_the_cache_is_full(server, data, tmp_path):
    dataset = opened(server.url, local=tmp_path, cache_limit=size_of(data) // 8)
    for _ in range(2):
        epoch(dataset.filter(lambda row: row["id"] < 1000), 32)
    assert sum("catalog" in sent.name for sent in server.sent) == 1


def test_the_catalog_command_keeps_the_shards(numbers):
    with http_store(numbers(103)) as server:
        run("catalog", server.url, "--rebuild")
        assert epoch(opened(server.url)) == list(range(103)) and server.shard_bytes == size_of(numbers(103))


@pytest.mark.parametrize(
    ("flags", "view", "world"),
    [
        (["--fraction=0.05"], lambda dataset: dataset.random_split([0.05, 0.95])[0], sk.World()),
        (["--where=id=7"], lambda dataset: dataset.subset([7]), sk.World()),
        (["--ranks=8", "--nodes=8"], lambda dataset: dataset, sk.World(0, 8)),
    ],
)
def test_the_plan_gives_a_nodes_bytes_and_requests(server, data, flags, view, world):
    plan = json.loads(run("plan", data, "--batch-size=4", "--no-shuffle", "--json", *flags))
    epoch(view(opened(server.url, world=world)), 4)
    assert server.shard_bytes == pytest.approx(plan["first_download"], rel=0.05)
    assert sum(".mds" in sent.name for sent in server.sent) == pytest.approx(plan["requests"], rel=0.05)


def test_the_plan_of_a_mix_follows_its_weights(numbers, data):
    plan = json.loads(
        run("plan", data, numbers(2048), "--weight=0.25", "--weight=0.75", "--json", "--no-shuffle")
    )
    assert plan["first_download"] == pytest.approx(size_of(data) / 2 + size_of(numbers(2048)), rel=0.05)
