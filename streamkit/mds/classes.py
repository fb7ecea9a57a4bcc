"""The one numbering of classes, which splits, appends and mixes keep to by renumbering what comes later."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from streamkit.errors import ConfigError
from streamkit.mds.codecs.arrays import is_tensor, to_tensor
from streamkit.mds.columns import JsonValue
from streamkit.media.files import ImageFile, image_or_array, lossless

#: The names in the order of their numbers, from 0; or by number, where a source such as COCO chose those.
Classes = list[str] | dict[Any, str]
#: The new number of each class whose number changes.
Renumbering = Mapping[int, int]


def parse_classes(classes: Any) -> Classes:
    """Check and normalise the argument `classes`, or an index's note, where numbers are text."""
    if isinstance(classes, Mapping):
        return {int(n) if str(n).removeprefix("-").isdecimal() else n: str(classes[n]) for n in classes}
    if isinstance(classes, str | set) or not (classes is None or hasattr(classes, "__len__")):
        raise ConfigError(f"classes={classes!r:.60} is not understood. Give a list, as in ['cat', 'dog'].")
    return [] if classes is None else list(map(str, classes))


def by_number(classes: Classes) -> dict[Any, str]:
    """Each class's name by its number."""
    return dict(classes) if isinstance(classes, dict) else dict(enumerate(classes))


def joined(known: Classes, new: Classes) -> tuple[Classes, Renumbering]:
    """The classes of both, where the `known` keep their numbers; and what becomes of the `new` numbers."""
    if not known or not new:
        return known or new, {}
    names, are_lists = by_number(known), isinstance(known, list) and isinstance(new, list)
    differing = {number: name for number, name in by_number(new).items() if names.get(number) != name}
    # Two classes may have one name, as ImageNet's cranes do. They are paired in their order.
    unpaired, agreed = defaultdict[str, list[Any]](list), by_number(new).keys() - differing.keys()
    for number, name in names.items():
        if number not in agreed:
            unpaired[name].append(number)
    in_use = list(names) if are_lists else [*names, *differing]
    last = max((number for number in in_use if type(number) is int), default=0)
    renumbering = {}
    for number, name in differing.items():
        if unpaired[name]:
            target = unpaired[name].pop(0)
        elif are_lists or number in names:
            target = last = last + 1
        else:
            target = number
        names[target] = name
        if target != number:
            renumbering[number] = target
    return list(names.values()) if are_lists else names, renumbering


def renumbered(value: Any, renumbering: Renumbering) -> Any:
    """Labels, a mask of classes or COCO's annotations, with new numbers. Others, such as -1, stay."""
    if isinstance(value, JsonValue):
        return JsonValue(renumbered(value.value, renumbering))
    if isinstance(value, list | tuple):
        return type(value)(renumbered(item, renumbering) for item in value)
    if isinstance(value, Mapping):
        labelled = value.keys() & {"category_id", "segments_info"}
        return {**value, **{name: renumbered(value[name], renumbering) for name in labelled}}
    if isinstance(value, ImageFile | bytes):
        data = value if isinstance(value, bytes) else value.data
        return type(value)(lossless(renumbered(image_or_array(data, turn=True), renumbering)))
    if isinstance(value, Image.Image):
        return _renumbered_mask(value, renumbering)
    if is_tensor(value):
        return to_tensor(renumbered(value.numpy(force=True), renumbering))
    if isinstance(value, np.ndarray | np.number):
        numbers, places = np.unique(value, return_inverse=True)
        # numpy raises if the type cannot hold a new number.
        table = np.array([renumbering.get(number, number) for number in numbers.tolist()], value.dtype)
        values = table[places.ravel()].reshape(value.shape)
        return values if isinstance(value, np.ndarray) else values[()]
    return type(value)(renumbering[value]) if value in renumbering else value


def _renumbered_mask(mask: Image.Image, renumbering: Renumbering) -> Image.Image:
    if len(mask.getbands()) > 1:  # its colours name the classes, whatever their numbers
        return mask
    result = Image.fromarray(
        renumbered(np.asarray(mask.convert("L") if mask.mode == "1" else mask), renumbering)
    )
    if palette := mask.getpalette():
        result.putpalette(palette)
    return result
