"""HDF5 files: arrays with a sample in each row, or a group or an array for each sample.

Where each file is a sample, they are left to `folder.py`.
"""

from streamkit.sources.arrays.hdf5.file import HDF5
from streamkit.sources.arrays.hdf5.groups import Hdf5GroupSource
from streamkit.sources.arrays.hdf5.plan import Hdf5Plan, are_pieces
from streamkit.sources.arrays.hdf5.rows import Hdf5RowSource
from streamkit.sources.base import Source
from streamkit.sources.detect import register
from streamkit.sources.files.listing import File
from streamkit.sources.files.names import extension
from streamkit.sources.files.values import ARRAYS
from streamkit.sources.folders.patterns import Layout
from streamkit.sources.request import SourceRequest


@register()
def open_hdf5(request: SourceRequest) -> Source | None:
    if not (files := _main_files(request)):
        return None
    plan = Hdf5Plan(request, files)
    if plan.holds_rows() if request.rows is None else request.rows:
        return Hdf5RowSource(plan)
    return Hdf5GroupSource(plan) if plan.has_ids or request.columns else None


@register("rows")
@register("columns")
def open_hdf5_as_asked(request: SourceRequest) -> Source | None:
    return open_hdf5(request) if request.option else None


def _main_files(request: SourceRequest) -> list[File]:
    """The HDF5 files, unless they are parts of samples, or strays such as a model's weights."""
    listing, files = request.listing, request.files(*HDF5)
    if not files or request.columns:  # a pattern that starts with a slash is a path in the files
        return files if all(path.startswith("/") for path in (request.columns or {}).values()) else []
    if request.rows:
        return [] if listing.with_extension(*ARRAYS) else files
    if 2 * sum(file.size for file in files) < sum(listing.sizes):
        return []
    if not isinstance(layout := request.layout, Layout):
        return files
    if set(layout.patterns) <= set(request.raw):
        return []
    others = any(extension(pattern) not in HDF5 for pattern in layout.patterns.values())
    several = any(split.whole.sum() > 1 for split in layout.splits.values())
    return [] if others and several and not are_pieces(files) else files
