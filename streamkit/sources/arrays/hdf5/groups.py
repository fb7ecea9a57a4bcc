"""HDF5 files with a group or an array for each sample."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamkit.errors import SampleError
from streamkit.sources.arrays.hdf5.plan import FileUnit, Hdf5Plan, opened_file
from streamkit.sources.base import Source, single, with_key
from streamkit.sources.files.listing import where
from streamkit.sources.files.names import natural, text_hash
from streamkit.sources.identity import spell_listing
from streamkit.stores import Store


@dataclass
class Hdf5GroupReader:
    """Reads units that are a sample each."""

    store: Store
    raw: Collection[str]
    classes: dict[str, int]

    def read_many(self, units: Sequence[FileUnit]) -> Iterator[Any]:
        samples: dict[int, Any] = {}
        for place, (file, unit) in sorted(enumerate(units), key=lambda pair: pair[1].file.name):
            try:
                with opened_file(self.store, file) as opened:
                    parts = [opened.fields(column, path, self.raw) for column, path in unit.holders.items()]
                fields = {name: value for part in parts for name, value in part.items()}
                if unit.label:
                    fields["label_" if "label" in fields else "label"] = self.classes[unit.label]
                samples[place] = with_key(unit.key, fields)
            except SampleError as error:
                samples[place] = error
        return map(samples.pop, range(len(units)))

    def describe(self, found: FileUnit) -> str:
        return f"{' and '.join(found.unit.holders.values())} in {where(self.store, found.file)}"


class Hdf5GroupSource(Source):
    """A sample for each group or array."""

    description = "an HDF5 group or array for each sample"

    def __init__(self, plan: Hdf5Plan) -> None:
        units = plan.units(plan.files)
        plan.finish(self, {(file, array.path) for file, unit in units for array in unit.arrays.values()})
        names = sorted({unit.label for _, unit in units} - {""}, key=natural)
        self._reader = Hdf5GroupReader(
            plan.store, plan.request.raw, {name: n for n, name in enumerate(names)}
        )
        if names:
            self.metadata = {"classes": names}
        self._units = [FileUnit(file, unit._replace(arrays={})) for file, unit in units]
        splits = np.array([found.unit.split for found in units])
        self.splits = {str(name): np.flatnonzero(splits == name) for name in np.unique(splits)}
        self.weights = np.array([64.0 + sum(a.size for a in found.unit.arrays.values()) for found in units])
        self.reads = len(units)

    def __len__(self) -> int:
        return len(self._units)

    def __getitem__(self, index: int) -> Any:
        return single(self._reader.read_many([self._units[index]]))

    def key(self, index: int) -> str:
        return self._units[index].unit.key

    def version(self, index: int) -> int:
        return text_hash(self.key(index) + spell_listing([self._units[index].file]))

    def describe(self, index: int) -> str:
        return self._reader.describe(self._units[index])

    def worker_reader(self) -> Hdf5GroupReader:
        return self._reader

    def addresses(self, indices: Sequence[int]) -> list[FileUnit]:
        return [self._units[index] for index in indices]
