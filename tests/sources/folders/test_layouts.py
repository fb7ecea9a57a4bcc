"""Layouts are found without flags, ordinary mess changes nothing, and doubt names its flag."""

import re
import shlex
import unicodedata

import numpy as np
import pytest
import torch

import streamkit as sk
from streamkit.mds.index import read_index
from streamkit.stores import open_store
from tests.support.uploads import by_key, contents, convert, pair_files, picture, put, run

MESS = [".DS_Store", "Thumbs.db", "__MACOSX/._1.png", "README.md", "LICENSE", ".ipynb_checkpoints/1.png"]
# The names of sample N's files by column, and its key.
LAYOUTS = {
    "A and B": ({"A": "A/N.png", "B": "B/N.png"}, "N"),
    "images and masks": ({"images": "images/é N.JPG", "masks": "masks/é N.png"}, "é N"),
    "prefixed": ({"img": "data/img_N.png", "mask": "data/mask_N.png"}, "N"),
    "prefixed in folders": ({"images_i": "images/i_N.png", "masks_m": "masks/m_N.png"}, "N"),
    "suffixed": ({"png": "cell-xN.png", "mask": "cell-xN_mask.png"}, "cell-xN"),
    "numbered first": ({"left": "N_left.png", "right": "N_right.png"}, "N"),
    "one stem": ({"jpg": "N.jpg", "bin": "N.bin"}, "N"),
    "two image formats": ({"jpg": "N.jpg", "png": "N.png"}, "N"),
    "deep folders": ({"image": "g/N/x/s N.png", "bin": "g/N/x/tN.bin"}, "N/x"),
    "named files in folders": ({"front": "sN/front.png", "back": "sN/back.png"}, "sN"),
    "one file": ({"image": "photo N.jpeg"}, "photo N"),
}


def filled(names, count=6):
    return {
        name.replace("N", str(n)): picture(10 * n + place)
        for n in range(count)
        for place, name in enumerate(names.values())
    }


@pytest.mark.parametrize("messy", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_found(src, out, layout, messy):
    names, key = LAYOUTS[layout]
    files = filled(names)
    put(src, files)
    if messy:
        beside = {re.sub("[^/]*$", r"._\g<0>", name, count=1): b"fork" for name in files}
        put(src, dict.fromkeys(MESS, b"junk") | beside)
    convert(src, out)
    assert by_key(out) == {
        key.replace("N", str(n)): {column: files[name.replace("N", str(n))] for column, name in names.items()}
        for n in range(6)
    }


@pytest.mark.parametrize("form", ["S/images/N.png S/masks/N.png", "images/S/N.png masks/S/N.png"])
def test_splits_are_found_in_folders_and_one_may_lack_a_column(src, out, form):
    for split in ("train", "val", "test"):
        names = form.replace("S", split).split()[: 1 if split == "test" else 2]
        put(src, filled(dict(enumerate(names))))
    assert "The split test has no masks" in run("upload", src, out)
    assert by_key(out, "val")["3"] == {"images": picture(30), "masks": picture(31)}
    assert by_key(out, "test")["3"] == {"images": picture(30)}


def test_padding_and_the_coding_of_accents_do_not_part_partners(src, out):
    for n in (1, 2, 10):
        decomposed = unicodedata.normalize("NFD", "é")
        put(src, {f"images/é{n:03}.png": picture(n), f"labels/{decomposed}{n}.txt": str(n)})
    convert(src, out)
    assert by_key(out) == {f"é{n:03}": {"images": picture(n), "labels": str(n)} for n in (1, 2, 10)}


def test_class_folders_share_their_numbers_across_splits_and_appends(src, out, tmp_path):
    put(src, {f"train/{name}/{name}{n}.png": picture(n) for name in ("dog", "cat", "owl") for n in range(3)})
    put(src, {"val/owl/x.JPG": picture(1, "JPEG"), "val/owl/y.png": picture(2)})
    convert(src, out)
    assert {key: s["label"] for key, s in by_key(out, "val").items()} == {"owl/x": 2, "owl/y": 2}
    more = put(
        tmp_path / "more", {f"{name}/{name}{n}.png": picture(n) for name in ("ant", "dog") for n in (7, 8)}
    )
    convert(more, out / "train", mode="append")
    classes = read_index(open_store(out / "train")).metadata["classes"]
    assert classes == ["cat", "dog", "owl", "ant"]
    stored = by_key(out, "train")
    assert len(stored) == 13
    assert all(classes[sample["label"]] == key.split("/")[0] for key, sample in stored.items())


def test_classes_that_each_count_from_one_are_classes_when_they_are_many(src, out):
    put(src, {f"{digit}/{n}.png": picture(n) for digit in range(12) for n in range(3)})
    convert(src, out)
    assert by_key(out)["10/2"] == {"image": picture(2), "label": 10}


def test_folders_that_may_be_parts_or_classes_name_flags_that_work(src, tmp_path):
    put(src, filled({"day": "day/N.png", "night": "night/N.png"}))
    with pytest.raises(sk.ConfigError, match="parts of one sample, or classes") as raised:
        convert(src, tmp_path / "out")
    parts, classes = re.search(r"For parts add (.*)\. For classes add (.*)\.", str(raised.value)).groups()
    run("upload", src, tmp_path / "parts", *shlex.split(parts))
    run("upload", src, tmp_path / "classes", *shlex.split(classes))
    assert by_key(tmp_path / "parts")["2"] == {"day": picture(20), "night": picture(21)}
    assert by_key(tmp_path / "classes")["night/2"] == {"image": picture(21), "label": 1}


def test_each_kind_of_file_is_understood(src, out):
    values = {
        "pt": torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T,
        "npy": np.array([True, False]),
        "npz": {"u": np.arange(3), "v": np.ones((2, 2))},
        "txt": "\ufeffone\r\ntwo é".encode(),
        "md": "wide é".encode("utf-16"),
        "cls": "7\n",
        "wav": b"RIFF\0\1\xff",
    }
    for n in range(3):
        put(
            src,
            {f"{n}.{kind}": value for kind, value in values.items()} | {f"{n}.json": {f"k{n}": [n, None]}},
        )
    convert(src, out)
    sample = by_key(out)["2"]
    assert sample["pt"].dtype == torch.bfloat16 and torch.equal(sample["pt"], values["pt"])
    assert sample["npy"].tolist() == [True, False]
    assert {name: array.tolist() for name, array in sample["npz"].items()} == {
        "u": [0, 1, 2],
        "v": [[1, 1]] * 2,
    }
    rest = {kind: sample[kind] for kind in ("txt", "md", "cls", "wav", "json")}
    assert rest == {
        "txt": "one\ntwo é",
        "md": "wide é",
        "cls": 7,
        "wav": values["wav"],
        "json": {"k2": [2, None]},
    }


@pytest.mark.colab
def test_tensor_files_read_as_torch_loads_them(src, out):
    forms = {
        "plain": lambda t: t,
        "view": lambda t: t[1:],
        "turned": lambda t: t.T,
        "conjugate": lambda t: (t * 1j).conj(),
        "expanded": lambda t: t[0].clone().expand(2, 4),
        "empty": lambda t: t[:0].clone(),
        "truth": lambda t: t > 0.5,
        "half": lambda t: t.bfloat16(),
        "parameter": torch.nn.Parameter,
    }
    files = {f"{name}_{n}.pt": form(torch.rand(3, 4)) for name, form in forms.items() for n in range(4)}
    put(src, files)
    for n in range(4):
        files[f"old_{n}.pt"] = torch.rand(2)
        torch.save(files[f"old_{n}.pt"], src / f"old_{n}.pt", _use_new_zipfile_serialization=False)
    convert(src, out)
    stored = by_key(out)
    for name, tensor in files.items():
        column, key = name.removesuffix(".pt").split("_")
        assert stored[key][column].dtype == tensor.dtype and torch.equal(stored[key][column], tensor), name


def test_tensors_saved_on_a_gpu_are_read(src, out, monkeypatch):
    with monkeypatch.context() as patch:  # the device is only a tag in the file
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        put(src, {f"{n}.pt": torch.full((2,), n) for n in range(3)})
    assert b"cuda:0" in (src / "1.pt").read_bytes()
    convert(src, out)
    assert {key: s["data"].tolist() for key, s in by_key(out).items()} == {str(n): [n, n] for n in range(3)}


def test_a_field_named_key_is_kept(src, out):
    put(src, {f"{name}.pt": {"key": 5, "x": 1.5} for name in "pq"})
    convert(src, out)
    assert by_key(out) == {name: {"key_": 5, "x": 1.5} for name in "pq"}


def test_a_dry_run_says_what_it_found_and_writes_nothing(src, out):
    put(src, pair_files(train=9, val=2) | {"notes.txt": "hello"})
    shown = run("upload", src, out, "--dry-run")
    for part in ("--column A='{split}_A_images_{key}.pt'", "float32 (3, 8, 8)", "train: 9 samples, about 1"):
        assert part in shown
    assert "Left out 1 file(s) that fit no column, such as notes.txt" in shown
    assert not out.exists()


def test_a_destination_inside_the_source_is_not_taken_for_data(src):
    put(src, pair_files(train=4))
    convert(src, src / "mds")
    before = contents(src)
    assert convert(src, src / "mds").written == 0
    assert contents(src) == before
    with pytest.raises(sk.ConfigError, match="both the source and the destination"):
        convert(src, src)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"A": "train_A.pt"}}, "has no {key}"),
        ({"columns": {"A": "{index}_{key}.pt"}}, "{index} in .* is not known"),
        ({"columns": {"A": "A_{key}.pt"}}, "No file .* fits 'A_{key}.pt'.* such as train_A_images_0.pt"),
        ({"columns": {"A": "{split}_A_images_{key}.pt", "B": "train_B_images_{key}.pt"}}, "Only some"),
        ({"columns": {"A": "train_*_images_{key}.pt"}}, "would be the same column"),
        ({"columns": {"key": "{key}.pt"}}, "another name"),
        ({"coco": "a.json", "table": "a.csv"}, "Keep one"),
        ({"split": "train=0.5,val=0.1"}, "sum to 1"),
        ({"split": "../up=1"}, "not understood"),
        ({"split": "a=0.5,b=0.5"}, "already has the splits train, val"),
        ({"cast": {"A": "int4"}}, "float16, int8"),
        ({"cast": {"C": "uint8"}}, "hold numbers are A, B, labels"),
        ({"part": "3/2"}, "I/N"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"mode": "replace"}, "'overwrite'"),
        ({"workers": -1}, "workers=-1"),
        ({"shard_size": "5GB"}, "under 4GB"),
        ({"batch_size": 8}, "must be a function"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_is_written(src, out, options, message):
    put(src, pair_files(train=3, val=2))
    with pytest.raises(sk.ConfigError, match=message):
        convert(src, out, **options)
    assert not out.exists()


def test_a_source_that_is_missing_or_makes_no_sense_says_so(src, out):
    with pytest.raises(sk.NotFoundError, match="no files in"):
        convert(src, out)
    put(src, {"a.png": picture(1), "b.png": picture(2), "c.txt": "", "d.txt": "", "e.wav": b""})
    with pytest.raises(sk.ConfigError, match="Cannot tell .* a.png.*--column"):
        convert(src, out)


def test_a_folder_beside_the_splits_is_a_split_and_not_a_class(src, out):
    put(
        src, {f"{split}/{split}{n}.png": picture(n) for split in ("train", "test", "extra") for n in range(3)}
    )
    assert convert(src, out).samples == {"extra": 3, "test": 3, "train": 3}


def test_a_file_that_holds_itself_is_refused_by_name(src, out):
    loop = {"x": torch.ones(2)}
    loop["again"] = loop
    with pytest.raises(sk.SampleError, match="0.pt.*nested more than 32 deep"):
        convert(put(src, {"0.pt": loop, "1.pt": loop}), out, cast={"x": "float16"})
