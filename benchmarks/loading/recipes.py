"""Libraries' own recipes: the CPU time for a JPEG with its decoding, plain over compiled, on one thread."""

import io
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from benchmarks.common.apart import alternating, apart
from benchmarks.common.cases import MEAN, STD, TWO_LEVELS, timm_rand_augment
from benchmarks.common.data import photo
from benchmarks.common.options import Options
from benchmarks.common.report import Result, medians

PHOTOS, IMAGES_TIMED = 20, 200
FINISH = [v1.ToTensor(), v1.Normalize(MEAN, STD)]


class Blur(v1.RandomApply):
    def __init__(self, p: float) -> None:
        super().__init__([v1.GaussianBlur(9, (0.1, 2.0))], p)


class Views:
    """DINO's two large crops and eight small ones."""

    def __init__(self) -> None:
        def view(size: int, scale: tuple[float, float], *last: Any) -> v1.Compose:
            crop = v1.RandomResizedCrop(size, scale, interpolation=InterpolationMode.BICUBIC)
            colour = [v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), v1.RandomGrayscale(0.2)]
            return v1.Compose([crop, v1.RandomHorizontalFlip(), *colour, *last, *FINISH])

        self.large = [
            view(224, (0.4, 1), Blur(1)),
            view(224, (0.4, 1), Blur(0.1), v1.RandomSolarize(128, 0.2)),
        ]
        self.small = view(96, (0.05, 0.4), Blur(0.5))

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [view(image) for view in self.large] + [self.small(image) for _ in range(8)]


def timm_recipe(**options: Any) -> Any:
    from timm.data import create_transform

    return create_transform(224, **options)


def open_clip_recipe() -> Any:
    from open_clip import image_transform

    return image_transform(224, is_train=True)


def rotation_recipe() -> Any:
    steps = [v1.Resize(256), v1.RandomRotation(15), v1.RandomCrop(224), v1.ColorJitter(0.2, 0.2, 0.2)]
    return v1.Compose(steps + FINISH)


def reference_recipe() -> Any:
    policy = v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR)
    floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose(
        [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), policy, *floats, v2.RandomErasing(0.1)]
    )


def diffusers_recipe() -> Any:
    steps = [v1.Resize(512, InterpolationMode.LANCZOS), v1.RandomCrop(512), v1.RandomHorizontalFlip()]
    return v1.Compose([*steps, v1.ToTensor(), v1.Normalize([0.5], [0.5])])


class Recipe(NamedTuple):
    """What builds one, the least gain, and the photos' width."""

    build: Callable[[], Any]
    target: float
    width: int = 500


RECIPES = {
    "timm's for training": Recipe(lambda: timm_recipe(is_training=True), 2),
    "timm's with RandAugment and erasing": Recipe(timm_rand_augment, 2),
    "timm's for evaluation": Recipe(timm_recipe, 2.4),
    "Resize, RandomRotation, crop and jitter": Recipe(rotation_recipe, 2.4),
    "torchvision's reference with TrivialAugmentWide": Recipe(reference_recipe, 2),
    "open_clip's for training": Recipe(open_clip_recipe, 2.2),
    "diffusers' Lanczos resize and crop": Recipe(diffusers_recipe, 3, 1024),
    "DINO's 2 + 8 crops": Recipe(Views, 4.5),
}


def measure(options: Options, recipe: Recipe) -> dict[str, float]:
    """Milliseconds for an image."""
    torch.set_num_threads(1)
    plain, files = recipe.build(), [photo(recipe.width, number)["image"] for number in range(PHOTOS)]
    ways = {"plain": plain, "compiled": options.streamkit("streamkit").compile_transform(plain)}

    def results(way: str, count: int) -> Iterator[Any]:
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return (ways[way](Image.open(io.BytesIO(files[number % PHOTOS]))) for number in range(count))

    def cost(way: str) -> float:
        began, count = time.process_time(), max(round(IMAGES_TIMED * options.scale), PHOTOS)
        for _ in results(way, count):
            pass
        return 1000 * (time.process_time() - began) / count

    torch.testing.assert_close(*(list(results(way, PHOTOS)) for way in ways), rtol=0, atol=TWO_LEVELS)
    return medians(alternating(cost, ways, options.runs))


def run(options: Options) -> Iterator[Result]:
    for title, recipe in RECIPES.items():
        if any(text in title for text in options.cases):
            costs = apart(measure, options, recipe)
            gain, detail = (
                costs["plain"] / costs["compiled"],
                "; ".join(f"{w} {t:.2f} ms" for w, t in costs.items()),
            )
            yield Result(title, f"{gain:.2f}x", f"{recipe.target}x", gain >= recipe.target, detail)
