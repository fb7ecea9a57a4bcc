"""Transforms, their random numbers, and samples that fail."""

import copy
import os
import pickle
import random

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

import streamkit as sk
from tests.support.children import wait_until
from tests.support.reading import flat, ids, loaders


def draw(sample):
    return {"id": sample["id"], "drawn": (random.random(), np.random.rand(), torch.rand(()).item())}


def draws(batches):
    return {
        number: tuple(column[row].item() for column in batch["drawn"])
        for batch in batches
        for row, number in enumerate(batch["id"].tolist())
    }


def test_each_sample_draws_the_same_numbers_on_any_topology(numbers):
    (alone,) = loaders(numbers(103), 1, 12, transform=draw)
    first, second = draws(alone), draws(alone)
    assert len({*flat(first.values()), *flat(second.values())}) == 2 * 3 * 103
    assert draws(flat(loaders(numbers(103), 3, 5, workers=2, transform=draw))) == first
    assert draws(DataLoader(alone.dataset, 7, num_workers=2)) == first


def test_the_training_process_keeps_its_own_random_numbers(numbers):
    def after(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work()
        return draw({"id": 0})

    (loader,) = loaders(numbers(103), 1, 12, transform=draw, loader={"collate_fn": lambda _: torch.rand(1)})
    assert after(lambda: (list(loader), list(loader.dataset))) == after(lambda: None)


@pytest.fixture
def pairs(tmp_path):
    with sk.MDSWriter(out=tmp_path / "pairs") as writer:
        for number in range(20):
            writer.write({"key": f"p{number}", "A": torch.zeros(4), "B": torch.zeros(4), "label": number})
    return tmp_path / "pairs"


def noisy(tensor):
    return tensor + torch.rand(4) + random.random() + np.random.rand()


@pytest.mark.parametrize(
    ("transform", "same"), [({("A", "B"): noisy}, True), ({"A": noisy, "B": noisy}, False)]
)
def test_columns_in_one_key_share_their_random_numbers(pairs, transform, same):
    dataset = sk.StreamingDataset(pairs, transform=transform, columns=["label", "B", "A"], as_tuple=True)
    label, b, a = next(iter(sk.StreamingDataLoader(dataset, 20)))
    assert label.tolist() == list(range(20)) and len(a.unique()) == 80
    assert torch.equal(a, b) == torch.equal(*dataset[3][1:]) == same


def test_a_transform_sees_names_and_the_tuple_comes_after(pairs):
    dataset = sk.StreamingDataset(
        pairs,
        columns=["key", "label"],
        as_tuple=True,
        transform=lambda s: {"label": -s["label"], "key": s["key"]},
    )
    assert dataset[3] == ("p3", -3)


def fails_on(*bad):
    def transform(sample):
        if sample["label"] in bad:
            raise ZeroDivisionError("no good")
        return sample

    return transform


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failure_names_the_sample_and_loses_no_place(pairs, workers):
    loader = sk.StreamingDataLoader(sk.StreamingDataset(pairs, transform=fails_on(9)), 4, num_workers=workers)
    with pytest.raises(
        sk.SampleError, match=r"Sample 9 \(key 'p9', row 9 of .*shard.*ZeroDivisionError: no good"
    ):
        list(loader)
    assert loader.state_dict()["position"] == 8


@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_logs_each_key_and_keeps_the_steps_equal(pairs, caplog, workers):
    options = {"shuffle": False, "transform": fails_on(2, 3, 8), "on_error": "skip"}
    group = loaders(pairs, 2, 2, workers, **options)
    labels = [[batch["label"].tolist() for batch in loader] for loader in group]
    assert labels == [[[0, 1], [4, 5], [9], [12, 13], [16, 17]], [[4], [6, 7], [10, 11], [14, 15], [18, 19]]]
    assert sorted(message.split("'")[1] for message in caplog.messages) == ["p2", "p3", "p8"]
    assert [loader.stats()["skipped"] for loader in group] == [1, 2]
    assert [len(list(loader.dataset)) for loader in group] == [10, 10]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "transform",
    [fails_on(1, *range(4, 8)), {"label": lambda n: fails_on(1, *range(4, 8))({"label": n})["label"]}],
)
def test_skipping_keeps_batches_whole_under_drop_last(pairs, transform, workers):
    dataset = sk.StreamingDataset(pairs, transform=transform, on_error="skip")
    batches = list(sk.StreamingDataLoader(dataset, 4, drop_last=True, num_workers=workers))
    assert [batch["label"].tolist() for batch in batches[:3]] == [[0, 2, 3, 0], [8] * 4, [8, 9, 10, 11]]
    assert all(
        batch["key"] == [f"p{n}" for n in batch["label"]] and len(batch["A"]) == 4 for batch in batches
    )


SCHEDULE = {"level": 0}


class Level:
    def __init__(self):
        self.value, self.array, self.tensor = 0, np.zeros(1, int), torch.zeros(1, dtype=int)

    def __call__(self, _):
        return int(self.value + self.array[0] + self.tensor[0] + SCHEDULE["level"])


@pytest.mark.parametrize("where", ["value", "array", "tensor", "global"])
def test_workers_see_a_transform_that_changed_between_epochs_and_last_otherwise(pairs, where, monkeypatch):
    level, levels, pids = Level(), [], []
    dataset = sk.StreamingDataset(pairs, transform={"label": level, "key": lambda _: os.getpid()})
    loader = sk.StreamingDataLoader(dataset, 10, num_workers=1)
    for wanted in (0, 1, 1, 2):
        if where == "global":
            monkeypatch.setitem(SCHEDULE, "level", wanted)
        elif where == "value":
            level.value = wanted
        elif int(getattr(level, where)[0]) != wanted:
            getattr(level, where)[0] = wanted
        batches = list(loader)
        levels.append({int(label) for batch in batches for label in batch["label"]})
        pids.append(int(batches[-1]["key"][0]))
    assert levels == [{0}, {1}, {1}, {2}] and pids[0] != pids[1] == pids[2] != pids[3]
    wait_until(
        lambda: not psutil.pid_exists(pids[0]) and not psutil.pid_exists(pids[1]), "old workers live on"
    )


def test_skipping_does_not_hide_a_transform_that_always_fails(pairs):
    with pytest.raises(sk.SampleError, match="20 samples in a row failed"):
        list(loaders(pairs, 1, 4, transform=fails_on(*range(20)), on_error="skip")[0])


class Doubled(sk.StreamingDataset):
    def __getitem__(self, index):
        return {"id": 2 * super().__getitem__(index)["id"]}


class Twice(sk.StreamingDataset):
    def __iter__(self):
        return ({"id": 2 * sample["id"]} for sample in super().__iter__())


@pytest.mark.parametrize("kind", [Doubled, Twice])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_subclass_is_noticed(numbers, kind, workers):
    loader = sk.StreamingDataLoader(kind(numbers(103), shuffle=True), 8, num_workers=workers)
    (plain,) = loaders(numbers(103), 1, 8)
    for _ in range(2):
        assert flat(ids(loader)) == [2 * number for number in flat(ids(plain))]
    assert loader.state_dict() == plain.state_dict()


def test_a_subset_of_a_subclass_keeps_its_code(numbers):
    subset = Doubled(numbers(103)).subset([7, 5])
    assert subset[0] == {"id": 14} and ids(sk.StreamingDataLoader(subset, 2)) == [[10, 14]]
    with pytest.raises(sk.ConfigError, match="Twice's own `__iter__`"):
        Twice(numbers(103)).subset([7, 5])


class Scaled(sk.StreamingDataset):
    def __getitem__(self, index):
        return {"id": self.transform * super().__getitem__(index)["id"]}

    def describe(self):
        return f"times {self.transform}"


@pytest.mark.parametrize(
    "derive",
    [
        copy.copy,
        copy.deepcopy,
        lambda dataset: dataset.subset([0, 1]),
        lambda dataset: dataset.subset([1, 0]).subset([1, 0]),
        lambda dataset: pickle.loads(pickle.dumps(dataset.subset([0, 1]))),
    ],
)
def test_a_copy_or_subset_of_a_subclass_has_attributes_of_its_own(numbers, derive):
    train = Scaled(numbers(2))
    train.transform = 10
    val = derive(train)
    other = copy.copy(val)
    val.transform, other.transform = 20, 30
    for dataset, times in ((train, 10), (val, 20), (other, 30)):
        assert (dataset[1], dataset.describe()) == ({"id": times}, f"times {times}")
        assert ids(sk.StreamingDataLoader(dataset, 2)) == [[0, times]] == ids(DataLoader(dataset, 2))


@pytest.mark.parametrize("name", ["transform", "shuffle", "epoch_size"])
def test_a_setting_that_would_be_ignored_is_refused(numbers, name):
    dataset = sk.StreamingDataset(numbers(2))
    transformed = Doubled(numbers(2), transform=dict)
    for each in (
        dataset,
        dataset.subset([0]),
        sk.LocalDataset(numbers(2)),
        transformed,
        transformed.subset([0]),
    ):
        with pytest.raises(sk.ConfigError, match=f"`{name}` is fixed.*with_options"):
            setattr(each, name, 1)


@pytest.mark.parametrize("kind", [sk.StreamingDataset, Doubled])
def test_with_options_gives_the_same_samples_and_changes_nothing_else(numbers, kind):
    view = kind(numbers(103), shuffle=True, epoch_size=4).subset([7, 5, 90])
    other = view.with_options(transform={"id": lambda n: -n}, columns=["id"], shuffle=False, epoch_size=None)
    times = 2 if kind is Doubled else 1
    assert ids(sk.StreamingDataLoader(other, 4)) == [[-5 * times, -7 * times, -90 * times]]
    assert (other[0], view[0]["id"], view.shuffle, len(view)) == ({"id": -7 * times}, 7 * times, True, 4)
    with pytest.raises(sk.ConfigError, match="cannot change 'split'"):
        view.with_options(split="val")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": {"C": noisy}}, "names 'C'"),
        ({"transform": [noisy]}, "is a list"),
        ({"columns": ["C"]}, "no column 'C'"),
        ({"columns": "A"}, "not a list"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"cache_limit": "lots"}, "not a size"),
    ],
)
def test_wrong_arguments_are_named(pairs, options, message):
    with pytest.raises(sk.ConfigError, match=message):
        sk.StreamingDataset(pairs, **options)


def test_a_missing_split_lists_those_that_exist(pairs):
    with pytest.raises(sk.NotFoundError, match="split='pairs'"):
        sk.StreamingDataset(pairs.parent)


def test_a_transform_that_cannot_reach_a_spawned_worker(pairs):
    (loader,) = loaders(pairs, 1, 4, 1, transform=lambda s: s, loader={"multiprocessing_context": "spawn"})
    with pytest.raises(sk.ConfigError, match="top level of a module"):
        list(loader)


@pytest.mark.parametrize(("mode", "name"), [("L", "1.jpg"), ("CMYK", "1.jpg"), ("RGBA", "1.png")])
def test_an_odd_photo_among_rgb_ones_fails_with_a_remedy_that_works(src, out, mode, name):
    src.mkdir()
    Image.new("RGB", (8, 8)).save(src / "0.jpg")
    Image.new(mode, (8, 8)).save(src / name)
    sk.convert(src, out, workers=1, progress=False)

    def batch(*first):
        recipe = transforms.Compose(
            [*first, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)]
        )
        dataset = sk.StreamingDataset(out, transform={"image": recipe}, compile_transform=False)
        return next(iter(sk.StreamingDataLoader(dataset, 2)))["image"]

    with pytest.raises(sk.SampleError, match=rf"Its image has mode {mode}: .* v2.RGB\(\)"):
        batch()
    assert batch(v2.RGB()).shape == (2, 3, 8, 8)
    with pytest.raises(sk.SampleError, match="division by zero. Mend"):
        batch(lambda image: 1 / (image.mode == "RGB") and image)
