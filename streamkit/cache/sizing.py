"""How much cache an order needs, and how far ahead the rest of it lets a loader fetch."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamkit.cache import leases
from streamkit.cache.partial import extract_size, is_worth_ranges
from streamkit.cache.provider import Origin
from streamkit.cache.reader import ShardReader
from streamkit.errors import ConfigError
from streamkit.order.hashing import Ints
from streamkit.order.plan import BatchPlan
from streamkit.order.sequence import Order
from streamkit.units import MB, format_size

# Where there is room, at least 8 shards are fetched ahead, and up to 64 small ones: each is one connection.
_FEWEST_AHEAD, _MOST_AHEAD, _BYTES_AHEAD = 8, 64, 256 * MB


class CacheDemand(NamedTuple):
    """The room that an order needs. By stream: its shards' sizes, largest first, and its number of lanes."""

    streams: list[tuple[Ints, int]]
    #: The shards that ranks of one node hand on to each other, where they share lanes.
    shared: int = 0
    #: The shards that a stretch of `batch_by` runs through.
    held: int = 0

    @staticmethod
    def of(shard_sizes: Ints, order: Order) -> "CacheDemand":
        streams = []
        for stream, lanes in enumerate(order.lanes):
            sizes = shard_sizes[slice(*order.first_shards[stream : stream + 2])][lanes.sizes > 0]
            if order.counts[stream] and sizes.any():
                streams.append((np.sort(sizes)[::-1], lanes.count))
        return CacheDemand(streams)

    def among(self, ranks: int, plan: BatchPlan) -> "CacheDemand":
        """The demand of so many ranks on a node. With fewer lanes than ranks, a step spans shards."""
        lanes = sum(lanes for _, lanes in self.streams)
        # A quarter of a window is room to fetch ahead, which `least` has already.
        held = max(math.ceil(plan.held_positions / _samples_per_shard(plan.order)) - lanes // 4, 0)
        if ranks <= lanes:
            return self._replace(held=held)
        spanned = math.ceil(ranks * plan.usual_batch_size / _samples_per_shard(plan.order))
        sizes = np.concatenate([sizes for sizes, _ in self.streams])
        in_leases = math.ceil(ranks * leases.size_for(2 * len(sizes)) / sizes.max())  # two epochs' visits
        return self._replace(shared=min(spanned, 2 * ranks) + 1 + in_leases, held=held)

    @property
    def largest(self) -> int:
        """The bytes of the largest shard."""
        return max(int(sizes[0]) for sizes, _ in self.streams)

    @property
    def whole(self) -> int:
        """The bytes of all the shards."""
        return sum(int(sizes.sum()) for sizes, _ in self.streams)

    def least(self, window: int | None = None, per_lane: float = 1.5) -> int:
        """The fewest bytes of cache that the order can be read with, under its own or a smaller `window`.

        Each lane reads one shard, and some that a lane's edge cuts wait for their second lane.
        """
        all_lanes = sum(lanes for _, lanes in self.streams)
        counts = [
            math.ceil(per_lane * min(lanes, window or lanes) + self.held * lanes / all_lanes) + self.shared
            for _, lanes in self.streams
        ]
        return sum(int(sizes[:count].sum()) for (sizes, _), count in zip(self.streams, counts, strict=True))


def room_by_shard(shards: ShardReader, order: Order) -> Ints:
    """The bytes that each shard takes in the cache.

    Less than a shard's size, where a view has so few of its samples that they are sure to be extracted.
    """
    sizes, files = shards.cached_sizes.copy(), shards.files
    for stream, (part, lanes) in enumerate(zip(order.parts, order.lanes, strict=True)):
        if part.chosen is None or part.weights:
            continue
        for own in np.flatnonzero(lanes.sizes).tolist():
            shard, count = order.first_shards[stream] + own, int(lanes.sizes[own])
            layers, scattered = shards.files_of(shard), 2 * np.arange(count)
            if all(
                files.has_ranges(file) and is_worth_ranges(files.infos[file], scattered) for file in layers
            ):
                sizes[shard] = sum(extract_size(files.infos[file], count) for file in layers)
    return sizes


def check_room(shards: ShardReader, order: Order, demand: CacheDemand | None = None) -> None:
    """Raise ConfigError if this machine's cache is too small for an order."""
    demand, cache = demand or CacheDemand.of(room_by_shard(shards, order), order), shards.cache
    if not demand.streams:
        return
    with cache.translate_os_errors():
        # Listing a large cache is slow, and matters only if the disk is nearly full.
        capacity = cache.capacity(0)
        if capacity < demand.least():
            capacity = cache.current_capacity()
    largest = shards.origins[shards.streams[shards.cached_sizes.argmax()]]
    check_capacity(demand, order, capacity, largest, None if capacity == cache.limit else cache.path)


def check_capacity(
    demand: CacheDemand, order: Order, capacity: int, largest: Origin, disk: Path | None = None
) -> None:
    """Raise ConfigError, with the remedies, if `capacity` is below the demand.

    `disk` is given if that, and not `cache_limit`, is what sets the capacity.
    """
    if capacity >= demand.least():
        return
    need, window = format_size(demand.least()), order.window // 2
    while window and demand.least(window) > capacity:
        window //= 2
    if disk is None:
        problem = f"cache_limit={format_size(capacity)} is too small"
        remedy = f"Set cache_limit='{need}' or more"
    else:
        problem = f"The disk of {disk} has room for only {format_size(capacity)}"
        remedy = "Free some space, give `local` a larger disk"
    other = f"set shuffle_window={window}" if window else largest.smaller_shards
    reason = f"a shuffle window of {order.window} shards" if order.shuffle else "reading in stored order"
    if demand.shared or demand.held:
        reason += " with `batch_by`" if demand.held else " on several ranks of a node"
        other = f"use smaller batches, or {other}"
    raise ConfigError(f"{problem}: {reason} needs {need} ({demand.least()} bytes). {remedy}, or {other}.")


def _samples_per_shard(order: Order) -> float:
    read = np.concatenate([lanes.sizes for lanes in order.lanes])
    return float(read[read > 0].mean())


def horizon(demand: CacheDemand, order: Order, capacity: int, in_flight: int) -> int:
    """How many positions ahead to fetch: a window and the batches in flight, as far as they fit."""
    samples_per_shard = _samples_per_shard(order)
    largest = demand.largest
    fewest = min(max(_BYTES_AHEAD // largest, _FEWEST_AHEAD), _MOST_AHEAD)
    wanted = max(sum(lanes for _, lanes in demand.streams), fewest) * samples_per_shard + in_flight
    if capacity >= demand.whole:
        return math.ceil(wanted)
    spare = max((capacity - demand.least(per_lane=1.25)) / largest, 1)
    return math.ceil(min(wanted, spare * samples_per_shard))


def lead(demand: CacheDemand, plan: BatchPlan, capacity: int, horizon: int) -> float:
    """How far a rank may run ahead of one that it shares shards with: a step, or as far as fits."""
    if not demand.shared:
        return math.inf
    largest = demand.largest
    spare = (capacity - demand.least()) / largest * _samples_per_shard(plan.order) - horizon
    return plan.ranks * plan.usual_batch_size + max(spare, 0)
