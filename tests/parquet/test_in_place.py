"""Parquet that is read where it lies gives what an upload of it would, for little more than its bytes."""

import datetime
import json
import os
import pickle
import random
import re
import shlex
from contextlib import closing
from decimal import Decimal
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from torchvision.transforms import v2

import streamkit as sk
from streamkit.stores import open_store
from tests.stores.hub import REPOSITORY, hub_server
from tests.support.proxy import proxied
from tests.support.reading import flat, global_batches, ids, in_processes, loaders, watched
from tests.support.uploads import archive, convert, picture, put, run
from tests.support.values import plain

FILES, GROUPS, ROWS = 4, 10, 12
COUNT = FILES * GROUPS * ROWS
FEATURES = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog", "owl"]}}


def row(n):
    return {
        "id": n,
        "label": n * 3 // COUNT,
        "image": {"bytes": picture(n, "PNG" if n % 5 == 4 else "JPEG", (16 + n % 3, 12)), "path": f"{n}.jpg"},
        "tokens": list(range(1, 2 + n % 9)),
        "vector": [n / 4] * 3,
        "late": None if n == COUNT - 3 else n,
        "about": {
            "day": datetime.date(2020, 1, 1 + n % 28),
            "price": Decimal(n) / 4,
            "tags": ["a"] * (n % 2),
        },
        "blob": random.Random(n).randbytes(6000),
    }


def write(path, rows, group=ROWS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(list(rows))
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": FEATURES}})})
    pq.write_table(table, path, row_group_size=group, write_page_checksum=True, **options)
    return path.parent


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """As on the Hub, and sorted by class."""
    folder = tmp_path_factory.mktemp("parquet")
    for part, numbers in enumerate(np.arange(COUNT).reshape(FILES, -1).tolist()):
        write(folder / f"data/train-{part:05}-of-{FILES:05}.parquet", map(row, numbers))
    write(folder / "data/test-00000-of-00001.parquet", map(row, range(5)))
    return put(folder, {"README.md": "# A set"})


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("train*"))


@pytest.fixture
def hub(files):
    with hub_server() as hub:
        hub.push(files)
        hub.url, hub.options = f"hf://datasets/{REPOSITORY}", {"endpoint": hub.endpoint, "token": False}
        yield hub


def on_hub(hub, **options):
    return sk.StreamingDataset(hub.url, split="train", storage_options=hub.options, **options)


def sent_by(hub):
    spans = (re.findall(r"\d+", head["Range"]) for method, _, head in hub.cdn_requests if method == "GET")
    return sum(int(last) + 1 - int(first) for first, last in spans)


@pytest.fixture(scope="module")
def in_bucket(files, s3):
    store = open_store(url := s3.new_url(), s3.options)
    for path in files.rglob("*.parquet"):
        store.write(path.relative_to(files).as_posix(), path.read_bytes())
    return url


def epoch(dataset, size=8, **options):
    with closing(sk.StreamingDataLoader(dataset, size, **options)) as loader:
        loader.prefetch_next_epoch = False
        return list(loader)


@pytest.mark.parametrize("place", ["folder", "hub", "s3"])
def test_every_value_is_pyarrows_and_an_uploads(files, out, place, request):
    if place == "s3":
        url, options = request.getfixturevalue("in_bucket"), request.getfixturevalue("s3").options
    else:
        url, options = (
            (files, {}) if place == "folder" else ((h := request.getfixturevalue("hub")).url, h.options)
        )
    convert(files, out, shuffle=False)
    ours, uploaded = (sk.StreamingDataset(at, split="train", storage_options=options) for at in (url, out))
    assert (ours.kinds, ours.classes) == (uploaded.kinds, ["cat", "dog", "owl"])
    assert plain(epoch(ours)) == plain(epoch(uploaded))
    assert plain(ours[[0, 333]]) == plain(uploaded[[0, 333]])
    stored = flat(pq.read_table(path).to_pylist() for path in sorted(files.rglob("train*")))
    for sample, wanted in zip(ours.with_options(decode_images="bytes"), stored, strict=True):
        lists = {name: sample[name].tolist() for name in ("tokens", "vector")}
        assert sample | lists == wanted | {"image": wanted["image"]["bytes"], "key": sample["key"]}
    assert sk.StreamingDataset(url, split="test", storage_options=options).size == 5


def test_a_file_a_glob_partitions_and_a_column_of_splits(tmp_path):
    for year in (2023, 2024):
        rows = [
            {"id": year * 100 + n, "key": n, "split": "val" if n % 4 == 0 else "train"} for n in range(20)
        ]
        write(tmp_path / f"in/year={year}/a.parquet", rows)
    convert(tmp_path / "in", tmp_path / "out", shuffle=False)
    for split in ("train", "val"):
        ours, uploaded = (sk.StreamingDataset(tmp_path / at, split=split) for at in ("in", "out"))
        assert ours[:] == uploaded[:] and ours.catalog() == uploaded.catalog()
    assert sk.StreamingDataset(tmp_path / "in", split="val", columns=["key_"])[1] == {"key_": 4}
    assert sk.StreamingDataset(tmp_path / "in/year=2024/a.parquet", split="val").size == 5
    assert sk.StreamingDataset(tmp_path / "in/*3/*.parquet", split="train")[0]["id"] == 202301
    with pytest.raises(sk.NotFoundError, match="holds the splits train, val. Choose one"):
        sk.StreamingDataset(tmp_path / "in")


def test_only_the_wanted_columns_are_downloaded(hub, files):
    assert sorted(flat(ids(epoch(on_hub(hub, columns=["id"], shuffle=True))))) == list(range(COUNT))
    footers = sum(pq.read_metadata(path).serialized_size for path in files.rglob("train*"))
    assert sent_by(hub) < 0.05 * size_of(files) and sent_by(hub) - footers < 0.005 * size_of(files)


def test_an_epoch_with_a_small_cache_downloads_each_byte_once(hub, files, tmp_path):
    limit = size_of(files) // 4
    with watched(tmp_path) as totals:
        dataset = on_hub(hub, shuffle=True, shuffle_window=4, local=tmp_path, cache_limit=limit)
        batches = epoch(dataset)
    assert sorted(flat(ids(batches))) == list(range(COUNT))
    assert sent_by(hub) <= 1.1 * size_of(files) and max(totals) <= limit
    assert np.mean([len(batch["label"].unique()) for batch in batches]) > 2.5


def test_shards_that_outgrow_their_estimates_keep_to_the_limit(tmp_path):
    """A dictionary hides how long the later rows' texts are."""
    write(
        tmp_path / "in/a.parquet", ({"id": n, "text": "x" * (9 if n < 50 else 2000)} for n in range(1000)), 50
    )
    dataset = sk.StreamingDataset(tmp_path / "in", local=tmp_path / "cache", cache_limit=600_000)
    with watched(tmp_path / "cache") as totals:
        assert flat(ids(epoch(dataset))) == list(range(1000))
    assert max(totals) <= 600_000


def test_footers_are_read_once_for_a_node(hub):
    in_processes(lambda rank, barrier: barrier.wait() + on_hub(hub, columns=["id"]).size, 3)
    asked = [(path, head["Range"]) for _, path, head in hub.cdn_requests]
    assert len(asked) == len(set(asked)) >= FILES
    hub.cdn_requests.clear()
    assert on_hub(hub, columns=["id"]).size == COUNT and not hub.cdn_requests


def test_a_resume_is_exact_on_any_ranks_and_with_other_columns(files):
    options = {"split": "train", "columns": ["id"]}
    unbroken = global_batches(loaders(files, 1, 12, **options))
    (loader,) = loaders(files, 1, 12, **options)
    taken = [sorted(batch) for batch in ids(islice(loader, 7))]
    ranks = loaders(files, 3, 4, workers=1, **options | {"columns": ["id", "label"]})
    for other in ranks:
        other.load_state_dict(loader.state_dict())
    assert taken + global_batches(ranks) == unbroken


def test_views_batch_by_and_pack_read_only_what_they_name(hub, files):
    dataset = on_hub(hub, columns=["id", "blob"], shuffle=True, shuffle_window=4)
    owls = dataset.filter(pc.field("label") == 2)
    assert sent_by(hub) < 0.08 * size_of(files)
    batches = ids(epoch(owls, batch_by=sk.ByLength("tokens")))
    assert sorted(flat(batches)) == list(range(COUNT * 2 // 3, COUNT))
    assert np.mean([np.ptp(np.array(batch) % 9) for batch in batches]) < 2
    assert sent_by(hub) < 0.45 * size_of(files)
    train, val = dataset.random_split([0.75, 0.25], stratify="label")
    assert np.bincount(val.catalog("label")["label"]).tolist() == [40, 40, 40] and train.size == 360
    assert dataset.filter(lambda row: row["late"] is None)[0]["id"] == COUNT - 3
    packed = on_hub(hub, columns=["tokens"]).pack("tokens", 16)
    assert sum(batch["input_ids"].sum() for batch in epoch(packed)) == sum(
        sum(row(n)["tokens"]) for n in range(COUNT)
    )


def test_it_mixes_with_mds_under_a_fused_transform_and_spawned_workers(files, out):
    convert(files, out)
    recipe = v2.Compose([v2.RandomResizedCrop(8), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    streams = [sk.Stream(files, split="train", choose=20), sk.Stream(out, split="test")]
    mix = sk.StreamingDataset(streams=streams, columns=["image", "label"], transform={"image": recipe})
    assert torch.cat([batch["image"] for batch in epoch(mix, num_workers=2)]).shape == (25, 3, 8, 8)
    assert plain(pickle.loads(pickle.dumps(mix.with_options(transform=None)))[7]) == plain(
        sk.StreamingDataset(files, split="train", columns=["image", "label"])[7]
    )


@pytest.mark.parametrize("fault", [503, "reset", "cut", "cut quietly", "flip"])
def test_faults_cost_no_sample(in_bucket, s3, fault):
    with proxied(s3) as (proxy, options):
        dataset = sk.StreamingDataset(
            in_bucket, split="train", columns=["id", "blob"], storage_options=options
        )
        seen = set()

        def rule(request):
            is_new = (
                request.is_ranged and request.span[1] - request.span[0] > 60_000 and request.span not in seen
            )
            seen.add(request.span)
            return fault if is_new and len(proxy.injected) < 3 else None

        proxy.rule = rule
        assert flat(batch["blob"] for batch in epoch(dataset)) == [row(n)["blob"] for n in range(COUNT)]
        assert proxy.injected


def test_a_file_that_changes_is_an_error_and_its_state_is_refused(hub):
    loader = sk.StreamingDataLoader(on_hub(hub, columns=["id"]), 8)
    state, stored = loader.state_dict(), hub.revisions["main"]
    stored["data/train-00002-of-00004.parquet"] = stored["data/train-00003-of-00004.parquet"]
    with pytest.raises(sk.DataError, match="train-00002.* was changed .*Open it again"):
        list(loader)
    again = sk.StreamingDataLoader(on_hub(hub, columns=["id"]), 8)
    with pytest.raises(sk.StateError):
        again.load_state_dict(state)
    assert len(flat(ids(again))) == COUNT


def test_damage_is_never_skipped_but_a_bad_photo_can_be(tmp_path, caplog):
    rows = [row(n) | ({"image": {"bytes": b"junk", "path": ""}} if n == 13 else {}) for n in range(36)]
    folder = write(path := tmp_path / "in/a.parquet", rows)
    with pytest.raises(sk.SampleError, match="row 13 of .*a.parquet"):
        epoch(sk.StreamingDataset(folder))
    assert "Row 13 of a.parquet" in caplog.text
    assert flat(ids(epoch(sk.StreamingDataset(folder, on_error="skip")))) == [*range(13), *range(14, 36)]
    data = bytearray(path.read_bytes())
    data[data.index(row(30)["blob"][100:120])] ^= 1
    path.write_bytes(data)
    with pytest.raises(sk.DataError, match="a.parquet is damaged"):
        epoch(sk.StreamingDataset(folder, on_error="skip"))
    os.truncate(path, len(data) // 2)
    with pytest.raises(sk.DataError, match="a.parquet is damaged or cut short"):
        sk.StreamingDataset(folder)


def test_a_column_that_is_not_wanted_may_differ(tmp_path):
    tmp_path /= "in"
    write(tmp_path / "a.parquet", [{"id": 0, "extra": 1}])
    write(tmp_path / "b.parquet", [{"id": 1, "extra": "one", "more": 2}])
    assert flat(ids(epoch(sk.StreamingDataset(tmp_path, split="train", columns=["id"])))) == [0, 1]
    with pytest.raises(sk.ConfigError, match="lacks the column 'more', which `columns` can leave out"):
        sk.StreamingDataset(tmp_path)
    with pytest.raises(sk.ConfigError, match="no column 'ids'. The files have 'id'"):
        sk.StreamingDataset(tmp_path, columns=["ids"])


def follow(error, dest):
    """Run the command that an error gives."""
    (command,) = re.findall(r"`streamkit (upload .*) DEST`", str(error.value))
    run(*shlex.split(command), dest, "--shard-size", "50KB")


def test_a_row_group_that_is_too_large_gets_the_upload_command(tmp_path):
    folder = write(tmp_path / "my rows/a.parquet", map(row, range(200)), 200)
    with pytest.raises(sk.ConfigError, match=r"needs 1\.\dMB") as error:
        epoch(sk.StreamingDataset(folder, cache_limit="500KB"))
    follow(error, tmp_path / "out")
    assert len(epoch(sk.StreamingDataset(tmp_path / "out", local=tmp_path / "c", cache_limit="500KB"))) == 25


@pytest.mark.parametrize("kind", ["photos", "tars"])
def test_other_data_gets_the_upload_command(tmp_path, kind):
    photos = {f"{n}.jpg": picture(n, "JPEG") for n in range(6)}
    folder = put(tmp_path / "in", photos if kind == "photos" else {"0000.tar": archive("tar", photos)})
    with pytest.raises(sk.NotFoundError, match="only MDS and Parquet") as error:
        sk.StreamingDataset(folder)
    follow(error, tmp_path / "out")
    assert sk.StreamingDataset(tmp_path / "out").size == 6


def test_what_is_left_of_an_upload_is_not_taken_for_parquet(files, tmp_path):
    convert(files / "data/train-00000-of-00004.parquet", tmp_path / "a", part="0/2", shard_size="100KB")
    convert(files / "data/train-00000-of-00004.parquet", tmp_path / "b")
    for path in [*tmp_path.glob("b/*.mds"), tmp_path / "b/index.json"]:
        path.unlink()
    for name in "ab":
        with pytest.raises(sk.NotFoundError, match="no index.json"):
            sk.StreamingDataset(tmp_path / name)


def test_info_preview_and_plan(files):
    facts = json.loads(run("info", files, "--json"))["splits"]
    assert (facts["train"]["samples"], facts["train"]["shards"], facts["test"]["samples"]) == (COUNT, 40, 5)
    assert "Classes: 0 cat, 1 dog, 2 owl" in run("info", files)
    assert "data/train-00000-of-00004.parquet/7" in run("preview", files)
    download = json.loads(run("plan", files, "--json"))["first_download"]
    assert download == pytest.approx(size_of(files), rel=0.05)


ODD = {
    "empty lists in a struct": lambda n: {
        "objects": {"boxes": [[1.0] * 4] * (n % 3), "kinds": [1] * (n % 3)}
    },
    "a struct that is None at first": lambda n: {"about": {"a": n % 2} if n > 1 else None},
    "a file of Nones": lambda n: {"score": n if n < 4 else None, "note": "a" if n < 4 else None},
    "a missing photo": lambda n: {"image": {"bytes": picture(n), "path": None} if n != 7 else None},
    "dates": lambda n: {"day": datetime.date(2020, 1, 1 + n), "price": Decimal(n)},
    "dots": lambda n: {"a": [n, n], "a.b": [1] * n},
}


@pytest.mark.parametrize("case", ODD)
def test_odd_columns_batch_and_filter_as_an_uploads_do(tmp_path, case):
    for part in range(2):
        write(tmp_path / f"in/{part}.parquet", map(ODD[case], range(4 * part, 4 * part + 4)), 2)
    convert(tmp_path / "in", tmp_path / "out", shuffle=False)
    ours, uploaded = (sk.StreamingDataset(tmp_path / at) for at in ("in", "out"))
    assert plain(epoch(ours, pad=True)) == plain(epoch(uploaded, pad=True))
    catalog = uploaded.catalog()
    assert ours.catalog(catalog.column_names).to_pydict() == catalog.to_pydict()


def test_gaps_that_no_footer_shows(tmp_path):
    rows = [{"n": n, "text": "a", "about": {"a": n}} for n in range(7)] + [
        dict.fromkeys(["n", "text", "about"])
    ]
    bare, told = (write(tmp_path / f"{on}/a.parquet", rows, 2, write_statistics=on) for on in (False, True))
    assert epoch(sk.StreamingDataset(bare, columns=["text"]))[0]["text"] == ["a"] * 7 + [None]
    with pytest.raises(sk.DataError, match="'n' .* has gaps") as error:
        epoch(sk.StreamingDataset(bare, columns=["n"]))
    follow(error, tmp_path / "out")
    batches = epoch(sk.StreamingDataset(told), 4)
    assert [batch["about"] for batch in batches] == [
        {"a": [0, 1, 2, 3]},
        [{"a": 4}, {"a": 5}, {"a": 6}, None],
    ]


def test_other_columns_keep_the_kinds_and_bring_the_classes(files):
    dataset = sk.StreamingDataset(files, split="train", columns=["id"], kinds={"image": "photo:stored"})
    assert dataset.subset([5, 1]).with_options(columns=["label"]).classes == ["cat", "dog", "owl"]
