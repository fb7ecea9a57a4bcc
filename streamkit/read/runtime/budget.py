"""RAM as a budget: how many batches a loader may hold, and how much of one a thread or worker takes on."""

import math
from dataclasses import dataclass

from streamkit.errors import ConfigError
from streamkit.units import KB, MB, format_size

#: Besides those made ahead: the batch in use, the one before it until the loop lets go, and working space.
BATCHES_BESIDES = 3
DEFAULT_BATCHES = 5
_SMALLEST_DEFAULT = 16 * MB
_LARGEST_CHUNK = 8 * MB
_LARGEST_BUNDLE, _MOST_BUNDLED = 2560 * KB, 4096  # bytes, and samples


def most_ahead(prefetch_factor: int | None, workers: int) -> int:
    """The most batches to make ahead, whatever the RAM allows."""
    return (prefetch_factor or 2) * max(workers, 2)


@dataclass
class MemoryBudget:
    """How many batches a loader makes ahead, and in chunks of what length."""

    batch_size: int
    limit: int | None  # `memory_limit`
    share: int  # of the RAM, which bounds the default
    most_ahead: int
    pinned: bool = False
    #: Unknown until a transform has run.
    sample_bytes: float | None = None
    #: Batches that are made as one, and count as one here.
    bundle: int = 1

    @property
    def batch_bytes(self) -> int:
        size = math.ceil((self.sample_bytes or 0) * self.batch_size * self.bundle)
        return 2 * size if self.pinned else size  # torch rounds pinned memory up to a power of two

    def measure(self, sample_bytes: int) -> None:
        """Take a sample's size into the moving average."""
        known = self.sample_bytes
        self.sample_bytes = sample_bytes if known is None else known + (sample_bytes - known) / 16

    @property
    def ahead(self) -> int:
        """The batches that may be in the making, or waiting, before they are asked for."""
        if self.sample_bytes is None:
            return 0
        size = max(self.batch_bytes, 1)
        limit = self.limit or min(max(DEFAULT_BATCHES * size, _SMALLEST_DEFAULT), self.share)
        return max(0, min(limit // size - BATCHES_BESIDES, self.most_ahead))

    def chunk_length(self, helpers: int, whole: bool) -> int:
        """Samples in a chunk. With `whole`, a batch is one chunk if there is room for one for each helper."""
        if self.sample_bytes is None:
            return max(1, min(self.batch_size // (2 * helpers), 4))
        most = max(1, int(_LARGEST_CHUNK / max(self.sample_bytes, 1)))
        if whole and (helpers == 1 or self.ahead > helpers):
            return min(self.batch_size * self.bundle, most)
        return max(1, min(self.batch_size // (4 * helpers), most))  # together, a part of one batch

    def bundle_small_batches(self, steps: int, stored_bytes: int) -> None:
        """Choose how many batches are made as one.

        `stored_bytes` is a sample's size on disk, and `steps` an epoch's length.
        """
        room = min(_LARGEST_BUNDLE, (self.limit or self.share) // 8)
        size = max(self.batch_bytes, stored_bytes * self.batch_size)
        self.bundle = max(1, min(room // size, _MOST_BUNDLED // self.batch_size, steps // 16))

    def check(self) -> None:
        """Raise ConfigError if `memory_limit` cannot hold the batches that a loader needs."""
        need = BATCHES_BESIDES * self.batch_bytes
        if self.limit is not None and self.limit < need:
            raise ConfigError(
                f"memory_limit={format_size(self.limit)} is too small: a batch takes "
                f"{format_size(self.batch_bytes)}, and a loader holds at least {BATCHES_BESIDES}. "
                f"Set memory_limit='{format_size(need)}' or more, or use a smaller batch."
            )
