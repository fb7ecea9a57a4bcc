"""Telling the file that a path means from one that only has its name, by what all the other paths show."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from streamkit.sources.documents.paths import ABSENT, FileFinder, Parts, PathMatch, split_kind
from streamkit.sources.files.names import extension


@dataclass(eq=False)
class PathColumn:
    """The paths in one column of one document."""

    document: str
    written: Iterable[str]
    bare: bool = False
    #: Folders that the paths do not lead into.
    avoid: tuple[str, ...] = ()
    #: For each path, its file's number or what is wrong. `resolve` fills it.
    files: dict[str, int | str] = field(default_factory=dict)
    matches: dict[str, PathMatch] = field(default_factory=dict)


def resolve(finder: FileFinder, columns: Sequence[PathColumn]) -> list[str]:
    """Find every path's file. Returns notes for the user."""
    for column in columns:
        for path in dict.fromkeys(column.written):
            found = finder.find(path, column.document, column.bare, column.avoid)
            column.files[path] = found if isinstance(found, str) else found.number
            if isinstance(found, PathMatch):
                column.matches[path] = found

    def refuse(column: PathColumn, path: str, reason: str) -> None:
        other = finder.names[column.matches.pop(path).number]
        column.files[path] = (
            f"{ABSENT} {finder.place} ({other} is not taken for it, since {reason}; if that is the "
            "file, write its path so)"
        )

    for column in columns:
        siblings = [other for other in columns if other.document == column.document]
        for path, reason in list(_strays(finder, column, siblings)):
            refuse(column, path, reason)
    for column, path, reason in list(_contested(columns)):
        refuse(column, path, reason)
    return [note for column in columns for note in _scattered(finder, column)]


def _strays(
    finder: FileFinder, column: PathColumn, siblings: Sequence[PathColumn]
) -> Iterator[tuple[str, str]]:
    """The paths whose file does not lie where the document's other paths say that it would."""
    everything = (match for other in siblings for match in other.matches.values())
    # Where these written folders are in the source is known, and so is the place of all below them.
    anchors = {match.written for match in everything if match.shared or match.exact}
    closest: dict[Parts, tuple[int, ...]] = {}
    for match in column.matches.values():
        closest[match.written] = max(match.closeness, closest.get(match.written, ()))
    usual = {m.actual + m.shared for m in column.matches.values() if m.closeness == closest[m.written]}
    own_split = split_kind(column.document)
    for path, match in column.matches.items():
        if match.exact:
            continue
        absolute = match.written[:1] == ("/",)
        below_anchor = any(match.written[:n] in anchors for n in range(absolute, len(match.written)))
        far = match.closeness < closest[match.written] and match.actual + match.shared not in usual
        if below_anchor or far:
            yield path, "the other paths lead elsewhere"
        elif _names_another_folder(finder, match):
            yield path, "it is in another folder"
        elif own_split in finder.splits and _in_other_split(match, own_split):
            yield path, "it is in another split"


def _in_other_split(match: PathMatch, split: str) -> bool:
    """Whether the file lies in a split that is neither `split` nor one that its path mentions."""
    splits = set(map(split_kind, match.actual)) - {""}
    return bool(split and splits) and not splits & {split, *map(split_kind, match.written[-1:])}


def _names_another_folder(finder: FileFinder, match: PathMatch) -> bool:
    """`dog/1.jpg` must not pass for `cat/1.jpg`, nor `train/cat/1.jpg` for `test/cat/1.jpg`."""
    if not match.written or match.written[-1] in match.actual:
        return False
    folder = match.written[-1]
    if (split := split_kind(folder)) and match.actual and split_kind(match.actual[-1]) not in ("", split):
        return True
    if not match.shared:
        return folder in finder.folders
    return bool(match.actual) and (folder, extension(finder.names[match.number])) in finder.kinds


def _contested(columns: Sequence[PathColumn]) -> Iterator[tuple[PathColumn, str, str]]:
    """Of different paths that lead to one file, those that fit it no better than another does."""
    claims: dict[int, list[tuple[PathColumn, str, PathMatch]]] = {}
    for column in columns:
        for path, match in column.matches.items():
            claims.setdefault(match.number, []).append((column, path, match))

    def fit(column: PathColumn, match: PathMatch) -> tuple[int, ...]:
        return match.exact, len(match.shared), not _in_other_split(match, split_kind(column.document))

    for rivals in claims.values():
        if len(rivals) == 1:
            continue
        rivals.sort(key=lambda claim: (*fit(claim[0], claim[2]), claim[2].same_name), reverse=True)
        for column, path, match in rivals:
            other, other_path, other_match = rivals[rivals[0][0] is column and rivals[0][1] == path]
            ours, theirs = fit(column, match), fit(other, other_match)
            if (*ours, match.same_name) > (*theirs, other_match.same_name):
                continue
            if other is column:
                clash = match.name != other_match.name and not match.same_name
                clash = clash or (not match.exact and _trail(match) != _trail(other_match))
            else:
                # One row can give a file's name, its path and the URL that it came from.
                apart = "://" not in path and not _one_ends_the_other(_trail(match), _trail(other_match))
                clash = not match.exact and (apart or theirs[-1] > ours[-1])
            if clash:
                yield column, path, f"{other_path} in {other.document} leads to it too"


def _trail(match: PathMatch) -> Parts:
    return tuple(folder for folder in match.written + match.shared if folder not in ("/", ".."))


def _one_ends_the_other(first: Parts, second: Parts) -> bool:
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))


def _scattered(finder: FileFinder, column: PathColumn) -> Iterator[str]:
    """Unique names in a folder per class are sound, but look just like a stray namesake in a backup."""
    places: dict[Parts, dict[Parts, list[str]]] = {}
    for path, match in column.matches.items():
        places.setdefault(match.written, {}).setdefault(match.actual, []).append(path)
    folders = max(places.values(), key=len, default={})
    if len(folders) > 1:
        path = min(folders.values(), key=len)[0]
        yield (
            f"The files that {column.document} lists were found by name in {len(folders):,} folders, such as "
            f"{path} at {finder.names[column.matches[path].number]}."
        )
