"""A held-out sample stays held out."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import streamkit as sk
from tests.support.uploads import convert, put
from tests.write.changes.support import add_columns, append, delete, keys, prune, row, sides, update, write

SHARES = "train=0.7,val=0.3"


def split(url, **options):
    return sides(sk.StreamingDataset(url).random_split([0.8, 0.2], **options))


def uploaded(url):
    return sides(sk.StreamingDataset(url, split=name) for name in ("train", "val"))


def test_many_small_appends_keep_to_the_shares_in_each_class(out):
    write(out, range(8))
    for start in range(8, 128, 3):
        append(out, range(start, start + 3))
    _, val = sk.StreamingDataset(out).random_split([0.8, 0.2], stratify="label")
    assert set(Counter(val.catalog()["label"].to_pylist()).values()) <= {6, 7}


def test_a_later_sample_joins_its_group_or_its_key_even_after_those_were_erased(out):
    write(out, range(0, 90, 3))
    grouped, plain = split(out, group="patient"), split(out)
    delete(out, [f"key-{n}-" for n in range(0, 45, 3)])
    prune(out)
    append(out, [*range(1, 90, 3), *range(0, 45, 3)], on_conflict="add")
    now = split(out, group="patient")
    assert all(now[f"key-{n + 1}-"] == grouped[f"key-{n}-"] for n in range(0, 90, 3))
    assert plain.items() <= split(out).items()


def test_equal_keys_are_one_group_unless_told_otherwise(out):
    convert([{"key": f"photo{n // 5}", "scene": n // 10 + n % 2 * (n < 5), "n": n} for n in range(200)], out)
    dataset = sk.StreamingDataset(out)
    for options in ({}, {"group": "scene"}, {"stratify": "scene"}):
        train, val = dataset.random_split([0.8, 0.2], **options)
        assert not set(keys(train)) & set(keys(val))
    train, val = dataset.random_split([0.8, 0.2], by_key=False)
    assert set(keys(train)) & set(keys(val)) and val.size == 40


def test_the_streams_of_a_mix_grow_in_any_order(tmp_path):
    def mixed():
        dataset = sk.StreamingDataset(streams=[sk.Stream(tmp_path / name) for name in "ab"])
        return sides(dataset.random_split([0.7, 0.3], stratify="label", group="patient"))

    write(tmp_path / "a", range(30)), write(tmp_path / "b", range(300, 330))
    known = mixed()
    for name, start in (("b", 330), ("a", 30), ("b", 360)):
        append(tmp_path / name, range(start, start + 30))
        delete(tmp_path / name, f"key-{start - 7}-")
        now = mixed()
        assert all(known.setdefault(key, side) == side for key, side in now.items())


def test_counts_are_those_that_the_dataset_began_with(out):
    write(out, range(50))
    before = sides(sk.StreamingDataset(out).random_split([40, 10]))
    append(out, range(50, 60))
    with pytest.raises(sk.ConfigError, match="fractions.*the 50 samples that the dataset began with"):
        sk.StreamingDataset(out).random_split([48, 12])
    parts = sk.StreamingDataset(out).random_split([40, 10])
    assert [part.size for part in parts] == [48, 12] and before.items() <= sides(parts).items()
    assert sides(parts) == split(out)


def test_a_split_that_cannot_know_the_former_values_is_refused_and_a_column_can(out):
    def piece(row):
        return row["key"][:5]

    write(out, range(90))
    add_columns(out, lambda sample: {"piece": piece(sample)})
    before = split(out, group=piece)
    delete(out, "key-10-")
    assert split(out, group=piece).items() <= before.items()
    prune(out)
    dataset = sk.StreamingDataset(out)
    for view, options in [
        (dataset, {"group": piece}),
        (dataset, {"stratify": dataset.catalog()["label"]}),
        (dataset.subset(range(50)), {}),
        (dataset.filter(pc.field("key") != "key-3-"), {}),
    ]:
        with pytest.raises(sk.ConfigError, match="cannot tell what they were.*names of columns"):
            view.random_split([0.8, 0.2], **options)
    assert split(out, group="piece").items() <= before.items()


def test_a_replaced_column_splits_by_its_first_values(out):
    write(out, range(80))
    before = split(out, stratify="label")
    add_columns(out, lambda sample: {"label": "abc"[sample["label"] % 3]}, replace=True)
    assert split(out, stratify="label") == before
    update(out, {"key": ["key-3-"], "label": [None]})
    prune(out)
    assert split(out, stratify="label") == before


def as_parquet(rows, folder):
    folder.mkdir()
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=16)
    return {"source": folder}


class Items:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


SOURCES = {
    "parquet": as_parquet,
    "lines": lambda rows, folder: {"source": put(folder, {"a.jsonl": "\n".join(map(json.dumps, rows))})},
    "frame": lambda rows, _: {"source": pa.Table.from_pylist(rows)},
    "generator": lambda rows, _: {"source": iter(rows)},
    "dataset": lambda rows, _: {"source": Items(rows), "workers": 2},
    "function": lambda rows, _: {"source": range(len(rows)), "transform": rows.__getitem__},
    "batches": lambda rows, _: {
        "source": pa.Table.from_pylist(rows).rename_columns({"key": "id"}),
        "transform": lambda batch: {name: batch["id" if name == "key" else name] for name in rows[0]},
        "batch_size": 7,
    },
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_is_divided_and_appended_by_its_keys(tmp_path, out, kind):
    write(tmp_path / "expected", range(140), split=SHARES)
    expected = uploaded(tmp_path / "expected")
    convert(dest=out, split=SHARES, **SOURCES[kind]([row(n % 90) for n in range(100)], tmp_path / "first"))
    assert uploaded(out).items() < expected.items()
    done = convert(
        dest=out, mode="append", **SOURCES[kind]([row(n) for n in range(140)][::-1], tmp_path / "next")
    )
    assert uploaded(out) == expected and sum(done.samples.values()) == 150


def test_paths_keep_their_split_when_their_folder_moves(tmp_path):
    def names(root):
        paths = sorted(put(tmp_path / root, {f"{n % 3}/{n}.txt": "x" for n in range(60)}).rglob("*.txt"))
        convert(
            list(map(str, paths)), tmp_path / f"{root}.out", transform=lambda path: {"n": 0}, split=SHARES
        )
        return {key.rpartition("/")[2]: side for key, side in uploaded(tmp_path / f"{root}.out").items()}

    assert names("laptop") == names("server/data")


def test_an_append_keeps_a_key_where_it_is_stored_however_it_got_there(out):
    write(out, range(20), split="train"), write(out, range(20, 40), split="val")
    before = uploaded(out)
    append(out, range(60), split=SHARES)
    append(out, range(70), split="train")
    sizes = [sk.StreamingDataset(out, split=name).size for name in ("train", "val")]
    assert before.items() < uploaded(out).items() and sum(sizes) == 70


def test_an_append_to_one_splits_folder_leaves_out_what_the_others_hold(out):
    write(out, range(40), split=SHARES)
    before = uploaded(out)
    append(out / "train", range(50))
    assert uploaded(out) == before | {f"key-{n}-": 0 for n in range(40, 50)}
    assert sk.StreamingDataset(out / "train").size == Counter(before.values())[0] + 10


def test_other_shares_and_an_overwrite_of_one_side_are_refused(out):
    write(out, range(40), split=SHARES)
    with pytest.raises(sk.ConfigError, match="divided by train=0.7,val=0.3.*Leave out --split"):
        append(out, range(50), split="train=0.5,val=0.5")
    for dest, name in ((out, "train"), (out / "train", None)):
        with pytest.raises(sk.ConfigError, match="val was divided from one source with train"):
            write(dest, range(40), split=name, mode="overwrite")
    assert sum(append(out, range(50)).samples.values()) == 50


def test_a_merge_of_more_parts_is_an_append(out):
    write(out / "b", range(40)), write(out / "c", range(40, 80))
    sk.merge_index(out)
    before = split(out)
    write(out / "a", range(80, 100)), append(out / "b", range(100, 110))
    sk.merge_index(out)
    dataset = sk.StreamingDataset(out)
    assert before.items() < split(out).items() and dataset.version == 2
    assert keys(dataset) == [sample["key"] for sample in dataset] and dataset.size == 110


def test_paths_keep_their_split_when_a_folder_comes_beside_theirs(src, tmp_path):
    def uploaded_paths(name):
        paths = sorted(map(str, src.rglob("*.txt")))
        convert(paths, tmp_path / name, transform=lambda path: {"n": 0}, split=SHARES)
        return uploaded(tmp_path / name)

    put(src, {f"jan/{n}.txt": "x" for n in range(60)})
    before = uploaded_paths("first")
    put(src, {"feb/new.txt": "x"})
    assert before.items() < uploaded_paths("second").items()


@pytest.mark.parametrize("names", [("a/train", "a/val"), ("train2017", "val2017"), ("Train", "Test")])
def test_a_merge_does_not_pour_splits_together(out, names):
    for number, name in enumerate(names):
        write(out / name, [number])
    with pytest.raises(sk.ConfigError, match="pour held-out samples"):
        sk.merge_index(out)


def test_a_merged_dataset_is_changed_at_the_top(out):
    write(out / "a", range(20)), write(out / "b", range(20, 40))
    sk.merge_index(out)
    before = split(out)
    for change in (lambda: delete(out / "a", "key-3-"), lambda: prune(out / "a")):
        with pytest.raises(sk.ConfigError, match="part of the merged dataset"):
            change()
    convert([row(4) | {"label": 9}], out / "a", mode="append", on_conflict="replace")
    with pytest.raises(sk.ConfigError, match="would split.*anew"):
        sk.merge_index(out)
    delete(out, "key-3-")
    assert split(out).items() < before.items()


def test_a_person_is_deleted_from_every_split(out):
    write(out, range(60), split=SHARES)
    delete(out, [f"patient-{n}-" for n in range(10)], on="patient")
    assert uploaded(out).keys() == {f"key-{n}-" for n in range(30, 60)}
