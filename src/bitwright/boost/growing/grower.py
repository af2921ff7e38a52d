"""One tree from gradients: round them, grow on the codes, and renew the leaves from the unrounded values."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from bitwright.boost.arrays import Array, blocks
from bitwright.boost.binning.binned import Binned
from bitwright.boost.binning.bins import Bins
from bitwright.boost.distributed.exact_sums import fixed_point_unit
from bitwright.boost.distributed.histograms import Traffic
from bitwright.boost.gradients import GradientStats, round_rows
from bitwright.boost.growing.growth import grow_splits
from bitwright.boost.growing.leaves import build_tree
from bitwright.boost.growing.replay import Splits, replay_on_entries
from bitwright.boost.growing.rows import (
    SortedShard,
    add_leaves,
    fill_entries,
    list_outliers,
    shard_size,
    sum_leaves,
)
from bitwright.boost.growing.scales import Quantization, choose_quantization, probe_rows
from bitwright.boost.growing.workspace import ALL_ROWS, OUTLIERS, allocate, with_outlier_planes
from bitwright.boost.places import RowPlace
from bitwright.boost.random_streams import COLUMN_SAMPLE_STREAM, ROW_SAMPLE_STREAM, sample_rows, stream_key
from bitwright.boost.settings import Constraints, Settings
from bitwright.boost.trees import Tree
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

T = TypeVar("T")

_EPSILON = 1e-9  # keeps denominators and least gains above 0
# The hessian codes that are added to each child in the search. A rounded sum can fall short by chance, and
# the search would favour such children. Set by hand.
_ROUNDING_PENALTY = 1.0
_UNREACHABLE_HESS = 2.0**40  # in codes: more than a histogram's words can sum


class Grower:
    """Owns the binned rows of one rank, and the memory that every tree reuses.

    Args:
        binned: This rank's training rows.
        place: Where they stand among those of all ranks.
        bins: The bins that they are in.
        constraints: For the columns of the input.
        settings: The settings of the run.
        pool: This rank's threads.
        cluster: The ranks, which all grow the same trees.

    Raises:
        InputError: If there are too many rows for the histograms' words, or too many bins for memory.
    """

    def __init__(
        self,
        binned: Binned,
        place: RowPlace,
        bins: Bins,
        constraints: Constraints,
        settings: Settings,
        pool: Pool,
        cluster: Cluster,
    ) -> None:
        self._bins = bins
        self._settings = settings
        self._pool = pool
        self._cluster = cluster
        count = binned.columns.shape[1]
        self._place = place
        self._probe = probe_rows(place)
        most_rows = GradientStats.rows_per_word(settings.num_grad_quant_bins, 64)
        if self._place.total > most_rows:
            raise InputError(
                f"{self._place.total:,} rows could overflow a histogram, which holds {most_rows:,}. "
                "Lower num_grad_quant_bins, or train on fewer rows."
            )
        shard_rows = shard_size(count, pool.size)
        self._shards = blocks(count, shard_rows)
        self._sampled_rows = [0] * len(self._shards)
        fillable_leaves = self._place.total // max(settings.min_child_samples, 1)
        leaves = max(2, min(settings.num_leaves, fillable_leaves))
        self._space = allocate(binned, bins, constraints, leaves, shard_rows, pool)
        self._leaves = 0  # in the last tree
        self.traffic = Traffic()

    def grow(
        self,
        grad: Array,
        hess: Array,
        stats: GradientStats,
        constant_hessian: bool,
        iteration: int,
        number: int,
    ) -> Tree:
        """Grow a tree. The other methods then refer to it, until the next is grown.

        Args:
            grad: (row) this rank's float32 gradients.
            hess: (row) this rank's float32 hessians.
            stats: Their maxima over all ranks.
            constant_hessian: Whether all hessians are equal.
            iteration: The round's number in the model, which keys the sample of rows.
            number: The tree's number in the model, which keys the rounding and the sample of features.

        Returns:
            The tree, with Newton's steps as its values.
        """
        probe = self._probe
        quantization = choose_quantization(
            grad[probe],
            hess[probe],
            stats,
            constant_hessian,
            self._place.total,
            self._settings,
            self._cluster,
        )
        if quantization.has_outliers:
            self._space = with_outlier_planes(self._space)
        rows, grad_excess, hess_excess = self._fill_entries(grad, hess, quantization, iteration, number)
        self._sample_features(number)
        self._set_rules(quantization)
        self._leaves = grow_splits(self._space, quantization, rows, self._pool, self._cluster, self.traffic)

        # No sum of magnitudes is more than this many steps, and the outliers' excess.
        most_steps = self._place.total * (quantization.bins + 1)
        grad_scale, hess_scale = quantization.scales
        grad_unit = fixed_point_unit((most_steps + grad_excess) * grad_scale, 1)
        hess_unit = fixed_point_unit((most_steps + hess_excess) * hess_scale, 1)
        sums = self._sum_leaves(grad, hess, np.array([grad_unit, hess_unit]))
        return build_tree(self._space, sums, grad_scale**2 / hess_scale, self._bins, self._settings)

    def sum_by_leaf(self, values: Array, largest: float) -> Array:
        """Return (leaf) sums over all ranks' sampled rows, of float32 `values` (row) within ±`largest`."""
        units = np.full(2, fixed_point_unit(largest, self._place.total))
        return self._sum_leaves(values, values, units)[:, 0]

    def sorted_shards(self) -> list[SortedShard]:
        """Return this rank's shards, with the sampled rows of each leaf."""
        entries = self._space.entries[ALL_ROWS]
        spans = self._space.spans[ALL_ROWS]
        return [SortedShard(rows, entries[rows], spans[shard]) for shard, rows in enumerate(self._shards)]

    def last_splits(self) -> Splits:
        """Return the tree's splits, for `replay`."""
        nodes = self._space.nodes[: self._leaves - 1]
        return Splits(nodes["leaf"].copy(), nodes["feature"].copy(), self._space.node_masks)

    def add_last(self, values: Array, scores: Array) -> None:
        """Add the tree, with these `values` (leaf), to the `scores` (row) of this rank's training rows."""
        space = self._space
        splits = self.last_splits()

        def add(shard: int, rows: slice) -> None:
            entries = space.entries[ALL_ROWS, rows]
            add_leaves(entries, space.spans[ALL_ROWS, shard], values, scores[rows])
            left_out = entries[self._sampled_rows[shard] :]
            if left_out.size:  # rows outside the sample have yet to find their leaves
                replay_on_entries(splits, values, space.binned, left_out, rows.start, scores)

        self._map_shards(add)

    def _map_shards(self, task: Callable[[int, slice], T]) -> list[T]:
        return self._pool.map(lambda shard: task(shard, self._shards[shard]), range(len(self._shards)))

    def _sum_leaves(self, grad: Array, hess: Array, units: Array) -> Array:
        """Return (leaf, gradient or hessian) sums over all ranks. In fixed point, order does not matter."""
        entries = self._space.entries[ALL_ROWS]
        spans = self._space.spans[ALL_ROWS]
        sums = np.zeros((len(self._shards), self._leaves, 2), np.int64)

        def sum_shard(shard: int, rows: slice) -> None:
            sum_leaves(entries[rows], spans[shard], grad[rows], hess[rows], units, sums[shard])

        self._map_shards(sum_shard)
        return np.asarray(self._cluster.allreduce(sums.sum(axis=0)) / units)

    def _fill_entries(
        self, grad: Array, hess: Array, quantization: Quantization, iteration: int, number: int
    ) -> tuple[int, int, int]:
        """Round the gradients, sample the rows and list the outliers, as the entries of the root.

        Returns:
            Over all ranks: the number of sampled rows, and the summed magnitudes of the outliers' excess
            gradients and of their excess hessians, in steps.
        """
        settings = self._settings
        space = self._space
        scales = quantization.scales
        limits = (quantization.limits.max_abs_grad, quantization.limits.max_hess)
        stochastic = settings.stochastic_rounding
        rounding_key = stream_key(settings.random_state, number)
        bins = quantization.bins

        def fill(shard: int, rows: slice) -> list[int]:
            codes = np.empty(rows.stop - rows.start, np.uint16)
            for piece, first_row in self._place.pieces(rows):
                derivatives = (grad[rows][piece], hess[rows][piece])
                round_rows(*derivatives, scales, bins, stochastic, rounding_key, first_row, codes[piece])
            entries, outliers = space.entries[:, rows]
            sampled = fill_entries(codes, self._sample_rows(rows, iteration), entries)
            self._sampled_rows[shard] = sampled
            space.spans[ALL_ROWS, shard, 0] = (0, sampled)
            if not quantization.has_outliers:
                return [sampled, 0, 0]
            excess = space.excess[shard]
            listed = list_outliers(
                entries[:sampled], grad[rows], hess[rows], limits, scales, outliers, excess
            )
            space.spans[OUTLIERS, shard, 0] = (0, listed)
            grad_excess, hess_excess = np.abs(excess[:, :listed]).astype(np.int64).sum(axis=1)
            return [sampled, grad_excess, hess_excess]

        by_shard = np.array(self._map_shards(fill), np.int64).reshape(-1, 3)
        sampled, grad_excess, hess_excess = self._cluster.allreduce(by_shard.sum(axis=0)).tolist()
        return sampled, grad_excess, hess_excess

    def _sample_rows(self, rows: slice, iteration: int) -> Array:
        """Return (row) whether each of a shard's `rows` is sampled in this round. If all are, it is empty."""
        settings = self._settings
        if not settings.subsample_freq or settings.subsample >= 1:
            return np.empty(0, np.bool_)
        key = stream_key(settings.random_state, ROW_SAMPLE_STREAM, iteration // settings.subsample_freq)
        share_of_draws = math.floor(settings.subsample * 2**32) / 2**32  # a draw has 32 bits
        return sample_rows(key, self._place, rows, share_of_draws)

    def _sample_features(self, number: int) -> None:
        share = self._settings.colsample_bytree
        if share >= 1:
            return
        sampled = self._space.sampled
        key = stream_key(self._settings.random_state, COLUMN_SAMPLE_STREAM, number)
        draws = np.random.PCG64(int(key)).random_raw(sampled.size)
        order = np.argsort(draws, kind="stable")
        count = max(1, round(share * sampled.size))
        sampled[:] = False
        sampled[order[:count]] = True

    def _set_rules(self, quantization: Quantization) -> None:
        """Express the settings in units of this tree's codes."""
        settings = self._settings
        grad_scale, hess_scale = quantization.scales
        penalty = _EPSILON if quantization.constant_hessian else _ROUNDING_PENALTY
        rules = self._space.rules[0]
        rules["l1"] = settings.reg_alpha / grad_scale
        rules["l2"] = settings.reg_lambda / hess_scale + penalty
        rules["cat_l2"] = settings.cat_l2 / hess_scale
        rules["cat_smooth"] = settings.cat_smooth / hess_scale + _EPSILON
        rules["min_category_rows"] = max(settings.cat_smooth, _EPSILON)
        rules["min_hess"] = min(max(settings.min_child_weight / hess_scale, 1.0), _UNREACHABLE_HESS)
        rules["min_gain"] = settings.min_split_gain * hess_scale / grad_scale**2 + _EPSILON
        rules["min_rows"] = max(settings.min_child_samples, 1)
        rules["min_group"] = settings.min_data_per_group
        rules["max_categories"] = settings.max_cat_threshold
        rules["max_onehot"] = settings.max_cat_to_onehot
        rules["max_depth"] = settings.max_depth if settings.max_depth > 0 else settings.num_leaves
