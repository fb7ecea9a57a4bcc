"""`pad_lengths`."""

import collections

import numpy as np
import pytest
import torch
from PIL import Image

import streamkit as sk
from tests.support.reading import unchanged

LENGTHS = [3, 3, 0, 5]


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    out = tmp_path_factory.mktemp("scores")
    with sk.MDSWriter(out) as writer:
        for n, length in enumerate(LENGTHS):
            writer.write(
                {
                    "image": Image.new("L", (20 + n, 8 + n // 2)),
                    "tokens": torch.arange(length),
                    "target": {"boxes": np.ones((length + 1, 4), np.float32), "label": n},
                    "spectrogram": torch.ones(6, length + 2),
                    "fixed": torch.ones(7),
                }
            )
    return out


def batches(scores, loader, size=4, **options):
    return list(sk.StreamingDataLoader(sk.StreamingDataset(scores, **options), size, **loader))


@pytest.mark.parametrize("size", [1, 2, 4])
def test_every_batch_has_the_lengths_of_its_padded_columns(scores, size):
    found = batches(scores, {"pad": True, "pad_lengths": {"spectrogram": -1}}, size)
    assert torch.cat([batch["tokens_length"] for batch in found]).tolist() == LENGTHS
    assert torch.cat([batch["target"]["boxes_length"] for batch in found]).tolist() == [4, 4, 1, 6]
    assert torch.cat([batch["spectrogram_length"] for batch in found]).tolist() == [5, 5, 2, 7]
    assert torch.cat([batch["image_length"] for batch in found]).tolist() == [
        [8, 20],
        [8, 21],
        [9, 22],
        [9, 23],
    ]
    for batch in found:
        assert "fixed_length" not in batch and set(batch["target"]) == {"boxes", "label", "boxes_length"}


@pytest.mark.parametrize("transform", [None, unchanged])
def test_a_dict_of_columns_gives_lengths_to_those_alone(scores, transform):
    (batch,) = batches(scores, {"pad": {"tokens": -1, "fixed": 0}, "pad_lengths": True}, transform=transform)
    lengths = {name: value.tolist() for name, value in batch.items() if name.endswith("_length")}
    assert lengths == {"tokens_length": LENGTHS, "fixed_length": [7] * 4}


def test_lengths_are_taken_after_the_transform_and_end_a_tuple(scores):
    options = {"columns": ["image", "tokens"], "as_tuple": True, "transform": {"tokens": torch.diff}}
    loader = {"pad": True, "pad_lengths": {"image": 2}, "num_workers": 1}
    ((images, tokens, widths, lengths),) = batches(scores, loader, **options)
    assert (images.shape, tokens.shape) == ((4, 1, 9, 23), (4, 4))
    assert (widths.tolist(), lengths.tolist()) == ([20, 21, 22, 23], [2, 2, 0, 4])
    ((tokens, lengths),) = batches(scores, {"pad": 9, "pad_lengths": True}, transform=lambda s: s["tokens"])
    assert tokens[2].tolist() == [9] * 5 and lengths.tolist() == LENGTHS


Pair = collections.namedtuple("Pair", "tokens fixed")


@pytest.mark.parametrize(
    ("loader", "transform", "message"),
    [
        ({"pad": False}, None, "give `pad`"),
        ({"pad": {"tokens": 0}, "pad_lengths": {"image": 1}}, None, "give `pad`"),
        ({"pad_lengths": ["tokens"]}, None, "dict of axes"),
        ({"pad_lengths": {"token": 0}}, None, "names 'token'"),
        ({"pad_lengths": {"tokens": 1}}, None, "axis 1 of 'tokens'"),
        ({"collate_fn": list}, None, "no `collate_fn`"),
        ({}, None, "pad_lengths={'spectrogram': 1}"),
        ({}, lambda s: {"a": s["tokens"], "a_length": 1}, "would replace the column 'a_length'"),
        ({}, lambda s: Pair(s["tokens"], s["fixed"]), "A Pair has no field"),
    ],
)
def test_lengths_that_would_be_wrong_or_missing_are_refused(scores, loader, transform, message):
    with pytest.raises(sk.ConfigError, match=message):
        batches(scores, {"pad": True, "pad_lengths": True} | loader, transform=transform)
