"""Running jobs here, in processes, or on a Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol, TypeVar

from streamkit import forking, system
from streamkit.errors import ConfigError, WorkerError
from streamkit.progress import Bar
from streamkit.stores.redact import redact


class _Result(Protocol):
    @property
    def samples(self) -> int:
        """How far it moves the progress bar."""


AnyTask = TypeVar("AnyTask", contravariant=True)
Result = TypeVar("Result", bound=_Result, covariant=True)


class Runner(Protocol[AnyTask, Result]):
    """What each process is given once, and does its tasks with."""

    @property
    def reader(self) -> object:
        """The object that holds the user's own code, which is checked for safety under a fork."""

    def finish(self, task: AnyTask) -> Iterator[Result]: ...


_RUN_AGAIN = "The finished shards are kept, so run the same command again"
_GUARD = ' A script must also call `convert` under `if __name__ == "__main__":`.'

_runner: Runner[Any, Any]


def default_workers() -> int:
    return min(16, system.cpus())


class Workforce(NamedTuple):
    """Who does the work: so many processes, or the cluster of a Dask scheduler."""

    workers: int
    scheduler: str | None
    progress: bool

    def run(
        self, doing: str, runner: Runner[AnyTask, Result], tasks: Iterable[AnyTask], count: int, samples: int
    ) -> list[Result]:
        """Run about `count` tasks under a progress bar, and return their results as they finished."""
        finished = []
        bar = Bar(desc=doing, total=samples, unit=" samples", delay=1, disable=not self.progress)
        with bar, closing(self._results(runner, tasks, count)) as results:
            for result in results:
                finished.append(result)
                bar.update(result.samples)
        return finished

    def _results(
        self, runner: Runner[AnyTask, Result], tasks: Iterable[AnyTask], count: int
    ) -> Generator[Result, None, None]:
        if self.scheduler and count:
            return _on_dask(runner, tasks, self.scheduler)
        context, workers = multiprocessing.get_context(system.START_METHOD), min(self.workers, count)
        if (
            workers > 1
            and system.can_start(context, runner, must_pickle=True)
            and not forking.would_hang(context, [runner.reader], "Pass workers=1 to say so.")
        ):
            return _in_processes(runner, tasks, min(workers, system.MOST_POOLED), context)
        return (result for task in tasks for result in runner.finish(task))


def _finish(runner: Runner[AnyTask, Result], task: AnyTask) -> list[Result]:
    return list(runner.finish(task))


def _submit_lazily(
    submit: Callable[[AnyTask], Future[list[Result]]], tasks: Iterable[AnyTask], room: Callable[[], int]
) -> Generator[Result, None, None]:
    """Yield the results of `tasks`, with at most `room()` under way: all would not fit in memory."""
    running: set[Future[list[Result]]] = set()

    def finished() -> Generator[Result, None, None]:
        system.keyboard_wait(lambda timeout: wait(running, timeout, FIRST_COMPLETED).done)
        for future in wait(running, 0).done:
            running.remove(future)
            yield from future.result()

    for task in tasks:
        while len(running) >= room():
            yield from finished()
        running.add(submit(task))
    while running:
        yield from finished()


def _start_process(
    runner: Runner[Any, Any], alive: Connection, parents_end: Connection, may_hang: bool
) -> None:
    global _runner
    _runner = runner
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the coordinator decides
    torch = sys.modules.get("torch")
    if torch:
        torch.set_num_threads(1)  # its thread pool does not survive a fork
    parents_end.close()
    if may_hang:
        forking.end_when_hung()

    def end_with_parent() -> None:
        with suppress(OSError):  # as Windows tells of a closed pipe
            alive.poll(None)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run_in_process(task: object) -> list[Any]:
    return _finish(_runner, task)


def _in_processes(
    runner: Runner[AnyTask, Result], tasks: Iterable[AnyTask], workers: int, context: Any
) -> Generator[Result, None, None]:
    may_hang = forking.is_risky(context)
    alive, ours = context.Pipe(duplex=False)  # closes when this process ends, however it ends
    pool = ProcessPoolExecutor(workers, context, _start_process, (runner, alive, ours, may_hang))
    try:
        yield from _submit_lazily(lambda task: pool.submit(_run_in_process, task), tasks, lambda: workers + 1)
    except BrokenProcessPool:
        message = f"A worker process died, perhaps for lack of memory. {_RUN_AGAIN}, with fewer --workers."
        if context.get_start_method() != "fork":
            message += _GUARD
        if may_hang:
            message += " Code that calls JAX or TensorFlow hangs in a worker, and needs workers=1."
        raise WorkerError(message) from None
    except Exception:
        pool.shutdown(cancel_futures=True)  # shards that are under way are worth finishing
        raise
    else:
        pool.shutdown()
    finally:
        ours.close()
        alive.close()
        pool.shutdown(cancel_futures=True)


def _identity(value: Any) -> Any:
    return value


def _on_dask(
    runner: Runner[AnyTask, Result], tasks: Iterable[AnyTask], address: str
) -> Generator[Result, None, None]:
    try:
        import distributed
    except ImportError:
        raise ConfigError("--scheduler needs Dask. Run `pip install 'dask[distributed]'`.") from None
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        cause = redact(f"{address}: {error}")
        raise ConfigError(f"Cannot reach the Dask scheduler {cause}. Check its address.") from None
    with client:
        # Unlike scattered data, a task's result is made again if the workers that hold it die.
        shared = client.submit(_identity, runner, pure=False)
        executor = client.get_executor(pure=False)
        try:
            yield from _submit_lazily(
                lambda task: executor.submit(_finish, shared, task),
                tasks,
                lambda: 2 * sum(client.nthreads().values()) + 2,
            )
        except (distributed.KilledWorker, distributed.CancelledError) as error:
            raise WorkerError(f"The Dask cluster lost a job ({error}). {_RUN_AGAIN}.") from None
