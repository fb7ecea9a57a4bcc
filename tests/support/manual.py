"""What a reader of the manual has at hand: the folders that its pages name, and the `streamkit` command."""

import json
import shlex
import sys
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageDraw

from streamkit import cli
from tests.support.uploads import put


def run_commands(script):
    """Run a block of `streamkit` commands in this process, which saves importing torch for each.

    A command must succeed, unless its line ends in `# stops`: then it must fail, and its error is its output.
    """
    for line in script.replace("\\\n", "").splitlines():
        sys.argv = shlex.split(line, comments=True)
        assert sys.argv[0] == "streamkit"
        try:
            cli.main()
        except SystemExit as end:
            assert bool(end.code) == line.endswith("# stops"), f"{line}: {end.code}"
            if end.code:
                print(end.code)


def pair(number):
    A, B = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(number))
    return {"A": A.clone(), "B": B.clone(), "label": number % 2, "key": str(number)}


def _flower(colour, number):
    x, y = np.random.default_rng(number).integers(0, 30, 2)
    photo = Image.new("RGB", (96, 72), "green")
    ImageDraw.Draw(photo).ellipse((x, y, x + 56, y + 42), colour)
    return photo


def _flowers(folder):
    for kind, (name, colour) in enumerate({"daisy": "white", "rose": "red", "tulip": "yellow"}.items()):
        (folder / name).mkdir()
        for number in range(100 * kind, 100 * kind + 100):
            _flower(colour, number).save(folder / name / f"IMG_{number:04}.jpg")


def _pairs(folder):
    for number in range(40):
        sample, split = pair(number), "train" if number < 32 else "val"
        for name, value in (("A_images", sample["A"]), ("B_images", sample["B"]), ("labels", number % 2)):
            torch.save(torch.as_tensor(value), folder / f"{split}_{name}_{number}.pt")


def _arrays(folder):
    for number in range(4):
        np.save(folder / f"x_{number:03}.npy", np.full((50, 8), number, np.float32))
        np.save(folder / f"y_{number:03}.npy", np.arange(50) % 3)


def _birds(folder):
    images = [{"id": number, "file_name": f"{number}.jpg"} for number in range(40)]
    for image in images:
        _flower("brown", image["id"]).save(folder / image["file_name"])
    boxes = [
        {"id": 3 * number + box, "image_id": number, "category_id": 1, "bbox": [number, 4, 20, 30]}
        for number in range(40)
        for box in range(number % 3)
    ]
    coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "bird"}]}
    (folder / "coco.json").write_text(json.dumps(coco))


def _embeddings(folder):
    for number in range(40):
        entry = {"entry_id": f"P{number}", "mean_representations": {12: torch.full((480,), number / 40)}}
        torch.save(entry, folder / f"P{number}.pt")


def _scores(folder):
    for number in range(40):
        (folder / str(number)).mkdir()
        Image.new("L", (128, 32), 255).save(folder / f"{number}/{number}.png")
        (folder / f"{number}/{number}.semantic").write_text("clef-G2 note-C4_quarter")


def _melodies(folder):
    for number in range(40):
        name, notes = f"piece{number // 4:02}-{number % 4 + 1}", 2 + number % 5
        (folder / name).mkdir()
        Image.new("L", (32 * notes, 32), 255).save(folder / name / f"{name}.png")
        clef = "clef-G2" if number % 8 else "clef-F4"
        (folder / name / f"{name}.semantic").write_text(clef + " note-C4_quarter" * notes)


def _streets(folder):
    for name, colour in {"day": "yellow", "night": "black"}.items():
        (folder / name).mkdir()
        for number in range(20):
            _flower(colour, number).save(folder / f"{name}/{number}.jpg")


def _signs(folder):
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for number in range(10):
        _flower("red", number).save(folder / f"images/{number}.jpg")
        if number < 8:
            (folder / f"labels/{number}.txt").write_text("0 0.5 0.5 0.2 0.2")


def _houses(folder):
    for number in range(20):
        _flower("grey", number).save(folder / f"{number}.jpg")
    rows = [f"{number}.jpg,{1 + number % 5},{('Leeds', 'York')[number % 2]}\n" for number in range(20)]
    (folder / "labels.csv").write_text("photo,rooms,town\n" + "".join(rows))


def _voc(folder):
    corners = "<xmin>10</xmin><ymin>4</ymin><xmax>30</xmax><ymax>34</ymax>"
    bird = f"<object><name>bird</name><difficult>0</difficult><bndbox>{corners}</bndbox></object>"
    for name, numbers in {"train": range(8), "val": range(8, 10), "trainval": range(10)}.items():
        put(folder, {f"ImageSets/Main/{name}.txt": "\n".join(map(str, numbers))})
    for name in ("JPEGImages", "SegmentationClass"):
        (folder / name).mkdir()
    for number in range(10):
        put(folder, {f"Annotations/{number}.xml": f"<annotation>{bird}</annotation>"})
        _flower("brown", number).save(folder / f"JPEGImages/{number}.jpg")
        Image.new("P", (96, 72), 1).save(folder / f"SegmentationClass/{number}.png")


def _yolo(folder):
    put(folder, {"data.yaml": "train: images/train\nval: images/val\nnames: [bird, nest]"})
    for number in range(10):
        name = f"{'train' if number < 8 else 'val'}/{number}"
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        _flower("brown", number).save(folder / f"images/{name}.jpg")
        put(folder, {} if number == 7 else {f"labels/{name}.txt": "0 0.5 0.5 0.2 0.2"})


def _words(folder):
    for number in range(10):
        path = folder / ("no" if number < 5 else "yes") / f"{number}.wav"
        path.parent.mkdir(exist_ok=True)
        with wave.open(str(path), "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes((np.sin(np.arange(8000 + 800 * number) / 9) * 9000).astype("<i2").tobytes())


def _poems(folder):
    for name, count in {
        "train-00000-of-00002": 200,
        "train-00001-of-00002": 200,
        "test-00000-of-00001": 50,
    }.items():
        rows = [
            {"text": f"Line {n}", "tokens": [n] * (n % 4), "poet": {"born": 1800 + n}} for n in range(count)
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")


FOLDERS = {
    "my-poems": _poems,
    "my-flowers": _flowers,
    "my-pairs": _pairs,
    "my-arrays": _arrays,
    "my-birds": _birds,
    "my-embeddings": _embeddings,
    "my-scores": _scores,
    "my-melodies": _melodies,
    "my-streets": _streets,
    "my-signs": _signs,
    "my-houses": _houses,
    "my-voc": _voc,
    "my-yolo": _yolo,
    "my-words": _words,
}


def make_folders(home, code):
    """Make in `home` the folders that `code` names."""
    for name, make in FOLDERS.items():
        if name in code:
            (home / name).mkdir()
            make(home / name)
