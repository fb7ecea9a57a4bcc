"""Keras's `fit` under `StreamingCallback`, with a model that keeps the samples that it has trained on."""

import os
import runpy
import signal
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import streamkit as sk
from streamkit.keras import StreamingCallback
from tests.frameworks.runner import forked

SAMPLES, BATCH = 46, 4  # 12 steps, of which the last is short


@keras.saving.register_keras_serializable()
class Witness(keras.layers.Layer):
    """Its record is among the weights, so it goes back with them to the checkpoint."""

    def build(self, shape):
        self.seen = self.add_weight((8 * SAMPLES,), keras.initializers.Constant(-1), trainable=False)

    def call(self, x, training=False):
        if training:
            self.seen.assign(keras.ops.concatenate([self.seen.value, x[:, 0]])[-8 * SAMPLES :])
        return x / SAMPLES


def new_model(**options):
    layers = [keras.Input((1,)), Witness(), keras.layers.Dense(1, kernel_initializer="zeros")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", **options)
    return model


def seen(model):
    return [int(number) for number in model.layers[0].get_weights()[0] if number >= 0]


def new_loader(batch_size=BATCH, world=None, **options):
    if not Path("data").exists():
        with sk.MDSWriter("data", size_limit="1KB") as writer:
            for number in range(SAMPLES):
                writer.write({"x": np.float32([number]), "y": np.float32([number % 3])})
    dataset = sk.StreamingDataset("data", shuffle=True, columns=["x", "y"], as_tuple=True, world=world)
    return sk.StreamingDataLoader(dataset, batch_size, **options)


def order(epochs):
    loader = new_loader()
    return [int(number) for _ in range(epochs) for x, _ in loader for number in x]


def fit(model, data, *callbacks, **options):
    return model.fit(data, callbacks=list(callbacks), shuffle=False, verbose=0, **options)


def after_steps(count, action):
    steps = iter(range(1, 1000))
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: action() if next(steps) == count else None
    )


def _survives_kills(as_data, backup_first):
    def life(steps):
        model, loader = new_model(), new_loader()
        pair = [StreamingCallback(loader), keras.callbacks.BackupAndRestore("backup", save_freq=3)]
        kill = after_steps(steps, lambda: os.kill(os.getpid(), signal.SIGKILL))
        history = fit(model, as_data(loader), *pair[:: -1 if backup_first else 1], kill, epochs=3)
        assert history.epoch == [2]
        assert seen(model) == order(3)
        unbroken = new_model()
        fit(unbroken, as_data(loader := new_loader()), StreamingCallback(loader), epochs=3)
        assert all(map(np.array_equal, model.get_weights(), unbroken.get_weights()))

    # The backups are of step 15, within an epoch, and of step 24, which is that epoch's last.
    assert [forked(life, steps) for steps in (17, 10, None)] == [-signal.SIGKILL, -signal.SIGKILL, 0]


def check_a_killed_run_goes_on_at_the_next_sample():
    _survives_kills(lambda loader: loader, backup_first=False)


def check_a_killed_run_goes_on_through_tf_data():
    _survives_kills(lambda loader: loader.to_tf_dataset().prefetch(4), backup_first=True)


def check_states_are_those_of_the_trained_batches():
    model, loader, states = new_model(), new_loader(num_workers=1), []
    start = loader.state_dict() | {"epoch": 1, "position": 10 * BATCH}
    loader.load_state_dict(start)
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: states.append(loader.state_dict())
    )
    stop = after_steps(5, lambda: setattr(model, "stop_training", True))
    fit(model, loader, note, StreamingCallback(loader), stop, epochs=9)
    assert [(s["epoch"], s["position"]) for s in states] == [(1, 44), (1, 46), (2, 4), (2, 8), (2, 12)]
    assert loader.state_dict() == states[-1]
    # Another fit goes on from there, though validation reads the same loader between its epochs.
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(loader.state_dict()))
    history = fit(model, loader, note, StreamingCallback(loader), epochs=2, validation_data=loader)
    assert history.epoch == [0, 1]
    assert [(s["epoch"], s["position"]) for s in states[-2:]] == [(2, SAMPLES), (3, SAMPLES)]
    assert seen(model) == order(4)[SAMPLES + 40 :]


def check_a_checkpoint_resumes_with_another_batch_size():
    model, loader = new_model(steps_per_execution=5), new_loader()
    saving = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: [next(iter(loader)) for _ in range(2)]),
        keras.callbacks.ModelCheckpoint("{epoch}-{batch}.keras", save_freq=5),
        keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True),
    ]
    fit(model, loader, *saving, StreamingCallback(loader), epochs=2)
    assert seen(model) == order(2)
    resumed = new_model()
    for file, epochs in {"1-10.keras": [0, 1], "1.weights.h5": [1]}.items():
        loader = new_loader(2)
        assert fit(resumed, loader, StreamingCallback(loader, file), epochs=2).epoch == epochs
        assert seen(resumed) == order(2)
    # The files are ordinary ones to a program that knows nothing of streamkit.
    assert seen(keras.saving.load_model("1-10.keras")) == order(1)[:40]
    assert len(model.layers) == 2


def check_a_checkpoint_resumes_after_an_append():
    model, loader, first = new_model(), new_loader(), order(1)
    save = after_steps(5, lambda: model.save_weights("five.weights.h5"))
    fit(model, loader, StreamingCallback(loader), save, epochs=1)
    with sk.MDSWriter("data", mode="append") as writer:
        for number in range(SAMPLES, 60):
            writer.write({"x": np.float32([number]), "y": np.float32([0])})
    model, loader = new_model(), new_loader()
    fit(model, loader, StreamingCallback(loader, "five.weights.h5"), epochs=2)
    assert seen(model)[:SAMPLES] == first and sorted(seen(model)[SAMPLES:]) == list(range(60))


def check_keras_epochs_may_be_shorter_than_the_data():
    model, loader = new_model(), new_loader()
    saving = keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)
    options = {"epochs": 4, "steps_per_epoch": 9}
    fit(model, loader.to_tf_dataset().repeat().prefetch(3), StreamingCallback(loader), saving, **options)
    assert seen(model) == order(3)
    loader = new_loader()
    history = fit(
        model, loader.to_tf_dataset().repeat(), StreamingCallback(loader, "2.weights.h5"), **options
    )
    assert history.epoch == [2, 3] and seen(model) == order(3)


def check_an_interrupted_fit_leaves_the_loader_usable():
    def interrupt():
        raise KeyboardInterrupt

    model, loader = new_model(), new_loader()
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit(
                model, loader, StreamingCallback(loader), after_steps(3, interrupt), initial_epoch=2, epochs=3
            )
    assert seen(model) == order(3)[2 * SAMPLES :][:24]
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (2, 24)
    assert [int(number) for x, _ in loader for number in x] == order(4)[3 * SAMPLES :]
    assert loader.state_dict()["epoch"] == 4


def check_mistakes_are_named():
    model, loader = new_model(), new_loader()
    with pytest.raises(sk.ConfigError, match="takes a StreamingDataLoader, not a StreamingDataset"):
        StreamingCallback(loader.dataset)
    with pytest.raises(sk.ConfigError, match="Give both the same loader"):
        fit(model, new_loader(), StreamingCallback(loader))
    plain = new_model()
    plain.optimizer.build(plain.trainable_variables)
    plain.save_weights("plain.weights.h5")
    with pytest.raises(sk.StateError, match="saved without a StreamingCallback"):
        fit(model, loader, StreamingCallback(loader, "plain.weights.h5"))


def check_padded_batches_train_with_class_weights():
    with sk.MDSWriter("data") as writer:
        for number in range(10):
            writer.write(({"tokens": np.arange(1, 2 + number)}, number % 2))
    loader = sk.StreamingDataLoader(sk.StreamingDataset("data"), 4, pad=True)
    tokens = keras.Input((None,), dtype="int64", name="tokens")
    model = keras.Model({"tokens": tokens}, keras.ops.sum(keras.ops.cast(tokens, "float32"), 1, True))
    model.compile("sgd", lambda y, sums: sums[:, 0])
    with pytest.warns(UserWarning, match="does not have any trainable weights"):
        history = fit(model, loader.to_tf_dataset(), StreamingCallback(loader), class_weight={0: 0, 1: 1})
    assert history.history["loss"] == [pytest.approx((3 + 10 + 21 + 36 + 55) / 10)]


def check_evaluation_has_every_sample_once():
    model, loader = new_model(), new_loader()
    model.layers[1].set_weights([np.float32([[SAMPLES]]), np.float32([0])])
    for data in (loader, loader.to_tf_dataset()):
        assert sorted(model.predict(data, verbose=0).round().ravel()) == list(range(SAMPLES))


def check_states_load_exactly_without_the_callback_and_are_refused_where_they_would_be_ahead():
    states = []
    for as_data in (lambda loader: loader, lambda loader: loader.to_tf_dataset()):
        model, loader = new_model(), new_loader()
        loader.load_state_dict(loader.state_dict() | {"epoch": 1, "position": 10 * BATCH})
        with warnings.catch_warnings(action="ignore"):  # Keras remarks on the short epoch
            fit(
                model,
                as_data(loader),
                after_steps(5, lambda at=loader: states.append(at.state_dict())),
                epochs=2,
            )
        assert seen(model) == order(3)[SAMPLES + 40 :]
        assert loader.state_dict().get("exact", True)
        with pytest.raises(sk.StateError, match="add the callback"):
            loader.load_state_dict(states[-1])


def check_a_backup_without_the_callback_resumes_between_epochs_only():
    def interrupt():
        raise KeyboardInterrupt

    def run(frequency, *callbacks, loader=None):
        model, backup = new_model(), keras.callbacks.BackupAndRestore(f"backup-{frequency}", frequency)
        fit(model, loader or new_loader(), backup, *callbacks, epochs=3)
        return seen(model)

    for frequency in ("epoch", 5):
        with pytest.raises(KeyboardInterrupt):
            run(frequency, after_steps(17, interrupt))
    assert run("epoch") == order(3)
    with pytest.raises(Exception, match="Give `fit` a streamkit.keras.StreamingCallback"):
        run(5)
    loader = new_loader()
    assert run(5, StreamingCallback(loader), loader=loader)[-2 * SAMPLES :] == order(3)[SAMPLES:]


def check_evaluation_leaves_out_weights_and_epoch_size():
    model, whole = new_model(), new_loader().dataset
    model.layers[1].set_weights([np.float32([[SAMPLES]]), np.float32([0])])
    weighted = sk.StreamingDataLoader(whole.weighted(range(SAMPLES)), BATCH)
    short = sk.StreamingDataLoader(whole.with_options(epoch_size=8), BATCH)
    for data in (weighted, weighted.to_tf_dataset().prefetch(2), short):
        assert sorted(model.predict(data, verbose=0).round().ravel()) == list(range(SAMPLES))
    wanted = model.evaluate(new_loader(), verbose=0)
    model.optimizer.learning_rate = 0
    assert fit(model, new_loader(), validation_data=short).history["val_loss"] == [pytest.approx(wanted)]
    with pytest.raises(Exception, match="Give Keras the loader itself"):
        model.predict(short.to_tf_dataset(), verbose=0)


def check_uneven_batches_resume_from_a_backup():
    def fitted(*callbacks):
        model, loader = new_model(), new_loader(batch_by=sk.ByLength(1 + np.arange(SAMPLES) % 6, 12))
        backup = keras.callbacks.BackupAndRestore("backup", save_freq=3)
        fit(model, loader, StreamingCallback(loader), backup, *callbacks, epochs=2)
        return seen(model)

    unbroken = fitted()
    assert sorted(unbroken) == sorted([*range(SAMPLES)] * 2)
    with pytest.raises(ZeroDivisionError):
        fitted(after_steps(7, lambda: 1 / 0))
    assert fitted() == unbroken
    with pytest.raises(Exception, match="a loader without it"):
        new_model().predict(new_loader(batch_by=sk.ByLength(1 + np.arange(SAMPLES))), verbose=0)


def check_the_example_learns_and_resumes():
    example = Path(__file__).parents[2] / "examples/train_keras.py"

    def run(epochs):
        sys.argv = ["train_keras.py", "--epochs", str(epochs)]
        return runpy.run_path(str(example), run_name="__main__")["model"]

    def killed():
        keras.callbacks.BackupAndRestore.on_train_end = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        run(1)

    def resumed():
        model = run(2)
        assert model.history.epoch == [0, 1] and model.history.history["val_accuracy"][-1] > 0.9
        assert int(model.optimizer.iterations) == 2 * model.history.params["steps"]
        assert not Path("keras-run/backup").exists()

    assert [forked(killed), forked(resumed)] == [-signal.SIGKILL, 0]
