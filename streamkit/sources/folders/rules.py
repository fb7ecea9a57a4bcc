"""Where in a name a sample's id can be.

Files are one sample when they have the same id under different patterns. A rule says which folders and
which part of the stem are the id, and so turns each name into a pattern.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from streamkit.sources.files.names import ANY_SPLIT, extension, folder_of, stem_of
from streamkit.sources.files.values import IMAGES
from streamkit.sources.folders.columns import ROLE

# Which folders are part of the id.
_NO_FOLDER = r".*"
_ALL_FOLDERS = r"(?P<folder>.*)"
_OWN_FOLDER = r"(?P<folder>.+)"
_BELOW_THE_TOP = rf"[^/]+/(?:{ANY_SPLIT}/)?(?P<folder>.*)"
_BELOW_THE_SPLIT = rf".*{ANY_SPLIT}[^/]*/(?P<folder>.*)"
_LAST_FOLDER = r".*/(?P<folder>[^/]+/)"
_ALL_BUT_THE_LAST = r"(?P<folder>.+/)[^/]+/"
_ALL_BUT_THE_LAST_TWO = r"(?P<folder>.+/)[^/]+/[^/]+/"

# Which part of the stem is.
_WORD = r"[A-Za-z]+(?:\d[A-Za-z]{2,})?"
_WHOLE_STEM = r"(?P<key>.*)"
_BEFORE_A_ROLE = rf"(?P<key>.*?)(?:\.[A-Za-z]+|[_-]{ROLE})?"
_LAST_NUMBER = r".*?(?P<key>\d+)\D*"
_FIRST_NUMBER = r"\D*(?P<key>\d+).*"
_BETWEEN_ROLES = rf"(?:{ROLE}[_.-])?(?P<key>.+?)(?:[_.-]{ROLE})*(?:\.[A-Za-z]+)?"
_ALL_NUMBERS = r"\D*(?P<key>\d(?:.*\d)?)\D*"
_UP_TO_THE_LAST_NUMBER = r"(?P<key>.*\d)(?:[\W_]\D*)?"
_UP_TO_A_NUMBER_THAT_STANDS_ALONE = r"(?P<key>.*(?<![^\W_])\d+)(?:[\W_].*)?"
_BEFORE_A_LAST_WORD = rf"(?P<key>.+?)(?:[_.-]{_WORD}|_000\d)?(?:\.nii)?"  # nnU-Net numbers its channels
_AFTER_A_FIRST_WORD = rf"(?:{_WORD}[_.-])?(?P<key>.+)"
_FIXED_STEM = r"(?!\d+\Z).*"
_ANY_STEM = r"(?P<any>.*)"

_PLACEHOLDERS = {"folder": "{folder}/", "key": "{key}", "any": "*"}


class LayoutRule(NamedTuple):
    """One place for the id, with the name of the layout that it finds."""

    description: str
    folders: str
    stem: str
    #: Whether `7.jpg` and `7.png` are different columns.
    by_format: bool = False
    #: Whether ids are usually in this place. In any other, agreeing ids may well be chance.
    common: bool = True

    def pattern(self, name: str) -> str | None:
        """`name` with placeholders for its id; None if it has none in this place."""
        start, middle = _mark(self.folders, folder_of(name)), _mark(self.stem, stem_of(name))
        if start is None or middle is None:
            return None
        kind = extension(name)
        if kind in IMAGES and not self.by_format:
            kind = "{image}"
        end = f".{kind}" if kind else ""
        pattern = (start + middle + end).replace("{folder}/{key}", "{key}")
        return pattern if "{key}" in pattern else pattern.replace("{folder}", "{key}")

    @property
    def is_folder_per_sample(self) -> bool:
        return self.folders == _OWN_FOLDER


@lru_cache(4096)
def _mark(place: str, text: str) -> str | None:
    match = re.fullmatch(place, text, re.S)
    if not match or not match.lastgroup or not match[1]:
        return match and text
    return text[: match.start(1)] + _PLACEHOLDERS[match.lastgroup] + text[match.end(1) :]


WHOLE_NAME = LayoutRule("files that share a name", _ALL_FOLDERS, _WHOLE_STEM)
#: Where two rules bring the same files together, the first gives the keys.
COMMON_RULES = (
    LayoutRule("a folder per sample", _OWN_FOLDER, _ANY_STEM),
    WHOLE_NAME,
    LayoutRule("files that share a name", _ALL_FOLDERS, _BEFORE_A_ROLE),
    LayoutRule("files that share a name", _ALL_FOLDERS, _WHOLE_STEM, by_format=True),
    LayoutRule("parallel folders", _BELOW_THE_TOP, _WHOLE_STEM),
    LayoutRule("files paired by number", _NO_FOLDER, _LAST_NUMBER),
    LayoutRule("files paired by number", _NO_FOLDER, _FIRST_NUMBER),
    LayoutRule("a folder per sample", _OWN_FOLDER, _FIXED_STEM),
)
OTHER_RULES = tuple(
    LayoutRule("files that share an id", folders, stem, common=False)
    for stem in (
        _WHOLE_STEM,
        _BETWEEN_ROLES,
        _UP_TO_THE_LAST_NUMBER,
        _UP_TO_A_NUMBER_THAT_STANDS_ALONE,
        _BEFORE_A_LAST_WORD,
        _AFTER_A_FIRST_WORD,
        _ALL_NUMBERS,
        _FIRST_NUMBER,
        _LAST_NUMBER,
    )
    for folders in (
        _ALL_FOLDERS,
        _BELOW_THE_TOP,
        _BELOW_THE_SPLIT,
        _LAST_FOLDER,
        _ALL_BUT_THE_LAST,
        _ALL_BUT_THE_LAST_TWO,
        _NO_FOLDER,
    )
)
