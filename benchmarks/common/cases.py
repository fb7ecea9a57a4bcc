"""The workloads whose speed is measured, and the least that streamkit must reach on each."""

from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

from torchvision import transforms as v1
from torchvision.transforms import v2

from benchmarks.common.contenders import PEERS, decode
from benchmarks.common.data import (
    EMBEDDINGS,
    JPEG_BYTES,
    LARGE_PHOTOS,
    PAIRS,
    PHOTOS,
    SMALL_PHOTOS,
    TOKENS,
    Data,
)

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TWO_LEVELS = 2 / 255 / min(STD)


def pairs_recipe(transforms: ModuleType) -> Callable:
    return transforms.Compose(
        [
            transforms.RandomApply([transforms.ColorJitter(0.2, 0.2, 0.2, 0.05)], p=0.8),
            transforms.RandomApply([transforms.GaussianBlur((3, 3), (0.1, 2.0))], p=0.5),
            transforms.RandomGrayscale(0.1),
            transforms.RandomVerticalFlip(0.5),
            transforms.Normalize(MEAN, STD),
        ]
    )


PHOTO_RECIPE = v1.Compose(
    [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
)


def timm_rand_augment() -> Callable:
    from timm.data import create_transform

    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(224, is_training=True, **policy)


def flip(image):
    return image.flip(-1)


class Case(NamedTuple):
    """A workload, and by how much streamkit must lead the best of its rivals there."""

    data: Data
    target: float
    transform: Callable | None = None
    #: Where most of the time is the transform's, a loader that has nothing to read is a rival too.
    rivals: tuple[str, ...] = (*PEERS, "ram")
    #: How far a fused recipe's output may be from torchvision's.
    tolerance: float | None = None
    #: The number of workers, where it is part of the workload.
    workers: int | None = None
    seconds: float = 2.0


CASES = {
    "Pairs recipe, v1": Case(PAIRS, 10, pairs_recipe(v1), tolerance=1e-4, seconds=3),
    "Pairs recipe, v2": Case(PAIRS, 4, pairs_recipe(v2), tolerance=1e-4),
    "photo recipe, 500x375": Case(SMALL_PHOTOS, 2, PHOTO_RECIPE, tolerance=TWO_LEVELS),
    "photo recipe, 1600x1200 (streamkit: resized at upload)": Case(
        LARGE_PHOTOS, 8, PHOTO_RECIPE, tolerance=TWO_LEVELS
    ),
    "decode_jpeg, not fused": Case(JPEG_BYTES, 1, decode, workers=2),
    "plain pairs": Case(PAIRS, 3, rivals=PEERS),
    "plain embeddings": Case(EMBEDDINGS, 4, rivals=PEERS),
    "plain token rows": Case(TOKENS, 4, rivals=PEERS),
    "plain photos, decoded": Case(PHOTOS, 1.25, rivals=PEERS),
    "flipped pairs": Case(PAIRS, 1.25, flip, rivals=PEERS),
}
if find_spec("timm"):
    CASES["timm's recipe with RandAugment"] = Case(SMALL_PHOTOS, 2, timm_rand_augment(), tolerance=TWO_LEVELS)
