"""Every error that streamkit raises. Each takes one message: what failed, where, and what to do."""

from streamkit.quoting import visible


class StreamkitError(Exception):
    """The base of all of streamkit's errors."""

    def __str__(self) -> str:
        # A message has names from the data in it. KeyError, a base of some errors, would put it in quotes.
        return visible(Exception.__str__(self))


class ConfigError(StreamkitError, ValueError):
    """An argument is wrong, or does not fit the data or the machine."""


class DatasetExistsError(ConfigError, FileExistsError):
    """The destination holds a dataset, and nobody asked to add to it or to replace it."""


class UnsupportedError(ConfigError, TypeError):
    """A writer was given an argument or an encoding that does not exist."""


class StoreError(StreamkitError):
    """A store refused a request or could not be reached."""


class TransientError(StoreError):
    """A store failed in a way that another attempt may cure."""

    #: The seconds that the store asked us to wait before that attempt.
    retry_after = 0.0
    #: Whether the attempt got further than those before it, and so does not use up the retries.
    brought_data = False


class OvertakenError(StoreError):
    """Another writer changed the destination while this one was at work."""


class NotFoundError(StoreError, FileNotFoundError):
    """A dataset or one of its files does not exist."""


class DataError(StreamkitError, ValueError):
    """An index or a shard is damaged, or is not something that can be read safely."""


class EmptyDatasetError(DataError, RuntimeError):
    """An index lists no shards."""


class SampleError(StreamkitError, ValueError):
    """One sample cannot be written, decoded or transformed."""


class SampleMismatchError(SampleError, KeyError, TypeError, AttributeError):
    """A sample does not fit the dataset's columns. mosaicml-streaming's writer raises any of these for it."""


class CacheError(StreamkitError):
    """The cache folder cannot be used."""


class StateError(StreamkitError, ValueError):
    """A saved state does not belong to this dataset or this order."""


class WorkerError(StreamkitError, RuntimeError):
    """A worker process died or did not answer."""


class StreamkitWarning(UserWarning):
    """Something works, but not quite as asked."""
