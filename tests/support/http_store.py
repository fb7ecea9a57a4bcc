"""A folder served over HTTP on loopback, counting what it sends."""

import contextlib
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tests.support.servers import free_port


class Sent(NamedTuple):
    name: str
    size: int
    ranged: bool
    at: float  # by `time.monotonic`


def _read(path, span):
    """The bytes that are asked for, and the status of the file that they came from."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        start, stop = (int(span[1]), min(int(span[2]) + 1, status.st_size)) if span else (0, status.st_size)
        file.seek(start)
        return file.read(max(stop - start, 0)), status


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET(body=False)

    def do_GET(self, body=True):
        name = unquote(self.path.partition("?")[0]).lstrip("/")
        path = self.server.folder / name
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        try:
            data, status = _read(path, span)
        except OSError:
            self.send_response(404)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        self.send_response(206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{status.st_size}")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        if body:
            self.server.sent.append(Sent(name, len(data), bool(span), time.monotonic()))
            self.server.on_get(name, bool(span))
            self.wfile.write(data)


class HttpStore(ThreadingHTTPServer):
    """`sent` lists the replies. `on_get(name, ranged)` runs before each body, and may block."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.folder, self.sent = Path(folder), []
        self.on_get = lambda name, ranged: None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, *_):
        """Clients that are killed or give up are part of the tests."""

    @property
    def shard_bytes(self):
        return sum(sent.size for sent in self.sent if ".mds" in sent.name)


@contextlib.contextmanager
def http_store(folder):
    with HttpStore(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
