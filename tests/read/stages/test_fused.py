"""Fused transforms through a dataset and its loaders."""

import io
import itertools
import random

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

import streamkit as sk
from tests.support.augmenting import pairs_recipe

COUNT = 24


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    out, rng = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    with sk.MDSWriter(out, size_limit="400KB") as writer:
        for number in range(COUNT):
            image, file = torch.from_numpy(rng.random((3, 40, 48), np.float32)), io.BytesIO()
            Image.fromarray(rng.integers(0, 256, (50 + number, 60, 3), np.uint8)).save(file, "JPEG")
            writer.write({"id": number, "A": image, "B": image, "photo": Image.open(file)})
    return out


def photo_recipe(*more):
    choice = transforms.RandomChoice([transforms.RandomHorizontalFlip(1), transforms.RandomVerticalFlip(1)])
    return transforms.Compose([transforms.RandomResizedCrop(16), choice, *more, transforms.ToTensor()])


def noisy(image):
    return image + random.random() + np.random.rand() + torch.rand(())


TRANSFORMS = {
    "columns": lambda: {"A": pairs_recipe(), "B": pairs_recipe(v2), "photo": photo_recipe()},
    "shared": lambda: {("A", "B"): pairs_recipe(), "photo": photo_recipe()},
    "twice": lambda: {
        ("A", "B"): transforms.RandomResizedCrop((40, 48)),
        "A": pairs_recipe(),
        "photo": photo_recipe(),
    },
    "unknown": lambda: {("A", "B"): pairs_recipe(), "photo": photo_recipe(transforms.RandomRotation(9))},
    "function": lambda: {"A": pairs_recipe(), "B": noisy, "photo": photo_recipe()},
}


def loader(data, transform, batch_size=8, workers=0, kind=sk.StreamingDataLoader, **options):
    dataset = sk.StreamingDataset(data, shuffle=True, transform=transform, **options)
    return kind(dataset, batch_size, num_workers=workers)


def by_id(batches):
    batches = list(batches)
    order = torch.cat([batch["id"] for batch in batches]).argsort()
    return {name: torch.cat([batch[name] for batch in batches])[order] for name in batches[0]}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_augmentation_is_the_same_with_the_same_bits_on_any_topology(pairs, name):
    make = TRANSFORMS[name]
    expected = by_id(loader(pairs, make()))
    torch.testing.assert_close(
        expected, by_id(loader(pairs, make(), compile_transform=False)), rtol=0, atol=1e-4
    )
    assert torch.equal(expected["A"], expected["B"]) == (name in ("shared", "unknown"))
    stopped, resumed = loader(pairs, make(), 6), loader(pairs, make(), 5, 2)
    begun = list(itertools.islice(stopped, 1))
    resumed.load_state_dict(stopped.state_dict())
    ranks = [batch for rank in range(2) for batch in loader(pairs, make(), 3, world=sk.World(rank, 2))]
    for batches in (itertools.chain(begun, resumed), ranks, loader(pairs, make(), 4, 1, DataLoader)):
        torch.testing.assert_close(by_id(batches), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("second", "compiled", "workers"), [(None, True, 0), (None, False, 2), (noisy, True, 2)]
)
def test_threads_replace_two_workers_only_when_no_python_step_is_left(pairs, second, compiled, workers):
    before, transform = set(psutil.Process().children()), {"A": pairs_recipe(), "B": second}
    running = loader(pairs, transform, workers=2, columns=["A", "B"], compile_transform=compiled)
    assert len(list(running)) == 3 and len(set(psutil.Process().children()) - before) == workers


def test_threads_leave_the_training_loops_random_numbers_alone(pairs):
    def draws(batches):
        torch.manual_seed(0), random.seed(0)
        return [(torch.rand(()).item(), random.random()) for _ in batches for _ in range(50)]

    assert draws(loader(pairs, TRANSFORMS["columns"](), 2)) == draws(range(COUNT // 2))


def test_a_change_to_the_recipe_holds_from_the_next_batch(pairs):
    def epochs(**options):
        recipe, sizes = photo_recipe(), itertools.cycle([8, 8, 12, 16, 16])
        running = loader(pairs, {"photo": recipe}, **options)
        for batch in itertools.chain(running, running):
            yield batch["photo"]
            recipe.transforms[0].size = (next(sizes),) * 2

    fused = list(epochs())
    assert [batch.shape[-1] for batch in fused] == [16, 8, 8, 12, 16, 16]
    torch.testing.assert_close(fused, list(epochs(compile_transform=False)), rtol=0, atol=1e-4)


def test_results_of_several_sizes_are_listed_or_padded(pairs):
    transform = {"photo": transforms.Compose([transforms.Resize(20), transforms.ToTensor()])}
    fused, plain = (
        sk.StreamingDataset(pairs, transform=transform, columns=["photo"], compile_transform=on)
        for on in (True, False)
    )
    for pad in (False, True):
        ours, theirs = (list(sk.StreamingDataLoader(dataset, 12, pad=pad)) for dataset in (fused, plain))
        assert isinstance(ours[0]["photo"], list) != pad
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_a_sample_that_torchvision_refuses_is_named_or_skipped(pairs):
    transform = {"photo": transforms.Compose([transforms.RandomCrop((52, 20)), transforms.ToTensor()])}
    with pytest.raises(sk.SampleError, match=r"Sample [01] .*larger than input image size"):
        list(loader(pairs, transform))
    fused, plain = (
        by_id(loader(pairs, transform, on_error="skip", compile_transform=on)) for on in (True, False)
    )
    assert fused["id"].tolist() == list(range(2, COUNT))
    torch.testing.assert_close(fused, plain, rtol=0, atol=1e-4)


def test_a_recipe_of_several_columns_at_once_keeps_its_workers(pairs):
    before = set(psutil.Process().children())
    running = loader(pairs, pairs_recipe(v2), workers=2, columns=["A", "B"])
    assert len(list(running)) == 3 and len(set(psutil.Process().children()) - before) == 2


def test_a_column_that_is_chosen_twice_is_transformed_in_one_place_only(tmp_path):
    image = torch.rand(3, 64, 64)
    with sk.MDSWriter(tmp_path) as writer:
        writer.write({"nested": {"image": image}})
    transform = {"nested.image": transforms.ColorJitter((2, 2))}
    (batch,) = loader(tmp_path, transform, columns=["nested", "nested.image"])
    assert torch.equal(batch["nested"]["image"][0], image)
    torch.testing.assert_close(batch["nested.image"][0], (2 * image).clamp(0, 1))
