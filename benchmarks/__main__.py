"""Runs streamkit beside mosaicml-streaming, litdata, WebDataset and plain DataLoaders, on Linux.

All of it takes well over an hour on 2 cores, 25 GB of disk and 16 GB of RAM, on an otherwise idle machine.
It exits with 1 if a target is missed.
"""

import argparse
import importlib
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.common.options import Options

MEASURES = (
    "speed",
    "recipes",
    "waiting",
    "connections",
    "egress",
    "batching",
    "memory",
    "large_index",
    "views",
    "conversion",
    "parquet",
    "parquet_in_place",
    "catalog",
    "changes",
    "scan",
)
#: These run in the tests' environments, through targets of their own in the Makefile.
ELSEWHERE = ("s3", "tfrecords", "parquet_epoch", "tokenising")


def main() -> None:
    args = _arguments()
    with tempfile.TemporaryDirectory() as scratch:
        root = (args.folder or Path(scratch)).absolute()
        baseline = args.baseline and args.baseline.resolve()
        options = Options(
            root, args.runs, args.peers, baseline, tuple(args.case), tuple(args.workers), args.scale
        )
        _keep_to_this_machine(root)
        if args.peers:  # once, since every measurement is forked from here
            for module in ("litdata", "streaming", "webdataset"):
                importlib.import_module(module)
        met = [_run(name, options) for name in args.measures or MEASURES]
        if args.chart:
            importlib.import_module("benchmarks.chart").draw(root / "speed.json", args.chart)
    sys.exit(not all(met))


def _arguments() -> argparse.Namespace:
    cores = os.cpu_count() or 1
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "measures",
        nargs="*",
        help=f"some of {', '.join(MEASURES)}; by default all. Or one of {', '.join(ELSEWHERE)}",
    )
    add("--baseline", type=Path, help="another checkout of streamkit, to run as one more contender")
    add("--no-peers", dest="peers", action="store_false", help="leave the other loaders out")
    add("--runs", type=int, default=3, help="alternating runs behind each median")
    add("--case", nargs="+", default=[""], help="only the speed cases whose name has one of these texts")
    add("--workers", type=int, nargs="+", default=[0, cores, 2 * cores], help="the numbers that speed tries")
    add("--scale", type=float, default=1, help="a share of the usual data and time, for a rough, short run")
    add("--folder", type=Path, help="where to make the data, and keep it for the next time")
    add("--chart", type=Path, help="draw the speeds in this file")
    args = parser.parse_args()
    if unknown := set(args.measures) - {*MEASURES, *ELSEWHERE}:
        parser.error(f"there is no measure {unknown.pop()!r}")
    if args.baseline and not (args.baseline / "streamkit/__init__.py").exists():
        parser.error(f"{args.baseline} is not a checkout of streamkit")
    return args


def _keep_to_this_machine(root: Path) -> None:
    os.environ.update(
        LITDATA_DISABLE_VERSION_CHECK="1",
        DATA_OPTIMIZER_CACHE_FOLDER=str(root / "litdata-chunks"),
        DATA_OPTIMIZER_DATA_CACHE_FOLDER=str(root / "litdata-data"),
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_PROXY="127.0.0.1",
        no_proxy="127.0.0.1",
    )
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def _run(name: str, options: Options) -> bool:
    if name == "scan":  # a child's peak memory starts from its parent's, so it needs a small parent
        return not subprocess.run([sys.executable, "-m", "benchmarks.writing.scan"]).returncode
    (file,) = Path(__file__).parent.glob(f"*/{name}.py")
    met = True
    for result in importlib.import_module(f"benchmarks.{file.parent.name}.{name}").run(options):
        print(result, flush=True)
        met &= result.met
    return met


main()
