"""The multipart uploads of Cloud Storage's XML API, in front of the emulator, which lacks them."""

import base64
import contextlib
import dataclasses
import hashlib
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree

import requests

from streamkit.units import MB
from tests.support.proxy import Reply, proxied

_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"


def _error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code></Error>".encode())


def _tag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class _Uploads:
    """A proxy's rule, which answers the requests about parts itself."""

    def __init__(self, emulator):
        self._emulator, self._parts = emulator, {}

    def __call__(self, request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        if request.method == "POST" and "uploads" in query:
            self._parts[url.path, id := f"{uuid.uuid4()}+/="] = {}
            result = f'<InitiateMultipartUploadResult xmlns="{_NAMESPACE}"><UploadId>{id}</UploadId>'
            return Reply(200, f"{result}</InitiateMultipartUploadResult>".encode())
        if "uploadId" not in query:
            return None
        if (upload := (url.path, query["uploadId"])) not in self._parts:
            return _error(404, "NoSuchUpload")
        if request.method == "DELETE":
            del self._parts[upload]
            return Reply(204)
        if request.method == "POST":
            return self._complete(upload, request.body)
        md5 = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        if request.headers.get("content-md5", md5) != md5:
            return _error(400, "BadDigest")
        self._parts[upload][query["partNumber"]] = request.body
        return Reply(200, b"", (("ETag", _tag(request.body)),))

    def _complete(self, upload, body):
        listed = {part.findtext("PartNumber"): part.findtext("ETag") for part in ElementTree.fromstring(body)}
        parts = [self._parts[upload].get(number, b"") for number in listed]
        if list(map(_tag, parts)) != list(listed.values()):
            return _error(400, "InvalidPart")
        if list(listed) != sorted(listed, key=int):
            return _error(400, "InvalidPartOrder")
        if any(len(part) < 5 * MB for part in parts[:-1]):
            return _error(400, "InvalidArgument")
        _, bucket, name = unquote(upload[0]).split("/", 2)
        requests.post(
            f"{self._emulator}/upload/storage/v1/b/{bucket}/o",
            b"".join(parts),
            params={"uploadType": "media", "name": name},
            headers={"Content-Type": "application/octet-stream"},
        ).raise_for_status()
        del self._parts[upload]
        return Reply(200, f'<CompleteMultipartUploadResult xmlns="{_NAMESPACE}"/>'.encode())


@contextlib.contextmanager
def taking_parts(gcs):
    with proxied(gcs) as (proxy, options):
        proxy.rule = _Uploads(gcs.options["endpoint_url"])
        yield dataclasses.replace(gcs, options=options, port=proxy.server_port)
