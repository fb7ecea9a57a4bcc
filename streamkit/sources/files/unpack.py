"""A folder of archives as the folder that unpacking them would give."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from streamkit.errors import NotFoundError
from streamkit.progress import Bar
from streamkit.sources.files.archive_folders import ARCHIVE, archive_folders
from streamkit.sources.files.archives import list_members
from streamkit.sources.files.listing import File, Listing
from streamkit.sources.files.names import bare_name, extension, is_paperwork, text_hash
from streamkit.sources.files.values import ARRAYS, IMAGES
from streamkit.threads import threaded


def main_archives(listing: Listing) -> list[File]:
    """The archives of a listing, if they hold its data and the other files only go with them."""
    numbers = [n for n in listing.search(rb"\.(?i:zip|tar|tgz|tbz2|txz)") if ARCHIVE.search(listing[n])]
    if not numbers:
        return []
    loose = Counter(extension(name) for name in listing if not (ARCHIVE.search(name) or is_paperwork(name)))
    if sum(loose[kind] for kind in (*IMAGES, *ARRAYS)) >= max(len(numbers), 3):
        return []
    heavy = 2 * sum(listing.sizes[number] for number in numbers) > sum(listing.sizes)
    return sorted(map(listing.file, numbers)) if heavy or loose.total() <= 2 * len(numbers) else []


def _also_in(listing: Listing, outer: Listing, trait: Callable[[str, int], str]) -> np.ndarray:
    """For each file of `outer`, whether one in `listing` has the same `trait` of its name and size."""
    ours, theirs = (map(text_hash, map(trait, files, files.sizes)) for files in (outer, listing))
    return np.isin(np.fromiter(ours, np.uint64), np.fromiter(theirs, np.uint64))


def _add_loose(listing: Listing, outer: Listing, archives: Sequence[File]) -> None:
    """Files beside the archives are parts of samples if they are many or share their names; else sidecars."""
    loose = [n for n, name in enumerate(outer) if not (ARCHIVE.search(name) or is_paperwork(name))]
    if not loose:
        return
    if _also_in(listing, outer, lambda name, size: f"{name.rpartition('/')[2]}/{size}")[loose].all():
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
    found = threaded(lambda archive: list_members(outer.store, archive), archives, 8)
    bar = Bar(found, "Listing", len(archives), unit=" archives", delay=2, leave=False, disable=not progress)
    contents = list(zip(archives, bar, strict=True))
    listing = Listing(outer.store, outer.url)
    folders, listing.in_shards = archive_folders({a.name: [m[0] for m in members] for a, members in contents})
    listing.left_out = outer.left_out  # one list for both
    for archive, members in contents:
        for name, size, member in members:
            listing.add(folders[archive.name] + name, size, str(archive.version), member)
        members.clear()
    if not len(listing):
        raise NotFoundError(f"There are no files in {listing.url}. Check the archive.")
    listing.note_junk()
    paperwork = [n for n, name in enumerate(outer) if is_paperwork(name) and not ARCHIVE.search(name)]
    outer.leave_out(paperwork, "beside the archives")
    _add_loose(listing, outer, archives)
    return listing
