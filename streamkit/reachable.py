"""What a user's function can reach: its attributes, its closure, and the globals that it names."""

import gc
import inspect
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

# A long list of data must not hold up the search.
_MOST_ITEMS, _MOST_OBJECTS = 1_000, 100_000
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = {str, bytes, int, float, bool, type(None)}
_WRAPPERS = {MethodType, BuiltinMethodType, partial, staticmethod, classmethod, property, type(cache(len))}


def reachable(functions: Iterable[Any], avoid: Collection[Any]) -> Iterator[Any]:
    """Every object that the functions can reach, except by way of those in `avoid`.

    Each object once, in an order that is the same in every process. Libraries' code is not followed.
    """
    waiting, seen = list(functions), {id(value): value for value in avoid}
    # A user's own project may be installed like a library.
    own = {_package(value) for value in waiting if isinstance(value, FunctionType | MethodType)}
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.pop()
        if type(value) in _PLAIN:
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting += _held_by(value, own)


def settings_of(functions: Iterable[Any]) -> list[Any]:
    """Values that compare unequal to an earlier call's if the user has changed what the functions reach."""
    return list(map(_setting, reachable(functions, avoid=())))


def _setting(value: Any) -> Any:
    """What stands for one object when `settings_of` are compared."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is FunctionType:
        return value.__code__
    if issubclass(kind, set | frozenset):
        return frozenset(value)
    if kind is np.ndarray or issubclass(kind, np.generic):
        return value.flat[:_MOST_OBJECTS].tobytes()
    if hasattr(kind, "data_ptr") and not value.is_inference():  # a tensor, which counts its changes
        return id(value), value._version
    return kind


def _held_by(value: Any, own: Collection[str]) -> Iterable[Any]:
    """The objects that `value` refers to. The code of the `own` packages is followed even if installed."""
    kind = type(value)
    if kind in _WRAPPERS:
        return gc.get_referents(value)
    if issubclass(kind, threading.local):
        return [kind, vars(value)]
    if kind is FunctionType:
        return _used_by(value, own)
    if issubclass(kind, type):
        followed = _package(value) in own or not is_library(_package(value))
        return [*vars(value).values(), *value.__bases__] if followed else []
    if issubclass(kind, ModuleType) or kind.__module__.startswith(("streamkit.read", "streamkit.cache")):
        return []
    held = [kind, *_attributes(value)]
    if issubclass(kind, dict):
        held += islice(dict.values(value), _MOST_ITEMS)
    elif issubclass(kind, list | tuple | deque):
        held += islice(value, _MOST_ITEMS)
    return held


def _attributes(value: Any) -> Iterator[Any]:
    """The values of an object's attributes, read without running any of its own code."""
    with suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").values())
    for base in type(value).__mro__:
        if "__slots__" not in vars(base):
            continue
        for slot in vars(base).values():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    yield slot.__get__(value)


def _used_by(function: FunctionType, own: Collection[str]) -> Iterator[Any]:
    """A function's defaults, attributes and closure, and the globals that it names."""
    yield from (function.__defaults__, function.__kwdefaults__, *vars(function).values())
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents
    if _package(function) in own or not is_library(_package(function)):
        names = list(_names(function.__code__))
        for value in map(function.__globals__.get, names):
            yield value
            if type(value) is ModuleType and not is_library(value.__name__.partition(".")[0]):
                yield from map(vars(value).get, names)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _package(value: Any) -> str:
    return str(value.__module__).partition(".")[0]


@cache
def is_library(package: str) -> bool:
    """Whether a package is the standard library's, streamkit or installed, and so not the user's own code."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    standard = package in sys.stdlib_module_names or package == "streamkit"
    if package in ("__main__", "__mp_main__"):
        return False
    # Wherever pip has put a package, it has left its record beside it.
    is_installed = file.endswith("__init__.py") and any(Path(file).parents[1].glob("*.dist-info"))
    return standard or is_installed or file.startswith(_LIBRARY_FOLDERS)


def code_of(function: Any) -> list[Any]:
    """A description of a function that changes when it is edited: its bytecode, and its simple settings."""

    def describe(item: Any) -> Any:
        if isinstance(item, CodeType):
            return [item.co_code.hex(), item.co_names, list(map(describe, item.co_consts))]
        return sorted(map(repr, item)) if isinstance(item, frozenset) else repr(item)

    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    # Numbers and text that it takes from around it, such as a threshold.
    around = [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
    with suppress(TypeError, ValueError):
        found = inspect.getclosurevars(inner)
        around += [*(inner.__defaults__ or ()), *found.nonlocals.values()]
        around += [found.globals[name] for name in sorted(found.globals)]
    return [describe(code), [repr(value) for value in around if isinstance(value, str | int | float)]]
