"""Keys and other values of a catalog as 64-bit hashes, which are cheap to keep and to compare."""

from collections.abc import Iterable
from itertools import chain, repeat

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from streamkit.order.hashing import Hashes

#: `--split` goes by these hashes, and ledgers store them, so it never changes.
KEY_SEED = 1
_AT_ONCE = 1 << 16


def hash_texts(texts: Iterable[str]) -> Hashes:
    encoded = map(str.encode, texts, repeat("utf-8"), repeat("surrogatepass"))
    return np.fromiter(map(xxh3_64_intdigest, encoded, repeat(KEY_SEED)), np.uint64)


def hash_values(values: pa.Array | pa.ChunkedArray) -> Hashes:
    """The hashes of their texts, so that 7 and "7" are one. A null gives 0."""
    parts = (values.slice(start, _AT_ONCE) for start in range(0, len(values), _AT_ONCE))
    encoded = chain.from_iterable(part.cast(pa.string()).cast(pa.binary()).to_pylist() for part in parts)
    hashes = (0 if text is None else xxh3_64_intdigest(text, KEY_SEED) for text in encoded)
    return np.fromiter(hashes, np.uint64, len(values))
