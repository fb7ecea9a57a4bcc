"""What transforms make of masks, boxes and pages, and how columns get their kinds."""

import io
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps, ImageSequence
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import streamkit as sk
from streamkit.mds.index import Index
from tests.kinds.test_classes import write
from tests.kinds.test_shapes import files_of, saved, scene
from tests.support.extras import need_module
from tests.support.uploads import convert, picture, put, run


def halves(mode="P", size=(64, 48)):
    """A photo that is white where its mask is 15."""
    photo, mask = Image.new("RGB", size), Image.new(mode, size)
    photo.paste("white", (0, 0, 31, size[1]))
    mask.paste(15, (0, 0, 31, size[1]))
    if mode == "P":
        mask.putpalette([value for n in range(256) for value in (192, 128, n)])
    return {"image": photo, "mask": mask}


def without_kinds(folder):
    """As an earlier release wrote it."""
    index = Index.parse((folder / "index.json").read_bytes(), "")
    del index.metadata["kinds"]
    (folder / "index.json").write_bytes(index.to_bytes())
    return folder


@pytest.mark.parametrize("mode", ["P", "L"])
@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_mask_follows_the_geometry_and_takes_no_colour(out, mode, library, workers):
    scaling = [v1.ToTensor()] if library is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    steps = [library.RandomApply([library.ColorJitter(0.1)]), library.RandomResizedCrop(40, scale=(0.5, 1))]
    recipe = library.Compose(
        [*steps, library.RandomHorizontalFlip(), *scaling, library.Normalize([0.5], [0.5])]
    )
    dataset = sk.StreamingDataset(write(out, [halves(mode)] * 12), transform={("image", "mask"): recipe})
    (batch,) = sk.StreamingDataLoader(dataset, 12, num_workers=workers)
    masks = batch["mask"].reshape(12, 40, 40)
    assert masks.unique().tolist() == [0, 15] and len(masks.unique(dim=0)) > 6
    assert ((batch["image"][:, 0] > 0) != (masks == 15)).float().mean((1, 2)).max() <= 1 / 40


@pytest.mark.parametrize(("layout", "column"), [("coco", "boxes"), ("voc", "mask")])
@pytest.mark.parametrize(
    "step", [v2.RandomHorizontalFlip(1), v1.Resize(20), v2.RandomZoomOut(), v1.RandAugment()]
)
def test_a_photo_is_not_moved_from_under_its_annotations(src, out, layout, column, step):
    photo, mask, boxes = scene(np.random.default_rng(0))
    put(src, files_of(layout, saved(photo, "JPEG"), photo.size, saved(mask, "PNG"), boxes))
    convert(src, out)

    def read(transform, columns=("image", column), **options):
        return sk.StreamingDataset(out, columns=columns, transform=transform, **options)[0]

    with pytest.raises(sk.ConfigError, match=f"would move 'image' and leave '{column}' behind"):
        read({"image": v1.Compose([step, v1.ToTensor()])})
    stored = np.asarray(read({"image": v2.ColorJitter(0.2)})[column])
    assert not np.array_equal(read({("image", column): v2.RandomHorizontalFlip(1)})[column], stored)
    assert np.array_equal(read({"image": step}, kinds={column: "none"})[column], stored)
    assert list(read({"image": step}, ["image"])) == ["image"]


spare = v2.RandomVerticalFlip(1)  # named like an attribute of `Holder`, which does not use it


class Holder:
    def __init__(self, *steps):
        self.steps, self.itself, self.spare = list(steps), self, v1.ColorJitter(0.1)

    def __call__(self, image):
        return v1.Compose(self.steps)(image)

    def recolour(self, image):
        return self.spare(image)


@pytest.mark.parametrize(
    "hide",
    [
        lambda step: type("Own", (type(step),), {})(1),
        lambda step: v1.Compose([Holder(v1.Compose([step]))]),
        lambda step: Holder(step).__call__,
        lambda step: v1.Lambda(lambda image: step(image)),
        lambda step: partial(lambda image, steps: steps["train"](image), steps={"train": step}),
        lambda step: v1.RandomApply(torch.nn.ModuleList([step])),
        lambda step: type("Own", (), {"__call__": lambda self, image: step(image)})(),
        lambda step: type("Own", (), {"step": step, "__call__": lambda self, image: self.step(image)})(),
        lambda step: lambda image: [step(image) for _ in range(2)],
        lambda step: lambda image, settings=SimpleNamespace(step=step): settings.step(image),  # noqa: B008
        lambda step: lambda image, steps={"this": step, "other": spare}: steps["this"](image),
    ],
)
@pytest.mark.parametrize("library", [v1, v2])
def test_a_step_that_moves_is_found_in_subclasses_objects_and_functions(out, library, hide):
    write(out, [halves()])
    flip = hide(library.RandomHorizontalFlip(1))
    with pytest.raises(sk.ConfigError, match="RandomHorizontalFlip would move 'image' and leave 'mask'"):
        sk.StreamingDataset(out, transform={"image": flip})
    assert list(sk.StreamingDataset(out, transform={"image": flip}, columns=["image"])[0]) == ["image"]
    for recolour in (hide(library.RandomInvert(1)), Holder(flip).recolour):
        assert sk.StreamingDataset(out, transform={"image": recolour})[0]["mask"].getpixel((0, 0)) == 15


def test_a_held_recipe_moves_the_mask_too_once_they_share_it(out):
    write(out, [halves()])
    sample = sk.StreamingDataset(out, transform={("image", "mask"): Holder(v1.RandomHorizontalFlip(1))})[0]
    assert sample["image"].getpixel((63, 0)) == (255, 255, 255) and sample["mask"].getpixel((63, 0)) == 15


def test_a_function_around_a_recipe_does_not_leave_boxes_behind(out):
    write(out, [{"image": halves()["image"], "bbox": np.array([[0, 0, 31, 48]])}])
    read = partial(sk.StreamingDataset, out, kinds={"bbox": "boxes:xyxy"})
    for columns in ("image", ("image", "bbox")):
        with pytest.raises(sk.ConfigError, match="leave 'bbox' behind.*no function around it"):
            read(transform={columns: lambda value: v2.RandomHorizontalFlip(1)(value)})
    flipped = read(transform={("image", "bbox"): v2.RandomHorizontalFlip(1)})[0]
    assert flipped["bbox"].tolist() == [[33, 0, 64, 48]]


def test_timms_steps_do_not_leave_a_mask_behind(out):
    data = need_module("timm.data")
    write(out, [halves()])
    for step in (
        data.RandomResizedCropAndInterpolation(24),
        data.rand_augment_transform("rand-m9", {}),
        data.auto_augment_transform("v0", {}),
    ):
        with pytest.raises(sk.ConfigError, match="would move 'image' and leave 'mask'"):
            sk.StreamingDataset(out, transform={"image": v1.Compose([step, v1.ToTensor()])})
    colours = data.rand_augment_transform("rand-m9", {}, transforms=["Invert", "Color"])
    assert sk.StreamingDataset(out, transform={"image": colours})[0]["image"].size == (64, 48)


def test_a_mask_may_be_resized_by_itself_but_not_flipped_by_other_draws(out):
    write(out, [halves()])
    sample = sk.StreamingDataset(out, transform={"image": v1.Resize(24), "mask": v1.Resize(24)})[0]
    assert sample["image"].size == sample["mask"].size == (32, 24)
    with pytest.raises(sk.ConfigError, match="RandomHorizontalFlip would move"):
        sk.StreamingDataset(out, transform=dict.fromkeys(["image", "mask"], v1.RandomHorizontalFlip()))


def test_a_v1_step_that_is_not_known_is_kept_from_the_mask(out):
    write(out, [halves()])
    invert = v1.Lambda(ImageOps.invert)
    with pytest.raises(sk.ConfigError, match="its step Lambda.*give that step to the photo alone"):
        sk.StreamingDataset(out, transform={("image", "mask"): v1.Compose([v1.Resize(20), invert])})
    transform = {("image", "mask"): v1.Resize(20), "image": invert}
    assert np.unique(sk.StreamingDataset(out, transform=transform)[0]["mask"]).tolist() == [0, 15]


def test_a_palette_mask_keeps_its_numbers_as_a_tensor_and_padded(out):
    write(out, [halves(), halves(size=(40, 60))])
    assert sk.StreamingDataset(out, decode_images="tensor")[0]["mask"].unique().tolist() == [0, 15]
    (batch,) = sk.StreamingDataLoader(sk.StreamingDataset(out), 2, pad={"image": 0, "mask": 255})
    assert batch["mask"].shape == (2, 1, 60, 64) and batch["mask"].unique().tolist() == [0, 15, 255]


def objects(form="XYXY"):
    boxes = tv_tensors.BoundingBoxes([[0, 0, 2, 4], [6, 0, 8, 4]], format=form, canvas_size=(4, 8))
    target = {"boxes": boxes, "labels": torch.tensor([3, 5]), "area": torch.tensor([8.0, 9.0])}
    masks = tv_tensors.Mask(torch.arange(2, dtype=torch.uint8).reshape(2, 1, 1).expand(2, 4, 8))
    return tv_tensors.Image(torch.arange(32.0).reshape(1, 4, 8)), target | {"masks": masks}


@pytest.mark.parametrize(
    "how", [write, lambda out, samples: convert(samples, out), lambda out, s: convert(iter(s), out)]
)
def test_tv_tensors_come_back_as_what_they_were(out, how):
    how(out, [objects()] * 2)
    assert type(sk.StreamingDataset(out)[0][1]["boxes"]) is torch.Tensor
    recipe = v2.Compose([v2.RandomHorizontalFlip(1), v2.Pad((0, 0, -4, 0)), v2.SanitizeBoundingBoxes()])
    ((images, targets),) = sk.StreamingDataLoader(sk.StreamingDataset(out, transform=recipe), 2)
    assert images[0, 0, 0].tolist() == [7, 6, 5, 4] and isinstance(targets["boxes"], list)
    first = {name: values[0].tolist() for name, values in targets.items()}
    assert first == {"boxes": [[0, 0, 2, 4]], "labels": [5], "area": [9], "masks": [[[1] * 4] * 4]}


def test_boxes_that_cannot_stay_on_their_objects_are_refused(out):
    with pytest.raises(sk.SampleError, match="holds boxes as xyxy, but these are xywh"):
        write(out, [objects(), objects("XYWH")])
    write(out, [objects()])
    with pytest.raises(sk.ConfigError, match="v1 cannot move boxes"):
        sk.StreamingDataset(out, transform={(0, "1.boxes"): v1.RandomHorizontalFlip()})
    with pytest.raises(sk.ConfigError, match="without the photo"):
        sk.StreamingDataset(out, columns=["1.boxes"], transform=v2.RandomHorizontalFlip())
    first_box = v2.Lambda(lambda boxes: tv_tensors.wrap(boxes[:1], like=boxes), tv_tensors.BoundingBoxes)
    with pytest.raises(sk.ConfigError, match="dropped boxes, and not their rows in 'area'"):
        next(iter(sk.StreamingDataset(out, transform=first_box, on_error="skip")))


def test_a_function_of_a_pair_must_keep_its_generator(out):
    def noise(rng):
        return lambda values: values + (rng or np.random.default_rng()).random()

    write(out, [{"a": np.zeros(2), "b": np.zeros(2)}] * 3)
    with pytest.raises(sk.ConfigError, match="Make the generator once"):
        list(sk.StreamingDataset(out, transform={("a", "b"): noise(None)}))
    samples = list(sk.StreamingDataset(out, transform={("a", "b"): noise(np.random.default_rng())}))
    assert all(sample["a"][0] == sample["b"][0] > 0 for sample in samples)


def test_pages_reach_a_transform_whole_or_it_is_refused(out):
    pages, file = [Image.new("L", (8, 8), n) for n in range(3)], io.BytesIO()
    pages[0].save(file, "TIFF", save_all=True, append_images=pages[1:])
    dataset = sk.StreamingDataset(write(out, [{"scan": Image.open(file)}]))
    for function in (v1.ToTensor(), np.asarray, v1.Compose([v1.Resize(4), v1.ToTensor()])):
        with pytest.raises(sk.SampleError, match="several pages.*decode_images='tensor'"):
            dataset.with_options(transform={"scan": function})[0]
    with pytest.raises(ValueError, match="several pages"):
        list(sk.StreamingDataLoader(dataset, pad=True))
    assert dataset.with_options(decode_images="tensor")[0]["scan"].unique().tolist() == [0, 1, 2]
    paged = dataset.with_options(
        transform={"scan": lambda scan: [*map(np.array, ImageSequence.Iterator(scan))]}
    )
    assert np.unique(paged[0]["scan"]).tolist() == [0, 1, 2]


def test_an_upload_says_what_it_guessed_and_can_be_overruled(src, out, tmp_path):
    flat = saved(halves("L")["mask"], "PNG")
    put(
        src,
        {
            f"{name}/{n}.png": data
            for n in range(4)
            for name, data in {"images": picture(n, size=(64, 48)), "gt": flat}.items()
        },
    )
    assert "Kinds: gt=mask, images=photo." in run("upload", src, out)
    run("upload", src, tmp_path / "said", "--kind", "gt=Photo")
    assert sk.StreamingDataset(tmp_path / "said").kinds == {"gt": "photo", "images": "photo"}
    for kinds, message in [({"gt": "segments"}, "is not known"), ({"truth": "mask"}, "not among")]:
        with pytest.raises(sk.ConfigError, match=message):
            sk.StreamingDataset(out, kinds=kinds)


def test_the_orientation_can_be_left_unapplied(src, out, tmp_path):
    put(src, {"a.jpg": saved(Image.new("RGB", (12, 8)), "JPEG", 6)})
    convert(src, out)
    convert(src, tmp_path / "stored", kinds={"image": "photo:stored"})
    convert(sk.StreamingDataset(out), tmp_path / "copy")
    assert sk.StreamingDataset(out)[0]["image"].size == (8, 12)
    assert sk.StreamingDataset(out, kinds={"image": "photo:stored"})[0]["image"].size == (12, 8)
    assert sk.StreamingDataset(tmp_path / "stored")[0]["image"].size == (12, 8)
    assert (
        sk.StreamingDataset(tmp_path / "copy", decode_images="bytes")[0]["image"]
        == (src / "a.jpg").read_bytes()
    )


@pytest.mark.parametrize("is_upright", [False, True])
def test_an_earlier_releases_boxes_and_photos_agree(out, is_upright):
    photo, _, boxes = scene(np.random.default_rng(0))
    file = saved(photo.transpose(Image.Transpose.ROTATE_90) if is_upright else photo, "JPEG", 6)
    coco = json.loads(files_of("coco", file, photo.size, None, boxes)["coco.json"])
    sample = {"image": file, "boxes": np.float32(boxes), "labels": np.arange(3)}
    sample |= {"annotations": coco["annotations"], "info": coco["images"][0]}
    columns = {
        "image": "jpeg",
        "boxes": "ndarray",
        "labels": "ndarray",
        "annotations": "json",
        "info": "json",
    }
    dataset = sk.StreamingDataset(
        without_kinds(write(out, [sample], columns=columns, kinds={"labels": "label"}))
    )
    assert dataset.kinds == {"image": "photo", "boxes": "boxes", "labels": "label"}
    (batch,) = sk.StreamingDataLoader(dataset.with_options(columns=["image", "boxes"]))
    x, y, w, h = boxes[0]
    for image in (dataset[0]["image"], batch["image"][0]):
        assert np.asarray(image)[y : y + h, x : x + w, 0].mean() > 240


def test_an_earlier_releases_palettes_are_masks_and_the_rest_can_be_said(out):
    sample = halves()
    without_kinds(write(out, [{"a": sample["image"], "b": sample["mask"], "c": halves("L")["mask"]}]))
    got = sk.StreamingDataset(out, kinds={"c": "mask"}, transform={("a", "c"): v2.Resize(20)})[0]
    assert got["c"].unique().tolist() == [0, 15]
    got = sk.StreamingDataset(out, transform={("a", "b"): v2.Compose([v2.Resize(20), v2.ColorJitter(0.5)])})[
        0
    ]
    assert got["b"].unique().tolist() == [0, 15]
    assert sk.StreamingDataset(out, decode_images="tensor")[0]["b"].unique().tolist() == [0, 15]


@pytest.mark.parametrize("shape", [(6, 8), (1, 6, 8), (3, 6, 8), (6, 8, 1), (6, 8, 3)])
@pytest.mark.parametrize("holder", [np.array, torch.tensor])
@pytest.mark.parametrize("key", [None, ("pre", "post", "mask")])
def test_all_arrays_of_pixels_are_flipped_with_their_mask(out, shape, holder, key):
    values = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    write(out, [{name: holder(values) for name in ("pre", "post", "mask")}])
    flip = v2.RandomHorizontalFlip(1)
    sample = sk.StreamingDataset(out, transform={key: flip} if key else flip)[0]
    wanted = (values.transpose(2, 0, 1) if shape[-1] < 8 else values)[..., ::-1].squeeze().tolist()
    assert [value.squeeze().tolist() for value in sample.values()] == [wanted] * 3


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_two_photos_take_every_step_and_their_mask_takes_no_fill(out):
    sample = halves()
    write(out, [sample | {"other": sample["image"], "mask": sample["mask"].resize((32, 24))}])
    steps = [v2.ToTensor(), v2.Pad(2, fill=0.5), v1.Normalize([0.5], [0.5]), v2.CenterCrop((60, 40))]
    got = sk.StreamingDataset(out, transform={("image", "other", "mask"): v2.Compose(steps)})[0]
    assert torch.equal(got["image"], got["other"]) and got["mask"].unique().tolist() == [0, 15]
    assert ((got["image"][0] > 0) != (got["mask"] == 15)).float().mean() <= 1 / 40


def test_what_a_step_of_ones_own_adds_loses_its_rows_too(out):
    def renamed(sample):
        image, target = sample
        return {
            "image": image,
            "found": target["boxes"],
            "names": target["labels"] + 1,
            "parts": tv_tensors.Mask(target["masks"] + 1),
        }

    dropping = v2.SanitizeBoundingBoxes(labels_getter=lambda sample: sample["names"])
    got = sk.StreamingDataset(
        write(out, [objects()]), transform=v2.Compose([renamed, v2.Pad((0, 0, -4, 0)), dropping])
    )[0]
    assert (len(got["found"]), got["names"].tolist(), got["parts"].unique().tolist()) == (1, [4], [1])


def test_photos_to_be_predicted_are_no_masks_and_depths_keep_their_fractions(out):
    noise = np.random.default_rng(0).random((48, 64), np.float32)
    grey = Image.fromarray(np.uint8(noise * 255))
    write(out, [{"input": grey, "label": grey, "depth": Image.fromarray(noise)}])
    got = sk.StreamingDataset(out, transform={("input", "label", "depth"): v1.ToTensor()})[0]
    assert torch.equal(got["input"], got["label"]) and got["depth"][0].tolist() == noise.tolist()


def test_places_of_no_kind_are_not_left_behind(out):
    write(out, [{"image": halves()["image"], "bbox": np.array([[0, 0, 31, 48]])}])
    with pytest.raises(sk.ConfigError, match="kinds={'bbox': 'boxes:xyxy'}"):
        sk.StreamingDataset(out, transform=v2.RandomHorizontalFlip(1))
    with pytest.raises(sk.ConfigError, match="'bbox' may hold places"):
        sk.StreamingDataset(out, transform=v2.RandAugment())
    flipped = sk.StreamingDataset(out, transform=v2.RandomHorizontalFlip(1), kinds={"bbox": "boxes:xyxy"})
    assert flipped[0]["bbox"].tolist() == [[33, 0, 64, 48]]


def test_a_mask_of_other_proportions_is_refused(out):
    sample = halves() | {"mask": Image.new("L", (32, 32))}
    with pytest.raises(sk.SampleError, match="64x48, and in 'mask' a mask of 32x32.*--kind mask=none"):
        write(out, [sample])
    assert sk.StreamingDataset(write(out, [sample], kinds={"mask": "none"}))[0]["mask"].size == (32, 32)


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_table_that_states_the_stored_size_keeps_its_photo_so(out, is_earlier):
    file = saved(Image.new("RGB", (12, 8)), "JPEG", 6)
    sample = {"image": Image.open(io.BytesIO(file)), "width": 12, "height": 8, "xmin": 3}
    write(out, [sample], **({"kinds": {"image": "none"}} if is_earlier else {}))
    sk.add_columns(
        without_kinds(out) if is_earlier else out,
        lambda s: {"seen": s["image"].width},
        progress=False,
        workers=1,
    )
    got = sk.StreamingDataset(out)[0]
    assert got["image"].width == got["seen"] == 12
