"""Checks that hold for every kind of source, against samples or labels that would be lost or doubled."""

import re
from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches

from streamkit.errors import ConfigError, SampleError
from streamkit.quoting import flag
from streamkit.sources.documents.document import TABLE_NAME, Document
from streamkit.sources.files.listing import Listing
from streamkit.sources.files.names import PATH_HEADING, SPLIT_NAMES, bare_name, base_name, split_in
from streamkit.sources.files.values import is_media
from streamkit.sources.question import Question
from streamkit.sources.request import MOST_DOCUMENTS, SourceRequest
from streamkit.units import MB

_COUNTED = re.compile(r"(?P<stem>.*?)(?P<number>\d+)-of-(?P<total>\d+)[^/.]*(?P<ending>[^/]*)", re.S)
_MAY_LIST_SAMPLES = re.compile(r"(?i)\.(?:[ct]sv|jsonl?|ndjson|txt)$")
_CHECKSUMS = re.compile(r"(?i)md5|sha\d|checksum")


def check_series(listing: Listing, skip: bool) -> None:
    """Files named like `train-00001-of-00003` must all be there, and be of one export."""
    unused = set(listing.unused)
    files = {listing[number]: number not in unused for number in listing.search(rb"\d-of-\d")}
    files |= {member.archive: True for member in listing.members.values()}
    present, totals = defaultdict(set), defaultdict(set)
    for name, is_used in files.items():
        if (match := _COUNTED.fullmatch(name)) and not is_media(name):
            series = match["stem"], match["ending"]
            present[series, match["total"]].add(match["number"])
            if is_used:
                totals[series].add(match["total"])
    for (stem, ending), counts in totals.items():
        total = max(counts)
        pattern, found = f"{stem}*-of-{total}*{ending}", len(present[(stem, ending), total])
        if len(counts) > 1:
            raise ConfigError(
                f"{listing.url} holds {stem}* in series of {' and of '.join(sorted(counts))} files, so "
                f"samples may come twice. Remove the older files, or end the source with the glob {pattern}."
            )
        if found < int(total) and not listing.is_one_file:
            gap = f"Only {found:,} of the {int(total):,} files {pattern} are in {listing.url}."
            if not skip:
                raise SampleError(gap)
            listing.left_out.append(gap)


def check_split_names(names: Iterable[str], place: str) -> None:
    """A name that is one slip away from a usual one would take samples out of that split."""
    for name in names:
        as_long = [usual for usual in SPLIT_NAMES if abs(len(usual) - len(name)) <= 1]
        meant = get_close_matches(name.lower(), as_long, 1, 0.66 if len(name) < 6 else 0.8)
        if meant and not split_in(name):
            raise ConfigError(
                f"The split {name!r} in {place} looks like a slip for {meant[0]!r}. Mend it; or, if it is a "
                f"split of its own, rename it to {name}_set."
            )


def names_samples(document: Document, listing: Listing) -> bool:
    """Whether many of the words of a file, which need not be a sound table, are the names of other files."""
    words = document.words()
    # Any file has numbers in it, so they count as names only under a heading such as `id`.
    if not any(map(PATH_HEADING.search, words)):
        words = {word for word in words if not word.isdigit()}
    own = [name for name in listing if not TABLE_NAME.search(name)]
    named = {word for name in own for word in (base_name(name), bare_name(name)) if word in words}
    return len(named) >= (min(len(own), max(2, len(own) / 8), 100) or 1)


def check_left_out_tables(request: SourceRequest, as_found: str) -> None:
    """A file that names the samples holds their labels or splits. `as_found` has flags that do without."""
    listing = request.listing
    numbers = [n for n in listing.unused if _MAY_LIST_SAMPLES.search(listing[n])]
    if request.option or len(numbers) > MOST_DOCUMENTS:
        return
    documents = [one for one in request.documents(numbers) if not _CHECKSUMS.search(one.name)]
    lists = [document for document in documents if names_samples(document, listing)]
    for document in documents if len(listing) <= MOST_DOCUMENTS else ():
        if document.format and document.start(MB).count(b"\n") > 10 * len(listing):
            raise Question(
                f"{document.url} has far more rows than there are files beside it, so it may be the data.",
                {"For its rows": f"{flag('--table', document.name)} --rows", "For the other files": as_found},
            )
    for document in lists:
        if len(lists) > 1 or _says_more_than_names(document):
            raise Question(
                f"{document.url} mentions files of the source, and what it says of them would be left out. "
                "A table needs their paths in a column of their own, set apart by commas or tabs.",
                {"To read it as one": flag("--table", document.name), "To do without it": as_found},
            )


def _says_more_than_names(document: Document) -> bool:
    return re.search(rb"\S[ \t,;|]+\S", document.start(4096)) is not None
