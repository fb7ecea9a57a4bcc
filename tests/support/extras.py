"""Optional packages and programs, which may be missing on a laptop but never where CI promises them."""

import importlib.util
import multiprocessing
import os
import shutil

import pytest

#: What the tests marked `frameworks` may use. STREAMKIT_TEST_REQUIRE=frameworks requires them all.
FRAMEWORKS = ("accelerate", "datasets", "jax", "keras", "open_clip", "tensorflow", "timm", "transformers")


def _missing(name):
    required = os.environ.get("STREAMKIT_TEST_REQUIRE", "").split(",")
    if name in required or (name in FRAMEWORKS and "frameworks" in required):
        pytest.fail(f"{name} is required here but is not installed")
    pytest.skip(f"{name} is not installed", allow_module_level=True)


def need_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return _missing(name)


def need_frameworks():
    """Imports none of them, since each takes seconds."""
    for name in FRAMEWORKS:
        if importlib.util.find_spec(name) is None:
            _missing(name)


def need_fork():
    if not hasattr(os, "fork"):
        pytest.skip("this system has no fork")
    return multiprocessing.get_context("fork")


def need_program(name):
    return shutil.which(name) or _missing(name)
