"""Real gloo processes. Where the launcher is not the point, they are forked to save their imports."""

import os
import signal
from urllib.request import urlopen

import pytest
import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import streamkit as sk
from streamkit.lightning import StreamingDataModule
from tests.lightning import job
from tests.lightning.support import (
    TEST_IDS,
    VAL_IDS,
    Recorder,
    all_ids,
    append,
    fork_ranks,
    ids,
    jitter,
    launch,
    only,
    recorded,
    trainer,
    write_rows,
    write_splits,
)
from tests.support.http_store import http_store


def global_batches(ranks):
    """Each step's augmented samples, whichever rank had them."""
    return [
        sorted(pair for line in lines for pair in zip(line["ids"], line["x"], strict=True))
        for lines in zip(*(only(lines, "train") for lines in ranks), strict=True)
    ]


@pytest.mark.parametrize(
    "launcher", ["ddp", "ddp_spawn", pytest.param("ddp_notebook", marks=pytest.mark.colab), "torchrun"]
)
def test_ranks_share_the_samples_and_validation_counts_each_once(more_rows, launcher, capsys):
    if launcher == "ddp_notebook":
        job.main(more_rows, launcher)
        printed = capsys.readouterr().out
    elif launcher == "torchrun":
        printed = launch(job.__file__, more_rows, "ddp", processes=2)
    else:
        printed = launch(job.__file__, more_rows, launcher)
    ranks = recorded("seen")
    for epoch in range(2):
        assert [len(only(lines, "train", epoch)) for lines in ranks] == [13, 13]
        assert all_ids(ranks, "train", epoch) == list(range(203))
        assert all_ids(ranks, "val", epoch) == list(range(VAL_IDS, VAL_IDS + 101))
    assert [float(mean) for mean in printed.split()[-2:]] == pytest.approx([101, VAL_IDS + 50], abs=0.01)
    alone = Recorder()
    data = StreamingDataModule(more_rows, batch_size=16, train_transform={"x": jitter})
    trainer(max_epochs=2).fit(alone, data)
    assert global_batches(ranks) == global_batches([alone.seen])


def test_test_and_predict_on_three_ranks(more_rows):
    def rank(_):
        run, module = trainer(devices=3, strategy="ddp"), Recorder("seen")
        data = StreamingDataModule(more_rows, global_batch_size=6)
        assert run.test(module, data) == [{"test_id": pytest.approx(TEST_IDS + 6)}]
        run.predict(module, data)
        with pytest.raises(sk.ConfigError, match="global_batch_size=8 cannot be divided evenly among 3"):
            run.test(module, StreamingDataModule(more_rows, global_batch_size=8))

    assert fork_ranks(rank, 3) == [0] * 3
    for stage in ("test", "predict"):
        assert all_ids(recorded("seen"), stage) == list(range(TEST_IDS, TEST_IDS + 13))


class Talking(Recorder):
    """Every step waits for the other ranks."""

    def __init__(self, folder):
        super().__init__(folder)
        self.count = SumMetric()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.all_gather(batch["id"])
        self.count.update(len(batch["id"]))
        self.log("count", self.count)

    def predict_step(self, batch, batch_idx):
        self.all_gather(batch["id"])
        return batch["id"]


@pytest.mark.parametrize("count", [7, 2])
def test_evaluation_counts_each_sample_once_when_a_rank_has_no_last_batch(tmp_path, count):
    write_splits(tmp_path / "data", train=0, val=count, test=count)
    mean = pytest.approx(VAL_IDS + (count - 1) / 2)

    def rank(_):
        run, data = trainer(devices=3, strategy="ddp"), StreamingDataModule(tmp_path / "data", batch_size=1)
        assert run.validate(Recorder("seen"), data, verbose=False) == [{"val_id": mean}]
        assert run.validate(Talking(None), data, verbose=False) == [{"val_id": mean, "count": count}]
        for batch in run.predict(Talking(None), data):
            append("seen", run.global_rank, {"stage": "predict", "epoch": 0, "ids": batch.tolist()})
        with pytest.raises(sk.ConfigError, match="Use streamkit.StreamingDataLoader"):
            run.validate(Recorder(), DataLoader(sk.StreamingDataset(tmp_path / "data/val")))

    assert fork_ranks(rank, 3) == [0] * 3
    assert all_ids(recorded("seen"), "predict") == list(range(TEST_IDS, TEST_IDS + count))
    assert count < 3 or all_ids(recorded("seen"), "val") == list(range(VAL_IDS, VAL_IDS + count))


def test_ranks_with_seeds_of_their_own_share_one_order(more_rows):
    def rank(_):
        pl.seed_everything(int(os.environ["LOCAL_RANK"]), verbose=False)
        options = {"devices": 2, "strategy": "ddp", "max_epochs": 1, "limit_val_batches": 0}
        trainer(**options).fit(Recorder("seen"), StreamingDataModule(more_rows, batch_size=16))

    assert fork_ranks(rank, 2) == [0, 0]
    assert all_ids(recorded("seen")) == list(range(203))


def test_replicas_see_the_same_batches_and_share_the_global_batch(more_rows):
    def rank(_):
        data = StreamingDataModule(
            more_rows, global_batch_size=16, replication=2, train_transform={"x": jitter}
        )
        trainer(devices=4, strategy="ddp", max_epochs=1).fit(Recorder("seen"), data)

    assert fork_ranks(rank, 4) == [0] * 4
    ranks = recorded("seen")
    assert ranks[0] == ranks[1] and ranks[2] == ranks[3] and len(ranks[0][0]["ids"]) == 8
    assert all_ids(ranks[::2]) == list(range(203))


class Killed(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 19:
            try:
                trainer.strategy.barrier()
            finally:  # the first rank to leave the barrier may take the other's connection with it
                os.kill(os.getpid(), signal.SIGKILL)


def test_killed_on_four_processes_and_resumed_on_two(tmp_path):
    """192 samples make 12 steps an epoch. The last checkpoint is at step 17, and the kill two steps later."""
    write_splits(tmp_path / "data", train=192)

    def run(name, devices, global_batch_size=16, callbacks=(), ckpt_path=None, cache="cache"):
        def rank(_):
            data = StreamingDataModule(
                store.url,
                local=cache,
                global_batch_size=global_batch_size,
                train_transform={"x": jitter},
                num_workers=devices // 4,
            )
            module, options = Recorder(name), {"enable_checkpointing": bool(callbacks)}
            fit = trainer(devices=devices, strategy="ddp", max_epochs=3, callbacks=[*callbacks], **options)
            fit.fit(module, data, ckpt_path=ckpt_path, weights_only=True)
            if fit.is_global_zero:
                torch.save(module.state_dict(), f"{name}.pt")

        assert fork_ranks(rank, devices) == [-signal.SIGKILL if callbacks else 0] * devices
        return recorded(name)

    with http_store(tmp_path / "data") as store:
        whole = run("whole", 4, cache="another-cache")
        killed = run("killed", 4, callbacks=[Killed(), ModelCheckpoint(".", "saved", every_n_train_steps=17)])
        resumed = run("resumed", 2, ckpt_path="saved.ckpt")
        changed = {size: run(f"changed-{size}", 2, size, ckpt_path="saved.ckpt") for size in (6, 50)}

    assert global_batches(killed) == global_batches(whole)[:19]
    assert global_batches(resumed) == global_batches(whole)[17:]
    weights = torch.load("whole.pt")
    torch.testing.assert_close(torch.load("resumed.pt"), weights, rtol=0, atol=1e-6)
    assert (weights["layer.weight"] - 0.1).abs().max() > 0.5

    rest = sorted(pair for batch in global_batches(whole)[17:] for pair in batch)
    for ranks in changed.values():
        assert sorted(pair for batch in global_batches(ranks) for pair in batch) == rest
        for epoch in (1, 2):
            assert all_ids(ranks, "val", epoch) == list(range(VAL_IDS, VAL_IDS + 101))


WINDOW, WIDE_SAMPLES = 8, 2048


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The folder, its bytes, and those of a shuffle window."""
    folder = tmp_path_factory.mktemp("wide")
    write_rows(folder, WIDE_SAMPLES, width=512, size_limit="32KB")
    sizes = [path.stat().st_size for path in folder.glob("*.mds")]
    assert len(sizes) > 128
    return folder, sum(sizes), WINDOW * max(sizes)


@pytest.mark.parametrize(("nodes", "devices"), [(2, 2), (4, 1)])
def test_nodes_fetch_their_own_share_once(wide, nodes, devices):
    folder, size, window = wide

    class Counted(pl.Callback):
        """Asks for a file between the epochs, which shows in the server's list."""

        def on_train_epoch_end(self, trainer, module):
            trainer.strategy.barrier()
            if trainer.is_global_zero and trainer.current_epoch == 0:
                urlopen(f"{store.url}/index.json").close()
            trainer.strategy.barrier()

    def rank(node):
        data = StreamingDataModule(
            store.url,
            local=f"cache-{node}",
            cache_limit=size // nodes + window,
            shuffle_window=WINDOW,
            global_batch_size=64,
        )
        options = {"max_epochs": 2, "limit_val_batches": 0, "callbacks": [Counted()]}
        trainer(devices=devices, num_nodes=nodes, strategy="ddp", **options).fit(Recorder("seen"), data)

    with http_store(folder) as store:
        assert fork_ranks(rank, devices, nodes) == [0] * (nodes * devices)
    for epoch in range(2):
        assert all_ids(recorded("seen"), "train", epoch) == list(range(WIDE_SAMPLES))
    between = max(place for place, sent in enumerate(store.sent) if sent.name == "index.json")
    second = sum(sent.size for sent in store.sent[between + 1 :])
    print(f"both epochs {store.shard_bytes / size:.3f} of the dataset, the second {second / size:.3f}")
    assert size <= store.shard_bytes <= 1.05 * (size + window)
    assert second <= 0.01 * size


@pytest.mark.parametrize(("nodes", "epochs"), [(2, 1), (4, 1), (2, 3)])
def test_nodes_with_small_caches_fetch_the_dataset_once_an_epoch(wide, nodes, epochs):
    folder, size, window = wide

    def rank(node):
        options = {"local": f"cache-{node}", "cache_limit": 1.6 * window, "shuffle_window": WINDOW}
        run = trainer(devices=1, num_nodes=nodes, strategy="ddp", max_epochs=epochs, limit_val_batches=0)
        run.fit(Recorder(), StreamingDataModule(store.url, global_batch_size=64, **options))

    with http_store(folder) as store:
        assert fork_ranks(rank, 1, nodes) == [0] * nodes
    print(f"{store.shard_bytes / size / epochs:.3f} of the dataset an epoch")
    assert size <= store.shard_bytes <= epochs * 1.05 * (size + window)


def test_fabric_resumes_on_fewer_ranks(more_rows):
    """Fabric numbers the epochs from 0 again after a resume."""

    def run(name, devices, epochs, load=False):
        def rank(_):
            dataset = sk.StreamingDataset(more_rows, split="train", shuffle=True, transform={"x": jitter})
            loader = sk.StreamingDataLoader(dataset, batch_size=16 // devices)
            fabric = Fabric(accelerator="cpu", devices=devices, strategy="ddp")
            fabric.launch()
            batches, state = fabric.setup_dataloaders(loader), {"loader": loader}
            if load:
                fabric.load("saved.pt", state)
            for epoch in range(epochs):
                for index, batch in enumerate(batches):
                    line = {"stage": "train", "epoch": epoch, "ids": batch["id"].tolist()}
                    append(name, fabric.global_rank, line | {"x": batch["x"].tolist()})
                    if (epoch, index) == (2, 4) and not load:
                        fabric.save("saved.pt", state)

        assert fork_ranks(rank, devices) == [0] * devices
        return recorded(name)

    whole = run("whole", 4, 5)
    assert all_ids(whole, epoch=4) == list(range(203)) and ids(whole[0], epoch=0) != ids(whole[0], epoch=1)
    assert global_batches(run("resumed", 2, 3, load=True)) == global_batches(whole)[2 * 13 + 5 :]


def test_fabric_does_not_undo_set_epoch(rows):
    def epochs(wrap):
        loader = sk.StreamingDataLoader(sk.StreamingDataset(rows, split="train", shuffle=True), 46)
        batches, orders = wrap(loader), []
        for epoch in (5, None, 0, 0):
            if epoch is not None:
                loader.set_epoch(epoch)
            orders += [batch["id"].tolist() for batch in batches]
        return orders

    plain = epochs(lambda loader: loader)
    assert plain[0] != plain[1] != plain[2] == plain[3]
    assert epochs(Fabric(accelerator="cpu").setup_dataloaders) == plain
