"""How many ranks share this machine, and how many cores that leaves for each."""

import os
import re
from typing import NamedTuple

from streamkit import system
from streamkit.read.loader.world import launched_placement, live_placement

_USUAL_MOST = 8  # GPUs in a machine


class Node(NamedTuple):
    """A rank's machine."""

    #: The processes of the run that are on it. Where nothing tells, all of them, up to eight.
    processes: int
    #: This rank's share of the cores.
    cores: int
    #: The ranks that read other samples through the same cache, with this one. Where nothing tells, it alone.
    ranks: range


def node_of(rank: int, ranks: int) -> Node:
    """For a rank among those that read different samples."""
    placement = live_placement() or launched_placement()
    by_slurm = _number("SLURM_STEP_TASKS_PER_NODE") if _number("SLURM_STEP_NUM_TASKS") > 1 else 0
    # torchrun comes before SLURM, since `srun` then starts only one task for each machine.
    told = (
        placement.on_node or _number("LOCAL_WORLD_SIZE") or by_slurm or _number("OMPI_COMM_WORLD_LOCAL_SIZE")
    )
    processes = told or min(ranks, _USUAL_MOST)
    # `srun` may bind each task to cores of its own, which are then not shared.
    is_bound = processes == by_slurm and system.bound_cpus() < _number("SLURM_CPUS_ON_NODE")
    cores = min(system.bound_cpus() // (1 if is_bound else processes), system.cpu_quota() // processes)
    copies = max(placement.world.size // ranks, 1)  # processes that read the same samples
    together = max(told // copies, 1)
    first = rank - rank % together
    return Node(processes, max(cores, 1), range(first, min(first + together, ranks)))


def _number(variable: str) -> int:
    """The one that it begins with, as in SLURM's `4(x2),3`; or 0."""
    match = re.match(r"\d+", os.environ.get(variable, ""))
    return int(match[0]) if match else 0
