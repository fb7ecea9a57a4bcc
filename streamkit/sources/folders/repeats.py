"""Columns that come in sets, one for each of several words, and so may be those of several samples."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from streamkit.sources.files.names import extension
from streamkit.sources.folders.columns import are_opposites, has_role, name_columns, part_hints
from streamkit.sources.folders.patterns import Layout, group_files

_TOKEN = re.compile(r"\{\w+\}|\.\w+$|[^\W_]+|.")


def with_repeats_as_samples(names: Sequence[str], layout: Layout) -> Layout | None:
    """`7L`, `7L_gt`, `7R` and `7R_gt` as two samples of two columns; None if no word repeats the columns."""
    patterns = [_TOKEN.findall(pattern) for pattern in layout.patterns.values()]
    fillings: dict[tuple[str, str], set[str]] = defaultdict(set)
    for tokens in patterns:
        for place in (place for place, token in enumerate(tokens) if token.isalnum()):
            fillings["".join(tokens[:place]), "".join(tokens[place + 1 :])].add(tokens[place])
    sets = [frozenset(words) for words in fillings.values() if len(words) > 1]
    repeated = {words for words in sets if sets.count(words) > 1 and not _name_parts(words)}
    for words in sorted(repeated, key=lambda words: (not min(words).isdigit(), -len(words), min(words))):
        if all(sum(token in words for token in tokens) == 1 for tokens in patterns):
            merged = sorted({_into_key(tokens, words) for tokens in patterns})
            if all(pattern.count("{folder}") <= 1 for pattern in merged):
                trial = group_files(names, name_columns({one: {extension(one)} for one in merged}))
                if not trial.clashes and len(trial.unmatched) <= len(layout.unmatched):
                    return trial
    return None


def _name_parts(words: Collection[str]) -> bool:
    return has_role({word: word for word in words}) or are_opposites(words) or any(map(part_hints, words))


def _into_key(tokens: Sequence[str], words: Collection[str]) -> str:
    """The pattern in which the word is a part of the key."""
    place = next(place for place, token in enumerate(tokens) if token in words)
    before, after = "".join(tokens[:place]), "".join(tokens[place + 1 :])
    if before.endswith("{key}") or after.startswith("{key}"):
        return before + after
    if "{key}" in before:
        return before.replace("{key}", "{folder}") + "{key}" + after
    return before + "{folder}" + after
