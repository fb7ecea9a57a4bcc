"""Images, random recipes, and the comparison of a compiled transform with the user's own."""

import io
import random
import warnings
from functools import partial

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from streamkit.augment import Generators

FLOAT_TOLERANCE = 1e-4
LEVELS = 2


def pairs_recipe(module=v1):
    return module.Compose(
        [
            module.RandomApply([module.ColorJitter(0.2, 0.2, 0.2, 0.05)], p=0.8),
            module.RandomApply([module.GaussianBlur((3, 3), (0.1, 2.0))], p=0.5),
            module.RandomGrayscale(0.1),
            module.RandomVerticalFlip(0.5),
            module.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


def levels(height=23, width=31, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def pillow(*shape, **options):
    array = levels(*shape, **options)
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def uint8(*shape, **options):
    return torch.from_numpy(levels(*shape, **options)).permute(2, 0, 1).contiguous()


def float32(*shape, **options):
    return uint8(*shape, **options) / 255


def jpeg(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def private(seed):
    rng = Generators(torch.Generator(), random.Random())
    rng.seed(seed)
    return rng


def global_state():
    return torch.get_rng_state().numpy().tobytes(), random.getstate()


def state_of(rng):
    return rng.torch_generator.get_state().numpy().tobytes(), rng.python.getstate()


def seeded(function, value, seed):
    """What the function returns or raises, and the state in which it leaves the global generators."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    try:
        return function(value), global_state()
    except Exception as error:
        return error, None


def as_array(image):
    return image.numpy() if torch.is_tensor(image) else np.asarray(image)


def assert_agrees(fast, make, seed=0, level=0.0):
    """Holds `fast` to its recipe on the image that `make` returns. False if both refuse it alike.

    `level` is what one level of an 8-bit stage comes to in a float result.
    """
    expected, state = seeded(fast.recipe, make(), seed)
    got, got_state = seeded(fast, make(), seed)
    errors = [str(result) for result in (expected, got) if isinstance(result, RuntimeError)]
    if any("INTERNAL ASSERT FAILED" in error and "UpSampleKernelAVX" in error for error in errors):
        return False  # torch crashes when it resizes uint8 to one pixel, but only in some memory layouts
    if isinstance(expected, Exception):
        assert repr(got) == repr(expected)
        return False
    if isinstance(got, Exception):
        raise got
    assert got_state == state
    if isinstance(expected, Image.Image):
        assert (got.mode, got.size) == (expected.mode, expected.size)
    else:
        assert type(got) is type(expected)
    got, expected = as_array(got), as_array(expected)
    tolerance = LEVELS if expected.dtype == np.uint8 else max(FLOAT_TOLERANCE, LEVELS * level)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=0, atol=tolerance)
    if fast.thread_safe:
        rng, before = private(seed), global_state()
        assert as_array(fast.apply(make(), rng)).tobytes() == got.tobytes()
        assert (state_of(rng), global_state()) == (state, before)
    return True


class RandomCase:
    """A recipe and images for it, which it mostly accepts."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.module = self.pick([v1, v2])
        self.start = self.kind = self.pick(["pillow", "uint8", "float32"])
        self.channels = self.pick([3, 3, 3, 3, 1, 4])
        self.level = 0.0
        steps = [self.step(depth=0) for _ in range(self.random.randint(1, 4))]
        while self.kind != "float32" and self.random.random() < 0.7:
            steps += [self.conversion(), *(self.step(depth=0) for _ in range(self.pick([0, 0, 1, 2])))]
        if self.kind == "float32" and self.random.random() < 0.7:
            count = self.pick([1, self.channels])
            steps.append(self.module.Normalize(self.numbers(count, 0, 1), self.numbers(count, 0.2, 1)))
            steps += [self.erasing()] * self.pick([0, 1])
            self.level *= 5
        self.recipe = self.module.Compose(steps)

    def numbers(self, count, low, high):
        return [self.random.uniform(low, high) for _ in range(count)]

    def side(self):
        return self.pick([1, 2, 3, 7, 16, 17, 33, 40, 65])

    def size(self):
        return self.pick([self.side(), (self.side(), self.side())])

    def resampling(self):
        modes = [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC] * 3 + [InterpolationMode.NEAREST]
        modes += [InterpolationMode.LANCZOS] * (self.kind == "pillow")
        return {
            "interpolation": self.pick(modes),
            "antialias": self.kind == "pillow" or self.pick([True] * 4 + [False]),
        }

    def padding(self):
        return {
            "padding": self.pick([0, 2, (1, 3), (0, 1, 2, 3), [4], (1, -1)]),
            "fill": self.pick([0, 0, 1, 1, 0.5, (1, 0, 1)]),
            "padding_mode": self.pick(["constant", "constant", "edge", "reflect", "symmetric"]),
        }

    def erasing(self):
        return self.module.RandomErasing(0.8, value=self.pick([0, 1, (0, 1, 0.5), "random"]))

    def step(self, depth):
        module, pick, top = self.module, self.pick, 1 if self.kind == "float32" else 255
        leaves = [
            lambda: module.Resize(self.size(), **self.resampling()),
            lambda: module.Resize(self.side(), max_size=pick([20, 70]), **self.resampling()),
            lambda: module.RandomResizedCrop(self.size(), **self.resampling()),
            lambda: module.CenterCrop(self.size()),
            lambda: module.RandomCrop(
                self.size(), pad_if_needed=pick([True, True, False]), **pick([{}, self.padding()])
            ),
            lambda: module.Pad(**self.padding()),
            lambda: module.RandomHorizontalFlip(0.7),
            lambda: module.RandomVerticalFlip(0.7),
            lambda: module.ColorJitter(*(pick([0, 0.2, 0.9]) for _ in range(3)), pick([0, 0.05, 0.5])),
            lambda: module.ColorJitter(0.4, 0.4, 0.4, 0.1),
            lambda: module.Grayscale(pick([1, 3, 3])),
            lambda: module.RandomGrayscale(0.5),
            lambda: module.GaussianBlur(pick([1, 3, (3, 5), (9, 1)]), pick([(0.1, 2.0), 5.0])),
            lambda: module.RandomSolarize(pick([0.5, 0.5, 0.2, 0.75, 0, 1]) * top, 0.7),
            self.erasing,
            lambda: module.RandomRotation(40, pick([InterpolationMode.NEAREST, InterpolationMode.BILINEAR])),
            lambda: module.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR),
            lambda: pick([module.RandomInvert(), module.Lambda(lambda image: image)]),
        ]
        containers = [module.Compose, partial(module.RandomApply, p=0.6), module.RandomChoice]
        if depth < 2 and self.random.random() < 0.2:
            return pick(containers)([self.step(depth + 1) for _ in range(pick([1, 2, 3]))])
        return pick(leaves)()

    def conversion(self):
        module = self.module
        if self.kind == "pillow" and self.random.random() < 0.5:
            self.kind = "uint8"
            return self.pick([module.PILToTensor, v2.ToImage])()
        was, self.kind, self.level = self.kind, "float32", 1 / 255
        if was == "uint8":
            return self.pick([module.ConvertImageDtype(torch.float32), v2.ToDtype(torch.float32, scale=True)])
        with warnings.catch_warnings(action="ignore"):  # v2's is deprecated
            return module.ToTensor()

    def image(self):
        """A function that makes one image anew each time."""
        shape, seed = (self.side(), self.side(), self.channels), self.random.randrange(1000)
        if self.start == "pillow":
            image = pillow(*shape, seed=seed)
            if self.channels != 4 and self.random.random() < 0.4:
                return partial(opened, jpeg(image, subsampling=self.pick([0, 1, 2])))
            return image.copy
        tensor = uint8(*shape, seed=seed)
        if self.start == "float32":
            tensor = self.pick([tensor / 255, tensor / 170 - 0.25])
        layouts = [
            torch.clone,
            lambda image: (
                image.permute(1, 2, 0).clone(memory_format=torch.contiguous_format).permute(2, 0, 1)
            ),
            lambda image: image.repeat(1, 2, 3)[:, ::2, ::3],
            lambda image: tv_tensors.Image(image.clone()),
        ]
        return partial(self.pick(layouts), tensor)
