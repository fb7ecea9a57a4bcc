"""Packed rows and batches by length, with transformers' own model and trainer."""

import numpy as np
import pytest

import streamkit as sk
from tests.huggingface.ranks import run

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("processes", [1, 2])
def test_a_packed_batch_has_the_loss_of_its_documents_one_by_one(tmp_path, processes):
    chance = np.random.default_rng(0)
    with sk.MDSWriter(tmp_path / "data") as writer:
        for length in chance.integers(2, 20, 45):
            writer.write({"input_ids": chance.integers(0, 50, length).tolist()})
    for found in run("packed_losses", processes, str(tmp_path / "data"), str(tmp_path / "run")):
        for name, (packed, alone) in found.items():
            assert packed == pytest.approx(alone, abs=1e-4), name


def test_group_by_length_resumes_and_accelerate_gathers_uneven_batches(texts, tmp_path):
    ranks = run("grouped_by_length", 2, texts(97), str(tmp_path))
    batches = [batch for whole, _, _ in ranks for batch in whole["batches"][0]]
    assert sorted(i for batch in batches for i in batch) == list(range(97))
    assert np.mean([np.ptp(np.array(batch) % 5) for batch in batches]) < 1
    for whole, resumed, metrics in ranks:
        assert resumed["batches"] == {0: whole["batches"][0][5:], 1: whole["batches"][1]}
        assert resumed["weights"] == whole["weights"] and sorted(metrics) == list(range(97))
