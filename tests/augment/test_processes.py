"""Numba's import, its cache and its failures, and forks, spawns and exits: each needs a new interpreter."""

import subprocess
import sys

import pytest

from tests.support.children import PATIENCE, ROOT
from tests.support.warm import warm_python

pytestmark = pytest.mark.colab

START = """
import multiprocessing, sys, threading, time, warnings
import streamkit as sk
import torch
from torchvision import transforms

warnings.filterwarnings("ignore", ".*use of fork")
torch.set_num_threads(1)
recipe = transforms.Compose([transforms.RandomHorizontalFlip(1.0), transforms.Normalize([0.5], [0.2])])
image = torch.rand(3, 5, 7)

def warm_up_on_a_thread(recipe):
    fast = sk.compile_transform(recipe, warm_up=False)
    threading.Thread(target=fast.warm_up, daemon=True).start()
    while "numba" not in sys.modules:
        time.sleep(0.001)
    return fast
"""


def run(script, first="", python=sys.executable):
    command = [python, "-c", first + START + script]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done


def test_numba_is_imported_only_when_needed_and_costs_one_notice_if_it_is_broken():
    without_torchvision = """
import sys
from streamkit.augment import can_fuse
assert not can_fuse(len) and "torchvision" not in sys.modules
"""
    script = """
unknown = transforms.Compose([transforms.RandomPerspective(), torch.neg])
sk.compile_transform(unknown)(image)
fast = sk.compile_transform(recipe, warm_up=False)
assert can_fuse(recipe) and fast.thread_safe and "numba" not in sys.modules

sys.modules["numba"] = None
warnings.simplefilter("always", sk.StreamkitWarning)
assert torch.equal(fast(image), recipe(image))
print(sk.compile_transform(transforms.ColorJitter(0.1)))
"""
    done = run(script, without_torchvision)
    assert done.stderr.count("StreamkitWarning") == 1
    assert "Repair Numba" in done.stderr
    assert "ColorJitter: not fused: Numba does not import" in done.stdout


def test_a_cache_that_cannot_be_written_costs_one_notice():
    # File modes do not stop root, so this refuses the file with which Numba tries each folder.
    script = """
import tempfile

def refuse(*args, **kwargs):
    raise PermissionError("read-only")

tempfile.TemporaryFile = refuse
warnings.simplefilter("always", sk.StreamkitWarning)
fast = sk.compile_transform(recipe)
assert torch.equal(fast(image), recipe(image)) and "not fused" not in repr(fast)
"""
    done = run(script, python=warm_python())
    assert done.stderr.count("StreamkitWarning") == 1
    assert "NUMBA_CACHE_DIR" in done.stderr


def test_a_fork_may_come_while_compiling_and_a_spawned_process_loads_from_the_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_DEBUG_CACHE", "1")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.delenv("NUMBA_BOUNDSCHECK", raising=False)
    script = """
fast = warm_up_on_a_thread(recipe)
for method in ("fork", "spawn"):
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert torch.equal(pool.apply(fast, [image]), recipe(image))
    fast.warm_up()
    print("after", method)
"""
    done = run(script, python=warm_python())
    forked, spawned = done.stdout.split("after fork")
    assert "data saved" in forked
    assert "data loaded" in spawned
    assert "data saved" not in spawned
    assert not done.stderr


def test_an_exit_waits_for_the_kernel_in_hand_and_no_longer(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    # Registered before streamkit's own handler, so that it runs after it.
    last_words = """
import atexit, sys, traceback
atexit.register(lambda: print([traceback.extract_stack(top) for top in sys._current_frames().values()]))
"""
    done = run("warm_up_on_a_thread(transforms.ColorJitter(hue=0.1))", last_words)
    assert "/numba/" not in done.stdout
    assert not list(tmp_path.rglob("*jitter*"))
    assert not done.stderr


def test_nothing_is_imported_beside_the_users_code_and_a_fork_inherits_the_kernels(tmp_path):
    # Two threads that import one package can each be given the other's half-made modules.
    script = f"""
import os
with sk.MDSWriter({str(tmp_path)!r}) as writer:
    writer.write(image)
dataset = sk.StreamingDataset({str(tmp_path)!r}, transform=recipe)
assert "streamkit-compile" not in [thread.name for thread in threading.enumerate()]
assert "numba" not in sys.modules
if not os.fork():
    os._exit("numba" not in sys.modules or not torch.equal(dataset[0], recipe(image)))
assert not os.wait()[1]
"""
    assert not run(script, python=warm_python()).stderr
