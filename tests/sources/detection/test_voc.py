"""Pascal VOC, as the challenge and the labelling tools ship it."""

import io
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from PIL import Image

import streamkit as sk
from tests.support.uploads import archive, by_key, convert, picture, put, run

NAMES = ("person", "dog", "aeroplane")
IDS = {"aeroplane": 1, "dog": 12, "person": 15}


def corners(box):
    return "<bndbox><xmax>{2}</xmax><xmin>{0}</xmin><ymax>{3}</ymax><ymin>{1}</ymin></bndbox>".format(*box)


def xml(filename, n, names=NAMES):
    """Image `n` has n % 3 objects, and each has a head, whose box is not the object's."""
    objects = "".join(
        f"<object><name>{names[(n + k) % len(names)]}</name><pose>Left</pose><truncated>0</truncated>"
        f"<part><name>head</name>{corners((2, 2, 4, 4))}</part><difficult>{k}</difficult>"
        f"{corners((1 + k, 1.5, 8 + n % 4, 9))}</object>"
        for k in range(n % 3)
    )
    size = "<size><width>12</width><height>10</height><depth>3</depth></size>"
    return (
        f"<annotation>\n\t<filename>{filename}</filename>{size}<segmented>0</segmented>{objects}</annotation>"
    )


def mask(value):
    image, file = Image.new("P", (12, 10), value), io.BytesIO()
    image.putpalette(list(range(256)) * 3)
    image.save(file, "PNG")
    return file.getvalue()


def challenge(year, sets):
    """A year's folder, with the images of each list. Those of Segmentation have masks."""
    files = {}
    for name, numbers in sets.items():
        flag = {"Layout": "  1", "Action": ""}.get(name.partition("/")[0], "")
        files[f"ImageSets/{name}.txt"] = "".join(f"{year}_{n:06}{flag}\n" for n in numbers)
        for n in numbers:
            stem = f"{year}_{n:06}"
            files[f"JPEGImages/{stem}.jpg"] = picture(n, "JPEG")
            files[f"Annotations/{stem}.xml"] = xml(f"{stem}.jpg", n)
            if name.startswith("Segmentation"):
                files[f"SegmentationClass/{stem}.png"] = mask(n)
                files[f"SegmentationObject/{stem}.png"] = mask(100 + n)
        if name.startswith("Main"):
            lines = "".join(f"{year}_{n:06} {n % 3 - 1:2}\n" for n in numbers)
            files |= {f"ImageSets/Main/{kind}_{name[5:]}.txt": lines for kind in ("dog", "train")}
    return {f"VOCdevkit/VOC{year}/{name}": value for name, value in files.items()}


MAIN = {"Main/train": range(6), "Main/val": range(6, 10), "Main/trainval": range(10)}
VOC2007 = challenge(
    2007,
    MAIN
    | {"Main/test": range(10, 13), "Layout/train": [1], "Layout/trainval": [1]}
    | {"Segmentation/train": [2, 4], "Segmentation/val": [7], "Segmentation/trainval": [2, 4, 7]},
)
VOC2012 = challenge(
    2012, MAIN | {"Segmentation/train": [2, 20], "Segmentation/val": [7, 21], "Action/train": [1, 30]}
)


def check_objects(sample, text, ids):
    objects = ET.fromstring(text).findall("object")
    sides = [[float(o.findtext(f"bndbox/{s}")) for s in ("xmin", "ymin", "xmax", "ymax")] for o in objects]
    assert sample["boxes"].tolist() == [[x, y, right - x, bottom - y] for x, y, right, bottom in sides]
    assert sample["labels"].tolist() == [ids[one.findtext("name")] for one in objects]
    assert sample["difficult"].tolist() == [one.findtext("difficult") == "1" for one in objects]
    kinds = [(sample[name].dtype, sample[name].shape[1:]) for name in ("boxes", "labels", "difficult")]
    assert kinds == [(np.float32, (4,)), (np.int64, ()), (bool, ())]


def numbers_in(out, split):
    return sorted(int(key[-10:-4]) for key in by_key(out, split))


@pytest.mark.parametrize("packed", [False, True])
def test_every_value_of_the_challenge_comes_back(src, out, packed):
    put(src, {"VOCtrainval.tar": archive("tar", VOC2007)} if packed else VOC2007)
    assert convert(src, out, workers=1 + packed).samples == {"train": 6, "val": 4, "test": 3}
    for split, numbers in {"train": range(6), "val": range(6, 10), "test": range(10, 13)}.items():
        assert numbers_in(out, split) == list(numbers)
        for key, sample in by_key(out, split).items():
            assert sample["image"] == VOC2007[key]
            for column, folder in {"mask": "SegmentationClass", "instances": "SegmentationObject"}.items():
                assert sample[column] == VOC2007.get(key.replace("JPEGImages", folder)[:-3] + "png")
            check_objects(sample, VOC2007[key.replace("JPEGImages", "Annotations")[:-3] + "xml"], IDS)
    sample = by_key(out, "train")["VOCdevkit/VOC2007/JPEGImages/2007_000001.jpg"]
    assert sample["info"] == {
        "file_name": "2007_000001.jpg",
        "width": 12,
        "height": 10,
        "depth": 3,
        "segmented": 0,
    }
    head = {"name": "head", "difficult": 0, "bbox": [2, 2, 2, 2], "area": 4}
    assert sample["annotations"] == [
        {"name": "dog", "category_id": 12, "pose": "Left", "truncated": 0, "difficult": 0}
        | {"bbox": [1, 1.5, 8, 7.5], "area": 60, "parts": [head]}
    ]
    classes = sk.StreamingDataset(out, split="val").classes
    assert len(classes) == 20 and {name: n for n, name in classes.items()}.items() >= IDS.items()
    assert convert(src, out).written == 0


def test_segmentation_keeps_splits_of_its_own_where_they_differ(src, out):
    shown = run("upload", put(src, VOC2012), out, "--workers=1")
    expected = {
        "train": range(6),
        "val": range(6, 10),
        "segmentation_train": [2, 20],
        "segmentation_val": [7, 21],
    }
    assert {path.name: numbers_in(out, path.name) for path in out.glob("[!.]*")} == {
        split: list(numbers) for split, numbers in expected.items()
    }
    assert (
        "Left out 8 file(s) that are not listed, such as VOCdevkit/VOC2012/Annotations/2012_000030.xml"
        in shown
    )


def test_years_are_joined_and_withheld_annotations_are_no_empty_boxes(src, out):
    test = challenge(2012, {"Main/test": range(40, 43)})
    withheld = {name: value for name, value in test.items() if not name.endswith(("41.xml", "42.xml"))}
    years = challenge(2007, MAIN) | challenge(2012, MAIN) | withheld
    assert convert(put(src, years), out).samples == {"train": 12, "val": 8, "test": 3}
    first, *others = (sample for _, sample in sorted(by_key(out, "test").items()))
    check_objects(first, xml("", 40), IDS)
    assert [sample["boxes"] for sample in others] == [None, None]
    assert convert(src, out.with_name("small"), resize={"image": 5}).samples["test"] == 3


@pytest.mark.parametrize(
    ("sets", "splits"),
    [
        ({"Main/trainval": range(3), "Main/test": [5]}, {"trainval": 3, "test": 1}),
        ({"Main/default": range(3)}, {"": 3}),
        ({"Main/train": [1], "Main/val": [1]}, {"train": 1, "val": 1}),
        ({"Segmentation/train": [1], "Segmentation/trainaug": [1, 2]}, {"train": 1, "trainaug": 2}),
        ({"train": [1, 2], "val": [3]}, {"train": 2, "val": 1}),
    ],
)
def test_the_lists_that_are_splits(src, out, sets, splits):
    assert convert(put(src, challenge(2007, sets)), out).samples == splits


def test_masks_need_no_xml_files(src, out):
    files = challenge(2012, {"Segmentation/train": [1, 2]})
    convert(put(src, {name: value for name, value in files.items() if "xml" not in name}), out)
    sample = by_key(out, "train")["VOCdevkit/VOC2012/JPEGImages/2012_000002.jpg"]
    assert sample == {"image": picture(2, "JPEG"), "mask": mask(2), "instances": mask(102)}


def labelled(image="{n}.png", annotation="{n}.xml", numbers=range(4), names=NAMES):
    files = {image.format(n=n): picture(n) for n in numbers}
    return files | {annotation.format(n=n): xml(f"{n}.png", n, names) for n in numbers}


@pytest.mark.parametrize(
    ("image", "annotation", "splits"),
    [
        ("{n}.png", "{n}.xml", [""]),
        ("images/{n}.png", "annotations/{n}.xml", [""]),
        ("photos/{n}.PNG", "boxes/voc/{n}.XML", [""]),
        ("@/{n}.png", "@/{n}.xml", ["train", "valid"]),
        ("@_images/{n}.png", "@_labels/{n}.xml", ["train", "val"]),
        ("Data/CLS-LOC/@/n01/{n}.png", "Annotations/CLS-LOC/@/n01/{n}.xml", ["train", "val"]),
        ("{n}.png", "boxes_of_{n}.xml", [""]),
        ("renamed_{n}.png", "renamed_{n}.xml", [""]),
        ("mask/{n}.png", "mask/{n}.xml", [""]),
    ],
)
def test_a_labelling_tools_folders(src, out, image, annotation, splits):
    for split in splits:
        put(src, labelled(image.replace("@", split), annotation.replace("@", split)))
    assert convert(src, out).samples == dict.fromkeys(splits, 4)
    assert sk.StreamingDataset(out / splits[0]).classes == {1: "aeroplane", 2: "dog", 3: "person"}
    for key, sample in by_key(out / splits[-1]).items():
        n = int(key[-5])
        assert sample["image"] == picture(n) and splits[-1] in key
        check_objects(sample, xml("", n), {"aeroplane": 1, "dog": 2, "person": 3})


def test_xml_as_other_tools_save_it(src, out):
    plain = xml("C:\\photos\\2.png", 2)
    forms = [
        b"\xef\xbb\xbf" + plain.encode(),
        ('<?xml version="1.0" encoding="UTF-16"?>' + plain).encode("utf-16"),
        '\r\n<?xml version="1.0"?>\r\n' + plain.replace("<name>", "<name>\r\n ").replace("1.5", "1,5"),
        plain.replace("<difficult>1", "<difficult>True").replace("<difficult>0</difficult>", ""),
    ]
    for n, form in enumerate(forms):
        put(src, {f"s{n}/2.png": picture(n), f"s{n}/2.xml": form})
    assert convert(src, out).samples == {"": 4}
    for sample in by_key(out).values():
        check_objects(sample, plain, {"aeroplane": 1, "person": 2})


def test_a_class_is_one_however_its_accents_are_encoded(src, out):
    for n, name in {1: "caf\u00e9", 4: "cafe\u0301"}.items():
        put(src, {f"{n}.jpg": picture(n, "JPEG"), f"{n}.xml": xml(f"{n}.jpg", n, [name])})
    convert(src, out)
    assert sk.StreamingDataset(out).classes == {1: "caf\u00e9"}


def test_other_xml_stays_text(src, out):
    files = {f"{n}.xml": f"<score-partwise>{n}</score-partwise>" for n in range(4)}
    convert(put(src, files | {f"{n}.png": picture(n) for n in range(4)}), out)
    assert by_key(out)["2"] == {"png": picture(2), "xml": files["2.xml"]}


LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
GOOD = xml("2.png", 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"2.png": None}, r"2.xml: its image, 2.png, is missing"),
        ({"2.xml": xml("lost.png", 2)}, r"2.xml: it names the image lost.png"),
        ({"2.xml": None}, r"2.png: it has no XML file.* --optional annotations"),
        ({"2.jpg": picture(9, "JPEG")}, r"2.xml: 2.jpg and 2.png would be one sample's"),
        ({"2.xml": GOOD[:-30]}, r"2.xml: it is not valid XML"),
        ({"2.xml": "<svg/>"}, r"2.xml: it is not a Pascal VOC"),
        ({"2.xml": GOOD.replace("1.5", "nan")}, r"2.xml: the <bndbox> of 'aeroplane' has"),
        ({"2.xml": GOOD.replace("1.5", "20")}, r"2.xml: the <bndbox> of 'aeroplane' ends before"),
        ({"2.xml": GOOD.replace("aeroplane", "")}, r"2.xml: one <object> has no <name>"),
        ({"2.xml": GOOD.replace("Left", "<a>" * 5000 + "</a>" * 5000)}, r"2.xml: it is not valid XML"),
        (
            {"2.xml": f'<!DOCTYPE a [<!ENTITY e0 "ha">{LAUGHS}]>' + GOOD.replace("Left", "&e12;")},
            "2.xml: .* entities",
        ),
        (
            {"2.xml": '<!DOCTYPE a [<!ENTITY e SYSTEM "1.xml">]>' + GOOD.replace("Left", "&e;")},
            "2.xml: .* entities",
        ),
    ],
)
def test_a_fault_names_its_file_and_can_be_skipped(src, out, changes, message):
    put(src, {name: value for name, value in (labelled() | changes).items() if value is not None})
    with pytest.raises(sk.SampleError, match=message):
        convert(src, out)
    assert not out.exists()
    with pytest.warns(sk.StreamkitWarning):
        convert(src, out, on_error="skip")
    assert sorted(by_key(out)) == ["0.png", "1.png", "3.png"]


def test_a_listed_image_must_be_there(src, out):
    put(src, {name: value for name, value in VOC2007.items() if "000003" not in name})
    with pytest.raises(sk.SampleError, match="Main/train.txt lists 2007_000003, but it is missing"):
        convert(src, out)


def test_images_without_xml_may_be_backgrounds(src, out):
    convert(put(src, labelled() | {"sky.png": picture(9)}), out, optional=["annotations"])
    assert by_key(out)["sky.png"]["boxes"].shape == (0, 4)


def test_an_append_keeps_the_numbers_of_the_classes(src, out):
    convert(put(src / "a", labelled(names=["dog", "emu"])), out)
    convert(put(src / "b", labelled(numbers=[5], names=["ant", "emu"])), out, mode="append")
    assert convert(src / "b", out, mode="append").written == 0
    assert sk.StreamingDataset(out).classes == {1: "dog", 2: "emu", 3: "ant"}
    assert by_key(out)["5.png"]["labels"].tolist() == [2, 3]


def test_resizing_scales_boxes_parts_and_masks(src, out):
    convert(put(src, VOC2007), out, resize={"image": 5})
    (sample,) = (one for one in sk.StreamingDataset(out, split="train") if "000004" in one["key"])
    assert [sample[column].size for column in ("image", "mask", "instances")] == [(6, 5)] * 3
    assert sample["boxes"].tolist() == [[0.5, 0.75, 3.5, 3.75]]
    assert sample["annotations"][0]["parts"][0]["bbox"] == [1, 1, 1, 1]


def test_ade20k_gives_pairs_and_the_names_of_its_classes(src, out):
    files = {
        "objectInfo150.txt": "Idx\tRatio\tTrain\tVal\tName\n1\t0.1576\t11664\t1172\twall\n"
        "2\t0.1072\t6046\t612\tbuilding, edifice\n",
        "sceneCategories.txt": "ADE_train_00000001 airport_terminal\n",
    }
    stems = {"training": "ADE_train_0000000", "validation": "ADE_val_0000000"}
    for s, (split, stem) in enumerate(stems.items()):
        for n in range(1, 6):
            files[f"images/{split}/{stem}{n}.jpg"] = picture(10 * s + n, "JPEG")
            files[f"annotations/{split}/{stem}{n}.png"] = mask(10 * s + n)
    zipped = archive("zip", {f"ADEChallengeData2016/{name}": value for name, value in files.items()})
    shown = run("upload", put(src, {"ADEChallengeData2016.zip": zipped}), out, "--workers=1")
    assert "Left out 1 file(s) that fit no column, such as ADEChallengeData2016/sceneCategories.txt" in shown
    for s, (split, stem) in enumerate(stems.items()):
        assert by_key(out, split) == {
            f"{stem}{n}": {"images": picture(10 * s + n, "JPEG"), "annotations": mask(10 * s + n)}
            for n in range(1, 6)
        }
        assert sk.StreamingDataset(out, split=split).classes == {1: "wall", 2: "building, edifice"}
