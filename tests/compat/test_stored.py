"""What release 0.1 stored still opens, resumes and finishes."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import streamkit as sk
from tests.compat import contents, subsets
from tests.compat.contents import NUMBERS, STORED

pytestmark = pytest.mark.colab


def plain(value):
    """In a form whose equality covers types, shapes and every element."""
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    return type(value), list(map(plain, value)) if isinstance(value, list | tuple) else value


def written(numbers):
    return [plain(contents.sample(n)) for n in numbers]


def epoch(loader):
    return [batch["n"].tolist() for batch in loader]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("name", NUMBERS)
def test_a_dataset_reads_value_for_value(name, cached, tmp_path):
    dataset = sk.StreamingDataset(STORED / name, local=tmp_path if cached else None)
    assert list(map(plain, dataset)) == written(NUMBERS[name])


def test_a_dataset_keeps_which_columns_stack():
    batch = sk.StreamingDataset(STORED / "plain").load_all()
    assert batch["tensor"].shape == (24, 2, 3) and batch["layers"][12].shape == (24, 2)
    assert isinstance(batch["ragged"], list) and isinstance(batch["sometimes"], list)


def test_a_dataset_can_be_appended_to(tmp_path):
    copy = shutil.copytree(STORED / "plain", tmp_path / "copy")
    with sk.MDSWriter(copy, mode="append") as writer:
        writer.write(contents.sample(24))
    assert list(map(plain, sk.StreamingDataset(copy))) == written(range(25))


@pytest.mark.parametrize("name", ["plain", "mixture"])
def test_a_state_resumes_in_the_pinned_order(name):
    saved = json.loads((STORED / f"{name}-state.json").read_text())
    alone, *pair = (contents.loader(name, world) for world in (None, sk.World(0, 2), sk.World(1, 2)))
    for loader in (alone, *pair):
        loader.load_state_dict(saved["state"])
    # As the changelog says, a mix's next epoch now goes on with the passes that this one leaves unfinished.
    for batches in [saved["rest_of_epoch"], saved["next_epoch"]][: 1 if name == "mixture" else 2]:
        assert epoch(alone) == batches
        assert [sorted(a + b) for a, b in zip(*map(epoch, pair), strict=True)] == list(map(sorted, batches))


@pytest.mark.parametrize("name", subsets.SUBSETS)
def test_a_subsets_state_resumes_in_the_pinned_order(name):
    saved = json.loads((STORED.parent / "v0_1_subsets.json").read_text())[name]
    loader = subsets.loader(name)
    loader.load_state_dict(saved["state"])
    assert epoch(loader) == saved["epochs"][0]
    assert epoch(loader) == saved["epochs"][1] or name == "of a mixture"


def test_a_state_of_many_streams_finishes_its_pass_with_a_whole_window_for_each():
    saved = json.loads((STORED.parent / "v0_2_many_streams.json").read_text())
    streams = [sk.Stream(STORED / name) for name in ("plain", "compressed") * 4]
    dataset = sk.StreamingDataset(streams=streams, shuffle=True, shuffle_window=4, columns=["n"])
    assert epoch(sk.StreamingDataLoader(dataset, 8))[2:] != saved["rest_of_epoch"]
    (loader := sk.StreamingDataLoader(dataset, 8)).load_state_dict(saved["state"])
    assert epoch(loader) == saved["rest_of_epoch"]


def test_a_mixtures_state_goes_on_with_its_unfinished_passes():
    """An epoch takes 14 of the first stream's 24 samples, of which the state had had 3."""
    saved, loader = json.loads((STORED / "mixture-state.json").read_text()), contents.loader("mixture")
    loader.load_state_dict(saved["state"])
    first = [n for _ in range(2) for batch in epoch(loader) for n in batch if n < 100]
    assert len(set(first[:21])) == 21


def test_an_unfinished_upload_finishes_and_keeps_its_shards(tmp_path):
    dest = shutil.copytree(STORED / "upload", tmp_path / "dest")
    source = contents.write_source(tmp_path / "source")
    before = {path: path.stat().st_mtime_ns for path in dest.glob("*.mds")}
    assert before and not (dest / "index.json").exists()

    done = sk.convert(source, dest, **contents.UPLOAD)

    listed = {
        dest / shard["raw_data"]["basename"]
        for shard in json.loads((dest / "index.json").read_text())["shards"]
    }
    assert set(before) < listed and done.written == len(listed) - len(before)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    samples = sorted(sk.StreamingDataset(dest, columns=["key", "x", "note"]), key=lambda s: int(s["key"]))
    assert list(map(plain, samples)) == [plain(contents.source_sample(n)) for n in range(contents.FILES)]
    assert not (dest / ".upload").exists()


def test_a_finished_upload_is_recognised(tmp_path):
    dest = shutil.copytree(STORED / "finished-upload", tmp_path / "dest")
    done = sk.convert(contents.write_source(tmp_path / "source"), dest, **contents.UPLOAD)
    assert (done.written, done.samples) == (0, {"": contents.FILES})
