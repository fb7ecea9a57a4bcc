"""What torchvision's recipes are made of, and what each of their steps should do to a mask."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamkit.augment import CompiledTransform
from streamkit.augment.steps.base import altered
from streamkit.errors import ConfigError
from streamkit.mds.codecs.images import image_to_tensor
from streamkit.mds.kinds import MASK, has_bands_last

GEOMETRY = {
    *("CenterCrop", "ElasticTransform", "FiveCrop", "Pad", "RandomAffine", "RandomCrop", "Resize", "TenCrop"),
    *(
        "RandomHorizontalFlip",
        "RandomPerspective",
        "RandomResizedCrop",
        "RandomRotation",
        "RandomVerticalFlip",
    ),
}
_COLOUR = {
    *("ColorJitter", "ConvertImageDtype", "GaussianBlur", "Grayscale", "Normalize", "RandomAdjustSharpness"),
    *("RandomAutocontrast", "RandomEqualize", "RandomErasing", "RandomGrayscale", "RandomInvert"),
    *("RandomPosterize", "RandomSolarize"),
}
_TO_TENSOR = {"ToTensor", "PILToTensor"}
V2 = "torchvision.transforms.v2"


class UnalignedError(ConfigError):
    """A transform would part columns that belong together. Skipping samples does not help."""


def name_of(step: Any) -> str:
    """The class name of one of torchvision's own steps. Empty for a subclass, which may do anything."""
    return type(step).__name__ if type(step).__module__.startswith("torchvision.") else ""


def _children(step: Any) -> Any:
    return (
        step if isinstance(step, torch.nn.Sequential) else name_of(step) and getattr(step, "transforms", ())
    )


def steps_in(recipe: Any) -> Iterator[Any]:
    """The recipe, its containers and their steps."""
    if isinstance(recipe, CompiledTransform):
        recipe = recipe.recipe
    yield recipe
    for child in _children(recipe):
        yield from steps_in(child)


def is_from(step: Any, package: str = "torchvision.transforms") -> bool:
    """Whether a step's class, or any of its bases, is from `package`."""
    return any(base.__module__.startswith(package) for base in type(step).__mro__)


def has_own_code(recipe: Any) -> bool:
    """Whether any step of a recipe is the user's own code."""
    return any(name_of(step) in ("", "Lambda") and not _children(step) for step in steps_in(recipe))


def map_steps(recipe: Any, leaf: Callable[[Any], Any]) -> Any:
    """A copy of a recipe's containers, with what `leaf` makes of each step in them."""
    from torchvision.transforms import v2

    recipe = next(steps_in(recipe))
    children = [map_steps(child, leaf) for child in _children(recipe)]
    if not children:
        return leaf(recipe)
    is_a_row = name_of(recipe) in ("", "Compose")  # of those, only v2's takes several columns
    return v2.Compose(children) if is_a_row else altered(recipe, transforms=children)


def takes(step: Any, count: int) -> bool:
    """Whether a step can be called with so many columns."""
    with suppress(TypeError, ValueError):
        return is_from(step, V2) or bool(
            inspect.signature(getattr(step, "forward", step)).bind(*range(count))
        )
    return False


def as_tensor(mask: Any) -> torch.Tensor:
    """A mask's stored numbers, or any array, in a type that torch can work with."""
    if isinstance(mask, Image.Image):
        mask = image_to_tensor(mask, MASK)
    tensor = mask if isinstance(mask, torch.Tensor) else torch.from_numpy(np.array(mask))
    return tensor.int() if tensor.dtype == torch.uint16 else tensor


def keeping_classes(step: Any) -> Any:
    """A v2 step whose `fill` for the photo does not become a class of the mask. 255 is by custom none."""
    from torchvision import tv_tensors

    fill = getattr(step, "fill", None)
    if isinstance(fill, dict) or fill in (None, 0, 255) or not name_of(step):
        return step
    return altered(step, _fill={tv_tensors.Mask: 0, "others": fill})


def for_a_mask(step: Any, beside_a_photo: bool) -> Any:
    """What a step of one column does to a mask. For masks alone it runs as written, but never blends."""
    from torchvision.transforms import InterpolationMode, functional

    name = name_of(step)
    if name in GEOMETRY:
        # The fill of a photo would be a class of its own.
        changes: dict[str, Any] = {"fill": 0} if beside_a_photo and hasattr(step, "fill") else {}
        if getattr(step, "interpolation", None) != InterpolationMode.NEAREST_EXACT:
            changes["interpolation"] = InterpolationMode.NEAREST
        return partial(_on_planes, altered(step, **changes))
    if name in _TO_TENSOR and not beside_a_photo:  # v2 may have made it a tensor already
        return lambda mask: step(functional.to_pil_image(mask) if isinstance(mask, torch.Tensor) else mask)
    if name in _TO_TENSOR:
        return _class_numbers
    if name == "ToPILImage" or not beside_a_photo:
        return step
    if name in _COLOUR:
        return lambda mask: mask
    raise UnalignedError(
        f"A recipe is shared with a mask, and it is not known what its step {type(step).__name__} would do "
        "to the classes. Use `torchvision.transforms.v2` alone, or give that step to the photo alone if it "
        "moves no pixels, as in {('image', 'mask'): geometry, 'image': step}."
    )


def _class_numbers(mask: Any) -> torch.Tensor:
    tensor = as_tensor(mask)
    tensor = tensor.permute(2, 0, 1) if has_bands_last(tuple(tensor.shape)) else tensor
    return tensor if tensor.is_floating_point() else tensor.long()  # a map of depths keeps its fractions


def _on_planes(step: Any, mask: Any) -> Any:
    """Run a step on a mask, with the axis of channels that v1 wants."""
    return step(mask[None])[0] if isinstance(mask, torch.Tensor) and mask.ndim == 2 else step(mask)
