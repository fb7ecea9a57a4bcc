"""Whatever an index or a shard holds, reading it gives samples or one of our errors, and not only errors."""

import base64
import contextlib
import copy
import json
import os
import shutil
import struct
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

import streamkit as sk
from tests.faults import forge
from tests.faults.data import SOAK
from tests.support.values import OTHERS, image, image_file, plain, samples_of, tensor

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's"),
    pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning"),
    pytest.mark.timeout(1800 if SOAK else 180),
]
many = settings(max_examples=1500 if SOAK else 100)

STACKED = {"a": lambda n: tensor(n, "complex64", 2), "b": lambda n: {1: n > 0, "c": str(n)}, "n": int}
LISTED = {
    name: OTHERS[name]
    for name in ("list of anything", "mixed list", "None or dict", "dates", "palette", "decimal", "any rank")
}
DECLARED = {
    "pil": image,
    "list[png]": lambda n: [image(n)],
    "jpeg_array": lambda n: [image_file(n, "JPEG")],
    "ndarray": lambda n: np.zeros((n, 2)),
    "ndarray:int16:2": lambda n: np.zeros(2, np.int16),
    "json": lambda n: [n],
    "str_float": float,
}
READINGS = (forge.read_by_index, forge.read_in_batches)
DATASETS = {"stacked": STACKED, "listed": LISTED, "declared": DECLARED}

WORDS = [
    "",
    "..",
    "a",
    "b",
    "n",
    "int",
    "pkl",
    "zstd",
    "snappy",
    "ndarray",
    "value",
    "tensor:bool",
    "xxh3_64",
    "md5",
]
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 8, 255, 2**16, 2**31, 2**32 - 1, 2**32, 2**64, 0.5, float("nan")])
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.sampled_from(WORDS) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=3,
)


def write(folder, name, **options):
    columns = {encoding: encoding for encoding in DECLARED} if name == "declared" else None
    with sk.MDSWriter(folder, columns=columns, **options) as writer:
        for sample in samples_of(DATASETS[name], 3):
            writer.write(sample)
    return forge.load(folder)


def places(value):
    """Every (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def mutated_json(document, draw):
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        if found := places(document):
            container, key = draw(st.sampled_from(found))
            if draw(st.integers(0, 4)):
                other, its_key = draw(st.sampled_from(found))
                container[key] = copy.deepcopy(draw(JSON | st.just(other[its_key])))
            else:
                del container[key]
    return document


def mutated_bytes(data, draw):
    chance = draw(st.randoms(use_true_random=True))  # hypothesis itself favours the first bytes
    start = chance.randrange(len(data) if chance.random() < 0.7 else min(len(data), 64))
    new = draw(
        st.sampled_from([b"\0", b"\xff", b"\xff" * 4, bytes([data[start] ^ 1 << chance.randrange(8)])])
    )
    changed = (data[:start] + new + data[start + len(new) :])[: len(data)]
    return chance.choice([changed] * 8 + [data[:start], data[:start] + new + data[start:]])


def outcomes(folder, draw):
    """What each way of reading gave, leaving out those that raised one of our errors."""
    # The default one, since a compressed shard goes there unasked, and a sound copy would hide the damage.
    shutil.rmtree(cache := os.environ["STREAMKIT_CACHE"], ignore_errors=True)
    options, found = {"local": cache} if draw(st.booleans()) else {}, {}
    for read in READINGS:
        with contextlib.suppress(sk.StreamkitError):
            found[read] = read(folder, **options)
    return found


def fuzz(folder, attempt, least_read=0.05):
    """`attempt(draw)` damages the three samples in `folder`, and gives the `outcomes`.

    Some examples must be refused. Much damage is harmless, so the share `least_read` must be read both ways.
    """
    assert len(forge.read_by_index(folder)) == 3
    worked = []

    @many
    @given(st.data())
    def search(data):
        found = attempt(data.draw)
        if forge.read_by_index in found:
            assert len(found[forge.read_by_index]) == 3
        worked.append(len(found))

    def run():
        search()
        return worked

    ways = forge.capped(run)
    assert 0 in ways
    assert ways.count(len(READINGS)) >= least_read * len(ways)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("file", ["index.json", "shard.*"])
def test_damage_to_our_files_never_gives_a_wrong_sample(tmp_path, file, compression):
    write(folder := tmp_path / "set", "stacked", compression=compression)
    (path,) = folder.glob(file)
    sound = path.read_bytes()
    right = {read: plain(read(folder)) for read in READINGS}

    def attempt(draw):
        path.write_bytes(mutated_bytes(sound, draw))
        found = outcomes(folder, draw)
        assert {read: plain(got) for read, got in found.items()} == {read: right[read] for read in found}
        return found

    fuzz(folder, attempt, least_read=0)  # a hash covers every byte


@pytest.mark.parametrize("name", DATASETS)
def test_any_index(tmp_path, name):
    index = write(folder := tmp_path / "set", name, compression="snappy" if name == "listed" else None)
    if name == "declared":
        del index["streamkit"]
        forge.save(folder, index)

    def attempt(draw):
        forge.save(folder, mutated_json(index, draw))
        return outcomes(folder, draw)

    fuzz(folder, attempt)


def test_an_index_that_overlooks_a_none_changes_no_value(tmp_path):
    with sk.MDSWriter(tmp_path) as writer:
        for inner in ({"n": 1}, None):
            writer.write({"inner": inner, "mixed": [1, "a"]})
    index = forge.load(tmp_path)
    index["streamkit"]["shapes"] = {}
    forge.save(tmp_path, index)
    (samples,) = sk.StreamingDataLoader(sk.StreamingDataset(tmp_path), 2, collate_fn=lambda samples: samples)
    assert [sample["inner"] for sample in samples] == [{"n": 1}, None]
    (batch,) = sk.StreamingDataLoader(sk.StreamingDataset(tmp_path), 2)
    assert batch["inner"] == [{"n": 1}, None]


@pytest.mark.parametrize("in_charge", ["index", "shard"])
def test_any_json_block(tmp_path, in_charge):
    index = write(folder := tmp_path / "set", "listed")
    block, samples = forge.take_apart(folder)
    if in_charge == "shard":
        del index["streamkit"]

    def attempt(draw):
        forge.put_together(folder, index, mutated_json({"streamkit": block["streamkit"]}, draw), samples)
        return outcomes(folder, draw)

    fuzz(folder, attempt)


@pytest.mark.parametrize("name", DATASETS)
def test_any_sample_with_a_checksum_that_matches(tmp_path, name):
    index = write(folder := tmp_path / "set", name)
    block, samples = forge.take_apart(folder)
    neighbours = plain(forge.read_by_index(folder)[::2])

    def attempt(draw):
        changed = [samples[0], mutated_bytes(samples[1], draw), samples[2]]
        checksums = np.array(list(map(xxh3_64_intdigest, changed)), "<u8")
        block["streamkit"]["checksums"] = base64.b64encode(checksums.tobytes()).decode()
        forge.put_together(folder, index, json.dumps(block).encode(), changed)
        assert plain(sk.StreamingDataset(folder)[::2]) == neighbours
        return outcomes(folder, draw)

    fuzz(folder, attempt)


@pytest.mark.parametrize("encoding", ["str", "ndarray:uint8"])
def test_any_shard_without_hashes(tmp_path, encoding):
    forge.foreign(folder := tmp_path / "set", [b"\4\2ab", b"\4\2cd", b"\4\1e"], encoding)
    sound = (folder / "shard.mds").read_bytes()

    def attempt(draw):
        (folder / "shard.mds").write_bytes(shard := mutated_bytes(sound, draw))
        found = outcomes(folder, draw)
        # Nothing vouches for the values, so they are what the offsets and sizes in the shard say.
        for number, sample in enumerate(found.get(forge.read_by_index, ())):
            start, end = struct.unpack_from("<2I", shard, 4 + 4 * number)
            assert struct.unpack_from("<I", shard, start) == (end - start - 4,)
            value = sample["x"]
            stored = value.encode() if encoding == "str" else bytes([4, len(value), *value])
            assert stored == shard[start + 4 : end]
        return found

    fuzz(folder, attempt)
