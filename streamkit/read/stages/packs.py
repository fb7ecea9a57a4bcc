"""Documents packed into rows of one length. A row is made from one shard, when it is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from streamkit.augment.jit import kernel
from streamkit.cache.folder import CacheFolder
from streamkit.cache.provider import Origin
from streamkit.cache.reader import RawSample, ShardReader, cells_of
from streamkit.errors import SampleError
from streamkit.mds.decoder import Decoder
from streamkit.mds.index import Index
from streamkit.mds.schema import Schema
from streamkit.order.hashing import Ints, hash_each
from streamkit.units import MB

if TYPE_CHECKING:
    import pyarrow as pa

#: The label that no loss counts.
IGNORED = -100
#: Stored columns that speak of a document by itself. With `attention_mask`, documents would attend to each
#: other.
OUTDATED = ("attention_mask", "position_ids")
_IDLE_ROWS = 4096  # read from other shards, after which a shard's layout is dropped
_READ_AT_ONCE = 2 * MB


@dataclass(frozen=True, eq=False)
class Packing:
    """How one stream is packed."""

    column: str
    length: int
    cut: bool
    #: The columns that are packed alongside, with the type that each gets.
    companions: Mapping[str, str]
    #: The stored columns that are read.
    read: Sequence[str]
    #: The documents' numbers, ascending; None for all.
    documents: Ints | None
    #: By shard.
    rows: Ints

    @cached_property
    def index(self) -> Index:
        """Describes a row."""
        types = {"input_ids": "int64", "labels": "int64", "position_ids": "int64", **self.companions}
        schema = Schema.flat({name: f"ndarray:{kind}:{self.length}" for name, kind in types.items()})
        return Index(schema, (), dict.fromkeys(types, (self.length,)))


def lengths_in(rows: pa.Table, column: str, index: Index) -> Ints:
    """The length of each value in a column, from the catalog's `rows`. None has the length -1."""
    if f"{column}_length" in rows.column_names:
        return np.asarray(rows[f"{column}_length"].fill_null(-1).to_numpy(), np.int64)
    shape = (index.joined.shapes or {}).get(column)
    return np.full(len(rows), shape[0] if shape else -1)


@kernel("int64[::1](int64[::1], int64)")
def _best_fit(sizes: Any, length: Any) -> Any:
    """The row of each piece: the fullest one that has room for it."""
    # The rows are in linked lists by the room that they have left, and the lists are counted in blocks of 64.
    first, following = np.full(length + 64, -1), np.empty(len(sizes), np.int64)
    in_block, rows, count = np.zeros(length // 64 + 2, np.int64), np.empty(len(sizes), np.int64), 0
    for piece in range(len(sizes)):
        room = sizes[piece]
        while room < length and first[room] < 0:
            room = room + 1 if in_block[room // 64] else (room // 64 + 1) * 64
        if room >= length:
            room, rows[piece], count = length, count, count + 1
        else:
            rows[piece], first[room] = first[room], following[first[room]]
            in_block[room // 64] -= 1
        left = room - sizes[piece]
        following[rows[piece]], first[left] = first[left], rows[piece]
        in_block[left // 64] += 1
    return rows


def count_rows(lengths: Ints, length: int, cut: bool) -> int:
    """How many rows some documents fill, whichever of equal length are put together."""
    if cut:
        return -(-int(lengths.sum()) // length)
    whole, rest = np.divmod(lengths, length)
    rest = np.sort(rest[rest > 0])[::-1].copy()
    return int(whole.sum()) + int(_best_fit(rest, length).max(initial=-1)) + 1


class _Layout(NamedTuple):
    """A shard's pieces of documents, row by row."""

    documents: Ints
    starts: Ints  # in the document
    sizes: Ints
    firsts: Ints  # by row: its first piece

    @staticmethod
    def of(documents: Ints, lengths: Ints, packing: Packing, variant: int) -> _Layout:
        """Pack a shard's documents. A `variant` other than 0 shuffles them first."""
        length = packing.length
        if variant:
            order = np.argsort(hash_each(variant, documents))
            documents, lengths = documents[order], lengths[order]
        # End to end; or, to be kept whole, each from the start of a row.
        spans = lengths if packing.cut else -(-lengths // length) * length
        begins = np.cumsum(spans) - spans
        edges = np.union1d(begins, np.arange(0, spans.sum(), length))
        owners = np.searchsorted(begins, edges, "right") - 1
        starts = edges - begins[owners]
        sizes, rows = np.minimum(lengths[owners] - starts, length - edges % length), edges // length
        if not packing.cut:
            longest_first = np.argsort(-sizes, kind="stable")
            rows[longest_first] = _best_fit(sizes[longest_first], length)
        by_row = np.argsort(rows, kind="stable")
        columns = (np.asarray(each[by_row], np.uint32) for each in (documents[owners], starts, sizes))
        return _Layout(*columns, np.cumsum(np.bincount(rows + 1)))  # type: ignore[arg-type,call-arg]


class PackReader(ShardReader):
    """Numbers and reads rows in place of samples.

    The documents' lengths come from each shard itself, so it holds nothing for those that it is not reading.
    """

    def __init__(self, origins: Sequence[Origin], packings: Sequence[Packing], cache: CacheFolder) -> None:
        self._packings = packings
        self._documents = [
            Decoder(o.index.joined.schema, p.read) for o, p in zip(origins, packings, strict=True)
        ]
        layers = [
            o.index.layers_for(decoder.root) for o, decoder in zip(origins, self._documents, strict=True)
        ]
        super().__init__(origins, layers, cache)
        self.files.by_range = False
        first_shards = np.searchsorted(self.streams, self.streams)
        #: By shard: the number of its first document in its stream.
        self._firsts = self.starts[:-1] - self.starts[first_shards]
        self.starts = np.cumsum(np.concatenate([[0], *(packing.rows for packing in packings)]))
        self.sample_bytes = 8 * packings[0].length * len(packings[0].index.schema.names)
        self._layouts: dict[tuple[int, int], _Layout] = {}
        self._used: dict[tuple[int, int], int] = {}
        self._count = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layouts": {}, "_used": {}}

    def read_by_number(self, sample: int, variant: int = 0) -> RawSample:
        shard, row = self.locate_one(sample)
        return self.read_one(shard, row, variant)

    def read_one(self, shard: int, row: int, variant: int = 0) -> RawSample:
        """Build a row from the pieces of its documents."""
        packing, layout = self._packings[self.streams[shard]], self._layout(shard, variant)
        pieces = slice(*layout.firsts[row : row + 2])
        tokens, positions = np.zeros(packing.length, np.int64), np.arange(packing.length)
        columns = {name: np.zeros(packing.length, kind) for name, kind in packing.companions.items()}
        sizes = layout.sizes[pieces].tolist()
        places = [0, *np.cumsum(sizes).tolist()]
        for number, start, (low, high) in zip(
            layout.documents[pieces].tolist(), layout.starts[pieces].tolist(), pairwise(places), strict=True
        ):
            document, own = self._document(shard, number), slice(start, start + high - low)
            for name, column in [(packing.column, tokens), *columns.items()]:
                column[low:high] = self._checked(document[name][own], column, name, shard, number)
            if not np.all(document.get("attention_mask", True)):
                raise self._refusal(
                    shard, number, "is padded, as its `attention_mask` shows. Tokenise without padding"
                )
        # The padding counts as one more document.
        positions -= np.repeat(places, [*sizes, packing.length - places[-1]])
        labels = columns.get("labels", tokens).copy()
        labels[places[:-1]] = labels[places[-1] :] = IGNORED
        columns |= {"input_ids": tokens, "labels": labels, "position_ids": positions}
        return RawSample({name: column.tobytes() for name, column in columns.items()})

    def _document(self, shard: int, row: int) -> Any:
        decoder, (data, nulls) = self._documents[self.streams[shard]], super().read_one(shard, row)
        return decoder.build(cells_of(decoder, data), nulls)

    def _checked(self, values: Any, column: np.ndarray, name: str, shard: int, row: int) -> np.ndarray:
        array = np.asarray(
            values.float() if isinstance(values, torch.Tensor) and values.is_floating_point() else values
        )
        if array.ndim != 1 or array.dtype.kind not in ("biuf" if column.dtype.kind == "f" else "biu"):
            raise self._refusal(
                shard,
                row,
                f"has no row of whole numbers in {name!r}. Leave that out with `columns`, or store "
                "fractions as an array",
            )
        return array

    def _refusal(self, shard: int, row: int, fault: str) -> SampleError:
        url = self.origins[self.streams[shard]].url
        return SampleError(f"Sample {self._firsts[shard] + row} of {url} cannot be packed: it {fault}.")

    def _layout(self, shard: int, variant: int) -> _Layout:
        """How a shard's documents lie in rows. It is kept while the shard is being read."""
        key, self._count = (shard, variant), self._count + 1
        self._used[key] = self._count
        layout = self._layouts.get(key)
        if layout is None:
            for other, used in self._used.copy().items():
                if used < self._count - _IDLE_ROWS:
                    self._layouts.pop(other, None)
                    self._used.pop(other, None)
            packing = self._packings[self.streams[shard]]
            first, count = self._firsts[shard], self.infos[shard].samples
            documents = np.arange(count)
            if packing.documents is not None:
                low, high = np.searchsorted(packing.documents, [first, first + count])
                documents = packing.documents[low:high] - first
            layout = self._layouts[key] = _Layout.of(
                documents, self._lengths(shard, documents), packing, variant
            )
            if len(layout.firsts) - 1 != self.starts[shard + 1] - self.starts[shard]:
                raise self._refusal(
                    shard, 0, "and its neighbours differ from the catalog. Run `streamkit catalog --rebuild`"
                )
        return layout

    def _lengths(self, shard: int, documents: Ints) -> Ints:
        """The documents' numbers of tokens, measured in the shard itself."""
        from streamkit.catalog.rows import rows_of

        stream = self.streams[shard]
        column, index = self._packings[stream].column, self.origins[stream].index
        file, layer = next(
            pair
            for pair in zip(self.files_of(shard), self.layers[stream], strict=True)
            if column in pair[1].fields
        )
        lengths = []
        for some in np.array_split(
            documents, min(self.files.infos[file].raw.size // _READ_AT_ONCE + 1, len(documents))
        ):
            data, starts, ends = self.files.read_many(np.full(len(some), file), some)
            bodies = [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
            lengths.append(lengths_in(rows_of(layer.index.schema, bodies, {}), column, index))
        return np.concatenate(lengths)


def with_boundaries(batch: Any) -> Any:
    """A batch of rows, with what transformers needs to keep its documents from attending to each other."""
    positions = batch.get("position_ids") if isinstance(batch, dict) else None
    if not isinstance(positions, torch.Tensor):
        return batch
    edges = np.append(np.flatnonzero(positions.numpy() == 0), positions.numel()).astype(np.int32)
    starts, longest = torch.from_numpy(edges), int(np.diff(edges).max())
    return batch | {
        "cu_seq_lens_q": starts,
        "cu_seq_lens_k": starts,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": False,  # with a cache, SDPA ignores `position_ids` when it makes its mask
    }
