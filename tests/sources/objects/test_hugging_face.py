"""Hugging Face datasets, as objects and in the files that `datasets` writes."""

import io
from datetime import datetime

import numpy as np
import pytest
from PIL import Image

import streamkit as sk
from tests.sources.tables.test_row_files import plain, rows_in
from tests.support.uploads import convert, picture, put

pytestmark = pytest.mark.frameworks

SOUND = b"RIFF and some sound"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        import datasets

        yield datasets


def photo(n):
    return picture(n, ("JPEG", "PNG")[n % 2])


def make(library, numbers):
    features = {
        "n": library.Value("int32"),
        "image": library.Image(),
        "views": library.List(library.Image()),
        "label": library.ClassLabel(names=["cat", "dog"]),
        "grid": library.Array2D((None, 2), "float32"),
        "tokens": library.List(library.Value("int16")),
        "objects": {"boxes": library.List(library.List(library.Value("float64"), length=4))},
        "when": library.Value("timestamp[us]"),
    }
    rows = [
        {"n": n, "image": {"bytes": photo(n)} if n != 4 else None, "views": [{"bytes": photo(n)}] * (n % 3)}
        | {"label": n % 2, "grid": [[n, 0.1]] * (n % 3 + 1), "tokens": [n] * (n % 4)}
        | {"objects": {"boxes": [[n, 1, 2, 3]] * (n % 2)}, "when": datetime(2024, 1, 1, microsecond=n)}
        for n in numbers
    ]
    return library.Dataset.from_list(rows, library.Features(features))


def pixels(row):
    """Our images' bytes, and the library's images, in one form."""

    def values(image):
        return (
            image
            and np.asarray(Image.open(io.BytesIO(image)) if isinstance(image, bytes) else image).tolist()
        )

    return plain(row) | {"image": values(row["image"]), "views": list(map(values, row["views"]))}


@pytest.mark.parametrize("way", ["object", "save_to_disk", "to_parquet", "streaming"])
def test_every_value_is_what_datasets_has(library, src, out, way):
    splits = library.DatasetDict(
        train=make(library, range(40)).shuffle(0).select(range(30)), held=make(library, [1])
    )
    source = splits
    if way == "save_to_disk":
        splits.save_to_disk(source := src, num_shards={"train": 2, "held": 1})
        library.load_from_disk(src)["train"].map(lambda row: {"n": 0})  # which leaves its own file there
    elif way != "object":
        paths = {name: str(src / f"data/{name}-00000-of-00001.parquet") for name in splits}
        for name, dataset in splits.items():
            dataset.to_parquet(paths[name], batch_size=8)
        streams = {name: library.IterableDataset.from_parquet(path) for name, path in paths.items()}
        source = library.IterableDatasetDict(streams) if way == "streaming" else src
    assert convert(source, out, shard_size="8KB", workers=2).samples == {"held": 1, "train": 30}
    for name, dataset in splits.items():
        rows = rows_in(out, name)
        assert list(map(pixels, rows)) == sorted(map(pixels, dataset), key=lambda row: row["n"])
        assert all(row["image"] in (photo(row["n"]), None) for row in rows)
        assert {(row["grid"].dtype.name, row["objects"]["boxes"].shape[1]) for row in rows} == {
            ("float32", 4)
        }
    assert sk.StreamingDataset(out, split="train").classes == ["cat", "dog"]
    assert convert(source, out, shard_size="8KB").written == 0


def test_cells_that_name_files_get_their_bytes(library, src, out):
    put(src, {"0.jpg": photo(0), "0.wav": SOUND})
    paths = library.Dataset.from_dict(
        {"n": [0], "image": [str(src / "0.jpg")], "audio": [str(src / "0.wav")]}
    )
    convert(paths.cast_column("image", library.Image()).cast_column("audio", library.Audio()), out)
    assert rows_in(out) == [{"n": 0, "image": photo(0), "audio": SOUND}]


def test_the_user_s_own_transform_format_and_columns_are_obeyed(library, tmp_path):
    dataset = library.Dataset.from_dict({"n": [1, 2], "x": [3, 4]})
    sources = {
        "set": dataset.with_transform(lambda rows: {"n": rows["x"]}),
        "mapped": dataset.to_iterable_dataset().map(lambda row: {"n": row["x"]}, remove_columns="x"),
        "chosen": dataset.rename_columns({"n": "y", "x": "n"}).with_format(None, columns=["n"]),
    }
    for name, source in sources.items():
        convert(source, tmp_path / name)
        assert rows_in(tmp_path / name) == [{"n": 3}, {"n": 4}], name
    convert(library.DatasetDict(train=dataset), tmp_path / "out", transform=lambda row: {"n": row["x"]})
    assert rows_in(tmp_path / "out" / "train") == [{"n": 3}, {"n": 4}]


def test_a_filtered_stream_keeps_its_gaps_and_is_refused_if_it_would_encode_again(library, tmp_path):
    stored = make(library, range(8)).remove_columns("grid")
    stream = stored.to_iterable_dataset()
    convert(stored.select(range(1, 8)), tmp_path / "stored", shuffle=False)
    convert(stream.decode(False).filter(lambda row: row["n"] > 0), tmp_path / "kept", shuffle=False)
    np.testing.assert_equal(rows_in(tmp_path / "kept"), rows_in(tmp_path / "stored"))
    with pytest.raises(sk.ConfigError, match=r"decode\(False\)"):
        convert(stream.filter(lambda row: row["n"] > 0), tmp_path / "again")
