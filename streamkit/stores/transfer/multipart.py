"""A large file sent as parallel parts, which the service joins into one object at the end."""

import base64
import hashlib
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from html import escape, unescape
from typing import Any

from streamkit.errors import StoreError, TransientError
from streamkit.stores.transfer.download import RANGE_SIZE, side_by_side
from streamkit.stores.transfer.request import Buffer


def _cut(buffers: Sequence[Buffer]) -> Iterator[list[memoryview]]:
    """Parts of `RANGE_SIZE`, but for the last. Nothing is copied."""
    part, room = [], RANGE_SIZE
    for buffer in buffers:
        rest = memoryview(buffer)
        while rest:
            piece = rest[:room]
            part.append(piece)
            rest, room = rest[room:], room - len(piece)
            if not room:
                yield part
                part, room = [], RANGE_SIZE
    if part:
        yield part


def _content_md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


class MultipartUpload(ABC):
    """Keeps the receipts of the parts that have arrived, so that each attempt sends only the rest."""

    def __init__(self, call: Callable[..., Any]) -> None:
        #: Makes a request about the object. Each service says with which arguments.
        self._call = call
        self._id = ""
        self._receipts: dict[int, str] = {}

    def attempt(
        self,
        buffers: Sequence[Buffer],
        connection: Callable[[Callable[[], int]], AbstractContextManager[None]],
    ) -> bool:
        """False if the server does not take parts. A `connection` is held while a part is sent."""
        try:
            self._id = self._id or self._begin()
        except TransientError:
            raise
        except StoreError:
            return False
        parts = dict(enumerate(_cut(buffers), 1))

        def send(number: int, wanted: Callable[[], bool]) -> None:
            with connection(lambda: sum(map(len, parts[number])) if number in self._receipts else 0):
                if wanted():
                    self._receipts[number] = self._send(number, b"".join(parts[number]))

        side_by_side(send, [number for number in parts if number not in self._receipts])
        try:
            self._finish([self._receipts[number] for number in parts])
        except StoreError as error:  # the parts may be gone, even if only the reply was lost
            self.abandon()
            raise TransientError(str(error)) from None
        self._id, self._receipts = "", {}
        return True

    def abandon(self) -> None:
        """Have the service drop the parts, which it would otherwise keep and charge for."""
        if self._id:
            with suppress(StoreError):
                self._abort()
        self._id, self._receipts = "", {}

    @abstractmethod
    def _begin(self) -> str: ...

    @abstractmethod
    def _send(self, number: int, data: bytes) -> str:
        """Have the service check and keep one part. Gives what names it in `_finish`."""

    @abstractmethod
    def _finish(self, receipts: list[str]) -> None: ...

    @abstractmethod
    def _abort(self) -> None: ...


class S3MultipartUpload(MultipartUpload):
    """S3's multipart upload. `call(operation, **arguments)` makes a request about the object."""

    def _begin(self) -> str:
        return str(self._call("create_multipart_upload")["UploadId"])

    def _send(self, number: int, data: bytes) -> str:
        md5 = _content_md5(data)
        return str(
            self._call("upload_part", UploadId=self._id, PartNumber=number, Body=data, ContentMD5=md5)["ETag"]
        )

    def _finish(self, receipts: list[str]) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(receipts, 1)]
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts})

    def _abort(self) -> None:
        self._call("abort_multipart_upload", UploadId=self._id)


class GcsMultipartUpload(MultipartUpload):
    """The multipart upload of Cloud Storage's XML API, which the driver does not offer.

    `call(method, body, headers=..., **query)` makes a request about the object, and gives the reply's headers
    and body.
    """

    def _begin(self) -> str:
        _, reply = self._call("POST", headers={"Content-Type": "application/octet-stream"}, uploads="")
        found = re.search(rb"<UploadId>([^<]+)</UploadId>", reply)
        if not found:
            raise StoreError("The server does not take parts.")
        return unescape(found[1].decode())

    def _send(self, number: int, data: bytes) -> str:
        checksum = {"Content-MD5": _content_md5(data)}
        headers, _ = self._call("PUT", data, headers=checksum, partNumber=number, uploadId=self._id)
        return str(headers["ETag"])

    def _finish(self, receipts: list[str]) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(tag, quote=False)}</ETag></Part>"
            for number, tag in enumerate(receipts, 1)
        )
        body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        self._call("POST", body, headers={"Content-Type": "application/xml"}, uploadId=self._id)

    def _abort(self) -> None:
        self._call("DELETE", uploadId=self._id)


class AzureBlockUpload(MultipartUpload):
    """Azure's staged blocks. `call(method, **arguments)` calls a method of the blob's client."""

    def _begin(self) -> str:
        return uuid.uuid4().hex

    def _send(self, number: int, data: bytes) -> str:
        block = f"{self._id}{number:05}"
        self._call("stage_block", block_id=block, data=data, validate_content=True)
        return block

    def _finish(self, receipts: list[str]) -> None:
        self._call("commit_block_list", block_list=receipts)

    def _abort(self) -> None:
        """Azure has no such request, and drops the blocks by itself after a week."""
