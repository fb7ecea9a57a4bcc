"""Writers that meet in one place leave what some serial order of them would, or stop with a clear error."""

import functools
import itertools
import os
import random
import sys
import threading
import time
import types
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamkit as sk
from streamkit.stores import Store, open_store
from streamkit.tools.mirror import mirror
from streamkit.write.commit import lock, transaction
from tests.faults.data import SOAK
from tests.support.children import wait_until
from tests.support.proxy import proxied
from tests.support.uploads import by_key, contents, convert, picture, put, run, samples, shard_times

pytestmark = pytest.mark.filterwarnings("ignore::streamkit.StreamkitWarning")

PATIENCE = 60
SPLITS = "train=0.5,val=0.5"


def class_files(*names, count=2):
    return {f"{name}/{name}{n}.png": picture([n, *name.encode()]) for name in names for n in range(count)}


def labelled(url, **options):
    """Each sample's file name, with the name of its class."""
    dataset = sk.StreamingDataset(url, decode_images="bytes", **options)
    return [(sample["key"].rpartition("/")[2], dataset.classes[sample["label"]]) for sample in dataset]


def intercept(monkeypatch, method, before, cls=Store):
    """Call `before(store, name)` ahead of `method`, also in the stores that override it."""
    if original := vars(cls).get(method):

        def hooked(store, name, *rest, **named):
            before(store, name)
            return original(store, name, *rest, **named)

        monkeypatch.setattr(cls, method, hooked)
    for subclass in cls.__subclasses__():
        intercept(monkeypatch, method, before, subclass)


@pytest.fixture
def before_first(monkeypatch):
    """Runs `action`, once, just before a store's `method` is called for a URL with this ending."""
    pending = []

    def arrange(method, ending, action):
        pending.append(action)
        intercept(
            monkeypatch,
            method,
            lambda store, name: store.url_of(name).endswith(ending) and pending and pending.pop()(),
        )

    yield arrange
    assert not pending, "the rival never ran"


def test_an_append_that_is_overtaken_while_it_plans_does_not_rename_the_rivals_class(
    tmp_path, out, before_first
):
    convert(put(tmp_path / "first", class_files("ant", "bee")), out)
    big, small = put(tmp_path / "big", class_files("cat")), put(tmp_path / "small", class_files("dog"))
    before_first("read", "plan.json", lambda: convert(small, out, mode="append"))
    with pytest.raises(sk.StoreError, match="Another writer.*Run this one again"):
        convert(big, out, mode="append")
    convert(big, out, mode="append")
    assert sorted(labelled(out)) == [
        (f"{name}{n}", name) for name in ("ant", "bee", "cat", "dog") for n in (0, 1)
    ]
    assert not (out / ".upload").exists()


@pytest.mark.parametrize("moment", [("read", "plan.json"), ("write", "plan.json"), ("write", ".mds")])
@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_two_copies_of_one_upload_both_succeed_and_store_it_once(out, before_first, mode, moment):
    before = [] if mode == "create" else [-1]
    if before:
        convert(before, out)
    before_first(*moment, lambda: convert(range(100), out, mode=mode))
    convert(range(100), out, mode=mode)
    assert sorted(samples(out)) == (before if mode == "append" else []) + list(range(100))
    assert not (out / ".upload").exists()


def test_two_copies_of_one_mirror_both_succeed(src, out, before_first):
    convert(range(9), src, split=SPLITS)
    before_first("write", ".mds", lambda: mirror(src, out, False, {}))
    mirror(src, out, False, {})
    assert contents(out) == contents(src)


def test_two_writers_that_append_the_same_samples_are_never_counted_as_one(out):
    convert([0], out)
    first, second = (sk.MDSWriter(out, mode="append") for _ in range(2))
    for writer in (first, second):
        writer.write(1)
    first.finish()
    with pytest.raises(sk.StoreError, match="Another writer"):
        second.finish()


def write(url, values, **options):
    with sk.MDSWriter(url, **options) as writer:
        for value in values:
            writer.write(value)


@pytest.mark.parametrize("fault", ["twin", "lose reply", 503])
def test_the_condition_tells_a_rivals_equal_index_from_our_own_and_outlasts_an_outage(s3, fault):
    url, pending = s3.new_url(), [fault]
    write(url, [0], storage_options=s3.options)

    def rule(request):
        if request.is_upload and request.file == "index.json" and pending:
            if pending.pop() != "twin":
                return fault
            write(url, [1], mode="append", storage_options=s3.options)
        return None

    with proxied(s3) as (proxy, options):
        proxy.rule = rule
        if fault == "twin":
            with pytest.raises(sk.StoreError, match="Another writer"):
                write(url, [1], mode="append", storage_options=options)
        else:
            write(url, [1], mode="append", storage_options=options)
    assert all("if-match" in r.headers for r in proxy.requests if r.is_upload and r.file == "index.json")
    assert samples(url, storage_options=s3.options) == [0, 1]


def test_parts_are_not_merged_into_a_dataset_that_has_changed_since(tmp_path, out):
    convert(put(tmp_path / "first", class_files("ant", "bee")), out)
    convert(put(tmp_path / "other", class_files("elk", "fox")), tmp_path / "replacement")
    cats = put(tmp_path / "cats", class_files("cat"))
    convert(cats, out, mode="append", part="0/1")
    run("mirror", tmp_path / "replacement", out, "--overwrite")
    with pytest.raises(sk.StoreError, match="after these parts were planned.*Run the parts again"):
        sk.merge_index(out)
    convert(cats, out, mode="append", part="0/1")
    sk.merge_index(out)
    assert {(key[:3], name) for key, name in labelled(out)} == {
        (name, name) for name in ("elk", "fox", "cat")
    }


def test_parts_that_wait_for_merge_are_not_dropped_by_another_upload(out):
    convert([1], out, mode="append", part="0/1")
    with pytest.raises(sk.ConfigError, match="parts of another upload.*streamkit merge"):
        convert([2], out, mode="append")
    sk.merge_index(out)
    convert([2], out, mode="append")
    assert samples(out) == [1, 2]


def test_parts_that_replace_a_dataset_are_not_turned_into_an_append(out):
    convert([0], out)
    convert([1], out, mode="overwrite", part="0/1")
    with pytest.raises(sk.ConfigError, match="parts of another upload"):
        convert([1], out, mode="append")
    sk.merge_index(out)
    assert samples(out) == [1]


def test_an_overwrite_is_not_taken_for_done_because_a_rival_appended_the_same_source(out, before_first):
    convert([0], out)
    before_first("write", ".mds", lambda: convert([1], out, mode="append"))
    with pytest.raises(sk.StoreError, match="Another writer"):
        convert([1], out, mode="overwrite")
    convert([1], out, mode="overwrite")
    assert samples(out) == [1]


def test_a_dataset_and_splits_that_start_together_do_not_hide_each_other(out, before_first):
    before_first("write", ".mds", lambda: convert([1], out, split="train"))
    with pytest.raises(sk.ConfigError, match="would hide"):
        convert([2], out)
    with pytest.warns(sk.StreamkitWarning, match="nothing to merge"):
        sk.merge_index(out)
    assert not (out / "index.json").exists()


def test_the_journal_of_an_upload_that_lost_blocks_no_other(out, before_first):
    before_first("write", ".mds", lambda: write(out, [1]))
    with pytest.raises(sk.StoreError, match="Another writer"):
        convert([2], out)
    convert([3], out, mode="append", compression="zstd")
    assert samples(out) == [1, 3] and len(shard_times(out)) == 2 and not (out / ".upload").exists()


def test_a_file_that_a_rival_clears_away_half_written_is_written_again(out, monkeypatch):
    replace, pending = os.replace, [True]

    def cleared(source, target):
        if pending and pending.pop():
            os.unlink(source)
        replace(source, target)

    monkeypatch.setattr(os, "replace", cleared)
    convert([{"n": 1}], out)
    assert by_key(out) == {"0": {"n": 1}} and not pending


def test_a_writer_that_has_to_wait_says_for_which_process(out, monkeypatch, caplog):
    monkeypatch.setattr(lock, "_NOTICE_AFTER", 0)
    with ThreadPoolExecutor(1) as pool, lock.PublishLock([open_store(out)]):
        waiter = pool.submit(write, out, [1])
        wait_until(lambda: "Waiting for another writer" in caplog.text, "nothing was said")
        assert not waiter.done()
    assert samples(out) == [1] and (sys.platform != "linux" or f"process {os.getpid()})" in caplog.text)


def test_a_dead_writers_marker_delays_the_next_writer_and_is_removed():
    url = f"memory://{uuid.uuid4().hex}"
    open_store(url).write(".publishing.dead", b"")
    convert([1], url, storage_options={"stall_timeout": 0.3})
    assert [entry.name[:5] for entry in sorted(open_store(url).entries())] == ["catal", "index", "shard"]


def test_a_writer_that_was_taken_for_dead_deletes_no_more(monkeypatch):
    url, options = (
        f"memory://{uuid.uuid4().hex}",
        {"mode": "overwrite", "storage_options": {"stall_timeout": 0.3}},
    )
    write(url, [1])
    # Its index stands, and it is suspended before it deletes the shard that the rival then stores again.
    pending = [lambda: write(url, [1], **options)]
    delete_files = transaction.delete_files
    monkeypatch.setattr(
        transaction, "delete_files", lambda *a: (pending and pending.pop()(), delete_files(*a))[1]
    )
    write(url, [2], **options)
    assert not pending and samples(url) == [1]


class Turns:
    """Lets one writer at a time reach the stores, and hands on the turn at seeded moments.

    A writer is known by its `stall_timeout`, which every store that it opens carries, on any thread.
    """

    FIRST = 1000

    def __init__(self, monkeypatch):
        self.changed, self.running = threading.Condition(), []
        for method in ("stat", "read", "write", "delete"):
            intercept(monkeypatch, method, self._wait_for_turn)
        for module in (lock, transaction):
            monkeypatch.setattr(
                module, "time", types.SimpleNamespace(monotonic=time.monotonic, sleep=self._pause)
            )

    def _wait_for_turn(self, store, _):
        writer = int(store.stall_timeout) - self.FIRST
        with self.changed:
            if writer in self.running:
                assert self.changed.wait_for(lambda: self.turn == writer, PATIENCE)
                self.left -= 1
                if self.left < 0:
                    self._hand_on()
                    assert self.changed.wait_for(lambda: self.turn == writer, PATIENCE)

    def _pause(self, _):
        with self.changed:
            if self.running:
                self._hand_on()
        time.sleep(0.001)

    def _hand_on(self):
        self.turn, self.left = self.chance.choice(self.running), self.chance.choice([0, 1, 3, 10, 30])
        self.changed.notify_all()

    def run(self, chance, commands):
        """Each command's error, or None. A command takes its storage options."""

        def one(writer):
            try:
                return commands[writer]({"stall_timeout": self.FIRST + writer})
            except (sk.StoreError, sk.ConfigError) as error:
                return error
            finally:
                with self.changed:
                    self.running.remove(writer)
                    if self.running:
                        self._hand_on()

        with self.changed:
            self.chance, self.running = chance, list(range(len(commands)))
            self._hand_on()
        with ThreadPoolExecutor(len(commands)) as pool:
            return list(pool.map(one, range(len(commands))))


@pytest.fixture(scope="module")
def animals(tmp_path_factory):
    """Sources, and datasets to mirror. Equal names give equal shards, which rivals then share."""
    folder = tmp_path_factory.mktemp("animals")
    for names in ("ant bee", "cat dog", "elk fox"):
        for split in (None, SPLITS):
            source = put(folder / names, class_files(*names.split(), count=4))
            convert(source, folder / f"{names} {split}", split=split)
    return folder


def perform(animals, url, command, options):
    how, names, mode, split = command
    if how == "mirror":
        mirror(animals / f"{names} {split}", url, mode == "overwrite", options)
    elif how == "writer":
        (sample,) = sk.StreamingDataset(animals / f"{names} None")[:1]
        write(f"{url}/train" if split else url, [sample], mode=mode, storage_options=options)
    else:
        more = {
            "parts": {"part": "0/1"},
            "zipped": {"compression": "zstd"},
            "mirrored": {"mirrors": f"{url}-copy"},
        }
        convert(animals / names, url, mode=mode, split=split, storage_options=options, **more.get(how, {}))
        if how == "parts":
            sk.merge_index(url, storage_options=options)


def observed(url, options):
    """All that a reader finds: in each place, the classes and the samples in order."""
    found = {}
    for place in itertools.product(("", "-copy"), ("", "/train", "/val")):
        if open_store(url + "".join(place), options).exists("index.json"):
            dataset = sk.StreamingDataset(
                url + "".join(place), decode_images="bytes", storage_options=options
            )
            found[place] = dataset.classes, [(sample["key"], sample["label"]) for sample in dataset[:]]
    return found


def random_command(chance, split):
    how = chance.choice(["convert", "convert", "zipped", "mirrored", "parts", "writer", "mirror"])
    mode = chance.choice(["create", "append", "append", "overwrite"])
    mode = "append" if how == "writer" and mode != "overwrite" else mode
    return how, chance.choice(["ant bee", "cat dog", "elk fox"]), mode, split


SEEDS = 200 if SOAK else 24


@pytest.mark.timeout(1800 if SOAK else 180)
@pytest.mark.parametrize(("place", "seeds"), [("disk", SEEDS), ("memory", SEEDS), ("s3", SEEDS // 12)])
def test_any_interleaving_equals_a_serial_order(request, animals, tmp_path, monkeypatch, place, seeds):
    root, options = {"disk": str(tmp_path), "memory": f"memory://{uuid.uuid4().hex}"}.get(place), {}
    if root is None:
        root, options = request.getfixturevalue(place).new_url(), request.getfixturevalue(place).options
    turns, overtaken = Turns(monkeypatch), 0

    @functools.cache
    def serially(commands):
        """What these leave on a disk, one after another. None if any of them is refused."""
        url = str(tmp_path / uuid.uuid4().hex)
        try:
            for command in commands:
                perform(animals, url, command, {})
        except (sk.ConfigError, sk.SampleError):
            return None
        return observed(url, {})

    for seed in range(seeds):
        chance, url = random.Random(f"{place} {seed}"), f"{root}/{seed}"
        split = chance.choice([None, SPLITS])
        start = (("mirrored", "ant bee", "create", split),) * (chance.random() < 0.7)
        rivals = [random_command(chance, split if start else chance.choice([split, None])) for _ in range(3)]
        for command in start:
            perform(animals, url, command, options)
        errors = turns.run(
            chance, [lambda own, c=c, url=url: perform(animals, url, c, options | own) for c in rivals]
        )
        done = [command for command, error in zip(rivals, errors, strict=True) if not error]
        story, found = f"Seed {seed}: {start}, then {rivals} ended with {errors}", observed(url, options)
        order = next((o for o in itertools.permutations(done) if serially(start + o) == found), None)
        assert order is not None, story
        overtaken += sum("Another writer" in str(error) for error in errors)
        # Parts go first: until they are merged or refused, they keep other uploads out.
        failed = [command for command, error in zip(rivals, errors, strict=True) if error]
        for command in sorted(failed, key=lambda command: command[0] != "parts"):
            if serially(start + order + (command,)):
                perform(animals, url, command, options)
                order += (command,)
                assert observed(url, options) == serially(start + order), story
    assert overtaken or seeds < 10
