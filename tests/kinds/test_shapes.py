"""Known shapes go through every format, orientation, resize and geometry, and are found under their boxes."""

import io
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.transforms import v2

import streamkit as sk
from streamkit.augment import check
from tests.support.uploads import convert, put

#: Each shape has a band of the photo to itself, so that it is found however the photo is cut.
NAMES = ("red", "green", "blue")
#: What a camera does to an upright picture before it stores it with this orientation.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
GEOMETRY = {
    "flip": v2.RandomHorizontalFlip(),
    "upside down": v2.RandomVerticalFlip(),
    "crop": v2.RandomResizedCrop((70, 90), scale=(0.3, 1)),
    "pad": v2.Pad((3, 9, 1, 0)),
    "shift": v2.RandomAffine(0, translate=(0.3, 0.3)),
    "turn": v2.RandomChoice([v2.RandomRotation((90, 90), expand=True), v2.Identity()]),
}


@pytest.fixture(scope="module", autouse=True)
def each_step_is_tried_once():
    """Every dataset checks its steps on made-up images, which takes most of these tests' time.

    The verdict depends on the step's arguments, and on whether a later step magnifies its rounding.
    """
    verdicts, try_step = {}, check._try_image_step

    def once(step):
        magnified = [any(later.magnifies(eight_bit) for later in step.later) for eight_bit in (False, True)]
        if (key := pickle.dumps((step.transform, magnified))) not in verdicts:
            verdicts[key] = try_step(step)
        return verdicts[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check, "_try_image_step", once)
        yield


def scene(rng):
    """A photo, its mask, and its boxes as x, y, width and height."""
    width, height = rng.permutation([144, 96]).tolist()
    pixels, mask, boxes = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), np.uint8), []
    for band in range(3):
        x, y = band * width // 3 + int(rng.integers(4)), int(rng.integers(height - 40))
        w, h = int(rng.integers(16, 26)), int(rng.integers(16, 40))
        pixels[y : y + h, x : x + w, band], mask[y : y + h, x : x + w] = 255, band + 1
        boxes.append([x, y, w, h])
    return Image.fromarray(pixels), Image.fromarray(mask), boxes


def saved(image, form, orientation=1):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    image.save(file, form, **({"exif": exif} if orientation > 1 else {}), quality=98, subsampling=0)
    return file.getvalue()


def files_of(layout, photo, size, mask, boxes):
    width, height = size
    if layout == "folders":
        return {
            f"{name}/{n}.{ext}": data
            for n in range(4)
            for name, ext, data in [("images", "jpg", photo), ("masks", "png", mask)]
        }
    if layout == "yolo":
        rows = [
            (n, (x + w / 2) / width, (y + h / 2) / height, w / width, h / height)
            for n, (x, y, w, h) in enumerate(boxes)
        ]
        labels = "\n".join(" ".join(map(str, row)) for row in rows)
        config = f"train: images/train\nnames: {list(NAMES)}"
        return {"images/train/0.jpg": photo, "labels/train/0.txt": labels, "data.yaml": config}
    if layout == "coco":
        document = {
            "images": [{"id": 0, "file_name": "0.jpg", "width": width, "height": height}],
            "annotations": [
                {"id": n, "image_id": 0, "category_id": 7 * n, "bbox": box} for n, box in enumerate(boxes)
            ],
            "categories": [{"id": 7 * n, "name": name} for n, name in enumerate(NAMES)],
        }
        return {"0.jpg": photo, "coco.json": json.dumps(document)}
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{name}</name><bndbox>{corners.format(x, y, x + w, y + h)}</bndbox></object>"
        for name, (x, y, w, h) in zip(NAMES, boxes, strict=True)
    )
    xml = f"<annotation><size><width>{width}</width><height>{height}</height></size>{objects}</annotation>"
    listed = "\n".join(["_background_", *NAMES])
    return {
        "JPEGImages/0.jpg": photo,
        "Annotations/0.xml": xml,
        "SegmentationClass/0.png": mask,
        "class_names.txt": listed,
    }


def check_boxes(sample, lit, classes):
    labels = sample["labels"].tolist()
    assert [one["category_id"] for one in sample["annotations"]] == labels
    assert len(sample.get("difficult", labels)) == len(labels)
    for (x, y, w, h), label in zip(sample["boxes"].tolist(), labels, strict=True):
        rows, columns = np.nonzero(lit[NAMES.index(classes[label])])
        if min(w, h) > 4:
            found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert np.abs(np.subtract(found, [x, y, x + w, y + h])).max() <= 3
    unboxed = set(NAMES) - {classes[label] for label in labels}
    assert all(lit[NAMES.index(name)].mean() < 0.02 for name in unboxed)


@pytest.mark.parametrize("layout", ["coco", "voc", "yolo", "folders"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("resize", [None, 64])
@settings(max_examples=3, deadline=None, derandomize=True)
@given(
    st.integers(0, 1000),
    st.booleans(),
    st.lists(st.sampled_from(sorted(GEOMETRY)), min_size=1, max_size=3, unique=True),
)
def test_boxes_and_masks_lie_on_their_objects(
    tmp_path_factory, layout, orientation, resize, seed, as_stored, steps
):
    photo, mask, boxes = scene(np.random.default_rng(seed))
    # Only a sideways photo can show that it was annotated as stored, and YOLO states no size.
    is_turned = orientation > 1 and not (as_stored and orientation > 4 and layout != "yolo")
    file = saved(photo.transpose(STORED[orientation]) if is_turned else photo, "JPEG", orientation)
    assert not is_turned or ImageOps.exif_transpose(Image.open(io.BytesIO(file))).size == photo.size
    folder = tmp_path_factory.mktemp("shapes")
    put(folder / "raw", files_of(layout, file, photo.size, saved(mask, "PNG"), boxes))
    image, masks = ("images", "masks") if layout == "folders" else ("image", "mask")
    convert(folder / "raw", folder / "out", resize=resize and {image: resize})

    plain = sk.StreamingDataset(folder / "out", split="train" if layout == "yolo" else None)
    size = tuple(side * (resize or 96) // 96 for side in photo.size)
    row = plain.catalog().to_pylist()[0]
    assert plain[0][image].size == (row[f"{image}_width"], row[f"{image}_height"]) == size
    as_tensor = plain.with_options(decode_images="tensor")[0][image]
    assert np.array_equal(as_tensor.permute(1, 2, 0).numpy(), np.asarray(plain[0][image]))

    dropping = [] if layout == "folders" else [v2.SanitizeBoundingBoxes()]
    recipe = v2.Compose(
        [*map(GEOMETRY.get, steps), *dropping, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    )
    together = tuple(column for column, kind in plain.kinds.items() if kind != "label")
    for transform in (recipe, {together: recipe}):
        sample = next(iter(plain.with_options(transform=transform, shuffle_seed=seed)))
        lit = sample[image].numpy() > 0.5
        if "boxes" in sample:
            check_boxes(sample, lit, plain.classes)
        if masks in sample:
            drawn = np.tensordot([1, 2, 3], lit, 1)
            assert set(sample[masks].unique().tolist()) <= {0, 1, 2, 3}
            assert (sample[masks].numpy() != drawn).sum() <= 0.25 * (drawn > 0).sum() + 150
