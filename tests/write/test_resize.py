"""`upload --resize`: photos shrink, masks keep their classes, and COCO's annotations follow."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.ExifTags import Base as Tag

import streamkit as sk
from tests.support.uploads import by_key, contents, convert, put, run, samples


def file_of(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def photo(size=(160, 120), seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def blocks(values, dtype, size=(160, 120)):
    """Squares of 8x8 pixels, each with one of `values`."""
    chosen = np.random.default_rng(0).integers(0, len(values), (size[1] // 8, size[0] // 8))
    return np.array(values, dtype)[chosen].repeat(8, 0).repeat(8, 1)


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_large_photos_shrink_and_small_ones_stay_byte_for_byte(src, out, form):
    sizes = {"wide": (643, 481), "tall": (301, 1000), "exact": (90, 60), "small": (500, 20)}
    files = {name: file_of(photo(size), form) for name, size in sizes.items()}
    put(src, {f"{name}.{form.lower()}": data for name, data in files.items()})
    assert "as a photo" in run("upload", src, out, "--resize", "image=60", "--workers=2", "--shard-size=4KB")
    stored = {key: sample["image"] for key, sample in by_key(out).items()}
    assert (stored["exact"], stored["small"]) == (files["exact"], files["small"])
    for name, size in {"wide": (80, 60), "tall": (60, 199)}.items():
        image = opened(stored[name])
        assert (image.format, image.size) == (form, size)
        assert distance(image, opened(files[name]).resize(size, Image.Resampling.BILINEAR)) < 3


@pytest.mark.parametrize(
    ("form", "mode"), [("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("WEBP", "RGB")]
)
def test_a_photo_keeps_its_bands_and_orientation(src, out, form, mode):
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    put(src, {f"a.{form.lower()}": file_of(photo().convert(mode), form, exif=exif)})
    convert(src, out, resize={"image": 30})
    image = opened(by_key(out)["a"]["image"])
    assert (image.mode, image.size, image.getexif()[Tag.Orientation]) == (mode, (40, 30), 6)


@pytest.mark.parametrize(("dtype", "form"), [("<u2", "PNG"), (">u2", "TIFF"), ("i4", "TIFF"), ("f4", "TIFF")])
def test_a_deep_photo_is_blended_at_its_depth(src, out, dtype, form):
    values = np.random.default_rng(0).uniform(30_000, 50_000, (120, 160)).astype(dtype)
    convert(
        put(src, {f"a.{form.lower()}": file_of(Image.fromarray(values), form)}), out, resize={"image": 15}
    )
    stored = np.asarray(opened(by_key(out)["a"]["image"]))
    assert (stored.shape, stored.dtype.kind, stored.itemsize) == (
        (15, 20),
        values.dtype.kind,
        values.itemsize,
    )
    assert np.abs(stored - 40_000.0).max() < 3_000


MASKS = {
    "palette": lambda: Image.fromarray(blocks([0, 15, 255], "u1")).convert("P"),
    "grey": lambda: Image.fromarray(blocks([0, 15, 255], "u1")),
    "speckled": lambda: Image.fromarray(np.random.default_rng(0).integers(0, 21, (120, 160), np.uint8) * 3),
    "1-bit": lambda: Image.fromarray(blocks([False, True], bool)),
    "instances": lambda: Image.fromarray(blocks(range(1000, 60_000, 7), "u2")),
    "panoptic": lambda: Image.fromarray(blocks(np.random.default_rng(0).integers(0, 256, (300, 3)), "u1")),
}


@pytest.mark.parametrize("column", ["masks", "truth"])
@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_keeps_its_values_and_lies_on_its_photo(src, out, kind, column):
    mask = MASKS[kind]()
    put(src, {"a/1.jpg": file_of(photo(), "JPEG"), "b/1.png": file_of(mask)})
    convert(src, out, columns={"a": "a/{key}.jpg", column: "b/{key}.png"}, resize={"a": 40, column: 40})
    stored = {name: opened(data) for name, data in by_key(out)["1"].items()}
    assert stored["a"].size == stored[column].size == (53, 40)
    assert (stored[column].mode, stored[column].getpalette()) == (mask.mode, mask.getpalette())
    rows, columns = ((np.arange(new) + 0.5) * old // new for old, new in ((120, 40), (160, 53)))
    assert np.array_equal(stored[column], np.asarray(mask)[rows.astype(int)][:, columns.astype(int)])


def test_the_guess_can_be_overruled(out):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 128, (60, 60), np.uint8) * 2)
    convert([{"ids": noise, "label": noise}], out, resize={"ids": "20:mask", "label": "20:photo"})
    odd = {name: (np.asarray(opened(data)) % 2).any() for name, data in by_key(out)["0"].items()}
    assert odd == {"ids": False, "label": True}


@pytest.mark.parametrize("layout", [lambda a: a, lambda a: a[..., None], lambda a: torch.tensor(a[None])])
def test_masks_boxes_and_arrays_go_with_their_photo(out, layout):
    heat, mask = blocks([0.5, 7], np.float32), MASKS["grey"]()
    sample = {"image": photo(), "mask": mask, "half_mask": mask.reduce(2), "heat": layout(heat)}
    sample |= {"box": np.array([[8, 16, 40, 120]]), "vector": np.arange(160)}
    convert([sample], out, resize={"image": 30}, kinds={"box": "boxes:xyxy"})
    small = sk.StreamingDataset(out)[0]
    assert np.array_equal(small["mask"], np.asarray(mask)[2::4, 2::4]) and small["half_mask"].size == (20, 15)
    assert small["heat"].tolist() == layout(heat[2::4, 2::4]).tolist()
    assert small["box"].tolist() == [[2, 4, 10, 30]] and len(small["vector"]) == 160


@pytest.mark.parametrize(
    ("column", "value", "advice"),
    [
        ("xmax", 60, "none"),
        ("bbox", [1, 2, 3, 4], "none"),
        ("shapes", [{"points": [[1, 2]]}], "none"),
        ("other", photo(seed=1), "photo"),
    ],
)
def test_what_may_lie_on_a_photo_and_cannot_follow_it_is_refused(out, column, value, advice):
    source = [{"image": photo(), column: value}]
    with pytest.raises(sk.ConfigError, match=f"--kind {column}={advice}"):
        convert(source, out, resize={"image": 30})
    convert(source, out, resize={"image": 30}, kinds={column: advice})
    assert np.array_equal(sk.StreamingDataset(out)[0][column], value)


def test_python_samples_are_resized_by_column_and_left_as_they_were(out):
    items = [(opened(file_of(photo(), "JPEG")), {"inner": photo()}), (photo((30, 30)), {"inner": None})]
    convert(items, out, resize={0: 30, "1.inner": 60}, shuffle=False)
    (first, nested), (_, missing) = samples(out)
    assert (opened(first).size, opened(nested["inner"]).size, missing) == (
        (40, 30),
        (80, 60),
        {"inner": None},
    )
    assert items[0][0].size == (160, 120)


def coco(annotations, **image):
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 160, "height": 120} | image],
        "annotations": [{"id": n, "image_id": 1} | one for n, one in enumerate(annotations)],
        "categories": [{"id": 1, "name": "cat"}],
    }


def test_cocos_annotations_are_scaled_with_the_photo(src, out):
    # One mask as pycocotools encodes it, before and after; and another as plain run lengths.
    packed = {"size": [120, 160], "counts": "08`300000dW4X2TfK0000000000000\\S="}
    plain = {"size": [120, 160], "counts": [120 * 80, 120 * 80]}
    box = {"bbox": [40, 20, 8, 80], "category_id": 1}
    more = [
        {"area": 640, "segmentation": [[40, 20, 48, 20, 48, 100]], "keypoints": [44, 60, 2, 0, 0, 0]},
        {"segmentation": packed, "iscrowd": 1},
        {"segmentation": plain},
    ]
    put(src, {"a.jpg": file_of(photo(), "JPEG"), "coco.json": coco([box | one for one in more])})
    convert(src, out, resize={"image": 30})
    (sample,) = samples(out)
    assert sample["boxes"].dtype == np.float32 and sample["boxes"].tolist() == [[10, 5, 2, 20]] * 3
    assert (sample["info"]["width"], sample["info"]["height"]) == opened(sample["image"]).size == (40, 30)
    after = [
        {"area": 40, "segmentation": [[10, 5, 12, 5, 12, 25]], "keypoints": [11, 15, 2, 0, 0, 0]},
        {"segmentation": {"size": [30, 40], "counts": "02_9b0kF0Sj0"}, "iscrowd": 1},
        {"segmentation": {"size": [30, 40], "counts": [600, 600]}},
    ]
    assert (
        sample["annotations"] == coco([box | {"bbox": [10, 5, 2, 20]} | one for one in after])["annotations"]
    )


def test_a_panoptic_mask_and_its_segments_follow_the_photo(src, out):
    segments = [{"id": 7, "category_id": 1, "bbox": [8, 16, 80, 40], "area": 3200}]
    document = coco([{"file_name": "a.png", "segments_info": segments}])
    mask = MASKS["panoptic"]()
    put(
        src,
        {
            "images/a.jpg": file_of(photo(), "JPEG"),
            "panoptic/a.png": file_of(mask),
            "panoptic.json": document,
        },
    )
    convert(src, out, resize={"image": 30})
    (sample,) = samples(out)
    assert np.array_equal(opened(sample["mask"]), np.asarray(mask)[2::4, 2::4])
    assert sample["annotations"][0]["segments_info"] == [segments[0] | {"bbox": [2, 4, 20, 10], "area": 200}]


@pytest.mark.parametrize("outline", [[[1, 2, 3]], "a polygon", {"size": [120, 160], "counts": [5]}])
def test_an_outline_that_cannot_be_scaled_is_refused(src, out, outline):
    put(src, {"a.jpg": file_of(photo(), "JPEG"), "coco.json": coco([{"segmentation": outline}])})
    with pytest.raises(sk.SampleError, match="a.jpg.* annotation that cannot be scaled"):
        convert(src, out, resize={"image": 30})


def test_pages_are_never_dropped(src, out):
    put(src, {"a.tif": file_of(photo(), "TIFF", save_all=True, append_images=[photo()])})
    with pytest.raises(sk.SampleError, match="a.tif.* more depth, bands or pages"):
        convert(src, out, resize={"image": 30})
    convert(src, out, resize={"image": 120})
    assert by_key(out)["a"]["image"] == (src / "a.tif").read_bytes()


@pytest.mark.parametrize(
    ("resize", "message"),
    [(256, "Give a dict"), ({"photo": 9}, "hold images are image"), ({"x": 9}, "Arrays")]
    + [({"image": size}, "shorter side in pixels") for size in (0, -1, 1.5, True, "9x9", (9, 9), "9:map")],
)
def test_a_wrong_request_is_refused(out, resize, message):
    with pytest.raises(sk.ConfigError, match=message):
        convert([{"image": photo(), "x": np.zeros((120, 160))}], out, resize=resize)
    assert not out.exists()


def test_the_size_is_part_of_what_an_upload_is(src, out):
    put(src, {f"{n}.jpg": file_of(photo(seed=n), "JPEG") for n in range(3)})
    convert(src, out, resize={"image": 30}, part="0/1")
    with pytest.raises(sk.ConfigError, match="began with resize=.*not None"):
        convert(src, out)
    convert(src, out, resize={"image": 30})
    before = contents(out)
    assert convert(src, out, resize={"image": "30"}).written == 0
    for other in (None, {"image": 40}):
        with pytest.raises(sk.ConfigError, match="have changed"):
            convert(src, out, resize=other)
        with pytest.raises(sk.ConfigError, match="written with --resize image=30:photo"):
            convert(src, out, resize=other, mode="append")
    assert contents(out) == before


def test_an_append_takes_a_column_for_what_the_dataset_does(out):
    convert([{"truth": MASKS["grey"]()}], out, resize={"truth": 30})
    convert([{"truth": photo()}], out, resize={"truth": 30}, mode="append")
    assert np.array_equal(opened(samples(out)[1]["truth"]), np.asarray(photo())[2::4, 2::4])
    assert json.loads(run("info", out, "--json"))["metadata"]["resize"] == {"truth": "30:mask"}
