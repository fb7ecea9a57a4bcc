"""What a rank and its node read of each shard in an epoch, and so whether to fetch it whole or by range."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from streamkit.cache.partial import WHOLE_FROM, is_worth_ranges
from streamkit.mds.shard import ShardInfo
from streamkit.memo import Memo
from streamkit.order.hashing import Ints
from streamkit.order.plan import BatchPlan
from streamkit.order.sequence import Visits

#: A shard that is read over more positions than this has samples too small for a request each.
_LONGEST_LOOK = 1 << 20
_BLOCKS_KEPT = 128


class _Block(NamedTuple):
    """Some consecutive steps: a rank's samples with their times, and its node's samples, both sorted."""

    samples: Ints
    times: Ints
    on_node: Ints


class Needs:
    """Looks through a plan, a few steps at a time, as far as it is asked to.

    `node` are the ranks that share a cache.
    """

    def __init__(self, plan: BatchPlan, node: range) -> None:
        self._plan, self._node = plan, node
        order = plan.order
        self._read = np.concatenate([lanes.sizes for lanes in order.lanes])
        self._is_whole_run = len(node) == plan.ranks and not any(part.weights for part in order.parts)
        self._blocks: Memo[_Block] = Memo(_BLOCKS_KEPT)

    def visits(self) -> Visits:
        """When this rank may read which shard.

        A rank strays into other nodes' lanes, so all are foreseen where `rows` can sort them out.
        """
        order = self._plan.order
        longest = max(
            lanes.count * int(lanes.sizes.max()) * order.total // count
            for lanes, count in zip(order.lanes, order.counts, strict=True)
            if count
        )
        return self._plan.visits(all_lanes=len(self._node) < self._plan.ranks and longest <= _LONGEST_LOOK)

    def rows(self, shard: int, first: int, last: int, file: ShardInfo | None) -> Ints | None:
        """The rows that this rank reads between two positions, or None if the whole shard costs less.

        `file` describes the shard if it can be fetched by range.
        """
        start, end = self._plan.order.shard_starts[shard : shard + 2]
        is_dense = self._is_whole_run and self._read[shard] >= WHOLE_FROM * (end - start)
        if is_dense or last - first > _LONGEST_LOOK:
            file = None
        if file is None and self._plan.ranks == 1:
            return None
        own, on_node = [], []
        for block in self._blocks_over(first, last):
            within = slice(*np.searchsorted(block.samples, (start, end)))
            times = block.times[within]
            own.append(block.samples[within][(first <= times) & (times <= last)])
            if file is None and len(own[-1]):
                return None
            on_node.append(block.on_node[slice(*np.searchsorted(block.on_node, (start, end)))])
        rows, on_node_rows = (np.unique(np.concatenate(found)) - start for found in (own, on_node))
        return None if file and len(rows) and not is_worth_ranges(file, on_node_rows) else rows

    def _blocks_over(self, first: int, last: int) -> Iterator[_Block]:
        for number in self._plan.blocks_over(first, last):
            yield self._blocks.get(number, partial(self._block, number))

    def _block(self, number: int) -> _Block:
        samples, times = self._plan.block(number, range(self._plan.rank, self._plan.rank + 1))
        on_node = self._plan.block(number, self._node)[0] if len(self._node) > 1 else samples
        order = np.argsort(samples)
        return _Block(samples[order], times[order], np.sort(on_node))
