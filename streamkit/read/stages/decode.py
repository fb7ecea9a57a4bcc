"""Stage 2: bytes become values. The codecs themselves, one for each type of column, are in `mds/`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from streamkit.cache.reader import cells_of
from streamkit.mds.annotated import may_be_tagged, settled_files
from streamkit.read.stages.fetch import StoredColumn, StoredSample
from streamkit.read.stages.spec import SampleSpec, value_at


def decode_sample(spec: SampleSpec, stored: StoredSample, lazily: bool) -> Any:
    """The sample, with None for its direct columns. Unless `lazily`, image files' pixels are read too."""
    sample = spec.build(cells_of(spec.decoder, stored.data), stored.nulls)
    if not lazily:
        for path in spec.lazy_images:
            image = value_at(sample, path)
            if isinstance(image, Image.Image):
                image.load()
    return sample


def with_settled_photos(
    spec: SampleSpec, stored: StoredSample, whole: Callable[[], StoredSample]
) -> StoredSample:
    """Does for an earlier release's sample what an upload does now. `whole` reads all of its columns."""
    decoder, kinds = spec.decoder, spec.meaning.kinds
    cells = cells_of(decoder, stored.data)
    if not may_be_tagged(cells, kinds):
        return stored
    changed = settled_files(decoder, kinds, cells_of(decoder, whole().data), stored.nulls)
    return stored._replace(data={column: changed.get(column, cell) for column, cell in cells.items()})


def decode_column(column: StoredColumn, rows: Any, stacked: bool) -> Any:
    """A direct column as a batch holds it or, unless `stacked`, as each sample would. Nothing is copied."""
    layout = column.layout
    if layout is None:
        return rows
    shape = (len(rows), *layout.shape)
    array = rows.view(layout.dtype).reshape(shape) if rows.size else np.empty(shape, layout.dtype)
    if stacked:
        return layout.to_tensor(array)
    return [layout.to_value(array[row, ...]) for row in range(len(array))]
