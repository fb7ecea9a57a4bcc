"""A new kind of source is one opener in the list."""

import pickle

import numpy as np
import pytest

import streamkit as sk
from streamkit.sources import detect
from streamkit.sources.base import Source
from streamkit.sources.request import SourceRequest
from tests.sources.test_misreading import advice
from tests.support.uploads import convert, picture, put, run, samples


class LineSource(Source):
    def __init__(self, lines):
        self.lines = lines

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        return {"text": self.lines[index]}


def open_lines(request):
    documents = request.documents(request.listing.with_extension("lines"))
    return LineSource([line for one in documents for line in one.text.splitlines()]) if documents else None


@pytest.fixture
def toy_kind(monkeypatch):
    monkeypatch.setattr(detect, "OPENERS", [(open_lines, [""]), *detect.OPENERS])


@pytest.mark.parametrize("workers", [1, 2])
def test_one_opener_adds_a_kind_that_uploads_splits_and_resumes(toy_kind, src, out, workers):
    lines = [f"line {n:03}" for n in range(100)]
    put(src, {"a.lines": "\n".join(lines[:70]), "b.lines": "\n".join(lines[70:])})
    options = {"split": "train=0.8,val=0.2", "shard_size": 600, "workers": workers}
    assert convert(src, out, **options).written > 2
    assert sorted(sample["text"] for split in ("train", "val") for sample in samples(out, split)) == lines
    assert convert(src, out, **options).written == 0
    with pytest.raises(sk.ConfigError, match="the source or the options have changed"):
        convert(put(src, {"b.lines": "one line"}), out, **options)


def test_a_new_kind_leaves_other_data_and_the_users_patterns_alone(toy_kind, src, tmp_path):
    assert convert([{"n": 1}], tmp_path / "a").samples == {"": 1}
    assert convert(put(src, {"1.png": picture(1), "2.png": picture(2)}), tmp_path / "b").samples == {"": 2}
    convert(put(src, {"c.lines": "x\ny"}), tmp_path / "c", columns={"whole": "{key}.lines"})
    assert samples(tmp_path / "c") == [{"key": "c", "whole": "x\ny"}]


def test_two_kinds_that_both_fit_ask_for_a_choice(src, out):
    coco = {"images": [{"id": 1, "file_name": "1.png"}]}
    put(src, {"1.png": picture(1), "c.json": coco, "t.csv": "file,y\n1.png,3"})
    with pytest.raises(sk.ConfigError, match="t.csv mentions files") as raised:
        convert(src, out)
    run("upload", src, out / "a", "--workers=1", *advice(raised, "as one add"))
    run("upload", src, out / "b", "--workers=1", *advice(raised, "without it add"))
    assert samples(out / "a")[0]["y"] == 3 and samples(out / "b")[0]["info"] == coco["images"][0]


@pytest.mark.parametrize("rows", [False, True])
def test_what_a_worker_is_sent_does_not_grow_with_the_samples(src, rows):
    put(src, {"x.npy": np.arange(5000)} if rows else {f"{n}.txt": str(n) for n in range(500)})
    source = detect.detect(SourceRequest(src, rows=rows))
    sent = pickle.dumps(source.worker_reader())
    assert len(sent) < 2000
    assert list(pickle.loads(sent).read_many(source.addresses([7]))) == [source[7]]
    assert source[7] == {"key": "7", "data": 7 if rows else "7"}
