"""Pascal VOC: an XML file for each image, with masks and lists of splits where there are any."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.columns import JsonValue
from streamkit.mds.kinds import CLASS_MASK
from streamkit.media.orientation import upright_size
from streamkit.media.pixels import open_image
from streamkit.sources.base import Skip, Source
from streamkit.sources.detection.boxes import BOX_KINDS, RAGGED, BoxReader, box_columns
from streamkit.sources.detection.voc_folders import (
    VocFiles,
    choose_splits,
    folder_splits,
    group_voc,
    image_sets,
)
from streamkit.sources.detection.voc_xml import VocFile, looks_like_voc, parse_voc
from streamkit.sources.documents.splits import FOLDER_NAME
from streamkit.sources.files.fetch import read_all
from streamkit.sources.files.listed import ListedSource
from streamkit.sources.files.listing import where
from streamkit.sources.files.names import (
    base_name,
    common_folder,
    extension,
    folder_of,
    natural,
    printable,
    split_in,
    stem_of,
)
from streamkit.sources.files.source import FileSample
from streamkit.sources.files.values import IMAGES
from streamkit.sources.folders.columns import optional_flags
from streamkit.sources.request import SourceRequest

#: In the order of their numbers in the challenge's masks, from 1.
CHALLENGE_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_CHALLENGE = re.compile(r"VOC20(?:0[7-9]|1[0-2])")
_CLASS_LIST = re.compile(r"(?:^|/)(?:labelmap|class_names)\.txt$", re.IGNORECASE)
_FILES_TRIED = 8


def open_voc(request: SourceRequest) -> Source | None:
    """The source for images with Pascal VOC's folders or XML files. None for any other files."""
    listing = request.listing
    xmls = listing.with_extension("xml")
    is_voc = listing.has(b"ImageSets/") and listing.has(b"SegmentationClass/")
    if not is_voc:
        tried = read_all(listing, xmls[:: len(xmls) // _FILES_TRIED + 1])
        is_voc = any(isinstance(data, bytes) and looks_like_voc(data) for _, data in tried)
    images = listing.with_extension(*IMAGES) if is_voc else []
    return VocSource(request, images, xmls) if images else None


class VocReader(BoxReader):
    """Numbers the classes, which the XML files know by name."""

    def annotate(self, sample: FileSample, built: dict[str, Any], image: bytes) -> dict[str, Any]:
        if built.get("annotations") is None:
            return built
        objects = [one | {"category_id": self.classes[one["name"]]} for one in built.pop("annotations").value]
        difficult = np.array([one["difficult"] for one in objects], bool)
        info = built.pop("info").value
        if {info.get("width"), info.get("height")} & {0, ""}:  # labelling tools write 0 for a size they lack
            info = info | dict(zip(("width", "height"), upright_size(open_image(image)), strict=True))
        return built | box_columns(objects, info) | {"difficult": difficult}


class VocSource(ListedSource):
    """The images of one or more VOC folders, or of any folders with such XML files."""

    description = "Pascal VOC annotations"
    kinds, ragged = BOX_KINDS, (*RAGGED, "difficult")

    def __init__(self, request: SourceRequest, images: Sequence[int], xmls: Sequence[int]) -> None:
        listing = request.listing
        self._top = common_folder(list(listing))
        self._groups = group_voc(listing, images, xmls, self._top)
        self._masks = sorted({column for group in self._groups.values() for column in group.masks})
        super().__init__(request, VocReader(listing.store, request.raw), ["annotations", *self._masks])
        self.optional = self._masks  # the challenge has masks for one image in six
        self._keeps_bare = "annotations" in request.optional
        self._parsed = dict(self._parse(xmls, request.progress))
        self._faults = self._match_by_filename()
        for split, groups in (self._listed_splits(request) or self._folder_splits()).items():
            self._add_split(split, groups)
        classes = self._own_classes(request)
        self.finish()
        files = [file for n, file in self._parsed.items() if n in self.used and isinstance(file, VocFile)]
        names = {one["name"] for file in files for one in file.objects}
        origins = (listing.url, listing[images[0]], *(str(file.info.get("folder")) for file in files[:1]))
        usual = names <= set(CHALLENGE_CLASSES) and any(map(_CHALLENGE.search, origins))
        # From 1, since detectors and masks keep 0 for the background.
        classes = classes or dict(enumerate(CHALLENGE_CLASSES if usual else (), 1))
        if classes:  # which are then known to be those of the masks
            self.kinds = {**self.kinds, "mask": CLASS_MASK}
        unlisted = sorted(names - set(classes.values()), key=natural)
        classes |= enumerate(unlisted, max(classes, default=0) + 1)
        self.metadata = {"classes": {str(number): name for number, name in classes.items()}}
        self.reader.classes = {name: number for number, name in classes.items()}

    def _where(self, number: int) -> str:
        return printable(where(self.listing.store, self.listing.file(number)))

    def _parse(self, xmls: Sequence[int], progress: bool) -> Iterator[tuple[int, VocFile | str | None]]:
        """Each file's content, or what is wrong with it."""
        for number, data in read_all(self.listing, xmls, progress):
            try:
                yield number, str(data).rstrip(".") if isinstance(data, SampleError) else parse_voc(data)
            except ValueError as error:
                yield number, str(error)

    def _match_by_filename(self) -> dict[int, str]:
        """Pair each XML file that has no image of its stem with the one it names. Returns the faults.

        Where many name another image than their own, the files were renamed in pairs, and stems decide.
        """
        faults, stale = {}, {}
        for (folders, stem), group in list(self._groups.items()):
            group.xmls = [n for n in group.xmls if group.photos or self._parsed[n] is not None]
            file = self._parsed[group.xmls[0]] if len(group.xmls) == 1 else None
            if not isinstance(file, VocFile):
                continue
            written = file.info["file_name"].replace("\\", "/").rpartition("/")[2]
            named = stem_of(written) if extension(written) in IMAGES else written
            other = self._groups.get((folders, named))
            if group.photos and extension(written) in IMAGES and named.casefold() != stem.casefold():
                stale[group.xmls[0]] = (
                    f"it names the image {written}, but has the name of {self.listing[group.photos[0]]}"
                )
            elif not group.photos and other and other.photos and not other.xmls:
                other.xmls, group.xmls = group.xmls, []
            elif not group.photos:
                faults[group.xmls[0]] = f"its image, {written or stem}, is missing"
        if len(stale) <= max(1, len(self._parsed) // 100):
            return faults | stale
        self.notes.append(
            f"{len(stale):,} XML files, such as {self.listing[min(stale)]}, have another <filename> than the "
            "image that shares their name. That image is taken."
        )
        return faults

    def _listed_splits(self, request: SourceRequest) -> dict[str, list[VocFiles]]:
        """The splits that `ImageSets` gives. Those of several years are joined."""
        listing, splits = self.listing, defaultdict[str, list[VocFiles]](list)
        by_stem = defaultdict[str, list[VocFiles]](list)
        for (_, stem), group in self._groups.items():
            by_stem[stem] += [] if group.is_empty else [group]
        for root, tasks in image_sets({n: listing[n] for n in listing.with_extension("txt")}).items():
            numbers = [number for lists in tasks.values() for number in lists.values()]
            texts = {one.name: one.text for one in request.documents(numbers)}
            ids = {
                task: {name: _ids(texts[listing[n]], by_stem) for name, n in lists.items()}
                for task, lists in tasks.items()
            }
            self.used.update(numbers)
            for split, (task, name) in choose_splits(ids).items():
                number = tasks[task][name]
                if split and not FOLDER_NAME.fullmatch(split):
                    raise ConfigError(f"{self._where(number)} cannot name a split. Rename or remove it.")
                self.notes.append(f"{split or 'In all'}: the images in {listing[number]}.")
                for stem in sorted(ids[task][name], key=natural):
                    found = [one for one in by_stem.get(stem, ()) if listing[one.first].startswith(root)]
                    if len(found) == 1:
                        splits[split] += found
                    else:
                        cause = f"there are {len(found)} images of that name" if found else "it is missing"
                        self.refuse(split, Skip(stem, f"{self._where(number)} lists {stem}, but {cause}."))
        return splits

    def _folder_splits(self) -> dict[str, list[VocFiles]]:
        groups = [group for _, group in sorted(self._groups.items()) if not group.is_empty]
        folders = [folder_of(self.listing[group.first]) for group in groups]
        names, splits = folder_splits(folders), defaultdict[str, list[VocFiles]](list)
        for folder, group in zip(folders, groups, strict=True):
            splits[names[folder]].append(group)
        return splits

    def _add_split(self, split: str, groups: Sequence[VocFiles]) -> None:
        """Add a split's samples, and refuse those that are at fault."""
        annotated = sum(bool(group.xmls) for group in groups)
        # The challenge withholds its test annotations, but for those of a few people's poses.
        withheld = not self._parsed or (split_in(split).startswith("test") and 2 * annotated < len(groups))
        if withheld:
            self.notes.append(f"Most images{split and ' of '}{split} lack XML files, and so their boxes.")
        for group in groups:
            numbers = [*group.xmls, *group.photos, *group.masks.values()]
            key = self.listing[group.first]
            fault = self._fault(group, withheld)
            if fault:
                self.refuse(split, Skip(printable(key), f"{self._where(numbers[0])}: {fault}."), numbers)
                continue
            fields: dict[str, Any] = {column: None for column in self._masks if column not in group.masks}
            if withheld and not group.xmls:
                fields |= dict.fromkeys((*self.ragged, "annotations", "info") if annotated else ())
            else:
                self.used.update(group.xmls)
                no_boxes = VocFile({"file_name": stem_of(key)}, [])
                file = self._parsed[group.xmls[0]] if group.xmls else no_boxes
                assert isinstance(file, VocFile)
                fields |= {"annotations": JsonValue(file.objects), "info": JsonValue(file.info)}
            self.add(split, key, {"image": group.photos[0], **group.masks}, fields)

    def unusual(self, indices: np.ndarray) -> Iterator[int]:
        yield from super().unusual(indices)
        yield from islice((i for i in map(int, indices) if self.sample(i).fields.get("annotations")), 1)

    def _fault(self, group: VocFiles, withheld: bool) -> str | None:
        """What keeps these files from being a sample, if anything. `withheld` excuses a missing XML file."""
        for rivals in (group.photos, group.xmls):
            if len(rivals) > 1:
                return (
                    f"{' and '.join(self.listing[n] for n in rivals[:2])} would be one sample's. Remove one"
                )
        if not group.xmls:
            offer = f"To keep such images, with no boxes, add {optional_flags(['annotations'])}"
            return None if withheld or self._keeps_bare else f"it has no XML file. {offer}"
        file = self._parsed[group.xmls[0]]
        if isinstance(file, VocFile):
            return self._faults.get(group.xmls[0])
        return file or "it is not a Pascal VOC <annotation>"

    def _own_classes(self, request: SourceRequest) -> dict[int, str]:
        """The list that CVAT or labelme exports, in the order of the numbers in the masks."""
        lists = [n for n in self.listing.with_extension("txt") if _CLASS_LIST.search(self.listing[n])]
        self.used.update(lists)
        found = set()
        for document in request.documents(lists):
            lines = [line.strip() for line in document.text.split("\n")]
            # CVAT's lines are name:colour:parts:actions.
            names = (re.sub(r":[\d, ]*:.*", "", line) for line in lines if line and not line.startswith("#"))
            found.add(tuple(name for name in names if name != "__ignore__"))
        if len(found) > 1:
            raise ConfigError(
                f"{', '.join(self.listing[n] for n in lists)} in {self.listing.url} list different classes. "
                "Upload their folders one at a time, with --append."
            )
        listed = found.pop() if found else ()
        has_background = "mask" in self._masks or "background" in "".join(listed[:1]).lower()
        return dict(enumerate(listed, 0 if has_background else 1))


def _ids(text: str, stems: Mapping[str, Any]) -> set[str]:
    """The stems in a list of `ImageSets`. A line has a stem or a path, and sometimes a number."""
    ids = set()
    for line in filter(None, map(str.strip, text.split("\n"))):
        name = (line if line in stems else re.sub(r"(?:\s+-?\d+)+$", "", line)).replace("\\", "/")
        name = base_name(name)
        ids.add(stem_of(name) if name not in stems and extension(name) in (*IMAGES, "xml") else name)
    return ids
