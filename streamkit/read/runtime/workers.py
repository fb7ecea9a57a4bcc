"""Worker processes, each driven by threads of the training process through a socket."""

import gc
import multiprocessing.connection
import os
import pickle
import random
import signal
import socket
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from streamkit import forking
from streamkit.cache import descriptors
from streamkit.errors import ConfigError, WorkerError
from streamkit.read.runtime import ipc
from streamkit.read.torch_internals import set_worker_info
from streamkit.system.heap import HeapTrimmer
from streamkit.units import MB

#: Turns a request into a note and some values.
Service = Callable[[Any], tuple[Any, Sequence[Any]]]


WITHOUT_FORKING = "Pass multiprocessing_context='spawn' to use workers, or num_workers=0 to do without."


class _WorkerFailure:
    """An error on its way from a worker to the training process, with its traceback as a note."""

    def __init__(self, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        try:
            self.error = pickle.loads(pickle.dumps(error))
        except Exception:
            self.error = WorkerError(f"A worker raised {error!r}.")
        self.error.add_note(f"In a worker:\n{trace}")


def _serve(
    connection: socket.socket,
    service: Service,
    dataset: Any,
    number: int,
    count: int,
    seed: int,
    init: Any,
    may_hang: bool,
) -> None:
    """A worker's main function: set the process up, and answer requests until the socket closes."""
    gc.freeze()  # a collection would touch, and so copy, every page of the parent's objects
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the training process's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    if may_hang:
        forking.end_when_hung()
    heap = HeapTrimmer()
    random.seed(seed + number)
    np.random.seed(divmod(seed + number, 1 << 32))
    torch.default_generator.manual_seed(seed + number)
    set_worker_info(number, count, seed + number, dataset)
    with suppress(EOFError, ConnectionError):  # the training process has gone
        while True:
            request, _ = ipc.receive(connection)
            try:
                if init is not None:
                    init(number)
                    init = None
                reply = ipc.pack(*service(request))
            except Exception as error:
                reply = ipc.pack(_WorkerFailure(error))
            ipc.send(connection, reply)
            del reply
            heap.tidy()


class Worker:
    """A process that answers requests. Two threads may ask at once, so that it is never idle between them."""

    def __init__(
        self, context: Any, number: int, count: int, service: Service, dataset: Any, seed: int, init: Any
    ):
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setblocking(True)
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MB)
                if end.family == socket.AF_INET:  # as on Windows
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        descriptors.own(ours.fileno)  # the worker must see the end of the socket when this process dies
        self.may_hang = forking.is_risky(context)
        arguments = (theirs, service, dataset, number, count, seed, init, self.may_hang)
        process = context.Process(target=_serve, args=arguments, name=f"streamkit-{number}", daemon=True)
        self._connection, self._process = ours, process
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._has_answered = False
        self.close = weakref.finalize(self, _stop, process, ours, os.getpid())
        try:
            process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"The dataset cannot be sent to a worker: {error}. Define the transform and `collate_fn` at "
                "the top level of a module, or use num_workers=0 (on Linux, multiprocessing_context='fork')."
            ) from error
        finally:
            theirs.close()

    def ask(self, request: Any, place: ipc.Placer) -> tuple[Any, list[Any]]:
        """Send a request, and give the reply's note and values. `place` lends memory to large arrays."""
        try:
            with self._sending:
                ipc.send(self._connection, ipc.pack(request))
                self._receiving.acquire()  # before the next may send, so that replies reach their askers
            try:
                self._await_start()
                note, received = ipc.receive(self._connection, place)
                self._has_answered = True
            except BaseException:
                with suppress(OSError):  # macOS and Windows refuse once the other end has gone
                    self._connection.shutdown(socket.SHUT_RDWR)  # or what is left would be read as a reply
                raise
            finally:
                self._receiving.release()
        except (EOFError, ConnectionError):
            raise self._died() from None
        if isinstance(note, _WorkerFailure):
            raise note.error
        return note, ipc.unpack(received)

    def _await_start(self) -> None:
        """Raise EOFError if the worker dies before its first reply.

        On Windows this process keeps the worker's end of the socket open until the worker has taken it.
        """
        if not self._has_answered:
            waited = [self._connection, self._process.sentinel]
            if self._connection not in multiprocessing.connection.wait(waited):
                raise EOFError

    def _died(self) -> WorkerError:
        """The error that says how the worker ended."""
        with self._receiving:  # of two threads that wait for one process, only one learns how it ended
            self._process.join(5)
            code = self._process.exitcode
        if code == 1 and not self._has_answered:
            return WorkerError(
                f"The loader's worker {self._process.name} failed as it started, with the error printed "
                "above. A worker that is not forked runs the script again, so put what the script does "
                'under `if __name__ == "__main__":`, and its classes and functions outside that.'
            )
        if code == forking.HUNG:
            return WorkerError(f"A forked worker hung in JAX or TensorFlow. {WITHOUT_FORKING}")
        how = f"was killed by signal {-code}" if code and code < 0 else f"ended with exit code {code}"
        return WorkerError(
            f"The loader's worker {self._process.name} (pid {self._process.pid}) {how}. Signal 9 usually "
            "means that RAM ran out: lower `memory_limit` or `num_workers`. Iterating again goes on from "
            "this batch."
        )


def _stop(process: Any, connection: socket.socket, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        if process.pid is not None:
            process.kill()
            process.join()
        descriptors.disown(connection.fileno())
        connection.close()
