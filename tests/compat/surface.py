"""The public surface as plain values. `python -m tests.compat.surface` prints it."""

import importlib
import inspect
import json
from functools import partial

import typer.main

import streamkit as sk
from streamkit.cli import app
from streamkit.stores import open_store


def parameters(function):
    """Each one's name and kind, and its default if it has one."""
    return [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" = {p.default!r}")
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def _is_ours(kind):
    return kind.__module__.startswith("streamkit")


def describe(thing):
    if not inspect.isclass(thing):
        return {"call": parameters(thing)}
    if issubclass(thing, Exception):
        return {"bases": [base.__name__ for base in thing.__mro__[1:]]}
    names = {name for kind in filter(_is_ours, thing.__mro__) for name in vars(kind) if name[0] != "_"}
    names |= getattr(thing, "__dataclass_fields__", {}).keys()
    methods = {name for name in names if inspect.isfunction(getattr(thing, name, None))}
    return {
        "call": parameters(thing.__init__),
        "attributes": sorted(names - methods),
        **{f"{name}()": parameters(getattr(thing, name)) for name in sorted(methods)},
    }


def core():
    store = open_store(".")
    methods = {f"{name}()": parameters(getattr(store, name)) for name in ("write", "read", "exists")}
    return {name: describe(getattr(sk, name)) for name in sk.__all__} | {
        "open_store": describe(open_store) | methods
    }


def front_end(name):
    module = importlib.import_module(f"streamkit.{name}")
    # Their methods are hooks, whose arguments are the framework's to decide. So is an inherited `__init__`.
    makers = {name: getattr(module, name).__init__ for name in module.__all__}
    return {name: {"call": parameters(make) if _is_ours(make) else []} for name, make in makers.items()}


def commands(command=None, name="streamkit"):
    command = command or typer.main.get_command(app)
    own = {"call": [], "flags": []}
    for p in command.params:
        default = "" if p.required else f" = {p.default!r}"
        if p.param_type_name == "argument":
            own["call"].append(f"{p.name} POSITIONAL_ONLY{default}")
        else:
            kind = "switch" if p.is_flag else "values" if p.multiple else "value"
            own["flags"] += [f"{flag} {kind}{default}" for flag in (*p.opts, *p.secondary_opts)]
    found = {name: own}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


PARTS = {"core": core, "commands": commands}
PARTS |= {name: partial(front_end, name) for name in ("lightning", "huggingface", "keras")}

if __name__ == "__main__":
    print(json.dumps({name: part() for name, part in PARTS.items()}, indent=1))
