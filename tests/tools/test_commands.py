"""`info`, `verify`, `mirror`, `merge` and `preview`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import streamkit as sk
from streamkit.cli import app
from tests.support.extras import need_module
from tests.support.uploads import by_key, contents, convert, pair_files, put, run, samples, shard_times


@pytest.fixture
def pairs(src, out):
    convert(put(src, pair_files(train=20, val=3)), out, shard_size="8KB")
    return out


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def write(folder, numbers, **options):
    with sk.MDSWriter(folder, size_limit=900, **options) as writer:
        for n in numbers:
            writer.write({"n": n, "x": torch.full((2,), n, dtype=torch.bfloat16)})


def test_info_describes_a_dataset_or_its_splits(pairs):
    assert "20 samples in 5 shard(s)" in run("info", pairs)
    everything, train = (json.loads(run("info", url, "--json")) for url in (pairs, pairs / "train"))
    assert everything["samples"] == 23 and everything["splits"]["train"] == train
    assert train["columns"]["A"] == {
        "type": "tensor float32",
        "encoding": "ndarray:float32",
        "shape": [3, 8, 8],
    }
    assert train["bytes"] == sum(path.stat().st_size for path in (pairs / "train").glob("shard.*"))


@pytest.mark.parametrize("command", ["--help", "info", "verify"])
def test_looking_at_a_dataset_does_not_import_torch(pairs, command):
    words = [sys.executable, "-X", "importtime", "-m", "streamkit", command, pairs]
    imported = subprocess.run(words, capture_output=True, text=True, check=True).stderr.split()
    assert "typer" in imported and "torch" not in imported


def test_verify_names_every_bad_shard_and_no_other(pairs):
    assert "All 6 shard(s) are sound, with 23 samples" in run("verify", pairs)
    flipped, cut, missing, *sound = sorted((pairs / "train").glob("shard.*"))
    flip(flipped)
    cut.write_bytes(cut.read_bytes()[:-1])
    missing.unlink()
    result = CliRunner().invoke(app, ["verify", str(pairs), "-o", "retries=0"])
    assert result.exit_code == 1 and "3 of 6 shard(s) are bad" in result.stdout
    assert [path.name in result.stdout for path in (flipped, cut, missing, *sound)] == [True] * 3 + [
        False
    ] * 2


def test_mirror_copies_goes_on_and_repairs(pairs, bucket, tmp_path):
    url, copy = bucket.new_url(), tmp_path / "copy"
    assert "Copied 6" in run("mirror", pairs, url, *bucket.flags)
    run("mirror", url, copy, *bucket.flags)
    first, second, *_ = sorted((copy / "train").glob("shard.*"))
    flip(first)
    second.unlink()
    (copy / "val/index.json").unlink()
    assert "Copied 2 shard(s)" in run("mirror", pairs, copy, "-o", "retries=0")
    assert contents(copy) == contents(pairs)


def test_mirror_never_publishes_a_damaged_source(pairs, tmp_path):
    flip(damaged := max((pairs / "train").glob("shard.*")))
    with pytest.raises(sk.DataError, match=damaged.name):
        run("mirror", pairs / "train", tmp_path / "copy", "-o", "retries=0")
    assert set(contents(tmp_path / "copy")) == set(shard_times(pairs / "train")) - {damaged.name}


def test_mirror_follows_appends_but_replaces_only_when_told(src, out):
    write(src, range(30))
    run("mirror", src, out)
    write(src, range(30, 40), mode="append")
    run("mirror", src, out)
    assert contents(out) == contents(src)
    write(src, range(5), mode="overwrite")
    with pytest.raises(sk.ConfigError, match="another dataset.*--overwrite"):
        run("mirror", src, out)
    run("mirror", src, out, "--overwrite")
    assert contents(out) == contents(src)


def test_merge_index_in_both_of_mosaics_forms(out):
    for name, numbers in {"p10": range(40, 50), "p2": range(20, 40), "deep/p1": range(20)}.items():
        write(out / name, numbers, compression="zstd" if name == "p2" else None)
    sk.merge_index(str(out), True)
    assert [sample["n"] for sample in samples(out)] == list(range(50))
    assert samples(out)[7]["x"].dtype == torch.bfloat16
    sk.merge_index([str(out / "p10/index.json"), str(out / "p2/index.json")], str(out), True, 60)
    assert [sample["n"] for sample in samples(out)] == [*range(40, 50), *range(20, 40)]
    assert len(samples(out / "deep/p1")) == 20


def test_merge_in_a_bucket(gcs):
    url = gcs.new_url()
    for part in range(2):
        write(f"{url}/{part}", range(10 * part, 10 * part + 10), storage_options=gcs.options)
    assert "20 samples" in run("merge", url, *gcs.flags)
    assert [sample["n"] for sample in samples(url, storage_options=gcs.options)] == list(range(20))


def test_what_cannot_be_merged_is_refused(out, tmp_path):
    with pytest.raises(sk.NotFoundError, match="no dataset"):
        sk.merge_index(out)
    write(out / "a", range(3))
    convert([{"other": 1}], out / "b")
    with pytest.raises(sk.ConfigError, match="different columns"):
        sk.merge_index(out)
    with pytest.raises(sk.ConfigError, match="not in a folder inside"):
        sk.merge_index([out / "a/index.json"], tmp_path / "elsewhere")
    write(out / "a/inner", range(3))
    with pytest.raises(sk.ConfigError, match="dataset of its own"):
        sk.merge_index(out / "a")
    assert not (out / "index.json").exists() and len(samples(out / "a")) == 3


@pytest.mark.colab
def test_mosaics_datasets_are_merged_verified_and_mirrored(src, out):
    streaming = need_module("streaming")
    for part, numbers in enumerate([range(5), range(0), range(5, 9)]):
        with streaming.MDSWriter(out=str(src / str(part)), columns={"key": "str", "n": "int"}) as writer:
            for n in numbers:
                writer.write({"key": str(n), "n": n})
    sk.merge_index(str(src))
    run("mirror", src, out)
    assert "2 of them have no hash" in run("verify", out)
    assert by_key(out) == {str(n): {"n": n} for n in range(9)}
    assert [sample["n"] for sample in streaming.LocalDataset(str(out))] == list(range(9))


def where(sheet, colour):
    """The box around the pixels of a colour: left, top, right, bottom."""
    rows, columns = np.nonzero((np.asarray(Image.open(sheet)) == colour).all(axis=2))
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def test_preview_puts_pairs_side_by_side(out, tmp_path):
    red, blue = torch.zeros(2, 3, 16, 16)
    red[0], blue[2] = 1, 1
    convert([{"A": red, "B": blue, "label": 3, "note": "a\x1b[2J\nb"}], out)
    lines = run("preview", out, "--png", tmp_path / "sheet.png").splitlines()
    assert lines[1].split() == ["key", "A", "B", "label", "note"]
    assert lines[2] == "0    float32 (3, 16, 16)  float32 (3, 16, 16)  3      a [2J b"
    a, b = (where(tmp_path / "sheet.png", colour) for colour in ((255, 0, 0), (0, 0, 255)))
    assert (a[1], a[3]) == (b[1], b[3]) and 0 <= b[0] - a[2] < 5


@pytest.mark.parametrize(
    ("column", "kind", "numbers"),
    [
        ("boxes", None, [100.0, 40, 200, 80]),
        ("boxes", "boxes:xyxy", [100.0, 40, 300, 120]),
        ("faces", "boxes:cxcywh", [200.0, 80, 200, 80]),
    ],
)
def test_preview_draws_boxes_where_they_are(out, tmp_path, column, kind, numbers):
    sample = {"image": Image.new("RGB", (448, 224), (0, 0, 255)), column: np.array([numbers])}
    convert([sample], out, kinds=kind and {column: kind})
    run("preview", out, "--png", tmp_path / "sheet.png")
    image, box = (where(tmp_path / "sheet.png", colour) for colour in ((0, 0, 255), (0xFF, 0x3B, 0x30)))
    assert np.abs(box - np.tile(image[:2], 2) - [50, 20, 150, 60]).max() <= 1


def test_info_gives_class_names_to_the_column_of_labels_and_to_no_other(out):
    rows = [{"animal": n % 2, "label": n // 2} for n in range(4)]
    convert(rows, out, kinds={"animal": "label", "label": "none"}, classes=["cat", "dog"])
    lines = [" ".join(line.split()) for line in run("info", out).splitlines()]
    assert "animal cat (2), dog (2)" in lines and "label 0 (2), 1 (2)" in lines


class Opened:
    def __reduce__(self):
        return pytest.fail, ("a pickle was opened",)


def test_preview_opens_no_pickle_and_says_when_there_is_nothing_to_draw(out, tmp_path):
    with sk.MDSWriter(out, columns={"n": "int", "object": "pkl"}) as writer:
        writer.write({"n": 5, "object": Opened()})
    assert "5  (a pickle)" in run("preview", out)
    with pytest.raises(sk.ConfigError, match="No column holds images"):
        run("preview", out, "--png", tmp_path / "sheet.png")


def test_preview_tells_names_in_any_script_apart(tmp_path):
    sheets = set()
    for n, name in enumerate(["été", "àtà", "猫", "犬"]):
        convert([{"image": Image.new("RGB", (16, 16)), "name": name}], tmp_path / str(n))
        run("preview", tmp_path / str(n), "--png", tmp_path / "sheet.png")
        sheets.add((tmp_path / "sheet.png").read_bytes())
    assert len(sheets) == 4


def test_a_split_without_its_index_is_reported(pairs, tmp_path):
    (pairs / "val/index.json").unlink()
    convert([{"n": 1}], pairs, split="test", part="0/1")
    put(pairs, {"notes/mine.txt": "not a dataset"})
    result = CliRunner().invoke(app, ["verify", str(pairs)])
    assert result.exit_code == 1 and "2 folder(s) have no index" in result.stdout
    for output in (result.stdout, run("info", pairs), run("mirror", pairs, tmp_path / "copy")):
        assert "val has shards but no index.json" in output and "test is an unfinished upload" in output


def test_a_dataset_inside_another_is_mentioned(out):
    write(out, range(3))
    write(out / "val", range(2))
    assert "val is a dataset apart" in run("verify", out)


def test_mirror_neither_hides_splits_nor_leaves_stale_ones(out, tmp_path):
    rows = [{"n": n} for n in range(30)]
    convert(rows, out, split="train=.4,val=.3,test=.3")
    before = contents(out)
    for n, (split, message) in enumerate([("train=.7,val=.3", "test was divided"), (None, "would hide")]):
        convert(rows, tmp_path / str(n), split=split)
        with pytest.raises(sk.ConfigError, match=message):
            run("mirror", tmp_path / str(n), out, "--overwrite")
    assert contents(out) == before


def test_info_gives_the_number_of_different_texts_once(out):
    with sk.MDSWriter(out) as writer:
        for n in range(41):
            writer.write({"repeated": f"r{n % 40}", "unique": f"u{n}"})
    lines = [" ".join(line.split()) for line in run("info", out).splitlines()]
    assert lines[-2:] == ["repeated 40 values, with 1 to 2 samples each", "unique 41 different"]
