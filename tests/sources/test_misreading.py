"""Sources that are easily misread give the right dataset, or an error whose flags do."""

import os
import re
import shlex

import numpy as np
import pytest
import torch

import streamkit as sk
from tests.support.uploads import archive, by_key, convert, picture, put, run


def numbered(form, numbers):
    """Files whose content follows from their name."""
    return {(name := form.replace("N", str(n))): content(name) for n in numbers}


def content(name):
    seed = sum(os.fsencode(name))
    if name.endswith(".npy"):
        return np.full((3, 2), seed)
    return torch.tensor(seed) if name.endswith(".pt") else picture(seed) if name.endswith("png") else name


def advice(raised, lead):
    """The flags that an error gives after the words `lead`."""
    return shlex.split(re.search(rf"{lead} ((?:--\S+ (?:\w+='[^']*'|[\w.]+\w) ?)+)", str(raised.value))[1])


def classes_of(out, split=None):
    classes = sk.StreamingDataset(remote=out, split=split).classes
    return {key: classes[s["label"]] if "label" in s else None for key, s in by_key(out, split).items()}


def packed(files, **archives):
    return files | {
        name.replace("_", "."): archive(name.rpartition("_")[2], m) for name, m in archives.items()
    }


PARTNERS = [
    ("A_images_N.pt", "B_images_N.pt"),
    ("left_N.pt", "right_N.pt"),
    ("images/N.png", "masks/N.png"),
    ("N.png", "N.txt"),
    ("sN/page.png", "sN/notes.txt"),
]


@pytest.mark.parametrize(("usual", "rare"), PARTNERS)
@pytest.mark.parametrize("count", [2, 10])
def test_many_missing_partners_stop_the_run(src, tmp_path, usual, rare, count):
    put(src, numbered(usual, range(44)) | numbered(rare, range(count)))
    with pytest.raises(sk.StreamkitError, match="is missing") as raised:
        convert(src, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    run("upload", src, tmp_path / "less", "--workers=1", *advice(raised, "do without, add"))
    assert [len(sample) for sample in by_key(tmp_path / "less").values()] == [1] * 44
    with pytest.warns(sk.StreamkitWarning):
        run("upload", src, tmp_path / "few", "--workers=1", "--on-error=skip")
    assert [len(sample) for sample in by_key(tmp_path / "few").values()] == [2] * count


@pytest.mark.parametrize("count", [1, 2])
def test_a_few_labels_are_not_dropped_from_pairs(src, out, count):
    put(src, numbered("train_A_N.pt", range(44)) | numbered("train_B_N.pt", range(44)))
    put(src, numbered("train_labels_N.pt", range(count)))
    with pytest.raises(sk.SampleError, match=r"train_labels_\d.pt is missing"):
        convert(src, out)


def test_uneven_folders_are_classes_only_if_each_has_names_of_its_own(src, tmp_path):
    put(src, numbered("day/N.png", range(12)) | numbered("night/N.png", range(3)))
    with pytest.raises(sk.ConfigError, match="parts of one sample, or classes"):
        convert(src, tmp_path / "out")
    convert(put(src, numbered("night/N.png", range(20, 26))), tmp_path / "out")
    assert classes_of(tmp_path / "out")["night/2"] == "night"


@pytest.mark.parametrize(("xs", "ys"), [([0, 1], [0]), ([0, 1], [5]), (range(8), [0, 1])])
def test_rows_of_x_and_y_are_never_one_column(src, out, xs, ys):
    put(src, numbered("x_N.npy", xs) | numbered("y_N.npy", ys))
    with pytest.raises(sk.StreamkitError, match=r"y_\d.npy is missing"):
        convert(src, out, rows=True)


@pytest.mark.parametrize("names", ["x y", "signal age"])
def test_one_numbered_file_of_rows_for_each_column(src, out, names):
    first, second = names.split()
    convert(put(src, {f"{first}_000.npy": np.eye(3), f"{second}_000.npy": np.arange(3)}), out, rows=True)
    sample = by_key(out)["000/2"]
    assert sample[first].tolist() == [0, 0, 1] and sample[second] == 2


@pytest.mark.parametrize("names", ["shard_aa shard_ab shard_ac", "shard_a shard_b", "north south"])
def test_files_that_each_hold_x_and_y_are_pieces(src, out, names):
    put(src, {f"{name}.npz": {"x": np.full(2, n), "y": np.arange(2)} for n, name in enumerate(names.split())})
    convert(src, out, rows=True)
    assert by_key(out) == {
        f"{name}/{row}": {"x": n, "y": row} for n, name in enumerate(names.split()) for row in range(2)
    }


@pytest.mark.parametrize(("names", "width"), [("may june", 1), ("x_aa x_ab y_aa y_ab", 2)])
def test_arrays_that_may_be_columns_or_pieces_name_flags_that_work(src, tmp_path, names, width):
    put(src, {f"{name}.npy": np.arange(3) for name in names.split()})
    with pytest.raises(sk.ConfigError, match="pieces") as raised:
        convert(src, tmp_path / "out", rows=True)
    for reading, shape in {"columns": [2 * width] * 3, "pieces": [width] * 6}.items():
        run("upload", src, tmp_path / reading, "--rows", "--workers=1", *advice(raised, f"For {reading} add"))
        assert list(map(len, by_key(tmp_path / reading).values())) == shape


@pytest.mark.parametrize(
    "form", ["seg_S/C", "S2017/C", "seg_S/seg_S/C", "S/images/C", "my_test_set/S/C", "C/S", "C_S", "S_C"]
)
def test_splits_and_classes_are_told_apart(src, out, form):
    for s, split in enumerate(("train", "val")):
        for c, name in enumerate(("sea", "forest")):
            folder = form.replace("S", split).replace("C", name)
            put(src, numbered(f"{folder}/{s}{c}N.png", range(3)))
    assert convert(src, out).samples == {"train": 6, "val": 6}
    assert classes_of(out, "val") == {
        f"{name}/1{c}{n}": name for c, name in enumerate(("sea", "forest")) for n in range(3)
    }


@pytest.mark.parametrize(
    "forms",
    [
        {"train": "train2017/N.png", "val": "val2017/N.png"},
        {"train2014": "train2014/N.png", "val2017": "val2017/N.png"},
        {"train": "seg_train/N.png", "test": "seg_test/N.png", "pred": "seg_pred/N.png"},
        {"train": "cifar_train_N.png", "test": "cifar_test_N.png"},
        {"train": "trainN.png", "test": "testN.png"},
        {"train": "N_train.png", "test": "N_test.png"},
    ],
)
def test_a_split_is_found_within_a_longer_name(src, out, forms):
    for form in forms.values():
        put(src, numbered(form, range(3)))
    assert convert(src, out).samples == dict.fromkeys(forms, 3)
    for split, form in forms.items():
        assert by_key(out, split)["2"] == {"image": content(form.replace("N", "2"))}


def test_splits_that_cannot_be_placed_are_not_merged(src, tmp_path):
    put(src, {f"{n}_{'train' if n < 4 else 'test'}_{c}.png": picture(n) for n, c in enumerate("pqrstu")})
    with pytest.raises(sk.ConfigError, match="speak of splits") as raised:
        convert(src, tmp_path / "out")
    assert convert(src, tmp_path / "a", columns={"image": "{key}_{split}_*.png"}).samples["test"] == 2
    run("upload", src, tmp_path / "b", "--workers=1", *advice(raised, "together add"))
    assert len(by_key(tmp_path / "b")) == 6


@pytest.mark.parametrize("flat", [1, 9])
def test_a_split_without_class_folders_has_no_label(src, out, flat):
    put(src, numbered("train/cat/cN.png", range(6)) | numbered("train/dog/dN.png", range(6)))
    convert(put(src, numbered("test/N.png", range(flat))), out)
    assert classes_of(out, "train")["dog/d1"] == "dog"
    assert classes_of(out, "test") == dict.fromkeys(map(str, range(flat)))
    assert sk.StreamingDataset(remote=out, split="train").classes == ["cat", "dog"]


def test_a_folder_that_only_holds_a_split_is_not_made_a_class(src, out):
    put(src, numbered("train/cat/cN.png", range(3)) | numbered("train/dog/dN.png", range(3)))
    with pytest.raises(sk.ConfigError, match="val has only the folder images"):
        convert(put(src, numbered("val/images/N.png", range(3))), out)


def test_two_cameras_do_not_make_pairs(src, out):
    files = {f"{c}_{n}.png": picture(n) for c in ("IMG", "DSC") for n in range(4)}
    convert(put(src, files), out)
    assert by_key(out) == {name.removesuffix(".png"): {"image": data} for name, data in files.items()}


def shard(number):
    return {
        f"{n}.{kind}": value for n in range(2) for kind, value in {"cls": str(number), "json": [n]}.items()
    }


@pytest.mark.parametrize(
    "beside", ["sizes.json", "0_stats.json 1_stats.json", "0.parquet 1.parquet", "a.png"]
)
def test_files_beside_webdataset_shards_are_left_out(src, out, beside):
    put(src, packed(dict.fromkeys(beside.split(), "{}"), **{f"{n}_tar": shard(n) for n in range(2)}))
    assert f"such as {beside.split()[0]}" in run("upload", src, out, "--workers=1")
    assert by_key(out) == {f"{s}/{n}": {"cls": s, "json": [n]} for s in range(2) for n in range(2)}


def test_shards_name_their_split_after_a_prefix(src, out):
    put(src, packed({}, **{f"imagenet-{s}-000000_tar": shard(n) for n, s in enumerate(("train", "val"))}))
    assert convert(src, out).samples == {"train": 2, "val": 2}
    assert by_key(out, "val")["000000/1"] == {"cls": 1, "json": [1]}


def test_a_table_that_lists_archives_asks_what_the_samples_are(src, tmp_path):
    files = packed({"t.csv": "file,y\n0.tar,5\n1.tar,6"}, **{f"{n}_tar": shard(n) for n in range(2)})
    with pytest.raises(sk.ConfigError, match="lists the archives") as raised:
        convert(put(src, files), tmp_path / "out")
    run("upload", src, tmp_path / "a", "--workers=1", *advice(raised, "a sample add"))
    run("upload", src, tmp_path / "b", "--workers=1", *advice(raised, "in them add"))
    convert(src, tmp_path / "c", columns={"file": "{key}.tar"}, cast={"file": "bytes"})
    assert by_key(tmp_path / "a")["1.tar"]["y"] == 6
    assert by_key(tmp_path / "b")["1/0"] == {"cls": 1, "json": [0]}
    assert by_key(tmp_path / "c")["1"] == {"file": files["1.tar"]}


@pytest.mark.parametrize("inner", ["", "S/", "data/S/"])
def test_an_archive_for_each_split_keeps_its_classes(src, out, inner):
    for split in ("train", "test"):
        folder = inner.replace("S", split)
        files = numbered(f"{folder}cat/cN.png", range(2)) | numbered(f"{folder}dog/dN.png", range(2))
        put(src, {f"{split}.zip": archive("zip", files)})
    convert(src, out)
    assert classes_of(out, "test") == {
        f"{name}/{name[0]}{n}": name for name in ("cat", "dog") for n in range(2)
    }


@pytest.mark.parametrize("names", ["cat.zip dog.zip", "n01440764.tar n01443537.tar"])
def test_an_archive_for_each_class(src, out, names):
    expected = {}
    for c, name in enumerate(names.split()):
        put(src, {name: archive(name[-3:], numbered(f"{c}N.png", range(2)))})
        expected |= {f"{name[:-4]}/{c}{n}": name[:-4] for n in range(2)}
    convert(src, out)
    assert classes_of(out) == expected


@pytest.mark.parametrize(("kind", "form"), [("zip", "d/C/N.png"), ("tgz", "d/C/N.png"), ("zip", "C_N.png")])
def test_a_download_in_parts_is_one_tree(src, out, kind, form):
    files = [*numbered(form.replace("C", "A"), range(4)).items()]
    files += numbered(form.replace("C", "B"), range(4)).items()
    convert(put(src, packed({}, **{f"d-001_{kind}": dict(files[:5]), f"d-002_{kind}": dict(files[5:])})), out)
    assert by_key(out) == {str(n): {"A": files[n][1], "B": files[4 + n][1]} for n in range(4)}


@pytest.mark.parametrize("options", [{}, {"table": "labels.csv"}])
def test_a_table_beside_an_archive_lists_its_files(src, out, options):
    put(src, packed({"labels.csv": "file,y\n0.png,7\n1.png,8"}, images_zip=numbered("N.png", range(2))))
    convert(src, out, **options)
    assert by_key(out) == {f"{n}.png": {"file": content(f"{n}.png"), "y": 7 + n} for n in range(2)}


def test_files_beside_an_archive_may_be_its_partners(src, out):
    convert(put(src, packed(numbered("N.txt", range(3)), images_zip=numbered("N.png", range(3)))), out)
    assert by_key(out) == {str(n): {"png": content(f"{n}.png"), "txt": f"{n}.txt"} for n in range(3)}


@pytest.mark.parametrize("form", ["N.png", "N.txt"])
def test_an_archive_beside_its_unpacked_files_does_not_double_them(src, out, form):
    files = numbered(form, range(4))
    put(src, packed(files, backup_zip={f"copy/{name}": value for name, value in files.items()}))
    convert(src, out)
    assert sorted(by_key(out)) == ["0", "1", "2", "3"]


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz"])
@pytest.mark.parametrize("whole", [True, False])
def test_a_corrupt_archive_is_named(src, out, kind, whole):
    data = archive(kind, numbered("N.png", range(3)))
    put(src, {f"a.{kind}": b"hello" * 200 if whole else data[:40] + b"\1" * (len(data) - 50) + data[-10:]})
    with pytest.raises(sk.DataError, match=f"a.{kind} is damaged"):
        convert(src, out)


@pytest.mark.parametrize(
    "options", [{"columns": ["a"]}, {"columns": "a"}, {"columns": {"a": 1}}, {"table": 1}, {"coco": ["a"]}]
)
def test_a_layout_of_the_wrong_type_is_refused(src, out, options):
    with pytest.raises(sk.ConfigError, match=f"{min(options)}=.*Give"):
        convert(put(src, numbered("N.txt", range(2))), out, **options)


@pytest.mark.parametrize("options", [{}, {"split": "train=0.5,val=0.5"}, {"part": "1/1"}])
def test_an_earlier_upload_inside_the_source_is_not_data(src, out, options):
    files = numbered("N.txt", range(6))
    convert(put(src, files), src / "mds", **options)
    assert "Left out the dataset" in run("upload", src, out, "--workers=1")
    assert by_key(out) == {name[0]: {"data": name} for name in files}
    with pytest.raises(sk.ConfigError, match="a dataset already"):
        convert(out, src / "again")


def test_names_that_are_not_utf8_are_escaped(src, out):
    try:
        odd = os.fsdecode(b"caf\xe9")
        put(src, {f"{folder}/{odd}{n}.png": picture(n) for n, folder in enumerate([odd, odd, "b", "b"])})
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only UTF-8 names")
    put(src, {f"{odd}.txt": ""})
    assert r"such as caf\xe9.txt" in run("upload", src, out, "--workers=1")
    assert classes_of(out)[r"caf\xe9/caf\xe91"] == r"caf\xe9"


@pytest.mark.parametrize("split", ["", "train"])
def test_one_new_class_is_appended(src, out, tmp_path, split):
    convert(
        put(src, numbered(f"./{split}/bee/bN.png", [0, 1]) | numbered(f"./{split}/cat/cN.png", [0, 1])), out
    )
    more = put(tmp_path / "more", numbered(f"./{split}/ant/aN.png", [0, 1]))
    convert(more, out, mode="append")
    assert convert(more, out, mode="append").written == 0
    assert classes_of(out / split) == {f"{c}/{c[0]}{n}": c for c in ("ant", "bee", "cat") for n in (0, 1)}
    with pytest.raises(sk.ConfigError, match="a folder per class"):
        convert(more / split / "ant", out / split, mode="append")


def test_one_new_class_is_divided_by_the_keys_that_it_is_stored_under(src, out, tmp_path):
    shares, ants = "train=0.5,val=0.5", numbered("ant/aN.png", range(8))
    convert(put(src, numbered("bee/bN.png", range(8)) | numbered("cat/cN.png", range(8))), out, split=shares)
    with pytest.raises(sk.ConfigError, match="has classes") as raised:
        convert(put(tmp_path / "more", ants), out, mode="append", split=shares)
    run(
        "upload", tmp_path / "more", out, "--append", "--workers=1", "--split", shares, *advice(raised, "Add")
    )
    convert(put(src, ants), tmp_path / "all", split=shares)
    assert classes_of(out, "val") == classes_of(tmp_path / "all", "val")
