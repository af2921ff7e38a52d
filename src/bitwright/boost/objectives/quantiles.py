"""Weighted quantiles of the residuals over all ranks, which are the leaves of absolute and quantile loss.

They are found a byte at a time from integer counts, so the rows' order and division do not matter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.dataset import Dataset
from bitwright.boost.distributed.exact_sums import exact_array_sum, fixed_point_unit
from bitwright.boost.growing.rows import ROW_SHIFT, SHARD_ROWS, SortedShard, entries_without_codes
from bitwright.boost.native import kernel
from bitwright.support.cluster import Cluster
from bitwright.support.threads import Pool

_SIGN_BIT = np.uint32(1 << 31)
_BYTE_SHIFTS = (24, 16, 8, 0)


class _Residuals(NamedTuple):
    """One shard's residuals, sorted by leaf."""

    keys: Array  # (entry) from `_to_keys`
    weights: Array  # (entry) in fixed point; empty if all weigh the same
    spans: Array  # (leaf, begin and end)


def _to_keys(values: Array) -> Array:
    """Turn float32 values into uint32 keys of the same order."""
    bits = values.view(np.int32)
    ones_if_negative = (bits >> 31).view(np.uint32)
    return np.asarray(bits.view(np.uint32) ^ (ones_if_negative | _SIGN_BIT))


def _from_keys(keys: Array) -> Array:
    bits = np.where(keys >> 31, keys ^ _SIGN_BIT, ~keys)
    return bits.astype(np.uint32).view(np.float32)


@kernel
def _weigh_bytes(residuals: _Residuals, prefixes: Array, shift: int, totals: Array) -> None:
    """Add to `totals` (leaf, byte) the weights of keys that start with the leaf's prefix and the byte."""
    keys, weights, spans = residuals
    for leaf in range(prefixes.size):
        prefix = prefixes[leaf]
        leaf_totals = totals[leaf]
        for index in range(spans[leaf, 0], spans[leaf, 1]):
            head = np.int64(keys[index]) >> shift
            if head >> 8 == prefix:
                leaf_totals[head & 255] += weights[index] if weights.size else 1


class Quantiles:
    """Finds one quantile of the residuals, which are the labels less the scores.

    Args:
        data: This rank's rows.
        level: The quantile, between 0 and 1.
        pool: This rank's threads.
        cluster: The ranks, which all get the same results.
    """

    def __init__(self, data: Dataset, level: float, pool: Pool, cluster: Cluster) -> None:
        self._data = data
        self._level = level
        self._pool = pool
        self._cluster = cluster
        self._weight_unit = 1.0
        if data.weights is not None:
            self._weight_unit = fixed_point_unit(exact_array_sum(data.weights, cluster), 2)

    def of_labels(self) -> float:
        """Return the quantile of all labels."""
        count = len(self._data.labels)
        entries = entries_without_codes(SHARD_ROWS)
        shards = []
        for rows in blocks(count, SHARD_ROWS):
            size = rows.stop - rows.start
            shards.append(SortedShard(rows, entries[:size], np.array([[0, size]])))
        quantile = 0.0
        for _ in range(2):  # a second look, from the first answer, finds the digits that float32 lacks
            scores = np.broadcast_to(quantile, count)
            quantile += float(self.of_leaves(scores, shards, 1)[0])
        return quantile

    def of_leaves(self, scores: Array, shards: Sequence[SortedShard], leaves: int) -> Array:
        """Find, for each leaf, the least residual with the level's share of its weight at or below it.

        Args:
            scores: (row) those of this rank's rows.
            shards: This rank's rows in each leaf.
            leaves: The number of leaves.

        Returns:
            (leaf) float64, with 0 for a leaf of no weight.
        """
        residuals = self._pool.map(lambda shard: self._residuals(scores, shard), shards)
        every_leaf = np.arange(leaves)
        prefixes = np.zeros(leaves, np.int64)
        for shift in _BYTE_SHIFTS:
            byte_weights = self._weigh_next_byte(residuals, prefixes, shift)
            at_or_below = byte_weights.cumsum(axis=1)
            if shift == _BYTE_SHIFTS[0]:
                leaf_weights = at_or_below[:, -1]
                wanted = np.minimum(np.ceil(self._level * leaf_weights).astype(np.int64), leaf_weights)
            byte = (at_or_below >= wanted[:, None]).argmax(axis=1)
            prefixes = (prefixes << 8) | byte
            wanted = wanted - (at_or_below - byte_weights)[every_leaf, byte]
        return np.where(leaf_weights > 0, _from_keys(prefixes), 0).astype(np.float64)

    def _residuals(self, scores: Array, shard: SortedShard) -> _Residuals:
        data = self._data
        entry_rows = (shard.entries >> ROW_SHIFT).astype(np.intp)
        with np.errstate(over="ignore"):
            values = (data.labels[shard.rows] - scores[shard.rows]).astype(np.float32)
        weights = np.empty(0)
        if data.weights is not None:
            weights = data.weights[shard.rows][entry_rows] * np.float64(self._weight_unit)
        return _Residuals(_to_keys(values)[entry_rows], weights.astype(np.int64), shard.spans)

    def _weigh_next_byte(self, residuals: list[_Residuals], prefixes: Array, shift: int) -> Array:
        """Return (leaf, byte) weights over all ranks, of the keys that start with the leaf's prefix."""
        threads = self._pool.size

        def weigh(thread: int) -> Array:
            totals = np.zeros((len(prefixes), 256), np.int64)
            for shard in residuals[thread::threads]:
                _weigh_bytes(shard, prefixes, shift, totals)
            return totals

        return self._cluster.allreduce(np.sum(self._pool.map(weigh, range(threads)), axis=0))
