"""`streamkit plan --samples`, from a trial upload to the whole one."""

import json

import pytest

import streamkit as sk
from tests.support.uploads import run


def uploaded(folder, count, **options):
    samples = [{"key": str(number), "data": bytes(20_000)} for number in range(count)]
    sk.convert(samples, folder, workers=1, progress=False, **options)
    return folder


def plan(*arguments):
    return json.loads(run("plan", *arguments, "--shuffle-window=2", "--json"))


@pytest.mark.parametrize("options", [{}, {"shard_size": "1MB"}])
def test_a_trial_smaller_than_a_shard_foretells_the_whole_upload(tmp_path, options):
    foretold = plan(uploaded(tmp_path / "trial", 10, **options), "--samples=2000")
    whole = plan(uploaded(tmp_path / "whole", 2000, **options))
    for name in ("shards", "stored", "least_disk"):
        assert foretold[name] == pytest.approx(whole[name], rel=0.15), name


@pytest.mark.parametrize(("options", "megabytes"), [({}, 64), ({"shard_size": "1MB"}, 1)])
def test_only_the_default_size_of_shard_grows_with_the_total(tmp_path, options, megabytes):
    foretold = plan(uploaded(tmp_path, 10, **options), "--samples=2M")
    assert foretold["stored"] / foretold["shards"] == pytest.approx(megabytes * 2**20, rel=0.05)
