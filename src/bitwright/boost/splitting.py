"""The best split of one feature, from its histogram. The rules and their names follow LightGBM's.

Everything is in units of the integer codes. `sums` is three arrays (bin), with the missing values last:
gradients, hessians and tallies. A tally is a bin's exact count, or else its hessian codes as an estimate.
"""

from typing import Any

import numpy as np

from bitwright.boost.native import Array, helper, record, sort_descending
from bitwright.tensor.kernels.jit import inline

RULES = record(
    "min_rows min_group max_categories max_onehot max_depth", "l1 l2 cat_l2 cat_smooth rare min_hess min_gain"
)
SPLIT = record("cut missing_left", "gain")
_MAGNITUDE = (1 << 63) - 1


@inline
def _shrunk(grad: Any, l1: Any) -> Any:
    return max(abs(grad) - l1, 0.0)


@helper
def output(grad: float, hess: float, leaf: Any, l1: float, l2: float) -> Any:
    """A node's value within the bounds that monotone constraints put on `leaf`, and the node's score."""
    pull = np.copysign(_shrunk(grad, l1), -grad)
    value = min(max(pull / (hess + l2), leaf.low), leaf.high)
    return value, value * (2 * pull - (hess + l2) * value)


@helper
def _bounded_score(grad: float, hess: float, leaf: Any, l1: float, l2: float, direction: Any) -> Any:
    left, first = output(grad, hess, leaf, l1, l2)
    right, second = output(leaf.grad - grad, leaf.hess - hess, leaf, l1, l2)
    return first + second if (right - left) * direction >= 0 else -np.inf


@helper
def _first_largest(scores: Array) -> int:
    """Floats are compared as integers of the same order, since only a maximum of integers vectorizes."""
    bits, top, first = scores.view(np.int64), np.int64(-1 << 63), scores.size
    for index in range(bits.size):
        top = max(top, bits[index] ^ (bits[index] >> 63 & _MAGNITUDE))
    top ^= top >> 63 & _MAGNITUDE
    for index in range(bits.size):
        first = min(first, index if bits[index] == top else bits.size)
    return first


@helper
def split_numbers(sums: Any, leaf: Any, rules: Any, direction: int, split: Any, scores: Array) -> None:
    """Try each cut, with the missing values on either side. `direction` is the feature's constraint.

    It overwrites `sums` with running totals. Every cut is then scored with no branch, a vector at a time.
    """
    grads, hessians, tallies = sums
    size, l1, l2, all_grad, all_hess = grads.size - 1, rules.l1, rules.l2, leaf.grad, leaf.hess
    least, most = float(leaf.least), float(leaf.tally - leaf.least)
    low, bounded = rules.min_hess, direction != 0 or leaf.low > -np.inf or leaf.high < np.inf
    whole = output(all_grad, all_hess, leaf, l1, l2)[1]
    best = floor = whole + rules.min_gain
    grad = hess = tally = 0.0
    for cut in range(size):
        grad, hess, tally = grad + grads[cut], hess + hessians[cut], tally + tallies[cut]
        grads[cut], hessians[cut], tallies[cut] = grad, hess, tally
    any_missing = grads[size] != 0 or hessians[size] != 0 or tallies[size] != 0
    for missing_left in range(1 + any_missing):
        more_grad, more_hess = grads[size] * missing_left, hessians[size] * missing_left
        more = tallies[size] * missing_left
        for cut in range(size):
            grad, hess, tally = grads[cut] + more_grad, hessians[cut] + more_hess, tallies[cut] + more
            a, b, c, d = _shrunk(grad, l1), hess + l2, _shrunk(all_grad - grad, l1), all_hess - hess + l2
            allowed = (tally >= least) & (tally <= most) & (hess >= low) & (all_hess - hess >= low)
            score = (a * a * d + c * c * b) / (b * d)
            scores[cut] = score if allowed else -np.inf
        for cut in range(size if bounded else 0):
            if scores[cut] > -np.inf:
                grad, hess = grads[cut] + more_grad, hessians[cut] + more_hess
                scores[cut] = _bounded_score(grad, hess, leaf, l1, l2, direction)
        chosen = _first_largest(scores[:size])
        if scores[chosen] > best:
            best, split.cut = scores[chosen], chosen
            split.missing_left = missing_left if any_missing else 2 * tallies[chosen] > leaf.tally
    split.gain = best - whole if best > floor else 0.0


@helper
def split_categories(
    sums: Any, leaf: Any, rules: Any, split: Any, mask: Array, order: Array, keys: Array
) -> None:
    """Try each category alone if there are few. Otherwise sort by mean gradient and try each end's prefixes.

    Missing values, and categories too rare to judge, go right. `mask` marks the bins that go left.
    """
    grads, hessians, tallies = sums
    size, rows_per_tally = mask.size - 1, leaf.rows / max(leaf.tally, 1)
    alone = size <= rules.max_onehot
    used = 0
    for category in range(size):
        if alone or tallies[category] * rows_per_tally >= rules.rare:
            keys[category] = grads[category] / (hessians[category] + rules.cat_smooth)
            order[used] = category
            used += 1
    sort_descending(order[:used], keys)
    l2 = rules.l2 if alone else rules.l2 + rules.cat_l2
    min_group = 0.0 if alone else rules.min_group / rows_per_tally
    whole = output(leaf.grad, leaf.hess, leaf, rules.l1, rules.l2)[1]
    best = floor = whole + rules.min_gain
    first = last = 0
    for backwards in range(1 if alone else 2):
        grad = hess = tally = group = 0.0
        for step in range(used if alone else min(rules.max_categories, (used + 1) // 2)):
            place = used - 1 - step if backwards else step
            if alone:
                grad = hess = tally = 0.0
            at = order[place]
            grad, hess, tally, group = (
                grad + grads[at],
                hess + hessians[at],
                tally + tallies[at],
                group + tallies[at],
            )
            light = min(hess, leaf.hess - hess) < rules.min_hess
            smaller, apart = min(tally, leaf.tally - tally), min(group, leaf.tally - tally)
            if light or smaller < leaf.least or apart < min_group:
                continue
            group = 0.0
            score = _bounded_score(grad, hess, leaf, rules.l1, l2, np.int64(0))
            if score > best:
                best = score
                first, last = (place, place + 1) if alone else (place, used) if backwards else (0, place + 1)
    for category in range(mask.size):
        mask[category] = 0
    for place in range(first, last):
        mask[order[place]] = 1
    split.gain = best - whole if best > floor else 0.0
