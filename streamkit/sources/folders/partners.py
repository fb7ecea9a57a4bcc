"""Which files are one sample: those with the same id under different patterns, unless that is chance."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import product

import numpy as np

from streamkit.sources.files.names import extension
from streamkit.sources.folders.columns import (
    are_cameras,
    are_opposites,
    could_be_class_names,
    deny_each_other,
    differ_in_words,
    has_role,
    name_columns,
    part_hints,
)
from streamkit.sources.folders.patterns import MISSING, group_files
from streamkit.sources.folders.rules import COMMON_RULES, OTHER_RULES, LayoutRule
from streamkit.sources.folders.survey import Survey

MOST_COLUMNS = 16
_MOST_UNNAMED_PARTS = 4
#: Fewer samples than this can have the same ids by chance; twice as many, if only numbers tell columns apart.
_ENOUGH_SAMPLES = 4
#: How many names show whether one of the many uncommon rules is worth a closer look.
_NAMES_PREVIEWED = 200
_EXAMPLES = 6
_LAST_FOLDER = re.compile(r"[^/{}]+(?=/[^/]*$)")


#: A view of the names, a rule, and the columns that it makes.
Candidate = tuple[Survey, LayoutRule, dict[str, str]]


class Verdict(Enum):
    """Why the ids of several patterns agree."""

    PARTS = auto()
    DOUBT = auto()
    #: Classes that each number their own files, for example.
    CHANCE = auto()


class Pairing:
    """The samples that one rule's columns would make of `names`, and how well their ids agree."""

    def __init__(
        self, survey: Survey, rule: LayoutRule, columns: dict[str, str], names: Sequence[str]
    ) -> None:
        self.survey, self.rule, self.columns, self._names = survey, rule, columns, names
        self.layout = group_files(names, columns)
        self.layout.description, self.layout.tentative = rule.description, not rule.common
        self._kinds = len(set(map(extension, columns.values())))
        self._folders = {pattern.rpartition("/")[0] for pattern in columns.values()}
        self._total, self._matched = len(names), len(names) - len(self.layout.unmatched)
        self._total -= survey.side_count if names is survey.names else 0
        #: The files in whole samples, and the samples that have every column.
        self.complete = self.samples = 0
        #: The files outside their split's fullest column that have a partner in it.
        self.joined = 0
        self._others = 0
        for split in self.layout.splits.values():
            present = split.files != MISSING
            counts, whole = present.sum(axis=0), int(split.whole.sum())
            self.complete += whole * int(split.has_column.sum())
            self.samples += whole if split.has_column.all() else 0
            self.joined += present[present[:, counts.argmax()]].sum() - counts.max()
            self._others += counts.sum() - counts.max()
        self.merges_splits = survey.merges_splits(self.layout)
        self.explains_all = self.complete > 0.99 * self._total and not self.merges_splits
        examples = [names[split.files.max()] for split in self.layout.splits.values()]
        unusual = sum(not survey.split_word.search(name.removeprefix(survey.wrapper)) for name in examples)
        # One video that is called `train` does not make a split of each of the others.
        self._invents_splits = not survey.has_split_head and unusual > max(1, len(examples) / 2)

    def beats(self, other: "Pairing", rows: bool) -> bool:
        """Whether this explains more files than one that was tried before it, or as many more simply."""
        extra_columns = len(self.columns) - len(other.columns)
        if other.verdict(rows) is Verdict.CHANCE and not self.rule.common:
            return True
        if self.complete < other.complete:
            return False
        # An uncommon rule must do clearly better than a common one.
        margin = 1 if self.rule.common == other.rule.common else 1.1
        if self.complete > margin * other.complete or (other.merges_splits and not self.merges_splits):
            # With more columns, it may have joined the equal numbers of different scenes.
            return extra_columns <= 0 or self.rule.common or self.is_named
        ours, theirs = (pairing.verdict(rows) is Verdict.PARTS for pairing in (self, other))
        return extra_columns <= 0 and (ours, -extra_columns) > (theirs, 0)

    def is_plausible(self, rows: bool) -> bool:
        """Whether this pairing covers enough of the files, in enough whole samples, to be considered."""
        named = self.is_named and not self.rule.is_folder_per_sample
        parts_for_splits = any(map(part_hints, self.layout.splits))  # such as `ground_truth/`
        covers_the_source = self._matched >= 0.8 * self._total
        if self.layout.clashes or self._invents_splits or parts_for_splits or not covers_the_source:
            return False
        if self.verdict(rows) is Verdict.CHANCE and not self.rule.common:
            return False
        if rows and named:
            return True  # the other reading would put x and y in one column
        # Any few images could be one sample.
        own_kinds = self.rule.common and self._kinds == len(self.columns)
        hinted = self._is_hinted and not self.rule.is_folder_per_sample
        fewest = 1 if rows or named or hinted or own_kinds else 2
        if self.complete * 2 >= self._matched or (self.samples < fewest and not self.rule.common):
            return self.samples >= fewest
        return self.joined >= fewest and self._lacks_partners()

    @property
    def is_named(self) -> bool:
        """Whether the columns' names say that they are parts of a sample."""
        named = has_role(self.columns) and not deny_each_other(self.columns)
        return named if self.rule.common else self._is_hinted

    @property
    def _is_hinted(self) -> bool:
        """`WithMask` and `WithoutMask` both speak of masks, and so neither is the mask."""
        hints = {frozenset(part_hints(column)) for column in self.columns}
        return len(hints) > 1 and not deny_each_other(self.columns)

    def _lacks_partners(self) -> bool:
        """Whether the few whole samples come from missing files, and not from names that agree by chance."""
        overlap = self.joined / max(self._others, 1)
        if not differ_in_words(self.columns.values()):
            return False
        if self.is_named:
            return overlap >= 0.5 or (self.rule.common and len(self._folders) == 1)
        if self._kinds > 1:
            return overlap >= 0.5
        return overlap >= 0.8 and len(self._folders) in (1, len(self.columns))

    def verdict(self, rows: bool) -> Verdict:
        """Why the ids agree.

        Different kinds of file are parts, and so are those whose names say so. Others may be classes.
        """
        if self._kinds > 1 and (self.rule.common or self._kinds == len(self.columns)):
            return Verdict.PARTS
        if not self.is_named:
            verdict = self._verdict_on_folders() if self._folder_per_column else None
            if verdict:
                return verdict
            if not self.rule.common or self.as_classes:
                many = not self.rule.common and len(self.columns) > _MOST_UNNAMED_PARTS
                return Verdict.CHANCE if many else Verdict.DOUBT
        return Verdict.PARTS if rows or not self._is_too_small() else Verdict.DOUBT

    @property
    def _folder_per_column(self) -> bool:
        return len(self._folders) == len(self.columns) and not any("{key}" in one for one in self._folders)

    @property
    def may_be_classes(self) -> bool:
        """Whether these are folders of things, with one kind of file, that each number theirs."""
        named = all(name.partition("_")[0] in one.rpartition("/")[0] for name, one in self.columns.items())
        if not (named and self._folder_per_column and could_be_class_names(self.columns) and self.samples):
            return False
        keys = (key for split in self.layout.splits.values() for key in split.keys)
        kinds = [{extension(self._names[number]) for number in own} for own in self.examples.values()]
        counted = re.compile(r"\D*\d+\D*").fullmatch
        return bool(set.intersection(*kinds)) and any(map(counted, keys))

    @property
    def examples(self) -> dict[str, list[int]]:
        """By column, the files of a few samples that have them all."""
        files = np.concatenate([split.files for split in self.layout.splits.values()])
        files = files[(files != MISSING).all(axis=1)]
        return dict(zip(self.columns, files[:: len(files) // _EXAMPLES + 1].T.tolist(), strict=True))

    def _verdict_on_folders(self) -> Verdict | None:
        """The verdict where each column has a folder of its own. None if the folders do not tell."""
        stems = [pattern.rpartition("/")[2].partition("{key}") for pattern in self.columns.values()]
        starts, ends = {start for start, _, _ in stems}, {end for _, _, end in stems}
        if self.complete < 0.8 * self._matched and not self._lacks_partners():
            return Verdict.CHANCE  # each has files that the others lack
        if len(ends) > 1 and self._is_hinted:
            return Verdict.PARTS
        if len(starts) > 1 or len(self.columns) > _MOST_UNNAMED_PARTS:
            return Verdict.CHANCE  # `cat/cat1.jpg`, or too many to be parts
        if len(ends) == 1:
            return None
        marked = (_with_label(pattern, name) for name, pattern in self.columns.items())
        repeat_their_folders = all(pattern.count("{label}") > 1 for pattern in marked)  # `cat/1_cat.jpg`
        return Verdict.CHANCE if repeat_their_folders else Verdict.DOUBT

    def _is_too_small(self) -> bool:
        """Whether there are so few samples that their ids could agree by chance."""
        if self._is_hinted or are_opposites(self.columns):
            return False
        if self.rule.is_folder_per_sample:
            keys = {key for split in self.layout.splits.values() for key in split.keys[: MOST_COLUMNS + 1]}
            if len(keys) <= MOST_COLUMNS and not any(re.search(r"\d", key) for key in keys):
                return True  # `cat/a.jpg`, `cat/b.jpg`, `dog/a.jpg`
        enough = _ENOUGH_SAMPLES * (1 if differ_in_words(self.columns.values()) else 2)
        return self.samples < (2 if self.is_named else enough)

    @property
    def as_classes(self) -> str | None:
        """The one pattern that takes the columns' names for classes, if they stand where a class would."""
        pattern, *others = {_with_label(pattern, name) for name, pattern in self.columns.items()}
        named_alike = any(map(part_hints, self._folders)) and not self._is_hinted
        whole = named_alike or (others and (could_be_class_names(self.columns) or not self._is_hinted))
        if whole and self._folder_per_column and not are_opposites(self.columns):
            # A column's name spells neither `hot dog` nor `with_mask`.
            pattern, *others = {_LAST_FOLDER.sub("{label}", one) for one in self.columns.values()}
        leads = "{label}" in pattern.partition("{key}")[0] and "{folder}" not in pattern
        return pattern if leads and not others and (self._folder_per_column or "{image}" in pattern) else None

    @property
    def is_within_classes(self) -> bool:
        """Whether this looks like class folders that have several views or copies of each picture."""
        folders = {key.partition("/")[0] for split in self.layout.splits.values() for key in split.keys}
        return not self.rule.common and len(self._folders) == 1 and len(folders) < self.samples


def _with_label(pattern: str, word: str) -> str:
    return re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", "{label}", pattern)


def find_partners(survey: Survey, rows: bool) -> Pairing | None:
    """The pairing that puts most files in whole samples; None if ids agree only by chance, or not at all."""
    best: Pairing | None = None
    for view, rule, columns in sorted(_candidates(survey, rows), key=_simplest_first):
        is_settled = best and best.explains_all and (rule.common or best.verdict(rows) is Verdict.PARTS)
        if best and is_settled and len(columns) >= len(best.columns):
            continue
        # Few of the many uncommon rules fit, so each is first tried on a sample of the names.
        if rule.common or Pairing(view, rule, columns, survey.sample).joined:
            pairing = Pairing(view, rule, columns, survey.names)
            if pairing.is_plausible(rows) and (best is None or pairing.beats(best, rows)):
                best = pairing
    return None if best is None or best.verdict(rows) is Verdict.CHANCE else best


def _simplest_first(candidate: Candidate) -> tuple[bool, int, bool]:
    _, rule, columns = candidate
    return not rule.common, len(columns), not has_role(columns)


def _candidates(survey: Survey, rows: bool) -> Iterator[Candidate]:
    """The different sets of columns that the rules make."""
    views, seen = [survey], set()
    if survey.has_split_head:
        views.append(Survey(survey.names, survey.place, survey.in_shards, survey.sample, cut_splits=False))
    for view, rule in (*product([survey], COMMON_RULES), *product(views, OTHER_RULES)):
        preview = tuple(view.patterns(rule) if rule.common else view.patterns(rule, _NAMES_PREVIEWED))
        if preview in seen or not 2 <= len(preview) <= MOST_COLUMNS:
            continue
        seen.add(preview)
        patterns = view.patterns(rule)
        columns = name_columns(patterns, patterns)
        keeps_splits = not survey.has_split_head or all("{split}" in pattern for pattern in patterns)
        of_cameras = are_cameras(columns) and len(set(map(extension, patterns))) == 1 and not rows
        # Names that differ only in a number count samples (`s1/`, `s2/`), unless they say otherwise.
        are_columns = differ_in_words(patterns) or (rule.common and len(patterns) == 2)
        if keeps_splits and not of_cameras and are_columns:
            yield view, rule, columns
