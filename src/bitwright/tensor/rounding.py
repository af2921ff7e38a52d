"""The one rounding rule, which is bit for bit that of ONNX `QuantizeLinear`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_EXACT_IN_FLOAT32 = 2**23


def to_codes(
    x: ArrayLike, scale: ArrayLike, qmin: ArrayLike, qmax: ArrayLike, zero_point: ArrayLike = 0
) -> NDArray[np.float32]:
    """Divide in float32, round to nearest with ties to even, add the zero point, saturate. All broadcast."""
    with np.errstate(over="ignore", under="ignore"):
        codes = np.rint(np.asarray(x, np.float32) / np.asarray(scale, np.float32))
    offset = np.asarray(zero_point, np.float64)
    if offset.ndim or offset:
        small = np.abs(offset).max(initial=0) <= _EXACT_IN_FLOAT32
        codes = codes + (offset.astype(np.float32) if small else offset)
    return np.asarray(np.clip(codes, np.asarray(qmin, np.float32), np.asarray(qmax, np.float32)), np.float32)
