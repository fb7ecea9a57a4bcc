"""One Pascal VOC XML file, as the records that a COCO file would have."""

import math
import re
import unicodedata
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

_WHOLE = re.compile(r"0|-?[1-9]\d{0,14}")
_FLAGS = {"0": False, "false": False, "": False, "unspecified": False, "1": True, "true": True}


class VocFile(NamedTuple):
    """What is said of the image itself, and of each object in it."""

    info: dict[str, Any]
    objects: list[dict[str, Any]]


def looks_like_voc(data: bytes) -> bool:
    """Whether a file has VOC's tags. It is not parsed, so that a damaged one is refused and not ignored."""
    text = data.replace(b"\0", b"")  # UTF-16
    return b"<annotation" in text and re.search(rb"<(?:bndbox|size)>", text) is not None


def parse_voc(data: bytes) -> VocFile | None:
    """The content of a VOC file, or None for XML of another kind.

    Raises ValueError, with words that can follow the file's name.
    """
    try:
        root = fromstring(data.lstrip())
        if root.tag != "annotation":
            return None
        info = _children(root, "object", "size", "filename") | {"file_name": _text(root, "filename")}
        size = root.find("size")
        objects = [_object(one) for one in root.findall("object")]
        return VocFile(info | ({} if size is None else _children(size)), objects)
    except DefusedXmlException:
        raise ValueError("it declares XML entities, which are not expanded; take them out") from None
    except (ParseError, LookupError, RecursionError) as error:
        raise ValueError(f"it is not valid XML ({error})") from None


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _children(element: Element, *but: str) -> dict[str, Any]:
    """Each child's value by its tag; a list of them where a tag comes several times."""
    found: dict[str, list[Any]] = {}
    for child in element:
        if child.tag not in but:
            text = (child.text or "").strip()
            scalar = int(text) if _WHOLE.fullmatch(text) else text
            found.setdefault(child.tag, []).append(_children(child) if len(child) else scalar)
    return {tag: values if len(values) > 1 else values[0] for tag, values in found.items()}


def _numbers(element: Element, name: str, holder: str, *tags: str) -> list[float]:
    """The numbers in these `tags` of the child `holder`. `name` is the object's, for errors."""
    written = [_text(element, f"{holder}/{tag}") for tag in tags]
    try:
        numbers = [float(text.replace(",", ".")) for text in written]
        if all(math.isfinite(number) and abs(number) < 1e9 for number in numbers):
            return numbers
    except ValueError:
        pass
    raise ValueError(f"the <{holder}> of {name!r} has {written!r:.80}, where {', '.join(tags)} are needed")


def _object(element: Element) -> dict[str, Any]:
    """An object or one of its parts. Coordinates take COCO's names and forms, which resizing scales."""
    name = unicodedata.normalize("NFC", _text(element, "name"))
    if not name:
        raise ValueError(f"one <{element.tag}> has no <name>")
    left, top, right, bottom = _numbers(element, name, "bndbox", "xmin", "ymin", "xmax", "ymax")
    if right < left or bottom < top:
        raise ValueError(f"the <bndbox> of {name!r} ends before it starts")
    difficult = _FLAGS.get(_text(element, "difficult").lower())
    if difficult is None:
        raise ValueError(f"<difficult> of {name!r} is {_text(element, 'difficult')!r:.40}, and not 0 or 1")
    width, height = right - left, bottom - top
    record = _children(element, "bndbox", "part", "point", "polygon")
    record |= {"name": name, "difficult": int(difficult), "bbox": [left, top, width, height]}
    record["area"] = width * height
    parts = element.findall("part")
    if parts:
        record["parts"] = list(map(_object, parts))
    if element.find("point") is not None:
        record["point"] = _numbers(element, name, "point", "x", "y")
    polygon = [corner.tag for corner in element.findall("polygon/*")]
    if polygon:  # Roboflow's x1, y1, x2, ...
        record["segmentation"] = [_numbers(element, name, "polygon", *polygon)]
    return record
