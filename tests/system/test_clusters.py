"""Clusters and containers: network disks, quotas, shared scratch folders, and a rank's share of the cores."""

import errno
import logging
import os
import stat
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torchvision.transforms import v2

import streamkit as sk
from streamkit import system
from streamkit.read.stages.deliver import Delivery
from streamkit.write.plan.workforce import default_workers
from tests.support.reading import flat, ids, in_processes, loaders, size_of, write_numbers

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/mounts"), reason="clusters run Linux")


def pretend(monkeypatch, files):
    """These of the kernel's files have that text, and the others of /sys/fs/cgroup do not exist."""
    read_text = Path.read_text

    def read(path, *args, **kwargs):
        if str(path) not in files and path.is_relative_to("/sys/fs/cgroup"):
            raise FileNotFoundError
        return files[str(path)] if str(path) in files else read_text(path, *args, **kwargs)

    monkeypatch.setattr(Path, "read_text", read)


@pytest.mark.parametrize("round_", range(3))
def test_two_appends_where_a_folders_lock_stays_on_its_node(tmp_path, monkeypatch, round_):
    write_numbers(tmp_path, 8)
    monkeypatch.setattr(system.FolderLock, "take", lambda self: True)
    replace = system.replace

    def append(node, barrier):
        def replace_together(source, target):
            if target.name == "index.json":  # both get here only if neither has kept the other out
                try:
                    barrier.wait(0.5)
                except threading.BrokenBarrierError:
                    barrier.abort()
            replace(source, target)

        system.replace = replace_together
        try:
            with sk.MDSWriter(tmp_path, mode="append") as writer:
                writer.write({"id": 100 + node, "x": torch.zeros(256)})
                barrier.wait(60)
        except sk.StoreError:
            return []
        return [100 + node]

    succeeded = flat(in_processes(append, 2))
    assert succeeded and [sample["id"] for sample in sk.StreamingDataset(tmp_path)][8:] == succeeded


@pytest.mark.parametrize("step", [1, 3])
def test_a_disk_quota_becomes_the_caches_limit(numbers, tmp_path, monkeypatch, caplog, step):
    """Many downloads meet it at once: of whole shards, or with a `step` of extracts."""
    data, write_at = numbers(768, 12, 32_768), system.write_at

    def held():
        for path in tmp_path.glob("*/*"):
            with suppress(FileNotFoundError):
                yield system.disk_use(path)

    def write_within_quota(fd, chunk, offset):
        if len(chunk) > 100 and sum(held()) + len(chunk) > size_of(data) // 3 // step:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        return write_at(fd, chunk, offset)

    monkeypatch.setattr(system, "write_at", write_within_quota)
    loader = sk.StreamingDataLoader(sk.StreamingDataset(data, local=tmp_path).subset(range(0, 768, step)), 8)
    assert [flat(ids(loader)) for _ in range(2)] == [list(range(0, 768, step))] * 2
    assert "has met a disk quota" in caplog.text


def test_the_default_cache_leaves_a_home_on_a_network_disk(numbers, tmp_path, monkeypatch, caplog):
    folder, home = numbers(103), tmp_path / "home"
    pretend(monkeypatch, {"/proc/mounts": f"/dev/sda / ext4 rw 0 0\nfiler:/home {home} nfs4 rw 0 0\n"})
    monkeypatch.delenv("STREAMKIT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / ".cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    compressed = write_numbers(tmp_path / "data", 16, compression="zstd")
    assert len(list(sk.StreamingDataset(compressed))) == 16
    assert list(tmp_path.glob("streamkit-*/*.shard")) and not home.exists() and not caplog.text
    sk.StreamingDataset(folder, local=home)
    assert "is on a network disk" in caplog.text


def test_a_cache_folder_is_made_private(numbers, tmp_path):
    (own := tmp_path / f"streamkit-{os.getuid()}").mkdir()
    own.chmod(0o777)
    list(sk.StreamingDataset(numbers(103), local=tmp_path))
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (own, *own.iterdir())} == {0}


@pytest.mark.skipif(
    not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can give a folder away"
)
def test_a_cache_folder_that_another_user_made_is_refused(numbers, tmp_path):
    (theirs := tmp_path / "streamkit-0").mkdir()
    os.chown(theirs, 4242, 4242)
    with pytest.raises(sk.ConfigError, match="belongs to another user.*another folder"):
        list(sk.StreamingDataset(numbers(103), local=tmp_path))
    assert not list(theirs.iterdir())
    assert len(list(sk.StreamingDataset(numbers(103), local=tmp_path / "mine"))) == 103


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    with sk.MDSWriter(folder := tmp_path_factory.mktemp("images")) as writer:
        for _ in range(16):
            writer.write({"x": torch.rand(3, 64, 64)})
    return folder


def workers_started(images, asked):
    dataset = sk.StreamingDataset(images, transform={"x": v2.RandomHorizontalFlip()}, world=sk.World(0, 8))
    loader = sk.StreamingDataLoader(dataset, 2, num_workers=asked, worker_init_fn=None)
    before = set(torch.multiprocessing.active_children())
    next(iterator := iter(loader))
    started = len(set(torch.multiprocessing.active_children()) - before)
    iterator.close(), loader.close()
    return started


def test_cores_that_srun_has_bound_are_not_divided_again(images, monkeypatch, caplog):
    pretend(monkeypatch, {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    for name, value in {"NTASKS": "8", "STEP_TASKS_PER_NODE": "4(x2)"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with caplog.at_level(logging.WARNING):
        assert workers_started(images, 3) == 0 and "num_workers=3, but this rank has 1 core" in caplog.text
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert workers_started(images, 3) == 3


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/pod/a", {"pod/cpu.max": "200000 100000", "pod/a/cpu.max": "max 100000"}, 2),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "250000", "cpu,cpuacct/a/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("0::/", {}, 16),
    ],
)
def test_a_containers_quota_limits_the_processes(monkeypatch, group, files, cores):
    pretend(
        monkeypatch, {"/proc/self/cgroup": group} | {f"/sys/fs/cgroup/{n}": text for n, text in files.items()}
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert default_workers() == cores


def test_workers_are_forked_whatever_pythons_default(numbers):
    (loader,) = loaders(numbers(24, 3), 1, 8, 1, transform=lambda sample: sample | {"pid": os.getpid()})
    assert os.getpid() not in next(iter(loader))["pid"]


def test_only_dense_cpu_tensors_are_pinned(monkeypatch):
    """torch raises for any other.

    There may be no GPU here, so a tensor is marked in place of being pinned.
    """
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: "pinned")
    batch = {
        "cpu": torch.ones(2),
        "away": [torch.ones(2, device="meta")],
        "sparse": torch.ones(2).to_sparse(),
    }
    sent, _ = Delivery(gpu=0).send(batch)
    assert sent["cpu"] == "pinned" and sent["away"][0].is_meta and sent["sparse"].is_sparse


def test_float64_becomes_float32_for_apples_gpus(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: (tensor.dtype, device.type))
    batch = [torch.ones(1, dtype=torch.float64), torch.ones(1, dtype=torch.int64)]
    assert Delivery(torch.device("mps")).receive(batch, None, 0) == [
        (torch.float32, "mps"),
        (torch.int64, "mps"),
    ]
