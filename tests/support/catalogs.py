"""Datasets whose catalogs can be told from their keys, and what release 0.1 does to them."""

import json
from pathlib import Path

import numpy as np

import streamkit as sk
from streamkit.mds.index import _canonical, _checksum


def item(n):
    return {"key": f"k{n}", "label": n % 3, "tokens": np.arange(n % 5), "blob": bytes([n % 256]) * 200}


def write_items(out, numbers, extra=lambda n: {}, **options):
    with sk.MDSWriter(out, size_limit="4KB", **options) as writer:
        for n in numbers:
            writer.write(item(n) | extra(n))
    return out


def rows(remote, **options):
    return sk.StreamingDataset(remote, **options).catalog().to_pylist()


def expected_rows(remote, **options):
    """The catalog of `item`s, from the samples themselves."""
    samples = sk.StreamingDataset(remote, **options)
    return [{"key": s["key"], "label": s["label"], "tokens_length": len(s["tokens"])} for s in samples]


def catalog_file(folder):
    return Path(folder, own_key(folder)["metadata"]["catalog"]["basename"])


def own_key(folder):
    return json.loads(Path(folder, "index.json").read_text())["streamkit"]


def set_notes(folder, notes, version=None):
    """Put other notes in an index, with the checksum that goes with them."""
    path = Path(folder, "index.json")
    index = json.loads(path.read_text())
    index["streamkit"] |= {"metadata": notes, "version": version or index["streamkit"]["version"]}
    index["streamkit"]["checksum"] = _checksum(map(_canonical, index["shards"]), index["streamkit"])
    path.write_text(json.dumps(index))


def append_as_release_0_1(folder, numbers):
    """It knows neither catalogs nor added columns, and copies the notes that list them."""
    notes, path = own_key(folder)["metadata"], catalog_file(folder)
    data = path.read_bytes()
    set_notes(folder, {})
    write_items(folder, numbers, mode="append")
    set_notes(
        folder, {name: note for name, note in notes.items() if name not in ("versions", "retired")}, version=1
    )
    path.write_bytes(data)
