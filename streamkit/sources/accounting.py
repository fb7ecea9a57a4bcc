"""Checks that hold for several kinds of source, against samples or labels that would be lost or doubled."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from streamkit.errors import ConfigError, SampleError
from streamkit.quoting import flag
from streamkit.sources.documents.document import TABLE_NAME, Document
from streamkit.sources.files.listing import Listing
from streamkit.sources.files.names import PATH_HEADING, bare_name, base_name, split_in, split_kind
from streamkit.sources.files.values import is_media
from streamkit.sources.question import Question
from streamkit.sources.request import MOST_DOCUMENTS, SourceRequest
from streamkit.sources.tables.parsing import read_table
from streamkit.units import MB

#: `train-00001-of-00003.parquet`; and with no count, `part-001.jsonl` or `001.tar`. A hash may follow.
_IN_A_SERIES = re.compile(
    r"(?P<stem>.*?)(?<!\d)(?P<number>\d+)"
    r"(?:-of-(?P<total>\d+)[^/.]*|(?<=\d{3})(?<!\d{7})(?=\.tar)|(?P<piece>|-[-0-9a-f]{32,}))"
    r"(?P<ending>\.[^/\d][^/]*)",
    re.S,
)
_PIECE = re.compile(r"(?:shard|part|chunk)[-_.]?$")
_SERIES_WORD = rb"\d-of-\d|shard|part|chunk"
_NO_LABELS = re.compile(r"(?i)md5|sha\d|checksum|readme|\.(?:md|py|ipynb|html|log)$")
#: A file that names this many others is about them, however large the source.
_MANY_NAMES = 10


def check_series(listing: Listing, request: SourceRequest, of_rows: bool) -> None:
    """Raise unless each file of a numbered series is there, once. With `of_rows`, any file may be in one."""
    unused = set(listing.unused)
    files = dict.fromkeys(request.own_files.unchosen, False)
    files |= {listing[n]: n not in unused for n in listing.search(rb"\d" if of_rows else _SERIES_WORD)}
    files |= {member.archive: True for member in listing.members.values()}
    numbers, totals, taken = defaultdict(set), defaultdict(set), dict[object, str]()
    for name, is_used in files.items():
        match = _IN_A_SERIES.fullmatch(name)
        # Spark skips the numbers that have no rows in a partition.
        if not match or is_media(name) or (match["piece"] and "=" in name):
            continue
        series, total, number = (match["stem"], match["ending"]), match["total"], int(match["number"])
        numbers[series, total].add(number)
        if is_used and (of_rows or match["piece"] is None or _PIECE.search(match["stem"])):
            totals[series].add(total)
            twin = taken.setdefault((series, total, number), name)
            if total and twin != name:
                raise ConfigError(
                    f"{twin} and {name} in {listing.url} have one number, so samples may come twice. Remove "
                    "the older files."
                )
    for (stem, ending), counts in totals.items():
        total = max(counts, key=str)
        found, pattern = numbers[(stem, ending), total], f"{stem}*{f'-of-{total}*' if total else ''}{ending}"
        if len(counts) > 1:
            raise ConfigError(
                f"{listing.url} holds {stem}* in series of {' and of '.join(sorted(map(str, counts)))} "
                "files, so samples may come twice. Remove the older files, or end the source with "
                f"{flag('the glob', pattern)}."
            )
        wanted = int(total or max(found) - min(found) + 1)
        # Years, ids and offsets are numbers too, but they do not count up from 0 or 1.
        counts_up = min(found) <= 1 and 2 * len(found) > wanted
        is_counted = total or counts_up or _PIECE.search(stem) or ".tar" in ending
        if is_counted and len(found) < wanted and not (listing.is_one_file and len(files) == 1):
            gap = f"Only {len(found):,} of the {wanted:,} files {pattern} are in {listing.url}."
            if not request.skip:
                raise SampleError(gap)
            listing.left_out.append(gap)


def documents_naming_files(documents: Sequence[Document], listing: Listing) -> dict[Document, set[str]]:
    """The documents that mention many of the source's other files, each with the names that it mentions.

    They need not be tables.
    """
    words = {document: _words(document) for document in documents}
    wanted, named, count = set().union(*words.values()), set(), 0
    own_names = {document.name for document in documents}
    if not wanted:
        return {}
    for name in listing:
        if not (TABLE_NAME.search(name) or name in own_names):
            named |= wanted & {base_name(name), bare_name(name)}
            count += 1
    most, found = count // 2 + 1, {}
    for document, own in words.items():
        names = own & named
        numbers = set(filter(str.isdigit, names))
        # Any file has numbers in it. So it takes many, and in a table also a heading such as `id`.
        has_ids = any(map(PATH_HEADING.search, own))
        enough = min(most, max(3, count / 8))
        by_name = len(names - numbers) >= min(enough, _MANY_NAMES)
        by_number = (has_ids and len(numbers) >= enough) if document.format else len(numbers) >= max(most, 5)
        lists_a_split = split_in(document.name) and names and names == own
        if by_name or by_number or lists_a_split:
            found[document] = names
    return found


def _words(document: Document) -> set[str]:
    """The names and words at the start of a document, in any format."""
    with suppress(SampleError):  # a damaged file says nothing
        if document.is_columnar:
            columns = read_table(document, most=1).columns
            return {base_name(str(cell)) for cells in (columns, *columns.values()) for cell in cells}
        if _is_likely_text(document.name) or b"\0" not in document.start(4096):
            return document.words()
    return set()


def _is_likely_text(name: str) -> bool:
    return name.endswith(".txt") or bool(TABLE_NAME.search(name))


def check_left_out_tables(request: SourceRequest, as_found: str, has_classes: bool = False) -> None:
    """Raise a `Question` if an unused file names the samples, and so may hold their labels or splits.

    `as_found` has the flags that upload the source without that file.
    """
    if request.option:
        return
    listing = request.listing
    spare = request.documents(n for n in listing.unused if not is_media(listing[n]))
    spare.sort(key=lambda document: not _is_likely_text(document.name))
    documents = [one for one in spare[:MOST_DOCUMENTS] if not _NO_LABELS.search(one.name)]
    has_few_files = len(listing) <= MOST_DOCUMENTS and not has_classes
    for document in documents:
        if has_few_files and document.format and document.start(MB).count(b"\n") > 10 * len(listing):
            raise Question(
                f"{document.url} has far more rows than there are files beside it, so it may be the data.",
                {"For its rows": f"{flag('--table', document.name)} --rows", "For the other files": as_found},
            )
    lists = documents_naming_files(documents, listing)
    for document, names in lists.items():
        # A list of nothing but names adds at most a split, which the files' own paths may give too.
        split = split_kind(document.name)
        if split:
            for name in listing:
                if split_kind(name) == split:
                    names -= {base_name(name), bare_name(name)}
        divides = names and (len(lists) > 1 or split not in ("", "train"))
        if divides or document.is_columnar or re.search(rb"\S[ \t,;|]+\S", document.start(4096)):
            raise Question(
                f"{document.url} mentions files of the source, and what it says of them would be left out. "
                "A table needs their paths in a column of their own, set apart by commas or tabs.",
                {"To read it as one": flag("--table", document.name), "To do without it": as_found},
            )
