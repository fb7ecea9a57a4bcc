"""Opening, deleting and replacing files on Windows, so that they behave as they do elsewhere.

Python opens a file there in a way that keeps everyone from deleting or renaming it, and so do virus scanners
and indexers, for a moment. Some disks also keep a deleted file's name until its last reader has closed it.
"""

import ctypes
import errno
import msvcrt
import os
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes
from pathlib import Path
from typing import TypeVar

from streamkit.system.paths import native

assert sys.platform == "win32"

T = TypeVar("T")

_READ, _WRITE = 0x80000000, 0x40000000
_SHARE_ALL = 7
_OPEN_EXISTING, _OPEN_ALWAYS = 3, 4
_NORMAL_FILE = 0x80
_NO_HANDLE = wintypes.HANDLE(-1).value
_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32
# In seconds. "Access denied" may pass too, but more often means what it says.
_RETRY_FOR = {_SHARING_VIOLATION: 10.0, _ACCESS_DENIED: 0.25}

_create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
_create_file.restype = wintypes.HANDLE
_create_file.argtypes = (
    wintypes.LPCWSTR,
    wintypes.DWORD,
    wintypes.DWORD,
    wintypes.LPVOID,
    wintypes.DWORD,
    wintypes.DWORD,
    wintypes.HANDLE,
)


def _retry_while_in_use(call: Callable[[], T]) -> T:
    """Repeat a call for as long as another program may be holding its file."""
    began, pause = time.monotonic(), 0.001
    while True:
        try:
            return call()
        except PermissionError as error:
            if time.monotonic() - began >= _RETRY_FOR.get(error.winerror, 0):
                raise
        pause = min(2 * pause, 0.05)
        time.sleep(pause)


def open_file(path: str | os.PathLike[str], create: int | None = None) -> int:
    access, how = (_READ, _OPEN_EXISTING) if create is None else (_READ | _WRITE, _OPEN_ALWAYS)

    def attempt() -> int:
        name = os.fspath(path)
        handle = _create_file(native(name), access, _SHARE_ALL, None, how, _NORMAL_FILE, None)
        if handle == _NO_HANDLE:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code).rstrip("."), name, code)
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    return _retry_while_in_use(attempt)


def _move_aside(path: Path) -> Path:
    """Rename a file like an unfinished write, so that the next upload clears away what a kill leaves."""
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    _retry_while_in_use(lambda: os.rename(path, aside))
    return aside


def _discard(aside: Path) -> None:
    with suppress(OSError):
        _retry_while_in_use(aside.unlink)


def remove(path: str | os.PathLike[str], missing_ok: bool = False) -> None:
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    try:
        _discard(_move_aside(Path(path)))
    except FileNotFoundError:
        if not missing_ok:
            raise


def replace(source: Path, target: Path) -> None:
    try:
        _retry_while_in_use(lambda: os.replace(source, target))
    except PermissionError as error:
        if error.winerror != _ACCESS_DENIED or not target.is_file() or not os.access(target, os.W_OK):
            raise
        aside = _move_aside(target)  # a file that is open can be renamed, but not replaced
        try:
            _retry_while_in_use(lambda: os.replace(source, target))
        except BaseException:
            os.rename(aside, target)
            raise
        _discard(aside)
