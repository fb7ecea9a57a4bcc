"""The self-check: each step against the user's own transform, on made-up images, before it is trusted."""

import io
import operator
import random
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamkit.augment import jit, kernels
from streamkit.augment.canvas import Canvas, finished, tv_image_class
from streamkit.augment.generators import Generators
from streamkit.augment.kernels import Array
from streamkit.augment.packed_image import acts_as_pillow_does
from streamkit.augment.steps.base import ImageStep, TransformStep, altered, is_customised, registered_step
from streamkit.augment.steps.policies import WarpingStep
from streamkit.augment.steps.structure import ContainerStep
from streamkit.errors import StreamkitWarning

_FLOAT_TOLERANCE = 1e-4
_LEVEL_TOLERANCE = 2
_IMAGE_NAMES = ("Pillow", "uint8", "float32")
_IMAGE_SEEDS = 2
_CONTAINER_SEEDS = 12


class MismatchError(Exception):
    """A step does not do what the user's transform does."""


def verify(step: TransformStep) -> None:
    """Decides once whether `step` is fused, and why. It draws only from generators of its own."""
    if step.verdict is None:
        step.fused, step.verdict = _judge(step)


def _judge(step: TransformStep) -> tuple[bool, str]:
    if step.held:
        return True, "its own code runs, with these fused"
    if not isinstance(step, ImageStep | ContainerStep):
        return False, f"not fused: {_why_unknown(step.transform)}"
    if isinstance(step, ImageStep) and (problem := jit.numba_problem()):
        return False, f"not fused: {problem}"
    try:
        return _try_image_step(step) if isinstance(step, ImageStep) else _try_container(step)
    except StreamkitWarning:  # the user has made warnings errors
        raise
    except Exception as error:
        problem = str(error) if isinstance(error, MismatchError) else f"{type(error).__name__}: {error}"
    warnings.warn(
        f"{type(step.transform).__name__} is not fused, because it failed a check against this version of "
        f"its library ({problem}). It runs as it is, which costs only speed.",
        StreamkitWarning,
        stacklevel=2,
    )
    return False, f"not fused: it failed the self-check ({problem})"


def _why_unknown(transform: Any) -> str:
    cls = type(transform)
    if registered_step(cls) and is_customised(transform):
        return "it has a hook, or a method of its own"
    if parent := next(filter(registered_step, cls.__mro__[1:]), None):
        return f"it is a subclass of {parent.__name__}"
    return "there is no kernel for it"


def _try_container(step: ContainerStep) -> tuple[bool, str]:
    """The children are replaced by functions that leave a trail, since the user's may have side effects."""
    if not isinstance(step.transform, torch.nn.Sequential):
        trial = type(step)(step.with_children(lambda number: partial(operator.add, [number])))
        trial.fused = True
        for seed in range(_CONTAINER_SEEDS):
            ours, theirs = _run_both(trial, list, seed)
            if ours != theirs:
                raise MismatchError("it chooses other steps")
    return True, "fused"


def _try_image_step(step: ImageStep) -> tuple[bool, str]:
    for kernel in (kernels.store, kernels.pack, kernels.unpack):  # a step may need them only beside another
        kernel.load()
    if isinstance(step, WarpingStep) and not acts_as_pillow_does():
        raise MismatchError("Pillow gives other pixels")
    if not step.keeps_to_its_generators:  # so it cannot be tried; but the rest is its own code
        return True, "fused for Pillow"
    transform = _with_small_size(step.transform)
    trial = type(step)(transform)
    trial.fused = True
    covered, possible = set(), set()
    for name, make in chain.from_iterable(map(_made_up_images, step.trial_shapes())):
        canvas = Canvas.open(make())
        if not (canvas and trial.takes(canvas)):
            continue
        possible.add(name)
        if not step.is_magnified(canvas):
            covered.add(name)
        for seed in range(_IMAGE_SEEDS):
            # First with certainty, so that a rare branch is taken too.
            chances = {name: 1.0 for name in ("p", "probability") if hasattr(transform, name)}
            trial.transform = transform if seed else altered(transform, **chances)
            _compare(*_run_both(trial, make, seed), name)
    if covered:
        return True, f"fused for {', '.join(name for name in _IMAGE_NAMES if name in covered)}"
    if possible:
        return False, "not fused: a later step needs its result to the last digit"
    return False, "not fused: torchvision's own routine serves these arguments"


def _with_small_size(transform: Any) -> Any:
    """Keeps the check quick however large the user's images are."""

    def small(size: Any) -> Any:
        if isinstance(size, list | tuple):
            return type(size)(map(small, size))
        return 16 + size % 15 if type(size) is int and size > 30 else size

    return altered(transform, size=small(transform.size)) if hasattr(transform, "size") else transform


def _made_up_images(shape: tuple[int, int, int]) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Functions that make each kind of image anew, with the name that the user sees."""
    channels, height, width = shape
    noise = np.random.default_rng(0)
    levels = noise.integers(0, 256, (height, width, channels), np.uint8)
    floats = noise.uniform(-0.2, 1.2, levels.shape).astype(np.float32)
    if channels in (1, 3):
        image, file = Image.fromarray(levels[..., 0] if channels == 1 else levels), io.BytesIO()
        image.save(file, "JPEG")
        yield "Pillow", image.copy
        yield "Pillow", lambda: Image.open(io.BytesIO(file.getvalue()))
    for name, array in (("uint8", levels), ("float32", floats)):
        tensor = torch.from_numpy(array.transpose(2, 0, 1).copy())
        yield name, array.copy
        yield name, tensor.clone
        if tv_image := tv_image_class():
            yield name, partial(tv_image, tensor)


def _run_both(step: TransformStep, make: Callable[[], Any], seed: int) -> tuple[Any, Any]:
    """The fused result and the user's, from equal generators, which must still be equal afterwards."""
    results, states = [], []
    for path in (step.run, step.call):
        generator = torch.Generator().manual_seed(seed)
        rng = Generators(generator, random.Random(seed))
        results.append(finished(path(make(), rng)))
        states.append((generator.get_state().numpy().tobytes(), rng.python.getstate()))
    if states[0] != states[1]:
        raise MismatchError("it draws other random numbers")
    return results[0], results[1]


def _pixels(image: Any) -> tuple[type, Array]:
    if isinstance(image, Image.Image):
        return Image.Image, np.asarray(image)
    return type(image), image.numpy()


def _compare(our_image: Any, their_image: Any, name: str) -> None:
    (our_type, ours), (their_type, theirs) = _pixels(our_image), _pixels(their_image)
    if (our_type, ours.shape, ours.dtype) != (their_type, theirs.shape, theirs.dtype):
        raise MismatchError(f"it gives another type or size for a {name} image")
    tolerance = _LEVEL_TOLERANCE if theirs.dtype == np.uint8 else _FLOAT_TOLERANCE
    if not np.allclose(ours.astype(np.float32), theirs, rtol=0, atol=tolerance, equal_nan=True):
        raise MismatchError(f"it gives other pixels for a {name} image")
