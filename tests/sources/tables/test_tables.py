"""Tables for splits of any name, tables that name no files, and cells as spreadsheets write them."""

import json
import re
import shlex
from itertools import product

import pytest

import streamkit as sk
from tests.sources.tables.test_annotations import cell_table, stored_cells
from tests.support.uploads import by_key, convert, picture, put, run, samples


@pytest.mark.parametrize("form", ["S/metadata.csv", "S.csv", "lists/photos_S_v2.csv"])
@pytest.mark.parametrize("named", [False, True])
def test_each_split_of_any_name_may_have_its_table(src, out, form, named):
    for split in ("train", "hold-out"):
        rows = "".join(f"{split}/{n}.png,{split} {n}\n" for n in range(3))
        put(
            src,
            {f"{split}/{n}.png": picture(n) for n in range(3)}
            | {form.replace("S", split): "file,y\n" + rows},
        )
    done = convert(src, out, table=form.replace("S", "*") if named else None)
    assert done.samples == {"hold-out": 3, "train": 3}
    assert by_key(out, "hold-out")["hold-out/2.png"]["y"] == "hold-out 2"


@pytest.mark.parametrize("names", ["rome paris", "train sample_submission", "fold1 fold2"])
def test_tables_that_may_not_be_splits_are_asked_about(src, out, names):
    for n, name in enumerate(names.split()):
        put(src, {f"{'ab'[n]}.png": picture(n), f"{name}.csv": f"file,y\n{'ab'[n]}.png,{n}"})
    with pytest.raises(sk.ConfigError, match=r"If each is a split, add --table '\*.csv'"):
        convert(src, out)
    assert convert(src, out, table="*.csv").samples == dict.fromkeys(names.split(), 1)


def test_pieces_of_a_table_are_not_offered_as_splits(src, out):
    for n, name in enumerate("ab"):
        put(src, {f"{name}.png": picture(n), f"part-{n}.csv": f"file,y\n{name}.png,{n}"})
    with pytest.raises(
        sk.ConfigError, match=r"split\. If they are pieces of one, add --table 'part-\*.csv'\.$"
    ):
        convert(src, out)
    assert convert(src, out, table="part-*.csv").samples == {"": 2}


ROWS = [{"kind": ("oak", "train")[n % 2], "n": 10 + n, "x": n / 2 + 0.25} for n in range(6)]
CSV = "kind,n,x\n" + "".join("{kind},{n},{x}\n".format(**row) for row in ROWS)
PLAIN = {
    "t.csv": CSV,
    "semicolons.csv": CSV.replace(",", ";").replace(".", ","),
    "tabs.tsv": CSV.replace(",", "\t"),
    "titled.csv": "Trees,,\nBy,Ann,\n\n" + CSV.replace("\noak,14", "\n,,\nkind,n,x\noak,14"),
    "t.jsonl": "\n".join(map(json.dumps, ROWS)),
}


def rows_of(out, split=None):
    return [{name: value for name, value in row.items() if name != "key"} for row in samples(out, split)]


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("whole_folder", [False, True])
def test_each_row_of_a_table_that_names_no_files_is_a_sample(src, out, name, whole_folder):
    put(src, {name: PLAIN[name], "README.md": "Trees"} | ({} if whole_folder else {"logo.png": picture(1)}))
    convert(src if whole_folder else src / name, out, shuffle=False)
    assert rows_of(out) == ROWS


@pytest.mark.parametrize("form", ["S.csv", "trees_S.csv", "S/data.csv"])
def test_such_tables_may_be_one_for_each_split(src, out, form):
    put(src, {form.replace("S", split): CSV for split in ("train", "test")} | {"names.txt": "oak"})
    assert "such as names.txt" in run("upload", src, out, "--no-shuffle", "--workers=1")
    assert rows_of(out, "train") == rows_of(out, "test") == ROWS


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("5,0,9\n3,1,2\n4,0,0\n", {"column_1": 5, "column_2": 0, "column_3": 9}),
        ("3,some news\n3,more news\n4,sport\n", {"column_1": 3, "column_2": "some news"}),
        (",a,b\n0,5,6\n1,7,8\n", {"column_1": 0, "a": 5, "b": 6}),
        ("town,2019,2020\nYork,5,6\nHull,7,8\n", {"town": "York", "2019": 5, "2020": 6}),
        ("text\nhello\ntext\n", {"text": "hello"}),
    ],
)
def test_the_header_of_such_a_table_is_told_from_its_rows(src, out, text, first):
    convert(put(src, {"t.csv": text}), out, shuffle=False)
    assert rows_of(out)[0] == first and rows_of(out)[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("town,2000,2010\nYork,5,6\nHull,7,8\n", "could be its header or its first row"),
        ("0,1\n0,2\n1,2\n", "could be its header or its first row"),
        ("By,Ann\nn,x\n1,2\n3,4\n5,6\n", "Lines 1 and 2 .* could both be its header"),
        ("file,y\n1.jpg,5\n2.jpg,6\n", "'file' .* names files, such as 1.jpg, that are not beside it"),
    ],
)
def test_such_a_table_is_refused_where_it_is_in_doubt(src, out, text, message):
    with pytest.raises(sk.ConfigError, match=message):
        convert(put(src, {"t.csv": text}), out)


def test_numbered_tables_stay_a_sample_each(src, out):
    convert(put(src, {f"train/{n}.csv": CSV for n in range(3)}), out)
    assert by_key(out, "train") == {str(n): {"data": CSV} for n in range(3)}


def test_numbered_recordings_stay_a_sample_each(src, out):
    files = {
        f"walk_{n}.csv": "Time (s),x\n" + "".join(f"{t / 10},{n}\n" for t in range(50)) for n in range(3)
    }
    convert(put(src, files), out)
    assert by_key(out) == {name[:-4]: {"data": text} for name, text in files.items()}


@pytest.mark.parametrize(
    ("form", "files", "rows"),
    [("part-N.csv", 40, 2), ("data_N.CSV", 3, 4), ("201N.tsv", 3, 12), ("S_N.csv", 2, 4), ("S/N.csv", 2, 12)],
)
def test_numbered_tables_may_be_pieces_of_one(src, tmp_path, form, files, rows):
    splits = ["train", "test"] if re.match("S", form) else [""]
    # The first piece's floats are all whole.
    known = [{"n": n, "x": 1.0 if n < rows else n + 0.5} for n in range(files * rows)]
    for split, n in product(splits, range(files)):
        text = "n,x\n" + "".join("{n},{x:g}\n".format(**row) for row in known[n * rows : (n + 1) * rows])
        name = re.sub("^S", split, form).replace("N", str(n))
        put(src, {name: text.replace(",", "\t") if name.endswith("tsv") else text})
    with pytest.raises(sk.ConfigError, match="a sample in each row.* add --no-rows") as raised:
        convert(src, tmp_path / "a")
    run("upload", src, tmp_path / "a", "--workers=1", *shlex.split(raised.value.readings["For rows"]))
    for split in splits:
        stored = by_key(tmp_path / "a", split or None).values()
        assert repr(sorted(stored, key=lambda row: row["n"])) == repr(known)
    assert convert(src, tmp_path / "b", rows=False).samples == dict.fromkeys(splits, files)


def test_pieces_have_the_types_of_one_table(src, out):
    put(src, {"part-0.csv": "n,code\n1,12\n2,1.50\n", "part-1.csv": "n,code\n3,007\n4,008\n"})
    convert(src, out, table="*.csv")
    assert {one["n"]: one["code"] for one in samples(out)} == {1: "12", 2: "1.50", 3: "007", 4: "008"}


def test_a_piece_with_other_columns_is_named(src, out):
    put(src, {"part-0.csv": "n,x\n1,2\n3,4\n", "part-1.csv": "n,y\n1,2\n3,4\n"})
    with pytest.raises(sk.StreamkitError, match=r"part-\d\.csv"):
        convert(src, out, table="*.csv")
    assert not list(out.rglob("index.json"))


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ['"  indented"', '"line\n"', " bare ", '" "'], ["  indented", "line\n", "bare", " "]),
        (",", ['" 12 "', '" NA"'], [12, None]),
        (",", ['"1,234.50"', "99.25"], [1234.5, 99.25]),
        (",", ['"1,234"', "-0.5"], [1234.0, -0.5]),
        (",", ['"1,234,567"', '"2,000"', "12"], [1234567, 2000, 12]),
        (",", ['"12,34,567.50"', "7"], [1234567.5, 7.0]),
        (";", ["1.234,50", "7"], [1234.5, 7.0]),
        (";", ["1.234", "0,5"], [1234.0, 0.5]),
        (";", ["1 234,5", "2"], [1234.5, 2.0]),
        ("\t", ["1\u202f234", "5"], [1234, 5]),
        (";", ["1'234", "5"], [1234, 5]),
        (",", ["12 345 678", "98 765 432"], None),
    ],
)
def test_spaces_in_quotes_stay_and_thousands_separators_go(src, out, separator, cells, expected):
    convert(cell_table(src, separator, cells), out)
    assert list(map(repr, stored_cells(out))) == list(map(repr, expected or cells))


@pytest.mark.parametrize("cells", [["1,234", "12"], ["1,234", "1.234"], ["255,128,100", "100,200,255"]])
@pytest.mark.filterwarnings("ignore:The (cells|numbers) in")
def test_separators_that_can_be_read_in_two_ways_stay_text(src, out, cells):
    convert(cell_table(src, ",", [f'"{cell}"' for cell in cells]), out)
    assert stored_cells(out) == cells
