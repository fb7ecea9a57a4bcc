"""ADE20K's scene parsing release: images and masks in parallel folders, and a file that names the classes."""

from array import array
from dataclasses import replace

from streamkit.errors import ConfigError
from streamkit.sources.base import Source
from streamkit.sources.documents.document import Document
from streamkit.sources.folders.patterns import Layout
from streamkit.sources.folders.source import FolderSource
from streamkit.sources.request import SourceRequest

_CLASS_FILE = "objectInfo150.txt"


def open_ade20k(request: SourceRequest) -> Source | None:
    """The source for ADE20K: the samples that the files' names give, and the classes in its class file."""
    listing = request.listing
    found = [n for n in listing.search(_CLASS_FILE.encode()) if listing[n].endswith(_CLASS_FILE)]
    if len(found) != 1:
        return None
    layout = request.layout
    if not isinstance(layout, Layout) or layout.labelled:
        return None
    others = array("q", (number for number in layout.unmatched if number not in found))
    source = FolderSource(request, replace(layout, unmatched=others, description="ADE20K's images and masks"))
    source.metadata = {"classes": _classes(*request.documents(found))}
    return source


def _classes(document: Document) -> dict[str, str]:
    """The classes by number. Below its header, a line has a class's number, three counts and its name."""
    lines = document.text.split("\n")
    rows = [line.strip().split(maxsplit=4) for line in lines if line.strip()][1:]
    if not rows or not all(len(row) == 5 and row[0].isdecimal() for row in rows):
        raise ConfigError(
            f"{document.url} does not have the columns Idx, Ratio, Train, Val and Name. Restore or remove it."
        )
    return {row[0]: row[4] for row in rows}
