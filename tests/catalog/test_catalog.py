"""Every writer leaves a catalog that is true of its shards, and one that is not is noticed."""

import io
import json
import math
import shutil
import subprocess
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import streamkit as sk
from streamkit.cli import app
from streamkit.mds.hashes import OWN_HASH, digest
from streamkit.media.files import ImageFile
from tests.compat.uploads import STORED, upload
from tests.support.catalogs import (
    append_as_release_0_1,
    catalog_file,
    expected_rows,
    item,
    own_key,
    rows,
    set_notes,
    write_items,
)
from tests.support.extras import need_module
from tests.support.http_store import http_store
from tests.support.reading import write_foreign
from tests.support.uploads import contents, convert, picture, put, run
from tests.support.warm import warm_python

SMALL = {"shard_size": "4KB"}


def catalog_of(out, samples, **options):
    with sk.MDSWriter(out, **{"size_limit": 1, "mode": "overwrite"} | options) as writer:
        for sample in samples:
            writer.write(sample)
    return sk.StreamingDataset(out).catalog().to_pydict()


def failing(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 1
    return result.stdout


@pytest.mark.parametrize("size_limit", [1, "1MB"])
@pytest.mark.parametrize(
    ("values", "listed"),
    [
        ([1, None, -(2**63)], {"x": [1, None, -(2**63)]}),
        ([True, False], {"x": [True, False]}),
        ([np.float16(0.5), np.float16(2)], {"x": [0.5, 2]}),
        ([np.uint64(2**64 - 1)], {"x": [2**64 - 1]}),
        ([torch.tensor(1.5, dtype=torch.bfloat16), None], {"x": [1.5, None], "x_length": [None, None]}),
        ([torch.tensor([True]), torch.tensor([False])], {"x": [True, False]}),
        ([np.ones((300, 2)), None, np.ones((0, 2)), np.ones((1, 1))], {"x_length": [300, None, 0, 1]}),
        ([np.ones(3, np.complex64), np.ones(1, np.complex64)], {"x_length": [3, 1]}),
        ([np.ones((3, 2))] * 2, {}),
        (["", "é" * 128, None], {"x": ["", "é" * 128, None]}),
        (["short", "x" * 257], {}),
        ([Decimal("0.25")], {"x": [0.25]}),
        ([2**70], {}),
        ([[], ["a,b", "["], [[1, 2], [3]], None, [1, 2.5, 3]], {"x_length": [0, 2, 2, None, 3]}),
        ([{"a": 1, "b": {"c": "z"}}, None], {"x.a": [1, None], "x.b.c": ["z", None]}),
        ([b"raw"], {}),
    ],
)
def test_what_each_kind_of_value_gives(out, values, listed, size_limit):
    keys = [str(n) for n in range(len(values))]
    samples = [{"key": key, "x": value} for key, value in zip(keys, values, strict=True)]
    assert catalog_of(out, samples, size_limit=size_limit) == {"key": keys, **listed}


@pytest.mark.parametrize(("padding", "repeats"), [(0, 1500), (2000, 1)])
def test_many_small_and_few_large_samples_give_the_same_rows(out, padding, repeats):
    listed = {"n": [3, None, -1] * repeats, "text": ["é", "", None] * repeats, "empty": [""] * 3 * repeats}
    samples = [
        {name: listed[name][row] for name in listed} | {"pad": bytes(padding)} for row in range(3 * repeats)
    ]
    assert catalog_of(out, samples, size_limit="1MB") == listed
    run("verify", out)


def test_a_column_of_any_json_is_listed_by_what_it_holds(out):
    def listed(*values):
        return catalog_of(out, [{"n": 0, "x": value} for value in values], columns={"n": "int", "x": "json"})

    assert listed(None, 1, 2.5)["x"] == [None, 1, 2.5]
    assert listed("a", None)["x"] == ["a", None]
    assert list(listed(1, "a")) == list(listed(1, True)) == list(listed([1], {"a": 1})) == ["n"]


def test_declared_arrays_and_a_dataset_with_nothing_to_list(out):
    columns = {"any": "ndarray", "one": "ndarray:int8:1", "many": "ndarray:int8:2"}
    samples = [{"any": np.ones(n), "one": np.int8([n]), "many": np.int8([n, n])} for n in (2, 70_000 % 128)]
    assert catalog_of(out, samples, columns=columns) == {"any_length": [2, 112], "one": [2, 112]}
    assert catalog_of(out, [(b"a", b"b")] * 2) == {"key": [None, None]}


def test_a_real_column_keeps_its_name(out):
    sample = {"image": ImageFile(picture(0)), "image_width": "wide"}
    assert catalog_of(out, [sample]) == {"image_height": [10], "image_width": ["wide"]}


def test_images_of_any_format_have_their_size(out):
    def saved(form, **options):
        file = io.BytesIO()
        Image.new("RGB", (300, 7)).save(file, form, **options)
        return file.getvalue()

    thumbnail = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + picture(0, "JPEG")
    files = [saved(form) for form in ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP")]
    files += [saved("JPEG", progressive=True), saved("JPEG", exif=thumbnail), b"\xff\xd8\xff" + files[0][2:]]
    found = catalog_of(out, [{"x": ImageFile(data)} for data in files] + [{"x": None}], size_limit="1MB")
    assert found == {"x_width": [300] * len(files) + [None], "x_height": [7] * len(files) + [None]}
    raw = catalog_of(out, [{"x": Image.new("L", (4, 9))}], columns={"x": "pil"})
    assert raw == {"x_width": [4], "x_height": [9]}


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.none() | st.integers(-9, 9), st.none() | st.text(max_size=9), st.integers(2, 3)),
        min_size=1,
        max_size=12,
    ),
    st.integers(0, 12),
)
def test_any_samples_in_one_write_or_two(tmp_path_factory, values, cut):
    out, values = tmp_path_factory.mktemp("any"), [(0, "", 2), *values]
    samples = [{"n": n, "text": text, "array": np.zeros(length)} for n, text, length in values]
    catalog_of(out, samples[: cut + 1], size_limit=1000)
    numbers, texts, lengths = map(list, zip(*values, strict=True))
    ragged = {"array_length": lengths} if len(set(lengths)) > 1 else {}
    assert catalog_of(out, samples[cut + 1 :], mode="append") == {"n": numbers, "text": texts, **ragged}


def test_it_stays_true_through_append_overwrite_mirror_and_merge(tmp_path):
    main, mirror, copy = tmp_path / "all/a", tmp_path / "mirror", tmp_path / "copy"

    def check(folder, count):
        assert rows(folder) == expected_rows(folder) and len(rows(folder)) == count
        assert pq.read_table(catalog_file(folder)).to_pylist() == rows(folder)
        run("verify", folder)

    convert([item(n) for n in range(40)], main, mirrors=mirror, compression="zstd", **SMALL)
    run("mirror", main, copy)
    write_items(main, range(40, 70), mode="append", mirrors=mirror)
    convert([item(n) for n in range(70, 80)], main, mode="append", mirrors=mirror, **SMALL)
    run("mirror", main, copy)
    check(main, 80)
    assert contents(main) == contents(mirror) == contents(copy)
    write_items(main, range(100, 130), mode="overwrite")
    check(main, 30)
    write_items(tmp_path / "all/b", range(20))
    sk.merge_index(tmp_path / "all")
    check(tmp_path / "all", 50)


def test_parts_give_the_catalog_of_one_upload(tmp_path):
    items = [item(n) for n in range(90)]
    convert(items, tmp_path / "whole", **SMALL)
    for part in ("2/3", "0/3", "1/3"):
        convert(items, tmp_path / "parts", part=part, **SMALL)
    run("merge", tmp_path / "parts")
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    assert rows(tmp_path / "parts") == expected_rows(tmp_path / "parts")


def test_an_upload_that_release_0_1_began_gets_a_whole_catalog(tmp_path):
    dest = shutil.copytree(STORED / "coco/unfinished", tmp_path / "dest")
    upload("coco", tmp_path, dest), upload("coco", tmp_path, tmp_path / "fresh")
    resumed, fresh = (
        [path.name for path in sorted(folder.rglob("catalog.*"))] for folder in (dest, tmp_path / "fresh")
    )
    assert resumed == fresh != []


def test_it_is_fetched_once_and_without_any_shard(out, tmp_path):
    write_items(out, range(60))
    with http_store(out) as server:
        assert rows(server.url) == rows(server.url) == expected_rows(out)
        assert [sent.name for sent in server.sent if sent.name != "index.json"] == [catalog_file(out).name]
        (cached,) = (tmp_path / "default-cache").rglob("*.part")
        cached.write_bytes(cached.read_bytes()[::-1])
        assert rows(server.url) == expected_rows(out)


def test_a_catalog_larger_than_the_cache_is_read_beside_it(out, tmp_path):
    write_items(out, range(600), lambda n: {"name": np.random.default_rng(n).bytes(30).hex()})
    assert catalog_file(out).stat().st_size > 12_000
    with http_store(out) as server:
        assert rows(server.url, cache_limit=12_000, shuffle_window=1) == rows(out)
    assert not list((tmp_path / "default-cache").rglob("*.shard"))


def test_duckdb_and_pandas_open_it(out):
    duckdb, pandas = need_module("duckdb"), need_module("pandas")
    write_items(out, range(30))
    with duckdb.connect() as database:
        query = "SELECT label, count(*) FROM read_parquet(?) GROUP BY 1 ORDER BY 1"
        assert database.execute(query, [f"{out}/catalog.*.parquet"]).fetchall() == [(0, 10), (1, 10), (2, 10)]
    assert pandas.read_parquet(catalog_file(out)).to_dict("records") == expected_rows(out)


def test_a_dataset_that_is_open_outlives_its_catalog(out):
    dataset, before = sk.StreamingDataset(write_items(out, range(20))), expected_rows(out)
    write_items(out, range(20, 30), mode="append")
    sk.add_columns(out, lambda sample: {"more": 1}, workers=1, progress=False)
    assert dataset.catalog().to_pylist() == before
    write_items(out, range(5, 50), mode="overwrite")
    with pytest.raises(sk.NotFoundError, match="catalog.*does not exist"):
        dataset.catalog()


@pytest.mark.parametrize("hashes", [(), ("sha1",)])
def test_the_command_builds_one_for_another_writers_dataset(out, tmp_path, hashes):
    write_foreign(out, 20, hashes)
    with pytest.raises(sk.ConfigError, match=f"has no catalog. Run `streamkit catalog {out}`"):
        rows(out)
    with http_store(out) as server:
        before = contents(out)
        assert "kept in the cache" in run("catalog", server.url)
        assert server.shard_bytes == sum(len(data) for name, data in before.items() if ".mds" in name)
        assert rows(server.url, local=tmp_path / "other") == [{"id": n} for n in range(20)]
        assert "0 to 19" in run("info", server.url) and "kept" not in run("catalog", server.url)
        assert contents(out) == before
        write_foreign(out, 20, hashes, offset=100)
        with pytest.raises(sk.ConfigError, match="has no catalog"):
            rows(server.url)
    state = sk.StreamingDataset(out).state_dict(3)
    assert run("catalog", out) == run("catalog", out) == f"The catalog of {out} is {catalog_file(out)}\n"
    assert rows(out) == [{"id": n} for n in range(100, 120)]
    assert sk.StreamingDataset(out).state_dict(3) == state


def test_a_catalog_that_release_0_1_appended_past_counts_as_none(out, tmp_path, caplog):
    append_as_release_0_1(write_items(out, range(20)), range(20, 30))
    assert [row["key"] for row in expected_rows(out)] == [f"k{n}" for n in range(30)]
    with pytest.raises(sk.ConfigError, match="has no catalog. Run `streamkit catalog"):
        rows(out)
    assert "sound" in run("verify", out) and "has no catalog" in run("info", out)
    run("catalog", rebuilt := shutil.copytree(out, tmp_path / "rebuilt"))
    assert pq.read_table(catalog_file(rebuilt)).to_pylist() == rows(rebuilt) == expected_rows(out)
    write_items(out, range(30, 35), mode="append")
    assert "the result has none" in caplog.text and not list(out.glob("catalog.*"))
    run("catalog", out)
    assert rows(out) == expected_rows(out) and len(rows(out)) == 35


@pytest.mark.parametrize("harm", ["lost", "flipped", "untrue", "short", "no table"])
def test_verify_finds_a_bad_catalog_and_the_command_mends_it(out, harm):
    write_items(out, range(30), lambda n: {"loss": math.nan})
    good, path = contents(out), catalog_file(out)
    run("verify", out)
    if harm == "lost":
        path.unlink()
    elif harm == "flipped":
        path.write_bytes(path.read_bytes().replace(b"label", b"lebal"))
    else:
        table, file = pq.read_table(path), io.BytesIO()
        pq.write_table(
            table.slice(1) if harm == "short" else table.set_column(1, "label", pa.array([0] * 30)), file
        )
        data = b"PAR1 is not enough" if harm == "no table" else file.getvalue()
        name = f"catalog.{digest(OWN_HASH, [data])}.parquet"
        (out / name).write_bytes(data)
        set_notes(
            out, {"catalog": own_key(out)["metadata"]["catalog"] | {"basename": name, "bytes": len(data)}}
        )
    report = failing("verify", out)
    assert "streamkit catalog" in report and ("differs from the shards in label." in report) == (
        harm == "untrue"
    )
    if harm != "untrue":
        with pytest.raises((sk.DataError, sk.NotFoundError), match="Run `streamkit catalog"):
            rows(out)
    run("catalog", out, *["--rebuild"] * (harm == "untrue"))
    assert contents(out) == good


def test_info_gives_class_counts_and_ranges(src, out):
    files = {f"{'cat' if n else 'dog'}/{n}.png": picture(n, size=(10 + n, 8)) for n in range(4)}
    convert(put(src, files), out)
    sk.add_columns(out, lambda s: {"score": s["label"] / 2 or None}, workers=1, progress=False)
    lines = [" ".join(line.split()) for line in run("info", out).splitlines()]
    assert lines[-4:] == [
        "image_width 10 to 13",
        "image_height 8",
        "label cat (3), dog (1)",
        "score 0.5; 3 None",
    ]
    facts = json.loads(run("info", out, "--json"))["catalog"]
    assert facts["url"] == str(catalog_file(out)) and facts["columns"]["label"]["counts"] == [[0, 3], [1, 1]]


def test_a_reader_with_no_view_never_imports_pyarrow(out):
    sk.add_columns(write_items(out, range(9)), lambda sample: {"score": 1}, workers=1, progress=False)
    code = (
        "import sys, streamkit as sk\n"
        f"batch = next(iter(sk.StreamingDataLoader(sk.StreamingDataset({str(out)!r}), 4)))\n"
        "print(batch['score'].tolist(), 'pyarrow' in sys.modules)"
    )
    assert subprocess.check_output([warm_python(), "-c", code], text=True) == "[1, 1, 1, 1] False\n"
