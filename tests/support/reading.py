"""Small datasets whose samples say who they are, and ways to read them as several ranks."""

import hashlib
import json
import multiprocessing
import os
import struct
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

import streamkit as sk
from streamkit.mds.index import read_index
from streamkit.stores import open_store
from tests.support.extras import need_fork, need_module


def write_numbers(out, count, per_shard=8, width=256, first=0, **options):
    """Sample i has the id `first + i`, and `width` floats of that value."""
    limit = per_shard * (4 * width + 34) + 1000 + 2 * width
    with sk.MDSWriter(out=out, size_limit=limit, **options) as writer:
        for number in range(first, first + count):
            writer.write({"id": number, "x": torch.full((width,), float(number))})
    return out


def write_foreign(out, count, hashes=(), offset=0):
    """MDS as another writer leaves it: plain names, no checksums, and hashes only if asked."""
    out.mkdir(parents=True, exist_ok=True)
    columns = {"column_names": ["id"], "column_encodings": ["int"], "column_sizes": [8]}
    shards = []
    for start in range(0, count, 8):
        ids = range(offset + start, offset + min(start + 8, count))
        head = 4 * (len(ids) + 2)
        offsets = range(head, head + 8 * len(ids) + 1, 8)
        data = struct.pack(f"<{len(ids) + 2}I{len(ids)}q", len(ids), *offsets, *ids)
        name = f"shard.{start // 8:05}.mds"
        (out / name).write_bytes(data)
        sums = {kind: hashlib.new(kind, data).hexdigest() for kind in hashes}
        file = {"basename": name, "bytes": len(data), "hashes": sums}
        shards.append(
            {"version": 2, "format": "mds", "compression": None, "hashes": [*hashes], **columns}
            | {"samples": len(ids), "raw_data": file, "zip_data": None}
        )
    (out / "index.json").write_text(json.dumps({"version": 2, "shards": shards}))
    return out


def shard_infos(folder):
    return read_index(open_store(folder)).shards


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*.mds*"))


def ids(batches):
    found = []
    for batch in batches:
        if "x" in batch:
            assert torch.equal(batch["x"], batch["id"][:, None].float().expand_as(batch["x"]))
        found.append(batch["id"].tolist())
    return found


def flat(batches):
    return [number for batch in batches for number in batch]


def stamped(sample):
    """A transform that says when its sample was read."""
    return sample | {"at": time.monotonic()}


def unchanged(sample):
    """A transform, so that a loader really uses its workers."""
    return sample


class Counting:
    """A transform that counts its calls in all processes."""

    def __init__(self):
        self.calls = multiprocessing.Value("q")

    def __call__(self, sample):
        with self.calls.get_lock():
            self.calls.value += 1
        return sample | {"pid": os.getpid()}

    def reaches(self, calls):
        deadline = time.monotonic() + 60
        while self.calls.value < calls and time.monotonic() < deadline:
            time.sleep(0.02)
        return self.calls.value >= calls

    def settles_at(self, calls):
        self.reaches(calls)
        time.sleep(0.3)  # time for a loader that would go further to show it
        return self.calls.value == calls


def loaders(remote, ranks, batch_size, workers=0, loader=(), **options):
    options = {"shuffle": True, "transform": unchanged if workers else None, **options}
    return [
        sk.StreamingDataLoader(
            sk.StreamingDataset(remote, world=sk.World(rank, ranks), **options),
            batch_size,
            num_workers=workers,
            **dict(loader),
        )
        for rank in range(ranks)
    ]


def global_batches(by_rank):
    """One epoch's steps, each as the sorted ids of all ranks."""
    return [sorted(flat(step)) for step in zip(*map(ids, by_rank), strict=True)]


def in_processes(function, count):
    """`function(rank, barrier)` in each of `count` forked processes, and their results."""
    need_fork()
    context = multiprocessing.get_context("fork")
    barrier, pipes = context.Barrier(count), [context.Pipe(duplex=False) for _ in range(count)]

    def run(rank):
        torch.set_num_threads(1)
        pipes[rank][1].send(function(rank, barrier))

    processes = [context.Process(target=run, args=(rank,)) for rank in range(count)]
    try:
        for process, (_, sender) in zip(processes, pipes, strict=True):
            process.start()
            sender.close()
        return [receiver.recv() for receiver, _ in pipes]
    finally:
        for process in processes:
            process.join(5)
            process.kill()


@contextmanager
def watched(local):
    """Measures a cache folder over and over. The list that it gives holds each total."""
    totals, stop, fcntl = [], threading.Event(), need_module("fcntl")

    def watch():
        stopped = False
        while not stopped:  # once more at the end, so that a busy machine cannot leave the list empty
            stopped = stop.wait(0.003)
            for lock in Path(local).glob("*/lock"):
                # Under the cache's own lock, or one listing could count a shard and the one that replaced it.
                with lock.open() as file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    sizes = {}
                    for entry in os.scandir(lock.parent):
                        with suppress(FileNotFoundError):
                            status = entry.stat()
                            is_sparse = entry.name.endswith("-0.part")
                            held = 512 * status.st_blocks if is_sparse else status.st_size
                            sizes[entry.inode()] = min(held, status.st_size)
                    fcntl.flock(file, fcntl.LOCK_UN)
                totals.append(sum(sizes.values()))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield totals
    finally:
        stop.set()
        thread.join()
