"""An append adds what is new, and a changed source is never called finished."""

import pyarrow as pa
import pytest

import streamkit as sk
from tests.changes.support import add_columns, append, delete, keys, row, update, write
from tests.support.uploads import by_key, contents, convert, picture, put, run, samples, shard_times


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
