"""COCO JSON: an image, its boxes, and all else that is said about it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streamkit.errors import ConfigError
from streamkit.mds.columns import JsonValue
from streamkit.media.outlines import box_around
from streamkit.quoting import flag
from streamkit.sources.accounting import check_left_out_tables
from streamkit.sources.base import Source
from streamkit.sources.detection.boxes import BOX_KINDS, RAGGED, BoxReader, plain_id
from streamkit.sources.documents.document import Document
from streamkit.sources.documents.paths import WrittenPath
from streamkit.sources.documents.records import Record, add_records
from streamkit.sources.files.listed import ListedSource
from streamkit.sources.files.listing import Listing
from streamkit.sources.files.names import base_name, common_folder, extension
from streamkit.sources.request import MOST_DOCUMENTS, SourceRequest

_SURELY_COCO = re.compile(r"\.coco\.json$|panoptic[^/]*\.json$")
_MASK_FOLDER = re.compile(r"pan|mask|seg|label|ann|gt", re.I)


def open_coco(request: SourceRequest) -> Source | None:
    """The source for the COCO files that the user gave or that lie among the images. None without any."""
    listing, parsed = request.listing, {}
    surely = request.documents(n for n in listing.search(rb"\.json") if _SURELY_COCO.search(listing[n]))
    for document in request.chosen or request.spare_documents or surely[:MOST_DOCUMENTS]:
        if request.option or (extension(document.name) == "json" and _looks_like_coco(document)):
            coco = _parse(document)
            if coco:
                parsed[document] = coco
            elif request.option:
                raise ConfigError(
                    f"{document.url} is not a COCO file: it has no list of `images`. Nor is it a list of "
                    "records. Name another."
                )
    if not parsed:
        return None
    source = CocoSource(request, parsed)
    check_left_out_tables(
        request, flag("--coco", min(one.name for one in parsed) if len(parsed) == 1 else "*.json")
    )
    return source


def _looks_like_coco(document: Document) -> bool:
    """Whether a file has COCO's words. It is not parsed, so that a damaged one is refused and not ignored."""
    return not document.format and not document.words().isdisjoint(("images", "annotations", "licenses"))


class CocoSource(ListedSource):
    """The images of one COCO file, or of one for each split."""

    kinds, ragged = BOX_KINDS, RAGGED

    def __init__(self, request: SourceRequest, parsed: Mapping[Document, dict[str, Any]]) -> None:
        listing = request.listing
        super().__init__(request, BoxReader(listing.store, request.raw), ["image", "mask"])
        records = {
            document.name: list(_records(coco, document, listing)) for document, coco in parsed.items()
        }
        self.description = f"COCO annotations in {', '.join(records)}"
        add_records(self, request, records, "--coco")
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


def _parse(document: Document) -> dict[str, Any] | None:
    """A COCO file's content, with its three lists checked. None for JSON of another kind."""
    try:
        coco = json.loads(document.text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConfigError(
            f"{document.url} is not valid JSON: {error}. Mend it, or export it again."
        ) from None
    if not isinstance(coco, dict) or not isinstance(coco.get("images"), list):
        return None
    for part in ("images", "annotations", "categories"):
        records = coco[part] = coco.get(part) or []
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            raise ConfigError(f"`{part}` in {document.url} is not a list of objects. Export it again.")
    return coco


def _records(coco: dict[str, Any], document: Document, listing: Listing) -> Iterator[Record]:
    """A record for each image in a COCO file, and a faulty one for each annotation without an image."""
    url = document.url
    by_image: dict[str, list[dict[str, Any]]] = {plain_id(image.get("id")): [] for image in coco["images"]}
    if len(by_image) < len(coco["images"]):
        raise ConfigError(f"Some images in {url} share an id, or have none. Give each its own.")
    for annotation in coco["annotations"]:
        owner = plain_id(annotation.get("image_id"))
        if owner in by_image:
            by_image[owner].append(annotation)
        else:
            which = f"Annotation {annotation.get('id')} in {url}"
            yield Record(which, owner, {}, {}, f"it is of the unlisted image {owner}")
    panoptic = {base_name(name) for name in map(_mask_name, coco["annotations"]) if name}
    # Masks may have their images' names, so each is kept out of the other's folders.
    of_masks, of_images = _masks_and_others(document.name, listing, panoptic) if panoptic else ((), ())
    for image in coco["images"]:
        path = str(image.get("file_name") or image.get("coco_url") or "")  # LVIS has only the URL
        annotations = by_image[plain_id(image.get("id"))]
        paths = {"image": WrittenPath(path, document.name, avoid=of_masks)}
        masks = set(filter(None, map(_mask_name, annotations)))
        record = Record(f"Image {image.get('id')} of {url}", path, paths, {})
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
            mask = WrittenPath(masks.pop(), document.name, avoid=of_images)
            yield record._replace(paths=paths | {"mask": mask}, fields=fields)
        else:
            yield record._replace(fields=fields | ({"mask": None} if panoptic else {}))


def _masks_and_others(
    document: str, listing: Listing, mask_names: set[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of the folders with files named as the masks are, those that hold masks and those that do not."""
    folders = {name.rpartition("/")[0] + "/" for name in listing if base_name(name) in mask_names}
    own, around = f"{document.rpartition('.')[0]}/", common_folder(list(folders))
    masks = {folder for folder in folders if _MASK_FOLDER.search(folder.removeprefix(around))}
    if own in folders or not masks or masks == folders:
        return (own,), ()
    return tuple(masks), tuple(folders - masks - {around})


def _mask_name(annotation: dict[str, Any]) -> str:
    return str(annotation.get("file_name") or "") if "segments_info" in annotation else ""


def _segments(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    """The objects in an annotation: one for each segment of a panoptic one, and otherwise itself."""
    segments = annotation.get("segments_info", [annotation]) or []
    if not isinstance(segments, list) or not all(isinstance(segment, dict) for segment in segments):
        raise ValueError("its segments_info is not a list of objects")
    return segments


def _boxes(annotations: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """The annotations' boxes and labels as arrays. Raises ValueError, naming the annotation at fault."""
    boxes, labels = [], []
    for annotation in annotations:
        box, outline = annotation.get("bbox"), annotation.get("segmentation")
        if not box and not (outline and "category_id" in annotation):
            continue  # a caption, or a label for the whole image
        try:
            box = box_around(outline) if outline and not any(box or ()) else box
            if not isinstance(box, list) or len(box) != 4 or not all(abs(float(n)) < 1e38 for n in box):
                raise ValueError
            boxes.append([float(number) for number in box])
            labels.append(np.int64(int(plain_id(annotation.get("category_id")))))
        except (ValueError, TypeError, OverflowError, LookupError):
            raise ValueError(
                f"annotation {annotation.get('id')} has the bbox {box!r:.60} and the category_id "
                f"{annotation.get('category_id')!r:.30}, where four numbers (or an outline) and a whole "
                "number are needed"
            ) from None
    return np.array(boxes, np.float32).reshape(-1, 4), np.array(labels, np.int64)
