"""One tree from gradients: round them, grow on the codes, and renew the leaves from the unrounded values."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from bitwright.boost import growth
from bitwright.boost.binning import Bins, group_rows
from bitwright.boost.dataset import blocks, fixed_point_unit, place
from bitwright.boost.gradients import MAX_BINS, GradientStats, round_rows, stream_key
from bitwright.boost.native import GROUP_WIDTH, SLOTS, Array
from bitwright.boost.rows import SHARD_ROWS, add_leaves, fill_entries, route, sum_leaves
from bitwright.boost.settings import Settings
from bitwright.boost.splitting import RULES, SPLIT
from bitwright.boost.trees import CATEGORICAL, MISSING_LEFT, Tree, bit_set
from bitwright.cluster import Cluster
from bitwright.errors import InputError
from bitwright.threads import Pool

T = TypeVar("T")
MAX_HISTOGRAM_BYTES = 1 << 34  # set by hand, to refuse a run before it exhausts memory
_BAG_STREAM, _COLUMN_STREAM = -2, -3
# Chosen by hand: the rows that judge a typical gradient, and the most for which the finest steps cost little.
_PROBE_ROWS, _FEW_ROWS = 4096, 1 << 15
_TINY = float(np.finfo(np.float32).tiny) * MAX_BINS


@dataclass
class Traffic:
    """What one rank has offered to sums over ranks while growing trees."""

    histograms: int = 0
    bins: int = 0
    histogram_bytes: int = 0
    counts: int = 0


def shard_rows(count: int, threads: int) -> int:
    """The rows in a shard, such that every thread gets as many shards."""
    shards = -(-count // SHARD_ROWS)
    if count >= 2048 * threads:  # chosen by hand: fewer rows do not repay a thread
        shards = -(-shards // threads) * threads
    return max(1, -(-count // max(shards, 1)))


def add_tree(
    splits: Array, masks: Array, values: Array, columns: Array, entries: Array, start: int, scores: Array
) -> None:
    """Add a tree to the scores of some entries of the shard that begins at row `start`."""
    spans = np.empty((len(values), 2), np.int64)
    route(entries, columns, start, splits, masks, spans, np.empty_like(entries))
    add_leaves(entries, spans, values, scores[start:])


def replay(tree: Tree, bins: Bins, columns: Array, scores: Array, pool: Pool) -> None:
    """Add a finished tree to the `scores` (row) of binned `columns` (feature, row)."""
    edges = bins.edges[tree.feature]
    masks = (edges <= tree.threshold[:, None]).astype(np.uint8)
    for node in np.flatnonzero(tree.kind & CATEGORICAL):
        masks[node] = np.isin(edges[node], tree.categories(int(node)))
    masks[np.arange(len(masks)), bins.sizes[tree.feature]] = tree.kind == MISSING_LEFT
    divided = tree.left.copy()  # a node divides the leaf that is now its leftmost
    while (inner := divided >= 0).any():
        divided[inner] = divided[divided[inner]]
    splits = np.stack([~divided, tree.feature], axis=1)

    def add(rows: slice) -> None:
        entries = np.arange(rows.stop - rows.start, dtype=np.uint32) << 16
        add_tree(splits, masks, tree.value, columns, entries, rows.start, scores)

    pool.map(add, blocks(len(scores), SHARD_ROWS))


class Grower:
    """Owns the binned rows of one rank, and the memory that every tree reuses."""

    def __init__(self, columns: Array, bins: Bins, settings: Settings, pool: Pool, cluster: Cluster) -> None:
        self._bins, self._settings, self._pool, self._cluster = bins, settings, pool, cluster
        width, count = columns.shape
        self._first_row, self._total_rows = place(count, cluster)
        if self._total_rows > (limit := GradientStats.rows_per_word(settings.num_grad_quant_bins, 64)):
            raise InputError(
                f"{self._total_rows:,} rows could overflow a histogram, which holds {limit:,}. "
                "Lower num_grad_quant_bins, or train on fewer rows."
            )
        size = shard_rows(count, pool.size)
        self.shards = blocks(count, size)
        self.traffic = Traffic()
        self._space = self._allocate(columns, size)
        self._sampled_rows = [0] * len(self.shards)
        self._helpers = pool.size - 1 if count * width >= 1 << 14 else 0

    def _allocate(self, columns: Array, size: int) -> growth.Workspace:
        settings, threads, (width, count) = self._settings, self._pool.size, columns.shape
        offsets = np.concatenate([[0], np.cumsum(self._bins.sizes + 1)])
        leaves = max(2, min(settings.num_leaves, self._total_rows // max(settings.min_child_samples, 1)))
        if (needed := (leaves + 1) * int(offsets[-1]) * 8) > MAX_HISTOGRAM_BYTES:
            raise InputError(
                f"The histograms of {leaves:,} leaves need {needed / 2**30:.0f} GiB, and the limit is "
                f"{MAX_HISTOGRAM_BYTES >> 30}. Lower num_leaves or max_bin, or drop features."
            )
        plan = np.zeros(1, growth.PLAN)
        plan["shard_rows"], plan["solo"] = size, self._cluster.size == 1
        plan["blocks"] = 1 if threads == 1 else min(width, 2 * threads)
        return growth.Workspace(
            table=group_rows(columns, self._pool),
            columns=columns,
            offsets=offsets,
            categorical=self._bins.categorical,
            sampled=np.ones(width, np.bool_),
            entries=np.empty(count, np.uint32),
            spans=np.zeros((len(self.shards), leaves, 2), np.int64),
            middles=np.zeros(len(self.shards), np.int64),
            histograms=np.empty((leaves + 1, offsets[-1]), np.int64),
            partial=np.empty((threads, offsets[-1]), np.int64),
            narrow=np.zeros((threads, GROUP_WIDTH * SLOTS), np.int32),
            scratch=np.empty((threads, max(size, SLOTS)), np.uint32),
            keys=np.empty((threads, SLOTS)),
            found=np.zeros((2, width), SPLIT),
            found_masks=np.zeros((2, width, SLOTS), np.uint8),
            leaves=np.zeros(leaves, growth.LEAF),
            leaf_masks=np.zeros((leaves, SLOTS), np.uint8),
            nodes=np.zeros(leaves, growth.NODE),
            node_masks=np.zeros((leaves, SLOTS), np.uint8),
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
        stats = stats.merge(GradientStats(_TINY, _TINY))  # scales are float32
        bins = self._choose_bins(grad, hess, stats, constant)
        scales = stats.scales(bins, constant)
        self._round(grad, hess, scales, bins, iteration, number)
        self._sample_columns(number)
        self._set_rules(*scales, constant)
        leaves = self._grow_structure(bins)
        units = np.array(
            [fixed_point_unit(top, self._total_rows) for top in (stats.max_abs_grad, stats.max_hess)]
        )
        sums, space = np.zeros((len(self.shards), leaves, 2), np.int64), self._space
        self._each_shard(
            lambda shard, rows: sum_leaves(
                space.entries[rows], space.spans[shard], grad[rows], hess[rows], units, sums[shard]
            )
        )
        return self._finish(self._cluster.allreduce(sums.sum(axis=0)) / units, scales[0] ** 2 / scales[1])

    def add_last(self, values: Array, scores: Array) -> None:
        """Add the tree just grown, with these values. Rows left out of the sample must find their leaves."""
        space, nodes = self._space, self._space.nodes[: len(values) - 1]
        splits = np.stack([nodes["leaf"], nodes["feature"]], axis=1)

        def add(shard: int, rows: slice) -> None:
            add_leaves(space.entries[rows], space.spans[shard], values, scores[rows])
            if (rest := space.entries[rows][self._sampled_rows[shard] :]).size:
                add_tree(splits, space.node_masks, values, space.columns, rest, rows.start, scores)

        self._each_shard(add)

    def _choose_bins(self, grad: Array, hess: Array, stats: GradientStats, constant: bool) -> int:
        """Double the bins while a step is far above the typical value, since noise would then rule."""
        bins = self._settings.num_grad_quant_bins
        if not self._settings.adaptive_quant_bins:
            return bins
        if self._total_rows <= _FEW_ROWS:  # noise has no rows to average out over
            return MAX_BINS
        stride = self._total_rows // _PROBE_ROWS | 1
        probe = slice(-self._first_row % stride, None, stride)
        pairs = (grad, stats.max_abs_grad), (hess, stats.max_hess)
        shares = (np.abs(values[probe]).astype(np.float64) / top for values, top in pairs)
        sums = self._cluster.allreduce(np.array([(share * 2**32).astype(np.int64).sum() for share in shares]))
        mean_grad, mean_hess = sums / 2**32 / -(-self._total_rows // stride)
        while bins < MAX_BINS and (bins * mean_grad < 1 or (bins * mean_hess < 1 and not constant)):
            if self._total_rows > GradientStats.rows_per_word(finer := min(2 * bins, MAX_BINS), 64):
                logging.getLogger(__name__).info("Keeping %d gradient steps: more could overflow.", bins)
                break
            bins = finer
        return bins

    def _round(
        self, grad: Array, hess: Array, scales: tuple[float, float], bins: int, iteration: int, number: int
    ) -> None:
        settings, space = self._settings, self._space
        key = stream_key(settings.random_state, number)
        share = settings.subsample if settings.subsample_freq else 1.0
        bag = stream_key(settings.random_state, _BAG_STREAM, iteration // max(settings.subsample_freq, 1))

        def fill(shard: int, rows: slice) -> int:
            codes, first = np.empty(rows.stop - rows.start, np.uint16), self._first_row + rows.start
            round_rows(grad[rows], hess[rows], scales, bins, settings.stochastic_rounding, key, first, codes)
            return fill_entries(codes, bag, first, share, space.entries[rows])

        self._sampled_rows = self._each_shard(fill)
        space.spans[:, 0, 0], space.spans[:, 0, 1] = 0, self._sampled_rows

    def _sample_columns(self, number: int) -> None:
        share, sampled = self._settings.colsample_bytree, self._space.sampled
        if share < 1:
            usable = np.flatnonzero(self._bins.sizes > 0)
            draws = np.random.PCG64(int(stream_key(self._settings.random_state, _COLUMN_STREAM, number)))
            order = np.argsort(draws.random_raw(usable.size), kind="stable")
            sampled[:] = False
            sampled[usable[order[: max(1, round(share * usable.size))]]] = True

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

    def _grow_structure(self, bins: int) -> int:
        space, plan, root = self._space, self._space.plan[0], self._space.leaves[0]
        root["rows"] = self._cluster.allreduce(np.array([sum(self._sampled_rows)]))[0]
        root["depth"], root["slot"], root["parent"] = 0, 0, -1
        plan["step"], plan["leaves"], plan["sibling"] = growth.START, 1, -1
        plan["leaf"] = plan["slot"] = plan["counting"] = 0
        plan["capacity"] = GradientStats.rows_per_word(bins)
        space.tickets[:] = 0
        helpers = [
            self._pool.executor.submit(growth.run, space, thread + 1) for thread in range(self._helpers)
        ]
        try:
            growth.run(space, 0)
            while plan["step"] != growth.FINISHED:
                self._sum_over_ranks()
                growth.run(space, 0)
        finally:
            space.tickets[growth.DISMISSED] = 1
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        return int(plan["leaves"])

    def _sum_over_ranks(self) -> None:
        space, plan = self._space, self._space.plan[0]
        if plan["step"] == growth.SUM_COUNT:
            plan["left_rows"] = self._cluster.allreduce(np.array([plan["left_rows"]]))[0]
            self.traffic.counts += 1
            return
        histogram = space.histograms[plan["slot"]]
        wanted: slice | Array = slice(None)
        if not space.sampled.all():  # the first feature gives the root its total
            wanted = np.repeat(space.sampled | (np.arange(space.sampled.size) == 0), np.diff(space.offsets))
        words = histogram[wanted]
        if not plan["counting"] and space.leaves[plan["leaf"]]["rows"] <= plan["capacity"]:
            sent = ((words >> 16) + (words & 0xFFFF)).astype(np.int32)
            words = self._cluster.allreduce(sent).astype(np.int64)
            histogram[wanted] = (words >> 16 << 32) + (words & 0xFFFF)
        else:
            sent = words.astype(np.int32) if plan["counting"] else words
            histogram[wanted] = self._cluster.allreduce(sent)
        self.traffic.histograms += 1
        self.traffic.bins += 0 if plan["counting"] else sent.size
        self.traffic.histogram_bytes += sent.nbytes

    def _finish(self, sums: Array, gain_scale: float) -> Tree:
        settings, space, (grad, hess) = self._settings, self._space, sums.T
        shrunk = np.sign(grad) * np.maximum(np.abs(grad) - settings.reg_alpha, 0)
        floor = max(settings.min_child_weight, math.ulp(1.0))
        value = 0.0 - settings.learning_rate * shrunk / (np.maximum(hess, floor) + settings.reg_lambda)
        if not (np.abs(value) < 1e38).all():
            raise InputError(
                "Training diverged: a leaf overflowed. Lower learning_rate, or scale the labels."
            )
        nodes = space.nodes[: len(sums) - 1]
        feature, categorical = nodes["feature"].copy(), self._bins.categorical[nodes["feature"]]
        threshold = self._bins.edges[feature, nodes["cut"]]
        sets = [
            bit_set(self._bins.edges[feature[node]][space.node_masks[node] == 1])
            for node in np.flatnonzero(categorical)
        ]
        threshold[categorical] = np.arange(len(sets))
        return Tree(
            feature=feature,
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
        )
