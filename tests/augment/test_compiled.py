"""The compiled transform as an object: what it says, what it leaves alone, and how a loader drives it."""

import mmap
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import streamkit as sk
from streamkit.augment import can_fuse
from tests.support.augmenting import (
    assert_agrees,
    float32,
    global_state,
    pairs_recipe,
    pillow,
    private,
    seeded,
    uint8,
)

pytestmark = pytest.mark.colab


class Darker(v1.Normalize):
    def forward(self, image):
        return super().forward(image) - 1


def hooked(transform):
    transform.register_forward_hook(lambda module, inputs, output: output * 0.5)
    return transform


def noise(image):
    return image + torch.rand(1) * random.random()


def test_unknown_steps_run_as_they_are_and_the_repr_says_why():
    replaced = v1.RandomVerticalFlip()
    replaced.forward = torch.neg
    steps = [v1.Resize(16, v1.InterpolationMode.NEAREST), v1.RandomApply([v1.RandomPerspective(), v1.Pad(1)])]
    steps += [
        v1.ToTensor(),
        noise,
        Darker([0.5], [0.5]),
        hooked(v1.CenterCrop(9)),
        replaced,
        v1.Normalize([0], [2]),
    ]
    fast = sk.compile_transform(v1.Compose([*steps, noise, v1.Pad(1)]))
    assert all(assert_agrees(fast, pillow, seed) for seed in range(4))
    assert not fast.thread_safe
    assert repr(fast).splitlines() == [
        "CompiledTransform(",
        "    Compose",
        "        Resize: not fused: torchvision's own routine serves these arguments",
        "        RandomApply",
        "            RandomPerspective: not fused: there is no kernel for it",
        "            Pad: fused for Pillow, uint8, float32",
        "        ToTensor: fused for Pillow, uint8, float32",
        "        noise: not fused: there is no kernel for it",
        "        Darker: not fused: it is a subclass of Normalize",
        "        CenterCrop: not fused: it has a hook, or a method of its own",
        "        RandomVerticalFlip: not fused: it has a hook, or a method of its own",
        "        Normalize: fused for float32",
        "        noise: not fused: there is no kernel for it",
        "        Pad: not fused: with no costlier step beside it, torchvision is as fast",
        ")",
    ]
    with pytest.raises(sk.ConfigError, match="cannot run on a thread"):
        fast.apply(pillow(), private(0))


def test_what_has_something_to_fuse():
    flip = v2.RandomHorizontalFlip()
    for function in (flip, v1.Compose([noise, flip]), torch.nn.Sequential(flip), sk.compile_transform(flip)):
        assert can_fuse(function)
    for function in (None, noise, Darker([0], [1]), v1.Compose([]), v1.Compose([v1.RandomPerspective()])):
        assert not can_fuse(function)


@pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
def test_statistics_may_be_tensors_or_arrays(module):
    fast = sk.compile_transform(module.Normalize(torch.ones(3), np.full(3, 0.5, np.float32)))
    assert "Normalize: fused" in repr(fast)
    assert assert_agrees(fast, float32)


def test_modules_as_containers():
    chosen = v1.RandomApply(torch.nn.ModuleList([v1.ColorJitter(0.5), v1.RandomVerticalFlip()]))
    fast = sk.compile_transform(torch.nn.Sequential(chosen, v1.Normalize([1], [0.5])))
    assert fast.thread_safe
    assert "not fused" not in repr(fast)
    assert all(assert_agrees(fast, float32, seed) for seed in range(4))


def test_it_pickles_and_compiles_to_itself():
    fast = sk.compile_transform(pairs_recipe())
    assert sk.compile_transform(fast) is fast
    assert torch.equal(
        seeded(pickle.loads(pickle.dumps(fast)), float32(), 1)[0], seeded(fast, float32(), 1)[0]
    )
    with pytest.raises(sk.ConfigError, match="`recipe` is a list"):
        sk.compile_transform([v1.ToTensor()])


@pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
def test_a_change_to_the_recipe_holds_from_the_next_call(module):
    recipe = module.Compose([module.RandomResizedCrop(8), module.RandomApply([module.Grayscale()], p=0.0)])
    fast = sk.compile_transform(recipe)
    recipe.transforms[0].size = (12, 12)
    assert fast(float32()).shape == (3, 12, 12)
    recipe.transforms[1].p = 1.0
    assert fast(float32()).shape == (1, 12, 12)
    recipe.transforms[1].transforms[0] = module.Pad(1)
    assert fast(float32()).shape == (3, 14, 14)
    assert fast.thread_safe
    hooked(recipe.transforms[0])
    assert assert_agrees(fast, float32)
    assert not fast.thread_safe
    recipe.transforms = [module.CenterCrop(5)]
    assert fast(float32()).shape == (3, 5, 5)
    with pytest.raises(AttributeError):
        fast.transforms = []


@pytest.mark.parametrize(
    ("cls", "method", "change", "complaint"),
    [
        (v1.RandomGrayscale, "forward", lambda own: lambda self, image: own(self, own(self, image)), "draws"),
        (
            v1.RandomGrayscale,
            "forward",
            lambda own: lambda self, image: own(self, v1.functional.hflip(image)),
            "pixels",
        ),
        (v1.RandomApply, "forward", lambda own: lambda self, image: own(self, own(self, image)), "draws"),
        (v1.RandomChoice, "__call__", lambda own: lambda self, image: self.transforms[0](image), "draws"),
    ],
)
def test_a_torchvision_that_differs_is_noticed_and_followed(cls, method, change, complaint, monkeypatch):
    monkeypatch.setattr(cls, method, change(getattr(cls, method)))
    recipe = v1.Compose([v1.RandomChoice([v1.Pad(1), v1.Pad(2)]), pairs_recipe()])
    with pytest.warns(sk.StreamkitWarning, match=f"{cls.__name__} is not fused.*{complaint}"):
        fast = sk.compile_transform(recipe)
    assert all(assert_agrees(fast, float32, seed) for seed in range(4))
    assert f"{cls.__name__}: not fused: it failed the self-check" in repr(fast)


def test_the_check_takes_a_branch_that_is_all_but_never_taken(monkeypatch):
    monkeypatch.setattr(v1.functional, "vflip", v1.functional.hflip)
    with pytest.warns(sk.StreamkitWarning, match="RandomVerticalFlip is not fused"):
        sk.compile_transform(v1.RandomApply([v1.RandomVerticalFlip(1e-9), v1.ToTensor()], p=1e-9))


def test_warming_up_draws_nothing_and_calls_none_of_the_users_functions():
    calls, before = [], global_state()
    choice = v1.RandomChoice([pairs_recipe(v2), v2.RandomChoice([v1.RandomErasing(), calls.append])])
    fast = sk.compile_transform(v1.Compose([v1.RandomResizedCrop(8), choice]), warm_up=False)
    thread = threading.Thread(target=fast.warm_up)
    thread.start()
    thread.join()
    assert repr(fast).count("not fused") == 1
    assert (calls, global_state()) == ([], before)


def test_threads_get_the_same_bits_and_leave_the_global_generators_alone():
    nearest = v1.RandomResizedCrop(16, interpolation=v1.InterpolationMode.NEAREST)
    recipe = v1.Compose([v1.RandomChoice([nearest, v1.RandomResizedCrop(16)], [1, 2]), pairs_recipe()])
    fast, image = sk.compile_transform(recipe), float32()
    expected = [seeded(fast, image, seed)[0] for seed in range(60)]
    before = global_state()
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda seed: fast.apply(image, private(seed)), range(60)))
    assert torch.equal(torch.stack(got), torch.stack(expected))
    assert global_state() == before


@pytest.mark.parametrize(
    ("recipe", "make", "result"),
    [
        (pairs_recipe(), float32, torch.Tensor),
        (v1.RandomHorizontalFlip(0.0), uint8, torch.Tensor),
        (v1.Compose([v1.Resize(9), v1.ToTensor()]), pillow, torch.Tensor),
        (v2.Compose([v2.ColorJitter(0.5), v2.ToImage()]), pillow, tv_tensors.Image),
        (v2.Resize(9, v2.InterpolationMode.NEAREST), uint8, torch.Tensor),
    ],
)
def test_the_result_lies_in_the_row_that_it_is_given(recipe, make, result):
    fast, batches = sk.compile_transform(recipe), []

    def out(shape, dtype):
        batches.append(torch.full((3, *shape), 7, dtype=dtype))
        return batches[-1][1].numpy()

    got, expected = fast.apply(make(), private(0), out), fast.apply(make(), private(0), lambda *_: None)
    (batch,) = batches
    assert type(got) is result
    assert got.data_ptr() == batch[1].data_ptr()
    assert torch.equal(got, expected)
    assert (batch[::2] == 7).all()


def test_keyword_inputs_go_to_the_recipe():
    assert sk.compile_transform(dict)(image=1) == {"image": 1}


def test_a_row_of_another_shape_is_refused():
    fast = sk.compile_transform(pairs_recipe())
    with pytest.raises(ValueError, match="`out` gave"):
        fast.apply(float32(), private(0), lambda shape, dtype: np.empty((3, 99, 99), np.float32))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "first", [pairs_recipe(), v1.Resize(9), v1.RandomErasing(1.0, inplace=True), v1.Compose([])]
)
def test_the_input_may_be_read_only_and_unaligned(first, dtype, tmp_path):
    fast = sk.compile_transform(v1.Compose([first, v1.Normalize([0.5], [0.5], inplace=True)]))
    image = float32().numpy().astype(dtype)
    offset = 1 if dtype is np.float32 else 0  # float64 takes torchvision's path
    (tmp_path / "shard").write_bytes(bytes(offset) + image.tobytes())
    with open(tmp_path / "shard", "rb") as file:
        shard = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    view = torch.from_numpy(np.frombuffer(shard, dtype, offset=offset).reshape(image.shape))
    for seed in range(4):
        assert torch.equal(fast.apply(view, private(seed)), fast.apply(torch.tensor(image), private(seed)))


def test_a_pillow_result_keeps_its_metadata_through_geometry():
    image = pillow()
    image.info["dpi"] = (300, 300)
    recipe = v1.Compose([v1.Resize(9), v1.CenterCrop(5)])
    assert sk.compile_transform(recipe)(image).info == recipe(image).info == image.info
