"""How far a loader runs ahead, what it holds, and what it says about itself."""

import itertools
import json
import mmap
import re
import sys
import threading
import time
from collections import Counter, defaultdict

import psutil
import pytest
import torch

import streamkit as sk
from tests.support.children import wait_until
from tests.support.http_store import http_store
from tests.support.reading import (
    Counting,
    flat,
    ids,
    loaders,
    shard_infos,
    size_of,
    stamped,
    unchanged,
    write_numbers,
)
from tests.support.uploads import run

WIDTH, BATCH = 1 << 16, 16  # a batch takes 4MB


@pytest.fixture
def large(numbers):
    return numbers(320, 16, WIDTH)


@pytest.mark.parametrize(
    ("workers", "options", "ahead"),
    [
        (2, {}, 2),
        (12, {"prefetch_factor": 1024}, 2),
        (4, {"memory_limit": "33MB"}, 5),
        (4, {"memory_limit": "13MB"}, 0),
    ],
)
def test_the_budget_and_not_the_workers_decides_how_many_batches_are_held(large, workers, options, ahead):
    transform = Counting()
    (loader,) = loaders(large, 1, BATCH, workers, transform=transform, loader=options)
    iterator = iter(loader)
    first = next(iterator)
    assert transform.settles_at(BATCH * (1 + ahead))
    assert len(set(first["pid"].tolist())) > 1  # the workers shared it
    assert loader.stats()["memory_bytes"] == pytest.approx((1 + ahead) * 4 * BATCH * WIDTH, rel=0.01)


@pytest.mark.parametrize("transform", [None, unchanged])
def test_a_limit_that_is_too_small_names_one_that_works(large, transform):
    with pytest.raises(sk.ConfigError, match="too small") as refusal:
        list(loaders(large, 1, BATCH, transform=transform, loader={"memory_limit": "6MB"})[0])
    need = re.search(r"memory_limit='(\S+)'", str(refusal.value))[1]
    assert len(ids(loaders(large, 1, BATCH, transform=transform, loader={"memory_limit": need})[0])) == 20


@pytest.mark.parametrize(("workers", "transform"), [(0, None), (0, unchanged), (2, unchanged)])
def test_what_the_user_keeps_is_never_overwritten(large, workers, transform):
    (loader,) = loaders(large, 1, BATCH, workers, transform=transform)
    kept, addresses = [], []
    for step, batch in enumerate(loader):
        addresses.append(batch["x"].data_ptr())
        if step % 4 == 0:  # only a view of a view survives
            kept.append((batch["id"][3].item(), batch["x"][3].numpy()[5:]))
    assert len(set(addresses)) < len(addresses)  # buffers were reused
    assert all((row == number).all() for number, row in kept)


@pytest.mark.parametrize("batch_size", [2, BATCH])  # collated by a worker, and by the training process
def test_a_collate_fn_gets_whole_batches(large, batch_size):
    def collate(samples):
        return [(sample["id"], sample["x"][-1].item()) for sample in samples], torch.rand(()).item()

    shared, alone = (
        list(loaders(large, 1, batch_size, n, loader={"collate_fn": collate})[0]) for n in (3, 0)
    )
    assert shared == alone
    assert [pairs for pairs, _ in shared] == [
        [(n, n) for n in batch] for batch in ids(loaders(large, 1, batch_size)[0])
    ]


def test_workers_last_and_work_on_into_the_next_epoch(large):
    transform = Counting()
    (loader,) = loaders(large, 1, BATCH, 2, transform=transform)
    first = {pid for batch in loader for pid in batch["pid"].tolist()}
    assert transform.settles_at(320 + 2 * BATCH)
    assert {pid for batch in loader for pid in batch["pid"].tolist()} == first
    assert transform.settles_at(640 + 2 * BATCH)  # nothing was made twice


def test_workers_that_do_not_persist_see_a_changed_transform(numbers):
    added = [0]
    options = {"transform": lambda s: s["id"] + added[0], "loader": {"persistent_workers": False}}
    (loader,) = loaders(numbers(24, 3), 1, 24, 1, **options)
    for added[0] in (0, 100):
        assert [batch.min().item() for batch in loader] == added


def lies_in_shared_memory(tensor):
    """`is_shared()` knows only of torch's own segments, so the system is asked."""
    for mapping in psutil.Process().memory_maps(grouped=False):
        start, end = (int(edge, 16) for edge in mapping.addr.split("-"))
        if start <= tensor.data_ptr() < end:
            return mapping.perms.endswith("s")
    raise AssertionError("the tensor lies nowhere")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_no_shared_memory_holds_batches(large):
    assert lies_in_shared_memory(torch.frombuffer(mmap.mmap(-1, 8), dtype=torch.uint8))
    (loader,) = loaders(large, 1, BATCH, 2)
    assert not any(lies_in_shared_memory(batch["x"]) for batch in itertools.islice(loader, 5))


@pytest.fixture(scope="module")
def long_shards(tmp_path_factory):
    return write_numbers(tmp_path_factory.mktemp("long"), 1024, 128, 8192)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_cold_start_does_not_wait_for_whole_shards(long_shards, tmp_path, workers):
    (reference,) = loaders(long_shards, 1, 8)
    state = reference.state_dict() | {"position": 400}
    reference.load_state_dict(state)
    with http_store(long_shards) as server:
        (loader,) = loaders(server.url, 1, 8, workers, local=tmp_path, loader={"timeout": 60})
        loader.load_state_dict(state)
        whole = threading.Event()
        server.on_get = lambda name, ranged: ranged or whole.wait(90)
        try:
            iterator = iter(loader)
            first = next(iterator)
        finally:
            whole.set()
        assert ids([first, *iterator]) == ids(reference)
        assert server.shard_bytes <= 1.05 * size_of(long_shards)


def test_indexing_a_remote_takes_ranges_until_the_shard_is_cheaper(long_shards):
    with http_store(long_shards) as server:
        dataset = sk.StreamingDataset(server.url)
        assert dataset[700]["x"].tolist() == [700.0] * 8192
        assert server.shard_bytes < 50_000
        assert [sample["id"] for sample in dataset[:100]] == list(range(100))
        assert len(server.sent) < 12


def test_a_damaged_range_is_not_served(tmp_path):
    folder = write_numbers(tmp_path / "data", 128, 128, 8192)
    shard = next(folder.glob("*.mds"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with http_store(folder) as server, pytest.raises(sk.DataError, match=shard.name):
        sk.StreamingDataset(server.url, storage_options={"retries": 0})[127]


def slow(sample):
    time.sleep(0.1)
    return sample


@pytest.mark.parametrize("cause", ["download", "transform"])
def test_a_starved_loader_names_the_bottleneck_once(numbers, caplog, cause):
    with http_store(numbers(130, 2)) as server:
        if cause == "download":
            link = threading.Lock()

            def throttle(*_):
                with link:
                    time.sleep(0.2)

            server.on_get = throttle
        (loader,) = loaders(server.url, 1, 2, shuffle=False, transform=slow if cause == "transform" else None)
        assert flat(ids(loader)) == list(range(130))
    assert [f"bottleneck is the {cause}" in message for message in caplog.messages] == [True]
    stats = loader.stats()
    assert max(("download", "decode", "transform"), key=lambda stage: stats[f"{stage}_seconds"]) == cause
    assert (stats["samples"], stats["batches"], stats["cache_misses"]) == (130, 65, 65)


def bytes_by_epoch(server, data, epochs):
    """What was sent for each epoch's batches. A shard counts for the epoch that reads it next."""
    names, reads = [shard.raw.name for shard in shard_infos(data)], defaultdict(list)
    for epoch, batches in enumerate(epochs):
        for batch in batches:
            for number, at in zip(batch["id"].tolist(), batch["at"].tolist(), strict=True):
                reads[names[number // 8]].append((at, epoch))
    totals = Counter()
    for sent in list(server.sent):
        totals[min((epoch for at, epoch in reads[sent.name] if at > sent.at), default=None)] += sent.size
    return totals


@pytest.mark.parametrize(("nodes", "share"), [(1, 0.25), (1, 0.75), (2, 0.3), (2, 0.7)])
def test_the_plan_agrees_with_a_run(numbers, tmp_path, nodes, share):
    data = numbers(2048)
    limit = int(size_of(data) * share)
    flags = ["--batch-size=32", f"--ranks={nodes}", f"--nodes={nodes}", f"--cache-limit={limit}", "--json"]
    plan = json.loads(run("plan", data, *flags))
    with http_store(data) as server:  # a plain loop fetches nothing for the next epoch
        options = {"shuffle": True, "batch_size": 32, "world": sk.World(0, nodes), "cache_limit": limit}
        list(sk.StreamingDataset(server.url, local=tmp_path / "once", **options))
    assert server.shard_bytes == pytest.approx(plan["first_download"], rel=0.05)
    with http_store(data) as server:
        loader = loaders(server.url, nodes, 32, local=tmp_path / "on", cache_limit=limit, transform=stamped)[
            0
        ]
        epochs = [list(loader) for _ in range(4)]
        disk = pytest.approx(plan["disk"], rel=0.1)
        wait_until(lambda: loader.stats()["cache_bytes"] == disk, "the cache is not as large as planned")
        loader.close()
    assert len(epochs[0]) == plan["steps"]
    sent = bytes_by_epoch(server, data, epochs)
    later = (sent[1] + sent[2] + sent[3]) / 3
    assert later == pytest.approx(plan["later_download"], abs=0.08 * plan["first_download"])
