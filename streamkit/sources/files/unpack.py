"""A folder of archives as the folder that unpacking them would give."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from streamkit.errors import NotFoundError
from streamkit.progress import passing_bar
from streamkit.sources.files.archives import list_members
from streamkit.sources.files.listing import File, Listing
from streamkit.sources.files.names import (
    ARCHIVE,
    bare_name,
    base_name,
    extension,
    is_documentation,
    is_junk,
    text_hash,
)
from streamkit.sources.files.values import ARRAYS, IMAGES
from streamkit.sources.folders.columns import is_piece
from streamkit.threads import threaded

# Longer numbers are names, such as those of ImageNet's classes.
_COUNTER = re.compile(r"[-_. ]*(?<!\d)\d{1,6}(?:[-_]of[-_]\d+)?$")


def main_archives(listing: Listing) -> list[File]:
    """The archives of a listing, if they hold its data and the other files only go with them."""
    numbers = [n for n in listing.search(rb"\.(?i:zip|tar|tgz|tbz2|txz)") if ARCHIVE.search(listing[n])]
    if not numbers:
        return []
    loose = Counter(
        extension(name) for name in listing if not (ARCHIVE.search(name) or is_documentation(name))
    )
    if sum(loose[kind] for kind in (*IMAGES, *ARRAYS)) >= max(len(numbers), 3):
        return []
    heavy = 2 * sum(listing.sizes[number] for number in numbers) > sum(listing.sizes)
    return sorted(map(listing.file, numbers)) if heavy or loose.total() <= 2 * len(numbers) else []


def _also_in(listing: Listing, outer: Listing, trait: Callable[[str, int], str]) -> np.ndarray:
    """For each file of `outer`, whether one in `listing` has the same `trait` of its name and size."""
    ours, theirs = (map(text_hash, map(trait, files, files.sizes)) for files in (outer, listing))
    return np.isin(np.fromiter(ours, np.uint64), np.fromiter(theirs, np.uint64))


def _add_loose(listing: Listing, outer: Listing, archives: Sequence[File]) -> None:
    """Add the files beside the archives: as parts of samples if many or named like them, else as sidecars."""
    loose = [n for n, name in enumerate(outer) if not (ARCHIVE.search(name) or is_documentation(name))]
    if not loose:
        return
    if _also_in(listing, outer, lambda name, size: f"{base_name(name)}/{size}")[loose].all():
        outer.leave_out(loose, "that are also in the archives")
        return
    sidecars = []
    if len(loose) <= 32 + 4 * len(archives):
        own = {bare_name(archive.name) for archive in archives}
        shared = _also_in(listing, outer, lambda name, _: bare_name(name))
        names = (outer[number] for number in loose if shared[number])
        kinds = {extension(name) for name in names if bare_name(name) not in own}
        sidecars = [number for number in loose if extension(outer[number]) not in kinds]
    for number in (*sorted(set(loose) - set(sidecars)), *sidecars):
        listing.add_file(outer.file(number))
    listing.sidecars = range(len(listing) - len(sidecars), len(listing))


def unpacked(outer: Listing, archives: Sequence[File], progress: bool) -> Listing:
    """The listing that unpacking the `archives` of `outer` would give, with the files beside them."""
    found = threaded(lambda archive: list_members(outer.store, archive), archives, 8)
    bar = passing_bar(found, "Listing", "archives", progress, len(archives))
    contents = list(zip(archives, bar, strict=True))
    listing = Listing(outer.store, outer.url)
    folders, listing.in_shards = _unpacking_folders(
        {archive.name: [name for name, _, _ in members] for archive, members in contents}
    )
    listing.left_out = outer.left_out  # one list for both
    for archive, members in contents:
        for name, size, member in members:
            listing.add(folders[archive.name] + name, size, str(archive.version), member)
        members.clear()
    if not len(listing):
        raise NotFoundError(f"There are no files in {listing.url}. Check the archive.")
    listing.note_junk()
    documentation = [n for n, name in enumerate(outer) if is_documentation(name) and not ARCHIVE.search(name)]
    outer.leave_out(documentation, "beside the archives")
    _add_loose(listing, outer, archives)
    return listing


def _unpacking_folders(members: Mapping[str, Sequence[str]]) -> tuple[dict[str, str], bool]:
    """From the names in each archive: the folder that they go to, and whether some are mere shards."""
    stems = {archive: ARCHIVE.sub("", archive) for archive in members}
    numbered: dict[str, list[str]] = defaultdict(list)
    for archive, stem in stems.items():
        series = _series(stem)
        if series is not None:
            numbered[series].append(archive)
    shards = False
    for series, parts in numbered.items():
        zipped = parts[0].lower().endswith(".zip") and bool(base_name(series))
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
    if not zipped and not all("/" in name or is_junk(name) or is_documentation(name) for name in names):
        return False
    hashes = np.fromiter((text_hash(n) for n in names if not (is_junk(n) or is_documentation(n))), np.uint64)
    return len(np.unique(hashes)) == len(hashes)
