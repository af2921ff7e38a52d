"""The one rounding rule, which is bit for bit that of ONNX `QuantizeLinear`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_EXACT_IN_FLOAT32 = 2**23


def to_codes(
    x: ArrayLike, scale: ArrayLike, qmin: ArrayLike, qmax: ArrayLike, zero_point: ArrayLike = 0
) -> NDArray[np.float32]:
    """Divide by the scale in float32, round to nearest with ties to even, add the zero point, and saturate.

    Args:
        x: The values.
        scale: The size of one step.
        qmin: The lowest code.
        qmax: The highest code.
        zero_point: The code that stands for 0.

    Returns:
        The codes, as floats, in the shape that all the arguments broadcast to.
    """
    with np.errstate(over="ignore", under="ignore"):
        codes = np.rint(np.asarray(x, np.float32) / np.asarray(scale, np.float32))
    offset = np.asarray(zero_point, np.float64)
    if offset.ndim > 0 or offset != 0:
        if np.abs(offset).max(initial=0) <= _EXACT_IN_FLOAT32:
            codes = codes + offset.astype(np.float32)
        else:
            codes = codes + offset
    low = np.asarray(qmin, np.float32)
    high = np.asarray(qmax, np.float32)
    return np.asarray(np.clip(codes, low, high), np.float32)
