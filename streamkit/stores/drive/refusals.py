"""Turns Drive's error replies into our errors, each with its own advice."""

import requests

from streamkit.errors import NotFoundError, StoreError, TransientError
from streamkit.stores.faults import AccessError, BusyError, untrusted
from streamkit.stores.redact import redact

SIGN_IN = (
    "In Colab run `from google.colab import auth; auth.authenticate_user()` in a cell; elsewhere run "
    "`gcloud auth application-default login --scopes=https://www.googleapis.com/auth/drive,"
    "https://www.googleapis.com/auth/cloud-platform`, or pass the storage option `credentials` "
    "(a service account's key file). To read a folder that is open to anyone with the link, the storage "
    "option `api_key` is enough."
)
_RATE_LIMITS = {"userRateLimitExceeded", "rateLimitExceeded"}
_ADVICE = {
    "downloadQuotaExceeded": "The file was downloaded too often, and Drive can block it for a day. Run "
    "again later, or read from a mirror in a bucket (`streamkit mirror`).",
    "storageQuotaExceeded": "The Drive is full: free some space and empty its trash, then run again. A "
    "service account has no space of its own, and must write to a shared drive.",
    "dailyLimitExceeded": "The Google Cloud project has spent its quota for the day. Run the same command "
    "tomorrow, or raise the quota in the Cloud console; a conversion goes on from where it stopped.",
    "cannotDownloadAbusiveFile": "Drive has flagged the file as malware or spam. Its owner can download it "
    "in a browser; replace or remove it, then run again.",
    "insufficientPermissions": f"The credentials lack the Drive scope. {SIGN_IN}",
    "insufficientParentPermissions": "This account may not add to the folder. Ask its owner for edit access.",
    "cannotDownloadFile": "Its owner has turned downloads off for viewers. Ask them to allow it.",
    "accessNotConfigured": "The Drive API is off in the credentials' project. Run `gcloud services enable "
    "drive.googleapis.com`, and for a personal login `gcloud auth application-default set-quota-project "
    "PROJECT`.",
}


class ConflictError(TransientError):
    """An id is taken: an earlier attempt, whose reply was lost, has already made the file."""


class BadRequestError(StoreError):
    """Drive did not accept a request's arguments."""


class FilePermissionError(StoreError):
    """The account's role does not allow that change to a file."""


class MembershipError(StoreError):
    """A request named a shared drive of which the account is not a member."""


def _details(reply: requests.Response) -> tuple[str, str]:
    """The reason and the message in an error reply. Both are empty if it has none."""
    try:
        error = reply.json()["error"]
        # For an API key the reason is only "badRequest" or "forbidden", and the real one is a detail.
        details = (str(detail.get("reason")) for detail in error.get("details", ()))
        about_key = next((reason for reason in details if reason.startswith("API_KEY_")), None)
        return about_key or str(error["errors"][0]["reason"]), redact(str(error.get("message", "")))[:200]
    except (ValueError, LookupError, TypeError, AttributeError):  # Google's front end answers in HTML
        return "", ""


def refusal(reply: requests.Response, url: str) -> StoreError:
    """Our error for one of Drive's error replies."""
    status, (reason, message) = reply.status_code, _details(reply)
    if reason in _ADVICE:
        return StoreError(f"Google Drive refused {url} ({reason}). {_ADVICE[reason]}")
    if reason.startswith("API_KEY_"):
        return AccessError(
            f"Google Drive did not accept the `api_key` for {url} ({reason}). In the Cloud console, check "
            "the key, and that its restrictions allow the Drive API and this machine."
        )
    if reason == "insufficientFilePermissions":
        return FilePermissionError(
            f"Google Drive refused {url} ({reason}). This account may not change the file. Ask its owner "
            "for edit access."
        )
    if status == 429 or reason in _RATE_LIMITS:
        return BusyError(
            f"Google Drive is rationing requests for {url} (HTTP {status} {reason}). If that lasts, lower "
            "the storage option `quota_per_minute`; uploads also stop for the day at 750 GB."
        )
    if status == 408 or status >= 500:
        return (BusyError if status in (408, 503, 504) else TransientError)(f"{url} answered HTTP {status}.")
    if status == 401:
        return AccessError(f"Google Drive did not accept the credentials for {url}. {SIGN_IN}")
    if status == 404:
        return NotFoundError(f"There is no file {url}, or it is not shared with this account.")
    if status == 409:
        return ConflictError(f"{url} was made by an earlier attempt.")
    kind: type[StoreError] = BadRequestError if status == 400 else StoreError
    if reason == "teamDriveMembershipRequired":
        kind = MembershipError
    return kind(
        f"Google Drive refused {url} (HTTP {status} {reason}: {message.rstrip('.')}). Check the URL, and "
        "what this account may do there."
    )


def garbled(url: str) -> TransientError:
    return TransientError(f"The answer about {url} was not Drive's JSON.")


def unreachable(error: BaseException, url: str) -> StoreError:
    """Our error for a request that got no reply."""
    # Only the type: the text can hold an upload's address, which is as good as a password.
    kind = BusyError if "Timeout" in type(error).__name__ else TransientError
    return untrusted([error], url) or kind(f"Could not reach {url} ({type(error).__name__}).")
