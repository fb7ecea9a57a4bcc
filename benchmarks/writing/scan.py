"""The memory and time that `upload` takes to scan and plan a folder of very many files.

    python -m benchmarks.writing.scan [--files 1000000 3000000 9000000] [--folder DIR]

The folder is real and has the Pairs layout; its names are hard links to a few small `.pt` files, so it takes
little disk. Each size gets `streamkit upload --dry-run` in a new process, which lists the folder, finds the
layout, pairs the files, infers the columns and plans every shard. The limit is 2GB for 9 million files.
Memory is measured there rather than extended from smaller sizes, where importing torch sets the peak.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

FULL_SIZE, LIMIT_MB = 9_000_000, 2048
_LINKS_PER_FILE = 20_000  # file systems limit them


def extend(folder: Path, start: int, stop: int) -> None:
    for index in range(start, stop):
        original = folder.parent / f"{index // _LINKS_PER_FILE}.pt"
        if index % _LINKS_PER_FILE == 0:
            original.write_bytes((folder.parent / "tensor.pt").read_bytes())
        for name in ("A_images", "B_images", "labels"):
            os.link(original, f"{folder}/train_{name}_{index}.pt")


def measure(folder: Path, samples: int) -> tuple[float, float]:
    """CPU seconds and peak MB. The sizes come in rising order, so the children's peak is the last one's."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "streamkit", "upload", folder, folder.parent / "out", "--dry-run"]
    result = subprocess.run(command, capture_output=True, text=True)
    if f"train: {samples:,} samples" not in result.stdout:
        sys.exit(f"The scan failed:\n{result.stdout}{result.stderr[-2000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, after.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, nargs="+", default=[1_000_000, 3_000_000, FULL_SIZE])
    parser.add_argument("--folder", type=Path, help="where to put the files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        folder, made = Path(root, "pairs"), 0
        folder.mkdir()
        # In another process, since a child's peak memory starts from its parent's.
        save = "import sys, torch; torch.save(torch.zeros(4), sys.argv[1])"
        subprocess.run([sys.executable, "-c", save, Path(root, "tensor.pt")], check=True)
        for files in sorted(set(args.files)):
            extend(folder, made, made := files // 3)
            seconds, peak = measure(folder, made)
            print(f"{files:>10,} files  {seconds:6.1f} CPU s  {peak:6.0f} MB at the peak, torch included")
    sys.exit(peak >= LIMIT_MB)


if __name__ == "__main__":
    main()
