"""A new kind of source is one file."""

import inspect
import pickle
import sys
import textwrap

import numpy as np
import pytest

import streamkit as sk
from streamkit import sources
from streamkit.sources import detect as registry
from streamkit.sources.request import SourceRequest
from tests.support.uploads import convert, picture, put, samples

IMPORTS = "from streamkit.sources.base import Source\nfrom streamkit.sources.detect import register\n"


@pytest.fixture
def toy_kind(tmp_path, monkeypatch):
    """The example in `register`'s docstring, as a file that the package did not have before."""
    example = textwrap.dedent(inspect.getdoc(registry.register).partition("Example:\n")[2])
    folder = put(tmp_path / "package", {"toy.py": IMPORTS + example})
    monkeypatch.setattr(sources, "__path__", [*sources.__path__, str(folder)])
    yield
    added = sys.modules.pop("streamkit.sources.toy")
    registry._kinds[:] = [kind for kind in registry._kinds if kind.open is not added.open_lines]


@pytest.mark.parametrize("workers", [1, 2])
def test_one_file_adds_a_kind_that_uploads_splits_and_resumes(toy_kind, src, out, workers):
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
    with pytest.raises(sk.ConfigError, match="c.json and a table in t.csv. Choose with --coco or --table"):
        convert(src, out)


@pytest.mark.parametrize("rows", [False, True])
def test_what_a_worker_is_sent_does_not_grow_with_the_samples(src, rows):
    put(src, {"x.npy": np.arange(5000)} if rows else {f"{n}.txt": str(n) for n in range(500)})
    source = registry.open_source(SourceRequest(src, rows=rows))
    sent = pickle.dumps(source.worker_reader())
    assert len(sent) < 2000
    assert list(pickle.loads(sent).read_many(source.addresses([7]))) == [source[7]]
    assert source[7] == {"key": "7", "data": 7 if rows else "7"}
