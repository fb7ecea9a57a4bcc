"""Each column takes its own way to the batch, and every way gives the same batch."""

import time
from itertools import pairwise

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import streamkit as sk
from tests.support.reading import unchanged


def record(number, width):
    return {
        "key": f"é{number}",
        "wide": torch.full((width,), number, dtype=torch.bfloat16),
        "nested": {"array": np.arange(3) + number, "flag": number % 2 == 0, "scalar": np.float32(number)},
        "complex": np.array(number + 1j),
        "tokens": torch.arange(number % 5),
        "score": None if number % 7 == 3 else number / 2,
        "number": number,
    }


@pytest.fixture(scope="module", params=[4, 20_000], ids=["small", "large"])
def records(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("records")
    with sk.MDSWriter(out, size_limit=20 * request.param + 6000) as writer:
        for number in range(40):
            writer.write(record(number, request.param))
    return out


def plain(value):
    """In a form whose equality covers types and dtypes."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.tolist()
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    return type(value), list(map(plain, value)) if isinstance(value, list | tuple) else value


def doubled(value):
    return 2 * value


def refuse_some(number):
    if number % 4 == 1 or 8 <= number < 16:
        raise ValueError("no good")
    return number


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("options", "loader"),
    [
        ({}, {}),
        ({}, {"pad": True}),
        (
            {"columns": ["number", "nested.array", "nested", "tokens"], "as_tuple": True},
            {"pad": {"tokens": -1}},
        ),
        ({"transform": {"wide": doubled, "nested.scalar": doubled}}, {}),
        ({"transform": {"number": refuse_some}, "on_error": "skip"}, {}),
        ({"transform": {"number": refuse_some}, "on_error": "skip"}, {"collate_fn": unchanged}),
        ({"columns": ["key", "wide", "nested", "complex", "number"]}, {"collate_fn": unchanged}),
        ({"columns": ["wide", "score"], "as_tuple": True}, {"batch_size": None}),
    ],
)
def test_batches_are_the_same_by_column_and_by_sample(records, options, loader, workers):
    loader = {"batch_size": 8} | loader
    by_column = sk.StreamingDataLoader(sk.StreamingDataset(records, **options), num_workers=workers, **loader)
    # A column that a transform sees is decoded sample by sample.
    touched = {tuple(options.get("columns", record(0, 1))): unchanged} | options.get("transform", {})
    by_sample = sk.StreamingDataLoader(
        sk.StreamingDataset(records, **options | {"transform": touched}), **loader
    )
    assert plain(list(by_column)) == plain(list(by_sample))


@pytest.mark.parametrize("transform", [None, {"tokens": doubled}])
def test_a_collate_fn_gets_a_fixed_column_as_rows_of_one_block(records, transform):
    def gaps(samples):
        return {b["wide"].data_ptr() - a["wide"].data_ptr() - a["wide"].nbytes for a, b in pairwise(samples)}

    dataset = sk.StreamingDataset(records, transform=transform)
    assert list(sk.StreamingDataLoader(dataset, 8, collate_fn=gaps)) == [{0}] * 5


def test_a_padded_column_does_not_send_large_fixed_ones_through_workers(tmp_path):
    with sk.MDSWriter(tmp_path) as writer:
        for number in range(8):
            writer.write(record(number, 20_000))
    before = psutil.Process().children()
    loader = sk.StreamingDataLoader(sk.StreamingDataset(tmp_path), 4, num_workers=2, pad=True)
    assert [batch["tokens"].shape for batch in loader] == [(4, 3), (4, 4)]
    assert not set(psutil.Process().children()) - set(before)


def test_columns_of_a_tuple_keep_their_numbers_in_another_order(tmp_path):
    with sk.MDSWriter(tmp_path) as writer:
        for number in range(2):
            writer.write((torch.tensor([number]), 10 + number, torch.tensor([20 + number])))
    dataset = sk.StreamingDataset(tmp_path, columns=[2, 0], transform={0: doubled})
    for kind in (sk.StreamingDataLoader, DataLoader):
        assert [column.tolist() for column in next(iter(kind(dataset, 2)))] == [[[20], [21]], [[0], [2]]]


def slowly(value):
    time.sleep(0.05)
    return value


@pytest.mark.parametrize(
    ("stage", "options", "loader"),
    [("transform", {"transform": slowly}, {}), ("collate", {}, {"collate_fn": slowly})],
)
def test_stats_name_the_slowest_stage(numbers, stage, options, loader):
    loader = sk.StreamingDataLoader(sk.StreamingDataset(numbers(8), **options), 1, **loader)
    list(loader)
    stats = loader.stats()
    assert stats.slowest_stage == stage and stats[f"{stage}_seconds"] >= 0.4 and stage in str(stats)
    assert all(isinstance(value, int | float) for value in stats.values())
