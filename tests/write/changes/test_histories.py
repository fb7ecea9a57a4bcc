"""Random histories of changes and kills, against a plain model."""

import multiprocessing
import os
import random
import signal

import pyarrow.compute as pc
import pytest

import streamkit as sk
from streamkit.stores.backends.local import LocalStore
from tests.faults.data import SOAK
from tests.support.extras import need_module
from tests.support.uploads import by_key, convert, run
from tests.write.changes.support import add_columns, delete, files_with, prune, row, sides, update

SHARES = [0.6, 0.25, 0.15]
SPLITS = {
    "plain": lambda data: data.random_split(SHARES),
    "stratified": lambda data: data.random_split(SHARES, 1, stratify="label"),
    "grouped": lambda data: data.random_split(SHARES, 2, group="patient"),
    "both": lambda data: data.random_split(SHARES, 3, stratify=pc.field("label") > 1, group="patient"),
    "filtered": lambda data: data.filter(lambda row: row["label"] != 3).random_split(SHARES),
    "nested": lambda data: data.random_split([0.8, 0.2])[0].random_split([0.5, 0.5], stratify="label"),
}


def score(sample):
    return {"score": len(sample["patient"])}


def killed(command, steps):
    """Run it in a process that dies before its nth write or deletion."""

    def counted(method):
        def call(*arguments):
            nonlocal steps
            if not (steps := steps - 1):
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*arguments)

        return call

    def child():
        LocalStore._write, LocalStore._delete = counted(LocalStore._write), counted(LocalStore._delete)
        command()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)


class Model:
    """Each step changes `samples`, and gives the call that does the same to the dataset."""

    def __init__(self, url, chance):
        self.url, self.chance, self.count = url, chance, 60
        self.samples, self.versions, self.oldest, self.deleted = {}, [], 1, []
        self.has_score = False

    @property
    def _gap(self):
        return {"score": None} if self.has_score else {}

    def _new(self, numbers):
        rows = [row(n) for n in numbers]
        for one in rows:
            self.samples[one["key"]] = {n: v for n, v in one.items() if n != "key"} | self._gap
        return rows

    def create(self):
        rows = self._new(range(self.count))
        return lambda: convert(rows, self.url, shard_size="4KB")

    def append(self):
        unchanged = [n for n in range(self.count) if {"key": f"key-{n}-"} | self._own(f"key-{n}-") == row(n)]
        rows = self._new(range(self.count, self.count + self.chance.choice([1, 2, 15])))
        self.count += len(rows)
        rows += map(row, unchanged[:5])
        return lambda: convert(rows, self.url, mode="append", shard_size="4KB")

    def _own(self, key):
        return {name: value for name, value in self.samples.get(key, {}).items() if name != "score"}

    def replace(self):
        key = self.chance.choice(sorted(self.samples))
        sample = self._own(key) | {"text": self.samples[key]["text"] + "again"}
        self.samples[key] = sample | self._gap
        return lambda: convert(
            [{"key": key} | sample], self.url, mode="append", on_conflict="replace", shard_size="4KB"
        )

    def update(self):
        chosen = self.chance.sample(sorted(self.samples), self.chance.choice([1, 6]))
        for key in chosen:
            self.samples[key] = self.samples[key] | {"label": (self.samples[key]["label"] + 1) % 4}
        table = {"key": chosen, "label": [self.samples[key]["label"] for key in chosen]}
        return lambda: update(self.url, table)

    def regroup(self):
        key = self.chance.choice(sorted(self.samples))
        self.samples[key] = self.samples[key] | {"patient": (patient := f"moved-{len(self.versions)}")}
        return lambda: update(self.url, {"key": [key], "patient": [patient]})

    def delete(self):
        chosen = self.chance.sample(sorted(self.samples), self.chance.choice([1, 4]))
        for key in chosen:
            del self.samples[key]
            self.deleted.append((len(self.versions) + 1, key))
        return lambda: delete(self.url, chosen)

    def add_columns(self):
        if self.has_score and all(sample["score"] for sample in self.samples.values()):
            return lambda: None
        self.has_score = True
        self.samples = {k: s if s.get("score") else s | score(s) for k, s in self.samples.items()}
        return lambda: add_columns(self.url, score)

    def prune(self):
        keep = self.chance.choice([1, 1, 3])
        self.oldest = max(self.oldest, len(self.versions) - keep + 1)
        return lambda: prune(self.url, keep)

    def check(self, url):
        assert sk.StreamingDataset(url).version == len(self.versions)
        for number, samples in list(enumerate(self.versions, 1))[self.oldest - 1 :]:
            assert by_key(url, version=number) == samples
            rows = sk.StreamingDataset(url, version=number).catalog(["key", "label"]).to_pylist()
            assert {one["key"]: one["label"] for one in rows} == {k: s["label"] for k, s in samples.items()}
        assert "sound" in run("verify", url)
        for version, key in self.deleted:
            assert version > self.oldest or not files_with(key.replace("key", "secret"), url) + files_with(
                key, url
            )


def random_history(folder, seed, steps):
    chance = random.Random(seed)
    model, known = Model(folder / "data", chance), {name: {} for name in SPLITS}
    kinds = ["append", "append", "replace", "update", "regroup", "delete", "delete", "add_columns", "prune"]
    for kind in ["create", *chance.choices(kinds, k=steps)]:
        command = getattr(model, kind)()
        if not model.versions or model.samples != model.versions[-1]:
            model.versions.append(dict(model.samples))
        if chance.random() < 0.4:
            killed(command, chance.randint(1, 8))
            assert kind == "create" or by_key(model.url) in model.versions[-2:]
        command()
        dataset = sk.StreamingDataset(model.url)
        for name, split in SPLITS.items():
            now = sides(split(dataset))
            assert {key: known[name].setdefault(key, side) for key, side in now.items()} == now, (kind, name)
        if kind == "prune" or chance.random() < 0.2:
            run("mirror", model.url, folder / "copy")
            model.check(folder / "copy")
            model.check(model.url)
    model.check(model.url)
    oldest = sk.StreamingDataset(model.url, version=model.oldest)
    assert all(sides(split(oldest)).items() <= known[name].items() for name, split in SPLITS.items())
    return model


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("seed", range(60 if SOAK else 6))
def test_every_kept_version_reads_as_it_was_and_no_sample_changes_sides(tmp_path, seed):
    random_history(tmp_path, seed, 16)


@pytest.mark.colab
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_mosaic_reads_the_newest_version(tmp_path):
    streaming = need_module("streaming")
    model = random_history(tmp_path, 1, 10)
    theirs = streaming.LocalDataset(str(model.url))
    found = {sample.pop("key"): sample for sample in (theirs[n] for n in range(len(theirs)))}
    assert model.deleted and found == {key: model._own(key) for key in model.samples}
