"""What release 0.3 stored still opens, resumes and finishes."""

import json
import shutil

import pytest

import streamkit as sk
from tests.compat import release_0_3 as release
from tests.compat.release_0_3 import APPENDED, CORRECTED, DELETED, FIRST, MEANING, STORED
from tests.compat.test_release_0_2 import values

pytestmark = pytest.mark.colab
STATES = json.loads((STORED / "states.json").read_text())


def written(version):
    samples = {n: release.sample(n) for n in [*FIRST, *(APPENDED if version >= 2 else ())]}
    if version >= 3:
        samples[CORRECTED]["label"] = 0
    return [sample for n, sample in samples.items() if version < 4 or n not in DELETED]


@pytest.mark.parametrize(("name", "version"), [*(("changed", n) for n in (1, 2, 3, 4)), ("pruned", 4)])
def test_each_version_reads_value_for_value_with_its_meaning(name, version):
    dataset = sk.StreamingDataset(STORED / name, version=version)
    assert values(sorted(dataset, key=lambda sample: sample["n"])) == values(written(version))
    assert dataset.classes == MEANING["classes"]
    assert dataset.kinds == {"image": "photo", "outline": "mask", "label": "label"}


@pytest.mark.parametrize("name", STATES)
def test_a_state_resumes_in_the_pinned_order(name, tmp_path):
    loader = release.loader(name, tmp_path)
    loader.load_state_dict(STATES[name]["state"])
    assert [release.tokens(loader), release.tokens(loader)] == STATES[name]["epochs"]


@pytest.mark.parametrize("name", ["changed", "pruned"])
def test_a_held_out_sample_stays_held_out_after_more_changes(name, tmp_path):
    dest = shutil.copytree(STORED / name, tmp_path / "dest")
    # Builds of Pillow compress the same image to other bytes.
    appended = release.upload(range(56, 80), dest, mode="append", on_conflict="keep")
    assert appended.samples == {"": 80 - len(DELETED)}
    view, _ = release.RUNS["held out"]
    pinned = {row[0] - 1 for batch in STATES["held out"]["epochs"][1] for row in batch}
    assert {sample["n"] for sample in view(sk.StreamingDataset(dest)) if sample["n"] < 64} == pinned


def test_an_unfinished_upload_keeps_its_shards(tmp_path):
    dest = shutil.copytree(STORED / "unfinished", tmp_path / "dest")
    kept = len(list(dest.rglob("*.mds")))
    resumed, fresh = (release.upload_rows(tmp_path, tmp_path / name) for name in ("dest", "fresh"))
    assert 0 < resumed.written == fresh.written - kept < fresh.written
    assert values(sk.StreamingDataset(dest)) == values(sk.StreamingDataset(tmp_path / "fresh"))
