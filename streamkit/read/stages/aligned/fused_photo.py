"""A photo that stays in the fused kernels while torchvision moves its masks and boxes with the same draws."""

from collections.abc import Collection
from typing import Any

import torch
from PIL import Image

from streamkit.augment import CompiledTransform
from streamkit.augment.canvas import Canvas
from streamkit.augment.generators import GLOBAL_GENERATORS
from streamkit.read.stages.aligned.recipes import V2
from streamkit.read.stages.deliver import leaves_of, map_leaves
from streamkit.read.stages.seeding import Seeder
from streamkit.read.stages.spec import Path, value_or_none, with_value


class FusedPhoto:
    """One sample's photo, while fused steps work on it.

    Until `finished_in`, the sample still holds the photo as it was before the kernels.
    """

    def __init__(self, recipe: Any, photos: Collection[Path]) -> None:
        is_fused = isinstance(recipe, CompiledTransform) and len(photos) == 1
        self._steps = recipe.fused_steps() if is_fused else {}
        self._path = next(iter(photos), ())
        self._canvas: Canvas | None = None

    def paint(self, transform: Any, for_the_rest: Any, sample: Any, values: Any, seeder: Seeder) -> Any:
        """The `values` that a step is given, once it has run; or None if it is left to torchvision."""
        from torchvision import tv_tensors

        step, module = self._steps.get(id(transform)), type(transform).__module__
        moves = module == f"{V2}._geometry"
        colours = module == f"{V2}._color" or type(transform).__name__ == "GaussianBlur"
        photo = value_or_none(sample, self._path)
        if not (step and step.v2 and (moves or colours)) or photo is None or type(photo) is torch.Tensor:
            return None
        leaves = leaves_of(values)
        rest: list[Any] = [
            leaf
            for leaf in leaves
            if leaf is not photo and isinstance(leaf, tv_tensors.TVTensor | Image.Image)
        ]
        has_other_images = any(
            isinstance(leaf, tv_tensors.Image | tv_tensors.Video | Image.Image) for leaf in rest
        )
        if has_other_images or not any(leaf is photo for leaf in leaves):
            return None
        canvas = self._canvas or Canvas.open(photo)
        sizes = {tuple(getattr(leaf, "canvas_size", None) or leaf.shape[-2:]) for leaf in rest}
        if not (canvas and step.takes(canvas) and sizes <= {canvas.shape[1:]}):
            return None
        rng = seeder.private or GLOBAL_GENERATORS
        if moves and rest:
            generator = rng.torch_generator or torch.default_generator
            state = generator.get_state()
            moved = dict(zip(map(id, rest), for_the_rest(rest), strict=True))
            values = map_leaves(values, lambda leaf: moved.get(id(leaf), leaf))
            generator.set_state(state)
        step.paint(canvas, rng)
        self._canvas = canvas
        return values

    def finished_in(self, sample: Any) -> Any:
        """The sample, with the photo that the kernels have made so far."""
        canvas, self._canvas = self._canvas, None
        return with_value(sample, self._path, canvas.finish()) if canvas else sample
