"""A compiled transform is the same augmentation: the same draws, pixels and errors."""

import os
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import streamkit as sk
from streamkit.augment import kernels
from tests.support.augmenting import (
    RandomCase,
    as_array,
    assert_agrees,
    float32,
    levels,
    pairs_recipe,
    pillow,
    private,
    seeded,
    uint8,
)

pytestmark = pytest.mark.colab
both_versions = pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
RECIPES = 400 if os.environ.get("STREAMKIT_SOAK") else 40
ALL = (pillow, uint8, float32)


@pytest.mark.parametrize("part", range(4))
def test_random_recipes(part):
    accepted = []
    for number in range(part * RECIPES, (part + 1) * RECIPES):
        case = RandomCase(number)
        fast = sk.compile_transform(case.recipe)
        try:
            accepted += [assert_agrees(fast, case.image(), seed, case.level) for seed in range(4)]
        except Exception as error:
            error.add_note(f"RandomCase({number}) on {case.start}: {case.recipe}")
            raise
    assert 0.5 < np.mean(accepted) < 1, "both results and refusals must be compared"


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="needs NUMBA_BOUNDSCHECK=1")
def test_bounds_are_checked_in_this_run():
    with pytest.raises(IndexError):
        kernels.transpose(np.zeros((2, 3), np.uint32), np.zeros((3, 3), np.uint32)[:2])


# Each step, and the images on which a kernel does its work in v1 and in v2.
STEPS = {
    "Resize": (lambda module: module.Resize(12), ALL, ALL),
    "RandomResizedCrop": (lambda module: module.RandomResizedCrop(40), ALL, ALL),
    "CenterCrop": (lambda module: module.CenterCrop((30, 12)), ALL, ALL),
    "RandomCrop": (lambda module: module.RandomCrop(20, padding=4, padding_mode="reflect"), ALL, ALL),
    "Pad": (lambda module: module.Pad((1, 2, 3, 4), fill=1), ALL, ALL),
    "RandomHorizontalFlip": (lambda module: module.RandomHorizontalFlip(), ALL, ALL),
    "RandomVerticalFlip": (lambda module: module.RandomVerticalFlip(), ALL, ALL),
    "ColorJitter": (lambda module: module.ColorJitter(0.4, 0.4, 0.4, 0.1), ALL, ALL),
    "Grayscale": (lambda module: module.Grayscale(), ALL, ALL),
    "RandomGrayscale": (lambda module: module.RandomGrayscale(0.5), ALL, ALL),
    "GaussianBlur": (lambda module: module.GaussianBlur(23), ALL, ALL),
    "RandomSolarize": (lambda module: module.RandomSolarize(0.6), ALL, ALL),
    "RandomErasing": (lambda module: module.RandomErasing(value="random"), (uint8, float32), ALL),
    "ToTensor": (lambda module: module.ToTensor(), (pillow, levels), (pillow, levels)),
    "PILToTensor": (lambda module: module.PILToTensor(), (pillow,), (pillow,)),
    "RGB": (lambda _: v2.RGB(), (), (pillow,)),
    "ToImage": (lambda _: v2.ToImage(), (), (*ALL, levels)),
    "ToPureTensor": (lambda _: v2.ToPureTensor(), (), (lambda: tv_tensors.Image(uint8()),)),
    "ToDtype": (lambda _: v2.ToDtype(torch.float32), (), (uint8, float32)),
    "ConvertImageDtype": (lambda module: module.ConvertImageDtype(torch.float32), (uint8,), (uint8,)),
    "Normalize": (
        lambda module: module.Normalize([0.4] * 3, [0.2]),
        (float32,),
        (float32,),
    ),
}


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("name", STEPS)
def test_each_step_agrees_without_calling_torchvision(name, monkeypatch):
    build, *images = STEPS[name]
    for module, makers in zip((v1, v2), images, strict=True):
        step = build(module)
        fast = sk.compile_transform(v1.Compose([step, v2.RandomGrayscale(0.0)]))  # a flip alone is not fused
        for make in makers:
            assert all(assert_agrees(fast, make, seed) for seed in range(4))
            with monkeypatch.context() as patch:
                patch.setattr(type(step), "__call__", None)
                fast(make())


@both_versions
def test_the_pairs_recipe_at_full_size(module):
    fast = sk.compile_transform(pairs_recipe(module))
    image = torch.rand(3, 224, 224, generator=torch.Generator().manual_seed(0))
    assert all(assert_agrees(fast, image.clone, seed) for seed in range(8))


@both_versions
@pytest.mark.parametrize("make", [pillow, uint8])
def test_eight_bit_colour_is_exact_so_that_no_later_step_magnifies_a_level(module, make):
    recipe = module.Compose([module.ColorJitter(0.9, 0.9, 0.9, 0.5), module.RandomGrayscale(0.3)])
    fast, image = sk.compile_transform(recipe), make(150, 200)
    for seed in range(8):
        got, expected = (as_array(seeded(path, image, seed)[0]) for path in (fast, recipe))
        assert np.array_equal(got, expected)


@pytest.mark.parametrize("interpolation", [Image.BILINEAR, Image.BICUBIC])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((375, 500), (224, 224)),
        ((30, 41), (224, 300)),
        ((1200, 90), (7, 90)),
        ((900, 3), (20, 8)),
        ((3, 900), (8, 20)),
    ],
)
def test_resizing_an_eight_bit_image_is_exact(before, after, interpolation):
    recipe = v2.Resize(after, interpolation)
    fast = sk.compile_transform(recipe)
    for image in (pillow(*before), uint8(*before)):
        assert np.array_equal(as_array(fast(image)), as_array(recipe(image)))


@both_versions
@pytest.mark.parametrize("interpolation", [Image.BILINEAR, Image.BICUBIC])
@pytest.mark.parametrize(("before", "after"), [((9, 2999), (7, 2111)), ((1601, 9), (2333, 5))])
def test_resizing_long_float_images_keeps_the_tolerance(module, before, after, interpolation):
    recipe = module.Compose([module.Resize(after, interpolation), module.Normalize([0.5], [0.2])])
    assert assert_agrees(sk.compile_transform(recipe), partial(float32, *before))


@both_versions
def test_a_threshold_after_a_blur_magnifies_no_rounding(module):
    recipe = module.Compose([module.GaussianBlur(5, 1.0), module.RandomSolarize(140, p=1.0)])
    fast = sk.compile_transform(recipe)
    assert all(assert_agrees(fast, partial(uint8, 400, 400, seed=seed)) for seed in range(10))
    assert "GaussianBlur: not fused: a later step needs" in repr(fast)
    recipe.transforms[1] = module.RandomSolarize(128, p=1.0)
    assert "GaussianBlur: fused" in repr(fast)
    recipe.transforms[1] = module.RandomPosterize(2, p=1.0)
    assert "GaussianBlur: fused for float32\n" in repr(fast)


@both_versions
def test_values_that_are_not_colours(module):
    image = float32(4, 6) * 4 - 2
    image[:, 0, 0] = torch.tensor([0.0, -1.0, -0.5])  # its saturation is infinite
    for channel in range(3):
        image[channel, 1, channel] = torch.nan
    for recipe in (module.ColorJitter(hue=0.3), module.ColorJitter(0.5, 0, 0.5), module.GaussianBlur(3)):
        assert all(assert_agrees(sk.compile_transform(recipe), image.clone, seed) for seed in range(3))


OTHER_INPUTS = {
    "a batch": lambda: torch.stack([float32(), float32(seed=1)]),
    "a plane": lambda: float32()[0],
    "float64": lambda: float32().double(),
    "int16": lambda: uint8().short(),
    "empty": lambda: float32()[:, :0],
    "palette": lambda: pillow().convert("P"),
    "alpha": lambda: pillow(channels=4),
    "one bit": lambda: pillow().convert("1"),
    "array": levels,
    "reversed array": lambda: levels()[::-1],
    "float array": lambda: levels()[..., 0].astype(np.float32),
    "mask": lambda: tv_tensors.Mask(uint8()),
    "None": lambda: None,
}


@both_versions
@pytest.mark.parametrize("name", OTHER_INPUTS)
def test_other_inputs_get_torchvisions_result_or_error(module, name):
    geometry = [module.RandomResizedCrop(8), module.RandomHorizontalFlip()]
    for steps in (geometry, [module.ColorJitter(0.3, 0.3)], [v1.ToTensor(), module.Normalize([0.5], [0.5])]):
        if not (name == "None" and module is v2):
            assert_agrees(sk.compile_transform(module.Compose(steps)), OTHER_INPUTS[name])


@both_versions
@pytest.mark.parametrize(
    ("build", "make"),
    [
        (lambda module: module.Normalize([0.5], [0.0]), float32),
        (lambda module: module.Normalize([0.5] * 2, [0.5] * 2), float32),
        (lambda module: module.Normalize([0.5], [0.5]), uint8),
        (lambda module: module.Normalize([0.5], [0.5]), pillow),
        (lambda module: module.RandomCrop(64), pillow),
        (lambda module: module.GaussianBlur(63), float32),
        (lambda module: module.Pad(40, padding_mode="reflect"), uint8),
        (lambda module: module.RandomSolarize(128, p=1.0), float32),
        (lambda module: module.Resize(8, max_size=8), pillow),
        (lambda module: module.Grayscale(2), pillow),
    ],
)
def test_a_refusal_is_torchvisions_own(module, build, make):
    assert not assert_agrees(sk.compile_transform(build(module)), make)


def test_masks_and_boxes_stay_with_their_image():
    recipe = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.ColorJitter(0.3), v2.Pad(2)])
    fast = sk.compile_transform(recipe)
    sample = {
        "image": tv_tensors.Image(float32()),
        "mask": tv_tensors.Mask(uint8(channels=1) // 64),
        "boxes": tv_tensors.BoundingBoxes([[2, 3, 20, 15]], format="XYXY", canvas_size=(23, 31)),
        "label": 3,
    }
    for seed in range(4):
        expected, _ = seeded(recipe, sample, seed)
        spread, _ = seeded(lambda values: fast(*values), sample.values(), seed)
        results = (
            seeded(fast, sample, seed)[0],
            fast.apply(sample, private(seed)),
            dict(zip(sample, spread, strict=True)),
        )
        for got in results:
            assert list(map(type, got.values())) == list(map(type, expected.values()))
            assert got["boxes"].canvas_size == (20, 20)
            torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)
