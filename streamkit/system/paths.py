"""Paths and command lines as users write them, and as the system wants them."""

import os
import re
import sys

#: What to tell a user whose name for a file was refused.
FORBIDDEN_NAMES = 'Windows allows none of < > : " | ? * in a name.'


def has_drive(text: str) -> bool:
    """Whether `text` begins with a drive of this system, as `C://data` does, and so is no URL."""
    return sys.platform == "win32" and re.match(r"[A-Za-z]:", text) is not None


def real_path(path: str | os.PathLike[str]) -> str:
    """`os.path.realpath`, which on Windows raises for some disks and lengths."""
    try:
        return os.path.realpath(path)
    except OSError:
        return os.path.abspath(path)


def absolute(path: str | os.PathLike[str]) -> str:
    """A path's one spelling, with "/" between its parts, so that it is cut and compared like a URL."""
    if sys.platform != "win32":
        return os.path.abspath(os.path.expanduser(path))
    text = re.sub(r"^/(?=[A-Za-z]:)", "", os.fspath(path))  # from file:///C:/data
    text = re.sub(r"^\\\\\?\\(UNC\\)?", lambda match: "//" if match[1] else "", text)
    text = os.path.abspath(os.path.expanduser(text))
    real = real_path(text)  # only for its letter case: links stay as they are
    return (real if real.lower() == text.lower() else text).replace("\\", "/")


def native(path: str) -> str:
    """An absolute path in the form in which Windows takes any length, and names such as `aux.jpg` or `a.`."""
    if sys.platform != "win32" or path.startswith("\\\\?\\") or not os.path.isabs(path):
        return path
    parts: list[str] = []
    for part in path.replace("\\", "/").split("/"):  # that form is taken literally
        if part == ".." and len(parts) > 1:
            parts.pop()
        elif part not in ("", ".", ".."):
            parts.append(part)
    start = "\\\\?\\" if has_drive(path) else "\\\\?\\UNC\\"
    is_root = len(parts) <= (1 if has_drive(path) else 2)  # a drive, or a server and its share
    return start + "\\".join(parts) + ("\\" if is_root else "")


def is_forbidden(path: str) -> bool:
    """Whether no file can have this path. Windows would take a colon for the start of a hidden stream."""
    return sys.platform == "win32" and re.search(r'[<>:"|?*\0-\x1f]', os.path.splitdrive(path)[1]) is not None


def arguments() -> list[str]:
    """The command line, without the single quotes that cmd.exe leaves around a pattern."""
    if sys.platform != "win32" or len(sys.argv) < 2:
        return sys.argv[1:]
    quoted = r"(?<![^\0=])'([^']*)'(?![^\0])"
    return re.sub(quoted, lambda match: match[1].replace("\0", " "), "\0".join(sys.argv[1:])).split("\0")
