"""Many ranges of an S3 object for one signature.

botocore takes milliseconds to build, sign and parse a request, all on the thread that also receives every
byte. S3 wants no signature on `Range`, so one signed request can be sent again for each range of an object.
"""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from streamkit.stores.transfer.request import Transfer

# In seconds. A signature holds for 15 minutes, and credentials are renewed 10 before they end.
_REUSED_FOR = 60.0
_OBJECTS_KEPT = 256

_signing: ContextVar[tuple[str, Transfer] | None] = ContextVar("signing", default=None)


class _SignedGet(NamedTuple):
    """One of botocore's prepared requests, and when it was signed."""

    request: Any
    signed_at: float


class SignedGets:
    """The requests that one of aiobotocore's clients has lately signed. Use it on that client's loop."""

    def __init__(self, client: Any) -> None:
        self._session = client._endpoint.http_session
        self._signed: dict[str, _SignedGet] = {}
        client.meta.events.register("before-send.s3.GetObject", self._before_send)

    @staticmethod
    def of(client: Any) -> "SignedGets":
        if "streamkit_gets" not in vars(client):
            client.streamkit_gets = SignedGets(client)
        gets: SignedGets = client.streamkit_gets
        return gets

    @contextmanager
    def signing(self, path: str, transfer: Transfer) -> Iterator[None]:
        """Around a `get_object` with no range, which is given the transfer's once it is signed."""
        token = _signing.set((path, transfer))
        try:
            yield
        except BaseException:
            self._signed.pop(path, None)
            raise
        finally:
            _signing.reset(token)

    def _before_send(self, request: Any, **_: Any) -> None:
        """botocore's hook: add the range to a request that has been signed, and keep the request."""
        signing = _signing.get()
        if signing and signing[1].span:
            path, transfer = signing
            request.headers.update(transfer.headers)
            self._signed.pop(path, None)
            self._signed[path] = _SignedGet(request, time.monotonic())
            if len(self._signed) > _OBJECTS_KEPT:
                del self._signed[next(iter(self._signed))]

    async def send_again(self, path: str, transfer: Transfer) -> Any:
        """aiohttp's reply with the transfer's range, or None if the request must go through botocore.

        That is also so after a redirect or a refusal, which botocore can follow or explain.
        """
        from aiobotocore.httpsession import AIOHTTPSession

        signed = self._signed.get(path)
        fresh = signed and time.monotonic() < signed.signed_at + _REUSED_FOR
        if not (signed and fresh and transfer.span and isinstance(self._session, AIOHTTPSession)):
            return None
        request = copy.copy(signed.request)
        request.headers = {**request.headers, **transfer.headers}
        reply = (await self._session.send(request)).raw
        if reply.status == 206:
            return reply
        reply.close()
        if reply.status == 429 or reply.status >= 500:
            reply.raise_for_status()
        return None
