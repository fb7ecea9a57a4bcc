"""COCO JSON: an image, its boxes, and all else that is said about it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from streamkit.errors import ConfigError
from streamkit.mds.columns import JsonValue
from streamkit.sources.base import Source
from streamkit.sources.detect import BY_ANNOTATIONS, register
from streamkit.sources.detection.boxes import BoxReader, BoxSource, plain_id
from streamkit.sources.documents.lookalikes import PathColumn
from streamkit.sources.documents.records import AnnotatedSource, NotAnnotations, Record, parse_documents
from streamkit.sources.files.names import common_folder
from streamkit.sources.files.text import document_text
from streamkit.sources.files.values import json_fault
from streamkit.sources.request import Document, SourceRequest

_MASK_FOLDER = re.compile(r"pan|mask|seg|label|ann|gt", re.I)


@register("coco", BY_ANNOTATIONS)
def open_coco(request: SourceRequest) -> Source | None:
    parsed = parse_documents(request, ["json"], _parse)
    return CocoSource(request, parsed) if parsed else None


class CocoSource(AnnotatedSource, BoxSource):
    """The images of one COCO file, or of one for each split."""

    description, option = "COCO annotations", "coco"
    path_in_words: ClassVar[Mapping[str, str]] = {"image": "its file_name"}

    def __init__(self, request: SourceRequest, parsed: Mapping[Document, dict[str, Any]]) -> None:
        records = {document: list(_records(coco, document.url)) for document, coco in parsed.items()}
        super().__init__(request, BoxReader(request.listing.store, request.raw), records)
        classes: dict[str, str] = {}
        for document, coco in parsed.items():
            for category in coco["categories"]:
                number, name = plain_id(category.get("id")), str(category.get("name"))
                if classes.setdefault(number, name) != name:
                    raise ConfigError(
                        f"Category {number} is {name!r} in {document.url}, but also {classes[number]!r}. "
                        "Give each category one id everywhere."
                    )
        self.metadata = {"classes": classes}

    def _path_columns(
        self, document: Document, records: Sequence[Record], bare: bool
    ) -> dict[str, PathColumn]:
        columns = super()._path_columns(document, records, bare)
        if "mask" in columns:  # which may have their images' names
            names = {path.rpartition("/")[2] for path in columns["mask"].written}
            places = (name.rpartition("/") for name in self.listing)
            folders = {f"{folder}/" for folder, _, base in places if base in names}
            columns["image"].avoid, columns["mask"].avoid = _masks_and_others(document.name, folders)
        return columns


def _parse(document: Document) -> dict[str, Any]:
    try:
        coco = json.loads(document_text(document.data, document.url))
    except (json.JSONDecodeError, RecursionError) as error:
        kind = (
            ConfigError if re.search(rb'"(images|annotations|licenses)"', document.data) else NotAnnotations
        )
        fault = json_fault(error)
        raise kind(f"{document.url} is not valid JSON: {fault}. Mend it, or export it again.") from None
    if not isinstance(coco, dict) or not isinstance(coco.get("images"), list):
        raise NotAnnotations(f"{document.url} is not a COCO file: it has no list of `images`. Name another.")
    for part in ("images", "annotations", "categories"):
        records = coco[part] = coco.get(part) or []
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            raise ConfigError(f"`{part}` in {document.url} is not a list of objects. Export it again.")
    return coco


def _records(coco: dict[str, Any], url: str) -> Iterator[Record]:
    by_image: dict[str, list[dict[str, Any]]] = {plain_id(image.get("id")): [] for image in coco["images"]}
    if len(by_image) < len(coco["images"]):
        raise ConfigError(f"Some images in {url} share an id, or have none. Give each its own.")
    for annotation in coco["annotations"]:
        if (owner := plain_id(annotation.get("image_id"))) in by_image:
            by_image[owner].append(annotation)
        else:
            which = f"Annotation {annotation.get('id')} in {url}"
            yield Record(which, owner, {}, {}, f"it is of the unlisted image {owner}")
    panoptic = any(map(_mask_name, coco["annotations"]))
    for image in coco["images"]:
        path, annotations = str(image.get("file_name") or ""), by_image[plain_id(image.get("id"))]
        masks = set(filter(None, map(_mask_name, annotations)))
        record = Record(f"Image {image.get('id')} of {url}, {path}", path, {"image": path}, {})
        try:
            if len(masks) > 1:
                raise ValueError("its annotations name several masks, where a panoptic file has one")
            boxes, labels = _boxes([part for one in annotations for part in _segments(one)])
        except ValueError as error:
            yield record._replace(fault=str(error))
            continue
        fields = {
            "boxes": boxes,
            "labels": labels,
            "annotations": JsonValue(annotations),
            "info": JsonValue(image),
        }
        if masks:
            yield record._replace(paths={"image": path, "mask": masks.pop()}, fields=fields)
        else:
            yield record._replace(fields=fields | ({"mask": None} if panoptic else {}))


def _masks_and_others(document: str, folders: set[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of the folders with files named as the masks are, those that hold masks and those that do not."""
    own, around = f"{document.rpartition('.')[0]}/", common_folder(list(folders))
    masks = {folder for folder in folders if _MASK_FOLDER.search(folder.removeprefix(around))}
    if own in folders or not masks or masks == folders:
        return (own,), ()
    return tuple(masks), tuple(folders - masks - {around})


def _mask_name(annotation: dict[str, Any]) -> str:
    return str(annotation.get("file_name") or "") if "segments_info" in annotation else ""


def _segments(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    """A panoptic annotation has a segment for each object; any other is of one object."""
    segments = annotation.get("segments_info", [annotation]) or []
    if not isinstance(segments, list) or not all(isinstance(segment, dict) for segment in segments):
        raise ValueError("its segments_info is not a list of objects")
    return segments


def _boxes(annotations: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Raises ValueError, naming the annotation."""
    boxes, labels = [], []
    for annotation in annotations:
        if (box := annotation.get("bbox")) in (None, []):  # captions have none
            continue
        try:
            if not isinstance(box, list) or len(box) != 4 or not all(abs(float(n)) < 1e38 for n in box):
                raise ValueError
            boxes.append([float(number) for number in box])
            labels.append(np.int64(int(plain_id(annotation.get("category_id")))))
        except (ValueError, TypeError, OverflowError):
            raise ValueError(
                f"annotation {annotation.get('id')} has the bbox {box!r:.60} and the category_id "
                f"{annotation.get('category_id')!r:.30}, where four numbers and a whole number are needed"
            ) from None
    return np.array(boxes, np.float32).reshape(-1, 4), np.array(labels, np.int64)
