"""Finds Google credentials, and keeps their token fresh."""

import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import google.auth
from google.auth import api_key, exceptions
from google.auth.credentials import Credentials, with_scopes_if_required
from google.auth.transport.requests import Request
from google.oauth2 import credentials as user
from google.oauth2 import service_account

from streamkit.errors import ConfigError, TransientError
from streamkit.stores.drive.refusals import SIGN_IN
from streamkit.stores.faults import AccessError
from streamkit.stores.redact import redact

_SCOPES = ["https://www.googleapis.com/auth/drive"]


def load(given: object, url: str) -> Any:
    """Credentials from the option `credentials`: an object, a key file, its content, or nothing."""
    if given is None:
        try:
            return google.auth.default(_SCOPES)[0]
        except exceptions.GoogleAuthError:
            raise AccessError(f"No Google credentials were found for {url}. {SIGN_IN}") from None
    if isinstance(given, Credentials):
        return with_scopes_if_required(given, _SCOPES)
    try:
        info: Any = given
        if isinstance(given, str | os.PathLike):
            info = json.loads(Path(given).expanduser().read_bytes())
        if isinstance(info, Mapping) and "private_key" in info:
            return service_account.Credentials.from_service_account_info(info, scopes=_SCOPES)
        return user.Credentials.from_authorized_user_info(info)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        # The value is not shown: it may be the secret itself.
        cause = error.strerror if isinstance(error, OSError) else "it is not a Google key"
        raise ConfigError(
            f"The storage option `credentials` for {url} cannot be used: {cause}. Give the path of a service "
            "account's or a user's JSON key, its content as a dict, or a google-auth credentials object."
        ) from None


def from_api_key(key: object) -> Any:
    """Credentials that stand for no account, and so read only what is open to anyone."""
    text = str(key).strip()
    if not re.fullmatch(r"[\w-]+", text, re.ASCII):
        raise ConfigError(
            "The storage option `api_key` is not a Google API key. Copy the key itself from the Cloud "
            "console; a JSON key file goes in `credentials`."
        )
    return api_key.Credentials(text)


def refresh(credentials: Any, request: Request, timeout: float, url: str) -> None:
    """Fetch a new token for the credentials, raising only our errors."""
    try:
        credentials.refresh(functools.partial(request, timeout=timeout))
    except exceptions.GoogleAuthError as error:
        if isinstance(error, exceptions.TransportError) or error.retryable:
            raise TransientError(f"Could not reach Google's sign-in service for {url}.") from None
        secrets = {"token": [value for value in vars(credentials).values() if isinstance(value, str)]}
        cause = redact(str(error.args[0] if error.args else ""), secrets)[:200].rstrip(".")
        raise AccessError(f"Signing in for {url} failed ({cause}). {SIGN_IN}") from None
