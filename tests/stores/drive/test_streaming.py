"""Training from Drive, and from mirrors when one of them fails."""

import math

import pytest
import torch

import streamkit as sk
from streamkit.mds.index import read_index
from streamkit.stores import open_store
from tests.support import servers
from tests.support.drive import faults

ON_DRIVE = "gdrive://MyDrive/data"
SAMPLES = 1200


def write(out, options, mirrors=(), start=0):
    """A dataset of about 60 shards. Returns their names."""
    with sk.MDSWriter(out, mirrors=mirrors, size_limit="22KB", storage_options=options) as writer:
        for number in range(start, start + SAMPLES):
            writer.write({"id": number, "x": torch.full((256,), float(number))})
    return [shard.stored.name for shard in read_index(open_store(out, options)).shards]


def epoch(remote, options, cache, workers=0, midway=lambda: None, **arguments):
    """The ids of one epoch, in order. The cache is too small to fetch far ahead."""
    arguments = {"shuffle": True, "shuffle_window": 4, "cache_limit": "300KB"} | arguments
    dataset = sk.StreamingDataset(remote=remote, local=cache, storage_options=options, **arguments)
    ids = []
    for step, batch in enumerate(sk.StreamingDataLoader(dataset, batch_size=20, num_workers=workers)):
        assert torch.equal(batch["x"], batch["id"].float()[:, None].expand(-1, 256))
        ids += batch["id"].tolist()
        if step == 10:
            midway()
    assert sorted(ids) == list(range(SAMPLES))
    return ids


def unchanged(sample):
    return sample


@pytest.mark.colab
@pytest.mark.parametrize("transform", [None, unchanged])
def test_an_epoch_with_3_workers_costs_about_a_request_per_shard(drive, tmp_path, transform):
    shards = write(ON_DRIVE, drive.options)
    drive.log.clear()
    epoch(ON_DRIVE, drive.options, tmp_path / "cache", 3, transform=transform, cache_limit=None)
    print(f"{drive.count()} requests for {len(shards)} shards")
    assert len(shards) >= 50
    assert drive.count() <= 1.1 * len(shards) + 20


def test_a_small_cache_costs_no_more_requests(drive, tmp_path):
    shards = write(ON_DRIVE, drive.options)
    drive.log.clear()
    epoch(ON_DRIVE, drive.options, tmp_path / "cache", 3, transform=unchanged)
    print(f"{drive.count()} requests for {len(shards)} shards")
    assert drive.count() <= 1.1 * len(shards) + 20


@pytest.mark.colab
@pytest.mark.parametrize("workers", [0, 2])
def test_the_bucket_dies_mid_epoch_and_drive_finishes_in_the_same_order(drive, tmp_path, workers):
    with servers.gcs_server() as gcs:
        options, bucket = {"gs": gcs.options, "gdrive": drive.options}, gcs.new_url()
        shards = write(bucket, options, mirrors=ON_DRIVE)
        expected = epoch(bucket, options, tmp_path / "first")
        before = []

        def kill():
            before.append(drive.downloads().total())
            gcs.process.kill()

        drive.log.clear()
        found = epoch([bucket, ON_DRIVE], options, tmp_path / "second", workers, kill, transform=unchanged)
    assert found == expected
    assert before == [1]  # only the index, to check the mirror
    assert len(shards) / 2 < drive.downloads().total() < len(shards)


@pytest.fixture
def mirrored(drive, gcs, tmp_path):
    """A dataset on Drive and in a bucket: its mirrors, options, shards, and the order of an epoch."""
    options, remotes = {"gs": gcs.options, "gdrive": drive.options}, [ON_DRIVE, gcs.new_url()]
    shards = write(remotes[0], options, mirrors=remotes[1:])
    return remotes, options, shards, epoch(remotes[1], options, tmp_path / "first")


@pytest.mark.parametrize("fault", [faults.hang_up, faults.refuse(403, "downloadQuotaExceeded")])
def test_drive_fails_mid_epoch_and_the_bucket_finishes(drive, tmp_path, mirrored, caplog, fault):
    remotes, options, shards, expected = mirrored
    rule = drive.inject(fault, "download", after=20, times=math.inf)
    assert epoch(remotes, options, tmp_path / "second") == expected
    assert 0 < rule.struck < len(shards) / 3  # Drive is not asked again for every shard
    assert f"Used the mirror {remotes[1]}" in caplog.text


@pytest.mark.parametrize("harm", ["flipped", "cut", "deleted"])
def test_only_a_bad_shard_comes_from_the_mirror(drive, tmp_path, mirrored, caplog, harm):
    remotes, options, shards, expected = mirrored
    file = dict(drive.files.walk("MyDrive/data"))[shards[7]]
    if harm == "deleted":
        drive.files.remove(file)
    else:
        file.data = file.data[:-1] + (b"" if harm == "cut" else bytes([file.data[-1] ^ 1]))
    drive.log.clear()
    assert epoch(remotes, options, tmp_path / "second") == expected
    assert shards[7] in caplog.text
    assert len(drive.downloads().keys() - {file.id}) == len(shards)  # the other shards, and the index
    with pytest.raises(sk.StreamkitError, match=shards[7]):
        epoch(ON_DRIVE, options | {"retries": 0}, tmp_path / "third")


def test_a_mirror_serves_from_the_start_and_both_failing_names_both(drive, tmp_path, mirrored):
    remotes, options, shards, expected = mirrored
    drive.inject(faults.refuse(403, "dailyLimitExceeded"), times=math.inf)
    assert epoch(remotes, options, tmp_path / "second") == expected
    open_store(remotes[1], options).delete(shards[7])
    with pytest.raises(sk.StoreError, match="Every mirror failed") as caught:
        epoch(remotes, options, tmp_path / "third")
    assert "dailyLimitExceeded" in str(caught.value)
    assert f"{remotes[1]}/{shards[7]}" in str(caught.value)


def test_different_datasets_are_not_taken_for_mirrors(drive, tmp_path):
    write(ON_DRIVE, drive.options)
    write(tmp_path / "other", {}, start=1)
    with pytest.raises(sk.ConfigError, match="do not hold the same dataset"):
        epoch([ON_DRIVE, tmp_path / "other"], drive.options, tmp_path / "cache")


@pytest.mark.filterwarnings("ignore:.*mounted Google Drive")
@pytest.mark.parametrize("argument", ["remote", "local"])
def test_a_dataset_under_a_mount_is_read_through_the_cache(tmp_path, default_cache, argument):
    folder = tmp_path / "drive" / "MyDrive" / "data"
    shards = write(tmp_path / "written", {})
    folder.parent.mkdir(parents=True)
    (tmp_path / "written").rename(folder)
    dataset = sk.StreamingDataset(**{argument: folder})
    assert [sample["id"] for sample in dataset] == list(range(SAMPLES))
    for name in shards:
        (folder / name).unlink()
    assert [sample["id"] for sample in dataset] == list(range(SAMPLES))
    assert any(default_cache.iterdir())
