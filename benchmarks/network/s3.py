"""A cold epoch from a real S3 server with no limit, beside `rclone copy`, which only downloads.

It needs `weed` and `rclone` on the PATH, and the tests' environment, since s3fs and the peers want different
versions of botocore. The server runs on the same cores, but its CPU time is not counted. It takes no
baseline, since the tests' servers import this checkout.
"""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.common.apart import alternating
from benchmarks.common.checks import check_batch
from benchmarks.common.contenders import Job
from benchmarks.common.data import PAIRS, prepared
from benchmarks.common.options import Options
from benchmarks.common.report import Result
from benchmarks.network.waiting import cold, size_of
from tests.support.programs import seaweed_server
from tests.support.servers import BUCKET, Bucket

SHARE = 0.7  # of rclone's speed


class Cost(NamedTuple):
    """What a download took, in seconds."""

    wall: float
    cpu: float


def rclone(bucket: Bucket, source: object, dest: object) -> Cost:
    options = bucket.options
    settings = {"PROVIDER": "SeaweedFS", "ENDPOINT": options["endpoint_url"], "NO_CHECK_BUCKET": "true"}
    settings |= {"ACCESS_KEY_ID": options["key"], "SECRET_ACCESS_KEY": options["secret"]}
    environment = {"PATH": os.environ["PATH"]} | {
        f"RCLONE_S3_{name}": value for name, value in settings.items()
    }
    # At its fastest: its MD5 of each file would cost more than the download.
    command = ["rclone", "copy", f"--config={os.devnull}", "--transfers=16", "--ignore-checksum"]
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*command, str(source), str(dest)], env=environment, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(
        time.perf_counter() - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    )


def epoch(job: Job, bucket: Bucket) -> Cost:
    sk = job.options.streamkit(job.name)
    url, settings = f"{bucket.root}/pairs", {"local": job.cache, "storage_options": bucket.options}
    sk.StreamingDataset(url, **settings)  # builds the S3 client, which a process does once
    began, cpu = time.perf_counter(), time.process_time()
    count = 0
    for batch in sk.StreamingDataLoader(
        sk.StreamingDataset(url, shuffle=True, **settings), job.data.batch_size
    ):
        count += len(batch["number"])
    cost = Cost(time.perf_counter() - began, time.process_time() - cpu)
    assert count == job.data.count
    check_batch(job, batch)
    return cost


def measure(job: Job, bucket: Bucket, name: str) -> Cost:
    if name == "rclone":
        return cold(lambda _: rclone(bucket, f":s3:{BUCKET}/pairs", job.cache), job)
    if name == "warm":  # what reading the batches costs by itself
        return cold(lambda _: [epoch(job, bucket) for _ in range(2)][1], job)
    return cold(epoch, job, bucket)


def run(options: Options) -> Iterator[Result]:
    if not (shutil.which("weed") and shutil.which("rclone")):
        sys.exit(
            "This measure needs SeaweedFS's `weed` and `rclone` on the PATH. To install them:\n"
            "    micromamba create -y -p ~/s3-bench -c conda-forge seaweedfs rclone\n"
            "    export PATH=$PATH:~/s3-bench/bin"
        )
    job = Job(options, "streamkit", prepared(options, PAIRS, ["streamkit"]))
    with seaweed_server() as bucket:
        rclone(bucket, job.folder, f":s3:{BUCKET}/pairs")
        os.sync()
        runs = alternating(
            lambda name: measure(job, bucket, name), ["streamkit", "rclone", "warm"], options.runs
        )
    gigabytes = size_of(job) / 1e9
    speed = {name: gigabytes / statistics.median(cost.wall for cost in costs) for name, costs in runs.items()}
    cpu = {name: statistics.median(cost.cpu for cost in costs) / gigabytes for name, costs in runs.items()}
    detail = "; ".join(f"{name} {speed[name]:.2f} GB/s, {cpu[name]:.2f} s of CPU per GB" for name in runs)
    share = speed["streamkit"] / speed["rclone"]
    yield Result(
        "cold epoch from S3", f"{share:.0%} of rclone's speed", f"{SHARE:.0%}", share >= SHARE, detail
    )
