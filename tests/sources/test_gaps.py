"""No file goes missing in silence: a gap is refused or allowed by name, and what is left out is counted."""

import os

import numpy as np
import pytest

import streamkit as sk
from tests.sources.test_misreading import advice, content, numbered
from tests.support.uploads import archive, by_key, convert, picture, put, run


@pytest.mark.parametrize("labelled", [range(80), range(30), [41, 42]])
def test_the_refusal_offers_to_keep_samples_that_lack_a_file(src, out, labelled):
    put(src, numbered("images/train/N.png", range(100)) | numbered("labels/train/N.npy", labelled))
    with pytest.raises(sk.StreamkitError, match="--optional labels") as raised:
        convert(src, out)
    shown = run("upload", src, out, "--workers=1", *advice(raised, "To keep such samples add"))
    assert f"{100 - len(labelled)} sample(s) have no labels file" in shown
    stored = by_key(out, "train")
    assert len(stored) == 100
    for key, sample in stored.items():
        assert sample["images"] == content(f"images/train/{key}.png")
        expected = content(f"labels/train/{key}.npy") if int(key) in labelled else None
        assert np.array_equal(sample["labels"], expected)
    assert convert(src, out, optional=["labels"]).written == 0


def test_a_detectors_list_of_classes_is_no_sample(src, out):
    put(src, numbered("images/N.png", range(9)) | {f"labels/{n}.txt": "0" for n in (*range(7), "classes")})
    with pytest.raises(sk.SampleError, match=r"add --optional labels\."):
        convert(src, out)
    shown = run("upload", src, out, "--workers=1", "--optional=labels")
    assert "such as labels/classes.txt" in shown and sorted(by_key(out)) == list("012345678")


def test_an_append_may_bring_only_samples_that_lack_the_file(src, out):
    options = {"columns": {"image": "images/{key}.png", "mask": "masks/{key}.png"}, "optional": ["mask"]}
    convert(put(src / "a", numbered("images/N.png", [0, 1]) | numbered("masks/N.png", [0])), out, **options)
    convert(put(src / "b", numbered("images/N.png", [2])), out, mode="append", **options)
    assert [by_key(out)[key]["mask"] for key in "012"] == [content("masks/0.png"), None, None]
    with pytest.raises(sk.ConfigError, match="No file .* fits 'masks/"):
        convert(put(src / "b", numbered("mask/N.png", [2])), out, mode="append", **options)


def test_the_flags_for_parts_allow_for_those_that_are_missing(src, out):
    with pytest.raises(sk.ConfigError) as raised:
        convert(put(src, numbered("day/N.png", range(9)) | numbered("night/N.png", range(8))), out)
    run("upload", src, out, "--workers=1", *advice(raised, "For parts add"))
    assert by_key(out)["8"] == {"day": content("day/8.png"), "night": None}


def test_an_optional_column_does_not_excuse_another(src, out):
    put(src, numbered("images/N.png", range(9)) | numbered("masks/N.png", range(1, 10)))
    with pytest.raises(sk.SampleError, match=r"images/9.\* is missing.*add --optional images\."):
        convert(src, out, optional=["masks"])


def test_a_file_that_a_table_names_may_be_optional(src, out):
    rows = "photo,mask\n" + "".join(f"{n}.png,m{n}.png\n" for n in range(3))
    put(src, numbered("N.png", range(3)) | numbered("mN.png", [0, 2]) | {"t.csv": rows})
    with pytest.raises(sk.SampleError, match="Line 3 .*m1.png is not in .* add --optional mask"):
        convert(src / "t.csv", out)
    convert(src / "t.csv", out, optional="mask")
    assert [by_key(out)[f"{n}.png"]["mask"] for n in range(2)] == [content("m0.png"), None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optional": ["mask"]}, "mask is not a column of files .* images, masks"),
        ({"optional": 3}, "optional=3 is not understood"),
        ({"optional": ["masks"], "rows": True}, "not for rows"),
    ],
)
def test_a_wrong_optional_column_is_refused(src, out, options, message):
    put(src, numbered("images/N.png", range(3)) | numbered("masks/N.png", range(3)))
    with pytest.raises(sk.ConfigError, match=message):
        convert(src, out, **options)


@pytest.mark.parametrize("masks", ["annotations/panoptic_val", "val_segments"])
@pytest.mark.parametrize("kind", ["jpg", "png"])
@pytest.mark.parametrize("options", [{}, {"coco": "panoptic_val.json"}])
def test_a_panoptic_file_brings_its_masks_and_boxes(src, out, masks, kind, options):
    segments = [
        {"id": 7, "category_id": 1, "bbox": [0, 0, 8, 6]},
        {"id": 9, "category_id": 2, "bbox": [1, 1, 2, 2]},
    ]
    document = {
        "images": [{"id": n, "file_name": f"{n}.{kind}"} for n in range(3)],
        "annotations": [
            {"image_id": n, "file_name": f"{n}.png", "segments_info": segments} for n in range(2)
        ],
    }
    put(src, {f"val/{n}.{kind}": picture(n) for n in range(3)} | {"annotations/panoptic_val.json": document})
    convert(put(src, {f"{masks}/{n}.png": picture(10 + n) for n in range(2)}), out, **options)
    stored = by_key(out, None if options else "val")
    first, last = stored[f"val/1.{kind}"], stored[f"val/2.{kind}"]
    assert (first["image"], first["mask"], last["mask"]) == (picture(1), picture(11), None)
    assert (first["labels"].tolist(), first["boxes"][1].tolist()) == ([1, 2], [1, 1, 2, 2])


PHOTOS = numbered("N.png", range(3))


@pytest.mark.parametrize(
    ("files", "note"),
    [
        (
            PHOTOS | {"t.csv": "file\n0.png\n1.png", "x.wav": b""},
            "2 file(s) that are not listed, such as 2.png, x.wav",
        ),
        (PHOTOS | {".3.png": picture(3), "Thumbs.db": b""}, "2 hidden or system file(s), such as .3.png"),
        ({"a.zip": archive("zip", PHOTOS), "LICENSE": "x"}, "1 file(s) beside the archives, such as LICENSE"),
        (
            {"a.zip": archive("zip", PHOTOS), "1.png": PHOTOS["1.png"]},
            "1 file(s) that are also in the archives, such as 1.png",
        ),
    ],
)
def test_files_that_are_left_out_are_counted_and_named(src, out, files, note, caplog):
    assert f"Left out {note}" in run("upload", put(src, files), out, "--dry-run")
    assert not caplog.text
    convert(src, out, progress=False)
    assert f"Left out {note}" in caplog.text


@pytest.mark.parametrize(
    ("links", "message"),
    [
        ({"cat/more": "../dog", "dog/more": "../cat"}, "Links make a loop: .*more/more is .* again"),
        ({"up": ".."}, "Links make a loop"),
        ({"cat/x.png": "y.png", "cat/y.png": "x.png"}, r"cat/.\.png: .* point at each other"),
    ],
)
def test_links_that_point_at_each_other_are_refused(src, out, links, message):
    put(src, numbered("cat/cN.png", range(3)) | numbered("dog/dN.png", range(3)))
    for name, target in links.items():
        os.symlink(target, src / name)
    with pytest.raises(sk.StoreError, match=message):
        convert(src, out)


def test_a_link_back_up_is_pointed_out_and_others_are_followed(src, out, tmp_path):
    put(src, numbered("cat/cN.png", range(3)))
    os.symlink(put(tmp_path / "dogs", numbered("dN.png", range(3))), src / "dog")
    os.symlink("..", src / "cat/all")
    with pytest.warns(sk.StreamkitWarning, match="cat/all leads back to"):
        assert convert(src, out).samples == {"": 6}
