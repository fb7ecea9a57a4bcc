"""A cache that is deleted or damaged while it is in use."""

import itertools
import os
import random
import shutil
import struct
import sys
import threading
from pathlib import Path

import pytest

import streamkit as sk
from tests.faults import data
from tests.support.children import Child, in_child, wait_until

fcntl = pytest.importorskip("fcntl")


def delete_all(cache, _):
    shutil.rmtree(cache, ignore_errors=True)


def delete_files(cache, chance):
    for path in cache.glob("*/*"):
        if chance.random() < 0.5:
            path.unlink(missing_ok=True)


def scribble(cache, chance):
    """On shards, leases and the lock. A download in progress is left alone: three bad ones are an error."""
    for path in cache.glob("*/*"):
        if path.suffix != ".part" and chance.random() < 0.3:
            try:
                with path.open("r+b") as file:
                    file.seek(chance.randrange(path.stat().st_size + 1))
                    file.write(chance.randbytes(24)) if chance.random() < 0.7 else file.truncate()
            except FileNotFoundError:
                continue


@pytest.mark.parametrize("harm", [delete_all, delete_files, scribble])
@pytest.mark.parametrize(("workers", "limit"), [(0, None), (2, "150KB")])
def test_a_cache_that_is_harmed_during_a_run(server, folder, tmp_path, harm, workers, limit):
    chance, expected = random.Random(0), data.epoch(folder)
    loader = data.loader_of(server.url, workers, local=tmp_path / "cache", cache_limit=limit)
    for _ in range(10 if data.SOAK else 1):
        loader.set_epoch(0)
        seen = []
        for batch in loader:
            seen.append(data.numbers_in(batch))
            if len(seen) % 8 == 1:
                harm(tmp_path / "cache", chance)
        assert seen == expected
    loader.close()


def overwrite_samples(path):
    with open(path, "r+b") as file:
        file.seek(-data.PER_SHARD * 2000, os.SEEK_END)
        file.write(bytes(data.PER_SHARD * 2000))


def harm_new_shards(harm, times):
    """Between their download and their first read, for the rest of this process. Gives those harmed."""
    new, harmed = set(), []

    def watch(event, args):
        if event == "os.rename" and str(args[1]).endswith(".shard"):
            new.add(str(args[1]))
        elif event == "open" and str(args[0]) in new and os.path.exists(args[0]) and len(harmed) < times:
            new.discard(str(args[0]))
            harmed.append(args[0])
            harm(args[0])

    sys.addaudithook(watch)
    return harmed


@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, 100), overwrite_samples], ids=["gone", "cut", "zeroed"]
)
def test_a_shard_that_is_harmed_as_soon_as_it_is_cached(folder, tmp_path, harm):
    def read(times):
        dataset = sk.StreamingDataset(folder, local=tmp_path / str(times))
        harmed = harm_new_shards(harm, times)
        return dataset[3]["x"].tolist(), len(harmed)

    assert in_child(lambda: read(3)) == (data.payload(3).tolist(), 3)
    with pytest.raises(sk.StreamkitError, match="shard"):
        in_child(lambda: read(1000))


def test_two_jobs_claim_one_shard_as_the_lock_is_deleted(folder, tmp_path):
    """One holds the deleted lock and the other its successor, so both find the shard unclaimed."""

    def reach(step, then_wait_for=None):
        (tmp_path / step).touch()
        if then_wait_for:
            wait_until((tmp_path / then_wait_for).exists, f"never: {then_wait_for}")

    def read(first):
        def watch(event, args):
            if event != "open" or not args[2] & os.O_CREAT:
                return
            if str(args[0]).endswith(".part"):
                reach("downloading")
            elif str(args[0]).endswith(".claim") and not first:
                reach("second claims", then_wait_for="downloading")
            elif str(args[0]).endswith(".claim"):
                Path(args[0]).with_name("lock").unlink()
                reach("first claims", then_wait_for="second claims")

        dataset = sk.StreamingDataset(folder, local=tmp_path / "cache")
        reach("started", then_wait_for=None if first else "first claims")
        sys.addaudithook(watch)
        return dataset[3]["x"].tolist()

    with Child(read, first=True) as first, Child(read, first=False) as second:
        assert first.result() == second.result() == data.payload(3).tolist()
    assert (tmp_path / "second claims").exists()


@pytest.mark.parametrize("new", [True, False], ids=["new", "made before"])
def test_a_cache_that_is_deleted_before_any_one_of_its_file_operations(tmp_path, new):
    small, cache = data.write(tmp_path / "small", range(4)), tmp_path / "cache"

    def read(moment):
        steps, deleted = itertools.count(), []

        def step(path):
            if not deleted and str(path).startswith(str(cache)) and next(steps) == moment:
                deleted.append(path)
                shutil.rmtree(cache, ignore_errors=True)

        def profile(frame, event, _):
            if event == "call" and frame.f_code is shutil.disk_usage.__code__:  # it has no audit event
                step(frame.f_locals["path"])

        sys.addaudithook(lambda _, args: args and isinstance(args[0], str | Path) and step(args[0]))
        threading.setprofile(profile)
        sys.setprofile(profile)
        return data.stored(small, local=cache), deleted

    for moment in itertools.count():
        shutil.rmtree(cache, ignore_errors=True)
        if not new:
            (cache / f"streamkit-{os.getuid()}").mkdir(parents=True)
        numbers, deleted = in_child(read, moment)
        assert numbers == [0, 1, 2, 3]
        if not deleted:
            break
    assert moment > 20


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_another_jobs_damaged_lease_is_passed_over_quietly(server, folder, tmp_path):
    (own := tmp_path / f"streamkit-{os.getuid()}").mkdir()
    with open(own / f"{'0' * 16}-40.lease", "wb", buffering=0) as lease:
        fcntl.flock(lease, fcntl.LOCK_EX)
        lease.write(struct.pack("<5d", 1e300, float("nan"), 1e300, 0, 0))
        assert data.epoch(server.url, local=tmp_path, cache_limit="150KB") == data.epoch(folder)
