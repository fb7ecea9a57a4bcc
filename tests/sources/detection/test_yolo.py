"""YOLO datasets, as Ultralytics and Roboflow ship them."""

import io

import numpy as np
import pytest
from PIL import Image

import streamkit as sk
from tests.support.uploads import archive, by_key, convert, picture, put, run

NAMES = "names:\n  0: person\n  1: no\n  2: traffic light\n"
ULTRALYTICS = "path: ../datasets/coco8 # root\ntrain: images/train\nval: images/val\ntest:\n" + NAMES
ROBOFLOW = (
    "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n\nnc: 3\n"
    "names: ['person', 'no', 'traffic light']\n\nroboflow:\n  workspace: w\n  version: 1\n"
)


def rows(n):
    return [[(n + k) % 3, 0.5, 0.25 + k / 8, (n + 1) / 16, 0.5] for k in range(n % 3)]


def dataset(form, folders=("train", "val")):
    """Image n is 16 + n wide and 8 high. Image 0 has an empty label file, and image 3 has none."""
    files = {}
    for at, folder in enumerate(folders):
        for n in range(4 * at, 4 * at + 4):
            files[form.format(kind="images", split=folder) + f"{n}.jpg"] = picture(n, "JPEG", (16 + n, 8))
            if n != 3:
                lines = (" ".join(map(str, row)) for row in rows(n))
                files[form.format(kind="labels", split=folder) + f"{n}.txt"] = "\n".join(lines)
    return files


PLAIN = dataset("{kind}/{split}/")
LISTS = {
    "train.txt": "".join(f"./images/train/{n}.jpg\r\n" for n in range(4)),
    "val.txt": "".join(f"/content/my data/images/val/{n}.jpg\n" for n in range(4, 8)),
}
EXPORTS = {
    "Ultralytics": PLAIN
    | {"coco8.yaml": ULTRALYTICS + "download: |\n  import os\n", "labels/train.cache": b"\0"},
    "below its YAML file": dataset("coco8/{kind}/{split}/") | {"data.yaml": ULTRALYTICS},
    "Roboflow": dataset("{split}/{kind}/", ("train", "valid"))
    | {"data.yaml": ROBOFLOW, "README.dataset.txt": ""},
    "zipped": {
        "a.zip": archive("zip", dataset("a/{split}/{kind}/", ("train", "valid")) | {"a/data.yaml": ROBOFLOW})
    },
    "lists": PLAIN | LISTS | {"data.yml": "train: train.txt\nval: [val.txt]\n" + NAMES},
    "from Windows": PLAIN
    | {
        "cfg/data.yaml": ("train: C:\\d\\images\\train\\\r\nval: C:\\d\\images\\val\r\n" + NAMES).encode(
            "utf-16"
        )
    },
    "labels beside images": dataset("{split}/")
    | {"data.yaml": "train: train\nval: ./val/\n" + NAMES, "train/classes.txt": "a"},
    "after a run": PLAIN | {"data.yaml": ULTRALYTICS, "runs/args.yaml": "val: true", "yolo.yaml": "nc: 3"},
    "converted from VOC": PLAIN
    | {"data.yaml": ULTRALYTICS, "xml/1.xml": "<annotation><size></size></annotation>"},
}


@pytest.mark.parametrize("export", EXPORTS)
def test_every_value_comes_back(src, out, export):
    assert convert(put(src, EXPORTS[export]), out, workers=1 + (export == "zipped")).samples == {
        "train": 4,
        "val": 4,
    }
    for at, split in enumerate(("train", "val")):
        assert sk.StreamingDataset(out, split=split).classes == {0: "person", 1: "no", 2: "traffic light"}
        stored = {int(key[-5]): sample for key, sample in by_key(out, split).items()}
        for n in range(4 * at, 4 * at + 4):
            sample, width = stored[n], 16 + n
            boxes = [[(x - w / 2) * width, (y - h / 2) * 8, w * width, h * 8] for _, x, y, w, h in rows(n)]
            assert list(sample) == ["image", "boxes", "labels", "annotations", "info"]
            assert sample["image"] == picture(n, "JPEG", (width, 8))
            assert sample["boxes"].tolist() == boxes == [one["bbox"] for one in sample["annotations"]]
            assert sample["boxes"].shape == (n % 3, 4) and sample["boxes"].dtype == np.float32
            assert sample["labels"].tolist() == [row[0] for row in rows(n)]
            assert sample["info"] == {"file_name": f"{n}.jpg", "width": width, "height": 8}


def one_image(src, label, config="", image=None):
    files = {"images/a.jpg": image or picture(0, "JPEG", (16, 8)), "labels/a.txt": label}
    return put(src, files | {"data.yaml": f"train: images\nnc: 2\n{config}"})


@pytest.mark.parametrize(
    ("label", "config", "extra"),
    [
        ("\ufeff1.0\t0,5  0,5 0,5 0,5 \r\n\r\n", "", {}),
        ("1 0.25 0.25 0.75 0.25 0.5 0.75", "", {"segmentation": [[4, 2, 12, 2, 8, 6]]}),
        ("1 .5 .5 .5 .5 .25 .5 1 0 0 0", "kpt_shape: [2, 3]", {"keypoints": [4, 4, 1, 0, 0, 0]}),
        ("1 .5 .5 .5 .5 .25 .5 -1 -1", "kpt_shape: [2, 2]", {"keypoints": [4, 4, 2, -16, -8, 0]}),
    ],
)
def test_boxes_polygons_and_keypoints_are_in_pixels(src, out, label, config, extra):
    convert(one_image(src, label, config), out)
    (sample,) = by_key(out, "train").values()
    assert sample["annotations"] == [{"category_id": 1, "bbox": [4, 2, 8, 4], "area": 32, **extra}]


def test_a_photo_on_its_side_has_the_boxes_of_the_upright_one(src, out):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (16, 8)).save(file, "JPEG", exif=exif)
    convert(one_image(src, "0 .5 .5 1 1", image=file.getvalue()), out, resize={"image": 4})
    assert by_key(out, "train")["images/a.jpg"]["boxes"].tolist() == [[0, 0, 4, 8]]


def test_backgrounds_are_counted_and_an_unlabelled_test_split_has_no_boxes(src, out):
    put(src, EXPORTS["Roboflow"] | {"test/images/9.jpg": picture(9, "JPEG")})
    shown = run("upload", src, out, "--workers=1", "--resize=image=10")
    assert "1 of 4 images in train have no label file, and are backgrounds" in shown
    assert by_key(out, "test") == {"test/images/9.jpg": {"image": picture(9, "JPEG")}}


def test_of_several_yaml_files_the_source_names_one(src, out):
    put(src, PLAIN | {"all.yaml": ULTRALYTICS, "small.yaml": "train: images/val\n" + NAMES})
    with pytest.raises(sk.ConfigError, match="all.yaml, small.yaml in .* as the source"):
        convert(src, out)
    assert convert(src / "small.yaml", out).samples == {"train": 4}


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels/val/5.txt": "0 .5 .5 .1 .1\n3 .5 .5 .1 .1"}, r"val/5.txt .* line 2 .* has the class 3"),
        ({"labels/val/5.txt": "0 .5 .5 .1"}, r"val/5.txt .* line 1 .* has 3 numbers"),
        ({"labels/val/5.txt": "0 8 4 6 3"}, r"val/5.txt .* not fractions"),
        ({"labels/val/5.txt": "0 nan .5 .1 .1"}, r"val/5.txt .* not fractions"),
        ({"labels/val/5.txt": "cat .5 .5 .1 .1"}, r"val/5.txt .* not a row of numbers"),
        ({"images/val/5.jpg": None}, r"val/5.txt: its image is missing"),
        ({"images/val/5.jpg": picture(5, "JPEG")[:-40]}, r"val/5.jpg cannot be read"),
        ({"labels/val/5.txt": None, "Annotations/5.txt": ""}, r"5.jpg .* move it to labels/val/5.txt"),
        (
            {"data.yaml": ULTRALYTICS.replace("images/val", "images/valid")},
            r"data.yaml has `val: images/valid`",
        ),
        (
            {"data.yaml": "train: train.txt\n" + NAMES, "train.txt": "images/train/9.jpg"},
            r"train.txt lists .*9.jpg",
        ),
        ({"data.yaml": ULTRALYTICS + "nc: 4"}, r"data.yaml has `nc: 4`, but 3 names"),
        ({"data.yaml": "train: images\nnames: [a, b"}, r"data.yaml is not plain YAML"),
        (
            {"data.yaml": "train: images\nnames: !!python/object/apply:os.getcwd []"},
            r"data.yaml is not plain YAML",
        ),
        ({"data.yaml": LAUGHS + "train: images\nnames: *a30"}, r"classes in .*data.yaml are not understood"),
    ],
)
def test_a_fault_names_its_file(src, out, changes, message):
    files = PLAIN | {"data.yaml": ULTRALYTICS} | changes
    with pytest.raises(sk.StreamkitError, match=message):
        convert(put(src, {name: value for name, value in files.items() if value is not None}), out)
    assert not list(out.rglob("index.json"))


def test_an_append_takes_the_numbers_of_its_classes_by_name(src, out):
    def names(dataset):
        ids = [[one["category_id"] for one in sample["annotations"]] for sample in dataset]
        assert ids == [sample["labels"].tolist() for sample in dataset]
        return sorted([dataset.classes[number] for number in own] for own in ids)

    convert(put(src, PLAIN | {"data.yaml": ULTRALYTICS}), out)
    first = names(sk.StreamingDataset(out, split="train"))
    convert(
        put(src, {"data.yaml": ULTRALYTICS.replace("person", "cat")}), out, mode="append", on_conflict="add"
    )
    # The photos with no such object are stored already.
    second = [[name.replace("person", "cat") for name in own] for own in first if "person" in own]
    assert second and names(sk.StreamingDataset(out, split="train")) == sorted(first + second)
