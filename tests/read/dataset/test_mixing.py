"""Streams, `epoch_size`, `replication` and subsets."""

import itertools
from collections import Counter

import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import default_collate

import streamkit as sk
from tests.support.reading import flat, global_batches, ids, loaders, shard_infos, size_of


@pytest.fixture
def streams(numbers):
    folders = [numbers(103), numbers(24, 3, first=1000), numbers(250, 5, first=2000)]
    return lambda *weights: [sk.Stream(folder, **own) for folder, own in zip(folders, weights, strict=False)]


def by_stream(numbers):
    counts = Counter(number // 1000 for number in numbers)
    return [counts[stream] for stream in range(3)]


def test_unweighted_streams_give_every_sample_once(streams):
    seen = flat(ids(loaders(None, 1, 16, streams=streams({}, {}, {}))[0]))
    assert sorted(seen) == [*range(103), *range(1000, 1024), *range(2000, 2250)]


def test_every_global_batch_has_the_proportions(streams):
    mix = streams({"proportion": 0.5}, {"proportion": 0.3}, {"proportion": 0.2})
    steps = global_batches(loaders(None, 2, 10, streams=mix, epoch_size=400))
    assert [by_stream(step) for step in steps] == [[10, 6, 4]] * 20
    counts = Counter(flat(steps))
    assert {counts[number] for number in range(1000, 1024)} == {5}  # whole passes before any repeats
    assert {counts[number] for number in range(103)} == {1, 2}


def test_repeat_and_choose(streams):
    (loader,) = loaders(None, 1, 16, streams=streams({"repeat": 0}, {"repeat": 2.5}, {"choose": 40}))
    first, second = flat(ids(loader)), flat(ids(loader))
    assert by_stream(first) == by_stream(second) == [0, 60, 40]
    chosen = [{number for number in epoch if number >= 2000} for epoch in (first, second)]
    assert len(chosen[0]) == 40 and chosen[0] != chosen[1]


@pytest.mark.parametrize("kind", ["proportion", "repeat", "epoch_size", "subset"])
def test_each_keeps_one_order_and_resumes_elsewhere(streams, kind):
    options = {
        "proportion": {"streams": streams({"proportion": 1}, {"proportion": 3}), "epoch_size": 240},
        "repeat": {"streams": streams({"choose": 48}, {"repeat": 3})},
        "epoch_size": {"streams": streams({}), "epoch_size": "0.24k"},
        "subset": {"streams": streams({}, {}, {})},
    }[kind]

    def group(ranks):
        made = loaders(None, ranks, 12 // ranks, **options)
        subsets = (loader.dataset.subset(range(5, 365, 3)) for loader in made)
        return [sk.StreamingDataLoader(s, 12 // ranks) for s in subsets] if kind == "subset" else made

    alone, before, after = group(1), group(4), group(3)
    seen = global_batches([list(itertools.islice(loader, 4)) for loader in before])
    for loader in after:
        loader.load_state_dict(before[2].state_dict())
    assert seen + global_batches(after) == global_batches(alone)
    assert global_batches(after) == global_batches(alone)


def test_replicas_get_the_same_batches(numbers):
    four = [ids(loader) for loader in loaders(numbers(103), 4, 6, replication=2)]
    two = [ids(loader) for loader in loaders(numbers(103), 2, 6)]
    assert four == [two[0], two[0], two[1], two[1]]
    with pytest.raises(sk.ConfigError, match="replication=2 does not divide the 3"):
        ids(loaders(numbers(103), 3, 6, replication=2)[0])


def test_a_subset_reads_only_its_own_shards(numbers, tmp_path):
    whole = sk.StreamingDataset(numbers(103), local=tmp_path, shuffle=True)
    subset = whole.subset([50, 3, -1, 49, 3])
    assert (subset.size, len(subset), whole.size) == (5, 5, 103)
    assert [sample["id"] for sample in subset[:]] == [50, 3, 102, 49, 3]
    assert subset.subset([False, False, True, True, False])[1]["id"] == 49
    loader = sk.StreamingDataLoader(subset, 2)
    assert sorted(flat(ids(loader))) == [3, 3, 49, 50, 102]
    assert loader.stats()["bytes_fetched"] == sum(shard_infos(numbers(103))[n].raw.size for n in (0, 6, 12))


def test_one_limit_covers_all_streams(numbers, tmp_path):
    folders = [numbers(409, 4), numbers(409, 4, first=1000)]
    mix = [sk.Stream(folder, local=tmp_path / str(n)) for n, folder in enumerate(folders)]
    limit = size_of(folders[0]) // 3
    (loader,) = loaders(None, 1, 16, streams=mix, cache_limit=limit, shuffle_window=8)
    assert len(set(flat(ids(loader)))) == 818
    loader.close()
    assert limit / 2 < sum(path.stat().st_size for path in tmp_path.rglob("*.shard")) <= limit


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (({"proportion": 1}, {"repeat": 1}), {}, "every Stream or to none"),
        (({"repeat": 1}, {}), {"epoch_size": 9}, "Drop `epoch_size`"),
        (({"proportion": 1, "choose": 1},), {}, "only one of"),
        (({"repeat": -1},), {}, "0 or more"),
        (({"proportion": 0}, {"proportion": 0}), {}, "weight above 0"),
        (({},), {"batching_method": "per_stream"}, "batching_method='per_stream' is not supported"),
        (({},), {"remote": "elsewhere"}, "in place of `remote`"),
    ],
)
def test_weights_that_make_no_sense(streams, weights, options, message):
    with pytest.raises(sk.ConfigError, match=message):
        sk.StreamingDataset(streams=streams(*weights), **options)


@pytest.mark.parametrize("indices", [[], [103], [0.5], [[1]]])
def test_indices_that_make_no_subset(numbers, indices):
    with pytest.raises(sk.ConfigError, match="subset"):
        sk.StreamingDataset(numbers(103)).subset(indices)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (({},), {"epoch_size": 40}),
        (({},), {"epoch_size": 150}),
        (({"repeat": 1.5}, {"choose": 5}), {}),
        (({"proportion": 1}, {"proportion": 6}, {"proportion": 2}), {"epoch_size": 90}),
    ],
)
def test_each_epoch_goes_on_where_the_last_stopped(streams, weights, options, shuffle):
    loader, jumping = (
        loaders(None, 1, 16, streams=streams(*weights), shuffle=shuffle, **options)[0] for _ in "ab"
    )
    epochs = [flat(ids(loader)) for _ in range(30)]
    for stream, size in list(enumerate((103, 24, 250)))[: len(weights)]:
        own = [number % 1000 for number in flat(epochs) if number // 1000 == stream]
        passes = [own[start : start + size] for start in range(0, len(own) - size + 1, size)]
        assert len(passes) > 1 and all(sorted(each) == list(range(size)) for each in passes)
        assert len(set(map(tuple, passes))) == (len(passes) if shuffle else 1)
    jumping.set_epoch(17)
    assert flat(ids(jumping)) == epochs[17]


def test_a_long_partial_epoch_fetches_only_the_shards_that_it_reads(numbers, tmp_path):
    """Long enough that its downloads are forecast by lanes. It begins and ends in the middle of a pass."""
    folder, size = numbers(2048, 64, 16), 2048 * 130 + 700
    (loader,) = loaders(folder, 1, 4000, epoch_size=size, local=tmp_path, columns=["id"])
    loader.set_epoch(1)
    assert set(Counter(flat(ids(loader))).values()) <= {129, 130, 131}
    assert loader.stats()["cache_misses"] == len(shard_infos(folder))


def test_a_stream_may_be_a_view_with_its_own_transform_and_weights(numbers):
    first, second = sk.StreamingDataset(numbers(103)), sk.StreamingDataset(numbers(24, 3, first=1000))
    few = first.filter(lambda row: row["id"] < 4).with_options(transform={"id": lambda n: n + 500})
    rare = second.balanced([0] * 23 + [1], epoch_size=46)
    views = [sk.Stream(few, repeat=2), sk.Stream(rare)]
    mix = sk.StreamingDataset(streams=views, columns=["id"], transform={"id": lambda n: -n})
    assert (mix.size, mix.epoch_size, mix[3], mix[4]) == (28, 54, {"id": -503}, {"id": -1000})
    counts = Counter(-number for number in flat(ids(sk.StreamingDataLoader(mix, 8, num_workers=1))))
    assert counts == dict.fromkeys(range(500, 504), 2) | dict.fromkeys(range(1000, 1023), 1) | {1023: 23}
    assert mix.subset([27, 1]).catalog("id").to_pydict() == {"id": [1023, 1]}
    with pytest.raises(sk.ConfigError, match="one stored dataset"):
        sk.StreamingDataset(streams=[sk.Stream(mix)])


@pytest.mark.parametrize(
    ("options", "loader"),
    [
        ({}, {}),
        ({}, {"num_workers": 1, "collate_fn": default_collate}),
        ({"columns": ["id"]}, {}),
        ({"transform": {"x": torch.clone}}, {"num_workers": 1}),
        ({"transform": {"stream": str.lower}}, {}),
        ({"transform": lambda sample: {"id": sample["id"], "stream": sample["stream"]}}, {}),
    ],
)
def test_samples_carry_their_streams_name(streams, options, loader):
    mix = sk.StreamingDataset(streams=streams({"name": "web"}, {"name": "books"}), shuffle=True, **options)
    batches = list(sk.StreamingDataLoader(mix, 8, **loader))
    names = dict(zip(flat(ids(batches)), flat(batch["stream"] for batch in batches), strict=True))
    assert names == dict.fromkeys(range(103), "web") | dict.fromkeys(range(1000, 1024), "books")
    assert (mix[0]["stream"], mix[-1]["stream"]) == ("web", "books")


def test_a_streams_name_is_a_column_of_tuples_and_of_the_catalog(streams, tmp_path):
    mix = sk.StreamingDataset(streams=streams({"name": "web"}, {"name": "books"}), as_tuple=True)
    assert mix.with_options(columns=["id"])[-1] == (1023,)
    names, numbers = next(iter(sk.StreamingDataLoader(mix.with_options(columns=["stream", "id"]), 127)))
    assert [name == "books" for name in names] == (numbers >= 1000).tolist()
    assert mix.filter(pc.field("stream") == "books").size == 24
    with sk.MDSWriter(tmp_path) as writer:
        writer.write({"stream": 1})
    with pytest.raises(sk.ConfigError, match="cannot carry their stream's name"):
        sk.StreamingDataset(streams=[sk.Stream(tmp_path, name="odd")])


@pytest.mark.parametrize("condition", [pc.field("score") > 1, lambda row: (row["score"] or 0) > 1])
def test_a_filter_on_a_column_that_one_stream_lacks_is_refused(numbers, tmp_path, condition):
    with sk.MDSWriter(tmp_path) as writer:
        for number in range(4):
            writer.write({"id": 1000 + number, "score": number})
    web, books = sk.StreamingDataset(tmp_path), sk.Stream(numbers(24))
    with pytest.raises(sk.ConfigError, match=r"lacks 'score'.*Stream\(web.filter"):
        sk.StreamingDataset(streams=[sk.Stream(web), books], columns=["id"]).filter(condition)
    mix = sk.StreamingDataset(streams=[sk.Stream(web.filter(condition)), books], columns=["id"])
    assert sorted(sample["id"] for sample in mix) == [*range(24), 1002, 1003]


def mix_of_classes(folder, *class_lists):
    for number, classes in enumerate(class_lists):
        for name in classes:
            for sample in range(3):
                (folder / str(number) / name).mkdir(parents=True, exist_ok=True)
                (folder / str(number) / name / f"{name}{sample}.txt").write_text(name)
        columns = {"text": "{label}/{key}.txt"}
        sk.convert(folder / str(number), folder / f"{number}.out", columns=columns, workers=1, progress=False)
    return sk.StreamingDataset(streams=[sk.Stream(folder / f"{n}.out") for n in range(len(class_lists))])


def test_streams_that_number_their_classes_differently_are_renumbered(tmp_path):
    mix = mix_of_classes(tmp_path, ["cat", "dog"], ["dog", "emu"])
    assert mix.classes == ["cat", "dog", "emu"]
    assert all(mix.classes[sample["label"]] == sample["text"] for sample in mix)


def test_a_mix_has_the_classes_of_all_streams_that_agree(tmp_path):
    mix = mix_of_classes(tmp_path, ["cat", "dog"], ["cat", "dog", "emu"])
    assert mix.classes == ["cat", "dog", "emu"]
    assert all(mix.classes[sample["label"]] == sample["text"] for sample in mix)
