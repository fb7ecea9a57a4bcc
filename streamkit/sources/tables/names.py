"""What the names of Parquet, Arrow and JSON Lines files say: their format, their splits and partitions."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from streamkit.errors import ConfigError
from streamkit.sources.documents.splits import FOLDER_NAME
from streamkit.sources.files.names import SPLIT_NAMES, split_in

PARQUET, ARROW, JSON_LINES = "Parquet", "Arrow", "JSON Lines"
_ENDINGS = {
    PARQUET: r"\.(?:parquet|parq|pqt?)(?:\.(?:gz|gzip|snappy|zstd?|brotli|lz4))?",  # the codec of its pages
    ARROW: r"\.(?:arrows?|feather|ipc)",
    JSON_LINES: r"\.(?:jsonl|ndjson)(?:\.(?:gz|bz2|xz|zst))?|\.json\.(?:gz|bz2|xz|zst)",
}
ANY_ENDING = f"(?i:{'|'.join(_ENDINGS.values())})"
_NUMBERED = re.compile(r"(?P<folder>.*/)?(?P<stem>[^/]+?)[-_.]\d+-of-(?P<total>\d+)[^/]*")
_NO_SPLIT = re.compile(r"(?i:data|part|shard|chunk|batch)")
_COUNTER = re.compile(r"[-0-9a-f]{16,}|\d+")  # a hash, a UUID or a number
_PARTITION = re.compile(r"(?:^|(?<=/))([^/=]+)=([^/]*)/")


def format_of(name: str) -> str:
    """The format of a file of rows; or nothing."""
    return next((kind for kind, ending in _ENDINGS.items() if re.search(f"(?:{ending})$", name, re.I)), "")


def _numbered_split(name: str) -> str:
    """The Hub puts a split of any name before the number, as in `unsupervised-00000-of-00002`."""
    if not (match := _NUMBERED.fullmatch(name)) or _NO_SPLIT.fullmatch(stem := match["stem"]):
        return ""
    last = stem.rpartition("-")[2].lower()
    return last if last in SPLIT_NAMES else stem if FOLDER_NAME.fullmatch(stem) else ""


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
        if (match := _NUMBERED.fullmatch(name)) and split:
            folders[split].add(_PARTITION.sub("", match["folder"] or "") or "./")
    for split, own in folders.items():
        if len(own) > 1:
            raise ConfigError(
                f"{url} holds several datasets with a split {split}: {', '.join(sorted(own)[:8])}. Give the "
                "folder of one as the source. To pour them together, upload each with --append."
            )
    return splits


def missing_pieces(names: Sequence[str]) -> list[str]:
    """A note for each numbered series of which some files are not there."""
    series = defaultdict[tuple[str, int], int](int)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series[(match["folder"] or "") + match["stem"], int(match["total"])] += 1
    return [
        f"Only {count:,} of the {total:,} files of {stem} are there."
        for (stem, total), count in series.items()
        if count < total
    ]


def poured_together(names: Sequence[str], splits: Sequence[str]) -> list[str]:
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
