"""Questions about what a layout would overlook: a column with few files, partners, or splits."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from streamkit.sources.files.names import extension, is_paperwork, loosely
from streamkit.sources.folders.columns import (
    Question,
    differ_in_words,
    flags,
    has_role,
    is_role,
    name_columns,
    optional_flags,
    part_hints,
)
from streamkit.sources.folders.partners import MOST_COLUMNS
from streamkit.sources.folders.patterns import Layout, compile_pattern, group_files
from streamkit.sources.folders.rules import LayoutRule, split_name
from streamkit.sources.folders.survey import Survey, some_of


def ask_about_merged_splits(survey: Survey, layout: Layout) -> None:
    if survey.merges_splits(layout):
        examples = survey.split_examples
        raise Question(
            f"Names such as {examples[0]} and {examples[1]} in {survey.place} speak of splits. Say where "
            "with {split} in a pattern, as in --column image='{key}_{split}_*.jpg'.",
            {"To keep all samples together": flags(layout.patterns)},
        )


def ask_about_parted_files(survey: Survey, layout: Layout) -> None:
    """Files named like masks or labels, whose ids other files have too, are no samples of their own.

    This catches the layouts that no rule fits, since it asks nothing of where the files lie.
    """
    hints = {name: frozenset(part_hints(name.removeprefix(survey.wrapper))) for name in survey.sample}
    counts = Counter(hints.values())
    by_id: dict[str, dict[frozenset[str], str]] = defaultdict(dict)
    for name in sorted(hints) if len(counts) > 1 else ():
        # A word between others may be a part's name too: `um_road_7` is the mask of `um_7`.
        by_id[loosely(re.sub(r"(?<=[\W_])[A-Za-z]+[\W_]", "", _bare_id(name)))].setdefault(hints[name], name)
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
    return name_columns({pattern: {extension(pattern)} for pattern in patterns})


def _bare_id(name: str) -> str:
    """A file's stem without the words at either end that name a part."""
    pieces = re.split(r"([\W_]+)", split_name(name)[1].removesuffix(".nii"))
    kept = [n for n, word in enumerate(pieces) if n % 2 == 0 and not (is_role(word) or part_hints(word))]
    return "".join(pieces[kept[0] : kept[-1] + 1] if kept else pieces)


def with_rare_partners(
    survey: Survey, layout: Layout | None, rules: Iterable[LayoutRule], optional: Collection[str]
) -> Layout | None:
    """A few label files among many images mean that labels are missing, not that those few are strays.

    Gives the layout with their column if the user has called it `optional`, and otherwise asks.
    """
    width = len(layout.patterns) if layout else 1
    left_out = set(some_of(survey.names[number] for number in layout.unmatched)) if layout else set()
    pool = sorted(left_out.union(survey.sample if width == 1 else ()))
    cuts = survey.cut(name for name in pool if not is_paperwork(name))
    for rule in rules:
        if len(usual := survey.patterns(rule)) != width:
            continue
        files = survey.by_pattern(cuts, rule)
        likely = sorted((p for p in files if p not in usual), key=lambda p: -len(files[p]))[:MOST_COLUMNS]
        rare = {p: files[p] for p in likely if _may_be_column(usual, p, files[p], rule)}
        if rare and (pattern := _with_partners(survey.names, next(iter(usual)), rare)):
            columns, example = (
                name_columns(usual | {pattern: set(map(extension, rare[pattern]))}),
                rare[pattern][0],
            )
            if (column := list(columns)[-1]) in optional:
                return group_files(survey.names, columns)
            without = layout.patterns if layout and example in left_out else dict(list(columns.items())[:-1])
            raise Question(
                f"Only a few samples in {survey.place} have a file like {example}, so the rest of those "
                "files may be missing.",
                {
                    "To do without them": flags(without),
                    "To keep every sample": f"{flags(columns)} {optional_flags([column])}",
                    "To keep only the samples that have one": f"{flags(columns)} --on-error skip",
                },
            )
    return None


def _may_be_column(usual: dict[str, set[str]], pattern: str, files: list[str], rule: LayoutRule) -> bool:
    first = next(iter(usual))
    if ("{split}" in pattern) != ("{split}" in first):
        return False
    columns = list(name_columns(usual | {pattern: {extension(files[0])}}).items())
    if has_role(dict(columns if len(usual) == 1 else columns[-1:])) and not rule.is_folder_per_sample:
        return True
    if len(files) < 2:
        return False
    if len(usual) > 1 or extension(pattern) != extension(first):
        return True
    beside = pattern.rpartition("/")[0] == first.rpartition("/")[0] and not rule.is_folder_per_sample
    return beside and not pattern.endswith("{image}") and differ_in_words([first, pattern])


def _with_partners(names: Iterable[str], usual: str, rare: dict[str, list[str]]) -> str | None:
    """The first of the rare patterns whose files belong to samples of the usual one."""
    wanted = {pattern: set(_ids(pattern, files)) for pattern, files in rare.items()}
    found = set().union(*wanted.values()).intersection(_ids(usual, names))
    return next((p for p, ids in wanted.items() if ids and len(ids & found) >= 0.8 * len(ids)), None)


def _ids(pattern: str, names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The split and key of each name that fits."""
    for match in filter(None, map(compile_pattern(pattern).fullmatch, names)):
        yield match["split"] if "{split}" in pattern else "", match["key"].lstrip("0")
