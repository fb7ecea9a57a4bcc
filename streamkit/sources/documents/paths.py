"""From the paths that somebody wrote in a document to the files that they mean."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

from streamkit.sources.files.names import SPLIT_NAMES, base_name, extension, normalized, split_kind

Parts = tuple[str, ...]

#: How the reason starts when a path's file is not there, as opposed to being in doubt.
ABSENT = "is not in"
_ABSOLUTE = re.compile(r"\s*(?:[/\\~]|\w+:[/\\])")
_TOP = ("/",)
_MOST_RIVALS = 64


def _parts(path: str) -> Parts:
    """A path's folders and name in lower case, the same however its accents and slashes were typed."""
    path = posixpath.normpath(unicodedata.normalize("NFKC", path.strip().replace("\\", "/")).casefold())
    return tuple(part for part in path.split("/") if part not in ("", "."))


@lru_cache(4096)
def _split_kind(*parts: str) -> str:
    return split_kind("/".join(parts))


class WrittenPath(NamedTuple):
    """A path in a document. A `bare` one may lack its extension, and none leads into the folders `avoid`."""

    path: str
    document: str
    bare: bool = False
    avoid: tuple[str, ...] = ()


class Match(NamedTuple):
    """How well a path and a file agree. The fields that decide between two matches come first."""

    #: Whether the path leads to the file as it stands, from its document or from the top of the source.
    exact: bool
    #: The folders that both end with.
    shared: int
    #: Whether the file lies in the document's split, and in how many folders that the document's name has.
    affinity: tuple[bool, int]
    same_spelling: bool
    number: int
    #: The path's folders. The first is "/" if it is absolute.
    folders: Parts
    #: The split that the file lies in, if neither the path nor its document mention that.
    other_split: str

    @property
    def fit(self) -> tuple[object, ...]:
        return self[:4]

    @property
    def foreign(self) -> Parts:
        """The folders that only the path has."""
        return self.folders[: len(self.folders) - self.shared]


class FileFinder:
    """Finds the files that written paths mean.

    Paths may be from another machine, so a file is known by its name and as many folders as agree.
    """

    def __init__(self, names: Sequence[str], place: str) -> None:
        self.names, self.place = names, place
        self._by_name: dict[str, list[int]] = {}
        self._by_stem: dict[str, list[int]] = {}
        self._endings: dict[tuple[int, int], dict[Parts, list[int]]] = {}
        for number, name in enumerate(names):
            base = _parts(name)[-1]
            self._by_name.setdefault(base, []).append(number)
            stem = base.rpartition(".")[0]
            # A cell such as `train` has the stem of a table only by chance.
            if extension(base) and stem not in SPLIT_NAMES:
                self._by_stem.setdefault(normalized(stem), []).append(number)
        self._splits = set(map(_split_kind, {name.rpartition("/")[0] for name in names}))

    def named(self, path: str, bare: bool) -> list[int]:
        """The files with this path's name; with `bare`, failing that, those with it as their stem."""
        name = "".join(_parts(path)[-1:])
        return self._by_name.get(name) or (self._by_stem.get(normalized(name), []) if bare else [])

    def knows(self, path: str, bare: bool = False) -> bool:
        """Whether any file has this name; with `bare`, also if an extension must be added."""
        return bool(self.named(path, bare))

    def _by_ending(self, numbers: list[int]) -> dict[Parts, list[int]]:
        """Files of one name, by each run of folders that they end in. Thousands can share a name."""
        key = numbers[0], len(numbers)
        if key not in self._endings:
            endings = self._endings[key] = defaultdict(list)
            for number in numbers:
                folders = _TOP + _parts(self.names[number])[:-1]
                for start in range(len(folders) + 1):
                    endings[folders[start:]].append(number)
        return self._endings[key] if len(numbers) > 1 else self._endings.pop(key)

    def _match(self, written: WrittenPath) -> Match | str:
        """The likeliest file, or what is wrong."""
        path, document, bare, avoid = written
        numbers = self.named(path, bare)
        if avoid:
            numbers = [number for number in numbers if not self.names[number].startswith(avoid)]
        if not numbers:
            return f"{ABSENT} {self.place}" if path.strip() else "is empty"
        endings, folders = self._by_ending(numbers), _parts(path)[:-1]
        beside = _parts(f"{posixpath.dirname(document)}/{'/'.join(folders)}/name")[:-1]
        tried = (_TOP + beside, _TOP + folders, *(folders[start:] for start in range(len(folders) + 1)))
        ending = next(ending for ending in tried if ending in endings)
        shared, matches = min(len(ending), len(folders)), []
        for number in endings[ending][:_MOST_RIVALS]:
            name = self.names[number]
            own = _parts(name)[:-1]
            split = _split_kind(*own[: len(own) - shared])
            matches.append(
                Match(
                    ending[:1] == _TOP,
                    shared,
                    _affinity(own, document),
                    base_name(path.replace("\\", "/")) in name,
                    number,
                    _TOP + folders if _ABSOLUTE.match(path) else folders,
                    "" if split in (_split_kind(document), _split_kind(*folders)) else split,
                )
            )
        best, *others = sorted(matches, reverse=True)
        if others and (others[0].fit == best.fit or len(matches) == _MOST_RIVALS):
            names = sorted(self.names[match.number] for match in (best, others[0]))
            return f"could be {names[0]} or {names[1]}; write more of its path"
        return best

    def resolve(self, paths: Sequence[WrittenPath]) -> dict[WrittenPath, int | str]:
        """Each path's file, or what is wrong. A missing file is not replaced by one that has its name."""
        found = {written: self._match(written) for written in dict.fromkeys(paths)}
        matches = {written: match for written, match in found.items() if isinstance(match, Match)}
        for check in (self._misplaced, _contested):
            for written, reason in list(check(matches)):
                other = self.names[matches.pop(written).number]
                found[written] = (
                    f"{ABSENT} {self.place} ({other} is not taken for it, since {reason}; if that is the "
                    "file, write its path so)"
                )
        return {path: match if isinstance(match, str) else match.number for path, match in found.items()}

    def _misplaced(self, matches: Mapping[WrittenPath, Match]) -> Iterator[tuple[WrittenPath, str]]:
        """The paths whose file does not lie where their document says that it would."""
        # Where these written folders are in the source is known, and so is the place of all below them.
        anchors = {(w.document, match.foreign) for w, match in matches.items() if match.exact or match.shared}
        for written, match in matches.items():
            foreign, split = match.foreign, _split_kind(written.document)
            shortest = 1 if foreign[:1] == _TOP else 0
            above = (foreign[:n] for n in range(shortest, len(foreign)))
            if match.exact:
                continue
            if any((written.document, folders) in anchors for folders in above):
                yield written, "the other paths lead elsewhere"
            elif match.other_split and (_split_kind(*foreign[-1:]) or (split and split in self._splits)):
                yield written, "it is in another split"


def _contested(matches: Mapping[WrittenPath, Match]) -> Iterator[tuple[WrittenPath, str]]:
    """Of different paths that lead to one file, those that fit it no better than another does."""
    claims = defaultdict(list)
    for written, match in matches.items():
        claims[match.number].append((written, match))
    for rivals in claims.values():
        for (written, ours), (other, theirs) in permutations(rivals[:_MOST_RIVALS], 2):
            # One row can give a file's name, its path and the URL that it came from.
            agree = all(
                a == b for a, b in zip(reversed(ours.folders), reversed(theirs.folders), strict=False)
            )
            elsewhere = not ours.exact and not agree and "://" not in written.path
            worse = (ours.other_split and not theirs.other_split) or ours.same_spelling < theirs.same_spelling
            if (elsewhere or worse) and ours.fit <= theirs.fit and written in matches:
                yield written, f"{other.path} in {other.document} leads to it too"


@lru_cache(4096)
def _affinity(folders: Parts, document: str) -> tuple[bool, int]:
    """Whether `folders` name the document's split, and how many of them its name mentions.

    `instances_val.json` lists `val2017/1.jpg` as `1.jpg`, and `rome.csv` does so for `rome/1.jpg`.
    """
    split, words = _split_kind(document), set(re.split(r"[\W_]+", document.casefold())) - set(SPLIT_NAMES)
    return bool(split) and split in map(_split_kind, folders), len(words.intersection(folders))
