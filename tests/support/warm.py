"""A stand-in for `sys.executable` that has imported torch already, which saves seconds for each start.

The stand-in hands its arguments, environment, folder and descriptors to a server, which forks and runs them.
streamkit and Lightning are still imported afresh, and the interpreters that a launcher starts are warm too.
Use the real Python where a test signals the process, or is about its imports, its limits or its exit.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

# None of these reads the variables that a launcher sets for a rank, or fsspec's settings.
_PRELOADED = ("torch", "torch._dynamo", "torchvision", "torchmetrics", "numpy.random")
_MOST_DESCRIPTORS = 200


@functools.cache
def warm_python():
    """The path of the stand-in, which takes a script, `-c` or `-m`. The server ends with this process."""
    if not hasattr(os, "fork"):
        return sys.executable
    folder = Path(tempfile.mkdtemp(prefix="warm-"))
    atexit.register(shutil.rmtree, folder)
    stand_in, address = folder / "python", str(folder / "socket")
    client = shlex.join([sys.executable, "-IS", __file__, "ask", address])
    stand_in.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    stand_in.chmod(0o755)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-Pu", __file__, "serve", str(listener.fileno()), stand_in],
            env=os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,  # or its children would take theirs for a file that can seek
            pass_fds=[listener.fileno()],
        )
    atexit.register(server.communicate)
    atexit.register(server.kill)
    return str(stand_in)


def _is_open(descriptor):
    with contextlib.suppress(OSError):
        return bool(os.fstat(descriptor))
    return False


def _ask(address, *arguments):
    descriptors = [number for number in map(int, os.listdir("/dev/fd")) if _is_open(number)]
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], descriptors)
        server.sendall(json.dumps([descriptors, arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        (status,) = server.recv(1)
    sys.exit(status)


def _forked_request(listener):
    """Serves until the tests end. It returns only in a child, with what that child is to run."""
    running = {}
    while True:
        ready = select.select([sys.stdin, listener, *running.values()], [], [], 0.02 if running else None)[0]
        for pid, client in list(running.items()):
            if client in ready or sys.stdin in ready:  # its stand-in or the tests have been killed
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                with running.pop(pid), contextlib.suppress(OSError):
                    client.send(bytes([code if code >= 0 else 128 - code]))
        if sys.stdin in ready:
            os._exit(0)
        if listener in ready:
            client = listener.accept()[0]
            received = socket.recv_fds(client, 1, _MOST_DESCRIPTORS)[1]
            with client.makefile() as text:
                request = text.readline()
            if not (pid := os.fork()):
                for connection in (listener, client, *running.values()):
                    connection.close()
                return received, *json.loads(request)
            running[pid] = client
            for descriptor in received:
                os.close(descriptor)


def _renumber(received, numbers):
    """Give the descriptors the numbers that they had in the stand-in, by way of numbers out of reach."""
    import fcntl

    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers + received) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _run(first, *rest):
    """Run a command line as Python would."""
    if first in ("-P", "-u", "-B"):  # launchers pass on the server's own flags
        return _run(*rest)
    if first == "-m":
        sys.argv = list(rest)
        sys.path.insert(0, os.getcwd())
        return runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-c":
        sys.argv, folder, code = [first, *rest[1:]], "", rest[0]
    else:
        main.__file__ = os.path.abspath(first)
        sys.argv, folder = [first, *rest], os.path.dirname(main.__file__)
        code = compile(Path(first).read_bytes(), main.__file__, "exec")
    sys.path.insert(0, folder)
    return exec(code, vars(main))


def _serve(listener, stand_in):
    runpy.run_path(str(Path(__file__).with_name("loopback.py")))["confine"]()
    gc.disable()  # the imports make hardly any garbage
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each child's collections would copy the whole heap
    gc.enable()
    received, numbers, arguments, environment, folder = _forked_request(socket.socket(fileno=int(listener)))
    _renumber(received, numbers)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.executable = stand_in
    multiprocessing.set_executable(stand_in)
    # New interpreters do not share their random numbers, and a test may depend on that.
    sys.modules["torch"].seed()
    sys.modules["numpy.random"].seed()
    _run(*arguments)


if __name__ == "__main__":
    {"ask": _ask, "serve": _serve}[sys.argv[1]](*sys.argv[2:])
