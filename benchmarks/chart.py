"""The README's chart: streamkit's speed in each case that was run, beside the best of the others."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.common.cases import CASES

_NAMES = {
    "litdata": "litdata",
    "mosaic": "mosaicml-streaming",
    "webdataset": "WebDataset",
    "pt": "a .pt file per sample",
    "ram": "a DataLoader with its data in RAM",
}


def draw(speeds: Path, out: Path) -> None:
    saved = json.loads(speeds.read_text())
    labels = [label for label in CASES if label in saved]
    figure = Figure((8.5, 0.8 + 0.5 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for row, label in enumerate(labels):
        ours = saved[label].pop("streamkit")
        ((rival, theirs),) = saved[label].items()
        our_bar = axes.barh(row - 0.2, ours / theirs, 0.38, color="#d1495b")
        their_bar = axes.barh(row + 0.2, 1, 0.38, color="#8d96a3")
        axes.bar_label(our_bar, [f"{ours / theirs:.1f}x: streamkit, {ours:,.0f}"], padding=3, size=9)
        axes.bar_label(their_bar, [f"{_NAMES[rival]}, {theirs:,.0f}"], padding=3, size=9, color="#555")
    axes.set_yticks(range(len(labels)), [label.replace(" (", "\n(") for label in labels])
    axes.invert_yaxis()
    axes.set_xlabel("samples a second, with the best of the other loaders as 1")
    axes.margins(x=0.3, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, dpi=110)
