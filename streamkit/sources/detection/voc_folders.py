"""Which image, XML file and masks are one sample, and which lists in `ImageSets` are splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from streamkit.sources.files.names import folder_of, split_in, split_kind, stem_of

_MASK_FOLDER = re.compile(r"(?i:segmentation\w*|masks?|trimaps?)")
_MASK_COLUMNS = {"segmentationclass": "mask", "masks": "mask", "segmentationobject": "instances"}
# Words in a folder's name that say what kind of file it holds, and not which samples.
_KIND = re.compile(r"(?:jpe?g|png)?(?:images?|imgs?)|annotations?|annots?|anns?|labels?|xmls?|data")
_IMAGE_SET = re.compile(r"(?P<root>(?:.*/)?)ImageSets/(?:(?P<task>[^/]+)/)?(?P<name>[^/]+)\.txt", re.I | re.S)

#: The words in a file's folders that tell samples apart, and its stem.
Place = tuple[tuple[str, ...], str]


@lru_cache(4096)
def _read_folder(folder: str) -> tuple[tuple[str, ...], str]:
    """The words that tell samples apart, and the column if it is a folder of masks."""
    parts = folder.split("/")
    mask = next((part for part in reversed(parts) if _MASK_FOLDER.fullmatch(part)), "")
    words = re.findall(r"[^\W_]+", " ".join(part for part in parts if part != mask).lower())
    return tuple(word for word in words if not _KIND.fullmatch(word)), _MASK_COLUMNS.get(mask.lower(), mask)


def place_of(name: str) -> Place:
    return _read_folder(folder_of(name))[0], stem_of(name)


@dataclass
class VocFiles:
    """The files of one sample, by their numbers. More than one photo or XML file is a fault."""

    photos: list[int] = field(default_factory=list)
    xmls: list[int] = field(default_factory=list)
    masks: dict[str, int] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        """Masks alone make no sample."""
        return not (self.photos or self.xmls)

    @property
    def first(self) -> int:
        """The file that the sample is named after."""
        return (self.photos or self.xmls)[0]


def group_voc(
    names: Sequence[str], images: Sequence[int], xmls: Sequence[int], top: str
) -> dict[Place, VocFiles]:
    """Group images, XML files and masks into samples.

    They belong together if they have one stem in parallel folders below `top`, or in any folders if no other
    file has that stem.
    """
    groups: dict[Place, VocFiles] = defaultdict(VocFiles)
    for number in xmls:
        groups[place_of(names[number].removeprefix(top))].xmls.append(number)
    annotated = {folder_of(names[number]) for number in xmls}  # `mask/` may be a class
    for number in images:
        folder, group = folder_of(names[number]), groups[place_of(names[number].removeprefix(top))]
        _, column = _read_folder(folder.removeprefix(top))
        if column and folder not in annotated:
            group.masks[column] = number
        else:
            group.photos.append(number)
    bare = [place for place, group in groups.items() if group.photos and not group.xmls]
    lone = [place for place, group in groups.items() if group.xmls and not group.photos]
    homes, uses = {place[1]: place for place in bare}, Counter(stem for _, stem in (*bare, *lone))
    for place in lone:
        home = homes.get(place[1])
        if home and uses[place[1]] == 2 and len({_split_of(home), _split_of(place)} - {""}) < 2:
            moved = groups.pop(place)
            groups[home].xmls, groups[home].masks = moved.xmls, moved.masks | groups[home].masks
    return dict(groups)


def _split_of(place: Place) -> str:
    return split_kind("/".join(place[0]))


def folder_splits(folders: Iterable[str]) -> dict[str, str]:
    """Each folder's split. `train/` beside `bus/` is a class, but `extra/` beside two splits is a third."""
    splits = {folder: split_in(folder) for folder in folders}
    if all(splits.values()):
        return splits
    if len(set(splits.values())) < 3:
        return dict.fromkeys(splits, "")
    return {f: split or "_".join(_read_folder(f)[0][:1]) or "other" for f, split in splits.items()}


def image_sets(names: Mapping[int, str]) -> dict[str, dict[str, dict[str, int]]]:
    """The lists' numbers, by their dataset's folder, their task and their name.

    `cat_train` beside `train` only says which of that split's images show a cat.
    """
    found: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for number, name in names.items():
        match = _IMAGE_SET.fullmatch(name)
        if match:
            found[match["root"]][(match["task"] or "main").lower()][match["name"]] = number
    return {
        root: {
            task: {name: n for name, n in own.items() if name.rpartition("_")[2] not in own.keys() - {name}}
            for task, own in tasks.items()
        }
        for root, tasks in found.items()
    }


def choose_splits(tasks: Mapping[str, Mapping[str, set[str]]]) -> dict[str, tuple[str, str]]:
    """From the ids in each list of each task: the task and the list that each split is made of.

    The splits are those of detection. Segmentation has its own, unless they lie within those.
    """
    first = min(tasks, key=lambda task: (task != "main", task != "segmentation", task))
    chosen = {name: (first, name) for name in _without_unions(tasks[first])}
    masked = tasks.get("segmentation", {})
    if not all(masked[name] <= tasks[first].get(name, set()) for name in _without_unions(masked)):
        chosen |= {f"segmentation_{name}": ("segmentation", name) for name in _without_unions(masked)}
    if len(chosen) == 1:
        (only,) = chosen
        if not split_in(only) and only != "trainval":  # CVAT's `default`
            return {"": chosen[only]}
    return chosen


def _without_unions(lists: Mapping[str, set[str]]) -> list[str]:
    """The lists that are splits. `trainval` is none, where `train` and `val` hold all of its images."""
    kept = []
    for name, ids in lists.items():
        within = [own for other, own in lists.items() if other != name and other in name and own <= ids]
        if ids != set().union(*within):
            kept.append(name)
    return kept
