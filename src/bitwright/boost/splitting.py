"""The best split of one feature, from its histogram. The rules and their names follow LightGBM's.

Everything is in units of the integer codes. A split is a packed sum of the bins that go left.
`sums` and `tallies` are (bin), with the missing values last.
`tallies` gives each bin's size in its low half: its exact count, or else its hessian as an estimate.
"""

from typing import Any

import numpy as np

from bitwright.boost.histograms import LOW
from bitwright.boost.native import Array, helper, record, sort_descending
from bitwright.tensor.kernels.jit import inline

RULES = record(
    "min_rows min_group max_categories max_onehot max_depth", "l1 l2 cat_l2 cat_smooth rare min_hess min_gain"
)
SPLIT = record("cut missing_left left", "gain")


@inline
def _terms(word: Any, l1: Any, l2: Any) -> Any:
    """The numerator and denominator of a node's score."""
    shrunk = max(abs(np.float64(word >> 32)) - l1, 0.0)
    return shrunk * shrunk, np.float64(word & LOW) + l2


@inline
def _score(left: Any, total: Any, l1: Any, l2: Any) -> Any:
    (a, b), (c, d) = _terms(left, l1, l2), _terms(total - left, l1, l2)
    return (a * d + c * b) / (b * d)


@helper
def split_numbers(sums: Array, tallies: Array, leaf: Any, rules: Any, split: Any) -> None:
    """Try each cut, with the missing values on either side."""
    total, size, l1, l2 = leaf.total, sums.size - 1, rules.l1, rules.l2
    least, most = leaf.least, leaf.tally - leaf.least
    low = np.int64(np.ceil(rules.min_hess))
    high = (total & LOW) - low
    top, bottom = _terms(total, l1, l2)
    best = floor = top / bottom + rules.min_gain
    any_missing = sums[size] != 0 or tallies[size] != 0
    for missing_left in range(1 + any_missing):
        left, tally = sums[size] * missing_left, (tallies[size] & LOW) * missing_left
        for cut in range(size):
            left += sums[cut]
            tally += tallies[cut] & LOW
            if tally > most or (left & LOW) > high:
                break
            if tally >= least and (left & LOW) >= low:
                score = _score(left, total, l1, l2)
                if score > best:
                    best, split.cut, split.left = score, cut, left
                    split.missing_left = missing_left if any_missing else 2 * tally > leaf.tally
    split.gain = best - top / bottom if best > floor else 0.0


@helper
def split_categories(
    sums: Array, tallies: Array, leaf: Any, rules: Any, split: Any, mask: Array, order: Array, keys: Array
) -> None:
    """Try each category alone if there are few. Otherwise sort by mean gradient and try each end's prefixes.

    Missing values, and categories too rare to judge, go right. `mask` marks the bins that go left.
    """
    total, size, rows_per_tally = leaf.total, sums.size - 1, leaf.rows / max(leaf.tally, 1)
    alone = size <= rules.max_onehot
    used = 0
    for category in range(size):
        if alone or (tallies[category] & LOW) * rows_per_tally >= rules.rare:
            keys[category] = (sums[category] >> 32) / ((sums[category] & LOW) + rules.cat_smooth)
            order[used] = category
            used += 1
    sort_descending(order[:used], keys)
    l2 = rules.l2 if alone else rules.l2 + rules.cat_l2
    min_group = 0.0 if alone else rules.min_group / rows_per_tally
    top, bottom = _terms(total, rules.l1, rules.l2)
    best = floor = top / bottom + rules.min_gain
    first = last = 0
    for backwards in range(1 if alone else 2):
        left = tally = group = 0
        for step in range(used if alone else min(rules.max_categories, (used + 1) // 2)):
            place = used - 1 - step if backwards else step
            if alone:
                left = tally = 0
            left += sums[order[place]]
            tally += tallies[order[place]] & LOW
            group += tallies[order[place]] & LOW
            light = min(left & LOW, (total - left) & LOW) < rules.min_hess
            smaller, apart = min(tally, leaf.tally - tally), min(group, leaf.tally - tally)
            if light or smaller < leaf.least or apart < min_group:
                continue
            group = 0
            score = _score(left, total, rules.l1, l2)
            if score > best:
                best, split.left = score, left
                first, last = (place, place + 1) if alone else (place, used) if backwards else (0, place + 1)
    for category in range(mask.size):
        mask[category] = 0
    for place in range(first, last):
        mask[order[place]] = 1
    split.gain = best - top / bottom if best > floor else 0.0
