"""JAX and TensorFlow beside forked workers. Their threads do not survive a fork, so a call there hangs.

Most transforms call neither, and forking lets them be lambdas or live in a notebook. So only code that is
seen to use them stays out of the workers, and a watchdog ends a worker whose use went unseen.
"""

import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from streamkit.errors import StreamkitWarning
from streamkit.reachable import reachable

_LIBRARIES = {"jax": "JAX", "jaxlib": "JAX", "tensorflow": "TensorFlow"}
#: The exit code of a worker that the watchdog has ended.
HUNG = 86
# A worker has hung if, in `_CHECKS` pauses in a row, it uses under `_IDLE` seconds of CPU inside a library.
_CHECKS = 10
_PAUSE = 0.3  # seconds
_IDLE = 0.01


def is_risky(context: Any) -> bool:
    """Whether the multiprocessing `context`, or the default one, would fork either library."""
    imported = any(package in sys.modules for package in _LIBRARIES)
    return imported and (context or multiprocessing).get_start_method() == "fork"


def _packages(value: Any) -> Iterator[str]:
    """The names of the modules that `value` comes from or may import."""
    if type(value) is ModuleType:
        yield value.__name__
    elif type(value) is FunctionType:
        yield str(value.__module__)
        yield from value.__code__.co_names  # what it imports as it runs
    else:
        yield str(type(value).__module__)


def would_hang(context: Any, user_code: Iterable[Any], remedy: str) -> bool:
    """Whether workers could not run `user_code`. If so it warns, and the caller runs the code itself."""
    if not is_risky(context):
        return False
    for value in reachable(user_code, avoid=()):
        for name in _packages(value):
            package = name.partition(".")[0]
            if package in _LIBRARIES and package in sys.modules:
                warnings.warn(
                    f"Your code uses {_LIBRARIES[package]}, which hangs in a forked worker, so it runs in "
                    f"this process instead. {remedy}",
                    StreamkitWarning,
                    stacklevel=2,
                )
                return True
    return False


def end_when_hung() -> None:
    """Have this process exit with `HUNG` if the calling thread ever sleeps for seconds in those libraries."""
    watched = threading.get_ident()

    def watch() -> None:
        idle = 0
        while idle < _CHECKS:
            before = time.process_time()
            time.sleep(_PAUSE)
            package = sys._current_frames()[watched].f_globals.get("__name__", "").partition(".")[0]
            idle = idle + 1 if package in _LIBRARIES and time.process_time() - before < _IDLE else 0
        os._exit(HUNG)

    threading.Thread(target=watch, name="streamkit-watchdog", daemon=True).start()
