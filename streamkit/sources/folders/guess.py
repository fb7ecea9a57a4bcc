"""The layout of a list of names, when it can be understood in only one way."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from streamkit.sources.files.names import extension, mark_splits, split_in, stem_of
from streamkit.sources.folders.columns import differ_in_words, flags, is_role, one_column
from streamkit.sources.folders.overlooked import (
    ask_about_merged_splits,
    ask_about_unpaired_parts,
    with_rare_partners,
)
from streamkit.sources.folders.partners import MOST_COLUMNS, Pairing, Verdict, find_partners
from streamkit.sources.folders.patterns import MISSING, Layout, compile_pattern, group_files
from streamkit.sources.folders.repeats import with_repeats_as_samples
from streamkit.sources.folders.rules import WHOLE_NAME
from streamkit.sources.folders.survey import CutName, Survey, nearly_all
from streamkit.sources.question import Question

_NO_CLASS = ("unknown", "unlabeled", "unlabelled")
#: A split may follow the class or the key: `cat/train/1.jpg`, `cat_train/1.jpg`, `1_train.jpg`.
_LATE_SPLITS = [f"{{label}}{c}{{split}}/{{key}}" for c in "/_-"] + [f"{{key}}{c}{{split}}" for c in "_-."]


def guess_layout(
    names: Sequence[str],
    place: str = "the source",
    in_shards: bool = False,
    rows: bool = False,
    look_like_parts: Callable[[dict[str, list[int]]], bool] = lambda files: False,
) -> Layout:
    """Files that have the same ids are partners; otherwise each file is a sample. Raises a `Question`.

    Args:
        names: The files' paths, with "/" between folders.
        place: Where they are, for messages.
        in_shards: Whether the top folders stand for numbered archives, and so mean nothing.
        rows: Whether each file holds many samples, so that even one of each column is a source.
        look_like_parts: Whether the contents of some files, by column, show that they belong together.

    Example:
        >>> guess_layout(["images/1.jpg", "images/2.jpg", "masks/1.png", "masks/2.png"]).patterns
        {'images': 'images/{key}.{image}', 'masks': 'masks/{key}.{image}'}
    """
    survey = Survey(names, place, in_shards)
    pairing = find_partners(survey, rows)
    if pairing and not _are_surely_parts(pairing, rows, look_like_parts):
        _ask_about_parts(survey, pairing)
        pairing = None
    layout = with_rare_partners(pairing.survey if pairing else survey, pairing)
    layout = layout or (pairing.layout if pairing else single_files(survey))
    fewer = None if rows else with_repeats_as_samples(names, layout)
    if fewer:
        raise Question(
            f"In {place}, the files with one id come in like sets ({', '.join(layout.patterns)}).",
            {"For a sample per set": fewer.flags, "For one sample with them all": layout.flags},
        )
    if len(layout.patterns) == 1:
        ask_about_unpaired_parts(survey, layout)
    for split in layout.splits.values():
        if len(layout.patterns) > 1 and split.has_column.sum() == 1:  # it may name its parts in another way
            own = [names[number] for number in split.files[split.files != MISSING].tolist()]
            ask_about_unpaired_parts(Survey(own, place, in_shards), layout)
    ask_about_merged_splits(survey, layout)
    return layout


def _are_surely_parts(pairing: Pairing, rows: bool, look_like_parts: Callable[..., bool]) -> bool:
    if pairing.verdict(rows) is not Verdict.PARTS:
        return False
    return rows or not pairing.may_be_classes or look_like_parts(pairing.examples)


def _ask_about_parts(survey: Survey, pairing: Pairing) -> None:
    """Ask whether paired files are parts of one sample, unless they are copies within class folders."""
    readings = {"For parts": pairing.layout.flags}
    fewer = with_repeats_as_samples(survey.names, pairing.layout)
    if fewer:
        readings[f"For the parts {', '.join(fewer.patterns)}"] = fewer.flags
    with suppress(Question):
        alone = single_files(survey)
        if alone.labelled and pairing.is_within_classes:
            return
        readings["For classes" if alone.labelled else "For separate samples"] = flags(alone.patterns)
    if pairing.as_classes:
        readings["For classes"] = flags(one_column(pairing.as_classes))
    raise Question(
        f"In {survey.place}, {', '.join(pairing.columns)} have files with the same names, so they may be "
        f"parts of one sample, or {'classes' if 'For classes' in readings else 'separate samples'}.",
        readings,
    )


def single_files(survey: Survey) -> Layout:
    """The layout in which each file is a sample: with a folder per class, or without."""
    patterns = list(survey.patterns(WHOLE_NAME))
    if len(patterns) != 1:
        kinds = [kind for kind, _ in Counter(map(extension, survey.sample)).most_common(4)]
        examples = ", ".join(min(name for name in survey.sample if extension(name) == kind) for kind in kinds)
        raise Question(
            f"Cannot tell how the files in {survey.place} make up samples; they have names such as "
            f"{examples}. Give a pattern for each column, as in --column image='images/{{key}}.jpg'; or "
            "name the file that lists them with --table or --coco."
        )
    cuts = [cut for cut in survey.cuts if patterns[0].endswith(WHOLE_NAME.pattern(cut.rest) or "")]
    pattern = _with_late_split(survey, patterns[0], cuts)
    if "{label}" not in pattern and _has_classes(survey, pattern, cuts):
        pattern = pattern.replace("{key}", "{label}/{key}")
    if pattern.startswith(survey.wrapper + "{key}") and survey.wrapper.startswith(survey.outer):
        pattern = survey.outer + pattern.removeprefix(survey.wrapper)
    layout = group_files(survey.names, one_column(pattern))
    if layout.clashes and pattern.endswith("{image}"):  # 1.jpg and 1.png, which only whole names tell apart
        first, second = sorted(survey.names[number] for number in layout.clashes[0])
        raise Question(
            f"{first} and {second} in {survey.place} would have the same key, unless one is renamed.",
            {"To keep extensions in the keys": flags({"image": pattern.removesuffix(".{image}")})},
        )
    layout.description = "a folder per class" if layout.labelled else "a file per sample"
    layout.tentative = True
    return layout


def _with_late_split(survey: Survey, pattern: str, cuts: list[CutName]) -> str:
    """`pattern` with `{split}` after the class or the key, if that is where the names have their splits."""
    splits = [] if "{split}" in pattern else [split_in(cut.rest, survey.split_word) for cut in cuts]
    if len(set(splits) - {""}) < 2 or not nearly_all(sum(map(bool, splits)), len(cuts)):
        return pattern
    for trial in (pattern.replace("{key}", form) for form in _LATE_SPLITS):
        matches = map(compile_pattern(trial).fullmatch, (cut.name for cut in cuts))
        if all(match and match["split"].lower() == one for match, one in zip(matches, splits, strict=True)):
            return trial
    return pattern


def _has_classes(survey: Survey, pattern: str, cuts: list[CutName]) -> bool:
    """Whether the top folders are classes. Raises a `Question` if they may be something else."""
    by_split: dict[str, Counter[str]] = defaultdict(Counter)
    for cut in cuts:
        by_split[cut.split][cut.rest.partition("/")[0] if "/" in cut.rest else ""] += 1
    by_split = {split: tops for split, tops in by_split.items() if any(tops)}  # a test split is often flat
    folders = sum(by_split.values(), Counter[str]())
    total, loose = folders.total(), folders.pop("", 0)
    if survey.in_shards or 2 * loose >= total or len(folders) < 2:
        return False
    signs = _signs_of_samples(cuts) if len(folders) == total else 0
    if signs == 2:
        return False
    as_classes = flags(one_column(pattern.replace("{key}", "{label}/{key}")))
    as_samples = flags(one_column(pattern))
    for level in (set(folders), {cut.rest.split("/")[-2] for cut in cuts if "/" in cut.rest}):
        if len(level) > 1 and all(map(is_role, level)):
            raise Question(
                f"The folders {', '.join(sorted(level))} in {survey.place} sound like parts of a sample, but "
                "their files' names do not pair up. Give a pattern each, as in "
                "--column mask='masks/m_{key}.png'.",
                {"For classes": as_classes},
            )
    if signs or 20 * loose >= total:
        aim = "For classes, without the files outside them," if loose else "For classes"
        raise Question(
            f"The folders in {survey.place}, such as {min(folders)}, may be classes, or only hold the files.",
            {aim: as_classes, "For no classes": as_samples},
        )
    if cuts[0].head[-1:] not in ("", "/") and all(map(str.isdigit, folders)):
        raise Question(
            f"The numbered folders in {survey.place} may be classes, or only pieces of their splits.",
            {"For classes": as_classes, "For pieces": as_samples},
        )
    for split, tops in sorted(by_split.items()):
        top, count = tops.most_common(1)[0]
        alone = len(tops) == 1 and count == folders[top]
        if alone and (is_role(top) or top.lower() in _NO_CLASS or mark_splits(top) == "{split}"):
            raise Question(
                f"In {survey.place}, the split {split} has only the folder {top}, which no other split has. "
                "If it is no class, move its files up a level.",
                {"If it is one,": as_classes},
            )
    return True


def _signs_of_samples(cuts: list[CutName]) -> int:
    """For folders that each hold one file: how many of two signs say that they are samples, not classes."""
    pairs = [(cut.rest.partition("/")[0], stem_of(cut.rest)) for cut in cuts if "/" in cut.rest]
    counted = not differ_in_words([folder for folder, _ in pairs])
    stems = {stem.replace(folder, "") for folder, stem in pairs}
    signs = (counted or len(pairs) > MOST_COLUMNS) + (len(stems) == 1)  # so many are more likely samples
    # `1.jpg` in every folder may be the first of each class.
    return min(signs, 1) if re.fullmatch(r"(?:.*[\W_])?0*[01]", min(stems)) else signs
