"""The `streamkit` command. Its modules import torch only inside the commands that need it."""

import io
import logging
import os
import sys
import warnings
from typing import Any

from streamkit import system
from streamkit.cli import cache, changes, tools, upload
from streamkit.cli.app import EachOptionOnce, app
from streamkit.errors import StreamkitError
from streamkit.quoting import visible

for _command in (
    upload.upload,
    upload.merge,
    tools.info,
    tools.preview,
    tools.verify,
    tools.mirror,
    tools.catalog,
    changes.add_columns,
    changes.update,
    changes.delete,
    changes.history,
    changes.prune,
    tools.plan,
    tools.demo,
):
    app.command(cls=EachOptionOnce)(_command)
app.add_typer(cache.app, name="cache")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(visible(f"Warning: {message}"), file=sys.stderr)


def main() -> None:
    logging.basicConfig(format="%(message)s", handlers=[logging.NullHandler()])  # drivers log tracebacks
    logging.getLogger("streamkit").addHandler(logging.StreamHandler())
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no letters for most names
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(system.arguments(), prog_name="streamkit")  # given none, click expands * and ~ on Windows
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (StreamkitError, OSError) as error:
        sys.exit(visible(f"Error: {error}"))
