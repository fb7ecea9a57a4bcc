"""The jobs of an upload, and running them here, in processes, or on a Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol, TypeVar

from streamkit import forking, system
from streamkit.errors import ConfigError, SampleError, WorkerError
from streamkit.mds.hashes import OWN_HASH
from streamkit.mds.index import Layer
from streamkit.mds.schema import EncodedSample, Schema, merge_shapes
from streamkit.mds.shard import BuiltShard, ShardBuilder
from streamkit.sources.base import SampleReader, Skip
from streamkit.stores import Store
from streamkit.stores.redact import redact
from streamkit.write.encoding import Changes, SampleEncoder
from streamkit.write.journal import Journal, Receipt
from streamkit.write.layers import build_layers


@dataclass
class Job:
    """About a shard's worth of samples: the unit of work that is shared out, and that a rerun keeps."""

    split: str
    name: str
    number: int
    keys: Sequence[str] = ()
    #: What the source's reader needs for each sample.
    addresses: Sequence[Any] = ()

    def jobs(self, encoder: SampleEncoder) -> Iterator["Job"]:
        yield self

    def shards(self, encoder: SampleEncoder, limit: int, receipt: Receipt) -> Iterator[ShardBuilder]:
        """Its samples, in shards of up to `limit` bytes. `receipt` notes those that are left out."""
        found = zip(self.keys, encoder.each(self.addresses, receipt), strict=True)
        samples = (Skip(key, str(own)) if isinstance(own, SampleError) else own for key, own in found)
        return filled(encoder.schema, samples, limit, receipt)


def filled(
    schema: Schema, samples: Iterable[EncodedSample | Skip], limit: int, receipt: Receipt
) -> Iterator[ShardBuilder]:
    builder = ShardBuilder(schema)
    for sample in samples:
        if isinstance(sample, Skip):
            receipt.skipped.append(sample)
            continue
        if builder.samples and builder.size + builder.cost(sample) > limit:
            yield builder
            builder = ShardBuilder(schema)
        builder.add(sample)
    if builder.samples:
        yield builder


class Task(Protocol):
    """What a worker is given at one time: a job, or several that are cheaper to read together."""

    @property
    def split(self) -> str: ...

    def jobs(self, encoder: SampleEncoder) -> Iterator[Job]: ...


class FinishedJob(NamedTuple):
    """What comes back from a worker for each job."""

    split: str
    name: str
    samples: int
    receipt: Receipt


AnyTask = TypeVar("AnyTask", contravariant=True)


class Runner(Protocol[AnyTask]):
    """What `run_jobs` gives to each process: that of an upload, or of added columns."""

    @property
    def reader(self) -> object:
        """What leads to the user's own code."""

    def finish(self, task: AnyTask) -> Iterator[FinishedJob]: ...


@dataclass
class SplitOutput:
    """Where one split's shards go, and their form."""

    stores: Sequence[Store]
    schema: Schema
    shard_size: int
    #: When appending to a dataset with added columns: the files that a sample is divided among.
    layers: Sequence[Layer] = ()


@dataclass
class JobRunner:
    """Reads a job's samples, stores them as shards and leaves a receipt. Each process gets it once."""

    reader: SampleReader
    changes: Changes
    outputs: Mapping[str, SplitOutput]
    compression: str | None
    skip: bool

    def finish(self, task: Task) -> Iterator[FinishedJob]:
        schema = self.outputs[task.split].schema
        encoder = SampleEncoder(self.reader, self.changes, schema, self.skip)
        for job in task.jobs(encoder):
            yield FinishedJob(job.split, job.name, len(job.addresses), self._run(job, encoder))
            del job  # its samples, before the next one's are loaded

    def _run(self, job: Job, encoder: SampleEncoder) -> Receipt:
        output, receipt = self.outputs[job.split], Receipt()
        form = self.compression, [OWN_HASH], output.shard_size
        for builder in job.shards(encoder, output.shard_size, receipt):
            shards = build_layers(builder, output.layers, job.number, *form)
            store_shards(builder, shards, output.stores, receipt)
            del builder, shards  # before the next is filled
        return Journal(output.stores).save_receipt(job.name, receipt, output.schema)


def store_shards(
    builder: ShardBuilder, shards: Iterable[BuiltShard], stores: Sequence[Store], receipt: Receipt
) -> None:
    """Store the `shards` that were built from `builder`, and note them and their rows in `receipt`."""
    from streamkit.catalog.file import pack
    from streamkit.catalog.rows import rows_of

    for shard in shards:
        for store in stores:
            store.write(shard.info.stored.name, *shard.parts)
        receipt.shards.append(shard.info)
        merge_shapes(receipt.shapes, shard.shapes)
    receipt.rows.append(pack(rows_of(builder.schema, builder.samples, builder.nulls)))


Results = Generator[FinishedJob, None, None]
_RUN_AGAIN = "The finished shards are kept, so run the same command again"
_GUARD = ' A script must also call `convert` under `if __name__ == "__main__":`.'

_runner: Runner[Any]


def default_workers() -> int:
    return min(16, system.cpus())


def run_jobs(
    runner: Runner[AnyTask], tasks: Iterable[AnyTask], workers: int, scheduler: str | None
) -> Results:
    """The jobs of these tasks, as they finish."""
    if scheduler:
        return _on_dask(runner, tasks, scheduler)
    context = multiprocessing.get_context(system.START_METHOD)
    if (
        workers > 1
        and system.can_start(context, runner, must_pickle=True)
        and not forking.would_hang(context, [runner.reader], "Pass workers=1 to say so.")
    ):
        return _in_processes(runner, tasks, min(workers, system.MOST_POOLED), context)
    return (job for task in tasks for job in runner.finish(task))


def _finish(runner: Runner[AnyTask], task: AnyTask) -> list[FinishedJob]:
    return list(runner.finish(task))


def _submit_lazily(
    submit: Callable[[AnyTask], Future[list[FinishedJob]]], tasks: Iterable[AnyTask], room: Callable[[], int]
) -> Results:
    """Tasks are made as they are needed, since all of them together would not fit in memory."""
    running: set[Future[list[FinishedJob]]] = set()

    def finished() -> Results:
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


def _start_process(runner: Runner[Any], alive: Connection, parents_end: Connection, may_hang: bool) -> None:
    global _runner
    _runner = runner
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the coordinator decides
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its thread pool does not survive a fork
    parents_end.close()
    if may_hang:
        forking.end_when_hung()

    def end_with_parent() -> None:
        with suppress(OSError):  # as Windows tells of a closed pipe
            alive.poll(None)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run_in_process(task: object) -> list[FinishedJob]:
    return _finish(_runner, task)


def _in_processes(runner: Runner[AnyTask], tasks: Iterable[AnyTask], workers: int, context: Any) -> Results:
    may_hang = forking.is_risky(context)
    alive, ours = context.Pipe(duplex=False)  # closes when this process ends, however it ends
    pool = ProcessPoolExecutor(workers, context, _start_process, (runner, alive, ours, may_hang))
    try:
        yield from _submit_lazily(lambda task: pool.submit(_run_in_process, task), tasks, lambda: workers + 1)
    except BrokenProcessPool:
        raise WorkerError(
            f"A worker process died, perhaps for lack of memory. {_RUN_AGAIN}, with fewer --workers."
            + _GUARD * (context.get_start_method() != "fork")
            + (" Code that calls JAX or TensorFlow hangs in a worker, and needs workers=1." * may_hang)
        ) from None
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


def _on_dask(runner: Runner[AnyTask], tasks: Iterable[AnyTask], address: str) -> Results:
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
