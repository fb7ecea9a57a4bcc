"""What GCS, S3, Azure and HTTP need beyond the generic fsspec store.

The drivers' own retries are turned off, so that ours set the pace and a mirror takes over at once.
Listings go page by page, since the drivers would hold millions of names in memory.
"""

import base64
import inspect
import io
import json
import os
import uuid
import zlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from string import punctuation
from types import MethodType
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies

from streamkit.errors import StoreError, TransientError
from streamkit.stores.backends.remote import StreamingStore
from streamkit.stores.backends.s3_ranges import SignedGets
from streamkit.stores.faults import ForbiddenError
from streamkit.stores.redact import redact
from streamkit.stores.store import Buffer, Entry
from streamkit.stores.transfer.multipart import (
    AzureBlockUpload,
    GcsMultipartUpload,
    MultipartUpload,
    S3MultipartUpload,
)
from streamkit.stores.transfer.request import Transfer
from streamkit.units import KB, MB

Page = tuple[list[Entry], str | None]

# What asyncio takes from a socket at once. Asking for more makes aiohttp buffer and join its pieces.
_SOCKET_READ = 256 * KB


def _proxy_arguments() -> dict[str, bool]:
    """What makes aiohttp use HTTPS_PROXY. Only where one is set: it then reads ~/.netrc for each request."""
    return {"trust_env": True} if getproxies().keys() & {"http", "https"} else {}


async def _relay(reply: Any, transfer: Transfer) -> None:
    """Pass on one of aiohttp's replies."""
    transfer.begin(reply.status, reply.headers)
    async for chunk, _ in reply.content.iter_chunks():
        transfer.write(chunk)


class _BucketStore(StreamingStore):
    """A store of keys in a bucket. A subclass says how to describe one key, and how to list a page."""

    def _locate(self, name: str) -> tuple[str, str]:
        bucket, _, key = self._path(name).partition("/")
        return bucket, key

    def _stat(self, name: str) -> Entry:
        return self._call(name, lambda: self._head(name, *self._locate_file(name)))

    def _locate_file(self, name: str) -> tuple[str, str]:
        bucket, key = self._locate(name)
        if not key:
            raise IsADirectoryError
        return bucket, key

    def _may_be_missing(self, name: str) -> bool:
        # Only those who may list a bucket are told that a key is missing.
        try:
            self._retried_page(name, None, False)
        except ForbiddenError:
            return True
        return False

    def _page(self, prefix: str, token: str | None, deep: bool) -> Page:
        bucket, root = self._locate("")
        root = f"{root}/" if root else ""
        files, folders, token = self._list(bucket, root + prefix, token, deep)
        # Consoles make empty objects whose names end in "/" to stand for folders.
        found = [file for file in files if not file.name.endswith("/")] + [Entry(name, 0) for name in folders]
        return [entry._replace(name=entry.name[len(root) :]) for entry in found], token

    def _head(self, name: str, bucket: str, key: str) -> Entry:
        raise NotImplementedError

    def _list(
        self, bucket: str, prefix: str, token: str | None, deep: bool
    ) -> tuple[list[Entry], list[str], str | None]:
        raise NotImplementedError


class GcsStore(_BucketStore):
    """A folder in a Google Cloud Storage bucket, through gcsfs."""

    def _connect(self) -> Any:
        # Not by protocol: fsspec may answer with gcsfs's gRPC class, which aborts forked children.
        from gcsfs.core import GCSFileSystem

        session = _proxy_arguments() | (self._options.get("session_kwargs") or {})
        fs = GCSFileSystem(**self._driver_options | {"session_kwargs": session})
        fs._request = MethodType(inspect.unwrap(GCSFileSystem._request), fs)
        return fs

    async def _get(self, fs: Any, path: str, transfer: Transfer) -> None:
        from gcsfs.retry import validate_response

        await fs._set_session()
        # A public object is cached for an hour, whatever a request's headers say, unless it names a
        # generation.
        is_index = path.endswith("/index.json")
        about = await fs._call("GET", "b/{}/o/{}", *path.split("/", 1), json_out=True) if is_index else {}
        query = {"generation": about["generation"]} if about.get("generation") else {}
        headers = {"Cache-Control": "no-store", **transfer.headers}
        signed = {"params": fs._get_params(query), "headers": fs._get_headers(headers)}
        async with fs.session.get(fs.url(path), timeout=fs.requests_timeout, **signed) as reply:
            if reply.status == 404 and query:
                raise TransientError(f"gs://{path} was replaced while it was being read.")
            if reply.status >= 400:
                validate_response(reply.status, await reply.read(), path)
            await _relay(reply, transfer)

    def _head(self, name: str, bucket: str, key: str) -> Entry:
        return _gcs_entry(self._object(bucket, key))._replace(name=name)

    def _object(self, bucket: str, key: str) -> Any:
        return self._run("call", "GET", "b/{}/o/{}", bucket, key, json_out=True)

    def _unchanged(self, name: str) -> Mapping[str, Any]:
        generation = self._object(*self._locate(name)).get("generation")
        return {"ifGenerationMatch": generation} if generation else {}

    def _multipart(self, name: str) -> MultipartUpload | None:
        def call(method: str, body: bytes = b"", **query: Any) -> Any:
            url, size = f"{self._fs._location}/{quote(self._path(name))}", len(body) * self.link().connections
            return self._call(
                name, lambda: self._run("call", method, url, data=io.BytesIO(body), size=size, **query)
            )

        return None if self._write_condition else GcsMultipartUpload(call)

    def _write(self, name: str, parts: Sequence[Buffer]) -> None:
        if not self._write_condition and not name.endswith((".json", ".jsonl")):
            super()._write(name, parts)
            return
        # These files change, so no cache may keep them. The gcsfs that Colab has cannot pass a condition on.
        (bucket, key), boundary = self._locate(name), uuid.uuid4().hex
        about = json.dumps({"name": key, "cacheControl": "no-cache"})
        part = f"--{boundary}\r\nContent-Type: application/"
        head = f"{part}json; charset=UTF-8\r\n\r\n{about}\r\n{part}octet-stream\r\n\r\n"
        data = b"".join([head.encode(), *parts, f"\r\n--{boundary}--".encode()])
        condition = {"ifGenerationMatch": "0"} if "mode" in self._write_condition else self._write_condition
        url = f"{self._fs._location}/upload/storage/v1/b/{quote(bucket)}/o"
        request: dict[str, Any] = {"uploadType": "multipart", "size": len(data), **condition}
        request["headers"] = {"Content-Type": f'multipart/related; boundary="{boundary}"'}
        self._call(name, lambda: self._run("call", "POST", url, data=io.BytesIO(data), **request))

    def _list(
        self, bucket: str, prefix: str, token: str | None, deep: bool
    ) -> tuple[list[Entry], list[str], str | None]:
        query: dict[str, Any] = {
            "prefix": prefix or None,
            "pageToken": token,
            "delimiter": None if deep else "/",
        }
        page = self._run("call", "GET", "b/{}/o", bucket, json_out=True, **query)
        folders = [] if deep else page.get("prefixes", [])
        return list(map(_gcs_entry, page.get("items", []))), folders, page.get("nextPageToken")


def _gcs_entry(item: Mapping[str, Any]) -> Entry:
    md5 = base64.b64decode(item["md5Hash"]).hex() if item.get("md5Hash") else None
    version = md5 or str(item.get("generation", ""))
    if item.get("contentEncoding") == "gzip":  # it is served unpacked, but described as it is stored
        return Entry(item["name"], 0, version)
    return Entry(item["name"], int(item["size"]), version, md5)


def _needs_unpacking(key: str, reply: Mapping[str, Any]) -> bool:
    """Whether to gunzip an object, which S3 serves as it is stored. Not under a name such as `.tar.gz`."""
    return "gzip" in reply.get("ContentEncoding", "") and not key.endswith((".gz", ".tgz"))


async def _unpack(body: Any, transfer: Transfer) -> None:
    unpacker = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    # A piece at a time, since a few bytes can stand for gigabytes.
    while not unpacker.eof:
        packed = unpacker.unconsumed_tail or await body.read(MB)
        piece = unpacker.decompress(packed, MB)
        if not piece and not packed:
            raise EOFError("the gzip stream is cut short")
        transfer.write(piece)


class S3Store(_BucketStore):
    """A folder in a bucket of S3, or of a service that speaks its protocol, through s3fs."""

    def _connect(self) -> Any:
        from s3fs import S3FileSystem

        config = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 64,
            # Over HTTPS botocore would add a checksum trailer, which R2, Ceph and Cloud Storage refuse.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **self._options.get("config_kwargs", {}),
        }
        fs = S3FileSystem(**self._driver_options | {"config_kwargs": config})
        fs.retries = 1
        fs.read_timeout = self.stall_timeout
        return fs

    async def _get(self, fs: Any, path: str, transfer: Transfer) -> None:
        bucket, key, version = fs.split_path(path)
        await fs.set_session()
        gets = SignedGets.of(await fs.get_s3(bucket))
        reply = await gets.send_again(path, transfer)
        if reply is not None:
            with closing(reply):
                await _relay(reply, transfer)
            return
        wanted = {"VersionId": version} if version else {}
        with gets.signing(path, transfer):
            reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, **wanted, **fs.req_kw)
        with closing(reply["Body"]) as body:
            transfer.begin(
                reply["ResponseMetadata"]["HTTPStatusCode"], reply["ResponseMetadata"]["HTTPHeaders"]
            )
            if _needs_unpacking(key, reply):
                await _unpack(body, transfer)
            else:
                while chunk := await body.read(_SOCKET_READ):
                    transfer.write(chunk)

    def _head(self, name: str, bucket: str, key: str) -> Entry:
        head = self._run("call_s3", "head_object", Bucket=bucket, Key=key, **self._fs.req_kw)
        tag = head.get("ETag", "").strip('"')
        if _needs_unpacking(key, head):
            return Entry(name, 0, tag)
        # An ETag is the content's MD5 only for a one-part upload without a customer's or KMS key.
        plain = head.get("ServerSideEncryption", "AES256") == "AES256" and "SSECustomerAlgorithm" not in head
        is_md5 = plain and len(tag) == 32 and "-" not in tag and not bucket.endswith("--x-s3")
        return Entry(name, head["ContentLength"], tag, tag.lower() if is_md5 else None)

    def _multipart(self, name: str) -> MultipartUpload | None:
        def call(operation: str, **arguments: Any) -> Any:
            size = len(arguments.get("Body", b"")) * self.link().connections  # which share the link
            arguments |= dict(zip(("Bucket", "Key"), self._locate(name), strict=True)) | self._fs.req_kw
            return self._call(name, lambda: self._run("call_s3", operation, size=size, **arguments))

        return None if self._write_condition else S3MultipartUpload(call)

    def _unchanged(self, name: str) -> Mapping[str, Any]:
        return {"IfMatch": f'"{self._stat(name).version}"'}

    def _list(
        self, bucket: str, prefix: str, token: str | None, deep: bool
    ) -> tuple[list[Entry], list[str], str | None]:
        query: dict[str, Any] = {"ContinuationToken": token} if token else {}
        if not deep:
            query["Delimiter"] = "/"
        page = self._run(
            "call_s3", "list_objects_v2", Bucket=bucket, Prefix=prefix, **query, **self._fs.req_kw
        )
        files = [
            Entry(item["Key"], item["Size"], item["ETag"].strip('"')) for item in page.get("Contents", [])
        ]
        folders = [item["Prefix"] for item in page.get("CommonPrefixes", [])]
        return files, folders, page.get("NextContinuationToken")


class GcsHmacStore(S3Store):
    """A folder in a Google Cloud Storage bucket, through its S3 interface, which takes HMAC keys."""

    def __init__(self, address: str, options: Mapping[str, Any], protocol: str) -> None:
        defaults = {
            "endpoint_url": "https://storage.googleapis.com",
            "client_kwargs": {"region_name": "auto"},
        }
        super().__init__(address, defaults | dict(options), protocol)

    def _path(self, name: str) -> str:
        return self._join(name).partition("://")[2].rstrip("/")


class AzureStore(StreamingStore):
    """A folder in an Azure Blob Storage container, through adlfs."""

    def __init__(self, address: str, options: Mapping[str, Any], protocol: str) -> None:
        super().__init__(address, options, protocol)
        self._options.setdefault("read_timeout", self.stall_timeout)
        if "AZURE_STORAGE_ANON" not in os.environ:
            self._options.setdefault("anon", False)  # before 2026.4, adlfs would not look for `az login`

    def _connect(self) -> Any:
        fs = super()._connect()
        fs.service_client._config.retry_policy.total_retries = 0  # adlfs has no option for it
        return fs

    async def _get(self, fs: Any, path: str, transfer: Transfer) -> None:
        container, name, version = fs.split_path(path)
        async with fs.service_client.get_blob_client(container, name) as blob:
            # The public `download_blob` holds up to 32 MB in memory before it gives any of them.
            reply, body = await blob._client.blob.download(
                range=transfer.headers.get("Range"),
                version_id=version,
                cls=lambda response, body, _: (response.http_response, body),
            )
            with closing(reply.internal_response):
                transfer.begin(reply.status_code, reply.headers)
                async for chunk in body:
                    transfer.write(chunk)

    def _call_blob(self, name: str, method: str, **arguments: Any) -> Any:
        async def request(fs: Any, path: str) -> Any:
            async with fs.service_client.get_blob_client(*fs.split_path(path)[:2]) as blob:
                return await getattr(blob, method)(**arguments)

        size = len(arguments["data"]) * self.link().connections if "data" in arguments else 0
        return self._call(name, lambda: self._await(request(self._fs, self._path(name)), size))

    def _multipart(self, name: str) -> MultipartUpload | None:
        return None if self._write_condition else AzureBlockUpload(partial(self._call_blob, name))

    def _unchanged(self, name: str) -> Mapping[str, Any]:
        from azure.core import MatchConditions

        return {"etag": self._stat(name).version, "match_condition": MatchConditions.IfNotModified}

    def _delete(self, name: str) -> None:
        self._call_blob(name, "delete_blob")  # older versions of adlfs have no `rm_file`


def _as_signed(fs: Any, url: str) -> Any:
    """The URL for aiohttp, which must not respell a query that may be signed."""
    address, mark, query = url.partition("?")
    encoded = fs.encode_url(address)
    return type(encoded)(f"{encoded}{mark}{quote(query, safe=punctuation)}", encoded=True)


class HttpStore(StreamingStore):
    """A read-only folder on a web server. A query string on its URL (a signature) goes with every file."""

    def _connect(self) -> Any:
        from aiohttp import ClientTimeout
        from fsspec.implementations.http import HTTPFileSystem

        # aiohttp's default would end any download after five minutes, however well it was going.
        client = {"timeout": ClientTimeout(total=None), **_proxy_arguments()}
        client["requote_redirect_url"] = False  # a signed link holds only to the letter
        options = {"skip_instance_cache": True, **self._request_options()}
        return HTTPFileSystem(**options | {"client_kwargs": client | options.get("client_kwargs", {})})

    def _request_options(self) -> dict[str, Any]:
        return self._options

    def _stat(self, name: str) -> Entry:
        return self._call(name, lambda: self._await(self._describe(self._fs, name)))

    async def _describe(self, fs: Any, name: str) -> Entry:
        """A file's size and version. The driver's `info` omits `Last-Modified` in older versions."""
        session, url = await fs.set_session(), _as_signed(fs, self._path(name))
        arguments = fs.kwargs | {"headers": {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}}
        for method in ("HEAD", "GET"):  # a signed URL is often good for GET alone
            async with session.request(method, url, **arguments) as reply:
                if reply.ok and reply.content_length is not None:
                    break
        reply.raise_for_status()
        plain = reply.headers.get("Content-Encoding", "identity") in ("identity", "")
        version = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
        return Entry(name, (plain and reply.content_length) or 0, version)

    async def _get(self, fs: Any, path: str, transfer: Transfer) -> None:
        session = await fs.set_session()
        arguments = fs.kwargs | {"headers": {**fs.kwargs.get("headers", {}), **transfer.headers}}
        async with session.get(_as_signed(fs, path), **arguments) as reply:
            self._check(reply)
            await _relay(reply, transfer)

    def _check(self, reply: Any) -> None:
        reply.raise_for_status()

    def _join(self, name: str) -> str:
        folder, mark, query = self._address.partition("?")
        return f"{folder.rstrip('/')}/{quote(name)}{mark}{query}" if name else self._address

    def url_of(self, name: str) -> str:
        return redact(self._join(name).partition("?")[0])

    def _path(self, name: str) -> str:
        return self._join(name)

    def _may_be_missing(self, name: str) -> bool:
        return True  # it is often a bucket, or a CDN in front of one

    def _page(self, prefix: str, token: str | None, deep: bool) -> Page:
        raise StoreError(
            f"{self.url} cannot be listed over HTTP. Name one file, or use the bucket's own URL."
        )

    def _write(self, name: str, parts: Sequence[Buffer]) -> None:
        raise StoreError(f"{self.url} is read-only over HTTP. Write to a folder or to the bucket's own URL.")
