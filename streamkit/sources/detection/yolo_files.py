"""YOLO's `data.yaml`, and its label files as the annotations that a COCO file would have."""

from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

import yaml

from streamkit.errors import ConfigError
from streamkit.sources.files.names import split_in

_MOST_CLASSES = 1_000_000
#: Boxes may reach past the image's edge, but a number beyond this is in pixels.
_FARTHEST = 2


class TextLoader(yaml.SafeLoader):  # type: ignore[misc]
    """Leaves every plain value as text, so that the classes `no`, `null` and `007` keep their names."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}


class YoloConfig(NamedTuple):
    """What a `data.yaml` says."""

    root: str
    #: The folders of images, or the files that list them, as they are written.
    splits: dict[str, list[str]]
    classes: dict[int, str]
    #: How many keypoints an object has, and how many numbers each of those.
    keypoints: tuple[int, int] | None


def parse_config(text: str, url: str) -> YoloConfig | None:
    """What a `data.yaml` says. None for YAML of another kind, such as a model's or a training run's."""
    try:
        config = yaml.load(text, TextLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(
            f"{url} is not plain YAML: {' '.join(str(error).split())[:300]}. Mend it."
        ) from None
    if not isinstance(config, dict) or not config.keys() & {"names", "nc"}:
        return None
    splits = {}
    for name, value in config.items():
        if isinstance(name, str) and (name == "minival" or split_in(name) == name.lower() != ""):
            places = value if isinstance(value, list) else [value]
            if not all(isinstance(place, str) for place in places):
                return None
            places = [place for place in places if place not in ("", "null", "~", "None")]
            if places:
                splits[name.lower()] = places
    if not splits:
        return None
    root = config.get("path")
    return YoloConfig(
        root if isinstance(root, str) else "", splits, _classes(config, url), _shape(config, url)
    )


def _classes(config: dict[Any, Any], url: str) -> dict[int, str]:
    """The classes by number, from `names` and `nc`."""
    try:
        count = int(config["nc"]) if config.get("nc") else None
        names = config.get("names") or list(map(str, range(min(count or 0, _MOST_CLASSES))))
        numbered = enumerate(names) if isinstance(names, list) else names.items()
        classes = {int(number): name for number, name in numbered}
        if not classes or not all(isinstance(name, str) for name in classes.values()):
            raise ValueError
    except (ValueError, TypeError, AttributeError):
        raise ConfigError(f"The classes in {url} are not understood. Write `names: [cat, dog]`.") from None
    if count not in (None, len(classes)):
        raise ConfigError(f"{url} has `nc: {count}`, but {len(classes):,} names. Make them agree.")
    return dict(sorted(classes.items()))


def _shape(config: dict[Any, Any], url: str) -> tuple[int, int] | None:
    match config.get("kpt_shape"):
        case None:
            return None
        case [str(count), "2" | "3" as numbers] if count.isdecimal():
            return int(count), int(numbers)
    raise ConfigError(f"`kpt_shape` in {url} is not understood. Write it as [17, 3] or [17, 2].")


def parse_labels(
    text: str, size: tuple[int, int], classes: Collection[int], keypoints: tuple[int, int] | None
) -> list[dict[str, Any]]:
    """An annotation for each line, in the pixels of an image of `size`. Raises ValueError, with the line."""
    annotations = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            words = line.split()
            if words:
                annotations.append(_annotation(words, size, classes, keypoints))
        except ValueError as error:
            raise ValueError(f"line {number} ({line.strip()!r:.60}) {error}") from None
    return annotations


def _annotation(
    words: list[str], size: tuple[int, int], classes: Collection[int], keypoints: tuple[int, int] | None
) -> dict[str, Any]:
    """One line of a label file: a box, a box with keypoints, or a polygon."""
    try:
        label, *numbers = (float(word.rstrip(",").replace(",", ".")) for word in words)
    except ValueError:
        raise ValueError("is not a row of numbers with spaces between them") from None
    if label not in classes:
        raise ValueError(f"has the class {words[0]}, which the YAML file does not name")
    if not all(abs(number) <= _FARTHEST for number in numbers):
        raise ValueError("has coordinates that are not fractions of the image's width and height")
    count, step = keypoints or (0, 2)
    extra: dict[str, Any] = {}
    if len(numbers) == 4 + count * step:
        x, y, width, height = _pixels(numbers[:4], size)
        if min(width, height) < 0:
            raise ValueError("has a negative width or height")
        box = [x - width / 2, y - height / 2, width, height]
        if count:
            points = (numbers[at : at + step] for at in range(4, len(numbers), step))
            extra["keypoints"] = [number for point in points for number in _keypoint(point, size)]
    elif not keypoints and len(numbers) >= 6 and len(numbers) % 2 == 0:
        corners = _pixels(numbers, size)
        xs, ys = corners[::2], corners[1::2]
        box, extra["segmentation"] = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)], [corners]
    else:
        wanted = f"a box and its keypoints have {4 + count * step}"
        wanted = wanted if keypoints else "a box has 4 and a polygon has pairs (keypoints need `kpt_shape`)"
        raise ValueError(f"has {len(numbers)} numbers after the class, where {wanted}")
    return {"category_id": int(label), "bbox": box, "area": box[2] * box[3], **extra}


def _pixels(numbers: list[float], size: tuple[int, int]) -> list[float]:
    return [number * size[place % 2] for place, number in enumerate(numbers)]


def _keypoint(point: list[float], size: tuple[int, int]) -> list[float]:
    """COCO's x, y and visibility. Where there is none, a negative place means that it was not marked."""
    implied = 2.0 if min(point) >= 0 else 0.0
    return [*_pixels(point[:2], size), point[2] if len(point) == 3 else implied]
