"""Discounted cumulative gain (DCG), and LambdaRank's gradients for it (Burges 2010)."""

import math

import numpy as np

from bitwright.boost.arrays import Array, blocks, ceil_divide
from bitwright.boost.native import helper, kernel
from bitwright.boost.objectives.elementary import exp32, log2
from bitwright.boost.sorting import sort_descending

_ONE = np.float32(1)
# Is added to the gap between two scores before it divides a pair's weight. As in LightGBM.
_GAP_SMOOTHING = 0.01
# The parts into which the queries are divided for each thread, since their sizes differ. Set by hand.
_PARTS_PER_THREAD = 4


def _discounts(count: int) -> Array:
    """Return (rank): the weight of each of the first `count` ranks."""
    return np.array([1 / math.log2(rank + 2) for rank in range(count)])


@kernel
def _fill_dcg(keys: Array, grades: Array, starts: Array, discounts: Array, order: Array, dcg: Array) -> None:
    for query in range(dcg.size):
        begin = starts[query]
        end = starts[query + 1]
        ranked = order[begin:end]
        for row in range(ranked.size):
            ranked[row] = row
        sort_descending(ranked, keys[begin:end])
        total = 0.0
        for rank in range(min(ranked.size, discounts.size)):
            gain = (1 << int(grades[begin + ranked[rank]])) - 1
            total += gain * discounts[rank]
        dcg[query] = total


def query_dcg(keys: Array, grades: Array, query_starts: Array, depth: int) -> Array:
    """Compute each query's DCG.

    Args:
        keys: (row) rank the rows, from the highest down. The grades as keys give the ideal DCG.
        grades: (row) the relevance of each row.
        query_starts: (query + 1) where each query's rows start.
        depth: How many ranks count.

    Returns:
        (query) float64.
    """
    dcg = np.empty(len(query_starts) - 1)
    order = np.empty(len(keys), np.uint32)
    _fill_dcg(keys, grades, query_starts, _discounts(min(depth, len(keys))), order, dcg)
    return dcg


@helper
def _add_pairs(
    scores: Array,
    grades: Array,
    ranked: Array,
    ideal_dcg: float,
    discounts: Array,
    depth: int,
    grad: Array,
    hess: Array,
) -> float:
    """Add the pull of each pair of one query's rows that differ in grade. Returns the total pull."""
    scores_differ = scores[ranked[0]] != scores[ranked[-1]]
    total = 0.0
    for first in range(min(depth, scores.size)):
        for second in range(first + 1, scores.size):
            better = ranked[first]
            worse = ranked[second]
            if grades[better] == grades[worse]:
                continue
            if grades[better] < grades[worse]:
                better, worse = worse, better
            gap = scores[better] - scores[worse]
            gap_divisor = _GAP_SMOOTHING + abs(gap) if scores_differ else 1.0
            # What NDCG would change by if the two rows swapped places.
            change = ((1 << int(grades[better])) - (1 << int(grades[worse]))) / ideal_dcg
            change *= (discounts[first] - discounts[second]) / gap_divisor
            wrong_probability = _ONE / (_ONE + exp32(np.float32(gap)))
            pull = wrong_probability * change
            curvature = pull * (1 - wrong_probability)
            grad[better] -= pull
            grad[worse] += pull
            hess[better] += curvature
            hess[worse] += curvature
            total += 2 * pull
    return total


@kernel
def _fill_lambdas(
    scores: Array,
    grades: Array,
    starts: Array,
    ideal_dcg: Array,
    discounts: Array,
    depth: int,
    order: Array,
    grad: Array,
    hess: Array,
) -> None:
    for query in range(ideal_dcg.size):
        rows = slice(starts[query], starts[query + 1])
        query_grad = grad[rows]
        query_hess = hess[rows]
        for row in range(query_grad.size):
            query_grad[row] = 0
            query_hess[row] = 0
        if ideal_dcg[query] == 0:
            continue
        ranked = order[rows]
        sort_descending(ranked, scores[rows])
        total = _add_pairs(
            scores[rows], grades[rows], ranked, ideal_dcg[query], discounts, depth, query_grad, query_hess
        )
        if total > 0:
            factor = log2(1 + total) / total
            for row in range(query_grad.size):
                query_grad[row] *= factor
                query_hess[row] *= factor


class LambdaRank:
    """LambdaRank for NDCG on one rank's queries, with each query normalized as in LightGBM.

    Args:
        grades: (row) the relevance of each row.
        query_starts: (query + 1) where each query's rows start.
        depth: A pair counts only if one of its rows is within this many ranks of the top.
        threads: How many threads will share the work.

    Attributes:
        parts: The rows of each part of the work, which holds whole queries.
    """

    def __init__(self, grades: Array, query_starts: Array, depth: int, threads: int) -> None:
        self._grades = grades
        self._starts = query_starts
        self._depth = depth
        self._ideal_dcg = query_dcg(grades, grades, query_starts, depth)
        sizes = np.diff(query_starts)
        self._discounts = _discounts(int(sizes.max(initial=0)))
        # Each query's ranking is kept between rounds, since sorting is fast when little has changed.
        places_in_query = np.arange(len(grades)) - np.repeat(query_starts[:-1], sizes)
        self._order = places_in_query.astype(np.uint32)
        queries_per_part = max(1, ceil_divide(len(sizes), _PARTS_PER_THREAD * threads))
        self._queries = blocks(len(sizes), queries_per_part)
        self.parts = [slice(query_starts[part.start], query_starts[part.stop]) for part in self._queries]

    def fill(self, part: int, scores: Array, grad: Array, hess: Array) -> None:
        """Write one part's rows of `grad` and `hess`, at `scores`. All three are (row), for all rows."""
        queries = self._queries[part]
        starts = self._starts[queries.start :]
        ideal_dcg = self._ideal_dcg[queries]
        _fill_lambdas(
            scores, self._grades, starts, ideal_dcg, self._discounts, self._depth, self._order, grad, hess
        )
