"""A folder or archive whose files make samples by their names: alone, with partners, or in classes."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np

from streamkit.errors import ConfigError, SampleError
from streamkit.mds.index import Index
from streamkit.sources.arrays.hdf5.file import HDF5
from streamkit.sources.base import Skip, Source
from streamkit.sources.detect import LAST, register
from streamkit.sources.files.archives import is_compressed
from streamkit.sources.files.names import extension, natural, printable
from streamkit.sources.files.source import FileReader, FileSample, FileSource
from streamkit.sources.files.values import ARRAYS, KNOWN
from streamkit.sources.folders.columns import Question, flags, is_counted_piece, is_role, optional_flags
from streamkit.sources.folders.patterns import MISSING, Layout, SplitFiles, fill_pattern
from streamkit.sources.folders.unread import is_media, refuse_by_content, refuse_known_formats, refuse_pieces
from streamkit.sources.request import SourceRequest
from streamkit.units import MB, format_size

_SAY_WHICH = "Add --rows to make each row a sample, or --no-rows to keep each file whole."
_STORED_WHOLE = (
    "Each of the {:,} file(s) becomes one sample, since `upload` cannot look into their format. If a file "
    "holds many, give `sk.convert` a generator that yields them; if not, --no-rows silences this."
)
_LARGE_FILE = 256 * MB


@register("columns", LAST)
def open_folder(request: SourceRequest) -> Source:
    if request.rows is None and not request.columns:
        refuse_known_formats(request)
    if isinstance(request.layout, Question):
        raise request.layout
    return FolderSource(request, request.layout)


class FolderSource(FileSource):
    """The whole samples of a `Layout`, split by split, in the natural order of their keys."""

    def __init__(self, request: SourceRequest, layout: Layout) -> None:
        listing, spread = request.listing, not request.columns and len(layout.patterns) == 1
        super().__init__(request, FileReader(listing.store, request.raw, spread), layout.patterns)
        self.description, self._patterns, self._divided = layout.description, layout.patterns, request.shares
        self._keys: list[str] = []
        self._unlabelled: list[range] = []
        self._files = self._gather(layout)
        self._refuse_misfits(layout)
        sizes = np.append(np.frombuffer(listing.sizes, np.int64), 0)[self._files]  # MISSING finds the 0
        self.weights, self.reads = sizes.sum(axis=1) + 64.0, int((self._files != MISSING).sum())
        self.follow_archives(self._files.max(axis=1))
        self.notes = list(self._notes(layout))
        listing.leave_out(layout.unmatched + array("q", listing.sidecars), "that fit no column")
        if layout.labelled:
            labelled = (name for name, split in layout.splits.items() if split.labelled)
            classes = {_class_of(self._keys[index]) for name in labelled for index in self.splits[name]}
            self._number_classes(sorted(classes, key=natural))
        kinds = {extension(file.name) for file in self.sample(0).files.values()}
        self.reader.hdf5 = all(extension(pattern) in HDF5 for pattern in layout.patterns.values())
        said = request.rows is not None or request.columns or layout.patterns.keys() <= set(request.raw)
        self._may_be_many = not said and not any(map(is_media, layout.patterns.values()))
        if self._may_be_many and spread and not (layout.labelled or self.reader.hdf5 or kinds <= KNOWN):
            listing.left_out.append(_STORED_WHOLE.format(len(self)))
        # A dataset of one sample in each split is not what anybody means.
        self._alone = all(len(indices) <= 1 for indices in self.splits.values())
        self._may_be_rows = request.rows is None and kinds <= set(ARRAYS)
        if self._may_be_rows and sizes.max() > _LARGE_FILE:
            raise ConfigError(
                f"{listing.url} has array files of up to {format_size(sizes.max())}, which may hold many "
                f"samples each. {_SAY_WHICH}"
            )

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
            self._unlabelled += [] if split.labelled else [span]
            self._keys += [split.keys[row] for row in rows]
            tables.append(split.files[rows])
        if skips := next(filter(None, self.broken.values()), None):
            offer = f" To keep such samples add {optional_flags(compress(layout.patterns, gaps))}."
            skips[0] = Skip(skips[0].key, skips[0].reason + offer + layout.advice)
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

    def _refuse_misfits(self, layout: Layout) -> None:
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
                if skips := next(filter(None, self.broken.values()), None):
                    reason = skips[0].reason
                    raise ConfigError(f"No sample has all of its files: {reason} Check the patterns.")
                examples = listing.examples(layout.unmatched or range(len(listing)))
                raise ConfigError(
                    f"No file in {listing.url} fits {pattern!r}, the pattern of column {column!r}. Its files "
                    f"have names such as {examples}. Write the pattern as they are."
                )

    def _notes(self, layout: Layout) -> Iterator[str]:
        yield from (flags({column: pattern}) for column, pattern in self._patterns.items())
        for name, split in layout.splits.items():
            for column, present in zip(self._patterns, split.has_column, strict=True):
                if not present and column not in self.optional:
                    yield f"The split {name} has no {column} files, and so no such column."
            if layout.labelled and not split.labelled:
                yield f"The split {name} has no class folders, and so no label."
        for files, column in zip(self._files.T, self._patterns, strict=True):
            if column in self.optional and (count := int((files == MISSING).sum())):
                yield f"{count:,} sample(s) have no {column} file, and hold None there."
        if any(is_compressed(member.archive) for member in islice(self.listing.members.values(), 1)):
            steps = np.abs(np.diff(self._files[np.argsort(self._files.max(axis=1))], axis=0))
            if steps.size and (steps > 1000).mean() > 0.1:
                yield (
                    "A sample's files lie far apart in the compressed archive, so it is read many times "
                    "over. As a .zip or a plain .tar it would be read once."
                )

    def probe(self, indices: Sequence[int]) -> Iterable[Any]:
        files = [self.sample(index).files for index in indices] if self._may_be_many else []
        for file in (file for own in files for file in own.values() if file.size > _LARGE_FILE):
            refuse_by_content(self.listing, file, b"", suspect=True)
        results = list(super().probe(indices))
        shapes = [_shapes(sample) for sample in results if not isinstance(sample, SampleError)]
        if (
            self._may_be_rows
            and shapes
            and all(_look_like_rows(one, self._alone and self._may_be_many) for one in shapes)
        ):
            listed = ", ".join(f"{name} {shape}" for name, shape in shapes[0].items())
            raise ConfigError(
                f"The arrays in {self.listing.url} share their first axis ({listed}), so each file may hold "
                f"many samples. {_SAY_WHICH}"
            )
        for own, sample in zip(files, results, strict=False):
            for column, file in own.items() if isinstance(sample, dict) else ():
                value = sample.get(column, sample)  # a file's dict is spread over the columns
                if len(self._patterns) == 1 and not self.reader.classes:
                    refuse_pieces(self.listing, file, value)
                refuse_by_content(self.listing, file, value, self._alone or is_counted_piece(file.name))
        return results

    def continue_from(self, base: Index) -> None:
        self._may_be_many = False  # the dataset shows what such files are
        theirs = base.metadata.get("classes", [])
        has_classes = theirs and isinstance(theirs, list) and "label" in base.schema.names
        if has_classes and not self.reader.classes and len(self._patterns) == 1:
            self._take_folders_for_classes()

    def _take_folders_for_classes(self) -> None:
        """One folder does not show that it is a class, but the dataset that it is added to does."""
        ((column, pattern),) = self._patterns.items()
        head, _, tail = pattern.partition("{key}")
        outer, slash, folder = head.removesuffix("/").rpartition("/")
        if not all("/" in key for key in self._keys):
            named = head.endswith("/") and "{" not in folder and not is_role(folder)
            if not named or self._divided:  # keys that splits were chosen by must stay as they are
                move = "" if named else "Put them in a folder per class, and upload the folder above those. "
                wanted = f"{outer}{slash}" if named else "{split}/" * ("{split}" in head)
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


def _shapes(sample: Mapping[Any, Any]) -> dict[Any, tuple[int, ...]]:
    return {name: tuple(value.shape) for name, value in sample.items() if hasattr(value, "shape")}


def _look_like_rows(shapes: Mapping[Any, tuple[int, ...]], alone: bool) -> bool:
    """A first axis in common that is neither an image's channels nor the height of an image and a mask."""
    firsts, seconds = {shape[:1] for shape in shapes.values()}, {shape[1:2] for shape in shapes.values()}
    return len(firsts) == 1 and firsts.pop() > (4,) and (len(seconds) > 1 or (alone and seconds != {()}))
