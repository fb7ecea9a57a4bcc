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
    """The machine of `rank`, which is one of so many `ranks` that read different samples."""
    placement = live_placement() or launched_placement()
    # Where torchrun starts the ranks, SLURM's tasks are only the launchers.
    are_tasks = _number("SLURM_NTASKS") in {ranks, placement.world.size} - {1}
    tasks = cpus_per_task = 0
    if are_tasks:
        tasks = _number("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
        cpus_per_task = _number("SLURM_CPUS_PER_TASK")
    told = placement.on_node or _number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE") or tasks
    processes = told or min(ranks, _USUAL_MOST)
    # `srun` may bind each task to cores of its own, which are then not shared.
    own = min(cpus_per_task, system.bound_cpus())
    cores = own or system.cpus() // processes
    copies = max(placement.world.size // ranks, 1)  # processes that read the same samples
    together = max(told // copies, 1)
    first = rank - rank % together
    return Node(processes, max(cores, 1), range(first, min(first + together, ranks)))


def _number(*variables: str) -> int:
    """What the first of them that is set begins with, as in SLURM's `4(x2),3`; or 0."""
    matches = (re.match(r"\d+", os.environ.get(name, "")) for name in variables)
    return next((int(match[0]) for match in matches if match), 0)
