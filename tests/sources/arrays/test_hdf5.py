"""HDF5 files that h5py wrote come back with the values that h5py reads."""

import sys

import h5py
import numpy as np
import pytest

import streamkit as sk
from tests.sources.test_misreading import advice
from tests.support.http_store import http_store
from tests.support.uploads import archive, by_key, convert, picture, put, run, samples


def write(path, arrays, **options):
    """A name with an @ is an attribute."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, value in arrays.items():
            holder, at, attribute = name.partition("@")
            if at:
                file[holder or "/"].attrs[attribute] = value
            elif isinstance(value, np.ndarray) and value.ndim:
                file.create_dataset(name, data=value, **options)
            else:
                file[name] = value
    return path


def noise(seed, *shape, dtype=np.float32):
    return (np.random.default_rng(seed).random(shape) * 200).astype(dtype)


def xy(seed, rows=10):
    return {"x": noise(seed, rows, 3, 4), "y": np.arange(rows) + seed}


def rows_of(arrays, name=""):
    count = len(next(iter(arrays.values())))
    return {f"{name}/{n}".lstrip("/"): {c: array[n] for c, array in arrays.items()} for n in range(count)}


def check(stored, expected):
    np.testing.assert_equal(stored, expected)
    for key, sample in expected.items():
        for column, value in sample.items():
            if isinstance(value, np.ndarray | np.number):
                ours = np.asarray(stored[key][column])
                assert (ours.dtype, ours.shape) == (value.dtype.newbyteorder("="), value.shape), column


def test_every_type_of_array_gives_a_sample_per_row(src, out):
    texts, ragged = [f"caf\u00e9 {n}" for n in range(9)], [np.arange(n, dtype=np.int16) for n in range(9)]
    plain = {
        "images": noise(0, 9, 6, 5, 3, dtype=np.uint8),
        "half": noise(1, 9, 2, dtype=np.float16),
        "swapped": noise(2, 9, 2, dtype=">f8"),
        "wave": noise(3, 9, 2) * 1j,
        "even": np.arange(9) % 2 == 0,
        "huge": np.arange(9, dtype=np.uint64) + 2**63,
    }
    table = np.array(
        [(n, [n, -n], b"t%d" % n) for n in range(9)], [("n", "i2"), ("at", "f4", 2), ("t", "S2")]
    )
    odd = {
        "obs/text": np.array(texts, h5py.string_dtype()),
        "obs/code": np.array([text.encode() for text in texts]),
        "pairs": np.array([[text, "b"] for text in texts], h5py.string_dtype()),
        "ragged": np.array(ragged, h5py.vlen_dtype(np.int16)),
        "table": table,
        "alias": h5py.SoftLink("half"),
    }
    convert(write(src / "data.h5", plain | odd, chunks=True, compression="gzip"), out)
    expected = plain | {"obs.text": texts, "obs.code": texts, "pairs": [[text, "b"] for text in texts]}
    expected |= {"table.n": table["n"], "table.at": table["at"], "table.t": [f"t{n}" for n in range(9)]}
    check(by_key(out), rows_of(expected | {"ragged": ragged, "alias": plain["half"]}))


@pytest.mark.parametrize(
    "form",
    ["d.h5:S/C", "d.hdf5:C_S", "d.h5:C/S", "S.h5:C", "S_cats.h5:S_set_C", "v2_S_C.h5:C", "S/C.h5:data"],
)
def test_splits_come_from_groups_arrays_or_files(src, out, form):
    splits, files = {"train": xy(1), "test": xy(2, 6)}, {}
    for split, arrays in splits.items():
        for column, array in arrays.items():
            file, path = form.replace("S", split).replace("C", column).split(":")
            files.setdefault(file, {})[path] = array
    for file, arrays in files.items():
        write(src / file, arrays)
    assert convert(src, out).samples == {"train": 10, "test": 6}
    for split, arrays in splits.items():
        check({key.rpartition("/")[2]: one for key, one in by_key(out, split).items()}, rows_of(arrays))


def test_a_group_beside_the_splits_is_one_too_and_notes_are_not_rows(src, out):
    arrays = {f"{split}/{c}": a for split in ("train", "holdout") for c, a in xy(0).items()}
    notes = {"classes": ["ant", "bee"], "mean": noise(0, 3), "train/rate": 50}
    shown = run("upload", write(src / "d.h5", arrays | notes), out, "--workers=1")
    assert "Left out 2 array(s), such as /mean in d.h5, /train/rate in d.h5." in shown
    check(by_key(out, "holdout"), rows_of(xy(0)))
    assert sk.StreamingDataset(out, split="train").classes == ["ant", "bee"]


def test_pieces_sorted_by_class_are_mixed_in_parallel_and_resume(src, out, tmp_path):
    pieces = {f"part-{n}": {"x": noise(n, 300, 8), "y": np.full(300, n)} for n in range(4)}
    for name, arrays in pieces.items():
        write(src / f"{name}.h5", arrays, chunks=True, compression="lzf")
    options = {"shard_size": "16KB", "workers": 2}
    assert convert(src, out, **options).written > 3
    check(by_key(out), {k: v for name, own in pieces.items() for k, v in rows_of(own, name).items()})
    assert {int(sample["y"]) for sample in samples(out)[:40]} == {0, 1, 2, 3}
    assert convert(src, out, **options).written == 0


def test_a_file_at_a_url_or_in_an_archive(src, tmp_path):
    data = write(src / "d.h5", xy(0)).read_bytes()
    with http_store(src) as server:
        convert(f"{server.url}/d.h5", tmp_path / "a")
    convert(put(tmp_path / "zipped", {"d.zip": archive("zip", {"d.h5": data})}), tmp_path / "b")
    for name in "ab":
        check(by_key(tmp_path / name), rows_of(xy(0)))


def scan(n):
    return {"image": noise(n, 8, 6), "mask": noise(n, 8, 6, dtype=np.uint8)}


@pytest.mark.parametrize("sample", [scan, lambda n: {"photo": noise(n, 8, 8, 3), "label": np.int64(n)}])
@pytest.mark.parametrize("form", ["case_N.h5:C", "d.h5:case_N/C", "d.h5:data/case_N/C", "d.h5:C/case_N"])
def test_a_file_or_group_per_sample(src, out, sample, form):
    expected, files = {f"case_{n}": sample(n) for n in range(5)}, {}
    for n in range(5):
        for column, value in sample(n).items():
            file, path = form.replace("N", str(n)).replace("C", column).split(":")
            files.setdefault(file, {})[path] = value
    for file, arrays in files.items():
        write(src / file, arrays)
    convert(src, out, workers=1 + (sample is scan and "data" in form))
    check(by_key(out), expected)


def test_a_samples_attributes_are_columns(src, tmp_path):
    for n in range(4):
        write(src / f"files/{'ab'[n % 2]}/{n}.h5", scan(n) | {"@site": f"s{n}", "image@spacing": [n, 0.5]})
    arrays = {f"{s}/p{n}/{c}": a for s in ("train", "val") for n in range(2) for c, a in scan(n).items()}
    write(src / "groups.h5", arrays | {f"{s}/p{n}@age": 30 + n for s in ("train", "val") for n in range(2)})
    convert(src / "files", tmp_path / "a")
    extra = {"site": "s3", "image.spacing": np.array([3, 0.5]), "label": 1}
    np.testing.assert_equal(by_key(tmp_path / "a")["b/3"], scan(3) | extra)
    convert(src / "groups.h5", tmp_path / "b")
    check(by_key(tmp_path / "b", "val"), {f"p{n}": scan(n) | {"age": np.int64(30 + n)} for n in range(2)})


def test_an_array_for_each_id_is_a_sample(src, out):
    vectors = {f"{a}{b}9": noise(ord(a) + ord(b), 8) for a in "PQRST" for b in "ABCD"}
    convert(write(src / "d.h5", vectors), out)
    check(by_key(out), {name: {"data": vector} for name, vector in vectors.items()})


@pytest.mark.parametrize("form", ["walkN.h5:C", "d.h5:walkN/C"])
def test_files_or_groups_that_may_be_samples_or_rows_are_asked_about(src, tmp_path, form):
    files = {}
    for n in range(3):
        for column, array in xy(n, 6 + n).items():
            file, path = form.replace("N", str(n)).replace("C", column).split(":")
            files.setdefault(file, {})[path] = array
    for file, arrays in files.items():
        write(src / file, arrays)
    with pytest.raises(sk.ConfigError, match=r"x \(8, 3, 4\).* add --rows.* add --no-rows"):
        convert(src, tmp_path / "out")
    convert(src, tmp_path / "a", rows=True)
    check(
        by_key(tmp_path / "a"), {k: v for n in range(3) for k, v in rows_of(xy(n, 6 + n), f"walk{n}").items()}
    )
    convert(src, tmp_path / "b", rows=False)
    check(by_key(tmp_path / "b"), {f"walk{n}": xy(n, 6 + n) for n in range(3)})


def test_files_of_as_few_rows_as_an_image_has_channels_are_asked_about(src, out):
    for n in range(3):
        write(src / f"d{n}.h5", xy(n, 3))
    with pytest.raises(sk.ConfigError, match="add --rows"):
        convert(src, out)


def test_many_columns_of_a_table_are_not_taken_for_samples(src, out):
    columns = {f"{a}{b}": noise(ord(a) + ord(b), 30) for a in "pqrst" for b in "abcd"}
    with pytest.raises(sk.ConfigError, match="add --rows"):
        convert(write(src / "d.h5", columns), out)
    convert(src, out, rows=True)
    check(by_key(out), rows_of(columns))


def test_groups_that_may_be_parts_or_classes_are_asked_about(src, tmp_path):
    write(
        src / "d.h5", {f"{name}/{n}": noise(n + len(name), 3) for name in ("day", "night") for n in range(4)}
    )
    with pytest.raises(sk.ConfigError, match="d.h5, the groups day, night") as raised:
        convert(src, tmp_path / "out")
    for reading in ("parts", "classes"):
        run("upload", src, tmp_path / reading, "--workers=1", *advice(raised, f"For {reading} add"))
    np.testing.assert_equal(by_key(tmp_path / "parts")["1"], {"day": noise(4, 3), "night": noise(6, 3)})
    np.testing.assert_equal(by_key(tmp_path / "classes")["night/1"], {"data": noise(6, 3), "label": 1})


def test_arrays_of_unequal_length_are_refused_and_may_be_chosen_among(src, out):
    write(src / "d.h5", xy(0) | {"z": np.arange(9)})
    with pytest.raises(
        sk.SampleError, match=r"d.h5 must .* /x has 10, /y has 10, /z has 9.* --column x='/x'"
    ):
        convert(src, out)
    assert not out.exists()
    convert(src, out, columns={"image": "/x", "y": "/y"})
    check(by_key(out), rows_of({"image": xy(0)["x"], "y": xy(0)["y"]}))


@pytest.mark.parametrize("fault", ["cut", "other arrays", "other type", "chunk", "references", "unwritten"])
def test_a_faulty_file_is_named_and_nothing_is_published(src, out, fault):
    for n in range(3):
        path = write(src / f"part-{n}.h5", xy(n, 50), chunks=True, compression="gzip")
    with h5py.File(path, "a") as file:
        start = file["x"].id.get_chunk_info(0).byte_offset
        if fault == "other arrays":
            file.move("y", "z")
        elif fault in ("other type", "references", "unwritten"):
            del file["y"]
            shape = (2**50,) if fault == "unwritten" else (50,)
            file.create_dataset("y", shape, h5py.ref_dtype if fault == "references" else "f4", chunks=(5,))
    data = path.read_bytes()
    path.write_bytes(
        {"cut": data[:-99], "chunk": data[:start] + bytes(20) + data[start + 20 :]}.get(fault, data)
    )
    with pytest.raises(sk.SampleError, match="part-2.h5"):
        convert(src, out)
    assert not list(out.rglob("index.json"))


def virtual(file, name, source, path):
    layout = h5py.VirtualLayout((10,), "i8")
    layout[:] = h5py.VirtualSource(source, path, (10,))
    file.create_virtual_dataset(name, layout)


def through_a_link(file, other):
    file["~"] = h5py.ExternalLink(other, "/")
    file["leak"] = h5py.SoftLink("/~/y")


def virtual_through_a_link(file, other):
    file["~"] = h5py.ExternalLink(other, "/")
    virtual(file, "leak", ".", "/~/y")


WAYS_OUT = {
    "link": lambda file, other: file.update(leak=h5py.ExternalLink(other, "/y")),
    "soft link": through_a_link,
    "virtual": lambda file, other: virtual(file, "leak", other, "/y"),
    "virtual through a link": virtual_through_a_link,
    "storage": lambda file, other: file.create_dataset("leak", (10,), "i8", external=[(other, 0, 80)]),
}


@pytest.mark.parametrize("way", WAYS_OUT)
@pytest.mark.parametrize("rows", [None, False])
def test_nothing_leads_outside_the_file(src, out, tmp_path, way, rows):
    other = str(write(tmp_path / "other.h5", xy(7)))
    with h5py.File(write(src / "d.h5", xy(0)), "a") as file:
        WAYS_OUT[way](file, other)
    with pytest.raises(sk.SampleError, match=r"d.h5 cannot be read: .* Copy the data into the file"):
        convert(src, out, rows=rows)
    assert not out.exists()


def test_a_virtual_dataset_of_the_files_own_arrays_is_read(src, out):
    with h5py.File(write(src / "d.h5", xy(3)), "a") as file:
        virtual(file, "again", ".", "/y")
    convert(src, out)
    check(by_key(out), rows_of(xy(3) | {"again": xy(3)["y"]}))


@pytest.mark.parametrize("link", [h5py.SoftLink("/loop"), h5py.SoftLink("/"), h5py.SoftLink("/nowhere")])
def test_links_that_lead_nowhere_are_refused(src, out, link):
    with pytest.raises(sk.SampleError, match="d.h5 cannot be read"):
        convert(write(src / "d.h5", xy(0) | {"loop": link}), out)


def test_parts_of_samples_stay_bytes_and_need_no_h5py(src, tmp_path, monkeypatch):
    for n in range(4):
        write(put(src, {f"{n}.png": picture(n)}) / f"{n}.h5", {"density": noise(n, 10, 12)})
    monkeypatch.setitem(sys.modules, "h5py", None)
    convert(src, tmp_path / "a")
    assert by_key(tmp_path / "a")["1"] == {"png": picture(1), "h5": (src / "1.h5").read_bytes()}
    convert(src / "1.h5", tmp_path / "b", cast={"data": "bytes"})
    with pytest.raises(sk.ConfigError, match="pip install h5py"):
        convert(src / "1.h5", tmp_path / "c")
