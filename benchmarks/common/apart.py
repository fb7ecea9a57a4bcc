"""Each measurement in a process of its own, forked after the imports."""

import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryFile() as output:

        def run() -> None:
            os.setpgid(0, 0)
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            try:
                sender.send([function(*arguments)])
            except Exception:
                traceback.print_exc()
                sender.send([])

        process = context.Process(target=run)
        process.start()
        sender.close()
        try:
            result = receiver.recv()
        except EOFError:
            result = []
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers and downloads must not slow the next one
            process.join()
        if not result:
            output.seek(0)
            sys.exit(f"A measurement failed:\n{output.read().decode(errors='replace')[-3000:]}")
    return result[0]


def alternating(measure: Callable[[str], Any], names: Iterable[str], runs: int) -> dict[str, list[Any]]:
    """Each contender's results, taken in turns so that a drift in the machine's speed hits all alike."""
    results: dict[str, list[Any]] = {name: [] for name in names}
    for _ in range(runs):
        for name, own in results.items():
            own.append(measure(name))
    return results
