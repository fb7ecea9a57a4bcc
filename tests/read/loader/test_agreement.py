"""Ranks in different epochs stop and say why, and ranks that agree are left alone."""

import datetime
import itertools
import os

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import streamkit as sk
from tests.support.reading import flat, ids, in_processes
from tests.support.servers import free_port

COUNT = 409


def on_two_ranks(folder, before, in_step=True, make=sk.StreamingDataLoader, **options):
    """Each rank's samples of the epoch after `before(rank, loader)`, or its error."""
    port = free_port()

    def run(rank, barrier):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        timeout = datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timeout, 2, rank)
        loader, seen = make(sk.StreamingDataset(folder, shuffle=True), 2, **options), []
        before(rank, loader)
        try:
            for batch in loader:
                seen += flat(ids([batch]))
                if in_step:
                    dist.barrier()
        except sk.StateError as error:
            return str(error)
        except RuntimeError:  # the other rank has stopped
            return "stopped"
        finally:
            if not in_step:
                barrier.wait()
        return seen

    return in_processes(run, 2)


def looking(steps, ranks=(0,)):
    return lambda rank, loader: rank in ranks and list(itertools.islice(loader, steps))


def is_refused(found):
    return any("Call `set_epoch(epoch)` on every rank" in str(result) for result in found)


@pytest.mark.parametrize(("steps", "in_step"), [(1, True), (1, False), (5, False), (None, True)])
@pytest.mark.parametrize("make", [sk.StreamingDataLoader, DataLoader])
@pytest.mark.filterwarnings("ignore:.*are repeated at the end")
def test_a_look_on_one_rank_is_noticed(numbers, steps, in_step, make):
    assert is_refused(on_two_ranks(numbers(COUNT), looking(steps), in_step, make))


def test_a_look_through_a_plain_loaders_workers_is_noticed(numbers):
    assert is_refused(on_two_ranks(numbers(2048), looking(1), make=DataLoader, num_workers=2))


def test_a_state_that_one_rank_loads_is_noticed(numbers):
    def load(rank, loader):
        if rank:
            loader.load_state_dict(loader.state_dict() | {"position": 8})

    assert is_refused(on_two_ranks(numbers(COUNT), load))


def named_afterwards(rank, loader):
    looking(3)(rank, loader)
    loader.set_epoch(0)


def stopping_apart(rank, loader):
    looking(5 + 2 * rank, (0, 1))(rank, loader)


def after_an_earlier_run(rank, loader):
    list(sk.StreamingDataLoader(loader.dataset, 2))
    next(iter(loader))


@pytest.mark.parametrize(
    "before", [named_afterwards, looking(1, (0, 1)), stopping_apart, after_an_earlier_run]
)
def test_ranks_that_agree_on_the_epoch_go_on(numbers, before):
    assert sorted(flat(on_two_ranks(numbers(COUNT), before))) == list(range(COUNT))
