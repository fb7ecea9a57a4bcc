"""The dataset under torch's own `DataLoader`."""

import copy
import itertools
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

import streamkit as sk
from tests.support.http_store import http_store
from tests.support.reading import flat, ids, loaders, size_of


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_epochs_advance_and_a_resume_applies_once(numbers, tmp_path, workers):
    (ours,) = loaders(numbers(103), 1, 8)
    expected = [ids(ours) for _ in range(4)]
    dataset = sk.StreamingDataset(numbers(103), local=tmp_path, shuffle=True, batch_size=8)
    loader = DataLoader(dataset, 8, **workers)
    assert len(loader) == 13
    for epoch in expected[:2]:
        torch.manual_seed(0)  # so the workers' seeds do not tell the iterations apart
        assert ids(loader) == epoch
    assert ids(itertools.islice(loader, 3)) == expected[2][:3]
    dataset.load_state_dict(dataset.state_dict(24))
    assert [ids(loader), ids(loader)] == [expected[2][3:], expected[3]]
    dataset.set_epoch(1)
    assert ids(loader) == expected[1]


def by_rank(folder, ranks, batch_size, **options):
    datasets = [
        sk.StreamingDataset(folder, world=sk.World(rank, ranks), shuffle=True) for rank in range(ranks)
    ]
    loaders = [DataLoader(dataset, batch_size, **options) for dataset in datasets]
    found = [ids(loader) for loader in loaders]
    assert {len(batches) for batches in found} == {len(loaders[0])}
    return found


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_take_equal_steps_and_repeat_nothing_if_each_has_a_last_batch(numbers, workers):
    found = by_rank(numbers(103), 4, 8, num_workers=workers)
    assert sorted(flat(flat(found))) == list(range(103))
    assert found == [ids(loader) for loader in loaders(numbers(103), 4, 8)]


def test_ranks_take_equal_steps_in_any_case(numbers):
    with pytest.warns(sk.StreamkitWarning, match="1 sample"):
        assert sorted(Counter(flat(flat(by_rank(numbers(103), 4, 5)))).values()) == [1] * 102 + [2]
    with pytest.warns(sk.StreamkitWarning, match="1 sample"):  # 52 and 51 would make 4 and 3 whole batches
        by_rank(numbers(103), 2, 13, drop_last=True)
    with pytest.warns(sk.StreamkitWarning, match="1 sample"):
        assert {len(list(loader.dataset)) for loader in loaders(numbers(103), 4, 1)} == {26}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}])
def test_a_view_made_in_the_epoch_loop_takes_the_next_epoch(numbers, workers):
    (ours,), dataset = loaders(numbers(103), 1, 8), sk.StreamingDataset(numbers(103), shuffle=True)
    for _ in range(3):
        assert ids(DataLoader(dataset.subset(range(103)), 8, **workers)) == ids(ours)


def test_persistent_workers_refuse_a_state_of_another_order(numbers):
    (other,) = loaders(numbers(103), 1, 8, shuffle_seed=1)
    dataset = sk.StreamingDataset(numbers(103), shuffle=True)
    ids(loader := DataLoader(dataset, 8, num_workers=1, persistent_workers=True))
    dataset.load_state_dict(other.state_dict())
    with pytest.raises(sk.ConfigError, match="Build the DataLoader after"):
        ids(loader)
    assert ids(DataLoader(dataset, 8, num_workers=1, persistent_workers=True)) == ids(other)


CHOOSING_BY_LEN = {
    "random_split": lambda data: torch.utils.data.random_split(data, [0.5, 0.5])[0],
    "Subset": lambda data: torch.utils.data.Subset(data, range(len(data) // 2)),
    "DistributedSampler": lambda data: data.subset(list(torch.utils.data.DistributedSampler(data, 2, 0))),
    "RandomSampler": lambda data: data.subset(list(torch.utils.data.RandomSampler(data))[:12]),
}


@pytest.mark.parametrize("name", CHOOSING_BY_LEN)
def test_choosing_samples_by_a_len_that_is_a_share_is_refused(numbers, name):
    def read(**options):
        return flat(ids(DataLoader(CHOOSING_BY_LEN[name](sk.StreamingDataset(numbers(24), **options)), 4)))

    assert len(set(read())) == 12
    for options in ({"world": sk.World(0, 4)}, {"epoch_size": 8}):
        with pytest.raises(sk.ConfigError, match="this rank's share.*own `random_split`"):
            read(**options)


def test_a_copy_counts_its_own_epochs(numbers):
    dataset = sk.StreamingDataset(numbers(103), shuffle=True)
    list(dataset)
    twin = copy.deepcopy(dataset)
    assert [sample["id"] for sample in twin] == [sample["id"] for sample in dataset]


def test_indexing(numbers):
    for dataset in (sk.StreamingDataset(numbers(103)), sk.LocalDataset(numbers(103))):
        assert [dataset[index]["id"] for index in (0, 102, -1, torch.tensor(9))] == [0, 102, 102, 9]
        assert [sample["id"] for sample in dataset[98::2]] == [98, 100, 102]
        with pytest.raises(IndexError, match="has 103"):
            dataset[103]
    assert sorted(flat(ids(DataLoader(dataset, 8, shuffle=True)))) == list(range(103))


def test_workers_do_not_multiply_a_cold_start(numbers, tmp_path):
    folder = numbers(512, per_shard=64, width=16384)
    with http_store(folder) as server:
        dataset = sk.StreamingDataset(server.url, local=tmp_path, shuffle=True, batch_size=16)
        assert sum(len(batch["id"]) for batch in DataLoader(dataset, batch_size=16, num_workers=3)) == 512
    assert server.shard_bytes <= 1.05 * size_of(folder)
