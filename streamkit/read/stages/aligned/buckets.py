"""Bringing a photo, and what lies on it, to the shape that `ByAspect` has chosen for its batch."""

from collections.abc import Sequence
from typing import Any

from streamkit.errors import ConfigError
from streamkit.mds.annotated import size_of
from streamkit.order.hashing import Ints
from streamkit.read.stages.aligned.step import aligned_step
from streamkit.read.stages.seeding import Seeder
from streamkit.read.stages.spec import Path, SampleSpec, value_at, with_value


class BucketFit:
    """Resizes the photo in `column` until it covers one of `shapes`, and crops its middle.

    Its masks, its boxes and other photos of its size go with it. A box that is cropped away is dropped.
    """

    def __init__(self, specs: Sequence[SampleSpec], column: str, shapes: Ints) -> None:
        try:
            from torchvision.transforms import v2
        except ImportError:
            raise ConfigError("`ByAspect` resizes with torchvision. Run `pip install torchvision`.") from None
        if any(column not in spec.paths for spec in specs):
            raise ConfigError(
                f"`ByAspect` names {column!r}, which is not among the columns read. Add it to `columns`."
            )
        self._specs, self._column, self._shapes = specs, column, shapes.tolist()
        self._drawn = [
            [
                path
                for path, kind in spec.kinds.items()
                if kind.name in ("photo", "mask", "unknown") or kind.photo == column
            ]
            for spec in specs
        ]
        steps = [
            aligned_step(paths, v2.Identity(), spec) for paths, spec in zip(self._drawn, specs, strict=True)
        ]
        per_box = [
            (path, spec) for step, spec in zip(steps, specs, strict=True) if step for path in step.per_box
        ]
        #: The columns that it may change, and where those with a row for each box lie in a finished sample.
        self.paths = {spec.paths[column] for spec in specs}.union(*self._drawn, (path for path, _ in per_box))
        self.per_box = {spec.final(path) for path, spec in per_box}

    def __call__(self, sample: Any, stream: int, bucket: int, seeder: Seeder) -> Any:
        from torchvision.transforms import v2

        spec, (width, height) = self._specs[stream], self._shapes[bucket]
        photo = spec.paths[self._column]
        size = size_of(value_at(sample, photo))
        if size is None:
            raise ValueError(f"`ByAspect` needs {self._column!r} as a PIL image or a tensor")
        scale = max(width / size[0], height / size[1])
        covering = max(round(size[1] * scale), height), max(round(size[0] * scale), width)
        steps = [v2.Resize(covering), v2.CenterCrop((height, width))]
        paths = [
            photo,
            *(path for path in self._drawn[stream] if path != photo and _lies_on(sample, path, spec, size)),
        ]
        if any(spec.kinds[path].name == "boxes" for path in paths[1:]):
            steps.append(v2.SanitizeBoundingBoxes(labels_getter=None))
        recipe = v2.Compose(steps)
        joint = aligned_step(paths, recipe, spec)
        if joint and joint.applies_to(sample):
            return joint(sample, seeder)
        for path in paths:
            # A new object in any case, or a batch would list the photos as if their sizes could differ.
            fitted = recipe(value_at(sample, path))
            sample = with_value(sample, path, fitted.clone() if hasattr(fitted, "clone") else fitted)
        return sample


def _lies_on(sample: Any, path: Path, spec: SampleSpec, size: tuple[int, int]) -> bool:
    """Whether a column must move with a photo of `size`: a mask, boxes, or an image of that size."""
    value = value_at(sample, path)
    return value is not None and (spec.kinds[path].name in ("mask", "boxes") or size_of(value) == size)
