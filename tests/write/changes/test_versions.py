"""Corrections, deletions, earlier versions and erasure."""

import json
import shutil
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image

import streamkit as sk
from tests.compat import release_0_2
from tests.support.uploads import by_key, contents, convert, picture, put, run, samples, shard_times
from tests.write.changes.support import (
    add_columns,
    append,
    delete,
    files_with,
    keys,
    prune,
    row,
    update,
    write,
)


def test_an_update_rewrites_only_the_files_that_hold_its_values(out):
    write(out, range(60), compression="zstd")
    add_columns(out, lambda sample: {"score": 0.5})
    before, files = by_key(out), shard_times(out)
    update(out, {"key": ["key-7-"], "score": [1]})
    assert len(shard_times(out).items() - files.items()) == 1
    update(out, {"key": ["key-7-"], "label": [np.int32(0)]})
    assert len(shard_times(out).items() - files.items()) == 2
    assert by_key(out) == before | {"key-7-": before["key-7-"] | {"score": 1.0, "label": 0}}
    update(out, {"key": ["key-7-"], "label": [0]})
    assert sk.StreamingDataset(out).version == 4 and by_key(out, version=2) == before


def test_a_correction_takes_the_type_cast_and_classes_of_its_column(src, out, tmp_path):
    convert(put(src, {f"{name}/{name}{n}.png": picture(n) for name in ("cat", "dog") for n in range(3)}), out)
    update(
        out, {"key": ["cat/cat0", "cat/cat1"], "label": ["dog", 1], "image": [Image.new("RGB", (5, 4))] * 2}
    )
    dataset = sk.StreamingDataset(out)
    assert dataset.classes == ["cat", "dog"] and dataset.kinds == {"image": "photo", "label": "label"}
    assert sorted(keys(dataset.filter(lambda row: (row["label"], row["image_width"]) == (1, 5)))) == [
        "cat/cat0",
        "cat/cat1",
    ]
    for label in ("emu", 2):
        with pytest.raises(sk.SampleError, match="'cat/cat2' has the label.*none of the dataset's 2 classes"):
            update(out, {"key": ["cat/cat2"], "label": [label]})
    rows = [{"x": torch.full((2,), 51 / 255), "y": torch.tensor(n), "z": np.float32(n)} for n in range(3)]
    convert(rows, tmp_path / "tensors", cast={"x": "uint8"})
    update(tmp_path / "tensors", {"key": [1], "x": [torch.ones(3)], "y": [7], "z": [0.5]})
    expected = {"x": torch.full((3,), 255, dtype=torch.uint8), "y": torch.tensor(7), "z": np.float32(0.5)}
    assert repr(by_key(tmp_path / "tensors")["1"]) == repr(expected)


def test_a_files_empty_cells_change_nothing_and_its_digits_stay_text(out, tmp_path):
    write(out, range(30), split="train=0.5,val=0.5")
    (tmp_path / "fixes.csv").write_text("key;label;patient\nkey-1-;;007\nkey-2-;0;\n")
    assert "updated label, patient" in run("update", out, tmp_path / "fixes.csv")
    found = by_key(out, "train") | by_key(out, "val")
    assert [(found[k]["label"], found[k]["patient"]) for k in ("key-1-", "key-2-")] == [
        (1, "007"),
        (0, "patient-0-"),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda url: update(url, {"key": ["key-1-", "nobody"], "label": [0, 0]}),
            "no sample has, such as 'nobody'",
        ),
        (lambda url: update(url, {"key": ["key-1-"] * 2, "label": [0, 2]}), "more than one row"),
        (lambda url: update(url, {"key": ["key-1-"], "lable": [0]}), "no column 'lable'"),
        (
            lambda url: update(url, {"key": ["key-1-", "key-29-"], "label": [0, 0.5]}),
            "'key-29-' cannot be written",
        ),
        (lambda url: delete(url, ["key-1-", "nobody"]), "Nothing was deleted.*'nobody'"),
        (lambda url: delete(url, range(4), on="label"), "no sample would be left"),
        (lambda url: prune(url, 0), "keep"),
        (lambda url: sk.StreamingDataset(url, version=2), "does not exist. Choose one from 1 to 1"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_changes(out, change, message):
    write(out, range(30))
    before = contents(out)
    with pytest.raises(sk.StreamkitError, match=message):
        change(out)
    assert contents(out) == before


def test_a_person_is_erased_from_a_bucket_and_its_mirror(gcs, tmp_path):
    url, options = gcs.new_url(), {"storage_options": gcs.options}
    flags = [word for name, value in gcs.options.items() for word in ("-o", f"{name}={value}")]
    write(url, range(30), **options)
    run("mirror", url, tmp_path, *flags)
    run("delete", url, "patient-2-", "--on", "patient", *flags)
    assert "deleted already" in run("delete", url, "key-7-", *flags)
    listed = [line.split() for line in run("history", url, *flags).splitlines()[2:]]
    assert [(words[:2], words[3]) for words in listed] == [(["1", "30"], "written"), (["2", "27"], "deleted")]
    run("mirror", url, tmp_path, *flags)
    assert len(samples(tmp_path, version=1)) == 30 and files_with("secret-7-", tmp_path)
    run("prune", url, *flags), run("mirror", url, tmp_path, *flags)
    assert not [name for text in ("secret-7-", "key-7-", "patient-2-") for name in files_with(text, tmp_path)]
    assert "pruned" in run("history", url, *flags) and len(samples(url, **options)) == 27
    with pytest.raises(sk.ConfigError, match="Version 1 .* was pruned"):
        samples(url, version=1, **options)


def test_pruning_takes_what_killed_writers_left_but_spares_a_running_upload_and_other_files(out):
    write(out, range(20))
    with pytest.raises(sk.SampleError):
        convert(
            [*map(row, range(40)), None],
            out,
            mode="overwrite",
            shuffle=False,
            shard_size="1KB",
            transform=dict,
        )
    with pytest.raises(KeyError), sk.MDSWriter(out, mode="append", size_limit="1KB") as writer:
        for n in (3, 3, 3, 3, 3, 3, 3, 3):
            writer.write(row(n))
        raise KeyError
    put(out, {"notes.txt": "mine"})
    delete(out, "key-3-")
    append(out, range(20, 30), part="0/1")
    prune(out)
    sk.merge_index(out)
    assert not files_with("secret-3-", out) and len(samples(out)) == 29 and (out / "notes.txt").exists()


def test_a_merged_dataset_is_erased_once_its_part_is_given_up(out):
    write(out / "a", range(20)), write(out / "b", range(20, 40))
    sk.merge_index(out)
    delete(out, "key-3-")
    with pytest.raises(sk.ConfigError, match="changes that a new merge would undo"):
        sk.merge_index(out)
    with pytest.raises(sk.ConfigError, match="delete .*a/index.json and prune again"):
        prune(out)
    (out / "a/index.json").unlink()
    prune(out)
    assert not files_with("key-3-", out) and len(samples(out)) == 39 and len(samples(out / "b")) == 20


def test_a_running_job_keeps_its_version_and_an_overwrite_starts_afresh(out, tmp_path):
    write(out, range(60))
    update(out, {"key": ["key-9-"], "label": [0]})
    before, job = samples(out), sk.StreamingDataset(out, local=tmp_path / "cache")
    update(out, {"key": ["key-1-"], "label": [0]}), delete(out, "key-2-"), append(out, [60])
    assert list(job) == before and sum(part.size for part in job.random_split([0.5, 0.5])) == 60
    write(out, range(5), mode="overwrite")
    assert sk.StreamingDataset(out).version == 1 and len(contents(out)) == 3


def test_verify_names_a_lost_file_of_an_earlier_version(out):
    write(out, range(30))
    update(out, {"key": ["key-9-"], "label": [0]})
    next(out.glob("index.00001.*")).unlink()
    with pytest.raises(AssertionError, match="history of .* is not whole"):
        run("verify", out)
    prune(out)
    assert "sound" in run("verify", out)


def batches(loader, count=None):
    return [(batch["key"], batch["noise"].tolist()) for batch in islice(loader, count)]


VIEWS = {
    "whole": lambda open: open("a"),
    "part": lambda open: open("a").random_split([0.7, 0.3], stratify="label")[0],
    "partial epochs": lambda open: open("a", epoch_size=25),
    "mix": lambda open: open(
        None, streams=[sk.Stream(open("a", transform=None)), sk.Stream(open("b", transform=None))]
    ),
}


@pytest.mark.parametrize("view", VIEWS)
def test_after_an_append_an_epoch_ends_in_the_old_order_and_the_next_has_the_new_samples(tmp_path, view):
    def noisy(sample):
        return sample | {"noise": torch.rand(())}

    def loader(state=None):
        def opened(name, **options):
            return sk.StreamingDataset(
                name and tmp_path / name, **{"shuffle": True, "transform": noisy} | options
            )

        made = sk.StreamingDataLoader(VIEWS[view](opened), 4)
        made.load_state_dict(json.loads(json.dumps(state))) if state else None
        return made

    write(tmp_path / "a", range(60)), write(tmp_path / "b", range(100, 130))
    first = loader()
    batches(first, 2)
    state = first.state_dict()
    expected = batches(loader(state))
    append(tmp_path / "a", range(60, 80))
    second = loader(state)
    assert len(second) == len(loader()) and second.batches_left == len(expected)
    seen = batches(second, 2)
    append(tmp_path / "a", range(80, 90))
    third = loader(second.state_dict())
    assert seen + batches(third) == expected
    later = [
        key for _ in range(5 if view == "partial epochs" else 1) for own, _ in batches(third) for key in own
    ]
    assert len(later) == (125 if view == "partial epochs" else third.dataset.size)
    assert set(later) == set(keys(third.dataset))


def test_after_other_changes_the_error_names_the_version(out):
    write(out, range(30)), append(out, [30])
    loader = sk.StreamingDataLoader(sk.StreamingDataset(out), 4)
    next(iter(loader))
    delete(out, "key-2-")
    with pytest.raises(sk.StateError, match="as it was: .* with version=2"):
        sk.StreamingDataLoader(sk.StreamingDataset(out), 4).load_state_dict(loader.state_dict())
    resumed = sk.StreamingDataLoader(sk.StreamingDataset(out, version=2), 4)
    resumed.load_state_dict(loader.state_dict())
    assert sum(len(batch["key"]) for batch in resumed) == 27


@pytest.mark.parametrize("view", ["filtered", "split", "stratified"])
def test_a_state_of_release_0_2_resumes_after_an_append(out, view):
    saved = json.loads((release_0_2.STORED / "states.json").read_text())[view]
    shutil.copytree(release_0_2.STORED / "plain", out)
    convert(list(map(release_0_2.sample, range(60, 80))), out, mode="append")
    whole = sk.StreamingDataset(out, shuffle=True, shuffle_window=4, columns=["n"])
    loader = sk.StreamingDataLoader(release_0_2.VIEWS[view](whole), 4)
    loader.load_state_dict(saved["state"])
    assert [batch["n"].tolist() for batch in loader] == saved["epochs"][0]
    assert max(n for batch in loader for n in batch["n"].tolist()) >= 60


def test_a_digit_in_a_file_that_may_be_a_name_or_a_number_is_refused(src, out):
    convert([{"key": "a", "label": 0}], out, classes=["1", "2", "3"])
    with pytest.raises(sk.SampleError, match="one class's name and another's number"):
        update(out, put(src, {"fix.csv": "key,label\na,2\n"}) / "fix.csv")
    update(out, {"key": ["a"], "label": ["2"]})
    assert samples(out)[0]["label"] == 1


def test_corrected_boxes_keep_a_known_label_each(out):
    rows = [
        {
            "key": str(n),
            "image": Image.new("RGB", (9, 9)),
            "boxes": np.ones((n, 4), "f4"),
            "labels": np.ones(n, int),
        }
        for n in (1, 2)
    ]
    convert(
        rows, out, kinds={"boxes": "boxes:xyxy", "labels": "label"}, classes=["cat", "dog"], shuffle=False
    )
    for values, message in [
        ({"labels": [[77]]}, "none of the"),
        ({"labels": [[0, 1]]}, "a label for each box"),
    ]:
        with pytest.raises(sk.SampleError, match=message):
            update(out, {"key": ["1"], **values})
    update(out, {"key": ["1"], "boxes": [[]], "labels": [[]]})
    assert sk.StreamingDataset(out)[0]["boxes"].shape == (0, 4)


def test_pruning_reaches_the_report_of_skipped_samples_and_the_mirror_of_a_merge(out, tmp_path):
    with pytest.warns(sk.StreamkitWarning, match="Skipped"):
        convert([row(1), row(2), row(3) | {"label": object()}], out, on_error="skip")
    append(out, [3]), delete(out, "key-3-"), prune(out)
    assert not files_with("key-3-", out)
    merged, copy = tmp_path / "merged", tmp_path / "copy"
    write(merged / "a", range(5)), write(merged / "b", range(5, 9))
    sk.merge_index(merged), run("mirror", merged, copy)
    delete(merged, "key-3-"), (merged / "a/index.json").unlink(), prune(merged)
    run("mirror", merged, copy)
    assert not files_with("secret-3-", copy)
