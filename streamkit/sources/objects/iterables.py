"""Samples that only come one after another. They wait in a scratch file, so that they can be mixed."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from xxhash import xxh3_64_intdigest

from streamkit.errors import SampleError
from streamkit.mds.codecs.arrays import is_framework_array, is_tensor
from streamkit.mds.columns import ColumnType, codec_for, infer_type
from streamkit.mds.index import Index
from streamkit.progress import Bar
from streamkit.sources.base import cause_of, is_skippable, own_key
from streamkit.sources.chunks import Chunk, ChunkedSource, ChunkReader
from streamkit.sources.files.scratch import ScratchFile
from streamkit.sources.request import SourceRequest
from streamkit.units import MB

T = TypeVar("T")

_DRY_RUN_SAMPLES, _SHOW_KEYS = 1024, 4
_CHUNK_BYTES, _CHUNK_SAMPLES = 4 * MB, 16_384


def drain(request: SourceRequest, items: Iterable[T], count: Callable[[T], int]) -> Iterator[T]:
    """The items, with a progress bar that counts their samples. A dry run stops after the first few."""
    seen = 0
    with Bar(desc="Reading", unit=" samples", delay=2, leave=False, disable=not request.progress) as bar:
        for item in items:
            yield item
            bar.update(count(item))
            seen += count(item)
            if request.dry_run and seen >= _DRY_RUN_SAMPLES:
                return


def note_on_dry_run(request: SourceRequest, source: ChunkedSource) -> list[str]:
    if request.dry_run and len(source) >= _DRY_RUN_SAMPLES:
        return ["A dry run reads only the first samples, so the counts are not those of all."]
    return []


def _restore(encoding: str, kind: str, data: bytes) -> Any:
    return codec_for(ColumnType(encoding, kind), "file").decode(data)


def _restore_tv_tensor(subclass: type, attributes: dict[str, Any], *stored: Any) -> Any:
    tensor = _restore(*stored).as_subclass(subclass)
    vars(tensor).update(attributes)
    return tensor


def _itself(value: Any) -> Any:
    return value


class _SamplePickler(pickle.Pickler):
    """Pickles equal samples alike, keeps an image's file, and takes no more of a tensor than it shows."""

    def reducer_override(self, value: Any) -> Any:
        kind: type = type(value)
        if is_tensor(value) or isinstance(value, Image.Image):
            column = infer_type(value)
            stored = *column, b"".join(codec_for(column).encode(value).parts)
            if kind.__module__.startswith("torchvision."):  # whose class says what the column holds
                return _restore_tv_tensor, (kind, vars(value), *stored)
            return _restore, stored
        if isinstance(value, Mapping | tuple):  # the user's own class may not be importable
            return _itself, (dict(value) if isinstance(value, Mapping) else tuple(value),)
        if is_framework_array(kind):
            array = np.asarray(value)
            return _itself, (array.tolist() if array.dtype.hasobject else array[()],)
        return NotImplemented


def _pickled(item: Any, number: int, transform: Callable[[Any], Any] | None) -> bytes | SampleError:
    """An item's sample as bytes. It is pickled at once, since a generator may fill the same array again."""
    file = io.BytesIO()
    pickler = _SamplePickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # or the bytes would depend on which equal values are the same object
    try:
        pickler.dump(transform(item) if transform else item)
    except Exception as error:
        if not is_skippable(error):
            raise
        return SampleError(f"Sample {number} could not be made: {type(error).__name__}: {cause_of(error)}.")
    return file.getvalue()


class SpoolReader(ChunkReader):
    """Reads pickled samples back. Only the coordinator does that, and the workers unpickle them."""

    def __init__(self, scratch: ScratchFile) -> None:
        self._scratch, self.adds_key = scratch, True

    def read(self, chunk: Chunk, rows: np.ndarray) -> Sequence[Any]:
        samples = self._scratch.load(chunk.address)
        return [samples[row] for row in rows.tolist()]

    def sample(self, name: str, row: int, value: Any) -> Any:
        sample = pickle.loads(value)
        lacks_key = isinstance(sample, Mapping) and sample and "key" not in sample
        return {"key": str(self.first_key + row), **sample} if lacks_key and self.adds_key else sample

    def keys(self, chunk: Chunk) -> Iterable[str]:
        if not self.has_keys:
            return super().keys(chunk)
        samples = self.read_many(list(self.rows_of(chunk, np.arange(chunk.rows))))
        return [
            own_key(sample) or made_up for sample, made_up in zip(samples, super().keys(chunk), strict=True)
        ]

    def describe_row(self, name: str, row: int) -> str:
        return f"Sample {row}"


class IterableSource(ChunkedSource):
    """All that an iterable gives, read once. A chunk's version is the hash of its samples."""

    reader: SpoolReader
    is_private = is_nameless = applies_transform = True

    def __init__(self, request: SourceRequest) -> None:
        scratch, chunks = request.scratch(), list[Chunk]()
        held: list[bytes | SampleError] = []
        first = size = 0

        def save() -> None:
            sums = [xxh3_64_intdigest(data) if isinstance(data, bytes) else 0 for data in held]
            version = xxh3_64_intdigest(np.array(sums, "<u8").tobytes())
            chunks.append(Chunk("", first, len(held), size, version, scratch.save(held)))

        for number, item in enumerate(drain(request, request.source, lambda _: 1)):
            data = _pickled(item, number, request.transform)
            held.append(data)
            if isinstance(data, SampleError) and not request.skip:
                raise data
            size += len(data) if isinstance(data, bytes) else 0
            if size >= _CHUNK_BYTES or len(held) == _CHUNK_SAMPLES:
                save()
                held, first, size = [], number + 1, 0
        save()
        super().__init__({"": chunks}, SpoolReader(scratch))
        self.reader.adds_key = False
        self.reader.has_keys = any(map(own_key, self.read_many(range(min(len(self), _SHOW_KEYS)))))
        self.reader.adds_key = True
        self.description = f"the samples of a {type(request.source).__name__}"
        self.notes = note_on_dry_run(request, self)

    def continue_from(self, base: Index) -> None:
        self.reader.adds_key = "key" in base.schema.names
