"""Every private interface of torch that streamkit uses. A test names the one that a new torch has moved."""

from contextlib import suppress
from typing import Any, NamedTuple

from torch.distributed import distributed_c10d as c10d
from torch.utils.data._utils import pin_memory as torch_pinning
from torch.utils.data._utils import worker as torch_worker

from streamkit.read.trainers import running


def pin_memory(batch: Any) -> Any:
    """Pin as `DataLoader` does: through any containers, and by a custom batch's own `pin_memory`."""
    return torch_pinning.pin_memory(batch)


def set_worker_info(number: int, count: int, seed: int, dataset: Any) -> None:
    """Have `get_worker_info()` answer in this process."""
    info = torch_worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)
    torch_worker._worker_info = info


class PlainLoader(NamedTuple):
    """A plain `DataLoader`, as it fetches a batch."""

    dataset: Any
    batch_size: int
    drop_last: bool
    items: list[Any]  # of that batch, so far
    collate_fn: Any


def fetching_loader() -> PlainLoader | None:
    """The plain `DataLoader` that is making a batch from the caller's items, here or for its parent."""
    for frame in running("torch.utils.data._utils.fetch")[:1]:
        variables = frame.f_locals
        fetcher = variables["self"]
        if fetcher.auto_collation and hasattr(fetcher, "dataset_iter"):
            size = len(variables["possibly_batched_index"])
            return PlainLoader(
                fetcher.dataset, size, fetcher.drop_last, variables["data"], fetcher.collate_fn
            )
    return None


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return c10d._get_default_store()


def collectives(every_group: bool = False) -> int:
    """How many collective operations this rank has begun. Asking involves no other rank."""
    count = 0
    groups: list[Any] = list(c10d._world.pg_map) if every_group else [c10d._get_default_group()]
    for group in groups:
        with suppress(RuntimeError):  # gloo and NCCL count them, but not every back end does
            count += group._get_sequence_number_for_group()
    return count
