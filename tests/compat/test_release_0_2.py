"""What release 0.2 stored still opens, resumes and finishes."""

import json
import shutil

import pytest

import streamkit as sk
from tests.compat import release_0_2 as release
from tests.compat.release_0_2 import COUNT, KINDS, QUIET, STORED, VIEWS, upload
from tests.compat.test_stored import epoch, plain
from tests.support.uploads import contents

pytestmark = pytest.mark.colab
CHANGES = {"plain": [], "added": [release.added], "replaced": [release.added, release.replaced]}


def written(name):
    samples = [release.sample(n) for n in range(COUNT)]
    for change in CHANGES[name]:
        samples = [sample | change(sample) for sample in samples]
    return samples


def values(samples):
    return [sorted(plain(sample)) for sample in samples]


@pytest.mark.parametrize("name", CHANGES)
def test_a_dataset_and_its_catalog_read_value_for_value(name, tmp_path):
    dataset, samples = sk.StreamingDataset(STORED / name, local=tmp_path), written(name)
    assert values(dataset) == values(samples)
    rows = dataset.catalog().select(["key", "label", "image_width", "tokens_length"]).to_pylist()
    assert [list(row.values()) for row in rows] == [
        [sample["key"], sample["label"], sample["image"].width, len(sample["tokens"])] for sample in samples
    ]


def test_unfinished_columns_finish_and_keep_their_files(tmp_path):
    dest = shutil.copytree(STORED / "adding", tmp_path / "dest")
    before = {path: path.stat().st_mtime_ns for path in dest.glob("*.mds")}
    assert len(before) > len(list((STORED / "plain").glob("*.mds")))
    sk.add_columns(dest, release.added, **QUIET)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert values(sk.StreamingDataset(dest)) == values(written("added"))


@pytest.mark.parametrize("view", VIEWS)
def test_a_state_resumes_under_its_view_in_the_pinned_order(view):
    saved = json.loads((STORED / "states.json").read_text())[view]
    alone, *pair = (release.loader(view, world) for world in (None, sk.World(0, 2), sk.World(1, 2)))
    for loader in (alone, *pair):
        loader.load_state_dict(saved["state"])
    for batches in saved["epochs"]:
        assert epoch(alone) == batches
        together = [n for loader in pair for batch in epoch(loader) for n in batch]
        assert sorted(together) == sorted(n for batch in batches for n in batch)


@pytest.mark.parametrize("kind", KINDS)
def test_an_unfinished_upload_keeps_its_shards(kind, tmp_path):
    dest = shutil.copytree(STORED / "uploads" / kind / "unfinished", tmp_path / "dest")
    kept = len(list(dest.rglob("*.mds")))
    resumed, fresh = upload(kind, tmp_path, dest), upload(kind, tmp_path, tmp_path / "fresh")
    assert 0 < resumed.written == fresh.written - kept < fresh.written
    for split in fresh.samples:
        ours, theirs = (sk.StreamingDataset(tmp_path / name / split) for name in ("dest", "fresh"))
        assert values(ours) == values(theirs) and ours.catalog() == theirs.catalog()


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_append_is_not_repeated(kind, tmp_path):
    dest = shutil.copytree(STORED / "uploads" / kind / "appended", tmp_path / "dest")
    before = contents(dest)
    assert upload(kind, tmp_path, dest, mode="append", shard_size="16KB").written == 0
    assert contents(dest) == before
    assert upload(kind, tmp_path, dest, time=1_800_000_000, mode="append", shard_size="16KB").written == 0
