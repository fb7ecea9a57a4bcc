"""A table's format, its compression and its other columns change no value, type or split."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamkit as sk
from tests.sources.tables.test_row_files import lines, plain, write
from tests.support.extras import need_module
from tests.support.uploads import by_key, convert, picture, put, run, samples


def csv(rows):
    return "".join(",".join(map(str, cells)) + "\n" for cells in [rows[0], *map(dict.values, rows)])


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), 4)
    return file.getvalue()


def feather(rows):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_file(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 4)
    return file.getvalue()


FORMATS = {
    "t.csv": csv,
    "t.csv.gz": lambda rows: gzip.compress(csv(rows).encode()),
    "t.jsonl": lines,
    "t.jsonl.gz": lambda rows: gzip.compress(lines(rows).encode()),
    "wide.jsonl": lambda rows: lines(rows).encode("utf-16"),
    "lines.json": lines,
    "list.json": lambda rows: json.dumps(rows, indent=1),
    "list.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode()),
    "t.parquet": parquet,
    "t.feather": feather,
}
SPLITS = ["Train", "train", "holdout", "test", "train"] * 3


def stored(out, split=None):
    return sorted(
        ({c: v for c, v in row.items() if c != "key"} for row in samples(out, split)), key=lambda r: r["n"]
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("with_files", [False, True])
def test_a_split_column_divides_every_format_alike(src, out, name, with_files):
    rows = [{"n": n, "time": 1_700_000_000_000_000_001 + n, "x": n / 4 + 0.125} for n in range(15)]
    photos = {f"p{n}.png": picture(n) for n in range(15) if with_files}
    written = [
        row | {"split": split} | ({"file": f"p{row['n']}.png"} if photos else {})
        for row, split in zip(rows, SPLITS, strict=True)
    ]
    put(src, photos | {name: FORMATS[name](written)})
    assert convert(src if with_files else src / name, out).samples == {"holdout": 3, "test": 3, "train": 9}
    expected = [rows[n] | ({"file": picture(n)} if photos else {}) for n in (3, 8, 13)]
    assert stored(out, "test") == expected and type(stored(out, "test")[0]["time"]) is int
    assert sorted(by_key(out, "test")) == sorted(f"p{n}.png" if photos else f"{name}/{n}" for n in (3, 8, 13))


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
@pytest.mark.parametrize(
    ("word", "message"), [("tets", "'tets' .* a slip for 'test'"), ("", "split is empty")]
)
def test_a_row_with_a_mistyped_split_or_none_stops_the_upload(src, out, name, word, message):
    rows = [{"n": n, "split": split} for n, split in enumerate(["train", "test", word, "train"])]
    with pytest.raises(sk.StreamkitError, match=message):
        convert(put(src, {name: FORMATS[name](rows)}), out)
    rows[2]["split"] = "tets_set"
    assert convert(put(src, {name: FORMATS[name](rows)}), out).samples == {
        "train": 2,
        "test": 1,
        "tets_set": 1,
    }


def test_a_split_column_divides_a_table_in_memory_unless_it_names_no_split(out):
    assert convert(pa.table({"n": range(15), "split": SPLITS}), out / "a").samples["train"] == 9
    assert convert(pa.table({"n": range(2), "split": ["7-10", "none"]}), out / "b").samples == {"": 2}


@pytest.mark.parametrize("name", ["t.jsonl", "list.json", "t.parquet"])
@pytest.mark.parametrize("other", [{}, {"split": "train"}, {"file": "0.png"}])
def test_a_list_of_numbers_is_an_array_beside_any_column(src, out, name, other):
    put(src, {"0.png": picture(0), name: FORMATS[name]([{"n": n, "v": [n, 0.5]} | other for n in range(3)])})
    convert(src / name, out)
    vector = stored(out, other.get("split"))[2]["v"]
    assert isinstance(vector, np.ndarray) and vector.tolist() == [2, 0.5]


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_a_cell_may_list_several_files(src, out, name):
    rows = [{"n": n, "views": [f"{k}.png" for k in range(n)], "cover": "0.png"} for n in range(4)]
    convert(
        put(src, {f"{n}.png": picture(n) for n in range(3)} | {name: FORMATS[name](rows)}), out, table=name
    )
    assert [row["views"] for row in stored(out)] == [[picture(k) for k in range(n)] for n in range(4)]


@pytest.mark.parametrize(
    ("text", "count", "columns"),
    [
        ("ham\tOk lar\nspam\tWin a prize now\nham\tSee you\nham\tNo\nspam\tFree entry\n", 5, None),
        ("Go.\tVa !\nRun!\tCours !\nWho?\tQui ?\n", 3, None),
        ("utt_1,hello\nutt_2,good day\nutt_3,bye\n", 3, None),
        ("1,2\n2,\n3,5\n", 3, None),
        ("label\ttext\nham\tOk lar\nspam\tWin a prize now\nham\tSee you at 5.\n", 3, ["label", "text"]),
        ("question,answer\nWho is it?,Me.\nWhere is it?,Here.\n", 2, ["question", "answer"]),
        ("name,town\nAnn,York\nBob,Hull\n", 2, ["name", "town"]),
        ("x1,x2\n1,2\n3,4\n", 2, ["x1", "x2"]),
        ("How old are you?,Why?\n31,No idea.\n45,Because.\n", 2, ["How old are you?", "Why?"]),
    ],
)
def test_a_first_row_that_looks_like_the_others_is_no_header(src, out, text, count, columns):
    assert convert(put(src, {"t.csv": text}), out).samples == {"": count}
    assert list(samples(out)[0]) == ["key", *(columns or ["column_1", "column_2"])]


def test_quotes_mean_the_same_in_all_the_tables(src, out):
    tables = {"train.tsv": 'n\ty\n1\t"Go."\n2\t"Hi," he said.\n', "test.tsv": 'n\ty\n3\t"Go."\n4\tHi.\n'}
    convert(put(src, tables), out)
    assert stored(out, "train")[0]["y"] == stored(out, "test")[0]["y"] == '"Go."'


def test_a_column_has_one_type_in_all_the_splits(src, out):
    convert(put(src, {"train.csv": "n,x\n1,0.5\n2,1\n", "test.csv": "n,x\n3,1\n4,2\n"}), out)
    assert repr(stored(out, "test")) == "[{'n': 3, 'x': 1.0}, {'n': 4, 'x': 2.0}]"


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_text_in_a_code_page_is_read_once_that_is_named(src, out, name):
    text = "n,word\n0,a\n1,mąka\n" if name == "t.csv" else '{"n": 0, "word": "a"}\n\n{"n": 1, "word": "mąka"}'
    with pytest.raises(sk.StreamkitError, match="(?i)line 3 .* UTF-8.* --encoding"):
        convert(put(src, {name: text.encode("cp1250")}), out)
    with pytest.raises(sk.ConfigError, match="'polish' is not known"):
        convert(src, out, encoding="polish")
    run("upload", src, out, "--workers=1", "--encoding", "cp1250")
    assert stored(out)[1]["word"] == "mąka"


def test_captions_in_a_code_page_are_read_once_that_is_named(src, out):
    put(
        src,
        {f"{n}.png": picture(n) for n in range(3)} | {f"{n}.txt": "łza".encode("cp1250") for n in range(3)},
    )
    with pytest.raises(sk.SampleError, match="--encoding"):
        convert(src, out)
    convert(src, out, encoding="cp1250")
    assert by_key(out)["1"]["txt"] == "łza"


PLOTS = {f"plots/{name}.png": picture(0) for name in ("0", "1", "2")}
LABELLED = [{"n": 100 + n, "class_id": n % 3} for n in range(60)]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_labels_do_not_become_the_plots_that_are_numbered_like_them(src, out, name):
    put(src, PLOTS | {name: FORMATS[name](LABELLED)})
    convert(src / name, out / "named")
    with pytest.raises(sk.ConfigError, match="'class_id' .* by chance") as raised:
        convert(src, out / "found")
    run("upload", src, out / "found", "--workers=1", *raised.value.readings["If not,"].split())
    assert stored(out / "named") == stored(out / "found") == LABELLED


def test_a_heading_says_that_repeated_stems_name_files(src, out):
    convert(put(src, PLOTS | {"t.csv": csv(LABELLED).replace("class_id", "file")}), out)
    assert stored(out)[4]["file"] == picture(0)


def test_the_names_of_absent_files_may_be_kept_as_text(src, out):
    with pytest.raises(sk.ConfigError, match="not beside it.* add --rows"):
        convert(put(src, {"t.csv": "n,file\n1,a.jpg\n2,b.jpg\n"}), out)
    convert(src, out, rows=True)
    assert stored(out)[0] == {"n": 1, "file": "a.jpg"}


@pytest.mark.parametrize("in_memory", [False, True])
def test_pandas_says_what_its_index_is(src, out, in_memory):
    pandas = need_module("pandas")
    frames = {
        "named": pandas.DataFrame({"n": range(3)}, pandas.RangeIndex(10, 16, 2, name="id")),
        "filtered": pandas.DataFrame({"n": range(6)}).iloc[[0, 1, 5]],
    }
    src.mkdir(exist_ok=True)
    for name, frame in frames.items():
        frame.to_parquet(src / f"{name}.parquet")
        convert(frame if in_memory else src / f"{name}.parquet", out / name)
    assert stored(out / "named") == [{"n": n, "id": 10 + 2 * n} for n in range(3)]
    assert stored(out / "filtered") == [{"n": n} for n in (0, 1, 5)]


def test_pieces_fit_together_if_pyarrow_can_join_them(src, out):
    write(src / "part-0.parquet", pa.table({"n": pa.array([0], pa.int8()), "x": [1], "v": [[1]]}))
    write(src / "part-1.parquet", pa.table({"n": [1000], "x": [0.5], "v": [[0.5]]}))
    convert(src, out)
    assert list(map(plain, stored(out))) == [{"n": 0, "x": 1, "v": [1]}, {"n": 1000, "x": 0.5, "v": [0.5]}]


def test_categories_of_views_and_unions_after_an_empty_batch_are_read(src, out):
    words = pa.DictionaryArray.from_arrays(
        pa.array([1, 0], pa.uint32()), pa.array(["x", "y"], pa.string_view())
    )
    union = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    batch = pa.record_batch({"n": [0, 1], "word": words, "either": union})
    src.mkdir(exist_ok=True)
    with pa.ipc.new_file(src / "t.arrow", batch.schema) as writer:
        for each in (batch.slice(0, 0), batch):
            writer.write_batch(each)
    convert(src, out)
    assert stored(out) == [{"n": 0, "word": "y", "either": 1}, {"n": 1, "word": "x", "either": "b"}]
