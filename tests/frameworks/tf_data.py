"""`loader.to_tf_dataset()`."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
from PIL import Image

import streamkit as sk


def sample(n):
    return {
        "id": n,
        "x": np.full((2, 3), n, ml_dtypes.bfloat16),
        "text": f"é{n}" * (n % 3),
        "raw": bytes([n, 0]),
        "boxes": torch.full((n % 3, 4), n),
        "grid": np.full((1 + n % 2, n % 3), n, np.uint8),
        "words": ["w"] * (n % 4),
        "numbers": [n + 0.5] * (n % 2),
        "inner": {"flag": n % 2 == 0},
    }


def dataset(samples=None, **options):
    if samples is not None:
        with sk.MDSWriter("data", size_limit="2KB", mode="overwrite") as writer:
            for one in samples:
                writer.write(one)
    return sk.StreamingDataset("data", **options)


def ids(batches):
    return [int(number) for batch in batches for number in batch["id"]]


def check_every_kind_of_column():
    data = sk.StreamingDataLoader(dataset(map(sample, range(21)), shuffle=True), 4).to_tf_dataset()
    assert data.element_spec == {
        "id": tf.TensorSpec([None], tf.int64),
        "x": tf.TensorSpec([None, 2, 3], tf.bfloat16),
        "text": tf.TensorSpec([None], tf.string),
        "raw": tf.TensorSpec([None], tf.string),
        "boxes": tf.RaggedTensorSpec([None, None, None], tf.int64),
        "grid": tf.RaggedTensorSpec([None, None, None], tf.uint8),
        "words": tf.RaggedTensorSpec([None, None], tf.string),
        "numbers": tf.RaggedTensorSpec([None, None], tf.float64),
        "inner": {"flag": tf.TensorSpec([None], tf.bool)},
    }
    batches = list(data)
    assert sorted(ids(batches)) == list(range(21))
    for batch in batches:
        wanted = [sample(number) for number in ids([batch])]
        assert np.array_equal(batch["x"], [one["x"] for one in wanted])
        assert [text.decode() for text in batch["text"].numpy()] == [one["text"] for one in wanted]
        assert list(batch["raw"].numpy()) == [one["raw"] for one in wanted]
        assert batch["words"].to_list() == [[b"w"] * len(one["words"]) for one in wanted]
        assert batch["numbers"].to_list() == [one["numbers"] for one in wanted]
        assert list(batch["inner"]["flag"]) == [one["inner"]["flag"] for one in wanted]
        for name in ("boxes", "grid"):
            assert batch[name].to_list() == [one[name].tolist() for one in wanted]


def check_each_pass_is_the_next_epoch():
    plain = sk.StreamingDataLoader(dataset(map(sample, range(21)), shuffle=True, columns=["id"]), 4)
    epochs = [ids(plain) for _ in range(5)]
    loader = sk.StreamingDataLoader(dataset(shuffle=True, columns=["id"]), 4)
    data = loader.to_tf_dataset()
    assert data.cardinality() == data.prefetch(2).cardinality() == len(loader) == 6
    assert data.prefetch(2).options().autotune.enabled is False  # it would hold up each pass's end
    assert ids(data) == epochs[0] != epochs[1]
    assert ids(data.repeat(2)) == epochs[1] + epochs[2]
    loader.load_state_dict(loader.state_dict() | {"epoch": 3, "position": 8})
    assert ids(loader.to_tf_dataset().repeat(2)) == epochs[3][8:] + epochs[4]


def check_batches_that_are_kept_stay_as_they_were():
    with sk.MDSWriter("data") as writer:
        for number in range(64):
            writer.write((np.full(1 << 14, number, np.float32), number))
    data = sk.StreamingDataLoader(dataset(shuffle=True), 4).to_tf_dataset()
    batches = list(data.repeat(3))  # the loader reuses the memory of batches that were let go
    assert len(batches) == 48 and all((numbers.numpy() == x.numpy().T).all() for x, numbers in batches)


def check_sizes_that_vary_between_batches():
    def first(loader, **specs):
        data = loader.to_tf_dataset(specs)
        list(data)
        return data.element_spec, next(iter(data))

    some = dataset(map(sample, range(9)), columns=["x", "boxes"], as_tuple=True)
    spec, batch = first(sk.StreamingDataLoader(some, 2, pad=True, pad_lengths=True, batch_format="numpy"))
    assert [list(part.shape) for part in spec[:2]] == [[None, 2, 3], [None, None, None]]
    assert list(batch[-1]) == [0, 1]
    boxes = tf.RaggedTensorSpec([None, None, 4], tf.int32, ragged_rank=1)
    spec, batch = first(sk.StreamingDataLoader(some, 2), boxes=boxes)
    assert spec[1] == boxes and batch[1].to_list() == [[], [[1] * 4]]
    spec, _ = first(sk.StreamingDataLoader(some, None))
    assert [list(part.shape) for part in spec] == [[2, 3], [None, None]]

    growing = dataset(columns=["id"], transform={"id": lambda n: np.arange(1 + n // 3)})
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"column 'id' holds.*specs="):
        first(sk.StreamingDataLoader(growing, 2))
    data = sk.StreamingDataLoader(growing, 2).to_tf_dataset(
        {"id": tf.RaggedTensorSpec([None, None], tf.int64)}
    )
    assert [len(row) for batch in data for row in batch["id"].to_list()] == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    with pytest.raises(tf.errors.InvalidArgumentError, match="'numbers' holds float64"):
        loader = sk.StreamingDataLoader(dataset(columns=["numbers"]), 2)
        first(loader, numbers=tf.RaggedTensorSpec([None, None], tf.int64))


def check_what_it_cannot_hold_is_named():
    samples = [{"image": Image.new("L", (2, 2)), "maybe": n or None, "n": n} for n in range(4)]
    dataset(samples)
    for column, kind in {"image": "Image", "maybe": "NoneType"}.items():
        with pytest.raises(sk.ConfigError, match=rf"'{column}', which has values of type \w*{kind}"):
            sk.StreamingDataLoader(dataset(columns=[column]), 2).to_tf_dataset()
    loader = sk.StreamingDataLoader(dataset(columns=["image"], transform={"image": np.asarray}), 2)
    assert list(loader.to_tf_dataset().element_spec["image"].shape) == [None, 2, 2]
    with pytest.raises(sk.ConfigError, match="`specs` names column 'photo'"):
        loader.to_tf_dataset({"photo": tf.TensorSpec([None])})
    failing = dataset(columns=["n"], transform={"n": lambda n: [0, 1, 2][n]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="Sample 3 .* cannot be transformed"):
        list(sk.StreamingDataLoader(failing, 2).to_tf_dataset())
