"""JAX's and TensorFlow's arrays: written, returned by transforms, and beside worker processes."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import streamkit as sk
from streamkit.mds.codecs.arrays import ML_DTYPES


def write(samples, **options):
    with sk.MDSWriter("data", mode="overwrite", **options) as writer:
        for sample in samples:
            writer.write(sample)
    return sk.StreamingDataset("data")


def same(found, wanted):
    return (type(found), found.dtype, found.shape, found.tobytes()) == (
        type(wanted), wanted.dtype, wanted.shape, wanted.tobytes()
    )  # fmt: skip


def check_every_bit_of_the_small_floats_comes_back():
    for name in ML_DTYPES:
        dtype = np.dtype(getattr(ml_dtypes, name))
        rows = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).reshape(4, -1)
        dataset = write(
            {"row": row, "one": row[1], "ragged": row[:n], "list": [row[2], row]}
            for n, row in enumerate(rows)
        )
        found = dataset[3]
        assert same(found["row"], rows[3]) and same(found["one"], rows[3, 1])
        assert same(found["list"][0], rows[3, 2]) and same(found["list"][1], rows[3])
        for transform in (None, dict):
            dataset = sk.StreamingDataset("data", transform=transform)
            (batch,) = sk.StreamingDataLoader(dataset, 4, batch_format="numpy")
            assert same(batch["row"], rows) and same(batch["one"], rows[:, 1])
            assert same(batch["ragged"][2], rows[2, :2])
        (batch,) = sk.StreamingDataLoader(dataset, 4, pad={"ragged": 1})
        assert batch["row"].dtype == batch["ragged"].dtype == getattr(torch, name)
        assert np.array_equal(batch["row"].float(), rows.astype(np.float32), equal_nan=True)


def check_other_added_types_are_refused_by_name():
    records = np.zeros(2, [("a", ml_dtypes.bfloat16, (2,))])
    for name, value in {
        "int4": np.zeros(2, ml_dtypes.int4),
        "float8_e3m4": ml_dtypes.float8_e3m4(1),
        "bfloat16 in records": records,
    }.items():
        with pytest.raises(sk.SampleError, match=f"field 'x' holds {name}, which cannot be stored"):
            write([{"x": value}])


def check_their_arrays_are_written_as_numpys():
    def sample(n):
        return {
            "jax": jnp.full(2, n, jnp.bfloat16),
            "tf": tf.constant([[n, 1]]),
            "variable": tf.Variable(float(n)),
            "text": tf.constant("é"),
            "list": [jnp.arange(n), tf.constant([b"a"])],
        }

    found = write(map(sample, range(3)))[2]
    for name in ("jax", "tf", "variable"):
        assert same(found[name], np.asarray(sample(2)[name]))
    assert found["text"] == "é".encode()
    assert found["list"][0].tolist() == [0, 1] and found["list"][1] == [b"a"]
    declared = write([{"x": jnp.ones(2), "n": tf.constant(3)}], columns={"x": "ndarray:float32", "n": "int"})
    assert declared[0]["x"].tolist() == [1, 1] and declared[0]["n"] == 3
    source = [{"x": jnp.full(2, n, jnp.bfloat16)} for n in range(3)]
    sk.convert(source, "cast", cast={"x": "uint8"}, workers=1, shuffle=False, progress=False)
    assert same(sk.StreamingDataset("cast")[2]["x"], np.uint8([2, 2]))


def numbers(transform):
    write({"x": np.full(300, n, np.float32)} for n in range(8))
    return sk.StreamingDataset("data", transform=transform)


def check_their_arrays_are_collated_and_jit_takes_ours():
    def transform(sample):
        n = int(sample["x"][0])
        return {
            "jax": jnp.asarray(sample["x"], jnp.bfloat16),
            "pair": [tf.constant(n), jnp.ones(2)],
            "padded": tf.range(n),
            "listed": jnp.arange(n),
        }

    loader = sk.StreamingDataLoader(numbers(transform), 4, pad={"padded": -1})
    batch = next(iter(loader))
    assert batch["jax"].dtype == torch.bfloat16 and batch["jax"][:, 0].tolist() == [0, 1, 2, 3]
    assert batch["pair"][0].tolist() == [0, 1, 2, 3] and batch["pair"][1].shape == (4, 2)
    assert batch["padded"].tolist() == [[-1, -1, -1], [0, -1, -1], [0, 1, -1], [0, 1, 2]]
    assert [(type(row), len(row)) for row in batch["listed"]] == [(np.ndarray, n) for n in range(4)]
    arrays = next(iter(sk.StreamingDataLoader(loader.dataset, 4, batch_format="numpy")))
    assert jax.jit(lambda batch: batch["jax"][:, 0].sum() + batch["pair"][0].sum())(arrays) == 12


def _squared(x):
    return x[:, None] * x[None] @ np.eye(300, dtype=np.float32)


def check_code_that_would_hang_in_a_worker_runs_in_this_process():
    traced, jitted = tf.function(_squared, autograph=False), jax.jit(_squared)
    traced(np.ones(300, np.float32)), jitted(np.ones(300, np.float32))

    class Holder:
        function = jitted

        def __call__(self, x):
            return Holder.function(x)

    def imports(x):
        import jax.numpy

        return jax.numpy.outer(x, x)

    for function in (traced, Holder(), imports, lambda x: jnp.outer(x, x)):
        with pytest.warns(sk.StreamkitWarning, match="hangs in a forked worker.*'spawn'"):
            (batch,) = sk.StreamingDataLoader(numbers({"x": function}), 8, num_workers=2)
        assert batch["x"][:, 0, 0].tolist() == [n * n for n in range(8)]
    with pytest.warns(sk.StreamkitWarning, match="Your code uses JAX"):
        options = {"workers": 2, "shard_size": "1KB", "shuffle": False, "progress": False}
        sk.convert(list(range(8)), "out", transform=lambda n: {"x": jnp.full(300, n)}, **options)
    assert sk.StreamingDataset("out")[7]["x"][0] == 7
    # Any other code still has its workers.
    loader = sk.StreamingDataLoader(
        numbers({"x": lambda x: torch.utils.data.get_worker_info().id}), 8, num_workers=1
    )
    assert next(iter(loader))["x"].tolist() == [0] * 8


def check_a_hang_that_was_not_foreseen_names_its_remedy():
    jnp.ones(2).block_until_ready()
    hidden = numbers({"x": lambda x: __import__("jax").numpy.flip(x)})
    for timeout, cause in {0.2: "If the transform calls JAX", 0: "A forked worker hung in JAX"}.items():
        with pytest.raises(sk.WorkerError, match=f"{cause}.*multiprocessing_context='spawn'"):
            list(sk.StreamingDataLoader(hidden, 8, num_workers=1, timeout=timeout))


def check_spawned_workers_may_use_jax():
    jnp.ones(2).block_until_ready()
    dataset = numbers({"x": jnp.flip})
    (batch,) = loader = sk.StreamingDataLoader(dataset, 8, num_workers=1, multiprocessing_context="spawn")
    loader.close()
    assert batch["x"][:, 0].tolist() == list(range(8))
