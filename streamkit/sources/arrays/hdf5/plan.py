"""What the HDF5 files of a source hold, and what of that is wrong or left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from streamkit.errors import ConfigError, SampleError
from streamkit.sources.arrays.hdf5.file import Hdf5Array, Hdf5File
from streamkit.sources.arrays.hdf5.units import Hdf5Unit, find_units, holds_rows, names_classes
from streamkit.sources.base import Skip, Source, reading
from streamkit.sources.files.fetch import open_file
from streamkit.sources.files.listing import File, where
from streamkit.sources.files.names import common_folder, mark_splits, split_in
from streamkit.sources.files.open_files import open_files
from streamkit.sources.folders.columns import has_role, is_counted_piece, name_columns
from streamkit.sources.folders.patterns import compile_pattern
from streamkit.sources.question import Question
from streamkit.sources.request import SourceRequest
from streamkit.stores import Store
from streamkit.units import MB, format_size

_FILES_TRIED = 8
_KEPT_OPEN = 4
_LARGEST_IN_ARCHIVE = 512 * MB


class FileUnit(NamedTuple):
    """A unit, with its file. Its `split` and `key` include what the file's name says."""

    file: File
    unit: Hdf5Unit


def are_pieces(files: Collection[File]) -> bool:
    return all(is_counted_piece(file.name) for file in files)


@contextmanager
def opened_file(store: Store, file: File) -> Iterator[Hdf5File]:
    """Open an HDF5 file, naming it in any error. A few files stay open for what is read next."""
    kept = open_files(store)
    if file.member and file.size > _LARGEST_IN_ARCHIVE:
        size = format_size(file.size)
        raise ConfigError(f"{where(store, file)} takes {size}, and would be held in memory. Unpack it first.")
    with reading(where(store, file)):
        if file not in kept:
            for other in [name for name in kept if isinstance(name, File)][:-_KEPT_OPEN]:
                kept.pop(other).close()
            kept[file] = Hdf5File(open_file(store, file, MB), file.size)
        yield kept[file]


class Hdf5Plan:
    """Decides what the samples in a source's HDF5 files are.

    Looks into a few of the files at first, since there may be one for each of a million samples.
    """

    def __init__(self, request: SourceRequest, files: Sequence[File]) -> None:
        self.request, self.store, self.files = request, request.listing.store, files
        self.broken: dict[str, list[Skip]] = defaultdict(list)
        self._chosen = {c: compile_pattern(p, keyless=True) for c, p in (request.columns or {}).items()}
        self._outlines: dict[File, list[Hdf5Array]] = {}
        self._top = common_folder([file.name for file in files])
        splits = {file: split_in(file.name.removeprefix(self._top)) for file in files}
        self._splits = splits if all(splits.values()) or len(set(splits.values())) > 2 else {}
        forms = {self.form(file): file for file in files}
        forms = forms if 1 < len(forms) <= _FILES_TRIED else {}
        tried = sorted({*files[:: len(files) // _FILES_TRIED + 1], *forms.values()})
        self._tried = self.units(tried)
        #: Whether the files have groups or arrays that are named by ids.
        self.has_ids = any(unit.key != self._stem(file) for file, unit in self._tried)
        #: If the columns lie in different files, as in `x_7.h5` and `y_7.h5`: each form of name's own word.
        self.column_of_form = {} if self.has_ids else self._columns_of_forms(forms)

    def _stem(self, file: File) -> str:
        return file.name.removeprefix(self._top).rpartition(".")[0] if len(self.files) > 1 else ""

    def form(self, file: File) -> str:
        """A file's name as a pattern, with placeholders for its numbers and its split."""
        return re.sub(r"\d+", "{key}", mark_splits(file.name.removeprefix(self._top)))

    def _split(self, file: File) -> str:
        if not self._splits:
            return ""
        return self._splits[file] or re.sub(r"\W+", "_", self._stem(file).partition("/")[0])

    def _columns_of_forms(self, forms: Collection[str]) -> dict[str, str]:
        """The column that each pattern of names holds. It is empty where the arrays' own names differ."""
        columns = {self.form(file): unit.row_arrays.keys() for file, unit in self._tried}
        names = [name for own in columns.values() for name in own]
        if len(names) == len(set(names)):
            return dict.fromkeys(forms, "")
        words = name_columns(forms)
        if len(names) == len(forms) and has_role(words):
            return {form: word for word, form in words.items()}
        return {}

    def units(self, files: Sequence[File]) -> list[FileUnit]:
        """The units in these files. A file that cannot be read is added to `broken`."""
        found = []
        for file in files:
            if file not in self._outlines:
                self._outlines[file] = self._outline(file)
            if not self._outlines[file]:
                continue
            for unit in self._units_in(file):
                key = "/".join(filter(None, (self._stem(file), unit.key)))
                found.append(FileUnit(file, unit._replace(split=unit.split or self._split(file), key=key)))
        return found

    def _outline(self, file: File) -> list[Hdf5Array]:
        try:
            with opened_file(self.store, file) as opened:
                arrays = opened.outline()
                if not arrays:
                    raise ValueError("it holds no arrays")
                return arrays
        except SampleError as error:
            self.broken[self._split(file)].append(Skip(file.name, str(error)))
            return []

    def _units_in(self, file: File) -> list[Hdf5Unit]:
        """One file's units: of all its arrays, or of those that the user's patterns choose."""
        arrays, rows = self._outlines[file], self.request.rows
        if not self._chosen:
            return find_units(arrays, rows, None, where(self.store, file))
        columns = {a: c for a in arrays for c, pattern in self._chosen.items() if pattern.fullmatch(a.path)}
        lacking = self._chosen.keys() - columns.values()
        if lacking:
            raise ConfigError(
                f"No array in {where(self.store, file)} fits the pattern of column {min(lacking)!r}. It has "
                f"{', '.join(array.path for array in arrays[:20])}. Write the pattern as one of those."
            )
        units = []
        for unit in find_units(list(columns), rows, len(self._chosen) > 1, file.name):
            uses = Counter(columns[array] for array in unit.arrays.values())
            own = {}
            for name, array in unit.arrays.items():
                column = columns[array]
                own[f"{column}.{name}" if uses[column] > 1 else column] = array
            units.append(unit._replace(arrays=own, holders={c: array.path for c, array in own.items()}))
        return units

    def holds_rows(self) -> bool:
        """Whether the arrays' rows are the samples. Raises a `Question` if their shapes do not tell."""
        if not self._tried:  # no file could be read, which the source of rows says of each
            return True
        most = max(Counter(map(self._split, self.files)).values())
        alone = not self.has_ids and (most <= max(len(self.column_of_form), 1) or are_pieces(self.files))
        rows = holds_rows([unit for _, unit in self._tried], alone)
        if rows is None:
            file, unit = max(self._tried, key=lambda found: sum(a.size for a in found.unit.arrays.values()))
            shapes = ", ".join(f"{array.path} {array.shape}" for array in list(unit.arrays.values())[:6])
            whole = "group or array" if self.has_ids else "file"
            raise Question(
                f"{where(self.store, file)} has {shapes}, which may be one sample, or a sample in each row.",
                {"For rows": "--rows", f"For a sample per {whole}": "--no-rows"},
            )
        return rows

    def finish(self, source: Source, used: Collection[tuple[File, str]]) -> None:
        """Give the source what is wrong and the names of its classes, and count what it does not use."""
        listing, own = self.request.listing, {file.name for file in self.files}
        listing.leave_out([n for n, name in enumerate(listing) if name not in own], "beside the HDF5 files")
        source.listing, source.store, source.broken, unused = listing, self.store, dict(self.broken), []
        for file, arrays in self._outlines.items():
            for array in (array for array in arrays if (file, array.path) not in used):
                if not names_classes(array):
                    unused.append(f"{array.path} in {file.name}")
                    continue
                with opened_file(self.store, file) as opened:
                    names = opened.rows("names", array.path, 0, array.shape[0], False)["names"]
                if source.metadata.get("classes", names) != names:
                    raise ConfigError(f"{where(self.store, file)} has classes of its own. Upload it apart.")
                source.metadata = {"classes": names}
        if unused:
            listing.left_out.append(f"Left out {len(unused):,} array(s), such as {', '.join(unused[:3])}.")
