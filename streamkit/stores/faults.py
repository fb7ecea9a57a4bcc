"""Turns the many exceptions of fsspec's drivers into ours, with advice."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from streamkit.errors import DataError, NotFoundError, StoreError, TransientError
from streamkit.stores.redact import redact

SIGN_IN = {
    "gs": "In Colab run `from google.colab import auth; auth.authenticate_user()`; elsewhere run "
    "`gcloud auth application-default login`, or pass the storage option `token` (a key file, or 'anon' "
    "for a public bucket). GCS_KEY and GCS_SECRET are used only where s3fs is installed.",
    "s3": "Run `aws configure` (or `aws sso login`), or pass the storage options `key` and `secret` "
    "(or `anon=true` for a public bucket).",
    "az": "Run `az login` and pass the storage option `account_name` (with `anon=true` for a public "
    "container), or pass `connection_string`.",
    "hf": "Check the repository's name, since the Hub answers the same for one that does not exist. For a "
    "private or gated one, accept its terms and set HF_TOKEN, or pass the storage option `token`.",
}
_CREDENTIAL_ERRORS = {
    "NoCredentialsError",
    "PartialCredentialsError",
    "TokenRetrievalError",
    "DefaultCredentialsError",
    "RefreshError",
    "ClientAuthenticationError",
}
_CREDENTIAL_CODES = (
    "ExpiredToken",
    "InvalidToken",
    "InvalidAccessKeyId",
    "TokenRefreshRequired",
    "SignatureDoesNotMatch",
    "RequestTimeTooSkewed",
)
_NETWORK_PACKAGES = re.compile(r"aiohttp|requests|urllib3|(aio)?botocore|azure|httpx\d*|ssl|socket")
_DAMAGED_ON_THE_WAY = re.compile(r"BadDigest|SHA256Mismatch|MD5", re.IGNORECASE)
_NEVER_TRANSIENT = {"ParamValidationError", "InvalidURL", "InvalidUrlClientError", "ProfileNotFound"}


class AccessError(StoreError):
    """The credentials are missing, expired or not enough."""


class NoCredentialsError(AccessError):
    """botocore found none. That is also all it says when EC2's metadata service is throttled."""


class ForbiddenError(AccessError):
    """The store found no fault with the credentials, but refused. Some answer so for a missing file."""


class BusyError(TransientError):
    """A 429, a 503 or a timeout: a sign of too many connections."""


class RangeError(StoreError):
    """A range was refused, or answered with bytes that cannot be used as it."""


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The HTTP error status that an exception carries, wherever its library keeps it."""
    response = getattr(error, "response", None)
    candidates = [getattr(error, name, None) for name in ("status", "status_code")]
    candidates.append(getattr(response, "status_code", None))
    candidates.append(vars(error).get("code"))
    if isinstance(response, dict):
        candidates.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next(
        (int(str(code)) for code in candidates if str(code).isdigit() and int(str(code)) >= 400), None
    )


def _retry_after(error: BaseException) -> float:
    """The seconds that the server asked us to wait, or 0."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(error, "headers", None) or getattr(response, "headers", None)
    headers = {name.lower(): value for name, value in (headers or {}).items()}
    spent = re.search(r";\s*r=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    if spent:  # the Hub's
        return float(spent[1])
    after = headers.get("retry-after", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    return 0


def _is_network(error: BaseException) -> bool:
    if type(error).__name__ in _NEVER_TRANSIENT:
        return False
    package = type(error).__module__.partition(".")[0]
    return (
        bool(_NETWORK_PACKAGES.fullmatch(package))
        or isinstance(error, ConnectionError | TimeoutError | EOFError)
        or type(error).__name__ in ("TransportError", "FSTimeoutError", "JSONDecodeError")
    )


def untrusted(chain: Iterable[BaseException], url: str) -> StoreError | None:
    """The error for a certificate that was not accepted, which no retry would cure."""
    for link in chain:
        reason = re.search(r"CERTIFICATE_VERIFY_FAILED\] ([^(]*)", str(link))
        if reason:
            return StoreError(
                f"The certificate of {url} is not trusted ({reason[1].strip()}). Check the URL and this "
                "machine's clock. For a private authority or a proxy, name its file in SSL_CERT_FILE, or "
                "for S3 in AWS_CA_BUNDLE, or for Drive in REQUESTS_CA_BUNDLE."
            )
    return None


def explain(error: Exception, url: str, protocol: str, options: Mapping[str, Any]) -> StoreError | DataError:
    """Our error for a driver's exception about `url`, without the secrets in `options`."""
    # Drivers wrap causes in misleading types (the HTTP one reports an outage as "not found").
    chain = list(_chain(error))
    status = next(filter(None, map(_status, chain)), None)
    cause = redact(f"{type(chain[-1]).__name__}: {chain[-1]}", options)
    cause = " ".join(cause.split())[:300].rstrip(".: ")
    # gcsfs reports any failure to renew a token as HTTP 401, even an outage of the sign-in service.
    if any(type(link).__name__ == "RefreshError" and getattr(link, "retryable", False) for link in chain):
        return TransientError(f"Google's sign-in service failed for {url} ({cause}).")
    failing = status is not None and status >= 500 and status != 501  # "not implemented" will not pass
    if status is not None and (failing or status in (408, 429) or "RequestTimeout" in cause):
        kind = BusyError if status in (408, 429, 503, 504) else TransientError
        busy = kind(f"{url} answered HTTP {status}.")
        busy.retry_after = max(map(_retry_after, chain))
        return busy
    distrust = untrusted(chain, url)
    if distrust:
        return distrust
    signed_out = (
        status == 401
        or any(type(link).__name__ in _CREDENTIAL_ERRORS for link in chain)
        or (status == 400 and "HeadObject" in cause)  # a reply to HEAD has no body to name an expired token
        or any(code in cause for code in _CREDENTIAL_CODES)
    )
    denied = any(isinstance(link, PermissionError) or str(link).startswith("Forbidden") for link in chain)
    if signed_out or denied or status == 403:
        advice = SIGN_IN.get(protocol, "Check the credentials in `storage_options`.")
        is_unsigned = any(type(link).__name__ == "NoCredentialsError" for link in chain)
        refusal = AccessError if signed_out else ForbiddenError
        return (NoCredentialsError if is_unsigned else refusal)(
            f"Access to {url} was refused ({cause}). The credentials are missing, expired or lack "
            f"permission. {advice}"
        )
    if any(type(link).__name__.endswith("ChecksumError") for link in chain):
        return DataError(
            f"{url} is damaged: it does not match the store's checksum. `streamkit verify` lists the shards "
            "to restore from a mirror or write again."
        )
    if status == 400 and _DAMAGED_ON_THE_WAY.search(cause):
        return TransientError(f"{url} was damaged on its way to the store.")
    if status is None and any(map(_is_network, chain)):
        timed_out = any(isinstance(link, TimeoutError) or "Timeout" in type(link).__name__ for link in chain)
        return (BusyError if timed_out else TransientError)(f"Could not reach {url} ({cause}).")
    if status == 404 or isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return NotFoundError(f"There is no file {url}.")
    if status == 416:
        return RangeError(f"{url} is shorter than its index says. Write or mirror the dataset again.")
    if isinstance(error, NotImplementedError):
        return StoreError(f"{url} cannot be used this way: its driver does not support it. Use a bucket.")
    return StoreError(f"{url} failed ({cause}). Check the URL and `storage_options`.")
