"""What the HDF5 files of a source hold, and what of that is wrong or left out."""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from streamkit.errors import ConfigError, SampleError
from streamkit.sources.arrays.hdf5.file import Hdf5Array, Hdf5File
from streamkit.sources.arrays.hdf5.units import Hdf5Unit, find_units, holds_rows, names_classes
from streamkit.sources.base import Skip, Source, cause_of, is_skippable
from streamkit.sources.files.fetch import read_file
from streamkit.sources.files.listing import File, where
from streamkit.sources.files.names import (
    common_folder,
    extension,
    mark_splits,
    split_in,
)
from streamkit.sources.files.open_files import open_files
from streamkit.sources.folders.columns import Question, has_role, is_counted_piece, name_columns
from streamkit.sources.folders.patterns import compile_pattern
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
def reading(store: Store, file: File) -> Iterator[Hdf5File]:
    """A few files stay open for what is read next. Whatever fails is said of the file."""
    kept = open_files(store)
    try:
        if file not in kept:
            for other in [name for name in kept if isinstance(name, File)][:-_KEPT_OPEN]:
                kept.pop(other).close()
            kept[file] = Hdf5File(_stream(store, file), file.size)
        yield kept[file]
    except Exception as error:
        if not is_skippable(error) or isinstance(error, ConfigError):
            raise
        raise SampleError(f"{where(store, file)} cannot be read: {cause_of(error)}.") from None


def _stream(store: Store, file: File) -> Any:
    if not file.member:
        return open(store.folder / file.name, "rb") if store.folder else store.open(file.name, file.size)
    if file.size > _LARGEST_IN_ARCHIVE:
        size = format_size(file.size)
        raise ConfigError(f"{where(store, file)} takes {size}, and would be held in memory. Unpack it first.")
    return io.BytesIO(read_file(store, file))


class Hdf5Plan:
    """Looks into a few of the files at first, since there may be one for each of a million samples."""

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
        self.sides = {} if self.has_ids else self._sides(forms)

    def _stem(self, file: File) -> str:
        return file.name.removeprefix(self._top).rpartition(".")[0] if len(self.files) > 1 else ""

    def form(self, file: File) -> str:
        return re.sub(r"\d+", "{key}", mark_splits(file.name.removeprefix(self._top)))

    def _split(self, file: File) -> str:
        if not self._splits:
            return ""
        return self._splits[file] or re.sub(r"\W+", "_", self._stem(file).partition("/")[0])

    def _sides(self, forms: Collection[str]) -> dict[str, str]:
        """The word is empty where the arrays' own names differ."""
        columns = {self.form(file): unit.row_arrays.keys() for file, unit in self._tried}
        names = [name for own in columns.values() for name in own]
        if len(names) == len(set(names)):
            return dict.fromkeys(forms, "")
        words = name_columns({form: {extension(form)} for form in forms})
        return (
            {form: word for word, form in words.items()}
            if len(names) == len(forms) and has_role(words)
            else {}
        )

    def units(self, files: Sequence[File]) -> list[FileUnit]:
        found = []
        for file in files:
            if file not in self._outlines:
                self._outlines[file] = self._outline(file)
            for unit in self._units_in(file) if self._outlines[file] else ():
                key = "/".join(filter(None, (self._stem(file), unit.key)))
                found.append(FileUnit(file, unit._replace(split=unit.split or self._split(file), key=key)))
        return found

    def _outline(self, file: File) -> list[Hdf5Array]:
        try:
            with reading(self.store, file) as opened:
                if not (arrays := opened.outline()):
                    raise ValueError("it holds no arrays")
                return arrays
        except SampleError as error:
            self.broken[self._split(file)].append(Skip(file.name, str(error)))
            return []

    def _units_in(self, file: File) -> list[Hdf5Unit]:
        arrays, rows = self._outlines[file], self.request.rows
        if not self._chosen:
            try:
                return find_units(arrays, rows, None)
            except Question as question:
                raise Question(f"In {where(self.store, file)}, {question}") from None
        columns = {a: c for a in arrays for c, pattern in self._chosen.items() if pattern.fullmatch(a.path)}
        if lacking := self._chosen.keys() - columns.values():
            raise ConfigError(
                f"No array in {where(self.store, file)} fits the pattern of column {min(lacking)!r}. It has "
                f"{', '.join(array.path for array in arrays[:20])}. Write the pattern as one of those."
            )
        units = []
        for unit in find_units(list(columns), rows, len(self._chosen) > 1):
            uses = Counter(columns[array] for array in unit.arrays.values())
            own = {columns[a] + f".{name}" * (uses[columns[a]] > 1): a for name, a in unit.arrays.items()}
            units.append(unit._replace(arrays=own, holders={c: array.path for c, array in own.items()}))
        return units

    def holds_rows(self) -> bool:
        """Raises a `Question`."""
        if not self._tried:  # no file could be read, which the source of rows says of each
            return True
        most = max(Counter(map(self._split, self.files)).values())
        alone = not self.has_ids and (most <= max(len(self.sides), 1) or are_pieces(self.files))
        if (rows := holds_rows([unit for _, unit in self._tried], alone)) is None:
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
        if self.request.optional:
            raise ConfigError("`optional` is for samples of whole files, not for HDF5 arrays. Leave it out.")
        listing.leave_out([n for n, name in enumerate(listing) if name not in own], "beside the HDF5 files")
        source.store, source.broken, unused = self.store, dict(self.broken), []
        for file, arrays in self._outlines.items():
            for array in (array for array in arrays if (file, array.path) not in used):
                if not names_classes(array):
                    unused.append(f"{array.path} in {file.name}")
                    continue
                with reading(self.store, file) as opened:
                    names = opened.rows("names", array.path, 0, array.shape[0], False)["names"]
                if source.metadata.get("classes", names) != names:
                    raise ConfigError(f"{where(self.store, file)} has classes of its own. Upload it apart.")
                source.metadata = {"classes": names}
        if unused:
            listing.left_out.append(f"Left out {len(unused):,} array(s), such as {', '.join(unused[:3])}.")
