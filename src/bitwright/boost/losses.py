"""Kernels for each objective's gradients and hessians.

Scores are float64, and gradients float32. The kernels use plain arithmetic in a fixed order, and their own
`exp`: a library's may differ in the last bit between processors, or between a vector loop and its remainder,
and the model would then differ too.
Arrays are (row), except that softmax's `scores`, `grad` and `hess` are (class, row).
"""

from typing import Any

import numpy as np

from bitwright.boost.native import Array, double_from_bits, float_from_bits, helper, kernel, sort_descending
from bitwright.tensor.kernels.jit import inline

_ONE = np.float32(1)
_POISSON_DAMPING = 2.0137527074704766  # exp(0.7), LightGBM's poisson_max_delta_step


@helper
def exp(x: Any) -> Any:
    """Within 3 units in the last place, for a float32, which is clipped to [-80, 80]."""
    x = min(max(x, np.float32(-80)), np.float32(80))
    power = np.floor(x * np.float32(1.442695) + np.float32(0.5))
    r = x - power * np.float32(0.693359375) + power * np.float32(2.1219444e-4)
    series = np.float32(1 / 120) + r * np.float32(1 / 720)
    series = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * series)
    series = _ONE + r * (_ONE + r * (np.float32(0.5) + r * series))
    return series * float_from_bits((np.int32(power) + 127) << 23)


@inline
def exp64(x: Any) -> Any:
    """To about 14 digits, for a float64, which is clipped to [-80, 80]. Labels far from zero need them."""
    x = min(max(x, -80.0), 80.0)
    power = np.floor(x * 1.4426950408889634 + 0.5)
    r, series = x - power * 0.693359375 + power * 2.1219444005469058e-4, 1.0
    for term in range(11, 0, -1):
        series = 1 + r * (1 / term) * series
    return series * double_from_bits((np.int64(np.int32(power)) + 1023) << 52)


@kernel
def residual(scores: Array, labels: Array, low: float, high: float, sign_only: bool, grad: Array) -> None:
    """The error held within two limits, which covers squared and Huber loss, or else one of the limits."""
    for row in range(scores.size):
        error = scores[row] - labels[row]
        if sign_only:
            grad[row] = high if error > 0 else low if error < 0 else 0.0
        else:
            grad[row] = min(max(error, low), high)


@kernel
def logistic(scores: Array, labels: Array, grad: Array, hess: Array) -> None:
    for row in range(scores.size):
        sign = _ONE - np.float32(2) * labels[row]
        odds = exp(-sign * np.float32(scores[row]))
        miss = _ONE / (_ONE + odds)
        grad[row], hess[row] = sign * miss, miss * (miss * odds)


@kernel
def tweedie(scores: Array, labels: Array, power: float, damped: bool, grad: Array, hess: Array) -> None:
    """With a power of 1 this is Poisson's loss."""
    low, high = 1 - power, 2 - power
    factor = _POISSON_DAMPING if damped else 1.0
    for row in range(scores.size):
        seen, expected = labels[row] * exp64(low * scores[row]), exp64(high * scores[row])
        grad[row], hess[row] = expected - seen, (high * expected - low * seen) * factor


@kernel
def softmax(scores: Array, labels: Array, start: int, stop: int, grad: Array, hess: Array) -> None:
    classes = scores.shape[0]
    factor = np.float32(classes / (classes - 1))
    for row in range(start, stop):
        top, total = scores[0, row], np.float32(0)
        for index in range(classes):
            top = max(top, scores[index, row])
        for index in range(classes):
            grad[index, row] = exp(np.float32(scores[index, row] - top))
            total += grad[index, row]
        for index in range(classes):
            chance = grad[index, row] / total
            grad[index, row] = chance - np.float32(labels[row] == index)
            hess[index, row] = factor * chance * (_ONE - chance)


@helper
def _dcg(keys: Array, labels: Array, discounts: Array, order: Array) -> float:
    """Discounted cumulative gain, with the rows ranked by `keys`. Leaves that ranking in `order`."""
    for row in range(order.size):
        order[row] = row
    sort_descending(order, keys)
    total = 0.0
    for rank in range(min(order.size, discounts.size)):
        total += ((1 << np.int64(labels[order[rank]])) - 1) * discounts[rank]
    return total


@kernel
def query_gains(
    keys: Array, labels: Array, bounds: Array, discounts: Array, order: Array, gains: Array
) -> None:
    for query in range(gains.size):
        begin, end = bounds[query], bounds[query + 1]
        gains[query] = _dcg(keys[begin:end], labels[begin:end], discounts, order[begin:end])


@helper
def _log2(x: float) -> float:
    """For x of 1 or more, to about nine digits."""
    whole = 0.0
    while x >= 2 and whole < 1024:
        x, whole = x / 2, whole + 1
    ratio, series = (x - 1) / (x + 1), 0.0
    for odd in range(17, 0, -2):
        series = 1 / odd + ratio * ratio * series
    return whole + 2.8853900817779268 * ratio * series


@kernel
def lambdas(scores: Array, labels: Array, queries: Any, grad: Array, hess: Array) -> None:
    """LambdaRank for NDCG (Burges 2010), truncated at `depth`, with each query normalized as in LightGBM."""
    bounds, ideal, discounts, depth, order = queries
    for query in range(ideal.size):
        begin, end = bounds[query], bounds[query + 1]
        s, y, ranked = scores[begin:end], labels[begin:end], order[begin:end]
        g, h = grad[begin:end], hess[begin:end]
        for row in range(s.size):
            g[row] = h[row] = 0
        if ideal[query] == 0:
            continue
        sort_descending(ranked, s)
        spread, total = s[ranked[0]] != s[ranked[-1]], 0.0
        for first in range(min(depth, s.size)):
            for second in range(first + 1, s.size):
                a, b = ranked[first], ranked[second]
                if y[a] == y[b]:
                    continue
                better, worse = (a, b) if y[a] > y[b] else (b, a)
                lead = s[better] - s[worse]
                change = ((1 << np.int64(y[better])) - (1 << np.int64(y[worse]))) / ideal[query]
                change *= (discounts[first] - discounts[second]) / (0.01 + abs(lead) if spread else 1.0)
                miss = _ONE / (_ONE + exp(np.float32(lead)))
                pull = miss * change
                g[better] -= pull
                g[worse] += pull
                h[better] += pull * (1 - miss)
                h[worse] += pull * (1 - miss)
                total += 2 * pull
        if total > 0:
            factor = _log2(1 + total) / total
            for row in range(s.size):
                g[row] *= factor
                h[row] *= factor


@kernel
def largest_bits(bits: Array) -> int:
    """The largest magnitude among float32 values, as bits. Integers vectorize, and put NaN above infinity."""
    top = np.int32(0)
    for index in range(bits.size):
        top = max(top, np.int32(bits[index] & 0x7FFFFFFF))
    return int(top)
