"""A folder behind a slow link: HTTP on loopback, which also passes for S3 and for the Hub to a reader."""

import json
import multiprocessing
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RATE, DELAY = 100e6, 0.030  # bytes a second over all connections, and seconds before each reply
_PIECE = 1 << 18


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def do_HEAD(self) -> None:
        self.do_GET(body=False)

    def do_GET(self, body: bool = True) -> None:
        link = self.server
        time.sleep(DELAY * link.slow.value)
        name = re.sub(r"^/datasets/benchmark/([^/]+)/resolve/main", r"\1", self.path.partition("?")[0])
        if listed := re.fullmatch(r"/api/datasets/benchmark/([^/]+)/tree/main", name):
            self._list(link.folder / listed[1])
            return
        path = link.folder / name.lstrip("/")
        size = path.stat().st_size if path.is_file() else 0
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if size else None
        start, end = (int(span[1]), min(int(span[2] or size) + 1, size)) if span else (0, size)
        self.send_response(206 if span else 200 if size else 404)
        if span:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", f'"{size}"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()
        if body and size:
            link.count(path, end - start)
            with path.open("rb") as file:
                for at in range(start, end, _PIECE):
                    link.wait_for_turn(min(_PIECE, end - at))
                    self.connection.sendfile(file, at, min(_PIECE, end - at))

    def _list(self, folder: Path) -> None:
        sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
        files = [{"type": "file", "path": name, "size": n, "oid": str(n)} for name, n in sizes.items()]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := json.dumps(files).encode())))
        self.end_headers()
        self.wfile.write(body)


class Link(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.slow = multiprocessing.RawValue("b", 1)
        #: Of everything but the indexes: the bytes that were sent, and the requests.
        self.sent = multiprocessing.RawArray("q", 2)
        self._free_at, self._turns = 0.0, threading.Lock()

    def count(self, path: Path, size: int) -> None:
        if path.name != "index.json":
            with self._turns:
                self.sent[:] = self.sent[0] + size, self.sent[1] + 1

    def wait_for_turn(self, size: int) -> None:
        with self._turns:
            # A few milliseconds of slack, as a real link's buffers give, so that late wake-ups cost nothing.
            self._free_at = max(self._free_at, time.monotonic() - 0.004) + self.slow.value * size / RATE
            due = self._free_at
        time.sleep(max(due - time.monotonic(), 0))

    def handle_error(self, *_: object) -> None:
        """Readers are killed once they have been measured."""


@contextmanager
def slow_link(folder: Path, kind: type[Link] = Link) -> Iterator[Link]:
    with kind(folder) as link:
        process = multiprocessing.get_context("fork").Process(target=link.serve_forever, daemon=True)
        process.start()
        try:
            yield link
        finally:
            process.kill()
