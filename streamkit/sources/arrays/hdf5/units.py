"""What the names and shapes of the arrays in an HDF5 file say: its splits, and its samples or their rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from streamkit.sources.arrays.hdf5.file import Hdf5Array
from streamkit.sources.documents.splits import FOLDER_NAME
from streamkit.sources.files.names import SPLIT_WORD, natural
from streamkit.sources.folders.columns import are_opposites, flags, has_role
from streamkit.sources.folders.partners import MOST_COLUMNS
from streamkit.sources.question import Question
from streamkit.units import MB

_CLASS_NAMES = re.compile(r"(?i:(?:^|[/_])(?:class(?:es|_?names)|label_?names)$)")
# Arrays that describe the others, where their length is not that of the rows.
_NOTE = re.compile(rf"{_CLASS_NAMES.pattern}|(?i:(?:^|[/_])(?:meta(?:data)?/|(?:mean|std|names)(?:_|$)))")
_SPLIT = re.compile(rf"({SPLIT_WORD.pattern})(?:_set(?![a-z]))?[_.-]?")
_CHANNELS = 4
_LARGE = 256 * MB

#: The names that lead to each array.
Names = tuple[str, ...]
Tree = dict[Names, Hdf5Array]


class Hdf5Unit(NamedTuple):
    """Arrays that are one sample, or whose rows are samples. A split's only unit has an empty `key`."""

    split: str
    key: str
    arrays: dict[str, Hdf5Array]
    #: By column, the group or array that holds all of a sample's part, with its attributes.
    holders: dict[str, str]
    label: str = ""

    @property
    def row_arrays(self) -> dict[str, Hdf5Array]:
        """The arrays whose rows could be samples: no single values, and no `mean` or `class_names`."""
        shaped = {column: array for column, array in self.arrays.items() if array.shape}
        lengths = {array.shape[0] for array in shaped.values() if not _NOTE.search(array.path)}
        return {
            c: a for c, a in shaped.items() if not lengths or (a.shape[0] in lengths and not names_classes(a))
        }


def names_classes(array: Hdf5Array) -> bool:
    return bool(_CLASS_NAMES.search(array.path)) and array.is_text and len(array.shape) == 1


def find_units(
    arrays: Sequence[Hdf5Array], rows: bool | None, parts: bool | None, url: str
) -> list[Hdf5Unit]:
    """A file's units: one for each split, or one for each group or array that is named by an id.

    `parts` says whether groups of such ids are columns or classes. Raises a `Question`.
    """
    return [
        unit for split, tree in _by_split(arrays).items() for unit in _by_id(split, tree, rows, parts, url)
    ]


def _by_split(arrays: Sequence[Hdf5Array]) -> dict[str, Tree]:
    """The arrays of each split. `train/x` and `x_train` are both `x` in the split `train`."""
    splits: dict[str, Tree] = defaultdict(dict)
    for array in arrays:
        word = _SPLIT.search(array.path)
        path = array.path[: word.start()] + array.path[word.end() :] if word else array.path
        names = (name.strip("_.-") if word else name for name in path.split("/"))
        splits[word[1].lower() if word else ""][tuple(filter(None, names))] = array
    rest = splits.pop("", {})
    data = [array for array in rest.values() if array.shape and not _NOTE.search(array.path)]
    unsplit = {"": {tuple(array.path.split("/")[1:]): array for array in arrays}}
    if not 0 < len(splits) <= MOST_COLUMNS:
        return unsplit
    for top in {names[0] for names in rest if len(names) > 1}:
        own = {names[1:]: array for names, array in rest.items() if names[0] == top}
        if FOLDER_NAME.fullmatch(top) and any(_shaped(own) == _shaped(tree) for tree in splits.values()):
            splits[top], data = own, [array for array in data if array not in own.values()]  # `holdout/`
    sizes = sum(array.size for tree in splits.values() for array in tree.values())
    by_chance = (data and len(splits) < 2) or sizes < sum(array.size for array in data)
    return unsplit if by_chance or len(splits) > MOST_COLUMNS else dict(sorted(splits.items()))


def _shaped(tree: Tree) -> set[Names]:
    return {names for names, array in tree.items() if array.shape}


def _by_id(split: str, tree: Tree, rows: bool | None, parts: bool | None, url: str) -> list[Hdf5Unit]:
    """A unit for each id, at the first depth where the names are ids. Without ids, one unit of all arrays."""
    for depth in range(max(map(len, tree), default=0)):
        children: dict[Names, dict[str, Tree]] = defaultdict(lambda: defaultdict(dict))
        for names, array in tree.items():
            if len(names) > depth:
                children[names[:depth]][names[depth]][names[depth + 1 :]] = array
        listed = {parent: own for parent, own in children.items() if _are_ids(own, rows)}
        if 2 * sum(len(below) for own in listed.values() for below in own.values()) > len(tree):
            return _units(split, listed, parts, url)
    arrays = {".".join(names) or "data": array for names, array in tree.items()}
    return [Hdf5Unit(split, "", arrays, {column: array.path for column, array in arrays.items()})]


def _are_ids(children: Mapping[str, Tree], rows: bool | None) -> bool:
    """Whether these are samples and not columns: they hold alike things, and are counted or many."""
    ((form, alike),) = Counter(frozenset(below) for below in children.values()).most_common(1)
    ((_, counted),) = Counter(re.sub(r"\d+", "0", name) for name in children).most_common(1)
    many = len(children) > MOST_COLUMNS
    if form == {()}:  # arrays
        arrays = [array for below in children.values() for array in below.values()]
        if rows and len({array.shape for array in arrays}) == len(arrays[0].shape) == 1:
            return False  # the columns of a table
        one_kind = len({(array.is_text or array.dtype, len(array.shape)) for array in arrays}) == 1
        return one_kind and (many or counted >= max(3, 0.8 * len(children)))
    if many or 2 * counted > max(len(children), 2):
        return True
    below = next(below for below in children.values() if below.keys() == form)
    holds_ids = _are_ids({names[0]: {(): array} for names, array in below.items()}, rows)
    return 2 * alike > max(len(children), 2) and not holds_ids and not _are_parts(children)


def _are_parts(names: Collection[str]) -> bool:
    return has_role({name: name for name in names}) or are_opposites(names)


def _units(
    split: str, listed: Mapping[Names, Mapping[str, Tree]], parts: bool | None, url: str
) -> list[Hdf5Unit]:
    """A unit for each id in the `listed` groups.

    `images/7` and `masks/7` are one sample, where `cat/7` and `dog/8` are of two classes.
    """
    if parts is None and len(listed) > 1:
        ids = {name for own in listed.values() for name in own}
        firsts = [next(iter(next(iter(own.values())).values())) for own in listed.values()]
        alike = len({(array.dtype, len(array.shape)) for array in firsts}) == 1
        parts = _are_parts([parent[-1] for parent in listed]) or not alike
        if not parts and len(listed) <= MOST_COLUMNS and len(ids) < 1.5 * max(map(len, listed.values())):
            first = min(listed)
            top = ("/{split}/" if split else "/") + "".join(f"{name}/" for name in first[:-1])
            raise Question(
                f"In {url}, the groups {', '.join(parent[-1] for parent in listed)} hold the same names, "
                "so they may be parts of one sample, or classes.",
                {
                    "For parts": flags({parent[-1]: f"{top}{parent[-1]}/{{key}}" for parent in listed}),
                    "For classes": flags({"data": top + "{label}/{key}"}),
                },
            )
    units: dict[str, Hdf5Unit] = {}
    for parent, own in listed.items():
        group = parent[-1] if len(listed) > 1 else ""
        column, label = (group, "") if parts else ("", group)
        for name, below in own.items():
            key = "/".join((*parent, name)) if label else name
            unit = units.setdefault(key, Hdf5Unit(split, key, {}, {}, label))
            for names, array in below.items():
                unit.arrays[".".join(filter(None, (column, *names))) or "data"] = array
                unit.holders[column] = array.path.rsplit("/", len(names))[0]
    return sorted(units.values(), key=lambda unit: natural(unit.key))


def holds_rows(units: Collection[Hdf5Unit], alone: bool) -> bool | None:
    """Whether the arrays' rows are the samples; None if both readings are plausible.

    Units that are `alone` in their split, or named as its pieces, would make a dataset of next to nothing.
    """
    shapes = {array.shape for unit in units for array in unit.arrays.values()}
    for unit in units:
        arrays = unit.row_arrays
        if not arrays:
            continue
        main = max(arrays.values(), key=lambda array: array.size)
        length = main.shape[0]
        along = {column: array.shape for column, array in arrays.items() if array.shape[0] == length}
        has_own_values = len(along) < len(unit.arrays)
        if alone:
            return None if has_own_values and _is_picture(along) else True
        if len(main.shape) == len(along) == 1:  # a vector, unless all are the columns of a table
            is_sample = len(shapes) > 1 or not 1 < len(units) < length
        elif length <= _CHANNELS:
            is_sample = (length,) not in along.values() or length == 1 or not main.shape[1:]
        else:
            other_rows = any(len(a.shape) == 1 and 2 * a.shape[0] >= length for a in arrays.values())
            is_sample = _is_picture(along) or (
                has_own_values and len(along) == 1 and not other_rows and len(main.shape) <= 3
            )
        if main.size > _LARGE or not is_sample:
            return None
    return False


def _is_picture(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether the first axis is the height of an image, and of its masks."""
    height, width, *_ = (*next(iter(shapes.values())), 0)
    flat = all(
        shape[:2] == (height, width) and shape[2:] <= (_CHANNELS,) and not shape[3:]
        for shape in shapes.values()
    )
    named = len(shapes) > 1 and any(re.search(r"(?i)image|img", column) for column in shapes)
    return flat and height <= 4 * width <= 16 * height and (named or any(s[2:] for s in shapes.values()))
