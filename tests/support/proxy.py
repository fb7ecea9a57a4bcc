"""An HTTP proxy on loopback that stands between a client and a real server, and injects faults."""

import contextlib
import http.client
import os
import re
import socket
import ssl
import struct
import subprocess
import threading
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

from streamkit import system
from tests.support.extras import need_program
from tests.support.servers import free_port

CRAWL_PAUSE = 0.05  # seconds before each byte
_FILE = re.compile(r"index\.json|shard\.\d+[.\w]*")
_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "expect", "content-length"}
_accepted = weakref.WeakSet()


def _drop_in_child():
    """A forked worker that kept a connection open would turn its reset into a stall."""
    with open(os.devnull) as null:
        for connection in list(_accepted):
            if connection.fileno() >= 0:
                os.dup2(null.fileno(), connection.fileno())
    _accepted.clear()


system.at_fork(after_in_child=_drop_in_child)


class Request(NamedTuple):
    method: str
    path: str
    headers: dict  # by lower-case name
    file: str  # the index or shard that it is about, or ""
    body: bytes

    @property
    def is_upload(self):
        return self.method in ("PUT", "POST")

    @property
    def is_ranged(self):
        return self.span is not None

    @property
    def span(self):
        asked = re.fullmatch(
            r"bytes=(\d+)-(\d+)", self.headers.get("range") or self.headers.get("x-ms-range", "")
        )
        return asked and (int(asked[1]), int(asked[2]) + 1)

    @property
    def is_download(self):
        metadata = "/storage/v1/" in self.path and "alt=media" not in self.path
        return self.method == "GET" and bool(self.file) and not metadata and "prefix=" not in self.path


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: tuple = ()


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 0x10]) + data[middle + 1 :] if data else data


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        body = self._body()
        named = _FILE.search(unquote(self.path)) or _FILE.search(body[:400].decode("latin-1"))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, named[0] if named else "", body)
        with self.server.lock:
            self.server.requests.append(request)
        if fault := self.server.rule(request):
            self.server.injected.append((fault, request))
        if isinstance(fault, int | Reply):
            return self._send(Reply(fault, b"injected") if isinstance(fault, int) else fault)
        if fault in ("reset", "stall"):
            return self._break(fault)
        reply = self._forward(flipped(body) if fault == "flip" and request.is_upload else body, fault)
        self.server.answered.append(request)
        if fault == "lose reply":
            return self._break("reset")
        return self._send(reply, None if request.is_upload else fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _forward(self, body, fault):
        dropped = _HOP_HEADERS | ({"range", "x-ms-range"} if fault == "ignore range" else set())
        # `Host` stays ours, since requests are signed with it.
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as server:
            server.request(
                self.command, self.path, body if "Content-Length" in self.headers else body or None, headers
            )
            reply = server.getresponse()
            return Reply(reply.status, reply.read(), tuple(reply.getheaders()))

    def _send(self, reply, fault=None):
        body, length = reply.body, str(len(reply.body))
        self.send_response_only(reply.status)
        for name, value in reply.headers:
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
            elif name.lower() == "content-length" and self.command == "HEAD":
                length = value
        if fault != "cut quietly":  # with no length, a closed connection looks like the end of the body
            self.send_header("Content-Length", length)
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault in ("cut", "cut quietly", "stall midway"):
            self.wfile.write(body[: len(body) // 2])
            self._break("stall" if fault == "stall midway" else "close")
        elif fault == "trickle":
            for start in range(0, len(body), step := len(body) // 20 + 1):
                self.server.closing.wait(0.05)
                self.wfile.write(body[start : start + step])
        elif fault == "crawl":
            self.close_connection = True
            for byte in body:
                if self.server.closing.wait(CRAWL_PAUSE):
                    break
                self.wfile.write(bytes([byte]))
        else:
            self.wfile.write(flipped(body) if fault == "flip" else body)

    def _break(self, how):
        self.close_connection = True
        if how == "stall":
            self.server.closing.wait()
        elif how == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()


class Proxy(ThreadingHTTPServer):
    """`rule(request)` may block, and gives None, a status, a `Reply` or the name of a fault.

    The faults are "reset", "stall", "stall midway", "cut", "cut quietly", "flip", "trickle", "crawl",
    "ignore range" and "lose reply". `requests` lists what came, `answered` what the server has answered,
    and `injected` each fault with its request.
    """

    request_queue_size = 128

    def __init__(self, upstream, certificate=None):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.upstream, self.rule = upstream, lambda request: None
        self.requests, self.answered, self.injected = [], [], []
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.url = f"http{'s' * bool(certificate)}://127.0.0.1:{self.server_port}"
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def get_request(self):
        connection, address = super().get_request()
        _accepted.add(connection)
        return connection, address

    def handle_error(self, *_):
        """Clients that are killed or give up are part of the tests."""


@contextlib.contextmanager
def proxy_to(port, certificate=None):
    with Proxy(port, certificate) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()


@contextlib.contextmanager
def proxied(bucket, certificate=None, **more):
    """A proxy to a bucket's server, and the storage options that go through it. S3's may speak TLS."""
    with proxy_to(bucket.port, certificate) as proxy:
        there, here = f"http://127.0.0.1:{bucket.port}", proxy.url
        more |= {"client_kwargs": {"verify": str(certificate)}} if certificate else {}
        yield proxy, {name: value.replace(there, here) for name, value in bucket.options.items()} | more


def self_signed(folder):
    """A file with a key, and a certificate for this machine."""
    path, name = folder / "loopback.pem", ["-subj", "/CN=loopback", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [need_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", *name]
    subprocess.run([*command, "-keyout", path, "-out", path], check=True, capture_output=True)
    return path
