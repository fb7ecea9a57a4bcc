"""A source that is decoded in chunks comes out mixed, and each chunk is decoded about once."""

import numpy as np
import pytest

import streamkit as sk
from streamkit.sources import detect
from streamkit.sources.chunks import Chunk, ChunkedSource, ChunkReader
from streamkit.write.plan import pools
from tests.support.uploads import contents, convert, samples

ROWS, CHUNK, CLASSES = 2560, 10, 8


class Numbers(ChunkReader):
    """Rows sorted by class. It logs each chunk that it decodes, and cannot decode the `broken` one."""

    def __init__(self, log, broken=None):
        self.log, self.broken = log, broken

    def read(self, chunk, rows):
        with self.log.open("a") as file:
            file.write(f"{chunk.first}\n")
        if chunk.first == self.broken:
            raise sk.SampleError("It is damaged.")
        return [{"n": n, "label": n * CLASSES // ROWS} for n in (rows + chunk.first).tolist()]


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """It can be given to `convert`, and makes four pools."""

    def open_numbers(request):
        chunks = [Chunk("", first, CHUNK, 16 * CHUNK, 1) for first in range(0, ROWS, CHUNK)]
        return ChunkedSource({"": chunks}, request.source)

    monkeypatch.setattr(detect, "OPENERS", [(open_numbers, ["items"])])
    monkeypatch.setattr(pools, "_POOL_BYTES", 1)
    monkeypatch.setattr(pools, "_DEALT_ROWS", 4)
    return Numbers(tmp_path / "log")


def numbers(out, split=None):
    return [sample["n"] for sample in samples(out, split)]


def test_sorted_rows_are_mixed_and_their_chunks_decoded_once(reader, out):
    assert convert(reader, out, shard_size="4KB").written > 30
    stored = samples(out)
    assert sorted((s["n"], s["key"]) for s in stored) == [(n, str(n)) for n in range(ROWS)]
    labels = np.array([sample["label"] for sample in stored])
    assert min(len(set(batch)) for batch in labels.reshape(-1, 64)) >= CLASSES - 1
    assert (labels[1:] == labels[:-1]).mean() < 1.2 / CLASSES
    assert len(reader.log.read_text().split()) == ROWS // CHUNK + 4  # which were probed


def test_workers_and_parts_give_the_same_dataset(reader, out, tmp_path):
    convert(reader, out, shard_size="4KB")
    convert(reader, tmp_path / "shared", shard_size="4KB", workers=5)
    reader.log.unlink()
    for part in range(3):
        convert(reader, tmp_path / "parts", shard_size="4KB", part=f"{part}/3")
    sk.merge_index(tmp_path / "parts")
    assert contents(out) == contents(tmp_path / "shared") == contents(tmp_path / "parts")
    assert len(reader.log.read_text().split()) < 2 * ROWS // CHUNK


def test_a_second_run_keeps_the_finished_pools(reader, out, tmp_path):
    whole = convert(reader, tmp_path / "whole", shard_size="4KB").written
    reader.broken = int(reader.log.read_text().split()[-3])
    with pytest.raises(sk.SampleError, match="It is damaged"):
        convert(reader, out, shard_size="4KB")
    reader.broken = None
    assert 0 < convert(reader, out, shard_size="4KB").written < whole / 3
    assert contents(out) == contents(tmp_path / "whole")


def test_a_broken_chunk_can_be_skipped_and_the_order_kept(reader, out):
    reader.broken = 50
    with pytest.warns(sk.StreamkitWarning, match="Skipped 10 sample"):
        done = convert(reader, out, shard_size="4KB", shuffle=False, on_error="skip")
    assert [key for key, _ in done.skipped] == list(map(str, range(50, 60)))
    assert numbers(out) == [*range(50), *range(60, ROWS)]


def test_shares_divide_the_rows(reader, out):
    shares = {"train": 0.75, "val": 0.25}
    planned = convert(reader, out, split=shares, dry_run=True).samples
    assert convert(reader, out, split=shares, shard_size="4KB").samples == planned
    assert sorted(numbers(out, "train") + numbers(out, "val")) == list(range(ROWS))
    assert planned["val"] == pytest.approx(ROWS / 4, rel=0.1)
    assert len({n // CHUNK for n in numbers(out, "val")}) > 0.9 * ROWS / CHUNK
