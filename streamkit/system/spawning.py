"""What a process that is not forked can be given. It runs the user's script again, and unpickles the rest."""

import multiprocessing
import os
import pickle
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

from streamkit.errors import StreamkitWarning


class _MainFinder(pickle.Pickler):
    """Notes the classes and functions that a pickle needs from the main module."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, 5, buffer_callback=lambda _: False)
        self.names: list[str] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            self.names.append(value.__qualname__)
        return NotImplemented


def _from_main(value: Any) -> list[str]:
    with open(os.devnull, "wb") as nowhere:
        finder = _MainFinder(nowhere)
        finder.dump(value)
    return finder.names


def can_start(context: Any, value: Any, must_pickle: bool = False) -> bool:
    """Whether workers of this multiprocessing `context` can start with `value`. If not, it warns.

    Without `must_pickle`, a value that cannot be pickled is left for the start to report.
    """
    forks = (context or multiprocessing).get_start_method() == "fork"
    problem = None if forks else _problem(value, must_pickle)
    if problem:
        warnings.warn(f"This process does the work alone. {problem}", StreamkitWarning, stacklevel=2)
    return not problem


def _problem(value: Any, must_pickle: bool) -> str | None:
    """Why a spawned process could not start with `value`, or None if it could."""
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", None)
    if getattr(getattr(main, "__spec__", None), "name", "").rpartition(".")[2] == "__main__":
        script = None  # multiprocessing does not run a package's, or a program's from pip, again
    if script == "<stdin>":
        return "Workers run the script again, which came through a pipe. Save it as a file."
    with suppress(OSError):
        if script and not any(word in Path(script).read_bytes() for word in (b"__main__", b"MainProcess")):
            return (
                f"Workers run {Path(script).name} again as they start. Put what it does under "
                '`if __name__ == "__main__":`.'
            )
    try:
        names = _from_main(value) if must_pickle or not script else []
    except Exception as error:
        if must_pickle:
            return f"Workers cannot be given your code ({error}). Define it at the top level of a module."
        return None
    if names and not script:
        return f"Workers cannot import `{names[0]}` from a notebook or a prompt. Move it to a .py file."
    return None
