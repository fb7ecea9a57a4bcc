"""Parquet, Arrow and JSON Lines files, written by pyarrow and json, and compared with what those read."""

import bz2
import gzip
import json
import lzma
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamkit as sk
from streamkit.catalog import file as catalog_file
from streamkit.mds.index import Index
from streamkit.sources.tables import json_lines
from streamkit.sources.tables.arrow import files as arrow_files
from tests.stores.hub import REPOSITORY, hub_server
from tests.support.extras import need_module
from tests.support.http_store import http_store
from tests.support.uploads import archive, by_key, contents, convert, picture, put, run, samples

POINT = pa.struct(
    [("x", pa.float32()), ("tags", pa.list_(pa.int16())), ("in", pa.struct([("s", pa.string())]))]
)
#: By column: its type, its value in a row, and the type that it comes back as.
COLUMNS = {
    "int8": (pa.int8(), lambda n: -n % 100, int),
    "uint64": (pa.uint64(), lambda n: 2**64 - 1 - n, np.uint64),
    "float32": (pa.float32(), lambda n: n / 7, np.float32),
    "float64": (pa.float64(), lambda n: n / 7, float),
    "bool": (pa.bool_(), lambda n: n % 2 == 0, bool),
    "text": (pa.string(), lambda n: "é" * (n % 4), str),
    "bytes": (pa.binary(), lambda n: b"\0\xff" * (n % 3), bytes),
    "fixed bytes": (pa.binary(2), lambda n: bytes([n % 256, 0]), bytes),
    "dictionary": (pa.dictionary(pa.int32(), pa.string()), lambda n: "abc"[n % 3], str),
    "decimal": (pa.decimal128(30, 4), lambda n: Decimal(10**20 + n).scaleb(-4), Decimal),
    "naive": (pa.timestamp("ms"), lambda n: datetime(1960, 1, 1) + timedelta(milliseconds=n), datetime),
    "zoned": (pa.timestamp("us", "+05:30"), lambda n: datetime(2024, 1, 1, 0, 0, 0, n, UTC), datetime),
    "date": (pa.date32(), lambda n: date(2000, 1, 1) + timedelta(n), date),
    "time": (pa.time64("us"), lambda n: time(1, 2, 3, n), time),
    "duration": (pa.duration("us"), lambda n: timedelta(-n, 5, n), timedelta),
    "tokens": (pa.list_(pa.int32()), lambda n: list(range(n % 5)), np.ndarray),
    "flags": (pa.large_list(pa.bool_()), lambda n: [True, n % 2 == 0], np.ndarray),
    "boxes": (pa.list_(pa.list_(pa.float32())), lambda n: [[n, 1.5, 2, 3]] * (n % 3), np.ndarray),
    "uneven": (pa.list_(pa.list_(pa.int64())), lambda n: [[1], [2] * (1 + (n == 151))], list),
    "gaps": (pa.list_(pa.float64()), lambda n: [0.5, None if n == 151 else 1.0], list),
    "words": (pa.list_(pa.string()), lambda n: ["a"] * (n % 3), list),
    "struct": (POINT, lambda n: {"x": n / 3, "tags": [n], "in": {"s": "s"} if n % 4 else None}, dict),
    "structs": (pa.list_(POINT), lambda n: [{"x": n / 3, "tags": [n, 1], "in": None}] * (n % 3), list),
    "map": (pa.map_(pa.string(), pa.int64()), lambda n: [("a", n)], list),
}


def every_type(numbers):
    columns = {
        name: pa.array([None if n % 7 == 3 else make(n) for n in numbers], kind)
        for name, (kind, make, _) in COLUMNS.items()
    }
    vectors = pa.array([[n, 0.1] for n in numbers], pa.list_(pa.float32(), 2))
    rare = pa.array([n if n == 150 else None for n in numbers], pa.int64())
    return pa.table(
        {"n": list(numbers), **columns, "vector": vectors, "rare": rare, "none": pa.nulls(len(numbers))}
    )


def plain(value):
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def rows_in(out, split=None):
    return sorted(by_key(out, split).values(), key=lambda row: row["n"])


def write(path, table, rows=20, **options):
    """An `.arrow` file is a stream, as `datasets` writes them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, rows, **options)
    else:
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(
            path, table.schema
        ) as writer:
            writer.write_table(table, rows)
    return path


def numbered(numbers, **more):
    return pa.table({"n": list(numbers), **{name: list(map(make, numbers)) for name, make in more.items()}})


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def short_runs(monkeypatch):
    """A file is then several chunks, as a large one is."""
    monkeypatch.setattr(arrow_files, "RUN_BYTES", 1000)
    monkeypatch.setattr(json_lines, "_RUN_BYTES", 1000)


@pytest.mark.colab
@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_every_value_is_what_pyarrow_has(src, out, kind, short_runs):
    parts = {"train-00000-of-00002": range(100), "train-00001-of-00002": range(100, 200), "test": range(9)}
    for name, numbers in parts.items():
        write(src / f"data/{name}.{kind}", every_type(numbers))
    put(src, {"README.md": "A card", ".gitattributes": ""})
    assert convert(src, out, shard_size="32KB", workers=1 + (kind == "parquet")).samples == {
        "test": 9,
        "train": 200,
    }
    rows = rows_in(out, "train")
    assert list(map(plain, rows)) == every_type(range(200)).to_pylist()
    assert list(map(plain, rows_in(out, "test"))) == every_type(range(9)).to_pylist()
    assert {name: type(rows[1][name]) for name in COLUMNS} == {name: c[2] for name, c in COLUMNS.items()}
    assert (rows[1]["tokens"].dtype, rows[1]["struct"]["tags"].dtype) == (np.int32, np.int16)
    assert (rows[0]["boxes"].shape, rows[2]["boxes"].shape) == ((0, 4), (2, 4))
    assert by_key(out, "train")[f"data/train-00001-of-00002.{kind}/50"]["rare"] == 150
    assert (
        Index.parse((out / "test/index.json").read_bytes(), "").schema.root.children[-2][1].type.kind == "int"
    )


def test_nanoseconds_halves_and_extension_types_keep_their_values(src, out):
    cubes, name = np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3), uuid.uuid5(uuid.NAMESPACE_DNS, "a")
    columns = {
        "n": range(4),
        "when": pa.array([1, 2, None, 10**18 + 1], pa.timestamp("ns", "UTC")),
        "half": pa.array(np.array([0.1, 2, 3, 4], np.float16)),
        "cube": pa.FixedShapeTensorArray.from_numpy_ndarray(cubes),
        "id": pa.ExtensionArray.from_storage(pa.uuid(), pa.array([name.bytes] * 4, pa.binary(16))),
        "view": pa.array(list("abcd"), pa.string_view()),
    }
    convert(write(src / "t.feather", pa.table(columns)), out, split={"a": 0.5, "b": 0.5})
    rows = sorted(rows_in(out, "a") + rows_in(out, "b"), key=lambda row: row["n"])
    assert [row["when"] for row in rows[2:]] == [None, np.datetime64(10**18 + 1, "ns")]
    assert np.array_equal([row["cube"] for row in rows], cubes) and rows[0]["half"] == np.float16(0.1)
    assert [(row["id"], row["view"]) for row in rows] == [(str(name), letter) for letter in "abcd"]


def with_features(table, **features):
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def photos(numbers, names=("cat", "dog"), cell=lambda n: {"bytes": picture(n, "JPEG"), "path": f"{n}.jpg"}):
    table = numbered(numbers, image=cell, label=lambda n: n % 2)
    return with_features(table, image={"_type": "Image"}, label={"_type": "ClassLabel", "names": names})


def test_images_keep_their_files_and_an_append_its_classes(src, out):
    convert(write(src / "a.parquet", photos(range(5))), out)
    convert(write(src / "b.parquet", photos([5], ["dog", "eel"])), out, mode="append")
    assert rows_in(out)[5]["label"] == 2
    assert [row["image"] for row in rows_in(out)] == [picture(n, "JPEG") for n in range(6)]
    dataset = sk.StreamingDataset(out)
    assert dataset.classes == ["cat", "dog", "eel"] and dataset[0]["image"].size == (12, 10)


def test_a_cell_with_only_a_path_is_read_from_inside_the_source_alone(src, out, tmp_path):
    put(tmp_path, {"src/0.png": picture(0), "private.png": picture(1)})
    paths = ["0.png", str(src / "0.png"), "../private.png", str(tmp_path / "private.png")]
    file = write(src / "t.parquet", photos(range(4), cell=lambda n: {"bytes": None, "path": paths[n]}))
    with pytest.warns(sk.StreamkitWarning, match="Skipped 2 .* outside the source"):
        convert(file, out, on_error="skip")
    assert [(row["n"], row["image"]) for row in rows_in(out)] == [(0, picture(0)), (1, picture(0))]


def test_rows_are_cast_and_resized_and_the_odd_one_is_named(src, out):
    table = photos(range(200)).append_column("x", pa.array([[1e9 if n == 150 else 0.1] for n in range(200)]))
    options = {"cast": {"x": "float16"}, "resize": {"image": 5}, "shard_size": "32KB"}
    with pytest.raises(sk.SampleError, match="Row 150 of t.parquet would lose data"):
        convert(write(src / "t.parquet", table), out, **options)
    with pytest.warns(sk.StreamkitWarning, match="Skipped 1 |float16 rounded the values of x") as said:
        assert [key for key, _ in convert(src, out, on_error="skip", **options).skipped] == ["t.parquet/150"]
    assert len(said) == 2
    stored = {(row["image"].size, row["x"].dtype.name) for row in sk.StreamingDataset(out)[:]}
    assert stored == {((6, 5), "float16")}


def test_a_catalog_too_large_for_memory_is_stored_alike(src, out, tmp_path, monkeypatch):
    convert(write(src / "t.parquet", numbered(range(500), text=str)), out, shard_size="8KB")
    monkeypatch.setattr(catalog_file, "_SPOOLED", 100)
    convert(src / "t.parquet", tmp_path / "large", shard_size="8KB")
    assert contents(out) == contents(tmp_path / "large")
    assert sorted(sk.StreamingDataset(out).catalog()["n"].to_pylist()) == list(range(500))


def test_files_sorted_by_class_come_out_mixed(src, out):
    for label in range(4):
        write(src / f"label={label}/part-0.parquet", numbered(range(label * 500, label * 500 + 500)), 500)
    assert convert(put(src, {"_SUCCESS": ""}), out, shard_size="8KB").written > 10
    stored = samples(out)
    assert sorted((row["n"], row["label"]) for row in stored) == [(n, n // 500) for n in range(2000)]
    assert all(len({row["label"] for row in stored[n : n + 50]}) == 4 for n in range(0, 2000, 50))


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("data/train-00000-of-00001 data/unsupervised-00000-of-00001", "train unsupervised"),
        ("train-00000-of-00001-9a1f test_matched-00000-of-00001-77b0", "test_matched train"),
        ("default/train/0000 default/validation/0000", "train validation"),
        ("c4-train.00000-of-00001 c4-validation.00000-of-00001", "train validation"),
        ("wiki-00000-of-00002 wiki-00001-of-00002", ""),
        ("0 1", ""),
    ],
)
def test_splits_come_from_the_names(src, out, names, splits):
    for name in names.split():
        write(src / f"{name}.parquet", numbered(range(3)))
    assert list(convert(src, out, dry_run=True).samples) == splits.split(" ")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("en/train-00000-of-00001.parquet fr/train-00000-of-00001.parquet", "several datasets .* en/, fr/"),
        ("train.parquet extra.parquet", "extra.parquet names none"),
        ("train.parquet train.arrow", "both Arrow and Parquet"),
    ],
)
def test_names_that_leave_a_doubt_are_asked_about(src, out, names, message):
    for name in names.split():
        write(src / name, numbered(range(3)))
    with pytest.raises(sk.ConfigError, match=message):
        convert(src, out)
    assert convert(src, out, table=names.split()[0]).samples == {"train": 3}


def test_a_dry_run_says_what_was_understood(src, out):
    write(src / "train-00000-of-00003.parquet", photos(range(30)))
    said = run("upload", put(src, {"notes.txt": "x"}), out, "--dry-run", "--on-error=skip")
    for words in (
        "rows in 1 Parquet file",
        "1 of the 3 files",
        "2 classes",
        "notes.txt",
        "train: 30 samples",
    ):
        assert words in said
    assert not out.exists()


@pytest.mark.parametrize(("kind", "lost"), [("parquet", 1), ("feather", 99), ("arrow", 99), ("arrow", 8)])
def test_a_truncated_file_is_named_and_nothing_published(src, out, kind, lost):
    write(src / f"a.{kind}", numbered(range(100)))
    cut = write(src / f"b.{kind}", numbered(range(100)))
    cut.write_bytes(cut.read_bytes()[:-lost])
    with pytest.raises(sk.SampleError, match=f"b.{kind} is damaged or cut short"):
        convert(src, out)
    assert not out.exists()
    with pytest.warns(sk.StreamkitWarning, match=f"b.{kind}"):
        assert convert(src, out, on_error="skip").samples == {"": 100}


def test_a_damaged_page_is_named_and_nothing_published(src, out):
    table = numbered(range(100), text="row {}".format)
    file = write(
        src / "t.parquet", table, compression="none", write_page_checksum=True, write_statistics=False
    )
    file.write_bytes(file.read_bytes().replace(b"row 77", b"row 00"))
    with pytest.raises(sk.SampleError, match="t.parquet is damaged"):
        convert(src, out)
    assert not (out / "index.json").exists()


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize(
    ("other", "message"),
    [({}, "lacks the column 'x'"), ({"x": int, "y": int}, "extra column 'y'"), ({"x": str}, "'x' holds str")],
)
def test_files_whose_columns_differ_are_named(src, out, kind, other, message):
    for name, table in {"a": numbered(range(3), x=int), "b": numbered(range(3), **other)}.items():
        path = src / f"{name}.{kind}"
        write(path, table) if kind == "parquet" else put(src, {path.name: lines(table.to_pylist())})
    with pytest.raises(
        sk.ConfigError, match=f"b.{kind} does not have the columns of .*a.{kind}: .*{message}"
    ):
        convert(src, out)
    assert not out.exists()


def test_files_may_store_the_same_columns_in_other_ways(src, out):
    write(src / "a.parquet", pa.table({"n": [0], "key": ["a"], "x": [None], "v": [[]]}))
    other = {"v": [[1]], "x": ["x"], "key": pa.array(["b"]).dictionary_encode(), "n": [1]}
    write(src / "b.parquet", pa.table(other))
    write(src / "empty.parquet", pa.table({}))
    convert(src, out)
    assert plain(by_key(out)) == {"a": {"n": 0, "x": None, "v": []}, "b": {"n": 1, "x": "x", "v": [1]}}


JSON_ROWS = [
    {"n": n, "x": n if n < 59 else 0.5, "text": "é\u2028", "tokens": [n] * (n % 3), "meta": {f"k{n}": [n]}}
    | {
        "boxes": [[n, 0.5]] * (n % 2),
        "uneven": [[1], [2] * (1 + n // 59)],
        "id": 2**62 + n,
        "huge": 10**20 * n,
    }
    | {"mixed": n if n < 59 else "text", "gaps": [1, None if n == 59 else 2], "flags": [True, n == 0 or 1]}
    | ({"rare": True} if n == 59 else {})
    for n in range(60)
]
PACKERS = {
    "jsonl": bytes,
    "ndjson": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n").rstrip(),
    "jsonl.gz": gzip.compress,
    "json.bz2": bz2.compress,
    "jsonl.xz": lzma.compress,
    "JSONL.zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("kind", PACKERS)
def test_every_value_is_what_json_has(src, out, kind, short_runs):
    for n in range(2):
        put(src, {f"train-{n}.{kind}": PACKERS[kind](lines(JSON_ROWS[30 * n : 30 * n + 30]).encode())})
    convert(src, out, shard_size="8KB")
    rows = rows_in(out, "train")
    assert list(map(plain, rows)) == [{"rare": None} | row for row in JSON_ROWS]
    assert (rows[0]["tokens"].dtype, rows[0]["boxes"].shape, type(rows[0]["x"])) == (np.int64, (0, 2), float)
    assert repr(rows[1]["flags"]) == "[True, 1]"


def test_a_line_that_is_cut_short_is_named(src, out, short_runs):
    text = lines(JSON_ROWS).split("\n")
    put(src, {"a.jsonl": "\n".join([*text[:40], text[40][:-9], *text[41:]])})
    with pytest.raises(sk.SampleError, match="Line 41 of .*a.jsonl: it is not a JSON object"):
        convert(src, out)
    with pytest.warns(sk.StreamkitWarning, match="Skipped 1 "):
        convert(src, out, on_error="skip")
    assert [row["n"] for row in rows_in(out)] == [n for n in range(60) if n != 40]
    put(src, {"b.jsonl.gz": gzip.compress(lines(JSON_ROWS).encode())[:-9]})
    with pytest.raises(sk.SampleError, match="b.jsonl.gz is damaged or cut short"):
        convert(src / "b.jsonl.gz", out)


def test_json_lines_that_pair_with_other_files_stay_parts_of_samples(src, out):
    put(src, {f"{n}.jsonl": lines(JSON_ROWS) for n in range(3)} | {f"{n}.txt": "a" for n in range(3)})
    assert convert(src, out).samples == {"": 3}


@pytest.mark.parametrize("way", ["named", "found"])
def test_a_parquet_table_may_name_files(src, out, way):
    table = numbered(
        range(3),
        photo="{}.png".format,
        vector=lambda n: [n, 0.5] * 600,
        day=lambda n: date.fromordinal(n + 1),
    )
    write(put(src, {f"{n}.png": picture(n) for n in range(3)}) / "metadata.parquet", table)
    convert(src, out, table="metadata.parquet" if way == "named" else None)
    assert list(map(plain, rows_in(out))) == [row | {"photo": picture(row["n"])} for row in table.to_pylist()]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather", "jsonl"])
def test_a_file_at_any_url_or_in_an_archive(src, tmp_path, kind, short_runs):
    table, path = numbered(range(300), tokens=lambda n: [n] * (n % 3)), src / f"t.{kind}"
    put(src, {path.name: lines(table.to_pylist())}) if kind == "jsonl" else write(path, table)
    put(tmp_path, {"t.zip": archive("zip", contents(src))})
    with http_store(src) as server:
        convert(f"{server.url}/{path.name}", tmp_path / "http")
    convert(tmp_path / "t.zip", tmp_path / "zip")
    for out in ("http", "zip"):
        assert list(map(plain, rows_in(tmp_path / out))) == table.to_pylist()


def test_a_repository_on_the_hub_is_not_downloaded_for_each_shard(src, out):
    noise = np.random.default_rng(0).bytes
    table = numbered(range(400), data=lambda _: noise(10_000))
    write(src / "data/train-00000-of-00001.parquet", table, 10, write_statistics=False)
    with hub_server() as hub:
        hub.push(put(src, {"README.md": "A card"}))
        options = {"endpoint": hub.endpoint, "token": False}
        assert (
            convert(f"hf://datasets/{REPOSITORY}", out, storage_options=options, shard_size="200KB").written
            > 20
        )
    assert rows_in(out, "train") == table.to_pylist()
    spans = [headers["Range"].removeprefix("bytes=").split("-") for _, _, headers in hub.cdn_requests]
    assert len(spans) == 3  # the footer, the look at a few rows, and the upload
    assert sum(int(end) - int(start) for start, end in spans) < 2.1 * table.nbytes


@pytest.mark.parametrize("ending", ["parquet.gzip", "parquet.snappy", "pqt"])
def test_parquet_may_name_its_codec_last(src, out, ending):
    src.mkdir(exist_ok=True)
    for n in range(2):
        pq.write_table(pa.table({"n": [n, n + 2]}), src / f"{n}.{ending}")
    convert(src, out)
    assert sorted(sample["n"] for sample in samples(out)) == [0, 1, 2, 3]


def test_parquet_under_another_name_is_no_blob(src, out):
    src.mkdir(exist_ok=True)
    for name in ("000000_0", "000001_0"):  # as Hive writes them
        pq.write_table(pa.table({"n": [1, 2]}), src / name)
    with pytest.raises(sk.ConfigError, match=r"in Parquet format.* end in \.parquet"):
        convert(src, out)
    assert convert(src, out, rows=False).samples == {"": 2}


@pytest.mark.parametrize("log", ["_delta_log/00000000000000000001.json", "metadata/v2.metadata.json"])
def test_rows_that_a_table_may_have_deleted_are_taken_only_if_asked(src, out, log):
    put(src, {log: b"{}", "_temporary/0/part-0.parquet": b"PAR1"})
    for n in range(2):
        pq.write_table(pa.table({"n": [n]}), src / f"part-{n}.parquet")
    with pytest.raises(sk.ConfigError, match="Delta or Iceberg"):
        convert(src, out)
    assert convert(src, out, table="*.parquet").samples == {"": 2}


@pytest.mark.parametrize("form", [lambda table: table, pa.Table.to_reader])
def test_a_table_in_memory_gives_what_its_file_does(src, out, tmp_path, form):
    src.mkdir(exist_ok=True)
    pq.write_table(table := every_type(range(40)), src / "a.parquet")
    convert(src, tmp_path / "file", shuffle=False)
    convert(form(table), out, shuffle=False)
    ours, theirs = ([one | {"key": 0} for one in samples(place)] for place in (out, tmp_path / "file"))
    np.testing.assert_equal(ours, theirs)


def test_a_data_frame_gives_its_rows_and_not_its_columns(out, tmp_path):
    pandas = need_module("pandas")
    convert(pandas.DataFrame([[1, 2], [3, 4]]), out)
    assert sorted((one["0"], one["1"]) for one in samples(out)) == [(1, 2), (3, 4)]
    with pytest.raises(sk.ConfigError, match="to_dict"):
        convert(pandas.DataFrame({"a": [object()]}), tmp_path / "objects")


@pytest.mark.parametrize(
    ("names", "unlike"),
    [
        ("cat/a.jsonl dog/a.jsonl", True),
        ("train.jsonl dev_matched.jsonl dev_mismatched.jsonl", True),
        ("train-0-of-2-9e84ce5a0f2ab3bd.jsonl train-1-of-2-fa01b2c3d4e5f6aa.jsonl test.jsonl", False),
        ("lang=en/part-0.jsonl lang=de/part-1.jsonl", False),
    ],
)
def test_files_that_may_be_classes_or_datasets_are_not_joined_in_silence(src, out, caplog, names, unlike):
    convert(put(src, dict.fromkeys(names.split(), b'{"n": 1}\n')), out)
    assert ("poured together" in caplog.text) == unlike


@pytest.mark.parametrize(("name", "count"), [("", 4), ("a.json", 2)])
def test_json_lines_may_be_named_as_json(src, out, name, count):
    put(src, dict.fromkeys(["a.json", "b.json"], b'{"n": 1}\n{"n": 2}\n'))
    assert convert(src / name, out).samples == {"": count}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("splits", [["train", "extra"], None])
def test_what_map_left_in_a_saved_folder_is_no_data_wherever_that_lies(src, out, packed, splits):
    def stream(n):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), pa.schema({"n": pa.int64()})) as writer:
            writer.write_table(pa.table({"n": [n]}))
        return sink.getvalue().to_pybytes()

    files = {"saved/dataset_dict.json": {"splits": splits}} if splits else {}
    for split in splits or ["train", "test"]:
        files[f"saved/{split}/state.json"] = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
        files[f"saved/{split}/data-00000-of-00001.arrow"] = stream(1)
        files[f"saved/{split}/cache-2ddb428c3428c18e.arrow"] = stream(2)
    put(src, {"a.zip": archive("zip", files)} if packed else files)
    assert convert(src, out).samples == dict.fromkeys(splits or ["train", "test"], 1)
    assert [sample["n"] for sample in samples(out / "train")] == [1]
