"""The best split of one feature, from its histogram. The rules and their names follow LightGBM's.

Everything is in units of the integer codes. A node's score is the fall in the loss that its value brings,
and a split's gain is its children's scores less its parent's.
"""

import numpy as np

from bitwright.boost.arrays import Array, Integer
from bitwright.boost.growing.workspace import Leaf, Rules, Split
from bitwright.boost.native import helper
from bitwright.boost.sorting import sort_descending
from bitwright.tensor.kernels.jit import inline

BinSums = tuple[Array, Array, Array]
"""One feature's gradients, hessians and tallies, each (bin) float64 with the missing values last.

A tally is a bin's exact count of rows, or else its hessian codes as an estimate.
"""
_Choice = tuple[float, int, int]
"""A score, and the begin and end of the run of sorted categories that goes left."""

_MAGNITUDE_BITS = (1 << 63) - 1


@inline
def _shrunk(grad: float, l1: float) -> float:
    return max(abs(grad) - l1, 0.0)


@helper
def value_and_score(grad: float, hess: float, leaf: Leaf, l1: float, l2: float) -> tuple[float, float]:
    """Return a node's value, within the bounds that monotone constraints put on `leaf`, and its score."""
    pull = np.copysign(_shrunk(grad, l1), -grad)
    value = min(max(pull / (hess + l2), leaf.low), leaf.high)
    return value, value * (2 * pull - (hess + l2) * value)


@helper
def _bounded_score(grad: float, hess: float, leaf: Leaf, l1: float, l2: float, direction: Integer) -> float:
    """Score a split from its left child's sums, or return -inf if it goes against `direction`."""
    left_value, left_score = value_and_score(grad, hess, leaf, l1, l2)
    right_value, right_score = value_and_score(leaf.grad - grad, leaf.hess - hess, leaf, l1, l2)
    if (right_value - left_value) * direction >= 0:
        return left_score + right_score
    return -np.inf


@inline
def _flip_if_negative(bits: np.int64) -> np.int64:
    """Turn a float's bits into an integer of the same order, or back."""
    return bits ^ ((bits >> 63) & _MAGNITUDE_BITS)


@helper
def _first_largest(scores: Array) -> int:
    """Do `argmax`. The floats are compared as integers, since only a maximum of integers vectorizes."""
    bits = scores.view(np.int64)
    largest = np.int64(-1 << 63)
    for index in range(bits.size):
        largest = max(largest, _flip_if_negative(bits[index]))
    largest_bits = _flip_if_negative(largest)
    first = scores.size
    for index in range(bits.size):
        candidate = index if bits[index] == largest_bits else bits.size
        first = min(first, candidate)
    return first


@inline
def _to_running_totals(sums: BinSums) -> None:
    """Replace each bin's sums by those of all bins up to it. The bin of missing values stays as it is."""
    grads, hessians, tallies = sums
    grad = hess = tally = 0.0
    for cut in range(grads.size - 1):
        grad += grads[cut]
        hess += hessians[cut]
        tally += tallies[cut]
        grads[cut] = grad
        hessians[cut] = hess
        tallies[cut] = tally


@inline
def _score_cuts(
    totals: BinSums, leaf: Leaf, rules: Rules, direction: int, missing_left: bool, scores: Array
) -> None:
    """Fill `scores` (cut) from running totals. A cut that leaves a child too small gets -inf."""
    grads, hessians, tallies = totals
    cuts = grads.size - 1
    missing_grad = missing_hess = missing_tally = 0.0
    if missing_left:
        missing_grad = grads[cuts]
        missing_hess = hessians[cuts]
        missing_tally = tallies[cuts]
    # The loop vectorizes only if it has no branch, and reads no record.
    l1 = rules.l1
    l2 = rules.l2
    min_hess = rules.min_hess
    leaf_grad = leaf.grad
    leaf_hess = leaf.hess
    min_tally = float(leaf.min_tally)
    max_tally = float(leaf.tally - leaf.min_tally)
    for cut in range(cuts):
        grad = grads[cut] + missing_grad
        hess = hessians[cut] + missing_hess
        tally = tallies[cut] + missing_tally
        left_pull = _shrunk(grad, l1)
        right_pull = _shrunk(leaf_grad - grad, l1)
        left_hess = hess + l2
        right_hess = leaf_hess - hess + l2
        # Each child's pull squared over its hessian, on a common denominator to spare a division.
        numerator = left_pull * left_pull * right_hess + right_pull * right_pull * left_hess
        score = numerator / (left_hess * right_hess)
        has_rows = (tally >= min_tally) & (tally <= max_tally)
        has_weight = (hess >= min_hess) & (leaf_hess - hess >= min_hess)
        scores[cut] = score if has_rows & has_weight else -np.inf

    if direction != 0 or leaf.low > -np.inf or leaf.high < np.inf:
        for cut in range(cuts):
            if scores[cut] > -np.inf:
                grad = grads[cut] + missing_grad
                hess = hessians[cut] + missing_hess
                scores[cut] = _bounded_score(grad, hess, leaf, l1, l2, direction)


@helper
def split_numbers(
    sums: BinSums, leaf: Leaf, rules: Rules, direction: int, split: Split, scores: Array
) -> None:
    """Try each cut of a feature of numbers, with the missing values on either side.

    Args:
        sums: The feature's bins in this leaf. They are overwritten with running totals.
        leaf: The leaf to split.
        rules: The settings.
        direction: The feature's monotone constraint.
        split: Receives the best split.
        scores: (bin) working memory.
    """
    grads, hessians, tallies = sums
    cuts = grads.size - 1
    _, leaf_score = value_and_score(leaf.grad, leaf.hess, leaf, rules.l1, rules.l2)
    score_to_beat = leaf_score + rules.min_gain
    best_score = score_to_beat
    _to_running_totals(sums)
    any_missing = grads[cuts] != 0 or hessians[cuts] != 0 or tallies[cuts] != 0
    for attempt in range(2 if any_missing else 1):
        missing_left = attempt == 1
        _score_cuts(sums, leaf, rules, direction, missing_left, scores)
        cut = _first_largest(scores[:cuts])
        if scores[cut] > best_score:
            best_score = scores[cut]
            split.cut = cut
            if any_missing:
                split.missing_left = missing_left
            else:  # any that come later go with the larger child
                split.missing_left = 2 * tallies[cut] > leaf.tally
    split.gain = best_score - leaf_score if best_score > score_to_beat else 0.0


@helper
def _leaves_a_small_child(hess: float, tally: float, leaf: Leaf, rules: Rules) -> bool:
    return min(hess, leaf.hess - hess) < rules.min_hess or min(tally, leaf.tally - tally) < leaf.min_tally


@inline
def _rows_per_tally(leaf: Leaf) -> float:
    return leaf.rows / max(leaf.tally, 1)


@inline
def _best_single_category(sums: BinSums, leaf: Leaf, rules: Rules, order: Array, best: _Choice) -> _Choice:
    """Try each category of `order` alone against the rest. Returns `best` if none scores higher."""
    grads, hessians, tallies = sums
    for place in range(order.size):
        category = order[place]
        if _leaves_a_small_child(hessians[category], tallies[category], leaf, rules):
            continue
        score = _bounded_score(grads[category], hessians[category], leaf, rules.l1, rules.l2, np.int64(0))
        if score > best[0]:
            best = (score, place, place + 1)
    return best


@inline
def _best_run_of_categories(sums: BinSums, leaf: Leaf, rules: Rules, order: Array, best: _Choice) -> _Choice:
    """Try ever longer runs from each end of `order`. Returns `best` if none scores higher."""
    grads, hessians, tallies = sums
    l2 = rules.l2 + rules.cat_l2
    min_group = rules.min_group / _rows_per_tally(leaf)
    longest = min(rules.max_categories, (order.size + 1) // 2)
    for backwards in (False, True):
        grad = hess = tally = 0.0
        group = 0.0  # the tally that has been added since the last try
        for length in range(1, longest + 1):
            category = order[order.size - length] if backwards else order[length - 1]
            grad += grads[category]
            hess += hessians[category]
            tally += tallies[category]
            group += tallies[category]
            if _leaves_a_small_child(hess, tally, leaf, rules) or min(group, leaf.tally - tally) < min_group:
                continue
            group = 0.0
            score = _bounded_score(grad, hess, leaf, rules.l1, l2, np.int64(0))
            if score > best[0]:
                begin = order.size - length if backwards else 0
                best = (score, begin, begin + length)
    return best


@helper
def split_categories(
    sums: BinSums, leaf: Leaf, rules: Rules, split: Split, mask: Array, order: Array, keys: Array
) -> None:
    """Try each category alone if there are few. Otherwise sort by mean gradient, and try runs from each end.

    Missing values go right, and so do categories that are too rare for their mean to be trusted.

    Args:
        sums: The feature's bins in this leaf.
        leaf: The leaf to split.
        rules: The settings.
        split: Receives the best split's gain.
        mask: (bin) receives 1 for the bins that go left, and 0 for the others.
        order: (bin) working memory, of integers.
        keys: (bin) working memory, of floats.
    """
    grads, hessians, tallies = sums
    categories = mask.size - 1
    are_few = categories <= rules.max_onehot
    rows_per_tally = _rows_per_tally(leaf)
    used = 0
    for category in range(categories):
        if are_few or tallies[category] * rows_per_tally >= rules.min_category_rows:
            keys[category] = grads[category] / (hessians[category] + rules.cat_smooth)
            order[used] = category
            used += 1
    ranked = order[:used]
    sort_descending(ranked, keys)

    _, leaf_score = value_and_score(leaf.grad, leaf.hess, leaf, rules.l1, rules.l2)
    score_to_beat = leaf_score + rules.min_gain
    no_split = (score_to_beat, 0, 0)
    if are_few:
        score, begin, end = _best_single_category(sums, leaf, rules, ranked, no_split)
    else:
        score, begin, end = _best_run_of_categories(sums, leaf, rules, ranked, no_split)
    for category in range(mask.size):
        mask[category] = 0
    for place in range(begin, end):
        mask[ranked[place]] = 1
    split.gain = score - leaf_score if score > score_to_beat else 0.0
