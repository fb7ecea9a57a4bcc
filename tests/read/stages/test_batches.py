"""Default collation."""

import collections

import numpy as np
import pytest
import torch
from PIL import Image

import streamkit as sk
from tests.support.reading import flat, ids, unchanged


def photo(number):
    return Image.new("RGB", (90 + number // 4, 80), (number, 0, 9))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    out = tmp_path_factory.mktemp("photos")
    with sk.MDSWriter(out=out) as writer:
        for n in range(8):
            writer.write(
                {
                    "image": photo(n),
                    "boxes": np.full((2 if n < 4 else n - 4, 4), n, np.float32),
                    "nested": {12: torch.full((5000,), n, dtype=torch.bfloat16), "flag": n % 2 == 0},
                    "score": None if n == 7 else n,
                    "tags": ["a", "b"],
                    "name": f"é{n}",
                }
            )
    return out


def batches(remote, workers=0, loader=(), **options):
    dataset = sk.StreamingDataset(remote, **options)
    return list(sk.StreamingDataLoader(dataset, 4, num_workers=workers, **dict(loader)))


@pytest.mark.parametrize("transform", [None, unchanged])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_schema_decides_what_stacks(photos, workers, transform):
    first, second = batches(photos, workers, transform=transform)
    assert [image.tobytes() for image in first["image"]] == [photo(n).tobytes() for n in range(4)]
    # They happen to have one shape in this batch, but the column is ragged.
    assert isinstance(first["boxes"], list) and [len(boxes) for boxes in second["boxes"]] == [0, 1, 2, 3]
    assert first["nested"][12].dtype == torch.bfloat16
    assert second["nested"][12].tolist() == [[n] * 5000 for n in range(4, 8)]
    assert torch.equal(first["nested"]["flag"], torch.tensor([True, False, True, False]))
    assert (first["score"], second["score"]) == ([0, 1, 2, 3], [4, 5, 6, None])
    assert first["tags"] == [["a", "b"]] * 4 and second["name"] == ["é4", "é5", "é6", "é7"]


@pytest.mark.parametrize("workers", [0, 2])
def test_fixed_columns_are_the_same_with_and_without_a_transform(photos, workers):
    options = {"columns": ["name", "nested"], "as_tuple": True, "shuffle": True}
    for (names, nested), other in zip(
        batches(photos, **options), batches(photos, workers, transform=unchanged, **options), strict=True
    ):
        assert type(other) is tuple and names == other[0]
        torch.testing.assert_close(nested, other[1], rtol=0, atol=0)


def test_images_as_tensors_and_padding(photos):
    options = {"columns": ["image", "boxes"], "as_tuple": True, "decode_images": "tensor"}
    images, _ = batches(photos, **options)[1]
    assert isinstance(images, list) and images[1].dtype == torch.uint8
    assert images[1].shape == (3, 80, 91) and images[1][:, 0, 0].tolist() == [5, 0, 9]
    images, boxes = batches(photos, loader={"pad": {"boxes": -1}}, **options)[1]
    assert isinstance(images, list)
    assert boxes[:, :, 0].tolist() == [[-1, -1, -1], [5, -1, -1], [6, 6, -1], [7, 7, 7]]
    padded = next(iter(sk.StreamingDataLoader(sk.StreamingDataset(photos, **options), 8, pad=True)))[0]
    assert padded.shape == (8, 3, 80, 91) and padded[:, 2, 0, 90].tolist() == [0] * 4 + [9] * 4


Views = collections.namedtuple("Views", "crops weight")


def views(sample):
    image = sample["image"]
    return Views([image[:, :, :80], image[:, :, 10:90].flip(2)], 0.5)


@pytest.mark.parametrize("workers", [0, 2])
def test_what_a_transform_makes_stacks_if_it_has_one_shape(photos, workers):
    batch = batches(photos, workers, transform=views, decode_images="tensor")[1]
    assert [crop.shape for crop in batch.crops] == [(4, 3, 80, 80)] * 2
    assert batch.crops[1][:, 0, 0, 0].tolist() == [4, 5, 6, 7] and batch.weight.tolist() == [0.5] * 4


def test_samples_one_by_one(photos):
    loader = sk.StreamingDataLoader(sk.StreamingDataset(photos), batch_size=None)
    assert [sample["name"] for sample in loader] == [f"é{n}" for n in range(8)] and len(loader) == 8


def test_load_all_gives_a_matrix_and_a_list(photos, numbers, tmp_path):
    everything = sk.StreamingDataset(photos, shuffle=True, world=sk.World(1, 2), epoch_size=3).load_all()
    assert everything["nested"][12].shape == (8, 5000) and everything["name"] == [f"é{n}" for n in range(8)]
    through_cache = sk.StreamingDataset(numbers(409, 4), local=tmp_path, cache_limit="30KB").load_all()
    assert through_cache["x"][:, 0].tolist() == list(range(409))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": True, "collate_fn": list}, "need the default collation"),
        ({"sampler": [0]}, "no sampler"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"pad": {"box": 0}}, "names 'box'"),
    ],
)
def test_wrong_loader_arguments_are_named(photos, options, message):
    with pytest.raises(sk.ConfigError, match=message):
        sk.StreamingDataLoader(sk.StreamingDataset(photos), **options)


@pytest.mark.parametrize("form", ["pil", "tensor"])
def test_padding_does_not_tint_a_grey_image(tmp_path, form):
    with sk.MDSWriter(tmp_path) as writer:
        for number, mode in enumerate(["L", "RGB", "RGBA"]):
            image = Image.new("RGB", (4 + number, 4), (50, 50, 50)).convert(mode)
            writer.write({"image": image, "masks": torch.ones(1 + 2 * number, 4, 4, dtype=torch.uint8)})
    dataset = sk.StreamingDataset(tmp_path, decode_images=form)
    batch = next(iter(sk.StreamingDataLoader(dataset, 2, pad=True)))
    assert batch["image"][0, :, 0].tolist() == [[50, 50, 50, 50, 0]] * 3
    assert batch["masks"][0, :, 0, 0].tolist() == [1, 0, 0]
    with pytest.raises(sk.ConfigError, match="one mode"):
        next(iter(sk.StreamingDataLoader(dataset, 3, pad=True)))


def test_the_loader_may_turn_shuffling_on_or_off(numbers):
    def order(dataset, loader):
        dataset = sk.StreamingDataset(numbers(103), **dataset)
        return flat(ids(sk.StreamingDataLoader(dataset, 8, **loader)))

    on, off = {"shuffle": True}, {"shuffle": False}
    assert order({}, on) == order(off, on) == order(on, {}) != list(range(103))
    assert order(on, off) == order({}, {}) == list(range(103))


def test_torchs_own_collation_is_used_if_it_is_asked_for(photos):
    loader = {"collate_fn": torch.utils.data.default_collate}
    assert batches(photos, loader=loader, columns=["boxes"], epoch_size=4)[0]["boxes"].shape == (4, 2, 4)


def padded(folder, rows, batch_size, **options):
    with sk.MDSWriter(folder) as writer:
        for row in rows:
            writer.write({"x": row, "fixed": np.ones(2, np.uint8)})
    return list(sk.StreamingDataLoader(sk.StreamingDataset(folder), batch_size, **options))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.bool_])
def test_padding_widens_a_type_that_cannot_hold_it_in_every_batch(tmp_path, dtype):
    first, second = padded(tmp_path, [np.ones(n, dtype) for n in (1, 3, 2, 2)], 2, pad=-100)
    assert first["x"].tolist() == [[1, -100, -100], [1, 1, 1]]
    assert (first["x"].dtype, second["x"].dtype, first["fixed"].dtype) == (
        torch.int64,
        torch.int64,
        torch.uint8,
    )


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([[1], [], [1, 2]], [[1, 0], [0, 0], [1, 2]]),
        ([[1], [0.5, 2]], [[1.0, 0.0], [0.5, 2.0]]),
        ([[], [[1, 2]]], [[[0, 0]], [[1, 2]]]),
        ([[], []], [[], []]),
    ],
)
def test_lists_of_numbers_are_padded(tmp_path, rows, wanted):
    (batch,) = padded(tmp_path, rows, 3, pad=True, pad_lengths=True)
    assert str(batch["x"].tolist()) == str(wanted) and batch["x_length"].tolist() == list(map(len, rows))


@pytest.mark.parametrize("rows", [[["a"], ["b", "c"]], [[[1], [1, 2]], [[3]]], [[1], None]])
def test_other_lists_are_not(tmp_path, rows):
    assert padded(tmp_path, rows, 2, pad=True)[0]["x"] == rows
