"""Columns are added without touching a shard, all at once, and then read like any other."""

import multiprocessing
import os
import shutil
import signal
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import streamkit as sk
from streamkit.mds.index import read_index
from streamkit.stores import open_store
from streamkit.stores.backends.local import LocalStore
from tests.support.catalogs import append_as_release_0_1, item, own_key, rows, write_items
from tests.support.extras import need_module
from tests.support.http_store import http_store
from tests.support.reading import unchanged, watched, write_foreign
from tests.support.uploads import contents, convert, run, shard_times

COUNT = 40
KEYS = [f"k{n}" for n in range(COUNT)]


def add(url, values, **options):
    sk.add_columns(url, values, **{"workers": 1, "progress": False, **options})


def number(sample):
    return int(sample["key"][1:])


def column(remote, name, **options):
    return [sample[name] for sample in sk.StreamingDataset(remote, columns=[name], **options)]


def extras(n):
    caption = None if n == 7 else f"photo {n}"
    return {
        "score": n / 2,
        "vector": torch.full((64,), float(n)),
        "caption": caption,
        "marks": np.arange(n % 4),
    }


def files_of(folder, name=None):
    index = read_index(open_store(folder))
    return {shard.stored.name: shard.stored.size for shard in (index.added[name] if name else index).shards}


@pytest.fixture
def items(out):
    return write_items(out, range(COUNT))


@pytest.fixture(scope="module")
def enriched(tmp_path_factory):
    folder = write_items(tmp_path_factory.mktemp("enriched"), range(400))
    before = shard_times(folder)
    add(folder, lambda sample: extras(number(sample)), columns=["key"], workers=2)
    assert before.items() < shard_times(folder).items()
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The same samples, written in one go."""
    return write_items(tmp_path_factory.mktemp("plain"), range(400), extras)


@pytest.mark.parametrize(
    ("options", "loading"),
    [
        ({}, {"pad": True}),
        ({"columns": ["vector", "label", "caption"], "as_tuple": True}, {}),
        ({"transform": unchanged, "columns": ["marks", "key"]}, {"num_workers": 2}),
        ({"transform": {"vector": torch.neg}}, {"collate_fn": list}),
    ],
)
def test_they_read_like_any_other_column(enriched, plain, options, loading):
    with http_store(enriched) as server:
        datasets = [sk.StreamingDataset(remote, **options) for remote in (server.url, enriched, plain)]
        assert len({repr([dataset[7], dataset[399]]) for dataset in datasets}) == 1
        assert len({repr(list(sk.StreamingDataLoader(d, 100, **loading))) for d in datasets}) == 1
    assert rows(enriched) == rows(plain)


def test_they_are_on_the_fast_path(enriched, monkeypatch):
    monkeypatch.setattr("streamkit.read.stages.pipeline.decode_sample", None)
    batch = sk.StreamingDataset(enriched, columns=["label", "vector", "score"]).load_all()
    assert torch.equal(batch["vector"][:, 5].double(), batch["score"] * 2)
    assert batch["label"].tolist() == [n % 3 for n in range(400)]


@pytest.mark.parametrize("columns", [["vector"], ["label"], ["score", "blob", "vector"]])
def test_each_needed_file_is_fetched_once_within_the_limit(enriched, tmp_path, columns):
    needed = {}
    for name in columns:
        needed |= files_of(enriched, name if name in extras(0) else None)
    limit = sum(needed.values()) // 3
    with http_store(enriched) as server, watched(tmp_path) as totals:
        options = {"shuffle": True, "shuffle_window": 2, "cache_limit": limit, "local": tmp_path}
        loader = sk.StreamingDataLoader(sk.StreamingDataset(server.url, columns=columns, **options), 8)
        loader.prefetch_next_epoch = False
        assert sum(len(batch[columns[0]]) for batch in loader) == 400
        loader.close()
    sent = Counter()
    for reply in server.sent:
        sent[reply.name] += reply.size
    del sent["index.json"]
    assert sent == needed and max(totals) <= limit


def test_a_column_whose_files_are_all_alike_is_read_through_a_small_cache(out):
    add(write_items(out, range(100, 400)), lambda sample: {"same": np.ones(99)}, columns=["key"])
    with http_store(out) as server:
        dataset = sk.StreamingDataset(server.url, shuffle=True, shuffle_window=2, cache_limit="100KB")
        loader = sk.StreamingDataLoader(dataset, 8)
        assert [sum(batch["same"].sum() for batch in loader) for _ in range(2)] == [300 * 99] * 2
        loader.close()


def test_large_samples_come_by_range_from_each_file(out):
    with sk.MDSWriter(out, size_limit="4MB") as writer:
        for n in range(120):
            writer.write({"n": n, "x": torch.full((16_000,), float(n))})
    add(out, lambda sample: {"y": -sample["x"]})
    with http_store(out) as server:
        dataset = sk.StreamingDataset(server.url, shuffle=True)
        assert dataset[70]["y"][0] == -70 and server.shard_bytes < 200_000
        for batch in sk.StreamingDataLoader(dataset, 2):
            assert torch.equal(batch["y"], -batch["x"]) and torch.equal(batch["x"][:, 0].long(), batch["n"])


def test_the_order_and_saved_states_outlast_new_columns(items):
    def loader(**options):
        return sk.StreamingDataLoader(sk.StreamingDataset(items, shuffle=True, **options), 8)

    first = loader()
    batches = iter(first)
    next(batches)
    state, rest = first.state_dict(), [batch["key"] for batch in batches]
    add(items, lambda sample: {"name": sample["key"]})
    later = loader(columns=["name"])
    later.load_state_dict(state)
    assert [batch["name"] for batch in later] == rest


def test_they_mix_with_a_dataset_that_has_them_in_its_shards(enriched, plain):
    with http_store(enriched) as server:
        for other in (plain, enriched):
            streams = [sk.Stream(other, choose=60), sk.Stream(server.url, choose=60)]
            dataset = sk.StreamingDataset(streams=streams, columns=["key", "score"], shuffle=True)
            for batch in sk.StreamingDataLoader(dataset, 40):
                assert batch["key"] == [f"k{round(2 * score)}" for score in batch["score"].tolist()]


@pytest.mark.parametrize(
    "form", ["dict", "arrays", "arrow", "frame", "indexed", "csv", "excel", "jsonl", "parquet"]
)
def test_a_table_in_any_form_is_joined_on_its_keys(items, tmp_path, form):
    table = {"key": KEYS[::-1], "score": [n / 2 for n in range(COUNT)][::-1]}
    table["note"] = [None if key == "k3" else key.upper() for key in table["key"]]
    if form in ("frame", "indexed", "csv", "excel", "jsonl"):
        frame = need_module("pandas").DataFrame(table).sample(frac=1, random_state=0)
    path = tmp_path / f"table.{form.replace('excel', 'csv')}"
    match form:
        case "dict":
            add(items, table)
        case "arrays":
            add(items, table | {"key": np.array(table["key"]), "score": torch.tensor(table["score"])})
        case "arrow":
            add(items, pa.table(table))
        case "frame":
            add(items, frame)
        case "indexed":
            add(items, frame.set_index("key"))
        case "csv":
            frame.to_csv(path)
        case "excel":
            frame.rename(columns={"key": "Key"}).to_csv(
                path, sep=";", decimal=",", index=False, encoding="utf-8-sig"
            )
        case "jsonl":
            frame.to_json(path, orient="records", lines=True)
        case "parquet":
            pq.write_table(pa.table(table), path)
    if path.exists():
        assert run("add-columns", items, path, "--workers=1").startswith(
            "Added score, note to the 40 samples"
        )
    samples = list(sk.StreamingDataset(items))
    assert list(samples[0]) == [*item(0), "score", "note"]
    expected = [(n / 2, None if n == 3 else f"K{n}") for n in range(COUNT)]
    assert form == "arrays" or type(samples[1]["score"]) is float
    assert (
        [(s["score"], s["note"]) for s in samples]
        == [(r["score"], r["note"]) for r in rows(items)]
        == expected
    )


@pytest.mark.parametrize("on", ["key", "name"])
def test_a_files_keys_stay_text_and_its_paths_are_values(out, tmp_path, on):
    write_items(out, range(2), lambda n: {"key": f"{n}.jpg", "name": ["1.1", "1.10"][n]})
    first, second = column(out, on)
    (tmp_path / "a.csv").write_text(f"{on},mask\n{second},b.png\n{first},a.png\n")
    (tmp_path / "b.jsonl").write_text(f'{{"{on}": "{first}", "x": "a.png"}}\n{{"{on}": "{second}"}}')
    add(out, tmp_path / "a.csv", on=on), add(out, tmp_path / "b.jsonl", on=on)
    assert (column(out, "mask"), column(out, "x")) == (["a.png", "b.png"], ["a.png", None])
    (tmp_path / "c.json").write_text(f'[{{"{on}": "{second}", "y": 2}}, {{"{on}": "{first}", "y": 1}}]')
    add(out, tmp_path / "c.json", on=on)
    assert column(out, "y") == [1, 2]


def test_a_matrix_or_a_list_column_becomes_an_array_for_each_sample(items):
    matrix = np.arange(COUNT * 3, dtype=np.float32).reshape(COUNT, 3)
    add(items, {"key": KEYS, "a": matrix})
    add(items, pa.table({"key": KEYS, "b": pa.array(matrix.tolist(), pa.list_(pa.float32()))}))
    batch = sk.StreamingDataset(items, columns=["a", "b"]).load_all()
    assert batch["a"].tolist() == batch["b"].tolist() == matrix.tolist()


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"key": KEYS[5:], "x": [0] * 35}, {}, r"5 sample\(s\) have no row, such as 'k0', 'k1', 'k2'\. Give"),
        ({"key": [*KEYS, "k9"], "x": [0] * 41}, {}, r"1 key\(s\) have more than one row, such as 'k9'"),
        (
            {"key": [*KEYS, "z", None], "x": [0] * 42},
            {},
            r"2 row\(s\) have a key that no sample has.*'z', None",
        ),
        ({"key": [], "x": []}, {}, r"40 sample\(s\) have no row"),
        ({"key": KEYS, "x": [0]}, {}, "has 1 values for 40 keys"),
        ({"key": KEYS, "x": "abc"}, {}, "is not a list"),
        ({"key": KEYS}, {}, "nothing to write"),
        ({"name": KEYS, "x": KEYS}, {}, "no column 'key' to join on; it has 'name', 'x'"),
        ({"blob": KEYS, "x": KEYS}, {"on": "blob"}, "no column 'blob' to join on"),
        ({"key": KEYS, "label": KEYS}, {}, "already has the column 'label'.*--replace"),
        ({"key": KEYS, "x": [object()] * 40}, {}, "field 'x' has type object"),
        ({"key": KEYS, "x": KEYS}, {"columns": ["key"]}, "what a function is given"),
        ([1, 2], {}, "from a list"),
        ("nowhere.csv", {}, "There is no file"),
        (lambda sample: 1, {}, "Return a dict"),
        (lambda sample: {"key": ""}, {"replace": True}, "cannot be replaced"),
        (lambda sample: {"x": sample["label"]}, {"columns": ["key"]}, r"sample 0 \(key 'k0'\).*KeyError"),
        (lambda sample: {"x": 1}, {"columns": ["lable"]}, "no column 'lable'"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_is_written(items, values, options, message):
    before = contents(items)
    with pytest.raises(sk.StreamkitError, match=message):
        add(items, values, **options)
    assert contents(items) == before


def test_one_table_serves_all_splits_unless_they_share_keys(tmp_path):
    convert([item(n) for n in range(COUNT)], tmp_path / "a", split={"train": 0.7, "val": 0.3})
    add(tmp_path / "a", {"key": KEYS, "name": KEYS})
    for split in ("train", "val"):
        assert column(tmp_path / "a", "name", split=split) == column(tmp_path / "a", "key", split=split)
        write_items(tmp_path / "b" / split, range(COUNT))
    with pytest.raises(sk.ConfigError, match=r"40 key\(s\) are in more than one split"):
        add(tmp_path / "b", {"key": KEYS, "name": KEYS})
    add(tmp_path / "b", {"key": KEYS, "name": KEYS}, split="val")
    assert column(tmp_path / "b/val", "name") == KEYS


def test_another_writers_dataset_gets_them_too(out):
    write_foreign(out, 20)
    add(out, lambda sample: {"square": sample["id"] ** 2})
    table = {"id": [str(n) for n in range(20)], "odd": [n % 2 == 1 for n in range(20)]}
    with pytest.raises(sk.ConfigError, match="Run `streamkit catalog"):
        add(out, table, on="id")
    run("catalog", out)
    add(out, table, on="id")
    expected = [{"id": n, "square": n * n, "odd": n % 2 == 1} for n in range(20)]
    assert list(sk.StreamingDataset(out)) == rows(out) == expected
    assert sk.StreamingDataset(out).load_all()["square"].tolist() == [n * n for n in range(20)]


def test_a_function_reads_only_its_columns_and_a_rerun_keeps_what_is_finished(items, capsys):
    add(items, lambda sample: {"n": number(sample)})
    for name, size in files_of(items).items():
        (items / name).write_bytes(bytes(size))  # so that reading one fails
    seen = []

    def doubled(sample, broken=()):
        seen.append(sample["n"])
        return {"double": 2 * sample["n"] // (sample["n"] not in broken)}

    with pytest.raises(sk.SampleError, match="sample 39 .*ZeroDivisionError"):
        add(items, lambda sample: doubled(sample, [39]), columns=["n"])
    assert "double" not in read_index(open_store(items)).added
    seen.clear()
    add(items, doubled, columns=["n"], progress=True)
    assert "Resuming" in capsys.readouterr().out and 15 not in seen
    assert column(items, "double") == list(range(0, 2 * COUNT, 2))
    before = contents(items)
    add(items, doubled, columns=["n"], progress=True)
    assert "Nothing to do" in capsys.readouterr().out and contents(items) == before


def test_finished_shards_are_dropped_if_the_function_now_gives_other_values(items):
    with pytest.raises(sk.SampleError):
        add(items, lambda s: {"late": number(s) > 15, "x": 1 // (number(s) - 39)})
    add(items, lambda s: {"late": number(s) > 35, "x": -1})
    assert column(items, "late") == [n > 35 for n in range(COUNT)]
    assert len(contents(items)) == 3 * len(files_of(items)) + 4  # an index and a catalog for each version


@pytest.mark.parametrize(
    ("values", "replace"),
    [
        ({"key": KEYS, "x": KEYS}, False),
        (lambda sample: {"x": sample["key"]}, False),
        (lambda sample: {"label": "abc"[sample["label"]]}, True),  # which fails on its own results
    ],
    ids=["table", "function", "replacing"],
)
def test_a_kill_at_any_write_or_deletion_is_mended_by_the_same_call(tmp_path, values, replace):
    def add_and_die(folder, steps):
        def counted(method):
            def call(*arguments):
                nonlocal steps
                if not (steps := steps - 1):
                    os.kill(os.getpid(), signal.SIGKILL)
                return method(*arguments)

            return call

        LocalStore._write, LocalStore._delete = counted(LocalStore._write), counted(LocalStore._delete)
        add(folder, values, replace=replace)

    def read(folder):
        return [repr(list(sk.StreamingDataset(folder / split))) for split in ("train", "val")]

    start, whole = tmp_path / "start", tmp_path / "whole"
    write_items(start / "train", range(15)), write_items(start / "val", range(15, 20))
    values = values if callable(values) else {name: cells[:20] for name, cells in values.items()}
    add(shutil.copytree(start, whole), values, replace=replace)
    states = read(start), read(whole)
    for steps in range(1, 99):
        folder = shutil.copytree(start, tmp_path / str(steps))
        process = multiprocessing.get_context("fork").Process(target=add_and_die, args=(folder, steps))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert all(found in either for found, *either in zip(read(folder), *states, strict=True))
        add(folder, values, replace=replace)
        assert contents(folder) == contents(whole)
    assert 8 < steps < 98


def test_dask_gives_the_same_files(items, tmp_path):
    distributed = need_module("distributed")
    other = write_items(tmp_path / "other", range(COUNT))

    def noisy(sample):
        return {"noise": np.random.rand(2) + sample["label"]}

    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    loopback["worker_dashboard_address"] = "127.0.0.1:0"
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback) as cluster:
        add(items, noisy, scheduler=cluster.scheduler_address)
    add(other, noisy)
    assert contents(items) == contents(other)


def test_a_writer_that_came_between_is_neither_lost_nor_overlooked(items):
    def interrupted_by(rival, name):
        def values(sample):
            if number(sample) == COUNT - 1:
                rival()
            return {name: 1}

        return values

    add(items, interrupted_by(lambda: add(items, lambda sample: {"theirs": 2}), "ours"))
    assert {(row["ours"], row["theirs"]) for row in rows(items)} == {(1, 2)}
    with pytest.raises(sk.ConfigError, match="already has the column 'x'"):
        add(items, interrupted_by(lambda: add(items, lambda sample: {"x": 2}), "x"))
    with pytest.raises(sk.StoreError, match="Another writer"):
        add(items, interrupted_by(lambda: write_items(items, range(3), mode="overwrite"), "y"))
    writer = sk.MDSWriter(items, mode="append")
    writer.write(item(3))
    add(items, lambda sample: {"z": 0})
    with pytest.raises(sk.StoreError, match="Another writer"):
        writer.finish()
    assert column(items, "z") == [0] * 3


def test_replacing_leaves_a_running_job_its_columns(items):
    add(items, {"key": KEYS, "score": [1] * COUNT})
    running, before = sk.StreamingDataset(items), rows(items)
    add(items, {"key": KEYS, "score": [2] * COUNT}, replace=True)
    add(items, lambda s: {"label": f"class {s['label']}", "tokens": None if s["label"] else 5}, replace=True)
    assert {(sample["score"], sample["label"]) for sample in running} == {(1, 0), (1, 1), (1, 2)}
    assert running.catalog().to_pylist() == before
    batch = sk.StreamingDataset(items).load_all()
    assert list(batch) == [*item(0), "score"] and batch["score"].tolist() == [2] * COUNT
    assert batch["label"][:2] == ["class 0", "class 1"] and batch["tokens"][:2] == [5, None]
    assert rows(items)[0] == {"key": "k0", "label": "class 0", "tokens": 5, "score": 2}
    run("verify", items)
    write_items(items, range(3), mode="overwrite")
    assert len(contents(items)) == 3


def test_the_nones_and_fields_of_a_replaced_column_go_with_it(out):
    write_items(out, range(4), lambda n: {"meta": None if n else {"a": 1, "b": 2}})
    add(out, lambda sample: {"meta": {"a": "new"}}, replace=True)
    dataset = sk.StreamingDataset(out)
    assert [sample["meta"] for sample in dataset] == [{"a": "new"}] * 4
    assert dataset.load_all()["meta"] == {"a": ["new"] * 4} and "meta.b" not in rows(out)[0]
    with pytest.raises(sk.ConfigError, match="no column 'meta.b'"):
        column(out, "meta.b")
    with pytest.raises(sk.ConfigError, match="name of a nested column"):
        add(out, lambda sample: {"meta.a": 0})


def test_an_append_may_bring_them(items):
    def more(n):
        return extras(n) | {"label": str(n)}

    add(items, lambda sample: more(number(sample)), replace=True)
    write_items(items, range(40, 60), more, mode="append")
    for part in ("0/2", "1/2"):
        convert([item(n) | more(n) for n in range(60, 90)], items, mode="append", shard_size="6KB", part=part)
    run("merge", items)
    samples = sorted(sk.StreamingDataset(items), key=number)
    assert repr(samples) == repr([item(n) | more(n) for n in range(90)])
    assert [row["score"] for row in rows(items)] == column(items, "score") and "sound" in run("verify", items)


def test_any_added_column_makes_an_index_that_earlier_releases_refuse(items):
    assert own_key(items)["version"] == 1
    add(items, lambda sample: {"score": 1})
    assert own_key(items)["version"] == 3
    write_items(items, [COUNT], lambda n: {"score": 2}, mode="append")
    assert own_key(items)["version"] == 3
    write_items(items, range(3), mode="overwrite")
    assert own_key(items)["version"] == 1


def test_columns_that_release_0_1_appended_without_count_as_absent(items):
    add(items, lambda sample: {"score": 1})
    stale = files_of(items, "score")
    append_as_release_0_1(items, range(40, 45))
    assert own_key(items)["version"] == 1 and own_key(items)["metadata"]["added"]
    assert repr(list(sk.StreamingDataset(items))) == repr([item(n) for n in range(45)])
    assert set(read_index(open_store(items)).retired) == set(stale)
    with pytest.raises(sk.ConfigError, match="no column 'score'"):
        column(items, "score")
    add(items, lambda sample: {"score": 2})
    assert column(items, "score") == [2] * 45
    write_items(items, range(3), mode="overwrite")
    assert not stale.keys() & contents(items).keys()


def test_the_tools_take_them_along(tmp_path):
    root, copy = tmp_path / "root", tmp_path / "copy"
    for name, numbers in {"a": range(20), "b": range(20, 40)}.items():
        write_items(root / name, numbers)
    add(root / "a", lambda sample: {"n": number(sample)})
    with pytest.raises(sk.ConfigError, match="different added columns"):
        sk.merge_index(root)
    add(root / "b", lambda sample: {"n": number(sample)})
    sk.merge_index(root)
    run("mirror", root, copy)
    add(root, lambda sample: {"name": sample["key"].upper()})
    with pytest.raises(sk.ConfigError, match="a new merge would lose"):
        sk.merge_index(root)
    run("mirror", root, copy)
    assert [(row["n"], row["name"]) for row in rows(copy)] == [(n, f"K{n}") for n in range(40)]
    assert "K1" in run("preview", copy) and "Added: n, name" in run("info", copy)
    add(copy, lambda sample: {"own": 0})
    with pytest.raises(sk.ConfigError, match="column 'own' of its own"):
        run("mirror", root, copy)
    damaged = root / next(iter(files_of(root, "name")))
    damaged.write_bytes(damaged.read_bytes().replace(b"K1", b"X1"))
    with pytest.raises(sk.DataError, match=damaged.name):
        list(sk.StreamingDataLoader(sk.StreamingDataset(root), 8))
    with pytest.raises(AssertionError, match=f"{damaged.name} is damaged"):
        run("verify", root)


@pytest.mark.colab
def test_mosaic_goes_on_reading_the_original_columns(items):
    streaming = need_module("streaming")
    add(items, lambda sample: {"score": 1})
    write_items(items, [40], lambda n: {"score": 2}, mode="append")
    theirs = streaming.LocalDataset(str(items))
    assert [(set(theirs[n]), theirs[n]["key"]) for n in (0, 40)] == [(set(item(0)), f"k{n}") for n in (0, 40)]
