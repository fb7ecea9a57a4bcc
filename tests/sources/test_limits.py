"""A small file that would take gigabytes is refused, in a process that could not have had them."""

import bz2
import gzip
import json
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamkit.units import GB, MB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")

CAPPED = """
import json, os, resource, sys
os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # its own reserves a gigabyte, which the cap would count
import h5py, pyarrow.parquet, streamkit as sk, streamkit.write.convert
for path, rows in json.loads(sys.argv[1]):
    used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, resource.RLIM_INFINITY))
    try:
        print(sk.convert(path, path + ".out", rows=rows, workers=1, progress=False))
    except sk.StreamkitError as error:
        print(error)
"""


def long_line(path):
    path.write_bytes(gzip.compress(b'{"x": [') + gzip.compress(b"[]," * MB) * 100 + gzip.compress(b"[]]}\n"))


def many_lines(path):
    path.write_bytes(bz2.compress(b'{"x": 0}\n' * MB) * 40)


def many_objects(path):
    path.write_bytes(gzip.compress(b'{"x": [' + b"{}," * 20 * MB + b"{}]}\n"))


def short_lines(path):
    path.write_bytes(gzip.compress(b'{"x":1}\n' * MB) * 25)


def many_keys(path):
    path.write_text("".join(f'{{"k{n}": 0}}\n' for n in range(60_000)))


def many_cells(path):
    path.write_text(("a," * 60_000 + "a\n") * 2)


def many_values(path):
    zeros = pa.array(np.zeros(5_000_000, np.int8))
    pq.write_table(pa.table({"x": zeros}), path, len(zeros), compression="zstd")


def repeated_value(path):
    cells = pa.DictionaryArray.from_arrays(pa.array([0] * 100), pa.array(["a" * 40 * MB]))
    pq.write_table(
        pa.table({"x": cells}), path, compression="brotli", store_schema=False, write_statistics=False
    )


def unwritten_rows(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (2, 5 * GB), "u1", chunks=(1, MB))


def sparse_rows(path):
    np.lib.format.open_memmap(path, "w+", "u1", (1, 5 * GB))


def sparse_file(path):
    with path.open("wb") as file:
        file.truncate(5 * GB)


FILES = {
    "line.jsonl.gz": (long_line, "line 1 is over the limit of 64MB"),
    "lines.jsonl.bz2": (many_lines, "10,000 times"),
    "objects.jsonl.gz": (many_objects, "2,000,000 lists and objects"),
    "short.jsonl.gz": (short_lines, "10,000 times"),
    "sheet.csv.bz2": (many_lines, "200 times"),
    "keys.jsonl": (many_keys, "50,000 columns"),
    "cells.csv": (many_cells, "50,000 columns"),
    "values.parquet": (many_values, "10,000 times"),
    "repeated.parquet": (repeated_value, "10,000 times"),
    "rows.h5": (unwritten_rows, "limit is 4GB"),
    "rows.npy": (sparse_rows, "limit is 4GB"),
    "film.mp4": (sparse_file, "limit of 4GB"),
}


def test_files_past_a_limit_are_refused_under_a_cap_on_memory(tmp_path):
    for name, (make, _) in FILES.items():
        make(tmp_path / name)
    sources = [(str(tmp_path / name), name.endswith("npy") or None) for name in FILES]
    printed = subprocess.check_output(
        [sys.executable, "-c", CAPPED, json.dumps(sources)], text=True, timeout=60
    )
    for (name, (_, limit)), message in zip(FILES.items(), printed.splitlines(), strict=True):
        assert name in message and limit in message, message
