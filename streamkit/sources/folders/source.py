"""A folder or archive whose files make samples by their names: alone, with partners, or in classes."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from streamkit.errors import ConfigError
from streamkit.mds.index import Index
from streamkit.sources.accounting import check_left_out_tables
from streamkit.sources.base import Skip, Source
from streamkit.sources.files.names import extension, natural, printable
from streamkit.sources.files.source import FileReader, FileSample, FileSource
from streamkit.sources.files.values import HDF5, is_media
from streamkit.sources.folders.columns import flags, is_role, optional_flags
from streamkit.sources.folders.patterns import MISSING, Layout, SplitFiles, fill_pattern
from streamkit.sources.folders.unread import check_whole_files, refuse_by_name
from streamkit.sources.question import Question
from streamkit.sources.request import SourceRequest


def open_folder(request: SourceRequest) -> Source:
    """The source whose samples are whole files, by the user's patterns or the guessed layout."""
    layout, is_guess = request.layout, request.rows is None and not request.columns
    is_raw = isinstance(layout, Layout) and layout.patterns.keys() <= set(request.raw)
    if is_guess and not is_raw:
        refuse_by_name(request)
    if isinstance(layout, Question):
        raise layout
    source = FolderSource(request, layout)
    check_left_out_tables(request, layout.flags, layout.labelled)
    if request.rows is None and not any(map(is_media, layout.patterns.values())):
        check_whole_files(request, source, may_be_many=is_guess and not is_raw and not request.appends)
    return source


class FolderSource(FileSource):
    """The whole samples of a `Layout`, split by split, in the natural order of their keys."""

    def __init__(self, request: SourceRequest, layout: Layout) -> None:
        listing, spread = request.listing, not request.columns and len(layout.patterns) == 1
        super().__init__(request, FileReader(listing.store, request.raw, spread), layout.patterns)
        self.description, self._patterns, self._divided = layout.description, layout.patterns, request.shares
        self._keys: list[str] = []
        self._unlabelled: list[range] = []
        self._files = self._gather(layout)
        self._check_patterns(layout)
        sizes = np.append(np.frombuffer(listing.sizes, np.int64), 0)[self._files]  # MISSING finds the 0
        self.weights, self.reads = sizes.sum(axis=1) + 64.0, int((self._files != MISSING).sum())
        self.follow_archives(self._files.max(axis=1))
        self.notes = list(self._notes(layout))
        listing.leave_out(layout.unmatched + array("q", listing.sidecars), "that fit no column")
        if layout.labelled:
            labelled = (name for name, split in layout.splits.items() if split.labelled)
            classes = {_class_of(self._keys[index]) for name in labelled for index in self.splits[name]}
            self._number_classes(sorted(classes, key=natural))
        self.reader.hdf5 = all(extension(pattern) in HDF5 for pattern in layout.patterns.values())

    def _gather(self, layout: Layout) -> np.ndarray:
        """Number the whole samples, and list the others as broken. Gives each sample's files, by column."""
        optional = np.isin(list(layout.patterns), list(self.optional))
        self.splits, self.broken, gaps = {}, {}, np.zeros_like(optional)
        tables = [np.empty((0, len(optional)), np.int32)]
        for name, split in layout.splits.items():
            rows, lacking = split.sorted_rows(optional)
            required = split.has_column & ~optional
            gaps |= required & split.gaps
            span = range(len(self._keys), len(self._keys) + len(rows))
            self.splits[name] = np.arange(span.start, span.stop)
            self.broken[name] = [self._skip(name, split, row, required) for row in lacking]
            if not split.labelled:
                self._unlabelled.append(span)
            self._keys += [split.keys[row] for row in rows]
            tables.append(split.files[rows])
        skips = next(filter(None, self.broken.values()), None)
        if skips:
            offer = f" To keep such samples add {optional_flags(compress(layout.patterns, gaps))}."
            whole = dict(compress(layout.patterns.items(), ~gaps))
            if whole:
                offer += f" To do without, add {flags(whole)}."
            skips[0] = Skip(skips[0].key, skips[0].reason + offer)
        return np.concatenate(tables)

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> str:
        return self._keys[index]

    def sample(self, index: int) -> FileSample:
        key, numbers = self._keys[index], zip(self._patterns, self._files[index].tolist(), strict=True)
        files = {column: self.listing.file(number) for column, number in numbers if number != MISSING}
        labelled = self.reader.classes and not any(int(index) in span for span in self._unlabelled)
        gaps = {column: None for column in self.optional if column not in files} if self.optional else {}
        return FileSample(key, files, gaps, _class_of(key) if labelled else None)

    def _skip(self, name: str, split: SplitFiles, row: int, required: np.ndarray) -> Skip:
        key, files = split.keys[row], split.files[row]
        pattern = list(self._patterns.values())[np.argmax(required & (files == MISSING))]
        wanted, found = fill_pattern(pattern, name, key, split.labelled), self.listing[files.max()]
        reason = f"{wanted} is missing from {self.listing.url}, though {found} is there."
        return Skip(printable(key), printable(reason))

    def _check_patterns(self, layout: Layout) -> None:
        """Raise if two files fill one column of a sample, or if no file fills some column."""
        listing = self.listing
        if layout.clashes:
            first, second = sorted(listing[number] for number in layout.clashes[0])
            raise ConfigError(
                f"{first} and {second} in {listing.url} would be the same column of one sample. Remove one, "
                "or give --column patterns that tell them apart."
            )
        for files, (column, pattern) in zip(self._files.T, self._patterns.items(), strict=True):
            # An append may bring only background photos, but files that fit nothing suggest a slip.
            excused = column in self.optional and len(self) and not layout.unmatched
            if (files == MISSING).all() and not excused:
                skips = next(filter(None, self.broken.values()), None)
                if skips:
                    reason = skips[0].reason
                    raise ConfigError(f"No sample has all of its files: {reason} Check the patterns.")
                examples = listing.examples(layout.unmatched or range(len(listing)))
                raise ConfigError(
                    f"No file in {listing.url} fits {pattern!r}, the pattern of column {column!r}. Its files "
                    f"have names such as {examples}. Write the pattern as they are."
                )

    def _notes(self, layout: Layout) -> Iterator[str]:
        """What an upload prints: the patterns, and the columns that some splits or samples lack."""
        yield from (flags({column: pattern}) for column, pattern in self._patterns.items())
        for name, split in layout.splits.items():
            for column, present in zip(self._patterns, split.has_column, strict=True):
                if not present and column not in self.optional:
                    yield f"The split {name} has no {column} files, and so no such column."
            if layout.labelled and not split.labelled:
                yield f"The split {name} has no class folders, and so no label."
        for files, column in zip(self._files.T, self._patterns, strict=True):
            count = int((files == MISSING).sum())
            if count and column in self.optional:
                yield f"{count:,} sample(s) have no {column} file, and hold None there."

    def continue_from(self, base: Index) -> None:
        theirs = base.metadata.get("classes", [])
        has_classes = theirs and isinstance(theirs, list) and "label" in base.schema.names
        if has_classes and not self.reader.classes and len(self._patterns) == 1:
            self._take_folders_for_classes()

    def _take_folders_for_classes(self) -> None:
        """Label the samples by their folders.

        One folder does not show that it is a class, but the dataset that it is added to does.
        """
        ((column, pattern),) = self._patterns.items()
        head, _, tail = pattern.partition("{key}")
        outer, slash, folder = head.removesuffix("/").rpartition("/")
        if not all("/" in key for key in self._keys):
            named = head.endswith("/") and "{" not in folder and not is_role(folder)
            if not named or self._divided:  # keys that splits were chosen by must stay as they are
                move = "" if named else "Put them in a folder per class, and upload the folder above those. "
                split_folder = "{split}/" if "{split}" in head else ""
                wanted = f"{outer}{slash}" if named else split_folder
                raise ConfigError(
                    f"The dataset has classes, but the files in {self.listing.url} do not show theirs. "
                    f"{move}Add {flags({column: wanted + '{label}/{key}' + tail})}."
                )
            self._keys = [f"{folder}/{key}" for key in self._keys]
        self._unlabelled = []
        self._number_classes(sorted(set(map(_class_of, self._keys)), key=natural))

    def _number_classes(self, names: Sequence[str]) -> None:
        self.reader.classes = {name: number for number, name in enumerate(names)}
        self.metadata = {"classes": list(self.reader.classes)}


def _class_of(key: str) -> str:
    return printable(key.partition("/")[0])
