"""A sample of the names, each cut into a head (folders around everything, the split) and the rest."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from streamkit.sources.files.names import (
    ANY_SPLIT,
    SPLIT_NAMES,
    SPLIT_WORD,
    common_folder,
    extension,
    folder_of,
    is_documentation,
    mark_splits,
    natural,
    split_in,
    text_hash,
)
from streamkit.sources.folders.columns import is_role, part_hints
from streamkit.sources.folders.patterns import Layout, side_files
from streamkit.sources.folders.rules import LayoutRule

_LOOKED_AT = 20_000
#: A column has at least a twentieth as many files as any other, so this many names show them all.
_ENOUGH_FOR_PATTERNS = 4_000
_OWN_BRACE = re.compile(r"\{(?!(?:key|folder|image)\})")  # in a name, which no pattern can then spell
_GLUED_SPLIT = re.compile(rf"([^\W\d_]*?)({ANY_SPLIT})([^\W\d_]*)")
# The Decathlon's `imagesTr` and `labelsTs`, DUTS's `DUTS-TE-Mask`, and DIS5K's `DIS-VD` and `DIS-TE1`.
_SHORT_SPLIT = re.compile(r"(?<=[a-z])(?:Tr|Ts|Val?)(?=/|$)|(?<=[-_])(?:TR|VD|TE\d?)(?=[-_/]|$)")


class CutName(NamedTuple):
    """A name, with its head as a pattern."""

    name: str
    head: str
    split: str
    rest: str


def some_of(names: Iterable[str]) -> list[str]:
    """A shuffled sample, which is the same in whatever order the names come."""
    return heapq.nsmallest(_LOOKED_AT, names, key=text_hash)


def nearly_all(count: int, total: int) -> bool:
    return total - count <= total // 10


class Survey:
    """What a source's names look like. `place` is for messages; top folders that are shards mean nothing.

    Without `cut_splits` a split's folder is not part of the head, and so can be a column's: `train_masks/`.
    """

    def __init__(
        self,
        names: Sequence[str],
        place: str,
        in_shards: bool,
        sample: Sequence[str] = (),
        cut_splits: bool = True,
    ) -> None:
        self.names, self.place, self.in_shards = names, place, in_shards
        side = set()
        if not sample:
            sample = some_of(names)
            side = side_files(sample)
        #: The folders around the samples and the side files too. Keys start below them.
        self.outer = common_folder([name for name in sample if not is_documentation(name)])
        self.sample = [name for name in sample if name not in side] or list(sample)
        #: How many of the names are known to be in no sample.
        self.side_count = len(sample) - len(self.sample)
        self._patterns: dict[tuple[LayoutRule, int], dict[str, set[str]]] = {}
        self.wrapper, self.split_word = common_folder(self.sample), _split_word(self.sample)
        head = _split_head(self.sample, self.wrapper, self.split_word, in_shards) if cut_splits else ""
        self._head = re.compile(head or re.escape(self.wrapper), re.S)
        self.has_split_head = bool(head)
        self.cuts = self.cut(self.sample)
        if head and all(cut.head.endswith("/") for cut in self.cuts):
            # More wrapping inside each split (`train/train/cat/`) would hide its classes.
            inner = common_folder([cut.rest.replace(cut.split, "{split}") for cut in self.cuts])
            if inner and ("{split}" in inner or any(c.rest.count("/") > inner.count("/") for c in self.cuts)):
                self._head = re.compile(head + "(?P=split)".join(map(re.escape, inner.split("{split}"))))
                self.cuts = self.cut(self.sample)

    def merges_splits(self, layout: Layout) -> bool:
        return len(layout.splits) == 1 and not self.has_split_head and bool(self.split_examples)

    @cached_property
    def split_examples(self) -> list[str]:
        """If nearly every name has a split after its head, a name for each of several splits."""
        splits = ((split_in(cut.rest, self.split_word), cut.name) for cut in self.cuts)
        worded = [(split, name) for split, name in splits if split]
        examples = sorted(dict(worded).values())
        return examples if len(examples) > 1 and nearly_all(len(worded), len(self.cuts)) else []

    def cut(self, names: Iterable[str]) -> list[CutName]:
        """Those of `names` that have the usual head."""
        cuts = []
        for match in filter(None, map(self._head.match, names)):
            head, split, name = match[0], match["split"] if match.lastindex else "", match.string
            if split:
                head = head[: match.start(1)] + head[match.start(1) :].replace(split, "{split}")
            cuts.append(CutName(name, head, split, name[match.end() :]))
        return [cut for cut in cuts if cut.rest]

    def patterns(self, rule: LayoutRule, names: int = _ENOUGH_FOR_PATTERNS) -> dict[str, set[str]]:
        """The patterns that `rule` gives to more than a stray few names, each with its files' extensions."""
        names = min(names, len(self.cuts))
        known = self._patterns.get((rule, names))
        if known is None:
            files = self.by_pattern(self.cuts[:names], rule)
            most = max(map(len, files.values()), default=0)
            usual = [p for p, own in files.items() if len(own) * 20 > most and (len(own) > 1 or most <= 2)]
            usual = sorted(usual, key=natural) if len({"{split}" in p for p in usual}) == 1 else []
            known = self._patterns[rule, names] = {p: set(map(extension, files[p])) for p in usual}
        return known

    def by_pattern(self, cuts: Iterable[CutName], rule: LayoutRule) -> dict[str, list[str]]:
        """The names, grouped by the pattern that `rule` gives to each."""
        unmarked: dict[tuple[str, str | None], list[str]] = defaultdict(list)
        files: dict[str, list[str]] = defaultdict(list)
        for cut in cuts:
            unmarked[cut.head, rule.pattern(cut.rest)].append(cut.name)
        alike: dict[tuple[str, str], list[str]] = defaultdict(list)
        for head, pattern in unmarked:
            if pattern and "{key}" in pattern and not _OWN_BRACE.search(pattern):
                alike[head, mark_splits(pattern, self.split_word)].append(pattern)
        for (head, _), patterns in alike.items():
            files[head + self._mark_splits(patterns)] += (n for one in patterns for n in unmarked[head, one])
        return files

    def _mark_splits(self, patterns: list[str]) -> str:
        """The one pattern for these. In `train/7_train_id` and `val/7_train_id`, one word is no split."""
        words = [set(column) for column in zip(*map(self.split_word.findall, patterns), strict=True)]
        varies = iter([len(column) > 1 or max(map(len, words)) == 1 for column in words])
        return self.split_word.sub(lambda word: "{split}" if next(varies) else word[0], patterns[0])


def _split_word(names: list[str]) -> re.Pattern[str]:
    """What names a split here. `trainannot/` does beside `valannot/` or `train/`, or if `annot` is a role."""
    folders = {folder for name in names for folder in name.split("/")[:-1]}
    splits: dict[tuple[str, str], set[str]] = defaultdict(set)
    for glued in filter(None, (_GLUED_SPLIT.search(one) for one in folders if not SPLIT_WORD.search(one))):
        splits[glued[1], glued[3]].add(glued[2].lower())
    short = {word[0][:2] for word in map(_SHORT_SPLIT.search, folders) if word}
    forms = [_SHORT_SPLIT.pattern] if len(short) > 1 else []
    for (before, after), words in sorted(splits.items()):
        rest = before + after
        confirmed = len(words) > 1 or words <= folders or is_role(rest) or part_hints(rest)
        if confirmed and not (before and after) and not re.match(ANY_SPLIT, rest):  # not `trainval/`
            forms.append(rf"(?<={before}){ANY_SPLIT}(?={after}(?![^\W\d_]))")
    return re.compile("|".join([SPLIT_WORD.pattern, *forms]))


def _split_head(names: list[str], wrapper: str, word: re.Pattern[str], in_shards: bool) -> str:
    """A regular expression for the start of each name up to its split's end; nothing if there is none."""
    head = ("" if in_shards else _split_folder(names, wrapper, word)) or _split_prefix(names, wrapper)
    words = list(SPLIT_WORD.finditer(wrapper))
    if words and not head:
        return _split_prefix(names, folder_of(wrapper[: words[-1].start()]), only_leading=True)
    return head


def _split_folder(names: list[str], wrapper: str, word: re.Pattern[str]) -> str:
    """The `_split_head` where each split has a folder: `train/`, `seg_train/`, `train2017/`."""
    rests = (name.removeprefix(wrapper) for name in names)
    tops = Counter(rest.partition("/")[0] for rest in rests if "/" in rest)
    worded = [top for top in tops if split_in(top, word)]
    splits = {split_in(top, word) for top in worded}
    if len(splits) < 2:
        return ""
    # If other folders hold many files, they are splits too, such as `unlabelled/` beside `train/`.
    others = not nearly_all(sum(tops[top] for top in worded), len(names))
    form, *other_forms = {mark_splits(top, word) for top in worded}
    if not other_forms and form.count("{split}") == 1:
        before, after = form.split("{split}")
        if not others or all(top.startswith(before) and top.endswith(after) for top in tops):
            split = "[^/]+?" if others else word.pattern
            return f"{re.escape(wrapper + before)}(?P<split>{split}){re.escape(after)}/"
    elif sum(top.lower() in SPLIT_NAMES for top in tops) < 2 and (others or len(splits) < len(worded)):
        return ""
    return f"{re.escape(wrapper)}(?P<split>[^/]+)/"  # `train2014/` and `val2017/` keep their whole names


def _split_prefix(names: list[str], wrapper: str, only_leading: bool = False) -> str:
    """The `_split_head` of `train_x_1.pt` or `imagenet-train-000/`. One split alone must be at the start."""
    words = list(filter(None, (SPLIT_WORD.search(name.removeprefix(wrapper)) for name in names)))
    leading = [word for word in words if not word.start() and word.string.startswith((*"/_.-",), word.end())]
    before, *others = {word.string[: word.start()] for word in words} or {"/"}
    if nearly_all(len(leading), len(names)):
        before = ""
    elif only_leading or others or "/" in before or len({word[0] for word in words}) < 2:
        return ""
    head = f"{re.escape(wrapper + before)}(?P<split>{SPLIT_WORD.pattern})[/_.-]?+"
    return head if nearly_all(len(words), len(names)) else ""
