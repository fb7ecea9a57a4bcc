"""Stage 2: bytes become values. The codecs themselves, one for each type of column, are in `mds/`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from streamkit.mds.annotated import may_be_tagged, settled_files
from streamkit.read.stages.fetch import StoredColumn, StoredSample
from streamkit.read.stages.spec import SampleSpec, value_at


def decode_sample(spec: SampleSpec, stored: StoredSample, lazily: bool) -> Any:
    """The sample, with None for its direct columns. Unless `lazily`, image files' pixels are read too."""
    parts = spec.decoder.split(stored.data) if isinstance(stored.data, bytes) else stored.data
    sample = spec.build(parts, stored.nulls)
    for path in () if lazily else spec.lazy_images:
        if isinstance(image := value_at(sample, path), Image.Image):
            image.load()
    return sample


def with_settled_photos(
    spec: SampleSpec, stored: StoredSample, whole: Callable[[], StoredSample]
) -> StoredSample:
    """Does for an earlier release's sample what an upload does now. `whole` reads all of its columns."""
    decoder, kinds = spec.decoder, spec.meaning.kinds
    parts = decoder.split(stored.data) if isinstance(stored.data, bytes) else stored.data
    if not may_be_tagged(parts, kinds):
        return stored
    data = whole().data
    changed = settled_files(
        decoder, kinds, decoder.split(data) if isinstance(data, bytes) else data, stored.nulls
    )
    return stored._replace(data={column: changed.get(column, part) for column, part in parts.items()})


def decode_column(column: StoredColumn, rows: Any, stacked: bool) -> Any:
    """A direct column as a batch holds it or, unless `stacked`, as each sample would. Nothing is copied."""
    if (layout := column.layout) is None:
        return rows
    shape = (len(rows), *layout.shape)
    array = rows.view(layout.dtype).reshape(shape) if rows.size else np.empty(shape, layout.dtype)
    if stacked:
        return layout.to_tensor(array)
    return [layout.to_value(array[row, ...]) for row in range(len(array))]
