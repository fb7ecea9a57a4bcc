"""Stage 2: bytes become values. The codecs themselves, one for each type of column, are in `mds/`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from streamkit.mds.annotated import settled
from streamkit.mds.decoder import Decoder
from streamkit.read.stages.fetch import StoredColumn, StoredSample
from streamkit.read.stages.spec import SampleSpec, value_at

#: The bytes of an image file within which its EXIF data is looked for.
_HEADER = 4096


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
    if not any(b"exif" in bytes(parts.get(photo, b"")[:_HEADER]).lower() for photo in spec.unsettled):
        return stored
    data, names = whole().data, [name for name in (*kinds, "annotations", "info") if name in decoder.codecs]
    witnesses = Decoder(decoder.schema, names, as_files=True)
    values = witnesses.build(witnesses.split(data) if isinstance(data, bytes) else data, stored.nulls)
    changed = {column: file.data for column, file in settled(values, kinds, "It").items() if column in parts}
    return stored._replace(data={**parts, **changed})


def decode_column(column: StoredColumn, rows: Any, stacked: bool) -> Any:
    """A direct column as a batch holds it or, unless `stacked`, as each sample would. Nothing is copied."""
    if (layout := column.layout) is None:
        return rows
    shape = (len(rows), *layout.shape)
    array = rows.view(layout.dtype).reshape(shape) if rows.size else np.empty(shape, layout.dtype)
    if stacked:
        return layout.to_tensor(array)
    return [layout.to_value(array[row, ...]) for row in range(len(array))]
