"""Generators that a transform keeps for itself, and the seeds that workers start with."""

import functools
import importlib
import itertools
import os
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import streamkit as sk
from streamkit.reachable import reachable
from tests.support.extras import need_fork, need_module
from tests.support.reading import loaders

GENERATORS = {
    "numpy": (np.random.default_rng, lambda rng: rng.random()),
    "philox": (lambda: np.random.Generator(np.random.Philox()), lambda rng: rng.random()),
    "legacy": (np.random.RandomState, lambda rng: rng.rand()),
    "python": (random.Random, lambda rng: rng.random()),
    "torch": (torch.Generator, lambda rng: torch.rand((), generator=rng, dtype=torch.float64).item()),
}
MODULE_GENERATOR = np.random.default_rng()


class Noise:
    def __init__(self, kind="numpy"):
        self.parts = {"deep": [GENERATORS[kind][0]()]}
        self.kind = kind

    def __call__(self, _):
        return GENERATORS[self.kind][1](self.parts["deep"][0])


class SlottedNoise:
    __slots__ = ("draw",)

    def __init__(self):
        self.draw = random.Random().random

    def __call__(self, _):
        return self.draw()


class SharedNoise(torch.nn.Module):
    rng = np.random.default_rng()

    def forward(self, _):
        return self.rng.random()


def from_module(_):
    return MODULE_GENERATOR.random()


def in_closure():
    rng = np.random.default_rng()
    return lambda _: rng.random()


TRANSFORMS = {kind: functools.partial(Noise, kind) for kind in GENERATORS} | {
    "slots": SlottedNoise,
    "class": lambda: torch.nn.Sequential(SharedNoise()),
    "global": lambda: lambda value: from_module(value),
    "closure": in_closure,
    "partial": lambda: functools.partial(lambda rng, _: rng.random(), random.Random()),
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    out, grid = tmp_path_factory.mktemp("pairs"), np.arange(32 * 32, dtype=np.float32).reshape(32, 32)
    with sk.MDSWriter(out) as writer:
        for _ in range(12):
            writer.write({"A": grid, "B": grid})
    return out


def drawn(batches):
    return [pair for batch in batches for pair in zip(batch["A"].tolist(), batch["B"].tolist(), strict=True)]


@pytest.mark.parametrize("kind", TRANSFORMS)
def test_a_transforms_own_generator_follows_the_position(pairs, kind):
    def loader(workers=0, batch_size=4):
        dataset = sk.StreamingDataset(pairs, transform={("A", "B"): TRANSFORMS[kind]()})
        return sk.StreamingDataLoader(dataset, batch_size, num_workers=workers)

    alone, stopped, resumed = loader(), loader(), loader()
    first, second = drawn(alone), drawn(alone)
    assert all(a == b for a, b in first) and len({*first, *second}) == 24
    assert drawn(loader(2, 6)) == first
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert drawn(resumed) == first[4:]
    sample = alone.dataset[0]
    assert sample["A"] == sample["B"] != alone.dataset[0]["A"]


@pytest.mark.parametrize("kind", [sk.StreamingDataLoader, DataLoader])
def test_two_generators_stay_independent_and_are_found_in_a_spawned_worker(pairs, kind, warm_spawn):
    def loader(**options):
        transform = {"A": Noise(), "B": from_module}
        return kind(sk.StreamingDataset(pairs, transform=transform, batch_size=4), 4, **options)

    context = "spawn" if kind is sk.StreamingDataLoader else "fork"
    expected = drawn(loader())
    assert len(set(itertools.chain(*expected))) == 24
    assert drawn(loader(num_workers=1, multiprocessing_context=context)) == expected


class Noisy(sk.StreamingDataset):
    def __getitem__(self, index):
        return {"A": self.noise(index), "B": 0}


def test_a_subclass_and_a_collate_fn_are_seeded_too(pairs):
    def epoch(workers):
        dataset, noise = Noisy(pairs), Noise()
        dataset.noise = Noise("python")
        loader = sk.StreamingDataLoader(dataset, 2, num_workers=workers, collate_fn=lambda s: (s, noise(s)))
        return list(loader)

    assert epoch(0) == epoch(2)


def test_a_generator_that_the_training_loop_shares_is_left_as_it_was(pairs):
    before = MODULE_GENERATOR.bit_generator.state
    list(sk.StreamingDataLoader(sk.StreamingDataset(pairs, transform=from_module), 4))
    assert MODULE_GENERATOR.bit_generator.state == before


def test_albumentations_crops_a_pair_in_one_place_on_any_workers(pairs, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = need_module("albumentations")

    def corners(workers):
        crop = albumentations.Compose([albumentations.RandomCrop(1, 1)])
        dataset = sk.StreamingDataset(pairs, transform={("A", "B"): lambda a: crop(image=a)["image"].item()})
        return drawn(sk.StreamingDataLoader(dataset, 12, num_workers=workers))

    expected = corners(0)
    assert all(a == b for a, b in expected) and len(set(expected)) > 8 and corners(2) == expected


AT_START = []


def note_seeds(_):
    info = get_worker_info()
    assert torch.initial_seed() == info.seed
    AT_START[:] = info.seed - info.id, np.random.rand(), random.random(), torch.rand(()).item()


def seeds_of(loader):
    return {seeds for batch in loader for seeds in batch}


def starting(data, ranks=1, **options):
    options |= {"worker_init_fn": note_seeds, "persistent_workers": False, "collate_fn": list}
    return loaders(data, ranks, 8, 2, transform=lambda _: tuple(AT_START), loader=options)


def test_workers_start_with_seeds_of_their_own_by_rank_and_epoch(numbers):
    ranks = starting(numbers(103), 2)
    runs = [seeds_of(loader) for loader in ranks for _ in range(2)]
    bases = [{seeds[0] for seeds in run} for run in runs]
    assert all(len(base) == 1 for base in bases) and len(set.union(*bases)) == 4
    workers = set.union(*runs)
    assert len({number for seeds in workers for number in seeds[1:]}) == 3 * len(workers) > 12


def test_a_generator_decides_the_workers_seeds(numbers):
    def base(seed):
        return seeds_of(*starting(numbers(103), generator=torch.Generator().manual_seed(seed))).pop()[0]

    assert base(1) == base(1) != base(2)


class LazyNoise:
    """Makes its generator at the first call in each process, as many do to keep workers apart."""

    owner = None

    def __call__(self, _):
        if self.owner != os.getpid():
            self.owner, self.rng = os.getpid(), np.random.default_rng()
        return self.rng.random()


def lazily_cached():
    generator = functools.cache(np.random.default_rng)
    return lambda _: generator().random()


def lazily_on_the_thread():
    local = threading.local()
    return lambda _: vars(local).setdefault("rng", random.Random()).random()


@pytest.mark.parametrize("kind", [sk.StreamingDataLoader, DataLoader])
@pytest.mark.parametrize("make", [LazyNoise, lazily_cached, lazily_on_the_thread])
def test_a_generator_made_in_the_first_call_is_seeded_for_that_sample_too(pairs, kind, make):
    def dataset():
        return sk.StreamingDataset(pairs, transform={("A", "B"): make()}, batch_size=4)

    expected, used = drawn(kind(dataset(), 4)), dataset()
    assert all(a == b for a, b in expected) and len(set(expected)) == 12
    assert drawn(kind(dataset(), 4, num_workers=2, multiprocessing_context=need_fork())) == expected
    assert len(set(used[0].values())) == 1
    assert drawn(kind(used, 4, num_workers=1)) == expected


def test_a_generator_may_be_replaced_between_samples_taken_by_number(pairs):
    noise = Noise()
    dataset = sk.LocalDataset(pairs, transform={("A", "B"): noise})
    for number in range(12):
        noise.parts["deep"][0] = np.random.default_rng()
        assert len(set(dataset[number].values())) == 1


def test_a_batch_transforms_generator_may_be_replaced_between_epochs(pairs):
    def second_epoch():
        noise = Noise()
        loader = sk.StreamingDataLoader(sk.StreamingDataset(pairs), 2, batch_transform=noise)
        list(loader)
        noise.parts["deep"][0] = np.random.default_rng()
        return list(loader)

    assert second_epoch() == second_epoch()


def test_a_library_outside_site_packages_is_not_searched_for_generators(tmp_path, monkeypatch):
    """Searching one as large as torch takes seconds. A project's own package beside no record is searched."""
    code = (
        "import random\nRNG = random.Random()\nclass Noise:\n    def __call__(self, _): return RNG.random()\n"
    )
    found = {}
    for name in ("installed_elsewhere", "own_project"):
        (tmp_path / name / name).mkdir(parents=True)
        (tmp_path / name / name / "__init__.py").write_text(code)
        if name == "installed_elsewhere":
            (tmp_path / name / f"{name}-1.0.dist-info").mkdir()
        monkeypatch.syspath_prepend(tmp_path / name)
        package = importlib.import_module(name)
        found[name] = any(value is package.RNG for value in reachable([package.Noise()], avoid=()))
    assert found == {"installed_elsewhere": False, "own_project": True}
