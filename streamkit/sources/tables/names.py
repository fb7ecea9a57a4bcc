"""What the names of files of rows say of their splits and partitions, and what a column `split` does."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from urllib.parse import unquote

from streamkit.errors import ConfigError
from streamkit.sources.documents.splits import FOLDER_NAME
from streamkit.sources.files.names import SPLIT_NAMES, split_in

NO_SPLIT = "its split is empty, or no name for a folder; write one such as train"
_NUMBERED = re.compile(r"(?P<folder>.*/)?(?P<stem>[^/]+?)[-_.]\d+-of-(?P<total>\d+)[^/]*")
_NOT_A_SPLIT = re.compile(r"(?i:data|part|shard|chunk|batch)")
_MOST_SPLITS = 32
_COUNTER = re.compile(r"[-0-9a-f]{16,}|\d+")  # a hash, a UUID or a number
_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")


def split_column(columns: Iterable[str]) -> str:
    return next((name for name in columns if name.lower() == "split"), "")


def split_words(cells: Iterable[Any]) -> list[str]:
    """The split that each cell would name; nothing for one that cannot."""
    words = ["" if cell is None else str(cell).strip().lower() for cell in cells]
    usable = set(filter(FOLDER_NAME.fullmatch, set(words)))
    return [word if word in usable else "" for word in words]


def are_splits(words: Collection[str]) -> bool:
    """Whether these are the different words of a column that names splits: a few, and some of them usual."""
    return len(words) <= _MOST_SPLITS and any(word in SPLIT_NAMES for word in words)


def _numbered_split(name: str) -> str:
    """The split of any name that the Hub puts before a number, as in `unsupervised-00000-of-00002`."""
    match = _NUMBERED.fullmatch(name)
    if not match or _NOT_A_SPLIT.fullmatch(match["stem"]):
        return ""
    stem = match["stem"]
    last = stem.rpartition("-")[2].lower()
    if last in SPLIT_NAMES:
        return last
    return stem if FOLDER_NAME.fullmatch(stem) else ""


def splits_of(names: Sequence[str], url: str) -> list[str]:
    """Each file's split."""
    stems = list(map(_numbered_split, names))
    if not any(map(split_in, stems)):  # they name the dataset or its parts
        stems = [""] * len(names)
    splits = [stem or split_in(name) for stem, name in zip(stems, names, strict=True)]
    if any(splits) and not all(splits):
        raise ConfigError(
            f"In {url}, {names[splits.index(max(splits))]} is of the split {max(splits)}, but "
            f"{names[splits.index('')]} names none. Rename or move it, or choose files with "
            "--table, in which * matches any text."
        )
    folders = defaultdict[str, set[str]](set)
    for name, split in zip(names, splits, strict=True):
        match = _NUMBERED.fullmatch(name)
        if match and split:
            folders[split].add(_PARTITION.sub("", match["folder"] or "") or "./")
    for split, own in folders.items():
        if len(own) > 1:
            raise ConfigError(
                f"{url} holds several datasets with a split {split}: {', '.join(sorted(own)[:8])}. Give the "
                "folder of one as the source. To pour them together, upload each with --append."
            )
    return splits


def note_on_mixed_files(names: Sequence[str], splits: Sequence[str]) -> list[str]:
    """A note if one split's files differ in more than a number, as classes or configurations would."""
    kinds = defaultdict[str, dict[str, str]](dict)
    for name, split in zip(names, splits, strict=True):
        kinds[split].setdefault(_COUNTER.sub("", _PARTITION.sub("", name)), name)
    unlike = next((list(own.values()) for own in kinds.values() if len(own) > 1), None)
    if not unlike:
        return []
    return [
        f"The rows of {unlike[0]} and {unlike[1]} are poured together, and no column says which file a row "
        "is from. If these are classes or datasets of their own, choose among them with --table."
    ]


def partitions_of(names: Sequence[str]) -> list[dict[str, Any]]:
    """For each file, the columns that folders such as `year=2024/` hold in its place."""
    found = [{unquote(k): unquote(v) for k, v in _PARTITION.findall(name)} for name in names]
    columns: dict[str, list[Any]] = {}
    for column in dict.fromkeys(column for own in found for column in own):
        cells = [
            None if own.get(column) == "__HIVE_DEFAULT_PARTITION__" else own.get(column) for own in found
        ]
        whole = all(cell is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", cell) for cell in cells)
        columns[column] = [int(cell) if whole and cell is not None else cell for cell in cells]
    return [{column: cells[n] for column, cells in columns.items()} for n in range(len(names))]
