"""Real Drive and GCS, for whoever has credentials. docs/stores.md says how to run it."""

import json
import os
import subprocess
import sys
import uuid

import pytest

DRIVE, BUCKET = os.environ.get("STREAMKIT_TEST_DRIVE"), os.environ.get("STREAMKIT_TEST_GCS")

# A program of its own, since the test process can reach only loopback.
ROUND_TRIP = """
import json, os, sys
import streamkit as sk
from streamkit.stores import open_store

options = json.loads(sys.argv[4])
drive, bucket = (open_store(url, options).child(sys.argv[3]) for url in sys.argv[1:3])
try:
    files = {f"{number:02}": os.urandom(300_000) for number in range(12)}
    for key, data in files.items():
        drive.write(f"source/{key}.bin", b"replaced")
        drive.write(f"source/{key}.bin", data)
    places = [bucket.child("dataset").url, drive.child("dataset").url]
    sk.convert(
        drive.child("source").url, places[0], mirrors=places[1:], shard_size="1MB", workers=2,
        storage_options=options,
    )
    for number, place in enumerate(places):
        cache = os.path.join(os.environ["STREAMKIT_CACHE"], str(number))
        dataset = sk.StreamingDataset(remote=place, local=cache, shuffle=True, storage_options=options)
        loader = sk.StreamingDataLoader(dataset, batch_size=4, num_workers=2)
        found = {key: data for batch in loader for key, data in zip(batch["key"], batch["data"])}
        assert found == files, place
finally:
    for store in (drive, bucket):
        for entry in list(store.entries()):
            store.delete(entry.name)
print("exact")
"""


def round_trip(drive, bucket, options):
    name = f"streamkit-test-{uuid.uuid4().hex[:8]}"
    command = [sys.executable, "-c", ROUND_TRIP, drive, bucket, name, json.dumps(options)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1]


@pytest.mark.timeout(900)
@pytest.mark.skipif(not (DRIVE and BUCKET), reason="set STREAMKIT_TEST_DRIVE and STREAMKIT_TEST_GCS")
def test_a_round_trip_through_the_real_services(monkeypatch):
    monkeypatch.delenv("NO_GCE_CHECK")  # Colab's sign-in is found through the metadata server
    assert round_trip(DRIVE, BUCKET, {}) == "exact"


def test_the_same_round_trip_through_the_emulators(drive, gcs, tmp_path):
    options = {"gs": gcs.options, "gdrive": drive.options_with_key_file(tmp_path)}
    assert round_trip("gdrive://MyDrive", gcs.new_url(), options) == "exact"
    assert not any(file.has_content for _, file in drive.files.walk())
