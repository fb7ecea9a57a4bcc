"""What scripts written for mosaicml-streaming read from a dataset, and the errors that they catch."""

import copy
import dataclasses
import json
import pickle

import pytest

import streamkit as sk
from tests.support.reading import shard_infos, write_foreign


@pytest.mark.parametrize(
    ("weights", "options", "filled"),
    [
        (({}, {}), {}, [(0.25, 1, 8), (0.75, 1, 24)]),
        (({"proportion": 3}, {"proportion": 1}), {"epoch_size": 16}, [(0.75, 1.5, 12), (0.25, 1 / 6, 4)]),
        (({"repeat": 0}, {"choose": 48}), {}, [(0, 0, 0), (1, 2, 48)]),
    ],
)
def test_a_dataset_fills_in_its_streams_weights(numbers, weights, options, filled):
    streams = [sk.Stream(numbers(count), **own) for count, own in zip((8, 24), weights, strict=True)]
    known = dict.fromkeys(streams)
    for _ in range(2):
        sk.StreamingDataset(streams=streams, shuffle=True, **options)
        assert [(stream.proportion, stream.repeat, stream.choose) for stream in streams] == filled
    assert all(stream in known for stream in streams)


def test_a_stream_keeps_the_weight_that_it_was_given_for_other_data(tmp_path):
    for split, count in {"train": 16, "val": 8}.items():
        write_foreign(tmp_path / split, count)
    streams = [sk.Stream(tmp_path, repeat=2)]
    assert [len(sk.StreamingDataset(streams=streams, split=split)) for split in ("train", "val")] == [32, 16]


def test_shards_and_streams_are_counted(numbers):
    folders = [numbers(103), numbers(24, 3)]
    dataset = sk.StreamingDataset(streams=[sk.Stream(folder) for folder in folders])
    first, second = map(shard_infos, folders)
    assert (dataset.num_streams, dataset.num_shards) == (2, len(first) + len(second))
    assert dataset.samples_per_stream.tolist() == [103, 24]
    assert dataset.shards_per_stream.tolist() == [len(first), len(second)]
    assert dataset.stream_per_shard.tolist() == [0] * len(first) + [1] * len(second)
    counts = [info.samples for info in (*first, *second)]
    assert dataset.samples_per_shard.tolist() == list(map(len, dataset.shards)) == counts
    assert [shard.samples for shard in dataset.shards] == counts
    assert dataset.shards[0].get_raw_size() == (folders[0] / first[0].raw.name).stat().st_size
    dataset.shards = "a subclass's own"


def test_errors_are_also_of_the_kinds_that_mosaic_raises(tmp_path):
    with sk.MDSWriter(tmp_path / "pickled", columns={"x": "pkl"}) as writer:
        writer.write({"x": 1})
    for name, text in {"garbled": "{", "newer": '{"version": 3, "shards": []}'}.items():
        (write_foreign(tmp_path / name, 8) / "index.json").write_text(text)
    (write_foreign(tmp_path / "empty", 8) / "index.json").write_text(json.dumps({"version": 2, "shards": []}))
    shard = write_foreign(tmp_path / "damaged", 8, hashes=["sha1"]) / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    kinds = dict.fromkeys(["pickled", "garbled", "newer", "damaged"], ValueError)
    for name, kind in (kinds | {"empty": RuntimeError, "absent": RuntimeError}).items():
        with pytest.raises(kind) as caught:
            list(sk.StreamingDataset(local=tmp_path / name))
        assert isinstance(caught.value, sk.StreamkitError)


@pytest.mark.parametrize("copied", [lambda s: s, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_used_stream_is_replaced_and_copied_with_the_weight_that_it_was_given(numbers, copied):
    small, large = numbers(8), numbers(24)
    twice, half = sk.Stream(small, repeat=2), sk.Stream(small, proportion=1)
    sk.StreamingDataset(streams=[twice])
    sk.StreamingDataset(streams=[half, sk.Stream(small, proportion=1)])
    twice, half = copied(twice), copied(half)
    assert (twice.choose, half.proportion) == (16, 0.5)
    assert len(sk.StreamingDataset(streams=[twice])) == 16
    with pytest.raises(sk.ConfigError, match="given_weight._asdict"):
        dataclasses.replace(twice, remote=large)
    moved = dataclasses.replace(twice, remote=large, **twice.given_weight._asdict())
    assert len(sk.StreamingDataset(streams=[moved])) == 48
