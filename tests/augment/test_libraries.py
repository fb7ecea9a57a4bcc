"""The recipes that people take from libraries, or hold in objects of their own, are the same when fused."""

import copy
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

import streamkit as sk
from streamkit.augment import pillow as decoding
from streamkit.augment.unscaled import Unscaled
from tests.support.augmenting import as_array, assert_agrees, jpeg, opened, pillow, seeded
from tests.support.extras import need_module

both_versions = pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
MODES = [InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC]
PHOTO = jpeg(pillow(75, 100))


def exactly(fast, make, seeds):
    """With numpy's generator too, which timm draws from."""

    def run(function, seed):
        np.random.seed(seed)
        result, state = seeded(function, make(), seed)
        results = result if isinstance(result, list) else [result]
        return [(type(one), as_array(one).tobytes()) for one in results], state, np.random.get_state()[1:3]

    for seed in range(seeds):
        np.testing.assert_equal(run(fast, seed), run(fast.recipe, seed))


@both_versions
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.value)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandAugment", {"num_ops": 3, "fill": 9}),
        ("TrivialAugmentWide", {}),
        ("AutoAugment", {}),
        ("RandomRotation", {"degrees": 180, "expand": True, "fill": 5}),
        ("RandomAffine", {"degrees": 30, "translate": (0.2, 0.2), "scale": (0.3, 3), "shear": 20}),
    ],
)
def test_warps_and_policies_are_exact(module, mode, name, arguments):
    fast = sk.compile_transform(getattr(module, name)(interpolation=mode, **arguments))
    assert "fused for Pillow" in repr(fast)
    for make in (partial(opened, PHOTO), pillow(1, 9).copy, pillow(9, 1).copy, pillow(channels=1).copy):
        assert all(assert_agrees(fast, make, seed) for seed in range(3))
    exactly(fast, pillow(33, 41).copy, 20)


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.value)
@pytest.mark.parametrize("shape", [(375, 500), (3, 40_000)], ids=["a photo", "past fixed point"])
def test_warps_of_large_images_are_exact(mode, shape):
    fast = sk.compile_transform(v1.RandomAffine(180, (0.3, 0.3), (0.5, 2), 30, mode, fill=(1, 2, 3)))
    exactly(fast, pillow(*shape).copy, 5)


@both_versions
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(75, 100), (8, 300), (300, 8)], ids=["usual", "wide", "tall"])
@pytest.mark.parametrize(
    "arguments", [{}, {"scale": (0.9, 1.0)}, {"scale": (2, 3), "ratio": (1, 2)}], ids=str
)
def test_random_crops_are_torchvisions_also_where_none_fits(module, dtype, shape, arguments):
    torch.set_default_dtype(dtype)
    try:
        fast = sk.compile_transform(module.RandomResizedCrop(8, **arguments))
        assert "fused for Pillow" in repr(fast)
        exactly(fast, pillow(*shape).copy, 25)
    finally:
        torch.set_default_dtype(torch.float32)


@both_versions
@pytest.mark.parametrize(
    ("before", "after"), [((768, 1024), 512), ((30, 41), (224, 300)), ((9, 900), (8, 20))]
)
def test_lanczos_is_exact(module, before, after):
    fast = sk.compile_transform(module.Resize(after, InterpolationMode.LANCZOS))
    assert "fused for Pillow" in repr(fast)
    exactly(fast, pillow(*before).copy, 1)


@both_versions
def test_a_subclass_that_changes_only_how_it_is_built_is_fused(module):
    class Crop(module.RandomResizedCrop):
        def __init__(self):
            super().__init__(16, scale=(0.2, 0.5))

    class Darker(Crop):
        def forward(self, image):
            return super().forward(image).point(lambda level: level // 2)

    fast = sk.compile_transform(module.Compose([Crop(), Darker()]))
    assert "Crop: fused for Pillow" in repr(fast) and "Darker: not fused" in repr(fast)
    exactly(fast, partial(opened, PHOTO), 3)


class Views:
    def __init__(self):
        self.large = v1.Compose([v1.RandomResizedCrop(32), v1.ColorJitter(0.4), v1.ToTensor()])
        self.small = [v2.RandomResizedCrop(size) for size in (8, 9)]
        self.calls = 0

    def __call__(self, image):
        assert isinstance(self.large, v1.Compose) and len(self.large.transforms) == 3
        self.calls += 1
        return [self.large(image), *(view(image) for view in self.small)]


def test_recipes_in_a_plain_object_are_fused_where_they_stand_and_decode_once(monkeypatch):
    views = Views()
    before, fast = copy.copy(vars(views)), sk.compile_transform(views)
    exactly(fast, partial(opened, PHOTO), 4)
    assert vars(views) == before | {"calls": 8} and views.large is before["large"]
    views.large.transforms[0].size, views.small = (20, 20), views.small[:1]
    decoded, shorten = [], decoding._with_height
    monkeypatch.setattr(decoding, "_with_height", lambda *given: decoded.append(1) or shorten(*given))
    monkeypatch.setattr(v1.ColorJitter, "__call__", None)
    large, small = fast(opened(PHOTO))
    assert (large.shape, small.size, len(decoded)) == ((3, 20, 20), (8, 8), 1)


@pytest.fixture(scope="module")
def annotated(tmp_path_factory):
    out = tmp_path_factory.mktemp("annotated")
    with sk.MDSWriter(out) as writer:
        for number in range(12):
            mask = tv_tensors.Mask(np.asarray(pillow(75, 100, 1, seed=number)) // 64)
            boxes = tv_tensors.BoundingBoxes(
                [[5.0, 9, 60, 40], [90, 2, 99, 9]], format="XYXY", canvas_size=(75, 100)
            )
            writer.write(
                {"image": opened(PHOTO), "mask": mask, "boxes": boxes, "labels": torch.tensor([1, 2])}
            )
    return out


@pytest.mark.parametrize("columns", [None, ("image", "mask", "boxes")])
def test_a_photo_with_masks_and_boxes_stays_fused(annotated, columns, monkeypatch):
    moving = [v2.RandomResizedCrop(40), v2.RandomHorizontalFlip(), v2.RandomRotation(20, MODES[1], fill=7)]
    colours = [v2.RandomApply([v2.ColorJitter(0.4, 0.4)]), v2.RandomGrayscale(0.3)]
    last = [v2.RandomCrop(36, 2), v2.SanitizeBoundingBoxes(labels_getter=None), v2.ToImage()]
    recipe = v2.Compose(moving + colours + last)

    def epoch(fused):
        dataset = sk.StreamingDataset(
            annotated, transform={columns: recipe} if columns else recipe, compile_transform=fused
        )
        return list(sk.StreamingDataLoader(dataset, 4))

    expected = epoch(False)
    epoch(True)  # its self-check needs Pillow's own resize
    monkeypatch.setattr("streamkit.augment.compiled.verify", lambda step: setattr(step, "fused", True))
    monkeypatch.setattr(Image.Image, "resize", None)
    torch.testing.assert_close(epoch(True), expected, rtol=0, atol=0)


def library_recipes():
    timm, open_clip = need_module("timm.data").create_transform, need_module("open_clip").image_transform
    colours = {"color_jitter": (0.3, 0.3, 0.3, 0.1), "color_jitter_prob": 0.7, "gray_scale_prob": 0.3}
    return {
        "timm": timm(32, is_training=True, interpolation="random", re_prob=0.7, re_mode="pixel", re_count=2),
        "timm, erasing twice": timm(32, is_training=True, re_prob=0.5, re_mode="pixel", re_count=2),
        "timm, evaluation": timm(32, interpolation="bicubic"),
        "timm, bytes": timm(32, normalize=False),
        "timm, RandAugment": timm(
            32, is_training=True, auto_augment="rand-m9-n4-mstd0.5-inc1", interpolation="random"
        ),
        "timm, AutoAugment": timm(32, is_training=True, auto_augment="original"),
        "open_clip": open_clip(32, is_train=True, aug_cfg=colours),
        "open_clip, evaluation": open_clip(32, is_train=False),
    }


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore:Unused augmentation cfg items")  # which it uses all the same
def test_timms_and_open_clips_recipes():
    for name, recipe in library_recipes().items():
        before = random.getstate()
        fast = sk.compile_transform(recipe)
        assert random.getstate() == before and "not fused" not in repr(fast), name
        assert fast.thread_safe == ("Augment" not in name)
        assert ("gray_scale" in repr(fast)) == (name == "open_clip")
        exactly(fast, partial(opened, PHOTO), 25)
        for make in (pillow().copy, pillow(channels=1).copy, pillow(channels=4).copy) * fast.thread_safe:
            assert [assert_agrees(fast, make, seed) for seed in range(3)] in ([True] * 3, [False] * 3)


@pytest.mark.parametrize(
    "last",
    [
        [v1.ToTensor(), v1.Normalize([0.4], [0.3])],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.3])],
        [v1.ToTensor(), v1.Normalize([0.4], [0.3]), v1.RandomErasing(0.5)],
    ],
    ids=["v1", "v2", "some erased"],
)
@pytest.mark.parametrize("colour", [[], [v1.ColorJitter(0.3)]], ids=["packed", "planes"])
def test_workers_that_leave_the_last_conversion_to_the_batch_give_the_same_bits(
    annotated, last, colour, monkeypatch
):
    recipe = v1.Compose([v1.RandomResizedCrop(224), *colour, v1.RandomHorizontalFlip(), *last])
    dataset, scaled = (
        sk.StreamingDataset(annotated, columns=["image", "labels"], transform={"image": recipe}),
        [],
    )
    scale = Unscaled.scaled_into
    monkeypatch.setattr(Unscaled, "scaled_into", lambda *given: scaled.append(1) or scale(*given))
    alone, helped = (first_batch(dataset, num_workers=n) for n in (0, 2))
    torch.testing.assert_close(helped, alone, rtol=0, atol=0)
    assert scaled and type(helped["image"]) is type(alone["image"])


def first_batch(dataset, **options):
    loader = sk.StreamingDataLoader(dataset, 12, **options)
    loader.set_epoch(0)
    return next(iter(loader))


def test_workers_pass_on_any_container(annotated):
    dataset = sk.StreamingDataset(
        annotated, transform=lambda s: {"n": Counter("aa"), "shape": s["mask"].shape}
    )
    assert first_batch(dataset, num_workers=2, collate_fn=list)[0] == {"n": {"a": 2}, "shape": (75, 100)}


class Restless:
    """It changes its list of recipes, copies one, and counts on one that works in place."""

    def __init__(self):
        self.views = [v1.Compose([v1.RandomResizedCrop(size), v1.ToTensor()]) for size in (8, 9, 10)]
        self.normalize = v1.Normalize([0.4], [0.2], inplace=True)
        self.weights = dict.fromkeys(self.views, 2)
        self.whole = v1.Compose([v1.Resize(30), self])

    def __call__(self, image):
        self.views.append(self.views.pop(0))
        self.last = self.views[:2]
        views = [self.views[0](image) * self.weights[self.views[0]], copy.deepcopy(self.views[1])(image)]
        self.normalize(views[0])
        return views


def test_a_holder_may_do_as_it_likes_with_its_recipes():
    plain, holder = Restless(), Restless()
    fast = sk.compile_transform(holder.whole)
    for seed in range(4):
        got, expected = (seeded(recipe, opened(PHOTO), seed)[0] for recipe in (fast, plain.whole))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert {type(view) for view in holder.views + holder.last} == {v1.Compose}


def test_a_fill_for_each_type_holds():
    recipe = v2.Compose([v2.Resize(200), v2.RandomRotation((1, 1), fill={Image.Image: 128, "others": 0})])
    exactly(sk.compile_transform(recipe), partial(opened, PHOTO), 1)
