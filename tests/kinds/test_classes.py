"""A label means one class, through uploads, appends, copies and mixes."""

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

import streamkit as sk
from tests.support.uploads import convert, picture, put, run


@pytest.fixture
def folders(tmp_path):
    def make(*classes):
        name = "-".join(classes)
        return put(
            tmp_path / name, {f"{one}/{name}_{one}_{n}.png": picture(n) for one in classes for n in range(3)}
        )

    return make


def check(dataset, classes=None):
    """Both the samples and the catalog, one at a time and in batches."""
    classes, batches = classes or dataset.classes, sk.StreamingDataLoader(dataset, 4)
    batched = [
        {"key": k, "label": int(n)} for b in batches for k, n in zip(b["key"], b["label"], strict=True)
    ]
    for sample in (*dataset, *batched, *dataset.catalog().to_pylist()):
        assert sample["key"].startswith(classes[sample["label"]])


def write(out, samples, **options):
    with sk.MDSWriter(out, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return out


def test_a_mix_renumbers_by_name(folders, tmp_path):
    convert(folders("cat", "dog"), tmp_path / "a")
    convert(folders("ant", "dog", "emu"), tmp_path / "b")
    mix = sk.StreamingDataset(streams=[sk.Stream(tmp_path / "a"), sk.Stream(tmp_path / "b")])
    assert mix.classes == ["cat", "dog", "ant", "emu"]
    check(mix)
    assert [sample["key"][:3] for sample in mix.filter(lambda row: row["label"] == 2)] == ["ant"] * 3


def test_a_mix_renumbers_masks_of_classes_and_keeps_names_that_come_twice(tmp_path):
    mask = Image.fromarray(np.uint8([[0, 1, 2, 255]]))
    for name, classes in {"a": ["crane", "cat", "crane"], "b": ["crane", "crane", "cat"]}.items():
        write(tmp_path / name, [{"mask": mask}], classes=classes)
    mix = sk.StreamingDataset(streams=[sk.Stream(tmp_path / name) for name in "ab"], decode_images="mask")
    assert [sample["mask"].tolist() for sample in mix] == [[[0, 1, 2, 255]], [[0, 2, 1, 255]]]


@pytest.mark.parametrize("place", [lambda out, name: (out, name), lambda out, name: (out / name, None)])
def test_splits_that_come_one_at_a_time_or_are_overwritten_share_their_numbers(folders, out, place):
    for name, classes in [("train", "cat dog emu"), ("val", "dog fox"), ("train", "ant dog fox")]:
        dest, split = place(out, name)
        convert(folders(*classes.split()), dest, split=split, mode="overwrite")
    train, val = (sk.StreamingDataset(out, split=name) for name in ("train", "val"))
    assert train.classes == ["cat", "dog", "emu", "fox", "ant"]
    check(train), check(val, train.classes)


def test_parts_that_were_numbered_before_another_split_came_are_run_again(folders, out):
    convert(folders("dog", "emu"), out, split="val", part="0/1")
    convert(folders("cat", "dog"), out, split="train")
    with pytest.raises(sk.StoreError, match="other numbers for the classes. Run this upload again"):
        sk.merge_index(out)
    convert(folders("dog", "emu"), out, split="val")
    assert sk.StreamingDataset(out, split="val").classes == ["cat", "dog", "emu"]


def test_a_copy_keeps_the_classes_unless_a_function_saw_the_labels(folders, out, tmp_path):
    convert(folders("cat", "dog"), out)
    convert(sk.StreamingDataset(out).subset(range(5)), tmp_path / "copy")
    convert(folders("ant", "dog"), tmp_path / "copy", mode="append")
    check(sk.StreamingDataset(tmp_path / "copy"), ["cat", "dog", "ant"])
    convert(sk.StreamingDataset(out, transform={"label": lambda n: 1 - n}), tmp_path / "swapped")
    assert sk.StreamingDataset(tmp_path / "swapped").classes is None


def test_classes_choose_the_order_and_name_the_numbers_of_a_dataset_without_names(folders, out, tmp_path):
    run("upload", folders("cat", "dog"), tmp_path / "ordered", "--classes", "dog, emu,cat")
    check(sk.StreamingDataset(tmp_path / "ordered"), ["dog", "emu", "cat"])
    with pytest.raises(sk.ConfigError, match="has the class 'cat', which `classes` lacks"):
        convert(folders("cat", "dog"), out, classes=["dog"])
    write(out, [{"key": "emu/0", "image": Image.new("RGB", (4, 4)), "label": 0}])
    with pytest.raises(sk.ConfigError, match="numbers without names"):
        convert(folders("cat", "dog"), out, mode="append")
    convert(folders("cat", "dog"), out, mode="append", classes=["emu", "dog", "cat"])
    write(
        out, [{"key": "cat/9", "image": Image.new("RGB", (4, 4)), "label": 0}], mode="append", classes=["cat"]
    )
    check(sk.StreamingDataset(out), ["emu", "dog", "cat"])


def test_classes_need_a_column(out):
    with pytest.raises(sk.ConfigError, match="kinds={'y': 'label'}"):
        write(out, [{"y": 1, "n": 0}], classes=["no", "yes"])
    assert sk.StreamingDataset(
        write(out, [{"y": 1, "n": 0}], classes=["no", "yes"], kinds={"y": "label"})
    ).kinds == {"y": "label"}


@pytest.mark.parametrize("classes", [None, ["mammal", "bird"]])
def test_replaced_labels_have_only_the_names_that_are_given(folders, out, classes):
    convert(folders("cat", "dog", "emu"), out)
    sk.add_columns(out, lambda sample: {"width": sample["image"].width}, progress=False, workers=1)
    assert sk.StreamingDataset(out).classes == ["cat", "dog", "emu"]
    is_bird = lambda sample: {"label": int(sample["key"].startswith("emu"))}  # noqa: E731
    sk.add_columns(out, is_bird, replace=True, classes=classes, progress=False, workers=1)
    dataset = sk.StreamingDataset(out)
    assert dataset.classes == classes and dataset.kinds == {"image": "photo"} | (
        {"label": "label"} if classes else {}
    )


def test_a_value_for_each_class_is_not_taken_for_class_numbers(out):
    write(out / "train", [{"label": np.float32([0, 1, 1])}], classes=["cat", "dog", "emu"])
    with pytest.raises(sk.ConfigError, match="a value for each class"):
        write(out / "val", [{"label": np.float32([1, 0, 0])}], classes=["emu", "dog", "cat"])
    write(out / "val", [{"label": np.float32([0, 0, 1])}], classes=["cat", "dog", "emu"])
    assert sk.StreamingDataset(out / "val")[0]["label"].tolist() == [0, 0, 1]


def test_a_view_that_goes_through_a_function_must_say_its_classes_to_be_appended(folders, out, tmp_path):
    convert(folders("cat", "dog"), out)
    convert(folders("dog", "emu"), tmp_path / "more")
    more = sk.StreamingDataset(tmp_path / "more")
    with pytest.raises(sk.ConfigError, match="classes=source.classes"):
        convert(more, out, mode="append", transform=dict)
    convert(more, out, mode="append", transform=dict, classes=more.classes)
    check(sk.StreamingDataset(out), ["cat", "dog", "emu"])


def test_torchvisions_folders_keep_their_classes_in_splits_of_any_usual_name(folders, out):
    convert(ImageFolder(folders("cat", "dog")), out / "Train2017")
    convert(ImageFolder(folders("dog", "emu")), out / "Val2017")
    val = sk.StreamingDataset(out / "Val2017")
    assert val.classes == ["cat", "dog", "emu"] and sorted(label for _, label in val) == [1, 1, 1, 2, 2, 2]
