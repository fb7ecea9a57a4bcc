"""The folders that unpacking several archives would give."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from streamkit.sources.files.names import is_junk, is_paperwork, text_hash
from streamkit.sources.folders.columns import is_piece

ARCHIVE = re.compile(r"\.(zip|tar|tar\.gz|tgz|tar\.bz2|tbz2|tar\.xz|txz)$", re.I)
# Longer numbers are names, such as those of ImageNet's classes.
_COUNTER = re.compile(r"[-_. ]*(?<!\d)\d{1,6}(?:[-_]of[-_]\d+)?$")


def archive_folders(members: Mapping[str, Sequence[str]]) -> tuple[dict[str, str], bool]:
    """From the names in each archive: the folder that they go to, and whether some are mere shards."""
    stems = {archive: ARCHIVE.sub("", archive) for archive in members}
    numbered: dict[str, list[str]] = defaultdict(list)
    for archive, stem in stems.items():
        if (series := _series(stem)) is not None:
            numbered[series].append(archive)
    shards = False
    for series, parts in numbered.items():
        zipped = parts[0].lower().endswith(".zip") and bool(series.rpartition("/")[2])
        if _is_one_tree([name for archive in parts for name in members[archive]], zipped):
            stems |= dict.fromkeys(parts, series.rstrip("/"))
        else:
            shards = True
    if len(set(stems.values())) == 1 and not (shards and len(members) > 1):
        return dict.fromkeys(stems, ""), False
    folders = {}
    for archive, names in members.items():
        parent, slash, own = stems[archive].rpartition("/")
        wrapped = all(name.startswith(f"{own}/") or is_junk(name) for name in names)
        folders[archive] = parent + slash + ("" if wrapped or not own else f"{own}/")
    return folders, shards


def _series(stem: str) -> str | None:
    """What `d-001` shares with `d-002`, and `part_aa` with `part_ab`."""
    if _COUNTER.search(stem):
        return _COUNTER.sub("", stem)
    return re.sub(r"[-_.][a-z]{1,3}$", "", stem) if is_piece(stem) else None


def _is_one_tree(names: list[str], zipped: bool) -> bool:
    """Whether these are from the parts of a download, as opposed to shards that each stand alone."""
    if not zipped and not all("/" in name or is_junk(name) or is_paperwork(name) for name in names):
        return False
    hashes = np.fromiter((text_hash(n) for n in names if not (is_junk(n) or is_paperwork(n))), np.uint64)
    return len(np.unique(hashes)) == len(hashes)
