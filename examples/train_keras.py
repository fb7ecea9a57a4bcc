"""Keras on array files that do not fit in RAM. Kill it and run it again, and it goes on where it was.

Needs the extra `keras`, and TensorFlow. Unless it is given arrays it makes its own. It writes to keras-run/.

python examples/train_keras.py
python examples/train_keras.py --arrays my-arrays --data gs://my-bucket/arrays
"""

import argparse
from pathlib import Path

import keras
import numpy as np

import streamkit as sk
from streamkit.keras import StreamingCallback

parser = argparse.ArgumentParser()
parser.add_argument("--arrays", type=Path, default=Path("keras-run/arrays"), help="x_000.npy, y_000.npy, ...")
parser.add_argument("--data", default="keras-run/data", help="where to upload them")
parser.add_argument("--classes", type=int, default=4)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

if not args.arrays.exists():  # each made-up file has one class, so training on one at a time would fail
    args.arrays.mkdir(parents=True)
    for label in range(args.classes):
        x = np.random.default_rng(label).normal(3 * np.eye(16)[label], size=(500, 16))
        np.save(args.arrays / f"x_{label:03}.npy", x.astype(np.float32))
        np.save(args.arrays / f"y_{label:03}.npy", np.full(len(x), label))

# Once it has finished, the same upload again does nothing.
sk.convert(args.arrays, args.data, rows=True, split="train=0.9,val=0.1")


def loader_of(split):
    dataset = sk.StreamingDataset(
        args.data, split=split, shuffle=split == "train", columns=["x", "y"], as_tuple=True
    )
    return sk.StreamingDataLoader(dataset, batch_size=32)


train, val = loader_of("train"), loader_of("val")
x, _ = train.dataset[0]
model = keras.Sequential([keras.Input(x.shape), keras.layers.Flatten(), keras.layers.Dense(args.classes)])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.02), loss, metrics=["accuracy"])
backup = keras.callbacks.BackupAndRestore("keras-run/backup", save_freq=50, double_checkpoint=True)
model.fit(
    train.to_tf_dataset(),
    validation_data=val.to_tf_dataset(),
    epochs=args.epochs,
    shuffle=False,  # the dataset does that
    callbacks=[StreamingCallback(train), backup],
    verbose=2,
)
