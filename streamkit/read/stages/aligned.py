"""torchvision's recipes on a photo and what lies on it, so that masks and boxes stay on their objects."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamkit.augment import CompiledTransform
from streamkit.augment.steps.base import altered
from streamkit.errors import ConfigError
from streamkit.mds.annotated import size_of
from streamkit.mds.images import image_to_tensor
from streamkit.mds.kinds import MASK, PHOTO, UNKNOWN, Kind
from streamkit.read.stages.seeding import Seeder
from streamkit.read.stages.spec import Path, SampleSpec, value_at, with_value

#: The names that torchvision, COCO and Pascal VOC give to what has a row for each box.
_PER_BOX = {"labels", "annotations", "area", "iscrowd", "difficult", "masks", "keypoints", "scores"}
_GEOMETRY = {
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
_V2 = "torchvision.transforms.v2"


class UnalignedError(ConfigError):
    """A transform would part columns that belong together. Skipping samples does not help."""


def _recipe(function: Any) -> Any:
    return function.recipe if isinstance(function, CompiledTransform) else function


def is_torchvision(function: Any, package: str = "torchvision.transforms") -> bool:
    recipe = _recipe(function)
    if isinstance(recipe, torch.nn.Sequential):
        return any(is_torchvision(step, package) for step in recipe)
    return any(base.__module__.startswith(package) for base in type(recipe).__mro__)


def _name(step: Any) -> str:
    """Of torchvision's own steps. A subclass may do anything."""
    return type(step).__name__ if type(step).__module__.startswith("torchvision.") else ""


def _rebuilt(step: Any, leaf: Callable[[Any], Any]) -> Any:
    """A copy of a recipe's containers, with what `leaf` makes of each step in them."""
    if isinstance(step, torch.nn.Sequential):
        from torchvision.transforms import v2

        return v2.Compose([_rebuilt(child, leaf) for child in step])
    if _name(step) and hasattr(step, "transforms"):
        return altered(step, transforms=[_rebuilt(child, leaf) for child in step.transforms])
    return leaf(step)


class AlignedStep(ABC):
    """A recipe for the columns at `paths`. `kinds` has the photos, masks and boxes among them."""

    per_box: Sequence[Path] = ()

    def __init__(self, paths: Sequence[Path], function: Any, kinds: Mapping[Path, Kind]) -> None:
        self._paths, self._function, self._kinds = paths, function, kinds
        #: Otherwise it is needed only for a palette image in a column of unknown kind.
        self.is_certain = paths == [()] or any(kind.name in ("mask", "boxes") for kind in kinds.values())

    def applies_to(self, sample: Any) -> bool:
        return self.is_certain or any(self._is_mask(path, _value(sample, path)) for path in self._kinds)

    def _is_mask(self, path: Path, value: Any) -> bool:
        kind = self._kinds.get(path, PHOTO)
        return kind.name == "mask" or (kind == UNKNOWN and getattr(value, "mode", "") == "P")

    @abstractmethod
    def __call__(self, sample: Any, seeder: Seeder) -> Any: ...


def aligned(paths: Sequence[Path], function: Any, spec: SampleSpec) -> AlignedStep | None:
    """What runs a recipe that is given masks or boxes. None if each column can go through it by itself."""
    kinds = {
        path: kind
        for path, kind in spec.kinds.items()
        if kind.name not in ("label", "none") and any(path[: len(outer)] == outer for outer in paths)
    }
    is_whole = any(path not in kinds for path in paths) and len(paths) == 1
    if (
        not kinds
        or not is_torchvision(function)
        or not (is_whole or {k.name for k in kinds.values()} - {"photo"})
    ):
        return None
    has_boxes = any(kind.name == "boxes" for kind in kinds.values())
    if is_torchvision(function, _V2) and (is_whole or len(paths) > 1 or has_boxes):
        return _OneCall(paths, function, kinds, spec)
    if has_boxes:
        raise UnalignedError(
            "A recipe of torchvision's v1 cannot move boxes. Import its steps from "
            "`torchvision.transforms.v2`."
        )
    return None if is_whole else _InLockstep(paths, function, kinds)


def _value(sample: Any, path: Path) -> Any:
    """None too where a function has given the sample another form."""
    with suppress(LookupError, TypeError):
        return value_at(sample, path)
    return None


class _OneCall(AlignedStep):
    """A v2 recipe, which gets the columns together, as `tv_tensors`."""

    def __init__(
        self, paths: Sequence[Path], function: Any, kinds: Mapping[Path, Kind], spec: SampleSpec
    ) -> None:
        super().__init__(paths, function, kinds)
        self._columns = [path for path, field in spec.fields if field.type]
        #: Where each column of boxes has its photo.
        self._photos = {
            path: spec.paths.get(kind.photo) for path, kind in kinds.items() if kind.name == "boxes"
        }
        if None in self._photos.values():
            raise UnalignedError(
                "Boxes cannot be transformed without the photo that they lie on. Have it among `columns`, or "
                "name it, as in kinds={'boxes': 'boxes:xyxy:image'}."
            )
        labels = [path for path, kind in spec.kinds.items() if kind.name == "label"]
        named = [
            path for path, _ in spec.fields if path and path[-1] in _PER_BOX and path not in spec.lazy_images
        ]
        beside = [path for path in labels + named if any(path[:-1] == boxes[:-1] for boxes in self._photos)]
        self.per_box = [p for p in dict.fromkeys([*self._photos, *beside]) if spec.has_rows(p)]

    def __call__(self, sample: Any, seeder: Seeder) -> Any:
        for path in dict.fromkeys([*self._kinds, *self.per_box]):
            if (value := _value(sample, path)) is not None:
                sample = with_value(sample, path, self._as_tv_tensor(sample, path, value))
        paths, held = [path for path in self._paths if value_at(sample, path) is not None], [sample]

        def sanitize(step: Any, *inputs: Any) -> Any:
            held[0] = _with_values(held[0], paths, inputs)
            if any(_value(held[0], path) is None for path in self._photos):
                return step(*inputs)
            held[0] = self._sanitized(step, held[0], inputs if len(inputs) > 1 else inputs[0])
            outputs = tuple(value_at(held[0], path) for path in paths)
            return outputs if len(paths) > 1 else outputs[0]

        recipe = _recipe(self._function)
        if self._photos or isinstance(recipe, torch.nn.Sequential):
            recipe = _rebuilt(
                recipe, lambda s: partial(sanitize, s) if _name(s) == "SanitizeBoundingBoxes" else s
            )
        before = self._rows_like_boxes(sample)
        outputs = recipe(*(value_at(sample, path) for path in paths))
        sample = _with_values(held[0], paths, outputs if len(paths) > 1 else [outputs])
        if parted := {p for p in before - self._rows_like_boxes(sample) if _value(sample, p) is not None}:
            raise UnalignedError(
                f"A step of the transform dropped boxes, and not their rows in {min(parted)[-1]!r}. Drop "
                "boxes with torchvision's own v2.SanitizeBoundingBoxes, or leave that out of `columns`."
            )
        return sample

    def _as_tv_tensor(self, sample: Any, path: Path, value: Any) -> Any:
        from torchvision import tv_tensors
        from torchvision.transforms.v2.functional import to_image

        if isinstance(value, tv_tensors.TVTensor | bytes):
            return value
        if path in self._photos:
            width, height = size_of(value_at(sample, self._photos[path] or ())) or (0, 0)
            if not width:
                raise ValueError("boxes need the size of their photo, which is None or is read as bytes")
            boxes = torch.tensor(value) if isinstance(value, list | np.ndarray) else value
            form = self._kinds[path].detail.upper()
            return tv_tensors.BoundingBoxes(
                boxes if len(boxes) else boxes.reshape(0, 4), format=form, canvas_size=(height, width)
            )
        if self._is_mask(path, value):
            if isinstance(value, list):
                return [self._as_tv_tensor(sample, path, item) for item in value]
            numbers = (
                image_to_tensor(value, MASK).squeeze(0) if isinstance(value, Image.Image) else _tensor(value)
            )
            return tv_tensors.Mask(numbers.int() if numbers.dtype == torch.uint16 else numbers)
        if path not in self._kinds:
            return _tensor(value) if isinstance(value, np.ndarray) else value
        # A PIL image stays one: v2 takes it for an image, and `ToTensor` scales no other kind.
        return to_image(value) if isinstance(value, torch.Tensor | np.ndarray) else value

    def _rows_like_boxes(self, sample: Any) -> set[Path]:
        """The columns that have a row for each box."""
        counts = {path: _count(_value(sample, path)) for path in self.per_box}
        boxes = counts.get(next(iter(self._photos), ()))
        return {path for path, count in counts.items() if count == boxes or boxes is None}

    def _sanitized(self, step: Any, sample: Any, inputs: Any) -> Any:
        """As `SanitizeBoundingBoxes`, which by itself finds only `labels`, and takes rows from any mask."""
        from torchvision import tv_tensors
        from torchvision.transforms.v2.functional import convert_bounding_box_format, sanitize_bounding_boxes

        boxes = value_at(sample, next(iter(self._photos)))
        if boxes.is_floating_point() and boxes.shape[1] == 4:
            # In floats, x + width may pass the photo's edge by a hair, which would drop a sound box.
            corners = convert_bounding_box_format(boxes, new_format="XYXY")
            boxes = tv_tensors.wrap(corners.round(decimals=2), like=corners)
        _, valid = sanitize_bounding_boxes(boxes, min_size=step.min_size, min_area=step.min_area)
        chosen = step.labels_getter(inputs) if callable(step.labels_getter) else ()
        ids = set(map(id, chosen if isinstance(chosen, tuple | list) else [chosen])) - {id(None)}
        for path in self._rows_like_boxes(sample) | {
            p for p in self._columns if id(_value(sample, p)) in ids
        }:
            if isinstance(value := value_at(sample, path), list):
                kept = _kept_objects(value, iter(valid.tolist()))
            else:
                kept = value[valid]
                kept = tv_tensors.wrap(kept, like=value) if isinstance(value, tv_tensors.TVTensor) else kept
            sample = with_value(sample, path, kept)
        return sample


def _tensor(value: Any) -> Any:
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def _with_values(sample: Any, paths: Sequence[Path], values: Sequence[Any]) -> Any:
    for path, value in zip(paths, values, strict=True):
        sample = with_value(sample, path, value)
    return sample


def _has_box(item: Any) -> bool:
    return not isinstance(item, Mapping) or bool(item.get("bbox"))


def _count(rows: Any) -> int | None:
    """COCO's annotations may have no box, or one for each of their panoptic segments."""
    if not isinstance(rows, list):
        return len(rows) if getattr(rows, "ndim", 0) else None
    segments = (item.get("segments_info", [item]) if isinstance(item, Mapping) else [item] for item in rows)
    return sum(_has_box(segment) for own in segments for segment in own or ())


def _kept_objects(items: list[Any], valid: Iterator[bool]) -> list[Any]:
    kept = []
    for item in items:
        if isinstance(item, Mapping) and "segments_info" in item:
            kept.append({**item, "segments_info": _kept_objects(item["segments_info"] or [], valid)})
        elif not _has_box(item) or next(valid):
            kept.append(item)
    return kept


class _InLockstep(AlignedStep):
    """A v1 recipe, each of whose steps goes over the columns in turn, with the same random numbers.

    A recipe that is for masks alone runs as it is written, but never blends.
    """

    def __init__(self, paths: Sequence[Path], function: Any, kinds: Mapping[Path, Kind]) -> None:
        super().__init__(paths, function, kinds)
        self._has_photo = len(paths) > 1 and any(kinds.get(path, PHOTO).name != "mask" for path in paths)
        if self.is_certain:
            _rebuilt(_recipe(function), self._for_a_mask)

    def __call__(self, sample: Any, seeder: Seeder) -> Any:
        paths = [path for path in self._paths if value_at(sample, path) is not None]
        values = [value_at(sample, path) for path in paths]
        masks = list(map(self._is_mask, paths, values))

        def each(step: Any, values: list[Any]) -> list[Any]:
            # The photos come last, since a colour step draws numbers only for them.
            restore, results = seeder.capture(), list(values)
            for place in sorted(range(len(values)), key=lambda place: not masks[place]):
                restore()
                results[place] = (self._for_a_mask(step) if masks[place] else step)(values[place])
            return results

        recipe = _rebuilt(_recipe(self._function), lambda step: partial(each, step))
        return _with_values(sample, paths, recipe(values))

    def _for_a_mask(self, step: Any) -> Callable[[Any], Any]:
        from torchvision.transforms import InterpolationMode

        if _name(step) in _GEOMETRY:
            # The fill of a photo would be a class of its own.
            changes = {"fill": 0} if self._has_photo and hasattr(step, "fill") else {}
            if getattr(step, "interpolation", None) != InterpolationMode.NEAREST_EXACT:
                changes |= {"interpolation": InterpolationMode.NEAREST}
            return partial(_on_planes, altered(step, **changes))
        if not self._has_photo:
            return step  # type: ignore[no-any-return]
        if _name(step) in _TO_TENSOR:
            return lambda mask: (
                image_to_tensor(mask, MASK) if isinstance(mask, Image.Image) else _tensor(mask)
            ).long()
        if _name(step) in _COLOUR:
            return lambda mask: mask
        raise UnalignedError(
            f"The v1 recipe is shared with a mask, and it is not known what its step {type(step).__name__} "
            "would do to the classes. Use `torchvision.transforms.v2`, or give that step to the photo alone, "
            "as in {('image', 'mask'): geometry, 'image': step}."
        )


def _on_planes(step: Any, mask: Any) -> Any:
    """v1 wants an axis of channels."""
    return step(mask[None])[0] if isinstance(mask, torch.Tensor) and mask.ndim == 2 else step(mask)


def check_repeatable(function: Callable[[Any], Any], value: Any, seeder: Seeder) -> None:
    """Refuses a function of several columns that gives two results for the same random numbers."""
    if not isinstance(value, Image.Image | np.ndarray | torch.Tensor):
        return
    restore, results = seeder.capture(), []
    for _ in range(2):
        with suppress(Exception):  # the call that counts meets the same error
            array = np.asarray(function(copy.deepcopy(value)))
            results.append(b"" if array.dtype.hasobject else array.tobytes())
        restore()
    finds = seeder.finds
    if len(set(results)) > 1:
        seeder.search_again()  # it may have made a generator that it keeps, which is seeded from now on
        seeder.search()
        if seeder.finds == finds:
            raise UnalignedError(
                "A function that several columns share draws random numbers that cannot be repeated, as from "
                "a new `np.random.default_rng()`, so each column would be changed differently. Make the "
                "generator once, outside the function; or draw from `random`, `np.random` or `torch`."
            )
