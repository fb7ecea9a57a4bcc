"""Files left open between a worker's jobs, where opening them again would mean reading from the start."""

import os
import threading
from typing import Any

from streamkit.stores import Store

_thread = threading.local()  # a Dask worker runs several jobs at once


def open_files(store: Store) -> dict[Any, Any]:
    """This thread's open files in `store`."""
    if getattr(_thread, "owner", None) != (os.getpid(), store):
        close_open_files()
        _thread.owner, _thread.files = (os.getpid(), store), {}
    files: dict[Any, Any] = _thread.files
    return files


def close_open_files() -> None:
    files = getattr(_thread, "files", {})
    _thread.owner, _thread.files = None, {}
    for file in files.values():
        file.close()
