"""From a path as somebody wrote it in a table to the file that it could mean."""

import posixpath
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from streamkit.sources.files.names import SPLIT_NAMES, extension, loosely, split_in

Parts = tuple[str, ...]
#: How the reason starts when a path's file is not there, as opposed to being in doubt.
ABSENT = "is not in"

_ABSOLUTE = re.compile(r"\s*(?:[/\\~]|\w+:[/\\])")


@lru_cache(256)
def _parts(path: str) -> Parts:
    path = posixpath.normpath(unicodedata.normalize("NFKC", path.strip().replace("\\", "/")))
    return tuple(part for part in path.split("/") if part not in ("", "."))


@lru_cache(256)
def _folded(parts: Parts) -> Parts:
    return tuple(part.casefold() for part in parts)


@lru_cache(4096)
def split_kind(*parts: str) -> str:
    """The last split that a path mentions, the same for `val` and `valid`."""
    return split_in("/".join(parts))[:3]


class PathMatch(NamedTuple):
    """A path and a file that end alike. All folders are in lower case."""

    number: int
    #: The folders that only the path has; the first is "/" if it is absolute.
    written: Parts
    #: The folders that only the file has.
    actual: Parts
    shared: Parts
    name: str
    #: Whether the path leads to the file as it stands, from its document or from the top of the source.
    exact: bool
    #: How much the file's place has to do with the document's.
    closeness: tuple[int, ...]
    #: Whether the name agrees in case and padding too.
    same_name: bool


class FileFinder:
    """Paths may be from another machine, so a file is known by its name and as many folders as agree."""

    def __init__(self, names: Sequence[str], place: str) -> None:
        self.names, self.place = names, place
        self._by_name: dict[str, list[int]] = {}
        self._by_stem: dict[str, list[int]] = {}
        self._by_folder: dict[tuple[str, bool, Parts], dict[str, list[int]]] = {}
        self._best: dict[tuple[str, bool, Parts, str], list[int]] = {}
        places = set()
        for number, name in enumerate(names):
            base = _parts(name.casefold())[-1]
            self._by_name.setdefault(base, []).append(number)
            if kind := extension(base):
                self._by_stem.setdefault(loosely(base.rpartition(".")[0]), []).append(number)
            places.add((name.rpartition("/")[0], kind))
        trails = [(_folded(_parts(folder)), kind) for folder, kind in places]
        #: The names of the folders that have files directly in them.
        self.folders = {trail[-1] for trail, _ in trails if trail}
        #: Each folder's name, with each extension that occurs below it.
        self.kinds = {(folder, kind) for trail, kind in trails for folder in trail}
        self.splits = {split_kind(*trail) for trail, _ in trails} - {""}

    def knows(self, path: str, bare: bool = False) -> bool:
        """Whether any file has this name; with `bare`, this name and an extension."""
        name = "".join(_parts(path.casefold())[-1:])
        return loosely(name) in self._by_stem if bare else name in self._by_name

    def _folders_of(self, number: int) -> Parts:
        return _folded(_parts(self.names[number])[:-1])

    def _narrow(self, found: list[int], name: str, stems: bool, folders: Parts) -> tuple[list[int], Parts]:
        """Those of `found` whose folders end most like `folders`, and that end."""
        shared: Parts = ()
        for folder in reversed(folders):
            # Kept, since thousands of files can share one name.
            if (groups := self._by_folder.get((name, stems, shared))) is None:
                groups = {}
                for number in found:
                    above = self._folders_of(number)[::-1][len(shared) :]
                    groups.setdefault(above[0] if above else "", []).append(number)
                if len(found) > 8:
                    self._by_folder[name, stems, shared] = groups
            if folder not in groups:
                break
            found, shared = groups[folder], (folder, *shared)
        return found, shared

    def find(self, path: str, near: str, bare: bool = False, avoid: Parts = ()) -> PathMatch | str:
        """The likeliest file, or what is wrong. `near` is the name of the file that gives the path.

        Files in the folders `avoid` are not taken.
        """
        given = _parts(path)
        if not given:
            return "is empty"
        name, folders = given[-1].casefold(), _folded(given[:-1])
        found = self._by_name.get(name)
        if stems := (bare and not found):
            found = self._by_stem.get(loosely(name))
        if found and avoid:
            found, name = [n for n in found if not self.names[n].startswith(avoid)], f"{avoid}{name}"
        if not found:
            return f"{ABSENT} {self.place}"
        found, shared = self._narrow(found, name, stems, folders)
        written = ("/",) * bool(_ABSOLUTE.match(path)) + folders[: len(folders) - len(shared)]
        beside = _parts("/".join((posixpath.dirname(near) or ".", *given)))[:-1]

        def match(number: int) -> PathMatch:
            whole = _parts(self.names[number])
            own, base = _folded(whole[:-1]), whole[-1].rpartition(".")[0] if stems else whole[-1]
            actual = own[: len(own) - len(shared)]
            closeness = (own == _folded(beside), *_affinity(actual, near), own == folders)
            exact = bool(closeness[0] or closeness[-1])
            return PathMatch(number, written, actual, shared, given[-1], exact, closeness, base == given[-1])

        def rank(found: PathMatch) -> tuple[object, ...]:
            same_case = _parts(self.names[found.number])[:-1] in (beside, given[:-1])
            return found.closeness, same_case, found.same_name

        if len(found) == 1:
            return match(found[0])
        # Of a crowd only the closest few matter, which saves ranking it again for each missing file.
        crowd = (f"{avoid}{given[-1]}", stems, shared, near)
        if len(found) > 8 and written not in ((), ("/",)) and ".." not in written:
            if crowd not in self._best:
                self._best[crowd] = sorted(found, key=lambda number: rank(match(number)))[-2:]
            found = self._best[crowd]
        *_, second, best = sorted(map(match, found), key=rank)
        if rank(second) == rank(best):
            names = sorted(self.names[each.number] for each in (best, second))
            return f"could be {names[0]} or {names[1]}; write more of its path"
        return best


@lru_cache(4096)
def _affinity(folders: Parts, near: str) -> tuple[bool, int]:
    """`instances_val.json` lists `val2017/1.jpg` as `1.jpg`, and `rome.csv` does so for `rome/1.jpg`."""
    split, words = split_kind(near), near.casefold().rpartition(".")[0]
    named = {
        folder
        for folder in folders
        if re.search(rf"(?<![^\W_]){re.escape(folder)}(?![^\W_])", words) and folder not in SPLIT_NAMES
    }
    return bool(split) and split in map(split_kind, folders), len(named)
