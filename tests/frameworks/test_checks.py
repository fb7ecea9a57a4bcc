"""Has `runner` do the checks in this folder, in one process for each of Keras's back ends."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]

HERE = Path(__file__).parent


def checks(*modules):
    found = [(m, re.findall(r"^def (check_\w+)", (HERE / f"{m}.py").read_text(), re.M)) for m in modules]
    return [f"{module}.{name}" for module, names in found for name in names]


#: The back ends differ in how they peek and read ahead, and in nothing that the other checks touch.
ON_EVERY_BACK_END = [
    name for name in checks("fitting") if re.search("next_sample|states|batch_size|backup|leaves_out", name)
]
CHECKS = {
    "tensorflow": checks("fitting", "tf_data", "arrays", "hosts"),
    "jax": ON_EVERY_BACK_END + checks("fitting_hosts"),
    "torch": ON_EVERY_BACK_END,
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    @functools.cache
    def run(backend):
        folder = tmp_path_factory.mktemp(backend)
        done = subprocess.run(
            [sys.executable, "-m", "tests.frameworks.runner", folder / "results", *CHECKS[backend]],
            cwd=HERE.parents[1],
            env=os.environ | {"KERAS_BACKEND": backend, "KERAS_HOME": str(folder), "JAX_PLATFORMS": "cpu"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads((folder / "results").read_text())

    return run


@pytest.mark.parametrize(("backend", "check"), [(b, check) for b, names in CHECKS.items() for check in names])
def test_check(failures, backend, check):
    if failure := failures(backend)[check]:
        pytest.fail(failure, pytrace=False)


EXITING = """
import atexit, time
atexit.register(time.sleep, 1)  # runs last, so TensorFlow's threads meet the stopped loader
import streamkit as sk

def slow(sample):
    time.sleep(0.2)
    return sample

with sk.MDSWriter("data") as writer:
    for number in range(400):
        writer.write({"id": number})
dataset = sk.StreamingDataset("data", transform=slow)
loaders = [sk.StreamingDataLoader(dataset, 2, num_workers=1) for _ in "ab"]
once, endless = (loader.to_tf_dataset() for loader in loaders)
passes = [iter(data.prefetch(200)) for data in (once, endless.repeat())]
print([next(batches)["id"].numpy().tolist() for batches in passes])
"""


def test_exiting_while_tf_data_prefetches_logs_no_error(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(HERE.parents[1])}
    command = [sys.executable, "-c", EXITING]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
    assert (done.returncode, done.stdout) == (0, "[[0, 1], [0, 1]]\n"), done.stderr
    assert "Traceback" not in done.stderr
