"""Bytes in and out of a place."""

from streamkit.stores.retry import with_retries
from streamkit.stores.store import Entry, Store
from streamkit.stores.urls import Location, Options, open_store

__all__ = ["Entry", "Location", "Options", "Store", "open_store", "with_retries"]
