"""`filter`, `random_split`, `balanced` and `weighted`: what they choose, and the promises that they keep."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamkit as sk
from tests.support.http_store import http_store
from tests.support.reading import (
    flat,
    global_batches,
    ids,
    shard_infos,
    size_of,
    unchanged,
    watched,
    write_foreign,
)

COUNT, OTHER = 600, 1000
LABEL = pc.field("label")


def label(number):
    """Stored sorted: 540, 48 and 12 samples."""
    return (number % OTHER >= 540) + (number % OTHER >= 588)


def write_scans(out, numbers):
    with sk.MDSWriter(out, size_limit=12_500) as writer:
        for n in numbers:
            fields = {"id": n, "label": int(label(n)), "patient": f"p{n * 7 % 90}", "score": n % 4 / 2}
            writer.write(fields | {"age": n if n % 5 else None, "x": torch.full((256,), float(n))})
    return out


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"), range(COUNT))


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """40, 48 and 12 samples of the three classes."""
    return write_scans(tmp_path_factory.mktemp("others"), range(OTHER + 500, OTHER + 600))


@pytest.fixture(scope="module")
def dataset(scans):
    return sk.StreamingDataset(scans, shuffle=True, columns=["id"])


@pytest.fixture(scope="module")
def mix(scans, others):
    def build(first=None, second=None, **options):
        streams = [sk.Stream(scans, **first or {}), sk.Stream(others, **second or {})]
        return sk.StreamingDataset(streams=streams, **{"shuffle": True, "columns": ["id"]} | options)

    return build


def epoch(view, number=0):
    loader = sk.StreamingDataLoader(view, 1000)
    loader.prefetch_next_epoch = False
    loader.set_epoch(number)
    return flat(ids(loader))


def members(view):
    return view.catalog(["id"])["id"].to_pylist()


def classes(numbers):
    return np.bincount([label(number) for number in numbers], minlength=3).tolist()


VIEWS = {
    "filter": lambda d: d.filter((pc.field("id") < 100) | (LABEL > 0)),
    "split": lambda d: d.random_split([0.7, 0.3], stratify="label", group="patient")[1],
    "balanced": lambda d: d.balanced("label"),
    "few weighted": lambda d: d.weighted("score", epoch_size=36),
    "many weighted": lambda d: d.weighted(np.arange(d.size) % 200 // 50, epoch_size=1500),
    "chain": lambda d: d.filter(lambda row: row["id"] > 300).random_split([0.8, 0.2])[0].balanced("label"),
}


def test_a_function_and_an_expression_keep_the_same_samples(dataset):
    wanted = [n for n in range(COUNT) if n % 5 and n > 500 and label(n) < 2]
    by_function = dataset.filter(lambda row: (row["age"] or 0) > 500 and row["label"] < 2)
    by_expression = dataset.filter((pc.field("age") > 500) & (LABEL < 2))
    assert sorted(epoch(by_function)) == wanted == members(by_expression)
    assert epoch(by_function) == epoch(by_expression) == epoch(dataset.subset(wanted))
    assert (by_function.size, by_function[1]["id"], dataset.size) == (len(wanted), wanted[1], COUNT)
    assert members(dataset.subset([590, 3, 545]).filter(LABEL > 0)) == [590, 545]
    assert dataset.filter(pc.scalar(True)).size == COUNT


def test_an_expression_may_give_its_columns_by_number(dataset):
    ages = pc.field(dataset.catalog().column_names.index("age"))
    assert members(dataset.filter((ages > 595) & (LABEL == 2))) == [596, 597, 598, 599]


def test_a_views_catalog_has_its_rows_in_its_order(dataset):
    for numbers in ([3, 77, 590], [590, 3, 3, 77], [3, 3]):
        table = dataset.subset(numbers).catalog("id")
        assert table.to_pydict() == {"id": numbers}
    assert repr(dataset.filter(LABEL > 0)).startswith("<StreamingDataset.filter((label > 0)) of 60 samples")


@pytest.mark.parametrize(
    "rare", [LABEL > 0, lambda row: row["label"] > 0, (torch.arange(COUNT) >= 540).bfloat16()]
)
def test_a_column_may_be_an_expression_a_function_or_values(dataset, rare):
    assert classes(epoch(dataset.balanced(rare, 120))) == [60, 48, 12]
    assert sorted(epoch(dataset.weighted(rare, 60))) == list(range(540, 600))
    assert classes(members(dataset.random_split([0.9, 0.1], stratify=rare)[1]))[0] == 54
    assert [part.size for part in dataset.random_split([0.7, 0.3], group=rare)] == [540, 60]


@pytest.mark.colab
def test_splits_and_draws_never_change(dataset):
    found = [
        members(dataset.random_split([0.99, 0.01])[1]),
        members(dataset.random_split([594, 6], seed=7, stratify="label")[1]),
        members(dataset.random_split([0.99, 0.01], group="patient")[1]),
        members(dataset.random_split([0.9, 0.1], stratify="label", group="patient")[1])[:6],
        epoch(dataset.balanced("label"), 2)[:6],
        epoch(dataset.weighted("score", epoch_size=6), 1),
    ]
    assert found == [
        [15, 94, 428, 429, 449, 494],
        [306, 334, 344, 371, 430, 583],
        [80, 170, 260, 350, 440, 530],
        [3, 19, 29, 44, 45, 56],
        [589, 354, 598, 557, 20, 573],
        [79, 486, 129, 355, 438, 263],
    ]


@settings(max_examples=20)
@given(st.lists(st.integers(1, 10), min_size=1, max_size=4), st.integers(0, 2**70), st.integers(1, 30))
def test_a_split_is_disjoint_complete_and_stratified(dataset, shares, seed, kinds):
    fractions, strata = np.array(shares) / sum(shares), np.arange(COUNT) ** 2 % kinds
    parts = [members(part) for part in dataset.random_split(fractions, seed, stratify=strata)]
    assert sorted(flat(parts)) == list(range(COUNT))
    for part, fraction in zip(parts, fractions, strict=True):
        assert abs(len(part) - fraction * COUNT) < 1
        expected = np.bincount(strata, minlength=kinds) * len(part) / COUNT
        assert np.abs(np.bincount(strata[part], minlength=kinds) - expected).max() < 2


def test_a_split_follows_its_seed_alone_and_favours_no_sample(dataset, scans):
    small = dataset.subset(range(12))
    picked = Counter(flat(members(small.random_split([9, 3], seed)[1]) for seed in range(120)))
    assert len(picked) == 12 and 15 <= min(picked.values()) <= max(picked.values()) <= 45
    other = sk.StreamingDataset(scans, shuffle_seed=1, world=sk.World(1, 2))
    assert members(other.random_split([0.5, 0.5])[0]) == members(dataset.random_split([300, 300])[0])


@pytest.mark.parametrize("seed", range(4))
def test_a_group_stays_on_one_side(dataset, seed):
    parts = dataset.random_split([0.5, 0.25, 0.25], seed, stratify="label", group="patient")
    assert sorted(flat(map(members, parts))) == list(range(COUNT))
    assert sum(len(set(part.catalog()["patient"].to_pylist())) for part in parts) == 90
    assert all(abs(part.size - size) <= 7 for part, size in zip(parts, (300, 150, 150), strict=True))
    # No patient has mostly the rarest class, which is shared out all the same.
    assert all(abs(classes(members(p))[2] - n) <= 1 for p, n in zip(parts, (6, 3, 3), strict=True))

    one_is_half = np.maximum(np.arange(COUNT) // 3, 99)
    sizes = [part.size for part in dataset.random_split([0.7, 0.15, 0.15], seed, group=one_is_half)]
    assert np.abs(np.array(sizes) - [420, 90, 90]).max() <= 3
    three = dataset.random_split([0.9, 0.05, 0.05], seed, group="label")
    assert sorted(part.size for part in three) == [12, 48, 540] and three[0].size == 540


def test_the_copies_of_a_sample_stay_on_one_side(dataset):
    first, second = dataset.subset([*range(20)] * 3).random_split([0.5, 0.5])
    assert (first.size, second.size) == (30, 30) and not {*members(first)} & {*members(second)}


def test_balanced_epochs_have_equal_classes_and_soon_reach_every_sample(dataset):
    view = dataset.balanced("label")
    epochs = [epoch(view, number) for number in range(5)]
    assert [classes(each) for each in epochs] == [[200, 200, 200]] * 5
    assert {(label(n), times) for n, times in Counter(epochs[0]).items()} == {
        *((0, 1), (1, 4), (1, 5), (2, 16), (2, 17))
    }
    assert set(flat(epochs)) == set(range(COUNT))
    assert view.size == len(view) == COUNT and view.load_all()["id"].tolist() == list(range(COUNT))
    assert classes(epoch(dataset.balanced("label", epoch_size="1.62k"))) == [540] * 3


def test_classes_of_one_size_are_balanced_exactly_however_they_are_stored(dataset):
    view = dataset.balanced(np.arange(COUNT) % 2, epoch_size=300)
    assert [sum(n % 2 for n in epoch(view, number)) for number in range(3)] == [150] * 3


def test_a_repeated_class_is_spread_over_the_epoch(dataset):
    for batch in ids(sk.StreamingDataLoader(dataset.balanced("label"), 64))[:-1]:
        assert all(19 <= count <= 24 for count in classes(batch))


@settings(max_examples=20)
@given(st.integers(0, 99), st.integers(1, 3000), st.integers(0, 50), st.sampled_from([1e-300, 1, 1e300]))
def test_a_sample_comes_its_expected_number_of_times_rounded(dataset, seed, size, number, scale):
    random = np.random.default_rng(seed)
    weights = random.pareto(1, COUNT) * (random.random(COUNT) < 0.7)
    counts = np.bincount(epoch(dataset.weighted(weights * scale, size), number), minlength=COUNT)
    assert counts.sum() == size and not counts[weights == 0].any()
    assert np.abs(counts - weights * size / weights.sum()).max() < 1


def test_an_epoch_smaller_than_the_shards_are_many_reaches_them_all(dataset):
    view = dataset.subset(range(0, COUNT, 20)).weighted([1] * 30, epoch_size=4)
    assert set(flat(epoch(view, number) for number in range(13))) == set(range(0, COUNT, 20))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, pa.array, lambda v: pa.chunked_array([v])])
def test_whole_weights_are_counts(dataset, kind):
    view = dataset.subset([7, 2, 599, 300]).weighted(kind([3, 0, 1, 6]), epoch_size=10)
    assert Counter(epoch(view)) == {7: 3, 599: 1, 300: 6}


def test_weights_follow_their_samples_down_a_chain(dataset):
    view = dataset.subset([3, 2, 1, 590]).weighted("score")  # 1.5, 1, 0.5 and 1
    assert Counter(epoch(view.filter(LABEL == 0).weighted([1, 1, 4], 9))) == {3: 3, 2: 2, 1: 4}
    assert Counter(epoch(view.balanced("label", 12))) == {3: 3, 2: 2, 1: 1, 590: 6}
    train, val = dataset.balanced("label").random_split([0.5, 0.5], stratify="label")
    assert not {*epoch(train)} & {*epoch(val)} and classes(epoch(val)) == [100] * 3


def test_the_parts_of_a_split_have_their_own_sizes_but_an_earlier_state_keeps_its(dataset):
    whole = dataset.with_options(epoch_size=100)
    train, val = whole.random_split([0.9, 0.1])
    assert (sorted(epoch(val)), train.epoch_size) == (members(val), 540)
    earlier, resumed = (
        sk.StreamingDataLoader(train.with_options(epoch_size=100), 10),
        sk.StreamingDataLoader(train, 10),
    )
    next(batches := iter(earlier))
    resumed.load_state_dict(earlier.state_dict() | {"version": 1, "streams": []})
    assert ids(resumed) == ids(batches)


def test_a_weighted_view_shuffles_unless_told_not_to(scans):
    assert epoch(sk.StreamingDataset(scans).balanced("label")) == epoch(
        sk.StreamingDataset(scans, shuffle=True).balanced("label")
    )
    in_order = epoch(sk.StreamingDataset(scans, shuffle=False).balanced("label"))
    assert in_order == sorted(in_order)


def test_views_of_a_mix(mix):
    assert sorted(epoch(mix().filter(LABEL == 2))) == [*range(588, 600), *range(1588, 1600)]
    assert np.abs(np.array(classes(epoch(mix().balanced("label", 900)))) - 300).max() <= 2
    assert epoch(mix().weighted([0] * 699 + [1], 3)) == [1599] * 3
    parts = [members(part) for part in mix().random_split([0.9, 0.1])]
    assert len({*flat(parts)}) == 700 and [sum(n >= OTHER for n in part) for part in parts] == [90, 10]


def test_streams_keep_their_weights_under_a_view(mix):
    halves = mix({"proportion": 1}, {"proportion": 1}, epoch_size=120)
    for view, wanted in ((halves.balanced("label"), [20] * 3), (halves.filter(LABEL == 1), [0, 60, 0])):
        seen = epoch(view)
        assert classes(n for n in seen if n < OTHER) == classes(n for n in seen if n >= OTHER) == wanted
    assert classes(epoch(mix({"choose": 30}, {"repeat": 3}).balanced("label"))) == [110] * 3
    for emptied in (lambda: halves.filter(pc.field("id") < 9), lambda: halves.weighted([1] + [0] * 699)):
        with pytest.raises(sk.ConfigError, match=r"from streams that hold \[\d+, 0\]"):
            emptied()


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_has_one_order_equal_steps_and_resumes_on_other_ranks(scans, mix, name, mixed):
    def group(ranks):
        worlds = [{"world": sk.World(rank, ranks), "shuffle": True} for rank in range(ranks)]
        wholes = [mix(**w) if mixed else sk.StreamingDataset(scans, columns=["id"], **w) for w in worlds]
        return [sk.StreamingDataLoader(VIEWS[name](whole), 24 // ranks) for whole in wholes]

    def joined(steps):
        return [*steps[:-2], sorted(flat(steps[-2:]))]

    alone, before, after = group(1), group(2), group(3)
    seen = global_batches([list(itertools.islice(loader, 1)) for loader in before])
    assert before[0].state_dict() == before[1].state_dict()
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[1].state_dict())))
    first = seen + global_batches(after)
    assert joined(first) == joined(global_batches(alone)) and len(first) == len(after[2])
    assert joined(global_batches(after)) == joined(global_batches(alone)) != joined(first)


def test_workers_a_plain_loader_and_a_pickle_change_nothing(scans):
    view = VIEWS["chain"](sk.StreamingDataset(scans, shuffle=True, transform=unchanged, batch_size=16))
    copied, wanted = pickle.loads(pickle.dumps(view)), ids(sk.StreamingDataLoader(view, 16))
    assert ids(sk.StreamingDataLoader(copied, 16, num_workers=2)) == wanted
    assert ids(torch.utils.data.DataLoader(view, 16, num_workers=2, collate_fn=only_ids)) == wanted


def only_ids(samples):
    return {"id": torch.tensor([sample["id"] for sample in samples])}


def test_each_copy_of_a_sample_is_augmented_afresh(scans):
    noisy = sk.StreamingDataset(scans, transform=lambda sample: torch.rand(1).item())
    assert len(set(noisy.weighted([1] + [0] * 599, epoch_size=8))) == 8


def test_a_weighted_subclass_keeps_its_code(scans):
    class Doubled(sk.StreamingDataset):
        def __getitem__(self, index):
            return {"id": 2 * super().__getitem__(index)["id"]}

    view = Doubled(scans).weighted([0, 0, 1] + [0] * 597, epoch_size=2)
    assert view[5] == {"id": 10} and epoch(view) == [4, 4]


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_made_without_a_shard_and_fetches_those_it_needs_once(scans, tmp_path, name):
    infos, limit = shard_infos(scans), size_of(scans) // 4
    ends = np.cumsum([info.samples for info in infos])
    with http_store(scans) as server, watched(tmp_path) as totals:
        options = {"local": tmp_path, "cache_limit": limit, "shuffle_window": 4}
        view = VIEWS[name](sk.StreamingDataset(server.url, shuffle=True, **options))
        assert view.catalog().num_rows == view.size and server.shard_bytes == 0
        needed = [infos[shard].raw for shard in set(np.searchsorted(ends, epoch(view), "right"))]
    assert {sent.name for sent in server.sent if ".mds" in sent.name} == {file.name for file in needed}
    others = [*scans.glob("index.json"), *scans.glob("catalog.*")]
    least = sum(file.size for file in needed) + sum(path.stat().st_size for path in others)
    assert least <= sum(sent.size for sent in server.sent) <= 1.05 * least
    assert max(totals) <= limit


def test_a_long_epoch_fetches_no_shard_that_weighs_nothing(scans, tmp_path):
    """Its downloads are forecast by lanes, and not position by position."""
    infos, weights = shard_infos(scans), np.arange(COUNT) % 200 < 20
    ends = np.cumsum([info.samples for info in infos])
    needed = [infos[shard].raw for shard in set(np.searchsorted(ends, np.flatnonzero(weights), "right"))]
    with http_store(scans) as server:
        options = {"local": tmp_path, "cache_limit": size_of(scans) // 8, "shuffle_window": 2}
        whole = sk.StreamingDataset(server.url, shuffle=True, columns=["id"], **options)
        assert set(Counter(epoch(whole.weighted(weights, 270_000))).values()) == {4500}
    assert {sent.name for sent in server.sent if ".mds" in sent.name} == {file.name for file in needed}
    assert server.shard_bytes <= 1.05 * sum(file.size for file in needed)


def test_a_view_chooses_by_an_added_column_and_fetches_only_its_files(tmp_path):
    stored = write_scans(tmp_path / "scans", range(100))
    before = members(sk.StreamingDataset(stored).random_split([0.5, 0.5])[0])
    original = {path.name for path in stored.iterdir()} - {"index.json"}
    sk.add_columns(stored, {"id": range(100), "twice": range(0, 200, 2)}, on="id", progress=False)
    with http_store(stored) as server:
        whole = sk.StreamingDataset(server.url, local=tmp_path / "cache", shuffle=True, columns=["twice"])
        view = whole.random_split([0.5, 0.5])[0].filter(pc.field("twice") < 40).weighted("twice", 1000)
        assert server.shard_bytes == 0
        (batch,) = sk.StreamingDataLoader(view, 1000)
    assert set(batch["twice"].tolist()) == {2 * n for n in before if 0 < n < 20}
    fetched = {sent.name for sent in server.sent}
    assert not fetched & original and len(fetched - {"index.json"}) == 3  # the catalog, and two shards' files


def test_a_state_is_refused_under_another_view_and_the_difference_is_named(dataset, others):
    def refusal(saved_under, loaded_under):
        with pytest.raises(sk.StateError) as caught:
            sk.StreamingDataLoader(loaded_under).load_state_dict(saved_under.state_dict(0))
        return str(caught.value)

    train, val = dataset.random_split([0.5, 0.5])
    assert "seed=0)[0], with 300 samples an epoch, and this dataset has random_split(" in refusal(train, val)
    assert "seed=1)[0]" in refusal(train, dataset.random_split([0.5, 0.5], seed=1)[0])
    assert "has the view filter((label > 0)), with 60" in refusal(dataset.filter(LABEL > 0), dataset)
    assert "names no view, and this dataset has balanced('label')" in refusal(
        dataset, dataset.balanced("label")
    )
    assert "with 99 samples" in refusal(dataset.balanced("label"), dataset.balanced("label", 99))
    weighed = [dataset.weighted(np.arange(COUNT) + start) for start in (0, 1)]
    assert "both views are weighted(values)" in refusal(*weighed)
    elsewhere = sk.StreamingDataset(others, shuffle=True)
    assert "the stored dataset has changed" in refusal(dataset.filter(LABEL > 0), elsewhere.filter(LABEL > 0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: d.weighted([-1] + [1] * 599), "negative or infinite, such as -1.0 for sample 0"),
        (lambda d: d.weighted([1] * 599 + [np.inf]), "inf for sample 599"),
        (lambda d: d.weighted([1, np.nan] * 300), "300 are None or NaN, such as sample 1's"),
        (lambda d: d.weighted("age"), "120 are None or NaN"),
        (lambda d: d.weighted([0] * 600), "all the weights are zero"),
        (lambda d: d.weighted("score").subset([0, 4]), "all the weights are zero"),
        (lambda d: d.weighted([1, 2]), "each of the 600 samples, but was given 2"),
        (lambda d: d.weighted([]), "was given 0"),
        (lambda d: d.weighted(np.ones((600, 2))), "each of the 600 samples"),
        (lambda d: d.weighted([[1]] * 600), "of type list"),
        (lambda d: d.weighted({0: 1, 1: 5}), "not a dict"),
        (lambda d: d.weighted("patient"), "must be numbers"),
        (lambda d: d.weighted("score", epoch_size=0), "not a count"),
        (lambda d: d.weighted("score", epoch_size=10**20), "more than `len` can count"),
        (lambda d: d.weighted("scroe"), "'scroe'.*score"),
        (lambda d: d.balanced("x"), "'x'.*label.*leaves out 'x'.*add_columns"),
        (lambda d: d.filter(lambda row: row["x"]), "leaves out 'x'.*add_columns"),
        (lambda d: d.weighted(pc.field("x")), "`weighted` cannot work out.*leaves out 'x'"),
        (lambda d: d.balanced(lambda row: row["age"]), "120 are None or NaN"),
        (lambda d: d.balanced("age"), "None or NaN"),
        (lambda d: d.filter(lambda row: row["lable"]), "'lable'.*'label'"),
        (lambda d: d.filter(pc.field("lable") > 0), "No match for.*lable.*'label'"),
        (lambda d: d.filter(pc.field("patient") > 0), "cannot work out"),
        (lambda d: d.filter(lambda row: LABEL > 0), "must return true or false"),
        (lambda d: d.filter(lambda row: torch.ones(2) > 0), "must return true or false"),
        (lambda d: d.filter(LABEL), "needs true or false"),
        (lambda d: d.filter(LABEL > 5), "keeps none of the 600"),
        (lambda d: d.filter("label < 3"), "a function of a row"),
        (lambda d: d.random_split([70, 15, 15]), "add up to 100"),
        (lambda d: d.random_split([0.5, 0.4]), "add up to 0.9"),
        (lambda d: d.random_split([1.5, -0.5]), "each above 0"),
        (lambda d: d.random_split(0.8), "a list of fractions"),
        (lambda d: d.random_split([0.9999, 0.0001]), "an empty part"),
        (lambda d: d.random_split([0.5, 0.5], torch.Generator()), "seed=.*whole number"),
        (lambda d: d.random_split([0.5, 0.5], stratify="lable"), "'lable'"),
        (lambda d: d.random_split([0.5, 0.5], group="age"), "None or NaN"),
        (lambda d: d.random_split([0.25] * 4, group="label"), r"3 group\(s\) cannot fill 4 parts"),
    ],
)
def test_a_view_that_makes_no_sense_is_refused(dataset, make, message):
    with pytest.raises(sk.ConfigError, match=message):
        make(dataset)


def test_a_functions_own_error_names_the_row(dataset):
    with pytest.raises(TypeError, match="was given row 0: .*'age': None"):
        dataset.filter(lambda row: row["age"] > 3)
    with pytest.raises(KeyError, match="`weighted` was given row 540"):
        dataset.weighted(lambda row: {0: 1.0}[row["label"]])


def test_without_a_catalog_only_views_by_column_are_refused(tmp_path):
    foreign = sk.StreamingDataset(write_foreign(tmp_path / "foreign", 20))
    halves = foreign.random_split([0.5, 0.5], stratify=[0, 1] * 10)
    assert sorted(flat(map(epoch, halves))) == list(range(20))
    with pytest.raises(sk.ConfigError, match="streamkit catalog"):
        foreign.balanced("id")
