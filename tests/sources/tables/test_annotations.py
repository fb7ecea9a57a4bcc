"""Tables and COCO files, as other programs save them."""

import io
import json

import pytest
from PIL import Image

import streamkit as sk
from tests.support.uploads import by_key, convert, picture, put, run, samples

NAMES = ["a 1.jpg", "café.jpg", "c.png"]
IMAGES = {f"images/{name}": picture(n) for n, name in enumerate(NAMES)}
CSV = 'file,label,score\nimages/a 1.jpg,dog,0.5\nimages/café.jpg,"crème, brûlée",-2\nimages/c.png,cat,\n'
ROWS = [("dog", 0.5), ("crème, brûlée", -2.0), ("cat", None)]
EXPECTED = {
    name: {"file": image, "label": label, "score": score}
    for (name, image), (label, score) in zip(IMAGES.items(), ROWS, strict=True)
}
SEMICOLONS = CSV.replace(", ", "~").replace(",", ";").replace("~", ", ").replace("0.5", "0,5")
TABLES = {
    "plain": CSV,
    "BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old Mac": CSV.replace("\n", "\r"),
    "UTF-16 with tabs": CSV.replace(", ", "~").replace(",", "\t").replace("~", ", ").encode("utf-16"),
    "semicolons and decimal commas": SEMICOLONS,
    "a stated separator": "sep=;\n" + SEMICOLONS,
    "titles and empty rows": "My export,,\nMade by,Ann,\n,,\n\n"
    + CSV.replace("\nimages/c.", "\n,,\nimages/c."),
    "empty columns": "".join(f",{line},,\n" for line in CSV.splitlines()),
    "a repeated header": CSV.replace("images/c.png", "file,label,score\nimages/c.png"),
    "spaces": CSV.replace("file,label,", " file , label, ").replace(",dog", " , dog "),
    "Windows paths": CSV.replace("images/", "C:\\Users\\ann\\Images\\").replace(".jpg", ".JPG"),
    "bare names": CSV.replace("images/", "").replace(".jpg", "").replace(".png", ""),
    "a typographic minus": CSV.replace("-2", "\u22122").replace("cat,", "cat,N/A"),
    "JSON Lines": "\n\n".join(
        json.dumps({"file": name, "label": label} | ({"score": score} if score else {}))
        for name, (label, score) in zip(NAMES, [ROWS[0], (ROWS[1][0], -2), ROWS[2]], strict=True)
    ),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_reads_the_same_however_it_is_saved(src, out, form):
    put(src, IMAGES | {"labels.csv": TABLES[form]})
    convert(src, out)
    assert by_key(out) == EXPECTED


def test_another_encoding_is_refused_until_it_is_named(src, out):
    put(src, IMAGES | {"labels.csv": CSV.encode("cp1252")})
    with pytest.raises(sk.ConfigError, match="line 3 is not UTF-8.* --encoding cp1252"):
        convert(src, out)
    run("upload", src, out, "--workers=1", "--encoding", "cp1252")
    assert by_key(out) == EXPECTED


def test_a_table_may_be_the_source_or_lie_elsewhere(src, tmp_path):
    put(src, IMAGES | {"one.csv": CSV, "two.csv": "file\nc.png\n"})
    with pytest.raises(sk.ConfigError, match="one.csv, two.csv.*--table"):
        convert(src, tmp_path / "out")
    put(tmp_path, {"elsewhere.txt": CSV})
    convert(src / "one.csv", tmp_path / "a")
    convert(src, tmp_path / "b", table="one.csv")
    convert(src, tmp_path / "c", table=tmp_path / "elsewhere.txt")
    assert [by_key(tmp_path / name) for name in "abc"] == [EXPECTED] * 3


def test_tables_give_splits_keys_and_several_files(src, tmp_path):
    files = {f"{folder}/{n}.png": picture(n + 10 * len(folder)) for folder in ("in", "out") for n in range(3)}
    rows = ["007,in/0.png,out/0.png,Train,01", "8,in/1.png,,train,2", "9,in/2.png,out/2.png,val,3"]
    put(src, files | {"t.csv": "\n".join(["key,x,y,split,zip", *rows])})
    convert(src, tmp_path / "out", table="t.csv")
    assert by_key(tmp_path / "out", "train") == {
        "007": {"x": files["in/0.png"], "y": files["out/0.png"], "zip": "01"},
        "8": {"x": files["in/1.png"], "y": None, "zip": "2"},
    }
    assert list(by_key(tmp_path / "out", "val")) == ["9"]


def test_a_table_for_each_split_and_one_without_a_header(src, out):
    put(src, IMAGES | {"train.csv": "a 1.jpg,3\ncafé.jpg,4\n", "test.tsv": "c.png\t5\n"})
    convert(src, out)
    assert by_key(out, "test") == {"images/c.png": {"image": picture(2), "label": 5}}
    assert sorted(sample["label"] for sample in samples(out, "train")) == [3, 4]


def test_numeric_labels_are_not_taken_for_file_names(src, out):
    put(src, {f"{n:03}.png": picture(n) for n in range(4)} | {"t.csv": "y,id\n1,0\n0,1\n1,2\n0,3\n"})
    convert(src, out)
    assert by_key(out) == {f"{n:03}.png": {"id": picture(n), "y": 1 - n % 2} for n in range(4)}


def test_rows_of_one_file_stay_in_one_split(src, out):
    rows = "".join(f"{n}.png,{box}\n" for n in range(12) for box in range(3))
    put(src, {f"{n}.png": picture(n) for n in range(12)} | {"t.csv": "file,box\n" + rows})
    convert(src, out, split="a=0.5,b=0.5", shard_size="3KB")
    a, b = ([sample["key"] for sample in samples(out, split)] for split in "ab")
    assert len(a) + len(b) == 36 and not set(a) & set(b)


def test_a_stray_word_among_numbers_is_pointed_out(src, out):
    put(src, IMAGES | {"t.csv": CSV.replace("cat,", "cat,#DIV/0!")})
    with pytest.warns(sk.StreamkitWarning, match="'score'.*stored as text, because '#DIV/0!'"):
        convert(src, out)
    assert by_key(out)["images/a 1.jpg"]["score"] == "0.5"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CSV.replace("a 1", "gone"), "Line 2 of .*t.csv: images/gone.jpg is not in"),
        (CSV + "other/c.png,x,1\n", "Line 5 .* other/c.png is not in"),
        (CSV + "twin.png,x,1\n", "could be left/twin.png or other/twin.png"),
        (CSV.replace("dog", "big, dog"), "Line 2 .* 4 cells for 3 columns"),
        (CSV.replace("dog", '"dog'), "Line 2 |quote in line"),
        (CSV.replace("score", "label"), "two columns named 'label'"),
        (SEMICOLONS.replace("0,5", "1,234"), "'1,234' .* decimal or thousands"),
        (SEMICOLONS.replace("0,5", "1.234"), "'1.234' .* decimal or thousands"),
        (CSV.replace("dog", "собака").encode("cp1251", "replace"), "line 2 is not UTF-8"),
        (b"PK\x03\x04", "workbook"),
        ("", "is empty"),
        ("x,y\n7,8\n", "No column of .* names files"),
        ('{"file": "c.png"}\n{"file": \n', "Line 2 .* not a JSON object"),
    ],
)
@pytest.mark.filterwarnings("ignore:The numbers in")
def test_a_bad_table_is_refused_by_line(src, out, table, message):
    put(src, IMAGES | {"left/twin.png": picture(5), "other/twin.png": picture(6), "t.csv": table})
    with pytest.raises(sk.StreamkitError, match=message):
        convert(src, out, table="t.csv")
    assert not out.exists()


RLE = {"id": 2, "image_id": 1, "category_id": 7, "bbox": [0, 0, 1, 9], "segmentation": {"counts": [0, 20]}}


def coco(**changes):
    return {
        "images": [{"id": 1, "file_name": "x.jpg", "width": 12}, {"id": 2, "file_name": "y.jpg"}],
        "annotations": [{"id": 1, "image_id": "1", "category_id": 3, "bbox": [1.5, 2, 3, "4"]}, RLE],
        "categories": [{"id": 3, "name": "cat"}, {"id": 7, "name": "dög"}],
    } | changes


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        ("S/_annotations.coco.json", "S"),
        ("annotations/instances_S2017.json", "S2017"),
        ("coco/annotations/S.json", "coco/images/S"),
    ],
)
def test_coco_layouts_are_found(src, out, annotations, images):
    for n, split in enumerate(("train", "val")):
        folder, text = images.replace("S", split), json.dumps(coco(), ensure_ascii=False)
        put(src, {annotations.replace("S", split): text.encode(("utf-8-sig", "utf-16")[n])})
        put(src, {f"{folder}/x.jpg": picture(n), f"{folder}/y.jpg": picture(n + 2)})
    convert(src, out, shuffle=False)
    x, y = samples(out, "val")
    assert (x["image"], y["image"]) == (picture(1), picture(3))
    assert (x["boxes"].tolist(), x["labels"].tolist()) == ([[1.5, 2, 3, 4], [0, 0, 1, 9]], [3, 7])
    assert (x["annotations"], x["info"]) == (coco()["annotations"], coco()["images"][0])
    assert (y["boxes"].shape, y["labels"].shape, y["annotations"]) == ((0, 4), (0,), [])
    assert "Classes: 3 cat, 7 dög" in run("info", out)


def test_several_coco_files_of_one_split_need_a_choice(src, tmp_path):
    put(src, {f"annotations/{kind}_val.json": coco() for kind in ("instances", "captions")})
    put(src, {"val/x.jpg": picture(1), "val/y.jpg": picture(2)})
    with pytest.raises(sk.ConfigError, match="--coco"):
        convert(src, tmp_path / "out")
    assert convert(src, tmp_path / "a", coco="instances_*.json").samples == {"": 2}
    assert convert(src / "annotations/instances_val.json", tmp_path / "b").samples == {"": 2}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (coco(images=[{"id": 1, "file_name": "gone.jpg"}]), "Image 1 of .*: gone.jpg is not in"),
        (coco(annotations=[RLE | {"bbox": [1, 2, 3]}]), r"annotation 2 has the bbox \[1, 2, 3\]"),
        (coco(annotations=[RLE | {"image_id": 9}]), "unlisted image 9"),
        (coco(images=coco()["images"] * 2), "share an id"),
        (coco(annotations=[1]), "not a list of objects"),
        ([1, 2], "not a COCO file"),
        ('{"images": [', "not valid JSON.*line 1"),
    ],
)
def test_a_bad_coco_file_is_refused(src, out, document, message):
    put(src, {"c.json": document, "x.jpg": picture(1), "y.jpg": picture(2)})
    with pytest.raises(sk.StreamkitError, match=message):
        convert(src, out, coco="c.json")
    assert not out.exists()


def pictures(names):
    """Each file has its own content."""
    return {name: picture(n) for n, name in enumerate(names.split())}


def lines(text):
    return "\n".join(text.split())


def listing(*names):
    return coco(images=[{"id": n, "file_name": name} for n, name in enumerate(names)], annotations=[])


# The files, the documents, and the keys that are left of each split when the missing files are skipped.
NAMESAKES = {
    "beside a COCO file": (
        "train/0.jpg valid/0.jpg valid/2.jpg",
        {"train/_annotations.coco.json": listing("0.jpg", "2.jpg"), "valid/a.coco.json": listing("0.jpg")},
        {"train": "train/0.jpg", "valid": "valid/0.jpg"},
    ),
    "most are missing": (
        "train/0.jpg test/0.jpg test/1.jpg test/2.jpg",
        {"train.csv": lines("file 0.jpg 1.jpg 2.jpg"), "test.csv": lines("file 0.jpg")},
        {"train": "train/0.jpg", "test": "test/0.jpg"},
    ),
    "a split's folder is missing": (
        "val2017/0.jpg",
        {"annotations/train2017.json": listing("0.jpg"), "annotations/val2017.json": listing("0.jpg")},
        {"val": "val2017/0.jpg"},
    ),
    "a mask": (
        "p0/images/a.png p0/masks/a.png p1/images/a.png",
        {"t.csv": lines("image,mask p0/images/a.png,p0/masks/a.png p1/images/a.png,p1/masks/a.png")},
        {"": "p0/images/a.png"},
    ),
    "a class": ("cat/0.jpg cat/1.jpg", {"t.csv": lines("file dog/0.jpg cat/1.jpg")}, {"": "cat/1.jpg"}),
    "a class on Windows": (
        "cat/0.jpg cat/1.jpg",
        {"t.csv": lines(r"file C:\d\dog\0.jpg C:\d\cat\1.jpg")},
        {"": "cat/1.jpg"},
    ),
    "a split in the path": (
        "train/cat/1.jpg test/cat/2.jpg",
        {"t.csv": lines("file /d/train/cat/1.jpg /d/train/cat/2.jpg")},
        {"": "train/cat/1.jpg"},
    ),
    "two paths to one file": (
        "all/0.jpg all/1.jpg",
        {"t.csv": lines("file cat/0.jpg dog/0.jpg cat/1.jpg")},
        {"": "all/1.jpg"},
    ),
    "another case": ("a.jpg", {"t.csv": lines("file A.jpg a.jpg")}, {"": "a.jpg"}),
}


@pytest.mark.parametrize("case", NAMESAKES)
@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_missing_file_is_not_replaced_by_its_namesake(src, out, case):
    files, documents, kept = NAMESAKES[case]
    put(src, pictures(files) | documents)
    named = {"table": "*.csv"} if min(documents).endswith("csv") else {"coco": "*.json"}
    with pytest.raises(sk.SampleError, match="is not in .* is not taken for it"):
        convert(src, out, **named)
    done = convert(src, out, on_error="skip", **named)
    assert {name: " ".join(sorted(by_key(out, name or None))) for name in done.samples} == kept


def test_a_column_of_missing_masks_does_not_get_the_images(src, out):
    put(src, pictures("in/0.png") | {"t.csv": lines("x,y C:/d/in/0.png,D:/masks/0.png")})
    with pytest.raises(sk.SampleError, match="masks/0.png is not in"):
        convert(src, out)


@pytest.mark.parametrize(
    "paths",
    [
        "0.jpg 1.jpg",
        r"C:\ann\cat\0.jpg /home/bob/dog/1.jpg",
        "data/cat/0.jpg /mnt/dog/1.jpg",
        "https://host/3/0.jpg https://host/4/1.jpg",
        "../cat/0.jpg ../dog/1.jpg",
    ],
)
def test_paths_from_elsewhere_find_their_files(src, out, paths):
    files = pictures("data/cat/0.jpg data/dog/1.jpg")
    convert(put(src, files | {"t.csv": lines(f"file {paths}")}), out, table="t.csv")
    assert by_key(out) == {name: {"file": image} for name, image in files.items()}


def test_the_tables_of_two_splits_may_share_one_folder(src, out):
    tables = {"train.csv": lines("file,path 0.jpg,train/0.jpg"), "val.csv": lines("file 1.jpg")}
    convert(put(src, pictures("train/0.jpg train/1.jpg") | tables), out)
    assert [list(by_key(out, split)) for split in ("train", "val")] == [["train/0.jpg"], ["train/1.jpg"]]


@pytest.mark.parametrize(
    ("top", "columns"),
    [
        ("image_id,y IMG_0,c0", ["image_id", "y"]),
        ("sample,y IMG_0,c0 IMG_9,c9", ["sample", "y"]),
        ("name,y photo_of_ann,c0", ["name", "y"]),
        ("sample,y my_photo,c1", ["sample", "y"]),
        ("IMG_0,c0", ["image", "label"]),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_first_row_whose_file_is_missing_is_not_the_header(src, out, top, columns):
    files = pictures("IMG_1.jpg IMG_2.jpg IMG_3.jpg")
    put(src, files | {"t.csv": lines(f"{top} IMG_1,c1 IMG_2,c2 IMG_3,c3")})
    with pytest.raises(sk.SampleError, match="Line [12] .* is not in"):
        convert(src, out)
    convert(src, out, on_error="skip")
    assert by_key(out) == {
        name: dict(zip(columns, (image, f"c{name[4]}"), strict=True)) for name, image in files.items()
    }


def cell_table(src, separator, cells):
    rows = [f"file{separator}y", *(f"{n}.jpg{separator}{cell}" for n, cell in enumerate(cells))]
    return put(src, {f"{n}.jpg": picture(n) for n in range(len(cells))} | {"t.csv": "\n".join(rows)})


def stored_cells(out):
    return [sample["y"] for _, sample in sorted(by_key(out).items())]


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        ("\t", ['"Stop" sign', '"Go"'], None),
        ("\t", ['"a dog', "b", '"a cat', "c"], None),
        ("\t", ['"a dog', "b", 'a 12"'], None),
        (",", ['"Stop" sign', '12" disc'], None),
        (",", ['"say ""hi"",\n1, 2" ', "b"], ['say "hi",\n1, 2', "b"]),
        ("\t", ['"two\nlines"', '"a ""b"""'], ["two\nlines", 'a "b"']),
        ("\t", ["0,05", "1,5"], [0.05, 1.5]),
        (";", ["1,10", "1,25"], [1.1, 1.25]),
    ],
)
def test_cells_keep_their_text(src, out, separator, cells, expected):
    convert(cell_table(src, separator, cells), out)
    assert stored_cells(out) == (expected or cells)


@pytest.mark.parametrize("last", ['"a cat', 'a 12"', 'a 12" disc'])
def test_stray_quotes_in_a_csv_swallow_no_rows(src, out, last):
    with pytest.raises(sk.ConfigError, match="quote in line 2 .* not closed"):
        convert(cell_table(src, ",", ['"a dog', "b", last]), out)


@pytest.mark.parametrize(("separator", "cells"), [("\t", "1,2 3 4,5"), (";", "1,2 1,10 1,1")])
def test_lists_of_labels_do_not_become_decimals(src, out, separator, cells):
    with pytest.warns(sk.StreamkitWarning, match="could be a number or a list"):
        convert(cell_table(src, separator, cells.split()), out)
    assert stored_cells(out) == cells.split()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-32", "utf-32-le", "utf-32-be"])
def test_a_table_is_not_passed_over_for_its_encoding_or_separators(src, out, encoding):
    put(src, pictures("0.jpg 1.jpg") | {"t.csv": lines("file,a;b 0.jpg,c;1 1.jpg,d;0").encode(encoding)})
    convert(src, out)
    assert by_key(out)["1.jpg"] == {"file": picture(1), "a;b": "d;0"}


def test_a_table_of_the_files_that_is_not_understood_stops_the_upload(src, out):
    put(src, IMAGES | {"t.csv": "café.jpg 3\nc.png 4\n"})
    with pytest.raises(sk.ConfigError, match="t.csv mentions files .* commas or tabs"):
        convert(src, out)
    assert convert(put(src, {"t.csv": "id,name\n7,dog\n"}), out).samples == {"": 3}


def test_an_odd_split_cell_does_not_merge_the_splits(src, out):
    rows = lines("file,split 0.jpg,train 1.jpg,val 2.jpg,holdout 3.jpg,")
    put(src, pictures("0.jpg 1.jpg 2.jpg 3.jpg") | {"t.csv": rows})
    with pytest.raises(sk.SampleError, match="Line 5 .* its split is empty"):
        convert(src, out)
    convert(put(src, {"t.csv": rows + "val"}), out)
    stored = [sorted(by_key(out, split)) for split in ("train", "val", "holdout")]
    assert stored == [["0.jpg"], ["1.jpg", "3.jpg"], ["2.jpg"]]


@pytest.mark.parametrize(
    ("orientation", "size", "changed_bytes"), [(6, (10, 12), 0), (3, (12, 10), 0), (6, (12, 10), 1)]
)
def test_a_photo_comes_the_way_up_that_it_was_annotated(src, out, orientation, size, changed_bytes):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (12, 10)).save(file, "JPEG", exif=exif)
    record = {"id": 1, "file_name": "x.jpg", "width": size[0], "height": size[1]}
    put(src, {"x.jpg": file.getvalue(), "c.json": coco(images=[record])})
    convert(src, out, coco="c.json")
    dataset = sk.StreamingDataset(out)
    assert (
        dataset[0]["image"].size
        == (*dataset.catalog(["image_width", "image_height"]).to_pylist()[0].values(),)
        == size
    )
    stored = by_key(out)["x.jpg"]["image"]
    assert sum(a != b for a, b in zip(stored, file.getvalue(), strict=True)) == changed_bytes


def test_a_photo_of_another_size_than_it_was_annotated_at_is_refused(src, out):
    record = {"id": 1, "file_name": "x.jpg", "width": 24, "height": 20}
    put(src, {"x.jpg": picture(0, "JPEG"), "c.json": coco(images=[record])})
    with pytest.raises(sk.SampleError, match="image of 12x10, but was annotated as 24x20. Scale the image"):
        convert(src, out)
    assert convert(put(src, {"x.jpg": picture(0, "JPEG", (24, 20))}), out).samples == {"": 1}


def test_row_numbers_are_not_taken_for_file_names(src, out):
    table = "Unnamed: 0,id,y\n0,2,c\n1,1,b\n2,{},a\n"
    put(src, pictures("0.jpg 1.jpg 2.jpg") | {"t.csv": table.format(9)})
    with pytest.raises(sk.SampleError, match="Line 4 .* 9 is not in"):
        convert(src, out)
    convert(put(src, {"t.csv": table.format(0)}), out)
    assert stored_cells(out) == ["a", "b", "c"]


def test_codes_that_would_become_one_number_stay_text(src, out):
    with pytest.warns(sk.StreamkitWarning, match="1.1 and 1.10 .* the same number"):
        convert(cell_table(src, ",", ["1.1", "1.10", "2"]), out)
    assert stored_cells(out) == ["1.1", "1.10", "2"]


def test_a_coco_file_cut_short_before_its_images_is_not_passed_over(src, out):
    put(src, IMAGES | {"c.json": '{"annotations": [{"id": 1'})
    with pytest.raises(sk.ConfigError, match="not valid JSON"):
        convert(src, out)


@pytest.mark.parametrize("cell", ["½", "€5", "\u22122x", "“x”", "\u200b"])
def test_a_short_utf8_table_is_not_taken_for_another_encoding(src, out, cell):
    convert(cell_table(src, ",", ["cat", cell]), out)
    assert stored_cells(out) == ["cat", cell]
