"""The hashes that an MDS index can name: hashlib's and xxhash's."""

import hashlib
from collections.abc import Iterable, Mapping

import xxhash

from streamkit.errors import ConfigError
from streamkit.stores.store import Buffer

OWN_HASH = "xxh3_64"

_HASHES = {name: getattr(xxhash, name) for name in xxhash.algorithms_available} | {
    name: getattr(hashlib, name) for name in hashlib.algorithms_guaranteed if not name.startswith("shake")
}


def check_hashes(names: Iterable[str] | None) -> tuple[str, ...]:
    """The hashes to write: those asked for, and always our own."""
    asked = {names} if isinstance(names, str) else set(names or ())
    unknown = asked - _HASHES.keys()
    if unknown:
        raise ConfigError(f"{unknown.pop()!r} is not a hash. Choose from {', '.join(sorted(_HASHES))}.")
    return tuple(sorted(asked | {OWN_HASH}))


def digest(name: str, parts: Iterable[Buffer]) -> str:
    state = _HASHES[name]()
    for part in parts:
        state.update(part)
    return str(state.hexdigest())


def best_hash(hashes: Mapping[str, str]) -> str | None:
    """The fastest known hash among `hashes`. xxh32 comes last, as it is too short to tell files apart."""
    known = [name for name in hashes if name in _HASHES]
    return min(known, key=lambda name: (name == "xxh32", not name.startswith("xxh"), name), default=None)
