"""torchvision's recipes on a photo and what lies on it, so that masks and boxes stay on their objects."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamkit.mds.annotated import size_of
from streamkit.mds.kinds import PHOTO, UNKNOWN, Kind, has_bands_last
from streamkit.read.stages.aligned import recipes
from streamkit.read.stages.aligned.fused_photo import FusedPhoto
from streamkit.read.stages.aligned.recipes import V2, UnalignedError
from streamkit.read.stages.deliver import leaves_of, map_leaves
from streamkit.read.stages.seeding import Seeder
from streamkit.read.stages.spec import Path, SampleSpec, is_within, value_at, value_or_none, with_value

#: The names that torchvision, COCO and Pascal VOC give to what has a row for each box.
_PER_BOX = {"labels", "annotations", "area", "iscrowd", "difficult", "masks", "keypoints", "scores"}


def aligned_step(paths: Sequence[Path], function: Any, spec: SampleSpec) -> "AlignedStep | None":
    """What runs a recipe that is given masks or boxes. None if each column can go through it by itself."""
    given = {path: field.name for path, field in spec.fields if field.type and is_within(path, paths)}
    kinds = {
        path: spec.kinds[path]
        for path in given
        if spec.kinds.get(path, Kind("none")).name not in ("label", "none")
    }
    steps = list(recipes.steps_in(function))
    if not kinds or not any(map(recipes.is_from, steps)):
        return None
    names, is_whole = {kind.name for kind in kinds.values()}, len(paths) == 1 and paths[0] not in given
    is_v2 = any(recipes.is_from(step, V2) for step in steps)
    if not (is_v2 if is_whole else names - {"photo"}):
        return None
    if "boxes" in names and not is_v2:
        raise UnalignedError(
            "A recipe of torchvision's v1 cannot move boxes. Import its steps from "
            "`torchvision.transforms.v2`."
        )
    others = [path for path in given if path not in spec.kinds and spec.has_rows(path)]
    in_one_call = is_v2 and (is_whole or len(paths) > 1 or "boxes" in names)
    return AlignedStep(paths, function, kinds, others, spec, in_one_call)


@dataclass
class _SampleInRecipe:
    """A sample on its way through a recipe, whose steps see only its values at `paths`."""

    sample: Any
    paths: Sequence[Path]
    seeder: Seeder

    def take(self) -> Any:
        values = tuple(value_at(self.sample, path) for path in self.paths)
        return values if len(values) > 1 else values[0]

    def put(self, values: Any) -> None:
        for path, value in zip(self.paths, values if len(self.paths) > 1 else [values], strict=True):
            self.sample = with_value(self.sample, path, value)


class AlignedStep:
    """A recipe for the columns at `paths`. `kinds` has the photos, masks and boxes among them.

    v2 gets them `in_one_call`, as `tv_tensors`. Any other step goes over them in turn, with the same draws.
    `others` are the arrays of no kind, which move with the photo if they have its size.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        function: Any,
        kinds: Mapping[Path, Kind],
        others: Sequence[Path],
        spec: SampleSpec,
        in_one_call: bool,
    ) -> None:
        self._paths, self._function, self._kinds, self._others = paths, function, kinds, others
        self._in_one_call = in_one_call
        #: Otherwise it is needed only for a palette image in a column of unknown kind.
        self.is_certain = paths == [()] or any(kind.name in ("mask", "boxes") for kind in kinds.values())
        self._has_photo = len(paths) > 1 and any(kinds.get(path, PHOTO).name != "mask" for path in paths)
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
        named = [path for path, _ in spec.fields if path and path[-1] in _PER_BOX]
        beside = [path for path in labels + named if any(path[:-1] == boxes[:-1] for boxes in self._photos)]
        #: The columns that may have a row for each box.
        self.per_box = [path for path in dict.fromkeys([*self._photos, *beside]) if spec.has_rows(path)]
        if self.is_certain and not in_one_call:  # to refuse a step now, and not at the first sample
            recipes.map_steps(function, partial(recipes.for_a_mask, beside_a_photo=self._has_photo))

    def applies_to(self, sample: Any) -> bool:
        """Whether this sample has a mask or boxes among the columns."""
        return self.is_certain or any(
            self._is_mask(path, value_or_none(sample, path)) for path in self._kinds
        )

    def _is_mask(self, path: Path, value: Any) -> bool:
        kind = self._kinds.get(path, PHOTO)
        return kind.name == "mask" or (kind == UNKNOWN and getattr(value, "mode", "") == "P")

    def __call__(self, sample: Any, seeder: Seeder) -> Any:
        values = {path: value_or_none(sample, path) for path in self._kinds}
        values = {path: value for path, value in values.items() if value is not None}
        masks = {path for path, value in values.items() if self._is_mask(path, value)}
        sizes = {size_of(value) for path, value in values.items() if path not in {*masks, *self._photos}}
        photo_size = next(iter(sizes)) if len(sizes) == 1 else None
        for path in masks:
            mask = values[path]
            if photo_size and isinstance(mask, Image.Image) and mask.size != photo_size:
                # One that is stored smaller than its photo would be cropped elsewhere.
                sample = with_value(sample, path, mask.resize(photo_size, Image.Resampling.NEAREST))
        if self._in_one_call:
            sample = self._with_tv_tensors(sample, masks, sizes or {size_of(values[path]) for path in masks})
        current = _SampleInRecipe(
            sample, [path for path in self._paths if value_at(sample, path) is not None], seeder
        )
        if not current.paths:
            return sample
        before = self._rows_like_boxes(sample)
        # The steps reach the values through `current`, so the containers are given nothing to pass on.
        photo = FusedPhoto(
            self._function if self._in_one_call else None, values.keys() - masks - self._photos.keys()
        )
        recipes.map_steps(self._function, lambda step: partial(self._run, step, current, masks, photo))(None)
        sample = photo.finished_in(current.sample)
        parted = {p for p in before - self._rows_like_boxes(sample) if value_or_none(sample, p) is not None}
        if parted:
            raise UnalignedError(
                f"A step of the transform dropped boxes, and not their rows in {min(parted)[-1]!r}. Drop "
                "boxes with torchvision's own v2.SanitizeBoundingBoxes, or leave that out of `columns`."
            )
        return sample

    def _run(self, step: Any, current: _SampleInRecipe, masks: set[Path], photo: FusedPhoto, _: None) -> None:
        """Run one step of the recipe on the sample in `current`."""
        for_the_rest = recipes.keeping_classes(step) if masks else step
        values = photo.paint(step, for_the_rest, current.sample, current.take(), current.seeder)
        if values is not None:
            current.put(values)
            return
        count, current.sample = len(current.paths), photo.finished_in(current.sample)
        if not self._in_one_call or (count > 1 and not recipes.takes(step, count)):
            # The photos come last, since a colour step draws numbers only for them.
            restore = current.seeder.capture()
            for path in sorted(current.paths, key=lambda path: path not in masks):
                restore()
                if path in self._photos and recipes.name_of(step):
                    raise UnalignedError(f"v1's {recipes.name_of(step)} cannot be given boxes. Use v2's.")
                own = recipes.for_a_mask(step, self._has_photo) if path in masks else step
                current.sample = with_value(current.sample, path, own(value_at(current.sample, path)))
        elif recipes.name_of(step) == "SanitizeBoundingBoxes":
            self._sanitize(step, current)
        else:
            # v2 takes only one plain tensor for an image, and `ToTensor` leaves every photo as one.
            for path in self._kinds.keys() - masks - self._photos.keys():
                image = value_or_none(current.sample, path)
                if type(image) is torch.Tensor and recipes.is_from(step, V2):
                    current.sample = with_value(current.sample, path, _tv_tensor("Image", image))
            values = current.take()
            current.put(for_the_rest(*values) if count > 1 else for_the_rest(values))

    def _with_tv_tensors(self, sample: Any, masks: set[Path], sizes: set[Any]) -> Any:
        """The sample with its photos, masks and boxes as the `tv_tensors` that v2 tells apart."""
        from torchvision import tv_tensors

        for path in dict.fromkeys([*self._kinds, *self.per_box, *self._others]):
            value = value_or_none(sample, path)
            is_array = isinstance(value, np.ndarray | torch.Tensor)
            if value is None or isinstance(value, tv_tensors.TVTensor | bytes):
                continue
            if path in self._photos:
                value = self._boxes(value, path, size_of(value_at(sample, self._photos[path] or ())))
            elif path in masks:
                value = map_leaves(value, partial(_tv_tensor, "Mask"))
            elif path in self._kinds:
                # A PIL image stays one: v2 takes it for an image, and `ToTensor` scales no other kind.
                value = _tv_tensor("Image", value) if is_array else value
            elif is_array and value.ndim > 1 and size_of(value) in sizes:
                # One that the tuple names takes every step. In a whole sample it only moves along.
                value = _tv_tensor("Image" if path in self._paths else "Mask", value)
            elif is_array and path in self.per_box:
                value = recipes.as_tensor(value)
            sample = with_value(sample, path, value)
        return sample

    def _boxes(self, value: Any, path: Path, size: tuple[int, int] | None) -> Any:
        from torchvision import tv_tensors

        if size is None:
            raise ValueError("boxes need the size of their photo, which is None or is read as bytes")
        boxes, form = recipes.as_tensor(value), self._kinds[path].detail.upper()
        boxes = boxes if len(boxes) else boxes.reshape(0, 4)
        return tv_tensors.BoundingBoxes(boxes, format=form, canvas_size=size[::-1])

    def _rows_like_boxes(self, sample: Any) -> set[Path]:
        """The columns that have a row for each box."""
        counts = {path: _count(value_or_none(sample, path)) for path in self.per_box}
        boxes = counts.get(next(iter(self._photos), ()))
        return {path for path, count in counts.items() if count == boxes or boxes is None}

    def _sanitize(self, step: Any, current: _SampleInRecipe) -> None:
        """As `SanitizeBoundingBoxes`, which by itself misses most columns, and takes rows from any mask."""
        from torchvision import tv_tensors
        from torchvision.transforms.v2.functional import convert_bounding_box_format, sanitize_bounding_boxes

        leaves, labels = leaves_of(current.take()), ()
        with suppress(ValueError):  # by default it wants a key such as "labels"
            labels = step._labels_getter(current.take())
        boxes = next((leaf for leaf in leaves if isinstance(leaf, tv_tensors.BoundingBoxes)), None)
        if boxes is None:
            raise ValueError("SanitizeBoundingBoxes is given no boxes")
        rows = [boxes, *(labels if isinstance(labels, tuple | list) else [labels])]
        pictures = {id(value_or_none(current.sample, path)) for path in self._kinds.keys() - {*self.per_box}}
        masks = [leaf for leaf in leaves if isinstance(leaf, tv_tensors.Mask) and id(leaf) not in pictures]
        rows += [mask for mask in masks if mask.ndim > 2 and len(mask) == len(boxes)]
        columns = {path: value_or_none(current.sample, path) for path in self.per_box}
        columns = {path: value for path, value in columns.items() if _count(value) == len(boxes)}
        if boxes.is_floating_point() and boxes.shape[1] == 4:
            # In floats, x + width may pass the photo's edge by a hair, which would drop a sound box.
            corners = convert_bounding_box_format(boxes, new_format="XYXY")
            boxes = tv_tensors.wrap(corners.round(decimals=2), like=corners)
        _, valid = sanitize_bounding_boxes(boxes, min_size=step.min_size, min_area=step.min_area)

        def kept(value: Any) -> Any:
            if isinstance(value, list):
                return _kept_objects(value, iter(valid.tolist()))
            is_subclass = isinstance(value, tv_tensors.TVTensor)
            return tv_tensors.wrap(value[valid], like=value) if is_subclass else value[valid.numpy()]

        ids = {id(value) for value in rows if hasattr(value, "shape")}
        current.put(map_leaves(current.take(), lambda leaf: kept(leaf) if id(leaf) in ids else leaf))
        for path, value in columns.items():
            current.sample = with_value(current.sample, path, kept(value))


def _tv_tensor(name: str, value: Any) -> Any:
    """An `Image` or a `Mask`, with its bands first. A mask of one band that was a file has no axis for it."""
    from torchvision import tv_tensors

    tensor = recipes.as_tensor(value)
    if isinstance(value, Image.Image):
        tensor = tensor.squeeze(0)
    elif has_bands_last(tuple(tensor.shape)):
        tensor = tensor.permute(2, 0, 1)
    return getattr(tv_tensors, name)(tensor)


def _has_box(item: Any) -> bool:
    return not isinstance(item, Mapping) or bool(item.get("bbox"))


def _count(rows: Any) -> int | None:
    """How many boxes a column has rows for, or None if it has no rows.

    COCO's annotations may have no box, or one for each of their panoptic segments.
    """
    if not isinstance(rows, list):
        return len(rows) if getattr(rows, "ndim", 0) else None
    segments = (item.get("segments_info", [item]) if isinstance(item, Mapping) else [item] for item in rows)
    return sum(_has_box(segment) for own in segments for segment in own or ())


def _kept_objects(items: list[Any], valid: Iterator[bool]) -> list[Any]:
    """The items whose boxes are `valid`, and those that have no box."""
    kept = []
    for item in items:
        if isinstance(item, Mapping) and "segments_info" in item:
            kept.append({**item, "segments_info": _kept_objects(item["segments_info"] or [], valid)})
        elif not _has_box(item) or next(valid):
            kept.append(item)
    return kept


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
