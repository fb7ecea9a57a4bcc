"""`StreamingDataModule` given datasets and views."""

from collections import Counter

import pytest
import torch

import streamkit as sk
from streamkit.lightning import StreamingDataModule
from tests.lightning.support import VAL_IDS, Recorder, ids, only, trainer


def members(view):
    return view.load_all()["id"].tolist()


def test_the_parts_of_a_split_train_evaluate_and_resume(rows):
    whole = sk.StreamingDataset(rows, split="train", transform={"x": torch.ones_like})
    train, val, test = whole.random_split([30, 8, 8])

    def run(path=None, **options):
        data = StreamingDataModule(
            train_dataset=train.balanced([0] * 27 + [1] * 3),
            val_dataset=val,
            test_dataset=test,
            train_transform={"x": torch.zeros_like},
            global_batch_size=4,
        )
        module, fit = Recorder(), trainer(max_epochs=2, **options)
        fit.fit(module, data, ckpt_path=path)
        return module.seen, fit, data

    seen, fit, data = run()
    first = ids(seen, epoch=0)
    assert first != sorted(first) and {*first} < {*members(train)}
    assert [Counter(first)[number] for number in members(train)[-3:]] == [5, 5, 5]
    assert ids(seen, "val") == members(val) * 2
    assert torch.cat(fit.predict(Recorder(), data)).tolist() == members(test)
    assert (only(seen, "train")[0]["x"][0][0], only(seen, "val")[0]["x"][0][0]) == (0, 1)
    assert train[0]["x"][0] == 1 and not train.shuffle

    before, stopped, _ = run(max_steps=11)
    stopped.save_checkpoint("stopped.ckpt")
    assert ids(before) + ids(run("stopped.ckpt")[0]) == ids(seen)


def test_a_view_takes_one_splits_place(rows):
    few = sk.StreamingDataset(rows, split="train").filter(lambda row: row["id"] < 5)
    data = StreamingDataModule(rows, train_dataset=few, batch_size=64, epoch_size=10)
    assert sorted(next(iter(data.train_dataloader()))["id"].tolist()) == sorted([*range(5)] * 2)
    assert next(iter(data.val_dataloader()))["id"][0] == VAL_IDS


def test_evaluation_reads_a_mix_once_and_a_subclass_gets_the_transform(rows):
    class Tagged(sk.StreamingDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"index": index}

    streams = [sk.Stream(rows, split=split, proportion=1) for split in ("train", "val")]
    part = Tagged(streams=streams, shuffle=True, epoch_size=8).subset([50, 1, 2])
    data = StreamingDataModule(val_dataset=part, eval_transform={"id": str}, batch_size=64)
    (batch,) = data.val_dataloader()
    assert (batch["id"], batch["index"].tolist()) == (["1", str(VAL_IDS + 4), "2"], [1, 50, 2])


def test_what_would_be_ignored_or_is_missing_is_named(rows):
    whole = sk.StreamingDataset(rows, split="train")
    with pytest.raises(sk.ConfigError, match="`columns` would do nothing"):
        StreamingDataModule(train_dataset=whole, batch_size=4, columns=["x"])
    with pytest.raises(sk.ConfigError, match="not a Subset.*its own `random_split`"):
        StreamingDataModule(train_dataset=torch.utils.data.Subset(whole, [0]), batch_size=4)
    with pytest.raises(sk.NotFoundError, match="Give it `test_dataset`"):
        StreamingDataModule(train_dataset=whole, batch_size=4).test_dataloader()


@pytest.mark.parametrize("max_total", [None, 12])
def test_batch_by_trains_evaluates_and_resumes(rows, max_total):
    def run(path=None, **options):
        batch_by = sk.ByLength(lambda row: 1 + row["id"] % 6, max_total)
        module, fit = Recorder(), trainer(max_epochs=2, **options)
        fit.fit(module, StreamingDataModule(rows, batch_size=4, batch_by=batch_by), ckpt_path=path)
        return module.seen, fit

    seen, _ = run()
    assert sorted(ids(seen, epoch=0)) == sorted(ids(seen, epoch=1)) == list(range(46))
    assert sorted(ids(seen, "val", 0)) == members(sk.StreamingDataset(rows, split="val"))
    spreads = [torch.tensor(line["ids"]).remainder(6).float().std(correction=0) for line in seen]
    assert sum(spreads) / len(spreads) < 0.8
    before, stopped = run(max_steps=5)
    stopped.save_checkpoint("stopped.ckpt")
    assert ids(before) + ids(run("stopped.ckpt")[0]) == ids(seen)
    data, wanted = stopped.datamodule, members(sk.StreamingDataset(rows, split="test"))
    if max_total:
        with pytest.raises(sk.ConfigError, match="test_dataloader"):
            stopped.predict(Recorder(), data)
        assert sorted(torch.cat(stopped.predict(Recorder(), data.test_dataloader())).tolist()) == wanted
    else:
        assert torch.cat(stopped.predict(Recorder(), data)).tolist() == wanted
