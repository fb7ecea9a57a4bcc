"""One order, whatever the topology; every sample once; every rank the same steps."""

import warnings
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamkit as sk
from tests.support.reading import flat, global_batches, ids, loaders, shard_infos

SIZES = st.sampled_from([(24, 3), (103, 8), (250, 5), (409, 40)])

# Saved states resume by position, so these may never change.
GOLDEN = {
    "default": [33, 91, 51, 15, 64, 26, 89, 49, 7, 67, 25, 94],
    "epoch 5": [56, 18, 80, 46, 100, 59, 22, 75, 35, 97, 52, 12],
    "seed": [102, 57, 22, 79, 33, 98, 60, 11, 74, 36, 88, 49],
    "window": [51, 49, 22, 94, 20, 93, 48, 52, 50, 53, 18, 89],
    "subset": [93, 51, 3, 69, 18, 78, 36, 90, 42, 96, 54, 9],
    "epoch_size": [46, 101, 57, 71, 28, 87, 40, 3, 60, 17, 84, 37],
    "proportion": [33, 1000, 91, 51, 1015, 15, 64, 1007, 26, 89, 1023, 49],
    "repeat and choose": [1000, 1015, 1007, 33, 1023, 1012, 1004, 1020, 1010, 1021, 91, 1014],
    "rank 1 of 4": [33, 64, 7, 47, 81, 19, 58, 97],
    "rank 3 of 4, replicated": [91, 15, 26, 49, 67, 94, 5, 21],
}


def order(loader, epoch=0):
    loader.set_epoch(epoch)
    return flat(ids(loader))


@pytest.mark.colab
def test_golden_orders(numbers):
    data, other = numbers(103), numbers(24, 3, first=1000)
    assert [shard.samples for shard in shard_infos(data)] == [8] * 12 + [7]

    def start(epoch=0, remote=data, subset=None, **options):
        dataset = sk.StreamingDataset(remote, shuffle=True, **options)
        dataset = dataset.subset(subset) if subset else dataset
        return order(sk.StreamingDataLoader(dataset, 16), epoch)[:12]

    mixed = [sk.Stream(data, proportion=2), sk.Stream(other, proportion=1)]
    counted = [sk.Stream(data, choose=10), sk.Stream(other, repeat=2.5)]
    found = {
        "default": start(),
        "epoch 5": start(5),
        "seed": start(shuffle_seed=1),
        "window": start(shuffle_window=4),
        "subset": start(subset=range(0, 103, 3)),
        "epoch_size": order(loaders(data, 1, 16, epoch_size=210)[0])[100:112],
        "proportion": start(remote=None, streams=mixed),
        "repeat and choose": start(remote=None, streams=counted),
        "rank 1 of 4": ids(loaders(data, 4, 8)[1])[0],
        "rank 3 of 4, replicated": ids(loaders(data, 4, 8, replication=2)[3])[0],
    }
    assert found == GOLDEN


@settings(max_examples=25)
@given(SIZES, st.integers(0, 2**40), st.integers(1, 64), st.integers(1, 4), st.integers(0, 3))
def test_global_batches_are_the_same_on_1_to_4_ranks(numbers, size, seed, window, dozens, epoch):
    found = []
    for ranks in (1, 2, 3, 4):
        group = loaders(numbers(*size), ranks, 12 * dozens // ranks, shuffle_seed=seed, shuffle_window=window)
        for loader in group:
            loader.set_epoch(epoch)
        steps = global_batches(group)
        found.append([*steps[:-2], sorted(flat(steps[-2:]))])
    assert found[1:] == found[:1] * 3
    assert sorted(flat(found[0])) == list(range(size[0]))


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_workers_change_nothing(numbers, tmp_path, ranks, workers):
    (alone,) = loaders(numbers(250, 5), 1, 24)
    group = loaders(numbers(250, 5), ranks, 24 // ranks, workers, local=tmp_path)
    epochs = [global_batches(group) for _ in range(2)]
    assert epochs == [global_batches([alone]) for _ in range(2)]
    assert epochs[0] != epochs[1]


@settings(max_examples=10)
@given(SIZES, st.integers(1, 70))
def test_the_batch_size_only_cuts_the_sequence(numbers, size, batch_size):
    assert order(loaders(numbers(*size), 1, batch_size)[0]) == order(loaders(numbers(*size), 1, 500)[0])


@pytest.mark.parametrize("batch_size", [1, 2, 5, 34])
@pytest.mark.parametrize("count", [1, 2, 7, 103])
def test_every_rank_takes_len_steps_and_every_sample_comes_once(numbers, count, batch_size):
    for ranks in (1, 2, 3, 4):
        group = loaders(numbers(count), ranks, batch_size)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            by_rank = [ids(loader) for loader in group]
        assert {len(batches) for batches in by_rank} == {len(group[0])} == {-(-count // (ranks * batch_size))}
        assert all(1 <= len(batch) <= batch_size for batch in flat(by_rank))
        seen = flat(flat(by_rank))
        repeats = -count % ranks if batch_size == 1 or count < ranks else 0
        assert set(seen) == set(range(count)) and len(seen) == count + repeats
        assert any(warning.category is sk.StreamkitWarning for warning in caught) == bool(repeats)


@pytest.mark.parametrize("count, batch_size, helps", [(103, 1, True), (2, 1, False), (2, 8, False)])
def test_larger_batches_are_advised_only_where_they_avoid_repeats(numbers, count, batch_size, helps):
    with pytest.warns(sk.StreamkitWarning, match="are repeated at the end") as caught:
        ids(loaders(numbers(count), 4, batch_size)[0])
    assert ("batch size above 1 avoids this" in str(caught[0].message)) == helps


def test_drop_last_drops_the_short_global_batch(numbers):
    group = loaders(numbers(103), 3, 4, loader={"drop_last": True})
    assert global_batches(group) == global_batches(loaders(numbers(103), 1, 12))[:8]
    assert len(group[0]) == 8
    with pytest.warns(sk.StreamkitWarning, match="epoch is empty"):
        assert list(loaders(numbers(7), 1, 8, loader={"drop_last": True})[0]) == []


def test_without_shuffle_the_order_is_the_stored_one(numbers):
    assert order(loaders(numbers(103), 1, 10, shuffle=False)[0], 3) == list(range(103))
    assert ids(loaders(numbers(103), 2, 3, shuffle=False)[1])[:2] == [[3, 4, 5], [9, 10, 11]]


def test_a_batch_spreads_over_the_whole_of_a_sorted_dataset(numbers):
    for batch in ids(loaders(numbers(2048), 1, 32)[0]):
        assert len({number // 64 for number in batch}) == 32


def test_a_long_epoch_is_whole_and_is_fetched_once(numbers, tmp_path):
    """Long enough that the downloads are forecast by lanes, and not position by position."""
    streams = [sk.Stream(numbers(2048, 64, 16), repeat=130), sk.Stream(numbers(103, 8, 16, 5000), repeat=9)]
    group = loaders(None, 2, 4000, streams=streams, local=tmp_path, columns=["id"])
    counts = Counter(flat(global_batches(group)))
    assert counts == dict.fromkeys(range(2048), 130) | dict.fromkeys(range(5000, 5103), 9)
    shards = len(shard_infos(numbers(2048, 64, 16))) + len(shard_infos(numbers(103, 8, 16, 5000)))
    assert sum(loader.stats()["cache_misses"] for loader in group) == shards


def test_the_rank_comes_from_the_launcher(numbers, monkeypatch):
    loader = sk.StreamingDataLoader(sk.StreamingDataset(numbers(103), shuffle=True), 4)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert ids(loader) == ids(loaders(numbers(103), 3, 4)[2])
