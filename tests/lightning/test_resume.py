"""Every kind of checkpoint resumes as if nothing had happened, in one process."""

import itertools
from collections import Counter
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import DataLoader

import streamkit as sk
from streamkit.lightning import StreamingCallback, StreamingDataModule
from tests.lightning.support import Recorder, ids, jitter, only, trainer, write_rows, write_splits

EPOCHS, BATCHES, SAMPLES = 4, 6, 46


def data(rows, **options):
    return StreamingDataModule(rows, train_transform={"x": jitter}, **{"batch_size": 8} | options)


class SaveEverywhere(pl.Callback):
    """Saves from each hook of one epoch. `saved` has each file, and how much the module had seen by then."""

    def __init__(self, folder="all", epoch=1):
        self.folder, self.epoch, self.saved = Path(folder), epoch, {}

    def save(self, trainer, name):
        if trainer.current_epoch == self.epoch:
            trainer.save_checkpoint(self.folder / name, weights_only=False)
            self.saved[name] = len(trainer.lightning_module.seen)

    def on_train_epoch_start(self, trainer, module):
        self.save(trainer, "epoch-start")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.save(trainer, f"batch-{batch_idx + 1}")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.save(trainer, f"validation-{only(module.seen, 'train')[-1]['index'] + 1}")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "epoch-end")


class Steps(Logger):
    name, version = "steps", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        if "loss" in metrics:
            self.rows.append((step, metrics["loss"]))


def fit(datamodule, ckpt_path=None, module=None, **options):
    module = module or Recorder()
    run = trainer(**{"max_epochs": EPOCHS} | options)
    run.fit(module, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)
    return module


def assert_carries_on(resumed, whole, count, accumulate=1):
    """`resumed` saw what `whole` did after its first `count` batches, bar gradients that were not applied."""
    trained = [place for place, line in enumerate(whole.seen) if line["stage"] == "train"]
    start = next(place for place in trained if place >= count)
    start = trained[trained.index(start) - whole.seen[start]["index"] % accumulate]
    assert [line for line in resumed.seen if line["stage"] != "sanity"] == whole.seen[start:]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


VALIDATION = {
    "none": {"limit_val_batches": 0},
    "each-epoch": {},
    "within-epochs": {"val_check_interval": 3},
}


#: Half of all the combinations, with every pair of values among them.
COMBINATIONS = [
    (max_steps, validation, 4 if accumulate else 1, max_steps ^ accumulate ^ (validation == "each-epoch"))
    for max_steps, validation, accumulate in itertools.product((False, True), VALIDATION, (False, True))
]


@pytest.mark.parametrize(("max_steps", "validation", "accumulate", "one_cycle"), COMBINATIONS)
def test_every_checkpoint_gives_the_uninterrupted_run(rows, max_steps, validation, accumulate, one_cycle):
    options = VALIDATION[validation] | {"accumulate_grad_batches": accumulate, "log_every_n_steps": 1}
    if max_steps:
        options |= {"max_epochs": None, "max_steps": EPOCHS * -(-BATCHES // accumulate)}
    saver, steps = SaveEverywhere(), Steps()
    whole = fit(data(rows), None, Recorder(one_cycle=one_cycle), callbacks=[saver], logger=steps, **options)
    orders = [tuple(ids(whole.seen, epoch=epoch)) for epoch in range(EPOCHS)]
    assert len(set(orders)) == EPOCHS and all(sorted(order) == list(range(SAMPLES)) for order in orders)
    assert {"epoch-start", "batch-1", "batch-6", "epoch-end"} <= set(saver.saved)
    assert ("validation-6" in saver.saved) == (validation != "none")

    for name, count in saver.saved.items():
        logged = Steps()
        resumed = fit(data(rows), f"all/{name}", Recorder(one_cycle=one_cycle), logger=logged, **options)
        assert_carries_on(resumed, whole, count, accumulate)
        assert logged.rows == steps.rows[-len(logged.rows) :], name


@pytest.mark.parametrize(
    "options",
    [
        {"check_val_every_n_epoch": 2},
        {"check_val_every_n_epoch": None, "val_check_interval": 4},
        {"limit_train_batches": 4, "limit_val_batches": 1, "num_sanity_val_steps": 1},
        {"reload_dataloaders_every_n_epochs": 1},
        {"enable_progress_bar": True},
        {"manual": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_other_trainer_settings(rows, options):
    options, saver = dict(options), SaveEverywhere()
    manual = options.pop("manual", False)
    whole = fit(data(rows), None, Recorder(manual=manual), callbacks=[saver], **options)
    for name, count in saver.saved.items():
        assert_carries_on(fit(data(rows), f"all/{name}", Recorder(manual=manual), **options), whole, count)


def test_a_step_that_takes_the_iterator_gets_the_same_batch_numbers(rows):
    class Module(Recorder):
        def training_step(self, dataloader_iter):
            batch, batch_idx, _ = next(dataloader_iter)
            self.record("train", batch, batch_idx)
            return self.loss(batch)

    saver = SaveEverywhere()
    whole = fit(data(rows), None, Module(), callbacks=[saver], max_epochs=3)
    for name in ("batch-2", "batch-5", "batch-6"):
        assert_carries_on(fit(data(rows), f"all/{name}", Module(), max_epochs=3), whole, saver.saved[name])


@pytest.mark.colab
@pytest.mark.parametrize(
    "when", [{}, {"every_n_train_steps": 3}, {"save_on_train_epoch_end": False}], ids=str
)
def test_model_checkpoint_and_a_second_resume(rows, when):
    def saving(folder):
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)
        return {"callbacks": [saver], "enable_checkpointing": True}

    whole = fit(data(rows, num_workers=2), **saving("first"))
    first, second = (3, 9) if "every_n_train_steps" in when else (6, 12)
    once = fit(data(rows), f"first/{first}.ckpt", **saving("second"))
    twice = fit(data(rows), f"second/{second}.ckpt")
    assert only(once.seen, "train") == only(whole.seen, "train")[first:]
    assert only(twice.seen, "train") == only(whole.seen, "train")[second:]
    torch.testing.assert_close(twice.state_dict(), whole.state_dict())


@pytest.mark.parametrize("stop", ["max_steps", "should_stop"])
@pytest.mark.parametrize("saved", ["epoch-end", "after-fit"])
def test_a_run_stopped_within_its_last_epoch_finishes_it(rows, stop, saved):
    class Stop(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 8

    saver = SaveEverywhere()
    options = {"max_steps": 8} if stop == "max_steps" else {}
    run = trainer(max_epochs=2, callbacks=[saver] if options else [saver, Stop()], **options)
    run.fit(Recorder(), datamodule=data(rows))
    run.save_checkpoint("all/after-fit", weights_only=False)
    whole, resumed = fit(data(rows), max_epochs=2), fit(data(rows), f"all/{saved}", max_epochs=2)
    assert only(resumed.seen, "train") == only(whole.seen, "train")[8:]


@pytest.mark.parametrize(("stage", "index", "steps"), [("train", 2, 8), ("train", 5, 11), ("val", 1, 12)])
def test_a_checkpoint_saved_on_an_exception_serves_the_failed_batch_again(rows, stage, index, steps):
    class Failing(Recorder):
        def record(self, *where):
            if (self.current_epoch, where[0], where[2]) == (1, stage, index):
                raise MemoryError

    with pytest.raises(MemoryError):
        fit(
            data(rows),
            None,
            Failing(),
            callbacks=[OnExceptionCheckpoint(".", "failed")],
            enable_checkpointing=True,
        )
    whole, resumed = fit(data(rows)), fit(data(rows), "failed.ckpt")
    assert resumed.seen == whole.seen[whole.seen.index(only(whole.seen, "train")[steps]) :]


@pytest.mark.parametrize("max_steps", [-1, 1000])
@pytest.mark.parametrize("batch_size", [3, 20, 64])
def test_another_batch_size_loses_nothing_and_still_validates(rows, batch_size, max_steps):
    saver = SaveEverywhere()
    whole = fit(data(rows), callbacks=[saver])
    for done in (1, 3, 5):
        module = fit(data(rows, batch_size=batch_size), f"all/batch-{done}", max_steps=max_steps)
        assert ids(module.seen) == ids(whole.seen)[SAMPLES + 8 * done :]
        assert [len(ids(module.seen, "val", epoch)) for epoch in range(EPOCHS)] == [0, 11, 11, 11]
        assert module.lr_schedulers().last_epoch == EPOCHS


def test_a_batch_too_large_for_the_rest_of_the_epoch_moves_on_with_drop_last(rows):
    whole = fit(data(rows), callbacks=[SaveEverywhere()])
    module = fit(data(rows, batch_size=20, drop_last=True), "all/batch-4")
    assert ids(module.seen) == [number for epoch in (2, 3) for number in ids(whole.seen, epoch=epoch)[:40]]
    assert module.lr_schedulers().last_epoch == EPOCHS


def test_other_data_is_refused_within_an_epoch_and_taken_between_epochs(rows, tmp_path):
    fit(data(rows), callbacks=[SaveEverywhere()])
    grown = write_splits(tmp_path / "grown", train=60)
    with pytest.raises(sk.StateError, match="saved from other data.*end of an epoch"):
        fit(data(grown), "all/batch-2")
    resumed = fit(data(grown), "all/epoch-end", max_steps=1000)
    assert ids(resumed.seen) == ids(fit(data(grown)).seen)[120:]


class Own(pl.LightningDataModule):
    def __init__(self, root):
        super().__init__()
        train = sk.StreamingDataset(root, split="train", shuffle=True, transform={"x": jitter})
        self.train = sk.StreamingDataLoader(train, batch_size=8)
        self.val = sk.StreamingDataLoader(sk.StreamingDataset(root, split="val"), batch_size=8)

    def train_dataloader(self):
        return self.train

    def val_dataloader(self):
        return self.val


@pytest.mark.parametrize("max_steps", [-1, EPOCHS * BATCHES])
def test_a_datamodule_of_ones_own_with_the_callback(rows, max_steps):
    """The callback comes after the one that saves, and the same loaders serve every run."""
    own, saver = Own(rows), SaveEverywhere()
    options = {"max_steps": max_steps, "num_sanity_val_steps": 1}
    whole = fit(own, None, Recorder(one_cycle=True), callbacks=[saver, StreamingCallback()], **options)
    for name, count in saver.saved.items():
        resumed = fit(
            own, f"all/{name}", Recorder(one_cycle=True), callbacks=[StreamingCallback()], **options
        )
        assert_carries_on(resumed, whole, count)


@pytest.mark.parametrize(("one_cycle", "max_steps"), [(False, -1), (True, -1), (False, EPOCHS * BATCHES)])
def test_loaders_of_ones_own_need_no_callback(rows, one_cycle, max_steps):
    saver, options = SaveEverywhere(), {"max_steps": max_steps}
    whole = fit(Own(rows), None, Recorder(one_cycle=one_cycle), callbacks=[saver], **options)
    for name, count in saver.saved.items():
        assert_carries_on(
            fit(Own(rows), f"all/{name}", Recorder(one_cycle=one_cycle), **options), whole, count
        )


@pytest.mark.parametrize("had_callback", [False, True])
def test_checkpoints_of_release_0_2(rows, had_callback):
    """They have a state of version 1. With the callback, they have it within an epoch only."""
    saver = SaveEverywhere()
    whole = fit(Own(rows), callbacks=[saver])
    for name, count in saver.saved.items():
        saved = torch.load(f"all/{name}", weights_only=True)
        point, (state,) = saved.pop("streamkit"), saved["loops"]["fit_loop"]["state_dict"]["combined_loader"]
        for key in ("streamkit", "streams", "removed", "since", "view", "data"):
            del state[key]
        state["version"] = 1
        if had_callback:
            within = point.pop("done")
            saved["streamkit"] = point | {"loader": state if within else None}
        torch.save(saved, "earlier")
        assert_carries_on(fit(data(rows), "earlier", max_steps=1000), whole, count)


class Several(Recorder):
    def training_step(self, batches, batch_idx):
        self.seen.append(
            [self.current_epoch, batch_idx, *(batch and batch["id"].tolist() for batch in batches)]
        )
        return self.loss(batches[0])


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_several_loaders_resume_exactly(rows, mode):
    def run(path=None, callbacks=()):
        sets = [sk.StreamingDataset(rows, split=split, shuffle=True) for split in ("train", "val")]
        module, loaders = Several(), [sk.StreamingDataLoader(sets[0], 8), sk.StreamingDataLoader(sets[1], 3)]
        options = {"max_epochs": 3, "limit_val_batches": 0, "callbacks": [*callbacks]}
        trainer(**options).fit(module, CombinedLoader(loaders, mode), ckpt_path=path, weights_only=True)
        return module.seen

    whole = run(callbacks=[saver := SaveEverywhere()])
    assert len({str(step[3]) for step in whole if not step[1]}) == 3
    for name, count in saver.saved.items():
        assert run(f"all/{name}") == whole[count:], name


class Wrapper:
    def __init__(self, *arguments, **options):
        self.loader = sk.StreamingDataLoader(*arguments, **options)

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize(("other", "workers"), [(DataLoader, 0), (DataLoader, 2), (Wrapper, 0)])
def test_another_loader_resumes_between_epochs_and_is_refused_within_one(rows, other, workers):
    def run(path=None, kind=other, callbacks=(), epoch=None):
        module, dataset = Recorder(), sk.StreamingDataset(rows, split="train", shuffle=True, epoch_size=32)
        if epoch is not None:
            dataset.set_epoch(epoch)
        options = {"max_epochs": 3, "limit_val_batches": 0, "callbacks": [*callbacks]}
        trainer(**options).fit(
            module, kind(dataset, 8, num_workers=workers), ckpt_path=path, weights_only=True
        )
        return ids(module.seen)

    whole = run(callbacks=[SaveEverywhere()])
    assert run("all/epoch-end") == whole[64:]
    with pytest.raises(sk.StateError, match="a streamkit.StreamingDataLoader itself"):
        run("all/batch-2")
    for epoch in (None, 0):
        with pytest.raises(sk.StateError, match=r"saved with other loaders.*set_epoch\(1\)"):
            run("all/batch-2", sk.StreamingDataLoader, epoch=epoch)
    for kind in (other, sk.StreamingDataLoader):
        assert run("all/batch-2", kind, epoch=1) == whole[32:]


@pytest.mark.parametrize("name", ["batch-1", "epoch-end"])
def test_streams_go_on_from_their_own_places_under_other_weights(rows, tmp_path, name):
    write_rows((other := tmp_path / "other") / "train", 70, 500)

    def mix(share, **options):
        streams = [sk.Stream(rows, proportion=share), sk.Stream(other, proportion=1 - share)]
        return StreamingDataModule(streams=streams, epoch_size=16, batch_size=8, **options)

    saver = SaveEverywhere()
    before = fit(mix(0.25), callbacks=[saver], max_epochs=2).seen[: saver.saved[name]]
    options = {"on_change": "continue"} if name == "batch-1" else {}
    if options:
        with pytest.raises(sk.StateError, match='on_change="continue"'):
            fit(mix(0.75), f"all/{name}")
    seen = ids(before) + ids(fit(mix(0.75, **options), f"all/{name}", max_epochs=7).seen)
    assert sorted([number for number in seen if number < 500][:46]) == list(range(46))
    assert max(Counter(number for number in seen if number >= 500).values()) == 1


def test_loaders_that_are_reloaded_with_other_weights_repeat_nothing(rows):
    class Curriculum(pl.LightningDataModule):
        def train_dataloader(self):
            size = 8 + self.trainer.current_epoch
            return sk.StreamingDataLoader(sk.StreamingDataset(rows, split="train", epoch_size=size), 8, True)

    seen = ids(fit(Curriculum(), max_epochs=5, reload_dataloaders_every_n_epochs=1).seen)
    assert sorted(seen[:46]) == list(range(46))


def test_skipping_after_a_resume_and_looking_at_a_batch_keep_the_epochs_end(rows):
    class Skip(pl.Callback):
        def on_train_start(self, trainer, module):
            trainer.train_dataloader.skip(2)

        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.train_dataloader))

    whole = fit(data(rows), callbacks=[SaveEverywhere()])
    module = fit(data(rows), "all/batch-1", callbacks=[Skip()])
    assert ids(module.seen) == ids(whole.seen)[SAMPLES + 24 :]
    assert [len(ids(module.seen, "val", epoch)) for epoch in range(EPOCHS)] == [0, 11, 11, 11]
    assert module.lr_schedulers().last_epoch == EPOCHS


class Stateful(torch.utils.data.DataLoader):
    def state_dict(self):
        return {"epoch": 1, "sample_in_epoch": 16}

    def load_state_dict(self, state):
        raise NotImplementedError


class FromEpochOne(StreamingDataModule):
    def train_dataloader(self):
        loader = super().train_dataloader()
        loader.set_epoch(1)
        return loader


@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, Stateful])
def test_swapping_the_datamodule_within_an_epoch_is_refused_until_told_to_start_it_again(rows, loader):
    plain = loader(sk.LocalDataset(rows, "train"), batch_size=8)
    trainer(max_epochs=2, callbacks=[SaveEverywhere()]).fit(Recorder(), plain)
    whole = fit(data(rows))
    with pytest.raises(sk.StateError, match=r"other loaders.*set_epoch\(1\).*`train_dataloader`"):
        fit(data(rows), "all/batch-2")
    assert ids(fit(FromEpochOne(rows, batch_size=8), "all/batch-2").seen) == ids(whole.seen)[SAMPLES:]
    assert ids(fit(data(rows), "all/epoch-end", max_steps=1000).seen) == ids(whole.seen)[2 * SAMPLES :]


@pytest.mark.parametrize("limit", [None, 3])
def test_another_loaders_checkpoints_from_the_end_of_an_epoch_load(rows, limit):
    plain, saver = DataLoader(sk.LocalDataset(rows, "train"), batch_size=8), ModelCheckpoint("best")
    options = {"limit_train_batches": limit, "limit_val_batches": 0}
    run = trainer(max_epochs=2, callbacks=[SaveEverywhere(), saver], enable_checkpointing=True, **options)
    run.fit(Recorder(), plain)
    run.save_checkpoint("after")
    for path in (f"all/batch-{limit or BATCHES}", "all/epoch-end", saver.best_model_path, "after"):
        assert {line["epoch"] for line in fit(data(rows), path, max_epochs=3, **options).seen} == {2}


@pytest.mark.parametrize("checkpoint", ["batch-2", "epoch-end"])
def test_a_checkpoint_resumes_after_an_append(tmp_path, checkpoint):
    rows, saver = write_splits(tmp_path / "rows", SAMPLES), SaveEverywhere()
    whole = fit(data(rows), callbacks=[saver], max_epochs=2)
    with sk.MDSWriter(f"{rows}/train", mode="append") as writer:
        for number in range(SAMPLES, 70):
            writer.write({"id": number, "x": torch.zeros(4)})
    resumed = fit(data(rows), f"all/{checkpoint}", max_epochs=3)
    rest = only(whole.seen[saver.saved[checkpoint] :], "train")
    assert [line["x"] for line in only(resumed.seen, "train", 1)] == [line["x"] for line in rest]
    assert sorted(ids(resumed.seen, epoch=2)) == list(range(70))
