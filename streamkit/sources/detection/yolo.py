"""YOLO: a `data.yaml` that names the classes and each split's images, and a label file for each image."""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from streamkit.errors import ConfigError, SampleError
from streamkit.media.orientation import upright_size
from streamkit.media.pixels import open_image
from streamkit.sources.base import Skip, Source, cause_of
from streamkit.sources.detection.boxes import BOX_KINDS, RAGGED, BoxReader, box_columns
from streamkit.sources.detection.yolo_files import YoloConfig, parse_config, parse_labels
from streamkit.sources.documents.document import Document
from streamkit.sources.files.listed import ListedSource
from streamkit.sources.files.listing import where
from streamkit.sources.files.names import (
    bare_name,
    base_name,
    extension,
    folder_of,
    is_documentation,
    printable,
    split_in,
    stem_of,
)
from streamkit.sources.files.source import FileSample
from streamkit.sources.files.values import IMAGES
from streamkit.sources.question import Question
from streamkit.sources.request import MOST_DOCUMENTS, YAML, SourceRequest
from streamkit.units import MB

_USUAL_NAMES = ("data", "dataset")


def open_yolo(request: SourceRequest) -> Source | None:
    """The source for a YOLO dataset, which its YAML file shows. None without such a file."""
    if request.named and extension(request.named[0].name) not in YAML:
        return None
    configs = _find_configs(request)
    if len(configs) > 1:
        raise ConfigError(
            f"{', '.join(document.name for document in configs)} in {request.listing.url} each describe a "
            "YOLO dataset. Give the one that you mean as the source."
        )
    if request.named and not configs:
        raise ConfigError(
            f"{request.named[0].url} is not a YOLO dataset's YAML file, which has "
            "`names` and `train`. Add those, or give a folder as the source."
        )
    return YoloSource(request, *configs.popitem()) if configs else None


def _find_configs(request: SourceRequest) -> dict[Document, YoloConfig]:
    """The YAML file that the user named; or else the datasets' files, with `data.yaml` before any other."""
    listing = request.listing
    small = [number for number in listing.with_extension(*YAML) if listing.sizes[number] <= MB]
    documents = request.named or request.documents(small)
    usual = [document for document in documents if bare_name(document.name).lower() in _USUAL_NAMES]
    if not (documents and (request.named or listing.with_extension(*IMAGES))):
        return {}
    for likely in (usual, documents if len(documents) <= MOST_DOCUMENTS else []):
        found = {}
        for document in likely:
            names_classes = document.words() & {"names", "nc"}
            config = parse_config(document.text, document.url) if names_classes else None
            if config:
                found[document] = config
        if found:
            return found
    if usual and listing.with_extension("txt") and listing.has(b"labels/"):
        raise ConfigError(
            f"{usual[0].url} does not have `names` and `train`, so the label files would be stored as text. "
            "Add those; or, if that is what you want, remove the file."
        )
    return {}


@dataclass
class YoloReader(BoxReader):
    """Makes each label file into boxes, which takes its image's size."""

    ids: Collection[int] = ()
    keypoints: tuple[int, int] | None = None

    def annotate(self, sample: FileSample, built: dict[str, Any], image: bytes) -> dict[str, Any]:
        if "labels" not in built:
            return built
        file = sample.files["image"]
        try:
            # Ultralytics turns an image upright before it looks at the labels.
            width, height = upright_size(open_image(image))
            file = sample.files.get("labels", file)
            annotations = parse_labels(built.pop("labels"), (width, height), self.ids, self.keypoints)
        except (OSError, ValueError) as error:
            raise SampleError(f"{where(self.store, file)} cannot be read: {cause_of(error)}.") from None
        info = {"file_name": base_name(built["key"]), "width": width, "height": height}
        return built | box_columns(annotations, info)


class YoloSource(ListedSource):
    """The images of each split that a YAML file names. One without a label file is a background."""

    kinds, ragged = BOX_KINDS, RAGGED

    def __init__(self, request: SourceRequest, document: Document, config: YoloConfig) -> None:
        listing = request.listing
        raw = [column for column in request.raw if column != "labels"]
        reader = YoloReader(listing.store, raw, ids=frozenset(config.classes), keypoints=config.keypoints)
        super().__init__(request, reader, ["labels"])
        self.description, self.optional = f"YOLO labels with {document.name}", ()
        self.metadata = {"classes": {str(number): name for number, name in config.classes.items()}}
        self._images = {listing[number]: number for number in listing.with_extension(*IMAGES)}
        self._keeps_bare = "labels" in request.optional
        self._names = list(self._images)
        self._texts = {listing[number]: number for number in listing.with_extension("txt")}
        self._labels = {name[:-4].lower(): number for name, number in self._texts.items()}
        self._documents = request.documents
        self._label_folders: dict[str, str] = {}
        absent: list[str] = []
        splits: dict[str, list[str]] = {}
        for split, places in config.splits.items():
            splits[split] = []
            for place in places:
                found = self._find(split, place, config.root, folder_of(document.name))
                if found and len(places) > 1 and extension(place) not in IMAGES:
                    self._check_labelled(split, found, place)
                splits[split] += found or []
                if found is None:
                    absent.append(f"`{split}: {place}`")
        for split, images in splits.items():
            self._add_split(split, list(dict.fromkeys(images)))
        spare = [name for name, number in self._images.items() if number not in self.used]
        # Roboflow names all three splits, whichever of them it exports.
        if absent and (not len(self) or any(self._label_of(name) is not None for name in spare)):
            examples = f" Other images have names such as {spare[0]}." if spare else ""
            raise ConfigError(
                f"{document.url} has {absent[0]}, but there are no such images in {listing.url}.{examples} "
                "Mend the path, or give a folder that holds both the file and the images as the source."
            )
        self.notes += [f"{document.name} has {entry}, but there are no such images." for entry in absent]
        self._refuse_lone_labels({stem_of(name) for name in spare})
        self.finish([document.name])

    def _below(self, folder: str) -> Iterator[str]:
        start = f"{folder}/".removeprefix("./")
        names = map(self._names.__getitem__, range(bisect_left(self._names, start), len(self._names)))
        return takewhile(lambda name: name.startswith(start), names)

    def _find(self, split: str, place: str, root: str, near: str) -> list[str] | None:
        """The images in a folder or in a list; None if that is not there."""
        if extension(place) in IMAGES:
            image = _resolve(place, root, near, self._images.__contains__)
            if image is None:
                self.refuse(split, Skip(place, f"The split {split} lists {place}, but it is missing."))
            return [image] if image else []
        if extension(place) != "txt":
            folder = _resolve(place, root, near, lambda name: any(islice(self._below(name), 1)))
            if folder is None:
                return None
            images = list(self._below(folder))
            self._label_folders |= {folder_of(_label_name(name)): split for name in images}
            return images
        name = _resolve(place, root, near, self._texts.__contains__)
        if name is None:
            return None
        (document,), images = self._documents([self._texts[name]]), []
        self.used.add(self._texts[name])
        for line in filter(None, map(str.strip, document.text.split("\n"))):
            image = _resolve(line, "", folder_of(name), self._images.__contains__)
            if image:
                images.append(image)
            else:
                self.refuse(split, Skip(line, f"{document.url} lists {line}, but it is missing."))
        return images

    def _label_of(self, image: str) -> int | None:
        beside = image.rpartition(".")[0]
        found = (
            self._texts.get(f"{stem}.txt", self._labels.get(stem.lower()))
            for stem in (_label_name(image), beside)
        )
        return next((number for number in found if number is not None), None)

    def _check_labelled(self, split: str, images: Sequence[str], place: str = "") -> None:
        """Raise a `Question` if none of these images has a label file."""
        may_be_bare = self._keeps_bare or split.startswith("test")
        if images and not may_be_bare and all(self._label_of(image) is None for image in images):
            raise Question(
                f"No image of {place or f'the split {split}'} in {self.listing.url} has a label file, such "
                f"as {_label_name(images[0])}.txt. Copy them there.",
                {"If the images are all backgrounds,": "--optional labels"},
            )

    def _add_split(self, split: str, images: Sequence[str]) -> None:
        labels = list(map(self._label_of, images))
        lacking = labels.count(None)
        unlabelled = 0 < lacking == len(images) and not self._keeps_bare
        self._check_labelled(split, images)
        if lacking:
            what = "so the split has no boxes" if unlabelled else "and are backgrounds, with no boxes"
            self.notes.append(f"{lacking:,} of {len(images):,} images in {split} have no label file, {what}.")
        for image, label in zip(images, labels, strict=True):
            files = {"image": self._images[image]} | ({} if label is None else {"labels": label})
            self.add(split, image, files, {"labels": ""} if label is None and not unlabelled else {})

    def _refuse_lone_labels(self, unlisted: Collection[str]) -> None:
        """Refuse label files that no image has taken: their image is lost, or passes for a background."""
        bare = (sample for sample in map(self.sample, range(len(self))) if "labels" not in sample.files)
        backgrounds = {stem_of(sample.key): sample.key for sample in bare}
        for name, number in self._texts.items():
            folder, stem = folder_of(name), stem_of(name)
            if number in self.used or is_documentation(name) or split_in(stem) == stem:
                continue
            if folder in self._label_folders:
                reason = f"{where(self.listing.store, self.listing.file(number))}: its image is missing."
                self.refuse(self._label_folders[folder], Skip(printable(name), printable(reason)), [number])
            elif stem in backgrounds and stem not in unlisted:
                raise ConfigError(
                    f"{backgrounds[stem]} in {self.listing.url} has no label file, though there is {name}. "
                    f"If that is its own, move it to {_label_name(backgrounds[stem])}.txt; if not, remove it."
                )


def _label_name(image: str) -> str:
    """An image's label file, without its extension: the last folder named `images` becomes `labels`."""
    return re.sub(r"(?is)^(.*/|)images/", r"\1labels/", image.rpartition(".")[0])


def _resolve(path: str, root: str, near: str, exists: Callable[[str], bool]) -> str | None:
    """Where a path leads, from the folder `near` or one above it.

    It may be from another machine, so its first folders are dropped in turn, but never one that names its
    split: `val/images` must not pass for `images`.
    """
    path, root = path.replace("\\", "/"), root.replace("\\", "/")
    parts = [
        part for part in posixpath.normpath(posixpath.join(root, path)).split("/") if part not in ("", "..")
    ]
    direct = posixpath.normpath(posixpath.join(near, root, path))
    if exists(direct):
        return direct
    bases = [near[: slash.end()] for slash in re.finditer("/", near)][::-1] + [""]
    ending = split_in("/".join(path.rstrip("/").split("/")[-3:]))
    for tail in ("/".join(parts[start:]) for start in range(len(parts))):
        if ending and not split_in(tail):
            break
        found = next((base + tail for base in bases if exists(base + tail)), None)
        if found:
            return found
    return None
