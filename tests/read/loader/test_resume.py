import io
import itertools
import json
import pickle
import tempfile

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import streamkit as sk
from tests.support.reading import flat, global_batches, ids, loaders, unchanged, write_numbers

TOPOLOGY = st.tuples(st.integers(1, 4), st.sampled_from([0, 0, 1, 3]))
STEPS = 9  # of 12 samples; the last has 7


def take(group, steps):
    return global_batches([list(itertools.islice(loader, steps)) for loader in group])


@settings(max_examples=12)
@example([(1, 0), (2, 1), (3, 3), (4, 0)], [STEPS, 0, STEPS - 1])
@example([(4, 1), (1, 0), (2, 0), (3, 1)], [STEPS - 1, 1, 1])
@given(st.lists(TOPOLOGY, min_size=4, max_size=4), st.lists(st.integers(0, STEPS), min_size=3, max_size=3))
def test_three_resumes_on_other_topologies_and_caches(numbers, tmp_path, topologies, runs):
    (alone,) = loaders(numbers(103), 1, 12)
    expected = flat(global_batches([alone]) for _ in range(6))
    seen, state = [], None
    for (ranks, workers), steps in zip(topologies, [*runs, None], strict=True):
        group = loaders(numbers(103), ranks, 12 // ranks, workers, local=tempfile.mkdtemp(dir=tmp_path))
        for loader in group if state else ():
            loader.load_state_dict(json.loads(state))
        seen += take(group, steps)
        (state,) = {json.dumps(loader.state_dict()) for loader in group}
    later = [global_batches(group) for _ in range(2)]
    assert all(sorted(flat(epoch)) == list(range(103)) for epoch in later)
    assert seen + flat(later) == expected[: len(seen) + 2 * STEPS]


@pytest.mark.parametrize("step", range(STEPS + 1))
def test_a_state_from_every_step(numbers, step):
    (first,) = loaders(numbers(103), 1, 12)
    expected = global_batches(loaders(numbers(103), 1, 12))
    assert take([first], step) == expected[:step]
    group = loaders(numbers(103), 3, 4)
    for loader in group:
        loader.load_state_dict(first.state_dict())
        loader.set_epoch(0)
    assert global_batches(group) == expected[step:]
    first.set_epoch(1)
    assert global_batches(group) == global_batches([first])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_inside_a_bundle_of_small_batches(numbers, workers):
    before, after, whole = loaders(numbers(2048), 1, 3, workers, transform=None) + [
        loaders(numbers(2048), 1, 3, transform=transform)[0] for transform in (None, unchanged)
    ]
    seen = ids(itertools.islice(before, 101))
    after.load_state_dict(before.state_dict())
    assert seen + ids(after) == ids(whole)


def test_another_batch_size_loses_and_repeats_nothing(numbers):
    before, after = loaders(numbers(103), 2, 5), loaders(numbers(103), 3, 7)
    seen = take(before, 3)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert len(after[0]) == 5
    assert sorted(flat(seen + global_batches(after))) == list(range(103))


def test_epochs_advance_unless_they_are_named(numbers):
    (loader,) = loaders(numbers(103), 1, 12, workers=1)
    iter(loader)  # never read
    epochs = [ids(loader), ids(loader), [next(iter(loader))["id"].tolist()], ids(loader)]
    assert len({str(epoch[0]) for epoch in epochs}) == 4
    for number in (3, 3, 0, 1):
        loader.set_epoch(number)
        assert ids(loader) == epochs[number]


def test_a_state_is_plain_and_a_loader_can_be_pickled(numbers):
    (loader,) = loaders(numbers(103), 1, 12)
    iterator = iter(loader)
    next(iterator)
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    copy = pickle.loads(pickle.dumps(loader))
    copy.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert ids(copy) == ids(iterator)


def test_a_state_fits_a_copy_of_the_data_but_no_other(numbers, tmp_path):
    (loader,) = loaders(numbers(103), 1, 12)
    state = loader.state_dict()
    loaders(write_numbers(tmp_path, 103), 1, 5)[0].load_state_dict(state)
    subset = sk.StreamingDataLoader(loader.dataset.subset(range(50)))
    others = [subset, *loaders(numbers(103, first=1), 1, 12), *loaders(numbers(103), 1, 12, epoch_size=50)]
    for other in others:
        with pytest.raises(sk.StateError, match="other data"):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shuffle_seed": 1}, "shuffle_seed=1"),
        ({"shuffle_window": 8}, "shuffle_window=8"),
        ({"shuffle": False}, "shuffle=False"),
        ({"version": 3}, "Upgrade"),
        ({"position": 104}, "damaged"),
        ({"epoch": None}, "damaged"),
        ({"streams": [{}]}, "damaged"),
        ({"sample_in_epoch": 5}, "mosaicml-streaming"),
    ],
)
def test_a_state_of_another_order_is_refused(numbers, change, message):
    (loader,) = loaders(numbers(103), 1, 12, shuffle_seed=9176, shuffle_window=32)
    with pytest.raises(sk.StateError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


class Packing(sk.StreamingDataset):
    def __iter__(self):
        samples = super().__iter__()
        return ({"id": first["id"]} for first, _ in zip(samples, samples, strict=False))


class Dropping(sk.StreamingDataset):
    def __iter__(self):
        return (sample for sample in super().__iter__() if sample["id"] != 2)


class Splitting(sk.StreamingDataset):
    def __iter__(self):
        return (sample for sample in super().__iter__() for _ in range(2))


class Mapping(sk.StreamingDataset):
    def __iter__(self):
        return ({"id": -sample["id"]} for sample in super().__iter__())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Packing, Dropping, Splitting, Mapping])
def test_a_subclass_with_its_own_iter_resumes_exactly_or_is_refused(numbers, kind, workers):
    def loader():
        return sk.StreamingDataLoader(kind(numbers(24, 3)), 4, num_workers=workers, persistent_workers=False)

    whole, stopped, resumed = loader(), loader(), loader()
    epoch = ids(whole)
    assert ids(itertools.islice(stopped, 2)) == epoch[:2]
    if kind is Mapping:
        resumed.load_state_dict(stopped.state_dict())
        assert ids(resumed) == epoch[2:]
    else:
        with pytest.raises(sk.StateError, match="one item for each sample.*`set_epoch`"):
            resumed.load_state_dict(stopped.state_dict())
    resumed.load_state_dict(whole.state_dict())  # the end of an epoch is always exact
    assert resumed.state_dict()["epoch"] == 1 and ids(resumed) == epoch
