"""Kernels for the gradients and hessians of the losses that take one row at a time.

Scores are float64, and the results `grad` and `hess` are float32. Arrays are (row) unless a kernel says
otherwise. The kernels use plain arithmetic in a fixed order, so that every processor gives the same bits.
"""

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.native import kernel
from bitwright.boost.objectives.elementary import exp32, exp64

_ONE = np.float32(1)
# The factor on Poisson's hessians. It is exp(0.7), from LightGBM's default `poisson_max_delta_step`.
_POISSON_DAMPING = 2.0137527074704766


@kernel
def clipped_error(scores: Array, labels: Array, low: float, high: float, grad: Array) -> None:
    """Compute the gradient of squared or Huber loss: the error, held between two limits."""
    for row in range(scores.size):
        error = scores[row] - labels[row]
        grad[row] = min(max(error, low), high)


@kernel
def error_sign(scores: Array, labels: Array, low: float, high: float, grad: Array) -> None:
    """Compute the gradient of absolute or quantile loss: `low` under the label, and `high` over it."""
    for row in range(scores.size):
        error = scores[row] - labels[row]
        slope = 0.0
        if error > 0:
            slope = high
        elif error < 0:
            slope = low
        grad[row] = slope


@kernel
def logistic(scores: Array, labels: Array, grad: Array, hess: Array) -> None:
    """Compute the derivatives of the log loss, for labels of 0 and 1."""
    for row in range(scores.size):
        sign = _ONE - np.float32(2) * labels[row]
        odds = exp32(-sign * np.float32(scores[row]))  # in favour of the true class
        wrong_probability = _ONE / (_ONE + odds)
        grad[row] = sign * wrong_probability
        hess[row] = wrong_probability * (wrong_probability * odds)


@kernel
def tweedie(scores: Array, labels: Array, power: float, damped: bool, grad: Array, hess: Array) -> None:
    """Compute the derivatives of Tweedie's loss. With a power of 1 and `damped`, it is Poisson's."""
    label_power = 1 - power
    mean_power = 2 - power
    factor = _POISSON_DAMPING if damped else 1.0
    for row in range(scores.size):
        seen = labels[row] * exp64(label_power * scores[row])
        expected = exp64(mean_power * scores[row])
        grad[row] = expected - seen
        hess[row] = (mean_power * expected - label_power * seen) * factor


@kernel
def softmax(scores: Array, labels: Array, start: int, stop: int, grad: Array, hess: Array) -> None:
    """Compute the derivatives of cross-entropy, for the rows from `start` to `stop`.

    `scores`, `grad` and `hess` are (class, row).
    """
    classes = scores.shape[0]
    factor = np.float32(classes / (classes - 1))
    for row in range(start, stop):
        largest = scores[0, row]
        for index in range(classes):
            largest = max(largest, scores[index, row])
        total = np.float32(0)
        for index in range(classes):
            grad[index, row] = exp32(np.float32(scores[index, row] - largest))
            total += grad[index, row]
        for index in range(classes):
            probability = grad[index, row] / total
            target = np.float32(labels[row] == index)
            grad[index, row] = probability - target
            hess[index, row] = factor * probability * (_ONE - probability)


@kernel
def largest_magnitude_bits(bits: Array) -> int:
    """Find the largest magnitude among float32 values, which are given and returned as int32 bits.

    A maximum of integers vectorizes, and puts NaN above infinity.
    """
    largest = np.int32(0)
    for index in range(bits.size):
        largest = max(largest, np.int32(bits[index] & 0x7FFFFFFF))
    return int(largest)
