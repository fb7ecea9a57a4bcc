"""Which rank this process is, and which share of the data that gives it."""

import os
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist

from streamkit.errors import ConfigError
from streamkit.units import whole_number


@dataclass(frozen=True)
class World:
    """A rank among `size`. Give one to a dataset to override what torch, JAX or torchrun says.

    Args:
        rank: This process's number, from 0.
        size: How many processes share each epoch.

    Example:
        >>> second_half = StreamingDataset("gs://my-bucket/pairs/train", world=World(rank=1, size=2))
    """

    rank: int = 0
    size: int = 1

    def __post_init__(self) -> None:
        if whole_number(self.rank, "rank") >= whole_number(self.size, "size", 1):
            raise ConfigError(f"World(rank={self.rank}, size={self.size}): ranks run from 0 to size - 1.")


class Placement(NamedTuple):
    """A process among all of them, and among those that need different data."""

    world: World
    data: World  # smaller where several processes hold one model, as in tensor parallelism
    on_node: int = 0  # the processes on its machine, if a trainer says

    def share(self, replication: int) -> World:
        """This process among those that read different samples. `replication` neighbours read the same."""
        per_model = self.world.size // self.data.size
        if replication > 1 and replication % per_model:
            raise ConfigError(
                f"replication={replication} does not fit the trainer's strategy, in which {per_model} ranks "
                "share one copy of the model. Leave `replication` out."
            )
        if self.world.size % replication:
            raise ConfigError(
                f"replication={replication} does not divide the {self.world.size} rank(s) that are running. "
                "Set it to the number of ranks that share one copy of the model."
            )
        copies = max(replication // per_model, 1)
        return World(self.data.rank // copies, self.data.size // copies)


_by_trainer: Placement | None = None


def set_trainer_placement(placement: Placement | None) -> None:
    """Record a trainer's placement. It comes first: `torch.distributed` may not know its strategy."""
    global _by_trainer
    _by_trainer = placement


def jax_state() -> Any:
    """What `jax.distributed` knows, if JAX is imported. Its public functions would start a back end."""
    return getattr(sys.modules.get("jax._src.distributed"), "global_state", None)


def live_placement() -> Placement | None:
    """What a trainer, `torch.distributed` or `jax.distributed` says, if one of them is running."""
    if _by_trainer:
        return _by_trainer
    jax = jax_state()
    if dist.is_available() and dist.is_initialized():
        world = World(dist.get_rank(), dist.get_world_size())
    elif jax and jax.client:
        world = World(jax.process_id, jax.num_processes)
    else:
        return None
    return Placement(world, world)


def launched_placement() -> Placement:
    """What torchrun says before a process group exists."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    world = World(int(rank), int(size)) if rank.isdigit() and size.isdigit() else World()
    return Placement(world, world)
