"""Questions about what a layout would overlook: a column with few files, partners, or splits."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import replace

from streamkit.sources.files.names import extension, normalized, stem_of
from streamkit.sources.folders.columns import (
    differ_in_words,
    flags,
    has_role,
    is_role,
    name_columns,
    part_hints,
)
from streamkit.sources.folders.partners import Pairing
from streamkit.sources.folders.patterns import Layout, group_files
from streamkit.sources.folders.rules import COMMON_RULES, LayoutRule
from streamkit.sources.folders.survey import Survey, some_of
from streamkit.sources.question import Question

_FEW = 3


def ask_about_merged_splits(survey: Survey, layout: Layout) -> None:
    """Raise a `Question` if the names have splits that the layout would join."""
    if survey.merges_splits(layout):
        examples = survey.split_examples
        raise Question(
            f"Names such as {examples[0]} and {examples[1]} in {survey.place} speak of splits. Say where "
            "with {split} in a pattern, as in --column image='{key}_{split}_*.jpg'.",
            {"To keep all samples together": flags(layout.patterns)},
        )


def ask_about_unpaired_parts(survey: Survey, layout: Layout) -> None:
    """Raise a `Question` if files named like masks or labels share their ids with other files.

    This catches the layouts that no rule fits, since it asks nothing of where the files lie.
    """
    hints = {name: frozenset(part_hints(name.removeprefix(survey.wrapper))) for name in survey.sample}
    counts = Counter(hints.values())
    if len(counts) < 2:
        return
    by_id: dict[str, dict[frozenset[str], str]] = defaultdict(dict)
    for name in sorted(hints):
        # A word between others may be a part's name too: `um_road_7` is the mask of `um_7`.
        sample_id = normalized(re.sub(r"(?<=[\W_])[A-Za-z]+[\W_]", "", _bare_id(name)))
        by_id[sample_id].setdefault(hints[name], name)
    classes = {key.partition("/")[0] for one in layout.splits.values() if one.labelled for key in one.keys}
    of_classes = {frozenset(part_hints(name)) for name in classes}
    # `water color/` is one class among several, where `masks/` would have as many files as the rest.
    fewest = {hint: len(hints) / (4 if hint in of_classes else 20) for hint in counts if hint}
    for hint in sorted((hint for hint in fewest if counts[hint] > fewest[hint]), key=sorted):
        groups = [group for group in by_id.values() if hint in group]
        shared = [group for group in groups if len(group) > 1]
        if len(shared) >= max(2, 0.7 * len(groups) * len(hints) / len(survey.names)):
            part, other = shared[0].pop(hint), min(shared[0].values())
            paired = group_files(survey.names, _columns_like(other, part), keyless=True)
            raise Question(
                f"{other} and {part} in {survey.place} look like parts of one sample.",
                {
                    "To pair the files that are named like these two": paired.flags,
                    "To keep them apart": flags(layout.patterns),
                },
            )


def _columns_like(*names: str) -> dict[str, str]:
    """The columns of two files of one sample. A last folder of the same name is part of the key."""
    key = os.path.commonprefix([_bare_id(name)[::-1] for name in names])[::-1]  # noqa: RUF071
    halves = (name.rsplit(key or ".", 1) for name in names)
    patterns = ["{key}".join(re.sub("[{}]", "*", half) for half in pair) for pair in halves]
    first, second = (name.split("/")[:-1] for name in names)
    if first != second and first[-1:] == second[-1:]:
        patterns = [pattern.replace(f"/{first[-1]}/{{key}}", "/{key}") for pattern in patterns]
    return name_columns(dict.fromkeys(patterns))


def _bare_id(name: str) -> str:
    """A file's stem without the words at either end that name a part."""
    pieces = re.split(r"([\W_]+)", stem_of(name).removesuffix(".nii"))
    kept = [n for n, word in enumerate(pieces) if n % 2 == 0 and not (is_role(word) or part_hints(word))]
    return "".join(pieces[kept[0] : kept[-1] + 1] if kept else pieces)


def with_rare_partners(survey: Survey, pairing: Pairing | None) -> Layout | None:
    """The layout with one more column, which few samples have a file for. None if there is no such column.

    A few label files among many images mean that labels are missing, not that those few are strays.
    """
    left_out = (survey.names[number] for number in pairing.layout.unmatched) if pairing else survey.names
    cuts = survey.cut(some_of(left_out))
    rules = [pairing.rule] if pairing else COMMON_RULES
    for rule in rules:
        usual = survey.patterns(rule)
        files = survey.by_pattern(cuts, rule) if pairing or len(usual) == 1 else {}
        for pattern in sorted(files.keys() - usual.keys(), key=lambda one: (-len(files[one]), one))[:_FEW]:
            patterns = usual | {pattern: set(map(extension, files[pattern]))}
            columns = name_columns(patterns, patterns)
            if _may_be_column(columns, len(files[pattern]), rule):
                trial = Pairing(survey, rule, columns, survey.names)
                if trial.samples >= 0.8 * len(files[pattern]) and not trial.layout.clashes:
                    return replace(trial.layout, tentative=True)
    return None


def _may_be_column(columns: dict[str, str], count: int, rule: LayoutRule) -> bool:
    """Whether the last of these, which has `count` files, is unlike a class that shares ids by chance."""
    first, *others, rare = columns.values()
    if ("{split}" in rare) != ("{split}" in first):
        return False
    if has_role(columns) and not rule.is_folder_per_sample:
        return count > 1 or not others or has_role(dict([*columns.items()][-1:]))
    beside = rare.rpartition("/")[0] == first.rpartition("/")[0] and not rule.is_folder_per_sample
    worded = beside and not rare.endswith("{image}") and differ_in_words([first, rare])
    return count > 1 and bool(others or worded or extension(rare) != extension(first))
