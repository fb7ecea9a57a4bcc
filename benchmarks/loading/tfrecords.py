"""`to_tf_dataset()` beside shuffled TFRecords, both from the array files of the Shards user."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from benchmarks.common.apart import alternating, apart
from benchmarks.common.data import make_once
from benchmarks.common.options import Options
from benchmarks.common.report import Result, medians

FILES, SHUFFLE_BUFFER = 32, 10_000
RIVALS = ("TFRecords", "TFRecords with no tuner")  # ours has none, which spares a wait at each epoch's end


class Arrays(NamedTuple):
    """`count` float32 samples of one shape, each labelled with its number and filled with it."""

    shape: tuple[int, ...]
    count: int
    batch_size: int


CASES = {"32x32x3 images": Arrays((32, 32, 3), 40_960, 128), "rows of 128": Arrays((128,), 204_800, 256)}


def _write_arrays(data: Arrays, out: Path) -> None:
    out.mkdir()
    for file, y in enumerate(np.array_split(np.arange(data.count), FILES)):
        np.save(out / f"x_{file:03}.npy", np.multiply.outer(y, np.ones(data.shape)).astype(np.float32))
        np.save(out / f"y_{file:03}.npy", y)


def _write_tfrecords(source: Path, out: Path) -> None:
    out.mkdir()
    for file in range(FILES):
        with tf.io.TFRecordWriter(str(out / f"{file:03}.tfrecord")) as writer:
            for x, y in zip(*(np.load(source / f"{name}_{file:03}.npy") for name in "xy"), strict=True):
                example = tf.train.Example()
                example.features.feature["x"].bytes_list.value.append(x.tobytes())
                example.features.feature["y"].int64_list.value.append(y)
                writer.write(example.SerializeToString())


def _upload(options: Options, source: Path, out: Path) -> None:
    options.streamkit("streamkit").convert(source, out, rows=True, progress=False)


def _tfrecords(data: Arrays, folder: Path) -> tf.data.Dataset:
    """As tf.data's guide to performance has it: parallel reads, and raw bytes parsed a batch at a time."""
    features = {"x": tf.io.FixedLenFeature([], tf.string), "y": tf.io.FixedLenFeature([], tf.int64)}

    def parse(records):
        batch = tf.io.parse_example(records, features)
        return tf.reshape(tf.io.decode_raw(batch["x"], tf.float32), (-1, *data.shape)), batch["y"]

    files = tf.data.Dataset.list_files(str(folder / "*.tfrecord"))
    records = files.interleave(
        tf.data.TFRecordDataset, FILES, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False
    )
    return records.shuffle(SHUFFLE_BUFFER).batch(data.batch_size).map(parse, tf.data.AUTOTUNE)


def _rates(options: Options, data: Arrays, root: Path, name: str) -> tuple[float, float]:
    """Samples a second, of the clock and of the CPU, in the epochs after one that is checked."""
    if name == "streamkit":
        sk = options.streamkit(name)
        dataset = sk.StreamingDataset(root / name, shuffle=True, columns=["x", "y"], as_tuple=True)
        batches = sk.StreamingDataLoader(dataset, data.batch_size).to_tf_dataset()
    else:
        tuner = tf.data.Options()
        tuner.autotune.enabled = name == "TFRecords"
        batches = _tfrecords(data, root / "TFRecords").with_options(tuner)
    batches, labels = batches.prefetch(tf.data.AUTOTUNE), []
    for x, y in batches.as_numpy_iterator():
        assert x.shape[1:] == data.shape and (y == x.T).all(), "x differs from the source"
        labels += y.tolist()
    assert labels != sorted(labels) == list(range(data.count)), "an epoch is not a shuffle of the samples"
    began, cpu, samples = time.perf_counter(), time.process_time(), 0
    while time.perf_counter() - began < 3 * options.scale:
        samples += sum(y.shape[0] for _, y in batches)
    return samples / (time.perf_counter() - began), samples / (time.process_time() - cpu)


def run(options: Options) -> Iterator[Result]:
    for label, usual in CASES.items():
        data = usual._replace(count=max(round(usual.count * options.scale), 2 * usual.batch_size))
        root = options.root / f"arrays-{'x'.join(map(str, data.shape))}-{data.count}"
        make_once(root / "npy", partial(_write_arrays, data))
        make_once(root / "streamkit", partial(_upload, options, root / "npy"))
        make_once(root / "TFRecords", partial(_write_tfrecords, root / "npy"))
        measure = partial(apart, _rates, options, data, root)
        runs = alternating(measure, ("streamkit", *RIVALS), options.runs)
        clock, cpu = (medians({name: [run[n] for run in own] for name, own in runs.items()}) for n in (0, 1))
        ratio = clock["streamkit"] / max(clock[name] for name in RIVALS)
        detail = "; ".join(f"{name} {clock[name]:,.0f}/s ({cpu[name]:,.0f} a CPU second)" for name in runs)
        yield Result(f"tf.data, {label}", f"{ratio:.2f}x shuffled TFRecords", "1x", ratio >= 1, detail)
