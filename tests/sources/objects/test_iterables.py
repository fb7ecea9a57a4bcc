"""Generators, and other samples that only come one after another."""

import io
import itertools
import os
from collections import namedtuple

import numpy as np
import pytest
import torch
from PIL import Image

import streamkit as sk
from streamkit.errors import DatasetExistsError
from streamkit.sources.objects import iterables
from tests.support.uploads import by_key, contents, convert, picture, samples
from tests.support.values import FIXED, OTHERS, plain, samples_of


def sorted_by_class(count=1000):
    return ({"n": n, "label": n * 4 // count} for n in range(count))


@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
def test_every_kind_of_value_is_stored_as_from_a_list(out, tmp_path):
    convert(iter(samples_of(FIXED | OTHERS, 6)), out, shuffle=False)
    convert(samples_of(FIXED | OTHERS, 6), tmp_path / "list", shuffle=False)
    assert plain(samples(out)) == plain(samples(tmp_path / "list"))


def test_a_sorted_generator_is_mixed_alike_by_any_number_of_workers(out, tmp_path, monkeypatch):
    monkeypatch.setattr(iterables, "_CHUNK_SAMPLES", 64)
    assert convert(sorted_by_class(), out, shard_size="4KB").written > 8
    stored = samples(out)
    assert sorted((row["n"], row["key"]) for row in stored) == [(n, str(n)) for n in range(1000)]
    assert all(len({row["label"] for row in stored[n : n + 50]}) == 4 for n in range(0, 1000, 50))
    convert(sorted_by_class(), tmp_path / "two", shard_size="4KB", workers=2)
    assert contents(out) == contents(tmp_path / "two")


def test_a_sample_is_taken_as_it_is_when_it_is_given(out):
    Pair = namedtuple("Pair", "x image")

    class Frames(torch.utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            frame = np.zeros(2)
            for n in range(3):
                frame[:] = n
                with Image.open(io.BytesIO(picture(n, "JPEG"))) as image:
                    yield frame, image

    convert(Frames(), out, transform=lambda pair: Pair(*pair), shuffle=False)
    assert [(x.tolist(), image) for x, image in samples(out)] == [
        ([n, n], picture(n, "JPEG")) for n in range(3)
    ]


def test_a_second_run_keeps_the_shards_only_if_the_samples_are_the_same(out, tmp_path, monkeypatch):
    def tensors(last=0):
        return ({"x": torch.full((20,), n + last * (n == 199))} for n in range(200))

    whole = convert(tensors(), tmp_path / "whole", shard_size="4KB").written
    replace, stored = os.replace, itertools.count()

    def interrupted(old, new, **options):
        if str(new).endswith(".mds") and next(stored) == 3:
            raise KeyboardInterrupt
        replace(old, new, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupted)
        convert(tensors(), out, shard_size="4KB")
    assert convert(tensors(), out, shard_size="4KB").written == whole - 3
    assert contents(out) == contents(tmp_path / "whole")
    assert convert(tensors(), out, shard_size="4KB", mode="append").written == 0
    with pytest.raises(DatasetExistsError, match="have changed"):
        convert(tensors(last=1), out, shard_size="4KB")


def test_a_generator_that_fails_publishes_nothing_even_when_skipping(out):
    with pytest.raises(ZeroDivisionError):
        convert(({"x": 1 / n} for n in (2, 1, 0, 3)), out, on_error="skip")
    assert not out.exists()


def test_a_sample_that_cannot_be_made_is_named_or_skipped(out):
    with pytest.raises(sk.SampleError, match="Sample 2 could not be made: ZeroDivisionError"):
        convert(iter((2, 1, 0, 4)), out, transform=lambda n: {"x": 1 / n})
    with pytest.warns(sk.StreamkitWarning, match="Skipped 1 "):
        convert(iter((2, 1, 0, 4)), out, transform=lambda n: {"x": 1 / n}, on_error="skip")
    assert by_key(out) == {"0": {"x": 0.5}, "1": {"x": 1}, "3": {"x": 0.25}}


def test_a_dry_run_ends_though_the_samples_do_not(out, capsys):
    convert(({"n": n} for n in itertools.count()), out, dry_run=True, progress=True)
    assert "reads only the first samples" in capsys.readouterr().out and not out.exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter(()), "has no samples"),
        ({1, 2}, "in a fixed order"),
        (sorted_by_class, "Cannot convert a function"),
        (torch.utils.data.DataLoader(range(4), 2), "batches, not samples"),
    ],
)
def test_what_gives_no_samples_in_order_is_refused(out, source, message):
    with pytest.raises(sk.ConfigError, match=message):
        convert(source, out)


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"shuffle": True, "epoch_size": 7}, {"world": sk.World(1, 2)}]
)
def test_a_streaming_dataset_is_converted_whole_and_by_index(tmp_path, out, options):
    with sk.MDSWriter(tmp_path / "numbers") as writer:
        for n in range(20):
            writer.write({"n": n})
    dataset = sk.StreamingDataset(tmp_path / "numbers", **options)
    convert(dataset, out, workers=2)
    assert {key: sample["n"] for key, sample in by_key(out).items()} == {str(n): n for n in range(20)}
    convert(dataset.subset([15, 3, 8]), tmp_path / "few")
    assert {key: sample["n"] for key, sample in by_key(tmp_path / "few").items()} == {"0": 15, "1": 3, "2": 8}


@pytest.mark.frameworks
def test_tensorflow_s_tensors_become_arrays(out):
    tf = pytest.importorskip("tensorflow")
    columns = {"x": np.arange(6, dtype=np.float32).reshape(3, 2), "y": [7, 8, 9], "name": ["a", "b", "c"]}
    dataset = tf.data.Dataset.from_tensor_slices(columns)
    convert(dataset, out)
    expected = {str(n): dict(sorted(row.items())) for n, row in enumerate(dataset.as_numpy_iterator())}
    assert plain(by_key(out)) == plain(expected)
