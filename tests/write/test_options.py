"""What `convert` stores, from Python objects and under each option."""

import json
import random
import shutil
import warnings
import zipfile

import numpy as np
import pytest
import torch

import streamkit as sk
from streamkit.stores import open_store
from tests.support.extras import need_module
from tests.support.uploads import (
    by_key,
    contents,
    convert,
    pair_files,
    picture,
    put,
    run,
    samples,
    text_files,
)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 90

    def __getitem__(self, index):
        return torch.rand(index % 3 + 1), np.random.rand(), random.random(), index


def test_a_dataset_is_the_same_for_any_number_of_workers(tmp_path):
    before = torch.get_rng_state(), random.getstate()
    for workers in (1, 3):
        assert convert(Noisy(), tmp_path / str(workers), workers=workers, shard_size="2KB").written > 3
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    stored = samples(tmp_path / "3")
    assert sorted(sample[3] for sample in stored) == list(range(90))
    assert len({sample[1] for sample in stored}) == 90
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def test_items_and_a_function(out):
    convert(
        [f"item {n}" for n in range(50)],
        out,
        transform=lambda s: {"n": int(s[5:])},
        workers=2,
        shard_size=900,
    )
    assert by_key(out) == {f"item {n}": {"n": n} for n in range(50)}


def test_columns_are_inferred_from_across_the_source(out):
    rows = [{"late": None if n < 150 else n, "mixed": n if n < 100 else "text"} for n in range(200)]
    convert(rows, out)
    assert by_key(out) == {str(n): row for n, row in enumerate(rows)}


@pytest.mark.parametrize("source", [{1, 2}, {"a": 1}, [], 5])
def test_what_is_not_a_sequence_of_samples_is_refused(out, source):
    with pytest.raises(sk.ConfigError, match="len\\(\\) and \\[i\\]|no samples"):
        convert(source, out)


def test_shuffling_mixes_the_shards_and_can_be_turned_off(src, tmp_path):
    put(src, text_files(range(120)))
    convert(src, tmp_path / "a", shard_size="4KB")
    convert(src, tmp_path / "b", shard_size="4KB", shuffle=False)
    mixed, plain = ([int(key) for key in by_key(tmp_path / name)] for name in "ab")
    assert plain == sorted(mixed) == list(range(120))
    assert abs(np.corrcoef(mixed, plain)[0, 1]) < 0.3
    assert all(path.stat().st_size <= 4096 for path in (tmp_path / "a").glob("shard.*"))


def test_a_samples_split_depends_on_its_key_alone(tmp_path):
    shares = {"train": 0.7, "val": 0.15, "test": 0.15}
    rows = [{"key": f"k{n}", "n": n} for n in range(2000)]
    counts = convert(rows, tmp_path / "all", split=shares).samples
    convert(rows[::-3], tmp_path / "some", split="test=15,train=70,val=15")
    for split, share in shares.items():
        assert abs(counts[split] / 2000 - share) < 0.03
        assert set(by_key(tmp_path / "some", split)) < set(by_key(tmp_path / "all", split))


@pytest.mark.colab
def test_mosaic_reads_a_compressed_upload(src, out):
    streaming = need_module("streaming")
    convert(put(src, pair_files(train=12)), out, shard_size="8KB", compression="zstd")
    theirs = streaming.StreamingDataset(
        remote=str(out), local=str(out.parent / "c"), split="train", batch_size=1
    )
    assert {s["key"]: s["A"].max() for s in map(theirs.__getitem__, range(12))} == {
        str(n): n for n in range(12)
    }


def test_8_bit_floats_are_pointed_out_and_cast_without_loss(src, out):
    pixels = torch.randint(0, 256, (6, 3, 8, 8), dtype=torch.uint8)
    pixels[0] = 255  # all ones, which must not be taken for a count
    put(src, {f"{n}.pt": image / 255 for n, image in enumerate(pixels)})
    assert "`--cast data=uint8` stores them in 1/4" in run("upload", src, out, "--dry-run")
    assert "divide it by 255" in run("upload", src, out, "--cast", "data=uint8")
    assert torch.equal(torch.stack([by_key(out)[str(n)]["data"] for n in range(6)]), pixels)


def test_float16_says_how_much_it_rounded(out):
    with pytest.warns(sk.StreamkitWarning, match="rounded the values of deep.x .* by at most 0.25"):
        convert([{"deep": {"x": np.array([n, 1024.25])}} for n in range(3)], out, cast={"deep.x": "float16"})
    assert by_key(out)["2"]["deep"]["x"].dtype == np.float16


@pytest.mark.parametrize(
    ("kind", "value"), [("uint8", 0.123), ("uint8", 256), ("uint8", np.nan), ("float16", 1e5)]
)
def test_a_cast_that_would_lose_data_is_refused(out, kind, value):
    with pytest.raises(sk.SampleError, match="Sample 71 would lose data: 'x'"):
        convert(
            range(99),
            out,
            transform=lambda n: {"x": torch.tensor([value if n == 71 else 2.0])},
            cast={"x": kind},
        )


def test_text_that_is_not_utf8_can_be_kept_as_bytes(src, out):
    put(src, text_files(range(3)) | {"3.txt": b"caf\xe9"})
    with pytest.raises(sk.SampleError, match="3.txt cannot be read.*--cast data=bytes"):
        convert(src, out)
    convert(src, out, cast={"data": "bytes"})
    assert by_key(out)["3"] == {"data": b"caf\xe9"}


def test_append_adds_once_and_overwrite_replaces(src, out, tmp_path):
    convert(put(src, text_files(range(20))), out, shard_size="2KB")
    more = put(tmp_path / "more", text_files(range(20, 30)))
    for _ in range(2):
        run("upload", more, out, "--append")
        assert sorted(map(int, by_key(out))) == list(range(30))
    with pytest.raises(sk.SampleError, match="extra field 'other'"):
        convert([{"other": 1}], out, mode="append")
    put(out, {"mine.txt": "not a shard"})
    run("upload", more, out, "--overwrite")
    assert sorted(map(int, by_key(out))) == list(range(20, 30))
    assert len(contents(out)) == 4 and (out / "mine.txt").exists()


def test_mirrors_get_the_same_dataset(src, out, gcs):
    url = gcs.new_url()
    run("upload", put(src, pair_files(train=9)), url, "--mirror", out, "--compression=zstd:3", *gcs.flags)
    here, there = (
        json.loads(run("info", place, "--json", *gcs.flags))["splits"]["train"] for place in (out, url)
    )
    assert json.dumps(here).replace(json.dumps(str(out))[1:-1], url) == json.dumps(there)
    assert here["compression"] == ["zstd:3"] and here["stored_bytes"] < here["bytes"]
    assert "All 1 shard(s) are sound" in run("verify", out)
    with pytest.raises(sk.ConfigError, match="lacks it.*streamkit mirror"):
        convert(src, url, mirrors=out / "new", compression="zstd:3", storage_options=gcs.options)


def test_samples_are_appended_to_what_a_writer_made(out):
    with sk.MDSWriter(out) as writer:
        writer.write({"n": 0})
    convert([{"n": 1}, {"n": 2}], out, mode="append", shuffle=False)
    assert samples(out) == [{"n": n} for n in range(3)]


ROWS = [{"key": f"k{n}", "n": n} for n in range(40)]


def test_overwriting_with_fewer_splits_leaves_no_leak(out):
    convert(ROWS, out, split="train=.5,val=.25,test=.25")
    before = contents(out)
    with pytest.raises(sk.ConfigError, match="test was divided from one source with train and val.*Delete"):
        convert(ROWS, out, split="train=.9,val=.1", mode="overwrite")
    assert contents(out) == before
    shutil.rmtree(out / "test")
    convert(ROWS, out, split="train=.9,val=.1", mode="overwrite")
    assert len(by_key(out, "train") | by_key(out, "val")) == 40


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        lambda rows: [{"n": row["n"]} for row in rows],
        lambda rows: [(row["n"],) for row in rows],
        lambda rows: [row | {"key": str(row["n"])} for row in rows],
    ],
    ids=["keys", "generator", "counted", "tuples", "numbers"],
)
def test_a_split_from_an_earlier_upload_stays_only_if_it_has_other_samples(out, form):
    convert(form(ROWS[-5:]), out, split="test")
    for mode in ("create", "overwrite"):
        before = contents(out)
        with pytest.raises(
            sk.ConfigError, match="test is from an earlier upload.*in train or val too.*leave"
        ):
            convert(form(ROWS), out, split="train=.5,val=.5", mode=mode)
        assert contents(out) == before
        convert(form(ROWS[:-5]), out, split="train=.8,val=.2", mode=mode)
    with pytest.raises(sk.ConfigError, match="train is from an earlier upload.*in test too"):
        convert(form(ROWS[:9]), out, split="test", mode="overwrite")
    convert(form(ROWS[-3:]), out, split="test", mode="overwrite")
    assert len(sk.StreamingDataset(out, split="test")) == 3
    assert sum(len(sk.StreamingDataset(out, split=name)) for name in ("train", "val")) == 35
    shutil.rmtree(out / "test")
    assert sum(convert(form(ROWS), out, split="train=.5,val=.5", mode="overwrite").samples.values()) == 40


@pytest.mark.parametrize("key", [str, "data.jsonl/{}".format])
def test_a_blank_line_in_the_same_row_of_two_files_is_no_leak(out, key):
    def lines(name):
        return [{"key": key(n), "text": f"{name} {n}" if n % 3 else ""} for n in range(30)]

    convert(lines("test"), out, split="test")
    assert convert(lines("train"), out, split="train", mode="overwrite").samples == {"train": 30}
    with pytest.raises(sk.ConfigError, match=f"test is from an earlier upload.*One is '{key('[0-9]+')}'"):
        convert(lines("test"), out, split="train", mode="overwrite")


def test_rows_that_are_equal_by_chance_are_no_leak(out):
    rows = [
        {"age": age, "region": region}
        for age, region in np.random.default_rng(0).integers(50, size=(2300, 2)).tolist()
    ]
    convert(rows[:300], out, split="test")
    assert sum(convert(rows[300:], out, split="train=.9,val=.1").samples.values()) == 2000


def test_equal_keys_are_a_leak_unless_the_content_shows_other_samples(out):
    convert(ROWS, out, split="a=.5,b=.5")
    with pytest.raises(sk.ConfigError, match="a is from an earlier upload.*Their keys say so"):
        convert(ROWS, out, split="test", cast={"n": "uint8"})
    assert convert([row | {"n": -1 - row["n"]} for row in ROWS], out, split="test").samples == {"test": 40}


def test_photos_are_known_by_their_content_whatever_number_their_class_has(src, out):
    put(
        src, {f"{name}/{name}{n}.png": picture([n, len(name)]) for name in ("cat", "horse") for n in range(6)}
    )
    convert(src, out, split="test")
    put(src, {"ant/0.png": picture(99)})
    with pytest.raises(sk.ConfigError, match="test is from an earlier upload"):
        convert(src, out, split="train", mode="overwrite")
    put(
        src,
        {f"{name}/{name}{n}.png": picture([n, len(name), 1]) for name in ("cat", "horse") for n in range(6)},
    )
    assert convert(src, out, split="train", mode="overwrite").samples == {"train": 13}


def test_a_mirror_keeps_no_split_whose_samples_are_copied_into_another(out, tmp_path):
    convert(ROWS, out, split="train=.5,val=.5")
    convert(ROWS[:5], copy := tmp_path / "copy", split="test")
    with pytest.raises(sk.ConfigError, match="copy/test is from an earlier upload"):
        convert(ROWS, tmp_path / "new", split="train=.5,val=.5", mirrors=copy)
    with pytest.raises(sk.ConfigError, match="copy/test is from an earlier upload"):
        run("mirror", out, copy)
    shutil.rmtree(copy / "test")
    run("mirror", out, copy)
    assert by_key(copy, "val") == by_key(out, "val")


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
@pytest.mark.parametrize(("first", "second"), [(None, "a=.5,b=.5"), ("a=.5,b=.5", None)])
def test_a_dataset_and_splits_never_share_a_folder(out, tmp_path, first, second, mode):
    convert(ROWS, out, split=first)
    before = contents(tmp_path)
    takes_the_recorded_shares = first and mode == "append"
    for dest, mirrors in [(out, ())] * (not takes_the_recorded_shares) + [(tmp_path / "new", out)]:
        with pytest.raises(sk.ConfigError, match="would hide.*Delete"):
            convert(ROWS, dest, split=second, mode=mode, mirrors=mirrors)
    assert contents(tmp_path) == before


def test_keys_that_only_the_samples_show_choose_the_split(tmp_path):
    convert(ROWS, tmp_path / "late", transform=dict, split="a=.5,b=.5")
    keys = [row["key"] for row in ROWS]
    with warnings.catch_warnings(action="error"):
        for name, items in (("all", keys), ("some", keys[::-2])):
            convert(items, tmp_path / name, transform=lambda key: {"key": key}, split="a=.5,b=.5")
    assert set(by_key(tmp_path / "some", "a")) < set(by_key(tmp_path / "all", "a"))
    assert set(by_key(tmp_path / "late", "a")) == set(by_key(tmp_path / "all", "a"))


def test_the_rows_of_a_flat_array_can_be_cast(src, out):
    put(src, {f"y_{n}.npy": np.array([0, 7, 255]) for n in range(2)})
    put(src, {f"z_{n}.npy": np.arange(3) / 2 for n in range(2)})
    convert(src, out, rows=True, cast={"y": "uint8", "z": "float16"}, shuffle=False)
    stored = [(sample["y"], sample["z"]) for sample in samples(out)]
    assert stored == [(0, 0), (7, 0.5), (255, 1)] * 2
    assert list(map(type, stored[0])) == [np.uint8, np.float16]


@pytest.mark.parametrize("kind", ["float16", "uint8"])
@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.eye(3).to_sparse(), "sparse.*dense"), (np.array(["a"]), "cannot be cast")],
    ids=["sparse", "text"],
)
def test_what_cannot_be_cast_is_refused_by_name(out, kind, value, message):
    with pytest.raises(sk.SampleError, match=f"Sample 0 .*{message}"):
        convert([{"x": value}], out, cast={"x": kind})


@pytest.mark.parametrize("option", ["cast", "columns"])
def test_an_option_by_column_must_be_a_dict(src, out, option):
    with pytest.raises(sk.ConfigError, match=f"{option}='float16' is not understood. Give a dict"):
        convert(src, out, **{option: "float16"})


def test_a_mirror_that_holds_another_dataset_is_refused_before_any_work(tmp_path):
    sk.convert([{"n": 1}], tmp_path / "mirror", workers=1)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(sk.ConfigError, match="mirror already holds a dataset"):
        sk.convert([{"n": 2}], tmp_path / "main", mirrors=[tmp_path / "mirror"], workers=1)
    assert set(tmp_path.rglob("*")) == before


def test_a_slash_after_an_archive_in_a_bucket_changes_nothing(gcs, tmp_path):
    with zipfile.ZipFile(tmp_path / "notes.zip", "w") as archive:
        archive.writestr("a.txt", "first")
        archive.writestr("b.txt", "second")
    open_store(url := gcs.new_url(), gcs.options).write("notes.zip", (tmp_path / "notes.zip").read_bytes())
    done = sk.convert(f"{url}/notes.zip/", tmp_path / "out", storage_options=gcs.options, workers=1)
    assert done.samples == {"": 2}
