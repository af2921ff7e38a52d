"""One tree from gradients: round them, grow on the codes, and renew the leaves from the unrounded values."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from bitwright.boost import growth
from bitwright.boost.binned import Binned, group_rows
from bitwright.boost.binning import Bins
from bitwright.boost.dataset import blocks, fixed_point_unit, place
from bitwright.boost.exchange import Traffic, grow_over_ranks
from bitwright.boost.gradients import GradientStats, round_rows, stream_key
from bitwright.boost.leaves import Shard, newton_steps
from bitwright.boost.native import GROUP_WIDTH, SLOTS, Array
from bitwright.boost.rows import (
    SCRATCH,
    SHARD_ROWS,
    add_leaves,
    fill_entries,
    list_outliers,
    route,
    sum_leaves,
)
from bitwright.boost.scales import Steps, choose_steps
from bitwright.boost.settings import Settings
from bitwright.boost.splitting import RULES, SPLIT
from bitwright.boost.trees import CATEGORICAL, MISSING_LEFT, Tree, bit_set
from bitwright.support.cluster import Cluster
from bitwright.support.errors import InputError
from bitwright.support.threads import Pool

T = TypeVar("T")
MAX_HISTOGRAM_BYTES = 1 << 34  # set by hand, to refuse a run before it exhausts memory
_BAG_STREAM, _COLUMN_STREAM = -2, -3


def shard_rows(count: int, threads: int) -> int:
    """The rows in a shard, such that every thread gets as many shards."""
    shards = -(-count // SHARD_ROWS)
    if count >= 2048 * threads:  # chosen by hand: fewer rows do not repay a thread
        shards = -(-shards // threads) * threads
    return max(1, -(-count // max(shards, 1)))


def _add_tree(
    splits: Array, masks: Array, values: Array, binned: Binned, entries: Array, start: int, scores: Array
) -> None:
    """Add a tree to the scores of some entries of the shard that begins at row `start`."""
    spans = np.empty((len(values), 2), np.int64)
    route(entries, binned, start, splits, masks, spans, np.empty(SCRATCH, np.uint32))
    add_leaves(entries, spans, values, scores[start:])


def replay(splits: Array, masks: Array, values: Array, binned: Binned, scores: Array, pool: Pool) -> None:
    """Add a tree, as `Grower.last_splits` gives it, to the `scores` (row) of other rows."""

    def add(rows: slice) -> None:
        entries = np.arange(rows.stop - rows.start, dtype=np.uint32) << 16
        _add_tree(splits, masks, values, binned, entries, rows.start, scores)

    pool.map(add, blocks(len(scores), SHARD_ROWS))


class Grower:
    """Owns the binned rows of one rank, and the memory that every tree reuses."""

    def __init__(
        self, binned: Binned, bins: Bins, directions: Array, settings: Settings, pool: Pool, cluster: Cluster
    ) -> None:
        self._bins, self._settings, self._pool, self._cluster = bins, settings, pool, cluster
        count = binned.columns.shape[1]
        self._first_row, self._total_rows = place(count, cluster)
        if self._total_rows > (limit := GradientStats.rows_per_word(settings.num_grad_quant_bins, 64)):
            raise InputError(
                f"{self._total_rows:,} rows could overflow a histogram, which holds {limit:,}. "
                "Lower num_grad_quant_bins, or train on fewer rows."
            )
        size = shard_rows(count, pool.size)
        self.shards = blocks(count, size)
        self.traffic = Traffic()
        self._space = self._allocate(binned, directions[bins.columns], size)
        self._sampled_rows = [0] * len(self.shards)
        self._helpers = pool.size - 1 if count * len(bins.columns) >= 1 << 14 else 0

    def _allocate(self, binned: Binned, directions: Array, size: int) -> growth.Workspace:
        settings, threads, shards = self._settings, self._pool.size, len(self.shards)
        width, total, widest = len(directions), int(binned.offsets[-1]), int(np.diff(binned.offsets).max())
        leaves = max(2, min(settings.num_leaves, self._total_rows // max(settings.min_child_samples, 1)))
        if (needed := (leaves + 1) * total * 8) > MAX_HISTOGRAM_BYTES:
            raise InputError(
                f"The histograms of {leaves:,} leaves need {needed / 2**30:.0f} GiB, and the limit is "
                f"{MAX_HISTOGRAM_BYTES >> 30}. Lower num_leaves or max_bin, or drop features."
            )
        plan = np.zeros(1, growth.PLAN)
        plan["shard_rows"], plan["solo"] = size, self._cluster.size == 1
        plan["blocks"] = 1 if threads == 1 else min(width, 2 * threads)
        return growth.Workspace(
            table=group_rows(binned.columns, self._pool),
            binned=binned,
            categorical=self._bins.categorical,
            directions=directions,
            sampled=np.ones(width, np.bool_),
            entries=np.empty((2, binned.columns.shape[1]), np.uint32),
            spans=np.zeros((2, shards, leaves, 2), np.int64),
            middles=np.zeros((2, shards), np.int64),
            excess=np.empty((shards, 2, size), np.float32),
            histograms=np.empty((1, leaves + 1, total), np.int64),
            partial=np.empty((threads, total), np.int64),
            narrow=np.zeros((threads, GROUP_WIDTH * SLOTS), np.int32),
            scratch=np.empty((threads, max(SCRATCH, widest)), np.uint32),
            sums=np.empty((threads, 4, widest)),
            found=np.zeros((2, width), SPLIT),
            found_masks=np.zeros((2, total), np.uint8),
            leaves=np.zeros(leaves, growth.LEAF),
            leaf_masks=np.zeros((leaves, widest), np.uint8),
            nodes=np.zeros(leaves, growth.NODE),
            node_masks=np.zeros((leaves, widest), np.uint8),
            rules=np.zeros(1, RULES),
            plan=plan,
            tickets=np.zeros(64, np.int64),
        )

    def _each_shard(self, task: Callable[[int, slice], T]) -> list[T]:
        return self._pool.map(lambda shard: task(shard, self.shards[shard]), range(len(self.shards)))

    def grow(
        self, grad: Array, hess: Array, stats: GradientStats, constant: bool, iteration: int, number: int
    ) -> Tree:
        """The model's tree of this `number`, from (row) arrays. `constant` says all hessians are equal."""
        where = self._first_row, self._total_rows
        steps = choose_steps(grad, hess, stats, constant, where, self._settings, self._cluster)
        scales = steps.limits.scales(steps.bins, constant)
        if steps.outliers and len(self._space.histograms) == 1:
            self._space = self._space._replace(
                histograms=np.empty((3, *self._space.histograms.shape[1:]), np.int64)
            )
        sampled_rows, *excess = self._round(grad, hess, steps, scales, iteration, number).tolist()
        self._sample_columns(number)
        self._set_rules(*scales, constant)
        leaves = self._grow_structure(steps, sampled_rows)
        bounds = np.add(excess, self._total_rows * (steps.bins + 1)) * scales  # of any sum of magnitudes
        units = np.array([fixed_point_unit(bound, 1) for bound in bounds])
        return self._finish(self._sum_leaves(grad, hess, units, leaves), scales[0] ** 2 / scales[1])

    def sum_by_leaf(self, values: Array, largest: float) -> Array:
        """(leaf): sums over the last tree's sampled rows, of float32 `values` (row) within ±`largest`."""
        units = np.full(2, fixed_point_unit(largest, self._total_rows))
        return self._sum_leaves(values, values, units, int(self._space.plan[0]["leaves"]))[:, 0]

    def _sum_leaves(self, grad: Array, hess: Array, units: Array, leaves: int) -> Array:
        """(leaf, 2), over all ranks. The sums are taken in fixed point, where order does not matter."""
        space = self._space
        sums = np.zeros((len(self.shards), leaves, 2), np.int64)
        self._each_shard(
            lambda shard, rows: sum_leaves(
                space.entries[0, rows], space.spans[0, shard], grad[rows], hess[rows], units, sums[shard]
            )
        )
        return np.asarray(self._cluster.allreduce(sums.sum(axis=0)) / units)

    def sorted_rows(self) -> list[Shard]:
        """The sampled rows in each leaf of the tree just grown."""
        space = self._space
        return [
            (rows, space.entries[0, rows], space.spans[0, shard]) for shard, rows in enumerate(self.shards)
        ]

    def last_splits(self) -> tuple[Array, Array]:
        """The last tree: (node, the leaf it divides and its feature), and (node, bin) for going left."""
        nodes = self._space.nodes[: self._space.plan[0]["leaves"] - 1]
        return np.stack([nodes["leaf"], nodes["feature"]], axis=1), self._space.node_masks

    def add_last(self, values: Array, scores: Array) -> None:
        """Add the tree just grown, with these values. Rows left out of the sample must find their leaves."""
        space, (splits, masks) = self._space, self.last_splits()

        def add(shard: int, rows: slice) -> None:
            add_leaves(space.entries[0, rows], space.spans[0, shard], values, scores[rows])
            if (rest := space.entries[0, rows][self._sampled_rows[shard] :]).size:
                _add_tree(splits, masks, values, space.binned, rest, rows.start, scores)

        self._each_shard(add)

    def _round(
        self, grad: Array, hess: Array, steps: Steps, scales: tuple[float, float], iteration: int, number: int
    ) -> Array:
        """Fill the entries. Returns all ranks' sampled rows, and their outliers' two sums of excess."""
        settings, space = self._settings, self._space
        key, limits = (
            stream_key(settings.random_state, number),
            (steps.limits.max_abs_grad, steps.limits.max_hess),
        )
        share = settings.subsample if settings.subsample_freq else 1.0
        bag = stream_key(settings.random_state, _BAG_STREAM, iteration // max(settings.subsample_freq, 1))

        def fill(shard: int, rows: slice) -> list[int]:
            codes, first = np.empty(rows.stop - rows.start, np.uint16), self._first_row + rows.start
            g, h, (entries, outliers), excess = (
                grad[rows],
                hess[rows],
                space.entries[:, rows],
                space.excess[shard],
            )
            round_rows(g, h, scales, steps.bins, settings.stochastic_rounding, key, first, codes)
            count = self._sampled_rows[shard] = fill_entries(codes, bag, first, share, entries)
            listed = (
                list_outliers(entries[:count], g, h, limits, scales, outliers, excess)
                if steps.outliers
                else 0
            )
            space.spans[:, shard, 0] = (0, count), (0, listed)
            return [count, *np.abs(excess[:, :listed]).astype(np.int64).sum(axis=1)]

        return self._cluster.allreduce(np.array(self._each_shard(fill), np.int64).reshape(-1, 3).sum(axis=0))

    def _sample_columns(self, number: int) -> None:
        share, sampled = self._settings.colsample_bytree, self._space.sampled
        if share < 1:
            draws = np.random.PCG64(int(stream_key(self._settings.random_state, _COLUMN_STREAM, number)))
            order = np.argsort(draws.random_raw(sampled.size), kind="stable")
            sampled[:] = False
            sampled[order[: max(1, round(share * sampled.size))]] = True

    def _set_rules(self, grad_scale: float, hess_scale: float, constant: bool) -> None:
        settings, rules = self._settings, self._space.rules[0]
        rules["l1"] = settings.reg_alpha / grad_scale
        # A rounded hessian sum can fall short by chance, and the search would favour such children.
        rules["l2"] = settings.reg_lambda / hess_scale + (1e-9 if constant else 1.0)
        rules["cat_l2"], rules["rare"] = settings.cat_l2 / hess_scale, max(settings.cat_smooth, 1e-9)
        rules["cat_smooth"] = settings.cat_smooth / hess_scale + 1e-9
        rules["min_hess"] = min(max(settings.min_child_weight / hess_scale, 1.0), 2.0**40)
        rules["min_gain"] = settings.min_split_gain * hess_scale / grad_scale**2 + 1e-9
        rules["min_rows"] = max(settings.min_child_samples, 1)
        rules["min_group"] = settings.min_data_per_group
        rules["max_categories"], rules["max_onehot"] = settings.max_cat_threshold, settings.max_cat_to_onehot
        rules["max_depth"] = settings.max_depth if settings.max_depth > 0 else settings.num_leaves

    def _grow_structure(self, steps: Steps, rows: int) -> int:
        space, plan, root = self._space, self._space.plan[0], self._space.leaves[0]
        space.leaves[:1] = 0
        root["rows"], root["parent"], root["low"], root["high"] = rows, -1, -np.inf, np.inf
        plan["step"], plan["leaves"], plan["sibling"] = growth.START, 1, -1
        plan["leaf"] = plan["slot"] = plan["counting"] = 0
        plan["capacity"], plan["planes"] = GradientStats.rows_per_word(steps.bins), 3 if steps.outliers else 1
        space.tickets[:] = 0
        helpers = [
            self._pool.executor.submit(growth.run, space, thread + 1) for thread in range(self._helpers)
        ]
        try:
            if plan["solo"]:
                growth.run(space, 0)
            else:
                grow_over_ranks(space, self._cluster, self.traffic)
        finally:
            space.tickets[growth.DISMISSED] = 1
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        return int(plan["leaves"])

    def _finish(self, sums: Array, gain_scale: float) -> Tree:
        bins, space, (grad, hess) = self._bins, self._space, sums.T
        value = newton_steps(grad, hess, self._settings)
        if not (np.abs(value) < 1e38).all():
            raise InputError(
                "Training diverged: a leaf overflowed. Lower learning_rate, or scale the labels."
            )
        nodes = space.nodes[: len(sums) - 1]
        feature, categorical = nodes["feature"], bins.categorical[nodes["feature"]]
        threshold, sets = bins.edges[bins.offsets[feature] + np.where(categorical, 0, nodes["cut"])], []
        for node in np.flatnonzero(categorical):
            categories = bins.edges_of(feature[node])
            sets.append(bit_set(categories[space.node_masks[node, : len(categories)] == 1]))
        threshold[categorical] = np.arange(len(sets))
        return Tree(
            feature=bins.columns[feature],
            threshold=threshold,
            kind=np.where(categorical, CATEGORICAL, nodes["missing_left"] * MISSING_LEFT),
            left=nodes["left"].copy(),
            right=nodes["right"].copy(),
            gain=nodes["gain"] * gain_scale,
            value=value,
            weight=hess.copy(),
            count=space.leaves["rows"][: len(sums)].copy(),
            set_bounds=np.cumsum([0, *map(len, sets)]),
            set_words=np.concatenate([np.empty(0, np.uint32), *sets]),
            shrinkage=self._settings.learning_rate,
        )
