"""Real store servers on loopback."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from streamkit import system

BUCKET = "bkt"
_UNCLAIMED_PORTS = iter(range(20_000, 32_768))


@dataclass
class Bucket:
    """A bucket on a running server."""

    root: str
    options: dict
    port: int
    process: subprocess.Popen

    def new_url(self):
        return f"{self.root}/{uuid.uuid4().hex[:12]}"

    @property
    def flags(self):
        """The options as the command line takes them."""
        return [word for name, value in self.options.items() for word in ("-o", f"{name}={value}")]


@functools.cache
def _port_claims():
    return os.open(
        Path(tempfile.gettempdir(), f"streamkit-test-ports-{system.user()}"), os.O_CREAT | os.O_RDWR
    )


def free_port():
    """A port that stays free until its server binds it, however late that is.

    The system gives no connection a port in this range, and other test processes pass over one whose byte in
    a shared file is locked. The lock ends with this process. No port is given twice, so no server inherits
    the limit on connections that an earlier one has earned.
    """
    for port in _UNCLAIMED_PORTS:
        with contextlib.suppress(OSError), socket.socket() as probe:
            system.lock_byte(_port_claims(), port)
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("every port is taken")


@contextlib.contextmanager
def serving(command, port, **popen):
    """Run a server until the block ends, entering it once `port` accepts connections."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **popen)
    try:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
            time.sleep(0.05)
        yield process
    finally:
        process.kill()
        process.wait()


def script(name):
    return str(Path(sys.executable).with_name(name))


@contextlib.contextmanager
def gcs_server():
    port = free_port()
    # As a module, since an environment that borrows the package has no script for it.
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1", f"--port={port}"]
    with serving([*command, "--in-memory", "--default-bucket", BUCKET, "-q"], port) as process:
        options = {"token": "anon", "project": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
        yield Bucket(f"gs://{BUCKET}", options, port, process)


@functools.cache
def share_s3_models():
    """Have botocore parse its megabytes of JSON once, as for the clients of one session, not for each."""
    from botocore.loaders import JSONFileLoader

    load = functools.cache(functools.partial(JSONFileLoader.load_file, JSONFileLoader()))
    JSONFileLoader.load_file = staticmethod(load)


@contextlib.contextmanager
def s3_server():
    import s3fs

    share_s3_models()
    port = free_port()
    with serving([script("moto_server"), "-H", "127.0.0.1", "-p", str(port)], port) as process:
        options = {
            "key": "test-access-key",
            "secret": "test-secret-key",
            "endpoint_url": f"http://127.0.0.1:{port}",
        }
        s3fs.S3FileSystem(skip_instance_cache=True, **options).mkdir(BUCKET)
        yield Bucket(f"s3://{BUCKET}", options, port, process)
