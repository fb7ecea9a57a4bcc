"""Keeps secrets out of the text that streamkit shows or stores."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|connection|sas|auth|sig|cookie", re.I)
# Without a password, only HTTP's is a secret: `abfs://container@account` is a plain address.
_USERINFO = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_QUERY = re.compile(r"\?[^\s'\"?=]+=\S*[^\s'\"]|\?[^\s'\"?=]+=")
_BEARER = re.compile(r"(?<=Bearer )[\w.~+/=-]{12,}")
# Shorter values ("anon", "test") are ordinary words, and hiding them would garble messages.
_SHORTEST = 6


def _secrets(value: Any, secret: bool = False) -> Iterator[str]:
    """The texts in nested options that lie under a name such as `key` or `token`."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, secret)
    elif secret and isinstance(value, str):
        yield value
        # A connection string, a signature or a bearer header may be echoed one piece at a time.
        yield from re.findall(r"(?:key|sig|signature)=([^;&]+)", value, re.I)
        yield from re.findall(r"^(?:bearer|basic) (.+)", value, re.I)


def secrets_in(address: str) -> list[str]:
    """The pieces of a URL's query string, which an error may repeat in any form."""
    query = address.partition("?")[2]
    return [query, *(pair.partition("=")[2] for pair in query.split("&"))]


def redact(text: str, options: Mapping[str, Any] | None = None) -> str:
    """`text` without URL passwords, query strings, or any secret value found in `options`."""
    for secret in sorted(_secrets(options or {}), key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _BEARER.sub("***", _QUERY.sub("", _USERINFO.sub("", text)))
