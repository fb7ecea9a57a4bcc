"""The reading side of the Hugging Face Hub on loopback: one dataset repository, and a CDN for its shards."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.proxy import Reply

REPOSITORY, FORMER_NAME = "lab/set.v1", "lab/old"
TOKEN = "hf_secret_token"
_FILE = re.compile(
    r"(?:/api/resolve-cache)?/datasets/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.*)"
)
_TREE = re.compile(r"/api/datasets/(?P<repository>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)(?:/(?P<path>[^/]+))?")


def _blob_id(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def _is_large(path):
    """Whether git holds only a pointer to the file."""
    return not path.endswith((".json", ".txt"))


def _error(status, code):
    return Reply(status, json.dumps({"error": code}).encode(), (("X-Error-Code", code),))


def _content(data, tag, headers):
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))):
        return Reply(200, data, (("ETag", f'"{tag}"'),))
    start, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
    extent = f"bytes {start}-{last}/{len(data)}"
    return Reply(206, data[start : last + 1], (("ETag", f'"{tag}"'), ("Content-Range", extent)))


class Hub:
    """`revisions` holds each one's files by path. `rule(path)` may give a `Reply` in the Hub's place."""

    def __init__(self):
        self.revisions, self.private, self.page_size = {"main": {}}, False, 1000
        self.rule = lambda path: None
        #: (method, path, headers) of what came to the Hub, and to the CDN.
        self.requests, self.cdn_requests = [], []
        #: The CDN refuses links that were signed with another.
        self.signature = "signature-secret-0"
        #: How many sound links it refuses next.
        self.cdn_refusals = 0
        self.endpoint = self.cdn = None
        self._large = {}

    def push(self, folder, below="", revision="main"):
        files = {below + str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        self.revisions[revision] = {name: path.read_bytes() for name, path in files.items()}

    def answer(self, method, target, headers):
        address = urlsplit(target)
        self.requests.append((method, address.path, headers))
        if reply := self.rule(address.path):
            return reply
        if not (asked := _FILE.fullmatch(address.path) or _TREE.fullmatch(address.path)):
            return Reply(404)
        if asked["repository"] == FORMER_NAME:
            return Reply(307, headers=(("Location", target.replace(FORMER_NAME, REPOSITORY)),))
        if asked["repository"] != REPOSITORY or (
            self.private and headers["Authorization"] != f"Bearer {TOKEN}"
        ):
            return _error(404 if headers["Authorization"] else 401, "RepoNotFound")
        if (files := self.revisions.get(unquote(asked["revision"]))) is None:
            return _error(404, "RevisionNotFound")
        path = unquote(asked["path"] or "")
        if asked.re is _TREE:
            return self._tree(files, path, address)
        return (
            self._file(files[path], path, headers, address) if path in files else _error(404, "EntryNotFound")
        )

    def _file(self, data, path, headers, address):
        cached = address.path.startswith("/api/resolve-cache")
        commit = ("X-Repo-Commit", "c" * 40)
        if not _is_large(path) and not cached:  # this redirect has no size
            link = f"/api/resolve-cache{address.path}"
            return Reply(
                307,
                b"Temporary Redirect",
                (("Location", link), commit, ("X-Linked-Etag", f'"{_blob_id(data)}"')),
            )
        if not _is_large(path):
            reply = _content(data, _blob_id(data), headers)
            return reply._replace(headers=(*reply.headers, commit))
        self._large[digest := hashlib.sha256(data).hexdigest()] = data
        link = f"{self.cdn}/{digest}?name={quote(path, safe='')}&kind=a%2Fb%3B%7E&Signature={self.signature}"
        about = ("X-Linked-Etag", f'"{digest}"'), ("X-Linked-Size", str(len(data)))
        return Reply(302, b"Found. Redirecting", (("Location", link), commit, *about))

    def _tree(self, files, folder, address):
        query = {name: values[0].lower() for name, values in parse_qs(address.query).items()}
        prefix, found = f"{folder}/" if folder else "", {}
        for path, data in files.items():
            parts = path.removeprefix(prefix).split("/") if path.startswith(prefix) else []
            for depth in range(1, len(parts) + 1)[: None if query.get("recursive") == "true" else 1]:
                name = prefix + "/".join(parts[:depth])
                found[name] = {"type": "directory", "oid": "d" * 40, "size": 0, "path": name}
            if path in found:
                found[path] |= {"type": "file", "oid": _blob_id(data), "size": len(data)}
                if _is_large(path):
                    large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
                    found[path] |= {"oid": _blob_id(json.dumps(large).encode()), "lfs": large}
        if folder and not found:
            return _error(404, "EntryNotFound")
        end = (start := int(query.get("cursor", 0))) + self.page_size
        later = f"{self.endpoint}{address.path}?recursive={query.get('recursive')}&cursor={end}"
        link = (("Link", f'<{later}>; rel="next"'),) if end < len(found) else ()
        page = json.dumps([*found.values()][start:end]).encode()
        return Reply(200, page, (("Content-Type", "application/json"), *link))

    def answer_at_cdn(self, method, target, headers):
        address = urlsplit(target)
        self.cdn_requests.append((method, address.path, headers))
        if parse_qs(address.query).get("Signature") != [self.signature] or "a%2Fb%3B%7E" not in address.query:
            return Reply(403, b"Request has expired, or its link was respelled")
        if self.cdn_refusals:
            self.cdn_refusals -= 1
            return Reply(403, b"Access denied")
        return _content(self._large[address.path[1:]], "cdn-" + address.path[1:9], headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        reply = self.server.answer(self.command, self.path, self.headers)
        self.send_response_only(reply.status)
        for name, value in (*reply.headers, ("Content-Length", len(reply.body))):
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients that give up are part of the tests."""


@contextlib.contextmanager
def _serving(answer):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def hub_server():
    hub = Hub()
    with _serving(hub.answer) as hub.endpoint, _serving(hub.answer_at_cdn) as hub.cdn:
        yield hub
