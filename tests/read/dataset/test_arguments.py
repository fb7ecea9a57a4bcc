"""Arguments and calls that are nearly right either work or are refused by name."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import streamkit as sk
from tests.support.reading import ids


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_a_mask_chooses_its_samples(numbers, kind):
    dataset = sk.StreamingDataset(numbers(24))
    assert [sample["id"] for sample in dataset[kind([n % 10 == 3 for n in range(24)])]] == [3, 13, 23]
    with pytest.raises(IndexError):
        dataset[kind([True, False])]


def test_a_subset_takes_a_set(numbers):
    rest = sk.StreamingDataset(numbers(24)).subset(set(range(24)) - set(range(3, 22)))
    assert rest.load_all()["id"].tolist() == [0, 1, 2, 22, 23]


def test_streams_may_be_any_iterable(numbers):
    assert sk.StreamingDataset(streams=(sk.Stream(numbers(24)) for _ in range(2))).size == 48
    with pytest.raises(sk.ConfigError, match="a list"):
        sk.StreamingDataset(streams=sk.Stream(numbers(24)))


def test_a_url_is_no_cache(numbers):
    with pytest.raises(sk.ConfigError, match="is a URL"):
        sk.StreamingDataset(numbers(24), local="memory://cache")


@pytest.mark.parametrize("pad", [["x"], "zeros", {"x": None}])
def test_pad_takes_numbers(numbers, pad):
    with pytest.raises(sk.ConfigError, match="pad="):
        sk.StreamingDataLoader(sk.StreamingDataset(numbers(24)), pad=pad)


@pytest.mark.parametrize(("transform", "workers"), [(None, 0), (dict, 0), (dict, 1)])
def test_closing_a_loader_ends_its_iterator_and_loses_nothing(numbers, tmp_path, transform, workers):
    dataset = sk.StreamingDataset(numbers(24), local=tmp_path, transform=transform)
    loader = sk.StreamingDataLoader(dataset, batch_size=4, num_workers=workers)
    batches = iter(loader)
    first = next(batches)
    loader.close()
    with pytest.raises(sk.ConfigError, match="closed"):
        next(batches)
    assert ids([first, *loader]) == np.arange(24).reshape(6, 4).tolist()


def test_a_coco_label_finds_its_class_and_the_hint_names_train(tmp_path):
    source = tmp_path / "photos"
    source.mkdir()
    for n in range(8):
        Image.new("RGB", (8, 8)).save(source / f"{n}.png")
    coco = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(8)],
        "annotations": [{"id": n, "image_id": n, "category_id": 7, "bbox": [1, 1, 2, 2]} for n in range(8)],
        "categories": [{"id": 7, "name": "bird"}],
    }
    (source / "coco.json").write_text(json.dumps(coco))
    done = sk.convert(source, tmp_path / "out", split="train=0.5,test=0.5", workers=1, progress=False)
    assert set(done.samples) == {"train", "test"}
    with pytest.raises(sk.NotFoundError, match="split='train'"):
        sk.StreamingDataset(tmp_path / "out")
    dataset = sk.StreamingDataset(tmp_path / "out", split="train")
    assert dataset.classes[dataset[0]["labels"][0]] == "bird"


def test_a_split_of_a_dataset_that_has_none_points_to_random_split(numbers, tmp_path):
    with pytest.raises(sk.NotFoundError, match="is itself a dataset, and has no split 'train'.*random_split"):
        sk.StreamingDataset(numbers(8), split="train")
    with pytest.raises(sk.NotFoundError, match="There is no dataset at"):
        sk.StreamingDataset(tmp_path, split="train")
