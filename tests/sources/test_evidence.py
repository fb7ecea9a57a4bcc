"""Weak evidence decides nothing: a side file stays one, and a doubt becomes a question."""

import gzip
import shlex

import numpy as np
import pytest

import streamkit as sk
from tests.sources.tables.test_one_table import parquet
from tests.sources.tables.test_row_files import lines
from tests.sources.test_accounting import follow
from tests.sources.test_misreading import numbered
from tests.support.uploads import by_key, convert, picture, put, run, samples

PHOTOS = numbered("images/N.png", range(50))
CLASSES = numbered("cat/N.png", range(20)) | numbered("dog/N.png", range(20, 40))
BOX = "0 0.5 0.5 0.2 0.2\n"


def each(form, numbers=range(20)):
    return "".join(form.format(n) + "\n" for n in numbers)


def phrase(n):
    words = ["apple", "river", "stone", "cloud", "tiger", "lemon", "piano"]
    return " ".join(words[n // 7**place % 7] for place in range(3))


@pytest.mark.parametrize(
    ("files", "side"),
    [
        (PHOTOS, {"categories.json": [{"id": n, "name": f"n{n}"} for n in range(5)]}),
        (PHOTOS, {"history.csv": "epoch,loss\n" + each("{0},0.{0}")}),
        (CLASSES, {"label_map.csv": "id,name\n0,cat\n1,dog\n"}),
        (CLASSES, {"duplicates.csv": "file,reason\ncat/1.png,blurry\ndog/22.png,blurry\n"}),
    ],
)
def test_a_table_that_names_few_of_the_files_is_a_side_file(src, out, files, side):
    assert convert(put(src, files | side), out).samples == {"": len(files)}
    assert ("label" in samples(out)[0]) == (files is CLASSES)


def test_a_table_that_names_a_large_minority_is_asked_about(src, out):
    with pytest.raises(sk.ConfigError, match="t.csv mentions files") as raised:
        convert(put(src, PHOTOS | {"t.csv": "file,y\n" + each("{}.png,a")}), out)
    follow(raised, "To read it as one", src, out)
    assert len(samples(out)) == 20


def test_class_folders_that_a_table_overrules_are_pointed_out(src, out):
    put(src, CLASSES | {"sizes.csv": "file,width\n" + "".join(f"{name},8\n" for name in CLASSES)})
    assert "the folders give no `label`" in " ".join(run("upload", src, out, "--workers=1").split())


@pytest.mark.parametrize("top", ["text,toxic", "Name,What did you think of the course?"])
def test_a_header_above_text_is_no_row(src, out, top):
    rows = [f"Hello number {n}.,{['toxic', 'clean'][n % 2]}" for n in range(20)]
    if top.startswith("Name"):
        rows = [f"{phrase(n)},{phrase(n)} and {phrase(n + 1)}." for n in range(20)]
    assert convert(put(src, {"t.csv": "\n".join([top, *rows])}), out).samples == {"": 20}
    assert list(samples(out)[0]) == ["key", *top.split(",")]


@pytest.mark.parametrize(
    "cell", [lambda n: f"https://example.org/{'ab' * n}", lambda n: f"{7 ** (50 + n):x}"]
)
def test_a_first_row_with_an_address_like_the_others_is_kept(src, out, cell):
    text = "".join(f"{phrase(n)}\t{cell(n)}\n" for n in range(20))
    assert convert(put(src, {"t.tsv": text}), out).samples == {"": 20}


@pytest.mark.parametrize("top", ["Country of origin,Main export product", "Where from?,What do you sell?"])
def test_long_headings_above_short_values_are_the_header(src, out, top):
    convert(put(src, {"t.csv": f"{top}\nChile,copper\nCuba,sugar\nGhana,cocoa\n"}), out)
    assert list(samples(out)[0]) == ["key", *top.split(",")]


@pytest.mark.parametrize("top", ["", "This is a long first sentence.\tAnd this is its translation.\n"])
def test_a_first_row_that_is_not_like_names_is_asked_about(src, out, top):
    text = top + "".join(f"{phrase(n)}\t{phrase(n + 50)}\n" for n in range(20))
    with pytest.raises(sk.ConfigError, match="its header or its first row"):
        convert(put(src, {"t.tsv": text}), out)


@pytest.mark.parametrize("form", ["parquet", "jsonl", "csv"])
def test_a_split_column_may_divide_a_file_but_not_contradict_it(src, out, form):
    def table(*splits):
        rows = [{"n": n, "split": split} for n, split in enumerate(splits)]
        sheet = "n,split\n" + "".join(f"{n},{split}\n" for n, split in enumerate(splits))
        return {"parquet": parquet(rows), "jsonl": lines(rows), "csv": sheet}[form]

    put(src, {f"train.{form}": table("train", "val"), f"test.{form}": table("train", "train")})
    with pytest.raises(sk.ConfigError, match="split test has rows whose `split` is train"):
        convert(src, out)
    put(src, {f"test.{form}": table("test", "test")})
    assert convert(src, out).samples == {"test": 2, "train": 1, "val": 1}


@pytest.mark.parametrize("heading", ["has_image", "num_photos", "image_class"])
def test_repeated_numbers_stay_numbers_whatever_their_heading_mentions(src, out, heading):
    text = f"text,{heading}\n" + "".join(f"post {n},{n % 2}\n" for n in range(60))
    convert(put(src, numbered("plots/N.png", range(3)) | {"t.csv": text}) / "t.csv", out)
    assert {sample[heading] for sample in samples(out)} == {0, 1}


def test_a_few_files_are_not_copied_into_many_rows_unasked(src, out):
    rows = [{"text": phrase(n), "source": f"docs/{n % 2}.pdf"} for n in range(60)]
    put(src, {"t.jsonl": lines(rows), "docs/0.pdf": b"%PDF\0", "docs/1.pdf": b"%PDF\0"})
    with pytest.raises(sk.ConfigError, match="same few files.*--rows"):
        convert(src / "t.jsonl", out)


def test_a_number_that_comes_twice_in_a_series_is_refused(src, out):
    put(src, {f"train-{n}-of-2-{mark}{n}.parquet": parquet([{"n": n}]) for mark in "ab" for n in range(2)})
    with pytest.raises(sk.ConfigError, match="have one number"):
        convert(src, out)


@pytest.mark.parametrize("twin", ["train.json", "train.jsonl.gz"])
def test_one_table_in_two_forms_is_asked_about(src, out, twin):
    put(src, {"train.jsonl": each('{{"n": {}}}')})
    data = (src / "train.jsonl").read_bytes()
    with pytest.raises(sk.ConfigError, match="may hold the same rows") as raised:
        convert(put(src, {twin: gzip.compress(data) if twin.endswith("gz") else data}), out)
    follow(raised, f"For {twin}", src, out)
    assert len(samples(out, "train")) == 20


@pytest.mark.parametrize(
    "form", ["part-0000{}-3f2a1b4c-1111-2222-3333-444455556666-c000.snappy", "train-0{}", "000{}", "data_{}"]
)
def test_numbered_files_of_rows_may_have_no_gap(src, out, form):
    with pytest.raises(sk.SampleError, match="Only 3 of the 4 files"):
        convert(put(src, {f"{form.format(n)}.parquet": parquet([{"n": n}]) for n in (0, 1, 3)}), out)


def test_numbered_arrays_may_have_no_gap(src, out):
    put(src, {f"{column}_00{n}.npy": np.zeros(5) for column in "xy" for n in (0, 1, 3)})
    with pytest.raises(sk.SampleError, match="Only 3 of the 4 files"):
        convert(src, out, rows=True)


@pytest.mark.parametrize("numbers", [(2019, 2020, 2022), (0, 100, 200)])
def test_years_and_offsets_are_no_series(src, out, numbers):
    put(src, {f"sales_{n}.parquet": parquet([{"n": n}]) for n in numbers})
    assert convert(src, out).samples == {"": 3}


def test_a_glob_may_choose_part_of_a_series_but_hides_no_gap(src, out):
    put(src, {f"d-{n}-of-3.parquet": parquet([{"n": n}]) for n in range(3)})
    assert convert(src / "d-0*", out / "part").samples == {"": 1}
    (src / "d-1-of-3.parquet").unlink()
    with pytest.raises(sk.SampleError, match="Only 2 of the 3 files"):
        convert(src / "*.parquet", out / "all")


def test_a_suggested_glob_is_quoted(src, out):
    put(src, {f"a$(b c)-{n}-of-{of}.parquet": parquet([{"n": n}]) for of in (1, 2) for n in range(of)})
    with pytest.raises(sk.ConfigError) as raised:
        convert(src, out)
    assert shlex.split(str(raised.value))[-1] == "a$(b c)-*-of-2*.parquet."


@pytest.mark.parametrize(
    "labels",
    [
        {"text": each("{} HELLO THERE")},
        {"labels.txt": each("{} cat")},
        {"labels.json": {str(n): "cat" for n in range(20)}},
        {"tokens.txt": each("{}.png#0\tA cat .")},
        {"train.lst": each("7\t1\timages/{}.png")},
        {"annotations.xml": each('<image name="{}.png"><box label="a"/></image>')},
        {"testing_list.txt": each("images/{}.png", range(2))},
    ],
    ids=min,
)
def test_labels_and_splits_in_any_text_file_are_not_left_out_unasked(src, out, labels):
    with pytest.raises(sk.ConfigError, match=f"{min(labels)} mentions files"):
        convert(put(src, numbered("images/N.png", range(20)) | labels), out)


def test_lists_of_splits_stop_nothing_where_the_folders_agree(src, out):
    for split in ("train", "valid"):
        stems = [f"obj_{split}_data/{split[0]}{n}" for n in range(4)]
        put(src, {f"{stem}.png": picture(0) for stem in stems} | {f"{stem}.txt": BOX for stem in stems})
        put(src, {f"{split}.txt": each("data/{}.png", stems)})
    assert convert(src, out).samples == {"train": 4, "valid": 4}
    with pytest.raises(sk.ConfigError, match="valid.txt mentions files"):
        convert(put(src, {"valid.txt": each("data/obj_train_data/t{}.png", range(3))}), out / "again")


ROWS = {"train.jsonl": each('{{"n": {}}}', range(200))}


@pytest.mark.parametrize(
    ("files", "counts"),
    [
        (ROWS | {"train_stats.csv": "k,v\nn,200\n"}, {"train": 200}),
        (ROWS | {"preview.png": picture(0, size=(99, 99))}, {"train": 200}),
        ({"train.json": ROWS["train.jsonl"], "test.json": '{"n": 1}\n'}, {"test": 1, "train": 200}),
        (
            numbered("cat/N.png", range(5))
            | numbered("dog/N.png", range(5, 10))
            | {"training_log.csv": "epoch,loss\n" + each("{},0.5", range(300))},
            {"": 10},
        ),
        (
            numbered("images/N.png", range(60))
            | numbered("masks/N.png", range(60))
            | {"classes.csv": "id,name\n" + each("{0},thing{0}", range(12))},
            {"": 60},
        ),
    ],
)
def test_these_need_no_flags(src, out, files, counts):
    assert convert(put(src, files), out).samples == counts


def test_partitions_add_a_column_to_csv_files_too(src, out):
    put(src, {f"year={year}/part-0.csv": "a,b\n1,2\n3,4\n" for year in (2023, 2024)})
    convert(src / "*/*.csv", out)
    assert sorted(sample["year"] for sample in samples(out)) == [2023, 2023, 2024, 2024]


def test_a_byte_order_mark_outranks_the_encoding(src, out):
    text = "id,word\n1,café\n"
    put(src, {"train.csv": text.encode("cp1252"), "test.csv": text.encode("utf-8-sig")})
    convert(src, out, encoding="cp1252")
    assert by_key(out, "test") == {"test.csv/0": {"id": 1, "word": "café"}}


def test_a_yolo_folder_with_no_labels_is_asked_about(src, out):
    put(src, {f"images/{name}/{name}.png": picture(0) for name in "ab"} | {"labels/a/a.txt": BOX})
    with pytest.raises(sk.ConfigError, match="No image of images/b") as raised:
        convert(put(src, {"data.yaml": "train: [images/a, images/b]\nnames: [bird]\n"}), out)
    follow(raised, "If the images are all backgrounds,", src, out)
    assert len(samples(out, "train")) == 2


def test_a_box_of_zeros_comes_from_the_outline(src, out):
    thing = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 0, 0], "segmentation": [[1, 1, 5, 1, 5, 4]]}
    coco = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [thing]}
    convert(put(src, {"a.png": picture(0), "coco.json": coco}), out, coco="coco.json")
    assert samples(out)[0]["boxes"].tolist() == [[1, 1, 4, 3]]


def test_keys_start_at_the_folder_that_holds_the_side_files_too(src, out):
    convert(put(src, numbered("images/pN.png", range(5)) | {"stats.json": {"n": 5}}), out)
    assert sorted(by_key(out)) == [f"images/p{n}" for n in range(5)]
