"""`LocalDataset`."""

from typing import Any

from torch.utils.data import Dataset

from streamkit.read.dataset.dataset import StreamingDataset
from streamkit.read.dataset.indexing import Indexable
from streamkit.read.dataset.subclass import refuse_assignment
from streamkit.stores import Location


class LocalDataset(Indexable, Dataset[Any]):
    """An MDS folder as a map-style dataset, for any sampler.

    Args:
        local: The folder, which is read in place.
        split: A subfolder, such as "train".
        **options: As for `StreamingDataset`.

    Example:
        >>> loader = torch.utils.data.DataLoader(LocalDataset("pairs", "train"), 64, shuffle=True)
    """

    def __init__(self, local: Location, split: str | None = None, **options: Any) -> None:
        self.local, self.split = local, split
        self._dataset = StreamingDataset(local=local, split=split, **options)
        self.num_samples = self._dataset.size

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_dataset"):
            refuse_assignment(self, name, self._dataset.data_description.options, LocalDataset)
        super().__setattr__(name, value)

    @property
    def size(self) -> int:
        return self._dataset.size

    def __len__(self) -> int:
        return self._dataset.size

    def get_item(self, sample_id: int) -> Any:
        return self._dataset.get_item(sample_id)
