"""A failure here names what a new torch has moved. Mend it in `streamkit/read/torch_internals.py`."""

import re
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import streamkit as sk
from streamkit.read.torch_internals import fetching_loader

pytestmark = pytest.mark.colab


def test_pin_memory_is_still_in_torch_utils_data_utils():
    from torch.utils.data._utils.pin_memory import pin_memory

    class Batch:
        def pin_memory(self):
            return "pinned"

    assert pin_memory({"custom": [Batch()], "text": "a"}) == {"custom": ["pinned"], "text": "a"}


def test_get_worker_info_still_reads_worker_info_of_torch_utils_data_utils(monkeypatch):
    from torch.utils.data._utils import worker

    monkeypatch.setattr(worker, "_worker_info", worker.WorkerInfo(id=1, num_workers=2, seed=3, dataset=None))
    assert get_worker_info().id == 1


def test_a_plain_loaders_batch_is_still_found_in_its_fetcher():
    class Asking(IterableDataset):
        def __iter__(self):
            yield "first"
            yield fetching_loader()

    (batch,) = DataLoader(dataset := Asking(), 2, drop_last=True, collate_fn=list)
    assert batch[1][:3] == (dataset, 2, True) and batch[1].items[0] == "first"


def test_no_other_module_imports_what_torch_keeps_private():
    package = Path(sk.__file__).parent
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]")
    users = [path.name for path in package.rglob("*.py") if private.search(path.read_text())]
    assert users == ["torch_internals.py"]
