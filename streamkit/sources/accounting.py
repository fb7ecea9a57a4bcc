"""Checks that hold for several kinds of source, against samples or labels that would be lost or doubled."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from streamkit.errors import ConfigError, SampleError
from streamkit.quoting import flag
from streamkit.sources.documents.document import TABLE_NAME, Document
from streamkit.sources.files.listing import Listing
from streamkit.sources.files.names import PATH_HEADING, bare_name, base_name
from streamkit.sources.files.values import is_media
from streamkit.sources.question import Question
from streamkit.sources.request import MOST_DOCUMENTS, SourceRequest
from streamkit.sources.tables.parsing import read_table
from streamkit.units import MB

#: `train-00001-of-00003.parquet`; and with no count, `part-001.jsonl` or `001.tar`.
_IN_A_SERIES = re.compile(
    r"(?P<stem>.*?)(?<!\d)(?P<number>\d+)"
    r"(?:-of-(?P<total>\d+)[^/.]*|(?<=\d{3})(?<!\d{7})(?=\.tar)|(?P<piece>))(?P<ending>\.[^/\d][^/]*)",
    re.S,
)
_PIECE = re.compile(r"(?:shard|part|chunk)[-_.]?$")
_CHECKSUMS = re.compile(r"(?i)md5|sha\d|checksum")
#: A file that names this many others is about them, however large the source.
_MANY_NAMES = 10


def check_series(listing: Listing, skip: bool) -> None:
    """The files of a numbered series must all be there, and be of one export."""
    unused = set(listing.unused)
    files = {listing[n]: n not in unused for n in listing.search(rb"\d-of-\d|shard|part|chunk")}
    files |= {member.archive: True for member in listing.members.values()}
    numbers, totals = defaultdict(set), defaultdict(set)
    for name, is_used in files.items():
        match = _IN_A_SERIES.fullmatch(name)
        if match and not is_media(name) and (match["piece"] is None or _PIECE.search(match["stem"])):
            series = match["stem"], match["ending"]
            numbers[series, match["total"]].add(int(match["number"]))
            if is_used:
                totals[series].add(match["total"])
    for (stem, ending), counts in totals.items():
        total = max(counts, key=str)
        found, pattern = numbers[(stem, ending), total], f"{stem}*{f'-of-{total}*' if total else ''}{ending}"
        if len(counts) > 1:
            raise ConfigError(
                f"{listing.url} holds {stem}* in series of {' and of '.join(sorted(map(str, counts)))} "
                "files, so samples may come twice. Remove the older files, or end the source with the glob "
                f"{pattern}."
            )
        wanted = int(total or max(found) - min(found) + 1)
        if len(found) < wanted and not (listing.is_one_file and len(files) == 1):
            gap = f"Only {len(found):,} of the {wanted:,} files {pattern} are in {listing.url}."
            if not skip:
                raise SampleError(gap)
            listing.left_out.append(gap)


def about_samples(documents: Sequence[Document], listing: Listing) -> list[Document]:
    """Those among whose words are many of the other files' names. They need not be sound tables."""
    words = {document: _words(document) for document in documents}
    wanted, named, count = set().union(*words.values()), set(), 0
    if not wanted:
        return []
    for name in listing:
        if not TABLE_NAME.search(name):
            named |= wanted & {base_name(name), bare_name(name)}
            count += 1
    enough = min(count // 2 + 1, max(3, count / 8), _MANY_NAMES)
    return [document for document, own in words.items() if len(own & named) >= enough]


def _words(document: Document) -> set[str]:
    words = set()
    with suppress(SampleError):  # a damaged file says nothing
        if document.is_columnar:
            columns = read_table(document, most=1).columns
            words = {base_name(str(cell)) for cells in (columns, *columns.values()) for cell in cells}
        else:
            words = document.words()
    # Any file has numbers in it, so they count as names only in a table with a heading such as `id`.
    has_ids = any(map(PATH_HEADING.search, words)) and document.format
    return {word for word in words if has_ids or not word.isdigit()}


def check_left_out_tables(request: SourceRequest, as_found: str) -> None:
    """A file that names the samples holds their labels or splits. `as_found` has flags that do without."""
    if request.option:
        return
    listing = request.listing
    texts = [n for n in listing.unused if TABLE_NAME.search(listing[n]) or listing[n].endswith(".txt")]
    documents = [one for one in request.documents(texts)[:MOST_DOCUMENTS] if not _CHECKSUMS.search(one.name)]
    has_few_files = len(listing) <= MOST_DOCUMENTS
    for document in documents:
        if has_few_files and document.format and document.start(MB).count(b"\n") > 10 * len(listing):
            raise Question(
                f"{document.url} has far more rows than there are files beside it, so it may be the data.",
                {"For its rows": f"{flag('--table', document.name)} --rows", "For the other files": as_found},
            )
    lists = about_samples(documents, listing)
    for document in lists:
        # One list of nothing but names adds nothing, but several are splits.
        if len(lists) > 1 or document.is_columnar or re.search(rb"\S[ \t,;|]+\S", document.start(4096)):
            raise Question(
                f"{document.url} mentions files of the source, and what it says of them would be left out. "
                "A table needs their paths in a column of their own, set apart by commas or tabs.",
                {"To read it as one": flag("--table", document.name), "To do without it": as_found},
            )
