"""The exponential and the logarithm, from plain arithmetic in a fixed order.

A library's may differ in the last bit between processors, or between a vector loop and its remainder, and
the model would then differ too.

Both exponentials write x as `power * ln(2) + rest`, and multiply the Taylor series of `exp(rest)` by
`2 ** power`. ln(2) is taken in two parts, the first so short that its product with `power` is exact.
"""

import numpy as np

from bitwright.boost.native import double_from_bits, float_from_bits, helper
from bitwright.tensor.kernels.jit import inline

_ONE = np.float32(1)
_LARGEST_EXPONENT = 80.0  # its exponential still fits float32


@helper
def exp32(x: np.float32) -> np.float32:
    """Return exp(x) within 3 units in the last place. x is clipped to [-80, 80]."""
    x = min(max(x, np.float32(-_LARGEST_EXPONENT)), np.float32(_LARGEST_EXPONENT))
    power = np.floor(x * np.float32(1.442695) + np.float32(0.5))
    rest = x - power * np.float32(0.693359375) + power * np.float32(2.1219444e-4)
    series = np.float32(1 / 120) + rest * np.float32(1 / 720)
    series = np.float32(1 / 24) + rest * series
    series = np.float32(1 / 6) + rest * series
    series = np.float32(0.5) + rest * series
    series = _ONE + rest * series
    series = _ONE + rest * series
    result: np.float32 = series * float_from_bits((np.int32(power) + 127) << 23)
    return result


@inline
def exp64(x: float) -> float:
    """Return exp(x) to about 14 digits, which labels far from zero need. x is clipped to [-80, 80]."""
    x = min(max(x, -_LARGEST_EXPONENT), _LARGEST_EXPONENT)
    power = np.floor(x * 1.4426950408889634 + 0.5)
    rest = x - power * 0.693359375 + power * 2.1219444005469058e-4
    series = 1.0
    for term in range(11, 0, -1):
        series = 1 + rest * (1 / term) * series
    result: float = series * double_from_bits((np.int64(np.int32(power)) + 1023) << 52)
    return result


@helper
def log2(x: float) -> float:
    """Return the base-2 logarithm of an x of 1 or more, to about nine digits."""
    halvings = 0.0
    while x >= 2 and halvings < 1024:
        x /= 2
        halvings += 1
    # ln(x) is 2 atanh(ratio), and the factor below is 2 / ln(2).
    ratio = (x - 1) / (x + 1)
    series = 0.0
    for odd in range(17, 0, -2):
        series = 1 / odd + ratio * ratio * series
    return halvings + 2.8853900817779268 * ratio * series
