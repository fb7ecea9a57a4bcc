"""`device`, `batch_transform` and pinning. The `meta` device takes a GPU's way through the threads."""

import collections
import dataclasses
import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import streamkit as sk
from tests.support.reading import ids, loaders, unchanged

needs_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
DEVICES = ["cpu", "meta", pytest.param("cuda", marks=needs_cuda)]
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


def nested(samples):
    x = torch.stack([sample["x"] for sample in samples])
    return {"pair": Pair(x, [x, "text"]), "record": Record(x), "packed": pack_sequence(list(x))}


@pytest.mark.parametrize("device", DEVICES)
def test_every_tensor_arrives_on_the_device(numbers, device):
    (loader,) = loaders(numbers(24, 3), 1, 8, loader={"device": device, "collate_fn": nested})
    batches = list(loader)
    for batch in batches:
        pair, packed = batch["pair"], batch["packed"]
        tensors = [pair.first, pair.second[0], batch["record"].x, packed.data]
        assert {tensor.device.type for tensor in tensors} == {device} and pair.second[1] == "text"
        assert packed.batch_sizes.is_cpu
    assert len(batches) == 3


class ByAttribute(dict):
    @property
    def to(self):
        return self["to"]


@pytest.mark.parametrize("kind", [ByAttribute, collections.namedtuple("Letter", "to")])
def test_a_field_named_to_is_not_taken_for_the_method(numbers, kind):
    options = {"device": "meta", "collate_fn": lambda _: kind(to=torch.ones(1))}
    assert all(batch.to.is_meta for batch in loaders(numbers(24, 3), 1, 8, loader=options)[0])


class Watched(torch.Tensor):
    """Notes which thread moves it first, and when."""

    def to(self, *_, **__):
        self.moved.setdefault(self.step, threading.current_thread())
        self.signal.release()
        return self


def test_a_batch_is_copied_off_the_training_thread_while_the_one_before_is_in_use(numbers):
    moved, signal, steps = {}, threading.Semaphore(0), itertools.count()

    def collate(_):
        batch = torch.zeros(1).as_subclass(Watched)
        vars(batch).update(moved=moved, signal=signal, step=next(steps))
        return batch

    # Small batches are made in bundles, so the third is there as soon as the second is.
    (loader,) = loaders(numbers(103), 1, 1, loader={"device": "meta", "collate_fn": collate})
    iterator = iter(loader)
    assert [next(iterator).step for _ in range(2)] == [0, 1]
    while 2 not in moved:
        assert signal.acquire(timeout=60)
    assert 3 not in moved and threading.current_thread() not in moved.values()
    assert loader.state_dict()["position"] == 2


def test_an_error_in_the_batch_ahead_waits_for_its_turn(numbers):
    failures = [ZeroDivisionError()]

    def collate(samples):
        if samples[0]["id"] == 2 and failures:
            raise failures.pop()
        return samples[0]["id"]

    (loader,) = loaders(numbers(103), 1, 1, shuffle=False, loader={"device": "meta", "collate_fn": collate})
    iterator = iter(loader)
    assert [next(iterator), next(iterator)] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert list(loader) == list(range(2, 103))


class Mix:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, batch):
        x = batch["x"]
        shares = (
            torch.rand((), device=x.device).item(),
            torch.rand(()).item(),
            random.random(),
            self.rng.random(),
        )
        return x.device.type, batch["id"].tolist(), shares


class OwnIter(sk.StreamingDataset):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("kind", [sk.StreamingDataset, OwnIter])
@pytest.mark.parametrize("device", [DEVICES[0], DEVICES[2]])
def test_a_batch_transform_follows_the_position_and_resumes_exactly(numbers, device, kind):
    def loader(rank=0, workers=0):
        dataset = kind(numbers(24, 3), shuffle=True, transform=unchanged, world=sk.World(rank, 2))
        return sk.StreamingDataLoader(dataset, 4, num_workers=workers, device=device, batch_transform=Mix())

    whole, stopped, resumed = loader(), loader(workers=2), loader()
    torch.manual_seed(3)
    expected = torch.rand((), device=device)
    torch.manual_seed(3)
    first, second, other_rank = list(whole), list(whole), list(loader(1))
    assert kind is OwnIter or torch.rand((), device=device) == expected  # torch's own loader draws a seed
    assert {batch[0] for batch in first} == {device}
    assert len({share for batch in first + second + other_rank for share in batch[2]}) == 9 * 4
    assert next(iter(stopped)) == first[0]
    resumed.load_state_dict(stopped.state_dict())
    assert list(resumed) == first[1:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "'gpu' is not a device"),
        ({"device": "cuda:99"}, "does not exist"),
        ({"batch_transform": [Mix]}, "must be a function"),
    ],
)
def test_wrong_arguments_are_named(numbers, options, message):
    with pytest.raises(sk.ConfigError, match=message):
        loaders(numbers(24, 3), 1, 8, loader=options)


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_changes_no_batch_and_pins_where_there_is_a_gpu(numbers, workers):
    data = numbers(320, 16, 1 << 16)
    batches = list(loaders(data, 1, 16, workers, loader={"pin_memory": True})[0])
    assert ids(batches) == ids(loaders(data, 1, 16)[0])
    assert {batch["x"].is_pinned() for batch in batches} == {torch.cuda.is_available()}


@needs_cuda[0]
@needs_cuda[1]
@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}])
def test_a_batch_is_not_overwritten_while_the_gpu_is_behind(numbers, options):
    data, busy, sums = numbers(320, 16, 1 << 16), torch.ones(4096, 4096, device="cuda"), []
    for batch in loaders(data, 1, 16, loader=options)[0]:
        for _ in range(4):
            busy @ busy
        sums.append(batch["x"].to("cuda", non_blocking=True).mean(1))
    assert [batch.round().long().tolist() for batch in sums] == ids(loaders(data, 1, 16)[0])


@needs_cuda[0]
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", [sk.StreamingDataset, OwnIter])
def test_the_training_threads_current_gpu_is_left_alone(numbers, kind):
    (batch,) = sk.StreamingDataLoader(kind(numbers(24, 3)), 24, device="cuda:1")
    assert (batch["x"].device.index, torch.cuda.current_device()) == (1, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_numpy_batches_are_arrays_on_the_same_memory(numbers, workers):
    made = []

    def collate(samples):
        made.append(torch.stack([sample["x"] for sample in samples]))
        return {"pair": Pair(made[-1], [made[-1][0], "text"]), "record": Record(made[-1])}

    dataset = sk.StreamingDataset(numbers(16), shuffle=True)
    options = {"num_workers": workers, "batch_format": "numpy"}
    loader = sk.StreamingDataLoader(
        dataset, 4, batch_transform=lambda b: b | {"saw": type(b["x"])}, **options
    )
    for arrays, tensors in zip(loader, sk.StreamingDataLoader(dataset, 4), strict=True):
        assert type(arrays["id"]) is type(arrays["x"]) is arrays["saw"] is np.ndarray
        assert arrays["x"].dtype == np.float32 and np.array_equal(arrays["x"], tensors["x"].numpy())
    loader.close()
    batch = next(iter(sk.StreamingDataLoader(dataset, 4, collate_fn=collate, batch_format="numpy")))
    for array in (batch["pair"].first, batch["pair"].second[0], batch["record"].x):
        assert array.ctypes.data == made[0].data_ptr()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_format": "jax"}, "Use 'torch' or 'numpy'"),
        ({"batch_format": "numpy", "device": "meta"}, "device_put"),
    ],
)
def test_a_batch_format_that_cannot_be_is_refused(numbers, options, message):
    with pytest.raises(sk.ConfigError, match=message):
        sk.StreamingDataLoader(sk.StreamingDataset(numbers(16)), 4, **options)
