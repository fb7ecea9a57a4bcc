"""`StreamingDataModule` in one process."""

import csv
import multiprocessing
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchvision.transforms as T
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner

import streamkit as sk
from streamkit.lightning import StreamingCallback, StreamingDataModule
from tests.lightning.support import (
    QUIET,
    TEST_IDS,
    VAL_IDS,
    Recorder,
    fork_ranks,
    ids,
    jitter,
    only,
    recorder,
    trainer,
    write_rows,
    write_splits,
)
from tests.support.extras import need_module
from tests.support.warm import warm_python


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def package(request):
    need_module(request.param.partition(".")[0])
    return __import__(request.param, fromlist=["Trainer"])


def test_fit_validate_test_and_predict(rows, package):
    module, data = recorder(package)(), StreamingDataModule(rows, batch_size=8)
    run = trainer(package, max_epochs=1, enable_checkpointing=True)
    run.fit(module, data)
    assert sorted(ids(module.seen)) == list(range(46)) != ids(module.seen)
    assert run.validate(module, data, ckpt_path="best", verbose=False) == [{"val_id": VAL_IDS + 5}]
    run.test(module, data)
    assert ids(module.seen, "test") == list(range(TEST_IDS, TEST_IDS + 13))
    assert torch.cat(run.predict(module, data)).tolist() == ids(module.seen, "test")
    assert sum(isinstance(callback, StreamingCallback) for callback in run.callbacks) == 1


def test_the_modules_batch_hooks_still_run_and_so_do_a_subclasss(rows, package):
    class Module(recorder(package)):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"id": batch["id"] + 100}

    class Data(StreamingDataModule):
        def setup(self, stage):
            self.offset = 1000

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch | {"id": batch["id"] + self.offset}

    module, run = Module(), trainer(package, max_epochs=1)
    run.fit(module, Data(rows, batch_size=8))
    assert sorted(ids(module.seen)) == list(range(1100, 1146))
    run.save_checkpoint("saved", weights_only=False)
    assert torch.load("saved", weights_only=True)["streamkit"]["epoch"] == 1


ALONE = """
import importlib, sys
sys.modules.update(dict.fromkeys(sys.argv[3:]))
import torch
from streamkit.lightning import StreamingDataModule

package = importlib.import_module(sys.argv[2])

class Module(package.LightningModule):
    def predict_step(self, batch):
        return batch["id"]

trainer = package.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
print(len(torch.cat(trainer.predict(Module(), StreamingDataModule(sys.argv[1], batch_size=8)))))
"""


def without(rows, name, *absent):
    command = [warm_python(), "-c", ALONE, rows, name, *absent]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(sk.__file__).parents[1])


def test_either_package_alone(rows, package):
    other = "lightning" if package is pl else "pytorch_lightning"
    result = without(rows, package.__name__, other)
    assert result.stdout.split() == ["13"], result.stderr


def test_without_lightning_the_import_says_what_to_install(rows):
    assert "pip install pytorch-lightning" in without(rows, "", "lightning", "pytorch_lightning").stderr


def test_lightning_cli_fits_and_resumes(rows, package, monkeypatch):
    need_module("jsonargparse")
    cli = __import__(f"{package.__name__}.cli", fromlist=["LightningCLI"])
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def run(*flags):
        arguments = [f"--data.remote={rows}", "--data.global_batch_size=8", "--data.columns=[id,x]"]
        arguments += ["--data.train_transform={x: tests.lightning.support.jitter}", "--data.cache_limit=1GB"]
        arguments += ["--data.eval_transform={class_path: torch.nn.Identity}"]
        arguments += [f"--trainer.{name}={str(value).lower()}" for name, value in QUIET.items()]
        return cli.LightningCLI(
            recorder(package),
            StreamingDataModule,
            save_config_kwargs={"overwrite": True},
            seed_everything_default=False,
            args=["fit", *arguments, *flags],
        )

    first = run("--trainer.max_steps=3")
    first.trainer.save_checkpoint("saved", weights_only=False)
    second = run("--trainer.max_epochs=2", "--ckpt_path=saved")
    whole = Recorder()
    trainer(max_epochs=2).fit(whole, StreamingDataModule(rows, batch_size=8, train_transform={"x": jitter}))
    assert only(first.model.seen + second.model.seen, "train") == only(whole.seen, "train")
    saved = Path("config.yaml").read_text()
    assert "x: tests.lightning.support.jitter" in saved and "class_path: torch.nn.Identity" in saved


@pytest.mark.parametrize("form", ["flag", "file", "stream"])
def test_lightning_cli_takes_and_saves_a_list_of_mirrors(rows, tmp_path, monkeypatch, form):
    need_module("jsonargparse")
    from pytorch_lightning.cli import LightningCLI

    monkeypatch.setattr(sys, "argv", ["train.py"])
    gone = tmp_path / "gone"
    Path("given.yaml").write_text(f"data:\n  remote:\n    - {gone}\n    - {rows}\n")
    given = {
        "flag": f"--data.remote=[{gone},{rows}]",
        "file": "--config=given.yaml",
        "stream": f"--data.streams=[{{remote: [{gone}, {rows}]}}]",
    }
    flags = [f"--trainer.{name}={str(value).lower()}" for name, value in (QUIET | {"max_epochs": 1}).items()]
    options = {"save_config_kwargs": {"overwrite": True}, "seed_everything_default": False}
    for arguments in ([given[form], "--data.batch_size=8", *flags], ["--config=config.yaml"]):
        cli = LightningCLI(Recorder, StreamingDataModule, args=["fit", *arguments], **options)
        assert sorted(ids(cli.model.seen)) == list(range(46))


def test_every_validation_gets_the_same_batches(rows):
    module = Recorder()
    data = StreamingDataModule(
        rows, batch_size=8, eval_transform={"x": jitter}, drop_last=True, num_workers=1
    )
    trainer(max_epochs=3, num_sanity_val_steps=1).fit(module, data)
    rounds = [[line["x"] for line in only(module.seen, "val", epoch)] for epoch in range(3)]
    assert rounds[0] == rounds[1] == rounds[2] and [len(batch) for batch in rounds[0]] == [8, 3]
    assert rounds[0][0][0] != sk.StreamingDataset(rows, split="val")[0]["x"].tolist()
    assert len(ids(module.seen, epoch=0)) == 40


def test_abandoned_iterators_release_their_shards_and_nothing_outlives_the_fit(tmp_path):
    """Each split could fill the cache, which never has room for both windows and their prefetch."""
    root = write_splits(tmp_path / "data", train=600, val=600)
    before = set(threading.enumerate())
    data = StreamingDataModule(
        root,
        local=tmp_path / "cache",
        cache_limit=8000,
        shuffle_window=2,
        batch_size=16,
        num_workers=1,
        train_transform={"x": jitter},
        eval_transform={"x": jitter},
    )
    module, run = (
        Recorder(),
        trainer(max_epochs=3, num_sanity_val_steps=2, limit_train_batches=9, limit_val_batches=5),
    )
    run.fit(module, data)
    assert [len(set(ids(module.seen, epoch=epoch))) for epoch in range(3)] == [144] * 3
    assert ids(module.seen, "val") == list(range(VAL_IDS, VAL_IDS + 80)) * 3
    assert 0 < run.train_dataloader.stats()["cache_bytes"] <= 8000
    assert not [child for child in multiprocessing.active_children() if child.name.startswith("streamkit")]
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("streamkit"):
            thread.join(30)
            assert not thread.is_alive(), thread


@pytest.mark.parametrize(("seconds", "steps"), [(1e9, [5, 11]), (-1, [*range(6), 5, *range(6, 12), 11])])
def test_stats_reach_the_logger_at_each_epochs_end_and_when_due(rows, monkeypatch, seconds, steps):
    monkeypatch.setattr("streamkit.lightning.callback._STATS_SECONDS", seconds)
    logger = CSVLogger("logs")
    trainer(max_epochs=2, logger=logger).fit(Recorder(), StreamingDataModule(rows, batch_size=8))
    with Path(logger.log_dir, "metrics.csv").open() as file:
        logged = [row for row in csv.DictReader(file) if row["streamkit/samples"]]
    assert [int(row["step"]) for row in logged] == steps and float(logged[-1]["streamkit/samples"]) == 92


def assert_not_found(stage, message):
    """In a child, because Lightning leaves `DataLoader` patched when a dataloader hook raises."""

    def rank(_):
        with pytest.raises(sk.NotFoundError, match=message):
            stage()

    assert fork_ranks(rank, 1) == [0]


@pytest.mark.parametrize("train", ["train", "training", "Tr"])
def test_splits_are_found_by_their_usual_names(tmp_path, train):
    for split, first in ((train, 0), ("validation", VAL_IDS), ("predict", 500)):
        write_rows(tmp_path / "data" / split, 5, first)
    module, run, data = (
        Recorder(),
        trainer(max_epochs=1),
        StreamingDataModule(tmp_path / "data", batch_size=8),
    )
    run.fit(module, data)
    assert ids(module.seen, "val") == list(range(VAL_IDS, VAL_IDS + 5))
    assert run.predict(module, data)[0].tolist() == list(range(500, 505))
    assert_not_found(lambda: run.test(module, data), "no dataset at .*test")


def test_a_dataset_without_splits_trains_and_predicts(rows):
    module, data = Recorder(), StreamingDataModule(f"{rows}/train", batch_size=8)
    run = trainer(max_epochs=2, num_sanity_val_steps=2, enable_checkpointing=True, enable_progress_bar=True)
    with pytest.warns(sk.StreamkitWarning, match="without validation"):
        run.fit(module, data)
    assert sorted(ids(module.seen, epoch=1)) == list(range(46)) and not only(module.seen, "val")
    assert torch.cat(run.predict(module, data)).tolist() == list(range(46))
    assert_not_found(lambda: run.validate(module, data), "has no split 'val'.*'validation'.* would do")


def test_stream_weights_and_epoch_size_apply_to_training_alone(rows, tmp_path):
    write_rows(tmp_path / "other/train", 30, 500)
    write_rows(tmp_path / "other/val", 4, 600)
    streams = [sk.Stream(rows, proportion=1), sk.Stream(tmp_path / "other", proportion=3)]
    module = Recorder()
    trainer(max_epochs=1).fit(module, StreamingDataModule(streams=streams, epoch_size=32, batch_size=8))
    assert [sum(number >= 500 for number in line["ids"]) for line in only(module.seen, "train")] == [6] * 4
    assert sorted(ids(module.seen, "val")) == [*range(600, 604), *range(VAL_IDS, VAL_IDS + 11)]


def test_overfit_batches_repeats_the_same_samples(rows):
    module = Recorder()
    trainer(max_epochs=3, overfit_batches=2).fit(module, StreamingDataModule(rows, batch_size=8))
    assert ids(module.seen) == list(range(16)) * 3


@pytest.mark.parametrize("tuning", ["lr_find", "scale_batch_size"])
def test_the_tuner_leaves_the_first_epoch_whole(rows, tuning):
    module, run, data = Recorder(), trainer(max_epochs=1), StreamingDataModule(rows, batch_size=8)
    module.lr = 0.1
    options = {"num_training": 9, "update_attr": False} if tuning == "lr_find" else {"max_trials": 2}
    getattr(Tuner(run), tuning)(module, datamodule=data, **options)
    assert module.seen
    module.seen.clear()
    run.fit(module, data)
    assert ids(module.seen) == [
        sample["id"] for sample in sk.StreamingDataset(rows, split="train", shuffle=True)
    ]


@pytest.mark.parametrize("name", ["batch_size", "global_batch_size"])
def test_the_tuner_scales_a_global_batch(rows, name):
    module, run, data = Recorder(), trainer(max_epochs=1), StreamingDataModule(rows, global_batch_size=5)
    assert Tuner(run).scale_batch_size(module, datamodule=data, max_trials=4, batch_arg_name=name) == 16
    module.seen.clear()
    run.fit(module, data)
    assert [len(line["ids"]) for line in only(module.seen, "train")] == [16, 16, 14]


def test_the_batch_size_that_was_set_last_holds(rows):
    data = StreamingDataModule(rows, global_batch_size=8, replication=2)
    data.trainer = trainer(devices=4, strategy="ddp")
    assert (data.batch_size, data.global_batch_size) == (4, 8)
    data = StreamingDataModule(rows, global_batch_size=8)
    data.batch_size = 4
    assert (data.train_dataloader().batch_size, data.global_batch_size) == (4, None)
    data.global_batch_size = 6
    assert data.test_dataloader().batch_size == 6
    with pytest.raises(sk.ConfigError, match="batch_size=0"):
        data.batch_size = 0


@pytest.mark.parametrize("batch_size", [2, 1])
def test_evaluation_puts_nothing_in_the_place_of_a_skipped_sample(rows, batch_size):
    def picky(sample):
        assert sample["id"] != VAL_IDS + 3
        return sample

    module, data = (
        Recorder(),
        StreamingDataModule(rows, batch_size=batch_size, eval_transform=picky, on_error="skip"),
    )
    trainer().validate(module, data, verbose=False)
    assert [number - VAL_IDS for number in ids(module.seen, "val")] == [0, 1, 2, *range(4, 11)]


@pytest.mark.parametrize("from_hook", [False, True])
def test_predict_rebuilds_a_loader_with_its_arguments(tmp_path, from_hook):
    with sk.MDSWriter(tmp_path / "ragged") as writer:
        for length in range(1, 6):
            writer.write({"tokens": torch.ones(length)})

    def loader():
        dataset = sk.StreamingDataset(tmp_path / "ragged")
        return sk.StreamingDataLoader(dataset, 3, num_workers=1, pad=-1, memory_limit="1MB")

    class Module(pl.LightningModule):
        def predict_dataloader(self):
            return loader()

        def predict_step(self, batch):
            return batch["tokens"].tolist()

    run = trainer()
    batches = run.predict(Module(), None if from_hook else loader())
    assert batches == [[[1, -1, -1], [1, 1, -1], [1, 1, 1]], [[1, 1, 1, 1, -1], [1, 1, 1, 1, 1]]]
    assert run.predict_dataloaders.memory_limit == 1 << 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either `batch_size`"),
        ({"batch_size": 4, "global_batch_size": 8}, "either `batch_size`"),
        ({"global_batch_size": 0}, "global_batch_size=0"),
        ({"batch_size": 4, "streams": [sk.Stream("data", split="train")]}, "without a `split`"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(sk.ConfigError, match=message):
        StreamingDataModule(**options)


def test_the_callback_leaves_other_loaders_alone(rows):
    plain = torch.utils.data.DataLoader(sk.LocalDataset(rows, "train"), batch_size=8)
    module = Recorder()
    trainer(max_epochs=1, callbacks=[StreamingCallback()]).fit(module, plain)
    assert ids(module.seen) == list(range(46))


def test_each_stream_may_have_its_own_name_for_a_split_or_lack_it(tmp_path):
    for first, split in enumerate(["a/train", "b/training", "c/train", "a/dev", "b/validation"]):
        write_rows(tmp_path / split, 3, 100 * first)
    module, streams = Recorder(), [sk.Stream(tmp_path / name) for name in "abc"]
    streams.append(sk.Stream(sk.StreamingDataset(tmp_path / "c/train").subset([0])))
    trainer(max_epochs=1).fit(module, StreamingDataModule(streams=streams, batch_size=4))
    assert sorted(ids(module.seen)) == [0, 1, 2, 100, 101, 102, 200, 200, 201, 202]
    assert sorted(ids(module.seen, "val")) == [300, 301, 302, 400, 401, 402]


@pytest.mark.parametrize("own_loader", [False, True])
def test_the_trainers_seed_shuffles_unless_a_seed_is_given(rows, own_loader):
    def order(seed, **options):
        pl.seed_everything(seed, verbose=False)
        module, data = Recorder(), StreamingDataModule(rows, batch_size=8, **options)
        trainer(max_epochs=1, limit_val_batches=0).fit(
            module, data.train_dataloader() if own_loader else data
        )
        return ids(module.seen)

    assert order(1) == order(2, shuffle_seed=1) != order(2)


@pytest.mark.parametrize("kind", [sk.StreamingDataLoader, torch.utils.data.DataLoader])
def test_loaders_of_ones_own_evaluate_every_sample_once(rows, kind):
    val = sk.StreamingDataset(rows, split="val").weighted(range(11), epoch_size=5)
    module, run, loader = Recorder(), trainer(max_epochs=2), kind(val, 4)
    run.fit(module, kind(val, 4), loader)
    run.test(module, loader, verbose=False)
    everything = list(range(VAL_IDS, VAL_IDS + 11))
    assert ids(module.seen, "val") == everything * 2 and ids(module.seen, "test") == everything
    assert torch.cat(run.predict(module, loader)).tolist() == everything
    assert len(ids(module.seen)) == 10 and len(loader) == 2


class Halves(sk.StreamingDataset):
    def __iter__(self):
        return (sample for sample in super().__iter__() for _ in range(2))


@pytest.mark.parametrize("kind", [sk.StreamingDataLoader, torch.utils.data.DataLoader])
def test_a_subclass_that_gives_more_items_than_samples_is_refused(rows, kind):
    loader = kind(Halves(rows, split="train"), 8)
    assert sum(len(batch["id"]) for batch in loader) == 92
    with pytest.raises(sk.ConfigError, match="more items than it reads samples"):
        trainer(max_epochs=1).fit(Recorder(), loader)


class BufferedHalves(sk.StreamingDataset):
    def __iter__(self):
        return iter(2 * list(super().__iter__()))


def test_a_subclass_that_gives_its_extra_items_last_is_refused(rows):
    with pytest.raises(sk.ConfigError, match="more items than it reads samples"):
        trainer(max_epochs=1).fit(Recorder(), sk.StreamingDataLoader(BufferedHalves(rows, split="train"), 8))


def test_a_second_loader_that_a_step_reads_goes_through_its_epochs(rows):
    side, seen = sk.StreamingDataLoader(sk.StreamingDataset(rows, split="train", epoch_size=8), 8), []

    class ReadsBeside(pl.Callback):
        def on_train_batch_end(self, *_):
            seen.extend(number for batch in side for number in batch["id"].tolist())

    loader = sk.StreamingDataLoader(sk.StreamingDataset(rows, split="train"), 8)
    trainer(max_steps=5, callbacks=[ReadsBeside()]).fit(Recorder(), loader)
    assert len(set(seen)) == 40


def test_a_new_trainer_and_loader_for_each_round_go_on(rows):
    dataset, seen = sk.StreamingDataset(rows, split="train", epoch_size=8), []

    class Notes(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, number):
            seen.extend(batch["id"].tolist())

    for _ in range(3):
        trainer(max_epochs=1, callbacks=[Notes()]).fit(Recorder(), sk.StreamingDataLoader(dataset, 4))
    assert len(set(seen)) == 24


@pytest.mark.colab
def test_the_pairs_module_trains_unchanged(tmp_path):
    """It unpacks `A, B, label`, and its one `Compose` is applied to each image."""
    for split, count in (("train", 64), ("val", 16)):
        with sk.MDSWriter(tmp_path / "pairs" / split, size_limit="32KB") as writer:
            for number in range(count):
                a, other = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(number))
                b = a if number % 2 else other * 0.2
                writer.write({"key": str(number), "label": number % 2, "B": b, "A": a})
    normalise = T.Normalize([0.5] * 3, [0.25] * 3)
    augment = T.Compose(
        [
            T.RandomApply([T.ColorJitter(0.2, 0.2, 0.2, 0.1)], p=0.8),
            T.RandomApply([T.GaussianBlur(3)], p=0.5),
            T.RandomGrayscale(0.2),
            T.RandomHorizontalFlip(),
            normalise,
        ]
    )
    alike = []

    class Siamese(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.tower = torch.nn.Sequential(
                torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 8)
            )
            self.head = torch.nn.Linear(8, 1)

        def forward(self, A, B):
            return self.head((self.tower(A) - self.tower(B)).abs()).squeeze(1)

        def training_step(self, batch, batch_idx):
            A, B, label = batch
            alike.extend(torch.equal(a, b) for a, b in zip(A[label == 1], B[label == 1], strict=True))
            return torch.nn.functional.binary_cross_entropy_with_logits(self(A, B), label.float())

        def validation_step(self, batch, batch_idx):
            A, B, label = batch
            self.log("accuracy", ((self(A, B) > 0) == label).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    def train(transform, epochs):
        alike.clear()
        data = StreamingDataModule(
            tmp_path / "pairs",
            batch_size=8,
            num_workers=2,
            columns=["A", "B", "label"],
            as_tuple=True,
            train_transform=transform,
            eval_transform={("A", "B"): normalise},
        )
        torch.manual_seed(0)
        run = trainer(max_epochs=epochs)
        run.fit(Siamese(), data)
        return run.callback_metrics["accuracy"]

    assert train({"A": augment, "B": augment}, 4) == 1 and sum(alike) < len(alike) / 4
    train({("A", "B"): augment}, 1)
    assert alike == [True] * 32


def test_the_loaders_get_a_device_a_batch_transform_and_a_context(rows):
    def shifted(batch):
        return batch | {"id": batch["id"] + 1000}

    data = StreamingDataModule(rows, batch_size=8, batch_transform={"train": shifted}, shuffle=False)
    assert [next(iter(loader))["id"][0] for loader in (data.train_dataloader(), data.val_dataloader())] == [
        1000,
        VAL_IDS,
    ]
    data = StreamingDataModule(rows, batch_size=8, batch_transform=shifted)
    assert next(iter(data.val_dataloader()))["id"][0] == VAL_IDS + 1000
    data = StreamingDataModule(
        rows, batch_size=8, device="meta", num_workers=1, multiprocessing_context="fork"
    )
    assert next(iter(loader := data.train_dataloader()))["id"].is_meta
    assert loader.multiprocessing_context.get_start_method() == "fork"


def test_kinds_reach_every_stage(tmp_path):
    for split in ("train", "val"):
        with sk.MDSWriter(tmp_path / split) as writer:
            writer.write({"outline": torch.zeros(4, 4, dtype=torch.uint8)})
    data = StreamingDataModule(str(tmp_path), batch_size=1, kinds={"outline": "mask"})
    assert data.train_dataloader().dataset.kinds == data.val_dataloader().dataset.kinds == {"outline": "mask"}
