"""What the sources that hold a record of each sample have in common."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from streamkit.sources.base import Skip
from streamkit.sources.files.source import FileReader, FileSample, FileSource
from streamkit.sources.identity import spell_fields
from streamkit.sources.request import SourceRequest


class ListedSource(FileSource):
    """Samples that are given one by one to `add` or `refuse`, before `finish`."""

    def __init__(self, request: SourceRequest, reader: FileReader, columns: Collection[str]) -> None:
        super().__init__(request, reader, columns)
        self.notes: list[str] = []
        self.broken: dict[str, list[Skip]] = {}
        #: The files that are accounted for, by their numbers in the listing.
        self.used: set[int] = set()
        self._samples: list[FileSample] = []
        self._firsts: list[int] = []
        self._indices: dict[str, list[int]] = defaultdict(list)

    def add(self, split: str, key: str, numbers: Mapping[str, int], fields: Mapping[str, Any]) -> None:
        """`numbers` has the sample's files by column."""
        self.used.update(numbers.values())
        self._indices[split].append(len(self))
        self._firsts.append(min(numbers.values(), default=0))
        self._samples.append(FileSample(key, {c: self.listing.file(n) for c, n in numbers.items()}, fields))

    def refuse(self, split: str, skip: Skip, numbers: Iterable[int] = ()) -> None:
        self.used.update(numbers)
        self.broken.setdefault(split, []).append(skip)

    def finish(self, documents: Collection[str] = ()) -> None:
        """Count the files that are neither used nor `documents`, and work out what planning needs."""
        self.splits = {name: np.array(indices) for name, indices in sorted(self._indices.items())}
        self.weights = np.fromiter(map(_weight, self._samples), float)
        self.reads = sum(len(sample.files) for sample in self._samples)
        self.follow_archives(self._firsts)
        for column in self.optional:
            count = sum(sample.fields.get(column, False) is None for sample in self._samples)
            if count:
                self.notes.append(f"{count:,} sample(s) have no {column} file, and hold None there.")
        unlisted = [n for n, name in enumerate(self.listing) if n not in self.used and name not in documents]
        self.listing.leave_out(unlisted, "that are not listed")

    def __len__(self) -> int:
        return len(self._samples)

    def key(self, index: int) -> str:
        return self._samples[index].key

    def sample(self, index: int) -> FileSample:
        return self._samples[index]


def _weight(sample: FileSample) -> int:
    return sum(file.size for file in sample.files.values()) + len(spell_fields(sample.fields)) + 64
