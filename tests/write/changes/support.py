"""Small datasets that change, and ways to look at them."""

from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

import streamkit as sk
from tests.support.uploads import contents, convert

update, delete, prune = (partial(function, progress=False) for function in (sk.update, sk.delete, sk.prune))
add_columns = partial(sk.add_columns, workers=1, progress=False)


def row(n):
    return {"key": f"key-{n}-", "label": n % 4, "patient": f"patient-{n // 3}-", "text": f"secret-{n}-" * 30}


def write(url, numbers, **options):
    return convert(list(map(row, numbers)), url, **{"shard_size": "4KB", **options})


def append(url, numbers, **options):
    return write(url, numbers, mode="append", **options)


def keys(dataset):
    return dataset.catalog(["key"])["key"].to_pylist()


def sides(parts):
    return {key: side for side, part in enumerate(parts) for key in keys(part)}


def files_with(text, folder):
    """Those that hold it, with compressed tables unpacked."""

    def unpacked(name, data):
        return (
            repr(pq.read_table(pa.BufferReader(data)).to_pydict()).encode()
            if name.endswith("parquet")
            else data
        )

    return [name for name, data in contents(folder).items() if text.encode() in unpacked(name, data)]
