"""An append adds what is new, and a changed source is never called finished."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

import streamkit as sk
from tests.support.uploads import by_key, contents, convert, picture, put, run, samples, shard_times
from tests.write.changes.support import add_columns, append, delete, keys, prune, row, update, write


def photos(folder, numbers):
    return put(
        folder,
        {f"{name}/{name}{n}.png": picture([n, len(name)]) for name in ("cat", "horse") for n in numbers},
    )


@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"resize": {"image": 8}}])
def test_a_folder_that_has_grown_and_moved_adds_only_its_new_files(tmp_path, out, options):
    convert(photos(tmp_path / "here", range(5)), out, **options)
    add_columns(out, lambda sample: {"score": 1})
    assert convert(photos(tmp_path / "there", range(7)), out, mode="append", **options).samples == {"": 14}
    before = contents(out)
    assert convert(photos(tmp_path / "again", range(7)), out, mode="append", **options).written == 0
    assert contents(out) == before


@pytest.mark.parametrize(("choice", "labels"), [("replace", [None]), ("keep", [0]), ("add", [0, None])])
def test_a_stored_key_with_other_content_is_refused_until_told_which_is_right(out, choice, labels):
    write(out, range(20))
    before, source = contents(out), [row(4) | {"label": None}, row(5), row(20)]
    with pytest.raises(sk.ConfigError, match=f"1 of the source's keys.*'key-4-'.*--on-conflict.*'{choice}'"):
        convert(source, out, mode="append")
    assert contents(out) == before
    for _ in range(2):
        convert(source, out, mode="append", on_conflict=choice)
    assert [s["label"] for s in samples(out) if s["key"] == "key-4-"] == labels
    assert len(samples(out)) == 20 + len(labels) and sk.StreamingDataset(out).version == 2


def test_the_command_replaces_a_changed_file_in_the_mirror_too(src, out, tmp_path):
    run("upload", photos(src, range(3)), out, "--mirror", tmp_path / "copy")
    put(src, {"cat/cat1.png": picture(99)})
    run("upload", src, out, "--append", "--on-conflict", "replace", "--mirror", tmp_path / "copy")
    assert by_key(out)["cat/cat1"]["image"] == picture(99) and contents(out) == contents(tmp_path / "copy")


@pytest.mark.parametrize("form", [list, iter, pa.Table.from_pylist])
@pytest.mark.parametrize("split", [None, "train=0.5,val=0.5"])
def test_made_up_keys_count_on_and_a_second_run_adds_nothing(out, form, split):
    def stored():
        return {
            key: s["n"]
            for name in (["train", "val"] if split else [None])
            for key, s in by_key(out, name).items()
        }

    convert(form([{"n": n} for n in range(20)]), out, split=split)
    delete(out, "19")
    for start in (20, 30, 20, 30):
        convert(form([{"n": n} for n in range(start, start + 10)]), out, mode="append")
    assert stored() == {str(n): n for n in range(40) if n != 19}


@pytest.mark.parametrize("is_erased", [False, True])
@pytest.mark.parametrize("split", [None, "train=0.5,val=0.5"])
def test_a_deleted_sample_comes_back_only_when_it_is_asked_for(out, split, is_erased):
    def stored():
        return sorted(key for name in (["train", "val"] if split else [None]) for key in by_key(out, name))

    write(out, range(8), split=split)
    delete(out, "key-3-")
    if is_erased:
        prune(out)
    before = contents(out)
    with pytest.raises(sk.ConfigError, match="1 of the source's.*deleted.*'key-3-'.*'keep'.*'add'"):
        append(out, range(10))
    assert contents(out) == before
    append(out, [2, 8])
    for choice in ("replace", "keep"):
        append(out, range(10), on_conflict=choice)
        assert stored() == [f"key-{n}-" for n in range(10) if n != 3]
    for numbers in (range(10), range(10), range(8)):  # the last is the first upload, which is finished
        append(out, numbers, on_conflict="add")
        assert stored() == [f"key-{n}-" for n in range(10)]
        delete(out, "key-3-")


def test_a_deleted_sample_does_not_come_back_in_a_new_split(out):
    write(out, range(5), split="train")
    delete(out, "key-3-")
    append(out, range(7), split="test")
    assert by_key(out, "test").keys() == {"key-5-", "key-6-"}


def test_a_list_that_has_grown_adds_its_end(out):
    for count in (20, 25, 40):
        convert([{"n": n} for n in range(count)], out, mode="append")
    assert by_key(out) == {str(n): {"n": n} for n in range(40)}


def test_numbers_that_the_parts_of_a_merge_both_used_name_no_sample(out):
    convert([{"animal": "cat"}], out / "a"), convert([{"animal": "emu"}], out / "b")
    sk.merge_index(out)
    with pytest.raises(sk.ConfigError, match="unrelated samples the same numbers.*on="):
        add_columns(out, {"key": ["0"], "says": ["miaow"]})
    add_columns(out, {"animal": ["cat", "emu"], "says": ["miaow", None]}, on="animal")
    assert [sample["says"] for sample in samples(out)] == ["miaow", None]


def test_a_python_source_is_finished_only_if_all_of_it_is_the_same(out):
    labels = [0] * 300
    upload = {"source": range(300), "dest": out, "transform": lambda n: {"label": labels[n]}}
    convert(**upload)
    update(out, {"key": ["5"], "label": [7]})
    assert convert(**upload).written == 0
    labels[1] = 1
    with pytest.raises(sk.ConfigError, match="have changed since.*mode='overwrite'"):
        convert(**upload)
    convert(**upload, mode="overwrite")
    assert by_key(out)["1"]["label"] == 1


def test_a_changed_transform_of_files_is_not_finished(src, out):
    put(src, {f"{n}.txt": str(n) for n in range(200)})
    convert(src, out, transform=lambda sample: {"n": int(sample["data"])})
    with pytest.raises(sk.ConfigError, match="have changed since"):
        convert(src, out, transform=lambda sample: {"n": int(sample["data"]) * (sample["data"] != "1")})


def test_an_unfinished_upload_redoes_the_shards_whose_files_or_function_changed(src, out):
    paths = sorted(put(src, {f"{n:03}.txt": "cat" * 100 for n in range(200)}).iterdir())
    options = {"shuffle": False, "shard_size": "4KB"}

    def load(path):
        return {"text": path.read_text(), "n": 1 // len(path.read_text())}

    paths[-2].write_text("")
    with pytest.raises(sk.SampleError):
        convert(paths, out, transform=load, **options)
    before = shard_times(out)
    paths[1].write_text("dog" * 100), paths[-2].write_text("cat" * 100)
    convert(paths, out, transform=load, **options)
    assert samples(out)[1]["text"] == "dog" * 100 and len(before.items() - shard_times(out).items()) == 1


@pytest.mark.parametrize("value", [1.5, [1, 2], {"a": 1}])
def test_added_columns_hold_none_after_an_append_until_they_are_filled(out, value):
    seen = []

    def embed(sample):
        seen.append(sample["key"])
        return {"extra": value}

    write(out, range(60))
    add_columns(out, embed)
    append(out, range(60, 63))
    with sk.MDSWriter(out, mode="append") as writer:
        writer.write(row(63))
    assert [sample["extra"] for sample in samples(out)] == [value] * 60 + [None] * 4
    before, everyone = shard_times(out), keys(sk.StreamingDataset(out))
    seen.clear()
    add_columns(out, embed)
    assert set(seen) == {*everyone[60:]} and len(shard_times(out).keys() - before) == 2
    assert [sample["extra"] for sample in samples(out)] == [value] * 64 and "sound" in run("verify", out)
    add_columns(out, embed)
    assert sk.StreamingDataset(out).version == 5


def test_a_table_fills_what_is_missing_and_changes_nothing_else(out):
    write(out, range(3))
    add_columns(out, {"key": ["key-0-", "key-1-", "key-2-"], "score": [1, 2, 3]})
    append(out, range(3, 5))
    with pytest.raises(sk.ConfigError, match="already has the column.*sk.update"):
        add_columns(out, {"key": ["key-0-", "key-3-"], "score": [9, 4]})
    with pytest.raises(sk.ConfigError, match="have no row.*sk.update"):
        add_columns(out, {"key": ["key-0-"], "score": [9]}, replace=True)
    add_columns(out, {"key": ["key-0-", "key-3-"], "score": [1, 4]})
    update(out, {"key": ["key-0-"], "score": [9]})
    assert [by_key(out)[f"key-{n}-"]["score"] for n in range(5)] == [9, 2, 3, 4, None]


def test_jobs_of_one_sample_each_store_every_sample_once(out):
    convert(range(400), out, transform=lambda n: {"n": n, "x": bytes(900)}, shard_size=900)
    assert sorted(sample["n"] for sample in samples(out)) == list(range(400))


def test_the_catalog_keeps_added_columns_through_an_append(out):
    write(out, range(10))
    add_columns(out, lambda sample: {"group": sample["label"] % 2})
    append(out, range(12))
    assert sk.StreamingDataset(out).catalog()["group"].null_count == 2 and "sound" in run("verify", out)


def texts(numbers):
    return [{"text": f"text {n}"} for n in numbers]


def stored_texts(out):
    return sorted(int(sample["text"][5:]) for name in ("train", "val") for sample in samples(out, name))


def as_lines(rows, folder):
    return put(folder, {"a.jsonl": "\n".join(map(json.dumps, rows))})


@pytest.mark.parametrize("choice", ["raise", "replace", "keep"])
@pytest.mark.parametrize("gone", [3, 80])
@pytest.mark.parametrize("form", [lambda rows, _: rows, lambda rows, _: pa.Table.from_pylist(rows), as_lines])
def test_rows_without_keys_that_have_moved_are_refused_and_the_new_ones_can_be_appended(
    src, out, form, gone, choice
):
    convert(form(texts(range(100)), src), out, split="train=0.8,val=0.2")
    with pytest.raises(sk.ConfigError, match="Append only the new samples"):
        convert(form(texts(n for n in range(105) if n != gone), src), out, mode="append", on_conflict=choice)
    convert(texts(range(100, 105)), out, mode="append")
    assert stored_texts(out) == list(range(105))


@pytest.mark.parametrize("form", [list, iter, pa.Table.from_pylist])
def test_the_last_source_may_grow_and_an_earlier_one_is_refused(out, form):
    convert(form(texts(range(100))), out, split="train=0.8,val=0.2")
    for stop in (1050, 1060, 1070):
        convert(form(texts(range(1000, stop))), out, mode="append")
    for stop in (110, 200):
        with pytest.raises(sk.ConfigError, match="at other places"):
            convert(form(texts(range(stop))), out, mode="append", on_conflict="replace")
    assert stored_texts(out) == [*range(100), *range(1000, 1070)]


def test_a_grown_list_under_a_batched_function_without_keys_is_refused(out):
    options = {"transform": lambda batch: {"text": batch["text"]}, "batch_size": 8}
    convert(texts(range(30)), out, **options)
    with pytest.raises(sk.ConfigError, match="Part of the source"):
        convert(texts(range(35)), out, mode="append", **options)


@pytest.mark.parametrize("form", [list, iter])
def test_the_source_has_the_last_word_each_time_that_it_is_told_to_replace(out, form):
    def upload(value, count, choice):
        rows = [{"key": f"k{n}", "v": value} for n in range(count)]
        convert(form(rows), out, mode="append", on_conflict=choice)
        return by_key(out)["k0"]["v"]

    assert [upload(1, 3, "raise"), upload(2, 4, "keep"), upload(2, 4, "replace")] == [1, 1, 2]
    assert upload(1, 3, "replace") == 1
    update(out, {"key": ["k0"], "v": [9]})
    assert upload(1, 3, "replace") == 1 and len(samples(out)) == 4


def test_a_changed_or_deleted_key_of_another_split_stays_out(out):
    write(out, range(40), split="train=0.7,val=0.3")
    changed, deleted, *_ = by_key(out, "val")
    update(out, {"key": [changed], "label": [9]}), delete(out, deleted)
    with pytest.raises(sk.ConfigError, match="A key keeps its side"):
        append(out / "train", range(45))
    append(out / "train", range(45), on_conflict="keep")
    assert by_key(out, "train").keys() & {changed, deleted, "key-44-"} == {"key-44-"}


@pytest.mark.parametrize("key", ["{}", "{}#{}"])
def test_a_documents_pieces_are_replaced_together(out, key):
    def pieces(batch):
        rows = [
            (key.format(name, n), letter)
            for name, text in zip(batch["key"], batch["text"], strict=True)
            for n, letter in enumerate(text)
        ]
        return {"key": [name for name, _ in rows], "letter": [letter for _, letter in rows]}

    options = {"transform": pieces, "batch_size": 2, "mode": "append"}
    convert([{"key": "d", "text": "abc"}], out, **options)
    for text in ["abcd", "axcd", *["ax"] * (key == "{}")]:
        with pytest.raises(sk.ConfigError, match="with other content"):
            convert([{"key": "d", "text": text}], out, **options)
        convert([{"key": "d", "text": text}], out, on_conflict="replace", **options)
        assert sorted(sample["letter"] for sample in samples(out)) == sorted(text)


def test_a_photo_that_moved_to_another_class_is_not_stored_again(src, out):
    convert(photos(src, range(10)), out, split="train=0.7,val=0.3")
    (src / "cat/cat1.png").rename(src / "horse/cat1.png")
    photos(src, [10])
    with pytest.raises(sk.ConfigError, match="from another folder.*'horse/cat1'.*'keep'"):
        convert(src, out, mode="append")
    assert sum(convert(src, out, mode="append", on_conflict="keep").samples.values()) == 22


def test_paths_are_known_again_after_their_folder_is_renamed(tmp_path, out):
    def upload(folder, **options):
        paths = sorted(map(str, (tmp_path / folder).iterdir()))
        return convert(paths, out, transform=lambda path: {"text": Path(path).read_text()}, **options)

    put(tmp_path / "old", {f"{n}.txt": str(n) for n in range(20)})
    upload("old")
    put((tmp_path / "old").rename(tmp_path / "new"), {"20.txt": "20"})
    with pytest.raises(sk.ConfigError, match="20 of the source's samples from another folder"):
        upload("new", mode="append")
    assert upload("new", mode="append", on_conflict="keep").samples == {"": 21}


def test_tuples_that_come_one_by_one_keep_to_the_shares(out):
    convert([(n, n) for n in range(20)], out, split="train=0.5,val=0.5")
    before = len(samples(out, "val"))
    for n in [*range(20, 36), 35]:
        convert([(n, n)], out, mode="append")
    assert 3 < len(samples(out, "val")) - before < 13
    assert len(samples(out, "train")) + len(samples(out, "val")) == 36
