"""Quantization error propagation (Arai and Ichikawa 2025): weights that make up for errors in their input."""

import numpy as np
from scipy.linalg import lapack

from bitwright.records import Array

# The share of the correction that is made is the paper's. The ridge was set by hand.
_STRENGTH, _RIDGE = 0.5, 0.05


def compensated(weights: Array, wanted: Array, given: Array) -> Array:
    """[rows, columns] that, from the inputs `given`, come nearer to what `weights` make of those `wanted`.

    Both are [count, rows]. The fewer there are for each row of weights, the less is changed.
    """
    unit = np.sqrt(np.einsum("ij,ij->j", given, given))
    if not (unit.any() and np.isfinite(unit).all()):
        return weights
    unit += np.float32(0.05) * np.median(unit[unit > 0])
    even = given / unit
    hessian = even.T @ even
    hessian[np.diag_indices_from(hessian)] += _RIDGE + len(weights) / len(given)
    _, change, failed = lapack.sposv(hessian.T, even.T @ ((wanted - given) @ weights), overwrite_a=True)
    return weights if failed else np.asarray(weights + np.float32(_STRENGTH) * change / unit[:, None])
