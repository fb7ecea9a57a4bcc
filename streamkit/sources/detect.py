"""Deciding what a source is: the first opener in one ordered list that knows it, or a question."""

import logging
from collections.abc import Callable, Collection

from streamkit.errors import ConfigError
from streamkit.quoting import visible
from streamkit.sources.accounting import check_series
from streamkit.sources.arrays.hdf5.source import open_hdf5
from streamkit.sources.arrays.mosaic import open_mosaic
from streamkit.sources.arrays.source import open_arrays
from streamkit.sources.base import Source
from streamkit.sources.detection.ade20k import open_ade20k
from streamkit.sources.detection.coco import open_coco
from streamkit.sources.detection.voc import open_voc
from streamkit.sources.detection.yolo import open_yolo
from streamkit.sources.documents.splits import check_split_names
from streamkit.sources.files.names import printable
from streamkit.sources.files.source import FileSource
from streamkit.sources.folders.source import open_folder
from streamkit.sources.objects.frames import open_frame
from streamkit.sources.objects.hugging_face import open_hugging_face
from streamkit.sources.objects.sequences import open_objects
from streamkit.sources.request import SourceRequest
from streamkit.sources.tables.choice import open_tables
from streamkit.sources.tables.source import open_listed_files

log = logging.getLogger("streamkit")

#: It gives None for data that is not of its kind, and raises a `Question` where it would have to guess.
Opener = Callable[[SourceRequest], Source | None]

#: From the strongest evidence to the weakest, each with the values of `request.option` that it answers.
OPENERS: list[tuple[Opener, Collection[str]]] = [
    (open_hugging_face, ["items"]),
    (open_frame, ["items"]),
    (open_objects, ["items"]),
    (open_mosaic, [""]),
    (open_yolo, ["", "named"]),  # before VOC, since those who convert to YOLO keep their XML files
    (open_voc, [""]),
    (open_tables, ["", "named", "table", "rows"]),
    (open_hdf5, ["", "rows", "columns"]),
    (open_arrays, ["rows"]),
    (open_ade20k, [""]),
    (open_coco, ["", "named", "coco"]),
    (open_listed_files, [""]),
    (open_folder, ["", "columns"]),
]


def detect(request: SourceRequest) -> Source:
    """The source that the request means. Raises a `Question` if it can be read in several ways."""
    found = (opener(request) for opener, options in OPENERS if request.option in options)
    source = next(source for source in found if source is not None)  # the last to answer never declines
    if request.optional and not isinstance(source, FileSource):
        raise ConfigError("`optional` is for samples of whole files, not for rows or items. Leave it out.")
    if not request.option:
        check_split_names(source.split_names, request.listing.url)
    if source.listing:
        check_series(source.listing, request, of_rows=not isinstance(source, FileSource))
        if source.listing.left_out and not request.progress:  # the upload prints nothing then
            log.warning(
                "%s", visible(printable(f"In {source.listing.url}: {' '.join(source.listing.left_out)}"))
            )
    return source
