"""The values of a tree's leaves."""

import math
from collections.abc import Sequence

import numpy as np

from bitwright.boost.dataset import Dataset, blocks, exact_sum, fixed_point_unit
from bitwright.boost.native import Array, kernel
from bitwright.boost.rows import SHARD_ROWS
from bitwright.boost.settings import Settings
from bitwright.support.cluster import Cluster
from bitwright.support.threads import Pool

Shard = tuple[slice, Array, Array]
"""Its rows, their entries, and the entries' spans as (leaf, begin and end)."""
_SIGN = np.uint32(1 << 31)


def newton_steps(grad: Array, hess: Array, settings: Settings) -> Array:
    """From each leaf's sums."""
    shrunk = np.sign(grad) * np.maximum(np.abs(grad) - settings.reg_alpha, 0)
    floor = max(settings.min_child_weight, math.ulp(1.0))
    return np.asarray(0.0 - settings.learning_rate * shrunk / (np.maximum(hess, floor) + settings.reg_lambda))


@kernel
def _count_bytes(keys: Array, weights: Array, spans: Array, found: Array, shift: int, counts: Array) -> None:
    """Weigh each value of one byte, among a leaf's keys that start with the bytes `found`."""
    for leaf in range(found.size):
        start, own = found[leaf], counts[leaf]
        for index in range(spans[leaf, 0], spans[leaf, 1]):
            head = np.int64(keys[index]) >> shift
            if head >> 8 == start:
                own[head & 255] += weights[index] if weights.size else 1


class Quantiles:
    """Weighted quantiles of the residuals, over all ranks.

    They are found a byte at a time from integer counts, so the rows' order and division do not matter.
    """

    def __init__(self, data: Dataset, level: float, pool: Pool, cluster: Cluster) -> None:
        self._data, self._level, self._pool, self._cluster = data, level, pool, cluster
        if (weights := data.weights) is not None:
            self._unit = fixed_point_unit(exact_sum(lambda rows: weights[rows], len(weights), cluster), 2)

    def overall(self) -> float:
        """That of the labels. A second look, from the first answer, finds the digits that float32 lacks."""
        count, found = len(self._data.labels), 0.0
        entries = np.arange(SHARD_ROWS, dtype=np.uint32) << 16
        sizes = ((rows, rows.stop - rows.start) for rows in blocks(count, SHARD_ROWS))
        shards = [(rows, entries[:size], np.array([[0, size]])) for rows, size in sizes]
        for _ in range(2):
            found += float(self.of_leaves(np.broadcast_to(found, count), shards, 1)[0])
        return found

    def _keys(self, scores: Array, shard: Shard) -> tuple[Array, Array, Array]:
        """Each entry's residual, as an integer of the same order, and its weight; and the spans."""
        (rows, entries, spans), data = shard, self._data
        own = (entries >> 16).astype(np.intp)
        with np.errstate(over="ignore"):
            bits = (data.labels[rows] - scores[rows]).astype(np.float32).view(np.int32)
        weights = np.empty(0) if data.weights is None else data.weights[rows][own] * np.float64(self._unit)
        return (
            (bits.view(np.uint32) ^ ((bits >> 31).view(np.uint32) | _SIGN))[own],
            weights.astype(np.int64),
            spans,
        )

    def of_leaves(self, scores: Array, shards: Sequence[Shard], leaves: int) -> Array:
        """(leaf): the least residual with the level's share of the leaf's weight at or below it."""
        parts, threads = self._pool.map(lambda shard: self._keys(scores, shard), shards), self._pool.size
        found, every = np.zeros(leaves, np.int64), np.arange(leaves)
        for shift in (24, 16, 8, 0):

            def count(thread: int, found: Array = found, shift: int = shift) -> Array:
                counts = np.zeros((leaves, 256), np.int64)
                for part in parts[thread::threads]:
                    _count_bytes(*part, found, shift, counts)
                return counts

            counts = self._cluster.allreduce(np.sum(self._pool.map(count, range(threads)), axis=0))
            below = counts.cumsum(axis=1)
            if shift == 24:
                totals = below[:, -1]
                wanted = np.minimum(np.ceil(self._level * totals).astype(np.int64), totals)
            byte = (below >= wanted[:, None]).argmax(axis=1)
            found, wanted = found << 8 | byte, wanted - (below - counts)[every, byte]
        bits = np.where(found >> 31, found ^ _SIGN, ~found).astype(np.uint32)
        return np.where(totals > 0, bits.view(np.float32), 0).astype(np.float64)
