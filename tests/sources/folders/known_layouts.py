"""Lists of file names that are built from known samples."""

import random
import re
from typing import NamedTuple

from streamkit.sources.folders.patterns import MISSING

SPLITS = [[""], [""], ["train"], ["train", "val"], ["train", "val", "test"], ["Training", "Testing"]]
IDS = [
    "{n}",
    "{n:04}",
    "photo{n}",
    "IMG_{n:04}",
    "{word}",
    "{word}_{n:06}_000019",
    "t{n}_{m}",
    "{n:x}f{m}e{n}",
]
COLUMNS = [
    ["images", "masks"],
    ["img", "label", "depth"],
    ["input", "target"],
    ["A", "B"],
    ["left", "right"],
    ["frames", "annot"],
    ["leftImg8bit", "gtFine"],
    ["hazy", "clear"],
]
EXTENSIONS = [["png", "png", "png"], ["jpg", "png", "png"], ["jpg", "txt", "npy"], ["pt", "pt", "pt"]]
CLASSES = [["cat", "dog"], ["ant", "bee", "cow"], ["0", "1", "2"], ["n0144", "n0151"], list("pqrstuv")]
# For the first column, and for the others. {s} is a split with its separator.
PARTNERS = [
    ("{s}{c}/{id}",) * 2,
    ("{c}/{s}{id}",) * 2,
    ("{c}/{s}{scene}/{id}",) * 2,
    ("{s}{scene}/{c}/{id}",) * 2,
    ("{s}{id}_{c}",) * 2,
    ("{s}{c}_{id}",) * 2,
    ("{s}{id}/{c}",) * 2,
    ("{s}{id}", "{s}{id}_{c}"),
    ("{s}{c}/{id}", "{s}{c}/{id}_{c}"),
    ("{c}/{s}{scene}/{id}", "{c}/{s}{scene}/{id}_{c}"),
    ("{split}/{id}", "{split}_{c}/{id}"),
    ("{split}/{id}", "{split}{c}/{id}"),
    ("{c}_{split}/{id}",) * 2,
]
SINGLES = ["{s}{id}", "{s}{label}/{id}", "{s}{label}/{label}_{id}", "{label}/{s}{id}"]


class Sample(NamedTuple):
    split: str
    label: str | None
    files: frozenset


def known_layout(seed):
    """The names of a source, and its samples, of which there are 1 to 50."""
    rng = random.Random(seed)
    splits, wrapper, form = rng.choice(SPLITS), rng.choice(["", "data/"]), rng.choice(IDS)
    kinds, count = rng.choice(EXTENSIONS), rng.choice([rng.randint(1, 6), rng.randint(1, 50)])
    columns, forms, labels = rng.choice(COLUMNS), rng.choice(PARTNERS), [None]
    if rng.random() < 0.3:
        columns, forms = [""], [rng.choice(SINGLES)]
        labels = rng.choice(CLASSES) if "{label}" in forms[0] else labels
    if "{split}" in forms[0] and splits == [""]:
        splits = ["train", "val"]
    if len(splits) == 1 and forms[0].startswith(("{label}", "{c}")):
        splits = ["train", "val"] if splits[0] else splits
    # Nothing in the names of one sample, or of numbered folders with a file each, shows what their id is.
    if labels[0] == "n0144" or columns[0] in ("hazy", "A", "left") or "{id}/" in forms[0]:
        count = max(count, 2 * len(labels) * len(splits))
    groups = [(split, label) for split in splits for label in labels]
    restart, lacking = rng.random() < 0.4, rng.choice([0, 0, 0.2])
    samples = []
    for number in range(max(count, len(groups))):
        place, (split, label) = number // len(groups), groups[number % len(groups)]
        n = place if restart else number
        word = "".join(random.Random(number).choices("bcdfghjkmnpqrsvwz", k=6))
        words = {
            "id": form.format(n=n + 1, m=n % 7, word=word),
            "scene": ("north", "south", "east")[place % 3],
        }
        words |= {"s": split and f"{split}/", "split": split, "label": label}
        files = {
            f"{wrapper}{forms[min(at, 1)].format(c=column, **words)}.{kinds[at]}"
            for at, column in enumerate(columns)
            if not at or (split != "test" and (place < 3 or rng.random() >= lacking))
        }
        samples.append(Sample(split, label, frozenset(files)))
    strays = rng.choice([[], ["README.md"], ["notes.docx"] if len(samples) > 9 else []])
    return sorted(name for sample in samples for name in sample.files) + strays, set(samples)


def samples_of(layout, names):
    """What a layout makes of the names, with the samples that lack a file."""
    return {
        Sample(name, key.partition("/")[0] if split.labelled else None, frozenset(files))
        for name, split in layout.splits.items()
        for key, row in zip(split.keys, split.files.tolist(), strict=True)
        if (files := [names[number] for number in row if number != MISSING])
    }


def same_samples(found, known):
    """A source that is all one split may or may not land in a folder of that name."""
    if len({sample.split for sample in known}) == 1 == len({sample.split for sample in found}):
        return {sample[1:] for sample in found} == {sample[1:] for sample in known}
    return found == known


UNRELATED = ["LICENSE", "about.txt", "stats.json", "split.py", "export.log", "summary.csv", "paper.docx"]


def strewn(names, seed):
    """The names, with a few unrelated files at the top and in any of their folders."""
    rng = random.Random(seed)
    folders = sorted({name[: slash.end()] for name in names for slash in re.finditer("/", name)})
    return sorted(
        names + [rng.choice(["", rng.choice(folders or [""])]) + one for one in rng.sample(UNRELATED, 4)]
    )
