"""HDF5 files: arrays with a sample in each row, or a group or an array for each sample.

Where each file is a sample, they are left to `folders/source.py`.
"""

from streamkit.sources.arrays.hdf5.groups import Hdf5GroupSource
from streamkit.sources.arrays.hdf5.plan import Hdf5Plan, are_pieces
from streamkit.sources.arrays.hdf5.rows import Hdf5RowSource
from streamkit.sources.base import Source
from streamkit.sources.files.listing import File
from streamkit.sources.files.names import extension
from streamkit.sources.files.values import ARRAYS, HDF5, is_media
from streamkit.sources.folders.patterns import Layout
from streamkit.sources.request import SourceRequest


def open_hdf5(request: SourceRequest) -> Source | None:
    """The source for HDF5 files of many samples. None if there are none, or each file is one sample."""
    files = _main_files(request)
    if not files:
        return None
    plan = Hdf5Plan(request, files)
    has_rows = plan.holds_rows() if request.rows is None else request.rows
    if has_rows:
        return Hdf5RowSource(plan)
    return Hdf5GroupSource(plan) if plan.has_ids or request.columns else None


def _main_files(request: SourceRequest) -> list[File]:
    """The HDF5 files, unless they are parts of samples, or strays such as a model's weights."""
    listing, files = request.listing, request.files(*HDF5)
    if not files or request.columns:  # a pattern that starts with a slash is a path in the files
        return files if all(path.startswith("/") for path in (request.columns or {}).values()) else []
    if request.rows:
        return [] if listing.with_extension(*ARRAYS) else files
    if 2 * sum(file.size for file in files) < sum(listing.sizes):
        return []
    layout = request.layout
    if not isinstance(layout, Layout):
        return files
    if set(layout.patterns) <= set(request.raw):
        return []
    # Beside a picture or an array such a file is a part of its sample. Beside a note, its content decides.
    others = any(is_media(one) or extension(one) in ARRAYS for one in layout.patterns.values())
    several = any(split.whole.sum() > 1 for split in layout.splits.values())
    return [] if others and several and not are_pieces(files) else files
