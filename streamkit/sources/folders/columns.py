"""Names for the columns that patterns make, what those names suggest, and the flags that ask for them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from streamkit.quoting import flag
from streamkit.sources.files.names import base_name, extension

_PICTURE = re.compile(r"(?i:im|imgs?|images?)")
# Words that name a part of a sample, and so are not the name of a class.
_PART = re.compile(
    r"(?i:lr|hr|lq|hq|gt|rgb|src|tgt|seg|(?:mask|label|input|target|output|source|depth|noisy|before|after|"
    r"annotation|segmentation|feature|caption)s?)"
)
ROLE = f"(?:{_PART.pattern}|{_PICTURE.pattern})"
# Words that only suggest one: `annot`, `gtFine`, `labelIds`, `ground_truth`.
_HINT = re.compile(rf"{_PART.pattern}|anns?|annot?s?|gts|segs|lbls?|trimaps?|colou?rs?|disparity|groundtruth")
# Words for a part that are as likely to name a thing in a picture; and words for what such a part goes with.
_PART_OR_CLASS = re.compile(r"(?i:masks?|targets?|image|label|noisy)")
_PART_OR_CLASS_AMONG_MANY = re.compile(rf"{_PART_OR_CLASS.pattern}|(?i:images|source|caption|feature)")
_SUBJECT = re.compile(
    r"(?i:(?:frame|photo|pic|picture|scan|slice|tile|patch|original|orig|volume)s?|raw|data|ct|mri|xray)"
)
_OPPOSITES = ({"left", "right"}, {"front", "back"}, {"pre", "post"}, {"in", "out"}, {"low", "high"})
_DENIALS = ("no", "non", "not", "un", "without")
# Cameras each count their own pictures, so equal numbers mean nothing.
_CAMERA = re.compile(r"IMG[AP]?|MVIMG|DSC[FN]?|CIMG|DJI|GOPR|PXL|PICT|SAM|Screenshot")
_PIECE = re.compile(r"(?<![a-z])(?:shard|part|chunk|batch|block)[-_.][a-z]{1,3}(?=[./]|$)", re.I)
_COUNTED_PIECE = re.compile(r"(?<![a-z])(?:shard|part|chunk|batch|block)[-_.]?\d|\d-of-\d", re.I)


def _words(pattern: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"\{\w+\}", " ", pattern.rpartition(".")[0] or pattern))


def name_columns(patterns: Collection[str], found: Mapping[str, set[str]] | None = None) -> dict[str, str]:
    """Names from the words that set each pattern apart, or else from its extension.

    `found` has the extensions of the files of each pattern that ends in `{image}`.
    """
    words = {pattern: _words(pattern) for pattern in patterns}
    uses = Counter(word for found in words.values() for word in set(found))
    columns: dict[str, str] = {}
    for pattern in patterns:
        kinds = found[pattern] if found else {extension(pattern)}
        fewest = min((uses[word] for word in words[pattern] if uses[word] < len(patterns)), default=0)
        own = dict.fromkeys(word for word in words[pattern] if uses[word] == fewest)
        has_one_extension = len(kinds) == 1 and "*.{image}" not in pattern and "{image}" not in kinds
        kind = (min(kinds) or "data") if has_one_extension else "image"
        name = "_".join(own) or kind
        while name in columns or name == "key":
            name += f"_{kind}"
        columns[name] = pattern
    return columns


def is_role(word: str) -> bool:
    """Whether a word names a part of a sample, as `mask` and `image` do."""
    return re.fullmatch(ROLE, word) is not None


def has_role(columns: Mapping[str, str]) -> bool:
    """Whether these sound like the parts of one sample. `cat_img`, `part_A` and a camera's `IMG` do not."""
    words = {word.lower() for name in columns for word in name.removesuffix("Tr").split("_")}
    firsts = (name.partition("_")[0] for name in columns)
    return (
        (words in ({"a", "b"}, {"x", "y"}) and not all(map(is_piece, columns.values())))
        or any(map(_PART.fullmatch, words))
        or any(_PICTURE.fullmatch(word) and not _CAMERA.fullmatch(word) for word in firsts)
    )


def could_be_class_names(columns: Collection[str]) -> bool:
    """Whether these could name classes, though some sound like a part: `mask` beside `helmet`."""
    if {column.lower() for column in columns} == {"clean", "noisy"}:  # as every set for denoising has it
        return False
    thing = (_PART_OR_CLASS if len(columns) == 2 else _PART_OR_CLASS_AMONG_MANY).fullmatch
    words = [column.split("_") for column in columns]
    firm = [word for own in words for word in own if not thing(word)]
    if any(is_role(word) or part_hints(word) or _SUBJECT.fullmatch(word) for word in firm):
        return False
    return 0 < 2 * sum(any(map(thing, own)) for own in words) <= len(words) and not {"A", "B"} <= set(firm)


def part_hints(text: str) -> set[str]:
    """The words in a name that suggest a part of a sample, also where only capitals set them apart."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.sub(r"(?i)ground[\W_]?truth", "_gt_", text))
    return set(filter(_HINT.fullmatch, map(str.lower, words)))


def are_opposites(columns: Collection[str]) -> bool:
    """Whether the names hold a pair such as `left` and `right`."""
    words = {word.lower() for name in columns for word in name.split("_")}
    return any(pair <= words for pair in _OPPOSITES)


def deny_each_other(columns: Collection[str]) -> bool:
    """Whether one name denies another, as the classes `mask` and `no_mask` do."""
    letters = [re.sub(r"[\W_]", "", name.lower()) for name in columns]
    affirmed = {name.removeprefix("with") for name in letters}
    return any(f"{denial}{name}" in letters for name in affirmed for denial in _DENIALS)


def are_cameras(columns: Collection[str]) -> bool:
    return all(map(_CAMERA.fullmatch, columns))


def is_piece(name: str) -> bool:
    """Whether a file's name says that it is one of several, as `shard_ab.npz` does."""
    return _PIECE.search(name) is not None


def is_counted_piece(name: str) -> bool:
    """As `is_piece`, and also for `part-7.h5` and `train-0003-of-0010.h5`."""
    return is_piece(name) or _COUNTED_PIECE.search(base_name(name)) is not None


def differ_in_words(patterns: Collection[str]) -> bool:
    """Whether the patterns differ in more than their numbers."""
    return len({re.sub(r"\d+", "", pattern) for pattern in patterns}) > 1


def flags(columns: Mapping[str, str]) -> str:
    """What to type to get these columns."""
    return " ".join(flag("--column", pattern, name) for name, pattern in columns.items())


def optional_flags(columns: Iterable[str]) -> str:
    return " ".join(flag("--optional", column) for column in columns)


def one_column(pattern: str) -> dict[str, str]:
    return {"image" if pattern.endswith("{image}") else "data": pattern}
