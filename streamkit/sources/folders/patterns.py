"""Patterns such as `{split}_A_{key}.pt`, and the samples that they make of a list of names."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from streamkit.errors import ConfigError
from streamkit.sources.files.names import (
    ANY_SPLIT,
    bare_name,
    base_name,
    extension,
    is_documentation,
    natural,
    normalized,
)
from streamkit.sources.files.values import IMAGES, is_media
from streamkit.sources.folders.columns import flags, optional_flags

_PIECE = re.compile(r"(\{[^{}]*\}|\*)")
_GROUPS = {"{key}": ".+?", "{folder}": ".+?", "{split}": "[^/]+?", "{label}": "[^/]+?"}
_WILD = {"*": "[^/]*", "{image}": f"(?i:{'|'.join(IMAGES)})"}
MISSING = -1
_FEW_FILES = 3
_DIGIT = re.compile(r"\d")


def _literal(text: str, last: bool) -> str:
    stem, dot, suffix = text.rpartition(".") if last and "." in text else (text, "", "")
    forms = dict.fromkeys(re.escape(unicodedata.normalize(form, stem)) for form in ("NFC", "NFD"))
    return f"(?:{'|'.join(forms)})(?i:{re.escape(dot + suffix)})"


def compile_pattern(pattern: str, wrapper: str = "", keyless: bool = False) -> re.Pattern[str]:
    """The regular expression for a pattern.

    A pattern may leave out `wrapper`, a folder around everything. With `keyless` it may name one file.
    """
    pieces = _PIECE.split(pattern.replace("\\", "/").removeprefix("./"))
    if "{key}" not in pieces and not keyless:
        raise ConfigError(
            f"The pattern {pattern!r} has no {{key}}. Put it where the files of different samples differ, "
            "as in 'images/{key}.png', and quote the pattern in a shell."
        )
    parts = [f"(?:{re.escape(wrapper)})?" if wrapper else ""]
    for place, piece in enumerate(pieces):
        if place % 2 == 0:
            parts.append(_literal(piece, place == len(pieces) - 1) if piece else "")
        elif piece in _WILD:
            parts.append("[^/.]*" if piece == "*" and pieces[place - 1].endswith(".") else _WILD[piece])
        elif piece not in _GROUPS:
            raise ConfigError(f"{piece} in {pattern!r} is not known. Use {', '.join([*_GROUPS, *_WILD])}.")
        elif piece in pieces[:place]:
            parts.append(f"(?P={piece[1:-1]})")
        elif piece == "{split}" and not pieces[place + 1] and pieces[place + 2 :]:
            parts.append(f"(?P<split>{ANY_SPLIT})")  # nothing else shows where it ends in `train7`
        elif piece == "{label}" and not pieces[place + 1] and pieces[place + 2 :]:
            parts.append(r"(?P<label>[^/\d]+(?=\d)|[^/]+?)")  # `cat7`
        else:
            parts.append(f"(?P<{piece[1:-1]}>{_GROUPS[piece]})")
    return re.compile("".join(parts) + ("" if "{key}" in pieces else "(?P<key>)"), re.S)


def fill_pattern(pattern: str, split: str, key: str, labelled: bool) -> str:
    """The name that a sample's file would have."""
    label, _, key = key.partition("/") if labelled else ("", "", key)
    pattern = pattern if labelled else _without_label(pattern)
    folder, _, key = key.rpartition("/") if "{folder}" in pattern else ("", "", key)
    values = {"{folder}": folder, "{split}": split, "{label}": label, "{key}": key, "{image}": "*"}
    return _PIECE.sub(lambda piece: values.get(piece[0], piece[0]), pattern)


def _without_label(pattern: str) -> str:
    return pattern.replace("/{label}/", "/")


class SplitFiles:
    """One split's files: a row for each key, with a file's number or MISSING in each column."""

    def __init__(self, keys: list[str], files: np.ndarray, labelled: bool) -> None:
        self.keys, self.files = keys, files
        #: Whether the keys start with a class. A test split often has no class folders, though others do.
        self.labelled = labelled
        #: A test split often has no label files at all, and then no such column.
        self.has_column = (files != MISSING).any(axis=0)
        self._join_loose_partners()

    @property
    def whole(self) -> np.ndarray:
        """For each row, whether it has all of its files."""
        return np.asarray((self.files[:, self.has_column] != MISSING).all(axis=1))

    @property
    def gaps(self) -> np.ndarray:
        """For each column, whether some samples have its file and others lack it."""
        present = self.files != MISSING
        return np.asarray(self.has_column & ~present[present.any(axis=1)].all(axis=0))

    def _join_loose_partners(self) -> None:
        """Join incomplete rows whose keys differ only in padding, as `007` and `7`, under the first."""
        keys, files, partial = self.keys, self.files, np.flatnonzero(~self.whole).tolist()
        columns = np.argmax(files[partial] != MISSING, axis=1).tolist()
        firsts: dict[str, int] = {}
        for _, key, row in sorted(zip(columns, (keys[row] for row in partial), partial, strict=True)):
            first = firsts.setdefault(normalized(key), row)
            if first != row and not ((files[first] != MISSING) & (files[row] != MISSING)).any():
                files[first], files[row] = np.maximum(files[first], files[row]), MISSING

    def sorted_rows(self, optional: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are whole and those that lack a file, each in the natural order of their keys.

        `optional` says for each column whether a whole row may lack it.
        """
        keys = self.keys
        if all(len(key) < 19 and key.isascii() and key.isdigit() for key in keys):
            order = np.lexsort([np.fromiter(map(rank, keys), np.int64, len(keys)) for rank in (len, int)])
        else:
            order = np.argsort(np.fromiter(map(natural, keys), object, len(keys)), kind="stable")
        present = (self.files != MISSING)[order]
        used = present.any(axis=1)
        whole = used & present[:, self.has_column & ~optional].all(axis=1)
        return order[whole], order[used & ~whole]


@dataclass
class Layout:
    """The samples that a pattern for each column makes. A file is known by its place among the names."""

    patterns: dict[str, str]
    labelled: bool
    splits: dict[str, SplitFiles] = field(default_factory=dict)
    unmatched: "array[int]" = field(default_factory=lambda: array("q"))
    #: Pairs of files that would be the same column of one sample.
    clashes: list[tuple[int, int]] = field(default_factory=list)
    description: str = "files by pattern"
    #: Whether a table or COCO file that lists these files says more about them than their names do.
    tentative: bool = False

    @property
    def flags(self) -> str:
        """What to type to get all of these samples, also those that lack a file."""
        gaps = [column for split in self.splits.values() for column in compress(self.patterns, split.gaps)]
        return f"{flags(self.patterns)} {optional_flags(dict.fromkeys(gaps))}".rstrip()


def side_files(names: Sequence[str]) -> set[str]:
    """The likes of a README or an exporter's statistics, which are about no one sample.

    They are of a kind that few files have, share their stem with none, and either lie above the samples or
    have no number.
    """
    kinds = Counter(map(_kind_of, names))
    (depth, usual, _), most = max(kinds.items(), key=lambda item: item[1] * (1 + is_media(f".{item[0][1]}")))
    rare = {kind for kind, count in kinds.items() if 2 * count <= most and kind[1] != usual}
    side = set()
    documentation = set(filter(is_documentation, names))
    if not rare:
        return documentation
    for name in names:
        level, _, is_numbered = kind = _kind_of(name)
        # A few with one name in numbered folders, as `7/notes.txt`, are parts that the others lack.
        is_odd = not is_numbered and kinds[kind] <= (1 if _DIGIT.search(name) else _FEW_FILES)
        if kind in rare and (level < depth or is_odd) and not is_media(name):
            side.add(name)
    stems = {bare_name(name) for name in names if name not in side} if side else ()
    return {name for name in side if bare_name(name) not in stems} | documentation


def _kind_of(name: str) -> tuple[int, str, bool]:
    return name.count("/"), extension(name), bool(_DIGIT.search(base_name(name)))


def group_files(
    names: Sequence[str], patterns: Mapping[str, str], wrapper: str = "", keyless: bool = False
) -> Layout:
    """Sort the names into samples, in one pass."""
    layout = Layout(dict(patterns), any("{label}" in pattern for pattern in patterns.values()))
    matchers, width = _matchers(list(patterns.values()), wrapper, keyless), len(patterns)
    has_split, blank = "{split}" in next(iter(patterns.values())), array("i", [MISSING] * width)
    has_folder = ["{folder}" in pattern for pattern in patterns.values()]
    tables: dict[tuple[str, bool], tuple[dict[str, int], array[int]]] = {}
    for number, name in enumerate(names):
        for column, matcher in matchers:  # noqa: B007
            match = matcher(name)
            if match:
                break
        else:
            layout.unmatched.append(number)
            continue
        labelled = layout.labelled and "label" in match.re.groupindex
        table = match["split"] if has_split else "", labelled
        key = f"{match['folder']}/{match['key']}" if has_folder[column] else match["key"]
        key = f"{match['label']}/{key}" if labelled else key
        rows, cells = tables.get(table) or tables.setdefault(table, ({}, array("i")))
        cell = rows.setdefault(key, len(rows)) * width + column
        if cell >= len(cells):
            cells.extend(blank)
        if cells[cell] != MISSING:
            layout.clashes.append((cells[cell], number))
        cells[cell] = number
    with_classes = {split for split, labelled in tables if labelled}
    for split, labelled in sorted(tables):
        keys = list(tables[split, labelled][0])
        files = np.array(tables.pop((split, labelled))[1]).reshape(-1, width)
        if layout.labelled and not labelled and (split in with_classes or not with_classes):
            layout.unmatched.extend(files[files != MISSING].tolist())
            continue
        lone = files[(files != MISSING).sum(axis=1) == 1].max(axis=1).tolist() if width > 1 else []
        if lone:  # a detector's `classes.txt` fits `{key}.txt`, but lacks no photo
            side = side_files(names)
            strays = [number for number in lone if names[number] in side]
            layout.unmatched.extend(strays)
            files[np.isin(files, strays)] = MISSING
        layout.splits[split] = SplitFiles(keys, files, labelled)
    return layout


def _matchers(
    patterns: list[str], wrapper: str, keyless: bool
) -> list[tuple[int, Callable[[str], re.Match[str] | None]]]:
    """Each column's number and test, in the order in which to try them."""
    # Where `{key}.png` and `{key}_mask.png` both fit, the one that says more wins.
    ordered = sorted(enumerate(patterns), key=lambda pair: -len(_PIECE.sub("", pair[1])))
    if all("{split}" in pattern and "/{label}/" in pattern for pattern in patterns):
        flat = [(n, _without_label(pattern)) for n, pattern in ordered]
        ordered += [(n, pattern) for n, pattern in flat if "{label}" not in pattern]
    matchers = [(n, compile_pattern(pattern, wrapper, keyless).fullmatch) for n, pattern in ordered]
    for placeholder in ("{split}", "{label}"):
        if len({placeholder in pattern for pattern in patterns}) > 1:
            raise ConfigError(
                f"Only some of the patterns have {placeholder}. Put it in all of them or in none."
            )
    return list(matchers)
