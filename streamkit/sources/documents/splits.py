"""The split that each of several tables or COCO files stands for."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches

from streamkit.errors import ConfigError
from streamkit.quoting import flag
from streamkit.sources.files.names import SPLIT_NAMES, split_in, split_kind
from streamkit.sources.question import Question

FOLDER_NAME = re.compile(r"\w[\w.-]{0,63}")
_PIECE = re.compile(r"(?i:shard|part|chunk|batch|block)?[\d_.-]+")


def name_splits(documents: Sequence[str], option: str, asked: bool, alike: bool) -> list[str]:
    """Each document's split: a usual name in its path, or else the words in which the paths differ.

    A single one that the user has `asked` for is the dataset itself. `alike` says that all have the same
    columns, without which `train.csv` does not make a split of `holdout.csv`.
    """
    usual = [split_in(name) for name in documents]
    if len(documents) == 1:
        return [""] if asked else usual
    if all(usual) and len(set(usual)) == len(usual):
        return usual
    series = {(split, re.sub(r"\d+", "", name)) for split, name in zip(usual, documents, strict=True)}
    counted = len(series) == len(set(usual)) and all(usual)
    before, names, after = _differences(documents)
    known = [split for split in usual if split]
    pieces = len(set(usual)) == 1 and (known or any(map(_PIECE.fullmatch, names)))
    if asked and (pieces or counted):
        return usual
    possible = not pieces and all(FOLDER_NAME.fullmatch(name.replace(" ", "_")) for name in names)
    # Kaggle's `sample_submission.csv` has the columns of its `train.csv`.
    matching = (alike or before or not after.startswith(".")) and "submission" not in "".join(names).lower()
    if possible and (asked or (matching and known and len(set(known)) == len(known))):
        return names
    aim = "If they are pieces of one," if pieces else "If each is a split,"
    raise Question(
        f"Several files list samples ({', '.join(documents[:5])}), and they are not one for each split. "
        f"Choose with {option} NAME, as in {flag(option, documents[0])}; a * in the name can "
        "match one for each split.",
        {aim: flag(option, f"{before}*{after}")} if possible or pieces else {},
    )


def _differences(names: Sequence[str]) -> tuple[str, list[str], str]:
    """The words that all names start with, the rest of each, and the words that all end with."""
    start = os.path.commonprefix(list(names))  # noqa: RUF071 (cut at a word's end below)
    start = re.sub(r"[^\W_]+$", "", start)
    end = os.path.commonprefix([name.removeprefix(start)[::-1] for name in names])[::-1]  # noqa: RUF071
    end = re.sub(r"^[^\W_]+", "", end)
    return start, [name.removeprefix(start).removesuffix(end) for name in names], end


def check_split_column(moves: Collection[tuple[str, str]], place: str) -> None:
    """Raise if a `split` column moves rows into another file's split. It may only divide a file's own.

    `moves` pairs the split of a file's name with each split that its rows have.
    """
    kinds = {(split_kind(own), split_kind(given)): (own, given) for own, given in sorted(moves)}
    named = {own for own, _ in kinds}
    for (own, given), names in kinds.items():
        all_go_to_training = given == "train" and (own, own) not in kinds
        if own and given not in ("", own) and (given in named or all_go_to_training):
            raise ConfigError(
                f"In {place}, a file of the split {names[0]} has rows whose `split` is {names[1]}. To go by "
                "the files' names, rename that column; to go by the column, rename the files."
            )


def check_split_names(names: Iterable[str], place: str) -> None:
    """Raise if a name looks like a typo for a usual split, since it would take samples out of that split."""
    for name in names:
        as_long = [usual for usual in SPLIT_NAMES if abs(len(usual) - len(name)) <= 1]
        meant = get_close_matches(name.lower(), as_long, 1, 0.66 if len(name) < 6 else 0.8)
        if meant and len(name) > 2 and not split_in(name):
            raise ConfigError(
                f"The split {name!r} in {place} looks like a slip for {meant[0]!r}. Mend it; or, if it is a "
                f"split of its own, rename it to {name}_set."
            )
