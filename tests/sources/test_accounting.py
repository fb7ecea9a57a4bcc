"""What would be lost or doubled stops an upload, and files about no one sample do not."""

import io
import shlex
import subprocess
import sys
import tarfile

import h5py
import numpy as np
import pytest
from PIL import features

import streamkit as sk
from tests.sources.arrays.test_hdf5 import write as write_hdf5
from tests.sources.detection.test_voc import labelled
from tests.sources.detection.test_yolo import NAMES, PLAIN, ULTRALYTICS
from tests.sources.tables.test_one_table import parquet
from tests.sources.tables.test_row_files import lines
from tests.sources.test_misreading import content, numbered
from tests.support.extras import need_module
from tests.support.uploads import archive, by_key, convert, picture, put, run, samples


def follow(raised, reading, src, out):
    run("upload", src, out, "--workers=1", *shlex.split(raised.value.readings[reading]))


def test_a_name_that_comes_twice_in_a_tar_is_refused(src, out):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as opened:
        for name in ("0.txt", "1.txt", "./1.txt"):
            opened.addfile(tarfile.TarInfo(name))
    with pytest.raises(sk.ConfigError, match="1.txt is in .*a.tar twice"):
        convert(put(src, {"a.tar": packed.getvalue()}), out)


PIECES = {
    "parquet": lambda n: parquet([{"n": n}]),
    "jsonl": lambda n: lines([{"n": n}]),
    "tar": lambda n: archive("tar", {f"{n}.cls": str(n), f"{n}.txt": "a"}),
}


@pytest.mark.parametrize("kind", PIECES)
def test_a_series_with_a_gap_is_refused_unless_gaps_are_allowed(src, out, kind):
    put(src, {f"d-{n}-of-3.{kind}": PIECES[kind](n) for n in (0, 2)})
    with pytest.raises(sk.SampleError, match="Only 2 of the 3 files.*--on-error skip"):
        convert(src, out)
    assert convert(src, out / "some", on_error="skip").samples == {"": 2}
    assert convert(src / f"d-0-of-3.{kind}", out / "one").samples == {"": 1}


@pytest.mark.parametrize("kind", PIECES)
def test_two_exports_of_one_series_are_not_poured_together(src, out, kind):
    put(src, {f"d-{n}-of-{count}.{kind}": PIECES[kind](n) for count in (2, 3) for n in range(count)})
    with pytest.raises(sk.ConfigError, match="series of 2 and of 3") as raised:
        convert(src, out)
    assert convert(src / shlex.split(str(raised.value))[-1].removesuffix("."), out).samples == {"": 3}


@pytest.mark.parametrize("form", ["part-{}.jsonl", "{:05}.tar"])
def test_a_series_with_no_count_may_have_no_hole(src, out, form):
    put(src, {form.format(n): PIECES[form.rpartition(".")[2]](n) for n in (1, 2, 4)})
    with pytest.raises(sk.SampleError, match="Only 3 of the 4 files"):
        convert(src, out)


def test_a_slip_in_a_folders_name_is_no_split(src, out):
    put(src, {f"{split}/{split}{n}.png": picture(n) for split in ("trian", "val", "test") for n in range(3)})
    with pytest.raises(sk.ConfigError, match="'trian' .* a slip for 'train'"):
        convert(src, out)


PAIRS = numbered("images/pN.png", range(8)) | numbered("masks/pN.png", range(8))


@pytest.mark.parametrize(
    "tables",
    [
        {"labels.csv": "image,y\n" + "".join(f"images/p{n}.png,{n}\n" for n in range(8))},
        {"labels.txt": "".join(f"p{n} {n}\n" for n in range(8))},
        {"labels.json": {f"p{n}.png": n for n in range(8)}},
        {"labels.parquet": parquet([{"file": f"p{n}.png", "y": n} for n in range(8)])},
        {"train.txt": "p0\np1\np2\np3\np4\n", "val.txt": "p5\np6\np7\n"},
    ],
    ids=min,
)
def test_a_file_that_names_the_samples_is_not_left_out_unasked(src, out, tables):
    with pytest.raises(sk.ConfigError, match=f"{min(tables)} mentions files") as raised:
        convert(put(src, PAIRS | tables), out)
    follow(raised, "To do without it", src, out)
    assert len(by_key(out)) == 8


def test_a_long_table_among_a_few_pictures_is_asked_about(src, out):
    put(src, numbered("plots/fig_N.png", range(5)) | {"t.csv": "a,b\n" + "0.5,x\n" * 100})
    with pytest.raises(sk.ConfigError, match="far more rows") as raised:
        convert(src, out)
    follow(raised, "For its rows", src, out / "rows")
    follow(raised, "For the other files", src, out / "files")
    assert [len(samples(out / name)) for name in ("rows", "files")] == [100, 5]


@pytest.mark.parametrize(
    "side",
    [
        {"0_stats.json": {"count": 4}, "1_stats.json": {"count": 4}},
        {"obj.names": "cat", "obj.data": "classes = 1", "all.txt": "0/00.png\n0/01.png\n1/10.png\n1/11.png"},
        {
            "md5sums.txt": "".join(f"ab12 0/0{n}.png\n" for n in range(4)),
            "summary.csv": "count,mean\n8,0.5\n",
        },
        {"broken.csv": b'a,"b\n\xff\n', "0/notes.txt": "Made in May"},
    ],
    ids=min,
)
def test_side_files_are_named_and_stop_nothing(src, out, side):
    files = {
        f"{s}/{s}{n}.{kind}": value
        for s in (0, 1)
        for n in range(4)
        for kind, value in {"png": picture(n), "txt": "a", "json": {}}.items()
    }
    assert f"such as {min(side)}" in run("upload", put(src, files | side), out, "--workers=1")
    assert len(by_key(out)) == 8


def test_manifests_give_recordings_their_transcripts_and_splits(src, out):
    for split, numbers in {"train": range(40), "dev": range(40, 45)}.items():
        rows = [{"audio_filepath": f"/data/wavs/u{n}.wav", "text": f"hello {n}"} for n in numbers]
        put(src, {f"wavs/u{n}.wav": b"RIFF\0" for n in numbers} | {f"{split}_manifest.json": lines(rows)})
    assert convert(src, out).samples == {"dev": 5, "train": 40}
    assert by_key(out, "dev")["wavs/u41.wav"] == {"audio_filepath": b"RIFF\0", "text": "hello 41"}


@pytest.mark.parametrize("table", ["_annotations.csv", "_classes.csv"])
def test_roboflows_tables_list_the_images_beside_them(src, out, table):
    for split in ("train", "valid"):
        names = [f"{split[0]}{n}_jpg.rf.9c{n}e.jpg" for n in range(5)]
        put(src, {f"{split}/{name}": picture(0, "JPEG") for name in names} | {"README.roboflow.txt": "By us"})
        put(src, {f"{split}/{table}": "filename, cat\n" + "".join(f"{name}, 1\n" for name in names * 2)})
    assert convert(src, out).samples == {"train": 10, "valid": 10}


@pytest.mark.parametrize(("glob", "keys"), [("*.txt", "0 1"), ("a*/*.txt", "2"), ("**/[.txt", None)])
def test_a_glob_is_the_source(src, out, glob, keys):
    put(
        src,
        {"0.txt": "a", "1.txt": "b", "ab/2.txt": "c", "0.png": picture(0), "data.yaml": "", "a.zip": b"PK"},
    )
    if keys is None:
        with pytest.raises(sk.NotFoundError, match="no files in"):
            convert(src / glob, out)
    else:
        convert(src / glob, out)
        assert sorted(by_key(out)) == keys.split()


def test_a_named_table_is_the_source_whatever_lies_beside_it(src, out):
    put(src, {"t.csv": "n,x\n1,a\n2,b\n", "u.csv": "y\n1\n", "a.zip": b"PK" * 999, "data.yaml": ""})
    assert convert(src / "t.csv", out).samples == {"": 2}


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow reads no AVIF")
def test_whatever_pillow_reads_is_an_image(src, out):
    forms = {"avif": "AVIF", "tga": "TGA", "jpg": "JPEG", "jpeg": "JPEG"}
    put(
        src,
        {
            f"{c}/{c}{n}x.{kind}": picture(n, form)
            for c in "pq"
            for n, (kind, form) in enumerate(forms.items())
        },
    )
    convert(src, out)
    assert [sample["image"].size for sample in sk.StreamingDataset(out)] == [(12, 10)] * 8


def test_classes_whose_numbers_start_late_are_not_paired_unasked(src, out):
    put(src, numbered("mask/N.png", range(100, 110)) | numbered("helmet/N.png", range(100, 110)))
    with pytest.raises(sk.ConfigError, match="or classes") as raised:
        convert(src, out)
    follow(raised, "For classes", src, out)
    assert by_key(out)["mask/100"] == {"image": content("mask/100.png"), "label": 1}


@pytest.mark.parametrize(
    ("outline", "box"),
    [
        ([[1, 1, 5, 1, 5, 4], [6, 2, 7, 2, 7, 3]], [1, 1, 6, 3]),
        ({"size": [10, 12], "counts": [21, 3, 7, 3, 86]}, [2, 1, 2, 3]),
        ({"size": [10, 12], "counts": "e0370_2"}, [2, 1, 2, 3]),
        ({"size": [10, 12], "counts": [28, 4, 88]}, [2, 0, 2, 10]),
    ],
)
def test_an_object_with_only_an_outline_gets_its_box(src, out, outline, box):
    image = {"id": 1, "coco_url": "http://example.org/photos/a.png"}  # as LVIS names them
    document = {
        "images": [image],
        "annotations": [{"image_id": 1, "category_id": 2, "segmentation": outline}],
    }
    convert(put(src, {"photos/a.png": picture(0), "lvis.json": document}), out)
    (sample,) = samples(out)
    assert (sample["boxes"].tolist(), sample["labels"].tolist()) == ([box], [2])


def test_a_voc_size_of_zero_is_the_images_own(src, out):
    files = {name: one.replace(">12<", ">0<") if "xml" in name else one for name, one in labelled().items()}
    convert(put(src, files), out)
    assert {(sample["info"]["width"], sample["info"]["height"]) for sample in samples(out)} == {(12, 10)}


def test_a_yolo_split_with_no_label_files_is_not_taken_for_backgrounds(src, out):
    put(
        src,
        {name: one for name, one in PLAIN.items() if "labels/val" not in name} | {"data.yaml": ULTRALYTICS},
    )
    with pytest.raises(sk.ConfigError, match="No image of the split val .* labels/val/4.txt") as raised:
        convert(src, out)
    follow(raised, "If the images are all backgrounds,", src, out)
    assert [len(sample["boxes"]) for sample in samples(out, "val")] == [0] * 4


@pytest.mark.parametrize("config", ["", "# To do\n", NAMES])
def test_a_data_yaml_that_says_too_little_is_refused(src, out, config):
    with pytest.raises(sk.ConfigError, match="data.yaml does not have `names` and `train`"):
        convert(put(src, PLAIN | {"data.yaml": config}), out)


def test_a_yolo_split_may_list_its_images_in_the_yaml_file(src, out):
    put(src, PLAIN | {"data.yaml": "train: [images/train/1.jpg, ./images/train/2.jpg]\n" + NAMES})
    assert convert(src, out).samples == {"train": 2}
    assert len(by_key(out, "train")["images/train/2.jpg"]["boxes"]) == 2


def test_a_note_beside_each_hdf5_file_does_not_make_it_one_sample(src, out):
    for n in range(3):
        write_hdf5(src / f"clouds{n}.h5", {"data": np.zeros((20, 16, 3)), "label": np.zeros((20, 1))})
        put(src, {f"clouds_{n}_id2file.json": ["chair.ply"] * 20})
    with pytest.raises(sk.ConfigError, match="a sample in each row") as raised:
        convert(src, out)
    follow(raised, "For rows", src, out)
    assert len(samples(out)) == 60


def test_numbered_hdf5_arrays_may_be_the_columns_of_a_table(src, out):
    arrays = {f"col{n}": np.arange(50) + n for n in range(3)}
    with pytest.raises(sk.ConfigError, match="add --rows"):
        convert(write_hdf5(src / "a.h5", arrays), out)
    assert convert(write_hdf5(src / "a.h5", arrays | {"col3": np.ones(50)}), out).samples == {"": 50}


def test_hdf5_that_needs_another_library_names_it(src, out, monkeypatch):
    with pytest.raises(sk.SampleError, match="read_hdf"):
        convert(write_hdf5(src / "a.h5", {"df/axis0": np.arange(2), "df@pandas_type": "frame"}), out)
    with h5py.File(src / "a.h5", "w") as file:
        file.create_dataset("x", (50,), "i8", compression=32999, allow_unknown_filter=True)
    with pytest.raises(sk.ConfigError, match="pip install hdf5plugin"):
        convert(src, out)


@pytest.mark.parametrize("flags", ["--table a.csv --table b.csv", "--split a --split=b", "--rows --no-rows"])
def test_a_flag_that_is_given_twice_is_not_dropped(src, out, flags):
    with pytest.raises(sk.ConfigError, match=f"{flags.split()[0]}.* is given 2 times"):
        run("upload", src, out, *flags.split())


@pytest.mark.skipif(sys.platform == "win32", reason="its file names cannot have these characters")
@pytest.mark.parametrize("odd", ["a$(echo HI)", "it's; b", "a\x1b[2Jb"])
def test_a_suggested_command_gives_a_shell_the_names_as_they_are(src, out, odd):
    arrays = {f"{name}/{n}": np.zeros(3) for name in (odd, "night") for n in range(4)}
    with pytest.raises(sk.ConfigError) as raised:
        convert(write_hdf5(src / "d.h5", arrays), out)
    flags = raised.value.readings["For parts"]
    assert "\x1b" not in str(raised.value) and flags in str(raised.value)
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {flags}"], text=True).splitlines()
    assert "\x1b" not in run("upload", src, out, "--workers=1", *words)
    assert set(by_key(out)["0"]) == {odd, "night"}


def test_hdf5_plugins_are_loaded_where_they_are_installed(src, out):
    with h5py.File(put(src, {"README": ""}) / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(50), **need_module("hdf5plugin").Zstd())
    upload = [sys.executable, "-m", "streamkit", "upload", src / "a.h5", out, "--rows", "--workers=1"]
    subprocess.run(upload, check=True, capture_output=True)  # in a process that has not imported them
    assert sorted(int(sample["x"]) for sample in samples(out)) == list(range(50))


def test_a_glob_makes_no_gap_in_a_series_beside_an_earlier_upload(src, out):
    put(src, {f"d-{n}-of-2.jsonl": PIECES["jsonl"](n) for n in range(2)})
    convert([{"n": 0}], src / "d-0-uploaded")
    assert convert(src / "d-0*", out).samples == {"": 1}
